//! Turns the names in a statement into scans. Within one statement, all tables of a group are read at one ledger entry.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, TableProvider};
use datafusion::common::TableReference;
use datafusion::datasource::MemTable;
use datafusion::error::Result as SqlResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::TableType;
use varved_core::env::lock;
use varved_core::{Error, Instant, Result};
use varved_ingest::status::reports_as_rows;
use varved_table::read::{self, Scan, Selection};
use varved_table::table::Table;
use varved_table::table::state::TableState;

use super::provider::Provider;
use super::syntax::{self, Setting};
use super::{Engine, to_datafusion};
use super::{from_datafusion, sql_schema};

pub const CATALOG: &str = "varved";
pub const SCHEMA: &str = "public";
/// A row for each of the warehouse's tables, as `varved status` prints them.
const STATUS_TABLE: &str = "varved_status";

/// The tables that one session can name: its own, and the warehouse's.
pub struct SessionCatalog {
    sources: Arc<Sources>,
    /// The session's views and plain tables.
    own: MemorySchemaProvider,
}

/// Opens scans of the warehouse's tables.
///
/// Providers hold this, so that a view made earlier reads the commit and the settings of the statement that uses it.
pub struct Sources {
    engine: Arc<Engine>,
    modes: Mutex<BTreeMap<String, ReadMode>>,
    statement: Mutex<CurrentStatement>,
}

#[derive(Default)]
struct CurrentStatement {
    /// The state at which the statement reads each table, fixed at its first use.
    heads: BTreeMap<String, PinnedTable>,
    /// The meta columns that the statement names.
    meta: BTreeSet<String>,
    /// All the warehouse's tables, if the statement reads `information_schema`.
    listed: Vec<String>,
    /// The tables that the statement names.
    named: Vec<String>,
}

#[derive(Clone)]
struct PinnedTable {
    table: Table,
    state: Arc<TableState>,
}

/// What `SET hoodie.<table>.consume.…` has set for one table.
#[derive(Debug, Clone, Copy, Default)]
struct ReadMode {
    is_incremental: bool,
    start: Option<Instant>,
    end: Option<Instant>,
}

impl SessionCatalog {
    pub fn new(engine: Arc<Engine>) -> Self {
        let sources = Arc::new(Sources { engine, modes: Mutex::default(), statement: Mutex::default() });
        Self { sources, own: MemorySchemaProvider::new() }
    }

    /// Starts a new statement, which will read each table at its newest commit.
    pub async fn begin(&self, meta: BTreeSet<String>, named: &[&str], lists_tables: bool) -> Result<()> {
        let listed = if lists_tables { self.sources.engine.table_names().await? } else { Vec::new() };
        let named = named.iter().map(|name| name.to_string()).collect();
        *lock(&self.sources.statement) = CurrentStatement { heads: BTreeMap::new(), meta, listed, named };
        Ok(())
    }

    /// The warehouse's tables that the statement names and reads.
    pub fn tables_read(&self) -> Vec<Table> {
        let statement = lock(&self.sources.statement);
        let is_read = |name: &String| statement.listed.is_empty() || statement.named.contains(name);
        statement.heads.iter().filter(|(name, _)| is_read(name)).map(|(_, pinned)| pinned.table.clone()).collect()
    }

    async fn status_table(&self) -> Result<Arc<dyn TableProvider>> {
        let (columns, rows) = reports_as_rows(&self.sources.engine.reports().await?)?;
        let schema = Arc::new(sql_schema(&columns));
        Ok(Arc::new(MemTable::try_new(schema, vec![vec![rows]]).map_err(from_datafusion)?))
    }

    fn is_only_listed(&self, name: &str) -> bool {
        let statement = lock(&self.sources.statement);
        let name = name.to_string();
        statement.listed.contains(&name) && !statement.named.contains(&name)
    }

    /// Whether a name can only be that of a table in the warehouse.
    pub async fn is_stored(&self, name: &str) -> Result<bool> {
        if self.own.table_exist(name) {
            return Ok(false);
        }
        Ok(!may_be_file(name) || self.sources.find(name).await?.is_some())
    }

    pub async fn set(&self, table: &str, setting: Setting) -> Result<()> {
        let (name, _) = self.sources.engine.table(table).await?;
        let mut modes = lock(&self.sources.modes);
        let mode = modes.entry(name).or_default();
        match setting {
            Setting::Incremental(is_incremental) => mode.is_incremental = is_incremental,
            Setting::Start(instant) => mode.start = Some(instant),
            Setting::End(instant) => mode.end = instant,
        }
        Ok(())
    }

