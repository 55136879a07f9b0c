//! Sending rows, within the memory budget and whatever the clients do.
//!
//! A stream needs one of a fixed number of permits while it reads. A stream whose client takes nothing is ended, so
//! that it gives its permit up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
use arrow_flight::{FlightData, SchemaAsIpc};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use varved_core::changes::batch_bytes;
use varved_core::schema::conform_array;
use varved_core::{Error, Result};
use varved_table::read::Batches;

use super::to_status;

/// About what reading one file slice holds.
const STREAM_BYTES: usize = 4 << 20;
/// Many clients refuse a message past 4 MiB.
const MESSAGE_BYTES: usize = 2 << 20;
/// How long a client may take nothing while other streams wait for a permit.
const SHORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may take nothing at all.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

/// A stream's rows come in runs, between which it holds no permit.
pub struct Answer {
    pub schema: SchemaRef,
    pub runs: BoxStream<'static, Result<Run>>,
}

pub struct Run {
    /// The rows, whose columns match the schema's by position. Nothing is read before they are polled.
    pub batches: Batches,
    /// Sent after the rows, as the metadata of a batch without rows.
    pub mark: Option<String>,
}

impl Answer {
    pub fn of(schema: SchemaRef, batches: Batches) -> Self {
        Self { schema, runs: stream::iter([Ok(Run { batches, mark: None })]).boxed() }
    }
}

pub struct Streams {
    permits: Semaphore,
    /// How many runs hold a permit or wait for one.
    runs: AtomicUsize,
    capacity: usize,
    stop: CancellationToken,
}

/// Takes a run off the count when it ends.
struct RunGuard<'a>(&'a AtomicUsize);

impl Drop for RunGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Streams {
    pub fn new(memory_bytes: usize, stop: CancellationToken) -> Self {
        let capacity = (memory_bytes / STREAM_BYTES).clamp(4, 64);
        Self { permits: Semaphore::new(capacity), runs: AtomicUsize::new(0), capacity, stop }
    }

    /// Sends an answer from a task of its own. Dropping the returned stream ends that task.
    pub fn send(self: Arc<Self>, answer: Answer) -> BoxStream<'static, Result<FlightData, Status>> {
        let (sender, receiver) = mpsc::channel(1);
        let mut task = JoinSet::new();
        task.spawn(async move {
            let sent = self.stop.run_until_cancelled(self.send_all(answer, &sender)).await;
            sent.unwrap_or_else(|| Err(Error::unavailable("the server is stopping")))
        });
        let next = |(mut receiver, mut task): (mpsc::Receiver<FlightData>, JoinSet<Result<()>>)| async move {
            let item = match receiver.recv().await {
                Some(message) => Ok(message),
                None => Err(to_status(task.join_next().await?.map_err(Error::internal).flatten().err()?)),
            };
            Some((item, (receiver, task)))
        };
        stream::unfold((receiver, task), next).fuse().boxed()
    }

    async fn send_all(&self, Answer { schema, mut runs }: Answer, to: &mpsc::Sender<FlightData>) -> Result<()> {
        self.send_message(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()).into(), to).await?;
        while let Some(Run { mut batches, mark }) = runs.try_next().await? {
            self.runs.fetch_add(1, Ordering::Relaxed);
            let _guard = RunGuard(&self.runs);
            let _permit = self.permits.acquire().await.map_err(Error::internal)?;
            while let Some(batch) = batches.try_next().await? {
                self.send_batch(&batch, &schema, to).await?;
            }
            if let Some(mark) = mark {
                self.send_message(encoded(&RecordBatch::new_empty(schema.clone()))?.with_app_metadata(mark), to)
                    .await?;
            }
        }
        Ok(())
    }

    /// Sends a batch in the schema's types, halving it until each piece fits a message.
    async fn send_batch(&self, batch: &RecordBatch, schema: &SchemaRef, to: &mpsc::Sender<FlightData>) -> Result<()> {
        let columns =
            batch.columns().iter().zip(schema.fields()).map(|(array, field)| conform_array(array, field.data_type()));
        let mut pending = vec![RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?];
        while let Some(rows) = pending.pop() {
            let half = rows.num_rows() / 2;
            if half > 0 && batch_bytes(&rows) > MESSAGE_BYTES {
                pending.extend([rows.slice(half, rows.num_rows() - half), rows.slice(0, half)]);
            } else {
                self.send_message(encoded(&rows)?, to).await?;
            }
        }
        Ok(())
    }

    async fn send_message(&self, message: FlightData, to: &mpsc::Sender<FlightData>) -> Result<()> {
        let started_at = Instant::now();
        loop {
            if let Ok(room) = timeout(SHORT_TIMEOUT, to.reserve()).await {
                room.map_err(|_| Error::unavailable("the client has left"))?.send(message);
                return Ok(());
            }
            if self.runs.load(Ordering::Relaxed) > self.capacity || started_at.elapsed() > LONG_TIMEOUT {
                return Err(Error::unavailable("the client took no rows for too long, so its stream was ended"));
            }
        }
    }
}

/// No type that we send has a dictionary.
fn encoded(rows: &RecordBatch) -> Result<FlightData> {
    let mut dictionaries = DictionaryTracker::new(false);
    let options = IpcWriteOptions::default();
    Ok(IpcDataGenerator::default().encode(rows, &mut dictionaries, &options, &mut Default::default())?.1.into())
}
