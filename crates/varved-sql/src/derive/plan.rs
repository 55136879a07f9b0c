//! A derived table's query, planned on its sources' newest commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Column as SqlColumn;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, TableScan};
use varved_core::config::Settings;
use varved_core::schema::{Column, Kind, Schema, stored_name};
use varved_core::{Error, Result};
use varved_table::ledger::Derivation;
use varved_table::read::{Scan, Selection};
use xxhash_rust::xxh3::xxh3_64;

use super::check::refusal;
use super::key::{self, Columns};
use crate::query::{Access, Engine, Provider, Session, Statement, columns_of, from_datafusion, in_sql, to_datafusion};

/// By their tables' names.
pub type Scans = BTreeMap<String, Scan>;

pub struct Plan {
    pub session: Session,
    query: LogicalPlan,
    pub sources: Scans,
    /// Of the query's rows.
    pub schema: Arc<Schema>,
    pub derivation: Derivation,
}

pub fn provider_of(scan: &TableScan) -> Option<Provider> {
    source_as_provider(&scan.source).ok()?.downcast_ref::<Provider>().cloned()
}

/// The same plan on these scans.
pub fn reading(plan: LogicalPlan, scans: &Scans) -> Result<LogicalPlan> {
    let fix = |node: LogicalPlan| {
        let LogicalPlan::TableScan(mut scan) = node else { return Ok(Transformed::no(node)) };
        if let Some(fixed) = provider_of(&scan).and_then(|table| Some(table.fixed_at(scans.get(&table.name)?.clone())))
        {
            scan.source = provider_as_source(Arc::new(fixed));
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
        let mut plan = Self { session, query: reading(query, &sources)?, sources, schema: Arc::default(), derivation };
        plan.schema = Arc::new(plan.keyed(&settings.key, stored_key)?);
        Ok(plan)
    }

    fn keyed(&self, key: &[String], stored_key: &[String]) -> Result<Schema> {
        let mut schema = Schema::default();
        for (column, field) in columns_of(self.query.schema().as_arrow())?.into_iter().zip(self.query.schema().fields())
        {
            let name = stored_name(field.name());
            if matches!(field.data_type(), DataType::Duration(_) | DataType::Interval(_)) {
                return Err(refusal(format!(
                    "a table cannot hold the span `{name}`; select extract(epoch FROM …) of it"
                )));
            }
            if schema.find(&name).is_ok() {
                return Err(refusal(format!("it has two columns named `{name}`; rename one with AS")));
            }
            schema.columns.push(Column::new(name, column.kind));
        }
        // Neither has a spelling for a null key.
        let may_be_key = |at: &usize| !schema.columns[*at].kind.is_nested() && schema.columns[*at].kind != Kind::Bytes;
        let names = |places: Columns| places.into_iter().map(|at| schema.columns[at].name.clone()).collect::<Vec<_>>();
        let optimized = self.optimized(&self.query)?;
        let least = key::least_key(&optimized, (0..schema.columns.len()).filter(may_be_key).collect())
            .or_else(|| key::least_key(&optimized, (0..schema.columns.len()).collect()))
            .map(names);
        let advice = least
            .as_ref()
            .map_or("select the key of each table that it reads, or set `key` if you are sure of one".into(), |key| {
                format!("set `key = {key:?}`")
            });

        let places = |key: &[String]| {
            key.iter().map(|name| schema.index_of(&schema.find(name).ok()?.name)).collect::<Option<Columns>>()
        };
        // Where no key can be proved, the user's word is taken. Each round checks it.
        let serves =
            |key: &[String]| places(key).is_some_and(|places| least.is_none() || key::is_key(&optimized, &places));
        let is_same = |key: &[String]| key.is_empty() || places(key) == places(stored_key);
        let stays = stored_key.is_empty() || (serves(stored_key) && is_same(key));
        if !stays {
            return Err(refusal(format!(
                "it needs another key than the table's ({}); give the table a new `name`",
                stored_key.join(", ")
            )));
        }
        let key: Vec<String> = match if stored_key.is_empty() { key } else { stored_key } {
            [] => {
                least.clone().ok_or_else(|| refusal(format!("no columns are sure to tell its rows apart; {advice}")))?
            }
            key => key.iter().map(|name| Ok(schema.find(name)?.name.clone())).collect::<Result<_>>()?,
        };
        if !serves(&key) {
            return Err(refusal(format!("two of its rows may have the same key ({}); {advice}", key.join(", "))));
        }
        let schema = Schema { key, ..schema };
        varved_core::key::KeyCodec::new(&schema).map(|_| schema)
    }

    /// With joins in place of subqueries, and equalities drawn out of their conditions.
    pub fn optimized(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        let state = self.session.state();
        // It is optimized again when it runs, and the names that this rule makes up would then clash.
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
                Err(refusal(format!("it changes the type of the key's `{name}`; give the table a new `name`")))
            }
            None => Ok(kept),
        }
    }

    /// The query's rows in a table's columns.
    pub fn shaped(&self, table: &Schema) -> Result<LogicalPlan> {
        let (schema, selected) = (self.query.schema(), self.query.schema().columns());
        let value = |column: &Column| {
            let at = self
                .schema
                .index_of(&column.name)
                .ok_or_else(|| Error::conflict("the table's columns were changed"))?;
            Ok(Expr::Column(selected[at].clone())
                .cast_to(&in_sql(&column.kind), schema)
                .map_err(from_datafusion)?
                .alias(&column.name))
        };
        let values: Vec<Expr> = table.columns.iter().map(value).collect::<Result<_>>()?;
        LogicalPlanBuilder::from(self.query.clone())
            .project(values)
            .map_err(from_datafusion)?
            .build()
            .map_err(from_datafusion)
    }
}

pub fn sources_of(query: &LogicalPlan) -> Result<Scans> {
    let mut sources = Scans::new();
    query
        .apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                let Some(table) = provider_of(scan).filter(|table| table.scan.selection == Selection::default()) else {
                    return Err(to_datafusion(refusal(format!(
                        "`{}` is no table whose changes can be followed",
                        scan.table_name
                    ))));
                };
                sources.insert(table.name, table.scan);
            }
            Ok(TreeNodeRecursion::Continue)
        })
        .map_err(from_datafusion)?;
    Ok(sources)
}
