//! One table's life: open it, recover it, feed it, and start again from what is stored whenever that ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use varved_cdc::Decoder;
use varved_core::config::{Settings, TableConfig};
use varved_core::env::{Backoff, lock};
use varved_core::error::{Cause, Remedy};
use varved_core::{Error, ErrorKind, Result};
use varved_ingest::Ending;
use varved_ingest::source::{Message, Subscription, Topic};
use varved_table::ledger::SourceState;
use varved_table::recovery::{self, RollBack};
use varved_table::table::Table;

use super::Shared;
use super::remedy::Stop;
use super::statuses::{Attempt, TableStatus};
use super::stopped::{self, Mending, Note, StopLog};
use crate::catalog::hive::Following;

/// A run that is meant to end gives up on a table that it cannot start for this long. One under way waits for ever.
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(30);
/// A topic whose first records tell nothing becomes a table, whose dead letters then say what is wrong.
const RECORDS_TO_TELL: usize = 100;
const TIME_TO_TELL: Duration = Duration::from_secs(5);

pub(super) struct Supervisor<'a> {
    daemon: &'a Shared,
    pub config: &'a TableConfig,
    settings: Settings,
    topic: Arc<dyn Topic>,
    /// A subscription that was made before the table, to see what the topic holds.
    early: Option<Subscription>,
    /// Once the present try has opened it.
    pub table: Option<Table>,
    has_opened: bool,
    /// How many dead letters the table had then.
    dead_letters_at_start: u64,
    following: Option<Following>,
    /// Once the topic has proved to be a table's.
    card: Option<Arc<TableStatus>>,
    has_run: bool,
}

pub(super) async fn keep(
    daemon: Arc<Shared>,
    topic: Arc<dyn Topic>,
    is_bounded: bool,
    stop: CancellationToken,
) -> Result<()> {
    let mut supervisor = Supervisor::new(&daemon, topic)?;
    let name = supervisor.settings.name.clone();
    let mut backoff = Backoff::default();
    let mut log = StopLog::default();
    let began = Instant::now();
    loop {
        let started = Instant::now();
        let ending = supervisor.run(&stop).await;
        let mending = Mending::of(supervisor.table.clone());
        let ending = match ending {
            Ok(ending) => Ok(ending),
            Err(error) => Err(supervisor.fail(error, is_bounded).await.error),
        };
        if started.elapsed() > START_TIMEOUT {
            backoff = Backoff::default();
        }
        let wait = async {
            match ending {
                Ok(Ending::Finished | Ending::Cancelled) => return Some(Ok(())),
                Ok(Ending::Restart) => backoff.wait(&daemon.env).await,
                Err(error)
                    if error.is_transient()
                        && (!is_bounded || supervisor.has_run || began.elapsed() < START_TIMEOUT) =>
                {
                    backoff.after(&error, &name, &daemon.env).await
                }
                Err(error) => {
                    let error = error.within(format!("table {name} stopped"));
                    if is_bounded {
                        return Some(Err(error));
                    }
                    log.write(&error);
                    mending.wait(error.kind()).await;
                }
            }
            None
        };
        tokio::select! {
            biased;
            result = wait => if let Some(result) = result { return result },
            () = stop.cancelled() => return Ok(()),
        }
    }
}

impl<'a> Supervisor<'a> {
    pub fn new(daemon: &'a Shared, topic: Arc<dyn Topic>) -> Result<Self> {
        let config = daemon.config.table_for(topic.name()).ok_or_else(|| Error::internal("a topic has no table"))?;
        Ok(Self {
            daemon,
            config,
            settings: config.settings(topic.name()),
            topic,
            early: None,
            table: None,
            has_opened: false,
            dead_letters_at_start: 0,
            following: None,
            card: None,
            has_run: false,
        })
    }

    pub fn table_name(&self) -> &str {
        &self.settings.name
    }

    pub fn topic_name(&self) -> &str {
        self.topic.name()
    }

    pub fn decoder_for(&self, table: &Table) -> Result<Decoder> {
        Ok(self.decoder(table.state().settings.clone())?.knowing(&table.state().schema))
    }

    async fn run(&mut self, stop: &CancellationToken) -> Result<Ending> {
        let Some(started) = stop.run_until_cancelled(self.start()).await else { return Ok(Ending::Cancelled) };
        let Some((table, subscription)) = started? else { return Ok(Ending::Finished) };
        self.has_run = true;
        let decoder = self.decoder_for(&table)?;
        let pipelines = self.daemon.hot.as_ref().map(|hot| &hot.pipelines);
        let card = self.card();
        let is_stopped = card.status().is_stopped();
        let ending = tokio::select! {
            biased;
            ending = varved_ingest::run(&table, self.config, Arc::new(decoder), subscription, pipelines, stop) => ending?,
            never = stopped::watch_hurdles(|| vec![card.clone()]), if is_stopped => match never {},
        };
        if ending == Ending::Finished {
            stopped::go_on(&card).await;
        }
        Ok(ending)
    }

