//! A group's life. Its tables join as their topics are found, and all start again from what is stored whenever one must.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use varved_cdc::Decoder;
use varved_core::config::{Format, Settings};
use varved_core::env::Backoff;
use varved_core::{Error, ErrorKind, Result};
use varved_ingest::source::{Subscription, Topic};
use varved_ingest::{Ending, Group};
use varved_table::ledger::{LedgerLocation, SourceState};
use varved_table::table::Table;

use super::Shared;
use super::remedy::Stop;
use super::stopped::{self, Mending, StopLog};
use super::supervisor::{START_TIMEOUT, Supervisor};

type Opening<'a> = BoxFuture<'a, (Supervisor<'a>, Result<Option<(Table, Subscription)>>)>;

struct Life<'a> {
    daemon: &'a Shared,
    name: &'a str,
    stop: &'a CancellationToken,
    transaction_topic: String,
    /// `None` once no more can come.
    found: Option<UnboundedReceiver<Arc<dyn Topic>>>,
    transactions: Option<Arc<dyn Topic>>,
    /// Whether that is being read from a stored offset, and so too late for a new table.
    has_skipped: bool,
    opening: FuturesUnordered<Opening<'a>>,
    opened: Vec<Supervisor<'a>>,
}

pub(super) async fn keep(
    daemon: Arc<Shared>,
    name: String,
    found: UnboundedReceiver<Arc<dyn Topic>>,
    is_bounded: bool,
    stop: CancellationToken,
) -> Result<()> {
    let transaction_topic =
        daemon.config.transaction_topic(&name).ok_or_else(|| Error::internal("a group has no table"))?;
    let (transactions, opening, opened) = Default::default();
    let mut life = Life {
        daemon: &daemon,
        name: &name,
        stop: &stop,
        transaction_topic,
        found: Some(found),
        transactions,
        has_skipped: false,
        opening,
        opened,
    };
    let (mut backoff, began) = (Backoff::default(), Instant::now());
    let mut log = StopLog::default();
    loop {
        let (mut group, started) =
            (Group::new(&name, &life.transaction_topic, daemon.config.clone(), daemon.env.clone()), Instant::now());
        let ending = tokio::select! {
            biased;
            ending = life.run(&mut group) => ending,
            never = stopped::watch_hurdles(|| daemon.statuses.of_group(&name)) => match never {},
        };
        let mending = Mending::of(life.tables_to_watch());
        let ending = match ending {
            Ok(ending) => Ok(ending),
            Err(error) => Err(life.fail(error, is_bounded).await),
        };
        group.abort().await;
        let has_run = !group.tables().is_empty();
        drop(group);
        if started.elapsed() > START_TIMEOUT {
            backoff = Backoff::default();
        }
        let is_patient = !is_bounded || has_run || began.elapsed() < START_TIMEOUT;
        let wait = match ending {
            Ok(Ending::Finished) => {
                for card in daemon.statuses.of_group(&name) {
                    stopped::go_on(&card).await;
                }
                return Ok(());
            }
            Ok(Ending::Cancelled) => return Ok(()),
            Ok(Ending::Restart) => backoff.wait(&daemon.env).boxed(),
            Err(error) if error.is_transient() && is_patient => {
                async { backoff.after(&{ error }, &name, &daemon.env).await }.boxed()
            }
            Err(error) => {
                let error = error.within(format!("group {name} stopped"));
                if is_bounded {
                    return Err(error);
                }
                log.write(&error);
                mending.wait(error.kind()).boxed()
            }
        };
        if stop.run_until_cancelled(wait).await.is_none() {
            return Ok(());
        }
    }
}

impl<'a> Life<'a> {
    /// Shows a failure on the cards of all the tables. Its commands are for the table at fault.
    async fn fail(&mut self, error: Error, is_bounded: bool) -> Error {
        let at_fault = match self.opened.iter_mut().find(|supervisor| error.table() == Some(supervisor.table_name())) {
            Some(supervisor) => Some(supervisor.fail(error.clone(), is_bounded).await),
            None => None,
        };
        for card in self.daemon.statuses.of_group(self.name) {
            let stop = match &at_fault {
                Some(stop) => stop.clone(),
                // It does no harm to verify or repair a table that is sound.
                None if error.kind() == ErrorKind::Damaged => {
                    Stop::at(error.clone(), &self.daemon.warehouse.locate(&card.name))
                }
                None => Stop::anywhere(error.clone()),
            };
            card.fail(&stop, self.daemon.env.clock.now_ms());
        }
        at_fault.map_or(error, |stop| stop.error)
    }

