//! Leaving a table to Spark's writer.
//!
//! Spark's indexes see only base files, so one commit writes every file group anew: without logs, with Hudi's bloom
//! filter in each footer, and without the columns that only varved fills. That commit is the ledger's last entry. The
//! ledger itself stays, since it is what stops a varved that is still running.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use serde::Serialize;
use varved_core::config::BucketIndex;
use varved_core::folders::unescape_last_dots;
use varved_core::schema::meta;
use varved_core::{Error, Instant, Result};

use crate::hudi::checkpoint;
use crate::hudi::foreign::bucket::{self, Bucketer};
use crate::hudi::timeline::{self, TimelineFile};
use crate::layout;
use crate::ledger::Reason;
use crate::maintain::compact;
use crate::publish::iceberg;
use crate::recovery::{self, RollBack};
use crate::rows::{Reader, Shuffle};
use crate::table::Table;

use crate::table::state::{Slice, TableState};
use crate::write::{Replacement, Writer, new_group_id};

/// What a hand-back left, or would leave.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct HandedBack {
    /// The hand-back's commit, unless it was a dry run.
    pub instant: Option<Instant>,
    /// The file groups that are written anew.
    pub file_groups: usize,
    /// Where Hudi Streamer goes on: `topic,0:offset,1:offset`.
    pub checkpoint: Option<String>,
    /// What Spark's writer will not do as varved did.
    pub warnings: Vec<String>,
}

/// What [`hand_back`] would do. It changes nothing.
pub async fn plan_hand_back(table: &Table) -> Result<HandedBack> {
    let state = table.refresh().await?;
    check(table, &state)?;
    Ok(report(&state, None, state.published_iceberg().is_some()))
}

pub async fn hand_back(table: &Table) -> Result<HandedBack> {
    check(table, &*table.refresh().await?)?;
    recovery::recover(table, RollBack::All).await?;
    // Spark's writer would not keep the Iceberg table up, and its cleaner would delete that table's base files.
    let had_iceberg = iceberg::remove(table).await?;
    let mut writer = Writer::reserving(table);
    loop {
        let result = rewrite(&mut writer).await;
        // The last entry may have been stored, and only its answer lost.
        if table.refresh().await.is_ok_and(|state| state.is_handed_back) {
            break;
        }
        if let Some(result) = writer.finish_or_retry(result).await {
            result?;
            break;
        }
    }
    let state = table.publish_head().await?;
    delete_unfinished(table, &state).await?;
    Ok(report(&state, Some(state.last_commit), had_iceberg))
}

/// Fails if the table cannot be handed back as it is.
fn check(table: &Table, state: &TableState) -> Result<()> {
    state.require_no_redirect()?;
    let ahead_s = (state.latest.unix_ms() - table.env().clock.now_ms()) / 1000;
    let why = if !state.schema.is_defined() {
        "the table has no rows yet, so there is nothing to hand back".into()
    } else if let Some(group) = &state.settings.group {
        format!("the table commits with the group `{group}`; `varved export` it, and hand back the copy")
    } else if table.group_member().is_some() {
        "the table shares its ledger with its history; `varved export` it, and hand back the copy".into()
    } else if ahead_s > 10 {
        format!(
            "the timeline is {ahead_s} s ahead of the clock, and Spark's commits must come after it; wait that long"
        )
    } else {
        return Ok(());
    };
    Err(Error::input(why))
}

async fn rewrite(writer: &mut Writer) -> Result<()> {
    writer.acquire().await?;
    compact::run_pending(writer.table()).await?;
    let state = writer.acquire().await?;
    if !state.plans.is_empty() {
        return Err(Error::conflict("another compaction was planned"));
    }
    let mut replacement = writer.begin_replacement(&state, &Arc::clone(&state.schema)).await?;
    replacement.set_reason(Reason::HandBack);
    let keeps_escapes = writer.table().storage().is_on_azure() || state.settings.folders.is_unescaped;
    let mut partitions: BTreeMap<&str, Vec<&Arc<Slice>>> = BTreeMap::new();
    for slice in state.slices.values() {
        partitions.entry(&slice.partition).or_default().push(slice);
    }
    for (partition, slices) in partitions {
        // Spark's writer looks for a key in the folder that it would make itself, where a last dot is not escaped.
        let unescaped = if keeps_escapes { None } else { unescape_last_dots(partition) };
        if let Some(BucketIndex { buckets: Some(buckets), fields }) = state.settings.bucket_index() {
            let bucketer = Bucketer::new(&state.schema, fields, *buckets)?;
            add_buckets(&mut replacement, &slices, unescaped.unwrap_or(partition.into()), bucketer).await?;
            continue;
        }
        for slice in slices {
            add_slice(&mut replacement, slice, unescaped.as_deref()).await?;
        }
    }
    writer.replace(replacement).await
}

