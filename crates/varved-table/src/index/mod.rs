//! The index: which file groups may hold a key.
//!
//! It is global, because a delete carries only its key and a row can change partition. Every file has a key range in
//! the ledger and a filter beside it. The index is a function of the live files, so whatever is missing is built again.

mod bloom;
mod filter;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::{Error, Instant, Result};

use crate::layout;
use crate::ledger::DataFile;
use crate::rows::{KeySet, Reader, Written};
use crate::storage::PARALLEL_REQUESTS;
use crate::table::Table;
use crate::table::state::Slice;
pub use filter::{Filter, FilterBuilder, contains};

/// How many keys one job probes, so that one large file group still uses every core.
const KEYS_PER_JOB: usize = 16_384;

/// A file's filter: from the cache, else from the store, else from the file's rows.
pub async fn filter_of(reader: &Reader, file: &DataFile) -> Result<Arc<Filter>> {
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
    let name = crate::hudi::paths::file_name(file.path());
    tracing::warn!("building the lost filter of {name} in {} again", reader.table.storage().location());
    let filter = rebuild(reader, file).await?;
    // A reader may have no right to write, and needs none.
    if let Err(error) = store_own(&reader.table, file, &filter).await {
        tracing::debug!("{error}");
    }
    Ok(Arc::new(filter))
}

pub async fn stored_filter(table: &Table, file: &DataFile) -> Result<Option<Filter>> {
    if let Some(range) = file.filter_at.clone()
        && let Some(bytes) = table.storage().get_range(&layout::commit_filters(file.instant), range).await?
        && let Some(filter) = Filter::decode(&bytes)
    {
        return Ok(Some(filter));
    }
    Ok(table.storage().get(&layout::own_filter(file)).await?.and_then(|bytes| Filter::decode(&bytes)))
}

pub async fn rebuild(reader: &Reader, file: &DataFile) -> Result<Filter> {
    let mut builder = FilterBuilder::default();
    let mut rows = if file.is_base() {
        reader.base(file, None)
    } else {
        let log = reader.log(file, 1 << 20).await?;
        builder.add_deletes(log.deleted.iter().map(String::as_str));
        log.rows
    };
    while let Some(batch) = rows.try_next().await? {
        builder.add_rows(&batch);
    }
    let (is_base, env) = (file.is_base(), reader.table.env());
    let noise = env.bloom_noise;
    env.cpu.run(move || Ok(if is_base { builder.for_base(noise) } else { builder.for_log() })).await
}

pub async fn store_own(table: &Table, file: &DataFile, filter: &Filter) -> Result<()> {
    table.storage().put(&layout::own_filter(file), filter.encode()).await
}

/// Stores and caches the filter of a new base file.
pub async fn store_base(table: &Table, written: &Written) -> Result<()> {
    store_own(table, &written.file, &written.filter).await?;
    cache(table, &written.file, &written.filter);
    Ok(())
}

/// Frees the memory of a file's filter, once the file is no longer live.
pub fn forget(table: &Table, file: &DataFile) {
    table.env().memory.cache.remove(&cache_name(table, file.path()));
}

fn cache_name(table: &Table, name: &str) -> String {
    format!("{}/{name}", table.state().id)
}

fn cache(table: &Table, file: &DataFile, filter: &Arc<Filter>) {
    table.env().memory.cache.insert(cache_name(table, file.path()), filter.clone(), filter.bytes());
}

/// The keys that a slice's logs have added to its base file, so that a probe need not ask each log.
#[derive(Default)]
struct LoggedKeys {
    base: Instant,
    /// How many of the slice's logs it covers.
    logs: usize,
    /// The last of them, which a transaction may have written and then given up.
    last: Instant,
    /// Sorted hashes. New ones join the short list, which now and then joins the long one.
    long: Arc<Vec<u64>>,
    short: Vec<u64>,
}

impl LoggedKeys {
    fn contains(&self, hash: u64) -> bool {
        contains(&self.short, hash) || contains(&self.long, hash)
    }

    fn extended(&self, (logs, last): (usize, Instant), mut short: Vec<u64>) -> Self {
        short.sort_unstable();
        let joined = |a: &[u64], b: &[u64]| {
            let mut all = [a, b].concat();
            all.sort();
            all.dedup();
            all
        };
        let (mut long, mut short) = (self.long.clone(), joined(&self.short, &short));
        if short.len() * 8 > long.len() {
            long = Arc::new(joined(&long, &std::mem::take(&mut short)));
        }
        Self { base: self.base, logs, last, long, short }
    }

