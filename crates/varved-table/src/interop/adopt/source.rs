//! The table that is adopted, as Hudi left it: reading its description, and preparing its folder for the first commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::config::Settings;
use varved_core::env::Env;
use varved_core::schema::stored_name;
use varved_core::{Error, Instant, Result};

use super::definition::{self, Definition};
use super::refusal::Refuser;
use super::view::{self, HudiSlice, Timeline, View};
use super::{Adopted, already_adopted};
use crate::hudi::properties::{self, Properties};
use crate::hudi::{checkpoint, history, paths, timeline};
use crate::publish::hudi::moves;
use crate::recovery;
use crate::storage::Storage;
use crate::table::Table;
use crate::table::state::TableState;

/// The table as Hudi left it. `survey`, `merge` and `rewrite` read its rows.
pub struct Source {
    pub storage: Storage,
    pub env: Arc<Env>,
    pub refuse: Refuser,
    pub definition: Arc<Definition>,
    pub timeline: Arc<Timeline>,
    pub slices: Vec<HudiSlice>,
    /// Hudi Streamer's last checkpoint.
    checkpoint: Option<String>,
    /// Every file in the folder.
    listed: Vec<String>,
}

impl Source {
    /// `claims` are the instants of varved's own earlier tries.
    pub async fn read(storage: Storage, env: Arc<Env>, claims: &BTreeSet<Instant>) -> Result<Self> {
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
        source.refined_by_files(&properties).await
    }

    /// Completes the definition with what the properties do not say, such as how keys and folders are spelled.
    async fn refined_by_files(self, properties: &Properties) -> Result<Self> {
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

    pub fn report(&self, rows: u64) -> Adopted {
        let Definition { settings, schema, retyped, .. } = &*self.definition;
        let Settings { topic, partition_by, ordering_field, .. } = settings;
        let groups = self.slices.len();
        let logs: usize = self.slices.iter().map(|slice| slice.logs.len()).sum();
        let labelled = if schema.labels_key { format!(", spelled `{}:…`", schema.key[0]) } else { String::new() };
        let mut changes = vec![
            format!(
                "write the {rows} row(s) of {groups} file group(s) and {logs} log(s) anew, in key order, with their commit times"
            ),
            "keep Hudi's files until a clean has passed them (`retain`)".into(),
            "add the column `_varved_position`, and let every column be null".into(),
            format!("keep the key ({}){labelled}", schema.key.join(", ")),
        ];
        if !partition_by.is_empty()
            && let Some(slice) = self.slices.first()
        {
            changes.push(format!(
                "keep the partitioning by {}, with folders like {}",
                partition_by.join(", "),
                slice.partition
            ));
        }
        changes.extend(retyped.iter().map(|change| format!("change the type of {change}")));
        if let Some(name) = ordering_field {
            changes
                .push(format!("let the greatest `{name}` win as rows are written, and declare commit-time ordering"));
        }
        if self.has_metadata_table() {
            changes.push("delete the metadata table".into());
        }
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
    pub fn first_state(&self) -> TableState {
        let mut state = TableState {
            latest: self.timeline.last_time,
            settings: Arc::new(self.definition.settings.clone()),
            schema: Arc::new(self.definition.schema.clone()),
            ..TableState::default()
        };
        state.source.offsets = self.checkpoint.as_deref().and_then(checkpoint::parse).unwrap_or_default().1;
        state
    }

    /// Step 3: checks that nobody else has written, and then deletes the metadata table and Hadoop's checksums.
    pub async fn prepare(&self, table: &Table) -> Result<()> {
        let storage = &self.storage;
        let listed = storage.list(timeline::FOLDER).await?;
        // A rival's adoption is among the claims, so the timeline does not show it.
        if table.refresh().await?.own_entry > 0 {
            return Err(already_adopted(storage));
        }
        let claims = recovery::claims(table).await?;
        let is_unchanged = Timeline::of(&listed, &claims, &self.refuse).is_ok_and(|now| now == *self.timeline);
        if !is_unchanged {
            return Err(view::changed(storage));
        }
        // On a disk Hadoop keeps a checksum beside each file, and would refuse any file that varved writes again.
        let is_checksum = |path: &&String| paths::file_name(path).starts_with('.') && path.ends_with(".crc");
        storage.delete_all(self.listed.iter().filter(is_checksum).cloned().collect()).await?;
        if self.has_metadata_table()
            && let Some(adoption) = &self.definition.settings.adoption
        {
            moves::switch_off_metadata_table(storage, Properties(adoption.properties.clone())).await?;
        }
        storage.delete_folder(properties::METADATA_TABLE).await
    }
}
