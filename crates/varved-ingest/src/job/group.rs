//! The job of a group. Its tables join as their topics are found, and all start again from what is stored whenever one
//! must.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use varved_cdc::Decoder;

use varved_core::{Error, ErrorKind, Result};
use varved_table::ledger::{LedgerLocation, SourceState};
use varved_table::table::Table;

use super::resync::ResyncWatch;
use super::topic_table::{StartedTable, TopicTable};
use super::{Ending, Job, JobContext, RetryPolicy, RunMode, Supervision};
use crate::group::Group;
use crate::heal::Healer;
use crate::source::Topic;
use crate::status::StoredStop;
use crate::status::{self, Stop, TableStatus};

pub struct GroupJob {
    context: Arc<JobContext>,
    name: String,
    transaction_topic_name: String,
    /// The group's topics, as they are found. `None` once no more can come.
    new_topics: Option<UnboundedReceiver<Arc<dyn Topic>>>,
    transaction_topic: Option<Arc<dyn Topic>>,
    /// Whether the transaction topic is being read from a stored offset, which is too late for a new table.
    has_skipped_transactions: bool,
    starting: FuturesUnordered<BoxFuture<'static, StartOutcome>>,
    /// The tables whose start has ended in the present try, well or badly.
    tables: Vec<TopicTable>,
    /// The resyncs of the present try, each with its table's index in `tables`.
    resyncs: Vec<(usize, ResyncWatch)>,
    /// The healers of the present try that have not been started, each with its table's index.
    healers: Vec<(usize, Healer)>,
    /// The pipeline of the try that has just ended, until it is released.
    ended_pipeline: Option<Group>,
}

struct StartOutcome {
    table: TopicTable,
    started: Result<Option<StartedTable>>,
}

#[async_trait]
impl Job for GroupJob {
    fn kind(&self) -> &'static str {
        "group"
    }

    fn name(&self) -> &str {
        &self.name
    }

    async fn run(&mut self, supervision: &mut Supervision) -> Result<Ending> {
        let context = self.context.clone();
        let name = self.name.clone();
        let mut group = Group::new(&name, &self.transaction_topic_name, context.config.clone(), context.env.clone());
        let ending = tokio::select! {
            biased;
            ending = self.feed(&mut group, supervision) => ending,
            never = status::resume_once_past_cause(|| context.statuses.of_group(&name)) => match never {},
        };
        self.ended_pipeline = Some(group);
        let Err(error) = ending else { return ending };
        for table in &self.tables {
            if table.has_lost_staging().await {
                return Ok(Ending::Restart);
            }
        }
        let at_fault = self.tables.iter().position(|table| error.table() == Some(table.name()));
        let Some(index) = at_fault.filter(|_| error.doubt().is_some()) else { return Err(error) };
        if let Some(group) = &mut self.ended_pipeline {
            group.abort().await;
        }
        let table = &mut self.tables[index];
        let healed = supervision.cancel.run_until_cancelled(table.heal(error, supervision.mode)).await;
        healed.unwrap_or(Ok(Ending::Cancelled))
    }

    fn retry_policy(&self) -> RetryPolicy {
        let has_started_reading = self.ended_pipeline.as_ref().is_some_and(Group::has_tables);
        // If one table could not be opened then none is watched, since its remedy may leave no trace in the others.
        let opened: Option<Vec<Vec<Table>>> = self.tables.iter().map(TopicTable::watched).collect();
        RetryPolicy::for_topics(has_started_reading, opened.unwrap_or_default().concat())
    }

    /// Every table of the group shows the failure, with the commands for the table at fault.
    async fn report_failure(&mut self, error: Error) -> Error {
        let stop_at_fault = match self.tables.iter_mut().find(|table| error.table() == Some(table.name())) {
            Some(table) => Some(table.report_failure(error.clone()).await),
            None => None,
        };
        for status in self.statuses() {
            let stop = match &stop_at_fault {
                Some(stop) => stop.clone(),
                // It does no harm to verify or repair a table that is sound.
                None if error.kind() == ErrorKind::Damaged => {
                    Stop::at(error.clone(), &self.context.warehouse.locate(&status.name))
                }
                None => Stop::anywhere(error.clone()),
            };
            status.set_failed(&stop, self.context.env.clock.now_ms());
            let is_bystander = |table: &&TopicTable| table.name() == status.name && error.table() != Some(table.name());
            if let Some(table) = self.tables.iter().find(is_bystander).filter(|_| !error.is_transient()) {
                table.store_stop(&StoredStop::of_bystander(&stop, &status)).await;
            }
        }
        stop_at_fault.map_or(error, |stop| stop.error)
    }

    async fn release(&mut self) {
        if let Some(mut group) = self.ended_pipeline.take() {
            group.abort().await;
        }
    }

    fn statuses(&self) -> Vec<Arc<TableStatus>> {
        self.context.statuses.of_group(&self.name)
    }
}

