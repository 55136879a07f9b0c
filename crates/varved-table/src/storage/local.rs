//! What only a local disk needs: reading quickly, walking its folders, and finding the files that a crashed put left behind.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use varved_core::env::Call;
use varved_core::{Error, Result};

use super::Storage;
use super::list::without_inner_tables;
use crate::hudi::paths;

/// Resolves `..` and links in as much of the path as exists.
pub(super) fn absolute(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(&path);
    let rest = path.strip_prefix(existing).map_err(io::Error::other)?;
    Ok(existing.canonicalize()?.components().chain(rest.components()).collect())
}

/// Whether an error of the disk is one that waiting cannot mend. A full disk is not, since space may be freed.
pub(super) fn is_permanent(error: &(dyn std::error::Error + 'static)) -> bool {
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

/// The path that a staging file was to get. `None` for any other file.
pub(super) fn staging_target(path: &str) -> Option<&str> {
    let (target, number) = path.rsplit_once('#')?;
    number.parse::<u32>().is_ok().then_some(target)
}

impl Storage {
    pub async fn staging_files(&self) -> Result<Vec<StagingFile>> {
        let Some(root) = &self.local_folder else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        for relative in without_inner_tables(self.list_on_disk("", files_in).await?) {
            let Some(target) = staging_target(&relative) else { continue };
            let path = root.join(&relative);
            // Its put may have ended since the listing.
            if let Ok(modified) = tokio::fs::metadata(&path).await.and_then(|file| file.modified()) {
                found.push(StagingFile { target: target.into(), age: modified.elapsed().unwrap_or_default(), path });
            }
        }
        Ok(found)
    }

    /// Runs `list` on a blocking thread. `object_store` is not used, because it fails a whole listing for one name that
    /// it cannot hold, or for a link to `.`.
    pub(super) async fn list_on_disk(
        &self,
        folder: &str,
        list: fn(&Path, &str) -> Result<Vec<String>, Unreadable>,
    ) -> Result<Vec<String>> {
        let Some(root) = self.local_folder.clone() else { return Ok(Vec::new()) };
        self.metrics.count(Call::List);
        let start = folder.to_string();
        let listed = tokio::task::spawn_blocking(move || list(&root, &start)).await.map_err(Error::internal)?;
        listed.map_err(|Unreadable { folder, error }| self.disk_failure("list", &paths::join(&folder, ""), error))
    }

    /// Reads a part of a file. `object_store` would first fill the buffer with zeros, which takes a third of the time.
    pub(super) async fn read_on_disk(&self, folder: &Path, path: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        // This refuses a path that leads out of the folder.
        self.object_path(path)?;
        self.metrics.count(Call::Get);
        let location = folder.join(path);
        let length = range.end.saturating_sub(range.start);
        let read = move || {
            let mut file = fs::File::open(location)?;
            file.seek(SeekFrom::Start(range.start))?;
            let mut bytes = Vec::with_capacity(length.min(file.metadata()?.len()) as usize);
            file.take(length).read_to_end(&mut bytes)?;
            io::Result::Ok(bytes)
        };
        match tokio::task::spawn_blocking(read).await.map_err(Error::internal)? {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::IsADirectory) => Ok(None),
            Err(error) => Err(self.disk_failure("read", path, error)),
        }
    }

    pub(super) fn disk_failure(&self, verb: &str, path: &str, error: io::Error) -> Error {
        self.failure(verb, path, &object_store::Error::Generic { store: "disk", source: error.into() })
    }
}

/// The folder at which a walk failed.
pub(super) struct Unreadable {
    folder: String,
    error: io::Error,
}

/// The folder of the table that this path is, or lies in.
pub(super) fn table_holding(path: &Path) -> Option<&Path> {
    path.ancestors().find(|folder| folder.join(".hoodie").is_dir())
}

/// The names of the folders in a folder.
pub(super) fn folders_in(root: &Path, folder: &str) -> Result<Vec<String>, Unreadable> {
    let entries = entries_of(root, folder)?.into_iter();
    Ok(entries.filter(|(_, entry)| entry.path().is_dir()).map(|(name, _)| name).collect())
}

/// The paths from the root of all files below a folder, staging files included.
///
/// A link to a folder is followed, since a part of a table may lie on another disk. But a link that leads back into
/// the walk, or into any table, is passed over: its files would be listed, and deleted, under a second name.
pub(super) fn files_in(root: &Path, folder: &str) -> Result<Vec<String>, Unreadable> {
    let mut files = Vec::new();
    let mut walked = vec![root.to_path_buf()];
    let mut folders = vec![folder.to_string()];
    while let Some(folder) = folders.pop() {
        for (name, entry) in entries_of(root, &folder)? {
            let path = paths::join(&folder, &name);
            let Ok(kind) = entry.file_type() else { continue };
            if kind.is_dir() {
                folders.push(path);
            } else if kind.is_file() || entry.path().is_file() {
                files.push(path);
            } else if let Ok(target) = entry.path().canonicalize()
                && table_holding(&target).is_none()
                && !walked.iter().any(|tree| target.starts_with(tree) || tree.starts_with(&target))
            {
                walked.push(target);
                folders.push(path);
            }
        }
    }
    Ok(files)
}

/// What a folder holds, if it exists, apart from names that no table's file can have.
fn entries_of(root: &Path, folder: &str) -> Result<Vec<(String, fs::DirEntry)>, Unreadable> {
    let entries = match fs::read_dir(root.join(folder)).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Ok(entries) => entries,
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Vec::new(),
        Err(error) => return Err(Unreadable { folder: folder.into(), error }),
    };
    let named = entries.into_iter().filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry)));
    // Only root can read the `lost+found` at the top of a volume.
    Ok(named.filter(|(name, _)| name != "lost+found" && !name.contains(|c: char| c.is_ascii_control())).collect())
}

impl Storage {
    /// Deletes the empty folders below this one, apart from those in which `is_spared` holds. A disk, unlike an object
    /// store, keeps a folder after its last file has gone.
    pub(crate) async fn delete_empty_folders(&self, is_spared: fn(&Path) -> bool) -> Result<()> {
        let Some(root) = self.path_on_disk()? else { return Ok(()) };
        tokio::task::spawn_blocking(move || delete_empty_below(&root, is_spared)).await.map_err(Error::internal)
    }

    /// Deletes this folder, if it is on a disk and holds nothing but empty folders.
    pub(crate) async fn delete_if_empty(&self) -> Result<()> {
        self.delete_empty_folders(|_| false).await?;
        if let Some(root) = self.path_on_disk()? {
            let _ = tokio::fs::remove_dir(root).await;
        }
        Ok(())
    }

    fn path_on_disk(&self) -> Result<Option<PathBuf>> {
        Ok(if self.is_local() { self.url("")?.to_file_path().ok() } else { None })
    }
}

fn delete_empty_below(folder: &Path, is_spared: fn(&Path) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let inner = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && !is_spared(&inner) {
            delete_empty_below(&inner, is_spared);
            // This fails unless the folder is empty, so nothing else is deleted.
            let _ = fs::remove_dir(inner);
        }
    }
}
