//! Where a table may be made: not inside another, not around one, and not among the files of one that is gone.
//!
//! Stock readers list a table's whole folder, and would take the other table's files for its own.

use std::sync::Arc;

use varved_core::env::Env;
use varved_core::{Error, Result};

use crate::hudi::paths;
use crate::ledger::TablePointer;
use crate::storage::{Storage, inner_tables};
use crate::table::Table;

/// Refuses a folder that lies in a table or holds one. Returns the files in it.
pub(crate) async fn require_no_nesting(storage: &Storage) -> Result<Vec<String>> {
    let location = storage.location();
    if let Some(outer) = storage.outer_table().await? {
        return Err(Error::input(format!("{location} lies within the table {outer}; choose a folder outside it")));
    }
    let listed = storage.list_everything().await?;
    match inner_tables(&listed).first() {
        None => Ok(listed),
        Some(inner) => Err(Error::input(format!(
            "{location} holds the table {}; a table needs a folder with no other table in it",
            storage.locate(inner)
        ))),
    }
}

/// Refuses what [`require_no_nesting`] does, and a folder that has data files but no ledger.
pub(crate) async fn require_free_place(storage: &Storage, env: &Arc<Env>) -> Result<()> {
    let listed = require_no_nesting(storage).await?;
    // A rival may be making the table right now, and its entries come before its files.
    if let Some(path) = listed.iter().find(|path| paths::is_data_file(path))
        && Table::find(storage, env).await?.is_none()
    {
        return Err(Error::input(format!(
            "{} has no ledger, but holds a table's files, such as {path}; restore it from a backup, or empty it",
            storage.location()
        ))
        .naming_file(path));
    }
    Ok(())
}

/// Whether a folder only points to a table beside it, as it does after a rename.
pub async fn is_former_name(folder: &Storage) -> Result<bool> {
    let Some(forward) = TablePointer::of(folder).await?.forward else { return Ok(false) };
    Ok(folder.elsewhere(&forward.to)?.parent()?.url("")? == folder.parent()?.url("")?)
}

/// The names of a warehouse's tables. They are not opened.
pub async fn table_names(warehouse: &Storage, env: &Env) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for name in warehouse.folders().await?.into_iter().filter(|name| !name.starts_with('.')) {
        let folder = warehouse.child(&name)?;
        if Table::exists(&folder, env).await? && !is_former_name(&folder).await? {
            names.push(name);
        }
    }
    Ok(names)
}
