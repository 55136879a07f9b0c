//! Folds each key's records, and its stored row, into the values of its `rollup` columns.
//!
//! A stored sum of integers or decimals, a least and a greatest value are all the state that they need. The others keep
//! theirs in [`ROLLUP_COLUMN`], so that no result depends on where the commits fell.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, RecordBatch, StringArray, new_null_array,
};
use arrow::datatypes::Float64Type;
use varved_core::changes::{ChangeBatch, Event, NO_PARTITION, Op};
use varved_core::config::{Rollup, Settings};
use varved_core::key::Sortable;
use varved_core::schema::decimal::{MAX_PRECISION, fits};
use varved_core::schema::{Column, Kind, ROLLUP_COLUMN, Schema, arrow_schema};
use varved_core::{Error, Result};

use super::batch::{Batch, RowId, source_of};
use super::moments::Moments;

/// The rows that make up one key's result: any stored row, then its records since the last delete. The last one wins.
pub type Chain = Vec<RowId>;

/// What [`ROLLUP_COLUMN`] holds of one key, by column.
type States = BTreeMap<String, Moments>;

/// A record that takes a sum past its type.
pub struct Overflow {
    pub record: RowId,
    pub column: String,
}

/// Both schemas, with one type for each column that is added up. A result need not keep its whole range, as a row must.
pub fn agreed(settings: &Settings, stored: &Schema, incoming: &Schema) -> [Schema; 2] {
    let mut both = [stored.clone(), incoming.clone()];
    for (name, _) in settings.rollup.iter().filter(|(_, rollup)| !matches!(rollup, Rollup::Min | Rollup::Max)) {
        let Some((old, new)) = stored.index_of(name).zip(incoming.index_of(name)) else { continue };
        let scale = |kind: &Kind| if let Kind::Decimal(_, scale) = kind { Some(*scale) } else { None };
        let kinds = [&stored.columns[old].kind, &incoming.columns[new].kind];
        if !kinds.iter().all(|kind| kind.is_number()) {
            continue;
        }
        let common = if kinds.contains(&&Kind::Double) {
            Kind::Double
        } else if let Some(scale) = kinds.into_iter().filter_map(scale).max() {
            Kind::Decimal(MAX_PRECISION, scale)
        } else {
            continue;
        };
        both[0].columns[old].kind = common.clone();
        both[1].columns[new].kind = common;
    }
    both
}

/// Makes each chain's last row take the results. Returns the first record that overflows, if any does.
pub fn fold(batch: &mut Batch, chains: &[Chain], settings: &Settings) -> Result<Option<Overflow>> {
    let schema = batch.schema.clone();
    let mut states: Vec<States> = chains.iter().map(|chain| stored_states(batch, chain[0])).collect::<Result<_>>()?;
    let mut computed: BTreeMap<usize, ArrayRef> = BTreeMap::new();
    // Each result, as its chain, its column and the row that holds the value.
    let mut picked = Vec::new();
    let mut overflows = Vec::new();
    for (name, &rollup) in &settings.rollup {
        let Some(column) = schema.index_of(name) else { continue };
        match (rollup, &schema.columns[column].kind) {
            (Rollup::Min | Rollup::Max, _) => {
                picked.extend(chains.iter().map(|chain| (chain, column, extreme(batch, chain, column, rollup))));
            }
            (_, Kind::Double) => {
                let result =
                    |(chain, states): (&Chain, &mut States)| float_result(batch, chain, name, column, rollup, states);
                computed.insert(column, Arc::new(chains.iter().zip(&mut states).map(result).collect::<Float64Array>()));
            }
            (_, kind) => {
                let sums = chains.iter().map(|chain| {
                    exact_sum(batch, chain, column).unwrap_or_else(|record| {
                        overflows.push(Overflow { record, column: name.clone() });
                        None
                    })
                });
                let sums: ArrayRef = match kind {
                    Kind::Long => Arc::new(sums.map(|sum| sum.map(|sum| sum as i64)).collect::<Int64Array>()),
                    _ => Arc::new(sums.collect::<Decimal128Array>().with_data_type(kind.arrow())),
                };
                computed.insert(column, sums);
            }
        }
    }
    if let Some(column) = schema.index_of(ROLLUP_COLUMN) {
        let texts = states.iter().map(|states| serde_json::to_string(states).ok());
        computed.insert(column, Arc::new(texts.collect::<StringArray>()));
    }
    for (chain, results) in chains.iter().zip(batch.add_stored(rows_of(&schema, &computed, chains.len())?)) {
        picked.extend(computed.keys().map(|&column| (chain, column, results)));
    }
    for (chain, column, source) in picked {
        batch.fills.entry(chain[chain.len() - 1]).or_default().insert(0, (column, source));
    }
    Ok(overflows.into_iter().min_by_key(|overflow| overflow.record))
}

