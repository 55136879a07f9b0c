//! Reads Parquet files that other programs wrote, and which may be damaged.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::basic::{LogicalType, Type};
use varved_core::schema::{MAX_NESTING, foreign};
use varved_core::{Error, Result};

use super::{Cells, MAX_FILE_COLUMNS, SHEET_BYTES, Sheet, Sheets, sheets_of, too_wide};

/// Room for a footer whose types are nested many thousands deep. Only the part that is used takes memory.
const FOOTER_STACK_BYTES: usize = 256 << 20;

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::input(format!("it cannot be read as Parquet: {error}"))
}

/// Loads the footer and checks varved's limits. The Parquet library recurses over nested types without a limit, so this
/// runs on a thread with a large stack.
fn checked_footer(file: &File) -> Result<ArrowReaderMetadata> {
    let load = || {
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = ArrowReaderMetadata::load(file, options).map_err(damaged)?;
        let fields = metadata.schema().fields();
        if fields.len() > MAX_FILE_COLUMNS {
            return Err(too_wide());
        }
        if let Some(field) = fields.iter().find(|field| foreign::is_deeper_than(field.data_type(), MAX_NESTING)) {
            return Err(Error::input(format!(
                "column `{}` is nested deeper than {MAX_NESTING} levels, the limit for a table",
                field.name()
            )));
        }
        Ok(metadata)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(FOOTER_STACK_BYTES).spawn_scoped(scope, load);
        thread.map_err(Error::unavailable)?.join().map_err(|_| damaged("its footer is damaged"))?
    })
}

/// Spark's old INT96 timestamps would be read as nanoseconds, which overflow after the year 2262.
fn with_int96_as_micros(metadata: ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let stored = metadata.parquet_schema().root_schema().get_fields();
    let is_int96 = |at: usize| stored[at].is_primitive() && stored[at].get_physical_type() == Type::INT96;
    if !(0..stored.len()).any(is_int96) {
        return Ok(metadata);
    }
    let mut fields: Vec<Field> = metadata.schema().fields().iter().map(|field| Field::clone(field)).collect();
    for (at, field) in fields.iter_mut().enumerate() {
        if is_int96(at) {
            field.set_data_type(DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())));
        }
    }
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    ArrowReaderMetadata::try_new(metadata.metadata().clone(), options).map_err(damaged)
}

pub fn sheets(file: File, max_rows: usize) -> Result<Sheets> {
    let metadata = with_int96_as_micros(checked_footer(&file)?)?;
    let stored = metadata.parquet_schema().root_schema().get_fields();
    let are_uuids: Vec<bool> =
        stored.iter().map(|field| field.get_basic_info().logical_type_ref() == Some(&LogicalType::Uuid)).collect();
    let groups = metadata.metadata().row_groups().iter();
    let row_bytes = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(0).max(1);
    let rows = (SHEET_BYTES / row_bytes as usize).clamp(1, max_rows);
    let mut reader = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata)
        .with_batch_size(rows)
        .build()
        .map_err(damaged)?;
    let mut rows_read = 0;
    Ok(sheets_of(move || {
        let batch = catch_unwind(AssertUnwindSafe(|| reader.next())).map_err(|_| damaged("a page is damaged"))?;
        let Some(batch) = batch.transpose().map_err(damaged)? else { return Ok(Sheet::default()) };
        let lines: Vec<u64> = (rows_read + 1..=rows_read + batch.num_rows() as u64).collect();
        rows_read += batch.num_rows() as u64;
        Ok(Sheet { lines, columns: columns(&batch, &are_uuids)?, ..Sheet::default() })
    }))
}

fn columns(batch: &RecordBatch, are_uuids: &[bool]) -> Result<Vec<(String, Cells)>> {
    let mut columns = Vec::new();
    for ((field, array), &is_uuid) in batch.schema_ref().fields().iter().zip(batch.columns()).zip(are_uuids) {
        let array: ArrayRef = match array.as_fixed_size_binary_opt() {
            Some(uuids) if is_uuid => {
                let texts = uuids.iter().map(|bytes| Some(uuid::Uuid::from_slice(bytes?).ok()?.to_string()));
                Arc::new(texts.collect::<StringArray>())
            }
            _ => array.clone(),
        };
        let (kind, array) =
            foreign::adopt(&array).map_err(|error| error.within(format!("column `{}`", field.name())))?;
        columns.push((field.name().clone(), Cells::Parquet(kind, array)));
    }
    Ok(columns)
}
