//! Healing a table from its source database, with no operator.
//!
//! Whatever the messages leave open becomes a *doubt*, and the table goes on. A `Healer` runs beside the pipeline, and
//! clears each doubt with an audit that repairs the rows which differ. Doubts come from four places:
//!
//! | From | Such as | Module |
//! |---|---|---|
//! | A stop | A new column's default, a rename, a gap in the offsets | `stops` |
//! | A dead letter | A TOAST value that the table lacks | `letters` |
//! | The source's catalog | A dropped partition or a renamed enum label, which have no event | `record` |
//! | The clock | `audit_interval` | |
//!
//! A change of type or key leaves no row to compare with, so it begins a resync, which `staging` fills.

mod letters;
mod record;
mod staging;
mod stops;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use varved_cdc::Decoder;
use varved_core::config::TableConfig;
use varved_core::env::Backoff;
use varved_core::error::Doubt;
use varved_core::{Error, Result};
use varved_database::{Source, TableName};
use varved_table::maintain::resync::{self, ResyncOptions};
use varved_table::table::Table;
use varved_table::write::is_within_snapshot;

use crate::audit::{Audit, AuditProgress, Audited, NewColumns, Repair, Witnesses, find_source_table};
use crate::job::{Ending, JobContext, RunMode};
use crate::status::TableStatus;
pub use record::{AuditRecord, LastRepair};
use record::{Definition, UnprovedRepair};

const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// Each table's definition is read this often, and no more than four of all tables' a second.
const CATALOG_INTERVAL: Duration = Duration::from_secs(10);
const CATALOG_INTERVAL_PER_TABLE: Duration = Duration::from_millis(250);
/// How long to wait after a failure that is no outage, such as a missing privilege.
pub(crate) const FAILURE_INTERVAL: Duration = Duration::from_secs(30);
/// How soon differences that could not be repaired are looked at again, since an operator may have removed them.
const DIFFERENCES_INTERVAL: Duration = Duration::from_secs(3600);
/// A bounded run has read all that it will, so it waits only for a proof that needs no more records.
const BOUNDED_WAIT: Duration = Duration::from_secs(8);

/// What the status shows of a table that has a source.
#[derive(Clone)]
pub struct AuditStatus {
    pub record: AuditRecord,
    pub interval: Option<Duration>,
    /// Why the source cannot be asked, if it cannot.
    pub problem: Option<String>,
    pub progress: Arc<AuditProgress>,
}

pub(crate) struct Healer {
    context: Arc<JobContext>,
    config: TableConfig,
    table: Table,
    status: Arc<TableStatus>,
    decoder: Decoder,
    mode: RunMode,
    source: Arc<Source>,
    /// `None` until the table has been found in the source, and after a failure.
    source_table: Option<TableName>,
    record: AuditRecord,
    progress: Arc<AuditProgress>,
    /// The files of dead letters that have been dealt with.
    seen_letters: BTreeSet<String>,
    next_catalog_at: Instant,
    /// Audits take at most half of the time, however many doubts come.
    next_audit_at: Instant,
}

impl Healer {
    /// `None` if the table has no source. This does not connect yet.
    pub async fn new(
        context: &Arc<JobContext>,
        config: &TableConfig,
        table: &Table,
        status: Arc<TableStatus>,
        decoder: Decoder,
        mode: RunMode,
    ) -> Result<Option<Self>> {
        let Some(url) = &config.source else {
            status.details().audit = None;
            return Ok(None);
        };
        let healer = Self {
            context: context.clone(),
            config: config.clone(),
            table: table.clone(),
            status,
            decoder,
            mode,
            source: context.sources.at(url),
            source_table: None,
            record: AuditRecord::read(table).await?,
            progress: Arc::default(),
            seen_letters: BTreeSet::new(),
            next_catalog_at: Instant::now(),
            next_audit_at: Instant::now(),
        };
        healer.show(None);
        Ok(Some(healer))
    }

    /// Runs beside the pipeline. Returns once it has begun a resync, for which the job must start again.
    pub async fn run(mut self) {
        let mut backoff = Backoff::default();
        let mut last_problem = None;
        loop {
            let error = match self.round().await {
                Ok(Some(_)) => return,
                Ok(None) => {
                    if last_problem.take().is_some() {
                        self.show(None);
                    }
                    backoff = Backoff::default();
                    sleep(ROUND_INTERVAL).await;
                    continue;
                }
                Err(error) => error,
            };
            let problem = error.without_values().located(self.table.storage().location()).to_string();
            if last_problem.as_ref() != Some(&problem) {
                tracing::warn!(table = self.status.name, "its source cannot be asked for now: {problem}");
            }
            self.show(Some(problem.clone()));
            last_problem = Some(problem);
            self.source_table = None;
            self.next_catalog_at = Instant::now();
            if error.is_transient() { backoff.wait(self.table.env()).await } else { sleep(FAILURE_INTERVAL).await }
        }
    }

