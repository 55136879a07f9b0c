//! The queries that read a MySQL table's rows. Only the server ever compares two keys, by the column's own collation.

use mysql_async::prelude::Queryable;
use mysql_async::{Row, Value as Sent};
use varved_core::varint::{read_bytes, read_long, write_bytes, write_long};
use varved_core::{Error, Result};

use super::{MySql, failure, quoted, values};
use crate::scan::RowBuffer;
use crate::table::KeyColumn;
use crate::{Pace, RawRows, RowSink, Selection, SourceType};

/// What the client holds for each value beside its bytes.
const VALUE_BYTES: usize = size_of::<Option<Sent>>();

/// The kinds of value in a written key.
const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const FLOAT: u8 = 2;
const TEXT: u8 = 3;

/// The parts of every query on one selection.
#[derive(Clone)]
struct Query {
    selection: Selection,
    /// Up to the `WHERE`.
    select: String,
    key_places: Vec<usize>,
}

impl Query {
    fn new(selection: &Selection) -> Self {
        let name = &selection.table.name;
        let (list, key_places) = selection.select_list();
        let select = format!("SELECT {list} FROM {}.{}", quoted(&name.namespace), quoted(&name.table));
        Self { selection: selection.clone(), select, key_places }
    }

    fn key(&self) -> Vec<&KeyColumn> {
        self.selection.table.key_columns().map(|column| &column.as_key).collect()
    }

    /// `a = ? AND b = ?`, for the key's first columns.
    fn equalities(&self, columns: usize) -> Vec<String> {
        self.key()[..columns].iter().map(|column| format!("{} = {}", column.expression, column.parameter)).collect()
    }

    /// The condition for the rows after a key, and its parameters. MySQL would use no index for `(a, b) > (?, ?)`.
    fn after(&self, key: &[Sent]) -> (String, Vec<Sent>) {
        let mut cases = Vec::new();
        let mut parameters = Vec::new();
        for (place, column) in self.key().into_iter().enumerate() {
            let mut tests = self.equalities(place);
            tests.push(format!("{} > {}", column.expression, column.parameter));
            cases.push(format!("({})", tests.join(" AND ")));
            parameters.extend_from_slice(&key[..=place]);
        }
        (format!("WHERE {}", cases.join(" OR ")), parameters)
    }

    /// Sends a statement's rows to the sink. Returns how many there were, and the last one's key.
    async fn stream(
        &self,
        database: &mut MySql,
        clauses: &str,
        parameters: Vec<Sent>,
        pace: &mut Pace,
        sink: &RowSink,
    ) -> Result<(u64, Vec<u8>)> {
        pace.wait().await;
        let failed = |error| failure(&database.shown_url, error);
        let mut rows =
            database.connection.exec_iter(format!("{} {clauses}", self.select), parameters).await.map_err(failed)?;
        let mut buffer = RowBuffer::new();
        let mut count = 0;
        let mut last_key = Vec::new();
        loop {
            let row = rows.next().await.map_err(failed)?;
            let has_ended = row.is_none();
            count += u64::from(!has_ended);
            let is_full = row.is_some_and(|row| {
                let bytes = bytes_of(&row);
                buffer.push(row, bytes)
            });
            if (is_full || has_ended)
                && let Some(last) = buffer.last()
            {
                last_key.clear();
                self.write_key(last, &mut last_key);
                // The caller sees that the sink is closed.
                let _ = sink.send(self.raw_rows(buffer.take(pace))).await;
                if self.key_places.is_empty() {
                    pace.wait().await;
                }
            }
            if has_ended {
                return Ok((count, last_key));
            }
        }
    }

    fn raw_rows(&self, rows: Vec<Row>) -> RawRows {
        let query = self.clone();
        RawRows::new(rows, move |row, key, values| {
            query.write_key(row, key);
            query.write_values(row, values)
        })
    }

