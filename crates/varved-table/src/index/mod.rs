//! The index: which file groups may hold a key.
//!
//! The index is global, because a delete carries only its key and a row can change partition. Every file has a key
//! range in the ledger and a filter beside it. Both follow from the live files, so a filter that is missing is built
//! again.

mod bloom;
mod filter;
mod logged_keys;

use std::sync::Arc;

use futures::{TryStreamExt, future};
use varved_core::Result;

use crate::hudi::paths;
use crate::layout;
use crate::ledger::DataFile;
use crate::rows::{KeySet, READAHEAD_BYTES, Reader, Written};
use crate::table::Table;
use crate::table::state::Slice;
pub use filter::Filter;
pub(crate) use filter::{FilterBuilder, contains};
use logged_keys::LoggedKeys;
pub(crate) use logged_keys::note_log;

/// How many keys one job probes, so that one large file group still uses every core.
const KEYS_PER_JOB: usize = 16_384;

/// A file's filter: from the cache, else from the store, else from the file's rows.
pub(crate) async fn filter_of(reader: &Reader, file: &DataFile) -> Result<Arc<Filter>> {
    if let Some(cached) = reader.table.env().memory.cache.get(&cache_name(&reader.table, file.path())) {
        return Ok(cached);
    }
    let filter = load(reader, file).await?;
    cache(&reader.table, file, &filter);
    Ok(filter)
}

async fn load(reader: &Reader, file: &DataFile) -> Result<Arc<Filter>> {
    if let Some(stored) = stored_filter(&reader.table, file).await? {
        return Ok(Arc::new(stored));
    }
    let name = paths::file_name(file.path());
    tracing::warn!("building the lost filter of {name} in {} again", reader.table.storage().location());
    let filter = rebuild(reader, file).await?;
    // A reader may have no right to write, and can go on without storing the filter.
    if let Err(error) = store_own(&reader.table, file, &filter).await {
        tracing::debug!("{error}");
    }
    Ok(Arc::new(filter))
}

/// A file's filter from its commit's file of filters, or else from a file of its own. `None` if it is lost or damaged.
pub(crate) async fn stored_filter(table: &Table, file: &DataFile) -> Result<Option<Filter>> {
    if let Some(range) = file.filter_at.clone()
        && let Some(bytes) = table.storage().get_range(&layout::commit_filters(file.instant), range).await?
        && let Some(filter) = Filter::decode(&bytes)
    {
        return Ok(Some(filter));
    }
    Ok(table.storage().get(&layout::own_filter(file)).await?.and_then(|bytes| Filter::decode(&bytes)))
}

/// Builds a file's filter from its rows.
pub(crate) async fn rebuild(reader: &Reader, file: &DataFile) -> Result<Filter> {
    let mut builder = FilterBuilder::default();
    let mut rows = if file.is_base() {
        reader.base(file, None)
    } else {
        let log = reader.log(file, READAHEAD_BYTES).await?;
        builder.add_deletes(log.deleted.iter().map(String::as_str));
        log.rows
    };
    while let Some(batch) = rows.try_next().await? {
        builder.add_batch(batch);
    }
    let is_base = file.is_base();
    let env = reader.table.env();
    let noise = env.bloom_noise;
    env.cpu.run(move || Ok(if is_base { builder.for_base(noise) } else { builder.for_log() })).await
}

/// Stores a filter in a file of its own.
pub(crate) async fn store_own(table: &Table, file: &DataFile, filter: &Filter) -> Result<()> {
    table.storage().put(&layout::own_filter(file), filter.encode()).await
}

/// Stores and caches the filter of a new base file.
pub(crate) async fn store_base(table: &Table, written: &Written) -> Result<()> {
    store_own(table, &written.file, &written.filter).await?;
    cache(table, &written.file, &written.filter);
    Ok(())
}

/// Frees the memory of a file's filter, once the file is no longer live.
pub(crate) fn forget(table: &Table, file: &DataFile) {
    table.env().memory.cache.remove(&cache_name(table, file.path()));
}

fn cache_name(table: &Table, name: &str) -> String {
    format!("{}/{name}", table.state().id)
}

fn cache(table: &Table, file: &DataFile, filter: &Arc<Filter>) {
    table.env().memory.cache.insert(cache_name(table, file.path()), filter.clone(), filter.bytes());
}

/// The places of the keys that a slice may hold, and how many keys its filters were asked about. No row is read.
///
/// Partitions overlap in their keys, so with a thousand partitions each key would be tested against a thousand filters.
/// But such slices are small. When a slice has fewer keys than the batch, the slice's keys are looked up in the batch
/// instead.
pub(crate) async fn probe(reader: &Reader, slice: &Slice, keys: &Arc<KeySet>) -> Result<(Vec<u32>, usize)> {
    let in_range = keys.within(slice.range());
    if in_range.is_empty() {
        return Ok((Vec::new(), 0));
    }
    let base = filter_of(reader, &slice.base).await?;
    let logged = LoggedKeys::of(reader, slice, &base).await?;
    if let Filter::SmallBase { rows, .. } = &*base
        && let listed = rows.len() + logged.len()
        && listed < in_range.len()
    {
        let base = base.clone();
        let keys = keys.clone();
        let find = move || Ok((keys.places_of(base.listed().iter().chain(logged.hashes())), listed));
        return reader.table.env().cpu.run(find).await;
    }
    let cpu = reader.table.env().cpu;
    let jobs = in_range.clone().step_by(KEYS_PER_JOB).map(|start| {
        let base = base.clone();
        let logged = logged.clone();
        let keys = keys.clone();
        let places = start as u32..in_range.end.min(start + KEYS_PER_JOB) as u32;
        let may_hold = move |hash| base.may_hold(hash) || logged.contains(hash);
        cpu.run(move || Ok(places.filter(|&at| may_hold(keys.hashes[at as usize])).collect::<Vec<u32>>()))
    });
    Ok((future::try_join_all(jobs).await?.concat(), in_range.len()))
}
