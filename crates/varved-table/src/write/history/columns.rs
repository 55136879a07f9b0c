//! A history table's columns: the table's, and those that say when each version held.
//!
//! They follow the table's renames and drops. But no old value is given up for a new type, so a column may be wider
//! here than in the table, or text.

use std::sync::Arc;

use arrow::array::StringArray;
use arrow::array::{ArrayRef, RecordBatch};
use futures::StreamExt;
use varved_core::key::KeyCodec;
use varved_core::schema::retype::holds;
use varved_core::schema::{Column, Fill, Growth, Kind, Schema, VERSION_KEY_COLUMN, convert, meta};
use varved_core::{Error, Result};

use crate::maintain::source_name;
use crate::rows::{Reader, SortedBatch};
use crate::table::state::TableState;
use crate::write::Writer;

pub const VERSION: &str = "_version";
pub const VALID_FROM: &str = "_valid_from";
pub const VALID_TO: &str = "_valid_to";
pub const ENDED_BY: &str = "_ended_by";

/// For a column of the table that has one of those names.
const CLASH_SUFFIX: &str = "_in_source";
const OWN_COLUMNS: [(&str, Kind); 5] = [
    (VERSION, Kind::Long),
    (VALID_FROM, Kind::TimestampTz),
    (VALID_TO, Kind::TimestampTz),
    (ENDED_BY, Kind::String),
    (VERSION_KEY_COLUMN, Kind::String),
];

/// Whether a column of a history table describes the version, and holds no value of the row.
pub fn is_own(name: &str) -> bool {
    OWN_COLUMNS.iter().any(|(own, _)| own.eq_ignore_ascii_case(name))
}

/// The history table's name for a column of the table.
pub fn name_in_history(name: &str) -> String {
    if is_own(name) { format!("{name}{CLASH_SUFFIX}") } else { name.into() }
}

/// The table's name for a column of the history table.
pub fn name_in_table(name: &str) -> &str {
    name.strip_suffix(CLASH_SUFFIX).filter(|rest| is_own(rest)).unwrap_or(name)
}

/// The place of one of the history table's own columns.
pub fn place_of(history: &Schema, name: &str) -> Result<usize> {
    history.index_of(name).ok_or_else(|| Error::damaged(format!("a history table lacks the column `{name}`")))
}

/// The columns that a history table has, or may have in old files, and that the table now keeps private.
pub fn private_names(history: &Schema, table: &TableState) -> Vec<String> {
    let stored =
        history.columns.iter().filter(|column| !is_own(&column.name)).map(|column| name_in_table(&column.name));
    let dropped = table.settings.renamed.iter().filter(|(_, now)| now.is_none()).map(|(name, _)| name.as_str());
    let names = stored.chain(dropped.filter(|_| history.is_defined()));
    names.filter(|name| table.settings.withholds(name, &table.schema.key)).map(name_in_history).collect()
}

/// Where a column's values in the stored versions come from.
#[derive(Clone, PartialEq)]
enum Source {
    Column(usize),
    Added(Fill),
}

/// Gives the history table the columns that it needs once the table has gone from one state to another.
pub async fn follow(writer: &mut Writer, before: &TableState, after: &TableState) -> Result<()> {
    let state = writer.acquire().await?;
    let (columns, sources): (Vec<Column>, Vec<Source>) =
        columns_after(&state.schema, before, after).into_iter().unzip();
    let schema = Arc::new(Schema::new(columns, vec![VERSION_KEY_COLUMN.into()]));
    if schema == state.schema {
        return Ok(());
    }
    let has_fill = sources.iter().any(|source| matches!(source, Source::Added(fill) if fill.is_value()));
    if !state.schema.is_defined() || (!has_fill && state.schema.growth_to(&schema) == Growth::InPlace) {
        return writer.grow_to(&schema, &[]).await;
    }
    let mut replacement = writer.begin_replacement(&state, &schema).await?;
    let old = Reader::new(writer.table(), &state.schema)?;
    for slice in state.slices.values() {
        let from = state.schema.clone();
        let to = replacement.reader.clone();
        let sources = sources.clone();
        let rows = old.live(slice).map(move |rows| migrated(&rows?, &from, &to, &sources));
        replacement.replace_groups(std::slice::from_ref(slice), rows.boxed()).await?;
    }
    writer.replace(replacement).await
}