    /// Does what is due at the end of a bounded run. A failure counts only if it leaves the table in doubt.
    pub async fn finish(mut self) -> Result<Ending> {
        match self.round().await {
            Err(error) if self.record.doubt.is_none() && self.config.audit_interval.is_none() => {
                tracing::warn!(table = self.status.name, "its source cannot be asked: {}", error.without_values());
                Ok(Ending::Finished)
            }
            ended => ended.map(|restart| restart.unwrap_or(Ending::Finished)),
        }
    }

    /// Gives [`Ending::Restart`] if it has begun a resync.
    async fn round(&mut self) -> Result<Option<Ending>> {
        let healed = async {
            self.check_definition().await?;
            self.heal_letters().await?;
            match self.cause_to_audit() {
                Some(cause) if Instant::now() >= self.next_audit_at => self.audit_all(cause).await,
                _ => Ok(()),
            }
        };
        match healed.await {
            Err(error) if error.doubt() == Some(&Doubt::Shape) => {
                self.resync_once(error).await.map(|()| Some(Ending::Restart))
            }
            healed => healed.map(|()| None),
        }
    }

    /// An audit of the table, or of its staging table.
    async fn audit_of(&mut self, table: &Table) -> Result<Audit> {
        let source_table = match self.source_table.take() {
            Some(known) => known,
            None => {
                let databases = self.known_databases();
                find_source_table(&self.source, &table.state(), self.config.source_table(), &databases).await?
            }
        };
        let cluster = self.status.details().cluster.clone();
        let wait = (self.mode == RunMode::Bounded).then_some(BOUNDED_WAIT);
        Ok(Audit {
            table: table.clone(),
            source: self.source.clone(),
            source_table: self.source_table.insert(source_table).clone(),
            hash_key: self.config.hash_key.clone(),
            evaluate: self.context.evaluate,
            rows_per_second: self.config.rows_per_second,
            repair: Repair::Watched,
            new_columns: NewColumns::default(),
            retyped_columns: Vec::new(),
            witnesses: Witnesses { cluster, status: Some(self.status.clone()), is_settled: false, wait },
            progress: self.progress.clone(),
        })
    }

    /// The databases that the records of the daemon's tables name.
    fn known_databases(&self) -> Vec<String> {
        let tables = self.context.statuses.all().into_iter().filter_map(|status| status.details().table.clone());
        tables.filter_map(|table| table.state().source.seen().source_name.clone()?.database).collect()
    }

    async fn audit(&mut self) -> Result<Audit> {
        self.audit_of(&self.table.clone()).await
    }

    async fn present_definition(&mut self) -> Result<Definition> {
        let source = self.audit().await?.describe().await?;
        Ok(Definition::of(&source, &self.table.state()))
    }

    /// The source's columns at the last audit, unless the connector left one out and so may leave out new ones too.
    fn columns_if_all_were_sent(&self) -> Option<Vec<String>> {
        self.record
            .definition
            .as_ref()
            .filter(|known| !known.has_unsent_column)
            .map(|known| known.source_columns.clone())
    }

    async fn check_definition(&mut self) -> Result<()> {
        if Instant::now() < self.next_catalog_at || !self.table.state().schema.is_defined() {
            return Ok(());
        }
        let present = self.present_definition().await?;
        let tables = self.context.statuses.all().len() as u32;
        self.next_catalog_at = Instant::now() + CATALOG_INTERVAL.max(CATALOG_INTERVAL_PER_TABLE * tables);
        match &self.record.definition {
            None => self.store(|record| record.definition = Some(present)).await,
            Some(known) if known.source_hash != present.source_hash => {
                self.doubt("the source altered or rewrote its table").await
            }
            Some(known) if known.table_hash != present.table_hash => self.doubt("its columns changed").await,
            Some(_) => Ok(()),
        }
    }

    fn cause_to_audit(&self) -> Option<String> {
        let state = self.table.state();
        let seen = state.source.seen();
        let now_ms = self.table.env().clock.now_ms();
        let is_overdue = |interval: Duration| {
            self.record.audited_ms.is_none_or(|ms| ms.abs_diff(now_ms) >= interval.as_millis() as u64)
        };
        let cause = if let Some(doubt) = &self.record.doubt {
            doubt
        } else if let Some(unproved) = &self.record.unproved
            && unproved.audited_at.as_ref() != Some(&state.source.offsets)
        {
            "records may have come that are older than its last repair"
        } else if seen.inserted_over_ms > self.record.audited_ms {
            "the source inserted a key that the table already had"
        } else if self.record.differences > 0 && is_overdue(DIFFERENCES_INTERVAL) {
            "its last audit left differences"
        } else if self.config.audit_interval.is_some_and(|span| is_overdue(span.0))
            && state.schema.is_defined()
            && !is_within_snapshot(&seen)
        {
            "its `audit_interval` has passed"
        } else {
            return None;
        };
        Some(cause.into())
    }

