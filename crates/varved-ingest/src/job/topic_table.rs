//! The table of one topic, on its own or in a group: how a try at it starts, and how its failure is recorded.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use varved_cdc::Decoder;
use varved_core::config::{Settings, TableConfig};
use varved_core::env::Backoff;
use varved_core::error::{Cause, Remedy};
use varved_core::{Error, ErrorKind, Result};
use varved_table::ledger::SourceState;
use varved_table::maintain::{Seek, resync, seek};
use varved_table::table::Table;
use varved_table::write::history;

use super::resync::ResyncWatch;
use super::{CatalogGuard, JobContext};
use super::{Ending, RunMode};
use crate::heal::Healer;
use crate::replay;
use crate::runtime::TableRuntime;
use crate::source::{Message, Subscription, Topic};
use crate::status::{Attempt, Stop, StoredStop, TableStatus, fingerprint};

/// How many records are sampled to tell whether a topic holds rows, and how long to wait for each further chunk. A
/// topic whose sample tells nothing becomes a table, whose dead letters then say what is wrong.
const SAMPLE_RECORDS: usize = 100;
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(5);

/// What is remembered of a topic's table from one try to the next.
pub(super) struct TopicTable {
    context: Arc<JobContext>,
    config: TableConfig,
    settings: Settings,
    topic: Arc<dyn Topic>,
    /// The subscription that sampled the topic before the table was made. The first try reads on from it.
    sampling_subscription: Option<Subscription>,
    /// The table, once the present try has opened it.
    table: Option<Table>,
    /// The table that takes the records in its place during a resync.
    staging: Option<Table>,
    was_ever_opened: bool,
    /// Whether the present try has only found the stored stop again, which must then stay as it is.
    is_held_by_stored_stop: bool,
    dead_letters_at_open: u64,
    catalog_guards: Vec<CatalogGuard>,
    /// Registered once the topic has proved to be a table's.
    status: Option<Arc<TableStatus>>,
}

/// A recovered table, and its topic's records from where the table stands.
pub(super) struct StartedTable {
    /// During a resync, this is of the staging table.
    pub runtime: TableRuntime,
    pub subscription: Subscription,
    pub resync: Option<ResyncWatch>,
    /// `None` without a source database, and during a resync.
    pub healer: Option<Healer>,
}

