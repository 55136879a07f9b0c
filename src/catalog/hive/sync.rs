//! Brings the entries of one table in step with a plan.
//!
//! Each entry is read, then its definition is written, then its partitions, and last the stamp that says which commit
//! they are of. Every step starts from what the metastore holds, so one that is cut short is finished by the next sync.

use std::collections::BTreeMap;

use varved_core::{Error, Result};

use super::client::Client;
use super::entry::Entry;
use super::partitions::{self, Wanted};
use super::plan::{Plan, Shape, View};

/// What one sync of a table leaves for the next.
#[derive(Default)]
pub struct Notes {
    /// What the metastore holds, if the last sync succeeded.
    pub synced: Option<Plan>,
    /// Whether an entry has gone that was there.
    pub has_lost_entry: bool,
    /// The entries that have been dropped to be made anew, so that an outage in between loses nothing of them.
    dropped: BTreeMap<String, Entry>,
}

/// A name that fails does not hold up the table's other names.
pub async fn sync(client: &mut Client, plan: &Plan, notes: &mut Notes) -> Result<()> {
    let (wanted, before) = (Wanted::of(&plan.shape), notes.synced.take());
    let mut failure = None;
    for view in &plan.shape.views {
        let mut step = Step { client, plan, view, wanted: &wanted, before: before.as_ref(), notes };
        if let Err(error) = step.run().await {
            failure.get_or_insert(error.within(format!("{}.{}", client.database(), view.name)));
            if !client.is_connected() {
                break;
            }
        }
    }
    failure.or(wanted.misfit).map_or(Ok(()), Err)?;
    notes.synced = Some(plan.clone());
    Ok(())
}

struct Step<'a> {
    client: &'a mut Client,
    plan: &'a Plan,
    view: &'a View,
    wanted: &'a Wanted<'a>,
    before: Option<&'a Plan>,
    notes: &'a mut Notes,
}

impl Step<'_> {
    async fn run(&mut self) -> Result<()> {
        let (plan, shape) = (self.plan, &self.plan.shape);
        let found = match self.read().await? {
            Some(found) if found.has_keys_of(shape) => found,
            Some(found) => self.replace(found).await?,
            None => {
                self.notes.has_lost_entry |= self.before.is_some();
                self.create().await?
            }
        };
        let entry = found.describing(shape, self.view);
        // Another stamp means that another process has synced it since.
        let known = self.before.filter(|before| entry.has_stamp_of(before)).map(|before| &before.shape.folders);
        if shape.keys.is_empty() || known == Some(&shape.folders) {
            return self.alter(&found, entry.stamped(plan)).await;
        }
        self.alter(&found, entry.clone()).await?;
        match known.filter(|known| known.is_subset(&shape.folders)) {
            Some(known) => partitions::add_to(self.client, &entry, self.wanted, known).await?,
            None => partitions::reconcile(self.client, &entry, shape, self.wanted).await?,
        }
        // That may have taken long, and an alter overwrites what others have set meanwhile.
        let found = self.read().await?.filter(|found| found.layout() == entry.layout()).ok_or_else(changed)?;
        self.alter(&found, found.clone().stamped(plan)).await
    }

    async fn read(&mut self) -> Result<Option<Entry>> {
        match self.client.table(&self.view.name).await?.map(Entry) {
            Some(found) if !found.is_of(&self.plan.shape) => Err(taken(&found, &self.plan.shape)),
            found => Ok(found),
        }
    }

    /// Returns the entry as the metastore has stored it.
    async fn create(&mut self) -> Result<Entry> {
        if !self.client.has_database().await? {
            self.client.create_database().await?;
        }
        let (shape, name) = (&self.plan.shape, &self.view.name);
        let base = self.notes.dropped.get(name).cloned().unwrap_or_else(|| Entry::blank(self.client.database(), name));
        let entry = base.describing(shape, self.view).as_new();
        self.client.create_table(if shape.keys.is_empty() { entry.stamped(self.plan).0 } else { entry.0 }).await?;
        self.notes.dropped.remove(name);
        tracing::info!("registered {}.{name} in the Hive metastore", self.client.database());
        self.read().await?.ok_or_else(changed)
    }

    async fn replace(&mut self, old: Entry) -> Result<Entry> {
        let name = &self.view.name;
        tracing::info!("making {}.{name} anew, since its partition keys have changed", self.client.database());
        partitions::drop_all(self.client, &old).await?;
        self.notes.dropped.insert(name.clone(), old);
        self.client.drop_table(name).await?;
        self.create().await
    }

    /// The metastore compares the old and new types column by column, in order, and refuses most differences. Hudi's
    /// readers match columns by name, so those are safe: the columns from the first difference on are taken off, and
    /// then put back. Unlike dropping the entry, that keeps its grants and its partitions.
    async fn alter(&mut self, old: &Entry, new: Entry) -> Result<()> {
        if new == *old {
            return Ok(());
        }
        let name = &self.view.name;
        let Err(refusal) = self.client.alter_table(name, new.0.clone()).await? else { return Ok(()) };
        let Some(cut) = new.cut_to_agree_with(old).filter(|_| refusal.is_invalid_operation()) else {
            return Err(refusal.into());
        };
        self.client.alter_table(name, cut.0).await??;
        if let Err(refusal) = self.client.alter_table(name, new.0).await? {
            // The old columns serve readers better than a part of them.
            self.client.alter_table(name, old.0.clone()).await??;
            return Err(refusal.into());
        }
        Ok(())
    }
}

fn changed() -> Error {
    Error::conflict("somebody else has changed it meanwhile")
}

fn taken(found: &Entry, shape: &Shape) -> Error {
    let other = match found.location() {
        "" => "a view or a table with no location".into(),
        location => format!("another table, at {location}"),
    };
    Error::input(format!(
        "the name is taken by {other}, and is left as it is; to register the Hudi table at {}, rename that one or choose another `hive.database`",
        shape.location
    ))
}
