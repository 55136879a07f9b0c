//! Finding a table's ledger.
//!
//! It has a folder: the table's own, or its group's beside the tables. There it lies, unless a file there points to
//! PostgreSQL. These pointers are a stored format.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use varved_core::env::Env;
use varved_core::{Error, Result};

use super::postgres::{Database, PostgresLedger, without_password};
use super::{Ledger, Member, OWN_FOLDER, StoreLedger, decode, encode};
use crate::storage::Storage;

/// In a table's own folder.
const HOME: &str = "home.json";
/// In a ledger's.
const POINTER: &str = "postgres.json";
const PROBE: &str = "probe";
const LOCK: &str = "lock";

/// What a table's folder says before any ledger is read. Most say nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TablePointer {
    pub member: Option<Membership>,
    pub forward: Option<Forward>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub group: String,
    pub name: String,
    pub id: String,
    /// The group's last entry before the table was made.
    pub since: u64,
}

/// The table is not in this folder, or not yet: it is being copied here from that one, or has left for it.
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
    /// Without a password.
    pub url: String,
    pub ledger: String,
}

#[derive(Clone)]
pub struct LedgerLocation {
    pub folder: Storage,
    pub postgres: Option<InPostgres>,
}

async fn read<T: DeserializeOwned>(folder: &Storage, path: &str) -> Result<Option<T>> {
    folder.get(path).await?.map(|bytes| decode(&bytes).map_err(|error| error.within(folder.locate(path)))).transpose()
}

impl TablePointer {
    pub async fn of(table: &Storage) -> Result<Self> {
        Ok(read(&table.child(OWN_FOLDER)?, HOME).await?.unwrap_or_default())
    }

    pub async fn store(&self, table: &Storage) -> Result<()> {
        let folder = table.child(OWN_FOLDER)?;
        if *self == Self::default() { folder.delete(HOME).await } else { folder.put(HOME, encode(self)?).await }
    }

    /// Stores it unless the folder has one, and returns what the folder has then.
    pub async fn create(&self, table: &Storage, site: &LedgerLocation, env: &Env) -> Result<Self> {
        let (folder, bytes) = (table.child(OWN_FOLDER)?, encode(self)?);
        match site.url() {
            Some(url) => Database::at(url, env)?.create_file(&folder, HOME, &bytes).await?,
            None => _ = folder.create(HOME, bytes).await?,
        }
        Self::of(table).await
    }

    pub async fn site(&self, table: &Storage) -> Result<LedgerLocation> {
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

    /// What its checkpoints, claims and floor go by.
    pub fn key(&self) -> &str {
        self.member.as_ref().map_or("", |member| &member.id)
    }

    /// Gives a new table its ledger. Rivals who do this at once all end up with the same one.
    pub async fn settle(table: &Storage, env: &Env, group: Option<&str>) -> Result<()> {
        let Some(group) = group else {
            return LedgerLocation::in_folder(table.child(OWN_FOLDER)?).await?.settle(env).await.map(drop);
        };
        let site = LedgerLocation::of_group(&table.parent()?, group).await?.settle(env).await?;
        let (ledger, id, name) = (site.open(env, "")?, env.uuid(), table.name());
        // From here on nothing is pruned, so the head stays.
        ledger.set_member(name, &Member { id: id.clone(), pruned: 0 }).await?;
        let member = Membership { group: group.into(), name: name.into(), id, since: ledger.head(0).await? };
        let home = Self { member: Some(member), forward: None }.create(table, &site, env).await?;
        let Membership { id, since, .. } =
            home.member.ok_or_else(|| Error::conflict("the table was made meanwhile"))?;
        ledger.set_member(name, &Member { id, pruned: since.saturating_sub(1) }).await
    }
}

impl LedgerLocation {
    pub async fn of_group(warehouse: &Storage, group: &str) -> Result<Self> {
        Self::in_folder(warehouse.child(&format!(".varved/groups/{group}"))?).await
    }

    async fn in_folder(folder: Storage) -> Result<Self> {
        Ok(Self { postgres: read(&folder, POINTER).await?, folder })
    }

    /// The same folder with a new ledger in this database, or with none in the store.
    pub fn on(&self, url: Option<&str>, ledger: String) -> Result<Self> {
        let postgres = url.map(without_password).transpose()?.map(|url| InPostgres { url, ledger });
        Ok(Self { folder: self.folder.clone(), postgres })
    }

    pub fn url(&self) -> Option<&str> {
        self.postgres.as_ref().map(|place| place.url.as_str())
    }

    /// `table` is [`TablePointer::key`].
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

    /// Checks that its back end answers, and can fence writers.
    pub async fn check(&self, env: &Env) -> Result<()> {
        match self.url() {
            Some(url) => Database::at(url, env)?.check().await,
            None => self.folder.require_create_only(PROBE).await,
        }
    }

    /// Does work that no entry can decide, since it moves or replaces the ledger itself. A second such job is refused.
    pub async fn exclusively<T>(&self, env: &Env, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.folder.exclusively(LOCK, env.uuid(), Box::pin(work)).await
    }

    /// Whether a path in a table is the file that [`Self::exclusively`] locks.
    pub fn is_lock(path: &str) -> bool {
        path == format!("{OWN_FOLDER}/{LOCK}")
    }

    /// Makes the folder point to it.
    pub async fn record(&self) -> Result<()> {
        match &self.postgres {
            Some(place) => self.folder.put(POINTER, encode(place)?).await,
            None => self.folder.delete(POINTER).await,
        }
    }

    /// A ledger that has no entry yet goes where the config says.
    async fn settle(self, env: &Env) -> Result<Self> {
        let Some(url) = env.ledger_url.get().filter(|_| self.postgres.is_none()) else {
            return self.check(env).await.map(|()| self);
        };
        if self.open(env, "")?.head(0).await? == 0 {
            let place = InPostgres { url: without_password(url)?, ledger: env.uuid() };
            Database::at(url, env)?.create_file(&self.folder, POINTER, &encode(&place)?).await?;
        }
        Self::in_folder(self.folder).await
    }

    /// Whether a path in a table is part of its ledger, or of the way to it.
    pub fn holds(path: &str) -> bool {
        let own = path.strip_prefix(OWN_FOLDER).and_then(|own| own.strip_prefix('/'));
        own.is_some_and(|own| StoreLedger::holds(own) || [HOME, POINTER, PROBE, LOCK].contains(&own))
    }
}
