//! Decoding the rows that an audit reads from the source database.

use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::config::{Format, Secret, Settings};
use varved_core::schema::Schema;
use varved_core::schema::retype::Evaluate;

use crate::Records;
use crate::format::MessageFormat;
use crate::format::debezium::Debezium;

/// Turns source rows into what a table with some settings would store, had Debezium sent them.
pub struct RowDecoder {
    debezium: Debezium,
    schema: String,
}

impl RowDecoder {
    /// `schema` is the rows' type as Kafka Connect's JSON spells it, and `key` has the stored names of the key's
    /// columns, if there are any.
    pub fn new(
        settings: &Settings,
        table: &Schema,
        hash_key: Option<&Secret>,
        evaluate: Option<Evaluate>,
        schema: String,
        key: Vec<String>,
    ) -> Result<Self> {
        let settings = Settings { key, columns: None, format: Some(Format::Rows), ..settings.clone() };
        let mut debezium = Debezium::new(Arc::new(settings), hash_key, None)?;
        debezium.set_table_schema(table);
        if let Some(evaluate) = evaluate {
            debezium.set_evaluator(evaluate);
        }
        Ok(Self { debezium, schema })
    }

    /// Each record's value is a row in Avro, in which every value is a union of null and its type. A row that cannot
    /// be stored is refused, and keeps its other values.
    pub fn decode(&self, rows: &Records) -> Result<ChangeBatch> {
        self.debezium.decode_source_rows(&self.schema, rows)
    }
}
