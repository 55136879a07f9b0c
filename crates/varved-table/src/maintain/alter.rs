//! Changing a table's columns or its partitioning, in one commit.
//!
//! The source goes on sending its own names, so the settings record what has become of each. The commit also counts as
//! a seek, which makes a running daemon decode its next records by the new settings.

mod answers;
mod retype;

use std::collections::BTreeMap;
use std::sync::Arc;

use varved_core::config::Settings;
use varved_core::schema::partition::Field;
use varved_core::schema::retype::{Conversion, Evaluate};
use varved_core::schema::{ColumnIndex, Growth, Kind, Schema, stored_name};
use varved_core::{Error, Instant, Result};

use super::row_rewriter::RowRewriter;
use crate::evolution::RowMigration;
use crate::hudi::paths;
use crate::layout;
use crate::ledger::SideFiles;
use crate::rows::Reader;
use crate::table::Table;
use crate::table::state::TableState;
use crate::with_retries;
use crate::write::{Writer, check_settings};

/// One change that `Table::alter` makes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Alteration {
    /// Gives a column another name. This rewrites the table.
    Rename {
        /// The column's present name.
        from: String,
        /// The column's new name.
        to: String,
    },
    /// Stops storing and showing a column. This rewrites the table, so a clean deletes the last of its values.
    Drop(String),
    /// Puts these columns first, in this order. This rewrites the table.
    Reorder(Vec<String>),
    /// Partitions by these columns and transforms. It rewrites the table, unless only the transforms change.
    PartitionBy(Vec<String>),
    /// Stores a column as text, whatever type the source gives it. This rewrites the table.
    AsText(String),
    /// Converts a column's stored values to another type, and those of records that still have the old one. This rewrites
    /// the table. Numbers are rounded as SQL's casts round them, and any other value that does not fit is an error.
    Type {
        /// The column.
        column: String,
        /// The new type.
        kind: Kind,
        /// An SQL expression over the row in its old types, which gives the new value.
        using: Option<String>,
    },
    /// Says that the source renamed a column. This variant and those below answer a table that has stopped, or is about
    /// to. They take effect at the record that raises the question.
    SourceRenamed {
        /// The source's old name for it.
        from: String,
        /// The source's new name for it.
        to: String,
    },
    /// Says that a column of the source is new, and not the one that had its place or its name.
    SourceAdded(String),
    /// Says that a column stays the same, though some records lack it.
    SourceKept(String),
    /// Says what older rows hold in a column that the source has added.
    Fill {
        /// The column.
        column: String,
        /// The value, as `read` would print it. `None` is null.
        value: Option<String>,
    },
    /// Says that the source's key has these columns now.
    SourceKey {
        /// The columns, in the order of the Kafka key.
        columns: Vec<String>,
        /// Whether the table gives up its rows, for a snapshot to bring them again.
        empty: bool,
    },
}

/// A table's settings and schema after some alterations.
struct Altered {
    settings: Settings,
    schema: Schema,
    /// Maps each column's former name to its new one, or to `None` if it was dropped.
    names: BTreeMap<String, Option<String>>,
    /// Maps a column's new name to the dropped column that holds the rest of its values.
    halves: BTreeMap<String, String>,
    /// What is done to the values of the columns that get another type.
    conversions: BTreeMap<String, Conversion>,
}

/// Applies the alterations, and returns the commit. Returns `None` if nothing had to change.
pub async fn alter(table: &Table, alterations: &[Alteration], evaluate: Option<Evaluate>) -> Result<Option<Instant>> {
    let before = table.refresh().await?;
    before.require_no_resync()?;
    before.settings.require_no_history_table()?;
    let wanted = altered(&before, alterations)?;
    retype::check_expressions(&before.schema, &wanted.conversions, evaluate)?;
    if wanted.is_state(&before) {
        return Ok(None);
    }
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, try_alter(&mut writer, alterations, &wanted, evaluate)).map(Some)
}

