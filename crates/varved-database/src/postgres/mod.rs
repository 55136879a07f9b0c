//! PostgreSQL 12 and later.
//!
//! Each query runs in a read-only transaction of its own, with its settings, so that it works behind a pooler too.

mod catalog;
mod rows;
mod types;
mod values;

use std::time::Duration;

use async_trait::async_trait;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres::{Client, Row};
use varved_core::error::with_causes;
use varved_core::{Error, ErrorKind, Result};
use varved_table::ledger::{postgres_client_config, without_password};

use crate::Databases;
use crate::{Database, Followers, Moment, Pace, RawRows, RowSink, Selection, SourceTable, TableName};
pub(crate) use values::Layout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

const NOW: &str = "
    SELECT pg_is_in_recovery(),
           (1000 * extract(epoch FROM CASE WHEN pg_is_in_recovery() THEN coalesce(pg_last_xact_replay_timestamp(), 'epoch')
                                           ELSE clock_timestamp() END))::int8,
           CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_lsn()::text END";

/// Only a login with `pg_read_all_stats` sees how far a slot's connection has been sent the log.
const SLOTS: &str = "
    SELECT coalesce(slot.confirmed_flush_lsn >= $1::pg_lsn, false), slot.active, coalesce(sender.sent_lsn < $1::pg_lsn, false)
    FROM pg_replication_slots slot LEFT JOIN pg_stat_replication sender ON sender.pid = slot.active_pid
    WHERE slot.slot_type = 'logical' AND slot.database = current_database()";

pub(crate) struct Postgres {
    client: Client,
    /// The URL without its password, for messages.
    shown_url: String,
    _driver: JoinSet<()>,
}

impl Postgres {
    pub async fn connect(url: &str) -> Result<Self> {
        let shown_url = without_password(url).map_err(|_| Error::config("the source's URL cannot be parsed"))?;
        let (config, tls) = postgres_client_config(url)?;
        let connected = timeout(CONNECT_TIMEOUT, config.connect(tls)).await;
        let connected = connected.map_err(|_| Error::unavailable(format!("the source {shown_url} does not answer")))?;
        let (client, connection) = connected.map_err(|error| failure(&shown_url, &error))?;
        let mut driver = JoinSet::new();
        // The client reports the loss of its connection.
        driver.spawn(async { drop(connection.await) });
        Ok(Self { client, shown_url, _driver: driver })
    }

    fn failure(&self, error: tokio_postgres::Error) -> Error {
        failure(&self.shown_url, &error)
    }

    /// Runs a query on the catalog, whose parameters are texts.
    async fn query(&self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>> {
        let typed = Vec::from_iter(parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)));
        self.client.query_typed(sql, &typed).await.map_err(|error| self.failure(error))
    }
}

fn cell<'a, T: FromSql<'a>>(row: &'a Row, place: usize) -> Result<T> {
    row.try_get(place).map_err(Error::internal)
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn failure(url: &str, error: &tokio_postgres::Error) -> Error {
    let Some(reported) = error.as_db_error() else {
        return Error::unavailable(format!("the source {url} cannot be reached: {}", with_causes(error)));
    };
    let code = reported.code();
    let is_altered =
        [SqlState::UNDEFINED_COLUMN, SqlState::UNDEFINED_TABLE, SqlState::UNDEFINED_FUNCTION].contains(code);
    let kind = match &code.code()[..2] {
        _ if is_altered => ErrorKind::Conflict,
        // The classes of a lost connection, a rollback, a lack of resources, a lock, and a shutdown.
        "08" | "40" | "53" | "55" | "57" => ErrorKind::Unavailable,
        _ => ErrorKind::Input,
    };
    let error = Error::new(kind, format!("the source {url} says: {}", reported.message()));
    // A message of the class of data exceptions may quote a key.
    if code.code().starts_with("22") {
        error.quoting_values(format!("the source {url} refuses a value"))
    } else {
        error
    }
}

#[async_trait]
impl Database for Postgres {
    async fn table_names(&mut self) -> Result<Vec<TableName>> {
        catalog::table_names(self).await
    }

    async fn databases(&mut self) -> Result<Option<Databases>> {
        catalog::databases(self).await.map(Some)
    }

    async fn describe(&mut self, name: &TableName) -> Result<SourceTable> {
        catalog::describe(self, name).await
    }

    async fn now(&mut self) -> Result<Moment> {
        let row = self.query(NOW, &[]).await?.pop().ok_or_else(|| Error::internal("the source has no time"))?;
        Ok(Moment { is_on_standby: cell(&row, 0)?, time_ms: cell(&row, 1)?, lsn: cell(&row, 2)? })
    }

    async fn followers(&mut self, moment: &Moment) -> Result<Followers> {
        // A standby does not know its primary's slots.
        let Some(lsn) = &moment.lsn else { return Ok(Followers::Unknown) };
        let mut states = Vec::new();
        for slot in self.query(SLOTS, &[lsn]).await? {
            states.push(match (cell(&slot, 0)?, cell(&slot, 1)?, cell(&slot, 2)?) {
                (true, _, _) => Followers::Delivered,
                (false, false, _) => Followers::Disconnected,
                (false, true, true) => Followers::Behind,
                (false, true, false) => Followers::Connected,
            });
        }
        // Nothing says which slot is the table's connector, so the worst counts.
        let worst_first = [Followers::Disconnected, Followers::Behind, Followers::Connected, Followers::Delivered];
        Ok(worst_first.into_iter().find(|state| states.contains(state)).unwrap_or(Followers::None))
    }

    async fn scan(&mut self, selection: &Selection, pace: &mut Pace, sink: &RowSink) -> Result<()> {
        rows::scan(self, selection, pace, sink).await
    }

    async fn rows_again(&mut self, selection: &Selection, keys: &[&[u8]]) -> Result<RawRows> {
        rows::again(self, selection, keys).await
    }

    async fn rows_with(&mut self, selection: &Selection, keys: &[Vec<String>]) -> Result<RawRows> {
        rows::with(self, selection, keys).await
    }
}
