//! What a remote caller may ask. Apart from these checks, its session has no store to reach a file through.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::SQLOptions;
use datafusion::sql::sqlparser::ast;
use varved_core::{Error, Result};

use super::{Statement, from_datafusion, to_datafusion};

/// These make a value of any size from a few bytes. Here they are refused before the query runs; `sizes` limits the rest.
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
    let is_small = |count: &Expr| {
        let number = count.as_literal().and_then(|value| value.cast_to(&arrow::datatypes::DataType::Int64).ok());
        number
            .and_then(|number| i64::try_from(number).ok())
            .is_some_and(|number| (-MAX_COUNT..=MAX_COUNT).contains(&number))
    };
    let is_repeater = |part: &Expr| {
        Ok(matches!(part, Expr::ScalarFunction(call) if ["repeat", "array_repeat"].contains(&call.name())))
    };
    let check = |expression: &Expr| match expression {
        Expr::ScalarFunction(call)
            if is_repeater(expression)? && call.args.iter().any(|inner| inner.exists(is_repeater).unwrap_or(true)) =>
        {
            Err(to_datafusion(Error::input(format!("on this server, {}() cannot be nested", call.name()))))
        }
        Expr::ScalarFunction(call) if REPEATERS.iter().chain(&SERIES).any(|name| *name == call.name()) => {
            let counts = if REPEATERS.contains(&call.name()) { call.args.get(1..2) } else { call.args.get(..) };
            match counts.unwrap_or_default().iter().all(is_small) {
                true => Ok(TreeNodeRecursion::Continue),
                false => Err(to_datafusion(Error::input(format!(
                    "on this server, {}() takes only written numbers up to {MAX_COUNT}",
                    call.name()
                )))),
            }
        }
        _ => Ok(TreeNodeRecursion::Continue),
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|expression| expression.apply(check)))
        .map_err(from_datafusion)?;
    Ok(())
}
