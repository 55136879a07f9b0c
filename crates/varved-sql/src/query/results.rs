//! Converts between a table's types and SQL's.
//!
//! They differ in two ways: in SQL a wall-clock time has no zone, and a time of day has a type of its own.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray, new_empty_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use varved_core::schema::foreign::adopt;
use varved_core::schema::{Column, Kind, arrow_schema, conform_array};
use varved_core::{Error, Result};

/// The type that SQL gives to a column of this kind.
pub fn in_sql(kind: &Kind) -> DataType {
    match kind {
        Kind::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
        Kind::Time => DataType::Time64(TimeUnit::Microsecond),
        Kind::List(item) => DataType::List(Arc::new(Field::new("element", in_sql(item), true))),
        Kind::Struct(members) => DataType::Struct(
            members.iter().map(|member| Field::new(&member.name, in_sql(&member.kind), true)).collect(),
        ),
        _ => kind.arrow(),
    }
}

pub fn sql_schema(columns: &[Column]) -> Schema {
    Schema::new(columns.iter().map(|column| Field::new(&column.name, in_sql(&column.kind), true)).collect::<Vec<_>>())
}

/// The nearest type that a table can hold.
fn nearest_storable(data_type: &DataType) -> DataType {
    let field = |field: &Field| Arc::new(field.clone().with_data_type(nearest_storable(field.data_type())));
    match data_type {
        DataType::UInt64 => DataType::Int64,
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        DataType::Time64(_) => DataType::Time64(TimeUnit::Microsecond),
        DataType::Interval(_) | DataType::Duration(_) => DataType::Utf8,
        DataType::List(item) => DataType::List(field(item)),
        DataType::Struct(members) => DataType::Struct(members.iter().map(|member| field(member)).collect()),
        other => other.clone(),
    }
}

pub fn to_storable(array: &ArrayRef) -> Result<(Kind, ArrayRef)> {
    let strictly = CastOptions { safe: false, ..Default::default() };
    adopt(&cast_with_options(array, &nearest_storable(array.data_type()), &strictly).map_err(Error::input)?)
}

/// The columns of a query's result. A repeated name gets a number, as in `id_2`.
pub fn columns_of(schema: &Schema) -> Result<Vec<Column>> {
    let mut columns: Vec<Column> = Vec::new();
    let mut taken = HashSet::new();
    for field in schema.fields() {
        let (kind, _) = to_storable(&new_empty_array(field.data_type()))
            .map_err(|error| error.within(format!("column `{}`", field.name())))?;
        let mut names =
            [field.name().clone()].into_iter().chain((2..).map(|number| format!("{}_{number}", field.name())));
        let name = names.find(|name| taken.insert(name.clone())).unwrap_or_default();
        columns.push(Column::new(name, kind));
    }
    Ok(columns)
}

/// Converts values from SQL's type to the one that a table stores for this kind.
pub fn stored(array: &ArrayRef, kind: &Kind) -> Result<ArrayRef> {
    conform_array(&to_storable(array)?.1, &kind.arrow())
}

pub fn stored_batch(batch: &RecordBatch, columns: &[Column]) -> Result<RecordBatch> {
    let convert = |(array, column): (&ArrayRef, &Column)| {
        stored(array, &column.kind).map_err(|error| error.within(format!("column `{}`", column.name)))
    };
    let arrays = batch.columns().iter().zip(columns).map(convert).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(arrow_schema(columns), arrays, &options)?)
}

/// `EXPLAIN`'s rows, with one for each line of each plan.
pub fn line_by_line(plans: &RecordBatch) -> Result<RecordBatch> {
    let texts = |column: usize| plans.column(column).as_string::<i32>().iter().map(Option::unwrap_or_default);
    let lines = texts(0).zip(texts(1)).flat_map(|(stage, plan)| plan.lines().map(move |line| (stage, line)));
    let (stages, lines): (Vec<&str>, Vec<&str>) = lines.unzip();
    let columns = [stages, lines].map(|texts| Arc::new(StringArray::from(texts)) as ArrayRef);
    Ok(RecordBatch::try_new(plans.schema(), columns.into())?)
}
