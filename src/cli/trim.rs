//! Keeps resident memory near what is really in use.
//!
//! The allocator holds freed memory for a second, since taking it from the kernel again is slow. A busy process frees
//! hundreds of megabytes in that time, so near the budget it is given back at once.

use std::time::Duration;

/// Makes the allocator give its free memory back to the kernel.
pub type Trim = fn();

const WHEN_NEAR: Duration = Duration::from_millis(15);
const WHEN_FAR: Duration = Duration::from_millis(100);

/// It returns only where the size of a process cannot be read.
pub fn keep_within(budget_bytes: usize, trim: Trim) -> Option<()> {
    loop {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let kib: usize =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse().ok())?;
        let percent = kib * 1024 / (budget_bytes / 100);
        if percent >= 65 {
            trim();
        }
        std::thread::sleep(if percent >= 40 { WHEN_NEAR } else { WHEN_FAR });
    }
}
