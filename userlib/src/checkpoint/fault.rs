//! What can go wrong with a checkpoint.

use serde::{Deserialize, Serialize};
use std::io;
use std::path::Path;
use unisono_uapi::Rank;

/// What has gone wrong with a checkpoint. Every rank gets the same: that of the lowest that failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("rank {rank}: {cause}")]
#[non_exhaustive]
pub struct Fault {
    /// Where it went wrong.
    pub rank: Rank,
    /// How.
    pub cause: Cause,
}

/// The kinds of [`Fault`]. Paths are those on the host of the rank at fault.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say what the fields are")]
pub enum Cause {
    /// The file system refused. `errno` is that of a full disk, say.
    #[error("{path}: {error}")]
    Storage { path: String, error: String, errno: Option<i32> },
    /// A job that was not asked to resume has found checkpoints.
    #[error(
        "{path} is a checkpoint of an earlier run: resume it with --restart, or delete its \
         directory, or choose another with --checkpoint-dir"
    )]
    Occupied { path: String },
    /// Another job is using the directory.
    #[error("{path} is locked by a job that is still running: choose another --checkpoint-dir")]
    Locked { path: String },
    /// The job has another number of ranks than the one that wrote the checkpoint.
    #[error("{path} is of a job of {then} ranks, and this one has {now}: run it with -n {then}")]
    OtherSize { path: String, then: u32, now: u32 },
    /// Another program wrote the checkpoint, or the same with other arguments.
    #[error(
        "{path} was written by {then:?}, and this is {now:?}: choose another --checkpoint-dir, or \
         go on from it all the same with --resume any"
    )]
    OtherJob { path: String, then: String, now: String },
    /// The checkpoint is whole, and this program cannot load it.
    #[error("{path} does not fit this program: {why}")]
    Misfit { path: String, why: String },
    /// A file is damaged or missing. It is an error only if no older checkpoint is whole.
    #[error("{path} is damaged: {why}")]
    Damaged { path: String, why: String },
    /// The directory has checkpoints, but only of other ranks.
    #[error(
        "{path} is another rank's checkpoint, and no rank has found its own: put the ranks on the hosts that they had"
    )]
    Misplaced { path: String },
    /// The program has registered a name twice, or a value that postcard cannot write and read.
    #[error("the part {name:?} cannot be saved: {why}")]
    BadPart { name: String, why: String },
    /// A receive has been started, or a message matched, and not collected.
    #[error("a receive is still open, and its message would be lost: wait for it or drop it first")]
    OpenReceive,
    /// A post waits in a mailbox. Mailboxes are not saved.
    #[error("a post from rank {from} waits in a mailbox, and would be lost: receive it first")]
    UnreadMail { from: Rank },
    /// A message was in flight at [`Registry::open`](super::Registry::open).
    #[error(
        "a message from rank {from} is unreceived as checkpoints are opened, and a restart would \
         repeat it: receive it before, or send it after"
    )]
    EarlyMessage { from: Rank },
    /// The messages in flight could not be brought to rest.
    #[error("the messages in flight cannot be saved: {0}")]
    Messages(String),
}

pub(super) fn text(path: &Path) -> String {
    path.display().to_string()
}

/// Turns an error about `path` into a cause.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Cause {
    |error| Cause::Storage {
        path: text(path),
        errno: error.raw_os_error(),
        error: error.to_string(),
    }
}

impl From<Fault> for crate::Error {
    fn from(fault: Fault) -> Self {
        Self::Checkpoint(fault.into())
    }
}
