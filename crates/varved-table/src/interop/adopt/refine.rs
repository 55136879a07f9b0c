//! What only a table's files tell: how its keys and folders are spelled, and whether it has a bucket index.

use futures::TryStreamExt;
use varved_core::Result;
use varved_core::config::Settings;
use varved_core::partition::Partitioner;
use varved_core::schema::meta;
use varved_core::time_folders::TimeFolders;

use super::definition::Definition;
use super::source::Source;
use super::timestamp_generator::UNITS;
use super::version::TableVersion;
use crate::hudi::properties::Properties;
use crate::hudi::{checkpoint, history};
use crate::write::check_settings;

impl Source {
    /// Completes the definition, and checks it.
    pub async fn refined_by_files(&self, properties: &Properties) -> Result<Definition> {
        let mut definition = Definition::clone(&self.definition);
        if let [column] = definition.schema.key.as_slice() {
            // The spelling of one column under this generator depends on the release that wrote it.
            let is_complex = properties.get("table.keygenerator.type").is_some_and(|kind| kind.starts_with("COMPLEX"));
            let label = format!("{column}:");
            definition.label_key(is_complex && self.sample_key().await?.is_none_or(|key| key.starts_with(&label)));
        }
        let history_version = self.storage.get(history::VERSION_PATH).await?;
        let Definition { settings, schema, .. } = &mut definition;
        if let Some(adoption) = &mut settings.adoption {
            adoption.after_ms = self.timeline.last_time.unix_ms();
            adoption.history_version =
                history_version.and_then(|text| str::from_utf8(&text).ok()?.trim().parse().ok()).unwrap_or(0);
            adoption.had_version_6 = self.timeline.version == TableVersion::Six;
            adoption.bucket_index = self.bucket_index(properties)?;
        }
        if settings.partition_by.len() == 1 {
            let in_pattern =
                settings.time_folders.iter().filter(|_| settings.folders.is_unescaped).map(|time| &time.output_pattern);
            let spellings = self.slices.iter().map(|slice| &slice.partition).chain(in_pattern);
            settings.folders.slashes = spellings.map(|folder| folder.matches('/').count()).max().unwrap_or(0);
        }
        settings.topic = self.checkpoint.as_deref().and_then(checkpoint::parse).unwrap_or_default().0;
        if let Some((time_folders, column)) = settings.time_folders.clone().zip(settings.partition_by.first()) {
            let kind = &schema.find(column)?.kind;
            let unit_ns = match time_folders.unit_ns {
                None if kind.is_number() => self.unit_of_folders(settings, &time_folders).await?,
                stored => stored,
            };
            let time_folders = TimeFolders { unit_ns, ..time_folders };
            time_folders.check(column, kind).map_err(|error| self.refuse.needs_generator_settings(error))?;
            settings.time_folders = Some(time_folders);
        }
        check_settings(settings, schema, schema, &[]).map_err(|error| self.refuse.needs_copy(error))?;
        Ok(definition)
    }

    /// The one unit in which the partition column's numbers give the folders that their rows are in, if there is one.
    async fn unit_of_folders(&self, settings: &Settings, time_folders: &TimeFolders) -> Result<Option<i64>> {
        let with_unit = |(_, unit_ns): (&str, i64)| {
            let time_folders = Some(TimeFolders { unit_ns: Some(unit_ns), ..time_folders.clone() });
            (unit_ns, Partitioner::new(&Settings { time_folders, ..settings.clone() }, &self.definition.schema))
        };
        let mut candidates = Vec::from(UNITS.map(with_unit));
        let mut path = String::new();
        for slice in &self.slices {
            let mut batches = self.live_rows(slice.clone());
            while candidates.len() > 1
                && let Some(rows) = batches.try_next().await?
            {
                candidates.retain_mut(|(_, partitioner)| {
                    (0..rows.num_rows()).all(|row| {
                        partitioner.write(&mut path, |column| (rows.column(meta::COUNT + column), row));
                        path == slice.partition
                    })
                });
            }
        }
        Ok(if let [(unit_ns, _)] = candidates[..] { Some(unit_ns) } else { None })
    }
}
