//! Rows that an encoder reads where they lie.
//!
//! A commit's rows lie in the batches that they were decoded into, and a merge's rows in the batches of several files.
//! Copying them into one batch, only to encode that, would move every value twice. So the writer of a file is given the
//! batches and a list of *picks*, which says where each row is. It follows the picks one column at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::interleave;
use arrow::datatypes::{
    BinaryType, ByteArrayType, DataType, Date32Type, Int32Type, Int64Type, SchemaRef, TimestampMicrosecondType,
    Utf8Type,
};
use varved_core::Result;

use crate::rows::{SortedBatch, constant};

/// The index of an array, and the index of a value in that array.
pub type Pick = (usize, usize);

/// Stored rows in key order, like a [`SortedBatch`] whose values have not been copied together.
pub struct PickedRows {
    pub keys: PickedColumn,
    pub columns: Vec<PickedColumn>,
}

#[derive(Clone)]
pub enum PickedColumn {
    /// One text in every row.
    Constant { text: Arc<str>, rows: usize },
    /// All values of one array, in their order.
    Whole(ArrayRef),
    /// Values from arrays of one type. There is at least one array.
    Picked { arrays: Arc<[ArrayRef]>, picks: Arc<[Pick]> },
}

/// A column's values, row by row.
pub enum Cells<'a> {
    /// Texts or bytes.
    Bytes(Vec<Option<&'a [u8]>>),
    /// Integers of 32 bits, or dates.
    Ints(Vec<Option<i32>>),
    /// Integers of 64 bits, times or timestamps.
    Longs(Vec<Option<i64>>),
    /// Values of any other type are copied after all, since they are small or rare.
    Other(ArrayRef),
}

impl PickedRows {
    /// Picks rows of batches that have one schema. There must be at least one batch.
    pub fn of(batches: &[&SortedBatch], picks: Arc<[Pick]>) -> Self {
        let picked = |arrays| PickedColumn::Picked { arrays, picks: picks.clone() };
        let column = |at| picked(batches.iter().map(|batch| batch.rows.column(at).clone()).collect());
        Self {
            keys: picked(batches.iter().map(|batch| Arc::new(batch.keys.clone()) as ArrayRef).collect()),
            columns: (0..batches[0].rows.num_columns()).map(column).collect(),
        }
    }

    /// Copies the rows into one batch.
    pub fn gather(&self, schema: SchemaRef) -> Result<SortedBatch> {
        let columns = self.columns.iter().map(PickedColumn::gather).collect::<Result<_>>()?;
        Ok(SortedBatch { keys: self.keys.gather()?.as_binary().clone(), rows: RecordBatch::try_new(schema, columns)? })
    }
}

impl From<SortedBatch> for PickedRows {
    fn from(batch: SortedBatch) -> Self {
        let columns = batch.rows.columns().iter().cloned().map(PickedColumn::Whole).collect();
        Self { keys: PickedColumn::Whole(Arc::new(batch.keys)), columns }
    }
}

