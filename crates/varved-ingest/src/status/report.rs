//! How a table is doing, from what is stored with it. This needs no daemon.

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use std::sync::Arc;
use varved_core::env::Env;
use varved_core::error::Remedy;
use varved_core::schema::{Column, Kind, arrow_schema, calendar, parse};
use varved_core::{Error, Result};
use varved_table::maintain::resync;
use varved_table::place;
use varved_table::storage::{PARALLEL_REQUESTS, Storage};
use varved_table::table::Table;

use super::suspicion::suspicion_of;
use super::{RunState, Stop, StoredStop, complete};
use crate::heal::AuditRecord;

/// How a table is doing.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct TableReport {
    /// The name of its folder.
    pub name: String,
    /// `stopped`, `resyncing`, or else `running`, whether or not a daemon is up.
    pub state: &'static str,
    /// Why it has stopped or may differ from its source, with the commands that mend that; or how far its resync has come.
    pub reason: Option<String>,
    /// The source's time up to which the table has every change, in milliseconds since 1970.
    pub complete_to_ms: Option<i64>,
    /// The source's time at which a daemon's audit last showed it to equal its source, in milliseconds since 1970.
    pub proved_equal_ms: Option<i64>,
    /// When its last commit completed, in milliseconds since 1970.
    pub last_commit_ms: Option<i64>,
    /// About how many rows it has.
    pub estimated_rows: u64,
    /// How many of its records are dead letters.
    pub dead_letters: u64,
    /// The topic that it reads.
    pub topic: Option<String>,
    /// The first of the commands in `reason`.
    pub remedy: Option<String>,
    /// Whether a command has answered its stop, and the daemon has yet to try again.
    pub is_answered: bool,
    /// Whether its daemon has yet to settle a doubt with the source database.
    pub is_healing: bool,
}

impl TableReport {
    /// Whether the table has stopped.
    pub fn is_stopped(&self) -> bool {
        self.state == RunState::Stopped.name()
    }

    /// Adds what is suspected of a table that has nothing else to report.
    fn with_suspicion(self, table: &Table, neighbours: &[Table]) -> Self {
        let Some(suspicion) = suspicion_of(table, neighbours).filter(|_| self.reason.is_none()) else { return self };
        Self { reason: Some(suspicion.reason), remedy: Some(suspicion.remedy), ..self }
    }
}

/// Why a table has stopped, if it has.
async fn stop_of(table: &Table) -> Result<Option<Stop>> {
    let stored = StoredStop::read(table.storage()).await?;
    Ok(stored.map(|stored| Stop::at(stored.error(), table.storage().location())))
}

/// Warns a reader of a table that takes in no changes. The read goes on, even if the status cannot be had.
pub async fn warn_if_standing_still(table: &Table) {
    let state = table.state();
    let name = &state.settings.name;
    if let Ok(Some(stop)) = stop_of(table).await {
        tracing::warn!("the table {name} has stopped, so it may be out of date: {}", stop.error);
    } else if state.source.resync.is_some() {
        tracing::warn!("the table {name} keeps its old rows until its resync ends");
    }
}

