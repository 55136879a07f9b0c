//! Lets a reader see the records that a pipeline holds, and has not committed yet.

use std::collections::BTreeMap;
use std::sync::Mutex;

use tokio::sync::{mpsc, oneshot};
use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::env::lock;
use varved_table::read::{self, Scan, Selection};
use varved_table::table::Table;
use varved_table::write::{self, Origin};

/// Where a pipeline sends its records, in the order of reading.
pub type Request = oneshot::Sender<(Origin, Vec<ChangeBatch>)>;

/// The running pipelines, by their tables' ids.
#[derive(Default)]
pub struct Pipelines(Mutex<BTreeMap<String, mpsc::Sender<Request>>>);

impl Pipelines {
    pub(super) fn join(&self, table: &Table) -> mpsc::Receiver<Request> {
        let (sender, requests) = mpsc::channel(1);
        lock(&self.0).insert(table.state().id.clone(), sender);
        requests
    }

    /// The stored rows, merged by key with those in memory. The merging is done by the caller's task.
    pub async fn scan(&self, table: &Table) -> Result<Scan> {
        let (pipeline, (request, answer)) = (lock(&self.0).get(&table.state().id).cloned(), oneshot::channel());
        if let Some(pipeline) = pipeline
            && pipeline.send(request).await.is_ok()
            && let Ok((origin, records)) = answer.await
        {
            return write::preview(table, &origin, records).await;
        }
        read::scan(table, table.refresh().await?, Selection::default()).await
    }
}
