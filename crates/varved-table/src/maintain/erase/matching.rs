//! Finding the rows that a condition names, among the live rows and in all that the history still holds.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use varved_core::Result;
use varved_core::key::KeyCodec;
use varved_core::schema::meta;

use super::history::History;
use crate::evolution::RowMigration;
use crate::prune::{Predicate, Respell};
use crate::rows::{READAHEAD_BYTES, Reader, SortedBatch};
use crate::table::Table;

/// The record keys of the rows that pass a condition.
#[derive(Default)]
pub struct Matched {
    pub live: BTreeSet<String>,
    /// The keys of which only a past version passes. Their row is deleted, or has other values now.
    pub past: BTreeSet<String>,
}

pub async fn matching(table: &Table, condition: &str, respell: Respell<'_>) -> Result<Matched> {
    let head = table.refresh().await?;
    let predicate = Predicate::parse_with(condition, &head.schema, respell)?;
    let head_reader = Reader::new(table, &head.schema)?;
    let mut matched = Matched::default();
    for slice in head.slices.values() {
        let mut batches = head_reader.live(slice);
        while let Some(batch) = batches.try_next().await? {
            add_keys(&mut matched.live, &batch, &predicate);
        }
    }
    for era in History::of(table, &head).await?.eras.iter().filter(|era| era.schema.is_defined()) {
        let reader = Reader::new(table, &era.schema)?;
        let own_predicate = Predicate::parse_with(condition, &era.schema, respell).ok();
        // If the condition's columns had other names then, the rows are read under today's.
        let migration =
            RowMigration::new(&era.schema, &head_reader, |name| head.settings.column_for(name).map(String::from));
        let is_row_file = |path: &str| [".jsonl", ".counted"].iter().all(|ending| !path.ends_with(ending));
        for file in era.files.iter().filter(|file| is_row_file(file.path())) {
            let mut batches =
                if file.is_base() { reader.base(file, None) } else { reader.log(file, READAHEAD_BYTES).await?.rows };
            while let Some(batch) = batches.try_next().await? {
                match &own_predicate {
                    Some(own) => add_keys(&mut matched.past, &batch, own),
                    None => add_keys(&mut matched.past, &migration.rows(&batch)?, &predicate),
                }
            }
        }
    }
    let codec = KeyCodec::new(&head.schema)?;
    matched.past.retain(|key| !matched.live.contains(key) && codec.parse(key).is_some());
    Ok(matched)
}

fn add_keys(keys: &mut BTreeSet<String>, batch: &SortedBatch, predicate: &Predicate) {
    let passing = batch.text(meta::RECORD_KEY).iter().zip(predicate.matches(&batch.rows)).filter(|(_, passes)| *passes);
    keys.extend(passing.filter_map(|(key, _)| key).map(String::from));
}