    async fn audit_all(&mut self, cause: String) -> Result<()> {
        let started_at = Instant::now();
        let mut audit = self.audit().await?;
        // The records say best which columns a new table has.
        if !self.table.state().schema.is_defined() && !audit.is_drained().await? {
            return Ok(());
        }
        audit.new_columns.beside = self.columns_if_all_were_sent();
        let definition = self.present_definition().await?;
        audit.retyped_columns =
            self.record.definition.iter().flat_map(|known| definition.retyped_since(known)).collect();
        let offsets = self.table.state().source.offsets.clone();
        tracing::info!(table = self.status.name, "auditing it, since {cause}");
        let complete_to_ms = self.status.complete_to_ms();
        let audited = audit.run(None).await?;
        self.next_audit_at = Instant::now() + started_at.elapsed().min(FAILURE_INTERVAL);
        self.log(&audited);
        let now_ms = self.table.env().clock.now_ms();
        let unproved = match &self.record.unproved {
            // Under a load that outruns every bounded run, a second repair without proof would be no better than the first.
            Some(_) if self.mode == RunMode::Bounded && audited.why_unconfirmed.is_some() => None,
            _ if audited.why_unconfirmed.is_some() => {
                // One more audit can prove the table equal. If that has to repair too, the connector must be down.
                let audited_at = self.record.unproved.is_some().then_some(offsets);
                Some(UnprovedRepair { read_ms: self.source.now().await?.time_ms, audited_at })
            }
            Some(earlier) if complete_to_ms <= Some(earlier.read_ms) => {
                Some(UnprovedRepair { audited_at: Some(offsets), ..earlier.clone() })
            }
            _ => None,
        };
        self.store(|record| {
            record.note_repairs(&audited, &cause, now_ms);
            record.audited_ms = Some(now_ms);
            record.proved_equal_ms = audited.is_equal().then_some(audited.began_ms).or(record.proved_equal_ms);
            record.differences = audited.differences();
            record.why_unrepaired.clone_from(&audited.why_unrepaired);
            record.skipped_columns.clone_from(&audited.skipped_columns);
            record.doubt = None;
            record.unproved = unproved;
            record.definition = Some(definition);
        })
        .await
    }

    fn log(&self, audited: &Audited) {
        let table = &self.status.name;
        let Audited { missing, extra, changed, repaired, .. } = audited;
        if *repaired > 0 {
            tracing::info!(table, "repaired {repaired} row(s): {missing} missing, {extra} extra, {changed} changed");
        }
        if let Some(why) = &audited.why_unrepaired {
            tracing::warn!(table, "it differs from its source in {} row(s), since {why}", audited.differences());
        } else if let Some(why) = &audited.why_unconfirmed {
            tracing::info!(table, "it is audited again once more records come, since {why}");
        }
    }

    /// Begins a resync, unless one has not helped against this very definition.
    async fn resync_once(&mut self, cause: Error) -> Result<()> {
        let source_hash = Some(self.present_definition().await?.source_hash);
        if self.record.resynced_for == source_hash {
            return Err(cause);
        }
        self.resync(&cause).await?;
        self.store(|record| record.resynced_for = source_hash).await
    }

    async fn resync(&mut self, cause: &Error) -> Result<()> {
        tracing::info!(table = self.status.name, "reloading it from its source, since {}", first_sentence(cause));
        resync::begin(&self.table, &ResyncOptions::from_source_alone()).await
    }

    /// Makes an audit due.
    async fn doubt(&mut self, cause: &str) -> Result<()> {
        self.store(|record| _ = record.doubt.get_or_insert_with(|| cause.into())).await
    }

    async fn store(&mut self, change: impl FnOnce(&mut AuditRecord)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record);
        if record != self.record {
            record.write(&self.table).await?;
            self.record = record;
            self.show(None);
        }
        Ok(())
    }

    fn show(&self, problem: Option<String>) {
        let interval = self.config.audit_interval.map(|span| span.0);
        self.status.details().audit =
            Some(AuditStatus { record: self.record.clone(), interval, problem, progress: self.progress.clone() });
    }
}

/// What an error says has happened, without the commands that it offers.
fn first_sentence(error: &Error) -> String {
    let message = error.without_values().to_string();
    message.split(". ").flat_map(|sentence| sentence.split("; ")).next().unwrap_or_default().into()
}
