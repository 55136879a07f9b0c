//! Compactions whose base files Spark writes.
//!
//! They come from a job that `submit` starts, or from Hudi's own `run_compaction`, which `by_hand` finds on the
//! timeline. `check` compares either result with the plan.

pub mod by_hand;
pub mod check;
mod submit;

pub use by_hand::ByHand;
pub use submit::offer;
