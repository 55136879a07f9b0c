//! Waiting between tries.

use std::time::Duration;

use super::Env;
use crate::{Error, ErrorKind};

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// A wait that doubles up to a bound, with jitter so that rivals fall out of step.
#[derive(Debug, Default)]
pub struct Backoff {
    tries: u32,
}

impl Backoff {
    /// How many waits there have been.
    pub fn tries(&self) -> u32 {
        self.tries
    }

    /// Logs why a table must try again, and waits as suits the cause.
    pub async fn after(&mut self, error: &Error, table: &str, env: &Env) {
        let error = error.without_values();
        if error.kind() == ErrorKind::Conflict {
            tracing::info!(table, "trying again: {error}");
            return self.wait_briefly(env).await;
        }
        tracing::warn!(table, "waiting to try again: {error}");
        self.wait(env).await;
    }

    /// Waits for an outage to pass.
    pub async fn wait(&mut self, env: &Env) {
        self.sleep(env, LONGEST_WAIT.min(FIRST_WAIT * 2u32.pow(self.tries.min(10)))).await;
    }

    /// Waits for a rival's commit to pass.
    pub async fn wait_briefly(&mut self, env: &Env) {
        self.sleep(env, FIRST_WAIT * (1 + self.tries.min(10))).await;
    }

    async fn sleep(&mut self, env: &Env, at_most: Duration) {
        self.tries = self.tries.saturating_add(1);
        let percent = 25 + (env.random() % 76) as u32;
        tokio::time::sleep(at_most * percent / 100).await;
    }
}
