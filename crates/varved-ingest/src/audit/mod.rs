//! Comparing a table with its source database while both are being written, and repairing it.
//!
//! A table always lags, so a row that differs may only be waiting for its change. An audit tells the two apart:
//!
//! 1. It notes the table's state, and reads both sides into `fingerprints`. Keys whose rows differ are *suspects*.
//! 2. If there are any, it waits for `proof` that the table has every change from before the reading.
//! 3. A suspect that no change has touched by then is a difference. The others were only late.
//!
//! The sides are matched by a hash of the key, so neither's order matters, and neither is held in memory.
//!
//! | Module | Job |
//! |---|---|
//! | `source_table`, `mapping`, `likeness` | Which source table and column is which, and when two values count as equal |
//! | `spill`, `fingerprints` | Step 1 |
//! | `proof` | Step 2 |
//! | `keyed`, `keyless` | Step 3, for tables with a key and without |
//! | `comparison` | Both sides' rows of some keys |
//! | `findings` | Reporting differences, and repairing them |
//! | `spot_checks` | Asking about a few rows, without a scan |

mod comparison;
mod findings;
mod fingerprints;
mod keyed;
mod keyless;
mod likeness;
mod mapping;
mod proof;
mod source_table;
mod spill;
mod spot_checks;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::RecordBatch;
use serde::Serialize;
use tokio::sync::mpsc;
use varved_core::config::Secret;
use varved_core::env::{Backoff, lock};
use varved_core::schema::retype::Evaluate;
use varved_core::schema::{Column, SHARD_COLUMN};
use varved_core::{DeadLetter, Error, ErrorKind, Instant, Result};
use varved_database::{Pace, Source, SourceTable, TableName};
use varved_table::table::Table;
use varved_table::table::state::TableState;
use varved_table::write::Writer;
use varved_table::{dead_letters, with_retries};

use findings::Findings;
use fingerprints::Fingerprints;
use mapping::Mapping;
pub use mapping::NewColumns;
pub(crate) use mapping::stored_column;
pub use proof::Witnesses;
pub use source_table::find_source_table;

/// How often an audit starts again because one side's columns changed under it.
const MOST_TRIES: u32 = 5;

pub(crate) const UNTRACEABLE_ERASURE: &str =
    "under another key, or none, the source's rows cannot be told from erased ones";

/// An audit of one table. Its fields are its options.
pub struct Audit {
    pub table: Table,
    pub source: Arc<Source>,
    pub source_table: TableName,
    pub hash_key: Option<Secret>,
    pub evaluate: Option<Evaluate>,
    pub rows_per_second: Option<u64>,
    pub repair: Repair,
    pub new_columns: NewColumns,
    /// The source's columns whose types are known to have changed. Values that fit the old type then prove nothing.
    pub retyped_columns: Vec<String>,
    pub witnesses: Witnesses,
    pub progress: Arc<AuditProgress>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repair {
    No,
    /// Rows with a key are repaired even without proof, since a late change then only writes them again.
    Once,
    /// So are rows without a key, which a late insert would double. The caller audits again when more records come.
    Watched,
}

/// How far a running audit has come.
#[derive(Default)]
pub struct AuditProgress {
    stage: Mutex<&'static str>,
    /// The source's rows that have been read, and about how many it has.
    pub rows: AtomicU64,
    pub estimated_rows: AtomicU64,
}

impl AuditProgress {
    /// `reading`, `waiting` or `judging`. It is empty while no audit runs.
    pub fn stage(&self) -> &'static str {
        *lock(&self.stage)
    }

    fn enter(&self, stage: &'static str) {
        *lock(&self.stage) = stage;
    }
}

