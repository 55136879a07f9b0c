//! Checks the live rows: each is in its partition, in the index, and the only one of its key.

use std::sync::Arc;

use arrow::array::Array;
use futures::{StreamExt, TryStreamExt};
use varved_core::Result;
use varved_core::partition::{self, Partitioner};
use varved_core::schema::meta;

use super::{Finding, Fix};
use crate::index;
use crate::ledger::DataFile;
use crate::rows::{Reader, SortedBatch, SortedStream};
use crate::table::Table;
use crate::table::state::{Slice, TableState};

/// How many key hashes one pass over the table holds, in its search for duplicates.
const HASHES_PER_PASS: u64 = 16 << 20;
const RELOAD: &str = "load the topic into a new table";

pub(super) async fn check(table: &Table, state: &TableState) -> Result<Vec<Finding>> {
    let reader = Reader::new(table, &state.schema)?.whole();
    let mut findings = Vec::new();
    for slice in state.slices.values() {
        for file in slice.files() {
            findings.extend(check_index(&reader, file).await?);
        }
        findings.extend(check_partition(&reader, state, slice).await?);
    }
    let rows = state.estimated_rows();
    let passes = rows / HASHES_PER_PASS + 1;
    for pass in 0..passes {
        findings.extend(find_duplicates(&reader, state, |hash| hash % passes == pass).await?);
    }
    Ok(findings)
}

fn live_rows(reader: &Reader, slice: &Slice) -> SortedStream {
    // A merge would fold a key that one base file holds twice.
    if slice.logs.is_empty() { reader.base(&slice.base, None) } else { reader.live(slice) }
}

async fn check_index(reader: &Reader, file: &Arc<DataFile>) -> Result<Option<Finding>> {
    let gap = |what: &str| {
        let problem = format!("has a gap in the index: {what}");
        Ok(Some(Finding::fault(file.path(), problem, Fix::BuildFilter(file.clone()))))
    };
    let Some(filter) = index::stored_filter(&reader.table, file).await? else {
        return gap("its filter is missing or damaged");
    };
    let mut rows = reader.merge(vec![file.clone()]).boxed();
    while let Some(batch) = rows.try_next().await? {
        let keys = batch.key_set();
        if keys.within(file.range.as_ref().map(|(least, greatest)| (least, greatest))).len() != batch.len() {
            let problem = format!("has keys outside its range in the ledger; {RELOAD}");
            return Ok(Some(Finding::fault(file.path(), problem, Fix::None)));
        }
        if !keys.hashes.iter().all(|&hash| filter.may_hold(hash)) {
            return gap("its filter lacks one of its keys");
        }
    }
    Ok(None)
}

async fn check_partition(reader: &Reader, state: &TableState, slice: &Slice) -> Result<Option<Finding>> {
    // The partition may be of transforms that the table no longer has.
    let fields = partition::parse(&slice.partition, &state.settings);
    if fields.iter().any(|(field, _)| state.schema.index_of(&field.column).is_none()) {
        return Ok(None);
    }
    let mut partitioner = Partitioner::behind(&slice.partition, &state.settings, &state.schema);
    let mut path_of = |batch: &SortedBatch, row: usize| {
        let mut path = String::new();
        partitioner.write(&mut path, |column| (batch.rows.column(meta::COUNT + column), row));
        path
    };
    let mut rows = live_rows(reader, slice);
    while let Some(batch) = rows.try_next().await? {
        if let Some(row) = (0..batch.len()).find(|&row| path_of(&batch, row) != slice.partition) {
            let key = batch.text(meta::RECORD_KEY).value(row);
            let path = path_of(&batch, row);
            let problem = format!("has the key {key} in the wrong partition: it belongs in {path}; {RELOAD}");
            return Ok(Some(Finding::fault(slice.base.path(), problem, Fix::None)));
        }
    }
    Ok(None)
}

/// Collects hashes first, and reads the keys only of those that came twice.
async fn find_duplicates(
    reader: &Reader,
    state: &TableState,
    is_in_pass: impl Fn(u64) -> bool,
) -> Result<Vec<Finding>> {
    let mut hashes = Vec::new();
    for slice in state.slices.values() {
        let mut rows = live_rows(reader, slice);
        while let Some(batch) = rows.try_next().await? {
            hashes.extend(batch.key_set().hashes.into_iter().filter(|&hash| is_in_pass(hash)));
        }
    }
    hashes.sort_unstable();
    let twice: Vec<u64> = hashes.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
    if twice.is_empty() {
        return Ok(Vec::new());
    }

    let mut group_of_key = foldhash::HashMap::default();
    let mut findings = Vec::new();
    for slice in state.slices.values() {
        let mut rows = live_rows(reader, slice);
        while let Some(batch) = rows.try_next().await? {
            let keys = batch.text(meta::RECORD_KEY);
            let hashes = batch.key_set().hashes;
            for row in (0..keys.len()).filter(|&row| twice.binary_search(&hashes[row]).is_ok()) {
                let key = keys.value(row);
                if let Some(other) = group_of_key.insert(key.to_string(), &slice.group) {
                    let problem = format!("has the duplicate key {key}, which file group {other} holds too; {RELOAD}");
                    findings.push(Finding::fault(slice.base.path(), problem, Fix::None));
                }
            }
        }
    }
    Ok(findings)
}
