//! Compactions whose base files Spark writes.
//!
//! They come from a job that `submit` starts, or from Hudi's own `run_compaction`, which `external_run` finds on the
//! timeline. `check` compares either result with the plan.

pub mod check;
pub mod external_run;
mod submit;

pub use external_run::ExternalRun;
pub use submit::offer;
