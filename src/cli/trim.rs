//! Keeps resident memory within the budget.
//!
//! The allocator holds freed memory for a second, since taking it from the kernel again is slow. A busy process frees
//! hundreds of megabytes in that time, and reuses much of it only in part. So near the budget, memory goes back to the
//! kernel the moment that it is freed.

use std::time::Duration;

use varved_core::env::resident_bytes;

/// Tells the allocator whether to give memory back to the kernel at once.
pub type Trim = fn(bool);

/// In percent of the budget.
const TRIM_FROM: usize = 75;
const TRIM_DOWN_TO: usize = 50;
const WHEN_NEAR: Duration = Duration::from_millis(10);
const WHEN_FAR: Duration = Duration::from_millis(100);

/// It returns only where the size of a process cannot be read.
pub fn keep_within(budget_bytes: usize, trim: Trim) -> Option<()> {
    let mut is_trimming = false;
    loop {
        let percent = resident_bytes()? / (budget_bytes / 100);
        if is_trimming != (percent >= if is_trimming { TRIM_DOWN_TO } else { TRIM_FROM }) {
            is_trimming = !is_trimming;
            trim(is_trimming);
        }
        std::thread::sleep(if percent >= 40 { WHEN_NEAR } else { WHEN_FAR });
    }
}
