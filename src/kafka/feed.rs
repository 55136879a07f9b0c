//! One table's share of the consumer: where each partition stands, and which should be fetched. A feed does no I/O
//! with Kafka itself, but tells the dispatcher what to do.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::error::TrySendError;
use varved_cdc::Records;
use varved_core::Error;
use varved_core::error::Doubt;
use varved_core::error::Remedy;
use varved_ingest::source::{Message, Outbox, Progress};
use varved_table::ledger::{LastRecord, Offsets, SourceState};
use varved_table::write::Epochs;

use super::cluster::Start;
use super::continuity::{Continuity, Verdict};
use super::native::{Description, Record};
use super::pace::Pace;

pub struct Feed {
    topic: String,
    pub description: Description,
    outbox: Outbox,
    partitions: Vec<Partition>,
    epochs: Epochs,
    /// A partition whose last record the broker must confirm, before anything more of it is taken.
    pub unconfirmed: Option<Unconfirmed>,
    /// The chunk that is being filled.
    filling: Records,
    /// Messages that have not yet been sent to the table. Fetching pauses while the table has no room for them.
    unsent: VecDeque<Message>,
    progress: Progress,
    /// Whether the table has been told that only held partitions have more.
    is_drained: bool,
    /// Whether reading stops at the ends that the partitions had at the start.
    is_bounded: bool,
    /// Whether the last message has been queued.
    is_over: bool,
}

/// A partition's last record, whose leader epoch is in doubt.
pub struct Unconfirmed {
    pub partition: i32,
    pub last: LastRecord,
}

struct Partition {
    /// The next offset to give to the table.
    next: i64,
    /// The oldest offset when reading began.
    first: i64,
    /// The end offset when reading began.
    end: i64,
    /// Whether the partition was added to the topic. If so, a key's records in it are later than those in the older
    /// partitions.
    is_new: bool,
    is_at_end: bool,
    is_assigned: bool,
    continuity: Continuity,
    pace: Pace,
}

impl Partition {
    /// Whether a bounded feed needs no more of the partition.
    fn is_read_to_end(&self) -> bool {
        self.next >= self.end && self.continuity.is_checked()
    }
}

