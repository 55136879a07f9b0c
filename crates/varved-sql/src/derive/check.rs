//! Rejects the queries that a derived table cannot follow. The check needs only the text, so it can run before the
//! query's tables exist.
//!
//! The rule behind each check: the result must follow from the sources' rows and nothing else, and one changed row
//! must not reach the whole of it.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::Volatility;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast::{
    Distinct, Expr, Function, FunctionArgumentClause, FunctionArguments, GroupByExpr, Ident, Query, Select,
    TableFactor, Visit, Visitor,
};
use varved_core::schema::META_COLUMNS;
use varved_core::{Error, Result};

use crate::query::{self, Statement, from_datafusion};

/// Aggregates whose results follow the order of their rows.
const ORDERED: [&str; 6] = ["array_agg", "string_agg", "listagg", "first_value", "last_value", "nth_value"];
/// The prefixes of aggregates that may give different results for the same rows.
const ARBITRARY: [&str; 3] = ["any_value", "approx_median", "approx_percentile"];

pub fn unsupported(reason: impl std::fmt::Display) -> Error {
    Error::config(format!("its `sql` cannot be kept right: {reason}"))
}

/// Parses and checks a query. Returns it with the names of the tables that it reads.
pub fn parse_checked(sql: &str) -> Result<(Statement, BTreeSet<String>)> {
    let statements = query::parse(sql).map_err(|error| Error::config(format!("its `sql` cannot be read: {error}")))?;
    let query = match &statements[..] {
        [statement @ Statement::Statement(query)] if query::is_query(statement) => query,
        _ => return Err(Error::config("its `sql` must be one SELECT")),
    };
    if let ControlFlow::Break(reason) = query.visit(&mut Check) {
        return Err(unsupported(reason));
    }
    let (tables, _) = resolve_table_references(&statements[0], true).map_err(from_datafusion)?;
    if tables.is_empty() {
        return Err(unsupported("it reads no table"));
    }
    Ok((statements[0].clone(), tables.iter().map(|table| table.table().to_string()).collect()))
}

struct Check;

fn reject_if(condition: bool, reason: &str) -> ControlFlow<String> {
    if condition { ControlFlow::Break(reason.into()) } else { ControlFlow::Continue(()) }
}

const LIMIT: &str = "with LIMIT, which rows stay depends on all the others; put it in the query that reads the table";
const SETS: &str = "ROLLUP, CUBE and GROUPING SETS give rows that no key tells apart; make a table for each grouping";

impl Visitor for Check {
    type Break = String;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<String> {
        reject_if(query.limit_clause.is_some() || query.fetch.is_some(), LIMIT)?;
        reject_if(query.with.as_ref().is_some_and(|with| with.recursive), "WITH RECURSIVE cannot follow changes")
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<String> {
        reject_if(select.top.is_some(), LIMIT)?;
        reject_if(matches!(select.distinct, Some(Distinct::On(_))), "DISTINCT ON may pick any row; use GROUP BY")?;
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = &select.group_by;
        reject_if(!modifiers.is_empty(), SETS)
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<String> {
        match factor {
            TableFactor::Table { name, args: Some(_), .. } => {
                ControlFlow::Break(format!("{name}() is no table whose changes can be followed; name a table"))
            }
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_ident(&mut self, name: &Ident) -> ControlFlow<String> {
        let is_meta = META_COLUMNS.contains(&name.value.to_lowercase().as_str());
        reject_if(is_meta, &format!("`{}` says how a row is stored, which upkeep may change", name.value))
    }

    fn pre_visit_expr(&mut self, expression: &Expr) -> ControlFlow<String> {
        match expression {
            Expr::Function(call) => check_call(call),
            _ => reject_if(matches!(expression, Expr::Rollup(_) | Expr::Cube(_) | Expr::GroupingSets(_)), SETS),
        }
    }
}

fn check_call(call: &Function) -> ControlFlow<String> {
    let name = call.name.to_string().to_lowercase();
    reject_if(
        call.over.is_some(),
        &format!("the window function {name}() makes each row depend on others; use GROUP BY and a join"),
    )?;
    let varies = SessionStateDefaults::default_scalar_functions().iter().any(|function| {
        (function.name() == name || function.aliases().contains(&name))
            && function.signature().volatility != Volatility::Immutable
    });
    reject_if(varies, &format!("{name}() gives another value each time, though no row has changed"))?;
    let is_order = |clause: &FunctionArgumentClause| matches!(clause, FunctionArgumentClause::OrderBy(_));
    let has_order = !call.within_group.is_empty()
        || matches!(&call.args, FunctionArguments::List(list) if list.clauses.iter().any(is_order));
    reject_if(
        ORDERED.contains(&name.as_str()) && !has_order,
        &format!("{name}() depends on the order of its rows; give it an ORDER BY"),
    )?;
    reject_if(
        ARBITRARY.iter().any(|start| name.starts_with(start)),
        &format!("{name}() gives no one result for the same rows"),
    )
}
