//! Taking over a table that Hudi wrote.
//!
//! Hudi's files are in no key order and have no filters of ours, and its logs may hold rows that lose to older ones. So
//! the live rows are written anew, and one `replacecommit` ends every file group of Hudi's:
//!
//! 1. `definition`, `view`, `refine` and `survey` read the table, and refuse it if they must. Nothing is written.
//! 2. `rewrite` writes the new base files, under an instant that is pending.
//! 3. The metadata table is switched off and deleted, since readers would see only the files that it lists.
//! 4. The ledger's first entry decides the commit, with the table's settings and Streamer's offsets.
//!
//! Until step 4 the table is Hudi's, and its writer can go on. Hudi's files stay until a clean passes them.
//!
//! A table of any `version` becomes version 8 when that entry is published. `payload` and `timestamp_generator` know the
//! classes of Hudi's that varved can stand in for.
//!
//! Two adoptions may both get through step 2. Whatever deletes or overwrites a file is done under the folder's lock,
//! after a look at whether the other has won.

mod buckets;
mod definition;
mod merge;
mod options;
mod payload;
mod ranks;
mod refine;
mod refusal;
mod report;
mod rewrite;
mod source;
mod survey;
mod timestamp_generator;
mod version;
mod view;

use std::collections::BTreeSet;

use std::sync::Arc;

use serde::Serialize;
use varved_core::env::Env;
use varved_core::{Error, Instant, Result};

use crate::ledger::{LedgerLocation, OWN_FOLDER, TablePointer};
use crate::recovery::{self, RollBack};
use crate::storage::Storage;
use crate::table::Table;
use crate::write::Replacement;
use crate::{layout, place};
pub use options::AdoptOptions;
use source::Source;

/// What an adoption did, or would do.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Adopted {
    /// The adoption's commit, unless it was a dry run.
    pub instant: Option<Instant>,
    /// The table's rows.
    pub rows: u64,
    /// The topic that Hudi Streamer read, if it left a checkpoint.
    pub topic: Option<String>,
    /// A line for each thing that changes, or is kept.
    pub changes: Vec<String>,
}

pub async fn adopt(storage: Storage, env: Arc<Env>, options: &AdoptOptions) -> Result<Adopted> {
    let was_handed_back = storage.size(&layout::handed_back()).await?.is_some();
    let claims = if was_handed_back {
        BTreeSet::new()
    } else {
        recovery::claims(&open_unadopted(&storage, &env, options).await?).await?
    };
    let mut source = Source::read(storage.clone(), env.clone(), &claims, options).await?;
    place::require_no_nesting(&storage).await?;
    let rows = source.survey(options).await?;
    let mut adopted = source.report(rows);
    if options.dry_run {
        return Ok(adopted);
    }
    let location = TablePointer::default().ledger_location(&storage).await?;
    if was_handed_back {
        location.exclusively(&env, delete_former_ledger(&storage)).await?;
    }
    TablePointer::settle(&storage, &env, None).await?;
    let table = open_unadopted(&storage, &env, options).await?;
    let mut replacement = Replacement::first(&table, source.first_state()).await?;
    adopted.instant = Some(replacement.instant());
    if let Err(error) = source.rewrite(&mut replacement, options).await {
        return replacement.discard().await.and(Err(error));
    }
    // If the lock or step 3 fails, the replacement is still here, and its files must be deleted.
    let mut undecided = Some(replacement);
    let decide = async {
        source.prepare(&table).await?;
        undecided.take().ok_or_else(|| Error::internal("an adoption was decided twice"))?.commit_first().await
    };
    let decided = location.exclusively(&env, decide).await;
    if let Some(replacement) = undecided {
        replacement.discard().await?;
    }
    decided?;
    // Earlier tries may have left files.
    recovery::recover(&table, RollBack::All).await?;
    Ok(adopted)
}

/// Deletes varved's files from before a hand-back, unless a rival has: then the folder holds the rival's new ledger.
async fn delete_former_ledger(storage: &Storage) -> Result<()> {
    if storage.size(&layout::handed_back()).await?.is_none() {
        return Ok(());
    }
    let mut former = storage.list(OWN_FOLDER).await?;
    former.retain(|path| *path != layout::handed_back() && !LedgerLocation::is_lock(path));
    storage.delete_all(former).await?;
    storage.delete(&layout::handed_back()).await
}

/// A handle on the folder's ledger, which has no entry yet. It fails if the folder is a varved table already.
async fn open_unadopted(storage: &Storage, env: &Arc<Env>, options: &AdoptOptions) -> Result<Table> {
    let Some(table) = Table::find(storage, env).await? else {
        return Table::as_left_in(storage.clone(), env).await?.ok_or_else(|| already_adopted(storage));
    };
    // An adoption may have been cut short right after its decision.
    if !options.dry_run {
        table.publish_head().await?;
    }
    Err(already_adopted(storage))
}

fn already_adopted(storage: &Storage) -> Error {
    Error::input(format!("{} is a varved table already", storage.location()))
}
