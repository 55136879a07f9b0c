//! The table that is adopted, as Hudi left it: reading its description, and preparing its folder for the first commit.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::env::Env;
use varved_core::schema::stored_name;
use varved_core::{Error, Instant, Result};

use super::definition::{self, Definition};
use super::payload::{self, MergeRules};
use super::refusal::Refuser;
use super::view::{self, HudiSlice, Timeline, View};
use super::{AdoptOptions, already_adopted};
use crate::hudi::properties::{self, Properties};
use crate::hudi::{checkpoint, paths};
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
    /// The partition and the id of every group that has files, live or not.
    pub groups: BTreeSet<(String, String)>,
    /// Hudi Streamer's last checkpoint.
    pub checkpoint: Option<String>,
    /// Every file in the folder.
    pub listed: Vec<String>,
    /// `hoodie.properties` as it is stored.
    found: Properties,
    /// The payload class that is taken for the writer's, if neither the table nor the options name one.
    pub assumed_payload: Option<&'static str>,
}

impl Source {
    /// `claims` are the instants of varved's own earlier tries.
    pub async fn read(
        storage: Storage,
        env: Arc<Env>,
        claims: &BTreeSet<Instant>,
        options: &AdoptOptions,
    ) -> Result<Self> {
        let no_table =
            || Error::input(format!("{} is no Hudi table: it has no {}", storage.location(), properties::PATH));
        let found = Properties::parse(&storage.get(properties::PATH).await?.ok_or_else(no_table)?);
        let mut given = options.over(&found)?;
        let assumed_payload = payload::assumed_class(&given);
        if let Some(class) = assumed_payload {
            given.set(&[("compaction.payload.class", class)]);
        }
        let name = stored_name(found.get("table.name").unwrap_or(storage.name()));
        let refuse = Refuser { path: storage.hadoop_path("")?, name };
        let (version, payload) = definition::check(&given, &refuse)?;
        let properties = version.as_version_8(&given, payload);

        let listed = storage.list("").await?;
        let timeline = Timeline::of(version, &listed, claims, &refuse)?;
        let View { timeline, avro_schema, checkpoint, slices, groups } = View::of(&storage, &listed, timeline).await?;
        if listed.iter().any(|path| path.starts_with(".hoodie/.schema/")) {
            return Err(refuse.needs_copy("its columns are matched by id (schema on read)"));
        }
        let no_schema = || refuse.because("no commit tells its columns", "Let varved make a new table instead");
        let rules = MergeRules::of(&given, version, payload);
        let definition = Arc::new(Definition::of(&properties, rules, &avro_schema.ok_or_else(no_schema)?, &refuse)?);
        let timeline = Arc::new(timeline);
        let source = Self {
            storage,
            env,
            refuse,
            definition,
            timeline,
            slices,
            groups,
            checkpoint,
            listed,
            found,
            assumed_payload,
        };
        let definition = Arc::new(source.refined_by_files(&properties).await?);
        Ok(Self { definition, ..source })
    }

    pub fn has_metadata_table(&self) -> bool {
        self.listed.iter().any(|path| path.starts_with(properties::METADATA_TABLE))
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
        let listed = storage.list(self.timeline.folder()).await?;
        // A rival's adoption is among the claims, so the timeline does not show it.
        if table.refresh().await?.own_entry > 0 {
            return Err(already_adopted(storage));
        }
        let claims = recovery::claims(table).await?;
        let is_unchanged =
            Timeline::of(self.timeline.version, &listed, &claims, &self.refuse).is_ok_and(|now| now == *self.timeline);
        if !is_unchanged {
            return Err(view::changed(storage));
        }
        // On a disk Hadoop keeps a checksum beside each file, and would refuse any file that varved writes again.
        let is_checksum = |path: &&String| paths::file_name(path).starts_with('.') && path.ends_with(".crc");
        storage.delete_all(self.listed.iter().filter(is_checksum).cloned().collect()).await?;
        if self.has_metadata_table() {
            moves::switch_off_metadata_table(storage, self.found.clone()).await?;
        }
        storage.delete_folder(properties::METADATA_TABLE).await
    }
}
