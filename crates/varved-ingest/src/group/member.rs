//! One table of a group: its waiting records, and its share of the transaction that is being written.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use varved_core::changes::{ChangeBatch, Event};
use varved_core::env::Reservation;
use varved_core::{Error, Result};
use varved_table::ledger::{Mark, Offsets};
use varved_table::table::{Table, Transaction};
use varved_table::write::{Committed, Force, Origin, Writer};

use crate::Committer;
use crate::health::Health;
use crate::source::{Progress, TopicIdCheck};

pub type Ends = BTreeMap<i32, (i64, Arc<Mark>)>;

pub struct Member {
    pub table: Table,
    pub origin: Origin,
    pub progress: watch::Sender<Progress>,
    pub topic_id_check: Option<Arc<dyn TopicIdCheck>>,
    pub max_records: usize,
    pub health: Health,
    /// It commits no records, and only sees to what is due between commits.
    pub committer: Committer,
    pub waiting: Vec<(ChangeBatch, Reservation)>,
    pub staging: Option<Staging>,
    /// Whether every record that its topic had at the last look is committed.
    pub is_drained: bool,
}

pub struct Staging {
    writer: Writer,
    /// Records that wait for one in another partition.
    held: Vec<ChangeBatch>,
    marks: BTreeMap<i32, Mark>,
    pub done: Committed,
}

fn is_within(ends: &Ends, event: &Event) -> bool {
    ends.get(&event.partition).is_some_and(|(end, _)| event.offset < *end)
}

impl Member {
    pub fn blamed(&self, error: Error) -> Error {
        error.in_table(&self.table.state().settings.name)
    }

    /// Whether its records must be read again, from what is stored now.
    pub fn is_overtaken(&self) -> bool {
        self.origin.is_overtaken(&self.table)
    }

    /// Writes the waiting records up to these ends. `boundaries` is given with the last of a transaction.
    pub async fn write(
        &mut self,
        transaction: &mut Transaction,
        ends: &Ends,
        boundaries: Option<&Offsets>,
    ) -> Result<()> {
        if self.staging.is_none() && !ends.is_empty() {
            let writer = Writer::new(&transaction.join(&self.table, false).await?, self.origin.clone(), usize::MAX);
            self.staging =
                Some(Staging { writer, held: Vec::new(), marks: BTreeMap::new(), done: Committed::default() });
        }
        let Some(Staging { writer, held, marks, done }) = &mut self.staging else { return Ok(()) };
        for (part, _) in self.waiting.iter().filter(|(part, _)| part.events.iter().any(|event| is_within(ends, event)))
        {
            held.push(part.filter(|event| is_within(ends, event))?);
        }
        marks.extend(ends.iter().map(|(partition, (_, mark))| (*partition, Mark::clone(mark))));
        // Both halves of a key change are in one source transaction, so at its end there is nothing to wait for.
        let written = writer.write(held, if boundaries.is_some() { Force::All } else { Force::No }, done).await;
        if written.is_err() {
            // Any later writer clears up what this cannot.
            let _ = writer.release().await;
        }
        if let Some(boundaries) = boundaries {
            transaction.amend(&self.table, |cursor| {
                cursor.marks.extend(marks.clone());
                cursor.boundaries.clone_from(boundaries);
            });
        }
        written
    }

    pub fn forget(&mut self, ends: &Ends) -> Result<()> {
        self.waiting.retain(|(part, _)| !part.events.iter().all(|event| is_within(ends, event)));
        for (part, reservation) in
            self.waiting.iter_mut().filter(|(part, _)| part.events.iter().any(|event| is_within(ends, event)))
        {
            *part = part.filter(|event| !is_within(ends, event))?;
            *reservation = self.table.env().memory.reserve(part.bytes());
        }
        Ok(())
    }
}
