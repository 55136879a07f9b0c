//! What a remote caller may ask. Apart from these checks, its session has no store to reach a file through.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::SQLOptions;
use datafusion::sql::sqlparser::ast;
use varved_core::{Error, Result};

use super::{Statement, from_datafusion, to_datafusion};

/// Functions that make a value of any size from a few bytes. Their counts are checked before the query runs, and
/// `sizes` limits the other functions while it runs.
const REPEATERS: [&str; 5] = ["repeat", "lpad", "rpad", "array_repeat", "array_resize"];
const SERIES: [&str; 2] = ["range", "generate_series"];
const MAX_COUNT: i64 = 1000;

fn read_only() -> Error {
    Error::input("this server is read-only: it answers queries, EXPLAIN, SHOW TABLES, DESCRIBE and SET hoodie.…")
}

pub fn check_statement(statement: &Statement) -> Result<()> {
    use ast::Statement::{ExplainTable, Query, ShowColumns, ShowFunctions, ShowTables};
    match statement {
        Statement::Explain(explain) => check_statement(&explain.statement),
        Statement::Statement(inner)
            if matches!(
                **inner,
                Query(_) | ExplainTable { .. } | ShowTables { .. } | ShowColumns { .. } | ShowFunctions { .. }
            ) =>
        {
            Ok(())
        }
        _ => Err(read_only()),
    }
}

pub fn check_plan(plan: &LogicalPlan) -> Result<()> {
    let queries = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    queries.verify_plan(plan).map_err(|_| read_only())?;
    let check = |expression: &Expr| {
        if let Expr::ScalarFunction(call) = expression {
            check_call(call).map_err(to_datafusion)?;
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|expression| expression.apply(check)))
        .map_err(from_datafusion)?;
    Ok(())
}

fn check_call(call: &ScalarFunction) -> Result<()> {
    let name = call.name();
    if is_repeat(call) && call.args.iter().any(contains_repeat) {
        return Err(Error::input(format!("on this server, {name}() cannot be nested")));
    }
    let counts = if REPEATERS.contains(&name) {
        call.args.get(1..2).unwrap_or_default()
    } else if SERIES.contains(&name) {
        &call.args
    } else {
        return Ok(());
    };
    if !counts.iter().all(is_small_literal) {
        return Err(Error::input(format!("on this server, {name}() takes only written numbers up to {MAX_COUNT}")));
    }
    Ok(())
}

/// Whether a call multiplies the size of its argument, so that nested calls would grow it exponentially.
fn is_repeat(call: &ScalarFunction) -> bool {
    matches!(call.name(), "repeat" | "array_repeat")
}

fn contains_repeat(expression: &Expr) -> bool {
    expression.exists(|part| Ok(matches!(part, Expr::ScalarFunction(call) if is_repeat(call)))).unwrap_or(true)
}

fn is_small_literal(count: &Expr) -> bool {
    let Some(value) = count.as_literal() else { return false };
    let number = value.cast_to(&DataType::Int64).and_then(i64::try_from);
    number.is_ok_and(|number| (-MAX_COUNT..=MAX_COUNT).contains(&number))
}
