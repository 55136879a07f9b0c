//! The job of a table that is in no group: one topic, read through one pipeline.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::OptionFuture;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use varved_core::{Error, Result};

use super::resync::ResyncWatch;
use super::topic_table::{StartedTable, TopicTable};
use super::{Ending, Job, JobContext, RetryPolicy, RunMode, Supervision};
use crate::heal::Healer;
use crate::pipeline;
use crate::runtime::TableRuntime;
use crate::source::Subscription;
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

    async fn start_and_read(&mut self, supervision: &Supervision) -> Result<Ending> {
        let Supervision { cancel, mode, .. } = supervision;
        let Some(started) = cancel.run_until_cancelled(self.table.start(*mode)).await else {
            return Ok(Ending::Cancelled);
        };
        let Some(StartedTable { runtime, subscription, resync, healer }) = started? else {
            return Ok(Ending::Finished);
        };
        self.has_started_reading = true;
        let reading = self.read(runtime, subscription, cancel);
        if *mode == RunMode::Bounded {
            let ending = reading.await?;
            if ending != Ending::Finished {
                return Ok(ending);
            }
            return cancel
                .run_until_cancelled(self.table.finish(resync, healer))
                .await
                .unwrap_or(Ok(Ending::Cancelled));
        }
        let mut healing = JoinSet::from_iter(healer.map(Healer::run));
        let ended_resync = tokio::select! {
            biased;
            Some(resync) = OptionFuture::from(resync.map(ResyncWatch::until_over)) => Some(resync),
            Some(ended) = healing.join_next() => ended.map(|()| None).map_err(Error::internal)?,
            ending = reading => return ending,
        };
        if let Some(resync) = ended_resync {
            self.table.finish_resync(resync).await?;
        }
        Ok(Ending::Restart)
    }

    async fn read(
        &mut self,
        runtime: TableRuntime,
        subscription: Subscription,
        cancel: &CancellationToken,
    ) -> Result<Ending> {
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
        let error = match self.start_and_read(supervision).await {
            Err(_) if self.table.has_lost_staging().await => return Ok(Ending::Restart),
            Err(error) => error,
            ended => return ended,
        };
        let healed = supervision.cancel.run_until_cancelled(self.table.heal(error, supervision.mode)).await;
        healed.unwrap_or(Ok(Ending::Cancelled))
    }

    fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy::for_topics(self.has_started_reading, self.table.watched().unwrap_or_default())
    }

    async fn report_failure(&mut self, error: Error) -> Error {
        self.table.report_failure(error).await.error
    }

    fn statuses(&self) -> Vec<Arc<TableStatus>> {
        Vec::from_iter(self.table.status_if_opened())
    }
}
