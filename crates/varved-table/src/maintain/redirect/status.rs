//! Reporting where a table is, and how far its redirect has come.

use serde::Serialize;
use varved_core::Result;

use super::url_of;
use crate::ledger::{Redirect, Stage};
use crate::publish::hudi::guard;
use crate::storage::Storage;
use crate::table::Table;

/// Where a table is, and whether it is on its way elsewhere.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RedirectStatus {
    /// `none`, `copying`, `sealed`, `cancelled` until its copy is deleted, or `active` if the table has left the
    /// folder.
    pub state: &'static str,
    /// Where the table is now.
    pub location: String,
    /// Where it is going, or has gone.
    pub destination: Option<String>,
    /// Whether other clients may still read the source.
    pub writer_only: bool,
    /// What another engine has done to the source since the table left it.
    pub problem: Option<String>,
}

/// `asked` is the folder that the table was opened by.
pub async fn status(table: &Table, asked: &Storage) -> Result<RedirectStatus> {
    let state = table.refresh().await?;
    let location = url_of(table.storage())?;
    let mut status = RedirectStatus { state: "none", location, destination: None, writer_only: false, problem: None };
    if let Some(Redirect { to, stage, writer_only, .. }) = state.redirect.clone() {
        return Ok(RedirectStatus { state: stage.word(), destination: Some(to), writer_only, ..status });
    }
    if state.former_places.contains(&url_of(asked)?) {
        status.state = Stage::Active.word();
        status.destination = Some(status.location.clone());
        if let Some(source) = Table::as_left_in(asked.clone(), table.env()).await? {
            status.writer_only = source.state().redirect.as_ref().is_some_and(|redirect| redirect.writer_only);
            status.problem = match guard::own_timeline(&source).await {
                Ok(_) => None,
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => Some(error.to_string()),
            };
        }
    }
    Ok(status)
}
