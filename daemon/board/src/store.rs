//! A board's store: one redb file, in which a commit survives a crash of the process or the host.
//!
//! # Format, version 1
//!
//! | Table | Key | Value |
//! |---|---|---|
//! | `meta` | `"version"`, `"board"` | The format's version, and the board's number |
//! | `entries` | task | [`Entry`] |
//! | `tasks` | task | [`Task`] |
//! | `outcomes` | task, subtask | [`Outcome`] |
//!
//! Records are postcard, which has no field names. To change one of those types or any inside them,
//! raise [`VERSION`], keep the old type, and convert in [`Store::open`]. `samples/version-1.redb`
//! must always open.

use crate::message::{BATCH_BYTES, BoardId};
use crate::record::{Change, Entry, Outcome};
use crate::task::{Task, TaskId};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The version of the format that this release writes.
pub const VERSION: u64 = 1;
const CACHE_BYTES: usize = 32 << 20;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
const TASKS: TableDefinition<u64, &[u8]> = TableDefinition::new("tasks");
const OUTCOMES: TableDefinition<(u64, u32), &[u8]> = TableDefinition::new("outcomes");

/// Why a store cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another process has it open.
    #[error("another board is serving it")]
    InUse,
    /// It has this version of the format.
    #[error("a later release wrote it, in format {0}: this one reads format {VERSION}")]
    Version(u64),
    /// It is something else, or damaged.
    #[error("it is not a board's store, or is damaged: {0}")]
    Damaged(String),
    /// The file failed.
    #[error(transparent)]
    Database(redb::Error),
}

macro_rules! from_database {
    ($($error:ty),*) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                match error.into() {
                    redb::Error::DatabaseAlreadyOpen => Self::InUse,
                    redb::Error::Corrupted(how) => Self::Damaged(how),
                    redb::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                        Self::Damaged(error.to_string())
                    }
                    other => Self::Database(other),
                }
            }
        }
    )*};
}

from_database!(std::io::Error, redb::DatabaseError, redb::TransactionError, redb::TableError);
from_database!(redb::StorageError, redb::CommitError);

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

fn outcomes_of(task: TaskId) -> RangeInclusive<(u64, u32)> {
    (task.0, 0)..=(task.0, u32::MAX)
}

/// An open store.
pub struct Store {
    database: Database,
    board: BoardId,
}

impl Store {
    /// Opens the store at `path`, or makes one there for a board named `fresh`.
    pub fn open(path: &Path, fresh: BoardId) -> Result<Self, Error> {
        // Commands and their output are for holders of the key.
        File::options().append(true).create(true).mode(0o600).open(path)?;
        let database = Database::builder().set_cache_size(CACHE_BYTES).create(path)?;
        // A new file's name must be as durable as its content.
        File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()?;
        Self::prepare(database, fresh)
    }

    /// A store that ends with the process.
    pub fn in_memory(board: BoardId) -> Result<Self, Error> {
        let memory = redb::backends::InMemoryBackend::new();
        Self::prepare(Database::builder().create_with_backend(memory)?, board)
    }

    fn prepare(database: Database, fresh: BoardId) -> Result<Self, Error> {
        let writing = database.begin_write()?;
        let is_new = writing.list_tables()?.next().is_none();
        let mut meta = writing.open_table(META)?;
        if is_new {
            meta.insert("version", VERSION)?;
            meta.insert("board", fresh.0)?;
        }
        let get = |key| {
            let missing = || Error::Damaged(format!("it has no {key}"));
            meta.get(key)?.map(|it| it.value()).ok_or_else(missing)
        };
        let board = match get("version")? {
            VERSION => BoardId(get("board")?),
            other => return Err(Error::Version(other)),
        };
        drop(meta);
        writing.commit()?;
        let store = Self { database, board };
        // This makes the other tables.
        store.commit(&[])?;
        Ok(store)
    }

    /// The board that it belongs to.
    pub fn board(&self) -> BoardId {
        self.board
    }

    /// Makes all of `changes` durable, or none.
    pub fn commit(&self, changes: &[Change]) -> Result<(), Error> {
        let writing = self.database.begin_write()?;
        let mut entries = writing.open_table(ENTRIES)?;
        let mut tasks = writing.open_table(TASKS)?;
        let mut outcomes = writing.open_table(OUTCOMES)?;
        for change in changes {
            match change {
                Change::Entry(entry) => {
                    entries.insert(entry.id.0, &*postcard::to_stdvec(entry)?)?;
                }
                Change::Task(id, task) => _ = tasks.insert(id.0, &*postcard::to_stdvec(task)?)?,
                Change::Outcome(id, index, outcome) => {
                    outcomes.insert((id.0, *index), &*postcard::to_stdvec(outcome)?)?;
                }
                Change::Forget(id) => {
                    entries.remove(id.0)?;
                    tasks.remove(id.0)?;
                    outcomes.retain_in(outcomes_of(*id), |_, _| false)?;
                }
            }
        }
        drop((entries, tasks, outcomes));
        Ok(writing.commit()?)
    }

    /// What [`crate::Board::restore`] needs: every line, and of open tasks all but the output.
    pub fn load(&self) -> Result<Vec<Change>, Error> {
        let reading = self.database.begin_read()?;
        let (entries, outcomes) = (reading.open_table(ENTRIES)?, reading.open_table(OUTCOMES)?);
        let mut changes = Vec::new();
        for row in entries.iter()? {
            let entry: Entry = postcard::from_bytes(row?.1.value())?;
            if entry.ended.is_none() {
                let missing = || Error::Damaged(format!("task {} is missing", entry.id));
                changes.push(Change::Task(entry.id, self.task(entry.id)?.ok_or_else(missing)?));
                for row in outcomes.range(outcomes_of(entry.id))? {
                    let (key, value) = row?;
                    let Outcome { ending, worker, took, .. } = postcard::from_bytes(value.value())?;
                    let outcome = Outcome::silent(ending, worker, took);
                    changes.push(Change::Outcome(entry.id, key.value().1, outcome));
                }
            }
            changes.push(Change::Entry(entry));
        }
        Ok(changes)
    }

    /// A task as it was submitted.
    pub fn task(&self, id: TaskId) -> Result<Option<Task>, Error> {
        let tasks = self.database.begin_read()?.open_table(TASKS)?;
        Ok(tasks.get(id.0)?.map(|bytes| postcard::from_bytes(bytes.value())).transpose()?)
    }

    /// The names and results of a task's subtasks from `first` on, as many as suit one message.
    pub fn results(&self, id: TaskId, first: u32) -> Result<Vec<(String, Option<Outcome>)>, Error> {
        let subtasks = self.task(id)?.map_or(Vec::new(), |task| task.subtasks);
        let outcomes = self.database.begin_read()?.open_table(OUTCOMES)?;
        let (mut results, mut bytes) = (Vec::new(), 0);
        for (index, subtask) in (0..).zip(subtasks).skip(first as usize) {
            let stored = outcomes.get((id.0, index))?;
            let outcome = stored.map(|it| postcard::from_bytes(it.value())).transpose()?;
            bytes += subtask.name.len() + outcome.as_ref().map_or(0, Outcome::bytes);
            results.push((subtask.name, outcome));
            if bytes >= 8 * BATCH_BYTES {
                break;
            }
        }
        Ok(results)
    }
}
