//! Finds a table's columns by name, in a time that does not grow with their number.

use varved_core::schema::{Column, ColumnIndex, Schema, stored_name};

pub struct Names<'a> {
    columns: &'a [Column],
    places: ColumnIndex,
}

impl<'a> Names<'a> {
    pub fn of(schema: &'a Schema) -> Self {
        Self { columns: &schema.columns, places: ColumnIndex::of(&schema.columns) }
    }

    /// The index of the column that a user means by a name, whatever its case.
    pub fn place(&self, name: &str) -> Option<usize> {
        self.places.find(&stored_name(name.trim()))
    }

    pub fn find(&self, name: &str) -> Option<&'a Column> {
        self.place(name).map(|at| &self.columns[at])
    }
}
