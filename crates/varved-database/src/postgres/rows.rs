//! The queries that read a PostgreSQL table's rows.
//!
//! A key is handed back to the server as the bytes that the server sent. So it works in any type, and only the server
//! ever compares two keys, by the column's own collation.

use std::error::Error as StdError;
use std::pin::pin;

use bytes::BytesMut;
use futures::{Stream, TryStreamExt};
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};
use varved_core::varint::{read_bytes, write_bytes};
use varved_core::{Error, Result};

use super::{Postgres, cell, quoted};
use crate::scan::RowBuffer;
use crate::value::Value;
use crate::{Pace, RawRows, RowSink, Selection, SourceTable};

/// Before this version, a range of row addresses would scan the whole table.
const RANGES_OF_PAGES_SINCE: i32 = 140_000;
const MOST_ROWS_IN_A_PAGE: u64 = 291;

/// The most pages that the table, or one of its partitions, has.
const PAGES: &str = "
    SELECT current_setting('server_version_num')::int4,
           (greatest(pg_relation_size($1::regclass), (SELECT max(pg_relation_size(relid)) FROM pg_partition_tree($1::regclass)))
               / current_setting('block_size')::int8)::int8";

/// A value in the binary format, whatever its type.
#[derive(Debug)]
struct Binary<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Binary<'a> {
    fn from_sql(_: &Type, bytes: &'a [u8]) -> Result<Self, Box<dyn StdError + Sync + Send>> {
        Ok(Self(bytes))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Binary<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        out.extend_from_slice(self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// The parts of every query on one selection.
#[derive(Clone)]
struct Query {
    selection: Selection,
    /// Up to the `WHERE`.
    select: String,
    /// The key's columns, joined by commas.
    key: String,
    key_places: Vec<usize>,
}

type Parameters<'a> = Vec<(Binary<'a>, Type)>;

fn full_name(table: &SourceTable) -> String {
    format!("{}.{}", quoted(&table.name.namespace), quoted(&table.name.table))
}

impl Query {
    fn new(selection: &Selection) -> Self {
        let table = &selection.table;
        let (list, key_places) = selection.select_list();
        // A table that inherits from this one has a topic of its own.
        let only = if table.is_partitioned { "" } else { "ONLY" };
        let key = Vec::from_iter(table.key_columns().map(|column| column.as_key.expression.as_str())).join(", ");
        let select = format!("SELECT {list} FROM {only} {} source", full_name(table));
        Self { selection: selection.clone(), select, key, key_places }
    }

    /// Starts a statement. The caller must end its transaction.
    async fn start(
        &self,
        database: &Postgres,
        clauses: &str,
        parameters: Parameters<'_>,
    ) -> Result<impl Stream<Item = Result<Row, tokio_postgres::Error>> + use<>> {
        // An extension's type compares in its index's order only if its operators are on the search path.
        let schemas =
            self.selection.table.key_columns().map(|column| format!(", {}", quoted(&column.as_key.type_schema)));
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY; SET LOCAL row_security = off; SET LOCAL TimeZone = 'UTC'; \
             SET LOCAL DateStyle = 'ISO'; SET LOCAL jit = off; SET LOCAL lock_timeout = '10s'; \
             SET LOCAL search_path = pg_catalog{}",
            String::from_iter(schemas)
        );
        database.client.batch_execute(&begin).await.map_err(|error| database.failure(error))?;
        // The client looks up a custom type on the same connection, where it would wait for ever behind unread rows. So
        // the statement is prepared first.
        let (values, types): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
        let statement = database.client.prepare_typed(&format!("{} {clauses}", self.select), &types).await;
        let statement = statement.map_err(|error| database.failure(error))?;
        database.client.query_raw(&statement, values).await.map_err(|error| database.failure(error))
    }

    /// Sends a statement's rows to the sink. Returns how many there were, and the last one's key.
    async fn stream(
        &self,
        database: &Postgres,
        clauses: &str,
        parameters: Parameters<'_>,
        pace: &mut Pace,
        sink: &RowSink,
    ) -> Result<(u64, Vec<u8>)> {
        pace.wait().await;
        let streamed = async {
            let mut rows = pin!(self.start(database, clauses, parameters).await?);
            let mut buffer = RowBuffer::new();
            let mut count = 0;
            let mut last_key = Vec::new();
            loop {
                let row = rows.try_next().await.map_err(|error| database.failure(error))?;
                let has_ended = row.is_none();
                count += u64::from(!has_ended);
                let is_full = row.is_some_and(|row| {
                    let bytes = row.raw_size_bytes();
                    buffer.push(row, bytes)
                });
                if (is_full || has_ended)
                    && let Some(last) = buffer.last()
                {
                    last_key.clear();
                    self.write_key(last, &mut last_key)?;
                    // The caller sees that the sink is closed.
                    let _ = sink.send(self.raw_rows(buffer.take(pace))).await;
                }
                if has_ended {
                    return Ok((count, last_key));
                }
            }
        };
        let streamed = streamed.await;
        end_transaction(database).await.and(streamed)
    }

    async fn collect(&self, database: &Postgres, clauses: &str, parameters: Parameters<'_>) -> Result<RawRows> {
        let collected = async {
            let rows = self.start(database, clauses, parameters).await?;
            rows.try_collect().await.map_err(|error| database.failure(error))
        };
        let collected = collected.await;
        end_transaction(database).await.and(collected).map(|rows| self.raw_rows(rows))
    }

    fn raw_rows(&self, rows: Vec<Row>) -> RawRows {
        let query = self.clone();
        RawRows::new(rows, move |row, key, values| {
            query.write_key(row, key).and_then(|()| query.write_values(row, values))
        })
    }

    fn write_key(&self, row: &Row, out: &mut Vec<u8>) -> Result<()> {
        for &place in &self.key_places {
            write_bytes(out, cell::<Binary<'_>>(row, place)?.0);
        }
        Ok(())
    }

    fn write_values(&self, row: &Row, out: &mut Vec<u8>) -> Result<()> {
        for (place, (column, encoding)) in self.selection.columns().enumerate() {
            let value = match cell::<Option<Binary<'_>>>(row, place)?.zip(column.layout.as_ref()) {
                Some((Binary(bytes), layout)) => layout.read(bytes).ok_or_else(|| {
                    Error::conflict(format!(
                        "a value of the source's column `{}` is not of the type that it had",
                        column.name
                    ))
                })?,
                None => Value::Null,
            };
            encoding.write(&value, out);
        }
        Ok(())
    }

    /// The parts of a key that [`Self::write_key`] wrote.
    fn parameters_of<'a>(&self, mut key: &'a [u8]) -> Parameters<'a> {
        let types = self
            .selection
            .table
            .key_columns()
            .map(|column| Type::new(String::new(), column.as_key.type_id, Kind::Simple, String::new()));
        std::iter::from_fn(|| read_bytes(&mut key)).map(Binary).zip(types).collect()
    }

    /// `($1, $2), ($3, $4)`, for this many keys. With `as_text`, each parameter is cast to its column's type.
    fn placeholders(&self, keys: usize, as_text: bool) -> String {
        let mut number = 0;
        let mut tuples = Vec::new();
        for _ in 0..keys {
            let parts = self.selection.table.key_columns().map(|column| {
                number += 1;
                if as_text { format!("${number}::{}", column.as_key.parameter) } else { format!("${number}") }
            });
            tuples.push(format!("({})", Vec::from_iter(parts).join(", ")));
        }
        tuples.join(", ")
    }

    fn among(&self, keys: usize, as_text: bool) -> String {
        format!("WHERE ({}) IN (VALUES {})", self.key, self.placeholders(keys, as_text))
    }
}

