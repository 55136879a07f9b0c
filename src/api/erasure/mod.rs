//! Erases rows from a table, and from the derived tables in its warehouse, which may have copied them.

mod dependents;
mod spellings;

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_cdc::Decoder;
use varved_cdc::redact::redact;
use varved_core::DeadLetter;
use varved_core::config::Secret;
use varved_core::key::KeyCodec;
use varved_core::schema::Column;
use varved_ingest::{DeadLetterSearch, letter_passes};
use varved_table::ledger;
use varved_table::maintain::erase::{self, ErasedRows};
use varved_table::prune::Predicate;
use varved_table::table;
use varved_table::table::state::TableState;
use varved_table::write::history;

use super::{Table, checked_registry};
use crate::{Config, Erased, Result};
use dependents::Dependents;
use spellings::{spellings, stored_literal};

/// What [`Table::erase_rows`] removes.
#[derive(Debug, Clone)]
pub struct Erasure {
    rows: Choice,
    old_versions: bool,
    dry_run: bool,
}

#[derive(Debug, Clone)]
enum Choice {
    Keys(Vec<String>),
    Condition(String),
}

impl Erasure {
    /// The rows of these keys, which are spelled as for [`Table::locate`].
    pub fn of_keys(keys: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { rows: Choice::Keys(keys.into_iter().map(Into::into).collect()), old_versions: false, dry_run: false }
    }

    /// The rows that pass a [condition](crate::ReadOptions::filter), deleted ones too. A live row that passed it only in
    /// the past stays, and loses its earlier versions.
    pub fn of_condition(condition: impl Into<String>) -> Self {
        Self { rows: Choice::Condition(condition.into()), old_versions: false, dry_run: false }
    }

    /// Keeps the live rows, and erases only their earlier versions.
    pub fn old_versions(self, old_versions: bool) -> Self {
        Self { old_versions, ..self }
    }

    /// Only reports what would be erased.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// The keys, as they were given, of which every spelling is among these unknown ones.
    fn given_keys_among(
        &self,
        unknown: Vec<String>,
        state: &TableState,
        hash_key: Option<&Secret>,
    ) -> Result<Vec<String>> {
        let Choice::Keys(keys) = &self.rows else { return Ok(Vec::new()) };
        let unknown = BTreeSet::from_iter(unknown);
        let codec = KeyCodec::new(&state.schema)?;
        let mut given = Vec::new();
        for key in keys {
            if spellings(key, state, hash_key)?.iter().all(|spelling| unknown.contains(&codec.respelled(spelling))) {
                given.push(key.clone());
            }
        }
        Ok(given)
    }

    /// The condition by which dead letters are erased, whatever their keys. A letter of a row that stays may be its
    /// newest version, so it is judged by its key and offset alone.
    fn condition_for_letters(&self, state: &TableState, hash_key: Option<&Secret>) -> Result<Option<Predicate>> {
        let (Choice::Condition(condition), false) = (&self.rows, self.old_versions) else { return Ok(None) };
        let respell = |column: &Column, literal: String| stored_literal(state, hash_key, column, literal);
        Predicate::parse_with(condition, &state.schema, &respell).map(Some)
    }

    /// The keys of the chosen rows, as the table stores them.
    async fn keys_in(&self, table: &table::Table, hash_key: Option<&Secret>) -> Result<ErasedRows> {
        let state = table.state();
        let (chosen, mut old_versions_of) = match &self.rows {
            Choice::Keys(keys) => {
                let spellings = keys.iter().map(|key| spellings(key, &state, hash_key)).collect::<Result<Vec<_>>>()?;
                (spellings.concat(), Vec::new())
            }
            Choice::Condition(condition) => {
                let respell = |column: &Column, literal: String| stored_literal(&state, hash_key, column, literal);
                let mut matched = erase::matching(table, condition, &respell).await?;
                if let Some(history) = history::find(table).await? {
                    let in_history = history::keys_matching(&history, &state.schema, condition, &respell).await?;
                    matched.past.extend(in_history.into_iter().filter(|key| !matched.live.contains(key)));
                }
                (Vec::from_iter(matched.live), Vec::from_iter(matched.past))
            }
        };
        if !self.old_versions {
            return Ok(ErasedRows { keys: chosen, old_versions_of });
        }
        old_versions_of.extend(chosen);
        Ok(ErasedRows { keys: Vec::new(), old_versions_of })
    }
}

