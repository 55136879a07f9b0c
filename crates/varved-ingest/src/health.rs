//! Tells a few bad records from a table that is set up wrong, which must stop before it fills the dead letters.

use std::collections::VecDeque;

use varved_core::changes::{ChangeBatch, Op};
use varved_core::config::Settings;
use varved_core::error::{Cause, Remedy};
use varved_core::{Error, Result};
use varved_table::table::state::TableState;
use varved_table::write::Committed;

/// A table stops once `TOO_MANY` of its last `WINDOW` records are bad.
const WINDOW: u64 = 1000;
const TOO_MANY: usize = 900;

#[derive(Default)]
pub(crate) struct HealthCheck {
    /// How many records have been decoded. Tombstones and skipped messages count only as events.
    records: u64,
    events: usize,
    bad_in_window: VecDeque<BadRecord>,
    /// The totals of the commits since the last full window of them.
    committed_records: usize,
    committed_dead_letters: usize,
}

struct BadRecord {
    record_number: u64,
    event_number: usize,
}

pub(crate) struct TooManyBadRecords {
    pub error: Error,
    /// How many of the newest events to leave in Kafka for the table's next start.
    pub events_to_leave: usize,
}

impl HealthCheck {
    /// Counts the records that could not be decoded.
    pub fn check_decoded(&mut self, settings: &Settings, part: &ChangeBatch) -> Result<(), TooManyBadRecords> {
        let last_event_number = self.events + part.len();
        for event in &part.events {
            self.records += u64::from(!matches!(event.op, Op::Skip | Op::Tombstone));
            self.events += 1;
            let (Op::Refused, Some(note)) = (event.op, &event.note) else { continue };
            if settings.heals(&note.letter) {
                continue;
            }
            self.bad_in_window.push_back(BadRecord { record_number: self.records, event_number: self.events });
            while self.bad_in_window.pop_front_if(|bad| bad.record_number + WINDOW <= self.records).is_some() {}
            if self.bad_in_window.len() >= TOO_MANY {
                let example = note.letter.describe();
                let error = Error::input(format!("{TOO_MANY} of its last {WINDOW} records are bad, such as {example}"));
                return Err(TooManyBadRecords {
                    error: error.with_cause(Cause::BadRecords),
                    events_to_leave: last_event_number + 1 - self.bad_in_window[0].event_number,
                });
            }
        }
        Ok(())
    }

    /// Counts a commit's dead letters, and warns of them. Some records are found bad only against the stored rows.
    pub fn check_commit(&mut self, table: &TableState, committed: &Committed) -> Result<()> {
        // A staging table lacks the rows of most changes until its snapshot brings them, which supersedes their letters.
        if table.source.seen().reload.is_some() {
            return Ok(());
        }
        committed.warn_of_dead_letters(&table.settings.name);
        self.committed_records += committed.records;
        self.committed_dead_letters += committed.dead_letters;
        if (self.committed_records as u64) < WINDOW {
            return Ok(());
        }
        let records = std::mem::take(&mut self.committed_records);
        let dead_letters = std::mem::take(&mut self.committed_dead_letters);
        if dead_letters * (WINDOW as usize) < records * TOO_MANY {
            return Ok(());
        }
        let list = Remedy::inquiry("dead-letters list");
        Err(Error::input(format!("{dead_letters} of its last {records} records are bad; {list} says why"))
            .with_cause(Cause::BadRecords)
            .with_remedies([list]))
    }
}
