//! The flights that paths name: a table's rows, now, in the past, as changes, or with those in memory.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use arrow_flight::{FlightDescriptor, FlightEndpoint, FlightInfo};
use async_trait::async_trait;
use futures::{StreamExt, stream};
use lru::LruCache;
use serde_json::json;
use tokio::time::timeout;
use varved_core::env::lock;
use varved_core::schema::arrow_schema;
use varved_core::{Error, ErrorKind, Instant, Result};
use varved_table::consumers;
use varved_table::read::{self, Part, Scan, Selection};
use varved_table::table::Table;

use super::locations::Locations;
use super::streams::{Answer, Run};
use super::ticket::{PathRequest, Pin, Ticket, parse_path};
use crate::query::Engine;

const CACHED_SCANS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
/// How often an idle subscription makes sure that its table is still the same.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Gives access to the records that are not committed yet. The daemon implements it.
#[async_trait]
pub trait UncommittedRows: Send + Sync {
    /// The table as its next commit would leave it.
    async fn scan(&self, table: &Table) -> Result<Scan>;
}

pub struct Tables {
    engine: Arc<Engine>,
    unstored: Arc<dyn UncommittedRows>,
    locations: Locations,
    /// Recent scans, so that the endpoints of one flight do not each replay the ledger.
    scans: Mutex<LruCache<(Pin, Selection), Scan>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Endpoints {
    PerPart,
    WholeTable,
}

/// The types that a client would get from the table's Parquet files.
fn schema_of(scan: &Scan) -> SchemaRef {
    fn in_utc(field: &FieldRef) -> FieldRef {
        Arc::new(field.as_ref().clone().with_data_type(match field.data_type() {
            DataType::Timestamp(unit, _) => DataType::Timestamp(*unit, Some("UTC".into())),
            DataType::List(item) => DataType::List(in_utc(item)),
            DataType::Map(entry, is_sorted) => DataType::Map(in_utc(entry), *is_sorted),
            DataType::Struct(fields) => DataType::Struct(fields.iter().map(in_utc).collect()),
            other => other.clone(),
        }))
    }
    Arc::new(Schema::new(arrow_schema(&scan.columns(false)).fields().iter().map(in_utc).collect::<Vec<_>>()))
}

fn until_mark(scan: &Scan) -> String {
    json!({"until": scan.until()}).to_string()
}

fn described(scan: &Scan, path: Vec<String>) -> Result<FlightInfo> {
    let info = FlightInfo::new().try_with_schema(&schema_of(scan))?.with_app_metadata(until_mark(scan));
    Ok(info.with_descriptor(FlightDescriptor::new_path(path)))
}

fn endpoint(ticket: &Ticket) -> Result<FlightEndpoint> {
    Ok(FlightEndpoint::new().with_ticket(ticket.encode()?))
}

impl Tables {
    pub fn new(engine: Arc<Engine>, unstored: Arc<dyn UncommittedRows>, locations: Locations) -> Self {
        Self { engine, unstored, locations, scans: Mutex::new(LruCache::new(CACHED_SCANS)) }
    }

    /// A table's entry in `ListFlights`. It takes no lease, and its one ticket reads the rows of the moment when it is
    /// used.
    pub async fn listed(&self, table: String) -> Result<FlightInfo> {
        let scan = self.scan(&table, PathRequest::Slices(Selection::default())).await?;
        let ticket = Ticket::Rows { table: table.clone(), selection: scan.selection, at: None, part: None };
        Ok(described(&scan, vec![table])?.with_endpoint(endpoint(&ticket)?))
    }

    pub async fn schema(&self, path: &[String]) -> Result<SchemaRef> {
        let (table, request) = parse_path(path)?;
        Ok(schema_of(&self.scan(table, request).await?))
    }

    async fn scan(&self, name: &str, request: PathRequest) -> Result<Scan> {
        let (_, table) = self.engine.table(name).await?;
        let head = table.state();
        let selection = match request {
            PathRequest::Hot => return self.unstored.scan(&table).await,
            PathRequest::Slices(selection) | PathRequest::Hudi(selection) => selection,
            PathRequest::Subscribe(since) => Selection::pull(since.unwrap_or(head.last_commit), None),
        };
        read::scan(&table, head, selection).await
    }

    pub async fn info(&self, path: Vec<String>) -> Result<FlightInfo> {
        let (name, request) = parse_path(&path)?;
        let table = name.to_string();
        let scan = self.scan(name, request).await?;
        let endpoints = match request {
            PathRequest::Hot => vec![endpoint(&Ticket::Hot { table })?],
            PathRequest::Subscribe(_) => {
                vec![endpoint(&Ticket::Subscribe { table, since: scan.selection.since.unwrap_or_default() })?]
            }
            PathRequest::Slices(_) => self.leased(table, &scan, Endpoints::PerPart).await?,
            PathRequest::Hudi(_) => self.leased(table, &scan, Endpoints::WholeTable).await?,
        };
        Ok(described(&scan, path)?.with_endpoints(endpoints))
    }

