//! `varved upsert` loads files into a table.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use varved_core::schema::partition::split_list;

use super::TableArgument;
use super::log::note;
use super::progress::Bar;
use crate::{Result, Table, UpsertOptions, UpsertProgress};

#[derive(Args)]
pub struct Upsert {
    #[command(flatten)]
    table: TableArgument,
    /// Parquet, CSV or JSON Lines files, gzipped or not; `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Make the table with these key columns, if it does not exist
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    key: Vec<String>,
    /// Delete the rows whose keys the files list, instead of writing rows
    #[arg(long)]
    delete: bool,
    /// Declare the types of new columns, such as "zip string, total decimal(10,2)" [default: inferred from the files]
    #[arg(long, value_name = "LIST")]
    columns: Option<String>,
    /// Partition a new table by these fields, such as "region,day(created_at)"
    #[arg(long, value_name = "FIELDS")]
    partition_by: Option<String>,
    /// In a new table, let the row with the greatest value in these columns win for its key
    #[arg(long, value_name = "COLUMNS")]
    ordering_field: Option<String>,
    /// Put a new table in this group, whose tables share a ledger and commit together
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// The type of a new table [default: merge-on-read]
    #[arg(long = "type", value_enum, value_name = "TYPE")]
    table_type: Option<TableType>,
    /// Whether 01/02/2024 has the day or the month first [default: as the file's other dates show]
    #[arg(long, value_enum, value_name = "ORDER")]
    date_order: Option<DateOrder>,
    /// Which mark separates the decimals, for numbers such as 1,234 [default: as the file's other numbers show]
    #[arg(long, value_enum, value_name = "MARK")]
    decimal: Option<Mark>,
    /// What to do with CSV rows that look like totals, such as "Total,,300" [default: fail]
    #[arg(long, value_enum, value_name = "ACTION")]
    totals: Option<Totals>,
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
        let options = self.options()?;
        let bar = Bar::new("rows");
        let options = options.on_progress(move |progress| show(&bar, progress));
        let rows = Table::upsert_in(self.table.folder()?, self.files, options).await?;
        let verb = if self.delete { "deleted the keys of" } else { "wrote" };
        note!("{verb} {rows} row(s)");
        Ok(())
    }

    fn options(&self) -> Result<UpsertOptions> {
        let mut options = UpsertOptions::default().key(&self.key).delete(self.delete);
        if let Some(columns) = &self.columns {
            options = options.columns(columns);
        }
        if let Some(fields) = &self.partition_by {
            options = options.partition_by(split_list(fields));
        }
        if let Some(name) = &self.group {
            options = options.group(name);
        }
        if let Some(column) = &self.ordering_field {
            options = options.ordering_field(column);
        }
        if let Some(table_type) = self.table_type {
            options = options.copy_on_write(table_type == TableType::CopyOnWrite);
        }
        if let Some(order) = self.date_order {
            options = options.month_first(order == DateOrder::Mdy);
        }
        if let Some(mark) = self.decimal {
            options = options.decimal_comma(mark == Mark::Comma);
        }
        if let Some(totals) = self.totals {
            options = options.skip_totals(totals == Totals::Skip);
        }
        if let Some(config) = self.table.config()? {
            options = options.config(config);
        }
        Ok(options)
    }
}

/// Moves the bar. Without a terminal, prints a line for each part that is written instead.
fn show(bar: &Bar, progress: UpsertProgress) {
    let (verb, rows, of) = match progress {
        UpsertProgress::Read { rows } => ("reading", 0, rows),
        UpsertProgress::Checked { rows } => ("checking", rows, rows.max(bar.length())),
        UpsertProgress::Written { rows, of } => ("writing", rows, of),
        _ => return,
    };
    if bar.is_hidden() && matches!(progress, UpsertProgress::Written { .. }) && rows < of {
        note!("wrote {rows} of {of} rows, which commit together at the end");
    }
    bar.set(verb, rows, of);
}
