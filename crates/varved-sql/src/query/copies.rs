//! Keeps a remote query from exhausting the process with copies of a large value.
//!
//! A join, an `UNNEST` or a window function copies one value into many rows, and a projection may copy it into many
//! columns. DataFusion's memory pool counts none of that. So a [`GuardExec`] under each such operator measures the
//! widest row, passes on only as many rows at once as fit the limit, and fails if the copies of one row may not fit.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{Array, ArrayRef, RecordBatch, make_array};
use arrow::compute::kernels::length::length;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{ColumnarValue, LogicalPlan};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::unnest::{ListUnnest, UnnestExec};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};

use super::sizes::{SizeLimit, array_bytes, greatest_number, scalar_bytes};

/// The batch size of a query that copies rows. A query cannot be tried again once it has sent a row, so this leaves
/// room for a wide row that comes late.
pub const BATCH_ROWS: usize = 512;
/// The window functions whose result holds all the values of their frame.
const COLLECTORS: [&str; 3] = ["array_agg", "string_agg", "listagg"];

/// How an operator copies its input.
#[derive(Debug, Clone)]
enum Copying {
    /// Expressions take these columns, once for each mention, and add constants of this size to every row.
    Columns { mentions: Vec<usize>, constant_bytes: usize },
    /// A row may fill a whole batch of the result.
    Join,
    /// The other columns are copied for each item of these lists.
    Unnest(Vec<ListUnnest>),
    /// A value may be copied into every row that the window holds.
    IntoWindow { held_rows: Arc<AtomicUsize>, collects: bool },
    /// The rows have left the window.
    OutOfWindow { held_rows: Arc<AtomicUsize> },
}

/// Whether a plan has an operator that copies one row into many.
pub fn copies_rows(plan: &LogicalPlan) -> Result<bool> {
    let mut is_found = false;
    plan.apply_with_subqueries(|node| {
        is_found |= matches!(
            node,
            LogicalPlan::Join(_) | LogicalPlan::Subquery(_) | LogicalPlan::Unnest(_) | LogicalPlan::Window(_)
        );
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(is_found)
}

/// Puts a guard under each input of an operator that copies values.
pub fn guard(node: Arc<dyn ExecutionPlan>, limit: SizeLimit) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    let Some(copying) = Copying::of(&*node)? else { return Ok(Transformed::no(node)) };
    let guarded = |input, copying| Arc::new(GuardExec { input, copying, limit }) as Arc<dyn ExecutionPlan>;
    let inputs = node.children().into_iter().map(|input| guarded(input.clone(), copying.clone())).collect();
    let node = replace_children_if_necessary(node, inputs)?;
    Ok(Transformed::yes(match copying {
        Copying::IntoWindow { held_rows, .. } => guarded(node, Copying::OutOfWindow { held_rows }),
        _ => node,
    }))
}

impl Copying {
    fn of(node: &dyn ExecutionPlan) -> Result<Option<Self>> {
        let bounded = node.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr);
        if let Some(functions) = bounded.or(node.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr)) {
            let collects =
                functions.iter().any(|function| COLLECTORS.iter().any(|name| function.name().starts_with(name)));
            return Ok(Some(Self::IntoWindow { held_rows: Arc::default(), collects }));
        }
        if let Some(unnest) = node.downcast_ref::<UnnestExec>() {
            return Ok(Some(Self::Unnest(unnest.list_column_indices().to_vec())));
        }
        if node.name().ends_with("JoinExec") {
            return Ok(Some(Self::Join));
        }
        if !matches!(node.name(), "ProjectionExec" | "AggregateExec") {
            return Ok(None);
        }
        let mut mentions = Vec::new();
        let mut constant_bytes = 0;
        node.apply_expressions(&mut |expression| {
            expression.apply(|part| {
                mentions.extend(part.downcast_ref::<Column>().map(Column::index));
                constant_bytes += part.downcast_ref::<Literal>().map_or(0, |constant| scalar_bytes(constant.value()));
                Ok(TreeNodeRecursion::Continue)
            })
        })?;
        Ok(Some(Self::Columns { mentions, constant_bytes }))
    }
}

