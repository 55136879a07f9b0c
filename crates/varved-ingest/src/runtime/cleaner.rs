//! Merges, cleans and archives a table, beside its commits.

use std::convert::Infallible;
use std::time::Duration;

use varved_core::ErrorKind;
use varved_table::maintain::{self, CleanOptions};
use varved_table::table::Table;

const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

/// Cleans for ever, and starts again after a panic.
pub(super) async fn run(table: &Table) -> Infallible {
    table.env().keep_running("cleaning", || rounds(table)).await
}

async fn rounds(table: &Table) {
    loop {
        let interval = Duration::from_millis(table.state().settings.retain_ms() as u64 / 2);
        // The jitter spreads out the rounds of many tables.
        let percent = 50 + (table.env().random() % 51) as u32;
        tokio::time::sleep(interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL) * percent / 100).await;
        round(table).await;
    }
}

/// A failed round only costs storage space, so the table goes on, and the next round tries again.
pub(super) async fn round(table: &Table) {
    let name = &table.state().settings.name;
    match maintain::upkeep(table, &CleanOptions::default()).await.map_err(|error| error.without_values()) {
        Ok(cleaned) => {
            tracing::debug!(table = name, files = cleaned.deleted.len(), archived = cleaned.archived, "cleaned")
        }
        Err(error) if error.kind() == ErrorKind::Conflict || table.has_moved() => {
            tracing::debug!(table = name, "upkeep is put off: {error}")
        }
        Err(error) => tracing::warn!(table = name, "upkeep is put off: {error}"),
    }
}
