//! Turns the library's structs into rows, so that a listing prints in every format that a table does.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int32Array, Int64Array, ListArray, RecordBatch, StringArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::DataType;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde_json::Value;
use varved_core::schema::{arrow_schema, sql};

use crate::{Column, Error, Result, Rows};

const BATCH_ROWS: usize = 64;

pub fn rows(columns: &str, items: BoxStream<'static, Result<Value>>) -> Result<Rows> {
    let columns: Vec<Column> = sql::parse_columns(columns)?.iter().map(sql::Declared::column).collect();
    let schema = arrow_schema(&columns);
    let batch = move |items: Vec<Result<Value>>| {
        let items = items.into_iter().collect::<Result<Vec<Value>>>()?;
        let columns = schema
            .fields()
            .iter()
            .map(|field| array(field.data_type(), items.iter().map(|item| &item[field.name()]).collect()));
        Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
    };
    Ok(Rows::new(columns, items.chunks(BATCH_ROWS).map(batch).boxed()))
}

fn array(of: &DataType, values: Vec<&Value>) -> Result<ArrayRef> {
    let each = values.iter();
    Ok(match of {
        DataType::Utf8 => Arc::new(each.map(|value| value.as_str()).collect::<StringArray>()),
        DataType::Boolean => Arc::new(each.map(|value| value.as_bool()).collect::<BooleanArray>()),
        DataType::Int32 => Arc::new(each.map(|value| value.as_i64()?.try_into().ok()).collect::<Int32Array>()),
        DataType::Int64 => Arc::new(each.map(|value| value.as_i64()).collect::<Int64Array>()),
        DataType::List(item) => {
            let offsets = OffsetBuffer::from_lengths(each.clone().map(|value| value.as_array().map_or(0, Vec::len)));
            let items = array(item.data_type(), each.filter_map(|value| value.as_array()).flatten().collect())?;
            Arc::new(ListArray::try_new(item.clone(), offsets, items, None)?)
        }
        DataType::Struct(fields) => {
            let columns = fields
                .iter()
                .map(|field| array(field.data_type(), each.clone().map(|value| &value[field.name()]).collect()));
            Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, None)?)
        }
        other => return Err(Error::internal(format!("a listing cannot hold {other}"))),
    })
}
