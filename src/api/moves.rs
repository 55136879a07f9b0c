//! Moving a table, or its ledger.

use std::collections::BTreeMap;

use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_table::maintain::redirect;
use varved_table::storage::Storage;
use varved_table::{ledger, table};

use super::Table;
use crate::{RedirectOptions, RedirectStatus, Result};

impl Table {
    /// Moves the table, with all its history, while it is written. Its old path then leads to the new one. A redirect that
    /// was cut short goes on when this is called again.
    pub async fn redirect(&self, destination: &str, options: &RedirectOptions) -> Result<()> {
        let table = self.live().await?;
        redirect::start(&table, &table.storage().elsewhere(destination)?, options).await
    }

    /// Gives up a redirect that is not active yet, and deletes its copy. False if there was none.
    pub async fn cancel_redirect(&self) -> Result<bool> {
        redirect::cancel(&self.live().await?).await
    }

    /// Brings the table back to the path that it was opened by.
    pub async fn drop_redirect(&self, options: &RedirectOptions) -> Result<()> {
        redirect::drop(&self.live().await?, &self.opened_at, options).await
    }

    /// Where the table is, seen from the path that it was opened by.
    pub async fn redirect_status(&self) -> Result<RedirectStatus> {
        redirect::status(&self.live().await?, &self.opened_at).await
    }

    /// The PostgreSQL database that holds its ledger, unless its own store does.
    pub async fn ledger_url(&self) -> Result<Option<String>> {
        Ok(self.live().await?.site().url().map(String::from))
    }

    /// Moves the ledger of a table, or of its whole group, to a PostgreSQL database, or with `None` to its store. Readers
    /// and writers wait meanwhile, and if it is cut short, until it is called again. False if the ledger was there already.
    pub async fn move_ledger(location: &str, url: Option<&str>) -> Result<bool> {
        let (mut storage, env) = (Storage::open(location, &BTreeMap::new())?, Env::system(DEFAULT_MEMORY_BYTES));
        url.iter().for_each(|url| _ = env.ledger_url.set(url.to_string()));
        let home = ledger::TablePointer::of(&storage).await?;
        if home.site(&storage).await?.open(&env, home.key())?.gc_boundary().await? < ledger::FENCED
            || home.forward.is_some()
        {
            let table = table::Table::open_in(storage, env.clone()).await?;
            table.state().require_no_redirect()?;
            storage = table.storage().clone();
        }
        ledger::move_ledger(&storage, &env, url).await
    }
}
