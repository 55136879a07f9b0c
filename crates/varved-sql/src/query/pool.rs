//! The memory that queries share.
//!
//! In DataFusion's fair pool, sorts grow until it is full, and then fail for want of the little that spilling takes. So
//! half of the memory is held back for the operators that have nothing to spill.

use std::fmt;

use datafusion::error::Result;
use datafusion::execution::memory_pool::{FairSpillPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation};

#[derive(Debug)]
pub struct Pool {
    shared: FairSpillPool,
    limit_bytes: usize,
}

impl Pool {
    pub fn new(limit_bytes: usize) -> Self {
        Self { shared: FairSpillPool::new(limit_bytes / 2), limit_bytes }
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "varved"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.shared.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.shared.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.shared.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.shared.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let can_spill = reservation.consumer().can_spill() && reservation.size() > 0;
        match self.shared.try_grow(reservation, bytes) {
            Err(_) if !can_spill && self.reserved() + bytes <= self.limit_bytes => self.grow(reservation, bytes),
            granted => granted?,
        }
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.shared.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit_bytes)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shared.fmt(f)
    }
}
