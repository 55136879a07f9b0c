//! The ledger in the table's own store, on create-only puts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use varved_core::{Error, Instant, Result};

use super::backend::ENTRY_START_BYTES;
use super::{Ledger, Member, decode, encode};
use crate::hudi::paths::file_name;
use crate::storage::{Created, Storage};

const ENTRIES: &str = "ledger";
const CHECKPOINTS: &str = "checkpoints";
const CLAIMS: &str = "claims";
const GC_BOUNDARY: &str = "floor";
/// What `Storage::update` locks on a disk.
const GC_BOUNDARY_LOCK: &str = "floor.lock";
const MEMBERS: &str = "members";
/// How often a follower asks for the next entry.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct StoreLedger {
    /// Holds the entries and the members, which a group's tables share.
    shared: Storage,
    /// Holds this table's checkpoints, claims and GC boundary.
    own: Storage,
}

impl StoreLedger {
    /// `table` is empty unless the folder is a group's.
    pub fn new(folder: &Storage, table: &str) -> Result<Self> {
        let own = if table.is_empty() { folder.clone() } else { folder.child(&format!("tables/{table}"))? };
        Ok(Self { shared: folder.clone(), own })
    }

    /// Whether a path in a ledger's folder belongs to the ledger.
    pub fn holds(path: &str) -> bool {
        [ENTRIES, CHECKPOINTS, CLAIMS, GC_BOUNDARY, GC_BOUNDARY_LOCK]
            .contains(&path.split('/').next().unwrap_or_default())
    }

    fn parse_gc_boundary(&self, content: Option<&[u8]>) -> Result<u64> {
        let Some(text) = content else { return Ok(0) };
        let number = String::from_utf8_lossy(text).trim().parse();
        number.map_err(|_| {
            Error::damaged(format!("{} holds no number; restore it from a backup", self.own.locate(GC_BOUNDARY)))
        })
    }

    async fn set_gc_boundary_if(&self, new: u64, is_replaced: impl Fn(u64) -> bool) -> Result<()> {
        let change = |content: Option<&[u8]>| {
            let current = self.parse_gc_boundary(content)?;
            Ok(if is_replaced(current) { Some(new.to_string().into()) } else { None })
        };
        self.own.update(GC_BOUNDARY, change).await
    }
}

fn numbered(folder: &str, number: u64) -> String {
    format!("{folder}/{number:020}.json")
}

fn numbers(paths: Vec<String>) -> impl Iterator<Item = u64> {
    paths.into_iter().filter_map(|path| file_name(&path).strip_suffix(".json")?.parse().ok())
}

/// Deletes the files in a folder up to this number.
async fn forget(storage: &Storage, folder: &str, number: u64) -> Result<()> {
    let old = numbers(storage.list(folder).await?).filter(|&old| old <= number);
    storage.delete_all(old.map(|old| numbered(folder, old)).collect()).await
}

#[async_trait]
impl Ledger for StoreLedger {
    async fn head(&self, known: u64) -> Result<u64> {
        Ok(numbers(self.shared.list_after(ENTRIES, &numbered(ENTRIES, known)).await?).max().unwrap_or(known))
    }

    async fn read(&self, number: u64) -> Result<Option<Bytes>> {
        self.shared.get(&numbered(ENTRIES, number)).await
    }

    async fn read_start(&self, number: u64) -> Result<Option<Bytes>> {
        self.shared.get_range(&numbered(ENTRIES, number), 0..ENTRY_START_BYTES).await
    }

    async fn append(&self, number: u64, entry: Bytes) -> Result<Created> {
        self.shared.create(&numbered(ENTRIES, number), entry).await
    }

    async fn overwrite(&self, number: u64, entry: Bytes) -> Result<()> {
        self.shared.put(&numbered(ENTRIES, number), entry).await
    }

    async fn wait_past(&self, _number: u64) -> Result<()> {
        tokio::time::sleep(POLL_INTERVAL).await;
        Ok(())
    }

    async fn forget_entries(&self, number: u64) -> Result<()> {
        forget(&self.shared, ENTRIES, number).await
    }

    async fn claim(&self, instant: Instant, token: String) -> Result<Created> {
        self.own.create(&format!("{CLAIMS}/{instant}"), token.into()).await
    }

    async fn claims(&self) -> Result<BTreeSet<Instant>> {
        Ok(self.own.list(CLAIMS).await?.iter().filter_map(|path| Instant::from_digits(file_name(path))).collect())
    }

    async fn forget_claims(&self, before: Instant) -> Result<()> {
        let old = self.claims().await?.range(..before).map(|instant| format!("{CLAIMS}/{instant}")).collect();
        self.own.delete_all(old).await
    }

    async fn checkpoints(&self) -> Result<Vec<u64>> {
        Ok(numbers(self.own.list(CHECKPOINTS).await?).collect())
    }

    async fn read_checkpoint(&self, number: u64) -> Result<Option<Bytes>> {
        self.own.get(&numbered(CHECKPOINTS, number)).await
    }

    async fn write_checkpoint(&self, number: u64, checkpoint: Bytes) -> Result<()> {
        self.own.put(&numbered(CHECKPOINTS, number), checkpoint).await
    }

    async fn forget_checkpoints(&self, number: u64) -> Result<()> {
        forget(&self.own, CHECKPOINTS, number).await
    }

    async fn gc_boundary(&self) -> Result<u64> {
        self.parse_gc_boundary(self.own.get(GC_BOUNDARY).await?.as_deref())
    }

    async fn raise_gc_boundary(&self, number: u64) -> Result<()> {
        self.set_gc_boundary_if(number, |boundary| boundary < number).await
    }

    async fn replace_gc_boundary(&self, old: u64, new: u64) -> Result<()> {
        self.set_gc_boundary_if(new, |boundary| boundary == old).await
    }

    async fn members(&self) -> Result<BTreeMap<String, Member>> {
        let mut members = BTreeMap::new();
        for path in self.shared.list(MEMBERS).await? {
            // An editor's backup would count as a table that never lets go of an entry.
            if file_name(&path).starts_with('.') || path.ends_with('~') {
                continue;
            }
            let Some(bytes) = self.shared.get(&path).await? else { continue };
            let member = decode(&bytes).map_err(|error| error.within(self.shared.locate(&path)))?;
            members.insert(file_name(&path).into(), member);
        }
        Ok(members)
    }

    async fn set_member(&self, name: &str, member: &Member) -> Result<()> {
        self.shared.put(&format!("{MEMBERS}/{name}"), encode(member)?).await
    }

    fn locate(&self, number: u64) -> String {
        self.shared.locate(&numbered(ENTRIES, number))
    }
}
