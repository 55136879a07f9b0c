//! What is particular to a local disk.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use super::Storage;
use crate::error::{Error, Result};

/// Resolves `..` and links in as much of the path as exists.
pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    let rest = path.strip_prefix(existing).map_err(io::Error::other)?;
    Ok(existing.canonicalize()?.components().chain(rest.components()).collect())
}

/// Whether waiting cannot help. A full disk is not among these.
pub fn is_permanent(error: &(dyn std::error::Error + 'static)) -> bool {
    use io::ErrorKind::{InvalidFilename, IsADirectory, NotADirectory, PermissionDenied, ReadOnlyFilesystem};
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let kind = causes.find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind);
    matches!(kind, Some(PermissionDenied | NotADirectory | IsADirectory | ReadOnlyFilesystem | InvalidFilename))
}

/// A put's half-written file, `<name>#<number>`, which a crash left behind. Listings do not show it.
pub struct StagingFile {
    /// The path of the file that it was to become.
    pub target: String,
    pub age: Duration,
    path: PathBuf,
}

impl StagingFile {
    pub async fn delete(&self) -> Result<()> {
        match tokio::fs::remove_file(&self.path).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::unavailable(format!("cannot delete {}: {error}", self.path.display())))
            }
            _ => Ok(()),
        }
    }
}

impl Storage {
    pub async fn staging_files(&self) -> Result<Vec<StagingFile>> {
        let Some(folder) = self.local_folder.clone() else { return Ok(Vec::new()) };
        tokio::task::spawn_blocking(move || find_staging_files(&folder)).await.map_err(Error::internal)
    }
}

/// Files come and go during the walk, so one that cannot be read is left for the next.
fn find_staging_files(root: &Path) -> Vec<StagingFile> {
    let mut found = Vec::new();
    let mut folders = vec![root.to_path_buf()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else {
                found.extend(as_staging_file(root, entry.path()));
            }
        }
    }
    found
}

fn as_staging_file(root: &Path, path: PathBuf) -> Option<StagingFile> {
    let (target, number) = path.strip_prefix(root).ok()?.to_str()?.rsplit_once('#')?;
    number.parse::<u32>().ok()?;
    let age = path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
    Some(StagingFile { target: target.into(), age, path })
}