fn most_items(values: &dyn Array) -> usize {
    length(values).map_or(1, |lengths| greatest_number(&ColumnarValue::Array(lengths)))
}

/// An upper bound on the bytes of any one value.
fn widest(values: &ArrayRef) -> usize {
    let data = values.to_data();
    let nested: usize = data.child_data().iter().map(|child| widest(&make_array(child.clone()))).sum();
    let item_bytes = values.data_type().primitive_width().unwrap_or(nested.max(1));
    most_items(values).saturating_mul(item_bytes).min(values.get_array_memory_size())
}

/// Measures one partition of an operator's input.
struct Gauge {
    copying: Copying,
    limit: SizeLimit,
    batch_rows: usize,
    /// The most that a window function may yet return for one row.
    window_value_bytes: usize,
}

impl Gauge {
    /// Cuts a batch into pieces whose copies fit the limit.
    fn pieces(&mut self, batch: &RecordBatch) -> Result<Vec<RecordBatch>> {
        let widths: Vec<usize> = batch.columns().iter().map(widest).collect();
        let row_bytes: usize = widths.iter().sum();
        let mut piece_rows = self.batch_rows;
        let copied_bytes = match &self.copying {
            Copying::Columns { mentions, constant_bytes } => {
                let bytes = constant_bytes + mentions.iter().filter_map(|&column| widths.get(column)).sum::<usize>();
                piece_rows = piece_rows.min(self.limit.bytes() / bytes.max(1));
                bytes
            }
            Copying::Join => row_bytes.saturating_mul(self.batch_rows),
            Copying::Unnest(lists) => {
                let mut other_bytes = row_bytes;
                let mut copies = self.batch_rows;
                for &ListUnnest { index_in_input_schema: column, depth } in lists {
                    other_bytes = other_bytes.saturating_sub(widths[column]);
                    copies = copies.max(if depth == 1 { most_items(batch.column(column)) } else { widths[column] });
                }
                other_bytes.saturating_mul(copies)
            }
            Copying::IntoWindow { held_rows, collects } => {
                self.window_value_bytes = if *collects {
                    self.window_value_bytes + batch.columns().iter().map(array_bytes).sum::<usize>()
                } else {
                    self.window_value_bytes.max(row_bytes)
                };
                let rows = held_rows.fetch_add(batch.num_rows(), Ordering::Relaxed) + batch.num_rows();
                self.window_value_bytes.saturating_mul(rows)
            }
            Copying::OutOfWindow { held_rows } => {
                held_rows.fetch_sub(batch.num_rows(), Ordering::Relaxed);
                0
            }
        };
        self.limit.check(copied_bytes)?;
        let piece = |start: usize| batch.slice(start, piece_rows.min(batch.num_rows() - start));
        Ok((0..batch.num_rows()).step_by(piece_rows).map(piece).collect())
    }
}

/// Passes its input on through a [`Gauge`].
#[derive(Debug)]
struct GuardExec {
    input: Arc<dyn ExecutionPlan>,
    copying: Copying,
    limit: SizeLimit,
}

impl DisplayAs for GuardExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for GuardExec {
    fn name(&self) -> &str {
        "GuardExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: inputs.swap_remove(0), copying: self.copying.clone(), limit: self.limit }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batch_rows = context.session_config().batch_size();
        let mut gauge = Gauge { copying: self.copying.clone(), limit: self.limit, batch_rows, window_value_bytes: 0 };
        let pieces = self.input.execute(partition, context)?.map(move |batch| gauge.pieces(&batch?));
        let batches = pieces.map_ok(|pieces| stream::iter(pieces).map(Ok)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
