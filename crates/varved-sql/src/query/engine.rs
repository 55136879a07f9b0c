//! What all queries of a process share: their threads, their memory and the open tables.
//!
//! The threads are not those that ingest, and the system runs them only when those leave it room.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::ObjectStore;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use url::Url;
use varved_core::config::is_plain_name;
use varved_core::env::{Env, lock};
use varved_core::error::Cause;
use varved_core::{Error, Result};
use varved_ingest::status::{TableReport, report_of_warehouse};
use varved_table::place;
use varved_table::storage::Storage;
use varved_table::table::Table;

use super::limits::STACK_BYTES;
use super::pool::Pool;
use super::{Access, from_datafusion, to_datafusion};

pub struct Engine {
    pub(crate) warehouse: Storage,
    pub(crate) env: Arc<Env>,
    /// What joins, sorts and aggregates may hold together, before they spill to disk.
    pub(crate) memory_bytes: usize,
    pool: Arc<dyn MemoryPool>,
    tables: Mutex<BTreeMap<String, Table>>,
    /// `None` only while the engine is dropped.
    runtime: Option<Runtime>,
    pub(crate) threads: Handle,
}

/// How the system ranks an engine's threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// They run only when the process's other threads leave them room.
    Low,
}

impl Engine {
    pub fn new(warehouse: Storage, env: Arc<Env>, memory_bytes: usize, priority: Priority) -> Result<Arc<Self>> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("varved-query")
            .max_blocking_threads(16)
            // Planning recurses over the query.
            .thread_stack_size(STACK_BYTES)
            .on_thread_start(move || {
                if priority == Priority::Low {
                    lower_priority();
                }
            })
            .enable_all()
            .build()
            .map_err(Error::internal)?;
        let pool = Arc::new(Pool::new(memory_bytes));
        let threads = runtime.handle().clone();
        Ok(Arc::new(Self {
            warehouse,
            env,
            memory_bytes,
            pool,
            tables: Mutex::default(),
            runtime: Some(runtime),
            threads,
        }))
    }

    pub(super) fn resources(&self, access: Access) -> Result<Arc<RuntimeEnv>> {
        let stores = Stores { access, known: DefaultObjectStoreRegistry::new() };
        // Without a bound, the first sort to merge its spilled files takes all the memory.
        let files_at_once = (self.memory_bytes >> 22).clamp(2, 32);
        let builder =
            RuntimeEnvBuilder::new().with_memory_pool(self.pool.clone()).with_max_spill_merge_fan_in(files_at_once);
        builder.with_object_store_registry(Arc::new(stores)).build_arc().map_err(from_datafusion)
    }

    /// The names of the warehouse's tables, sorted.
    pub(crate) async fn table_names(&self) -> Result<Vec<String>> {
        let mut names = place::table_names(&self.warehouse, &self.env).await?;
        names.retain(|name| can_name_table(name));
        Ok(names)
    }

    /// How each of the warehouse's tables is doing.
    pub(super) async fn reports(&self) -> Result<Vec<TableReport>> {
        report_of_warehouse(&self.warehouse, &self.env).await
    }

    /// A table at its newest entry, and its name as it is stored, which may differ in case. Nothing outside the
    /// warehouse has a name.
    pub(crate) async fn find(&self, name: &str) -> Result<Option<(String, Table)>> {
        if !can_name_table(name) {
            return Ok(None);
        }
        // Any other name may be that of a file, which cannot be opened as a folder.
        if is_plain_name(name)
            && let Some(table) = self.open(name).await?
        {
            return Ok(Some((name.into(), table)));
        }
        let folders = self.warehouse.folders().await?;
        let lower = name.to_lowercase();
        let in_any_case = || folders.iter().find(|folder| folder.to_lowercase() == lower);
        let Some(name) = folders.iter().find(|folder| *folder == name).or_else(in_any_case).cloned() else {
            return Ok(None);
        };
        Ok(self.open(&name).await?.map(|table| (name, table)))
    }

    /// Like [`Self::find`], but a missing table is an error.
    pub(crate) async fn table(&self, name: &str) -> Result<(String, Table)> {
        match self.find(name).await? {
            Some(found) => Ok(found),
            None => Err(self.no_table(name).await),
        }
    }

    /// The error for a missing table, which suggests the nearest name.
    pub(crate) async fn no_table(&self, name: &str) -> Error {
        let nearest =
            self.table_names().await.unwrap_or_default().into_iter().max_by_key(|known| likeness(name, known));
        let hint = nearest.map_or("it has none at all".into(), |known| format!("the nearest name is `{known}`"));
        Error::input(format!("the warehouse has no table `{name}`; {hint}")).with_cause(Cause::NoSuchTable)
    }

    async fn open(&self, name: &str) -> Result<Option<Table>> {
        let known = lock(&self.tables).get(name).cloned();
        if let Some(table) = known
            && table.is_still_there().await?
        {
            return Ok(Some(table));
        }
        let Some(table) = Table::find(&self.warehouse.child(name)?, &self.env).await? else { return Ok(None) };
        lock(&self.tables).insert(name.into(), table.clone());
        Ok(Some(table))
    }

    /// Does some work on the engine's threads. Dropping the future ends it.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let mut task = JoinSet::new();
        task.spawn_on(work, &self.threads);
        task.join_next().await.ok_or_else(|| Error::internal("a task is lost"))?.map_err(Error::internal)?
    }

    /// Runs a stream on the engine's threads, one item ahead of its reader. Dropping the result ends it.
    pub(crate) fn stream<T: Send + 'static>(
        self: &Arc<Self>,
        mut items: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        let (sender, receiver) = mpsc::channel(1);
        let mut task = JoinSet::new();
        let send = async move {
            while let Some(item) = items.next().await {
                if sender.send(item).await.is_err() {
                    break;
                }
            }
        };
        task.spawn_on(send, &self.threads);
        // The stream holds the engine, so that its threads outlive the work.
        let receive = |(mut receiver, mut task, engine): (mpsc::Receiver<_>, JoinSet<()>, Arc<Self>)| async move {
            let item = match receiver.recv().await {
                Some(item) => item,
                // The task has ended. The stream ends too, unless the task panicked.
                None => Err(Error::internal(task.join_next().await?.err()?)),
            };
            Some((item, (receiver, task, engine)))
        };
        stream::unfold((receiver, task, self.clone()), receive).fuse().boxed()
    }
}

