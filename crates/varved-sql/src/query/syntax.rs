//! What we add to DataFusion's SQL: table functions, Hudi's settings, `?` parameters, and literals that lose nothing.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

pub use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, DataType, ExactNumberInfo, Expr, FunctionArg, FunctionArgExpr, Ident, JoinConstraint, JoinOperator, Select,
    SelectItem, Set, TableAlias, TableFactor, TypedString, Value, ValueWithSpan, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::tokenizer::Location;
use varved_core::schema::META_COLUMNS;
use varved_core::schema::decimal::MAX_PRECISION;
use varved_core::{Error, Instant, Result};
use varved_table::read::{Selection, View};

use super::limits::parse;

/// The value of a `SET hoodie.<table>.consume.…`.
pub enum Setting {
    Incremental(bool),
    Start(Instant),
    End(Option<Instant>),
}

pub fn is_query(statement: &Statement) -> bool {
    matches!(statement, Statement::Statement(inner) if matches!(**inner, ast::Statement::Query(_)))
}

/// A name as SQL reads it: in lower case, unless it is quoted.
pub fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// A table's name without its catalog and schema.
pub fn last_part(name: &ast::ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(folded).unwrap_or_default()
}

/// The text of a name, a string or a number.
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
    // A table's name may have dots too.
    let (table, name) = rest.rsplit_once(".consume.").or(rest.split_once('.')).unwrap_or((rest, ""));
    let value = values.first().and_then(word).unwrap_or_default();
    let setting = match (name, value.to_lowercase().as_str()) {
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
                "write read_optimized(table), as_of(table, 'instant') or changes(table, 'since' [, 'until']), without parameters",
            ));
        }
    })
}

/// The reverse of [`name_for`]: the table that a name stands for, and which of its rows.
pub fn selection_in(name: &str) -> (&str, Selection) {
    let at = Instant::from_digits;
    let selected = || {
        if let Some(table) = name.strip_suffix(" read optimized") {
            return Some((table, Selection { view: View::ReadOptimized, ..Selection::default() }));
        }
        if let Some((table, range)) = name.rsplit_once(" changes after ") {
            return Some(match range.split_once(" until ") {
                Some((since, until)) => (table, Selection::pull(at(since)?, Some(at(until)?))),
                None => (table, Selection::pull(at(range)?, None)),
            });
        }
        let (table, until) = name.rsplit_once(" as of ")?;
        Some((table, Selection { until: Some(at(until)?), ..Selection::default() }))
    };
    selected().unwrap_or((name, Selection::default()))
}

/// The table and the view that a name such as `orders_ro` stands for, as Hudi names them in Hive.
pub fn view_in(name: &str) -> Option<(&str, View)> {
    let views = [("_ro", View::ReadOptimized), ("_rt", View::Snapshot)];
    views.into_iter().find_map(|(suffix, view)| Some((name.strip_suffix(suffix)?, view)))
}

/// Walks the syntax tree, also through DataFusion's own `EXPLAIN` and `COPY`.
pub fn visit(statement: &mut Statement, visitor: &mut impl VisitorMut<Break = Error>) -> Result<()> {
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
    // DataFusion's own `SHOW TABLES` would list its system tables too.
    if matches!(statement, Statement::Statement(inner) if inner.to_string() == "SHOW TABLES") {
        let own =
            "SELECT table_name, table_type FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1";
        *statement = parse(own)?.remove(0);
    }
    let mut adapter = Adapter::default();
    visit(statement, &mut adapter)?;
    if !adapter.placeholders.is_empty() {
        // The tree is not walked in the order of the text, so a `?` can be numbered only once all are known.
        adapter.is_second_pass = true;
        visit(statement, &mut adapter)?;
    }
    Ok(adapter.meta)
}

