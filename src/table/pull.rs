//! Incremental pulls: what changed between two instants, as one row for each key.
//!
//! The upserts are the rows that are live at the end and were committed after the start. Rows keep their commit time
//! through compaction, so it never shows as a change, and only files newer than the start can hold such rows.
//! The deletes are the keys that commits in between recorded as deleted, less those that are live again at the end.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::{StreamExt, TryStreamExt, future};

use super::rows::{Keyed, Reader, constant};
use super::{Rows, Table};
use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::ledger::DataFile;
use crate::schema::{CHANGE_COLUMN, Column, Kind, META_COLUMNS, arrow_schema, meta};

/// The changes between two instants.
#[non_exhaustive]
pub struct Pull {
    /// One row for each key: `_change` (`upsert` or `delete`), `_hoodie_commit_time`, then the table's own columns.
    /// A delete has only its key, and may be of a key that the consumer never saw.
    pub rows: Rows,
    /// The instant after which the changes begin.
    pub since: Instant,
    /// The last commit that the rows cover. Pass it as `since` to get what follows.
    pub until: Instant,
}

impl Table {
    pub async fn pull(&self, since: Instant, until: Option<Instant>) -> Result<Pull> {
        if let Some(until) = until.filter(|&until| until < since) {
            return Err(Error::config(format!("the pull ends at {until}, before it starts at {since}")));
        }
        let head = self.refresh().await?;
        if let Some(&old) = [Some(since), until].iter().flatten().find(|&&instant| head.is_expired(instant)) {
            let error = super::history::expired(&head, old);
            return Err(Error::new(
                error.kind(),
                format!("{error}; start again from `earliest`, into an empty target"),
            ));
        }
        let state = self.state_as_of(head.clone(), until.unwrap_or(head.latest)).await?;
        let reader = Reader::new(self, &state.schema)?;
        let mut columns =
            vec![Column::new(CHANGE_COLUMN, Kind::String), Column::new(META_COLUMNS[meta::COMMIT_TIME], Kind::String)];
        columns.extend(state.schema.columns.iter().cloned());

        let newer = state
            .slices
            .values()
            .map(|slice| slice.files().filter(|file| file.instant > since).cloned().collect::<Vec<_>>());
        let newer: Vec<Vec<Arc<DataFile>>> =
            newer.filter(|files| !files.is_empty() && state.last_commit > since).collect();
        let (schema, since_text) = (arrow_schema(&columns), since.to_string());
        let upserts = reader.scan(newer.clone()).and_then(move |batch| {
            let changed = batch.filter(|row| batch.text(meta::COMMIT_TIME).value(row) > since_text.as_str());
            future::ready(changed.and_then(|changed| as_changes(&schema, "upsert", &changed)))
        });

        let commits = self.commits_after(&head, since.max(head.earliest())).await?;
        let in_range = commits.iter().filter(|commit| commit.instant <= state.last_commit);
        let (schema, newer) = (arrow_schema(&columns), Arc::new(newer));
        let deletes = reader.merge(in_range.flat_map(|commit| commit.deletes.clone()).collect()).and_then(move |deleted| {
            let (reader, newer, schema) = (reader.clone(), newer.clone(), schema.clone());
            async move { as_changes(&schema, "delete", &reader.keys_only(still_gone(&reader, &newer, deleted).await?)?) }
        });

        let batches = upserts.chain(deletes).try_filter(|batch| future::ready(batch.num_rows() > 0));
        Ok(Pull { rows: Rows::new(columns, batches.boxed()), since, until: state.last_commit.max(since) })
    }
}

/// Leaves out the keys that were written again. Only a file newer than a delete can have done that, so the filters of
/// those files clear nearly all keys without a read.
async fn still_gone(reader: &Reader, slices: &[Vec<Arc<DataFile>>], deleted: Keyed) -> Result<Keyed> {
    let keys = deleted.key_set();
    let mut revived = HashSet::new();
    for files in slices {
        let mut suspects = BTreeSet::new();
        for file in files {
            let Some((filter, in_range)) = reader.filter_for(file, &keys).await? else { continue };
            let written = file.instant.to_string();
            let is_older = |at: usize| deleted.text(meta::COMMIT_TIME).value(at) < written.as_str();
            suspects.extend(in_range.filter(|&at| is_older(at) && filter.may_hold(keys.hashes[at])));
        }
        let suspects = Arc::new(keys.subset(suspects));
        for rows in reader.find_in(files.clone(), &suspects).await? {
            revived.extend(rows.keys.iter().flatten().map(<[u8]>::to_vec));
        }
    }
    deleted.filter(|row| !revived.contains(deleted.keys.value(row)))
}

fn as_changes(schema: &SchemaRef, change: &str, batch: &Keyed) -> Result<RecordBatch> {
    let mut columns = vec![constant(change, batch.len()), batch.rows.column(meta::COMMIT_TIME).clone()];
    columns.extend_from_slice(&batch.rows.columns()[meta::COUNT..]);
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}