    fn decoder(&self, settings: Arc<Settings>) -> Result<Decoder> {
        Decoder::new(settings, self.config.hash_key.as_ref(), self.daemon.registry.clone())
    }

    /// `None` if the topic is no table's.
    pub async fn start(&mut self) -> Result<Option<(Table, Subscription)>> {
        self.table = None;
        if !self.makes_table().await? {
            return Ok(None);
        }
        let owner = lock(&self.daemon.names)
            .entry(self.settings.name.clone())
            .or_insert_with(|| self.topic.name().into())
            .clone();
        if owner != self.topic.name() {
            return Err(Error::input(format!(
                "the topics {owner} and {} both make this name; give one a [[table]] with another `name`",
                self.topic.name()
            )));
        }
        let card = self.card();
        card.status().attempt = Attempt::Opening;
        let table = self.open(&card).await?;
        if self.daemon.config.ledger.is_some() && table.site().url().is_none() {
            tracing::warn!(table = self.settings.name, "its ledger stays in its store until `varved ledger move`");
        }
        recovery::recover(&table, RollBack::All).await?;
        varved_ingest::replay::apply_privacy(&table, &self.decoder_for(&table)?).await?;
        self.following = self.daemon.hive.as_ref().map(|hive| hive.follow(&table));
        self.heed_note(&table, &card).await?;
        let source_state = table.state().source.clone();
        let subscription = match self.early.take() {
            Some(early) => early,
            None => self.topic.subscribe(&source_state).await?,
        };
        card.status().starts = subscription.origin.starts.clone();
        if needs_whole_topic(self.config, &source_state) {
            self.topic.require_whole(&subscription.origin.starts).await?;
        }
        card.status().read_to = subscription.inbox.read_to.clone();
        card.status().attempt = Attempt::Reading;
        card.run_unless_stopped();
        tracing::info!(table = self.settings.name, "reading {} into {}", self.topic.name(), table.storage().location());
        Ok(Some((table, subscription)))
    }

    async fn open(&mut self, card: &TableStatus) -> Result<Table> {
        let storage = self.daemon.warehouse.child(&self.settings.name)?.with_metrics(card.metrics.clone());
        // Somebody may be putting a backup in its place, which a new table there would spoil.
        if self.has_opened && !Table::exists(&storage, &self.daemon.env).await? {
            return Err(Error::input(format!(
                "{} no longer holds the table; put it back, or reload to make the table anew",
                storage.location()
            )));
        }
        let table = Table::open_or_create(storage, self.daemon.env.clone(), &self.settings).await?;
        self.has_opened = true;
        self.dead_letters_at_start = card.metrics.dead_letters.get();
        self.table = Some(table.clone());
        card.status().table = Some(table.clone());
        Ok(table)
    }

    /// Takes over the stop that an earlier try has stored. It fails if the table is not to be tried yet.
    async fn heed_note(&self, table: &Table, card: &TableStatus) -> Result<()> {
        let Some(note) = Note::read(table.storage()).await? else { return Ok(()) };
        note.show_on(card, &self.location());
        if note.holds_while == Some(stopped::circumstances(&self.daemon.config, self.config, &table.state())) {
            return Err(note.error());
        }
        Ok(())
    }

    fn location(&self) -> String {
        self.daemon.warehouse.locate(&self.settings.name)
    }

    /// For a topic that a pattern matched, it may wait for the first record. It writes nothing.
    pub async fn makes_table(&mut self) -> Result<bool> {
        let (storage, is_named) = (self.daemon.warehouse.child(&self.settings.name)?, self.config.topic.is_some());
        // The card of a table that a pattern matched is made here, and must not start as running if it is stopped.
        if !is_named
            && self.daemon.statuses.card(&self.settings.name).is_none()
            && let Some(note) = Note::read(&storage).await?
        {
            note.show_on(&self.card(), &self.location());
        }
        let is_table = is_named
            || self.early.is_some()
            || Table::exists(&storage, &self.daemon.env).await?
            || self.holds_rows().await?;
        Ok(is_table.then(|| self.card()).is_some())
    }