impl GroupJob {
    /// `topics` brings the tables' topics and the transaction topic, and is closed once no more can come.
    pub fn new(context: Arc<JobContext>, name: String, topics: UnboundedReceiver<Arc<dyn Topic>>) -> Result<Self> {
        let transaction_topic_name =
            context.config.transaction_topic(&name).ok_or_else(|| Error::internal("a group has no table"))?;
        Ok(Self {
            context,
            name,
            transaction_topic_name,
            new_topics: Some(topics),
            transaction_topic: None,
            has_skipped_transactions: false,
            starting: FuturesUnordered::new(),
            tables: Vec::new(),
            resyncs: Vec::new(),
            healers: Vec::new(),
            ended_pipeline: None,
        })
    }

    /// Drives the pipeline, and gives it each topic as that becomes ready.
    async fn feed(&mut self, group: &mut Group, supervision: &Supervision) -> Result<Ending> {
        let cancel = &supervision.cancel;
        self.resyncs.clear();
        self.healers.clear();
        let mut running_healers = JoinSet::new();
        let mut watched_resyncs: FuturesUnordered<BoxFuture<'static, (usize, ResyncWatch)>> = FuturesUnordered::new();
        for table in std::mem::take(&mut self.tables) {
            self.start_table(table, group, supervision.mode);
        }
        self.read_transaction_topic(group).await?;
        loop {
            if self.new_topics.is_none() && self.starting.is_empty() && group.has_read_all() {
                let ending = group.finish().await?;
                return if ending == Ending::Finished { self.finish_tables().await } else { Ok(ending) };
            }
            if supervision.mode == RunMode::Continuous {
                let watch =
                    |(index, resync): (usize, ResyncWatch)| async move { (index, resync.until_over().await) }.boxed();
                watched_resyncs.extend(self.resyncs.drain(..).map(watch));
                for (_, healer) in self.healers.drain(..) {
                    running_healers.spawn(healer.run());
                }
            }
            tokio::select! {
                biased;
                () = cancel.cancelled() => return group.cancel().await,
                topic = async { self.new_topics.as_mut()?.recv().await }, if self.new_topics.is_some() => match topic {
                    None => self.new_topics = None,
                    Some(topic) if topic.name() == self.transaction_topic_name => {
                        self.transaction_topic = Some(topic);
                        self.read_transaction_topic(group).await?;
                    }
                    Some(topic) => self.start_table(TopicTable::new(self.context.clone(), topic)?, group, supervision.mode),
                },
                Some(outcome) = self.starting.next() => {
                    self.add_table(outcome, group)?;
                    if self.has_skipped_transactions && group.has_new_table() {
                        return Ok(Ending::Restart);
                    }
                }
                Some((index, resync)) = watched_resyncs.next() => {
                    group.abort().await;
                    return self.finish_resync(index, resync).await.map(|()| Ending::Restart);
                }
                Some(ended) = running_healers.join_next() => {
                    group.abort().await;
                    return ended.map(|()| Ending::Restart).map_err(Error::internal);
                }
                event = group.next_event() => {
                    if let Some(ending) = group.handle(event).await? {
                        return Ok(ending);
                    }
                }
            }
        }
    }

