//! The interface that each of the ledger's back ends implements, and the guarantees that it must give.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use varved_core::{Instant, Result};

use crate::storage::Created;

/// Added to the GC boundary to fence a ledger, which says that the table has left it or has not yet arrived.
pub const FENCED: u64 = 1 << 62;
/// An entry names its writer within this many bytes of its start.
pub const ENTRY_START_BYTES: u64 = 200;

/// One table's view of a ledger. The tables of a group share its entries and members, and each has its own checkpoints,
/// claims and GC boundary. In a key-value store those are five ranges of keys, and the values are opaque text.
///
/// A back end must give three things:
///
/// 1. **Durability.** What a call has stored, every later call in any process sees, also after a crash.
/// 2. **One winner.** Of all calls to `append` with one number, or to `claim` with one instant, one at most has its
///    value stored. No call touches two keys at once, so no wider transaction is needed.
/// 3. **No guess.** `Won` and `Lost` say what is stored. If an answer is lost, as with FoundationDB's
///    `commit_unknown_result`, make the same call again and compare the stored value with ours, which no rival can
///    have. If that fails too, return [`Unavailable`](varved_core::ErrorKind::Unavailable): the caller takes any error as
///    "perhaps".
///
/// Every call may be repeated. An entry may have many megabytes, so split it if values are bounded. To add a back end,
/// give it a case in [`LedgerLocation`](super::LedgerLocation), and run `tests/integration/ledger.rs` on it.
#[async_trait]
pub trait Ledger: Send + Sync {
    /// The greatest number of an entry, and `known` at least. Entries start at 1, so 0 means none.
    async fn head(&self, known: u64) -> Result<u64>;

    async fn read(&self, number: u64) -> Result<Option<Bytes>>;

    /// The first `ENTRY_START_BYTES` of an entry, or more.
    async fn read_start(&self, number: u64) -> Result<Option<Bytes>>;

    /// Creates an entry unless it exists.
    async fn append(&self, number: u64, entry: Bytes) -> Result<Created>;

    /// Stores an entry in place of any other: for a copy, or to take erased data out of it.
    async fn overwrite(&self, number: u64, entry: Bytes) -> Result<()>;

    /// Returns soon after there is an entry past this one. It may return without one, but not at once.
    async fn wait_past(&self, number: u64) -> Result<()>;

    /// Deletes the entries up to this number.
    async fn forget_entries(&self, number: u64) -> Result<()>;

    /// Takes an instant, unless it is taken. `token` is new for every call.
    async fn claim(&self, instant: Instant, token: String) -> Result<Created>;

    async fn claims(&self) -> Result<BTreeSet<Instant>>;

    async fn forget_claims(&self, before: Instant) -> Result<()>;

    /// The numbers of the entries that have a checkpoint, rising.
    async fn checkpoints(&self) -> Result<Vec<u64>>;

    async fn read_checkpoint(&self, number: u64) -> Result<Option<Bytes>>;

    /// Everyone who writes one checkpoint writes the same content.
    async fn write_checkpoint(&self, number: u64, checkpoint: Bytes) -> Result<()>;

    /// Deletes the checkpoints up to this number.
    async fn forget_checkpoints(&self, number: u64) -> Result<()>;

    /// The entries up to this number may be gone. So their numbers may be free again, and whoever has created or read
    /// an entry asks this afterwards, to know that the entry is the real one. The boundary starts at 0.
    async fn gc_boundary(&self) -> Result<u64>;

    /// Sets the GC boundary unless it is higher, in one step. A boundary that fell would let a stalled writer's commit
    /// be lost.
    async fn raise_gc_boundary(&self, number: u64) -> Result<()>;

    /// Sets the GC boundary to `new` if it is `old`, in one step.
    async fn replace_gc_boundary(&self, old: u64, new: u64) -> Result<()>;

    /// A group's tables, by name. The ledger of a lone table has none.
    async fn members(&self) -> Result<BTreeMap<String, Member>>;

    async fn set_member(&self, name: &str, member: &Member) -> Result<()>;

    /// Where an entry is, for messages.
    fn locate(&self, number: u64) -> String;
}

/// A table of a group, as the group's ledger lists it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The table's id.
    pub id: String,
    /// The table no longer needs the entries up to this one.
    pub pruned: u64,
}
