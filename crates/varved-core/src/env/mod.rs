//! What the code takes from its surroundings: time, randomness, cores and memory.
//!
//! All of it is passed in, so that a simulation can run the real code from one seed.

mod backoff;
mod cache;
mod cpu;
mod memory;
mod metrics;
mod spark;
mod tasks;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub use backoff::Backoff;
pub use cache::Cache;
pub use cpu::Cpu;
pub use memory::{DEFAULT_MEMORY_BYTES, MIN_MEMORY_BYTES, Memory, Reservation, resident_bytes};
pub use metrics::{Call, Metrics, SentChange};
pub use spark::Spark;
use tasks::Restarts;

/// The wall clock. It may jump either way: no guarantee rests on it. Waiting uses tokio's clock.
pub trait Clock: Send + Sync {
    /// Milliseconds since 1970.
    fn now_ms(&self) -> i64;
}

struct SystemClock;

impl Clock for SystemClock {
    #[expect(clippy::disallowed_methods, reason = "the one place that reads the real clock")]
    fn now_ms(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
    }
}

/// The surroundings of one process, which all its tables share.
pub struct Env {
    pub clock: Arc<dyn Clock>,
    pub cpu: Cpu,
    pub memory: Memory,
    /// Bits that are set in every word of a new bloom filter. Tests set some, so that filters are often wrong.
    pub bloom_noise: u64,
    /// The database for the ledgers of new tables, with its password.
    pub ledger_url: OnceLock<String>,
    /// The launcher of Spark jobs, for tables that have `compact_on = "spark"`.
    pub spark: OnceLock<Spark>,
    pub restarts: Restarts,
    random: Mutex<StdRng>,
}

impl Env {
    /// The real clock and all cores.
    pub fn system(memory_bytes: usize) -> Arc<Self> {
        Arc::new(Self::new(Arc::new(SystemClock), rand::make_rng(), Cpu::all_cores(), memory_bytes))
    }

    /// Surroundings in which one seed gives one run.
    pub fn simulated(clock: Arc<dyn Clock>, seed: u64) -> Self {
        Self::new(clock, StdRng::seed_from_u64(seed), Cpu::Inline, DEFAULT_MEMORY_BYTES)
    }

    /// Surroundings for queries that run beside ingestion. They work on their own threads, and have their own cache so
    /// that they cannot evict ingestion's filters.
    pub fn for_queries(&self) -> Arc<Self> {
        let seed = self.random() as u64;
        let env = Self::new(self.clock.clone(), StdRng::seed_from_u64(seed), Cpu::Inline, self.memory.query_bytes());
        Arc::new(Self { ledger_url: self.ledger_url.clone(), ..env })
    }

    fn new(clock: Arc<dyn Clock>, random: StdRng, cpu: Cpu, memory_bytes: usize) -> Self {
        let memory = Memory::new(memory_bytes);
        Self {
            clock,
            cpu,
            memory,
            bloom_noise: 0,
            ledger_url: OnceLock::new(),
            spark: OnceLock::new(),
            restarts: Restarts::default(),
            random: Mutex::new(random),
        }
    }

    pub fn random(&self) -> u128 {
        lock(&self.random).random()
    }

    /// A random UUID, in its usual spelling.
    pub fn uuid(&self) -> String {
        uuid::Builder::from_random_bytes(self.random().to_be_bytes()).into_uuid().to_string()
    }
}

/// Locks a mutex. None of ours guards a value that a panic could leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
