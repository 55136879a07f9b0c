//! A derived table's query, planned on its sources' newest commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Column as SqlColumn;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, TableScan};
use varved_core::config::Settings;
use varved_core::key::KeyCodec;
use varved_core::schema::{Column, Kind, Schema, stored_name};
use varved_core::{Error, Result};
use varved_table::ledger::Derivation;
use varved_table::read::{Scan, Selection};
use xxhash_rust::xxh3::xxh3_64;

use super::check::unsupported;
use super::key::{self, Columns};
use crate::query::{
    Access, Engine, Provider, Session, Statement, columns_of, from_datafusion, in_sql, project, to_datafusion,
};

/// Scans by the names of their tables.
pub type Scans = BTreeMap<String, Scan>;

pub struct Plan {
    pub session: Session,
    query: LogicalPlan,
    pub sources: Scans,
    /// The columns and the key of the query's rows.
    pub schema: Arc<Schema>,
    pub derivation: Derivation,
}

pub fn provider_of(scan: &TableScan) -> Option<Provider> {
    source_as_provider(&scan.source).ok()?.downcast_ref::<Provider>().cloned()
}

/// The same plan, reading these scans in place of its own.
pub fn with_scans(plan: LogicalPlan, scans: &Scans) -> Result<LogicalPlan> {
    let fix = |node: LogicalPlan| {
        let LogicalPlan::TableScan(mut scan) = node else { return Ok(Transformed::no(node)) };
        if let Some(table) = provider_of(&scan)
            && let Some(fixed) = scans.get(&table.name)
        {
            scan.source = provider_as_source(Arc::new(table.fixed_at(fixed.clone())));
        }
        Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
    };
    Ok(plan.transform_up_with_subqueries(fix).map_err(from_datafusion)?.data)
}

pub fn column_named(name: &str) -> Expr {
    Expr::Column(SqlColumn::new_unqualified(name))
}

impl Plan {
    pub async fn new(
        engine: Arc<Engine>,
        statement: Statement,
        settings: &Settings,
        stored_key: &[String],
    ) -> Result<Self> {
        let mut session = Session::new(&engine, Access::Derived)?;
        let query = session.plan(statement).await?.ok_or_else(|| Error::internal("a query has no plan"))?;
        let sources = sources_of(&query)?;
        let shapes: Vec<_> = sources.values().map(|scan| (&scan.state.id, &scan.state.schema)).collect();
        let derivation = Derivation {
            fingerprint: xxh3_64(serde_json::json!([settings.sql, shapes]).to_string().as_bytes()),
            sources: sources.iter().map(|(name, scan)| (name.clone(), scan.state.last_commit)).collect(),
        };
        let mut plan =
            Self { session, query: with_scans(query, &sources)?, sources, schema: Arc::default(), derivation };
        let mut schema = plan.result_columns()?;
        schema.key = choose_key(&plan.optimized(&plan.query)?, &schema, &settings.key, stored_key)?;
        // Fails if a record key cannot be made of those columns.
        KeyCodec::new(&schema)?;
        plan.schema = Arc::new(schema);
        Ok(plan)
    }

    /// The columns of the query's result, as yet without a key.
    fn result_columns(&self) -> Result<Schema> {
        let result = self.query.schema();
        let mut schema = Schema::default();
        for (column, field) in columns_of(result.as_arrow())?.into_iter().zip(result.fields()) {
            let name = stored_name(field.name());
            if matches!(field.data_type(), DataType::Duration(_) | DataType::Interval(_)) {
                return Err(unsupported(format!(
                    "a table cannot hold the span `{name}`; select extract(epoch FROM …) of it"
                )));
            }
            if schema.find(&name).is_ok() {
                return Err(unsupported(format!("it has two columns named `{name}`; rename one with AS")));
            }
            schema.columns.push(Column::new(name, column.kind));
        }
        Ok(schema)
    }

    /// The optimized plan, which has joins in place of subqueries, and equalities drawn out of the joins' conditions.
    pub fn optimized(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let state = self.session.state();
        // The plan is optimized again when it runs, and the names that this rule makes up would then clash.
        let rules = state
            .optimizers()
            .iter()
            .filter(|rule| rule.name() != "common_sub_expression_eliminate")
            .cloned()
            .collect();
        SessionStateBuilder::new_from_existing(state)
            .with_optimizer_rules(rules)
            .build()
            .optimize(plan)
            .map_err(from_datafusion)
    }

