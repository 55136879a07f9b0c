//! Notices that a broker has lost records that a table has read.
//!
//! A table reads offsets 2 and 3. The leader dies, and the next one has only 0 and 1. It gives 2, 3 and 4 to new
//! records. Going on at 4 would skip two of them, and no offset would show it. The leader's epoch does (KIP-320): two
//! logs that have a record at one offset with one epoch are equal up to there.
//!
//! librdkafka checks epochs while it fetches, but not when a partition is assigned. So every assignment starts at the
//! last record that was read, whose epoch must be the same. If compaction has removed that record, the broker is asked
//! where its epoch ended.

use varved_table::ledger::LastRecord;
use varved_table::write::Epochs;

pub struct Continuity {
    partition: i32,
    /// `None` until there is a record with an epoch.
    last: Option<LastRecord>,
    /// Whether a record has come since the last marker.
    is_in_run: bool,
    check: Check,
}

/// How far the check of the last record has come since the partition was assigned.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Passed,
    /// The last record is being fetched again, to compare its epoch.
    Rereading,
    /// librdkafka gives nothing more unless the broker confirms the last record.
    AskingBroker,
}

/// What a record, or the end of a partition, shows of the records that were read before.
pub enum Verdict {
    Sound,
    /// The consumer must have the broker confirm this record, and fetch again.
    Doubtful(LastRecord),
    Lost,
}

impl Continuity {
    pub fn new(partition: i32, last: Option<LastRecord>, epochs: &Epochs) -> Self {
        if let Some(last) = last {
            epochs.begin_run(partition, last.offset, Some(last.epoch));
            epochs.end_run(partition, last.offset);
        }
        let check = if last.is_some() { Check::Rereading } else { Check::Passed };
        Self { partition, last, is_in_run: false, check }
    }

    pub fn is_checked(&self) -> bool {
        self.check == Check::Passed
    }

    pub fn is_asking_broker(&self) -> bool {
        self.check == Check::AskingBroker
    }

    /// The offset at which to assign the partition, given its next unread offset. This starts a new check.
    pub fn resume_at(&mut self, next: i64) -> i64 {
        let Some(last) = self.last else { return next };
        self.check = Check::Rereading;
        last.offset
    }

    pub fn judge_record(&mut self, offset: i64, epoch: Option<i32>, next: i64) -> Verdict {
        let Some(last) = self.last.filter(|last| offset >= last.offset) else { return Verdict::Sound };
        let is_same_epoch = epoch.is_none_or(|epoch| epoch == last.epoch);
        // The offsets between the last record and the next held none when they were read.
        let is_replaced = if offset == last.offset { !is_same_epoch } else { offset < next };
        if is_replaced {
            return Verdict::Lost;
        }
        if is_same_epoch {
            self.check = Check::Passed;
        }
        self.judge_end()
    }

    /// Judges a partition that has ended, or has gone on in a later epoch.
    pub fn judge_end(&mut self) -> Verdict {
        if self.check == Check::Rereading
            && let Some(last) = self.last
        {
            self.check = Check::AskingBroker;
            return Verdict::Doubtful(last);
        }
        self.check = Check::Passed;
        Verdict::Sound
    }

    /// Notes a record that is handed to the table.
    pub fn note_record(&mut self, offset: i64, epoch: Option<i32>, epochs: &Epochs) {
        if !self.is_in_run || self.last.map(|last| last.epoch) != epoch {
            epochs.begin_run(self.partition, offset, epoch);
            self.is_in_run = true;
        }
        self.last = epoch.map(|epoch| LastRecord { offset, epoch });
    }

    /// Notes that offsets without a record are handed to the table.
    pub fn note_marker(&mut self, epochs: &Epochs) {
        if self.is_in_run
            && let Some(last) = self.last
        {
            epochs.end_run(self.partition, last.offset);
        }
        self.is_in_run = false;
    }
}
