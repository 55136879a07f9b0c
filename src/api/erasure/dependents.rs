//! The derived tables that may have copied erased rows.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use varved_core::config::is_plain_name;
use varved_sql::derive::Derived;
use varved_sql::query::{Engine, Priority};
use varved_table::maintain::erase;
use varved_table::storage::Storage;
use varved_table::write::Writer;
use varved_table::{table, with_retries};

use crate::Result;

/// The derived tables in a table's warehouse that read it, directly or through other derived tables.
#[derive(Default)]
pub struct Dependents {
    warehouse: Option<Storage>,
    /// The names by which queries refer to the table: that of its folder, and those from before a rename.
    source_names: Vec<String>,
    pub tables: Vec<Dependent>,
}

pub struct Dependent {
    pub derived: Derived,
    pub table: table::Table,
}

impl Dependents {
    pub async fn of(folder: &Storage, table: &table::Table) -> Result<Self> {
        let Ok(warehouse) = folder.parent() else { return Ok(Self::default()) };
        let folders = match warehouse.folders().await {
            // The caller's rights may end at the table's own folder.
            Err(error) if !error.is_transient() => {
                tracing::warn!("cannot look for tables that are derived from this one: {error}");
                Vec::new()
            }
            folders => folders?,
        };
        let mut others = Vec::new();
        for name in folders.into_iter().filter(|name| is_plain_name(name) && name != folder.name()) {
            match table::Table::find(&warehouse.child(&name)?, table.env()).await {
                Ok(Some(other)) => {
                    if let Some(derived) = Derived::from_stored(&other.state().settings)? {
                        others.push(Dependent { derived, table: other });
                    }
                }
                Ok(None) => {}
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => tracing::warn!("cannot tell whether {name} is derived from this table: {error}"),
            }
        }
        let mut tables = Vec::new();
        let mut source_names = vec![folder.name().to_string()];
        let mut places = vec![table.storage().clone()];
        for place in &table.state().former_places {
            places.push(table.storage().elsewhere(place)?);
        }
        for place in places {
            let is_here = place.parent().is_ok_and(|parent| parent.url("").ok() == warehouse.url("").ok());
            source_names.extend(is_here.then(|| place.name().to_string()));
        }
        let mut sources = source_names.clone();
        while let Some(source) = sources.pop() {
            for dependent in others.extract_if(.., |other| other.derived.reads_table(&source)) {
                sources.push(dependent.derived.settings.name.clone());
                tables.push(dependent);
            }
        }
        Ok(Self { warehouse: Some(warehouse), source_names, tables })
    }

    /// Brings each derived table up to date, which also erases its history. Returns the names of those that had copies.
    pub async fn erase_copies(&self, source: &table::Table) -> Result<Vec<String>> {
        let warehouse = match &self.warehouse {
            Some(warehouse) if !self.tables.is_empty() => warehouse.clone(),
            _ => return Ok(Vec::new()),
        };
        let env = source.env();
        let engine = Engine::new(warehouse, env.for_queries(), env.memory.query_bytes(), Priority::Normal)?;
        let mut erased = BTreeSet::new();
        let mut visited = BTreeSet::new();
        let mut sources = VecDeque::from_iter(self.source_names.iter().map(|name| (name.as_str(), source)));
        while let Some((source_name, source)) = sources.pop_front() {
            for Dependent { derived, table } in
                self.tables.iter().filter(|other| other.derived.reads_table(source_name))
            {
                let name = derived.settings.name.as_str();
                let state = table.refresh().await?;
                let has_copies = state.schema.is_defined() && erase::has_copies(&state, &source.state());
                let done = if has_copies {
                    bring_up_to_date(derived, &engine, table).await
                } else {
                    erase::finish_last(table).await
                };
                done.map_err(|error| {
                    error.within(format!("the rows are erased, but not yet from the derived table {name}"))
                })?;
                if has_copies {
                    erased.insert(name.to_string());
                }
                // A table with two sources may be erased twice, and its own dependents must follow each time.
                if visited.insert(name) || has_copies {
                    sources.push_back((name, table));
                }
            }
        }
        Ok(erased.into_iter().collect())
    }
}

async fn bring_up_to_date(derived: &Derived, engine: &Arc<Engine>, table: &table::Table) -> Result<()> {
    let mut writer = Writer::for_batches(table);
    with_retries!(writer, derived.round(engine, &mut writer))
}