fn columns_after(history: &Schema, before: &TableState, after: &TableState) -> Vec<(Column, Source)> {
    let is_kept = |name: &str| !after.settings.withholds(name, &after.schema.key);
    let mut columns: Vec<(Column, Source)> = Vec::new();
    for (place, column) in history.columns.iter().enumerate() {
        if is_own(&column.name) {
            columns.push((column.clone(), Source::Column(place)));
            continue;
        }
        let Some(name) = later_name(name_in_table(&column.name), before, after).filter(|name| is_kept(name)) else {
            continue;
        };
        let name_here = name_in_history(name);
        let is_renamed = name_here != column.name;
        // A column that is renamed to the name of a dropped one takes that one's place.
        match columns.iter().position(|(known, _)| known.name.eq_ignore_ascii_case(&name_here)) {
            Some(dropped) if is_renamed => _ = columns.remove(dropped),
            Some(_) => continue,
            None => {}
        }
        let kind = after.schema.find(name).map_or(column.kind.clone(), |now| kind_for_both(column, now));
        columns.push((Column::new(name_here, kind), Source::Column(place)));
    }
    for column in after.schema.columns.iter().filter(|column| is_kept(&column.name)) {
        let name = name_in_history(&column.name);
        if !columns.iter().any(|(known, _)| known.name.eq_ignore_ascii_case(&name)) {
            let fill = after.schema.lineage.fill(&column.name).clone();
            columns.push((Column::new(name, column.kind.clone()), Source::Added(fill)));
        }
    }
    if !history.is_defined() {
        columns.extend(OWN_COLUMNS.map(|(name, kind)| (Column::new(name, kind), Source::Added(Fill::Null))));
    }
    columns
}

/// What a column of the table is called after a commit. `None` if `alter` has dropped it.
fn later_name<'a>(name: &'a str, before: &'a TableState, after: &'a TableState) -> Option<&'a str> {
    let is_altered = before.settings.renamed != after.settings.renamed && before.schema.index_of(name).is_some();
    let altered = if is_altered {
        after.settings.column_for(source_name(&before.settings, name))?
    } else if after.schema.index_of(name).is_none() {
        // `alter` may have run while no history was kept.
        after.settings.column_for(name)?
    } else {
        name
    };
    Some(after.schema.lineage.renamed_since(&before.schema.lineage, altered).unwrap_or(altered))
}

/// A type that holds the old versions' values and the table's.
fn kind_for_both(stored: &Column, now: &Column) -> Kind {
    if stored.kind == now.kind || holds(&stored.kind, &now.kind) {
        return stored.kind.clone();
    }
    stored.widened(&Column::new("", now.kind.clone()), false).map_or(Kind::String, |both| both.kind)
}

fn migrated(rows: &SortedBatch, from: &Schema, to: &Reader, sources: &[Source]) -> Result<SortedBatch> {
    let mut arrays: Vec<ArrayRef> = rows.rows.columns()[..meta::COUNT].to_vec();
    for (column, source) in to.schema.columns.iter().zip(sources) {
        arrays.push(match source {
            Source::Column(old) => convert(rows.rows.column(meta::COUNT + old), &from.columns[*old].kind, column)?,
            Source::Added(fill) => fill.array(column, rows.len())?,
        });
    }
    to.keyed(&RecordBatch::try_new(to.stored_schema.clone(), arrays)?)
}

/// The record keys that these versions' values make under the table's key, which may have changed since they held.
pub fn under_present_key(versions: &SortedBatch, history: &Schema, table: &Schema) -> Result<Option<StringArray>> {
    let mut arrays = Vec::new();
    let mut key_columns = Vec::new();
    for name in &table.key {
        let Some(place) = history.index_of(&name_in_history(name)) else { return Ok(None) };
        let mut column = history.columns[place].clone();
        column.name.clone_from(name);
        key_columns.push(column);
        arrays.push(versions.rows.column(meta::COUNT + place).clone());
    }
    let schema = Schema { labels_key: table.labels_key, ..Schema::new(key_columns, table.key.clone()) };
    Ok(Some(KeyCodec::new(&schema)?.record_keys(&arrays, versions.len())))
}
