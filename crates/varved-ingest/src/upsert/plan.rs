//! Matches the files' columns to the table's, and turns their rows into changes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, new_null_array};
use aws_lc_rs::hmac;
use varved_cdc::{MAX_KEY_BYTES, keyed_hashes};
use varved_core::changes::{ChangeBatch, Event, NO_PARTITION, Note, Op};
use varved_core::config::Settings;
use varved_core::folders::MAX_FOLDER_BYTES;
use varved_core::partition::Partitioner;
use varved_core::schema::{
    CHANGE_COLUMN, Column, Kind, ROLLUP_COLUMN, Schema, arrow_schema, check_limits, stored_name,
};
use varved_core::{Error, Result};

use super::UpsertOptions;
use super::names::Names;
use super::profile::{FileProfile, ProfiledFile};
use super::values::{self, RowError};
use crate::sheet::{Cells, Sheet};

/// What the files' rows are written as: the table's settings and columns, and the caller's options.
pub struct Plan {
    pub options: UpsertOptions,
    pub settings: Arc<Settings>,
    /// The table's columns, then any new ones.
    pub schema: Arc<Schema>,
    pub hash_key: Option<hmac::Key>,
}

impl Plan {
    /// The table's name for a file's column, or `None` if that column is not stored.
    fn name_of(&self, known: &Names, header: &str) -> Option<String> {
        let name = stored_name(header);
        let lower = header.to_ascii_lowercase();
        let is_meta = lower.starts_with("_hoodie_") || lower.starts_with("_varved_") || lower == CHANGE_COLUMN;
        if is_meta || self.settings.withholds(&name, &self.schema.key) {
            return None;
        }
        let is_same = |other: &&String| other.eq_ignore_ascii_case(&name);
        let name = if let Some(column) = known.find(&name) {
            column.name.clone()
        } else if let Some((_, new_name)) = self.settings.renamed.iter().find(|(source, _)| is_same(source)) {
            new_name.clone()?
        } else {
            self.schema.key.iter().chain(&self.settings.hash).find(is_same).cloned().unwrap_or(name)
        };
        let is_needed_to_delete = self.schema.key.contains(&name) || self.settings.orders_by(&name);
        if self.options.delete && !is_needed_to_delete {
            return None;
        }
        Some(name)
    }

    /// Adds the columns that only the files have.
    pub fn add_new_columns(&mut self, files: &[ProfiledFile], is_new_table: bool) -> Result<()> {
        let known = Names::of(&self.schema);
        let mut new: Vec<(String, Option<Kind>)> = Vec::new();
        let mut new_places = HashMap::new();
        for ProfiledFile { file, profile } in files.iter().filter(|file| !file.profile.columns.is_empty()) {
            let names: Vec<String> =
                profile.columns.iter().filter_map(|column| self.name_of(&known, &column.name)).collect();
            self.check_names(&known, &names, is_new_table).map_err(|error| error.within(&file.name))?;
            // With `--key id` for a header `ID`, the user shows that the table's names should be in lower case.
            let is_lower = |name: &String| !name.contains(char::is_uppercase);
            let is_recased =
                |key: &String| is_lower(key) && profile.columns.iter().all(|column| stored_name(&column.name) != *key);
            let drops_capitals = self.schema.key.iter().any(is_recased);
            for column in &profile.columns {
                let Some(mut name) = self.name_of(&known, &column.name) else { continue };
                if known.place(&name).is_some() {
                    continue;
                }
                if drops_capitals && !self.schema.key.contains(&name) {
                    name.make_ascii_lowercase();
                }
                let kind = if self.settings.hashes(&name) {
                    Some(Kind::String)
                } else {
                    column.kind(profile.spelling(&column.name, &self.options))
                };
                let at = *new_places.entry(name.to_ascii_lowercase()).or_insert(new.len());
                match new.get_mut(at) {
                    Some((_, so_far)) => *so_far = so_far.take().into_iter().chain(kind).reduce(wider),
                    None => new.push((name, kind)),
                }
            }
        }
        let schema = Arc::make_mut(&mut self.schema);
        schema.columns.extend(new.into_iter().map(|(name, kind)| Column::new(name, kind.unwrap_or(Kind::String))));
        if is_new_table {
            // A new table has its columns in the files' order, including those that `--columns` declared.
            let mut places = HashMap::new();
            for (at, column) in files.iter().flat_map(|file| &file.profile.columns).enumerate() {
                places.entry(stored_name(&column.name).to_ascii_lowercase()).or_insert(at);
            }
            let place = |column: &Column| places.get(&column.name.to_ascii_lowercase()).copied().unwrap_or(usize::MAX);
            schema.columns.sort_by_cached_key(place);
        }
        check_limits(&schema.columns)
    }

