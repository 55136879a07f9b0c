//! Merging file groups that deletes have left small, so that their number follows the size of the data.

use std::collections::BTreeMap;
use std::sync::Arc;

use varved_core::Result;

use super::cluster::is_clustered;
use crate::rows::Shuffle;
use crate::table::Table;
use crate::table::state::{Slice, TableState};
use crate::with_retries;
use crate::write::Writer;

/// A partition that has just been emptied may fill again, so its groups are left this long, or for `retain` if less.
const GRACE_MS: i64 = 3_600_000;
/// These two limits bound how long one commit of merges can hold up ingestion.
const MAX_MERGES: usize = 8;
const MAX_MERGED_GROUPS: usize = 64;

/// The sets of groups that should each become one.
fn plan(state: &TableState, now_ms: i64, retain_ms: i64) -> Vec<Vec<Arc<Slice>>> {
    let full = state.settings.file_group_bytes();
    let idle_since_ms = now_ms - GRACE_MS.min(retain_ms);
    let mut partitions: BTreeMap<&str, Vec<&Arc<Slice>>> = BTreeMap::new();
    for slice in state.slices.values().filter(|slice| !is_clustered(slice) || slice.estimated_rows() == 0) {
        partitions.entry(&slice.partition).or_default().push(slice);
    }
    let mut merges = Vec::new();
    for mut slices in partitions.into_values() {
        // A partition that only grows has n full groups, and at most n + 1 that are filling.
        let needed = slices.iter().map(|slice| slice.estimated_bytes()).sum::<u64>().div_ceil(full);
        if needed > 0 && slices.len() as u64 <= 2 * needed + 1 {
            continue;
        }
        let is_small = |slice: &Slice| {
            slice.estimated_bytes() <= full / 2
                && (needed > 0 || slice.files().all(|file| file.instant.unix_ms() <= idle_since_ms))
        };
        slices.retain(|slice| is_small(slice) && !state.is_planned(&slice.group));
        slices.sort_by_key(|slice| slice.range().map(|(least, _)| least));
        let packs = pack(slices, full * 3 / 4);
        merges.extend(packs.into_iter().filter(|pack| pack.len() > 1 || pack[0].estimated_rows() == 0));
    }
    merges.truncate(MAX_MERGES);
    merges
}

/// Packs neighbouring slices together, up to a size.
fn pack(slices: Vec<&Arc<Slice>>, most_bytes: u64) -> Vec<Vec<Arc<Slice>>> {
    let mut packs: Vec<Vec<Arc<Slice>>> = Vec::new();
    let mut bytes = 0;
    for slice in slices {
        bytes += slice.estimated_bytes();
        match packs.last_mut() {
            Some(pack) if bytes <= most_bytes && pack.len() < MAX_MERGED_GROUPS => pack.push(slice.clone()),
            _ => {
                bytes = slice.estimated_bytes();
                packs.push(vec![slice.clone()]);
            }
        }
    }
    packs
}

/// Merges small groups in one commit, if there are enough of them.
pub async fn merge_small_groups(table: &Table, retain_ms: i64) -> Result<()> {
    if plan(&*table.refresh().await?, table.env().clock.now_ms(), retain_ms).is_empty() {
        return Ok(());
    }
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, try_merge(&mut writer, retain_ms))
}

async fn try_merge(writer: &mut Writer, retain_ms: i64) -> Result<()> {
    let state = writer.acquire().await?;
    let merges = plan(&state, writer.table().env().clock.now_ms(), retain_ms);
    if merges.is_empty() {
        return Ok(());
    }
    let mut replacement = writer.begin_replacement(&state, &state.schema).await?;
    for slices in merges {
        let mut shuffle = Shuffle::new(&replacement.reader, |batch| vec![Default::default(); batch.len()]);
        for slice in &slices {
            shuffle.add(replacement.reader.live(slice)).await?;
        }
        let rows = match shuffle.finish().pop() {
            Some((_, rows)) => rows,
            None => Box::pin(futures::stream::empty()),
        };
        replacement.replace_groups(&slices, rows).await?;
    }
    writer.replace(replacement).await
}
