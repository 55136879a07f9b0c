//! Writing Hudi's live rows as file groups of our own: in key order, with filters, and with their commit times.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StringArray};
use futures::{StreamExt, TryStreamExt, stream};
use varved_core::changes::NO_PARTITION;
use varved_core::schema::meta;
use varved_core::{Instant, Result};

use super::AdoptOptions;
use super::source::Source;
use super::version::TableVersion;
use crate::hudi::paths;
use crate::rows::{Reader, Shuffle, SortedBatch};
use crate::write::Replacement;

/// A partition is sorted as a whole, so that its groups' key ranges do not overlap. But a merge holds a block of every
/// run in memory, so at most this many batches are sorted together.
const MAX_RUNS: usize = 1024;

impl Source {
    /// Step 2: adds the new file groups to the first commit, and ends Hudi's.
    pub async fn rewrite(&self, replacement: &mut Replacement, options: &AdoptOptions) -> Result<()> {
        let reader = replacement.reader.clone();
        let instant = replacement.instant();
        if self.timeline.version == TableVersion::Six {
            replacement.mark_pending_in_version_6().await?;
        }
        self.end_groups(replacement);
        let mut done = 0;
        for slices in self.slices.chunk_by(|a, b| a.partition == b.partition) {
            let new_shuffle = || {
                let bucket = (slices[0].partition.clone(), 0);
                Shuffle::new(&reader, move |batch| vec![bucket.clone(); batch.len()])
            };
            let mut shuffle = new_shuffle();
            let mut runs = 0;
            for slice in slices {
                let mut batches = self.live_rows(slice.clone());
                while let Some(rows) = batches.try_next().await? {
                    let reader = reader.clone();
                    let run = self.env.cpu.run(move || in_key_order(&reader, &rows, instant)).await;
                    shuffle.add(stream::iter([run]).boxed()).await?;
                    runs += 1;
                    if runs % MAX_RUNS == 0 {
                        replacement.add_shuffled(std::mem::replace(&mut shuffle, new_shuffle())).await?;
                    }
                }

                done += 1;
                options.report("writing", done, self.slices.len());
            }
            replacement.add_shuffled(shuffle).await?;
        }
        Ok(())
    }

    fn end_groups(&self, replacement: &mut Replacement) {
        // A timeline of version 6 goes, and with it all that hides a group which was replaced, or never committed.
        let groups: Vec<(&String, &String)> = match self.timeline.version {
            TableVersion::Six => self.groups.iter().map(|(partition, group)| (partition, group)).collect(),
            _ => self.slices.iter().map(|slice| (&slice.partition, &slice.group)).collect(),
        };
        let may_share_ids = self.definition.settings.bucket_index().is_some();
        for (partition, group) in groups {
            let id = if may_share_ids { &paths::join(partition, group) } else { group };
            replacement.end_group(id, partition);
        }
    }
}

fn in_key_order(reader: &Reader, rows: &RecordBatch, instant: Instant) -> Result<SortedBatch> {
    let unsorted = reader.keyed(rows)?;
    let mut order = Vec::from_iter((0..unsorted.len()).map(|row| (0, row)));
    order.sort_unstable_by_key(|&(_, row)| unsorted.keys.value(row));
    let sorted = reader.gather(&[&unsorted.rows], &order)?;
    // Hudi's sequence numbers count tasks and rows, which would be taken for Kafka's partitions and offsets.
    let seqno =
        |time: Option<&str>| Some(format!("{}_{NO_PARTITION}_0", time.and_then(Instant::in_name).unwrap_or(instant)));
    let seqnos: StringArray = sorted.rows.column(meta::COMMIT_TIME).as_string::<i32>().iter().map(seqno).collect();
    sorted.with_column(meta::SEQNO, Arc::new(seqnos))
}
