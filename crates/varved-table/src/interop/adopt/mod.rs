//! Taking over a table that Hudi wrote.
//!
//! Hudi's files are in no key order and have no filters of ours, and its logs may hold rows that lose to older ones. So
//! the live rows are written anew, and one `replacecommit` ends every file group of Hudi's:
//!
//! 1. `definition`, `view` and `survey` read the table, and refuse it if they must. Nothing is written.
//! 2. `rewrite` writes the new base files, under an instant that is pending.
//! 3. The metadata table is switched off and deleted, since readers would see only the files that it lists.
//! 4. The ledger's first entry decides the commit, with the table's settings and Streamer's offsets.
//!
//! Until step 4 the table is Hudi's, and its writer can go on. Hudi's files stay until a clean passes them.
//!
//! Two adoptions may both get through step 2. Whatever deletes or overwrites a file is done under the folder's lock,
//! after a look at whether the other has won.

mod definition;
mod merge;
mod refusal;
mod rewrite;
mod survey;
mod view;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use varved_core::config::Settings;
use varved_core::env::Env;
use varved_core::schema::stored_name;
use varved_core::{Error, Instant, Result};

use crate::hudi::properties::{self, Properties};
use crate::hudi::{checkpoint, history, paths, timeline};
use crate::ledger::{LedgerLocation, OWN_FOLDER, TablePointer};
use crate::recovery::{self, RollBack};
use crate::storage::Storage;
use crate::table::Table;
use crate::table::state::TableState;
use crate::write::Replacement;
use crate::{layout, place};
use definition::Definition;
use refusal::Refuser;
use view::{HudiSlice, Timeline, View};

type Progress = dyn Fn(&'static str, usize, usize) + Send + Sync;

/// How [`Table::adopt`](varved::Table::adopt) works.
#[derive(Clone, Default)]
pub struct AdoptOptions {
    dry_run: bool,
    progress: Option<Arc<Progress>>,
}

impl AdoptOptions {
    /// Makes every check, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Is told the stage, how many file groups it has done, and of how many.
    pub fn on_progress(self, report: impl Fn(&'static str, usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    fn report(&self, stage: &'static str, done: usize, of: usize) {
        self.progress.iter().for_each(|report| report(stage, done, of));
    }
}

impl fmt::Debug for AdoptOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdoptOptions").field("dry_run", &self.dry_run).finish_non_exhaustive()
    }
}

/// What an adoption did, or would do.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Adopted {
    /// Its commit, unless it was a dry run.
    pub instant: Option<Instant>,
    /// The table's rows.
    pub rows: u64,
    /// The topic that Hudi Streamer read, if it left a checkpoint.
    pub topic: Option<String>,
    /// A line for each thing that changes, or is kept.
    pub changes: Vec<String>,
}

/// The table as Hudi left it.
struct Source {
    storage: Storage,
    env: Arc<Env>,
    refuse: Refuser,
    definition: Arc<Definition>,
    timeline: Arc<Timeline>,
    slices: Vec<HudiSlice>,
    checkpoint: Option<String>,
    listed: Vec<String>,
}

pub async fn adopt(storage: Storage, env: Arc<Env>, options: &AdoptOptions) -> Result<Adopted> {
    let was_handed_back = storage.size(&layout::handed_back()).await?.is_some();
    let claims = if was_handed_back {
        BTreeSet::new()
    } else {
        recovery::claims(&unmade(&storage, &env, options).await?).await?
    };
    let source = Source::read(storage.clone(), env.clone(), &claims).await?;
    place::require_no_nesting(&storage).await?;
    let mut adopted = source.report(source.survey(options).await?);
    if options.dry_run {
        return Ok(adopted);
    }
    let site = TablePointer::default().site(&storage).await?;
    if was_handed_back {
        site.exclusively(&env, delete_former_ledger(&storage)).await?;
    }
    TablePointer::settle(&storage, &env, None).await?;
    let table = unmade(&storage, &env, options).await?;
    let mut replacement = Replacement::first(&table, source.first_state()).await?;
    adopted.instant = Some(replacement.instant());
    if let Err(error) = source.rewrite(&mut replacement, options).await {
        return replacement.discard().await.and(Err(error));
    }
    let mut undecided = Some(replacement);
    let decide = async {
        source.prepare(&table).await?;
        undecided.take().ok_or_else(|| Error::internal("an adoption was decided twice"))?.decide_first().await
    };
    let decided = site.exclusively(&env, decide).await;
    if let Some(replacement) = undecided {
        replacement.discard().await?;
    }
    decided?;
    // This clears up after earlier tries.
    recovery::recover(&table, RollBack::All).await.map(|()| adopted)
}

