//! One of a table's columns in an open row group, with the encoder that suits its type.

use arrow::datatypes::{DataType, FieldRef};
use parquet::arrow::arrow_writer::{ArrowColumnWriter, compute_leaves};
use parquet::errors::Result;
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::ColumnDescPtr;
use varved_core::Error;
use varved_core::schema::{META_COLUMNS, meta};

use super::chunk::ChunkWriter;
use super::{Pieces, constant};
use crate::picked::{Cells, PickedColumn};

pub(super) enum ColumnWriter {
    /// The file's partition or its name, whatever the rows hold in that column.
    Constant { column: ColumnDescPtr, text: String },
    /// Texts, bytes and integers, which are nearly all of most tables.
    Own(Box<ChunkWriter>),
    /// Any other type. A nested column has a writer for each of its leaves.
    Library { field: FieldRef, leaves: Vec<ArrowColumnWriter> },
}

impl ColumnWriter {
    /// `column` describes the field's first leaf, and `path` is that of the file.
    pub fn new(field: &FieldRef, column: ColumnDescPtr, leaves: Vec<ArrowColumnWriter>, path: &str) -> Self {
        use DataType::{Binary, Date32, Int32, Int64, Timestamp, Utf8};
        let (partition, name) = path.rsplit_once('/').unwrap_or(("", path));
        match META_COLUMNS.iter().position(|name| name == field.name()) {
            Some(meta::PARTITION_PATH) => Self::Constant { column, text: partition.into() },
            Some(meta::FILE_NAME) => Self::Constant { column, text: name.into() },
            Some(meta::SEQNO | meta::POSITION) => Self::Own(Box::new(ChunkWriter::new(column).without_bounds())),
            _ if matches!(field.data_type(), Utf8 | Binary | Int32 | Date32 | Int64 | Timestamp(..)) => {
                Self::Own(Box::new(ChunkWriter::new(column)))
            }
            _ => Self::Library { field: field.clone(), leaves },
        }
    }

    /// Adds rows, and returns the memory that their values would take in one Arrow array.
    pub fn write(&mut self, column: &PickedColumn) -> varved_core::Result<usize> {
        if matches!(self, Self::Constant { .. }) {
            return Ok(0);
        }
        let cells = column.cells()?;
        let written = match (self, &cells) {
            (Self::Own(chunk), Cells::Bytes(cells)) => chunk.write(cells.iter().copied()),
            (Self::Own(chunk), Cells::Ints(cells)) => chunk.write(cells.iter().map(|cell| cell.map(i32::to_le_bytes))),
            (Self::Own(chunk), Cells::Longs(cells)) => chunk.write(cells.iter().map(|cell| cell.map(i64::to_le_bytes))),
            (Self::Library { field, leaves }, Cells::Other(array)) => compute_leaves(field, array)
                .and_then(|values| leaves.iter_mut().zip(&values).try_for_each(|(leaf, values)| leaf.write(values))),
            _ => return Err(Error::internal("a column's values are not of its type")),
        };
        written.map_err(Error::internal)?;
        Ok(cells.plain_bytes())
    }

    /// About how large the column is so far.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Constant { .. } => 0,
            Self::Own(chunk) => chunk.bytes(),
            Self::Library { leaves, .. } => leaves.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum(),
        }
    }

    pub fn append_to(self, group: &mut SerializedRowGroupWriter<'_, Pieces>, rows: usize) -> Result<()> {
        match self {
            Self::Constant { column, text } => constant::append(group, column, &text, rows),
            Self::Own(chunk) => chunk.append_to(group),
            Self::Library { leaves, .. } => {
                leaves.into_iter().try_for_each(|leaf| leaf.close()?.append_to_row_group(group))
            }
        }
    }
}