/// What an audit found.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Audited {
    /// The source's time when the audit began, in milliseconds since 1970.
    pub began_ms: i64,
    /// How many rows the source had.
    pub source_rows: u64,
    /// How many rows the table lacked.
    pub missing: u64,
    /// How many rows it had that the source lacks.
    pub extra: u64,
    /// How many rows had other values.
    pub changed: u64,
    /// How many of those differences were repaired, or were settled by a change that came meanwhile.
    pub repaired: u64,
    /// How many rows of the source the table lacks because they were erased. They count as no difference.
    pub erased: u64,
    /// How many keys differ, though their changes may only be on their way. Unless they were repaired, they are not
    /// among the differences.
    pub unconfirmed: u64,
    /// Why nothing showed that the table has passed the reading, if there were keys that needed that.
    pub why_unconfirmed: Option<String>,
    /// Why a difference cannot be repaired, if one cannot.
    pub why_unrepaired: Option<String>,
    /// Each column that was not compared, with the reason.
    pub skipped_columns: Vec<String>,
    /// Tells whether the table has had other columns since.
    #[serde(skip)]
    pub(crate) schema_since: Instant,
}

impl Audited {
    /// How many differences are left.
    pub fn differences(&self) -> u64 {
        self.missing + self.extra + self.changed - self.repaired
    }

    /// Whether the table was shown to equal its source, after any repairs.
    pub fn is_equal(&self) -> bool {
        self.differences() == 0 && self.why_unconfirmed.is_none()
    }
}

impl Audit {
    /// The columns of the rows that [`Self::run`] reports.
    pub async fn columns(&self) -> Result<Vec<Column>> {
        Ok(findings::columns(&self.mapping(&self.table.refresh().await?).await?))
    }

    /// Runs the audit, and sends a row for each difference.
    pub async fn run(&self, report: Option<&mpsc::Sender<RecordBatch>>) -> Result<Audited> {
        let mut backoff = Backoff::default();
        let mut audited = Audited::default();
        loop {
            match Box::pin(self.try_once(&mut audited, report)).await {
                // Another try would report again the differences that are left.
                Err(error)
                    if error.kind() == ErrorKind::Conflict
                        && audited.differences() == 0
                        && backoff.tries() < MOST_TRIES
                        && !self.table.has_moved() =>
                {
                    backoff.after(&error, &self.table.state().settings.name, self.table.env()).await;
                }
                result => {
                    self.progress.enter("");
                    return result.map(|()| audited);
                }
            }
        }
    }

    async fn try_once(&self, audited: &mut Audited, report: Option<&mpsc::Sender<RecordBatch>>) -> Result<()> {
        let turn = self.source.turn_to_read().await?;
        let (before, mapping) = self.prepare().await?;
        audited.began_ms = self.source_time_after(&before).await?;
        audited.skipped_columns.clone_from(&mapping.skipped);
        audited.why_unconfirmed = None;
        audited.unconfirmed = 0;
        audited.erased = 0;
        audited.schema_since = before.schema_since;
        self.progress.enter("reading");
        let mut pace = Pace::new(self.rows_per_second);
        let buckets = fingerprints::buckets_for(&before, &mapping);
        let (stored, read) = tokio::try_join!(
            Fingerprints::of_table(&self.table, &before, &mapping, buckets),
            Fingerprints::of_source(self, &mapping, &mut pace, buckets),
        )?;
        audited.source_rows = read.rows();
        let read_at = self.source.now().await?;
        self.require_same_definition(&mapping).await?;
        drop(turn);
        if !stored.agree_with(&read) {
            self.progress.enter("waiting");
            let proof = proof::wait(self, &before, &read_at).await?;
            let _turn = self.source.turn_to_read().await?;
            let after = self.table.refresh().await?;
            require_same_columns(&before, &after)?;
            self.source_time_after(&after).await?;
            self.progress.enter("judging");
            let findings = Findings::new(self, &mapping, &before, proof, audited, report);
            let readings = Readings { before: before.clone(), after, stored, read, pace };
            if mapping.schema.is_keyless() {
                keyless::judge(findings, readings).await?;
            } else {
                keyed::judge(findings, readings).await?;
            }
        }
        if self.repair != Repair::No && audited.differences() == 0 && (audited.unconfirmed == 0 || audited.repaired > 0)
        {
            self.clear_doubts(&before).await?;
        }
        Ok(())
    }

