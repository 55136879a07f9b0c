//! The life of a background task that should never end, such as cleaning or the renewal of a token.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Mutex;
use std::time::Duration;

use futures::FutureExt;

use super::{Env, lock};

/// Keeps a task that dies at once from filling the log.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RESTART_PAUSE: Duration = Duration::from_secs(60);

/// How often each kind of task has died in this process.
#[derive(Default)]
pub struct Restarts(Mutex<BTreeMap<&'static str, u64>>);

impl Restarts {
    pub fn by_task(&self) -> BTreeMap<&'static str, u64> {
        lock(&self.0).clone()
    }
}

impl Env {
    /// Runs the task that `start` makes. Whenever that returns or panics, this counts it and starts another.
    pub async fn keep_running<Task: Future>(&self, name: &'static str, mut start: impl FnMut() -> Task) -> Infallible {
        let mut pause = RESTART_PAUSE;
        loop {
            // Each task starts from what is stored or shared, and so takes over nothing from the one that died.
            let how = if AssertUnwindSafe(start()).catch_unwind().await.is_ok() { "ended" } else { "panicked" };
            *lock(&self.restarts.0).entry(name).or_default() += 1;
            tracing::error!("the background task `{name}` has {how}, which is a bug in varved; it starts again");
            tokio::time::sleep(pause).await;
            pause = LONGEST_RESTART_PAUSE.min(pause * 2);
        }
    }
}
