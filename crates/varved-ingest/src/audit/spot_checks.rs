//! Asking the source about a few rows, where a scan of all would cost too much.

use std::sync::Arc;

use tokio::sync::mpsc;
use varved_core::Result;
use varved_core::key::KeyCodec;
use varved_core::schema::stored_name;
use varved_database::{Pace, SourceType};
use varved_table::ledger::ErasedKeys;
use varved_table::rows::{KeySet, Reader};
use varved_table::table::state::TableState;

use super::comparison::{Comparison, KEYS_PER_QUERY, decode};
use super::findings::{Difference, Findings};
use super::mapping::{Mapping, SourceRows};
use super::proof::Proof;
use super::{Audit, Audited};

impl Audit {
    /// Gives these keys the source's rows. Returns `None`, and does nothing, if the source cannot be asked by them.
    pub async fn repair_keys(&self, record_keys: &[&str]) -> Result<Option<Audited>> {
        let state = self.table.refresh().await?;
        let mapping = Arc::new(self.mapping(&state).await?);
        let keys = record_keys.iter().map(|key| source_key(&mapping, key)).collect::<Option<Vec<_>>>();
        let Some(keys) = keys.filter(|_| mapping.schema.columns == state.schema.columns) else { return Ok(None) };
        let mut audited = Audited { began_ms: self.source_time_after(&state).await?, ..Audited::default() };
        let mut findings = Findings::new(self, &mapping, &state, Proof::Shown, &mut audited, None);
        let erased = ErasedKeys::new(&state.erasures);
        // These rows are likely to have large values.
        let keys_at_once = (KEYS_PER_QUERY / 10).min(findings.most_at_once(&state, &Pace::new(None)));
        for (record_keys, keys) in record_keys.chunks(keys_at_once).zip(keys.chunks(keys_at_once)) {
            let rows = decode(self, &mapping, self.source.rows_with(&mapping.selection, keys).await?).await;
            self.require_same_definition(&mapping).await?;
            let comparison = self.compare(&state, &mapping, record_keys, rows?).await?;
            let difference = |key: &&str| {
                comparison
                    .difference(key)
                    .filter(|found| !matches!(found, Difference::Missing(_)) || !erased.has_erased(key))
            };
            findings.add(&state, &comparison.sides, record_keys.iter().filter_map(difference).collect()).await?;
        }
        Ok(Some(audited))
    }

    /// Whether the source's column `new` is the table's column `old`: the source no longer has `old`, and most of its
    /// first rows have the stored values under the new name.
    pub async fn is_renamed(&self, old: &str, new: &str) -> Result<bool> {
        let state = self.table.refresh().await?;
        let source = self.describe().await?;
        let has = |name: &str| {
            source.columns.iter().any(|column| state.settings.column_for(&stored_name(&column.name)) == Some(name))
        };
        if has(old) || !has(new) {
            return Ok(false);
        }
        let mapping = Arc::new(Mapping::new(self, &state, source, Some((old, new))).await?);
        let Some(column) = mapping.compared.iter().position(|column| column.name == old) else { return Ok(false) };
        if mapping.schema.is_keyless() {
            // No row can be matched. A rename keeps the values, and an audit follows in any case.
            return Ok(true);
        }
        let (sink, mut batches) = mpsc::channel(1);
        let mut pace = Pace::new(None);
        let (scanned, first) =
            tokio::join!(self.source.scan(&mapping.selection, &mut pace, sink), async move { batches.recv().await });
        scanned?;
        let Some(first) = first else { return Ok(true) };
        let rows = decode(self, &mapping, first).await?;
        let record_keys = rows.changes.record_keys.clone();
        let comparison = self.compare(&state, &mapping, &Vec::from_iter(record_keys.iter().flatten()), rows).await?;
        let (with_values, equal) = comparison.agreement_in(column);
        Ok(2 * equal >= with_values)
    }

    async fn compare(
        &self,
        state: &TableState,
        mapping: &Mapping,
        record_keys: &[&str],
        rows: SourceRows,
    ) -> Result<Comparison> {
        let found = Reader::new(&self.table, &mapping.schema)?
            .find(state, &KeySet::of_record_keys(record_keys, &mapping.schema)?)
            .await?;
        let mut comparison = Comparison::new(mapping, found.into_iter().map(|found| found.rows).collect())?;
        comparison.set_source_rows(vec![rows]);
        Ok(comparison)
    }
}

/// A record key's values in the order of the source's key, if the source reads them as the table spells them.
fn source_key(mapping: &Mapping, record_key: &str) -> Option<Vec<String>> {
    let table_key = &mapping.schema.key;
    if mapping.source_key.len() != table_key.len() {
        return None;
    }
    let values = KeyCodec::new(&mapping.schema).ok()?.values(record_key)?;
    let mut key = Vec::new();
    for (name, column) in mapping.source_key.iter().zip(mapping.source().key_columns()) {
        let is_plain =
            matches!(column.of, Some(SourceType::Int | SourceType::Long | SourceType::Text | SourceType::Uuid));
        let place = table_key.iter().position(|key| Some(key) == name.as_ref()).filter(|_| is_plain)?;
        key.push(values[place].as_deref()?.into());
    }
    Some(key)
}
