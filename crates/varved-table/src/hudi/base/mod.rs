//! How base files are encoded as Parquet.

mod constant;
pub mod footer;
mod properties;

use std::io;

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::errors::Result;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::writer::SerializedFileWriter;
use rayon::prelude::*;
use varved_core::schema::meta;

/// Raise it whenever the same slices would compact to other bytes, as after a change to the merge or to the Parquet
/// library. Every try at a plan must write the same bytes, so a plan of another version is not run, but made again.
pub const ENCODER_VERSION: u32 = 0;
/// The rows of a page, which is the least that a look-up of one row reads.
pub(crate) const PAGE_ROWS: usize = 4096;
/// A row group is held in memory while it is written or read.
pub(crate) const ROW_GROUP_BYTES: usize = 8 << 20;
/// Fewer rows than this are not worth sharing out between cores.
const MIN_PARALLEL_ROWS: usize = 1024;

/// Bytes in buffers of one size. A row group comes all at once, and one growing buffer would copy it again and again.
#[derive(Default)]
pub struct Pieces(pub Vec<Vec<u8>>);

impl io::Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const PIECE_BYTES: usize = 256 << 10;
        let mut last =
            self.0.pop_if(|last| last.len() < PIECE_BYTES).unwrap_or_else(|| Vec::with_capacity(PIECE_BYTES));
        let taken = bytes.len().min(PIECE_BYTES - last.len());
        last.extend_from_slice(&bytes[..taken]);
        self.0.push(last);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Encodes one base file. The same rows in the same batches always give the same bytes.
pub struct BaseWriter {
    file: SerializedFileWriter<Pieces>,
    factory: ArrowRowGroupWriterFactory,
    /// The values of `_hoodie_partition_path` and `_hoodie_file_name`, whatever the rows hold there.
    partition: String,
    name: String,
    /// The open row group: a writer for each leaf column, and its rows so far.
    columns: Vec<ArrowColumnWriter>,
    rows: usize,
}

impl BaseWriter {
    pub fn new(sample: &RecordBatch, path: &str) -> Result<Self> {
        let options =
            ArrowWriterOptions::new().with_properties(properties::for_rows_like(sample)).with_skip_arrow_metadata(true);
        let (file, factory) =
            ArrowWriter::try_new_with_options(Pieces::default(), sample.schema(), options)?.into_serialized_writer()?;
        let (partition, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(Self { file, factory, partition: partition.into(), name: name.into(), columns: Vec::new(), rows: 0 })
    }

    /// Encodes rows, and returns the bytes of the file that are ready.
    pub fn write(&mut self, rows: &RecordBatch) -> Result<Pieces> {
        if self.columns.is_empty() {
            self.columns = self.factory.create_column_writers(self.file.flushed_row_groups().len())?;
        }
        let mut leaves = Vec::new();
        for (at, (field, column)) in rows.schema_ref().fields().iter().zip(rows.columns()).enumerate() {
            match at {
                meta::PARTITION_PATH | meta::FILE_NAME => leaves.push(None),
                _ => leaves.extend(compute_leaves(field, column)?.into_iter().map(Some)),
            }
        }
        let write =
            |(writer, leaf): (&mut ArrowColumnWriter, &Option<_>)| leaf.iter().try_for_each(|leaf| writer.write(leaf));
        // Columns are encoded in parallel, so that one large file group still uses every core.
        if rayon::current_thread_index().is_some() && rows.num_rows() >= MIN_PARALLEL_ROWS {
            self.columns.par_iter_mut().zip(&leaves).try_for_each(write)?;
        } else {
            self.columns.iter_mut().zip(&leaves).try_for_each(write)?;
        }
        self.rows += rows.num_rows();
        if self.columns.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum::<usize>() >= ROW_GROUP_BYTES {
            self.end_row_group()?;
        }
        Ok(std::mem::take(self.file.inner_mut()))
    }

    fn end_row_group(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        let schema = self.file.schema_descr().clone();
        let mut group = self.file.next_row_group()?;
        for (at, column) in self.columns.drain(..).enumerate() {
            match at {
                meta::PARTITION_PATH => constant::append(&mut group, schema.column(at), &self.partition, rows)?,
                meta::FILE_NAME => constant::append(&mut group, schema.column(at), &self.name, rows)?,
                _ => column.close()?.append_to_row_group(&mut group)?,
            }
        }
        group.close().map(drop)
    }

    /// Returns the last bytes, and the footer.
    pub fn finish(mut self, entries: Vec<KeyValue>) -> Result<(Pieces, ParquetMetaData)> {
        if self.rows > 0 {
            self.end_row_group()?;
        }
        for entry in entries {
            self.file.append_key_value_metadata(entry);
        }
        let footer = self.file.finish()?;
        Ok((std::mem::take(self.file.inner_mut()), footer))
    }
}
