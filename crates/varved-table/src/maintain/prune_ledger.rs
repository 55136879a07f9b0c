//! Letting go of old entries, which in a group the other tables may still need.

use std::collections::BTreeMap;

use varved_core::Result;

use crate::ledger::{self, Member};
use crate::table::Table;
use crate::table::journal::ENTRIES_PER_CHECKPOINT;

/// The number must be below the floor.
pub async fn up_to(table: &Table, number: u64) -> Result<()> {
    table.ledger().forget_checkpoints(number).await?;
    let Some(member) = table.group_member() else { return table.ledger().forget_entries(number).await };
    // The newest entry stays, since it is what says where the ledger goes on.
    let pruned = number.min(table.state().entry - 1);
    table.ledger().set_member(&member.name, &Member { id: member.id.clone(), pruned }).await?;
    table.ledger().forget_entries(pruned_by_table(table).await?.into_values().min().unwrap_or(0)).await
}

async fn pruned_by_table(table: &Table) -> Result<BTreeMap<String, u64>> {
    Ok(table.ledger().members().await?.into_values().map(|member| (member.id, member.pruned)).collect())
}

/// Takes what is pruned out of the entries that stay for other tables' sake.
pub async fn blank_pruned_changes(table: &Table) -> Result<()> {
    let (mut done, mut marks) = (BTreeMap::new(), pruned_by_table(table).await?);
    // Another table's erasure may be at work on the same entries, and we may have put its changes back.
    while marks != done {
        for number in marks.values().min().map_or(1, |least| least + 1)..=marks.values().copied().max().unwrap_or(0) {
            let Some(mut entry) = table.entry_if_any(number).await? else { continue };
            let changes = entry.changes.len();
            entry.changes.retain(|change| marks.get(&change.table).is_none_or(|&pruned| pruned < number));
            if entry.changes.len() < changes {
                table.ledger().overwrite(number, ledger::encode(&entry)?).await?;
            }
        }
        (done, marks) = (marks, pruned_by_table(table).await?);
    }
    Ok(())
}

/// An idle table of a busy group writes no checkpoint by itself, and would take ever longer to open.
pub async fn checkpoint_if_idle(table: &Table) -> Result<()> {
    let state = table.state();
    let is_far = |number: u64| state.entry >= number + ENTRIES_PER_CHECKPOINT;
    if is_far(state.own_entry) && is_far(table.ledger().checkpoints().await?.pop().unwrap_or(0)) {
        table.ledger().write_checkpoint(state.entry, ledger::encode(&*state)?).await?;
    }
    Ok(())
}
