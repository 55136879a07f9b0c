//! Answering a stop as an operator would, with what the source shows.
//!
//! No answer here has to be right about the rows, since an audit follows each.

use varved_core::config::Snapshots;
use varved_core::error::Doubt;
use varved_core::{Error, Result};
use varved_table::maintain::{Alteration, Seek, alter, seek};
use varved_table::with_retries;
use varved_table::write::{Answer, Writer};

use super::{Healer, first_sentence};
use crate::audit::UNTRACEABLE_ERASURE;

impl Healer {
    /// Lets the table go on past a stop. If the source cannot settle it, the stop is handed back.
    pub async fn answer(mut self, stop: Error) -> Result<()> {
        let Some(doubt) = stop.doubt().cloned() else { return Err(stop) };
        match self.try_answer(&stop, doubt).await {
            Err(error) if !error.is_transient() => {
                let why = error.without_values();
                Err(stop.reworded(|message| format!("{message}. Its source cannot settle that: {why}")))
            }
            answered => answered,
        }
    }

    async fn try_answer(&mut self, stop: &Error, doubt: Doubt) -> Result<()> {
        let audit = self.audit().await?;
        audit.describe().await?;
        let state = self.table.refresh().await?;
        let is_reloading = state.source.resync.is_some();
        if state.has_untraceable_erasure() {
            return Err(Error::input(UNTRACEABLE_ERASURE));
        }
        if doubt == Doubt::Shape || (is_reloading && !matches!(doubt, Doubt::Gap(_))) {
            return self.resync(stop).await;
        }
        let cause = first_sentence(stop);
        tracing::info!(table = self.status.name, "going on and asking its source, since {cause}");
        self.doubt(&cause).await?;
        let answer = match doubt {
            Doubt::OlderRows(column) => Alteration::Fill { column, value: None },
            Doubt::Returned(column) => Alteration::SourceAdded(column),
            Doubt::Rename { pairs, added } => {
                let mut answer = Alteration::SourceAdded(added);
                for (from, to) in pairs {
                    if audit.is_renamed(&from, &to).await? {
                        answer = Alteration::SourceRenamed { from, to };
                        break;
                    }
                }
                answer
            }
            Doubt::Gap(offsets) => return seek(&self.table, &offsets.map_or(Seek::Earliest, Seek::To)).await,
            Doubt::Snapshot | Doubt::Shape => {
                let mut writer = Writer::for_batches(&self.table);
                return with_retries!(writer, writer.answer(Answer::Snapshot(Snapshots::Partial))).map(drop);
            }
        };
        match alter(&self.table, &[answer], None).await {
            Ok(Some(_)) => Ok(()),
            Err(error) if error.is_transient() => Err(error),
            // The table had this answer already, or cannot take it. A resync needs none.
            Ok(None) | Err(_) => self.resync(stop).await,
        }
    }
}
