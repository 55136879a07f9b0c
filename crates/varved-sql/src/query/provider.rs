//! Presents a scan to DataFusion: as a table while a query is planned, and as a node of the physical plan to run it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Statistics, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
};
use futures::{StreamExt, TryStreamExt, stream};
use varved_core::Error;
use varved_core::schema::{META_COLUMNS, arrow_schema, conform};
use varved_table::read::{Part, Scan, Wanted};

use super::catalog::Sources;
use super::{from_datafusion, pushdown, results, to_datafusion};

#[derive(Clone)]
pub struct Provider {
    /// The table's name as it is stored.
    pub name: String,
    pub scan: Scan,
    schema: SchemaRef,
    /// `None` if the provider always reads `scan`.
    follows: Option<Lookup>,
}

/// Where a provider asks for the current statement's scan, and by which name. A view keeps its providers from one
/// statement to the next.
#[derive(Clone)]
struct Lookup {
    sources: Arc<Sources>,
    name: String,
}

impl Provider {
    /// The provider has the table's own columns, followed by the meta columns that `meta` names.
    pub fn new(name: String, scan: Scan, meta: &BTreeSet<String>) -> Self {
        let mut columns = scan.columns(false);
        let mut others = scan.columns(true);
        others.retain(|column| {
            META_COLUMNS.contains(&&*column.name) && meta.contains(&column.name) && !columns.contains(column)
        });
        columns.extend(others);
        Self { name, scan, schema: Arc::new(results::sql_schema(&columns)), follows: None }
    }

    pub(super) fn following(self, sources: Arc<Sources>, name: &str) -> Self {
        Self { follows: Some(Lookup { sources, name: name.into() }), ..self }
    }

    /// A provider with the same columns that always reads this scan.
    pub fn fixed_at(&self, scan: Scan) -> Self {
        Self { scan, follows: None, ..self.clone() }
    }

    /// A plan that reads all the rows, under this table name.
    pub fn into_plan(self, name: impl Into<TableReference>) -> Result<LogicalPlan, Error> {
        let source = provider_as_source(Arc::new(self));
        LogicalPlanBuilder::scan(name, source, None).and_then(LogicalPlanBuilder::build).map_err(from_datafusion)
    }

    async fn current_scan(&self) -> Result<Scan, Error> {
        let Some(Lookup { sources, name }) = &self.follows else { return Ok(self.scan.clone()) };
        let (_, scan) = sources.scan(name).await?.ok_or_else(|| Error::input(format!("the table `{name}` is gone")))?;
        Ok(scan)
    }
}

#[async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let scan = self.current_scan().await.map_err(to_datafusion)?;
        let schema = match projection {
            Some(columns) => Arc::new(self.schema.project(columns)?),
            None => self.schema.clone(),
        };
        let mut columns = scan.columns(true);
        let predicate = pushdown::predicate(filters, &columns).map(Arc::new);
        columns.retain(|column| schema.column_with_name(&column.name).is_some());

        let partitions = distribute(scan.parts(predicate.as_deref()), session.config().target_partitions());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(partitions.len()),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(ScanExec {
            name: self.name.clone(),
            wanted: scan.wanting(arrow_schema(&columns), predicate),
            partitions,
            properties: Arc::new(properties),
            scan,
        }))
    }
}

/// Spreads a scan's parts over partitions: the largest part first, each to the partition that has the fewest rows.
fn distribute(mut parts: Vec<Part>, max_partitions: usize) -> Vec<Vec<Part>> {
    parts.sort_by_key(|part| std::cmp::Reverse(max_rows(part)));
    let mut partitions = vec![(0, Vec::new()); parts.len().clamp(1, max_partitions)];
    for part in parts {
        if let Some((rows, parts)) = partitions.iter_mut().min_by_key(|(rows, parts)| (*rows, parts.len())) {
            *rows += max_rows(&part);
            parts.push(part);
        }
    }
    partitions.into_iter().map(|(_, parts)| parts).collect()
}

/// The rows in a part's files. Merging the files may leave fewer.
fn max_rows(part: &Part) -> usize {
    match part {
        Part::Slice(_, files) => files.iter().map(|file| file.rows as usize).sum(),
        Part::Deletes | Part::Pending => 0,
    }
}

fn file_count(part: &Part) -> usize {
    match part {
        Part::Slice(_, files) => files.len(),
        Part::Deletes | Part::Pending => 0,
    }
}

/// Splits a batch. The pieces are copies, since DataFusion charges a slice with the memory of its whole batch.
fn pieces(batch: RecordBatch, batch_rows: usize) -> impl Iterator<Item = Result<RecordBatch, Error>> {
    let rows = batch.num_rows();
    (0..rows).step_by(batch_rows).map(move |from| {
        if rows <= batch_rows || batch.num_columns() == 0 {
            return Ok(batch.slice(from, batch_rows.min(rows - from)));
        }
        Ok(take_record_batch(&batch, &UInt32Array::from_iter_values(from as u32..rows.min(from + batch_rows) as u32))?)
    })
}

struct ScanExec {
    name: String,
    scan: Scan,
    wanted: Wanted,
    partitions: Vec<Vec<Part>>,
    properties: Arc<PlanProperties>,
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "VarvedScan"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _children: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let parts = self.partitions.get(partition).cloned().unwrap_or_default();
        let schema = self.schema();
        let batches = self.scan.read(parts, self.wanted.clone()).map(move |batch| conform(&batch?, &schema));
        let batch_rows = context.session_config().batch_size();
        let batches = batches.map_ok(move |batch| stream::iter(pieces(batch, batch_rows))).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.map_err(to_datafusion))))
    }

    fn statistics_from_inputs(&self, _inputs: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let asked = self.partitions.iter().enumerate().filter(|(at, _)| args.partition().is_none_or(|one| one == *at));
        let stored: usize = asked.flat_map(|(_, parts)| parts).map(max_rows).sum();
        let rows = self.wanted.key_count().map_or(stored, |keys| keys.min(stored));
        Ok(Arc::new(Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Inexact(rows))))
    }
}

/// What `EXPLAIN` shows.
impl DisplayAs for ScanExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files: usize = self.partitions.iter().flatten().map(file_count).sum();
        let all: usize = self.scan.state.slices.values().map(|slice| slice.files().count()).sum();
        let schema = self.schema();
        let columns: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        write!(f, "VarvedScan: table={}, files={files}/{all}, columns=[{}]", self.name, columns.join(", "))?;
        if let Some(keys) = self.wanted.key_count() {
            write!(f, ", keys by index={keys}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for ScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Provider({})", self.name)
    }
}