/// Whether a name can be that of a folder directly in the warehouse that is not hidden.
fn can_name_table(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(|letter: char| letter == '/' || letter.is_control())
}

/// Scores how well a `known` table's name matches what the user wrote.
///
/// A table is named after its whole topic, such as `shop_public_orders`, and a user tends to write only the last part.
/// So the best match of any run of its words counts first, and then that of its end.
fn likeness(written: &str, known: &str) -> [u32; 3] {
    let written = written.to_lowercase();
    let known = known.to_lowercase();
    let separators = || known.match_indices(['_', '-', '.', ' ']).map(|(at, _)| at);
    let starts: Vec<usize> = [0].into_iter().chain(separators().map(|at| at + 1)).collect();
    let score = |part: &str| (strsim::jaro_winkler(&written, part) * 1e6) as u32;
    let best_up_to =
        |end: usize| starts.iter().filter_map(|&start| known.get(start..end)).map(score).max().unwrap_or(0);
    let at_end = best_up_to(known.len());
    [separators().map(best_up_to).fold(at_end, u32::max), at_end, score(&known)]
}

impl Drop for Engine {
    /// `shutdown_background` detaches threads while they end, at which glibc can crash (its bug 19951). So another thread
    /// waits for them. That one gets the runtime only after it has itself been detached.
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        let (sender, receiver) = std::sync::mpsc::channel();
        drop(std::thread::Builder::new().spawn(move || drop(receiver.recv())));
        if let Err(std::sync::mpsc::SendError(runtime)) = sender.send(runtime) {
            runtime.shutdown_background();
        }
    }
}

/// Only Linux gives each thread a priority of its own.
#[expect(unsafe_code, reason = "the standard library cannot set a priority")]
fn lower_priority() {
    if cfg!(target_os = "linux") {
        // SAFETY: it takes no pointer. A failure leaves the priority as it was.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 19) };
    }
}

/// Where plain files may be: anywhere that the environment has credentials for, or for a remote caller nowhere.
#[derive(Debug)]
struct Stores {
    access: Access,
    known: DefaultObjectStoreRegistry,
}

impl ObjectStoreRegistry for Stores {
    fn register_store(&self, url: &Url, store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        self.known.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> datafusion::error::Result<Arc<dyn ObjectStore>> {
        if self.access != Access::Local {
            return Err(to_datafusion(Error::input("files cannot be reached from here")));
        }
        self.known.get_store(url).or_else(|_| {
            let store = Storage::open(url.as_str(), &BTreeMap::new()).map_err(to_datafusion)?.store();
            self.known.register_store(url, store.clone());
            Ok(store)
        })
    }
}
