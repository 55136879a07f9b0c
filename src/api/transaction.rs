//! Writes to several tables that take effect together.

use std::path::PathBuf;

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use varved_table::table;

use super::Table;
use crate::{Error, Result, UpsertOptions};

/// Writes to tables of one group, which readers see all at once or not at all.
///
/// A group's tables are made by a config's `group`, or by [`UpsertOptions::group`]. Rows go to storage as they are written,
/// so a transaction may be larger than memory. Until it ends, other writers of its tables wait. One that is dropped
/// commits nothing, and leaves files for the next clean.
///
/// ```no_run
/// # use varved::{Table, Transaction, arrow::array::RecordBatch};
/// # async fn example(order: RecordBatch, its_items: RecordBatch) -> varved::Result<()> {
/// let (orders, items) = (Table::open("lake/orders").await?, Table::open("lake/items").await?);
/// let mut transaction = Transaction::begin([&orders, &items]).await?;
/// transaction.upsert(&orders, &order).await?;
/// transaction.upsert(&items, &its_items).await?;
/// transaction.commit().await?;
/// # Ok(())
/// # }
/// ```
pub struct Transaction {
    inner: table::Transaction,
    /// A write that failed may have done a part of its work.
    has_failed: bool,
}

impl Transaction {
    /// Waits for its turn at each of the tables.
    pub async fn begin(tables: impl IntoIterator<Item = &Table>) -> Result<Self> {
        let mut tables = futures::future::try_join_all(tables.into_iter().map(Table::live)).await?;
        // In one order everywhere, so that no two transactions wait for each other.
        tables.sort_by_key(|table| table.state().id.clone());
        let mut inner = table::Transaction::default();
        for table in &tables {
            if let Err(error) = inner.join(table, true).await {
                return inner.abort().await.and(Err(error));
            }
        }
        Ok(Self { inner, has_failed: false })
    }

    /// Writes rows, each in place of its key's. Columns go by name.
    pub async fn upsert(&mut self, table: &Table, rows: &RecordBatch) -> Result<()> {
        self.write_batch(table, rows, UpsertOptions::default()).await
    }

    /// Deletes the rows that have these keys.
    pub async fn delete(&mut self, table: &Table, keys: &RecordBatch) -> Result<()> {
        self.write_batch(table, keys, UpsertOptions::default().delete(true)).await
    }

    /// As [`Table::upsert`] does.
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
        let had_failed = std::mem::replace(&mut self.has_failed, true);
        let rows = varved_ingest::upsert_to(
            Some(staged.clone()),
            staged.storage().clone(),
            staged.env().clone(),
            files,
            options,
        )
        .await?;
        self.has_failed = had_failed;
        Ok(rows)
    }

    /// By way of a file, so that a batch meets the same checks and conversions as any other rows.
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

    /// Makes all its writes visible, in one ledger entry. After an error none is, unless the error says that this is unknown.
    pub async fn commit(mut self) -> Result<()> {
        let error = match self.has_failed {
            true => Error::input("a write of this transaction has failed, so it is aborted"),
            false => match self.inner.commit().await {
                Ok(_) => return Ok(()),
                Err(error) => error,
            },
        };
        match self.inner.abort().await {
            Ok(true) => Err(error),
            Ok(false) => Ok(()),
            Err(_) if self.has_failed => Err(error),
            Err(_) => Err(error.within("it is unknown whether the transaction has committed")),
        }
    }

    /// Deletes what it wrote.
    pub async fn abort(mut self) -> Result<()> {
        self.inner.abort().await.map(drop)
    }
}
