//! Keeps resident memory within the budget.
//!
//! The allocator holds freed memory for a second, since taking it from the kernel again is slow. A busy process frees
//! hundreds of megabytes in that time, and reuses much of it only in part. So near the budget, memory goes back to the
//! kernel the moment that it is freed.

use std::time::Duration;

use varved_core::env::resident_bytes;

/// Tells the allocator what to do with freed memory.
pub type Trim = fn(Trimming);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trimming {
    Off,
    /// Freed memory goes back to the kernel at once, apart from this many bytes of large buffers that are kept for reuse.
    AtOnce {
        pool_bytes: usize,
    },
}

/// Trimming starts and stops at different shares of the budget, so that it does not flap. A busy process seldom falls
/// far below the start, so a much lower stop would leave it trimming for good.
const START_PERCENT: usize = 70;
const STOP_PERCENT: usize = 60;
/// The share of the budget that large buffers may keep. It shrinks in two steps as memory nears the budget.
const POOL_PERCENT: usize = 20;
const SMALL_POOL_PERCENT: usize = 8;
const SMALL_POOL_FROM_PERCENT: usize = 84;
const NO_POOL_FROM_PERCENT: usize = 88;
/// From this share of the budget on, memory is measured at the short interval.
const WATCH_PERCENT: usize = 40;
const SHORT_INTERVAL: Duration = Duration::from_millis(10);
const LONG_INTERVAL: Duration = Duration::from_millis(100);

/// Watches the process's memory for as long as it runs. Returns only if the resident size cannot be read.
pub fn keep_within(budget_bytes: usize, trim: Trim) {
    let one_percent = budget_bytes / 100;
    let mut trimming = Trimming::Off;
    trim(trimming);
    while let Some(bytes) = resident_bytes() {
        let percent = bytes / one_percent;
        let threshold = if trimming == Trimming::Off { START_PERCENT } else { STOP_PERCENT };
        let wanted = match percent {
            NO_POOL_FROM_PERCENT.. => Trimming::AtOnce { pool_bytes: 0 },
            SMALL_POOL_FROM_PERCENT.. => Trimming::AtOnce { pool_bytes: SMALL_POOL_PERCENT * one_percent },
            _ if percent >= threshold => Trimming::AtOnce { pool_bytes: POOL_PERCENT * one_percent },
            _ => Trimming::Off,
        };
        if wanted != trimming {
            trimming = wanted;
            trim(trimming);
        }
        std::thread::sleep(if percent >= WATCH_PERCENT { SHORT_INTERVAL } else { LONG_INTERVAL });
    }
}
