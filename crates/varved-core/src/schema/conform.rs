//! Gives rows of an older or narrower shape the table's shape.

use std::cell::LazyCell;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StringArray, StructArray,
    new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Date32Type, Fields, SchemaRef, TimeUnit, TimestampMicrosecondType};
use arrow::error::ArrowError;
use foldhash::HashMap;

use super::calendar::{DAY_US, INFINITE_DAYS, INFINITE_US};
use super::text::write_text;
use super::{Column, ColumnIndex, Kind};
use crate::{Error, Result};

/// Matches columns by name, in any case. A column that the rows lack is null, and a value that does not fit is an
/// error.
pub fn conform(rows: &RecordBatch, to: &SchemaRef) -> Result<RecordBatch> {
    let columns = conform_fields(rows.schema_ref().fields(), rows.columns(), to.fields(), rows.num_rows())?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    Ok(RecordBatch::try_new_with_options(to.clone(), columns, &options)?)
}

fn conform_fields(from: &Fields, arrays: &[ArrayRef], to: &Fields, rows: usize) -> Result<Vec<ArrayRef>> {
    let places = LazyCell::new(|| ColumnIndex::of_names(from.iter().map(|field| field.name().as_str())));
    // Absent columns of one type share an array, so that a narrow row in a wide table stays small.
    let mut nulls: HashMap<&DataType, ArrayRef> = HashMap::default();
    let mut conformed = Vec::with_capacity(to.len());
    for (place, field) in to.iter().enumerate() {
        let is_in_place = from.get(place).is_some_and(|same| same.name() == field.name());
        let found = if is_in_place { Some(place) } else { places.find(field.name()) };
        let data_type = field.data_type();
        conformed.push(match found {
            Some(found) => conform_array(&arrays[found], data_type).map_err(|error| error.within(field.name()))?,
            None => nulls.entry(data_type).or_insert_with(|| new_null_array(data_type, rows)).clone(),
        });
    }
    Ok(conformed)
}

/// The values of one column as those of a wider one. As text, they are spelled as every command prints them.
pub fn convert(array: &ArrayRef, from: &Kind, to: &Column) -> Result<ArrayRef> {
    let is_fitted_moment = to.is_fitted && from.is_date_or_timestamp();
    if to.kind == Kind::String && *from != Kind::String && !is_fitted_moment {
        return Ok(as_text(array, from));
    }
    conform_array(array, &to.kind.arrow()).map_err(|error| error.within(&to.name))
}

fn as_text(array: &ArrayRef, kind: &Kind) -> ArrayRef {
    let text = |row| {
        let mut text = String::new();
        write_text(&mut text, kind, array, row);
        array.is_valid(row).then_some(text)
    };
    Arc::new((0..array.len()).map(text).collect::<StringArray>())
}

pub fn conform_array(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let nulls = array.nulls().cloned();
    Ok(match (array.data_type(), to) {
        (from, _) if from == to => array.clone(),
        (DataType::List(_), DataType::List(item)) => {
            let list = array.as_list::<i32>();
            let items = conform_array(list.values(), item.data_type())?;
            Arc::new(ListArray::try_new(item.clone(), list.offsets().clone(), items, nulls)?)
        }
        (DataType::Map(..), DataType::Map(entry, _)) => {
            let map = array.as_map();
            let DataType::Struct(fields) = entry.data_type() else {
                return Err(Error::internal("a map's entries are no struct"));
            };
            let columns = vec![map.keys().clone(), conform_array(map.values(), fields[1].data_type())?];
            let entries = StructArray::try_new(fields.clone(), columns, None)?;
            Arc::new(MapArray::try_new(entry.clone(), map.offsets().clone(), entries, nulls, false)?)
        }
        (DataType::Struct(from), DataType::Struct(fields)) => {
            let columns = conform_fields(from, array.as_struct().columns(), fields, array.len())?;
            Arc::new(StructArray::try_new(fields.clone(), columns, nulls)?)
        }
        // A cast would go through the calendar, where infinity has no place.
        (DataType::Timestamp(TimeUnit::Microsecond, _), DataType::Timestamp(TimeUnit::Microsecond, _)) => {
            Arc::new(array.as_primitive::<TimestampMicrosecondType>().clone().with_data_type(to.clone()))
        }
        (DataType::Date32, DataType::Timestamp(..)) => {
            let midnights = array.as_primitive::<Date32Type>().try_unary::<_, TimestampMicrosecondType, _>(midnight);
            Arc::new(midnights.map_err(Error::input)?.with_data_type(to.clone()))
        }
        // The column holds finer times too, and the texts sort by time only if all have the same number of digits.
        (DataType::Timestamp(TimeUnit::Microsecond, _), DataType::Utf8) => {
            let spell = |micros| {
                let mut text = String::new();
                super::calendar::write_fine_timestamp(&mut text, micros, 0);
                text
            };
            let moments = array.as_primitive::<TimestampMicrosecondType>();
            Arc::new(moments.iter().map(|micros| micros.map(spell)).collect::<StringArray>())
        }
        // Views hold a column of texts, so any other value is first spelled as it would be there.
        (from, DataType::BinaryView) if !from.is_string() => {
            conform_array(&conform_array(array, &DataType::Utf8)?, to)?
        }
        (DataType::Date32, DataType::Utf8) => as_text(array, &Kind::Date),
        // A time of day is held as microseconds, and a cast would keep the number as it is.
        (DataType::Time32(_), DataType::Int64) => {
            conform_array(&conform_array(array, &DataType::Time64(TimeUnit::Microsecond))?, to)?
        }
        _ => cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() }).map_err(Error::input)?,
    })
}

fn midnight(days: i32) -> Result<i64, ArrowError> {
    if days.unsigned_abs() >= INFINITE_DAYS as u32 {
        return Ok(i64::from(days.signum()) * INFINITE_US);
    }
    let micros = i64::from(days).checked_mul(DAY_US);
    micros.ok_or_else(|| ArrowError::CastError("a date lies past the range of timestamps".into()))
}

#[cfg(test)]
mod tests {
    use arrow::array::{Date32Array, StringViewArray, TimestampMicrosecondArray};

    use super::*;

    #[test]
    fn a_view_spells_a_value_as_a_text_does() {
        let arrays: [ArrayRef; 4] = [
            Arc::new(TimestampMicrosecondArray::from(vec![Some(1), None, Some(INFINITE_US)])),
            Arc::new(Date32Array::from(vec![Some(-1), None])),
            Arc::new(StringArray::from(vec![Some("longer than twelve bytes"), Some(""), None])),
            Arc::new(StringViewArray::from(vec![Some("longer than twelve bytes"), Some("née"), None])),
        ];
        for array in arrays {
            let texts = conform_array(&array, &DataType::Utf8).unwrap();
            let views = conform_array(&array, &DataType::BinaryView).unwrap();
            let expected = texts.as_string::<i32>().iter().map(|text| text.map(str::as_bytes));
            assert_eq!(Vec::from_iter(views.as_binary_view()), Vec::from_iter(expected));
        }
    }
}
