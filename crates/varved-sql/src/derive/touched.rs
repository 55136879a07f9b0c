//! From the keys that changed in the sources to the keys that may have changed in a query's result.
//!
//! For a node of the plan and some expressions over its rows, it finds every value that they have in a row that the
//! node has gained or lost. It may find more. Where it cannot narrow them down, it fails, and the whole query is run.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinType};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, TableScan};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use varved_core::changes::batch_bytes;
use varved_core::schema::conform_array;
use varved_core::{Error, Result};
use varved_table::ledger::Derivation;
use varved_table::read::{self, Selection};

use super::plan::{Plan, Scans, column_named, provider_of, reading};
use crate::query::{Among, Provider, from_datafusion, to_datafusion};

/// A column for each expression.
pub type Values = Vec<RecordBatch>;

pub struct Touched<'a> {
    plan: &'a Plan,
    /// The sources as the table last saw them.
    before: Scans,
    /// Of those that have changed since.
    pulls: Scans,
    max_bytes: usize,
}

fn too_wide(cause: &str) -> Error {
    Error::input(format!("its changes cannot be narrowed down: {cause}"))
}

/// Whether values are equal in SQL just when their bytes are.
pub fn can_narrow(expression: &Expr, schema: &DFSchema) -> bool {
    expression.get_type(schema).is_ok_and(|of| !of.is_floating() && !of.is_nested() && !of.is_null())
}

/// Only the rows in which the expressions have some of these values.
pub fn narrowed(plan: &LogicalPlan, expressions: &[Expr], values: &Values) -> Result<LogicalPlan> {
    let column = |(at, expression): (usize, &Expr)| {
        let of = expression.get_type(plan.schema()).map_err(from_datafusion)?;
        let parts: Vec<ArrayRef> =
            values.iter().map(|batch| conform_array(batch.column(at), &of)).collect::<Result<_>>()?;
        Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    };
    let columns: Vec<ArrayRef> = expressions.iter().enumerate().map(column).collect::<Result<_>>()?;
    let mut tests = vec![Among::filter(expressions.to_vec(), columns.clone()).map_err(from_datafusion)?];
    // A test of one column can sink into one side of a join.
    for (expression, column) in expressions.iter().zip(columns).filter(|_| expressions.len() > 1) {
        tests.push(Among::filter(vec![expression.clone()], vec![column]).map_err(from_datafusion)?);
    }
    LogicalPlanBuilder::from(plan.clone())
        .filter(conjunction(tests).ok_or_else(|| too_wide("no column"))?)
        .map_err(from_datafusion)?
        .build()
        .map_err(from_datafusion)
}

/// Expressions over a node's columns, with what those stand for in its input. `None` if one has no such meaning.
fn lowered(expressions: &[Expr], node: &LogicalPlan, meanings: &[Expr]) -> Option<Vec<Expr>> {
    let lower = |expression: Expr| match &expression {
        Expr::Column(column) => {
            let meaning = meanings
                .get(node.schema().index_of_column(column)?)
                .ok_or_else(|| too_wide("no meaning"))
                .map_err(to_datafusion)?;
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
        let (mut before, mut pulls) = (plan.sources.clone(), Scans::new());
        for (name, now) in &plan.sources {
            let since = *last.sources.get(name).ok_or_else(|| too_wide("a source is new"))?;
            if since != now.state.last_commit {
                let then = Selection { until: Some(since), ..Selection::default() };
                before.insert(name.clone(), read::scan(&now.table, now.state.clone(), then).await?);
                pulls.insert(
                    name.clone(),
                    read::scan(&now.table, now.state.clone(), Selection::pull(since, None)).await?,
                );
            }
        }
        Ok(Self { plan, before, pulls, max_bytes })
    }

    pub fn values<'b>(&'b self, node: &'b LogicalPlan, expressions: Vec<Expr>) -> BoxFuture<'b, Result<Values>> {
        async move {
            let below = |input: &'b LogicalPlan, meanings: &[Expr]| {
                Ok::<_, Error>(
                    self.values(input, lowered(&expressions, node, meanings).ok_or_else(|| too_wide("a column"))?),
                )
            };
            let is_subquery = |one: &Expr| {
                Ok(matches!(
                    one,
                    Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_)
                ))
            };
            if expressions.is_empty() || node.expressions().iter().any(|one| one.exists(is_subquery).unwrap_or(true)) {
                return Err(too_wide("every row may depend on a changed one"));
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
                other => Err(too_wide(&other.display().to_string())),
            }
        }
        .boxed()
    }

    async fn in_table(&self, scan: &TableScan, expressions: &[Expr]) -> Result<Values> {
        let table = provider_of(scan).ok_or_else(|| too_wide("a source is no table"))?;
        let Some(pull) = self.pulls.get(&table.name) else { return Ok(Values::new()) };
        let all_of = |table: Provider| {
            LogicalPlanBuilder::scan(scan.table_name.clone(), provider_as_source(Arc::new(table)), None)?.build()
        };
        let key: Vec<Expr> = pull.state.schema.key.iter().map(|name| column_named(name)).collect();
        let keys = self
            .collect(
                all_of(Provider::new(table.name.clone(), pull.clone(), &BTreeSet::new())).map_err(from_datafusion)?,
                &key,
            )
            .await?;
        if keys.is_empty() {
            return Ok(keys);
        }
        self.before_and_now(narrowed(&all_of(table).map_err(from_datafusion)?, &key, &keys)?, expressions).await
    }

    /// The groups that have a changed row are worked out whole.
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
        let (mut values, mut matched_on) = (Values::new(), Values::new());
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
            let (left, right) =
                (narrowed(&join.left, &left_on, &matched_on)?, narrowed(&join.right, &right_on, &matched_on)?);
            let part = Join { left: Arc::new(left), right: Arc::new(right), ..join.clone() };
            values.extend(self.before_and_now(LogicalPlan::Join(part), expressions).await?);
        }
        Ok(values)
    }

    fn has_changed(&self, plan: &LogicalPlan) -> Result<bool> {
        Ok(super::plan::sources_of(plan)?.keys().any(|name| self.pulls.contains_key(name)))
    }

    async fn before_and_now(&self, plan: LogicalPlan, expressions: &[Expr]) -> Result<Values> {
        let before = self.collect(reading(plan.clone(), &self.before)?, expressions).await?;
        Ok([before, self.collect(plan, expressions).await?].concat())
    }

    async fn collect(&self, plan: LogicalPlan, expressions: &[Expr]) -> Result<Values> {
        let named =
            expressions.iter().enumerate().map(|(at, expression)| expression.clone().alias(format!("_varved_{at}")));
        let plan = LogicalPlanBuilder::from(plan)
            .project(named)
            .map_err(from_datafusion)?
            .distinct()
            .map_err(from_datafusion)?
            .build()
            .map_err(from_datafusion)?;
        let (mut batches, mut values, mut bytes) = (self.plan.session.batches(plan).await?, Values::new(), 0);
        while let Some(batch) = batches.try_next().await? {
            const SET_ENTRY_BYTES: usize = 64;
            bytes += batch_bytes(&batch) * 4 + batch.num_rows() * SET_ENTRY_BYTES;
            if bytes > self.max_bytes {
                return Err(too_wide("they are too many to hold"));
            }
            values.extend((batch.num_rows() > 0).then_some(batch));
        }
        Ok(values)
    }
}
