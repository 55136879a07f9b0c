//! The types that all of varved's crates share: errors, settings, schemas, keys and decoded changes.
//!
//! This crate is a part of varved, and its interface may change in any release. Programs use the crate `varved`.

#![deny(unsafe_code)]

pub mod changes;
pub mod config;
mod dead_letter;
pub mod env;
pub mod error;
pub mod folders;
mod instant;
pub mod key;
pub mod partition;
pub mod position;
pub mod schema;
pub mod text_file;
pub mod time_folders;
pub mod varint;

pub use dead_letter::DeadLetter;
pub use error::{Error, ErrorKind, Result};
pub use instant::Instant;
