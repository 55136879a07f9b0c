//! `varved upsert`

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use varved_core::schema::partition::split_list;

use super::TableArgument;
use super::log::note;
use super::progress::Bar;
use crate::{Config, Result, Table, UpsertOptions, UpsertProgress};

#[derive(Args)]
pub struct Upsert {
    #[command(flatten)]
    table: TableArgument,
    /// Parquet, CSV or JSON Lines, gzipped or not; `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Make the table with this key, unless it exists
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    key: Vec<String>,
    /// Delete the files' keys
    #[arg(long)]
    delete: bool,
    /// Types for new columns, such as "zip string, total decimal(10,2)" [default: from the files]
    #[arg(long, value_name = "LIST")]
    columns: Option<String>,
    /// For a new table, such as "region,day(created_at)"
    #[arg(long, value_name = "FIELDS")]
    partition_by: Option<String>,
    /// For a new table: the column whose greatest value wins
    #[arg(long, value_name = "COLUMN")]
    ordering_field: Option<String>,
    /// For a new table: the group whose ledger it shares
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// For a new table [default: merge-on-read]
    #[arg(long = "type", value_enum, value_name = "TYPE")]
    table_type: Option<TableType>,
    /// How to read 01/02/2024 [default: as the file's other dates show]
    #[arg(long, value_enum, value_name = "ORDER")]
    date_order: Option<DateOrder>,
    /// What marks the decimals in 1,234 [default: as the file's other numbers show]
    #[arg(long, value_enum, value_name = "MARK")]
    decimal: Option<Mark>,
    /// What becomes of CSV rows that look like totals, such as "Total,,300" [default: an error]
    #[arg(long, value_enum, value_name = "ACTION")]
    totals: Option<Totals>,
    /// A config with the table's `hash_key`, if it has one
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TableType {
    MergeOnRead,
    CopyOnWrite,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DateOrder {
    Dmy,
    Mdy,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mark {
    Point,
    Comma,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Totals {
    Skip,
    Keep,
}

impl Upsert {
    pub async fn run(self) -> Result<()> {
        let mut options = UpsertOptions::default().key(self.key).delete(self.delete);
        options = self.columns.into_iter().fold(options, UpsertOptions::columns);
        options = self.partition_by.iter().map(|fields| split_list(fields)).fold(options, UpsertOptions::partition_by);
        options = self.group.into_iter().fold(options, UpsertOptions::group);
        options = self.ordering_field.into_iter().fold(options, UpsertOptions::ordering_field);
        options =
            self.table_type.iter().map(|&it| it == TableType::CopyOnWrite).fold(options, UpsertOptions::copy_on_write);
        options = self.date_order.iter().map(|&it| it == DateOrder::Mdy).fold(options, UpsertOptions::month_first);
        options = self.decimal.iter().map(|&it| it == Mark::Comma).fold(options, UpsertOptions::decimal_comma);
        options = self.totals.iter().map(|&it| it == Totals::Skip).fold(options, UpsertOptions::skip_totals);
        options = self.config.map(Config::load).transpose()?.into_iter().fold(options, UpsertOptions::config);

        let bar = Bar::new("rows");
        let rows =
            Table::upsert_into(&self.table.table, self.files, options.on_progress(move |now| show(&bar, now))).await?;
        note!("{} {} row(s)", if self.delete { "deleted the keys of" } else { "wrote" }, rows);
        Ok(())
    }
}

/// A bar at a terminal, and elsewhere a line for each part that is written.
fn show(bar: &Bar, progress: UpsertProgress) {
    let (verb, rows, of) = match progress {
        UpsertProgress::Read { rows } => ("reading", 0, rows),
        UpsertProgress::Checked { rows } => ("checking", rows, rows.max(bar.length())),
        UpsertProgress::Written { rows, of } => ("writing", rows, of),
        _ => return,
    };
    if bar.is_hidden() && verb == "writing" && rows < of {
        note!("wrote {rows} of {of} rows, which commit together at the end");
    }
    bar.set(verb, rows, of);
}
