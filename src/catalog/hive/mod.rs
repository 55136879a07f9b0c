//! The Hive metastore as a [`Catalog`].
//!
//! `shape` says what a table's entries should hold, `entry` writes that in Hive's form, and `register` and `partitions`
//! make the changes. They go through `client`, which speaks Thrift (`wire`) over one `connection`.

mod client;
mod connection;
mod entry;
mod location;
mod partitions;
mod register;
mod shape;
mod types;
mod values;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use varved_core::Result;
use varved_core::config::HiveConfig;
use varved_core::env::Env;
use varved_table::table::Table;
use varved_table::table::state::TableState;

pub use super::follower::FollowGuard;
use super::follower::Follower;
use super::{Catalog, Description, Notes};
use client::Client;
use register::DroppedEntries;
use shape::Shape;

/// Keeps the metastore of a config in step with the tables that it is told to follow.
pub struct Hive {
    config: HiveConfig,
    follower: Follower<Metastore>,
}

impl Hive {
    /// Makes no connection yet.
    pub fn new(config: &HiveConfig, env: Arc<Env>) -> Result<Self> {
        let metastore = Metastore(Client::new(config)?);
        Ok(Self { config: config.clone(), follower: Follower::new(metastore, env) })
    }

    /// See [`Follower::follow`].
    pub fn follow(&self, table: &Table) -> FollowGuard {
        self.follower.follow(table)
    }

    /// See [`Follower::finish`].
    pub async fn finish(&self) -> Result<()> {
        self.follower.finish().await
    }

    /// Checks that the metastore answers, and returns the line that `varved validate` prints.
    pub async fn check(&self) -> Result<String> {
        let mut client = Client::new(&self.config)?;
        let verb = if client.has_database().await? { "has" } else { "will be given" };
        let address = client.address();
        let database = client.database();
        Ok(format!("the Hive metastore at thrift://{address} answers, and {verb} the database {database}"))
    }
}

struct Metastore(Client);

#[async_trait]
impl Catalog for Metastore {
    const NAME: &str = "Hive";
    const SERVER: &str = "the Hive metastore";
    const TASK: &str = "hive";

    type Shape = Shape;
    type Memo = DroppedEntries;

    fn shape_of(table: &Table, state: &TableState) -> Result<Shape> {
        Shape::of(table, state)
    }

    async fn probe(&mut self) -> Result<()> {
        self.0.has_database().await.map(drop)
    }

    fn may_have_restarted(&mut self) -> bool {
        self.0.has_lost_connection()
    }

    async fn sync(
        &mut self,
        wanted: &Description<Shape>,
        previous: Option<&Description<Shape>>,
        notes: &mut Notes<DroppedEntries>,
    ) -> Result<()> {
        register::register(&mut self.0, wanted, previous, notes).await
    }
}
