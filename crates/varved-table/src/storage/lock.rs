//! Keeping rival processes apart where a create-only put cannot: changing a small file in one step, and doing a job
//! alone.
//!
//! A disk has file locks, which end with their process. An object store has conditional puts, on which a lease is
//! built.

use std::fs::{File, TryLockError};
use std::time::Duration;

use bytes::Bytes;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};
use tokio::time::{Instant, sleep, timeout_at};
use varved_core::env::Call;
use varved_core::{Error, ErrorKind, Result};

use super::Storage;

const UPDATE_TRIES: usize = 100;
/// How long an update waits for a file lock, whose holder needs it for one put.
const UPDATE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a job waits for a file lock before it is refused.
const JOB_TIMEOUT: Duration = Duration::from_secs(1);
const FILE_LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// A holder that has not renewed its lease for this long stops its work.
const GIVE_UP_AFTER: Duration = Duration::from_secs(15);
/// A rival that has watched a lease go unrenewed for this long takes it. No clock is shared.
const TAKE_OVER_AFTER: Duration = Duration::from_secs(30);
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// What a lease's file holds between jobs.
const FREE: &[u8] = b"free";

impl Storage {
    /// Replaces a small file with what `change` makes of its content, unless that is `None`.
    ///
    /// No other update comes in between. `change` may be called again, even with its own earlier result.
    pub async fn update(&self, path: &str, change: impl Fn(Option<&[u8]>) -> Result<Option<Bytes>>) -> Result<()> {
        use object_store::Error as E;
        if self.is_local() {
            return self.update_on_disk(path, change).await;
        }
        let object = self.object_path(path)?;
        for _ in 0..UPDATE_TRIES {
            let found = self.get_with_version(path).await?;
            let Some(bytes) = change(found.as_ref().map(|(content, _)| &content[..]))? else { return Ok(()) };
            let mode = found.map_or(PutMode::Create, |(_, version)| PutMode::Update(version));
            match self.for_call(Call::Put).put_opts(&object, bytes.clone().into(), mode.into()).await {
                Ok(_) => return Ok(()),
                Err(E::Precondition { .. } | E::AlreadyExists { .. }) => {}
                // Conditional puts are switched off, so the table's ledger is in PostgreSQL.
                Err(E::NotImplemented { .. }) => return self.put(path, bytes).await,
                Err(error) => return Err(self.failure("write", path, &error)),
            }
        }
        Err(Error::conflict(format!("other processes kept changing {}", self.locate(path))))
    }

    async fn get_with_version(&self, path: &str) -> Result<Option<(Bytes, UpdateVersion)>> {
        let object = self.object_path(path)?;
        let read = async {
            let file = self.for_call(Call::Get).get(&object).await?;
            let version = UpdateVersion { e_tag: file.meta.e_tag.clone(), version: file.meta.version.clone() };
            Ok((file.bytes().await?, version))
        };
        self.unless_missing(path, read.await)
    }

    async fn update_on_disk(&self, path: &str, change: impl Fn(Option<&[u8]>) -> Result<Option<Bytes>>) -> Result<()> {
        if change(self.get(path).await?.as_deref())?.is_none() {
            return Ok(());
        }
        let lock = self.lock_file(&format!("{path}.lock"), UPDATE_TIMEOUT).await?;
        let Some(bytes) = change(self.get(path).await?.as_deref())? else { return Ok(()) };
        let storage = self.clone();
        let path = path.to_string();
        // A put goes on if its caller is cancelled, and the lock must last as long as the put.
        let put = tokio::spawn(async move {
            let _lock = lock;
            storage.put(&path, bytes).await
        });
        put.await.map_err(Error::internal)?
    }

