//! A job's part in a resync: asking the connector for the snapshot, and telling when all of it is in the staging table.
//!
//! A blocking snapshot marks its last row. An incremental one does not, and that of an empty table has no row to mark.
//! For those, the connector's notifications tell, or else an operator.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use varved_cdc::{Decoder, SnapshotEvent, SnapshotReport};
use varved_core::Instant;
use varved_core::config::{Connector, TableConfig};
use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind, Result};
use varved_table::ledger::{Resync, SnapshotKind};
use varved_table::maintain::resync;
use varved_table::table::Table;
use varved_table::write::has_read_end_of_snapshot;

use super::JobContext;
use crate::heal::{FAILURE_INTERVAL, Healer};
use crate::replay;
use crate::source::{Cluster, SENDING_SLACK, SideTopic};
use crate::status::{RunState, TableStatus};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MOST_FILLINGS: u32 = 3;
const MISSING_TOPIC_INTERVAL: Duration = Duration::from_secs(5);

/// Follows one resync of one table.
pub(super) struct ResyncWatch {
    table: Table,
    staging: Table,
    resync: Arc<Resync>,
    status: Arc<TableStatus>,
    /// `None` for a source of files.
    cluster: Option<Arc<dyn Cluster>>,
    connector: Option<(Connector, SideTopic)>,
    reports: Vec<SnapshotReport>,
    /// Set while the rows are to come from the source database, and not from a snapshot.
    healer: Option<Healer>,
    /// The staging table's `schema_since` when the source database had filled it.
    filled_in: Option<Instant>,
    /// When a filling last failed, for a cause that only an operator can remove.
    filling_failed_at: Option<tokio::time::Instant>,
}

impl ResyncWatch {
    pub fn new(
        context: &JobContext,
        table: &Table,
        staging: &Table,
        status: Arc<TableStatus>,
        cluster: Option<Arc<dyn Cluster>>,
        healer: Option<Healer>,
    ) -> Result<Self> {
        let resync = table.state().source.resync.clone().ok_or_else(|| Error::conflict("the resync has ended"))?;
        let mut connector = None;
        if let Some(named) = status.details().connector.clone() {
            let notifications =
                SideTopic::new(&named.notification_topic, context.registry.clone(), context.env.clone())?;
            connector = Some((named, notifications));
        }
        Ok(Self {
            table: table.clone(),
            staging: staging.clone(),
            healer: healer.filter(|_| resync.prefers_source && !resync.is_requested),
            filled_in: None,
            filling_failed_at: None,
            resync,
            status,
            cluster,
            connector,
            reports: Vec::new(),
        })
    }

    /// Whether the resync is still under way, and has not been started again.
    pub async fn is_current(&mut self) -> Result<bool> {
        let current = self.table.refresh().await?.source.resync.clone();
        let Some(current) = current.filter(|current| current.at == self.resync.at) else { return Ok(false) };
        self.resync = current;
        Ok(true)
    }

    /// Reads the connector's new notifications.
    pub async fn read_reports(&mut self) -> Result<()> {
        let (Some(cluster), Some((connector, notifications))) = (&self.cluster, &mut self.connector) else {
            return Ok(());
        };
        let is_of_interest = |report: &SnapshotReport| match &report.event {
            SnapshotEvent::Started => true,
            SnapshotEvent::TableSent { source_table, .. } => *source_table == connector.source_table,
        };
        let reports = &mut self.reports;
        let collect = |decoder: &Decoder, records: &_| {
            reports.extend(decoder.snapshot_reports(records).into_iter().filter(is_of_interest));
        };
        notifications.poll(&**cluster, i64::MAX, collect).await
    }

    /// Asks the connector for the snapshot if that is still to do, and shows what the table waits for.
    pub async fn request_snapshot(&mut self) -> Result<()> {
        if self.healer.is_some() {
            if self.filling_failed_at.is_none() {
                self.status.details().resync_progress = Some("it reads its rows from the source database".into());
            }
            return Ok(());
        }
        let hindrance = match self.resync.request.filter(|_| !self.resync.is_requested) {
            Some(kind) => self.send_signal(kind).await?,
            None => None,
        };
        let rows = self.staging.state().source.seen().reload.as_ref().map_or(0, |reload| reload.rows());
        let finish = Remedy::new("resync", &["--finish"]).command_line(self.table.storage().location());
        let waiting = match hindrance {
            Some(hindrance) if rows == 0 => {
                format!("it cannot ask for a snapshot, since {hindrance}; start one yourself")
            }
            _ => format!(
                "{rows} rows of a snapshot have come. If the source has no more and the connector does not say so, \
                 `{finish}` deletes all other rows. `--cancel` gives the resync up"
            ),
        };
        let known = self.status.details().resync_progress.replace(waiting.clone());
        if known.is_none() && rows == 0 && !self.resync.is_requested {
            tracing::warn!(table = self.status.name, "its resync waits: {waiting}");
        }
        Ok(())
    }

