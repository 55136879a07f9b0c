//! `varved erase` removes rows from every file of a table, history included.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_ingest::sheet::keys_in;
use varved_table::place;
use varved_table::prune::Predicate;

use super::log::note;
use super::place::WarehouseArgument;
use super::progress::with_spinner;
use crate::{Erased, Erasure, Error, Result, Table};

const SHOWN_KEYS: usize = 20;

#[derive(Args)]
#[command(group = ArgGroup::new("rows").required(true))]
pub struct Erase {
    /// The table's folder, URL or name [default with --where: every table of the warehouse that has those columns]
    #[arg(value_name = "TABLE", required_unless_present = "condition")]
    table: Option<String>,
    #[command(flatten)]
    warehouse: WarehouseArgument,
    /// The keys of the rows to erase, spelled as in _hoodie_record_key: `7`, or `order_id:7,line:2`
    #[arg(long, group = "rows", num_args = 1.., allow_negative_numbers = true)]
    key: Vec<String>,
    /// Take the keys from this file, which has one on each line, or a header that names the key's columns; `-` is stdin
    #[arg(long, group = "rows", value_name = "FILE")]
    keys_from: Option<PathBuf>,
    /// Erase the rows that match this condition, deleted ones too, such as "email = 'ada@example.com'"
    #[arg(long = "where", group = "rows", value_name = "CONDITION")]
    condition: Option<String>,
    /// Keep the live rows, and erase only their earlier versions, as after the source has anonymised them
    #[arg(long)]
    old_versions: bool,
    /// Say what would be erased, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Erase {
    pub async fn run(self) -> Result<()> {
        let config = self.warehouse.config.load()?;
        let activity = if self.dry_run { "searching" } else { "erasing" };
        if let Some(table) = &self.table {
            let table = Table::open_in(self.warehouse.folder_of(table)?).await?;
            let erasure = self.erasure_in(&table)?;
            self.report("", &with_spinner(activity, table.erase_rows(&erasure, config.as_ref())).await?);
            return Ok(());
        }
        // One table that cannot be erased must not keep the rows in the others.
        let mut failures = Vec::new();
        for (name, table) in self.tables_with_columns(&mut failures).await? {
            match with_spinner(activity, table.erase_rows(&self.erasure_in(&table)?, config.as_ref())).await {
                Ok(erased) => self.report(&format!("{name}: "), &erased),
                Err(error) => failures.push(error.in_table(&name)),
            }
        }
        Error::all(failures)
    }

    fn erasure_in(&self, table: &Table) -> Result<Erasure> {
        let erasure = match (&self.condition, &self.keys_from) {
            (Some(condition), _) => Erasure::of_condition(condition),
            (None, Some(path)) => Erasure::of_keys(keys_in(path, &table.inner().state().schema)?),
            (None, None) => Erasure::of_keys(&self.key),
        };
        Ok(erasure.old_versions(self.old_versions).dry_run(self.dry_run))
    }

    /// The warehouse's tables that have every column of the condition. A derived table follows its sources by itself.
    async fn tables_with_columns(&self, failures: &mut Vec<Error>) -> Result<Vec<(String, Table)>> {
        let warehouse = self.warehouse.storage()?;
        let columns = Predicate::column_names(self.condition.as_deref().unwrap_or_default())?;
        let mut tables = Vec::new();
        for name in place::table_names(&warehouse, &Env::system(DEFAULT_MEMORY_BYTES)).await? {
            match Table::open_in(warehouse.child(&name)?).await {
                Ok(table) => {
                    let state = table.inner().state();
                    if state.settings.sql.is_none() && columns.iter().all(|column| state.schema.find(column).is_ok()) {
                        tables.push((name, table));
                    }
                }
                Err(error) => failures.push(error.in_table(&name)),
            }
        }
        if tables.is_empty() {
            failures.push(Error::config(format!(
                "no table of {} has the column(s) {}",
                warehouse.location(),
                columns.join(", ")
            )));
        }
        Ok(tables)
    }

    fn report(&self, table: &str, erased: &Erased) {
        let verb = if self.dry_run { "would erase" } else { "erased" };
        let mut what = format!("{} live row(s)", erased.rows);
        if erased.deleted_rows > 0 {
            what += &format!(", {} deleted row(s)", erased.deleted_rows);
        }
        if erased.staying_rows > 0 {
            what += &format!(", and the earlier versions of {} that stay", erased.staying_rows);
        }
        let history = if erased.ends_history {
            "that ends the history, but named consumers keep their places"
        } else {
            "no file mentions the key(s), so the history stays"
        };
        note!("{table}{verb} {what}; {history}");
        if !erased.unknown_keys.is_empty() {
            let shown = &erased.unknown_keys[..erased.unknown_keys.len().min(SHOWN_KEYS)];
            note!(
                "{table}{} key(s) are of no stored row, past or present, so check their spelling: {}",
                erased.unknown_keys.len(),
                shown.join(" ")
            );
        }
        if !erased.awaited_consumers.is_empty() {
            note!(
                "{table}the deleted keys, and no other value, stay until these consumers have pulled: {}",
                erased.awaited_consumers.join(", ")
            );
        }
        for name in &erased.derived_tables {
            note!("{table}{verb} the past of the table {name}, which may have copied them");
        }
    }
}