/// Deletes varved's files from before a hand-back, unless a rival has: then the folder holds the rival's new ledger.
async fn delete_former_ledger(storage: &Storage) -> Result<()> {
    if storage.size(&layout::handed_back()).await?.is_none() {
        return Ok(());
    }
    let mut former = storage.list(OWN_FOLDER).await?;
    former.retain(|path| *path != layout::handed_back() && !LedgerLocation::is_lock(path));
    storage.delete_all(former).await?;
    storage.delete(&layout::handed_back()).await
}

/// A handle on a ledger that has no entry.
async fn unmade(storage: &Storage, env: &Arc<Env>, options: &AdoptOptions) -> Result<Table> {
    let Some(table) = Table::find(storage, env).await? else {
        return Table::as_left_in(storage.clone(), env).await?.ok_or_else(|| is_ours(storage));
    };
    // An adoption may have been cut short right after its decision.
    if !options.dry_run {
        table.publish_head().await?;
    }
    Err(is_ours(storage))
}

fn is_ours(storage: &Storage) -> Error {
    Error::input(format!("{} is a varved table already", storage.location()))
}

impl Source {
    async fn read(storage: Storage, env: Arc<Env>, claims: &BTreeSet<Instant>) -> Result<Self> {
        let no_table =
            || Error::input(format!("{} is no Hudi table: it has no {}", storage.location(), properties::PATH));
        let properties = Properties::parse(&storage.get(properties::PATH).await?.ok_or_else(no_table)?);
        let name = stored_name(properties.get("table.name").unwrap_or(storage.name()));
        let refuse = Refuser { path: storage.hadoop_path("")?, name };
        definition::check(&properties, &refuse)?;

        let listed = storage.list("").await?;
        let timeline = Timeline::of(&listed, claims, &refuse)?;
        let View { timeline, avro_schema, checkpoint, slices } = View::of(&storage, &listed, timeline).await?;
        if listed.iter().any(|path| path.starts_with(".hoodie/.schema/")) {
            return Err(refuse.needs_copy("its columns are matched by id (schema on read)"));
        }
        if !slices.is_empty() && slices.iter().all(|slice| paths::is_bucket(&slice.group)) {
            return Err(refuse.needs_copy("it has a bucket index, which Spark could not use again"));
        }
        let no_schema = || refuse.because("no commit tells its columns", "Let varved make a new table instead");
        let definition = Arc::new(Definition::of(&properties, &avro_schema.ok_or_else(no_schema)?, &refuse)?);
        let source =
            Self { storage, env, refuse, definition, timeline: Arc::new(timeline), slices, checkpoint, listed };
        source.with_what_files_tell(&properties).await
    }

