//! Takes a table over from Hudi's own writers, and hands it back.

use std::collections::BTreeMap;

use varved_core::env::{DEFAULT_MEMORY_BYTES, Env};
use varved_table::interop;
use varved_table::storage::Storage;

use super::Table;
use crate::{AdoptOptions, Adopted, HandedBack, Result};

impl Table {
    /// Takes over a table that Hudi wrote, so that varved can write it. The table must have version 6, 8 or 9, and
    /// becomes 8. Its writers must have stopped.
    ///
    /// A table that cannot be taken over is left untouched, and the error has the Spark SQL that
    /// prepares it.
    pub async fn adopt(location: &str, options: &AdoptOptions) -> Result<Adopted> {
        Self::adopt_in(Storage::open(location, &BTreeMap::new())?, options).await
    }

    pub(crate) async fn adopt_in(storage: Storage, options: &AdoptOptions) -> Result<Adopted> {
        interop::adopt(storage, Env::system(DEFAULT_MEMORY_BYTES), options).await
    }

    /// Leaves the table ready for Spark's Hudi writer. varved then refuses the table until it is adopted again.
    pub async fn hand_back(&self) -> Result<HandedBack> {
        interop::hand_back(&self.live().await?).await
    }

    /// Reports what [`Self::hand_back`] would do, and changes nothing.
    pub async fn plan_hand_back(&self) -> Result<HandedBack> {
        interop::plan_hand_back(&self.live().await?).await
    }
}
