//! The leader epochs of the records that have been read, so that a commit can store that of each partition's last.
//!
//! An epoch changes only with a partition's leader. So the source notes runs of records here, and no record carries
//! one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use varved_core::env::lock;

use crate::ledger::{LastRecord, Offsets};

/// Each partition's runs, oldest first. The topic's reader adds them, and the table's writer looks them up.
#[derive(Debug, Clone, Default)]
pub struct Epochs(Arc<Mutex<BTreeMap<i32, VecDeque<Run>>>>);

/// Records of one epoch, with no transaction marker among them.
#[derive(Debug)]
struct Run {
    first_offset: i64,
    /// Known once a marker follows the run.
    last_offset: Option<i64>,
    epoch: Option<i32>,
}

impl Epochs {
    pub fn begin_run(&self, partition: i32, first_offset: i64, epoch: Option<i32>) {
        lock(&self.0).entry(partition).or_default().push_back(Run { first_offset, last_offset: None, epoch });
    }

    pub fn end_run(&self, partition: i32, last_offset: i64) {
        if let Some(run) = lock(&self.0).get_mut(&partition).and_then(VecDeque::back_mut) {
            run.last_offset = Some(last_offset);
        }
    }

    /// Drops the runs that no later commit can end in.
    pub fn forget_before(&self, stored: &Offsets) {
        for (partition, runs) in lock(&self.0).iter_mut() {
            while runs.get(1).is_some_and(|second| stored.get(partition) > Some(&second.first_offset)) {
                runs.pop_front();
            }
        }
    }

    /// The last record up to an offset, which is that of a record or a marker. `None` if its epoch is unknown.
    pub(super) fn last_record(&self, partition: i32, up_to: i64) -> Option<LastRecord> {
        let partitions = lock(&self.0);
        let run = partitions.get(&partition)?.iter().rfind(|run| run.first_offset <= up_to)?;
        Some(LastRecord { offset: run.last_offset.map_or(up_to, |last| last.min(up_to)), epoch: run.epoch? })
    }
}
