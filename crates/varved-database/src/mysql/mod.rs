//! MySQL 5.7 and later, and MariaDB.
//!
//! Each statement is a transaction of its own, and a plain read of InnoDB takes no lock on rows.

mod catalog;
mod connection;
mod rows;
mod values;

use async_trait::async_trait;
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, Params};
use varved_core::{Error, ErrorKind, Result};

use crate::Databases;
use crate::{Database, Followers, Moment, Pace, RawRows, RowSink, Selection, SourceTable, TableName};

/// The server lists other logins' connections only to one that has the `PROCESS` privilege.
const BINLOG_READERS: &str = "SELECT state FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";

pub(crate) struct MySql {
    connection: Conn,
    /// The URL without its password, for messages.
    shown_url: String,
}

impl MySql {
    async fn query<Row: FromRow + Send + 'static>(
        &mut self,
        sql: &str,
        parameters: impl Into<Params> + Send,
    ) -> Result<Vec<Row>> {
        let rows: Vec<mysql_async::Row> =
            self.connection.exec(sql, parameters).await.map_err(|error| failure(&self.shown_url, error))?;
        rows.into_iter()
            .map(|row| Row::from_row_opt(row).map_err(|_| Error::internal("the source's catalog has an unknown form")))
            .collect()
    }

    async fn one<Row: FromRow + Send + 'static>(&mut self, sql: &str) -> Result<Row> {
        self.query(sql, ()).await?.pop().ok_or_else(|| Error::internal("a query for a setting has no row"))
    }
}

fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn failure(url: &str, error: mysql_async::Error) -> Error {
    let kind = match &error {
        mysql_async::Error::Server(reported) => match reported.code {
            // A column or the table is gone, or has changed under the statement.
            1054 | 1146 | 1412 => ErrorKind::Conflict,
            // Too many connections, a shutdown, a wait for a lock, a deadlock, and a statement that was killed.
            1040 | 1053 | 1205 | 1213 | 1317 | 1927 | 3024 => ErrorKind::Unavailable,
            _ => ErrorKind::Input,
        },
        mysql_async::Error::Url(_) => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    match error {
        mysql_async::Error::Server(reported) => {
            Error::new(kind, format!("the source {url} says: {}", reported.message))
        }
        other => Error::new(kind, format!("the source {url} cannot be reached: {other}")),
    }
}

#[async_trait]
impl Database for MySql {
    async fn table_names(&mut self) -> Result<Vec<TableName>> {
        catalog::table_names(self).await
    }

    async fn databases(&mut self) -> Result<Option<Databases>> {
        Ok(None)
    }

    async fn describe(&mut self, name: &TableName) -> Result<SourceTable> {
        catalog::describe(self, name).await
    }

    async fn now(&mut self) -> Result<Moment> {
        let (time_ms, is_read_only): (i64, bool) =
            self.one("SELECT CAST(1000 * UNIX_TIMESTAMP(NOW(3)) AS SIGNED), CAST(@@global.read_only AS CHAR) NOT IN ('0', 'OFF')").await?;
        if is_read_only {
            return Err(Error::input(format!(
                "the source {} is read-only, so it may be a replica whose rows are older than the table's; give the primary's URL",
                self.shown_url
            )));
        }
        Ok(Moment { time_ms, is_on_standby: false, lsn: None })
    }

    async fn followers(&mut self, _: &Moment) -> Result<Followers> {
        if !self.one::<bool>("SELECT @@global.log_bin").await? {
            return Ok(Followers::None);
        }
        let states: Vec<Option<String>> = self.query(BINLOG_READERS, ()).await?;
        let is_caught_up =
            |state: &Option<String>| state.as_ref().is_some_and(|state| state.contains("has sent all binlog"));
        Ok(match states.as_slice() {
            [] => Followers::Unknown,
            states if states.iter().all(is_caught_up) => Followers::Connected,
            _ => Followers::Behind,
        })
    }

    async fn scan(&mut self, selection: &Selection, pace: &mut Pace, sink: &RowSink) -> Result<()> {
        rows::scan(self, selection, pace, sink).await
    }

    async fn rows_again(&mut self, selection: &Selection, keys: &[&[u8]]) -> Result<RawRows> {
        rows::among(self, selection, keys.iter().map(|key| rows::parameters_of(key)).collect()).await
    }

    async fn rows_with(&mut self, selection: &Selection, keys: &[Vec<String>]) -> Result<RawRows> {
        rows::among(self, selection, keys.iter().map(|key| key.iter().map(Into::into).collect()).collect()).await
    }
}
