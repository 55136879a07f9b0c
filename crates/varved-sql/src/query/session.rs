//! A session plans statements and runs them, with the checks that its caller's [`Access`] needs.

use std::sync::Arc;

use datafusion::catalog::{CatalogProvider, MemoryCatalogProvider};
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::{StreamExt, TryStreamExt, stream};
use varved_core::error::Cause;
use varved_core::{Error, Result};
use varved_ingest::status::warn_if_standing_still;
use varved_table::read::{Batches, Rows};

use super::catalog::{CATALOG, SCHEMA, SessionCatalog};
use super::engine::Engine;
use super::errors::{from_datafusion, without_values};
use super::json;
use super::results::{self, columns_of, stored_batch};
use super::sizes::SizeLimit;
use super::syntax::{self, Statement, is_query};
use super::{copies, limits, pushdown, remote, times, wildcards};

/// The batch sizes with which a query that ran out of memory is tried again. A sort must hold a few batches at once,
/// however wide their rows are.
const RETRY_BATCH_ROWS: [usize; 3] = [1024, 32, 2];

/// Who is asking.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The process's own user, who may also read and write files.
    Local,
    /// Someone who may read the warehouse's tables, and nothing else.
    Remote,
    /// A derived table. It reads as a remote caller does, and its errors go to the log and the status page.
    Derived,
}

/// A run of statements, which share their settings and views.
pub struct Session {
    engine: Arc<Engine>,
    access: Access,
    context: SessionContext,
    catalog: Arc<SessionCatalog>,
}

impl Session {
    pub fn new(engine: &Arc<Engine>, access: Access) -> Result<Self> {
        let mut config = SessionConfig::new()
            .with_default_catalog_and_schema(CATALOG, SCHEMA)
            .with_create_default_catalog_and_schema(false)
            .with_information_schema(true);
        let options = config.options_mut();
        options.sql_parser.map_string_types_to_utf8view = false;
        options.optimizer.expand_views_at_output = true;
        // Each sort sets this much aside in each partition, whether or not it spills.
        options.execution.sort_spill_reservation_bytes = engine.memory_bytes / 64 / options.execution.target_partitions;

        let catalog = Arc::new(SessionCatalog::new(engine.clone()));
        let schemas = MemoryCatalogProvider::new();
        schemas.register_schema(SCHEMA, catalog.clone()).map_err(from_datafusion)?;
        let mut context = SessionContext::new_with_config_rt(config, engine.resources(access)?);
        json::register(&mut context).map_err(from_datafusion)?;
        context.register_catalog(CATALOG, Arc::new(schemas));
        if access == Access::Remote {
            SizeLimit::within(engine.memory_bytes).apply_to_functions(&context);
        }
        let context = if access == Access::Local { context.enable_url_table() } else { context };
        Ok(Self { engine: engine.clone(), access, context, catalog })
    }

    pub(crate) fn state(&self) -> SessionState {
        self.context.state()
    }

    /// Plans a statement on the newest commit of each table that it reads. A `SET hoodie.…` takes effect at once and
    /// has no plan.
    pub(crate) async fn plan(&mut self, mut statement: Statement) -> Result<Option<LogicalPlan>> {
        if let Some((table, setting)) = syntax::hoodie_setting(&statement)? {
            self.catalog.set(&table, setting).await?;
            return Ok(None);
        }
        if self.access != Access::Local {
            remote::check_statement(&statement)?;
        }

        let state = self.state();
        let meta = syntax::adapt(&mut statement)?;
        let references = state.resolve_table_references(&statement).map_err(from_datafusion)?;
        let named: Vec<&str> = references.iter().map(|reference| reference.table()).collect();
        let is_query = is_query(&statement);
        let mut stored = Vec::new();
        for &name in &named {
            if self.catalog.is_stored(name).await? {
                stored.push(name);
            }
        }
        let unselected = wildcards::hide_from_wildcards(&mut statement, &meta, |name| stored.contains(&name));
        let lists_tables = references.iter().any(|reference| reference.schema() == Some("information_schema"));
        self.catalog.begin(meta, &named, lists_tables).await?;

        let mut plan = self.logical_plan(&state, statement, &references).await?;
        if is_query {
            plan = wildcards::hide_from_result(plan, &unselected)?;
        }
        limits::check_types(&plan)?;
        let plan = times::compare_in_microseconds(plan).map_err(from_datafusion)?;
        if self.access != Access::Local {
            remote::check_plan(&plan)?;
        }
        self.reject_write_to_warehouse(&plan).await?;
        if self.access == Access::Local {
            for table in self.catalog.tables_read() {
                warn_if_standing_still(&table).await;
            }
        }
        Ok(Some(plan))
    }

    async fn reject_write_to_warehouse(&self, plan: &LogicalPlan) -> Result<()> {
        let written = match plan {
            LogicalPlan::Dml(change) => Some(change.table_name.table()),
            LogicalPlan::Ddl(DdlStatement::DropTable(drop)) => Some(drop.name.table()),
            _ => None,
        };
        if let Some(name) = written
            && self.catalog.is_stored(name).await?
            && self.engine.find(name).await?.is_some()
        {
            return Err(Error::input(format!("SQL only reads `{name}`; `varved upsert` writes and deletes rows")));
        }
        Ok(())
    }