async fn end_transaction(database: &Postgres) -> Result<()> {
    database.client.batch_execute("ROLLBACK").await.map_err(|error| database.failure(error))
}

pub(super) async fn scan(database: &Postgres, selection: &Selection, pace: &mut Pace, sink: &RowSink) -> Result<()> {
    let query = Query::new(selection);
    if selection.table.key.is_empty() {
        return scan_by_pages(database, &query, pace, sink).await;
    }
    let mut last_key = Vec::new();
    while !sink.is_closed() {
        let limit = pace.statement_rows();
        let after = if last_key.is_empty() {
            String::new()
        } else {
            format!("WHERE ({}) > {}", query.key, query.placeholders(1, false))
        };
        let clauses = format!("{after} ORDER BY {} LIMIT {limit}", query.key);
        let (rows, last) = query.stream(database, &clauses, query.parameters_of(&last_key), pace, sink).await?;
        if rows < limit {
            break;
        }
        last_key = last;
    }
    Ok(())
}

/// Reads a table that has no key by its rows' addresses. Only a change moves a row, and that has an event.
async fn scan_by_pages(database: &Postgres, query: &Query, pace: &mut Pace, sink: &RowSink) -> Result<()> {
    let sizes = database.query(PAGES, &[&full_name(&query.selection.table)]).await?;
    let sizes = sizes.first().ok_or_else(|| Error::internal("a table has no size"))?;
    let pages = if cell::<i32>(sizes, 0)? < RANGES_OF_PAGES_SINCE { 0 } else { cell::<i64>(sizes, 1)?.unsigned_abs() };
    let mut first = 0;
    while !sink.is_closed() {
        let end = first + pace.statement_rows().div_ceil(MOST_ROWS_IN_A_PAGE);
        let until = if end < pages { format!("AND ctid < '({end},0)'") } else { String::new() };
        query.stream(database, &format!("WHERE ctid >= '({first},0)' {until}"), Vec::new(), pace, sink).await?;
        if end >= pages {
            break;
        }
        first = end;
    }
    Ok(())
}

pub(super) async fn again(database: &Postgres, selection: &Selection, keys: &[&[u8]]) -> Result<RawRows> {
    let query = Query::new(selection);
    let parameters = keys.iter().flat_map(|key| query.parameters_of(key)).collect();
    query.collect(database, &query.among(keys.len(), false), parameters).await
}

pub(super) async fn with(database: &Postgres, selection: &Selection, keys: &[Vec<String>]) -> Result<RawRows> {
    let query = Query::new(selection);
    let parameters = keys.iter().flatten().map(|text| (Binary(text.as_bytes()), Type::TEXT)).collect();
    query.collect(database, &query.among(keys.len(), true), parameters).await
}
