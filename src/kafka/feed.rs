//! One table's share of the consumer: where each partition stands, and which should be fetched. It does no I/O with
//! Kafka itself.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::error::TrySendError;
use varved_cdc::Records;
use varved_core::Error;
use varved_core::error::Remedy;
use varved_ingest::source::{Message, Outbox, Progress};
use varved_table::ledger::{LastRecord, Offsets, SourceState};
use varved_table::write::Epochs;

use super::cluster::Start;
use super::continuity::{Continuity, Verdict};
use super::native::{Description, Record};

pub struct Feed {
    topic: String,
    pub description: Description,
    outbox: Outbox,
    partitions: Vec<Partition>,
    epochs: Epochs,
    /// A partition whose last record the broker must confirm, before anything more of it is taken.
    pub doubt: Option<(i32, LastRecord)>,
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
    /// Its oldest offset and its end, when reading began.
    first: i64,
    end: i64,
    /// It was added to the topic, so a key's records in it are later than those in the older partitions.
    is_new: bool,
    is_at_end: bool,
    is_assigned: bool,
    continuity: Continuity,
}

impl Partition {
    /// Whether a reading that stops at the ends needs no more of it.
    fn is_read_to_end(&self) -> bool {
        self.next >= self.end && self.continuity.is_checked()
    }
}

/// What the consumer must do for a feed. Each is a partition and an offset.
#[derive(Default)]
pub struct Orders {
    pub assign: Offsets,
    pub unassign: Offsets,
    pub commit: Offsets,
}

impl Feed {
    pub fn new(topic: &str, outbox: Outbox, start: Start, source_state: &SourceState, is_bounded: bool) -> Self {
        let Start { origin, description, firsts } = start;
        let stored = &source_state.offsets;
        let partition = |(number, &next): (&i32, &i64)| {
            let first = firsts.get(number).copied().unwrap_or(next);
            // A record that has expired can no longer be compared.
            let last =
                source_state.last_records.get(number).copied().filter(|last| (first..next).contains(&last.offset));
            Partition {
                next,
                first,
                end: origin.ends.get(number).copied().unwrap_or(next),
                is_new: !stored.is_empty() && !stored.contains_key(number),
                is_at_end: false,
                is_assigned: false,
                continuity: Continuity::new(*number, last, &origin.epochs),
            }
        };
        Self {
            topic: topic.into(),
            description,
            outbox,
            partitions: origin.starts.iter().map(partition).collect(),
            epochs: origin.epochs.clone(),
            doubt: None,
            filling: Records::default(),
            overflow: VecDeque::new(),
            progress: Progress::default(),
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
        if !partition.continuity.is_checked() || record.offset < partition.next {
            match partition.continuity.judge_record(record.offset, record.epoch, partition.next) {
                Verdict::Sound => {}
                verdict => {
                    self.heed(record.partition, verdict);
                    return false;
                }
            }
        }
        if self.is_bounded && record.offset >= partition.end {
            self.reach(record.partition, record.offset);
        } else if record.offset >= partition.next {
            (partition.next, partition.is_at_end) = (record.offset + 1, false);
            partition.continuity.note_record(record.offset, record.epoch, &self.epochs);
            let Record { partition, offset, timestamp_ms, key, value, ref headers, .. } = record;
            self.filling.push(varved_cdc::Record {
                partition,
                offset,
                timestamp_ms,
                key,
                value,
                headers,
                is_marker: false,
            });
        }
        self.filling.bytes() >= chunk_bytes
    }

    /// Notes that a partition has no record before this offset that it has not given. Offsets can be taken by the
    /// marker that ends a transaction, by aborted records, or by compacted ones.
    pub fn reach(&mut self, number: i32, offset: i64) {
        let Some(partition) = self.partitions.get_mut(number as usize).filter(|_| !self.is_over) else { return };
        match partition.continuity.judge_end() {
            Verdict::Sound => {}
            verdict => return self.heed(number, verdict),
        }
        let offset = if self.is_bounded { offset.min(partition.end) } else { offset };
        partition.is_at_end = true;
        if offset > partition.next {
            partition.next = offset;
            partition.continuity.note_marker(&self.epochs);
            self.filling.push_marker(number, offset - 1);
        }
    }

    /// Whether the broker has been asked to confirm a partition's last record, and has not yet.
    pub fn is_asking_broker(&self, number: i32) -> bool {
        self.partitions.get(number as usize).is_some_and(|partition| partition.continuity.is_asking_broker())
    }

    pub fn heed(&mut self, number: i32, verdict: Verdict) {
        let Some(&Partition { next, first, .. }) = self.partitions.get(number as usize) else { return };
        match verdict {
            Verdict::Sound => {}
            Verdict::Doubtful(last) => self.doubt = Some((number, last)),
            Verdict::Lost => {
                let seek = Remedy::seek_to([(number, first)]);
                let error = Error::input(format!(
                    "Kafka has lost records of {} partition {number} that the table had read, as their leader epoch \
                     shows, so going on at offset {next} could skip those that took their place; \
                     {seek} reads the partition again",
                    self.topic
                ));
                self.end(Message::Failed(error.at_record(number, next).with_remedies([seek])));
            }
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
                self.epochs.forget_before(&progress.stored);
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
            let is_done = self.is_bounded && partition.is_read_to_end();
            let is_wanted = is_reading && !is_done && !held.contains(&number) && (old_are_drained || !partition.is_new);
            if is_wanted != partition.is_assigned {
                if is_wanted {
                    orders.assign.insert(number, partition.continuity.resume_at(partition.next));
                } else {
                    orders.unassign.insert(number, partition.next);
                }
                (partition.is_assigned, partition.is_at_end) = (is_wanted, false);
            }
        }
        orders
    }

    fn announce(&mut self) {
        let has_more =
            |partition: &Partition| if self.is_bounded { !partition.is_read_to_end() } else { !partition.is_at_end };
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