pub async fn report_of(name: &str, table: &Table) -> Result<TableReport> {
    let state = table.refresh().await?;
    let audits = if state.settings.has_source { AuditRecord::read(table).await? } else { AuditRecord::default() };
    let mut report = TableReport {
        name: name.into(),
        state: RunState::Running.name(),
        complete_to_ms: complete::stored(table).await?.complete_to_ms,
        last_commit_ms: state.last_summary.as_ref().map(|commit| commit.completed.unix_ms()),
        proved_equal_ms: audits.proved_equal_ms,
        estimated_rows: state.estimated_rows(),
        dead_letters: state.dead_letter_count(),
        topic: Some(state.settings.topic.clone()).filter(|topic| !topic.is_empty()),
        ..TableReport::default()
    };
    let stored_stop = StoredStop::read(table.storage()).await?;
    report.is_answered = stored_stop.as_ref().is_some_and(|stored| stored.is_answered(&state));
    if report.is_answered && state.source.resync.is_none() {
        report.state = RunState::Stopped.name();
        report.reason = Some("a command has answered its stop, and the daemon has yet to try again".into());
    } else if let Some(stored) = stored_stop.filter(|_| !report.is_answered) {
        let stop = Stop::at(stored.error(), table.storage().location());
        let remedies = stop.error.remedies().iter().filter(|remedy| !remedy.is_inquiry());
        report.remedy = remedies.map(|remedy| remedy.command_line(table.storage().location())).next();
        report.state = RunState::Stopped.name();
        report.reason = Some(stop.error.to_string());
    } else if let Some(under_way) = &state.source.resync {
        let rows =
            resync::reading_table(table).await?.state().source.seen().reload.as_ref().map_or(0, |reload| reload.rows());
        let request = if under_way.is_requested { "has been asked for" } else { "has not been asked for" };
        report.state = RunState::Resyncing.name();
        let reads_source = state.settings.has_source && under_way.prefers_source && !under_way.is_requested;
        report.reason = Some(if reads_source {
            "it is being reloaded from its source database".into()
        } else {
            format!(
                "it waits for a whole snapshot, which {request}; {rows} of its rows have come. If none is on its way, `varved resync` asks again"
            )
        });
    } else if let Some(doubt) = &audits.doubt {
        report.is_healing = true;
        report.reason = Some(format!("it may differ from its source until the daemon has audited it, since {doubt}"));
    } else if let Some(why) = &audits.why_unrepaired {
        report.remedy = Some(Remedy::new("audit", &[]).command_line(table.storage().location()));
        report.reason = Some(format!("it differs from its source in {} row(s), since {why}", audits.differences));
    }
    Ok(report.with_suspicion(table, &[]))
}

/// A report of each table in a warehouse, by name. One that cannot be opened counts as stopped.
pub async fn report_of_warehouse(warehouse: &Storage, env: &Arc<Env>) -> Result<Vec<TableReport>> {
    let report = |name: String| async move {
        let opened = async {
            let table = Table::open_in(warehouse.child(&name)?, env.clone()).await?;
            Ok::<_, Error>((report_of(&name, &table).await?, Some(table)))
        };
        match opened.await {
            Err(error) if !error.is_transient() => {
                let reason = Some(error.without_values().to_string());
                Ok((TableReport { name, state: RunState::Stopped.name(), reason, ..TableReport::default() }, None))
            }
            report => report,
        }
    };
    let mut names = place::table_names(warehouse, env).await?;
    names.sort();
    let reports: Vec<_> = stream::iter(names).map(report).buffered(PARALLEL_REQUESTS).try_collect().await?;
    let tables = Vec::from_iter(reports.iter().filter_map(|(_, table)| table.clone()));
    let with_suspicion = |(report, table): (TableReport, Option<Table>)| match table {
        Some(table) => report.with_suspicion(&table, &tables),
        None => report,
    };
    Ok(reports.into_iter().map(with_suspicion).collect())
}

/// The reports as rows, with their columns.
pub fn reports_as_rows(reports: &[TableReport]) -> Result<(Vec<Column>, RecordBatch)> {
    type Cell = fn(&TableReport) -> Option<String>;
    let cells: [(&str, Kind, Cell); 10] = [
        ("name", Kind::String, |report| Some(report.name.clone())),
        ("state", Kind::String, |report| Some(report.state.into())),
        ("complete_to", Kind::TimestampTz, |report| report.complete_to_ms.map(as_timestamp)),
        ("proved_equal", Kind::TimestampTz, |report| report.proved_equal_ms.map(as_timestamp)),
        ("last_commit", Kind::TimestampTz, |report| report.last_commit_ms.map(as_timestamp)),
        ("estimated_rows", Kind::Long, |report| Some(report.estimated_rows.to_string())),
        ("dead_letters", Kind::Long, |report| Some(report.dead_letters.to_string())),
        ("topic", Kind::String, |report| report.topic.clone()),
        ("remedy", Kind::String, |report| report.remedy.clone()),
        ("reason", Kind::String, |report| report.reason.clone()),
    ];
    let mut columns = Vec::new();
    let mut arrays = Vec::new();
    for (name, kind, cell) in cells {
        let texts = Vec::from_iter(reports.iter().map(cell));
        arrays.push(
            parse::column(&kind, &texts).map_err(|_| Error::internal(format!("a table's `{name}` is no {kind}")))?,
        );
        columns.push(Column::new(name, kind));
    }
    let rows = RecordBatch::try_new(arrow_schema(&columns), arrays)?;
    Ok((columns, rows))
}

fn as_timestamp(unix_ms: i64) -> String {
    let mut text = String::new();
    calendar::write_timestamp(&mut text, unix_ms.saturating_mul(1000), "Z");
    text
}
