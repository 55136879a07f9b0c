//! SQL over a warehouse.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_sql::query::{self, Access, Engine, Priority, Session, Statement};
use varved_table::storage::Storage;

use crate::{Error, Result, Rows};

/// A SQL session on the tables of a warehouse. `docs/reference/sql.md` describes the dialect.
///
/// ```no_run
/// # async fn example() -> varved::Result<()> {
/// let mut sql = varved::Sql::open("lake")?;
/// let rows = sql.run("SELECT region, sum(total) FROM orders GROUP BY region").await?;
/// # Ok(())
/// # }
/// ```
pub struct Sql(Session);

impl Sql {
    /// Opens a warehouse by its folder or URL. Its queries may read and write plain files too.
    pub fn open(warehouse: &str) -> Result<Self> {
        Self::open_with(warehouse, [], DEFAULT_MEMORY_BYTES)
    }

    /// Opens a warehouse with `object_store` options and a memory budget. Sorts, joins and aggregates that need more
    /// memory spill to disk.
    pub fn open_with<'a>(
        warehouse: &str,
        options: impl IntoIterator<Item = (&'a str, &'a str)>,
        memory_bytes: usize,
    ) -> Result<Self> {
        let options: BTreeMap<_, _> = options.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self::open_in(Storage::open(warehouse, &options)?, memory_bytes)
    }

    pub(crate) fn open_in(storage: Storage, memory_bytes: usize) -> Result<Self> {
        let env = Env::system(memory_bytes);
        require_warehouse(&storage)?;
        let query_bytes = env.memory.query_bytes() * 4;
        Session::new(&Engine::new(storage, env, query_bytes, Priority::Normal)?, Access::Local).map(Self)
    }

    /// Runs statements that are separated by `;`. Returns the rows of the last, or `None` if it has no result to show.
    pub async fn run(&mut self, statements: &str) -> Result<Option<Rows>> {
        let mut last: Option<Rows> = None;
        for statement in query::parse(statements)? {
            if let Some(earlier) = last {
                earlier.try_for_each(async |_| Ok(())).await?;
            }
            last = self.execute(statement).await?;
        }
        Ok(last)
    }

    /// Runs one parsed statement.
    pub(crate) async fn execute(&mut self, statement: Statement) -> Result<Option<Rows>> {
        self.0.execute(statement).await
    }
}

/// Refuses a warehouse on a disk that is not there, which would look like one without tables.
pub(crate) fn require_warehouse(warehouse: &Storage) -> Result<()> {
    if warehouse.url("")?.to_file_path().is_ok_and(|folder| !folder.is_dir()) {
        return Err(Error::input(format!("there is no folder `{}`", warehouse.location())));
    }
    Ok(())
}
