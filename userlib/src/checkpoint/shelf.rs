//! One rank's directory of checkpoint files.
//!
//! A file is *partial* until every rank has its own on disk, and is then renamed. So one rank's
//! committed file vouches for every other rank's, partial or not.

use super::fault::{Cause, at, text};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use unisono_uapi::Rank;

/// The ranks of a job that has just been killed may take this long to be gone.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Partial,
    Committed,
}

fn file_name(number: u64, stage: Stage) -> String {
    format!("{number:08}.{}", if stage == Stage::Partial { "partial" } else { "checkpoint" })
}

/// The checkpoint files in `directory`, oldest first. Any other file is left out, and alone.
fn list(directory: &Path) -> io::Result<Vec<(u64, Stage)>> {
    let parse = |name: &str| {
        let number =
            name.split_once('.')?.0.parse::<u64>().ok().filter(|it| (1..1 << 62).contains(it))?;
        let mut stages = [Stage::Partial, Stage::Committed].into_iter();
        Some((number, stages.find(|&stage| file_name(number, stage) == name)?))
    };
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        files.extend(entry?.file_name().to_str().and_then(parse));
    }
    files.sort_unstable();
    Ok(files)
}

fn sync_directory(path: &Path) -> Result<(), Cause> {
    match File::open(path).and_then(|directory| directory.sync_all()) {
        // Some network file systems have no such thing.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome.map_err(at(path)),
    }
}

fn lock(path: &Path) -> Result<File, Cause> {
    let file =
        File::options().append(true).create(true).mode(0o600).open(path).map_err(at(path))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    // A file system without locks is used without.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() >= deadline {
            return Err(Cause::Locked { path: text(path) });
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(file)
}

#[derive(Debug)]
pub struct Shelf {
    path: PathBuf,
    lock: File,
}

impl Shelf {
    /// Makes the directory of `rank` under `root` if need be, and locks it.
    pub fn open(root: &Path, rank: Rank) -> Result<Self, Cause> {
        let root = std::path::absolute(root).map_err(at(root))?;
        let path = root.join(format!("rank-{rank}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(at(&path))?;
        // Another rank may have made any of them, and not yet have had it written.
        root.ancestors().skip(1).for_each(|above| _ = sync_directory(above));
        sync_directory(&root)?;
        Ok(Self { lock: lock(&path.join("lock"))?, path })
    }

    pub fn path(&self, number: u64, stage: Stage) -> PathBuf {
        self.path.join(file_name(number, stage))
    }

    pub fn files(&self) -> Result<Vec<(u64, Stage)>, Cause> {
        list(&self.path).map_err(at(&self.path))
    }

    /// A committed file of any rank, if this host has one.
    pub fn any_ranks_file(&self) -> Option<PathBuf> {
        let entries = fs::read_dir(self.path.parent()?).ok()?.flatten();
        let mut shelves =
            entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"rank-"));
        shelves.find_map(|shelf| {
            let mut files = list(&shelf.path()).ok()?.into_iter();
            let (number, stage) = files.rfind(|(_, stage)| *stage == Stage::Committed)?;
            Some(shelf.path().join(file_name(number, stage)))
        })
    }

    /// Has `fill` write a partial file, and puts that on disk.
    pub fn prepare(
        &self,
        number: u64,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<(), Cause> {
        let path = self.path(number, Stage::Partial);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|file| fill(&file).and_then(|()| file.sync_all())).map_err(at(&path))?;
        sync_directory(&self.path)
    }

    /// Moves files to `stage`, for good.
    pub fn restage(
        &self,
        numbers: impl IntoIterator<Item = u64>,
        stage: Stage,
    ) -> Result<(), Cause> {
        let other = if stage == Stage::Partial { Stage::Committed } else { Stage::Partial };
        for number in numbers {
            let from = self.path(number, other);
            fs::rename(&from, self.path(number, stage)).map_err(at(&from))?;
        }
        sync_directory(&self.path)
    }

    /// Deletes the files that are not to be kept. One that will not go is tried again next time.
    pub fn retain(&self, is_kept: impl Fn(u64, Stage) -> bool) {
        for (number, stage) in self.files().unwrap_or_default() {
            if !is_kept(number, stage) {
                let _ = fs::remove_file(self.path(number, stage));
            }
        }
    }

    /// Deletes every checkpoint file, and the directory if it holds nothing else.
    pub fn remove(&self) {
        self.retain(|_, _| false);
        let _ = fs::remove_file(self.path.join("lock"));
        let _ = fs::remove_dir(&self.path);
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child has the file too.
        let _ = self.lock.unlock();
    }
}