impl Table {
    /// Removes these keys' rows from every file of the table, and of the derived tables in its warehouse. Keys are
    /// spelled as for [`Self::locate`], and a hashed column may be given as the source has it.
    ///
    /// If any file mentions one of the keys, the table's history ends here, so time travel and pulls from earlier instants
    /// fail as expired. Named consumers keep their places, and pull the deletes. The config supplies the `hash_key`, and
    /// the schema registry with which dead letters are read.
    pub async fn erase(&self, keys: &[String], config: Option<&Config>) -> Result<Erased> {
        self.erase_rows(&Erasure::of_keys(keys), config).await
    }

    /// Reports what [`Self::erase`] would find, and changes nothing.
    pub async fn plan_erasure(&self, keys: &[String], config: Option<&Config>) -> Result<Erased> {
        self.erase_rows(&Erasure::of_keys(keys).dry_run(true), config).await
    }

    /// As [`Self::erase`], for rows that a condition chooses, or for only their earlier versions.
    pub async fn erase_rows(&self, erasure: &Erasure, config: Option<&Config>) -> Result<Erased> {
        let dry_run = erasure.dry_run;
        let table = self.live().await?;
        let state = table.state();
        state.settings.require_no_history_table()?;
        state.require_no_resync().map_err(|error| error.located(table.storage().location()))?;
        let hash_key = config.and_then(|config| config.table_for(&state.settings.topic)?.hash_key.as_ref());
        let keys = erasure.keys_in(&table, hash_key).await?;
        let condition = erasure.condition_for_letters(&state, hash_key)?;
        let passes = |letter: &DeadLetter| {
            condition.as_ref().is_some_and(|condition| letter_passes(letter, &state.schema, condition))
        };
        let has_keys = !keys.keys.is_empty() || !keys.old_versions_of.is_empty();
        if !has_keys && !erase::erase(&table, &keys, &|letter| Ok(passes(letter)), true).await?.ends_history {
            // The same erasure may have been killed late, when no row was left to match.
            if !dry_run && !state.erasures.is_empty() {
                erase::finish_last(&table).await?;
                Dependents::of(&self.opened_at, &table).await?.erase_copies(&table).await?;
                erase_from_history(&table, &[]).await?;
            }
            return Ok(Erased::default());
        }
        let registry = checked_registry(config).await?;
        let dependents = Dependents::of(&self.opened_at, &table).await?;
        for dependent in &dependents.tables {
            erase::require_no_savepoint(&dependent.table)?;
        }

        // Without the `hash_key` nothing can be decoded, and the letters are searched as text.
        let decoder = Decoder::new(state.settings.clone(), hash_key, registry.map(Into::into)).ok();
        let decoder = decoder.map(|decoder| decoder.with_table_schema(&state.schema));
        let mentions = DeadLetterSearch::new(&table, decoder, erase::with_former_keys(&table, &keys).await?).await?;
        // A dead letter does not show its key if the key is hashed. It cannot be found then, so it must be redacted.
        if !dry_run && state.schema.key.iter().any(|name| state.settings.hashes(name)) {
            erase::erase_private_columns(&table, redact).await?;
        }
        let is_about = |letter: &DeadLetter| Ok(passes(letter) || (has_keys && mentions.is_about(letter)?));
        let mut erased = erase::erase(&table, &keys, &is_about, dry_run).await?;
        erased.unknown_keys = erasure.given_keys_among(erased.unknown_keys, &state, hash_key)?;
        if !dry_run {
            erased.derived_tables = dependents.erase_copies(&table).await?;
            let new_erasures = table.state().erasures[state.erasures.len()..].to_vec();
            erased.derived_tables.extend(erase_from_history(&table, &new_erasures).await?);
        } else if erased.ends_history {
            erased.derived_tables =
                dependents.tables.iter().map(|dependent| dependent.derived.settings.name.clone()).collect();
        }
        Ok(erased)
    }
}

/// Takes what these erasures cover out of a table's history table, and out of the tables that are derived from that.
/// Returns the names of those that had copies.
async fn erase_from_history(table: &table::Table, erasures: &[Arc<ledger::Erasure>]) -> Result<Vec<String>> {
    let Some(history) = history::find(table).await? else { return Ok(Vec::new()) };
    let had_copies = history::erase_versions(&history, &table.state(), erasures).await?;
    let mut names = Vec::from_iter(had_copies.then(|| history.state().settings.name.clone()));
    names.extend(Dependents::of(history.storage(), &history).await?.erase_copies(&history).await?);
    Ok(names)
}
