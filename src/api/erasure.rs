//! Erases rows from a table, and from the derived tables in its warehouse, which may have copied them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, LazyLock};

use arrow::array::AsArray;
use arrow::array::{ArrayRef, StringArray};
use aws_lc_rs::hmac;
use regex::{Captures, Regex};
use varved_cdc::redact::redact;
use varved_cdc::{Decoder, keyed_hashes};
use varved_core::DeadLetter;
use varved_core::config::{Secret, is_plain_name};
use varved_core::key::KeyCodec;
use varved_core::schema::{Column, Kind, Schema};
use varved_ingest::{DeadLetterSearch, letter_passes};
use varved_sql::derive::Derived;
use varved_sql::query::{Engine, Priority};
use varved_table::maintain::erase;
use varved_table::maintain::erase::ErasedRows;
use varved_table::prune::Predicate;
use varved_table::rows::KeySet;
use varved_table::storage::Storage;
use varved_table::table;
use varved_table::table::state::TableState;
use varved_table::with_retries;
use varved_table::write::Writer;

use super::{Table, checked_registry};
use crate::{Config, Erased, Error, Result};

static UUID: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new("[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}").ok());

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
                let matched = erase::matching(table, condition, &respell).await?;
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
        } else if erased.ends_history {
            erased.derived_tables =
                dependents.tables.iter().map(|dependent| dependent.derived.settings.name.clone()).collect();
        }
        Ok(erased)
    }
}

/// The record keys under which the table may store a key. A UUID is the same in either case, but its text is not.
fn spellings(key: &str, state: &TableState, hash_key: Option<&Secret>) -> Result<Vec<String>> {
    let mut cases = BTreeSet::from([key.to_string()]);
    for in_case in [str::to_lowercase, str::to_uppercase] {
        let convert = |found: &Captures<'_>| in_case(&found[0]);
        cases.extend(UUID.as_ref().map(|uuid| uuid.replace_all(key, convert).into_owned()));
    }
    stored_keys(&Vec::from_iter(cases), state, hash_key)
}

/// Spells the keys as the table stores them. A value that looks like a hash may be one, or may be the source's own
/// value, so both forms are returned.
fn stored_keys(keys: &[String], state: &TableState, configured: Option<&Secret>) -> Result<Vec<String>> {
    let schema = &state.schema;
    let is_hashed: Vec<bool> = schema.key.iter().map(|name| state.settings.hashes(name)).collect();
    if !is_hashed.contains(&true) {
        return Ok(keys.to_vec());
    }
    // Parsing refuses a malformed key.
    KeySet::parse(keys, schema)?;
    let codec = KeyCodec::new(schema)?;
    let hash_key = match configured {
        None => state.settings.hash_key(None).ok().flatten(),
        given => state.settings.hash_key(given)?,
    };

    let mut stored = Vec::new();
    for key in keys {
        let values: Vec<Option<String>> =
            codec.values(key).unwrap_or_default().into_iter().map(|value| value.map(String::from)).collect();
        let is_stored_form =
            values.iter().zip(&is_hashed).all(|(value, &is_hashed)| !is_hashed || value.as_deref().is_none_or(is_hash));
        if is_stored_form {
            stored.push(key.clone());
        }
        match &hash_key {
            Some(hash_key) => stored.push(hashed_key(&values, &is_hashed, schema, hash_key)?),
            None if is_stored_form => {}
            None => {
                return Err(Error::config(
                    "the table stores its key as a hash; give --config with its `hash_key`, or give the key as `read` shows it",
                ));
            }
        }
    }
    Ok(stored)
}

fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Spells a condition's value as the table stores it in a column. For a hashed one, it may be the source's or the hash.
fn stored_literal(state: &TableState, configured: Option<&Secret>, column: &Column, literal: String) -> Result<String> {
    if !state.settings.hashes(&column.name) || is_hash(&literal) {
        return Ok(literal);
    }
    let Some(hash_key) = state.settings.hash_key(configured)? else { return Ok(literal) };
    let hashes = keyed_hashes(&hash_key, &Kind::String, &StringArray::from(vec![literal]));
    Ok(hashes.as_string::<i32>().value(0).into())
}