    /// A table's columns, less those that the query no longer has in that type or a wider one.
    pub fn kept_of(&self, table: &Schema) -> Result<Schema> {
        let alone = |column: &Column| Schema::new(vec![column.clone()], Vec::new());
        let mut kept = table.clone();
        kept.columns.retain(|old| {
            let new = self.schema.index_of(&old.name).map(|at| &self.schema.columns[at]);
            new.is_some_and(|new| {
                alone(old).grown_to(&alone(new), false).is_ok_and(|both| both.columns[0].kind == new.kind)
            })
        });
        match table.key.iter().find(|name| kept.index_of(name).is_none()) {
            Some(name) => {
                Err(unsupported(format!("it changes the type of the key's `{name}`; give the table a new `name`")))
            }
            None => Ok(kept),
        }
    }

    /// The query's rows in a table's columns.
    pub fn shaped(&self, table: &Schema) -> Result<LogicalPlan> {
        let schema = self.query.schema();
        let selected = schema.columns();
        let mut values = Vec::new();
        for column in &table.columns {
            let Some(at) = self.schema.index_of(&column.name) else {
                return Err(Error::conflict("the table's columns were changed"));
            };
            let value = Expr::Column(selected[at].clone()).cast_to(&in_sql(&column.kind), schema);
            values.push(value.map_err(from_datafusion)?.alias(&column.name));
        }
        project(self.query.clone(), values)
    }
}

/// The key of a derived table: the one that it has stored, or else the configured one, or else the least that can be
/// proved. An empty key is one that is not set.
fn choose_key(query: &LogicalPlan, schema: &Schema, configured: &[String], stored: &[String]) -> Result<Vec<String>> {
    let proved = proved_key(query, schema);
    let advice = match &proved {
        Some(key) => format!("set `key = {key:?}`"),
        None => "select the key of each table that it reads, or set `key` if you are sure of one".into(),
    };
    let positions = |key: &[String]| -> Option<Columns> {
        key.iter().map(|name| schema.index_of(&schema.find(name).ok()?.name)).collect()
    };
    // Where no key can be proved, the user's word is taken. Each round checks it.
    let is_valid = |key: &[String]| positions(key).is_some_and(|key| proved.is_none() || key::is_key(query, &key));

    let is_reconfigured = !configured.is_empty() && positions(configured) != positions(stored);
    if !stored.is_empty() && (!is_valid(stored) || is_reconfigured) {
        let stored = stored.join(", ");
        return Err(unsupported(format!(
            "it needs another key than the table's ({stored}); give the table a new `name`"
        )));
    }
    let given = if stored.is_empty() { configured } else { stored };
    let key: Vec<String> = if given.is_empty() {
        proved.clone().ok_or_else(|| unsupported(format!("no columns are sure to tell its rows apart; {advice}")))?
    } else {
        given.iter().map(|name| Ok(schema.find(name)?.name.clone())).collect::<Result<_>>()?
    };
    if !is_valid(&key) {
        return Err(unsupported(format!("two of its rows may have the same key ({}); {advice}", key.join(", "))));
    }
    Ok(key)
}

/// The least key that can be proved. Nested columns and bytes are a last resort, since a record key has no spelling
/// for a null in them.
fn proved_key(query: &LogicalPlan, schema: &Schema) -> Option<Vec<String>> {
    let all = 0..schema.columns.len();
    let is_preferred = |at: &usize| !schema.columns[*at].kind.is_nested() && schema.columns[*at].kind != Kind::Bytes;
    let key = key::least_key(query, all.clone().filter(is_preferred).collect())
        .or_else(|| key::least_key(query, all.collect()))?;
    Some(key.into_iter().map(|at| schema.columns[at].name.clone()).collect())
}

/// The scans that a query reads. Each must be the plain snapshot of one of our tables.
pub fn sources_of(query: &LogicalPlan) -> Result<Scans> {
    let mut sources = Scans::new();
    let note_source = |node: &LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = node {
            let Some(table) = provider_of(scan).filter(|table| table.scan.selection == Selection::default()) else {
                let reason = format!("`{}` is no table whose changes can be followed", scan.table_name);
                return Err(to_datafusion(unsupported(reason)));
            };
            sources.insert(table.name, table.scan);
        }
        Ok(TreeNodeRecursion::Continue)
    };
    query.apply_with_subqueries(note_source).map_err(from_datafusion)?;
    Ok(sources)
}
