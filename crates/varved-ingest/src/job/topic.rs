//! The job of a table that is in no group: one topic, read through one pipeline.

use std::sync::Arc;

use async_trait::async_trait;
use varved_core::{Error, Result};

use super::topic_table::{StartedTable, TopicTable};
use super::{Ending, Job, JobContext, RetryPolicy, RunMode, Supervision};
use crate::pipeline;
use crate::source::Topic;
use crate::status::{self, TableStatus};

pub struct TopicJob {
    context: Arc<JobContext>,
    table: TopicTable,
    /// Whether any try has come as far as reading.
    has_started_reading: bool,
}

impl TopicJob {
    pub fn new(context: Arc<JobContext>, topic: Arc<dyn Topic>) -> Result<Self> {
        let table = TopicTable::new(context.clone(), topic)?;
        Ok(Self { context, table, has_started_reading: false })
    }
}

#[async_trait]
impl Job for TopicJob {
    fn kind(&self) -> &'static str {
        "table"
    }

    fn name(&self) -> &str {
        self.table.name()
    }

    async fn run(&mut self, supervision: &mut Supervision) -> Result<Ending> {
        let cancel = &supervision.cancel;
        let Some(started) = cancel.run_until_cancelled(self.table.start()).await else { return Ok(Ending::Cancelled) };
        let Some(StartedTable { runtime, subscription }) = started? else { return Ok(Ending::Finished) };
        self.has_started_reading = true;

        let decoder = self.table.decoder_for(runtime.table())?;
        let status = self.table.status();
        let is_stopped = status.details().is_stopped();
        let pipelines = self.context.pipelines.as_deref();
        tokio::select! {
            biased;
            ending = pipeline::run(runtime, self.table.config(), decoder, subscription, pipelines, cancel) => ending,
            never = status::resume_once_past_cause(|| vec![status.clone()]), if is_stopped => match never {},
        }
    }

    fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy::for_topics(self.has_started_reading, self.table.opened().cloned())
    }

    async fn report_failure(&mut self, error: Error, mode: RunMode) -> Error {
        self.table.report_failure(error, mode).await.error
    }

    fn statuses(&self) -> Vec<Arc<TableStatus>> {
        Vec::from_iter(self.table.status_if_opened())
    }
}
