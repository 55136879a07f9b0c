//! Deleting a table's files from a folder where it is not: the copy of a cancelled redirect, or a folder that it has
//! left.

use varved_core::Result;

use super::copy::is_table_content;
use super::was_left_by;
use super::{forward_to, url_of};
use crate::layout;
use crate::ledger::{self, TablePointer};
use crate::publish::hudi::moves;
use crate::storage::Storage;
use crate::table::Table;

/// Deletes all of a copy. Its pointer goes last, so that a cancel that is cut short can still recognise the folder.
pub(super) async fn delete_copy(table: &Table, copy: &Storage) -> Result<()> {
    empty(table, copy).await?;
    let mut rest = copy.list("").await?;
    rest.retain(|path| layout::is_own(path, &table.state().settings));
    rest.sort_by_key(|path| path.ends_with("/home.json"));
    for path in rest {
        copy.delete(&path).await?;
    }
    Ok(())
}

/// Deletes a folder's files and its ledger, apart from the pointers and the properties that keep other clients out.
async fn empty(table: &Table, folder: &Storage) -> Result<()> {
    let ledger = TablePointer::default().ledger_location(folder).await?.open(table.env(), "")?;
    ledger::clear(&*ledger).await?;
    let mut files = folder.list("").await?;
    let state = table.state();
    files.retain(|path| is_table_content(path, &state.settings));
    folder.delete_all(files).await
}

/// For an erasure: leaves nothing in the folders that the table has left but the way to it.
pub async fn empty_former_places(table: &Table) -> Result<()> {
    if table.state().former_places.is_empty() {
        return Ok(());
    }
    // The lock makes sure that the table is not on its way back to one of them.
    table.ledger_location().exclusively(table.env(), empty_former_places_locked(table)).await
}

async fn empty_former_places_locked(table: &Table) -> Result<()> {
    let state = table.refresh().await?;
    if table.has_moved() {
        return Err(table.moved());
    }
    for place in &state.former_places {
        let folder = table.storage().elsewhere(place)?;
        if was_left_by(table, &folder).await? {
            let table_url = url_of(table.storage())?;
            forward_to(&table_url, place, &state).store(&folder).await?;
            moves::block(&folder, &state, &table_url).await?;
            empty(table, &folder).await?;
        }
    }
    Ok(())
}
