//! The ledger in PostgreSQL. Each call is one statement, which commits by itself and can be made again.

mod database;
mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, Type};
use varved_core::{Error, Instant, Result};

use super::backend::ENTRY_START_BYTES;
use super::{Ledger, Member};
use crate::storage::Created;
pub use database::{Database, postgres_client_config, without_password};

/// A follower looks this often though it has heard nothing, as behind a pooler that passes on no notifications.
const QUIET_INTERVAL: Duration = Duration::from_secs(5);

pub struct PostgresLedger {
    pub database: Arc<Database>,
    /// The ledger's id in the database.
    pub ledger: String,
    /// The table's id, which is empty unless the ledger is a group's.
    pub table: String,
}

fn cell<'a, T: FromSql<'a>>(row: &'a Row, column: usize) -> Result<T> {
    row.try_get(column).map_err(|error| Error::damaged(format!("a varved table in PostgreSQL was changed: {error}")))
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(Error::internal)
}

impl PostgresLedger {
    /// Runs a statement in which `$1` is the ledger, `$2` the table, `$3` the number and `$4` the text.
    async fn query(&self, sql: &str, number: u64, text: &str) -> Result<Vec<Row>> {
        let number = number.min(i64::MAX as u64) as i64;
        let parameters = [
            (&self.ledger as _, Type::TEXT),
            (&self.table as _, Type::TEXT),
            (&number as _, Type::INT8),
            (&text as _, Type::TEXT),
        ];
        self.database.query(sql, &parameters).await
    }

    async fn execute(&self, sql: &str, number: u64, text: &str) -> Result<()> {
        self.query(sql, number, text).await.map(drop)
    }

    async fn numbers(&self, sql: &str, number: u64) -> Result<Vec<u64>> {
        self.query(sql, number, "").await?.iter().map(|row| Ok(cell::<i64>(row, 0)? as u64)).collect()
    }

    async fn content(&self, sql: &str, number: u64) -> Result<Option<Bytes>> {
        self.query(sql, number, "").await?.first().map(|row| Ok(cell::<String>(row, 0)?.into())).transpose()
    }

    /// Inserts a row unless it exists.
    ///
    /// The insert may be a repeat, after a connection was lost during its commit. It then waits until the first has
    /// ended one way or the other, and the row says whose it is.
    async fn create(&self, insert: &str, select: &str, number: u64, value: &str) -> Result<Created> {
        if !self.query(insert, number, value).await?.is_empty() {
            return Ok(Created::Won);
        }
        let is_ours = self.content(select, number).await?.is_some_and(|found| found == value);
        Ok(if is_ours { Created::Won } else { Created::Lost })
    }
}

const READ_ENTRY: &str = "SELECT content FROM varved_entries WHERE ledger = $1 AND number = $3";

#[async_trait]
impl Ledger for PostgresLedger {
    async fn head(&self, known: u64) -> Result<u64> {
        let sql = "SELECT greatest(max(number), $3) FROM varved_entries WHERE ledger = $1";
        Ok(self.numbers(sql, known).await?.pop().unwrap_or(known))
    }

    async fn read(&self, number: u64) -> Result<Option<Bytes>> {
        self.content(READ_ENTRY, number).await
    }

    async fn read_start(&self, number: u64) -> Result<Option<Bytes>> {
        let start = format!("substr(content, 1, {ENTRY_START_BYTES})");
        self.content(&format!("SELECT {start} FROM varved_entries WHERE ledger = $1 AND number = $3"), number).await
    }

    async fn append(&self, number: u64, entry: Bytes) -> Result<Created> {
        let insert = "WITH made AS (INSERT INTO varved_entries VALUES ($1, $3, $4) ON CONFLICT DO NOTHING RETURNING 1) \
                      SELECT pg_notify('varved', $1) FROM made";
        self.create(insert, READ_ENTRY, number, text(&entry)?).await
    }

    async fn overwrite(&self, number: u64, entry: Bytes) -> Result<()> {
        let sql =
            "INSERT INTO varved_entries VALUES ($1, $3, $4) ON CONFLICT (ledger, number) DO UPDATE SET content = $4";
        self.execute(sql, number, text(&entry)?).await
    }

    async fn wait_past(&self, number: u64) -> Result<()> {
        let mut notifications = self.database.subscribe();
        if self.head(number).await? == number {
            let heard = async {
                while let Ok(ledger) = notifications.recv().await {
                    if ledger.is_empty() || ledger == self.ledger {
                        break;
                    }
                }
            };
            let _ = tokio::time::timeout(QUIET_INTERVAL, heard).await;
        }
        Ok(())
    }

