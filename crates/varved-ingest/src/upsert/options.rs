//! The options of a batch write, and how they combine with the settings of an existing table.

use std::sync::Arc;

use varved_core::config::{Config, Secret, Settings, TableType, is_plain_name};
use varved_core::schema::partition::Field;
use varved_core::schema::{Schema, sql, stored_name};
use varved_core::{Error, Result};
use varved_table::table::state::TableState;

use crate::sheet::Totals;

/// Says how `Table::upsert` reads its files, and what table it makes if there is none.
#[derive(Clone, Default)]
pub struct UpsertOptions {
    pub(super) key: Vec<String>,
    pub(super) delete: bool,
    columns: Option<String>,
    partition_by: Option<Vec<String>>,
    ordering_fields: Option<Vec<String>>,
    group: Option<String>,
    table_type: Option<TableType>,
    pub(super) month_first: Option<bool>,
    pub(super) decimal_comma: Option<bool>,
    pub(super) totals: Totals,
    config: Option<Arc<Config>>,
    on_progress: Option<Arc<dyn Fn(UpsertProgress) + Send + Sync>>,
}

/// How far a batch write has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum UpsertProgress {
    /// The first pass is learning the files' columns, and how they spell dates and numbers.
    Read {
        /// The rows read so far.
        rows: u64,
    },
    /// The second pass is checking the rows. None has been written yet.
    Checked {
        /// The rows checked so far.
        rows: u64,
    },
    /// The last pass is writing the rows. Readers see none until all are written.
    Written {
        /// The rows written so far.
        rows: u64,
        /// The number of rows in all the files.
        of: u64,
    },
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}

impl UpsertOptions {
    /// Names the key columns, so that the table is made if it does not exist. An existing table must have this key.
    pub fn key(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { key: strings(columns).iter().map(|name| stored_name(name.trim())).collect(), ..self }
    }

    /// Deletes the rows whose keys the files list, instead of writing the files' rows.
    pub fn delete(self, delete: bool) -> Self {
        Self { delete, ..self }
    }

    /// Declares the types of new columns, as in `"zip string, total decimal(10,2)"`. Other types are inferred from the
    /// files.
    pub fn columns(self, columns: impl Into<String>) -> Self {
        Self { columns: Some(columns.into()), ..self }
    }

    /// Partitions a new table by these columns and transforms.
    pub fn partition_by(self, fields: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { partition_by: Some(strings(fields)), ..self }
    }

    /// Gives a new table an ordering field: of two rows with one key, the row with the greater value in this column
    /// wins. It may be several columns with commas between, of which the first that differs decides.
    pub fn ordering_field(self, column: impl Into<String>) -> Self {
        let names = column.into().split(',').map(|name| stored_name(name.trim())).collect();
        Self { ordering_fields: Some(names), ..self }
    }

