//! SQL over a warehouse's tables, on DataFusion.
//!
//! A `session` takes each statement through these steps: `syntax` adapts it, `catalog` finds its tables, `provider`
//! scans them with the predicate that `pushdown` makes of the filters, and `results` converts the answer to our types.
//! `limits`, `remote`, `sizes` and `copies` reject what would exhaust the process. All sessions share one `engine`.

mod catalog;
mod copies;
mod engine;
mod errors;
mod expression;
mod json;
mod limits;
mod pool;
mod provider;
mod pushdown;
mod remote;
mod results;
mod session;
mod sizes;
mod syntax;
mod times;
mod wildcards;

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use varved_core::Result;

pub(crate) use catalog::{CATALOG, SCHEMA};
pub use engine::{Engine, Priority};
pub(crate) use errors::{failure_on_a_row, from_datafusion, to_datafusion};
pub use expression::evaluate;
pub(crate) use limits::MAX_JOINED_TABLES;
pub use limits::parse;
pub(crate) use provider::Provider;
pub(crate) use pushdown::Among;
pub(crate) use results::{columns_of, in_sql, sql_schema, stored_batch};
pub use session::{Access, Session};
pub(crate) use syntax::view_in;
pub use syntax::{Statement, is_query};

/// The rows of a plan, with these expressions as their columns.
pub(crate) fn project(plan: LogicalPlan, columns: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(plan).project(columns).and_then(LogicalPlanBuilder::build).map_err(from_datafusion)
}
