//! Rows that were read from the source database. They go through the steps that Debezium's records do, so that every
//! setting does the same to both.

use std::sync::Arc;

use varved_core::changes::{ChangeBatch, Event, Op, REPAIRED};
use varved_core::{DeadLetter, Error, Result};

use super::BatchBuilder;
use crate::Records;
use crate::encoding::{AvroInput, DecodeError, Input, Node, Wire, connect, read_value};
use crate::format::debezium::Debezium;
use crate::format::debezium::shape::KafkaKey;

impl Debezium {
    /// See [`crate::RowDecoder`].
    pub fn decode_source_rows(&self, schema: &str, rows: &Records) -> Result<ChangeBatch> {
        let row_type = self.connect_schemas.get(schema, avro_row_type).map_err(Error::input)?;
        let shape = self.shape(KafkaKey::Typed(None), Some(&row_type)).map_err(Error::input)?;
        let mut batch = BatchBuilder::new(self, Arc::new(shape), rows.len());
        batch.has_accepted = true;
        let mut refusals = Vec::new();
        for (row, record) in rows.iter().enumerate() {
            let refusal = batch.push_source_row(record.value.unwrap_or_default()).map_err(Error::internal)?;
            refusals.extend(refusal.map(|error| (row, error.to_string())));
        }
        let (mut changes, misfits) = batch.finish()?;
        for (row, reason) in refusals.into_iter().chain(misfits) {
            changes.events[row].refuse(DeadLetter { reason, ..DeadLetter::default() });
        }
        Ok(changes)
    }
}

impl BatchBuilder<'_> {
    /// Adds a row. A value that cannot be stored becomes null, so that the row keeps its key, and its fault is returned.
    fn push_source_row(&mut self, datum: &[u8]) -> Result<Option<DecodeError>, DecodeError> {
        let Some(value) = &self.shape.value else { return Ok(None) };
        let row = self.events.len();
        let mut input = AvroInput::new(datum);
        let mut refusal = None;
        for (field, target) in value.row.fields().iter().zip(&value.for_upsert) {
            let Some(column) = target.map(|target| &mut self.columns[target]) else {
                input.skip(&field.node)?;
                continue;
            };
            let start = input.mark();
            if let Err(error) = read_value(&mut input, &field.node, column) {
                column.truncate(row);
                input.rewind(start);
                input.skip(&field.node)?;
                refusal = Some(error.within(format!("column `{}`", field.name)));
            }
        }
        input.finish()?;
        let refusal = refusal.or_else(|| self.check_row(row).err());
        self.add(Event::new(REPAIRED, 0, Op::Upsert));
        Ok(refusal)
    }
}

fn avro_row_type(schema: &str) -> Result<Node, DecodeError> {
    let mut row = connect::parse(schema)?;
    row.fields_mut().iter_mut().for_each(|field| make_nullable(&mut field.node));
    Ok(row)
}

/// Makes a type, and every type within it, Avro's union of null and itself.
fn make_nullable(node: &mut Node) {
    node.null_branch = Some(0);
    match &mut node.wire {
        Wire::Array(inner) | Wire::Map(inner) => make_nullable(inner),
        Wire::Struct(fields) => fields.iter_mut().for_each(|field| make_nullable(&mut field.node)),
        _ => {}
    }
}