    async fn with_what_files_tell(self, properties: &Properties) -> Result<Self> {
        let mut definition = Definition::clone(&self.definition);
        if let [column] = definition.schema.key.as_slice() {
            // The spelling of one column under this generator depends on the release that wrote it.
            let is_complex = properties.get("table.keygenerator.type").is_some_and(|kind| kind.starts_with("COMPLEX"));
            let label = format!("{column}:");
            definition.label_key(is_complex && self.sample_key().await?.is_none_or(|key| key.starts_with(&label)));
        }
        let history_version = self.storage.get(history::VERSION_PATH).await?;
        let settings = &mut definition.settings;
        if let Some(adoption) = &mut settings.adoption {
            adoption.after_ms = self.timeline.last_time.unix_ms();
            adoption.history_version =
                history_version.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok()).unwrap_or(0);
        }
        if settings.partition_by.len() == 1 {
            settings.folders.slashes =
                self.slices.iter().map(|slice| slice.partition.matches('/').count()).max().unwrap_or(0);
        }
        settings.topic = self.checkpoint.as_deref().and_then(checkpoint::parse).unwrap_or_default().0;
        Ok(Self { definition: Arc::new(definition), ..self })
    }

    fn has_metadata_table(&self) -> bool {
        self.listed.iter().any(|path| path.starts_with(properties::METADATA_TABLE))
    }

    fn report(&self, rows: u64) -> Adopted {
        let Definition { settings, schema, retyped, .. } = &*self.definition;
        let Settings { topic, partition_by, ordering_field, .. } = settings;
        let (groups, logs) = (self.slices.len(), self.slices.iter().map(|slice| slice.logs.len()).sum::<usize>());
        let labelled = if schema.labels_key { format!(", spelled `{}:…`", schema.key[0]) } else { String::new() };
        let mut changes = vec![
            format!(
                "write the {rows} row(s) of {groups} file group(s) and {logs} log(s) anew, in key order, with their commit times"
            ),
            "keep Hudi's files until a clean has passed them (`retain`)".into(),
            "add the column `_varved_position`, and let every column be null".into(),
            format!("keep the key ({}){labelled}", schema.key.join(", ")),
        ];
        if let Some(slice) = self.slices.first().filter(|_| !partition_by.is_empty()) {
            changes.push(format!(
                "keep the partitioning by {}, with folders like {}",
                partition_by.join(", "),
                slice.partition
            ));
        }
        changes.extend(retyped.iter().map(|change| format!("change the type of {change}")));
        changes.extend(ordering_field.iter().map(|name| {
            format!("let the greatest `{name}` win as rows are written, and declare commit-time ordering")
        }));
        changes.extend(self.has_metadata_table().then(|| "delete the metadata table".into()));
        changes.push(match &self.checkpoint {
            Some(checkpoint) if !topic.is_empty() => format!("go on from Streamer's checkpoint, {checkpoint}"),
            Some(checkpoint) => {
                format!("read a topic from its start, since the checkpoint {checkpoint} is not Kafka's")
            }
            None => "read a topic from its start, since there is no checkpoint; `varved seek` sets offsets".into(),
        });
        Adopted { instant: None, rows, topic: Some(topic.clone()).filter(|topic| !topic.is_empty()), changes }
    }

    /// What the first commit is based on.
    fn first_state(&self) -> TableState {
        let mut state = TableState {
            latest: self.timeline.last_time,
            settings: Arc::new(self.definition.settings.clone()),
            schema: Arc::new(self.definition.schema.clone()),
            ..TableState::default()
        };
        state.source.offsets = self.checkpoint.as_deref().and_then(checkpoint::parse).unwrap_or_default().1;
        state
    }

    /// Step 3, once it is sure that nobody else has written.
    async fn prepare(&self, table: &Table) -> Result<()> {
        let (storage, listed) = (&self.storage, self.storage.list(timeline::FOLDER).await?);
        // A rival's adoption is among the claims, so the timeline does not show it.
        if table.refresh().await?.own_entry > 0 {
            return Err(is_ours(storage));
        }
        if !Timeline::of(&listed, &recovery::claims(table).await?, &self.refuse).is_ok_and(|now| now == *self.timeline)
        {
            return Err(view::changed(storage));
        }
        // On a disk Hadoop keeps a checksum beside each file, and would refuse any file that varved writes again.
        let is_checksum = |path: &&String| paths::file_name(path).starts_with('.') && path.ends_with(".crc");
        storage.delete_all(self.listed.iter().filter(is_checksum).cloned().collect()).await?;
        if let Some(adoption) = self.definition.settings.adoption.as_ref().filter(|_| self.has_metadata_table()) {
            storage
                .put(properties::PATH, Properties(adoption.properties.clone()).without_metadata_table().encode())
                .await?;
            storage.delete_folder(".hoodie/.index_defs").await?;
        }
        storage.delete_folder(properties::METADATA_TABLE).await
    }
}