    /// Requires the key. A file with both an unknown column and a missing one is refused, as a likely misspelling.
    fn check_names(&self, known: &Names, names: &[String], is_new_table: bool) -> Result<()> {
        if let Some(key) = self.schema.key.iter().find(|key| !names.contains(key)) {
            return Err(Error::input(format!("it lacks the key column `{key}`")));
        }
        let present: HashSet<&String> = names.iter().collect();
        let mut own = self.schema.columns.iter().map(|column| &column.name);
        let absent = own.find(|name| !present.contains(name) && *name != ROLLUP_COLUMN);
        let unknown = names.iter().find(|name| known.place(name).is_none());
        if let Some((unknown, absent)) = unknown.zip(absent)
            && !self.options.delete
        {
            let whose = if is_new_table { "--columns" } else { "the table" };
            return Err(Error::input(format!(
                "it has a column `{unknown}`, which {whose} lacks, and lacks `{absent}`; mend the name, or give the type of `{unknown}` in --columns if it is new"
            )));
        }
        Ok(())
    }

    /// The note that makes a row keep the stored values of the columns that it lacks, or `None` if it lacks none.
    fn note_of_lacking(&self, present: impl Iterator<Item = usize>) -> Option<Arc<Note>> {
        let present: HashSet<usize> = present.collect();
        // A rollup skips a null by itself, and would count a kept value twice.
        let is_kept = |name: &&String| {
            *name != ROLLUP_COLUMN
                && !self.settings.rollup.contains_key(*name)
                && !self.settings.withholds(name, &self.schema.key)
        };
        let absent = self.schema.columns.iter().enumerate().filter(|(at, _)| !present.contains(at));
        let lacking: Vec<String> = absent.map(|(_, column)| &column.name).filter(is_kept).cloned().collect();
        if lacking.is_empty() {
            return None;
        }
        Some(Arc::new(Note::lacking(lacking)))
    }

    /// Makes an event for each row. `places` has the index in the table of each column of the sheet.
    fn events(&self, sheet: &Sheet, ops: Vec<Op>, places: &[Option<usize>]) -> Vec<Event> {
        let all_columns: Vec<usize> = (0..places.len()).collect();
        let mut notes: HashMap<&[usize], Option<Arc<Note>>> = HashMap::new();
        let mut note_of_file = None;
        let mut events = Vec::with_capacity(ops.len());
        for (row, op) in ops.into_iter().enumerate() {
            let note_for = |columns: &[usize]| self.note_of_lacking(columns.iter().filter_map(|&at| places[at]));
            let note = match &sheet.members {
                _ if op != Op::Upsert => None,
                Some(members) => notes.entry(&members[row]).or_insert_with(|| note_for(&members[row])).clone(),
                None => note_of_file.get_or_insert_with(|| note_for(&all_columns)).clone(),
            };
            events.push(Event { note, ..Event::new(NO_PARTITION, sheet.lines[row] as i64, op) });
        }
        events
    }

