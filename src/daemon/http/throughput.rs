//! The records that each table has committed lately, for the page's plots.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use varved_core::env::lock;
use varved_ingest::status::StatusRegistry;

pub const INTERVAL: Duration = Duration::from_secs(5);
/// The plots show ten minutes.
const SAMPLES: usize = 120;
/// A table's present rate is the mean of the last minute.
const RECENT_SAMPLES: usize = 12;

#[derive(Default)]
pub struct History(Mutex<BTreeMap<String, Series>>);

#[derive(Default)]
struct Series {
    total: u64,
    /// Records a second, oldest first.
    rates: VecDeque<f64>,
}

impl History {
    /// Samples every table's count of records, for ever.
    pub(super) async fn record(&self, statuses: &StatusRegistry) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            // A summary takes this lock while it holds a table's status, and a reload holds the registry while it waits
            // for that status. So asking the registry under this lock could deadlock.
            let statuses = statuses.all();
            let mut all = lock(&self.0);
            let mut before = std::mem::take(&mut *all);
            for status in statuses {
                let mut series = before.remove(&status.name).unwrap_or_default();
                let total = status.metrics.records.get();
                if series.rates.len() == SAMPLES {
                    series.rates.pop_front();
                }
                series.rates.push_back(total.saturating_sub(series.total) as f64 / INTERVAL.as_secs_f64());
                all.insert(status.name.clone(), Series { total, ..series });
            }
        }
    }

    pub fn rates(&self, table: &str) -> Vec<f64> {
        lock(&self.0).get(table).map_or(Vec::new(), |series| series.rates.iter().copied().collect())
    }

    /// The sum of all tables' rates, oldest first. A newer table has fewer samples, so they line up at the newest.
    pub fn total_rates(&self) -> Vec<f64> {
        let mut newest_first = Vec::new();
        for series in lock(&self.0).values() {
            newest_first.resize(newest_first.len().max(series.rates.len()), 0.0);
            for (sum, rate) in newest_first.iter_mut().zip(series.rates.iter().rev()) {
                *sum += rate;
            }
        }
        newest_first.into_iter().rev().collect()
    }

    pub fn recent_rate(&self, table: &str) -> f64 {
        let rates = self.rates(table);
        let recent = &rates[rates.len().saturating_sub(RECENT_SAMPLES)..];
        recent.iter().fold(0.0, |sum, rate| sum + rate) / recent.len().max(1) as f64
    }
}
