//! Works out, from the keys that changed in the sources, which keys may have changed in a query's result.
//!
//! For a node of the plan and some expressions over its rows, it finds every value that they have in a row that the
//! node has gained or lost. It may find more. Where it cannot narrow them down, it fails, and the whole query is run.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, TableScan};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use varved_core::changes::batch_bytes;
use varved_core::schema::conform_array;
use varved_core::{Error, Result};
use varved_table::ledger::Derivation;
use varved_table::read::{self, Selection};

use super::plan::{Plan, Scans, column_named, provider_of, sources_of, with_scans};
use crate::query::{Among, Provider, from_datafusion, to_datafusion};

/// Values of some expressions, with a column for each.
pub type Values = Vec<RecordBatch>;

pub struct Touched<'a> {
    plan: &'a Plan,
    /// The sources as the table last saw them.
    before: Scans,
    /// The changes since then, for each source that has any.
    changes: Scans,
    max_bytes: usize,
}

fn cannot_narrow(cause: &str) -> Error {
    Error::input(format!("its changes cannot be narrowed down: {cause}"))
}

/// Whether values are equal in SQL just when their bytes are.
pub fn can_narrow(expression: &Expr, schema: &DFSchema) -> bool {
    expression.get_type(schema).is_ok_and(|of| !of.is_floating() && !of.is_nested() && !of.is_null())
}

/// The plan's rows in which the expressions have some of these values.
pub fn narrowed(plan: &LogicalPlan, expressions: &[Expr], values: &Values) -> Result<LogicalPlan> {
    let column = |(at, expression): (usize, &Expr)| {
        let of = expression.get_type(plan.schema()).map_err(from_datafusion)?;
        let parts: Vec<ArrayRef> =
            values.iter().map(|batch| conform_array(batch.column(at), &of)).collect::<Result<_>>()?;
        Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    };
    let columns: Vec<ArrayRef> = expressions.iter().enumerate().map(column).collect::<Result<_>>()?;
    let among = |expressions, columns| Among::filter(expressions, columns).map_err(from_datafusion);
    let mut tests = vec![among(expressions.to_vec(), columns.clone())?];
    if expressions.len() > 1 {
        // A test of one column can be pushed down into one side of a join.
        for (expression, column) in expressions.iter().zip(columns) {
            tests.push(among(vec![expression.clone()], vec![column])?);
        }
    }
    let condition = conjunction(tests).ok_or_else(|| cannot_narrow("no column"))?;
    let filtered = LogicalPlanBuilder::from(plan.clone()).filter(condition);
    filtered.and_then(LogicalPlanBuilder::build).map_err(from_datafusion)
}

fn has_subquery(node: &LogicalPlan) -> bool {
    let is_subquery = |part: &Expr| {
        Ok(matches!(part, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_)))
    };
    node.expressions().iter().any(|expression| expression.exists(is_subquery).unwrap_or(true))
}

/// Rewrites expressions over a node's columns as expressions over its input. `meanings` says what each column stands
/// for. Returns `None` if an expression uses a column that has no meaning there, such as an aggregate.
fn lowered(expressions: &[Expr], node: &LogicalPlan, meanings: &[Expr]) -> Option<Vec<Expr>> {
    let lower = |expression: Expr| match &expression {
        Expr::Column(column) => {
            let meaning = meanings.get(node.schema().index_of_column(column)?);
            let meaning = meaning.ok_or_else(|| to_datafusion(cannot_narrow("no meaning")))?;
            Ok(Transformed::yes(meaning.clone().unalias_nested().data))
        }
        _ => Ok(Transformed::no(expression)),
    };
    expressions.iter().map(|expression| Some(expression.clone().transform_up(lower).ok()?.data)).collect()
}

fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

impl<'a> Touched<'a> {
    pub async fn since(plan: &'a Plan, last: &Derivation, max_bytes: usize) -> Result<Self> {
        let mut before = plan.sources.clone();
        let mut changes = Scans::new();
        for (name, now) in &plan.sources {
            let since = *last.sources.get(name).ok_or_else(|| cannot_narrow("a source is new"))?;
            if since != now.state.last_commit {
                let then = Selection { until: Some(since), ..Selection::default() };
                before.insert(name.clone(), read::scan(&now.table, now.state.clone(), then).await?);
                let pull = read::scan(&now.table, now.state.clone(), Selection::pull(since, None)).await?;
                changes.insert(name.clone(), pull);
            }
        }
        Ok(Self { plan, before, changes, max_bytes })
    }

