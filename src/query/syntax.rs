//! What we add to DataFusion's SQL: table functions, Hudi's settings, meta columns on request, and `?` parameters.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::parser::DFParser;
pub use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, ExcludeSelectItem, Expr, FunctionArg, FunctionArgExpr, Ident, ObjectName, Select, SelectItem,
    SelectItemQualifiedWildcardKind, Set, TableAlias, TableFactor, Value, ValueWithSpan, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::Location;

use crate::error::{Error, Result};
use crate::hudi::Instant;
use crate::schema::META_COLUMNS;
use crate::table::{Selection, View};

pub enum Setting {
    Incremental(bool),
    Start(Instant),
    End(Option<Instant>),
}

pub fn parse(text: &str) -> Result<Vec<Statement>> {
    Ok(DFParser::parse_sql(text)?.into())
}

pub fn is_query(statement: &Statement) -> bool {
    matches!(statement, Statement::Statement(inner) if matches!(**inner, ast::Statement::Query(_)))
}

fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// A name, a string or a number.
fn word(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Identifier(name) => Some(folded(name)),
        Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) => Some(digits.clone()),
        Expr::Value(value) => value.clone().into_string(),
        _ => None,
    }
}

/// The table and the setting of a `SET hoodie.…`.
pub fn hoodie_setting(statement: &Statement) -> Result<Option<(String, Setting)>> {
    let Statement::Statement(inner) = statement else { return Ok(None) };
    let ast::Statement::Set(Set::SingleAssignment { variable, values, .. }) = &**inner else { return Ok(None) };
    let path: Vec<String> = variable.0.iter().filter_map(|part| part.as_ident()).map(folded).collect();
    let path = path.join(".");
    let Some(rest) = path.strip_prefix("hoodie.") else { return Ok(None) };
    let (table, name) = rest.split_once('.').unwrap_or((rest, ""));
    let value = values.first().and_then(word).unwrap_or_default();
    let setting = match (name.trim_start_matches("consume."), value.to_lowercase().as_str()) {
        ("mode", "incremental") => Setting::Incremental(true),
        ("mode", "latest" | "snapshot") => Setting::Incremental(false),
        ("mode", _) => return Err(Error::input(format!("{path} must be 'INCREMENTAL' or 'LATEST'"))),
        ("start.timestamp", _) => Setting::Start(Instant::or_earliest(&value)?),
        ("end.timestamp", "" | "latest") => Setting::End(None),
        ("end.timestamp", _) => Setting::End(Some(Instant::or_earliest(&value)?)),
        _ => {
            return Err(Error::input(format!(
                "{path} is no setting; there are hoodie.<table>.consume.mode, .start.timestamp and .end.timestamp"
            )));
        }
    };
    Ok(Some((table.into(), setting)))
}

/// DataFusion finds tables before it plans, and only by name. So a table function becomes a name with spaces in it.
fn name_for(function: &str, arguments: &[String]) -> Result<String> {
    Ok(match (function, arguments) {
        ("read_optimized", [table]) => format!("{table} read optimized"),
        ("as_of", [table, until]) => format!("{table} as of {}", Instant::or_earliest(until)?),
        ("changes", [table, since]) => format!("{table} changes after {}", Instant::or_earliest(since)?),
        ("changes", [table, since, until]) => {
            format!("{table} changes after {} until {}", Instant::or_earliest(since)?, Instant::or_earliest(until)?)
        }
        _ => {
            return Err(Error::input(
                "write read_optimized(table), as_of(table, 'instant') or changes(table, 'since' [, 'until'])",
            ));
        }
    })
}

/// The reverse.
pub fn selection_in(name: &str) -> (&str, Selection) {
    let (at, words): (_, Vec<&str>) = (Instant::from_digits, name.split(' ').collect());
    let selected = || {
        Some(match words[1..] {
            ["read", "optimized"] => Selection { view: View::ReadOptimized, ..Selection::default() },
            ["as", "of", until] => Selection { until: Some(at(until)?), ..Selection::default() },
            ["changes", "after", since] => Selection::pull(at(since)?, None),
            ["changes", "after", since, "until", until] => Selection::pull(at(since)?, Some(at(until)?)),
            _ => return None,
        })
    };
    selected().map_or((name, Selection::default()), |selection| (words[0], selection))
}

