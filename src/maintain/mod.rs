//! Upkeep of a table. All of it is safe beside a running daemon, and after a crash at any step.

pub mod compact;
mod seek;
mod verify;

pub use seek::{Seek, seek};
pub use verify::{Finding, Severity, repair, verify};
