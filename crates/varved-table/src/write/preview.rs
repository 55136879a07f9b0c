//! What a commit would do, worked out and not written.

use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::Changes;
use varved_core::schema::Growth;

use super::batch::Batch;
use super::cut::Cut;
use super::resolve::{Beyond, Rules, resolve};
use super::{Force, Origin, progress};
use crate::rows::Reader;
use crate::table::{Pending, Scan, Selection, Table};

const BATCH_ROWS: usize = 4096;

impl Table {
    /// The table as its next commit of these records would leave it. Some of them may be stored already.
    pub async fn preview(&self, origin: &Origin, mut records: Vec<Changes>) -> Result<Scan> {
        let state = self.refresh().await?;
        progress::drop_stored(&mut records, &state.cursor.offsets)?;
        let cut = Cut::of(&state, &records, usize::MAX, self.env().memory.batch_bytes());
        // A record that stops the table is no reason to refuse a reader.
        let is_usable = |cut: &Cut| {
            let fits_files = cut.schema.is_defined() && state.schema.growth_to(&cut.schema) == Growth::InPlace;
            fits_files && !cut.is_truncate && origin.seeks == state.cursor.seeks
        };
        let Some(Cut { schema, parts, .. }) = cut.ok().filter(is_usable) else {
            return self.scan(state, Selection::default()).await;
        };
        let (reader, batch) = (Reader::new(self, &schema)?, Batch::new(schema.clone(), parts));
        let resolved = resolve(&reader, &state, origin, batch, &Rules::Stream(Force::No, Beyond::new())).await?;
        if resolved.stop.is_some() {
            return self.scan(state, Selection::default()).await;
        }
        let upserts: Vec<_> =
            resolved.winners.iter().filter(|&&at| resolved.is_upsert(at)).map(|&at| (at, at)).collect();
        let rows = upserts.chunks(BATCH_ROWS).map(|rows| resolved.batch.gather(rows, state.latest, "", ""));
        let (keys, rows) = (resolved.keys.sort_keys.clone(), rows.collect::<Result<_>>()?);
        Ok(self.scan_with(&state, Pending { schema: Arc::clone(&schema), keys, rows }))
    }
}
