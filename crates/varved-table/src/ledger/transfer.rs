//! Copying a ledger, and moving one to another back end.
//!
//! A move first fences the old ledger, by adding [`FENCED`] to its GC boundaries. Whoever has appended an entry reads
//! the boundary next, and on a fenced one takes the outcome as unknown. That writer then opens the table again, and the
//! new back end says whether its entry was copied.
//!
//! A move holds the lock of the ledger's folder, since a second one would clear what the first has copied.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, future, stream};
use varved_core::env::Env;
use varved_core::{Error, Instant, Result};

use super::{Entry, Member, Membership, decode};
use super::{FENCED, Ledger, LedgerLocation, TablePointer};
use crate::storage::{PARALLEL_REQUESTS, Storage};

/// Copies the entries after one number and up to another, as far back as they go.
pub async fn copy_entries(from: &dyn Ledger, to: &dyn Ledger, after: u64, last: u64) -> Result<()> {
    let read = |number| async move { Ok::<_, Error>(from.read(number).await?.map(|entry| (number, entry))) };
    let entries = stream::iter((after + 1..=last).rev()).map(read).buffered(PARALLEL_REQUESTS);
    let entries = entries.try_take_while(|entry| future::ok(entry.is_some())).try_filter_map(future::ok);
    entries.try_for_each_concurrent(PARALLEL_REQUESTS, |(number, entry)| to.overwrite(number, entry)).await
}

/// Copies a table's claims, and its checkpoints up to an entry.
pub async fn copy_own(from: &dyn Ledger, to: &dyn Ledger, env: &Env, last: u64) -> Result<()> {
    let known = to.checkpoints().await?;
    for number in from.checkpoints().await?.into_iter().filter(|number| *number <= last && !known.contains(number)) {
        if let Some(checkpoint) = from.read_checkpoint(number).await? {
            to.write_checkpoint(number, checkpoint).await?;
        }
    }
    let claim = |instant| async move { to.claim(instant, env.uuid()).await.map(drop) };
    let unknown = &from.claims().await? - &to.claims().await?;
    stream::iter(unknown).map(claim).buffered(PARALLEL_REQUESTS).try_collect().await
}

/// Fences a table's part of a ledger, and deletes it with all the entries.
pub async fn clear(ledger: &dyn Ledger) -> Result<()> {
    ledger.raise_gc_boundary(FENCED).await?;
    ledger.forget_entries(u64::MAX).await?;
    ledger.forget_checkpoints(u64::MAX).await?;
    ledger.forget_claims(Instant::from_unix_ms(i64::MAX)).await
}

/// Moves the ledger of a table, or of its whole group, to a database or else to the store.
///
/// Returns false if the ledger was there already.
pub async fn move_ledger(table: &Storage, env: &Env, url: Option<&str>) -> Result<bool> {
    let pointer = TablePointer::of(table).await?;
    pointer.ledger_location(table).await?.exclusively(env, move_locked(table, &pointer, env, url)).await
}

async fn move_locked(table: &Storage, pointer: &TablePointer, env: &Env, url: Option<&str>) -> Result<bool> {
    let old = pointer.ledger_location(table).await?;
    let new = old.on(url, env.uuid())?;
    let shared = old.open(env, "")?;
    let head = shared.head(0).await?;
    if head == 0 {
        return Err(Error::input(format!("{} is no varved table", table.location())));
    }
    let members = shared.members().await?;
    let keys: Vec<&str> =
        if members.is_empty() { vec![""] } else { members.values().map(|member| member.id.as_str()).collect() };
    // Each table of a group has its own view of the ledger, with a GC boundary of its own.
    let views = |location: &LedgerLocation| -> Result<Vec<Arc<dyn Ledger>>> {
        keys.iter().map(|key| location.open(env, key)).collect()
    };
    if new.url() == old.url() {
        // This ends a move that was cut short, whichever side of the switch it had reached.
        if old.postgres.is_some() {
            for left_behind in views(&old.on(None, String::new())?)? {
                clear(&*left_behind).await?;
            }
        }
        unfence_all(&views(&old)?).await?;
        return Ok(false);
    }
    new.check(env).await?;
    let sources = views(&old)?;
    let targets = views(&new)?;
    for target in &targets {
        clear(&**target).await?;
    }
    for (source, target) in sources.iter().zip(&targets) {
        let fenced = fence(&**source).await?;
        target.replace_gc_boundary(target.gc_boundary().await?, fenced).await?;
    }
    let head = shared.head(head).await?;
    copy_entries(&*shared, &*targets[0], 0, head).await?;
    for (source, target) in sources.iter().zip(&targets) {
        copy_own(&**source, &**target, env, head).await?;
    }
    for (name, member) in &members {
        targets[0].set_member(name, member).await?;
    }
    // A table may have joined the group. On a store without conditional puts, the lock may have let in a second move.
    let is_unchanged = shared.members().await?.keys().eq(members.keys())
        && pointer.ledger_location(table).await?.postgres == old.postgres;
    if !is_unchanged || targets[0].head(0).await? < head {
        return Err(Error::conflict("the ledger changed while it was being moved; run this again"));
    }
    new.record().await?;
    unfence_all(&targets).await?;
    for source in sources {
        clear(&*source).await?;
    }
    Ok(true)
}

/// Moves a table's own ledger to a new group, which its history table can then join. It stays in its back end.
pub(crate) async fn share_with_history(table: &Storage, env: &Env) -> Result<()> {
    let old = TablePointer::default().ledger_location(table).await?;
    old.exclusively(env, share_locked(table, &old, env)).await
}

async fn share_locked(table: &Storage, old: &LedgerLocation, env: &Env) -> Result<()> {
    let source = old.open(env, "")?;
    if TablePointer::of(table).await?.member.is_some() {
        return clear(&*source).await;
    }
    let boundary = fence(&*source).await? - FENCED;
    let head = source.head(0).await?;
    let last = source.read(head).await?.map(|bytes| decode::<Entry>(&bytes)).transpose()?;
    let id = last.and_then(|mut entry| entry.changes.pop()).map(|change| change.table);
    let id = id.ok_or_else(|| Error::damaged(format!("{} is missing", source.locate(head))))?;
    let group = Membership::group_for_history(&id);
    let new = LedgerLocation::of_group(&table.parent()?, &group).await?.on(old.url(), id.clone())?;
    let target = new.open(env, &id)?;
    target.raise_gc_boundary(boundary).await?;
    copy_entries(&*source, &*target, 0, head).await?;
    copy_own(&*source, &*target, env, head).await?;
    target.set_member(table.name(), &Member { id: id.clone(), pruned: 0 }).await?;
    new.record().await?;
    let member = Membership { group, name: table.name().into(), id, since: 0 };
    TablePointer { member: Some(member), forward: None }.store(table).await?;
    clear(&*source).await
}

/// Returns the fenced GC boundary. It loops because a clean may raise the boundary until the fence is in place.
async fn fence(ledger: &dyn Ledger) -> Result<u64> {
    loop {
        let boundary = ledger.gc_boundary().await?;
        if boundary >= FENCED {
            return Ok(boundary);
        }
        ledger.replace_gc_boundary(boundary, boundary + FENCED).await?;
    }
}

async fn unfence_all(ledgers: &[Arc<dyn Ledger>]) -> Result<()> {
    for ledger in ledgers {
        if let Some(boundary) = ledger.gc_boundary().await?.checked_sub(FENCED) {
            ledger.replace_gc_boundary(boundary + FENCED, boundary).await?;
        }
    }
    Ok(())
}