/// What the dispatcher must do for a feed.
#[derive(Default)]
pub struct Requests {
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
                pace: Pace::default(),
            }
        };
        Self {
            topic: topic.into(),
            description,
            outbox,
            partitions: origin.starts.iter().map(partition).collect(),
            epochs: origin.epochs.clone(),
            unconfirmed: None,
            filling: Records::default(),
            unsent: VecDeque::new(),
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

    /// Whether the feed may soon have work even if Kafka sends nothing.
    pub fn is_busy(&self) -> bool {
        !self.filling.is_empty() || !self.unsent.is_empty() || !self.progress.held.is_empty()
    }

    /// Takes a record. Returns true once there is a whole chunk to hand over.
    pub fn push(&mut self, record: Record<'_>, chunk_bytes: usize) -> bool {
        if self.is_over {
            return false;
        }
        let Some(partition) = self.partitions.get_mut(record.partition as usize) else {
            return false;
        };
        if !partition.continuity.is_checked() || record.offset < partition.next {
            match partition.continuity.judge_record(record.offset, record.epoch, partition.next) {
                Verdict::Sound => {}
                verdict => {
                    self.apply_verdict(record.partition, verdict);
                    return false;
                }
            }
        }
        if self.is_bounded && record.offset >= partition.end {
            self.reach_end(record.partition, record.offset);
        } else if record.offset >= partition.next {
            partition.next = record.offset + 1;
            partition.is_at_end = false;
            partition.continuity.note_record(record.offset, record.epoch, &self.epochs);
            partition.pace.note_record(record.timestamp_ms, &self.progress);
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

    /// Notes that a partition has given every record before this offset. Offsets can be taken by the
    /// marker that ends a transaction, by aborted records, or by compacted ones.
    pub fn reach_end(&mut self, number: i32, offset: i64) {
        if self.is_over {
            return;
        }
        let Some(partition) = self.partitions.get_mut(number as usize) else { return };
        match partition.continuity.judge_end() {
            Verdict::Sound => {}
            verdict => return self.apply_verdict(number, verdict),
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

    pub fn apply_verdict(&mut self, number: i32, verdict: Verdict) {
        let Some(&Partition { next, first, .. }) = self.partitions.get(number as usize) else { return };
        match verdict {
            Verdict::Sound => {}
            Verdict::Doubtful(last) => self.unconfirmed = Some(Unconfirmed { partition: number, last }),
            Verdict::Lost => {
                let seek = Remedy::seek_to([(number, first)]);
                let error = Error::input(format!(
                    "Kafka has lost records of {} partition {number} that the table had read, as their leader epoch \
                     shows, so going on at offset {next} could skip those that took their place; \
                     {seek} reads the partition again",
                    self.topic
                ));
                let gap = Doubt::Gap(Some([(number, first)].into()));
                self.end(Message::Failed(error.at_record(number, next).with_remedies([seek]).with_doubt(gap)));
            }
        }
    }

    /// Ends the feed with a last message, after the records that it has.
    pub fn end(&mut self, last: Message) {
        if !self.is_over {
            self.is_over = true;
            self.queue_chunk();
            self.unsent.push_back(last);
        }
    }

    fn queue_chunk(&mut self) {
        if !self.filling.is_empty() {
            let next = self.filling.empty_like();
            self.unsent.push_back(Message::Records(std::mem::replace(&mut self.filling, next)));
        }
    }

    /// Sends the table what has been read. Fetching again costs far more than a short wait, so this waits up to
    /// `timeout` for room, unless an earlier wait has already run out.
    pub fn flush(&mut self, timeout: Duration) {
        let timeout = if self.unsent.is_empty() { timeout } else { Duration::ZERO };
        self.queue_chunk();
        let start = Instant::now();
        while let Some(message) = self.unsent.pop_front() {
            if let Err(TrySendError::Full(message)) = self.outbox.messages.try_send(message) {
                self.unsent.push_front(message);
                if start.elapsed() >= timeout {
                    return;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Takes note of the table's progress, tells it of an end, and works out what should be fetched now.
    pub fn requests(&mut self) -> Requests {
        let mut requests = Requests::default();
        if self.outbox.progress.has_changed().unwrap_or(true) {
            let progress = self.outbox.progress.borrow_and_update().clone();
            if progress.stored != self.progress.stored {
                requests.commit = progress.stored.clone();
                self.epochs.forget_before(&progress.stored);
            }
            self.progress = progress;
            self.is_drained = false;
        }
        self.announce_end();

        let held = &self.progress.held;
        let is_reading = !self.is_over && !self.is_dropped() && self.unsent.is_empty();
        // A new partition waits for the older ones, so that each key's records stay in order.
        let old_are_drained = (0..)
            .zip(&self.partitions)
            .all(|(number, old)| old.is_new || old.next >= old.end || held.contains(&number));
        let may_read = |number: i32, partition: &Partition| {
            let is_done = self.is_bounded && partition.is_read_to_end();
            !is_done && !held.contains(&number) && (old_are_drained || !partition.is_new)
        };
        let with_more = (0..)
            .zip(&self.partitions)
            .filter(|&(number, partition)| may_read(number, partition) && !partition.is_at_end);
        let slowest = with_more.map(|(_, partition)| partition.pace.reached()).min();
        let now = Instant::now();
        for (number, partition) in (0..).zip(&mut self.partitions) {
            let is_ahead = partition.pace.waits_for(slowest, now);
            let is_wanted = is_reading && !is_ahead && may_read(number, partition);
            if is_wanted != partition.is_assigned {
                if is_wanted {
                    requests.assign.insert(number, partition.continuity.resume_at(partition.next));
                } else {
                    requests.unassign.insert(number, partition.next);
                }
                partition.is_assigned = is_wanted;
                partition.is_at_end = false;
            }
        }
        requests
    }

    /// Tells the table if a bounded feed has ended, or if only held partitions have more.
    fn announce_end(&mut self) {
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
            self.queue_chunk();
            self.unsent.push_back(Message::Drained(self.progress.held.clone()));
        }
        if !self.unsent.is_empty() {
            self.flush(Duration::ZERO);
        }
    }
}