    /// Puts a new table in this group of its warehouse. One `Transaction` can write several tables of a group.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { group: Some(name.into()), ..self }
    }

    /// Makes a new table Copy-on-Write if true. The default is Merge-on-Read.
    pub fn copy_on_write(self, copy_on_write: bool) -> Self {
        Self { table_type: Some(if copy_on_write { TableType::CopyOnWrite } else { TableType::MergeOnRead }), ..self }
    }

    /// Says whether `01/02/2024` is in January. By default, the file's other dates decide.
    pub fn month_first(self, month_first: bool) -> Self {
        Self { month_first: Some(month_first), ..self }
    }

    /// Says whether the comma in `1,234` marks the decimals. By default, the file's other numbers decide.
    pub fn decimal_comma(self, decimal_comma: bool) -> Self {
        Self { decimal_comma: Some(decimal_comma), ..self }
    }

    /// Says whether CSV rows that look like totals, such as `Total,,300`, are left out or stored. By default they are
    /// an error.
    pub fn skip_totals(self, skip_totals: bool) -> Self {
        Self { totals: if skip_totals { Totals::Skip } else { Totals::Keep }, ..self }
    }

    /// Supplies the config with the table's `hash_key`, for a table that hashes columns.
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(Arc::new(config)), ..self }
    }

    /// Sets a function that is called with the write's progress.
    pub fn on_progress(self, report: impl Fn(UpsertProgress) + Send + Sync + 'static) -> Self {
        Self { on_progress: Some(Arc::new(report)), ..self }
    }

    pub(super) fn report(&self, progress: UpsertProgress) {
        if let Some(on_progress) = &self.on_progress {
            on_progress(progress);
        }
    }

    pub(super) fn hash_key(&self, settings: &Settings) -> Option<&Secret> {
        self.config.as_ref()?.table_for(&settings.topic)?.hash_key.as_ref()
    }

    /// Returns the table's settings, and the columns whose types are known before any file is read.
    pub(super) fn applied_to(&self, stored: Option<&TableState>, location: &str) -> Result<(Settings, Schema)> {
        let spell = |fields: &Vec<String>| {
            fields.iter().map(|text| Ok(text.parse::<Field>()?.to_string())).collect::<Result<Vec<_>>>()
        };
        let partition_by = self.partition_by.as_ref().map(spell).transpose()?;
        let (settings, mut schema) = match stored {
            Some(state) => (Settings::clone(&state.settings), Schema::clone(&state.schema)),
            None => {
                let settings = Settings {
                    name: stored_name(location.trim_end_matches('/').rsplit('/').next().unwrap_or_default()),
                    partition_by: partition_by.clone().unwrap_or_default(),
                    ordering_fields: self.ordering_fields.clone().unwrap_or_default(),
                    group: self.group.clone(),
                    table_type: self.table_type.unwrap_or_default(),
                    ..Settings::default()
                };
                (settings, Schema::default())
            }
        };
        if let Some(group) = &self.group
            && (settings.group.as_ref() != Some(group) || !is_plain_name(group))
        {
            return Err(Error::config(format!("`{group}` is no group's name, or {location} was not made in it")));
        }
        settings.require_no_history_table()?;
        if settings.sql.is_some() {
            return Err(Error::input(format!(
                "{location} is a derived table; write to the tables that its query reads"
            )));
        }
        if !schema.is_defined() {
            schema.key = if self.key.is_empty() { settings.key.clone() } else { self.key.clone() };
            if self.delete || !schema.is_defined() {
                let cause = if self.delete { "so there is nothing to delete" } else { "so give --key" };
                return Err(Error::input(format!("{location} has no rows yet, {cause}")));
            }
            Settings { key: schema.key.clone(), ..settings.clone() }.check(None)?;
        }
        let given = [
            ("--key", Some(self.key.join(",")).filter(|key| !key.is_empty()), schema.key.join(",")),
            ("--partition-by", partition_by.map(|fields| fields.join(",")), settings.partition_by.join(",")),
            (
                "--ordering-field",
                self.ordering_fields.as_ref().map(|names| names.join(",")),
                settings.ordering_fields.join(","),
            ),
            ("--type", self.table_type.map(|given| format!("{given:?}")), format!("{:?}", settings.table_type)),
        ];
        for (flag, given, own) in given {
            if given.is_some_and(|given| !given.eq_ignore_ascii_case(&own)) {
                return Err(Error::config(format!("{flag} differs from the table's, which is `{own}`")));
            }
        }
        self.add_declared_columns(&mut schema)?;
        Ok((settings, schema))
    }

    fn add_declared_columns(&self, schema: &mut Schema) -> Result<()> {
        let Some(columns) = &self.columns else { return Ok(()) };
        for declared in sql::parse_columns(columns)? {
            let mut column = declared.column();
            if let Some(key) = schema.key.iter().find(|key| key.eq_ignore_ascii_case(&column.name)) {
                column.name = key.clone();
            }
            match schema.find(&column.name) {
                Ok(own) if own.kind == column.kind => {}
                Ok(own) => {
                    return Err(Error::config(format!(
                        "--columns makes `{}` a {}, but it is a {}",
                        own.name, column.kind, own.kind
                    )));
                }
                Err(_) => schema.columns.push(column),
            }
        }
        Ok(())
    }
}