    fn write_key(&self, row: &Row, out: &mut Vec<u8>) {
        for (&place, column) in self.key_places.iter().zip(self.selection.table.key_columns()) {
            match row.as_ref(place).unwrap_or(&Sent::NULL) {
                Sent::Int(number) => write_number(out, SIGNED, *number),
                Sent::UInt(number) => write_number(out, UNSIGNED, number.cast_signed()),
                Sent::Float(number) => write_number(out, FLOAT, f64::from(*number).to_bits().cast_signed()),
                Sent::Double(number) => write_number(out, FLOAT, number.to_bits().cast_signed()),
                Sent::Bytes(bytes) if column.of == Some(SourceType::Bytes) => {
                    write_text(out, hex::encode(bytes).as_bytes())
                }
                Sent::Bytes(bytes) => write_text(out, bytes),
                time => write_text(out, time.as_sql(true).trim_matches('\'').as_bytes()),
            }
        }
    }

    fn write_values(&self, row: &Row, out: &mut Vec<u8>) -> Result<()> {
        for (place, (column, encoding)) in self.selection.columns().enumerate() {
            let value = row.as_ref(place).and_then(|sent| values::read(sent, column)).ok_or_else(|| {
                Error::conflict(format!(
                    "a value of the source's column `{}` is not of the type that it had",
                    column.name
                ))
            })?;
            encoding.write(&value, out);
        }
        Ok(())
    }
}

fn write_number(out: &mut Vec<u8>, kind: u8, bits: i64) {
    out.push(kind);
    write_long(out, bits);
}

fn write_text(out: &mut Vec<u8>, text: &[u8]) {
    out.push(TEXT);
    write_bytes(out, text);
}

/// The parts of a key that [`Query::write_key`] wrote.
pub(super) fn parameters_of(mut key: &[u8]) -> Vec<Sent> {
    let next = || {
        Some(match *key.split_off_first()? {
            SIGNED => Sent::Int(read_long(&mut key)?),
            UNSIGNED => Sent::UInt(read_long(&mut key)?.cast_unsigned()),
            FLOAT => Sent::Double(f64::from_bits(read_long(&mut key)?.cast_unsigned())),
            _ => Sent::Bytes(read_bytes(&mut key)?.into()),
        })
    };
    std::iter::from_fn(next).collect()
}

fn bytes_of(row: &Row) -> usize {
    let bytes = |place| if let Some(Sent::Bytes(bytes)) = row.as_ref(place) { bytes.len() } else { 0 };
    (0..row.len()).map(|place| VALUE_BYTES + bytes(place)).sum()
}

/// A table that has no key is read in one statement, since MySQL shows no address of a row.
pub(super) async fn scan(database: &mut MySql, selection: &Selection, pace: &mut Pace, sink: &RowSink) -> Result<()> {
    let query = Query::new(selection);
    if selection.table.key.is_empty() {
        return query.stream(database, "", Vec::new(), pace, sink).await.map(drop);
    }
    let order = Vec::from_iter(selection.table.key_columns().map(|column| column.expression.as_str())).join(", ");
    let mut last_key = Vec::new();
    while !sink.is_closed() {
        let limit = pace.statement_rows();
        let (after, mut parameters) =
            if last_key.is_empty() { Default::default() } else { query.after(&parameters_of(&last_key)) };
        parameters.push(Sent::UInt(limit));
        let (rows, last) =
            query.stream(database, &format!("{after} ORDER BY {order} LIMIT ?"), parameters, pace, sink).await?;
        if rows < limit {
            break;
        }
        last_key = last;
    }
    Ok(())
}

pub(super) async fn among(database: &mut MySql, selection: &Selection, keys: Vec<Vec<Sent>>) -> Result<RawRows> {
    let query = Query::new(selection);
    let one_key = format!("({})", query.equalities(query.key_places.len()).join(" AND "));
    let sql = format!("{} WHERE {}", query.select, vec![one_key; keys.len()].join(" OR "));
    let rows =
        database.connection.exec(sql, keys.concat()).await.map_err(|error| failure(&database.shown_url, error))?;
    Ok(query.raw_rows(rows))
}
