//! Proves from a plan that some of its columns tell its rows apart, by following the sources' keys up through it.
//!
//! The proof takes two rows of a node that agree in some given columns, and asks what else must be true of them. Two
//! rows of a table that agree in its key are one row. Two rows of a join that agree in one side's join column agree in
//! the other side's too, which may be that side's key. The columns are a key if the two rows must be the same row.

use std::collections::BTreeSet;

use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Join, LogicalPlan, Operator, Union};

use super::plan::provider_of;

/// Columns, by their positions.
pub type Columns = BTreeSet<usize>;

/// What follows for two rows that agree in some columns.
struct Known {
    /// The rows agree in these columns.
    columns: Columns,
    /// The rows are the same row.
    is_one_row: bool,
}

pub fn is_key(plan: &LogicalPlan, columns: &Columns) -> bool {
    follow(plan, columns.clone()).is_one_row
}

/// A key among these columns from which none can be dropped, as far left as may be.
pub fn least_key(plan: &LogicalPlan, mut key: Columns) -> Option<Columns> {
    for column in key.clone().into_iter().rev() {
        key.remove(&column);
        if key.is_empty() || !is_key(plan, &key) {
            key.insert(column);
        }
    }
    (!key.is_empty() && is_key(plan, &key)).then_some(key)
}

/// What is known of two rows of this node that agree in the `given` columns.
fn follow(plan: &LogicalPlan, given: Columns) -> Known {
    let known = match plan {
        LogicalPlan::TableScan(scan) => {
            let is_given = |name: &String| given.iter().any(|&at| plan.schema().field(at).name() == name);
            let is_one_row = provider_of(scan).is_some_and(|table| table.scan.state.schema.key.iter().all(is_given));
            Known { columns: given, is_one_row }
        }
        LogicalPlan::Projection(projection) => through_expressions(&projection.input, &projection.expr, given),
        LogicalPlan::Aggregate(aggregate) => {
            let groups = aggregate.group_expr.len();
            let columns = through_expressions(&aggregate.input, &aggregate.group_expr, given).columns;
            Known { is_one_row: (0..groups).all(|at| columns.contains(&at)), columns }
        }
        LogicalPlan::Filter(filter) => {
            let fixed = split_conjunction(&filter.predicate).into_iter().filter_map(|test| match test {
                Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) if right.as_literal().is_some() => {
                    column_in(left, plan.schema())
                }
                _ => None,
            });
            follow(&filter.input, given.into_iter().chain(fixed).collect())
        }
        LogicalPlan::SubqueryAlias(alias) => follow(&alias.input, given),
        LogicalPlan::Sort(sort) => follow(&sort.input, given),
        LogicalPlan::Join(join) => across_join(join, given),
        LogicalPlan::Union(union) => Known { is_one_row: is_one_branch(union, &given), columns: given },
        _ => Known { columns: given, is_one_row: plan.max_rows().is_some_and(|rows| rows <= 1) },
    };
    if known.is_one_row { Known { columns: (0..plan.schema().fields().len()).collect(), ..known } } else { known }
}

/// The column whose value can be told from an expression's.
fn column_in(expression: &Expr, schema: &DFSchema) -> Option<usize> {
    match expression {
        Expr::Column(column) => schema.maybe_index_of_column(column),
        Expr::Alias(alias) => column_in(&alias.expr, schema),
        // Such a cast keeps different integers apart, or fails.
        Expr::Cast(cast) => column_in(&cast.expr, schema).filter(|&at| {
            let to = cast.field.data_type();
            schema.field(at).data_type().is_integer() && (to.is_integer() || to.is_string() || to.is_decimal())
        }),
        _ => None,
    }
}

fn follows_from(expression: &Expr, schema: &DFSchema, columns: &Columns) -> bool {
    let is_known = |column| schema.maybe_index_of_column(column).is_some_and(|at| columns.contains(&at));
    expression.column_refs().into_iter().all(is_known)
}

/// Follows the columns of a node that computes them as expressions over its input.
fn through_expressions(input: &LogicalPlan, expressions: &[Expr], mut columns: Columns) -> Known {
    let below =
        follow(input, columns.iter().filter_map(|&at| column_in(expressions.get(at)?, input.schema())).collect());
    columns.extend((0..expressions.len()).filter(|&at| follows_from(&expressions[at], input.schema(), &below.columns)));
    Known { columns, is_one_row: below.is_one_row }
}

/// Follows each side, and passes what is learnt to the other side through the join's equalities. Side 0 is the left.
fn across_join(join: &Join, given: Columns) -> Known {
    let only = |side: &LogicalPlan| follow(side, given.range(..side.schema().fields().len()).copied().collect());
    // For each side, whether its rows are always real, and never the nulls that an outer join fills in.
    let is_real = match join.join_type {
        JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => return only(&join.left),
        JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => return only(&join.right),
        JoinType::Inner => [true, true],
        JoinType::Left => [true, false],
        JoinType::Right => [false, true],
        JoinType::Full => [false, false],
    };
    let inputs = [&join.left, &join.right];
    let left_width = join.left.schema().fields().len();
    let mut sides =
        [only(&join.left), follow(&join.right, given.range(left_width..).map(|at| at - left_width).collect())];
    let pairs = || join.on.iter().map(|(left, right)| [left, right]);
    let is_known_on = |sides: &[Known; 2], from: usize, pair: &[&Expr; 2]| {
        follows_from(pair[from], inputs[from].schema(), &sides[from].columns)
    };
    // In an outer join, one of the two rows may otherwise have found no match.
    let match_alike = |sides: &[Known; 2], from: usize| {
        sides[from].is_one_row || (join.filter.is_none() && pairs().all(|pair| is_known_on(sides, from, &pair)))
    };
    // Each round that learns anything settles at least one pair of the condition.
    for (from, to) in [(0, 1), (1, 0)].repeat(join.on.len()).into_iter().filter(|&(from, _)| is_real[from]) {
        if is_real[to] || match_alike(&sides, from) {
            let learnt = pairs()
                .filter(|pair| is_known_on(&sides, from, pair))
                .filter_map(|pair| column_in(pair[to], inputs[to].schema()));
            sides[to] = follow(inputs[to], learnt.chain(sides[to].columns.iter().copied()).collect());
        }
    }
    // What is known of a side's rows says nothing of one that was made up of nulls.
    let holds = |side: &usize| is_real[*side] || (is_real[1 - side] && match_alike(&sides, 1 - side));
    let learnt = [0, 1]
        .into_iter()
        .filter(holds)
        .flat_map(|side| sides[side].columns.iter().map(move |at| at + side * left_width));
    Known { columns: learnt.chain(given).collect(), is_one_row: sides.iter().all(|side| side.is_one_row) }
}

/// Whether a constant that differs in each branch says which one the rows are from, and they are one row there.
fn is_one_branch(union: &Union, given: &Columns) -> bool {
    let is_tag = |&at: &usize| {
        let tags = union.inputs.iter().filter_map(|input| match &**input {
            LogicalPlan::Projection(projection) => {
                Some(projection.expr[at].clone().unalias_nested().data.as_literal()?.to_string())
            }
            _ => None,
        });
        tags.collect::<BTreeSet<_>>().len() == union.inputs.len()
    };
    given.iter().any(is_tag) && union.inputs.iter().all(|input| is_key(input, given))
}
