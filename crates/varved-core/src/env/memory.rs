//! The one memory budget, and how it is shared out.
//!
//! | Share | Holds | When it is full |
//! |---|---|---|
//! | 1/4 | Decoded changes, until they are committed | Tables commit early, and stop reading |
//! | 1/6 | Cached filters | The least recently used is dropped |
//! | 1/4 | Merges of file slices | The next merge waits |
//! | 1/8 | Kafka's prefetch, and records waiting to be decoded | Fetching stops |
//! | 1/8 | Queries: Flight SQL and derived tables | They spill to disk, or fail |
//!
//! The rest is for the program itself, a commit's working space and the allocator's slack.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::Cache;
use crate::{Error, Result};

pub const DEFAULT_MEMORY_BYTES: usize = 1 << 30;
pub const MIN_MEMORY_BYTES: usize = 64 << 20;
/// Taken off the budget before it is shared out.
const PROGRAM_BYTES: usize = 32 << 20;

/// The size of this process, where that can be read.
pub fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse::<usize>().ok());
    Some(kib? * 1024)
}

pub struct Memory {
    pub cache: Cache,
    shared_bytes: usize,
    buffered: Arc<watch::Sender<usize>>,
    merges_kib: Arc<Semaphore>,
}

impl Memory {
    pub fn new(budget_bytes: usize) -> Self {
        let shared_bytes = budget_bytes.max(MIN_MEMORY_BYTES) - PROGRAM_BYTES;
        Self {
            cache: Cache::new(shared_bytes / 6),
            shared_bytes,
            buffered: Arc::new(watch::Sender::new(0)),
            merges_kib: Arc::new(Semaphore::new(shared_bytes / 4 / 1024)),
        }
    }

    pub fn source_bytes(&self) -> usize {
        self.shared_bytes / 8
    }

    pub fn query_bytes(&self) -> usize {
        self.shared_bytes / 8
    }

    /// The most that one commit holds. One fills while another is written.
    pub fn batch_bytes(&self) -> usize {
        // Arrow's strings have 32-bit offsets.
        (self.shared_bytes / 8).min(1 << 30)
    }

    fn buffer_bytes(&self) -> usize {
        self.shared_bytes / 4
    }

    /// Whether the tables together have used up the share for decoded changes.
    pub fn buffers_are_full(&self) -> bool {
        *self.buffered.borrow() >= self.buffer_bytes()
    }

    /// Waits until [`Self::buffers_are_full`] gives this answer.
    pub async fn until_buffers_full_is(&self, full: bool) {
        let limit = self.buffer_bytes();
        // `self` holds the sender, so the channel cannot close.
        let _ = self.buffered.subscribe().wait_for(|&bytes| (bytes >= limit) == full).await;
    }

    /// Counts decoded changes against their share, until the reservation is dropped.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let reservation = Reservation { buffered: self.buffered.clone(), bytes, limit: self.buffer_bytes() };
        reservation.change(|held| held + bytes);
        reservation
    }

    /// Waits for room to merge a file slice. One that needs more than the whole share runs alone.
    pub async fn reserve_merge(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let kib = (bytes.min(self.shared_bytes / 4) / 1024).min(u32::MAX as usize);
        self.merges_kib.clone().acquire_many_owned(kib as u32).await.map_err(Error::internal)
    }
}

/// Decoded changes that count against their share of the budget until this is dropped.
pub struct Reservation {
    buffered: Arc<watch::Sender<usize>>,
    bytes: usize,
    limit: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Wakes the waiting tables only when the total crosses the limit.
    fn change(&self, to: impl FnOnce(usize) -> usize) {
        self.buffered.send_if_modified(|held| {
            let was_full = *held >= self.limit;
            *held = to(*held);
            was_full != (*held >= self.limit)
        });
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.change(|held| held - self.bytes);
    }
}
