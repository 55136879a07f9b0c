//! Finding a table's ledger.
//!
//! Two optional files lead to it, and both are a stored format:
//!
//! 1. `home.json`, in the table's folder, is a [`TablePointer`]. It names the table's group, whose ledger has a folder
//!    beside the tables. Without a group, the ledger's folder is inside the table's own.
//! 2. `postgres.json`, in the ledger's folder, names a database. Without it, the entries lie in that folder.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use varved_core::env::Env;
use varved_core::{Error, Result};

use super::postgres::{Database, PostgresLedger, without_password};
use super::{Ledger, Member, OWN_FOLDER, StoreLedger, decode, encode};
use crate::storage::Storage;

const TABLE_POINTER: &str = "home.json";
const POSTGRES_POINTER: &str = "postgres.json";
/// The file with which the store is tested for create-only puts.
const PROBE: &str = "probe";
const LOCK: &str = "lock";
const HISTORY_GROUP: &str = "history.";

/// What a table's folder says before any ledger is read. Most tables have the default, and store no file.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TablePointer {
    pub member: Option<Membership>,
    pub forward: Option<Forward>,
}

/// A table's place in a group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub group: String,
    pub name: String,
    pub id: String,
    /// The group's last entry before the table was made.
    pub since: u64,
}

impl Membership {
    /// The name of a group that only a table and its history table are in. No group of a config has a dot in its name.
    pub(crate) fn group_for_history(id: &str) -> String {
        format!("{HISTORY_GROUP}{id}")
    }

    pub fn is_for_history(&self) -> bool {
        self.group.starts_with(HISTORY_GROUP)
    }
}

/// Says that the table is not in this folder: it is still being copied here from `to`, or has left for there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    pub to: String,
    /// This folder, as the table's ledger names it.
    pub here: String,
    pub id: String,
    /// The table's last entry then. Of two folders that name each other, the later is right.
    pub entry: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InPostgres {
    /// The database's URL, without a password.
    pub url: String,
    /// The ledger's id in that database.
    pub ledger: String,
}

/// Where a ledger is kept: in its folder, or in the database that the folder points to.
#[derive(Clone)]
pub struct LedgerLocation {
    pub folder: Storage,
    pub postgres: Option<InPostgres>,
}

async fn read<T: DeserializeOwned>(folder: &Storage, path: &str) -> Result<Option<T>> {
    let Some(bytes) = folder.get(path).await? else { return Ok(None) };
    decode(&bytes).map(Some).map_err(|error| error.within(folder.locate(path)))
}

impl TablePointer {
    pub async fn of(table: &Storage) -> Result<Self> {
        Ok(read(&table.child(OWN_FOLDER)?, TABLE_POINTER).await?.unwrap_or_default())
    }

    pub(crate) async fn store(&self, table: &Storage) -> Result<()> {
        let folder = table.child(OWN_FOLDER)?;
        if *self == Self::default() {
            folder.delete(TABLE_POINTER).await
        } else {
            folder.put(TABLE_POINTER, encode(self)?).await
        }
    }

    /// Stores the pointer unless the folder has one, and returns the one that the folder has then.
    pub(crate) async fn create(&self, table: &Storage, location: &LedgerLocation, env: &Env) -> Result<Self> {
        let folder = table.child(OWN_FOLDER)?;
        let bytes = encode(self)?;
        match location.url() {
            Some(url) => Database::at(url, env)?.create_file(&folder, TABLE_POINTER, &bytes).await?,
            None => _ = folder.create(TABLE_POINTER, bytes).await?,
        }
        Self::of(table).await
    }

    /// Finds the ledger of the table in this folder.
    pub async fn ledger_location(&self, table: &Storage) -> Result<LedgerLocation> {
        match &self.member {
            // A copy would commit under the original's id.
            Some(Membership { name, group, .. }) if name != table.name() => Err(Error::input(format!(
                "{} is the table `{name}` of the group `{group}`, and opens only under that name; `varved export` makes a copy",
                table.location()
            ))),
            Some(member) => LedgerLocation::of_group(&table.parent()?, &member.group).await,
            None => LedgerLocation::in_folder(table.child(OWN_FOLDER)?).await,
        }
    }

    /// The key of the table's checkpoints, claims and GC boundary in its ledger. It is empty outside a group.
    pub fn key(&self) -> &str {
        self.member.as_ref().map_or("", |member| &member.id)
    }