/// The names that DataFusion lists among a statement's tables although they need not exist: the table functions that
/// the statement calls, and the table or view that it creates.
pub fn optional_names(statement: &mut Statement) -> Result<BTreeSet<String>> {
    let mut names = OptionalNames::default();
    if let Statement::CreateExternalTable(create) = statement {
        names.0.insert(last_part(&create.name));
    }
    visit(statement, &mut names)?;
    Ok(names.0)
}

#[derive(Default)]
struct OptionalNames(BTreeSet<String>);

impl VisitorMut for OptionalNames {
    type Break = Error;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Error> {
        if let ast::Statement::CreateTable(ast::CreateTable { name, .. })
        | ast::Statement::CreateView(ast::CreateView { name, .. }) = statement
        {
            self.0.insert(last_part(name));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        if let TableFactor::Table { name, args: Some(_), .. } = factor {
            self.0.insert(last_part(name));
        }
        ControlFlow::Continue(())
    }
}

/// SQL reads a number with a point as a double. This makes a decimal of one that has more digits than a double holds.
fn as_decimal(text: &str) -> Option<Expr> {
    let (whole, fraction) = text.split_once('.')?;
    let precision = whole.len() + fraction.len();
    let fits_double = text.trim_matches(['0', '.']).replace('.', "").len() <= f64::DIGITS as usize;
    if text.contains(['e', 'E']) || fits_double || precision > MAX_PRECISION.into() {
        return None;
    }
    let data_type = DataType::Decimal(ExactNumberInfo::PrecisionAndScale(precision as u64, fraction.len() as i64));
    let value = Value::SingleQuotedString(text.into()).into();
    Some(Expr::TypedString(TypedString { data_type, value, uses_odbc_syntax: false }))
}

#[derive(Default)]
struct Adapter {
    meta: BTreeSet<String>,
    /// Where each `?` is in the text.
    placeholders: BTreeSet<Location>,
    is_second_pass: bool,
}

impl VisitorMut for Adapter {
    type Break = Error;

    fn pre_visit_ident(&mut self, name: &mut Ident) -> ControlFlow<Error> {
        let name = folded(name);
        if META_COLUMNS.contains(&name.as_str()) {
            self.meta.insert(name);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<Error> {
        match expression {
            Expr::Cast { data_type, .. } | Expr::TypedString(TypedString { data_type, .. }) => {
                if let DataType::Timestamp(precision, _) = data_type {
                    // The default is nanoseconds, which end in the year 2262.
                    precision.get_or_insert(6);
                }
            }
            Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) => {
                if let Some(exact) = as_decimal(digits) {
                    *expression = exact
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    /// Rejects a RIGHT or FULL JOIN whose shared column is used. DataFusion would take that column from the left side,
    /// where it may be null.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let is_named = |name: &str| {
            ast::visit_expressions(&*select, |part| match part {
                Expr::Identifier(found) if found.value.eq_ignore_ascii_case(name) => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            })
            .is_break()
        };
        let has_wildcard = select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
        for join in select.from.iter().flat_map(|from| &from.joins) {
            let (JoinOperator::Right(constraint)
            | JoinOperator::RightOuter(constraint)
            | JoinOperator::FullOuter(constraint)) = &join.join_operator
            else {
                continue;
            };
            let is_wrong = match constraint {
                JoinConstraint::Using(names) => {
                    has_wildcard || names.iter().any(|name| is_named(name.to_string().trim_matches('"')))
                }
                constraint => *constraint == JoinConstraint::Natural,
            };
            if is_wrong {
                return ControlFlow::Break(Error::input(
                    "a RIGHT or FULL JOIN cannot merge its shared column; select coalesce(a.id, b.id) in its place",
                ));
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_value(&mut self, value: &mut ValueWithSpan) -> ControlFlow<Error> {
        if let Value::Placeholder(placeholder) = &mut value.value
            && placeholder == "?"
        {
            self.placeholders.insert(value.span.start);
            if self.is_second_pass {
                *placeholder = format!("${}", self.placeholders.range(..=value.span.start).count());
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
