//! A derived table's life: wait for its sources, follow them, and start again from what is stored after a failure.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use varved_core::env::Backoff;
use varved_core::{Error, ErrorKind, Result};
use varved_ingest::{Committer, Compactor, cleaner};
use varved_sql::derive::Derived;
use varved_sql::query::Engine;
use varved_table::recovery::{self, RollBack};
use varved_table::table::Table;
use varved_table::table::state::TableState;
use varved_table::write::Writer;

use super::Shared;
use super::remedy::Stop;
use super::statuses::TableStatus;
use super::stopped::StopLog;

/// How often a stopped table tries again, since a source's next change may mend it.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// After so many waits, a run that is meant to end gives up on an outage.
const BOUNDED_TRIES: u32 = 12;

/// Refuses a query that is new and cannot be kept. One that has run before may only stop its own table.
pub(super) async fn check(daemon: &Shared, engine: &Arc<Engine>) -> Result<()> {
    let mut changing: Vec<&Derived> = Vec::new();
    for derived in &daemon.derived {
        // The columns of such a source are not yet those that this query will see.
        let must_wait = changing.iter().any(|source| derived.reads(source));
        let is_new = |stored: Option<Arc<TableState>>| {
            stored.is_none_or(|stored| !stored.schema.is_defined() || stored.settings.sql != derived.settings.sql)
        };
        if !must_wait && !derived.stored(engine).await.is_ok_and(is_new) {
            continue;
        }
        changing.push(derived);
        if !must_wait
            && let Err(error) = derived.check(engine, &daemon.config).await
            && !error.is_transient()
        {
            return Err(Error::config(error.without_values()).in_table(&derived.settings.name));
        }
    }
    Ok(())
}

pub(super) async fn keep(
    daemon: Arc<Shared>,
    engine: Arc<Engine>,
    derived: Derived,
    is_bounded: bool,
    stop: CancellationToken,
) -> Result<()> {
    let (name, mut backoff) = (&derived.settings.name, Backoff::default());
    let card = daemon.statuses.enter(name, None, &derived.config);
    let mut log = StopLog::default();
    let life = async {
        loop {
            let Err(error) = follow(&daemon, &engine, &derived, &card, is_bounded, &mut backoff).await else {
                return Ok(());
            };
            let stop = Stop::at(error, &daemon.warehouse.locate(name));
            card.fail(&stop, daemon.env.clock.now_ms());
            let error = stop.error.without_values();
            if error.is_transient() && (!is_bounded || backoff.tries() < BOUNDED_TRIES) {
                backoff.after(&error, name, &daemon.env).await;
                continue;
            }
            let error = error.within(format!("table {name} stopped"));
            if is_bounded {
                return Err(error);
            }
            log.write(&error);
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    };
    // A round that is cut short is rolled back at the next start.
    stop.run_until_cancelled(life).await.unwrap_or(Ok(()))
}

async fn follow(
    daemon: &Shared,
    engine: &Arc<Engine>,
    derived: &Derived,
    card: &TableStatus,
    is_bounded: bool,
    backoff: &mut Backoff,
) -> Result<()> {
    let (name, interval) = (&derived.settings.name, derived.config.commit_interval());
    let mut awaited = None;
    while let Err(source) = derived.sources_if_ready(engine, &daemon.config).await? {
        if awaited.replace(source) != Some(source) {
            let cause = format!("waiting for the first row of {source}, which tells its columns");
            tracing::warn!(table = name, "{cause}");
            card.run(Some(cause));
        }
        if is_bounded {
            return Ok(());
        }
        tokio::time::sleep(interval).await;
    }
    derived.check(engine, &daemon.config).await?;
    let storage = daemon.warehouse.child(name)?.with_metrics(card.metrics.clone());
    let table = Table::open_or_create(storage, daemon.env.clone(), &derived.settings).await?;
    card.status().table = Some(table.clone());
    // One that has stopped counts as running again only after a round that works.
    card.run_unless_stopped();
    recovery::recover(&table, RollBack::All).await?;
    let _following = daemon.hive.as_ref().map(|hive| hive.follow(&table));
    tracing::info!(table = name, "deriving {}", table.storage().location());

    let (compactor, mut upkeep) = (Arc::new(Compactor::new(table.clone())), JoinSet::new());
    let mut committer = Committer::new(Writer::for_batches(&table), compactor.clone());
    if !is_bounded {
        upkeep.spawn(cleaner::run(table.clone()));
    }
    let rounds = async {
        let mut seen = None;
        loop {
            if table.has_moved() {
                return Err(table.moved());
            }
            let sources = derived.sources_if_ready(engine, &daemon.config).await?.unwrap_or_default();
            let commits: Vec<_> =
                sources.iter().chain([&table.refresh().await?]).map(|state| state.last_commit).collect();
            if seen.as_ref() != Some(&commits) {
                let done = derived.round(engine, &mut committer.writer).await;
                committer.writer.release().await?;
                match done {
                    // The writer that has lost will have the next turn.
                    Err(error) if error.kind() == ErrorKind::Conflict => {
                        backoff.after(&error, name, &daemon.env).await;
                        continue;
                    }
                    done => done?,
                }
                (seen, *backoff) = (Some(commits), Backoff::default());
                card.run(None);
            }
            if is_bounded {
                committer.finish_compactions().await?;
                cleaner::round(&table).await;
                return Ok(());
            }
            committer.catch_up(false).await?;
            tokio::time::sleep(interval).await;
        }
    };
    tokio::select! {
        failure = compactor.run() => Err(failure),
        ended = rounds => ended,
    }
}
