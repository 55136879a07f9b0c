//! The keys that a slice's logs have added to its base file.
//!
//! They are cached as one set for each slice, so that a probe need not ask the filter of every log.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use varved_core::{Error, Instant, Result};

use super::{Filter, cache_name, contains, load};
use crate::ledger::DataFile;
use crate::rows::Reader;
use crate::storage::PARALLEL_REQUESTS;
use crate::table::Table;
use crate::table::state::Slice;

#[derive(Default)]
pub(super) struct LoggedKeys {
    /// The instant of the base file.
    base: Instant,
    /// How many of the slice's logs the set covers.
    logs: usize,
    /// The instant of the last of those logs. A transaction may have written a log and then given it up, so the count
    /// alone does not show that the set is current.
    last: Instant,
    /// Sorted hashes. New ones join the short list, which now and then joins the long one.
    long: Arc<Vec<u64>>,
    short: Vec<u64>,
}

impl LoggedKeys {
    #[inline]
    pub fn contains(&self, hash: u64) -> bool {
        contains(&self.short, hash) || contains(&self.long, hash)
    }

    pub fn len(&self) -> usize {
        self.long.len() + self.short.len()
    }

    pub fn hashes(&self) -> impl Iterator<Item = &u64> {
        self.long.iter().chain(&self.short)
    }

    /// The set with more hashes, after which it covers `logs` logs, up to the one at `last`.
    fn extended(&self, logs: usize, last: Instant, mut added: Vec<u64>) -> Self {
        added.sort_unstable();
        let joined = |a: &[u64], b: &[u64]| {
            let mut all = [a, b].concat();
            // The stable sort finds the two sorted halves, and merges them.
            all.sort();
            all.dedup();
            all
        };
        let mut long = self.long.clone();
        let mut short = joined(&self.short, &added);
        if short.len() * 8 > long.len() {
            long = Arc::new(joined(&long, &std::mem::take(&mut short)));
        }
        Self { base: self.base, logs, last, long, short }
    }

    /// The cached set if it still describes the slice's first logs, or else an empty one.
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
        table.env().memory.cache.insert(cache_name(table, &slice.group), keys.clone(), keys.len() * 8);
        keys
    }

    /// The set for all of a slice's logs. Only the filters of logs that the cached set lacks are loaded.
    pub async fn of(reader: &Reader, slice: &Slice, base: &Arc<Filter>) -> Result<Arc<Self>> {
        let known = Self::cached(&reader.table, slice);
        let logs = slice.logs.len();
        if known.logs >= logs {
            return Ok(known);
        }
        let cpu = reader.table.env().cpu;
        let new_keys = |log: Arc<DataFile>| async move {
            let filter = load(reader, &log).await?;
            let base = base.clone();
            cpu.run(move || match &*filter {
                Filter::Log { rows, .. } => Ok(rows.iter().copied().filter(|&hash| !base.may_hold(hash)).collect()),
                _ => Err(Error::damaged(format!("{} has a base file's filter", log.path()))),
            })
            .await
        };
        let last = slice.logs[logs - 1].instant;
        let unknown = stream::iter(slice.logs[known.logs..].to_vec());
        let hashes: Vec<u64> = unknown.map(new_keys).buffered(PARALLEL_REQUESTS).try_concat().await?;
        let extended = cpu.run(move || Ok(known.extended(logs, last, hashes))).await?;
        Ok(extended.cache(&reader.table, slice))
    }
}

/// Tells the cache of a log that was just committed to this slice, and of the keys that were new to it.
pub async fn note_log(table: &Table, slice: &Slice, instant: Instant, new_keys: Vec<u64>) -> Result<()> {
    let known = LoggedKeys::cached(table, slice);
    let logs = slice.logs.len();
    if known.logs == logs {
        let extended = table.env().cpu.run(move || Ok(known.extended(logs + 1, instant, new_keys))).await?;
        extended.cache(table, slice);
    }
    Ok(())
}
