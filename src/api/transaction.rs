//! Writes to several tables that take effect together.

use std::path::PathBuf;

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use varved_table::table;

use super::Table;
use crate::{Error, Result, UpsertOptions};

/// A set of writes to tables of one group, which readers see all at once or not at all.
///
/// A table joins a group when it is made, through a config's `group` or [`UpsertOptions::group`]. Rows go to storage as
/// they are written, so a transaction may be larger than memory. Other writers of its tables wait until it ends. A
/// transaction that is dropped commits nothing, and the next clean deletes its files.
///
/// ```no_run
/// # use varved::{Table, Transaction, arrow::array::RecordBatch};
/// # async fn example(order: RecordBatch, its_items: RecordBatch) -> varved::Result<()> {
/// let orders = Table::open("lake/orders").await?;
/// let items = Table::open("lake/items").await?;
/// let mut transaction = Transaction::begin([&orders, &items]).await?;
/// transaction.upsert(&orders, &order).await?;
/// transaction.upsert(&items, &its_items).await?;
/// transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
pub struct Transaction {
    inner: table::Transaction,
    /// A failed write may have done part of its work, so the transaction must not commit after one.
    has_failed: bool,
}

impl Transaction {
    /// Begins a transaction on these tables, and waits until it may write each of them.
    pub async fn begin(tables: impl IntoIterator<Item = &Table>) -> Result<Self> {
        let mut tables = futures::future::try_join_all(tables.into_iter().map(Table::live)).await?;
        // Every transaction locks its tables in the same order, so that no two can deadlock.
        tables.sort_by_key(|table| table.state().id.clone());
        let mut inner = table::Transaction::default();
        for table in &tables {
            if let Err(error) = inner.reserve(table).await {
                return inner.abort().await.and(Err(error));
            }
        }
        Ok(Self { inner, has_failed: false })
    }

    /// Inserts these rows, or replaces the stored rows with the same keys. Columns are matched by name.
    pub async fn upsert(&mut self, table: &Table, rows: &RecordBatch) -> Result<()> {
        self.write_batch(table, rows, UpsertOptions::default()).await
    }

    /// Deletes the rows that have these keys.
    pub async fn delete(&mut self, table: &Table, keys: &RecordBatch) -> Result<()> {
        self.write_batch(table, keys, UpsertOptions::default().delete(true)).await
    }

    /// Writes the rows of files as [`Table::upsert`] does, and returns how many there were.
    pub async fn upsert_files(
        &mut self,
        table: &Table,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        options: UpsertOptions,
    ) -> Result<u64> {
        let files = files.into_iter().map(Into::into).collect();
        let staged = self
            .inner
            .staged(&table.inner())
            .ok_or_else(|| Error::input("the transaction was not begun on this table"))?;
        // The flag is set first, so that it stays set if the write fails or its future is dropped.
        let had_failed = std::mem::replace(&mut self.has_failed, true);
        let storage = staged.storage().clone();
        let env = staged.env().clone();
        let rows = varved_ingest::upsert_to(Some(staged.clone()), storage, env, files, options).await?;
        self.has_failed = had_failed;
        Ok(rows)
    }

    /// Writes a batch through a temporary Parquet file, so that it meets the same checks and conversions as any file.
    async fn write_batch(&mut self, table: &Table, rows: &RecordBatch, options: UpsertOptions) -> Result<()> {
        let rows = rows.clone();
        let write = move || {
            let file = tempfile::Builder::new()
                .prefix("varved-batch")
                .suffix(".parquet")
                .tempfile()
                .map_err(Error::unavailable)?;
            let mut writer = ArrowWriter::try_new(file.as_file(), rows.schema(), None).map_err(Error::input)?;
            writer.write(&rows).and_then(|()| writer.close()).map_err(Error::input)?;
            Ok::<_, Error>(file)
        };
        let file = tokio::task::spawn_blocking(write).await.map_err(Error::internal)??;
        self.upsert_files(table, [file.path()], options).await.map(drop)
    }

    /// Makes all the writes visible at once. After an error none is visible, unless the error says that this is
    /// unknown.
    pub async fn commit(mut self) -> Result<()> {
        let error = if self.has_failed {
            Error::input("a write of this transaction has failed, so it is aborted")
        } else {
            let Err(error) = self.inner.commit().await else { return Ok(()) };
            error
        };
        // A commit that seemed to fail may have landed. Then the abort returns false.
        match self.inner.abort().await {
            Ok(true) => Err(error),
            Ok(false) => Ok(()),
            Err(_) if self.has_failed => Err(error),
            Err(_) => Err(error.within("it is unknown whether the transaction has committed")),
        }
    }

    /// Ends the transaction without committing, and deletes the files that it wrote.
    pub async fn abort(mut self) -> Result<()> {
        self.inner.abort().await.map(drop)
    }
}
