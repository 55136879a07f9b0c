//! Derived tables: each is kept equal to a query's result.
//!
//! A round finds the keys that its sources' new commits may have changed (`touched`), runs the query for those keys
//! alone, and commits how the result differs from the stored rows (`diff`), with the sources' commits in the same
//! entry. Nothing is added up from round to round, so no error can pile up, and running the whole query is always right
//! too.

mod check;
mod diff;
mod key;
mod plan;
mod touched;

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::config::{Config, Settings, TableConfig};
use varved_core::{Error, Result};
use varved_table::maintain::erase::erase_copies;
use varved_table::read::{self, Selection, View};
use varved_table::table::state::TableState;
use varved_table::write::Writer;

use crate::query::{Engine, Provider, Statement, view_in};
use diff::{Diff, Sides};
use plan::{Plan, column_named};
use touched::{Touched, can_narrow, narrowed};

/// The definition of a derived table.
#[derive(Clone)]
pub struct Derived {
    pub config: TableConfig,
    pub settings: Settings,
    statement: Statement,
    /// The tables that the query reads, as it names them.
    sources: BTreeSet<String>,
}

/// Which keys an update works out anew.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    TouchedKeys,
    AllKeys,
}

impl Derived {
    /// A config's derived tables, each after those that it reads.
    pub fn all_in(config: &Config) -> Result<Vec<Self>> {
        let mut pending = Vec::new();
        for (table, sql) in config.tables.iter().filter_map(|table| Some((table, table.sql.as_ref()?))) {
            let settings = table.settings("");
            let (statement, sources) = check::parse_checked(sql).map_err(|error| error.in_table(&settings.name))?;
            pending.push(Self { config: table.clone(), settings, statement, sources });
        }
        let mut ordered = Vec::new();
        while let Some(first) = pending.first() {
            let Some(ready) = pending.iter().position(|table| pending.iter().all(|other| !table.reads(other))) else {
                let cycle = "it reads itself, or tables that read each other";
                return Err(check::unsupported(cycle).in_table(&first.settings.name));
            };
            ordered.push(pending.remove(ready));
        }
        Ok(ordered)
    }

    /// The derived table that has stored these settings. `None` if they have no query.
    pub fn from_stored(settings: &Settings) -> Result<Option<Self>> {
        let Some(sql) = &settings.sql else { return Ok(None) };
        let (statement, sources) = check::parse_checked(sql)?;
        Ok(Some(Self { config: TableConfig::default(), settings: settings.clone(), statement, sources }))
    }

    pub fn reads(&self, other: &Self) -> bool {
        self.reads_table(&other.settings.name)
    }

    pub fn reads_table(&self, table: &str) -> bool {
        let is_table = |name: &str| name.to_lowercase() == table.to_lowercase();
        self.sources.iter().any(|name| is_table(name) || snapshot_in(name).is_some_and(is_table))
    }

    /// Plans the query as a round would, if its sources have their columns.
    pub async fn check(&self, engine: &Arc<Engine>, config: &Config) -> Result<()> {
        let stored = self.stored(engine).await?.unwrap_or_default();
        if self.sources_if_ready(engine, config).await?.is_ok() {
            let plan = self.plan(engine, &stored).await?;
            let grown = plan.kept_of(&stored.schema)?.grown_to(&plan.schema, false)?;
            varved_table::write::check_settings(&self.settings, &stored.schema, &grown, &[])?;
        }
        Ok(())
    }

    /// The derived table's own state, if it exists yet.
    pub async fn stored(&self, engine: &Engine) -> Result<Option<Arc<TableState>>> {
        Ok(engine.find(&self.settings.name).await?.map(|(_, table)| table.state()))
    }

    /// The sources' newest states, or the name of one that has had no row yet.
    pub async fn sources_if_ready(
        &self,
        engine: &Engine,
        config: &Config,
    ) -> Result<Result<Vec<Arc<TableState>>, &str>> {
        let mut states = Vec::new();
        for name in &self.sources {
            let mut found = engine.find(name).await?;
            if found.is_none()
                && let Some((table, _)) = view_in(name)
            {
                found = engine.find(table).await?;
            }
            let may_come = config.may_make(name) || snapshot_in(name).is_some_and(|table| config.may_make(table));
            match found.map(|(_, table)| table.state()) {
                Some(state) if state.schema.is_defined() => states.push(state),
                None if !may_come => return Err(engine.no_table(name).await),
                _ => return Ok(Err(name)),
            }
        }
        Ok(Ok(states))
    }