fn visit(statement: &mut Statement, visitor: &mut impl VisitorMut<Break = Error>) -> Result<()> {
    let flow = match statement {
        Statement::Statement(inner) => inner.visit(visitor),
        Statement::Explain(explain) => return visit(&mut explain.statement, visitor),
        Statement::CopyTo(copy) => match &mut copy.source {
            datafusion::sql::parser::CopyToSource::Query(query) => query.visit(visitor),
            datafusion::sql::parser::CopyToSource::Relation(_) => ControlFlow::Continue(()),
        },
        _ => ControlFlow::Continue(()),
    };
    flow.break_value().map_or(Ok(()), Err)
}

/// Rewrites table functions and `?`, and returns the meta columns that the statement names.
pub fn adapt(statement: &mut Statement) -> Result<BTreeSet<String>> {
    // DataFusion's own would list its system tables too.
    if matches!(statement, Statement::Statement(inner) if inner.to_string() == "SHOW TABLES") {
        let own =
            "SELECT table_name, table_type FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1";
        *statement = parse(own)?.remove(0);
    }
    let mut adapter = Adapter::default();
    visit(statement, &mut adapter)?;
    if !adapter.marks.is_empty() {
        // The tree is not walked in the order of the text.
        adapter.numbers_marks = true;
        visit(statement, &mut adapter)?;
    }
    Ok(adapter.meta)
}

#[derive(Default)]
struct Adapter {
    meta: BTreeSet<String>,
    marks: BTreeSet<Location>,
    numbers_marks: bool,
}

impl VisitorMut for Adapter {
    type Break = Error;

    fn pre_visit_ident(&mut self, name: &mut Ident) -> ControlFlow<Error> {
        self.meta.extend(Some(folded(name)).filter(|name| META_COLUMNS.contains(&name.as_str())));
        ControlFlow::Continue(())
    }

    fn pre_visit_value(&mut self, value: &mut ValueWithSpan) -> ControlFlow<Error> {
        if let Value::Placeholder(mark) = &mut value.value
            && mark == "?"
        {
            self.marks.insert(value.span.start);
            if self.numbers_marks {
                *mark = format!("${}", self.marks.range(..=value.span.start).count());
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, alias, args: given @ Some(_), .. } = factor else {
            return ControlFlow::Continue(());
        };
        let function = name.to_string().to_lowercase();
        let Some(call) = given.take_if(|_| ["read_optimized", "as_of", "changes"].contains(&function.as_str())) else {
            return ControlFlow::Continue(());
        };
        let text = |argument: &FunctionArg| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => word(expression),
            _ => None,
        };
        let arguments: Vec<String> = call.args.iter().map(text).collect::<Option<_>>().unwrap_or_default();
        match name_for(&function, &arguments) {
            Ok(table) => *name = Ident::with_quote('"', table).into(),
            Err(error) => return ControlFlow::Break(error),
        }
        let name = Ident::with_quote('"', &arguments[0]);
        alias.get_or_insert(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        ControlFlow::Continue(())
    }
}

/// Keeps a meta column out of the `*` of a `SELECT` that names it. DataFusion allows this only where the `*` is one table's.
pub fn hide_from_wildcards(statement: &mut Statement, meta: &BTreeSet<String>, is_stored: impl Fn(&str) -> bool) {
    if !meta.is_empty() {
        // It never breaks.
        let _ = visit(statement, &mut Hider { meta, is_stored });
    }
}

struct Hider<'a, F> {
    meta: &'a BTreeSet<String>,
    is_stored: F,
}

impl<F: Fn(&str) -> bool> VisitorMut for Hider<'_, F> {
    type Break = Error;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let last = |name: &ObjectName| name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default();
        let text = select.to_string().to_lowercase();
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
            let hidden = self.meta.iter().filter(|name| text.contains(*name) && !is_own(name));
            options.opt_exclude =
                Some(ExcludeSelectItem::Multiple(hidden.map(|name| Ident::new(name).into()).collect()));
        }
        ControlFlow::Continue(())
    }
}