    fn cached(table: &Table, slice: &Slice) -> Arc<Self> {
        let cached = table.env().memory.cache.get::<Self>(&cache_name(table, &slice.group));
        let current = cached.filter(|keys| {
            keys.base == slice.base.instant
                && slice.logs.get(keys.logs.wrapping_sub(1)).is_some_and(|log| log.instant == keys.last)
        });
        current.unwrap_or_else(|| Arc::new(Self { base: slice.base.instant, ..Self::default() }))
    }

    fn cache(self, table: &Table, slice: &Slice) -> Arc<Self> {
        let keys = Arc::new(self);
        table.env().memory.cache.insert(
            cache_name(table, &slice.group),
            keys.clone(),
            (keys.long.len() + keys.short.len()) * 8,
        );
        keys
    }

    async fn of(reader: &Reader, slice: &Slice, base: &Arc<Filter>) -> Result<Arc<Self>> {
        let known = Self::cached(&reader.table, slice);
        let logs = slice.logs.len();
        if known.logs >= logs {
            return Ok(known);
        }
        let cpu = reader.table.env().cpu;
        let new_keys = |log: Arc<DataFile>| async move {
            let (filter, base) = (load(reader, &log).await?, base.clone());
            cpu.run(move || match &*filter {
                Filter::Log { rows, .. } => Ok(rows.iter().copied().filter(|&hash| !base.may_hold(hash)).collect()),
                _ => Err(Error::damaged(format!("{} has a base file's filter", log.path()))),
            })
            .await
        };
        let last = slice.logs[logs - 1].instant;
        let unknown = stream::iter(slice.logs[known.logs..].to_vec());
        let hashes: Vec<u64> = unknown.map(new_keys).buffered(PARALLEL_REQUESTS).try_concat().await?;
        Ok(cpu.run(move || Ok(known.extended((logs, last), hashes))).await?.cache(&reader.table, slice))
    }
}

/// Tells the cache of a log that was just committed to this slice, and of the keys that were new to it.
pub async fn note_log(table: &Table, slice: &Slice, instant: Instant, new_keys: Vec<u64>) -> Result<()> {
    let (known, logs) = (LoggedKeys::cached(table, slice), slice.logs.len());
    if known.logs == logs {
        table.env().cpu.run(move || Ok(known.extended((logs + 1, instant), new_keys))).await?.cache(table, slice);
    }
    Ok(())
}

/// The places of the keys that a slice may hold, and how many keys its filters were asked about. No row is read.
///
/// Partitions overlap in their keys, so in a thousand of them each key would meet a thousand filters. But such slices are
/// small, and when a slice has fewer keys than the batch, it is the slice's keys that are looked for in the batch.
pub async fn probe(reader: &Reader, slice: &Slice, keys: &Arc<KeySet>) -> Result<(Vec<u32>, usize)> {
    let in_range = keys.within(slice.range());
    if in_range.is_empty() {
        return Ok((Vec::new(), 0));
    }
    let base = filter_of(reader, &slice.base).await?;
    let logged = LoggedKeys::of(reader, slice, &base).await?;
    if let Filter::SmallBase { rows, .. } = &*base
        && let listed = rows.len() + logged.long.len() + logged.short.len()
        && listed < in_range.len()
    {
        let (base, keys) = (base.clone(), keys.clone());
        let find = move || Ok((keys.places_of(base.listed().iter().chain(&*logged.long).chain(&logged.short)), listed));
        return reader.table.env().cpu.run(find).await;
    }
    let jobs = in_range.clone().step_by(KEYS_PER_JOB).map(|start| {
        let (base, logged, keys) = (base.clone(), logged.clone(), keys.clone());
        let places = start as u32..in_range.end.min(start + KEYS_PER_JOB) as u32;
        let may_hold = move |hash| base.may_hold(hash) || logged.contains(hash);
        reader
            .table
            .env()
            .cpu
            .run(move || Ok(places.filter(|&at| may_hold(keys.hashes[at as usize])).collect::<Vec<u32>>()))
    });
    Ok((futures::future::try_join_all(jobs).await?.concat(), in_range.len()))
}
