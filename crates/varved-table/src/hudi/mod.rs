//! The names and bytes of Hudi's table version 8. Nothing here does I/O.
//!
//! `docs/internals/formats.md` lists the rules that stock readers rely on.

pub mod avro;
pub mod base;
pub mod checkpoint;
mod datum;
mod flat;
pub mod foreign;
pub mod history;
pub mod log;
pub mod metadata;
pub mod paths;
pub mod properties;
pub mod timeline;
