//! A table's files, on a disk or in an object store.
//!
//! Paths are relative to the table and use `/`. A failed put may still land later, so nothing here takes a failure to
//! mean that nothing was stored.

mod aws_profile;
mod aws_role;
mod file;
mod list;
mod local;
mod lock;
mod open;
mod options;
mod upload;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use url::Url;
use varved_core::config::Secret;
use varved_core::env::{Call, Metrics};
use varved_core::error::with_causes;
use varved_core::{Error, ErrorKind, Result};

pub use aws_role::aws_endpoint;
pub use file::{CHUNK_BYTES, FileLocator, FileReader, StoredFile};
pub use list::{inner_tables, without_inner_tables};
pub use open::AwsLogin;
pub use upload::Upload;

/// How many requests one task keeps in flight.
pub const PARALLEL_REQUESTS: usize = 16;
const CREATE_TRIES: u32 = 5;

/// A folder in a store.
#[derive(Clone)]
pub struct Storage {
    store: Arc<dyn ObjectStore>,
    root: Path,
    /// The location as the user wrote it, for messages.
    location: Arc<str>,
    /// The folder's absolute path, if it is on a local disk.
    local_folder: Option<Arc<PathBuf>>,
    signer: Option<Arc<dyn Signer>>,
    /// The `[storage]` options that it was opened with.
    options: Arc<BTreeMap<String, Secret>>,
    metrics: Arc<Metrics>,
}

/// The outcome of a create-only put.
#[must_use]
#[derive(Debug, PartialEq, Eq)]
pub enum Created {
    /// The file holds our bytes.
    Won,
    /// It holds another writer's.
    Lost,
}

impl Storage {
    /// The root of any store.
    pub fn new(store: Arc<dyn ObjectStore>, location: &str) -> Self {
        Self {
            store,
            root: Path::default(),
            location: location.into(),
            local_folder: None,
            signer: None,
            options: Arc::default(),
            metrics: Arc::default(),
        }
    }

    /// The same folder, with all work on it and below it counted in these metrics.
    pub fn with_metrics(self, metrics: Arc<Metrics>) -> Self {
        Self { metrics, ..self }
    }

    pub fn metrics(&self) -> &Arc<Metrics> {
        &self.metrics
    }

