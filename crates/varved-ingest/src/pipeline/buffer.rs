//! Decoded changes that wait for their commit.

use std::collections::VecDeque;

use tokio::time::Instant;
use varved_core::changes::ChangeBatch;
use varved_core::env::{Memory, Reservation};

/// Changes, with their hold on the memory budget.
#[derive(Default)]
pub struct Batch {
    pub parts: Vec<ChangeBatch>,
    pub memory: Vec<Reservation>,
}

pub struct Buffer {
    parts: VecDeque<(ChangeBatch, Reservation, Instant)>,
    records: usize,
    bytes: usize,
    max_records: usize,
    max_bytes: usize,
}

impl Buffer {
    pub fn new(max_records: usize, max_bytes: usize) -> Self {
        Self { parts: VecDeque::new(), records: 0, bytes: 0, max_records, max_bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.records >= self.max_records || self.bytes >= self.max_bytes
    }

    /// When its oldest record came.
    pub fn since(&self) -> Option<Instant> {
        self.parts.front().map(|(.., arrival)| *arrival)
    }

    pub fn parts(&self) -> impl Iterator<Item = &ChangeBatch> {
        self.parts.iter().map(|(part, ..)| part)
    }

    /// A part never straddles the end of a commit.
    pub fn push(&mut self, part: &ChangeBatch, memory: &Memory) {
        let mut from = 0;
        while from < part.len() {
            let room = self.max_records - self.records % self.max_records;
            let to = part.len().min(from.saturating_add(room));
            let piece = part.slice(from, to);
            let reservation = memory.reserve(piece.bytes());
            (self.records, self.bytes) = (self.records + piece.len(), self.bytes + reservation.bytes());
            self.parts.push_back((piece, reservation, Instant::now()));
            from = to;
        }
    }

    /// Takes the records of one commit.
    pub fn take(&mut self) -> Batch {
        let (mut batch, mut records) = (Batch::default(), 0);
        while records < self.max_records
            && let Some((part, reservation, _)) = self.parts.pop_front()
        {
            records += part.len();
            self.bytes -= reservation.bytes();
            batch.parts.push(part);
            batch.memory.push(reservation);
        }
        self.records -= records;
        batch
    }

    /// Drops the newest records.
    pub fn drop_last(&mut self, mut records: usize, memory: &Memory) {
        while records > 0
            && let Some((part, reservation, _)) = self.parts.pop_back()
        {
            (self.records, self.bytes) = (self.records - part.len(), self.bytes - reservation.bytes());
            self.push(&part.slice(0, part.len().saturating_sub(records)), memory);
            records = records.saturating_sub(part.len());
        }
    }
}
