//! The records that each table has committed lately, for the page's plots.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use varved_core::env::lock;

use crate::daemon::statuses::StatusRegistry;

pub const INTERVAL: Duration = Duration::from_secs(5);
/// Ten minutes, and the one that a rate is the mean of.
const SAMPLES: usize = 120;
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
    /// It never returns.
    pub(super) async fn record(&self, statuses: &StatusRegistry) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            // A reload holds the board and waits for cards, so the board is not asked for under this lock.
            let cards = statuses.cards();
            let mut all = lock(&self.0);
            let mut before = std::mem::take(&mut *all);
            for card in cards {
                let (mut series, total) = (before.remove(&card.name).unwrap_or_default(), card.metrics.records.get());
                if series.rates.len() == SAMPLES {
                    series.rates.pop_front();
                }
                series.rates.push_back(total.saturating_sub(series.total) as f64 / INTERVAL.as_secs_f64());
                all.insert(card.name.clone(), Series { total, ..series });
            }
        }
    }

    pub fn of(&self, table: &str) -> Vec<f64> {
        lock(&self.0).get(table).map_or(Vec::new(), |series| series.rates.iter().copied().collect())
    }

    pub fn of_all(&self) -> Vec<f64> {
        let mut newest_first = Vec::new();
        for series in lock(&self.0).values() {
            newest_first.resize(newest_first.len().max(series.rates.len()), 0.0);
            newest_first.iter_mut().zip(series.rates.iter().rev()).for_each(|(sum, rate)| *sum += rate);
        }
        newest_first.into_iter().rev().collect()
    }

    pub fn lately(&self, table: &str) -> f64 {
        let rates = self.of(table);
        let recent = &rates[rates.len().saturating_sub(RECENT_SAMPLES)..];
        recent.iter().fold(0.0, |sum, rate| sum + rate) / recent.len().max(1) as f64
    }
}
