//! One table's share of the consumer: where each partition stands, and which should be fetched. It does no I/O with
//! Kafka itself.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::error::TrySendError;

use super::native::{Description, Record};
use crate::cdc::Records;
use crate::ledger::Offsets;
use crate::source::{Message, Outbox, Progress};
use crate::table::write::Origin;

pub struct Feed {
    pub description: Description,
    outbox: Outbox,
    partitions: Vec<Partition>,
    filling: Records,
    /// What the table had no room for. Nothing is fetched while there is any.
    overflow: VecDeque<Message>,
    progress: Progress,
    /// Whether the table has been told that only held partitions have more.
    is_drained: bool,
    /// Whether reading stops at the ends that the partitions had at the start.
    is_bounded: bool,
    is_over: bool,
}

struct Partition {
    next: i64,
    /// Its end when reading began.
    end: i64,
    /// It was added to the topic, so a key's records in it are later than those in the older partitions.
    is_new: bool,
    is_at_end: bool,
    is_assigned: bool,
}

/// What the consumer must do for a feed. Each is a partition and an offset.
#[derive(Default)]
pub struct Orders {
    pub assign: Offsets,
    pub unassign: Offsets,
    pub commit: Offsets,
}

impl Feed {
    pub fn new(outbox: Outbox, description: Description, origin: &Origin, stored: &Offsets, is_bounded: bool) -> Self {
        let partition = |(number, &next): (&i32, &i64)| Partition {
            next,
            end: origin.ends.get(number).copied().unwrap_or(next),
            is_new: !stored.is_empty() && !stored.contains_key(number),
            is_at_end: false,
            is_assigned: false,
        };
        let partitions = origin.starts.iter().map(partition).collect();
        let (filling, overflow, progress) = Default::default();
        Self {
            description,
            outbox,
            partitions,
            filling,
            overflow,
            progress,
            is_drained: false,
            is_bounded,
            is_over: false,
        }
    }

    /// Whether the table has let go of its subscription.
    pub fn is_dropped(&self) -> bool {
        self.outbox.messages.is_closed()
    }

    /// Whether a look at it soon could find something to do, with no word from Kafka.
    pub fn is_busy(&self) -> bool {
        !self.filling.is_empty() || !self.overflow.is_empty() || !self.progress.held.is_empty()
    }

    /// Returns true once there is a whole chunk to hand over.
    pub fn push(&mut self, record: Record<'_>, chunk_bytes: usize) -> bool {
        let Some(partition) = self.partitions.get_mut(record.partition as usize).filter(|_| !self.is_over) else {
            return false;
        };
        if self.is_bounded && record.offset >= partition.end {
            self.reach(record.partition, record.offset);
        } else if record.offset >= partition.next {
            (partition.next, partition.is_at_end) = (record.offset + 1, false);
            self.filling.push(record.partition, record.offset, record.key, record.value, record.headers);
        }
        self.filling.bytes() >= chunk_bytes
    }

    /// Notes that a partition has no record before this offset that it has not given. Offsets can be taken by the
    /// marker that ends a transaction, by aborted records, or by compacted ones.
    pub fn reach(&mut self, number: i32, offset: i64) {
        let Some(partition) = self.partitions.get_mut(number as usize).filter(|_| !self.is_over) else { return };
        let offset = if self.is_bounded { offset.min(partition.end) } else { offset };
        partition.is_at_end = true;
        if offset > partition.next {
            partition.next = offset;
            self.filling.push_marker(number, offset - 1);
        }
    }

    /// Ends the feed with a last message, after the records that it has.
    pub fn end(&mut self, last: Message) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.seal_chunk();
            self.overflow.push_back(last);
        }
    }

    fn seal_chunk(&mut self) {
        if !self.filling.is_empty() {
            let next = self.filling.emptied();
            self.overflow.push_back(Message::Records(std::mem::replace(&mut self.filling, next)));
        }
    }

    /// Hands the table what there is. Fetching again costs far more than a short wait, so it waits a while for room,
    /// unless the table has already used up that patience.
    pub fn hand_over(&mut self, patience: Duration) {
        let patience = if self.overflow.is_empty() { patience } else { Duration::ZERO };
        self.seal_chunk();
        let start = Instant::now();
        while let Some(message) = self.overflow.pop_front() {
            if let Err(TrySendError::Full(message)) = self.outbox.messages.try_send(message) {
                self.overflow.push_front(message);
                if start.elapsed() >= patience {
                    return;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Takes note of the table's progress, tells it of an end, and works out what should be fetched now.
    pub fn orders(&mut self) -> Orders {
        let mut orders = Orders::default();
        if self.outbox.progress.has_changed().unwrap_or(true) {
            let progress = self.outbox.progress.borrow_and_update().clone();
            if progress.stored != self.progress.stored {
                orders.commit = progress.stored.clone();
            }
            (self.progress, self.is_drained) = (progress, false);
        }
        self.announce();

        let held = &self.progress.held;
        let is_reading = !self.is_over && !self.is_dropped() && self.overflow.is_empty();
        let old_are_drained = (0..)
            .zip(&self.partitions)
            .all(|(number, old)| old.is_new || old.next >= old.end || held.contains(&number));
        for (number, partition) in (0..).zip(&mut self.partitions) {
            let is_done = self.is_bounded && partition.next >= partition.end;
            let is_wanted = is_reading && !is_done && !held.contains(&number) && (old_are_drained || !partition.is_new);
            if is_wanted != partition.is_assigned {
                if is_wanted { &mut orders.assign } else { &mut orders.unassign }.insert(number, partition.next);
                (partition.is_assigned, partition.is_at_end) = (is_wanted, false);
            }
        }
        orders
    }

    fn announce(&mut self) {
        let has_more =
            |partition: &Partition| if self.is_bounded { partition.next < partition.end } else { !partition.is_at_end };
        let unread: BTreeSet<i32> = (0..)
            .zip(&self.partitions)
            .filter(|(_, partition)| has_more(partition))
            .map(|(number, _)| number)
            .collect();
        if self.is_bounded && unread.is_empty() {
            self.end(Message::End);
        } else if !self.is_drained
            && (self.progress.wants_drained || !self.progress.held.is_empty())
            && unread.is_subset(&self.progress.held)
        {
            self.is_drained = true;
            self.seal_chunk();
            self.overflow.push_back(Message::Drained(self.progress.held.clone()));
        }
        if !self.overflow.is_empty() {
            self.hand_over(Duration::ZERO);
        }
    }
}
