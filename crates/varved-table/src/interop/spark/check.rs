//! Checking a base file that Spark wrote, and building its filter.
//!
//! It must have the plan's columns, and exactly the slice's live rows, in key order. A row is known by its key, commit
//! time and sequence number, so the other columns need no decoding.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use futures::TryStreamExt;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::file::metadata::ParquetMetaData;
use varved_core::partition::transforms_in;
use varved_core::schema::{META_COLUMNS, foreign, meta};
use varved_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::index::{self, FilterBuilder};
use crate::ledger::{DataFile, GroupFile, SortKey};
use crate::prune;
use crate::rows::{PageIndex, Reader, SortedBatch, SortedStream, Written, read_footer};
use crate::table::Table;
use crate::table::state::{Plan, Slice};

/// With this in its footer, a file's old dates are in another calendar.
const LEGACY_DATES: &str = "org.apache.spark.legacyDateTime";

/// What is known of a stream of rows after reading it.
#[derive(Default)]
struct Tally {
    /// A hash of all the rows, which depends on their order.
    digest: u64,
    range: Option<(SortKey, SortKey)>,
    filter: FilterBuilder,
}

/// Checks the file at `from`, stores its filter, and describes it as the slice's base file at `path`.
pub async fn checked(table: &Table, plan: &Plan, slice: &Slice, from: &str, path: String) -> Result<GroupFile> {
    let _memory = table.env().memory.reserve_merge(Reader::merge_bytes(slice.files())).await?;
    let wrong = |what: String| Error::input(format!("{} {what}", table.storage().locate(from))).naming_file(from);
    let mut file = DataFile::new(plan.instant, table.storage().survey(from).await?, 0);
    let footer = read_footer(&mut table.open_file(&file.stored, 0), PageIndex::Skip).await?;
    check_columns(&footer, plan, slice).map_err(wrong)?;

    let reader = Reader::narrow(table, &plan.schema, |name| META_COLUMNS[..=meta::RECORD_KEY].contains(&name), true)?;
    let wanted = Tally::of(table, reader.live(slice)).await?;
    let found = Tally::of(table, reader.base(&file, None)).await?;
    let rows = found.filter.row_count();
    let wanted_rows = wanted.filter.row_count();
    if (found.digest, rows) != (wanted.digest, wanted_rows) {
        return Err(wrong(format!("has {rows} rows, which are not its slice's {wanted_rows} in key order")));
    }

    file.stored.path = path;
    let plain_bytes = slice.estimated_bytes() / slice.estimated_rows().max(1) * rows;
    let bounds = prune::bounds_of_file(&footer, &plan.schema);
    let noise = table.env().bloom_noise;
    let filter = Arc::new(table.env().cpu.run(move || Ok(found.filter.for_base(noise))).await?);
    let written = Written { file: DataFile { rows, range: found.range, plain_bytes, bounds, ..file }, filter };
    index::store_own(table, &written.file, &written.filter).await?;
    Ok(GroupFile { group: slice.group.clone(), partition: slice.partition.clone(), file: Arc::new(written.file) })
}

fn check_columns(footer: &ParquetMetaData, plan: &Plan, slice: &Slice) -> Result<(), String> {
    let described = footer.file_metadata();
    if described.key_value_metadata().into_iter().flatten().any(|entry| entry.key == LEGACY_DATES) {
        return Err("has its dates in the Julian calendar".into());
    }
    let stored = parquet_to_arrow_schema(described.schema_descr(), None).map_err(|error| error.to_string())?;
    for column in plan.schema.file_columns(transforms_in(&slice.partition).is_some()) {
        let found = stored.field_with_name(&column.name).map_err(|_| format!("lacks the column `{}`", column.name))?;
        let is_same = match found.data_type() {
            nested if nested.is_nested() => {
                foreign::kind_of(nested).is_ok_and(|kind| kind.arrow() == column.kind.arrow())
            }
            DataType::Timestamp(unit, _) => *unit == TimeUnit::Microsecond && column.kind.arrow().is_temporal(),
            plain => *plain == column.kind.arrow(),
        };
        if !is_same {
            return Err(format!("has `{}` as {}, not as {}", column.name, found.data_type(), column.kind));
        }
    }
    Ok(())
}

impl Tally {
    async fn of(table: &Table, rows: SortedStream) -> Result<Self> {
        rows.try_fold(Self::default(), |tally, batch| table.env().cpu.run(move || Ok(tally.with(&batch)))).await
    }

    fn with(mut self, batch: &SortedBatch) -> Self {
        let texts = [meta::COMMIT_TIME, meta::SEQNO, meta::RECORD_KEY].map(|column| batch.text(column));
        for row in 0..batch.len() {
            let parts = texts.iter().map(|text| text.value(row).as_bytes()).chain([batch.keys.value(row)]);
            self.digest = parts.fold(self.digest, |digest, part| xxh3_64_with_seed(part, digest));
        }
        if let Some(last) = batch.len().checked_sub(1) {
            let key = |row| SortKey(batch.keys.value(row).into());
            self.range = Some((self.range.map_or_else(|| key(0), |(least, _)| least), key(last)));
        }
        self.filter.add_batch(batch.clone());
        self
    }
}