    /// Gives a new table its ledger. Rivals who do this at once all end up with the same one.
    pub(crate) async fn settle(table: &Storage, env: &Env, group: Option<&str>) -> Result<()> {
        let Some(group) = group else {
            return LedgerLocation::in_folder(table.child(OWN_FOLDER)?).await?.settle(env).await.map(drop);
        };
        let location = LedgerLocation::of_group(&table.parent()?, group).await?.settle(env).await?;
        let ledger = location.open(env, "")?;
        let id = env.uuid();
        let name = table.name();
        // A member that has pruned nothing stops all pruning, so the head that is read next stays in the ledger.
        ledger.set_member(name, &Member { id: id.clone(), pruned: 0 }).await?;
        let member = Membership { group: group.into(), name: name.into(), id, since: ledger.head(0).await? };
        let pointer = Self { member: Some(member), forward: None }.create(table, &location, env).await?;
        let Membership { id, since, .. } =
            pointer.member.ok_or_else(|| Error::conflict("the table was made meanwhile"))?;
        ledger.set_member(name, &Member { id, pruned: since.saturating_sub(1) }).await
    }
}

impl LedgerLocation {
    pub async fn of_group(warehouse: &Storage, group: &str) -> Result<Self> {
        Self::in_folder(warehouse.child(&format!(".varved/groups/{group}"))?).await
    }

    async fn in_folder(folder: Storage) -> Result<Self> {
        Ok(Self { postgres: read(&folder, POSTGRES_POINTER).await?, folder })
    }

    /// Returns the location of a new ledger for the same folder: in this database, or with `None` in the store.
    pub fn on(&self, url: Option<&str>, ledger: String) -> Result<Self> {
        let postgres = url.map(without_password).transpose()?.map(|url| InPostgres { url, ledger });
        Ok(Self { folder: self.folder.clone(), postgres })
    }

    pub fn url(&self) -> Option<&str> {
        self.postgres.as_ref().map(|postgres| postgres.url.as_str())
    }

    /// Opens one table's view of the ledger. `table` is [`TablePointer::key`].
    pub fn open(&self, env: &Env, table: &str) -> Result<Arc<dyn Ledger>> {
        Ok(match &self.postgres {
            None => Arc::new(StoreLedger::new(&self.folder, table)?),
            Some(InPostgres { url, ledger }) => Arc::new(PostgresLedger {
                database: Database::at(url, env)?,
                ledger: ledger.clone(),
                table: table.into(),
            }),
        })
    }

    /// Checks that the back end answers, and can fence writers.
    pub(crate) async fn check(&self, env: &Env) -> Result<()> {
        match self.url() {
            Some(url) => Database::at(url, env)?.check().await,
            None => self.folder.require_create_only(PROBE).await,
        }
    }

    /// Does work that no entry can decide, since it moves or replaces the ledger itself. A second such job is refused.
    pub(crate) async fn exclusively<T>(&self, env: &Env, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.folder.exclusively(LOCK, env.uuid(), Box::pin(work)).await
    }

    /// Whether a path in a table is the file that [`Self::exclusively`] locks.
    pub(crate) fn is_lock(path: &str) -> bool {
        path == format!("{OWN_FOLDER}/{LOCK}")
    }

    /// Makes the folder point to this location.
    pub(crate) async fn record(&self) -> Result<()> {
        match &self.postgres {
            Some(postgres) => self.folder.put(POSTGRES_POINTER, encode(postgres)?).await,
            None => self.folder.delete(POSTGRES_POINTER).await,
        }
    }

    /// A ledger that has no entry yet goes where the config says.
    async fn settle(self, env: &Env) -> Result<Self> {
        let url = match env.ledger_url.get() {
            Some(url) if self.postgres.is_none() => url,
            _ => return self.check(env).await.map(|()| self),
        };
        if self.open(env, "")?.head(0).await? == 0 {
            let postgres = InPostgres { url: without_password(url)?, ledger: env.uuid() };
            Database::at(url, env)?.create_file(&self.folder, POSTGRES_POINTER, &encode(&postgres)?).await?;
        }
        Self::in_folder(self.folder).await
    }

    /// Whether a path in a table is part of its ledger, or of the way to it.
    pub(crate) fn holds(path: &str) -> bool {
        let own = path.strip_prefix(OWN_FOLDER).and_then(|own| own.strip_prefix('/'));
        own.is_some_and(|own| StoreLedger::holds(own) || [TABLE_POINTER, POSTGRES_POINTER, PROBE, LOCK].contains(&own))
    }
}