    /// Ends a bounded run, with each table's resync or healing.
    async fn finish_tables(&mut self) -> Result<Ending> {
        let resyncs = self.resyncs.drain(..).map(|(index, resync)| (index, Some(resync), None));
        let healers = self.healers.drain(..).map(|(index, healer)| (index, None, Some(healer)));
        for (index, resync, healer) in Vec::from_iter(resyncs.chain(healers)) {
            let table = &self.tables[index];
            let ending = table.finish(resync, healer).await.map_err(|error| error.in_table(table.name()))?;
            if ending != Ending::Finished {
                return Ok(ending);
            }
        }
        Ok(Ending::Finished)
    }

    async fn finish_resync(&mut self, index: usize, resync: ResyncWatch) -> Result<()> {
        let table = &self.tables[index];
        table.finish_resync(resync).await.map_err(|error| error.in_table(table.name()))
    }

    fn start_table(&mut self, mut table: TopicTable, group: &mut Group, mode: RunMode) {
        group.expect(table.topic_name());
        let start = async move {
            let started = table.start(mode).await;
            StartOutcome { table, started }
        };
        self.starting.push(start.boxed());
    }

    /// A table that has failed to start is kept for the next try. A topic that is no table's is dropped.
    fn add_table(&mut self, StartOutcome { table, started }: StartOutcome, group: &mut Group) -> Result<()> {
        let Some(started) = started.transpose() else { return Ok(()) };
        let added = started.and_then(|StartedTable { runtime, subscription, resync, healer }| {
            self.healers.extend(healer.map(|healer| (self.tables.len(), healer)));
            self.resyncs.extend(resync.map(|resync| (self.tables.len(), resync)));
            let decoder = table.decoder_for(runtime.table())?;
            group.add_table(runtime, table.config(), decoder, subscription);
            Ok(())
        });
        let added = added.map_err(|error| error.in_table(table.name()));
        self.tables.push(table);
        added
    }

    async fn read_transaction_topic(&mut self, group: &mut Group) -> Result<()> {
        let Some(topic) = &self.transaction_topic else { return Ok(()) };
        let start = if topic.can_rewind() {
            transaction_topic_start(&self.context, &self.name).await?
        } else {
            SourceState::default()
        };
        self.has_skipped_transactions = !start.offsets.is_empty();
        let subscription = match topic.subscribe(&start).await {
            // The stored offsets only spare reading, so it does no harm if they have expired.
            Err(error) if error.kind() == ErrorKind::Input => topic.subscribe(&SourceState::default()).await?,
            subscribed => subscribed?,
        };
        let decoder = Decoder::for_side_topic(topic.name(), self.context.registry.clone())?;
        group.add_transaction_topic(decoder, subscription);
        Ok(())
    }
}

/// Where the group's last commit stood in the transaction topic, unless a table is new or may have been rewound.
async fn transaction_topic_start(context: &JobContext, group: &str) -> Result<SourceState> {
    let ledger = LedgerLocation::of_group(&context.warehouse, group).await?.open(&context.env, "")?;
    let mut start = SourceState::default();
    let mut rewound = Vec::new();
    for name in ledger.members().await?.keys() {
        let Some(table) = Table::find(&context.warehouse.child(name)?, &context.env).await? else { continue };
        let state = table.state();
        if state.source.boundaries.is_empty() {
            return Ok(SourceState::default());
        }
        if state.source.seeks > 0 {
            rewound.extend(state.source.boundaries.clone());
        }
        for (&partition, &offset) in &state.source.boundaries {
            start.offsets.entry(partition).and_modify(|next| *next = offset.max(*next)).or_insert(offset);
        }
    }
    for (partition, offset) in rewound {
        start.offsets.entry(partition).and_modify(|next| *next = offset.min(*next));
    }
    Ok(start)
}
