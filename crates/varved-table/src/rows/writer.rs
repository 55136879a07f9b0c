//! Streaming rows in key order into a base file or a log, and building its filter on the way.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::SchemaRef;
use futures::{TryStreamExt, future};
use varved_core::changes::batch_bytes;
use varved_core::partition::transforms_in;
use varved_core::schema::{Column, Schema, arrow_schema, conform, meta};
use varved_core::{Error, Instant, Result};

use super::{SortedBatch, SortedStream, constant};
use crate::hudi::avro;
use crate::hudi::base::{BaseWriter, Pieces, footer};
use crate::hudi::log::{BlockWriter, MAX_BLOCK_ROWS};
use crate::index::{Filter, FilterBuilder};
use crate::ledger::{Bounds, DataFile, SortKey};
use crate::storage::{CHUNK_BYTES, Upload};
use crate::table::Table;
use crate::{layout, prune};

/// Encodes on worker threads, and uploads the bytes as they come.
pub struct FileWriter {
    table: Table,
    instant: Instant,
    upload: Upload,
    /// `None` while a worker thread has the encoder, and for good once a step has failed.
    encoder: Option<Box<Encoder>>,
}

/// A file that is stored, and its filter, which the caller has yet to store.
pub struct Written {
    pub file: DataFile,
    pub filter: Arc<Filter>,
}

struct Encoder {
    format: Format,
    schema: Schema,
    file_schema: SchemaRef,
    /// The value of `_varved_partition`, if the file has that column.
    transforms: Option<String>,
    filter: FilterBuilder,
    range: Option<(SortKey, SortKey)>,
    plain_bytes: u64,
    for_spark: Option<ForSpark>,
}

/// What a base file for Spark's writer needs.
struct ForSpark {
    /// The file's columns without those that only varved fills.
    schema: SchemaRef,
    /// The record keys so far, for Hudi's bloom filter in the footer.
    record_keys: Vec<StringArray>,
}

/// What the encoder knows of a file once all its rows are written.
struct Summary {
    rows: u64,
    deletes: u64,
    range: Option<(SortKey, SortKey)>,
    filter: Filter,
    bounds: BTreeMap<String, Bounds>,
}

enum Format {
    Log(Box<BlockWriter>),
    /// The writer is made from the first rows.
    Base {
        path: String,
        writer: Option<Box<BaseWriter>>,
    },
}

impl FileWriter {
    /// A writer of a base file. It fills in the rows' partition and file name.
    pub fn base(table: &Table, schema: &Schema, instant: Instant, path: String) -> Self {
        let format = Format::Base { path: layout::original(&path).into(), writer: None };
        Self::new(table, schema, instant, path, format)
    }

    pub fn log(table: &Table, schema: &Schema, instant: Instant, path: String) -> Result<Self> {
        let columns = schema.file_columns(transforms_in(&path).is_some());
        let blocks =
            BlockWriter::new(instant, &arrow_schema(&columns), avro::schema(&table.state().settings.name, &columns))?;
        Ok(Self::new(table, schema, instant, path, Format::Log(Box::new(blocks))))
    }

    fn new(table: &Table, schema: &Schema, instant: Instant, path: String, format: Format) -> Self {
        let transforms = transforms_in(&path).map(String::from);
        let file_schema = arrow_schema(&schema.file_columns(transforms.is_some()));
        let encoder = Some(Box::new(Encoder {
            format,
            schema: schema.clone(),
            file_schema,
            transforms,
            filter: FilterBuilder::default(),
            range: None,
            plain_bytes: 0,
            for_spark: None,
        }));
        Self { table: table.clone(), instant, upload: Upload::new(table.storage().clone(), path), encoder }
    }

    /// Gives a base file Hudi's own filter, and none of the columns that only varved fills.
    pub fn for_spark(mut self) -> Self {
        if let Some(encoder) = &mut self.encoder {
            let mut columns = encoder.schema.file_columns(encoder.transforms.is_some());
            columns.retain(Column::is_for_spark);
            encoder.for_spark = Some(ForSpark { schema: arrow_schema(&columns), record_keys: Vec::new() });
        }
        self
    }

    /// The number of rows so far, and the bytes that their own columns take in memory.
    pub fn size(&self) -> (u64, u64) {
        self.encoder.as_ref().map_or((0, 0), |encoder| (encoder.filter.row_count(), encoder.plain_bytes))
    }

