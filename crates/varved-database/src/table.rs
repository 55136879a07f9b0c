//! What a source table looks like, and finding one by the name that a user or a topic gives.

use std::fmt;

use varved_core::config::nearest;
use varved_core::{Error, Result};

use crate::SourceType;
use crate::postgres::Layout;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TableName {
    /// PostgreSQL's schema, or MySQL's database.
    pub namespace: String,
    pub table: String,
    /// Whether a query could leave the namespace out.
    pub is_in_default_namespace: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SourceTable {
    pub name: TableName,
    pub columns: Vec<SourceColumn>,
    /// The places of the primary key's columns, or else of those of a unique index that has no nulls.
    pub key: Vec<usize>,
    pub has_primary_key: bool,
    pub is_partitioned: bool,
    /// Changes whenever rows may have changed with no event, beside any change of a column: at a rewrite of the table,
    /// or with its partitions.
    pub storage_version: String,
    pub estimated_rows: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SourceColumn {
    pub name: String,
    /// `None` if Debezium does not stream the column's values.
    pub of: Option<SourceType>,
    /// The type in the database's own words, with an enum's labels.
    pub declared: String,
    pub(crate) is_required: bool,
    /// The expression that selects the values in the form that `of` is read from.
    pub(crate) expression: String,
    /// How PostgreSQL sends those values.
    pub(crate) layout: Option<Layout>,
    pub(crate) as_key: KeyColumn,
}

/// How a column takes part in a query by key.
#[derive(Debug, Clone, PartialEq, Default)]
pub(crate) struct KeyColumn {
    /// The expression whose values are in the index's order.
    pub expression: String,
    /// MySQL: the expression that stands for a parameter. PostgreSQL: the type that a text parameter is cast to.
    pub parameter: String,
    /// PostgreSQL: the type's id, and the schema that holds its operators.
    pub type_id: u32,
    pub type_schema: String,
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.namespace, self.table)
    }
}

impl TableName {
    /// The table that a name means: `public.orders`, `orders`, or either with quotes. A name that fits none exactly may
    /// be spelled as in a topic, or in another case.
    pub fn find(tables: Vec<Self>, name: &str) -> Result<Self> {
        let respellings: [fn(&str) -> String; 4] = [
            |name| name.into(),
            |name| name.replace(['"', '`'], ""),
            |name| name.replace(|letter: char| !letter.is_ascii_alphanumeric() && !"._-".contains(letter), "_"),
            |name| name.replace(['"', '`'], "").to_lowercase(),
        ];
        for respell in respellings {
            let wanted = respell(name.trim());
            let fits = |table: &&Self| {
                respell(&table.to_string()) == wanted
                    || (table.is_in_default_namespace && respell(&table.table) == wanted)
            };
            match Vec::from_iter(tables.iter().filter(fits)).as_slice() {
                [] => {}
                [only] => return Ok((*only).clone()),
                [one, other, ..] => {
                    return Err(Error::input(format!("`{name}` could be the source's table {one} or {other}")));
                }
            }
        }
        let names = Vec::from_iter(tables.iter().map(Self::to_string));
        let hint = nearest(name, names.iter().map(String::as_str)).map(|near| format!("; the nearest is {near}"));
        Err(Error::input(format!(
            "the source has no table `{name}` that this login can see{}",
            hint.unwrap_or_default()
        )))
    }
}

impl SourceTable {
    pub fn key_columns(&self) -> impl Iterator<Item = &SourceColumn> {
        self.key.iter().map(|&place| &self.columns[place])
    }

    /// Whether two readings of the catalog describe the same table, with the same storage.
    pub fn has_definition_of(&self, other: &Self) -> bool {
        self.columns == other.columns && self.key == other.key && self.storage_version == other.storage_version
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(name: &str) -> Result<String> {
        let tables = [("public", "orders"), ("public", "Orders"), ("shop", "a b"), ("shop", "Lines"), ("x.y", "z")];
        let tables = tables.map(|(namespace, table)| TableName {
            namespace: namespace.into(),
            table: table.into(),
            is_in_default_namespace: namespace == "public",
        });
        TableName::find(tables.into(), name).map(|table| table.to_string())
    }

    #[test]
    fn a_table_is_found_as_users_and_topics_spell_it() {
        for (name, table) in [
            ("public.Orders", "public.Orders"),
            ("orders", "public.orders"),
            (r#""shop"."a b""#, "shop.a b"),
            ("shop.a_b", "shop.a b"),
            (" SHOP.LINES ", "shop.Lines"),
            ("x.y.z", "x.y.z"),
        ] {
            assert_eq!(found(name).unwrap(), table);
        }
        assert!(found("ORDERS").unwrap_err().to_string().contains("could be"));
        assert!(found("shop.Line").unwrap_err().to_string().ends_with("the nearest is shop.Lines"));
    }
}
