//! The ledger: a numbered log in which every change to a table is decided.
//!
//! Hudi names its instants by time, so two writers never collide on a name, and a create-only put on the timeline
//! fences nobody. Here they do collide: whoever creates entry N+1 has decided what follows entry N. Hudi's timeline is
//! written afterwards, from the entry.

mod entry;
mod store;
mod upkeep;

use std::collections::BTreeSet;

use async_trait::async_trait;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::storage::Created;
pub use entry::*;
pub use store::StoreLedger;
pub use upkeep::*;

/// Where varved keeps its own files in a table. Stock readers ignore it.
pub const OWN_FOLDER: &str = ".hoodie/varved";
/// The version of entries and checkpoints.
const FORMAT_VERSION: u32 = 1;

/// All traffic to a ledger's back end. What a call has stored, every later call sees.
#[async_trait]
pub trait Ledger: Send + Sync {
    /// The greatest number of an entry, given one that is known to exist. Entries start at 1, so 0 means none.
    async fn head(&self, known: u64) -> Result<u64>;

    async fn read(&self, number: u64) -> Result<Option<Bytes>>;

    /// Creates an entry unless it exists. After an error it is unknown whether it did, or still will.
    async fn append(&self, number: u64, entry: Bytes) -> Result<Created>;

    /// Takes an instant of a table, unless it is taken. `token` is new for every call.
    async fn claim(&self, table: &str, instant: Instant, token: String) -> Result<Created>;

    async fn claims(&self, table: &str) -> Result<BTreeSet<Instant>>;

    /// The numbers of the entries that have a checkpoint, rising.
    async fn checkpoints(&self) -> Result<Vec<u64>>;

    async fn read_checkpoint(&self, number: u64) -> Result<Option<Bytes>>;

    /// Everyone who writes one checkpoint writes the same content.
    async fn write_checkpoint(&self, number: u64, checkpoint: Bytes) -> Result<()>;

    /// The entries up to this number may be gone. So their numbers may be free again, and one who has created or read
    /// an entry asks this afterwards, to know that it is the real one.
    async fn floor(&self) -> Result<u64>;

    /// Raises the floor to an entry that has a checkpoint, unless it is higher.
    async fn raise_floor(&self, number: u64) -> Result<()>;

    /// Deletes the entries and checkpoints up to a number that is below the floor.
    async fn prune(&self, number: u64) -> Result<()>;

    async fn forget_claims(&self, table: &str, before: Instant) -> Result<()>;

    /// Where an entry is, for messages.
    fn locate(&self, number: u64) -> String;
}

/// The wrapping of an entry or a checkpoint.
#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    version: u32,
    crc32: u32,
    #[serde(borrow)]
    content: &'a RawValue,
}

pub fn seal(content: &impl Serialize) -> Result<Bytes> {
    let content = serde_json::value::to_raw_value(content).map_err(Error::internal)?;
    let sealed =
        Sealed { version: FORMAT_VERSION, crc32: crc32fast::hash(content.get().as_bytes()), content: &content };
    Ok(serde_json::to_vec(&sealed).map_err(Error::internal)?.into())
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let sealed: Sealed<'_> = serde_json::from_slice(bytes).map_err(Error::damaged)?;
    if sealed.version > FORMAT_VERSION {
        return Err(Error::input(format!(
            "it has format version {}, from a newer varved; upgrade this one",
            sealed.version
        )));
    }
    if sealed.crc32 != crc32fast::hash(sealed.content.get().as_bytes()) {
        return Err(Error::damaged("it fails its checksum"));
    }
    serde_json::from_str(sealed.content.get()).map_err(Error::damaged)
}