    async fn plan(&self, engine: &Arc<Engine>, stored: &TableState) -> Result<Plan> {
        let statement = self.statement.clone();
        let settings = self.settings.clone();
        let stored_key = stored.schema.key.clone();
        let for_plan = engine.clone();
        engine.run(async move { Plan::new(for_plan, statement, &settings, &stored_key).await }).await
    }

    /// Brings the table up to its sources' newest commits. If a source has had an erasure, the table's own history is
    /// erased too.
    pub async fn round(&self, engine: &Arc<Engine>, writer: &mut Writer) -> Result<()> {
        let plan = self.plan(engine, &*writer.acquire().await?).await?;
        self.catch_up(engine, &plan, writer).await?;
        let sources: Vec<Arc<TableState>> = plan.sources.values().map(|scan| scan.state.clone()).collect();
        erase_copies(writer.table(), &sources).await
    }

    async fn catch_up(&self, engine: &Arc<Engine>, plan: &Plan, writer: &mut Writer) -> Result<()> {
        writer.shrink_to(plan.kept_of(&writer.table().state().schema)?).await?;
        writer.grow_to(&plan.schema, &[]).await?;
        match writer.table().state().source.derived.as_ref() {
            Some(last) if *last == plan.derivation => return Ok(()),
            Some(last) if last.fingerprint == plan.derivation.fingerprint => {
                match self.update(engine, plan, writer, Scope::TouchedKeys).await {
                    Err(error) if !error.is_transient() => {
                        tracing::debug!(table = self.settings.name, "running the whole query: {error}")
                    }
                    done => return done,
                }
            }
            _ => {}
        }
        self.update(engine, plan, writer, Scope::AllKeys).await
    }

    /// Commits the difference between the query and the stored rows. A large one takes a transaction of several
    /// commits.
    async fn update(&self, engine: &Engine, plan: &Plan, writer: &mut Writer, scope: Scope) -> Result<()> {
        let state = writer.acquire().await?;
        let (name, table) = engine.table(&self.settings.name).await?;
        let scan = read::scan(&table, state.clone(), Selection::default()).await?;
        let stored = Provider::new(name, scan, &BTreeSet::new()).into_plan("stored")?;
        let sides = Sides { wanted: plan.shaped(&state.schema)?, stored };
        let sides = match scope {
            Scope::TouchedKeys => narrow(engine, plan, &state, sides).await?,
            Scope::AllKeys => Some(sides),
        };

        let derivation = Some(plan.derivation.clone());
        let Some(sides) = sides else { return writer.derive(&[], state.last_commit, derivation).await.map(drop) };
        let mut diff = Diff::start(&plan.session, sides, state.schema.clone(), state.settings.clone()).await?;
        let env = writer.table().env().clone();
        let mut portion = diff.next_portion(&env.memory).await?;
        if portion.is_last {
            return writer.derive(&portion.changes, state.last_commit, derivation).await.map(drop);
        }

        let mut transaction = writer.begin_transaction(&portion.changes).await?;
        let write_all = async {
            let mut last_commit = state.last_commit;
            while !portion.is_last {
                last_commit = transaction.writer.derive(&portion.changes, last_commit, None).await?;
                // The next portion needs this one's memory.
                drop(portion);
                portion = diff.next_portion(&env.memory).await?;
            }
            transaction.writer.derive(&portion.changes, last_commit, derivation).await.map(drop)
        };
        let written = write_all.await;
        transaction.finish(written).await
    }
}

/// The table whose snapshot view has this name. The changes of no other view can be followed.
fn snapshot_in(name: &str) -> Option<&str> {
    view_in(name).filter(|(_, view)| *view == View::Snapshot).map(|(table, _)| table)
}

/// Narrows both sides down to the keys that may have changed. Returns `None` if there are no such keys.
async fn narrow(engine: &Engine, plan: &Plan, state: &TableState, sides: Sides) -> Result<Option<Sides>> {
    let Sides { wanted, stored } = sides;
    let last = state.source.derived.as_ref().filter(|last| last.fingerprint == plan.derivation.fingerprint);
    let last = last.ok_or_else(|| Error::conflict("another commit came first"))?;
    let touched = Touched::since(plan, last, engine.memory_bytes / 4).await?;

    let mut key: Vec<_> = state.schema.key.iter().map(|name| column_named(name)).collect();
    key.retain(|column| can_narrow(column, wanted.schema()));
    let keys = touched.values(&plan.optimized(&wanted)?, key.clone()).await?;
    if keys.is_empty() {
        return Ok(None);
    }
    Ok(Some(Sides { wanted: narrowed(&wanted, &key, &keys)?, stored: narrowed(&stored, &key, &keys)? }))
}
