//! What the write path keeps in the process's cache between commits.

use std::sync::Arc;

use varved_core::Result;

use crate::ledger::DataFile;
use crate::table::Table;
use crate::table::state::TableState;

/// All tables share the cache, so an entry's name starts with its table's id.
pub fn name(state: &TableState, entry: &str) -> String {
    format!("{}/{entry}", state.id)
}

/// The items of a file. `read` runs only if the cache lacks them, which is safe because a file never changes.
pub async fn items_of<T: Send + Sync + 'static>(
    table: &Table,
    state: &TableState,
    file: &DataFile,
    read: impl Future<Output = Result<Vec<T>>>,
) -> Result<Arc<Vec<T>>> {
    let cache = &table.env().memory.cache;
    let name = name(state, file.path());
    if let Some(cached) = cache.get(&name) {
        return Ok(cached);
    }
    let items = Arc::new(read.await?);
    cache.insert(name, items.clone(), size_of_val(&items[..]));
    Ok(items)
}
