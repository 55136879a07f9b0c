//! SQL over a warehouse's tables, on DataFusion.
//!
//! `syntax` adapts a statement, `catalog` finds its tables, `provider` scans them with what `pushdown` makes of the
//! filters, and `results` turns the answer into rows of our own types.

mod catalog;
mod engine;
mod errors;
mod limits;
mod pool;
mod provider;
mod pushdown;
mod remote;
mod results;
mod sizes;
mod syntax;
mod times;
mod wildcards;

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
use varved_table::read::{Batches, Rows};

use catalog::Catalog;
pub use catalog::{CATALOG, SCHEMA};
pub use engine::Engine;
use errors::without_values;
pub use errors::{failure_on_a_row, from_datafusion, to_datafusion};
pub use limits::{MAX_JOINED_TABLES, parse};
pub use provider::Provider;
pub use pushdown::Among;
pub use results::{columns_of, in_sql, sql_schema, stored_batch};
use sizes::SizeLimit;
pub use syntax::{Statement, is_query, view_in};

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
    catalog: Arc<Catalog>,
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
        let (catalog, schemas) = (Arc::new(Catalog::new(engine.clone())), MemoryCatalogProvider::new());
        schemas.register_schema(SCHEMA, catalog.clone()).map_err(from_datafusion)?;
        let context = SessionContext::new_with_config_rt(config, engine.resources(access)?);
        context.register_catalog(CATALOG, Arc::new(schemas));
        if access == Access::Remote {
            SizeLimit::within(engine.memory_bytes).apply_to_functions(&context);
        }
        let context = if access == Access::Local { context.enable_url_table() } else { context };
        Ok(Self { engine: engine.clone(), access, context, catalog })
    }

    pub fn state(&self) -> SessionState {
        self.context.state()
    }

    /// Fixes each table that the statement reads at its newest commit. `None` if it was a setting of ours.
    pub async fn plan(&mut self, mut statement: Statement) -> Result<Option<LogicalPlan>> {
        if let Some((table, setting)) = syntax::hoodie_setting(&statement)? {
            return self.catalog.set(&table, setting).await.map(|()| None);
        }
        if self.access != Access::Local {
            remote::check_statement(&statement)?;
        }
        let (state, meta) = (self.state(), syntax::adapt(&mut statement)?);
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
        let written = match &plan {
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
        Ok(Some(plan))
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

    /// `None` if the statement has no rows to show.
    pub async fn execute(&mut self, statement: Statement) -> Result<Option<Rows>> {
        let Some(plan) = self.plan(statement).await? else { return Ok(None) };
        let plan = self.context.execute_logical_plan(plan).await.map_err(from_datafusion)?.into_unoptimized_plan();
        if plan.schema().fields().is_empty() { Ok(None) } else { self.rows(plan).await.map(Some) }
    }

    pub async fn rows(&self, plan: LogicalPlan) -> Result<Rows> {
        let columns = columns_of(plan.schema().as_arrow())?;

        let explains = matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_));
        let (mut batches, of_rows) = (self.batches(plan).await?, columns.clone());
        if explains {
            batches = batches.map(|plans| results::line_by_line(&plans?)).boxed();
        }
        Ok(Rows::new(columns, batches.map(move |batch| stored_batch(&batch?, &of_rows)).boxed()))
    }

    /// In SQL's types. A query that runs out of memory before its first row is tried again in thriftier ways.
    pub async fn batches(&self, plan: LogicalPlan) -> Result<Batches> {
        let plan = match self.access {
            Access::Remote => {
                SizeLimit::within(self.engine.memory_bytes).apply_to_plan(plan).map_err(from_datafusion)?
            }
            Access::Local | Access::Derived => plan,
        };
        let (mut state, mut batch_rows) = (self.state(), THRIFTY_BATCH_ROWS.into_iter());
        loop {
            let (first, rest) =
                self.engine.stream(started(state.clone(), plan.clone(), self.access)).into_future().await;
            match first.transpose() {
                Err(error) if error.cause() == Some(Cause::OutOfMemory) => {
                    let config = state.config().clone().with_batch_size(batch_rows.next().ok_or(error)?);
                    // A join by hashing cannot spill. One by sorting is chosen only where there are two partitions.
                    let joins =
                        plan.exists(|node| Ok(matches!(node, LogicalPlan::Join(_)))).map_err(from_datafusion)?;
                    *state.config_mut() = config
                        .with_target_partitions(1 + usize::from(joins))
                        .set_bool("datafusion.optimizer.prefer_hash_join", false);
                }
                first => return Ok(stream::iter(first?).map(Ok).chain(rest).boxed()),
            }
        }
    }
}

fn started(state: SessionState, plan: LogicalPlan, access: Access) -> Batches {
    let start = async move {
        // A join can make rows for ever without asking a scan for more, and only scans give the thread up by themselves.
        let yielding = |node: Arc<dyn ExecutionPlan>| match node.name().ends_with("JoinExec") {
            true => Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as Arc<dyn ExecutionPlan>)),
            false => Ok(Transformed::no(node)),
        };
        let optimized = pushdown::hide_long_lists(state.optimize(&plan)?)?;
        let physical = state.query_planner().create_physical_plan(&optimized, &state).await?;
        execute_stream(physical.transform_up(yielding)?.data, state.task_ctx())
    };
    let batches = stream::once(start).map_ok(|batches: SendableRecordBatchStream| batches).try_flatten();
    batches
        .map_err(move |error| if access == Access::Derived { without_values(error) } else { from_datafusion(error) })
        .boxed()
}

/// A sort must hold a few batches at once, however wide their rows are.
const THRIFTY_BATCH_ROWS: [usize; 2] = [1024, 32];
