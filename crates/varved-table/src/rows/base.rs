//! Reading a base file, a row group at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema};
use futures::{StreamExt, TryStreamExt, stream};
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, RowSelection, RowSelectionPolicy,
};
use parquet::arrow::push_decoder::{ParquetPushDecoder, ParquetPushDecoderBuilder};
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder};
use varved_core::{Error, Result};

use super::{Reader, SortedBatch, SortedStream};
use crate::hudi::base::PAGE_ROWS;
use crate::ledger::DataFile;
use crate::storage::FileReader;

/// About how large a decoded batch is.
const BATCH_BYTES: usize = 1 << 20;

/// Which columns of a base file are decoded.
#[derive(Clone, Copy)]
enum Columns {
    /// All that the reader wants.
    Wanted,
    Key,
}

/// Which of a file's page indexes are read with its footer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PageIndex {
    Skip,
    /// Enough to read chosen rows.
    Offsets,
    /// Enough to choose pages by a predicate, too.
    OffsetsAndBounds,
}

impl Reader {
    /// These ranges of a base file's rows, or else all that may match the reader's predicate.
    pub fn base(&self, file: &DataFile, only: Option<Vec<Range<usize>>>) -> SortedStream {
        self.base_columns(file, only, Columns::Wanted)
    }

    /// These ranges of a base file's rows, with only the key's columns read, and the others null.
    pub(super) fn base_keys(&self, file: &DataFile, only: Vec<Range<usize>>) -> SortedStream {
        self.base_columns(file, Some(only), Columns::Key)
    }

    fn base_columns(&self, file: &DataFile, only: Option<Vec<Range<usize>>>, columns: Columns) -> SortedStream {
        let file = self.table.open_file(&file.stored, self.least_read_bytes);
        let scan = stream::once(BaseScan::open(self.clone(), file, only, columns));
        scan.map_ok(|scan| stream::try_unfold(scan, BaseScan::next)).try_flatten().boxed()
    }
}

struct BaseScan {
    reader: Reader,
    file: FileReader,
    decoder: ParquetPushDecoder,
    row_group: Option<ParquetRecordBatchReader>,
}

fn unreadable(file: &FileReader) -> impl Fn(ParquetError) -> Error {
    |error| file.damaged(format!("is no readable Parquet file: {error}"))
}

impl BaseScan {
    async fn open(
        reader: Reader,
        mut file: FileReader,
        only: Option<Vec<Range<usize>>>,
        columns: Columns,
    ) -> Result<Self> {
        let predicate = reader.predicate.as_ref();
        let page_index = match (&only, predicate) {
            (Some(_), _) => PageIndex::Offsets,
            (None, Some(_)) => PageIndex::OffsetsAndBounds,
            (None, None) => PageIndex::Skip,
        };
        let metadata = read_footer(&mut file, page_index).await?;
        let only = only.or_else(|| Some(predicate?.rows_in(&metadata)));
        let rows = metadata.file_metadata().num_rows() as usize;
        let bytes: i64 = metadata.row_groups().iter().map(|group| group.total_byte_size()).sum();
        let row_bytes = (bytes as usize / rows.max(1)).max(1);
        let batch_rows = match columns {
            Columns::Key => PAGE_ROWS,
            Columns::Wanted => (BATCH_BYTES / row_bytes).clamp(1, PAGE_ROWS),
        };
        let metadata = with_arrow_types(&reader, metadata).map_err(unreadable(&file))?;
        let mut builder = ParquetPushDecoderBuilder::new_with_metadata(metadata);
        let stored = builder.parquet_schema();
        let fields = stored.root_schema().get_fields();
        let is_read = |name: &str| match columns {
            Columns::Key => reader.is_key(name),
            Columns::Wanted => reader.reads(name),
        };
        let read = (0..fields.len()).filter(|&column| is_read(fields[column].name()));
        let projection = ProjectionMask::roots(stored, read);
        builder = builder.with_projection(projection);
        if let Some(ranges) = only {
            // The default policy may decode every row between two chosen ones, and drop it afterwards.
            builder = builder
                .with_row_selection_policy(RowSelectionPolicy::Selectors)
                .with_row_selection(RowSelection::from_consecutive_ranges(ranges.into_iter(), rows));
        }
        let decoder = builder.with_batch_size(batch_rows).build().map_err(unreadable(&file))?;
        Ok(Self { reader, file, decoder, row_group: None })
    }

    async fn next(mut self) -> Result<Option<(SortedBatch, Self)>> {
        loop {
            if let Some(mut row_group) = self.row_group.take() {
                let reader = self.reader.clone();
                let decode = move || Ok((row_group.next().map(|rows| reader.keyed(&rows?)).transpose()?, row_group));
                let decoded = self.reader.table.env().cpu.run(decode).await;
                let (keyed, row_group) =
                    decoded.map_err(|error| self.file.damaged(format!("cannot be read: {error}")))?;
                if let Some(keyed) = keyed {
                    self.row_group = Some(row_group);
                    return Ok(Some((keyed, self)));
                }
            }
            match self.decoder.try_next_reader().map_err(unreadable(&self.file))? {
                DecodeResult::NeedsData(ranges) => {
                    let pages = self.file.read_all(&ranges).await?;
                    self.decoder.push_ranges(ranges, pages).map_err(unreadable(&self.file))?;
                }
                DecodeResult::Data(row_group) => self.row_group = Some(row_group),
                DecodeResult::Finished => return Ok(None),
            }
        }
    }
}

/// Adds to a footer the types that its columns are decoded as: their own, or views for the texts that the reader views.
fn with_arrow_types(reader: &Reader, footer: ParquetMetaData) -> Result<ArrowReaderMetadata, ParquetError> {
    let footer = Arc::new(footer);
    let as_stored = ArrowReaderMetadata::try_new(footer.clone(), ArrowReaderOptions::new())?;
    let is_viewed = |field: &FieldRef| *field.data_type() == DataType::Utf8 && reader.views(field.name());
    if !as_stored.schema().fields().iter().any(is_viewed) {
        return Ok(as_stored);
    }
    let retyped = |field: &FieldRef| {
        let stored = field.as_ref().clone();
        if is_viewed(field) { stored.with_data_type(DataType::Utf8View) } else { stored }
    };
    let schema = Schema::new(Vec::from_iter(as_stored.schema().fields().iter().map(retyped)));
    ArrowReaderMetadata::try_new(footer, ArrowReaderOptions::new().with_schema(Arc::new(schema)))
}

pub(crate) async fn read_footer(file: &mut FileReader, page_index: PageIndex) -> Result<ParquetMetaData> {
    let policy = |is_wanted| if is_wanted { PageIndexPolicy::Optional } else { PageIndexPolicy::Skip };
    let decoder = ParquetMetaDataPushDecoder::try_new(file.size()).map_err(unreadable(file))?;
    let mut decoder = decoder
        .with_column_index_policy(policy(page_index == PageIndex::OffsetsAndBounds))
        .with_offset_index_policy(policy(page_index != PageIndex::Skip));
    loop {
        match decoder.try_decode().map_err(unreadable(file))? {
            DecodeResult::NeedsData(ranges) => {
                let parts = file.read_all(&ranges).await?;
                decoder.push_ranges(ranges, parts).map_err(unreadable(file))?;
            }
            DecodeResult::Data(metadata) => return Ok(metadata),
            DecodeResult::Finished => return Err(file.damaged("has no footer")),
        }
    }
}