impl PickedColumn {
    pub fn constant(text: &str, rows: usize) -> Self {
        Self::Constant { text: text.into(), rows }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Constant { rows, .. } => *rows,
            Self::Whole(array) => array.len(),
            Self::Picked { picks, .. } => picks.len(),
        }
    }

    fn data_type(&self) -> &DataType {
        match self {
            Self::Constant { .. } => &DataType::Utf8,
            Self::Whole(array) => array.data_type(),
            Self::Picked { arrays, .. } => arrays[0].data_type(),
        }
    }

    /// Copies the values into one array.
    pub fn gather(&self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Constant { text, rows } => constant(text, *rows),
            Self::Whole(array) => array.clone(),
            Self::Picked { arrays, picks } => interleave(&Vec::from_iter(arrays.iter().map(Arc::as_ref)), picks)?,
        })
    }

    pub fn cells(&self) -> Result<Cells<'_>> {
        Ok(match self.data_type() {
            DataType::Utf8 | DataType::Binary | DataType::BinaryView => Cells::Bytes(self.bytes()),
            DataType::Int32 => Cells::Ints(self.numbers::<Int32Type>()),
            DataType::Date32 => Cells::Ints(self.numbers::<Date32Type>()),
            DataType::Int64 => Cells::Longs(self.numbers::<Int64Type>()),
            DataType::Timestamp(..) => Cells::Longs(self.numbers::<TimestampMicrosecondType>()),
            _ => Cells::Other(self.gather()?),
        })
    }

    /// The values of a column of texts or bytes.
    pub fn bytes(&self) -> Vec<Option<&[u8]>> {
        match self {
            Self::Constant { text, rows } => vec![Some(text.as_bytes()); *rows],
            _ if *self.data_type() == DataType::Utf8 => self.slices::<Utf8Type>(),
            _ if *self.data_type() == DataType::Binary => self.slices::<BinaryType>(),
            _ => self.read(|array| array.as_binary_view(), |array, row| array.value(row)),
        }
    }

    /// One value of a column of bytes that has no nulls, such as the sort keys.
    pub fn bytes_at(&self, row: usize) -> &[u8] {
        match self {
            Self::Constant { text, .. } => text.as_bytes(),
            Self::Whole(array) => array.as_binary::<i32>().value(row),
            Self::Picked { arrays, picks } => {
                let (array, row) = picks[row];
                arrays[array].as_binary::<i32>().value(row)
            }
        }
    }

    fn slices<T: ByteArrayType<Offset = i32>>(&self) -> Vec<Option<&[u8]>> {
        self.read(
            |array| (array.as_bytes::<T>().value_offsets(), array.as_bytes::<T>().value_data()),
            |&(offsets, bytes), row| &bytes[offsets[row] as usize..offsets[row + 1] as usize],
        )
    }

    fn numbers<T: ArrowPrimitiveType>(&self) -> Vec<Option<T::Native>> {
        self.read(|array| &array.as_primitive::<T>().values()[..], |values, row| values[row])
    }

    /// Reads every row's value. `open` finds an array's buffers once, so that `value` needs no dynamic call.
    fn read<'a, Buffers, T>(
        &'a self,
        open: impl Fn(&'a dyn Array) -> Buffers,
        value: impl Fn(&Buffers, usize) -> T,
    ) -> Vec<Option<T>> {
        let open = |array: &'a ArrayRef| (open(array.as_ref()), array.nulls());
        let cell = |(buffers, nulls): &(Buffers, Option<&NullBuffer>), row| {
            nulls.is_none_or(|nulls| nulls.is_valid(row)).then_some(value(buffers, row))
        };
        match self {
            Self::Constant { .. } => unreachable!("a constant has no array"),
            Self::Whole(array) => {
                let opened = open(array);
                (0..array.len()).map(|row| cell(&opened, row)).collect()
            }
            Self::Picked { arrays, picks } => {
                let opened = Vec::from_iter(arrays.iter().map(open));
                picks.iter().map(|&(array, row)| cell(&opened[array], row)).collect()
            }
        }
    }
}

impl Cells<'_> {
    /// Brings the texts of some rows into the CPU's cache. A commit's rows are picked from all over its memory. An encoder
    /// would wait for each text in turn, but in this short loop the waits overlap.
    pub fn prefetch(&self, rows: Range<usize>) {
        let Self::Bytes(cells) = self else { return };
        let ends = cells[rows].iter().flatten().filter_map(|text| Some(text.first()? ^ text.last()?));
        std::hint::black_box(ends.fold(0, u8::wrapping_add));
    }

    /// The memory that the values would take in one Arrow array.
    pub fn plain_bytes(&self) -> usize {
        match self {
            Self::Bytes(cells) => cells.iter().map(|cell| size_of::<i32>() + cell.map_or(0, <[u8]>::len)).sum(),
            Self::Ints(cells) => cells.len() * size_of::<i32>(),
            Self::Longs(cells) => cells.len() * size_of::<i64>(),
            Self::Other(array) => varved_core::changes::array_bytes(array),
        }
    }
}