    /// Runs a step of the encoder on a worker thread, and uploads the bytes that it gives.
    async fn encode<T: Send + 'static>(
        &mut self,
        step: impl FnOnce(&mut Encoder) -> Result<(Pieces, T)> + Send + 'static,
    ) -> Result<T> {
        let mut encoder =
            self.encoder.take().ok_or_else(|| Error::internal("a file was written to after a failure"))?;
        let ((bytes, result), encoder) = self.table.env().cpu.run(move || Ok((step(&mut encoder)?, encoder))).await?;
        for piece in bytes.0 {
            self.upload.write(piece).await?;
        }
        self.encoder = Some(encoder);
        Ok(result)
    }

    /// Writes a log's deletes, before any of its rows. Each is a sort key and a record key, in order.
    pub async fn write_deletes(&mut self, partition: String, keys: Vec<(Vec<u8>, String)>) -> Result<()> {
        self.encode(move |encoder| Ok((encoder.deletes(&partition, &keys)?, ()))).await
    }

    /// Writes the rows that `make` gives, which runs on the same worker thread.
    pub async fn write(&mut self, make: impl FnOnce() -> Result<SortedBatch> + Send + 'static) -> Result<()> {
        self.encode(move |encoder| Ok((encoder.rows(&make()?)?, ()))).await
    }

    /// Writes a whole stream, reading each batch while the one before is encoded.
    pub async fn write_all(&mut self, mut rows: SortedStream) -> Result<()> {
        let mut next = rows.try_next().await?;
        while let Some(batch) = next {
            (next, ()) = future::try_join(rows.try_next(), self.write(move || Ok(batch))).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Written> {
        let bloom_noise = self.table.env().bloom_noise;
        let (_, plain_bytes) = self.size();
        let Summary { rows, deletes, range, filter, bounds } =
            self.encode(move |encoder| encoder.finish(bloom_noise)).await?;
        let file = DataFile {
            deletes,
            range,
            plain_bytes,
            bounds,
            ..DataFile::new(self.instant, self.upload.finish().await?, rows)
        };
        Ok(Written { file, filter: Arc::new(filter) })
    }
}

impl Encoder {
    fn widen_range(&mut self, least: &[u8], greatest: &[u8]) {
        let least = SortKey(least.into());
        let greatest = SortKey(greatest.into());
        self.range = Some(match self.range.take() {
            Some((old_least, old_greatest)) => (old_least.min(least), old_greatest.max(greatest)),
            None => (least, greatest),
        });
    }

    fn deletes(&mut self, partition: &str, keys: &[(Vec<u8>, String)]) -> Result<Pieces> {
        let Some((least, _)) = keys.first() else { return Ok(Pieces::default()) };
        let (greatest, _) = &keys[keys.len() - 1];
        self.widen_range(least, greatest);
        let record_keys = keys.iter().map(|(_, record_key)| record_key.as_str());
        self.filter.add_deletes(record_keys.clone());
        match &self.format {
            Format::Log(blocks) => Ok(Pieces(vec![blocks.deletes(partition, record_keys)])),
            Format::Base { .. } => Err(Error::internal("a base file cannot hold deletes")),
        }
    }

    fn rows(&mut self, batch: &SortedBatch) -> Result<Pieces> {
        if batch.is_empty() {
            return Ok(Pieces::default());
        }
        self.widen_range(batch.keys.value(0), batch.keys.value(batch.len() - 1));
        self.filter.add_rows(batch);
        let own_columns = Vec::from_iter(meta::COUNT..batch.rows.num_columns());
        self.plain_bytes += batch_bytes(&batch.rows.project(&own_columns)?) as u64;
        let mut columns = batch.rows.columns().to_vec();
        if let Some(value) = &self.transforms {
            columns.insert(meta::COUNT, constant(value, batch.len()));
        }
        let mut rows = RecordBatch::try_new(self.file_schema.clone(), columns)?;
        if let Some(ForSpark { schema, record_keys }) = &mut self.for_spark {
            record_keys.push(batch.text(meta::RECORD_KEY).clone());
            rows = conform(&rows, schema)?;
        }
        match &mut self.format {
            Format::Log(blocks) => {
                // A merge holds one block of every log, so blocks are small.
                let count = batch_bytes(&rows).div_ceil(CHUNK_BYTES).max(1);
                let block_rows = batch.len().div_ceil(count).min(MAX_BLOCK_ROWS);
                let block = |start: usize| blocks.data(&rows.slice(start, block_rows.min(batch.len() - start)));
                (0..batch.len()).step_by(block_rows).map(block).collect::<Result<_>>().map(Pieces)
            }
            Format::Base { path, writer } => {
                let writer = match writer {
                    Some(writer) => writer,
                    None => writer.insert(Box::new(BaseWriter::new(&rows, path).map_err(Error::internal)?)),
                };
                writer.write(&rows).map_err(Error::internal)
            }
        }
    }

    /// Builds the filter, and gives the last bytes of a base file.
    fn finish(&mut self, bloom_noise: u64) -> Result<(Pieces, Summary)> {
        let builder = std::mem::take(&mut self.filter);
        let rows = builder.row_count();
        let deletes = builder.delete_count();
        let range = self.range.take();
        let Format::Base { path, writer } = &mut self.format else {
            let summary = Summary { rows, deletes, range, filter: builder.for_log(), bounds: BTreeMap::new() };
            return Ok((Pieces::default(), summary));
        };
        let writer = match writer.take() {
            Some(writer) => *writer,
            None => {
                BaseWriter::new(&RecordBatch::new_empty(self.file_schema.clone()), path).map_err(Error::internal)?
            }
        };
        let entries = self.for_spark.iter().flat_map(|spark| footer::of_record_keys(&spark.record_keys)).collect();
        let (bytes, footer) = writer.finish(entries).map_err(Error::internal)?;
        let filter = builder.for_base(bloom_noise);
        let bounds = prune::bounds_of_file(&footer, &self.schema);
        Ok((bytes, Summary { rows, deletes, range, filter, bounds }))
    }
}
