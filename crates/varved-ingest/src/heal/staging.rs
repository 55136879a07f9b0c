//! Filling the staging table of a resync from the source, in place of a snapshot.
//!
//! The staging table reads the topic like any other, so this is an audit that finds nearly every row missing.

use varved_core::error::Doubt;
use varved_core::{Error, Instant, Result};
use varved_table::table::Table;

use super::Healer;
use crate::audit::NewColumns;
use crate::audit::UNTRACEABLE_ERASURE;

impl Healer {
    /// Returns since when the staging table has had the columns that it was filled in, or `None` if it must first read
    /// on. A record of another shape empties it, so the filling holds only while that instant stays.
    pub async fn fill(&mut self, staging: &Table) -> Result<Option<Instant>> {
        let mut audit = self.audit_of(staging).await?;
        // The records say best which columns the table has now.
        if !staging.state().schema.is_defined() && !audit.is_drained().await? {
            return Ok(None);
        }
        let table = self.table.state();
        let is_private = |name: &String| {
            table.settings.withholds(name, &table.schema.key)
                || table.settings.hashes(name)
                || table.settings.column_for(name).is_none()
        };
        let private_columns =
            self.columns_if_all_were_sent().map(|names| names.into_iter().filter(is_private).collect());
        audit.new_columns = NewColumns { beside: private_columns, like: Some(table.clone()) };
        let audited = match audit.run(None).await {
            // The source has moved on from the shape of the records that the staging table has read.
            Err(error) if error.doubt() == Some(&Doubt::Shape) => return self.resync_once(error).await.map(|()| None),
            audited => audited?,
        };
        let staged = staging.state();
        if table.has_erased_rows() && !(staged.schema.has_keys_of(&table.schema) && audited.why_unrepaired.is_none()) {
            return Err(Error::input(UNTRACEABLE_ERASURE));
        }
        if let Some(why) = &audited.why_unrepaired {
            return Err(Error::input(why));
        }
        let is_filled = audited.unconfirmed == 0 || audited.repaired > 0;
        Ok(is_filled.then_some(audited.schema_since))
    }
}