/// Writes a slice anew, in another folder if one is given.
async fn add_slice(replacement: &mut Replacement, slice: &Arc<Slice>, moved_to: Option<&str>) -> Result<()> {
    let rows = replacement.reader.live(slice);
    let Some(partition) = moved_to else { return replacement.replace_groups(std::slice::from_ref(slice), rows).await };
    let env = replacement.reader.table.env().clone();
    let _memory = env.memory.reserve_merge(Reader::merge_bytes(slice.files())).await?;
    replacement.add_group(partition, &new_group_id(&env), &mut rows.fuse().boxed(), u64::MAX).await?;
    replacement.remove(slice);
    Ok(())
}

/// Writes the rows of one partition as a file group for each bucket.
async fn add_buckets(
    replacement: &mut Replacement,
    slices: &[&Arc<Slice>],
    partition: String,
    bucketer: Bucketer,
) -> Result<()> {
    let env = replacement.reader.table.env().clone();
    let mut shuffle = Shuffle::new(&replacement.reader, move |batch| {
        let keys = batch.text(meta::RECORD_KEY).iter().flatten();
        keys.map(|key| (partition.clone(), bucketer.bucket_of(key))).collect()
    });
    for slice in slices {
        shuffle.add(replacement.reader.live(slice)).await?;
        replacement.remove(slice);
    }
    for ((partition, number), rows) in shuffle.finish() {
        let group = bucket::file_id(number, &new_group_id(&env));
        replacement.add_group(&partition, &group, &mut rows.fuse().boxed(), u64::MAX).await?;
    }
    Ok(())
}

/// Deletes the files of a daemon's last try, which can now neither commit nor be aborted in the ledger.
async fn delete_unfinished(table: &Table, state: &TableState) -> Result<()> {
    let listed = table.storage().list("").await?;
    let mut unfinished = recovery::claims(table).await?;
    let timeline = listed.iter().filter_map(|path| TimelineFile::parse(path));
    let completed: BTreeSet<Instant> =
        timeline.filter(|file| file.completed.is_some()).map(|file| file.instant).collect();
    unfinished.retain(|instant| *instant > state.retention.start.commit && !completed.contains(instant));
    let is_unfinished = |path: &String| {
        layout::instant_of(path).is_some_and(|instant| unfinished.contains(&instant))
            && !layout::is_for_savepoint(path)
            && layout::is_own(path, &state.settings)
    };
    let (pending, files) =
        listed.into_iter().filter(is_unfinished).partition(|path| path.starts_with(timeline::FOLDER));
    table.storage().delete_all(files).await?;
    table.storage().delete_all(pending).await
}

fn report(state: &TableState, instant: Option<Instant>, had_iceberg: bool) -> HandedBack {
    let settings = &state.settings;
    let mut warnings = Vec::new();
    if settings.has_partition_column() {
        warnings.push("Spark's writer must fill `_varved_partition` as the folders spell it".into());
    }
    if !settings.rollup.is_empty() {
        warnings.push("Spark's writer replaces rows, and does not roll them up".into());
    }
    if !settings.hash.is_empty() {
        warnings.push(format!("Spark's writer does not hash `{}`", settings.hash.join("`, `")));
    }
    if settings.bucket_index().is_some_and(|index| index.buckets.is_none()) {
        warnings.push(
            "the rows are not in their buckets again, so Spark's writer must set another hoodie.index.type".into(),
        );
    }
    if had_iceberg {
        warnings.push("the Iceberg table is removed, since Spark's writer does not keep it up".into());
    }
    let letters = state.dead_letter_count();
    if letters > 0 {
        warnings.push(format!("{letters} dead letter(s) stay in .hoodie/varved/dead-letters, and cannot be replayed"));
    }
    if !state.retention.savepoints.is_empty() {
        warnings.push("savepoints end with it; `varved export --as-of` keeps one".into());
    }
    HandedBack {
        instant,
        file_groups: state.slices.len(),
        checkpoint: checkpoint::encode(&settings.topic, &state.source.offsets),
        warnings,
    }
}
