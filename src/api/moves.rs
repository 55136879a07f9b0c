//! Moves a table to other storage, or its ledger to another back end.

use std::collections::BTreeMap;

use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_table::maintain::redirect;
use varved_table::storage::Storage;
use varved_table::{ledger, table};

use super::Table;
use crate::{RedirectOptions, RedirectStatus, Result};

impl Table {
    /// Moves the table and all its history to other storage, even while it is being written. Its old path then leads to
    /// the new one. Call this again to resume a redirect that was interrupted.
    pub async fn redirect(&self, destination: &str, options: &RedirectOptions) -> Result<()> {
        let table = self.live().await?;
        redirect::start(&table, &table.storage().elsewhere(destination)?, options).await
    }

    /// Abandons a redirect that has not taken effect yet, and deletes its copy. Returns false if there was none.
    pub async fn cancel_redirect(&self) -> Result<bool> {
        redirect::cancel(&self.live().await?).await
    }

    /// Undoes a redirect, and brings the table back to the path that it was opened by.
    pub async fn drop_redirect(&self, options: &RedirectOptions) -> Result<()> {
        redirect::drop(&self.live().await?, &self.opened_at, options).await
    }

    /// Reports whether the table has moved or is moving from the path that it was opened by, and where to.
    pub async fn redirect_status(&self) -> Result<RedirectStatus> {
        redirect::status(&self.live().await?, &self.opened_at).await
    }

    /// Returns the URL of the PostgreSQL database that holds the table's ledger, or `None` if its own storage does.
    pub async fn ledger_url(&self) -> Result<Option<String>> {
        Ok(self.live().await?.ledger_location().url().map(String::from))
    }

    /// Moves the ledger of a table, or of its whole group, to a PostgreSQL database, or with `None` to the table's own
    /// storage. Returns false if the ledger was there already.
    ///
    /// Readers and writers wait during the move. If it is interrupted, they wait until this is called again.
    pub async fn move_ledger(location: &str, url: Option<&str>) -> Result<bool> {
        Self::move_ledger_in(Storage::open(location, &BTreeMap::new())?, url).await
    }

    pub(crate) async fn move_ledger_in(mut storage: Storage, url: Option<&str>) -> Result<bool> {
        let env = Env::system(DEFAULT_MEMORY_BYTES);
        if let Some(url) = url {
            let _ = env.ledger_url.set(url.to_string());
        }
        let pointer = ledger::TablePointer::of(&storage).await?;
        let is_fenced =
            pointer.ledger_location(&storage).await?.open(&env, pointer.key())?.gc_boundary().await? >= ledger::FENCED;
        // An interrupted move leaves the ledger fenced, and the table cannot be opened until that move is finished.
        if !is_fenced || pointer.forward.is_some() {
            let table = table::Table::open_in(storage, env.clone()).await?;
            table.state().require_no_redirect()?;
            storage = table.storage().clone();
        }
        ledger::move_ledger(&storage, &env, url).await
    }
}
