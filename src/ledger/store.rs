//! The ledger in the table's own store, on create-only puts.

use std::collections::BTreeSet;

use async_trait::async_trait;
use bytes::Bytes;

use super::{Ledger, OWN_FOLDER};
use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::hudi::paths::file_name;
use crate::storage::{Created, Storage};

const ENTRIES: &str = "ledger";
const CHECKPOINTS: &str = "checkpoints";
const CLAIMS: &str = "claims";
const FLOOR: &str = "floor";

/// It serves the one table that it lies in.
pub struct StoreLedger(Storage);

impl StoreLedger {
    pub fn new(table: &Storage) -> Result<Self> {
        Ok(Self(table.child(OWN_FOLDER)?))
    }
}

fn numbered(folder: &str, number: u64) -> String {
    format!("{folder}/{number:020}.json")
}

fn numbers(paths: Vec<String>) -> impl Iterator<Item = u64> {
    paths.into_iter().filter_map(|path| file_name(&path).strip_suffix(".json")?.parse().ok())
}

#[async_trait]
impl Ledger for StoreLedger {
    async fn head(&self, known: u64) -> Result<u64> {
        Ok(numbers(self.0.list_after(ENTRIES, &numbered(ENTRIES, known)).await?).max().unwrap_or(known))
    }

    async fn read(&self, number: u64) -> Result<Option<Bytes>> {
        self.0.get(&numbered(ENTRIES, number)).await
    }

    async fn append(&self, number: u64, entry: Bytes) -> Result<Created> {
        self.0.create(&numbered(ENTRIES, number), entry).await
    }

    async fn claim(&self, _table: &str, instant: Instant, token: String) -> Result<Created> {
        self.0.create(&format!("{CLAIMS}/{instant}"), token.into()).await
    }

    async fn claims(&self, _table: &str) -> Result<BTreeSet<Instant>> {
        Ok(self.0.list(CLAIMS).await?.iter().filter_map(|path| Instant::from_digits(file_name(path))).collect())
    }

    async fn checkpoints(&self) -> Result<Vec<u64>> {
        Ok(numbers(self.0.list(CHECKPOINTS).await?).collect())
    }

    async fn read_checkpoint(&self, number: u64) -> Result<Option<Bytes>> {
        self.0.get(&numbered(CHECKPOINTS, number)).await
    }

    async fn write_checkpoint(&self, number: u64, checkpoint: Bytes) -> Result<()> {
        self.0.put(&numbered(CHECKPOINTS, number), checkpoint).await
    }

    async fn floor(&self) -> Result<u64> {
        let Some(text) = self.0.get(FLOOR).await? else { return Ok(0) };
        let number = String::from_utf8_lossy(&text).trim().parse();
        number
            .map_err(|_| Error::damaged(format!("{} holds no number; restore it from a backup", self.0.locate(FLOOR))))
    }

    async fn raise_floor(&self, number: u64) -> Result<()> {
        if self.floor().await? < number { self.0.put(FLOOR, number.to_string()).await } else { Ok(()) }
    }

    async fn prune(&self, number: u64) -> Result<()> {
        for folder in [ENTRIES, CHECKPOINTS] {
            let old = numbers(self.0.list(folder).await?).filter(|&old| old <= number);
            self.0.delete_all(old.map(|old| numbered(folder, old)).collect()).await?;
        }
        Ok(())
    }

    async fn forget_claims(&self, table: &str, before: Instant) -> Result<()> {
        let old = self.claims(table).await?.range(..before).map(|instant| format!("{CLAIMS}/{instant}")).collect();
        self.0.delete_all(old).await
    }

    fn locate(&self, number: u64) -> String {
        self.0.locate(&numbered(ENTRIES, number))
    }
}