/// Makes the record key of these values, after hashing those of the hashed columns.
fn hashed_key(values: &[Option<String>], is_hashed: &[bool], schema: &Schema, hash_key: &hmac::Key) -> Result<String> {
    let columns = schema.key.iter().map(|name| Column::new(name, Kind::String)).collect();
    let as_texts = Schema { columns, ..schema.clone() };
    let array = |(value, &is_hashed): (&Option<String>, &bool)| {
        let text = StringArray::from(vec![value.as_deref()]);
        if is_hashed { keyed_hashes(hash_key, &Kind::String, &text) } else { Arc::new(text) as ArrayRef }
    };
    let arrays: Vec<ArrayRef> = values.iter().zip(is_hashed).map(array).collect();
    Ok(KeyCodec::new(&as_texts)?.record_keys(&arrays, 1).value(0).into())
}

/// The derived tables in a table's warehouse that read it, directly or through other derived tables.
#[derive(Default)]
struct Dependents {
    warehouse: Option<Storage>,
    /// The names by which queries refer to the table: that of its folder, and those from before a rename.
    source_names: Vec<String>,
    tables: Vec<Dependent>,
}

struct Dependent {
    derived: Derived,
    table: table::Table,
}

impl Dependents {
    async fn of(folder: &Storage, table: &table::Table) -> Result<Self> {
        let Ok(warehouse) = folder.parent() else { return Ok(Self::default()) };
        let folders = match warehouse.folders().await {
            // The caller's rights may end at the table's own folder.
            Err(error) if !error.is_transient() => {
                tracing::warn!("cannot look for tables that are derived from this one: {error}");
                Vec::new()
            }
            folders => folders?,
        };
        let mut others = Vec::new();
        for name in folders.into_iter().filter(|name| is_plain_name(name) && name != folder.name()) {
            match table::Table::find(&warehouse.child(&name)?, table.env()).await {
                Ok(Some(other)) => {
                    if let Some(derived) = Derived::from_stored(&other.state().settings)? {
                        others.push(Dependent { derived, table: other });
                    }
                }
                Ok(None) => {}
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => tracing::warn!("cannot tell whether {name} is derived from this table: {error}"),
            }
        }
        let mut tables = Vec::new();
        let mut source_names = vec![folder.name().to_string()];
        let mut places = vec![table.storage().clone()];
        for place in &table.state().former_places {
            places.push(table.storage().elsewhere(place)?);
        }
        for place in places {
            let is_here = place.parent().is_ok_and(|parent| parent.url("").ok() == warehouse.url("").ok());
            source_names.extend(is_here.then(|| place.name().to_string()));
        }
        let mut sources = source_names.clone();
        while let Some(source) = sources.pop() {
            for dependent in others.extract_if(.., |other| other.derived.reads_table(&source)) {
                sources.push(dependent.derived.settings.name.clone());
                tables.push(dependent);
            }
        }
        Ok(Self { warehouse: Some(warehouse), source_names, tables })
    }

    /// Brings each derived table up to date, which also erases its history. Returns the names of those that had copies.
    async fn erase_copies(&self, source: &table::Table) -> Result<Vec<String>> {
        let warehouse = match &self.warehouse {
            Some(warehouse) if !self.tables.is_empty() => warehouse.clone(),
            _ => return Ok(Vec::new()),
        };
        let env = source.env();
        let engine = Engine::new(warehouse, env.for_queries(), env.memory.query_bytes(), Priority::Normal)?;
        let mut erased = BTreeSet::new();
        let mut visited = BTreeSet::new();
        let mut sources = VecDeque::from_iter(self.source_names.iter().map(|name| (name.as_str(), source)));
        while let Some((source_name, source)) = sources.pop_front() {
            for Dependent { derived, table } in
                self.tables.iter().filter(|other| other.derived.reads_table(source_name))
            {
                let name = derived.settings.name.as_str();
                let state = table.refresh().await?;
                let has_copies = state.schema.is_defined() && erase::has_copies(&state, &source.state());
                let done = if has_copies {
                    bring_up_to_date(derived, &engine, table).await
                } else {
                    erase::finish_last(table).await
                };
                done.map_err(|error| {
                    error.within(format!("the rows are erased, but not yet from the derived table {name}"))
                })?;
                if has_copies {
                    erased.insert(name.to_string());
                }
                // A table with two sources may be erased twice, and its own dependents must follow each time.
                if visited.insert(name) || has_copies {
                    sources.push_back((name, table));
                }
            }
        }
        Ok(erased.into_iter().collect())
    }
}

async fn bring_up_to_date(derived: &Derived, engine: &Arc<Engine>, table: &table::Table) -> Result<()> {
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, derived.round(engine, &mut writer))
}