impl TopicTable {
    pub fn new(context: Arc<JobContext>, topic: Arc<dyn Topic>) -> Result<Self> {
        let config = context.config.table_for(topic.name()).ok_or_else(|| Error::internal("a topic has no table"))?;
        Ok(Self {
            settings: config.settings(topic.name()),
            config: config.clone(),
            context,
            topic,
            sampling_subscription: None,
            table: None,
            staging: None,
            was_ever_opened: false,
            is_held_by_stored_stop: false,
            dead_letters_at_open: 0,
            catalog_guards: Vec::new(),
            status: None,
        })
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn topic_name(&self) -> &str {
        self.topic.name()
    }

    pub fn config(&self) -> &TableConfig {
        &self.config
    }

    /// The table, if the present try has opened it.
    pub fn opened(&self) -> Option<&Table> {
        self.table.as_ref()
    }

    /// The tables whose ledgers an operator's command may change, if the present try has opened them.
    pub fn watched(&self) -> Option<Vec<Table>> {
        self.opened().map(|table| [table].into_iter().chain(&self.staging).cloned().collect())
    }

    /// The table that takes the records.
    fn reading(&self) -> Option<&Table> {
        self.staging.as_ref().or(self.opened())
    }

    /// The table's status, which the first call registers.
    pub fn status(&mut self) -> Arc<TableStatus> {
        let register = || self.context.statuses.register(&self.settings.name, Some(self.topic.name()), &self.config);
        self.status.get_or_insert_with(register).clone()
    }

    pub fn status_if_opened(&self) -> Option<Arc<TableStatus>> {
        self.opened().and(self.status.clone())
    }

    pub fn decoder_for(&self, table: &Table) -> Result<Decoder> {
        let state = table.state();
        let decoder = self.decoder(state.settings.clone())?.reporting_to(table.storage().metrics().clone());
        let is_staging = state.source.seen().reload.is_some();
        if is_staging {
            let replaced = self.opened().unwrap_or(table);
            return Ok(decoder.reloading(&replaced.state().schema));
        }
        Ok(decoder.with_table_schema(&state.schema))
    }

    fn decoder(&self, settings: Arc<Settings>) -> Result<Decoder> {
        let decoder = Decoder::new(settings, self.config.hash_key.as_ref(), self.context.registry.clone())?;
        Ok(self.context.evaluate.into_iter().fold(decoder, Decoder::with_evaluator))
    }

    fn location(&self) -> String {
        self.context.warehouse.locate(self.name())
    }

    fn fingerprint(&self, table: &Table) -> u64 {
        fingerprint(&self.context.config, &self.config, &table.state())
    }

    /// Opens and recovers the table, and subscribes to its topic. Returns `None` if the topic holds no
    /// rows, as Debezium's topic of heartbeats does not.
    pub async fn start(&mut self, mode: RunMode) -> Result<Option<StartedTable>> {
        self.table = None;
        self.staging = None;
        self.is_held_by_stored_stop = false;
        if !self.is_table_topic().await? {
            return Ok(None);
        }
        self.context.names.claim(self.name(), self.topic.name())?;
        let status = self.status();
        status.details().attempt = Attempt::Opening;
        status.details().connector = self.config.connector_of(self.topic.name());
        status.details().cluster = self.topic.cluster();
        let mut runtime = self.open(&status).await?;
        let table = runtime.table().clone();
        // The history table goes first, while it still has the columns that it must forget.
        for own in runtime.tables().iter().rev() {
            replay::apply_privacy(own, &self.decoder_for(&table)?).await?;
        }
        self.catalog_guards.clear();
        for own in runtime.tables() {
            self.catalog_guards.extend(self.context.follow(&own, &self.config).await?);
        }
        history::catch_up(&table).await?;
        let mut healer = self.healer(mode).await?;
        let mut resync = None;
        if let Some(staging) = self.open_staging(&table, &status).await? {
            let watch =
                ResyncWatch::new(&self.context, &table, &staging, status.clone(), self.topic.cluster(), healer.take())?;
            // A bounded run reads up to the ends that the topic has after this, and so all that is reported here.
            resync.insert(watch).read_reports().await?;
            runtime = TableRuntime::recovered(staging).await?;
        }
        self.restore_stop(runtime.table(), &table, &status).await?;

        let subscription = self.subscribe(runtime.table()).await?;
        let source_state = runtime.table().state().source.clone();
        status.details().starts = subscription.origin.starts.clone();
        if needs_whole_topic(&self.config, &source_state) {
            self.topic.require_whole(&subscription.origin.starts).await?;
        }
        status.details().read_to = subscription.inbox.read_to.clone();
        status.details().attempt = Attempt::Reading;
        status.set_running_unless_stopped();
        if let Some(resync) = &mut resync {
            resync.request_snapshot().await?;
        }
        tracing::info!(table = self.settings.name, "reading {} into {}", self.topic.name(), table.storage().location());
        Ok(Some(StartedTable { runtime, subscription, resync, healer }))
    }

    /// `None` if the table has no source database, or has not been opened.
    async fn healer(&mut self, mode: RunMode) -> Result<Option<Healer>> {
        let Some(table) = self.table.clone() else { return Ok(None) };
        let status = self.status();
        Healer::new(&self.context, &self.config, &table, status, self.decoder_for(&table)?, mode).await
    }

    /// Has the source database settle what has ended a try, so that another can go on. Otherwise the error stays.
    pub async fn heal(&mut self, error: Error, mode: RunMode) -> Result<Ending> {
        if error.doubt().is_none() {
            return Err(error);
        }
        let Some(healer) = self.healer(mode).await? else { return Err(error) };
        healer.answer(error).await?;
        self.restart()
    }

    /// How a try ends after which the records must be read again. Files cannot be, so their reader must start again.
    pub fn restart(&self) -> Result<Ending> {
        if self.topic.can_rewind() {
            return Ok(Ending::Restart);
        }
        Err(Error::input("its source has settled what the records left open; run the command again")
            .with_cause(Cause::Healed))
    }

    async fn open_staging(&mut self, table: &Table, status: &TableStatus) -> Result<Option<Table>> {
        // A kill may have left a staging table behind only if the table has ever had a resync, which counts as a seek.
        if table.state().source.seeks > 0 {
            resync::delete_old_staging(table).await?;
        }
        self.staging = resync::open_staging(table).await?;
        let mut details = status.details();
        details.end_resync();
        details.staging.clone_from(&self.staging);
        Ok(self.staging.clone())
    }

    /// Subscribes to the topic where a table stands.
    async fn subscribe(&mut self, table: &Table) -> Result<Subscription> {
        if let Some(subscription) = self.sampling_subscription.take() {
            return Ok(subscription);
        }
        if let Some(unix_ms) = table.state().source.skips_to_ms {
            let cluster = self.topic.cluster().ok_or_else(|| {
                Error::input(
                    "`seek --latest` waits for Kafka to say where the topic ended; give `seek --to` the offsets",
                )
            })?;
            seek(table, &Seek::To(cluster.offsets_at(self.topic.name(), unix_ms).await?)).await?;
        }
        let awaits_snapshot = table.state().source.seen().reload.as_ref().is_some_and(|reload| reload.rows() == 0);
        match self.topic.subscribe(&table.state().source).await {
            // The snapshot will bring the rows of the records that are gone.
            Err(error) if awaits_snapshot && error.kind() == ErrorKind::Input && !error.remedies().is_empty() => {
                seek(table, &Seek::Earliest).await?;
                self.topic.subscribe(&table.state().source).await
            }
            subscribed => subscribed,
        }
    }

    /// Ends a bounded run that has read all its records, with what waited for that.
    pub async fn finish(&self, resync: Option<ResyncWatch>, healer: Option<Healer>) -> Result<Ending> {
        if let Some(mut resync) = resync {
            resync.fill_from_source().await?;
            if !resync.is_current().await? && self.has_lost_staging().await {
                return self.restart();
            }
            self.finish_resync(resync).await?;
        }
        match OptionFuture::from(healer.map(Healer::finish)).await.transpose()? {
            Some(Ending::Restart) => self.restart(),
            _ => Ok(Ending::Finished),
        }
    }

    /// Ends a resync whose snapshot is whole.
    pub async fn finish_resync(&self, resync: ResyncWatch) -> Result<()> {
        let Some(staging) = &self.staging else { return Ok(()) };
        resync.finish(&self.decoder_for(staging)?).await
    }

    /// Whether an operator has cancelled the resync or begun another, which deletes the staging table under its pipeline.
    pub async fn has_lost_staging(&self) -> bool {
        let (Some(table), Some(staging)) = (&self.table, &self.staging) else { return false };
        let current = async { resync::reading_table(&table.followed().await?).await };
        current.await.is_ok_and(|current| current.state().id != staging.state().id)
    }

    async fn open(&mut self, status: &TableStatus) -> Result<TableRuntime> {
        let storage = self.context.warehouse.child(self.name())?.with_metrics(status.metrics.clone());
        // Somebody may be putting a backup in the table's place, which a new table there would spoil.
        if self.was_ever_opened && !Table::exists(&storage, &self.context.env).await? {
            return Err(Error::input(format!(
                "{} no longer holds the table; put it back, or reload to make the table anew",
                storage.location()
            )));
        }
        let on_open = |table: &Table| {
            self.was_ever_opened = true;
            self.dead_letters_at_open = status.metrics.dead_letters.get();
            self.table = Some(table.clone());
            status.details().table = Some(table.clone());
            if self.context.config.ledger.is_some() && table.ledger_location().url().is_none() {
                tracing::warn!(table = self.settings.name, "its ledger stays in its store until `varved ledger move`");
            }
        };
        TableRuntime::open(storage, self.context.env.clone(), &self.settings, on_open).await
    }

    /// Takes over the stop that an earlier try has stored. Fails if the table is not to be tried yet.
    async fn restore_stop(&mut self, reading: &Table, table: &Table, status: &TableStatus) -> Result<()> {
        let Some(stored) = StoredStop::read(table.storage()).await? else { return Ok(()) };
        stored.show_in(status, &self.location());
        self.is_held_by_stored_stop = stored.blocking_fingerprint == Some(self.fingerprint(reading));
        if self.is_held_by_stored_stop {
            return Err(stored.error());
        }
        Ok(())
    }

    /// Whether the topic holds rows. For a topic that a pattern matched, this may wait for the first record. It
    /// writes nothing.
    async fn is_table_topic(&mut self) -> Result<bool> {
        let storage = self.context.warehouse.child(self.name())?;
        let is_named = self.config.topic.is_some();
        // A table that a pattern matched is registered here, and must not start as running if it is stopped.
        if !is_named
            && self.context.statuses.get(self.name()).is_none()
            && let Some(stored) = StoredStop::read(&storage).await?
        {
            stored.show_in(&self.status(), &self.location());
        }
        let is_table = is_named
            || self.sampling_subscription.is_some()
            || Table::exists(&storage, &self.context.env).await?
            || self.holds_rows().await?;
        if is_table {
            // From now on the table is listed, even if it cannot be opened.
            self.status();
        }
        Ok(is_table)
    }

    /// Samples a topic that a pattern matched, to leave out the topics that Debezium keeps for itself.
    async fn holds_rows(&mut self) -> Result<bool> {
        let decoder = self.decoder(Arc::new(self.settings.clone()))?;
        let mut subscription = self.topic.subscribe(&SourceState::default()).await?;
        let mut sample = Vec::new();
        let mut sampled_records = 0;
        let holds_rows = loop {
            let timeout = if sampled_records == 0 { Duration::MAX } else { SAMPLE_TIMEOUT };
            let Ok(message) = tokio::time::timeout(timeout, subscription.inbox.next()).await else { break true };
            let verdict = match &message {
                Message::Records(records) => {
                    decoder.fetch_schemas(&self.context.env, records).await;
                    sampled_records += records.iter().filter(|record| !record.is_marker).count();
                    match decoder.is_side_topic(records) {
                        Some(is_side_topic) => Some(!is_side_topic),
                        None if sampled_records >= SAMPLE_RECORDS => Some(true),
                        None => None,
                    }
                }
                Message::Changed => return Err(Error::conflict("the topic changed before its first record")),
                Message::Failed(error) => return Err(error.clone()),
                Message::End | Message::Interrupted | Message::Drained(_) => Some(sampled_records > 0),
            };
            sample.push(message);
            if let Some(verdict) = verdict {
                break verdict;
            }
        };
        if holds_rows {
            subscription.inbox.unread.extend(sample);
            self.sampling_subscription = Some(subscription);
        } else {
            tracing::info!("passing over the topic {}, which holds no rows of a table", self.topic.name());
        }
        Ok(holds_rows)
    }

    /// Shows a failure in the table's status, and stores it if it is a stop.
    pub async fn report_failure(&mut self, mut error: Error) -> Stop {
        // An outage is no reason to list a topic that may be no table's.
        if self.status.is_none() && self.config.topic.is_none() && error.is_transient() {
            return Stop::at(error, &self.location());
        }
        let status = self.status();
        // Files may be mended before the next `ingest`, which is harmless to try if this one has made no dead letter.
        let blocks_retries = error.cause() == Some(Cause::BadRecords)
            && (self.topic.can_rewind() || status.metrics.dead_letters.get() > self.dead_letters_at_open);
        if blocks_retries && let Some(table) = self.reading() {
            error = with_seek_in_place(error, &table.state().source);
        }
        let stop = Stop::at(error.clone(), &self.location());
        // Of two topics that make one name, the status is the first's.
        if status.details().topic.as_deref() != Some(self.topic.name()) {
            return stop;
        }

        if let Some((partition, offset)) = error.record() {
            status.details().read_to.include(partition, offset);
        }
        if error.cause() == Some(Cause::Healed) {
            return stop;
        }
        status.set_failed(&stop, self.context.env.clock.now_ms());

        if !error.is_transient() && !self.is_held_by_stored_stop {
            let fingerprint = self.reading().filter(|_| blocks_retries).map(|table| self.fingerprint(table));
            self.store_stop(&StoredStop::new(&error, &status, fingerprint)).await;
        }
        stop
    }

    async fn find(&self) -> Result<Option<Table>> {
        Table::find(&self.context.warehouse.child(self.name())?, &self.context.env).await
    }

    /// Stores a stop with the table, for `varved status` and for the next process.
    pub async fn store_stop(&self, stop: &StoredStop) {
        let table = match &self.table {
            Some(table) => Some(table.clone()),
            // A table that its config does not fit can still be opened for reading.
            None => self.find().await.ok().flatten(),
        };
        // A table of that name may be another topic's, and be running.
        if let Some(table) = table.filter(|table| table.state().settings.topic == self.settings.topic) {
            stop.write(&table).await;
        }
    }
}

/// Whether a topic is a table's, waiting out any outage. After a lasting error the answer is yes, so that the table's
/// job reports that error and waits for it to be mended.
pub async fn is_table_topic(context: Arc<JobContext>, topic: Arc<dyn Topic>) -> bool {
    let mut backoff = Backoff::default();
    loop {
        let verdict = async { TopicTable::new(context.clone(), topic.clone())?.is_table_topic().await };
        match verdict.await {
            Err(error) if error.is_transient() => backoff.after(&error, topic.name(), &context.env).await,
            verdict => return verdict.unwrap_or(true),
        }
    }
}

/// Whether a table has yet to read its first record, and nobody has said that it may do without expired ones.
pub fn needs_whole_topic(table: &TableConfig, source_state: &SourceState) -> bool {
    source_state.offsets.is_empty() && source_state.seeks == 0 && !table.accept_expired_start
}

/// Offers a seek to where the table stands. That seek moves nothing, and only says that the cause has been mended.
fn with_seek_in_place(error: Error, source_state: &SourceState) -> Error {
    let seek = match source_state.offsets.first_key_value() {
        Some((&partition, &offset)) => Remedy::seek_to([(partition, offset)]),
        None => Remedy::seek_to_earliest(),
    };
    error
        .reworded(|message| format!("{message}; it stays stopped until its settings change, or {seek} tries again"))
        .with_remedies([seek])
}
