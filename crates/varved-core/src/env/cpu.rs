//! Runs CPU work away from tokio's I/O threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use tokio::sync::oneshot;

use crate::{Error, Result};

static POOL: LazyLock<Option<rayon::ThreadPool>> =
    LazyLock::new(|| rayon::ThreadPoolBuilder::new().thread_name(|n| format!("varved-cpu-{n}")).build().ok());

/// Where CPU work runs. Jobs take milliseconds and start in order, so no table or compaction starves another.
#[derive(Clone, Copy)]
pub enum Cpu {
    /// On the caller's thread, at once.
    Inline,
    /// On a thread for each core.
    Pool(&'static rayon::ThreadPool),
}

impl Cpu {
    pub(crate) fn all_cores() -> Self {
        POOL.as_ref().map_or(Self::Inline, Self::Pool)
    }

    pub fn cores(self) -> usize {
        match self {
            Self::Inline => 1,
            Self::Pool(pool) => pool.current_num_threads(),
        }
    }

    /// Starts the job now, and returns a future of its result. A panic in it becomes an error.
    pub fn run<T, F>(self, job: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let work = move || {
            if let Ok(result) = catch_unwind(AssertUnwindSafe(job)) {
                // The caller may have stopped waiting.
                let _ = sender.send(result);
            }
        };
        match self {
            Self::Inline => work(),
            Self::Pool(pool) => pool.spawn_fifo(work),
        }
        async { receiver.await.unwrap_or_else(|_| Err(Error::internal("a worker thread panicked"))) }
    }
}
