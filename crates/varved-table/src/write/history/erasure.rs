//! Finding the versions of erased rows, and the rows that had some values in any version.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::Array;
use futures::TryStreamExt;
use varved_core::key::KeyCodec;
use varved_core::schema::{Schema, meta};
use varved_core::{Result, position};

use super::columns::{self, VALID_TO};
use super::{LATEST, row_key};
use crate::ledger::{Coverage, ErasedKeys, Erasure};
use crate::maintain::erase::{self, ErasedRows};
use crate::prune::Respell;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;

/// The record keys in the table of the rows that pass a condition in any version.
pub async fn keys_matching(
    history: &Table,
    table: &Schema,
    condition: &str,
    respell: Respell<'_>,
) -> Result<BTreeSet<String>> {
    if !history.refresh().await?.schema.is_defined() {
        return Ok(BTreeSet::new());
    }
    let matched = erase::matching(history, condition, respell).await?;
    let codec = KeyCodec::new(table)?;
    let keys = matched.live.iter().chain(&matched.past).map(|version_key| row_key(version_key));
    Ok(keys.filter(|key| codec.parse(key).is_some()).map(String::from).collect())
}

/// Erases from a history table what these erasures took from the table. Returns whether it held any of that.
pub async fn erase_versions(history: &Table, table: &TableState, erasures: &[Arc<Erasure>]) -> Result<bool> {
    let state = history.refresh().await?;
    if !state.schema.is_defined() {
        return Ok(false);
    }
    let erased = ErasedKeys::new(erasures);
    let valid_to = meta::COUNT + columns::place_of(&state.schema, VALID_TO)?;
    let is_up_to_date = table.settings.history && !table.settings.is_history_due;
    let mut rows = ErasedRows::default();
    let mut batches = Reader::new(history, &state.schema)?.all_live(&state);
    while let Some(versions) = batches.try_next().await? {
        let present_keys = columns::under_present_key(&versions, &state.schema, &table.schema)?;
        for (row, position) in versions.text(meta::POSITION).iter().enumerate() {
            let version_key = versions.text(meta::RECORD_KEY).value(row);
            let present_key = present_keys.as_ref().map(|keys| keys.value(row));
            let row_keys = [row_key(version_key)].into_iter().chain(present_key);
            let is_current = is_up_to_date && versions.rows.column(valid_to).is_null(row);
            for coverage in
                row_keys.flat_map(|key| erased.of_key(key).into_iter().flat_map(|erasure| erasure.coverage(key)))
            {
                let is_erased = match coverage {
                    Coverage::AllVersions => true,
                    Coverage::EarlierVersions => !is_current,
                    Coverage::Until(given_up_at) => !is_current && !position::precedes(Some(given_up_at), position),
                };
                if is_erased {
                    rows.keys.push(version_key.into());
                } else if version_key.starts_with(LATEST) {
                    // Older files hold the erased versions under this key.
                    rows.old_versions_of.push(version_key.into());
                }
            }
        }
    }
    if rows.keys.is_empty() && rows.old_versions_of.is_empty() {
        return erase::finish_last(history).await.map(|()| false);
    }
    erase::erase(history, &rows, &|_| Ok(false), false).await.map(|_| true)
}