async fn try_alter(
    writer: &mut Writer,
    alterations: &[Alteration],
    wanted: &Altered,
    evaluate: Option<Evaluate>,
) -> Result<Instant> {
    let table = writer.table().clone();
    let state = writer.acquire().await?;
    if wanted.is_state(&state) {
        // An earlier try has committed, though its answer was lost.
        return Ok(state.last_commit);
    }
    let Altered { settings, schema, names, halves, conversions } = altered(&state, alterations)?;
    if !conversions.is_empty() {
        let mut replacement = writer.begin_replacement(&state, &Arc::new(schema)).await?;
        replacement.commit.settings = Some(Arc::new(settings));
        replacement.commit.source.seeks += 1;
        let migration = RowMigration::new(&state.schema, &replacement.reader, |name| Some(name.into()));
        replacement.migrate(migration.converting(&conversions, evaluate)).await?;
        let instant = replacement.instant();
        return writer.replace(replacement).await.map(|()| instant);
    }
    let moves_rows = rows_move(&state.settings, &settings);
    let keeps_keys = schema.has_keys_of(&state.schema);
    // Stock readers match columns by name, or by place. And a dropped column's values must leave the files.
    let moves_columns = state.schema.growth_to(&schema) == Growth::Rewrite
        || names.iter().any(|(before, now)| now.as_ref() != Some(before));
    if !keeps_keys && (moves_rows || settings != *state.settings) {
        return Err(Error::config("`--as-text` of a key column changes every key, so give it in a command of its own"));
    }

    let mut replacement = writer.begin_replacement(&state, &Arc::new(schema)).await?;
    let old = Reader::new(&table, &state.schema)?;
    let mut rewriter = RowRewriter::with(old, &replacement.reader, &[], |name| names.get(name).cloned().flatten());
    for (column, half) in &halves {
        rewriter.columns.fall_back(column, half);
    }
    replacement.follow_names(&rewriter.columns);
    replacement.commit.settings = Some(Arc::new(settings));
    replacement.commit.source.seeks += 1;
    replacement.commit.source.derived = None;
    if !keeps_keys {
        replacement.rewrite_all().await?;
    } else if moves_rows {
        let mut shuffle = replacement.by_partition();
        for slice in state.slices.values() {
            shuffle.add(rewriter.carry(rewriter.from.live(slice))).await?;
        }
        replacement.remove_all();
        replacement.add_shuffled(shuffle).await?;
        let listed = table.storage().list("").await?;
        let marked = listed
            .iter()
            .filter_map(|path| path.strip_suffix(paths::PARTITION_MARKER))
            .map(|folder| folder.trim_end_matches('/'));
        let is_void = |folder: &&str| replacement.commit.files.iter().all(|file| file.partition != *folder);
        replacement.commit.void_partitions = marked.filter(is_void).map(String::from).collect();
    } else if moves_columns {
        for slice in state.slices.values() {
            replacement.replace_groups(std::slice::from_ref(slice), rewriter.carry(rewriter.from.live(slice))).await?;
        }
    }
    if moves_columns && keeps_keys {
        let kept_rows = rewriter.logs(&state.side.kept_rows, layout::kept_rows, &mut replacement).await?;
        replacement.commit.side_files = Some(SideFiles { kept_rows, ..state.side.clone() });
    }
    let instant = replacement.instant();
    writer.replace(replacement).await?;
    Ok(instant)
}

/// Works out the settings and the schema that the alterations give. Nothing is written.
fn altered(state: &TableState, alterations: &[Alteration]) -> Result<Altered> {
    if !state.schema.is_defined() {
        return Err(Error::input("the table has no columns yet; change its config instead"));
    }
    let names = state.schema.columns.iter().map(|column| (column.name.clone(), Some(column.name.clone())));
    let mut next = Altered {
        settings: Settings::clone(&state.settings),
        schema: Schema::clone(&state.schema),
        names: names.collect(),
        halves: BTreeMap::new(),
        conversions: BTreeMap::new(),
    };
    let is_type = |alteration: &Alteration| matches!(alteration, Alteration::Type { .. });
    if alterations.iter().any(is_type) && !alterations.iter().all(is_type) {
        return Err(Error::config("`--type` goes in a command of its own, with no other change"));
    }
    for alteration in alterations {
        match alteration {
            Alteration::Rename { from, to } => next.rename(from, to, &state.schema)?,
            Alteration::Drop(name) => next.drop(name)?,
            Alteration::Reorder(names) => next.reorder(names)?,
            Alteration::PartitionBy(fields) => repartition(&mut next.settings, &next.schema, fields)?,
            Alteration::AsText(name) => next.make_text(name)?,
            Alteration::Type { column, kind, using } => next.retype(column, kind, using.as_deref())?,
            answer => answers::record(&mut next.schema, answer)?,
        }
    }
    // An adopted table keeps its spelling of folders until its rows move.
    if rows_move(&state.settings, &next.settings) {
        next.settings.folders = Default::default();
        next.settings.time_folders = None;
    }
    check_settings(&next.settings, &next.schema, &next.schema, &[])?;
    Ok(next)
}

/// Whether the change of settings puts rows into other folders.
fn rows_move(from: &Settings, to: &Settings) -> bool {
    from.partition_folders() != to.partition_folders()
}

impl Altered {
    fn is_state(&self, state: &TableState) -> bool {
        self.settings == *state.settings && self.schema == *state.schema
    }

    /// A column's stored name, or an error if the key or a setting needs the column. `verb` says what is to be done to
    /// it.
    fn free_column(&self, name: &str, verb: &str, may_be_key: bool) -> Result<String> {
        let name = self.schema.find(name)?.name.clone();
        let uses = [
            (self.schema.key.contains(&name) && !may_be_key, "the key"),
            (self.settings.partition_fields().iter().any(|field| field.column == name), "the partitioning"),
            (self.settings.orders_by(&name), "`ordering_field`"),
            (self.settings.rollup.contains_key(&name), "`rollup`"),
            (self.settings.sql.is_some(), "its query"),
        ];
        match uses.iter().find(|(is_used, _)| *is_used) {
            Some((_, by)) => Err(Error::input(format!("column `{name}` cannot be {verb}, since {by} needs it"))),
            None => Ok(name),
        }
    }

