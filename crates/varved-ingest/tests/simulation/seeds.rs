//! Which seeds a test runs, and how a failure tells its seed.

use std::ops::Range;
use std::panic::{UnwindSafe, catch_unwind};

/// The seeds in `VARVED_SEEDS`, or else the test's own.
pub fn chosen_or(default_seeds: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("VARVED_SEEDS") else { return default_seeds };
    let (from, to) = text.split_once("..").expect("VARVED_SEEDS is a range, such as 0..1000");
    from.parse().unwrap()..to.parse().unwrap()
}

/// Runs one seed. If the run panics, this says how to repeat it.
pub fn name_on_failure<T>(seed: u64, run: impl FnOnce() -> T + UnwindSafe) -> T {
    catch_unwind(run).unwrap_or_else(|_| panic!("run it again with VARVED_SEEDS={seed}..{}", seed + 1))
}
