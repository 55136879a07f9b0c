//! Listing a folder, which may hold things that are not the table's.
//!
//! Deleting starts from a listing. So [`Storage::list`] leaves out every folder that has a `.hoodie` of its own:
//! another table, or a copy of this one.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use varved_core::Result;
use varved_core::env::Call;

use super::{Storage, local};
use crate::hudi::properties::METADATA_TABLE;
use crate::layout;

impl Storage {
    /// The names of the folders right below this one, sorted.
    pub async fn folders(&self) -> Result<Vec<String>> {
        let mut names = if self.is_local() {
            self.list_on_disk("", local::folders_in).await?
        } else {
            let listed = self.for_call(Call::List).list_with_delimiter(Some(&self.root)).await;
            let folders = listed.map_err(|error| self.failure("list", "", &error))?.common_prefixes;
            folders.iter().filter_map(Path::filename).map(String::from).collect()
        };
        names.sort_unstable();
        Ok(names)
    }

    /// The paths of all files below a folder, sorted, apart from those of other tables.
    pub async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.list_after(folder, folder).await
    }

    /// Like [`Self::list`], but only the paths that sort after `after`.
    pub(crate) async fn list_after(&self, folder: &str, after: &str) -> Result<Vec<String>> {
        self.listing(folder, after).await.map(without_inner_tables)
    }

    /// The paths of all files, sorted, including those of other tables.
    pub(crate) async fn list_everything(&self) -> Result<Vec<String>> {
        self.listing("", "").await
    }

    async fn listing(&self, folder: &str, after: &str) -> Result<Vec<String>> {
        let mut paths: Vec<String>;
        if self.is_local() {
            paths = self.list_on_disk(folder, local::files_in).await?;
            paths.retain(|path| path.as_str() > after && local::staging_target(path).is_none());
        } else {
            let root_bytes = self.root.as_ref().len();
            let found =
                self.for_call(Call::List).list_with_offset(Some(&self.object_path(folder)?), &self.object_path(after)?);
            let relative =
                found.map_ok(|meta| meta.location.as_ref()[root_bytes..].trim_start_matches('/').to_string());
            paths = relative.try_collect().await.map_err(|error| self.failure("list", folder, &error))?;
        }
        paths.sort_unstable();
        Ok(paths)
    }

    /// The location of a table in whose folder this one lies.
    pub(crate) async fn outer_table(&self) -> Result<Option<String>> {
        if let Some(folder) = &self.local_folder {
            return Ok(folder.parent().and_then(local::table_holding).map(|table| table.display().to_string()));
        }
        let mut location = self.location.trim_end_matches('/');
        for folder in std::iter::successors(self.root.parent(), Path::parent) {
            location = location.rsplit_once('/').map_or(location, |(parent, _)| parent);
            let metadata = folder.join(".hoodie");
            match self.for_call(Call::List).list(Some(&metadata)).next().await {
                Some(Ok(_)) => return Ok(Some(location.into())),
                None => {}
                // A login often reaches no further up than the warehouse, and a listing's error does not tell a denial
                // from an outage. An outage also fails the calls that follow, so it is not missed.
                Some(Err(error)) => {
                    tracing::debug!("cannot look for a table in {location}: {error}");
                    break;
                }
            }
        }
        Ok(None)
    }
}

/// The folders in a listing that have a `.hoodie` of their own. Hudi's metadata table and the staging table
/// of a resync are parts of their table.
pub fn inner_tables(paths: &[String]) -> BTreeSet<String> {
    let folders = paths.iter().filter_map(|path| path.split_once("/.hoodie/")).map(|(folder, _)| folder);
    folders
        .filter(|folder| *folder != METADATA_TABLE && !folder.starts_with(&layout::staging_tables()))
        .map(String::from)
        .collect()
}

/// A listing without the files of its [`inner_tables`].
pub fn without_inner_tables(mut paths: Vec<String>) -> Vec<String> {
    let tables = inner_tables(&paths);
    if !tables.is_empty() {
        paths.retain(|path| !path.match_indices('/').any(|(end, _)| tables.contains(&path[..end])));
    }
    paths
}
