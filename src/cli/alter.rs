//! `varved alter` changes a table's columns or partitioning, or explains a change in the source to a stopped table.

use clap::{ArgGroup, Args};
use varved_core::schema::partition::split_list;
use varved_core::schema::sql::parse_type;

use super::TableArgument;
use super::log::note;
use super::progress::with_spinner;
use crate::{Alteration, Result};
use crate::{Error, Kind};

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Alter {
    #[command(flatten)]
    table: TableArgument,
    /// Stop storing and showing these columns. This rewrites the table
    #[arg(long, group = "change", value_name = "COLUMNS", value_delimiter = ',')]
    drop: Vec<String>,
    /// Rename a column. The source may keep sending the old name. This rewrites the table
    #[arg(long, group = "change", value_name = "OLD=NEW", value_delimiter = ',', value_parser = rename)]
    rename: Vec<Alteration>,
    /// Put these columns first, in this order. Name a renamed column by its new name. This rewrites the table
    #[arg(long, group = "change", value_name = "COLUMNS", value_delimiter = ',')]
    reorder: Vec<String>,
    /// Partition by these fields, such as "region,day(created_at)", or "" for none. This rewrites the table, unless
    /// only transforms change
    #[arg(long, group = "change", value_name = "FIELDS")]
    partition_by: Option<String>,
    /// Store these columns as text, whatever their types in the source. This rewrites the table
    #[arg(long, group = "change", value_name = "COLUMNS", value_delimiter = ',')]
    as_text: Vec<String>,
    /// Convert a column to another type, such as total=decimal(12,2). Repeat the flag for other columns. This rewrites the
    /// table
    #[arg(long = "type", group = "change", value_name = "COLUMN=TYPE", value_parser = column_and_type)]
    types: Vec<(String, Kind)>,
    /// Compute the new value of the --type column with this SQL expression, such as "nullif(code, 'n/a')"
    #[arg(long, value_name = "SQL", requires = "types")]
    using: Option<String>,
    /// The source renamed this column, so keep its values under the new name
    #[arg(long, group = "change", help_heading = ANSWERS, value_name = "OLD=NEW", value_delimiter = ',', value_parser = source_renamed)]
    source_renamed: Vec<Alteration>,
    /// These columns are new in the source, although an older column had the same position or name
    #[arg(long, group = "change", help_heading = ANSWERS, value_name = "COLUMNS", value_delimiter = ',')]
    source_added: Vec<String>,
    /// The source still has these columns, although some records lack them
    #[arg(long, group = "change", help_heading = ANSWERS, value_name = "COLUMNS", value_delimiter = ',')]
    source_kept: Vec<String>,
    /// Give older rows this value in a column that the source has added. Repeat the flag for other columns
    #[arg(long, group = "change", help_heading = ANSWERS, value_name = "COLUMN=VALUE", value_parser = fill)]
    fill: Vec<Alteration>,
    /// Leave older rows null in these columns, which the source has added
    #[arg(long, group = "change", help_heading = ANSWERS, value_name = "COLUMNS", value_delimiter = ',')]
    fill_null: Vec<String>,
    /// The source's primary key now consists of these columns
    #[arg(long, group = "change", help_heading = ANSWERS, value_name = "COLUMNS", value_delimiter = ',')]
    source_key: Vec<String>,
    /// Delete the stored rows when the key changes. `resync` instead keeps them until a snapshot has replaced them
    #[arg(long, help_heading = ANSWERS, requires = "source_key")]
    empty: bool,
}

const ANSWERS: &str = "Answers for a table that stopped at a change of columns";

fn rename(text: &str) -> Result<Alteration, &'static str> {
    let (from, to) = old_and_new(text)?;
    Ok(Alteration::Rename { from, to })
}

fn source_renamed(text: &str) -> Result<Alteration, &'static str> {
    let (from, to) = old_and_new(text)?;
    Ok(Alteration::SourceRenamed { from, to })
}

fn old_and_new(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.split_once(['=', ':']).ok_or("give the old name and the new, such as note=remark")?;
    Ok((old.trim().into(), new.trim().into()))
}

fn column_and_type(text: &str) -> Result<(String, Kind)> {
    let (column, kind) =
        text.split_once('=').ok_or_else(|| Error::config("give a column and a type, such as code=int"))?;
    Ok((column.trim().into(), parse_type(kind)?))
}

fn fill(text: &str) -> Result<Alteration, &'static str> {
    let (column, value) = text.split_once('=').ok_or("give a column and a value, such as tier=3")?;
    Ok(Alteration::Fill { column: column.into(), value: Some(value.into()) })
}

impl Alter {
    pub async fn run(self) -> Result<()> {
        let mut alterations: Vec<Alteration> = self.drop.into_iter().map(Alteration::Drop).chain(self.rename).collect();
        if !self.reorder.is_empty() {
            alterations.push(Alteration::Reorder(self.reorder));
        }
        if let Some(fields) = self.partition_by {
            alterations.push(Alteration::PartitionBy(split_list(&fields)));
        }
        alterations.extend(self.as_text.into_iter().map(Alteration::AsText));

        if self.using.is_some() && self.types.len() > 1 {
            return Err(Error::config("`--using` is for one column; give each `--type` a command of its own"));
        }
        let retype = |(column, kind)| Alteration::Type { column, kind, using: self.using.clone() };
        alterations.extend(self.types.into_iter().map(retype));

        let mut answers = self.source_renamed;
        answers.extend(self.source_added.into_iter().map(Alteration::SourceAdded));
        answers.extend(self.source_kept.into_iter().map(Alteration::SourceKept));
        answers.extend(self.fill);
        answers.extend(self.fill_null.into_iter().map(|column| Alteration::Fill { column, value: None }));
        if !self.source_key.is_empty() {
            answers.push(Alteration::SourceKey { columns: self.source_key, empty: self.empty });
        }
        let has_answers = !answers.is_empty();
        alterations.extend(answers);

        let table = self.table.open().await?;
        match with_spinner("altering", table.alter(&alterations)).await? {
            Some(instant) => note!("altered in the commit {instant}"),
            None => note!("the table is already so"),
        }
        if has_answers {
            note!("the answer takes effect at the record that raises the question");
        }
        Ok(())
    }
}
