//! The options of an adoption.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use varved_core::{Error, Result};

use super::timestamp_generator::PREFIXES;
use crate::hudi::properties::Properties;

/// The settings of Hudi's writer that a table need not store, beside those of the timestamp key generator. No other is
/// taken, since all that are given end up in the table, and a writer's config has passwords too.
const WRITER_SETTINGS: [&str; 5] = [
    "bucket.index.num.buckets",
    "bucket.index.hash.field",
    "compaction.payload.class",
    "datasource.write.hive_style_partitioning",
    "datasource.write.partitionpath.urlencode",
];

type Progress = dyn Fn(&'static str, usize, usize) + Send + Sync;

/// How `Table::adopt` works.
#[derive(Clone, Default)]
pub struct AdoptOptions {
    pub(super) dry_run: bool,
    hoodie_conf: BTreeMap<String, String>,
    progress: Option<Arc<Progress>>,
}

impl AdoptOptions {
    /// Makes every check, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Gives a setting of Hudi's writer that the table does not store, such as `hoodie.bucket.index.num.buckets` or one of
    /// `hoodie.keygen.timebased.*`.
    pub fn hoodie_conf(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.hoodie_conf.insert(name.into(), value.into());
        self
    }

    /// Sets a callback, which is told the stage, how many file groups are done, and how many there are.
    pub fn on_progress(self, report: impl Fn(&'static str, usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// A table's properties, with the given settings over them.
    pub(super) fn over(&self, found: &Properties) -> Result<Properties> {
        let is_known =
            |name: &str| WRITER_SETTINGS.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if let Some(name) = self.hoodie_conf.keys().find(|name| !name.strip_prefix("hoodie.").is_some_and(is_known)) {
            let known = WRITER_SETTINGS.join(", hoodie.");
            return Err(Error::config(format!(
                "an adoption has no use for `{name}`; it takes hoodie.keygen.timebased.*, hoodie.{known}"
            )));
        }
        Ok(Properties(found.0.clone().into_iter().chain(self.hoodie_conf.clone()).collect()))
    }

    pub(super) fn report(&self, stage: &'static str, done: usize, of: usize) {
        if let Some(report) = &self.progress {
            report(stage, done, of);
        }
    }
}

impl fmt::Debug for AdoptOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdoptOptions").field("dry_run", &self.dry_run).finish_non_exhaustive()
    }
}