    /// Counts one call in the metrics, and returns the store to make it on.
    fn for_call(&self, call: Call) -> &Arc<dyn ObjectStore> {
        self.metrics.count(call);
        &self.store
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    pub fn child(&self, name: &str) -> Result<Self> {
        let local_folder = self.local_folder.as_ref().map(|folder| Arc::new(folder.join(name)));
        Ok(Self { root: self.object_path(name)?, location: self.locate(name).into(), local_folder, ..self.clone() })
    }

    pub fn name(&self) -> &str {
        self.root.filename().unwrap_or_default()
    }

    pub fn parent(&self) -> Result<Self> {
        let root = self.root.parent().ok_or_else(|| Error::input(format!("{} lies in no warehouse", self.location)))?;
        let local_folder =
            self.local_folder.as_ref().and_then(|folder| folder.parent()).map(|folder| Arc::new(folder.into()));
        Ok(Self { root, location: self.locate("..").into(), local_folder, ..self.clone() })
    }

    pub(crate) fn is_local(&self) -> bool {
        self.local_folder.is_some()
    }

    pub(crate) fn is_on_azure(&self) -> bool {
        ["az://", "abfs://", "abfss://"].iter().any(|scheme| self.location.starts_with(scheme))
    }

    pub(crate) fn lies_within(&self, other: &Self) -> bool {
        match self.local_folder.as_ref().zip(other.local_folder.as_ref()) {
            Some((inner, outer)) => inner.starts_with(&**outer),
            None => self.locate("").starts_with(&other.locate("")),
        }
    }

    /// A path as the user would write it.
    pub fn locate(&self, path: &str) -> String {
        format!("{}/{path}", self.location.trim_end_matches('/'))
    }

    pub fn store(&self) -> Arc<dyn ObjectStore> {
        self.store.clone()
    }

    /// A path as another process would find it.
    pub fn url(&self, path: &str) -> Result<Url> {
        let url = match &self.local_folder {
            Some(folder) => Url::from_file_path(&**folder).ok(),
            None => Url::parse(&self.location).ok(),
        };
        let no_url = || Error::input(format!("{} has no URL", self.location));
        let mut url = url.ok_or_else(no_url)?;
        let names = path.split('/').filter(|name| !name.is_empty());
        url.path_segments_mut().map_err(|()| no_url())?.pop_if_empty().extend(names);
        Ok(url)
    }

    /// A path as Spark takes it, which is not percent-encoded.
    pub(crate) fn hadoop_path(&self, path: &str) -> Result<String> {
        let root = match &self.local_folder {
            Some(folder) => format!("file://{}", folder.display()),
            None => {
                let url = self.url("")?;
                let scheme = if url.scheme() == "s3" { "s3a" } else { url.scheme() };
                format!("{scheme}://{}/{}", url.authority(), self.root)
            }
        };
        Ok(format!("{}/{path}", root.trim_end_matches('/')).trim_end_matches('/').into())
    }

    /// Fails on an `az://` URL. It does not name its account, so other engines cannot find the folder by it.
    pub fn require_named_account(&self) -> Result<()> {
        if !self.location.starts_with("az://") {
            return Ok(());
        }
        Err(Error::input(format!(
            "other engines cannot read {}; write it as abfss://<container>@<account>.dfs.core.windows.net/<path>",
            self.location
        )))
    }

    /// The folder as Iceberg's metadata names it. That is as Spark takes it, but with the usual scheme for S3.
    pub fn iceberg_location(&self) -> Result<String> {
        self.require_named_account()?;
        let location = self.hadoop_path("")?;
        Ok(location.strip_prefix("s3a://").map_or(location.clone(), |rest| format!("s3://{rest}")))
    }

    /// An HTTP URL that reads the file for a while, without credentials. A local disk has none.
    pub async fn presign(&self, path: &str, lifetime: Duration) -> Result<Option<Url>> {
        let Some(signer) = &self.signer else { return Ok(None) };
        let signed = signer.signed_url(reqwest::Method::GET, &self.object_path(path)?, lifetime).await;
        signed.map(Some).map_err(|error| self.failure("presign", path, &error))
    }

    /// The store's own name for a path that is relative to this folder.
    fn object_path(&self, path: &str) -> Result<Path> {
        Path::parse(format!("{}/{path}", self.root)).map_err(Error::input)
    }

    /// Counts a failed call, and turns it into an error whose kind says whether another try may help.
    fn failure(&self, verb: &str, path: &str, error: &object_store::Error) -> Error {
        use object_store::Error as E;
        self.metrics.store_errors.inc();
        let kind = match error {
            E::PermissionDenied { .. }
            | E::Unauthenticated { .. }
            | E::NotImplemented { .. }
            | E::NotSupported { .. } => ErrorKind::Input,
            _ if local::is_permanent(error) => ErrorKind::Input,
            _ => ErrorKind::Unavailable,
        };
        Error::new(kind, format!("cannot {verb} {}: {}", self.locate(path), with_causes(error))).naming_file(path)
    }

    /// A whole file, if it exists.
    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let object = self.object_path(path)?;
        let read = async { self.for_call(Call::Get).get(&object).await?.bytes().await };
        self.unless_missing(path, read.await)
    }

    /// A part of a file, if the file exists. It is short if the file is.
    pub(crate) async fn get_range(&self, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        if let Some(folder) = &self.local_folder {
            return self.read_on_disk(folder, path, range).await;
        }
        let start = range.start;
        let read = self.for_call(Call::Get).get_range(&self.object_path(path)?, range).await;
        match self.unless_missing(path, read) {
            // Stores refuse a range that starts past the end, each with an error of its own.
            Err(_) if self.size(path).await.is_ok_and(|size| size.is_some_and(|size| size <= start)) => {
                Ok(Some(Bytes::new()))
            }
            other => other,
        }
    }

