//! The counts of what a writer has committed, for logs and metrics.

use std::time::Duration;

use varved_core::config::Settings;
use varved_core::{DeadLetter, Instant};

use super::deduplicate::Deduplicated;
use crate::table::Table;

/// What a call to the writer did.
#[derive(Debug, Clone, Default)]
pub struct Committed {
    /// The last commit of rows.
    pub instant: Instant,
    pub records: usize,
    pub files: usize,
    pub upserts: u64,
    pub deletes: u64,
    /// How many times a key was looked for in a file group's filters.
    pub probes: usize,
    pub dead_letters: usize,
    /// The first dead letter's partition, offset and reason.
    pub first_dead_letter: Option<String>,
    /// The replayed records that are dead letters again.
    pub refused_again: Vec<DeadLetter>,
    /// The partitions and offsets of replayed records whose keys had changed since.
    pub superseded: Vec<(i32, i64)>,
}

impl Committed {
    /// Logs the commit and adds it to the metrics.
    pub fn report(&self, table: &Table, took: Duration) {
        let &Self { records, files, probes, .. } = self;
        if records == 0 {
            return;
        }
        let elapsed_ms = took.as_millis() as u64;
        tracing::debug!(table = table.state().settings.name, records, files, probes, elapsed_ms, "committed");
        let metrics = table.storage().metrics();
        metrics.records.inc_by(records as u64);
        metrics.upserts.inc_by(self.upserts);
        metrics.deletes.inc_by(self.deletes);
        metrics.dead_letters.inc_by(self.dead_letters as u64);
        metrics.probes.inc_by(probes as u64);
        metrics.time_commit(took);
    }

    pub fn warn_of_dead_letters(&self, table: &str) {
        if let Some(letter) = &self.first_dead_letter {
            tracing::warn!(table, "{} record(s) became dead letters, the first at {letter}", self.dead_letters);
        }
    }

    pub(super) fn add(&mut self, settings: &Settings, deduplicated: &Deduplicated, files: usize, probes: usize) {
        self.records += deduplicated.records().count();
        self.upserts += (deduplicated.winners.len() - deduplicated.deletes.len()) as u64;
        self.deletes += deduplicated.deletes.len() as u64;
        self.files += files;
        self.probes += probes;
        self.add_dead_letters(deduplicated.dead_letters.iter().filter(|letter| !settings.heals(letter)));
        self.superseded.extend(&deduplicated.superseded);
    }

    pub(super) fn add_dead_letters<'a>(&mut self, letters: impl IntoIterator<Item = &'a DeadLetter>) {
        for letter in letters {
            self.dead_letters += 1;
            self.first_dead_letter.get_or_insert_with(|| letter.describe());
        }
    }
}