    /// Every value that the expressions have in a row that the node has gained or lost.
    pub fn values<'b>(&'b self, node: &'b LogicalPlan, expressions: Vec<Expr>) -> BoxFuture<'b, Result<Values>> {
        async move {
            let below = |input: &'b LogicalPlan, meanings: &[Expr]| {
                let lowered = lowered(&expressions, node, meanings).ok_or_else(|| cannot_narrow("a column"))?;
                Ok::<_, Error>(self.values(input, lowered))
            };
            if expressions.is_empty() || has_subquery(node) {
                return Err(cannot_narrow("every row may depend on a changed one"));
            }
            match node {
                LogicalPlan::TableScan(scan) => self.in_table(scan, &expressions).await,
                LogicalPlan::Projection(projection) => below(&projection.input, &projection.expr)?.await,
                LogicalPlan::Filter(_)
                | LogicalPlan::Sort(_)
                | LogicalPlan::SubqueryAlias(_)
                | LogicalPlan::Union(_) => {
                    let mut values = Values::new();
                    for input in node.inputs() {
                        values.extend(below(input, &columns_of(input))?.await?);
                    }
                    Ok(values)
                }
                LogicalPlan::Aggregate(aggregate) => match below(&aggregate.input, &aggregate.group_expr) {
                    Ok(values) => values.await,
                    Err(_) => self.in_groups(node, aggregate, &expressions).await,
                },
                LogicalPlan::Join(join) => self.in_join(join, &expressions).await,
                LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => Ok(Values::new()),
                other => Err(cannot_narrow(&other.display().to_string())),
            }
        }
        .boxed()
    }

    async fn in_table(&self, scan: &TableScan, expressions: &[Expr]) -> Result<Values> {
        let table = provider_of(scan).ok_or_else(|| cannot_narrow("a source is no table"))?;
        let Some(pull) = self.changes.get(&table.name) else { return Ok(Values::new()) };
        let key: Vec<Expr> = pull.state.schema.key.iter().map(|name| column_named(name)).collect();
        let changed_rows = Provider::new(table.name.clone(), pull.clone(), &BTreeSet::new());
        let keys = self.collect(changed_rows.into_plan(scan.table_name.clone())?, &key).await?;
        if keys.is_empty() {
            return Ok(keys);
        }
        let all_rows = table.into_plan(scan.table_name.clone())?;
        self.before_and_now(narrowed(&all_rows, &key, &keys)?, expressions).await
    }

    /// For expressions that use an aggregate's result. Each group that has a changed row is worked out whole.
    async fn in_groups(&self, node: &LogicalPlan, aggregate: &Aggregate, expressions: &[Expr]) -> Result<Values> {
        let mut by = columns_of(node);
        by.truncate(aggregate.group_expr.len());
        by.retain(|column| can_narrow(column, node.schema()));
        let groups = self.values(node, by.clone()).await?;
        if groups.is_empty() {
            Ok(groups)
        } else {
            self.before_and_now(narrowed(node, &by, &groups)?, expressions).await
        }
    }

    async fn in_join(&self, join: &Join, expressions: &[Expr]) -> Result<Values> {
        use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, Right, RightAnti, RightMark, RightSemi};
        let (left_on, right_on): (Vec<Expr>, Vec<Expr>) = join
            .on
            .iter()
            .filter(|(left, _)| can_narrow(left, join.left.schema()) && !join.null_aware)
            .cloned()
            .unzip();
        let sides = [
            (&join.left, &left_on, matches!(join.join_type, Inner | Left | LeftSemi | LeftAnti | LeftMark)),
            (&join.right, &right_on, matches!(join.join_type, Inner | Right | RightSemi | RightAnti | RightMark)),
        ];
        let mut values = Values::new();
        let mut matched_on = Values::new();
        for (side, on, changes_only_its_own_rows) in sides {
            let is_own =
                |expression: &Expr| expression.column_refs().into_iter().all(|column| side.schema().has_column(column));
            if changes_only_its_own_rows && expressions.iter().all(is_own) {
                values.extend(self.values(side, expressions.to_vec()).await?);
            } else if self.has_changed(side)? {
                matched_on.extend(self.values(side, on.clone()).await?);
            }
        }
        // A row meets only rows with the same values in the condition, so those rows can be joined on their own.
        if !matched_on.is_empty() {
            let left = narrowed(&join.left, &left_on, &matched_on)?;
            let right = narrowed(&join.right, &right_on, &matched_on)?;
            let part = Join { left: Arc::new(left), right: Arc::new(right), ..join.clone() };
            values.extend(self.before_and_now(LogicalPlan::Join(part), expressions).await?);
        }
        Ok(values)
    }

    fn has_changed(&self, plan: &LogicalPlan) -> Result<bool> {
        Ok(sources_of(plan)?.keys().any(|name| self.changes.contains_key(name)))
    }

    /// The expressions' values in the plan's rows, both before the sources' new commits and after them.
    async fn before_and_now(&self, plan: LogicalPlan, expressions: &[Expr]) -> Result<Values> {
        let before = self.collect(with_scans(plan.clone(), &self.before)?, expressions).await?;
        Ok([before, self.collect(plan, expressions).await?].concat())
    }

    /// Runs the plan, and returns the expressions' distinct values.
    async fn collect(&self, plan: LogicalPlan, expressions: &[Expr]) -> Result<Values> {
        let named =
            expressions.iter().enumerate().map(|(at, expression)| expression.clone().alias(format!("_varved_{at}")));
        let distinct = LogicalPlanBuilder::from(plan).project(named).and_then(|rows| rows.distinct()?.build());
        let mut batches = self.plan.session.batches(distinct.map_err(from_datafusion)?).await?;
        let mut values = Values::new();
        let mut bytes = 0;
        while let Some(batch) = batches.try_next().await? {
            const SET_ENTRY_BYTES: usize = 64;
            bytes += batch_bytes(&batch) * 4 + batch.num_rows() * SET_ENTRY_BYTES;
            if bytes > self.max_bytes {
                return Err(cannot_narrow("they are too many to hold"));
            }
            if batch.num_rows() > 0 {
                values.push(batch);
            }
        }
        Ok(values)
    }
}