    pub async fn size(&self, path: &str) -> Result<Option<u64>> {
        self.unless_missing(path, self.for_call(Call::Head).head(&self.object_path(path)?).await.map(|meta| meta.size))
    }

    fn unless_missing<T>(&self, path: &str, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(found) => Ok(Some(found)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failure("read", path, &error)),
        }
    }

    /// Stores a file whole and durably, in place of any other.
    pub async fn put(&self, path: &str, bytes: impl Into<PutPayload>) -> Result<()> {
        let put = self.for_call(Call::Put).put(&self.object_path(path)?, bytes.into()).await;
        put.map(drop).map_err(|error| self.failure("write", path, &error))
    }

    /// Stores a file unless one of that name exists. The bytes must differ from those of any other writer.
    ///
    /// Only a success can be taken at its word. `AlreadyExists` may be our own put, which the client sent twice, or
    /// S3's 409, which stores nothing; after a timeout the put may land at any time. So every failure is settled by
    /// reading the file back. An error from here means that the outcome is still unknown.
    pub async fn create(&self, path: &str, bytes: Bytes) -> Result<Created> {
        let object = self.object_path(path)?;
        let mut tries = 0;
        loop {
            let put = self.for_call(Call::Put).put_opts(&object, bytes.clone().into(), PutMode::Create.into()).await;
            let Err(error) = put else { return Ok(Created::Won) };
            if let Ok(Some(found)) = self.get(path).await {
                return Ok(if found == bytes { Created::Won } else { Created::Lost });
            }
            let error = self.failure("write", path, &error);
            tries += 1;
            if tries == CREATE_TRIES || !error.is_transient() {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(20) * tries).await;
        }
    }

    /// Refuses a store on which two writers could both create one file.
    pub async fn require_create_only(&self, probe: &str) -> Result<()> {
        let object = self.object_path(probe)?;
        for _ in 0..2 {
            match self.for_call(Call::Put).put_opts(&object, "probe\n".into(), PutMode::Create.into()).await {
                Ok(_) => {}
                Err(object_store::Error::AlreadyExists { .. }) => return Ok(()),
                Err(error) => return Err(self.failure("write", probe, &error)),
            }
        }
        Err(Error::input(format!(
            "the store at {} ignores create-only puts, so two writers could corrupt a table; use one that honours If-None-Match",
            self.location
        )))
    }

    /// Deletes a file, if it exists.
    pub async fn delete(&self, path: &str) -> Result<()> {
        match self.for_call(Call::Delete).delete(&self.object_path(path)?).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failure("delete", path, &error)),
        }
    }

    pub(crate) async fn delete_all(&self, paths: Vec<String>) -> Result<()> {
        let delete = |path: String| async move { self.delete(&path).await };
        stream::iter(paths).map(delete).buffered(PARALLEL_REQUESTS).try_collect().await
    }

    /// Deletes all that lies below a folder, and on a disk the folder too.
    pub(crate) async fn delete_folder(&self, folder: &str) -> Result<()> {
        self.delete_all(self.list(folder).await?).await?;
        if let Some(root) = &self.local_folder {
            // It may be gone, or being written to. Either way it holds nothing that is needed.
            let _ = tokio::fs::remove_dir_all(root.join(folder)).await;
        }
        Ok(())
    }

    /// Copies a file. In an object store its bytes do not pass through this process.
    pub async fn copy(&self, file: &StoredFile, to: String) -> Result<()> {
        if self.is_local() {
            return FileReader::new(self.clone(), file.clone(), 0).copy_to(self, to).await.map(drop);
        }
        let copied = self.for_call(Call::Copy).copy(&self.object_path(&file.path)?, &self.object_path(&to)?).await;
        copied.map_err(|error| self.failure("copy", &file.path, &error))
    }

    /// Stores a small file, and returns what the ledger keeps of it.
    pub(crate) async fn put_checked(&self, path: String, bytes: impl Into<Bytes>) -> Result<StoredFile> {
        let mut upload = Upload::new(self.clone(), path);
        upload.write(bytes).await?;
        upload.finish().await
    }
}
