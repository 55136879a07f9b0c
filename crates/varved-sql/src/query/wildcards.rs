//! Keeps Hudi's meta columns out of `*`.
//!
//! A table has a meta column only in a statement that names the column, but then has it throughout the statement. So
//! `SELECT * FROM t WHERE _hoodie_commit_time > …` would show that column unless it were hidden again.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Ident, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, TableFactor, VisitorMut,
};
use varved_core::schema::{CHANGE_COLUMN, META_COLUMNS};
use varved_core::{Error, Result};

use super::project;
use super::syntax::{Statement, folded, last_part, selection_in, visit};

/// Adds `EXCLUDE` to each `*` that stands for one table, which is the only place where DataFusion allows it. Returns
/// the meta columns that no `SELECT` list names.
pub fn hide_from_wildcards(
    statement: &mut Statement,
    meta: &BTreeSet<String>,
    is_stored: impl Fn(&str) -> bool,
) -> BTreeSet<String> {
    let mut hider = Hider { meta, is_stored, unselected: meta.clone(), depth: 0 };
    if !meta.is_empty() {
        // This visitor never fails.
        let _ = visit(statement, &mut hider);
    }
    hider.unselected
}

/// Drops the meta columns that a `*` over several tables has brought into the result.
pub fn hide_from_result(plan: LogicalPlan, unselected: &BTreeSet<String>) -> Result<LogicalPlan> {
    let mut shown = plan.schema().columns();
    let is_pull = shown.iter().any(|column| column.name == CHANGE_COLUMN);
    shown.retain(|column| !unselected.contains(&column.name) || (is_pull && column.name == META_COLUMNS[0]));
    if shown.len() == plan.schema().fields().len() {
        return Ok(plan);
    }
    project(plan, shown.into_iter().map(Expr::Column))
}

/// A table of the warehouse in a `FROM` clause.
struct StoredTable {
    name: String,
    /// The name by which the rest of the `SELECT` knows the table.
    alias: String,
}

struct Hider<'a, F> {
    meta: &'a BTreeSet<String>,
    is_stored: F,
    unselected: BTreeSet<String>,
    /// How deeply the current query is nested, counting a `WITH` as a level. Above 1, an outer query may name a meta
    /// column that this one must pass on.
    depth: usize,
}

impl<F: Fn(&str) -> bool> Hider<'_, F> {
    fn stored_table(&self, factor: &TableFactor) -> Option<StoredTable> {
        let TableFactor::Table { name, alias, .. } = factor else { return None };
        let name = last_part(name);
        if !(self.is_stored)(&name) {
            return None;
        }
        let alias = alias.as_ref().map_or_else(|| name.clone(), |alias| folded(&alias.name));
        Some(StoredTable { name, alias })
    }
}

impl<F: Fn(&str) -> bool> VisitorMut for Hider<'_, F> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.depth += 1 + usize::from(query.with.is_some());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.depth -= 1 + usize::from(query.with.is_some());
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let text = select.to_string().to_lowercase();
        self.unselected
            .retain(|name| select.projection.iter().all(|item| !item.to_string().to_lowercase().contains(name)));
        let factors = select
            .from
            .iter()
            .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)));
        let tables: Vec<Option<StoredTable>> = factors.map(|factor| self.stored_table(factor)).collect();
        for item in &mut select.projection {
            let (table, options) = match item {
                SelectItem::Wildcard(options) if tables.len() == 1 => (tables[0].as_ref(), options),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    (tables.iter().flatten().find(|table| table.alias == last_part(name)), options)
                }
                _ => continue,
            };
            let Some(table) = table else { continue };
            if options.opt_exclude.is_some() || options.opt_except.is_some() {
                continue;
            }
            // The commit time is one of the ordinary columns of `changes(…)`.
            let is_own = |name: &str| selection_in(&table.name).1.is_pull && name == META_COLUMNS[0];
            let hidden = self.meta.iter().filter(|name| (self.depth == 1 || text.contains(*name)) && !is_own(name));
            options.opt_exclude =
                Some(ExcludeSelectItem::Multiple(hidden.map(|name| Ident::new(name).into()).collect()));
        }
        ControlFlow::Continue(())
    }
}