/// Adds a chain's values to the column's moments, and returns the sum, the mean or the variance.
fn float_result(
    batch: &Batch,
    chain: &Chain,
    name: &str,
    column: usize,
    rollup: Rollup,
    states: &mut States,
) -> Option<f64> {
    // Stored moments already stand for the chain's first row.
    let rows = if states.contains_key(name) { &chain[1..] } else { &chain[..] };
    let moments = states.entry(name.into()).or_default();
    for (values, row) in rows.iter().map(|&id| batch.cell(id, column)) {
        if values.is_valid(row) {
            moments.add(values.as_primitive::<Float64Type>().value(row));
        }
    }
    match rollup {
        Rollup::Avg => moments.mean(),
        Rollup::Var => moments.variance(),
        _ => moments.sum(),
    }
}

fn stored_states(batch: &Batch, id: RowId) -> Result<States> {
    match batch.schema.index_of(ROLLUP_COLUMN).and_then(|column| batch.value(id, column)) {
        Some(Sortable::Bytes(text)) => serde_json::from_slice(text)
            .map_err(|error| Error::damaged(format!("a stored row's `{ROLLUP_COLUMN}` cannot be read: {error}"))),
        _ => Ok(States::new()),
    }
}

/// The row that has the least or the greatest value.
fn extreme(batch: &Batch, chain: &Chain, column: usize, rollup: Rollup) -> RowId {
    let values = chain.iter().filter_map(|&id| Some((batch.value(id, column)?, id)));
    let best = if rollup == Rollup::Min { values.min_by_key(|pair| pair.0) } else { values.max_by_key(|pair| pair.0) };
    source_of(&batch.fills, best.map_or(chain[0], |(_, id)| id), column)
}

/// The sum of integers or decimals. The error is the record with which the sum no longer fits its type.
fn exact_sum(batch: &Batch, chain: &Chain, column: usize) -> Result<Option<i128>, RowId> {
    chain.iter().try_fold(None, |sum: Option<i128>, &id| {
        let plus = |value: i128| sum.unwrap_or(0).checked_add(value);
        let next = match batch.value(id, column) {
            Some(Sortable::Long(value)) => plus(value.into()).filter(|&sum| i64::try_from(sum).is_ok()),
            Some(Sortable::Wide(value)) => plus(value).filter(|&sum| fits(sum, MAX_PRECISION)),
            _ => return Ok(sum),
        };
        next.map(Some).ok_or(id)
    })
}

/// Rows that have only these columns.
fn rows_of(schema: &Arc<Schema>, columns: &BTreeMap<usize, ArrayRef>, rows: usize) -> Result<ChangeBatch> {
    let array = |(index, column): (usize, &Column)| {
        columns.get(&index).cloned().unwrap_or_else(|| new_null_array(&column.kind.arrow(), rows))
    };
    let arrays = schema.columns.iter().enumerate().map(array).collect();
    let values = RecordBatch::try_new(arrow_schema(&schema.columns), arrays)?;
    let events = vec![Event::new(NO_PARTITION, 0, Op::Upsert); rows];
    ChangeBatch::new(schema.clone(), true, events, values, StringArray::new_null(rows))
}