    /// Returns why the signal could not be sent, if it could not.
    async fn send_signal(&mut self, kind: SnapshotKind) -> Result<Option<String>> {
        let Some(cluster) = &self.cluster else { return Ok(Some("its records come from files".into())) };
        let Some((connector, _)) = &self.connector else {
            return Ok(Some("its topic does not show its connector, and the config has no `connector`".into()));
        };
        match ask_connector(&**cluster, connector, &self.table, &self.resync, kind).await {
            Err(error) if error.kind() == ErrorKind::Input => Ok(Some(error.to_string())),
            Err(error) => Err(error),
            Ok(()) => self.is_current().await.map(|_| None),
        }
    }

    /// Whether the connector has sent a whole snapshot, as far as is known. The staging table may not have all of it yet.
    fn is_sent(&self) -> bool {
        self.resync.is_declared_whole
            || has_read_end_of_snapshot(&self.staging.state().source.seen())
            || self.report_of_end().is_some()
    }

    /// The connector's report that it has sent the whole table, in a snapshot that it began during the resync.
    fn report_of_end(&self) -> Option<&SnapshotReport> {
        let has_skipped = self.staging.state().source.seen().reload.as_ref().is_some_and(|reload| reload.has_skipped);
        let starts = || self.reports.iter().filter(|report| matches!(report.event, SnapshotEvent::Started));
        let is_of_resync = |sent: &SnapshotReport| {
            let started_ms = starts().map(|start| start.sent_ms).filter(|&ms| ms <= sent.sent_ms).max();
            // A signal gives its id to a scan that is under way, so the id proves nothing if rows of such a scan were missed.
            (sent.id == signal_id(&self.resync) && !has_skipped) || started_ms >= Some(self.resync.at.unix_ms())
        };
        let mut ends = self.reports.iter().filter(|report| matches!(report.event, SnapshotEvent::TableSent { .. }));
        ends.rfind(|report| is_of_resync(report))
    }

    /// Whether the staging table holds a whole snapshot, given that it has read all that the connector had sent.
    pub fn is_whole(&self) -> bool {
        let seen = self.staging.state().source.seen();
        let has_reported_rows = seen.reload.as_ref().zip(self.report_of_end()).is_some_and(|(reload, report)| {
            let has_all =
                matches!(report.event, SnapshotEvent::TableSent { rows: Some(reported), .. } if reload.rows() >= reported);
            // An incremental snapshot leaves out the rows that change while it reads them, so fewer may come.
            !seen.is_routed && (has_all || (reload.rows() > 0 && !reload.has_skipped))
        });
        self.resync.is_declared_whole || has_read_end_of_snapshot(&seen) || has_reported_rows || self.is_filled()
    }

    fn is_filled(&self) -> bool {
        self.filled_in == Some(self.staging.state().schema_since)
    }

    /// Fills the staging table from the source database, if the rows are to come from there. If that cannot be done, they
    /// come from a snapshot after all.
    pub async fn fill_from_source(&mut self) -> Result<()> {
        // A filling may itself widen a column, and is then checked once more.
        for _ in 0..MOST_FILLINGS {
            let may_try = self.filling_failed_at.is_none_or(|at| at.elapsed() >= FAILURE_INTERVAL);
            let is_due = may_try && !self.is_filled() && self.is_current().await?;
            let Some(healer) = self.healer.as_mut().filter(|_| is_due) else { break };
            match healer.fill(&self.staging).await {
                Ok(None) => break,
                Ok(filled_in) => self.filled_in = filled_in,
                Err(error) if error.is_transient() => {
                    self.status.details().resync_progress =
                        Some(format!("it waits for the source database: {}", error.without_values()));
                    return Err(error);
                }
                // A daemon asks for no snapshot by itself, since one may lock the source's table.
                Err(error) if self.resync.request.is_none() => self.note_failed_filling(&error),
                Err(error) => {
                    tracing::warn!(
                        table = self.status.name,
                        "its resync needs a snapshot, since {}",
                        error.without_values()
                    );
                    self.healer = None;
                    self.status.details().resync_progress = None;
                }
            }
        }
        Ok(())
    }

    fn note_failed_filling(&mut self, error: &Error) {
        let snapshot = Remedy::new("resync", &["--snapshot", "blocking"]).command_line(self.table.storage().location());
        let waiting = format!(
            "it cannot read its rows from the source database, since {}. Mend that, or run `{snapshot}`",
            error.without_values()
        );
        if self.filling_failed_at.replace(tokio::time::Instant::now()).is_none() {
            tracing::warn!(table = self.status.name, "its resync waits: {waiting}");
        }
        self.status.details().resync_progress = Some(waiting);
    }

