//! An object store that fails in every way that a real one can.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

/// The longest that a call stalls, or that a put lands after it was given up.
pub const LATEST_MS: u64 = 3000;

/// The dice that all of a run's chances come from, and what has happened so far.
pub struct Fate {
    pub random: StdRng,
    /// The chance that a call goes wrong.
    pub fault_rate: f64,
    /// A hash of every call in order, by which two runs are compared.
    pub trace: u64,
    pub calls: u64,
    pub faults: u64,
    /// Every ledger entry that was ever decided, by its path.
    pub entries: BTreeMap<Path, serde_json::Value>,
}

impl Fate {
    pub fn new(random: StdRng, fault_rate: f64) -> Self {
        Self { random, fault_rate, trace: 0, calls: 0, faults: 0, entries: BTreeMap::new() }
    }
}

#[derive(Clone)]
pub struct FaultyStore {
    pub files: Arc<InMemory>,
    pub fate: Arc<Mutex<Fate>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// The call does nothing, and fails.
    Before,
    /// It takes effect, and fails.
    After,
    /// It fails, and takes effect later.
    Late,
    /// S3's 409: a create-only put is told that the file exists, and nothing is stored.
    Contended,
    /// The client sends it again by itself, and meets its own file.
    Repeated,
    Stall,
}

impl FaultyStore {
    fn draw(&self, path: &Path) -> (Fault, [Duration; 2]) {
        let fate = &mut *self.fate.lock().unwrap();
        fate.trace = xxhash_rust::xxh3::xxh3_64_with_seed(path.as_ref().as_bytes(), fate.trace);
        let faults = [Fault::Before, Fault::After, Fault::Late, Fault::Contended, Fault::Repeated, Fault::Stall];
        let fault = if fate.random.random_bool(fate.fault_rate) {
            faults[fate.random.random_range(0..faults.len())]
        } else {
            Fault::None
        };
        (fate.calls, fate.faults) = (fate.calls + 1, fate.faults + u64::from(fault != Fault::None));
        let there = if matches!(fault, Fault::Late | Fault::Stall) { LATEST_MS } else { 4 };
        (fault, [there, 4].map(|most| Duration::from_millis(fate.random.random_range(0..most))))
    }

    /// The effect runs as a task of its own, so it happens even if the caller crashes meanwhile.
    async fn call<T, F>(&self, path: &Path, effect: impl FnOnce(Arc<InMemory>, Fault) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (fault, [there, back]) = self.draw(path);
        let failure = || Err(Error::Generic { store: "simulated", source: "injected fault".into() });
        if fault == Fault::Before {
            sleep(back).await;
            return failure();
        }
        let effect = effect(self.files.clone(), fault);
        let landing = tokio::spawn(async move {
            sleep(there).await;
            effect.await
        });
        let result = if fault == Fault::Late { failure() } else { landing.await.unwrap() };
        sleep(back).await;
        if fault == Fault::After { failure() } else { result }
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (path, fate) = (location.clone(), self.fate.clone());
        self.call(location, |files, fault| async move {
            if fault == Fault::Contended && options.mode == PutMode::Create {
                return Err(Error::AlreadyExists { path: path.to_string(), source: "409".into() });
            }
            if path.as_ref().contains("/ledger/") {
                let entry = || serde_json::from_slice(&bytes::Bytes::from(payload.clone())).unwrap();
                fate.lock().unwrap().entries.entry(path.clone()).or_insert_with(entry);
            }
            if fault == Fault::Repeated {
                files.put_opts(&path, payload.clone(), options.clone()).await?;
            }
            files.put_opts(&path, payload, options).await
        })
        .await
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let path = location.clone();
        self.call(location, |files, _| async move { files.get_opts(&path, options).await }).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |location: Path| {
            let (store, path) = (store.clone(), location.clone());
            async move { store.call(&location, |files, _| async move { files.delete(&path).await.map(|()| path) }).await }
        };
        locations.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (store, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let list = async move {
            store.call(&prefix.clone(), |files, _| async move { files.list(Some(&prefix)).try_collect().await }).await
        };
        // No store promises an order.
        stream::once(list)
            .map_ok(|found: Vec<ObjectMeta>| stream::iter(found.into_iter().rev().map(Ok)))
            .try_flatten()
            .boxed()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("no file here is large enough")
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        unreachable!("varved lists whole trees")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("varved copies nothing")
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FaultyStore")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