    async fn forget_entries(&self, number: u64) -> Result<()> {
        self.execute("DELETE FROM varved_entries WHERE ledger = $1 AND number <= $3", number, "").await
    }

    async fn claim(&self, instant: Instant, token: String) -> Result<Created> {
        let insert = "INSERT INTO varved_claims VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING RETURNING 1";
        let select = "SELECT token FROM varved_claims WHERE (ledger, table_id, instant_ms) = ($1, $2, $3)";
        self.create(insert, select, instant.unix_ms() as u64, &token).await
    }

    async fn claims(&self) -> Result<BTreeSet<Instant>> {
        let times = self.numbers("SELECT instant_ms FROM varved_claims WHERE (ledger, table_id) = ($1, $2)", 0).await?;
        Ok(times.into_iter().map(|ms| Instant::from_unix_ms(ms as i64)).collect())
    }

    async fn forget_claims(&self, before: Instant) -> Result<()> {
        let sql = "DELETE FROM varved_claims WHERE (ledger, table_id) = ($1, $2) AND instant_ms < $3";
        self.execute(sql, before.unix_ms() as u64, "").await
    }

    async fn checkpoints(&self) -> Result<Vec<u64>> {
        self.numbers("SELECT number FROM varved_checkpoints WHERE (ledger, table_id) = ($1, $2) ORDER BY 1", 0).await
    }

    async fn read_checkpoint(&self, number: u64) -> Result<Option<Bytes>> {
        self.content("SELECT content FROM varved_checkpoints WHERE (ledger, table_id, number) = ($1, $2, $3)", number)
            .await
    }

    async fn write_checkpoint(&self, number: u64, checkpoint: Bytes) -> Result<()> {
        let sql = "INSERT INTO varved_checkpoints VALUES ($1, $2, $3, $4) \
                   ON CONFLICT (ledger, table_id, number) DO UPDATE SET content = $4";
        self.execute(sql, number, text(&checkpoint)?).await
    }

    async fn forget_checkpoints(&self, number: u64) -> Result<()> {
        self.execute("DELETE FROM varved_checkpoints WHERE (ledger, table_id) = ($1, $2) AND number <= $3", number, "")
            .await
    }

    async fn gc_boundary(&self) -> Result<u64> {
        let sql = "SELECT number FROM varved_floors WHERE (ledger, table_id) = ($1, $2)";
        Ok(self.numbers(sql, 0).await?.pop().unwrap_or(0))
    }

    async fn replace_gc_boundary(&self, old: u64, new: u64) -> Result<()> {
        // A boundary of 0 may have no row.
        self.raise_gc_boundary(0).await?;
        let sql = "WITH made AS (UPDATE varved_floors SET number = $3 \
                   WHERE (ledger, table_id, number) = ($1, $2, $4::bigint)) SELECT pg_notify('varved', $1)";
        self.execute(sql, new, &old.to_string()).await
    }

    async fn raise_gc_boundary(&self, number: u64) -> Result<()> {
        let sql = "INSERT INTO varved_floors AS old VALUES ($1, $2, $3) \
                   ON CONFLICT (ledger, table_id) DO UPDATE SET number = $3 WHERE old.number < $3";
        self.execute(sql, number, "").await
    }

    async fn members(&self) -> Result<BTreeMap<String, Member>> {
        let rows = self.query("SELECT name, id, pruned FROM varved_members WHERE ledger = $1", 0, "").await?;
        rows.iter()
            .map(|row| Ok((cell(row, 0)?, Member { id: cell(row, 1)?, pruned: cell::<i64>(row, 2)? as u64 })))
            .collect()
    }

    async fn set_member(&self, name: &str, Member { id, pruned }: &Member) -> Result<()> {
        let sql = "INSERT INTO varved_members VALUES ($1, $4, $2, $3) ON CONFLICT (ledger, name) DO UPDATE SET id = $2, pruned = $3";
        // The member's id goes in as `$2`.
        let member_view = Self { database: self.database.clone(), ledger: self.ledger.clone(), table: id.clone() };
        member_view.execute(sql, *pruned, name).await
    }

    fn locate(&self, number: u64) -> String {
        format!("entry {number} of the ledger {} in {}", self.ledger, self.database.url)
    }
}
