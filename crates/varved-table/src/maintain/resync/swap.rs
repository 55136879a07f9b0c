//! The commit that ends a resync.

use std::sync::Arc;

use serde::Serialize;
use varved_core::config::Settings;
use varved_core::schema::Schema;
use varved_core::{Error, Instant, Result};

use super::{delete_old_staging, restart};
use crate::dead_letters;
use crate::ledger::{Seen, SourceState};
use crate::maintain::difference::{Counts, Difference, Origin};
use crate::maintain::row_rewriter::RowRewriter;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;
use crate::with_retries;
use crate::write::{Replacement, Writer};

/// What a resync changed.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Resynced {
    /// The rows that were missing or different.
    pub upserts: u64,
    /// The rows that the source no longer has.
    pub deletes: u64,
}

/// Gives a table all that its staging table holds, which must be a whole snapshot. `resync` is when the resync began.
pub async fn finish(table: &Table, staging: &Table, resync: Instant) -> Result<Resynced> {
    // An erasure starts the resync again, unless it was killed before that.
    if table.refresh().await?.erasures.iter().any(|erasure| erasure.at > resync) {
        restart(table).await?;
        return Err(Error::conflict("an erasure has started the resync again"));
    }
    let mut staging_writer = Writer::for_batches(staging);
    with_retries!(staging_writer, staging_writer.drop_rows_before_snapshot())?;
    with_retries!(staging_writer, staging_writer.take_row_ids_of(table))?;
    let mut writer = Writer::reserving(table);
    let resynced = with_retries!(writer, try_finish(&mut writer, staging, resync))?;
    let resynced = resynced.ok_or_else(|| Error::conflict("the resync has ended or begun again meanwhile"));
    delete_old_staging(table).await?;
    resynced
}

/// Returns `None` if that resync is no longer under way.
async fn try_finish(writer: &mut Writer, staging: &Table, resync: Instant) -> Result<Option<Resynced>> {
    let head = writer.acquire().await?;
    let is_erased_since = head.erasures.iter().any(|erasure| erasure.at > resync);
    if is_erased_since || head.source.resync.as_ref().is_none_or(|current| current.at != resync) {
        return Ok(None);
    }
    let staged = staging.refresh().await?;
    let mut replacement = writer.begin_replacement(&head, &schema_after(&head, &staged)).await?;
    let conversions = staged.settings.conversions.clone();
    let renamed = staged.settings.renamed.clone();
    replacement.commit.settings = Some(Arc::new(Settings { conversions, renamed, ..Settings::clone(&head.settings) }));

    let schema = replacement.reader.schema.clone();
    let rewriter =
        RowRewriter::with(Reader::new(staging, &schema)?, &replacement.reader, &[], |name| Some(name.into()));
    let keeps_keys = !head.schema.is_defined() || schema.has_keys_of(&head.schema);
    let difference = Difference {
        wanted: staged.clone(),
        rewriter,
        // Under another key no row can be compared, and no pull can say what became of the old ones.
        present: if keeps_keys { head.clone() } else { Arc::default() },
        present_reader: Reader::new(writer.table(), &head.schema)?,
        erased: Vec::new(),
        origin: Origin::Reloaded,
    };
    replacement.remove_all();
    replacement.commit.ends_history = !keeps_keys;
    let Counts { upserts, deletes } = difference.write(&mut replacement).await?;
    carry_side_files(staging, &staged, &difference.rewriter, &mut replacement).await?;

    let seen = Seen { reload: None, scanned_ms: None, ..Seen::clone(&staged.source.seen()) };
    replacement.commit.source =
        SourceState { seeks: head.source.seeks + 1, seen: Some(Arc::new(seen)), ..staged.source.clone() };
    writer.replace(replacement).await?;
    Ok(Some(Resynced { upserts, deletes }))
}

/// The staging table's schema. The snapshot of an empty table brings none, and then the table keeps its own.
fn schema_after(head: &TableState, staged: &TableState) -> Arc<Schema> {
    if !staged.schema.is_defined() {
        return head.schema.clone();
    }
    let mut schema = Schema::clone(&staged.schema);
    schema.lineage_mut().reloads = head.schema.lineage.reloads + 1;
    Arc::new(schema)
}

/// Copies what the staging table remembers beside its rows. The table's own dead letters go, as the snapshot has their
/// rows.
async fn carry_side_files(
    staging: &Table,
    staged: &TableState,
    rewriter: &RowRewriter,
    into: &mut Replacement,
) -> Result<()> {
    let mut side_files = rewriter.side_files(&staged.side, into).await?;
    for file in std::mem::take(&mut side_files.dead_letters) {
        side_files.dead_letters.extend(into.dead_letters(&dead_letters::read_file(staging, &file).await?).await?);
    }
    into.commit.side_files = Some(side_files);
    into.carry_counted(staging, staged).await
}
