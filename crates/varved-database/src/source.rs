//! The connections to one source database, which all of its tables share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, SemaphorePermit};
use varved_core::config::{Secret, check_source_url};
use varved_core::env::lock;
use varved_core::{Error, Result};

use crate::Databases;
use crate::mysql::MySql;
use crate::postgres::Postgres;
use crate::{Database, Followers, Moment, Pace, RawRows, RowSink, Selection, SourceTable, TableName};

/// How many tables are read at once.
const MOST_READERS: usize = 2;
/// One more, so that a look at the catalog never waits for a scan.
const MOST_CONNECTIONS: usize = MOST_READERS + 1;

/// A daemon's source databases, by their URLs.
#[derive(Default)]
pub struct Sources(Mutex<BTreeMap<String, Arc<Source>>>);

impl Sources {
    pub fn at(&self, url: &Secret) -> Arc<Source> {
        let mut sources = lock(&self.0);
        // A reload may have replaced a URL, whose connections then close.
        sources.retain(|known, source| known == url.expose() || Arc::strong_count(source) > 1);
        sources.entry(url.expose().into()).or_insert_with(|| Source::new(url)).clone()
    }
}

/// A source database. It connects when it is first used, and again after any failure.
pub struct Source {
    url: Secret,
    idle: Mutex<Vec<Box<dyn Database>>>,
    connections: Semaphore,
    readers: Semaphore,
}

/// A connection in use. If its call fails or is dropped, it is closed, since it may be within a statement.
struct Lease<'a> {
    source: &'a Source,
    database: Box<dyn Database>,
    _permit: SemaphorePermit<'a>,
}

impl Lease<'_> {
    fn end_with<T>(self, result: Result<T>) -> Result<T> {
        if result.is_ok() {
            lock(&self.source.idle).push(self.database);
        }
        result
    }
}

impl Source {
    pub fn new(url: &Secret) -> Arc<Self> {
        let connections = Semaphore::new(MOST_CONNECTIONS);
        Arc::new(Self { url: url.clone(), idle: Mutex::default(), connections, readers: Semaphore::new(MOST_READERS) })
    }

    async fn lease(&self) -> Result<Lease<'_>> {
        let permit = self.connections.acquire().await.map_err(Error::internal)?;
        let idle = lock(&self.idle).pop();
        let url = self.url.expose();
        check_source_url(url)?;
        let database: Box<dyn Database> = match idle {
            Some(database) => database,
            None if url.starts_with("postgres") => Box::new(Postgres::connect(url).await?),
            None => Box::new(MySql::connect(url).await?),
        };
        Ok(Lease { source: self, database, _permit: permit })
    }

    /// Waits for a turn to read many rows, which bounds both the load on the database and the memory of all audits.
    pub async fn turn_to_read(&self) -> Result<SemaphorePermit<'_>> {
        self.readers.acquire().await.map_err(Error::internal)
    }

    /// The table that a name means, among those that the login can see.
    pub async fn find(&self, name: &str) -> Result<TableName> {
        let mut lease = self.lease().await?;
        let names = lease.database.table_names().await;
        TableName::find(lease.end_with(names)?, name)
    }

    /// As [`Self::find`], for a name that the database itself has spelled. A table with a similar name is another table.
    pub async fn find_exactly(&self, name: &str) -> Result<TableName> {
        let found = self.find(name).await?;
        if found.to_string() != name {
            return Err(Error::input(format!(
                "the source has no table `{name}` that this login can see; the nearest is {found}"
            )));
        }
        Ok(found)
    }

    pub async fn databases(&self) -> Result<Option<Databases>> {
        let mut lease = self.lease().await?;
        let databases = lease.database.databases().await;
        lease.end_with(databases)
    }

    pub async fn describe(&self, name: &TableName) -> Result<SourceTable> {
        let mut lease = self.lease().await?;
        let table = lease.database.describe(name).await;
        lease.end_with(table)
    }

    pub async fn now(&self) -> Result<Moment> {
        let mut lease = self.lease().await?;
        let moment = lease.database.now().await;
        lease.end_with(moment)
    }

    pub async fn followers(&self, moment: &Moment) -> Result<Followers> {
        let mut lease = self.lease().await?;
        let followers = lease.database.followers(moment).await;
        lease.end_with(followers)
    }

    /// Reads all rows, in short statements wherever the table allows. It ends early if the sink is closed.
    pub async fn scan(&self, selection: &Selection, pace: &mut Pace, sink: RowSink) -> Result<()> {
        let mut lease = self.lease().await?;
        let scanned = lease.database.scan(selection, pace, &sink).await;
        lease.end_with(scanned)
    }

    /// Reads the rows that have these keys, each as a scan gave it.
    pub async fn rows_again(&self, selection: &Selection, keys: &[&[u8]]) -> Result<RawRows> {
        let mut lease = self.lease().await?;
        let rows = lease.database.rows_again(selection, keys).await;
        lease.end_with(rows)
    }

    /// Reads the rows whose key columns have these values, as `varved read` prints them.
    pub async fn rows_with(&self, selection: &Selection, keys: &[Vec<String>]) -> Result<RawRows> {
        let mut lease = self.lease().await?;
        let rows = lease.database.rows_with(selection, keys).await;
        lease.end_with(rows)
    }
}