    /// DataFusion's plan for a statement that names these `tables`, with our own error if one of them is unknown.
    async fn logical_plan(
        &self,
        state: &SessionState,
        mut statement: Statement,
        tables: &[TableReference],
    ) -> Result<LogicalPlan> {
        let optional = syntax::optional_names(&mut statement)?;
        let error = match state.statement_to_plan(statement).await {
            Ok(plan) => return Ok(plan),
            Err(error) => error,
        };
        if matches!(error.find_root(), DataFusionError::Plan(_)) {
            let required: Vec<_> = tables.iter().filter(|table| !optional.contains(table.table())).cloned().collect();
            if let Some(unknown) = self.catalog.unknown_table(state, &required).await {
                return Err(unknown);
            }
        }
        Err(from_datafusion(error))
    }

    /// Runs a statement. Returns `None` if it has no rows to show.
    pub async fn execute(&mut self, statement: Statement) -> Result<Option<Rows>> {
        let Some(plan) = self.plan(statement).await? else { return Ok(None) };
        let plan = self.context.execute_logical_plan(plan).await.map_err(from_datafusion)?.into_unoptimized_plan();
        if plan.schema().fields().is_empty() { Ok(None) } else { self.rows(plan).await.map(Some) }
    }

    /// Runs a plan, and returns its rows in the types that a table stores.
    pub(crate) async fn rows(&self, plan: LogicalPlan) -> Result<Rows> {
        let columns = columns_of(plan.schema().as_arrow())?;
        let is_explain = matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_));
        let mut batches = self.batches(plan).await?;
        if is_explain {
            batches = batches.map(|plans| results::line_by_line(&plans?)).boxed();
        }
        Ok(Rows::new(columns.clone(), batches.map(move |batch| stored_batch(&batch?, &columns)).boxed()))
    }

    /// Runs a plan, and returns its rows in SQL's types. A query that runs out of memory before its first row is tried
    /// again with smaller batches and with joins that can spill.
    pub(crate) async fn batches(&self, mut plan: LogicalPlan) -> Result<Batches> {
        let mut state = self.state();
        let limit = (self.access == Access::Remote).then(|| SizeLimit::within(self.engine.memory_bytes));
        if let Some(limit) = limit {
            plan = limit.apply_to_plan(plan).map_err(from_datafusion)?;
            if copies::copies_rows(&plan).map_err(from_datafusion)? {
                *state.config_mut() = state.config().clone().with_batch_size(copies::BATCH_ROWS);
            }
        }
        let mut batch_sizes = RETRY_BATCH_ROWS.into_iter();
        loop {
            let batches = self.engine.stream(run_lazily(state.clone(), plan.clone(), self.access, limit));
            let (first, rest) = batches.into_future().await;
            let batch_rows = match first.transpose() {
                Err(error) if error.cause() == Some(Cause::OutOfMemory) => batch_sizes.next().ok_or(error)?,
                first => return Ok(stream::iter(first?).map(Ok).chain(rest).boxed()),
            };
            // A hash join cannot spill. DataFusion chooses a sort-merge join only if there are two partitions.
            let has_join = plan.exists(|node| Ok(matches!(node, LogicalPlan::Join(_)))).map_err(from_datafusion)?;
            let config = state.config().clone().with_batch_size(batch_rows.min(state.config().batch_size()));
            *state.config_mut() = config
                .with_target_partitions(if has_join { 2 } else { 1 })
                .set_bool("datafusion.optimizer.prefer_hash_join", false);
        }
    }
}

/// Optimizes and starts the plan when the stream is first polled, so that this happens on the engine's threads too.
fn run_lazily(state: SessionState, plan: LogicalPlan, access: Access, limit: Option<SizeLimit>) -> Batches {
    let start = async move {
        let optimized = pushdown::hide_long_lists(state.optimize(&plan)?)?;
        let mut physical = state.query_planner().create_physical_plan(&optimized, &state).await?;
        if let Some(limit) = limit {
            physical = physical.transform_up(|node| copies::guard(node, limit))?.data;
        }
        execute_stream(physical.transform_up(|node| Ok(yield_in_join(node)))?.data, state.task_ctx())
    };
    let convert_error = if access == Access::Derived { without_values } else { from_datafusion };
    let batches = stream::once(start).map_ok(|batches: SendableRecordBatchStream| batches).try_flatten();
    batches.map_err(convert_error).boxed()
}

/// A join can make rows for ever without asking a scan for more, and only scans yield the thread by themselves.
fn yield_in_join(node: Arc<dyn ExecutionPlan>) -> Transformed<Arc<dyn ExecutionPlan>> {
    if node.name().ends_with("JoinExec") {
        Transformed::yes(Arc::new(CooperativeExec::new(node)))
    } else {
        Transformed::no(node)
    }
}