    fn card(&mut self) -> Arc<TableStatus> {
        let enter = || self.daemon.statuses.enter(&self.settings.name, Some(self.topic.name()), self.config);
        self.card.get_or_insert_with(enter).clone()
    }

    /// Shows a failure on the table's card, and stores it if it is a stop that the next process should know of.
    pub async fn fail(&mut self, error: Error, is_bounded: bool) -> Stop {
        // A topic that may be no table's gets no card for an outage.
        if self.card.is_none() && self.config.topic.is_none() && error.is_transient() {
            return Stop::at(error, &self.location());
        }
        let card = self.card();
        // Files may be mended before the next `ingest`, which is harmless to try if this one has made no dead letter.
        let holds = error.cause() == Some(Cause::BadRecords)
            && (self.topic.can_rewind() || card.metrics.dead_letters.get() > self.dead_letters_at_start);
        let error = match &self.table {
            Some(table) if holds => with_way_to_go_on(error, &table.state().source),
            _ => error,
        };
        let stop = Stop::at(error.clone(), &self.location());
        // Of two topics that make one name, the card is the first's.
        if card.status().topic.as_deref() != Some(self.topic.name()) {
            return stop;
        }
        let was_reading = card.status().attempt == Attempt::Reading;
        if let Some((partition, offset)) = error.record() {
            card.status().read_to.include(partition, offset);
        }
        card.fail(&stop, self.daemon.env.clock.now_ms());

        // Other stops come again as soon as the table is opened, or leave its folder unfit to write to.
        let is_at_a_record = was_reading && error.kind() == ErrorKind::Input;
        if let Some(table) = self.table.as_ref().filter(|_| is_at_a_record && (holds || !is_bounded)) {
            let hurdle = card.status().hurdle.clone();
            let behind_since_ms = card.status().behind_since_ms;
            let note = Note {
                reason: error.without_values().to_string(),
                remedies: error.remedies().to_vec(),
                hurdle,
                behind_since_ms,
                holds_while: holds.then(|| stopped::circumstances(&self.daemon.config, self.config, &table.state())),
            };
            if let Err(error) = note.write(table).await {
                tracing::warn!(table = self.settings.name, "its next start will not know that it has stopped: {error}");
            }
        }
        stop
    }

    /// Looks at the first records of a topic that a pattern matched, to leave out those that Debezium keeps for itself.
    async fn holds_rows(&mut self) -> Result<bool> {
        let decoder = self.decoder(Arc::new(self.settings.clone()))?;
        let mut subscription = self.topic.subscribe(&SourceState::default()).await?;
        let (mut seen, mut records_seen) = (Vec::new(), 0);
        let holds_rows = loop {
            let patience = if records_seen == 0 { Duration::MAX } else { TIME_TO_TELL };
            let Ok(message) = tokio::time::timeout(patience, subscription.inbox.next()).await else { break true };
            let verdict = match &message {
                Message::Records(records) => {
                    decoder.fetch_schemas(&self.daemon.env, records).await;
                    records_seen += records.iter().filter(|record| !record.is_marker).count();
                    decoder
                        .is_side_topic(records)
                        .map(|is_side| !is_side)
                        .or((records_seen >= RECORDS_TO_TELL).then_some(true))
                }
                Message::Changed => return Err(Error::conflict("the topic changed before its first record")),
                Message::Failed(error) => return Err(error.clone()),
                Message::End | Message::Interrupted | Message::Drained(_) => Some(records_seen > 0),
            };
            seen.push(message);
            if let Some(verdict) = verdict {
                break verdict;
            }
        };
        if holds_rows {
            subscription.inbox.unread.extend(seen);
            self.early = Some(subscription);
        } else {
            tracing::info!("passing over the topic {}, which holds no rows of a table", self.topic.name());
        }
        Ok(holds_rows)
    }
}

/// Whether a table has yet to read its first record, and nobody has said that it may do without expired ones.
pub(super) fn needs_whole_topic(table: &TableConfig, source_state: &SourceState) -> bool {
    source_state.offsets.is_empty() && source_state.seeks == 0 && !table.accept_expired_start
}

/// A seek to where the table stands changes nothing, but for saying that the cause has been mended.
fn with_way_to_go_on(flood: Error, source_state: &SourceState) -> Error {
    let seek = match source_state.offsets.first_key_value() {
        Some((&partition, &offset)) => Remedy::seek_to([(partition, offset)]),
        None => Remedy::seek_to_earliest(),
    };
    flood
        .reworded(|message| format!("{message}; it stays stopped until its settings change, or {seek} tries again"))
        .with_remedies([seek])
}
