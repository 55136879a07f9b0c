//! Prints rows as Parquet or Arrow IPC.

use std::mem::take;

use arrow::array::RecordBatch;
use arrow::ipc::writer::{FileWriter, StreamWriter};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use varved_core::schema::arrow_schema;

use super::Printer;
use crate::{Column, Error, Result};

pub fn parquet(columns: &[Column]) -> Result<Box<dyn Printer>> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_bytes(Some(64 << 20))
        .build();
    Ok(Box::new(ArrowWriter::try_new(Vec::new(), arrow_schema(columns), Some(properties)).map_err(Error::internal)?))
}

pub fn arrow_file(columns: &[Column]) -> Result<Box<dyn Printer>> {
    Ok(Box::new(FileWriter::try_new(Vec::new(), &arrow_schema(columns))?))
}

pub fn arrow_stream(columns: &[Column]) -> Result<Box<dyn Printer>> {
    Ok(Box::new(StreamWriter::try_new(Vec::new(), &arrow_schema(columns))?))
}

impl Printer for ArrowWriter<Vec<u8>> {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        self.write(batch).map_err(Error::internal)?;
        Ok(take(self.inner_mut()))
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        ArrowWriter::finish(self).map_err(Error::internal)?;
        Ok(take(self.inner_mut()))
    }
}

impl Printer for FileWriter<Vec<u8>> {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        self.write(batch)?;
        Ok(take(self.get_mut()))
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        FileWriter::finish(self)?;
        Ok(take(self.get_mut()))
    }
}

impl Printer for StreamWriter<Vec<u8>> {
    fn batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        self.write(batch)?;
        Ok(take(self.get_mut()))
    }

    fn finish(&mut self) -> Result<Vec<u8>> {
        StreamWriter::finish(self)?;
        Ok(take(self.get_mut()))
    }
}
