//! Keeps meta columns out of `*`. A table has one only in a statement that names it, and then everywhere in it.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Ident, ObjectName, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, TableFactor,
    VisitorMut,
};
use varved_core::schema::{CHANGE_COLUMN, META_COLUMNS};
use varved_core::{Error, Result};

use super::from_datafusion;
use super::syntax::{Statement, folded, selection_in, visit};

/// DataFusion allows this only where the `*` is one table's. Returns the meta columns that no `SELECT` list names.
pub fn hide_from_wildcards(
    statement: &mut Statement,
    meta: &BTreeSet<String>,
    is_stored: impl Fn(&str) -> bool,
) -> BTreeSet<String> {
    let mut hider = Hider { meta, is_stored, unselected: meta.clone(), depth: 0 };
    if !meta.is_empty() {
        // It never breaks.
        let _ = visit(statement, &mut hider);
    }
    hider.unselected
}

/// For a `*` over several tables.
pub fn hide_from_result(plan: LogicalPlan, unselected: &BTreeSet<String>) -> Result<LogicalPlan> {
    let (mut shown, all) = (plan.schema().columns(), plan.schema().fields().len());
    let is_pull = shown.iter().any(|column| column.name == CHANGE_COLUMN);
    shown.retain(|column| !unselected.contains(&column.name) || (is_pull && column.name == META_COLUMNS[0]));
    if shown.len() == all {
        Ok(plan)
    } else {
        Ok(LogicalPlanBuilder::from(plan)
            .project(shown.into_iter().map(Expr::Column))
            .map_err(from_datafusion)?
            .build()
            .map_err(from_datafusion)?)
    }
}

struct Hider<'a, F> {
    meta: &'a BTreeSet<String>,
    is_stored: F,
    unselected: BTreeSet<String>,
    /// Above 1, or beside a `WITH`, an outer query may name what this one must pass on.
    depth: usize,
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
        let last = |name: &ObjectName| name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default();
        let text = select.to_string().to_lowercase();
        self.unselected
            .retain(|name| select.projection.iter().all(|item| !item.to_string().to_lowercase().contains(name)));
        let factors = select
            .from
            .iter()
            .flat_map(|from| [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation)));
        let tables: Vec<Option<(String, String)>> = factors
            .map(|factor| match factor {
                TableFactor::Table { name, alias, .. } if (self.is_stored)(&last(name)) => {
                    Some((alias.as_ref().map_or_else(|| last(name), |alias| folded(&alias.name)), last(name)))
                }
                _ => None,
            })
            .collect();
        for item in &mut select.projection {
            let (table, options) = match item {
                SelectItem::Wildcard(options) if tables.len() == 1 => (tables[0].as_ref(), options),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    (tables.iter().flatten().find(|(alias, _)| *alias == last(name)), options)
                }
                _ => continue,
            };
            let Some((_, table)) = table.filter(|_| options.opt_exclude.is_none() && options.opt_except.is_none())
            else {
                continue;
            };
            let is_own = |name: &str| selection_in(table).1.is_pull && name == META_COLUMNS[0];
            let hidden = self.meta.iter().filter(|name| (self.depth == 1 || text.contains(*name)) && !is_own(name));
            options.opt_exclude =
                Some(ExcludeSelectItem::Multiple(hidden.map(|name| Ident::new(name).into()).collect()));
        }
        ControlFlow::Continue(())
    }
}