    /// None if one of them could not be opened, since its remedy may leave no trace in the others.
    fn tables_to_watch(&self) -> Vec<Table> {
        self.opened.iter().map(|supervisor| supervisor.table.clone()).collect::<Option<_>>().unwrap_or_default()
    }

    async fn run(&mut self, group: &mut Group) -> Result<Ending> {
        for supervisor in std::mem::take(&mut self.opened) {
            self.open(supervisor, group);
        }
        self.read_transactions(group).await?;
        loop {
            if self.found.is_none() && self.opening.is_empty() && group.has_read_all() {
                return group.finish(true).await;
            }
            tokio::select! {
                biased;
                () = self.stop.cancelled() => return group.finish(false).await,
                topic = async { self.found.as_mut()?.recv().await }, if self.found.is_some() => match topic {
                    None => self.found = None,
                    Some(topic) if topic.name() == self.transaction_topic => {
                        self.transactions = Some(topic);
                        self.read_transactions(group).await?;
                    }
                    Some(topic) => self.open(Supervisor::new(self.daemon, topic)?, group),
                },
                Some((supervisor, started)) = self.opening.next() => {
                    let added = started.and_then(|started| {
                        let Some((table, subscription)) = started else { return Ok(false) };
                        group.add_table(table.clone(), supervisor.config, supervisor.decoder_for(&table)?, subscription);
                        Ok(true)
                    });
                    let added = added.map_err(|error| error.in_table(supervisor.table_name()));
                    self.opened.extend((!matches!(added, Ok(false))).then_some(supervisor));
                    added?;
                    if self.has_skipped && group.tables().iter().any(|table| table.state().source.boundaries.is_empty()) {
                        return Ok(Ending::Restart);
                    }
                }
                event = group.next_event() => if let Some(ending) = group.handle(event).await? { return Ok(ending) },
            }
        }
    }

    fn open(&mut self, mut supervisor: Supervisor<'a>, group: &mut Group) {
        group.expect(supervisor.topic_name());
        self.opening.push(
            async move {
                let started = supervisor.start().await;
                (supervisor, started)
            }
            .boxed(),
        );
    }

    async fn read_transactions(&mut self, group: &mut Group) -> Result<()> {
        let Some(topic) = &self.transactions else { return Ok(()) };
        let source_state = if topic.can_rewind() {
            stored_source_state(self.daemon, self.name).await?
        } else {
            SourceState::default()
        };
        self.has_skipped = !source_state.offsets.is_empty();
        let subscription = match topic.subscribe(&source_state).await {
            // Those offsets only spare reading, so it does no harm if they have expired.
            Err(error) if error.kind() == ErrorKind::Input => topic.subscribe(&SourceState::default()).await,
            subscribed => subscribed,
        }?;
        // With columns, messages need no schema.
        let settings = Settings {
            topic: topic.name().into(),
            columns: Some("id string".into()),
            format: Some(Format::Rows),
            ..Settings::default()
        };
        group
            .add_transaction_topic(Decoder::new(Arc::new(settings), None, self.daemon.registry.clone())?, subscription);
        Ok(())
    }
}

/// Where the group's last commit stood in the transaction topic, unless a table is new or may have been rewound.
async fn stored_source_state(daemon: &Shared, group: &str) -> Result<SourceState> {
    let (mut source_state, mut rewound) = (SourceState::default(), Vec::new());
    for name in LedgerLocation::of_group(&daemon.warehouse, group).await?.open(&daemon.env, "")?.members().await?.keys()
    {
        let Some(state) = Table::find(&daemon.warehouse.child(name)?, &daemon.env).await?.map(|table| table.state())
        else {
            continue;
        };
        rewound.extend(state.source.boundaries.clone().into_iter().filter(|_| state.source.seeks > 0));
        if state.source.boundaries.is_empty() {
            return Ok(SourceState::default());
        }
        for (&partition, &offset) in &state.source.boundaries {
            source_state.offsets.entry(partition).and_modify(|next| *next = offset.max(*next)).or_insert(offset);
        }
    }
    for (partition, offset) in rewound {
        source_state.offsets.entry(partition).and_modify(|next| *next = offset.min(*next));
    }
    Ok(source_state)
}
