//! Taking a table over from Hudi's own writers, and giving it back.

use std::collections::BTreeMap;

use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_table::interop;
use varved_table::storage::Storage;

use super::Table;
use crate::{AdoptOptions, Adopted, HandedBack, Result};

impl Table {
    /// Takes over a table of version 8 that Hudi wrote, whose writers must have stopped. One that cannot be taken over is
    /// left untouched, and the error has the Spark SQL that resolves it.
    pub async fn adopt(location: &str, options: &AdoptOptions) -> Result<Adopted> {
        interop::adopt(Storage::open(location, &BTreeMap::new())?, Env::system(DEFAULT_MEMORY_BYTES), options).await
    }

    /// Leaves the table ready for Spark's writer. From then on varved refuses it, until it is adopted again.
    pub async fn hand_back(&self) -> Result<HandedBack> {
        interop::hand_back(&self.live().await?, false).await
    }

    /// What [`Self::hand_back`] would leave. It changes nothing.
    pub async fn plan_hand_back(&self) -> Result<HandedBack> {
        interop::hand_back(&self.live().await?, true).await
    }
}
