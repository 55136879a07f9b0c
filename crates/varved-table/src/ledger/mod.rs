//! The ledger: a numbered log in which every change to a table is decided.
//!
//! Hudi names its instants by time, so two writers never collide on a name, and a create-only put on the timeline
//! fences nobody. Here they do collide: whoever creates entry N+1 has decided what follows entry N. Hudi's timeline is
//! written afterwards, from the entry.

mod backend;
mod commit_kind;
mod entry;
mod envelope;
mod postgres;
mod seen;
mod site;
mod store;
mod transfer;
mod upkeep;

pub use backend::{FENCED, Ledger, Member};
pub use commit_kind::{CommitKind, Reason};
pub use entry::*;
pub use envelope::{decode, encode};
pub use postgres::{Database, without_password};
pub use seen::*;
pub use site::{Forward, LedgerLocation, Membership, TablePointer};
use store::StoreLedger;
pub use transfer::{clear, copy_entries, copy_own, move_ledger};
pub use upkeep::*;

/// Where varved keeps its own files in a table. Stock readers ignore it.
pub const OWN_FOLDER: &str = ".hoodie/varved";
