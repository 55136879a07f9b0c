//! Keeps resident memory within the budget.
//!
//! The allocator holds freed memory for a second, since taking it from the kernel again is slow. A busy process frees
//! hundreds of megabytes in that time, and reuses much of it only in part. So near the budget, memory goes back to the
//! kernel the moment that it is freed.

use std::time::Duration;

use varved_core::env::resident_bytes;

/// Tells the allocator whether to give memory back to the kernel at once.
pub type Trim = fn(bool);

/// Trimming starts and stops at different shares of the budget, so that it does not flap. A busy process seldom falls
/// far below the start, so a much lower stop would leave it trimming for good.
const START_PERCENT: usize = 75;
const STOP_PERCENT: usize = 65;
/// From this share of the budget on, memory is measured at the short interval.
const WATCH_PERCENT: usize = 40;
const SHORT_INTERVAL: Duration = Duration::from_millis(10);
const LONG_INTERVAL: Duration = Duration::from_millis(100);

/// Watches the process's memory for as long as it runs. Returns only if the resident size cannot be read.
pub fn keep_within(budget_bytes: usize, trim: Trim) {
    let mut is_trimming = false;
    while let Some(bytes) = resident_bytes() {
        let percent = bytes / (budget_bytes / 100);
        let threshold = if is_trimming { STOP_PERCENT } else { START_PERCENT };
        let should_trim = percent >= threshold;
        if should_trim != is_trimming {
            is_trimming = should_trim;
            trim(is_trimming);
        }
        std::thread::sleep(if percent >= WATCH_PERCENT { SHORT_INTERVAL } else { LONG_INTERVAL });
    }
}
