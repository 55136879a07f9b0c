//! Tells a few bad records from a table that is set up wrong, which must stop before it fills the dead letters.

use std::collections::VecDeque;

use varved_core::Error;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::error::{Cause, Remedy};
use varved_table::write::Committed;

const WINDOW: u64 = 1000;
const TOO_MANY: usize = 900;

#[derive(Default)]
pub struct Health {
    records: u64,
    events: usize,
    /// The bad records in the window. Each has its number among the records, and among all events.
    bad: VecDeque<(u64, usize)>,
    /// Since the last judgement of commits: their records, and their dead letters.
    committed: (usize, usize),
}

/// Why the table stops, and how many of the newest events to leave in Kafka for its next start.
pub struct Verdict {
    pub error: Error,
    pub events: usize,
}

impl Health {
    pub fn judge(&mut self, part: &ChangeBatch) -> Option<Verdict> {
        let end = self.events + part.len();
        for event in &part.events {
            self.records += u64::from(!matches!(event.op, Op::Skip | Op::Tombstone));
            self.events += 1;
            let (Op::Refused, Some(note)) = (event.op, &event.note) else { continue };
            self.bad.push_back((self.records, self.events));
            while self.bad.pop_front_if(|(number, _)| *number + WINDOW <= self.records).is_some() {}
            if self.bad.len() >= TOO_MANY {
                let error = Error::input(format!(
                    "{TOO_MANY} of its last {WINDOW} records are bad, such as {}",
                    note.letter.describe()
                ))
                .with_cause(Cause::BadRecords);
                return Some(Verdict { error, events: end + 1 - self.bad[0].1 });
            }
        }
        None
    }

    /// Some records are found bad only against the stored rows, when they commit. Any dead letter is warned of.
    pub fn judge_commit(&mut self, table: &str, done: &Committed) -> Option<Error> {
        done.warn_of_dead_letters(table);
        self.committed = (self.committed.0 + done.records, self.committed.1 + done.dead_letters);
        if (self.committed.0 as u64) < WINDOW {
            return None;
        }
        let (records, dead_letters) = std::mem::take(&mut self.committed);
        (dead_letters * WINDOW as usize >= records * TOO_MANY).then(|| {
            let list = Remedy::inquiry("dead-letters list");
            Error::input(format!("{dead_letters} of its last {records} records are bad; {list} says why"))
                .with_cause(Cause::BadRecords)
                .with_remedies([list])
        })
    }
}