    /// Takes a lease on the scan's files, so that the cleaner leaves them, and returns endpoints that expire with it.
    async fn leased(&self, table: String, scan: &Scan, wanted: Endpoints) -> Result<Vec<FlightEndpoint>> {
        let head = scan.table.state();
        let expiry =
            Instant::from_unix_ms(self.engine.env.clock.now_ms()).plus_ms(self.locations.lease.as_millis() as i64);
        // A state from before the history's start is a savepoint's. That keeps its files itself, and may have moved
        // them.
        let is_saved = scan.state.entry < head.retention.start.entry;
        if !is_saved {
            read::lease(&scan.table, scan.lease(expiry)).await?;
        }
        let pin = Pin {
            id: head.id.clone(),
            entry: if scan.selection.until.is_some() { head.entry } else { scan.state.entry },
        };
        lock(&self.scans).put((pin.clone(), scan.selection), scan.clone());
        let located = |part: Option<usize>, locations: Vec<String>| {
            let ticket = Ticket::Rows { table: table.clone(), selection: scan.selection, at: Some(pin.clone()), part };
            let mut endpoint = endpoint(&ticket)?;
            endpoint.expiration_time.get_or_insert_default().seconds = expiry.unix_ms() / 1000;
            if !is_saved {
                endpoint = locations.into_iter().fold(endpoint, FlightEndpoint::with_location);
            }
            Ok::<_, Error>(endpoint)
        };
        if wanted == Endpoints::WholeTable {
            return Ok(vec![located(None, self.locations.of_table(scan)?)?]);
        }
        let mut endpoints = Vec::new();
        for (number, part) in scan.parts(None).iter().enumerate() {
            endpoints.push(located(Some(number), self.locations.of_part(scan, part).await?)?);
        }
        Ok(endpoints)
    }

    pub async fn rows(&self, name: &str, selection: Selection, at: Option<Pin>, part: Option<usize>) -> Result<Answer> {
        let scan = match at {
            Some(pin) => self.pinned(self.engine.table(name).await?.1, pin, selection).await?,
            None => self.scan(name, PathRequest::Slices(selection)).await?,
        };
        let mut parts = scan.parts(None);
        if let Some(number) = part {
            parts = vec![parts.into_iter().nth(number).ok_or_else(Ticket::unknown)?];
        }
        Ok(answer(&scan, parts))
    }

    /// The scan that a ticket names, from the cache or else from the ledger.
    async fn pinned(&self, table: Table, pin: Pin, selection: Selection) -> Result<Scan> {
        let head = table.state();
        if pin.id != head.id || pin.entry > head.entry {
            return Err(Ticket::unknown());
        }
        let known = lock(&self.scans).get(&(pin.clone(), selection)).cloned();
        let scan = match known.filter(|scan| scan.state.entry >= head.retention.start.entry) {
            Some(scan) => scan,
            None => read::scan(&table, read::state_at_entry(&table, head.clone(), pin.entry).await?, selection).await?,
        };
        if scan.state.last_commit < head.erased_before && scan.state.entry >= head.retention.start.entry {
            return Err(Error::new(
                ErrorKind::Expired,
                "the ticket has expired: an erasure ended the history before it",
            ));
        }
        lock(&self.scans).put((pin, selection), scan.clone());
        Ok(scan)
    }

    pub async fn hot(&self, name: &str) -> Result<Answer> {
        let scan = self.scan(name, PathRequest::Hot).await?;
        Ok(answer(&scan, scan.parts(None)))
    }

    /// A run for each new commit, or one for all that came while the client was busy.
    pub async fn subscription(&self, name: &str, since: Instant) -> Result<Answer> {
        let first = self.scan(name, PathRequest::Subscribe(Some(since))).await?;
        let schema = schema_of(&first);
        let columns = first.columns(false);
        let next = move |since: Instant| {
            let table = first.table.clone();
            let columns = columns.clone();
            async move {
                wait_for_commit(&table, since).await?;
                let scan = read::scan(&table, table.state(), Selection::pull(since, None)).await?;
                if scan.columns(false) != columns {
                    return Err(Error::conflict(format!(
                        "the table's columns have changed; subscribe again from {since}"
                    )));
                }
                Ok(Some((Run { batches: scan.rows().boxed(), mark: Some(until_mark(&scan)) }, scan.until())))
            }
        };
        Ok(Answer { schema, runs: stream::try_unfold(since, next).boxed() })
    }
}

/// Waits for a commit after `since`, and fails if the table goes away meanwhile.
async fn wait_for_commit(table: &Table, since: Instant) -> Result<()> {
    loop {
        if let Ok(waited) = timeout(CHECK_INTERVAL, consumers::wait_for_commit_after(table, since)).await {
            return waited.map(drop);
        }
        if !table.is_still_there().await? {
            return Err(Error::input(format!("the table has been deleted or moved; subscribe again from {since}")));
        }
    }
}

fn answer(scan: &Scan, parts: Vec<Part>) -> Answer {
    Answer::of(schema_of(scan), scan.read(parts, scan.wanting(arrow_schema(&scan.columns(false)), None)))
}
