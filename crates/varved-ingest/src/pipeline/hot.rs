//! Lets a reader see the records that a pipeline holds, and has not committed yet.

use std::collections::BTreeMap;
use std::sync::Mutex;

use tokio::sync::{mpsc, oneshot};
use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::env::lock;
use varved_table::read::{self, Scan, Selection};
use varved_table::table::Table;
use varved_table::write::{self, TopicInfo};

/// A hot read's request, which the pipeline answers on this channel.
pub(super) type Request = oneshot::Sender<Uncommitted>;

pub(super) struct Uncommitted {
    pub origin: TopicInfo,
    /// In the order of reading.
    pub records: Vec<ChangeBatch>,
}

/// The running pipelines, by their tables' ids.
#[derive(Default)]
pub struct Pipelines(Mutex<BTreeMap<String, mpsc::Sender<Request>>>);

impl Pipelines {
    pub(super) fn register(&self, table: &Table) -> mpsc::Receiver<Request> {
        let (sender, requests) = mpsc::channel(1);
        lock(&self.0).insert(table.state().id.clone(), sender);
        requests
    }

    /// The stored rows, merged by key with those in memory. The caller's task does the merging, so the
    /// pipeline is not held up.
    pub async fn scan(&self, table: &Table) -> Result<Scan> {
        let pipeline = lock(&self.0).get(&table.state().id).cloned();
        let (request, answer) = oneshot::channel();
        if let Some(pipeline) = pipeline
            && pipeline.send(request).await.is_ok()
            && let Ok(Uncommitted { origin, records }) = answer.await
        {
            return write::preview(table, &origin, records).await;
        }
        read::scan(table, table.refresh().await?, Selection::default()).await
    }
}
