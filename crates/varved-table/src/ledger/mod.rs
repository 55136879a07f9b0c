//! The ledger: a numbered log in which every change to a table is decided.
//!
//! Hudi names its instants by time, so two writers never collide on a name, and a create-only put on the timeline
//! fences nobody. Here they do collide: whoever creates entry N+1 has decided what follows entry N. Hudi's timeline is
//! written afterwards, from the entry.

mod backend;
mod commit_kind;
mod entry;
mod postgres;
mod seen;
mod site;
mod store;
mod transfer;
mod upkeep;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use varved_core::{Error, Result};

pub use backend::{FENCED, Ledger, Member};
pub use commit_kind::{CommitKind, Reason};
pub use entry::*;
pub use postgres::{Database, without_password};
pub use seen::*;
pub use site::{Forward, LedgerLocation, Membership, TablePointer};
use store::StoreLedger;
pub use transfer::{clear, copy_entries, copy_own, move_ledger};
pub use upkeep::*;

/// Where varved keeps its own files in a table. Stock readers ignore it.
pub const OWN_FOLDER: &str = ".hoodie/varved";
/// The version of entries and checkpoints.
const FORMAT_VERSION: u32 = 2;

/// The wrapping of an entry or a checkpoint.
#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    version: u32,
    crc32: u32,
    #[serde(borrow)]
    content: &'a RawValue,
}

pub fn encode(content: &impl Serialize) -> Result<Bytes> {
    let content = serde_json::value::to_raw_value(content).map_err(Error::internal)?;
    let sealed =
        Sealed { version: FORMAT_VERSION, crc32: crc32fast::hash(content.get().as_bytes()), content: &content };
    Ok(serde_json::to_vec(&sealed).map_err(Error::internal)?.into())
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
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