    /// Converts and checks a sheet's rows. Errors call a row a `row_noun`.
    pub fn changes(&self, sheet: &Sheet, profile: &FileProfile, row_noun: &str) -> Result<ChangeBatch> {
        let at_line = |(row, cause): RowError| Error::input(format!("{row_noun} {}: {cause}", sheet.lines[row]));
        let mut arrays: Vec<Option<ArrayRef>> = vec![None; self.schema.columns.len()];
        let mut ops = vec![if self.options.delete { Op::Delete } else { Op::Upsert }; sheet.lines.len()];
        let known = Names::of(&self.schema);
        let place = |header: &str| known.place(&self.name_of(&known, header)?);
        let places: Vec<Option<usize>> = sheet.columns.iter().map(|(header, _)| place(header)).collect();
        for ((header, cells), &place) in sheet.columns.iter().zip(&places) {
            let spelling = profile.spelling(header, &self.options);
            let read = |kind: &Kind| {
                values::column(cells, kind, spelling)
                    .map_err(|(row, cause)| at_line((row, format!("column `{header}`: {cause}"))))
            };
            if header.eq_ignore_ascii_case(CHANGE_COLUMN) && !self.options.delete {
                let words = read(&Kind::String)?;
                for (row, word) in words.as_string::<i32>().iter().enumerate() {
                    ops[row] = parse_op(word).map_err(|cause| at_line((row, cause)))?;
                }
            }
            let Some(at) = place else { continue };
            let column = &self.schema.columns[at];
            let array = match &self.hash_key {
                Some(key) if self.settings.hashes(&column.name) => match cells {
                    Cells::Parquet(kind, array) => keyed_hashes(key, kind, array),
                    _ => keyed_hashes(key, &Kind::String, &read(&Kind::String)?),
                },
                _ => read(&column.kind)?,
            };
            if arrays[at].replace(array).is_some() {
                return Err(Error::input(format!("its header names the column `{}` twice", column.name)));
            }
        }
        let arrays = arrays.into_iter().zip(&self.schema.columns);
        let arrays =
            arrays.map(|(array, column)| array.unwrap_or_else(|| new_null_array(&column.kind.arrow(), ops.len())));
        let rows = RecordBatch::try_new(arrow_schema(&self.schema.columns), arrays.collect())?;
        let events = self.events(sheet, ops, &places);
        let changes =
            ChangeBatch::new(self.schema.clone(), true, events, rows, StringArray::new_null(sheet.lines.len()))?;
        check(&changes, &self.settings).map_err(at_line)?;
        ChangeBatch { excluded: self.settings.exclude.clone().into(), ..changes }.for_rollup(&self.settings)
    }
}

/// Marks the rows as lacking the columns that the table has gained since they were read, so that those keep their
/// values.
pub fn lacking_added_columns(mut changes: ChangeBatch, table: &Schema) -> ChangeBatch {
    let known = Names::of(&changes.schema);
    let names = table.columns.iter().map(|column| &column.name);
    let added: Vec<String> =
        names.filter(|name| known.place(name).is_none() && *name != ROLLUP_COLUMN).cloned().collect();
    if added.is_empty() {
        return changes;
    }
    for event in changes.events.iter_mut().filter(|event| event.op == Op::Upsert) {
        let lacking = event.note.iter().flat_map(|note| &note.unavailable).chain(&added);
        event.note = Some(Arc::new(Note::lacking(lacking.cloned().collect())));
    }
    changes
}

fn parse_op(change: Option<&str>) -> Result<Op, String> {
    match change.map(|word| word.trim().to_ascii_lowercase()).as_deref() {
        None | Some("upsert") => Ok(Op::Upsert),
        Some("delete") => Ok(Op::Delete),
        Some(_) => Err(format!("`{CHANGE_COLUMN}` must be `upsert` or `delete`")),
    }
}

/// The type that holds the values of both types, which at worst is text.
fn wider(one: Kind, other: Kind) -> Kind {
    let alone = |kind: &Kind| Schema::new(vec![Column::new("c", kind.clone())], Vec::new());
    match (&one, &other) {
        (Kind::Long, Kind::Double) | (Kind::Double, Kind::Long) => Kind::Double,
        _ => alone(&one).grown_to(&alone(&other), true).map_or(Kind::String, |mut both| both.columns.remove(0).kind),
    }
}

/// Checks each row's key, ordering field and partition, as the decoder does for a Kafka record.
pub fn check(changes: &ChangeBatch, settings: &Settings) -> Result<(), RowError> {
    let mut partitioner = Partitioner::new(settings, &changes.schema);
    let mut path = String::new();
    let with_values = |name| Some((name, changes.rows.column_by_name(name)?));
    let ordering: Vec<_> = settings.ordering_fields.iter().map(String::as_str).filter_map(with_values).collect();
    for (row, event) in changes.events.iter().enumerate() {
        if changes.record_keys.is_null(row) {
            return Err((row, format!("its key ({}) is empty", changes.schema.key.join(", "))));
        }
        if changes.sort_keys.value(row).len() > MAX_KEY_BYTES {
            return Err((row, format!("its key is longer than {MAX_KEY_BYTES} bytes")));
        }
        if event.op != Op::Upsert {
            continue;
        }
        if let Some((name, _)) = ordering.iter().find(|(_, values)| values.is_null(row)) {
            return Err((row, format!("its ordering field `{name}` is empty")));
        }
        path.clear();
        partitioner.write(&mut path, |column| (changes.rows.column(column), row));
        if path.split('/').any(|folder| folder.len() > MAX_FOLDER_BYTES) {
            return Err((row, format!("it makes a partition's name longer than {MAX_FOLDER_BYTES} bytes")));
        }
    }
    Ok(())
}