    /// Takes a file lock, which lasts until the returned file is dropped.
    async fn lock_file(&self, path: &str, timeout: Duration) -> Result<File> {
        let folder = self.local_folder.as_ref().ok_or_else(|| Error::internal("only a disk has file locks"))?;
        let location = folder.join(path);
        let open = async {
            tokio::fs::create_dir_all(location.parent().unwrap_or(folder)).await?;
            tokio::fs::File::options().create(true).append(true).open(&location).await
        };
        let file = open.await.map_err(|error| self.disk_failure("lock", path, error))?.into_std().await;
        let started_at = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if started_at.elapsed() < timeout => sleep(FILE_LOCK_POLL_INTERVAL).await,
                Err(TryLockError::WouldBlock) => return Err(self.held_by_another(path)),
                Err(TryLockError::Error(error)) => return Err(self.disk_failure("lock", path, error)),
            }
        }
    }

    fn held_by_another(&self, path: &str) -> Error {
        Error::conflict(format!(
            "another process is at work on the table, and holds {}; try again when it has ended",
            self.locate(path)
        ))
    }

    /// Does some work while holding the lock at this path, or fails if another process holds it. `token` must be unique
    /// to each call.
    pub async fn exclusively<T>(&self, path: &str, token: String, work: impl Future<Output = Result<T>>) -> Result<T> {
        if self.is_local() {
            let _lock = self.lock_file(path, JOB_TIMEOUT).await?;
            return work.await;
        }
        let lease = Lease { storage: self.clone(), path: path.into(), token };
        let mut guard = ReleaseOnDrop(Some(lease.clone()));
        let taken_at = lease.acquire().await?;
        let result = tokio::select! {
            // After a stall the lease is polled first, so that work which has lost it sends nothing more.
            biased;
            lost = lease.renew_until_lost(taken_at) => Err(lost),
            result = work => result,
        };
        guard.0 = None;
        lease.release().await;
        result
    }
}

/// A lock in an object store: a file that holds its holder's token and a count of renewals.
#[derive(Clone)]
struct Lease {
    storage: Storage,
    path: String,
    token: String,
}

impl Lease {
    fn is_ours(&self, content: Option<&[u8]>) -> bool {
        content.is_some_and(|content| content.starts_with(self.token.as_bytes()))
    }

    /// Takes the lease if it is free, or stays unrenewed for [`TAKE_OVER_AFTER`]. Returns a time from just before it
    /// was taken, from which the first renewal's deadline counts.
    async fn acquire(&self) -> Result<Instant> {
        let first_seen = self.storage.get(&self.path).await?;
        let started_at = Instant::now();
        let mut seen = first_seen.clone();
        while seen == first_seen
            && seen.as_ref().is_some_and(|held| held != FREE)
            && started_at.elapsed() < TAKE_OVER_AFTER
        {
            sleep(LEASE_POLL_INTERVAL).await;
            seen = self.storage.get(&self.path).await?;
        }
        let taken_at = Instant::now();
        let take = |content: Option<&[u8]>| {
            if self.is_ours(content) {
                Ok(None)
            } else if content == first_seen.as_deref() || content == Some(FREE) {
                Ok(Some(self.token.clone().into()))
            } else {
                Err(self.storage.held_by_another(&self.path))
            }
        };
        self.storage.update(&self.path, take).await.map(|()| taken_at)
    }

    /// Keeps renewing the lease, and returns only once another process may have taken it.
    async fn renew_until_lost(&self, mut renewed_at: Instant) -> Error {
        for renewal in 1_u64.. {
            sleep(RENEWAL_INTERVAL).await;
            let deadline = renewed_at + GIVE_UP_AFTER;
            let started_at = Instant::now();
            if started_at >= deadline {
                break;
            }
            let renew = |content: Option<&[u8]>| {
                if !self.is_ours(content) {
                    return Err(self.storage.held_by_another(&self.path));
                }
                Ok(Some(format!("{} {renewal}", self.token).into()))
            };
            match timeout_at(deadline, self.storage.update(&self.path, renew)).await {
                Ok(Ok(())) => renewed_at = started_at,
                Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => tracing::debug!("{error}"),
                Ok(Err(error)) => return error,
                Err(_) => break,
            }
        }
        Error::unavailable(format!("cannot renew {} in time; run this again", self.storage.locate(&self.path)))
    }

    /// Frees the lease. A failure is only logged, since a lease that is not released expires.
    async fn release(self) {
        let release = |content: Option<&[u8]>| Ok(self.is_ours(content).then(|| Bytes::from_static(FREE)));
        if let Err(error) = self.storage.update(&self.path, release).await {
            tracing::debug!("{error}");
        }
    }
}

/// Releases the lease when a job is cancelled, so that the next job need not wait for it to expire.
struct ReleaseOnDrop(Option<Lease>);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(lease.release());
        }
    }
}