    /// The table's state and how the source maps onto it, after a repair has given it any columns that it lacks.
    async fn prepare(&self) -> Result<(Arc<TableState>, Arc<Mapping>)> {
        let state = self.table.refresh().await?;
        let mapping = self.mapping(&state).await?;
        if self.repair == Repair::No || mapping.schema.columns == state.schema.columns {
            return Ok((state, Arc::new(mapping)));
        }
        let mut writer = Writer::for_batches(&self.table);
        with_retries!(writer, writer.grow_to(&mapping.schema, &mapping.excluded))?;
        let state = self.table.state();
        let mapping = self.mapping(&state).await?;
        Ok((state, Arc::new(mapping)))
    }

    async fn mapping(&self, state: &Arc<TableState>) -> Result<Mapping> {
        Mapping::new(self, state, self.describe().await?, None).await
    }

    /// Reads the source table's definition. Fails if the table is not meant to equal that one table.
    pub async fn describe(&self) -> Result<SourceTable> {
        let state = self.table.state();
        let settings = &state.settings;
        if settings.sql.is_some() || !settings.rollup.is_empty() || settings.history_of.is_some() {
            return Err(Error::input(
                "a derived table, a `rollup` and a history table hold other rows than their source",
            ));
        }
        let source = self.source.describe(&self.source_table).await?;
        let has_shards = state.source.seen().is_routed && !source.is_partitioned;
        if has_shards || state.schema.index_of(SHARD_COLUMN).is_some() {
            return Err(Error::input(format!(
                "the table holds the rows of other source tables beside {}",
                source.name
            )));
        }
        Ok(source)
    }

    /// Rows that were read across a change of the definition may be read wrongly, or twice, or not at all.
    async fn require_same_definition(&self, mapping: &Mapping) -> Result<()> {
        if self.source.describe(&self.source_table).await?.has_definition_of(mapping.source()) {
            return Ok(());
        }
        Err(Error::conflict(format!("the source altered or truncated {} during the audit", self.source_table)))
    }

    /// The source's time, once a reading would show every change that a state has. Only a standby can be behind that.
    async fn source_time_after(&self, state: &TableState) -> Result<i64> {
        const TRIES: u32 = 60;
        for _ in 0..TRIES {
            let now = self.source.now().await?;
            if !now.is_on_standby || Some(now.time_ms) >= state.source.seen().latest_ms {
                return Ok(now.time_ms);
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Err(Error::unavailable("the source is a standby that stays behind the table"))
    }

    /// Ends what the table suspected before the audit, and gives up the dead letters that only lacked what it has read.
    async fn clear_doubts(&self, before: &TableState) -> Result<()> {
        if let Some(inserted_over_ms) = before.source.seen().inserted_over_ms {
            let mut writer = Writer::for_batches(&self.table);
            with_retries!(writer, writer.clear_suspicion(inserted_over_ms))?;
        }
        if before.side.dead_letters.is_empty() {
            return Ok(());
        }

        let was_read =
            |letter: &DeadLetter| before.source.offsets.get(&letter.partition).is_none_or(|&next| letter.offset < next);
        dead_letters::discard_where(&self.table, &|letter| letter.is_incomplete && was_read(letter)).await.map(drop)
    }
}

fn require_same_columns(before: &TableState, after: &TableState) -> Result<()> {
    if after.schema.columns == before.schema.columns && after.schema.key == before.schema.key {
        return Ok(());
    }
    Err(Error::conflict("the table's columns changed during the audit"))
}

/// The two sides of step 1, with the table's states around it.
struct Readings {
    before: Arc<TableState>,
    /// Once the table has passed the reading of the source.
    after: Arc<TableState>,
    stored: Fingerprints,
    read: Fingerprints,
    pace: Pace,
}