    /// Our own error for the first of these tables that does not exist, which suggests the nearest name.
    ///
    /// DataFusion's error tells the name only in its text, so the tables are looked up again. The lookup goes through
    /// `state`, which also finds plain files.
    pub async fn unknown_table(&self, state: &SessionState, tables: &[TableReference]) -> Option<Error> {
        let defaults = &state.config_options().catalog;
        for table in tables {
            let resolved = table.clone().resolve(&defaults.default_catalog, &defaults.default_schema);
            if &*resolved.catalog != CATALOG || &*resolved.schema != SCHEMA {
                continue;
            }
            let name = table.table();
            if state.schema_for_ref(resolved).ok()?.table(name).await.ok()?.is_some() {
                continue;
            }
            if may_be_file(name) {
                return Some(Error::input(format!("no table or readable file is named `{name}`")));
            }
            return Some(self.sources.engine.no_table(syntax::selection_in(name).0).await);
        }
        None
    }
}

fn may_be_file(name: &str) -> bool {
    name.contains(['.', '/'])
}

impl Sources {
    /// The table's name as it is stored, the table, and which of its rows the name stands for.
    async fn find(&self, name: &str) -> Result<Option<(String, Table, Selection)>> {
        let (name, mut selection) = syntax::selection_in(name);
        let mut found = self.engine.find(name).await?;
        if found.is_none()
            && !selection.is_pull
            && let Some((name, view)) = syntax::view_in(name)
        {
            found = self.engine.find(name).await?;
            selection.view = view;
        }
        Ok(found.map(|(name, table)| (name, table, selection)))
    }

    /// The table's name as it is stored, and the scan that the name stands for in the current statement.
    pub async fn scan(&self, name: &str) -> Result<Option<(String, Scan)>> {
        let Some((name, table, mut selection)) = self.find(name).await? else { return Ok(None) };
        let mode = lock(&self.modes).get(&name).copied().unwrap_or_default();
        if mode.is_incremental && selection.until.is_none() && !selection.is_pull {
            let unset = || {
                Error::input(format!("`{name}` is read incrementally, so SET hoodie.{name}.consume.start.timestamp"))
            };
            selection = Selection { since: Some(mode.start.ok_or_else(unset)?), until: mode.end, ..selection };
        }
        let pinned = self.pin(&name, table).await?;
        Ok(Some((name, read::scan(&pinned.table, pinned.state, selection).await?)))
    }

    /// Fixes the state at which the current statement reads a table. The first table of a group sets the ledger entry
    /// for the others.
    async fn pin(&self, name: &str, table: Table) -> Result<PinnedTable> {
        let mut state = table.state();
        let group_entry = lock(&self.statement)
            .heads
            .values()
            .find(|other| other.table.shares_ledger_with(&table))
            .map(|other| other.state.entry);
        // A table that joined its group since has no state at that entry.
        if let Some(entry) = group_entry
            && (state.retention.start.entry..state.entry).contains(&entry)
        {
            state = read::state_at_entry(&table, state, entry).await?;
        }
        Ok(lock(&self.statement).heads.entry(name.into()).or_insert(PinnedTable { table, state }).clone())
    }
}

#[async_trait]
impl SchemaProvider for SessionCatalog {
    fn table_names(&self) -> Vec<String> {
        [lock(&self.sources.statement).listed.clone(), self.own.table_names()].concat()
    }

    async fn table(&self, name: &str) -> SqlResult<Option<Arc<dyn TableProvider>>> {
        if let Some(own) = self.own.table(name).await? {
            return Ok(Some(own));
        }
        let found = match self.sources.scan(name).await {
            // A table that is damaged or handed back must not hide the others' columns.
            Err(error) if !error.is_transient() && self.is_only_listed(name) => {
                tracing::warn!("information_schema leaves out {name}: {error}");
                None
            }
            found => found.map_err(to_datafusion)?,
        };
        if found.is_none() && name == STATUS_TABLE {
            return self.status_table().await.map(Some).map_err(to_datafusion);
        }
        let Some((stored_name, scan)) = found else { return Ok(None) };
        let meta = lock(&self.sources.statement).meta.clone();
        Ok(Some(Arc::new(Provider::new(stored_name, scan, &meta).following(self.sources.clone(), name))))
    }

    /// Answers without opening the table, so that a damaged one does not hide the others.
    async fn table_type(&self, name: &str) -> SqlResult<Option<TableType>> {
        Ok(self.own.table_type(name).await?.or(Some(TableType::Base)))
    }

    fn register_table(&self, name: String, table: Arc<dyn TableProvider>) -> SqlResult<Option<Arc<dyn TableProvider>>> {
        self.own.register_table(name, table)
    }

    fn deregister_table(&self, name: &str) -> SqlResult<Option<Arc<dyn TableProvider>>> {
        self.own.deregister_table(name)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.own.table_exist(name)
    }
}

impl fmt::Debug for SessionCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SessionCatalog")
    }
}
