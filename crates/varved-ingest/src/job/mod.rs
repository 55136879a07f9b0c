//! Jobs, and the loop that supervises them.
//!
//! A job is what starts, fails and stops as a whole: a topic's table, a group of tables, or a derived table. Each try
//! at a job starts from what is stored, so every failure has the same cure, which is to drop the try and begin another.
//! [`supervise`] decides when:
//!
//! | The try ended with | A continuous run | A bounded run |
//! |---|---|---|
//! | [`Ending::Finished`] or [`Ending::Cancelled`] | returns | returns |
//! | [`Ending::Restart`] | backs off | backs off |
//! | A transient error | backs off | backs off, within the job's [`OutageLimit`] |
//! | Any other error | waits as [`AfterStop`] says | returns the error |

mod context;
mod group;
mod resync;
mod retry;
mod topic;
mod topic_table;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use varved_core::env::{Backoff, Env};
use varved_core::{Error, Result};

use crate::status::{self, TableStatus};
pub use context::{CatalogGuard, CatalogHook, JobContext, TableNames};
pub use group::GroupJob;
pub use resync::request_snapshots_of_missing_topics;
use retry::StopLog;
pub use retry::{AfterStop, CommandWatch, OutageLimit, RetryPolicy};
pub use topic::TopicJob;
pub use topic_table::{is_table_topic, needs_whole_topic};

/// Whether a run is meant to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunMode {
    /// The run lasts until it is cancelled, and a stopped table waits to be mended.
    Continuous,
    /// The run ends with the records that are there, and a stopped table makes it fail.
    Bounded,
}

/// Why a try at a job ended, if no error ended it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The source has no more records.
    Finished,
    Cancelled,
    /// The topic or the table's offsets changed, so the job must start again from what is stored.
    Restart,
}

/// What [`supervise`] lends to each try at a job.
pub struct Supervision {
    pub mode: RunMode,
    /// Asks the job to commit what it has buffered, and to end.
    pub cancel: CancellationToken,
    /// The waits between tries. A job that retries or makes progress within a try may use it or reset it.
    pub backoff: Backoff,
}

#[async_trait]
pub trait Job: Send {
    /// What a message calls the job: "table" or "group".
    fn kind(&self) -> &'static str;

    fn name(&self) -> &str;

    /// Makes one try, from what is stored, until the job is cancelled or cannot go on.
    async fn run(&mut self, supervision: &mut Supervision) -> Result<Ending>;

    /// How to retry after the try that has just ended.
    fn retry_policy(&self) -> RetryPolicy;

    /// Shows a try's failure in the status of the job's tables. Returns the error as it is to be logged or returned.
    async fn report_failure(&mut self, error: Error) -> Error;

    /// Releases what the last try still holds, however it ended.
    async fn release(&mut self) {}

    /// The statuses of the tables that the last try ran.
    fn statuses(&self) -> Vec<Arc<TableStatus>>;
}

/// Tries a job until it finishes or is cancelled. Only a bounded run returns an error.
pub async fn supervise(mut job: impl Job, mode: RunMode, env: Arc<Env>, cancel: CancellationToken) -> Result<()> {
    let name = job.name().to_owned();
    let mut supervision = Supervision { mode, cancel, backoff: Backoff::default() };
    let mut stop_log = StopLog::default();
    let first_try_at = Instant::now();
    loop {
        let try_at = Instant::now();
        let outcome = job.run(&mut supervision).await;
        // The policy notes the tables' states before the failure is shown, so that a command that an operator runs in
        // reply is seen as a change.
        let policy = job.retry_policy();
        let outcome = match outcome {
            Ok(ending) => Ok(ending),
            Err(error) => Err(job.report_failure(error).await),
        };
        job.release().await;

        let Supervision { cancel, backoff, .. } = &mut supervision;
        if policy.reset_backoff_after.is_some_and(|duration| try_at.elapsed() > duration) {
            *backoff = Backoff::default();
        }
        let waits_out_outage =
            mode == RunMode::Continuous || policy.outage_limit.allows_another_try(first_try_at.elapsed(), backoff);
        let waited = match outcome {
            Ok(Ending::Finished) => {
                status::resume_all(&job.statuses()).await;

                for status in job.statuses() {
                    status.note_end_of_records();
                }
                return Ok(());
            }
            Ok(Ending::Cancelled) => return Ok(()),
            Ok(Ending::Restart) => cancel.run_until_cancelled(backoff.wait(&env)).await,
            Err(error) if error.is_transient() && waits_out_outage => {
                // The wait is polled first, so that the error is logged even if the job has been cancelled.
                tokio::select! {
                    biased;
                    () = backoff.after(&error, &name, &env) => Some(()),
                    () = cancel.cancelled() => None,
                }
            }
            Err(error) => {
                let error = error.within(format!("{} {name} stopped", job.kind()));
                if mode == RunMode::Bounded {
                    return Err(error);
                }
                stop_log.write(&error);
                cancel.run_until_cancelled(policy.after_stop.wait(error.kind())).await
            }
        };
        if waited.is_none() {
            return Ok(());
        }
    }
}