    /// Runs beside the pipeline, until the snapshot is whole or the resync is no longer current.
    pub async fn until_over(mut self) -> Self {
        let mut ends = None;
        loop {
            match self.poll(&mut ends).await {
                Ok(true) => return self,
                Ok(false) => {}
                Err(error) => tracing::debug!(table = self.status.name, "its resync is held up: {error}"),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// `ends` are where the topic's partitions that have records ended, after the snapshot was known to be sent.
    async fn poll(&mut self, ends: &mut Option<Vec<(i32, i64)>>) -> Result<bool> {
        if !self.is_current().await? {
            return Ok(true);
        }
        self.fill_from_source().await?;
        if self.is_filled() {
            return Ok(true);
        }
        self.request_snapshot().await?;
        self.read_reports().await?;
        let Some(cluster) = self.cluster.clone().filter(|_| self.is_sent()) else { return Ok(false) };
        let state = self.staging.state();
        let Some(known) = ends else {
            sleep(SENDING_SLACK).await;
            let extent =
                cluster.extent(&state.settings.topic).await?.into_iter().filter(|(_, extent)| !extent.is_empty());
            *ends = Some(extent.map(|(partition, extent)| (partition, extent.end)).collect());
            return Ok(false);
        };
        if known.iter().any(|(partition, end)| state.source.offsets.get(partition) < Some(end)) {
            return Ok(false);
        }
        *ends = None;
        Ok(self.is_whole())
    }

    /// Replaces the table's rows, unless the resync is no longer current. No pipeline may be writing the staging table.
    pub async fn finish(mut self, decoder: &Decoder) -> Result<()> {
        if !self.is_current().await? || !self.is_whole() {
            return Ok(());
        }
        // A change that came before its row's snapshot may have lacked a TOAST value. The replay finds it superseded.
        replay::replay(&self.staging, decoder).await?;
        let resync::Resynced { upserts, deletes, .. } =
            resync::finish(&self.table, &self.staging, self.resync.at).await?;
        tracing::info!(table = self.status.name, "its resync has ended: {upserts} row(s) written, {deletes} deleted");
        let letters = self.table.state().dead_letter_count();
        if letters > 0 {
            tracing::warn!(table = self.status.name, "it lacks the changes of {letters} dead letter(s) of its resync");
        }
        self.status.details().end_resync();
        Ok(())
    }
}

fn signal_id(resync: &Resync) -> String {
    format!("varved-{}", resync.at)
}

async fn ask_connector(
    cluster: &dyn Cluster,
    connector: &Connector,
    table: &Table,
    resync: &Resync,
    kind: SnapshotKind,
) -> Result<()> {
    let kind = match kind {
        SnapshotKind::Blocking => "BLOCKING",
        SnapshotKind::Incremental => "INCREMENTAL",
    };
    let data = json!({"type": kind, "data-collections": [connector.source_table]});
    let signal = json!({"id": signal_id(resync), "type": "execute-snapshot", "data": data});
    cluster.send(&connector.signal_topic, &connector.name, &signal.to_string()).await?;
    let name = table.state().settings.name.clone();
    tracing::info!(table = name, "asked {} for a snapshot of {}", connector.name, connector.source_table);
    resync::note_requested(table, resync).await
}

/// Asks for the snapshots of the tables whose topics do not exist yet, and which therefore have no job. After the source
/// has renamed a table, only that snapshot may make the topic.
pub async fn request_snapshots_of_missing_topics(context: Arc<JobContext>, cluster: Arc<dyn Cluster>) -> Infallible {
    loop {
        sleep(MISSING_TOPIC_INTERVAL).await;
        for config in context.config.tables.iter().filter(|table| !context.config.is_paused(table)) {
            if let Err(error) = request_if_topic_is_missing(&context, &*cluster, config).await {
                tracing::debug!("cannot ask for the snapshot of a table that waits for its topic: {error}");
            }
        }
    }
}

async fn request_if_topic_is_missing(context: &JobContext, cluster: &dyn Cluster, config: &TableConfig) -> Result<()> {
    let (Some(topic), Some(name)) = (&config.topic, config.fixed_name()) else { return Ok(()) };
    let has_job = |status: Arc<TableStatus>| {
        let details = status.details();
        details.cluster.is_some() || details.state() == RunState::Elsewhere
    };
    if context.statuses.get(&name).is_some_and(has_job) || cluster.extent(topic).await.is_ok() {
        return Ok(());
    }
    let Some(table) = Table::find(&context.warehouse.child(&name)?, &context.env).await? else { return Ok(()) };
    let state = table.state();
    let resync = state.source.resync.as_ref().filter(|resync| !resync.is_requested && state.settings.topic == *topic);
    match (resync, resync.and_then(|resync| resync.request), config.connector_of(topic)) {
        (Some(resync), Some(kind), Some(connector)) => ask_connector(cluster, &connector, &table, resync, kind).await,
        _ => Ok(()),
    }
}