    fn drop(&mut self, name: &str) -> Result<()> {
        let name = self.free_column(name, "renamed or dropped", false)?;
        self.redirect(&name, None);
        self.schema.remove_column(&name);
        Ok(())
    }

    /// `before` is the schema before any of the alterations.
    fn rename(&mut self, from: &str, to: &str, before: &Schema) -> Result<()> {
        let from = self.free_column(from, "renamed or dropped", false)?;
        if stored_name(to) != to {
            return Err(Error::config(format!("`{to}` cannot be a column's name; try `{}`", stored_name(to))));
        }
        if self.schema.find(to).is_ok_and(|other| other.name != from) {
            return Err(Error::input(format!("the table already has a column `{to}`")));
        }
        self.redirect(&from, Some(to));
        self.schema.rename_column(&from, to);
        if self.names.get(to) == Some(&None) {
            self.join_halves(&from, to, before);
        }
        Ok(())
    }

    /// Mends a rename in the source that was stored as a drop and an add, for `--drop new --rename old=new`.
    ///
    /// Older rows hold the values under the old name and newer rows under the new one, so both are kept. If the source
    /// still sends the old name, the two are different columns.
    fn join_halves(&mut self, old: &str, new: &str, before: &Schema) {
        let is_still_sent = before.lineage.lives.contains_key(old) && !before.lineage.is_dropped(old);
        if is_still_sent {
            return;
        }
        let Some((place, half)) = self.schema.index_of(new).zip(before.index_of(new)) else { return };
        let Some(both) = self.schema.columns[place].widened(&before.columns[half], false) else { return };
        self.schema.columns[place] = both;
        self.halves.insert(new.into(), new.into());
        let lineage = self.schema.lineage_mut();
        lineage.newest = before.lineage.newest.clone();
        lineage.lives.entry(new.into()).and_modify(|life| life.dropped = None);
    }

    /// Records that the source's columns which fed the column `from` now feed `to`, or are dropped.
    fn redirect(&mut self, from: &str, to: Option<&str>) {
        if let Some((conversion, to)) = self.settings.conversions.remove(from).zip(to) {
            self.settings.conversions.insert(to.into(), conversion);
        }
        let renamed = &mut self.settings.renamed;
        let is_fed_by_another = renamed.values().any(|now| now.as_deref() == Some(from));
        let sent = self.schema.lineage.newest.stored().get(from).map(|sent| sent.name.clone());
        if sent.as_deref() == Some(from) {
            renamed.insert(from.into(), Some(from.into()));
        } else if !is_fed_by_another || to.is_none() {
            renamed.entry(from.into()).or_insert(Some(from.into()));
        }
        for now in renamed.values_mut().chain(self.names.values_mut()).filter(|now| now.as_deref() == Some(from)) {
            *now = to.map(String::from);
        }
        renamed.retain(|source, now| now.as_ref() != Some(source));
    }

    fn reorder(&mut self, names: &[String]) -> Result<()> {
        let first: Vec<String> =
            names.iter().map(|name| Ok(self.schema.find(name)?.name.clone())).collect::<Result<_>>()?;
        let first = ColumnIndex::of_names(first.iter().map(String::as_str));
        self.schema.columns.sort_by_cached_key(|column| first.find(&column.name).unwrap_or(usize::MAX));
        Ok(())
    }

    fn make_text(&mut self, name: &str) -> Result<()> {
        let name = self.free_column(name, "made text", true)?;
        self.settings.conversions.remove(&name);
        for column in self.schema.columns.iter_mut().filter(|column| column.name == name) {
            column.kind = Kind::String;
            column.became_text = true;
        }
        Ok(())
    }
}

fn repartition(settings: &mut Settings, schema: &Schema, fields: &[String]) -> Result<()> {
    let mut parsed: Vec<Field> = Vec::new();
    for text in fields {
        let field: Field = text.parse()?;
        let column = schema.find(&field.column)?.name.clone();
        if parsed.iter().any(|other| other.column == column) {
            return Err(Error::config(format!("the partitioning names `{column}` twice")));
        }
        parsed.push(Field { column, ..field });
    }
    let wanted: Vec<String> = parsed.iter().map(Field::to_string).collect();
    let folders = settings.partition_folders();
    if settings.partition_by == wanted {
        return Ok(());
    }
    let former = std::mem::replace(&mut settings.partition_by, wanted);
    settings.former_partition_by.retain(|known| *known != former);
    settings.former_partition_by.push(former);
    // The folder level for transforms stays, even unused, if that spares a rewrite. The flag changes what
    // `partition_folders` returns, so it is set first to find out.
    settings.keeps_partition_column = true;
    settings.keeps_partition_column = settings.partition_folders() == folders;
    Ok(())
}
