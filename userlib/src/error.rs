//! What can go wrong.

use crate::Status;
use std::fmt;
use unisono_uapi::Rank;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a peer can no longer be talked to.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Gone {
    /// It closed its endpoint.
    #[error("it has closed its endpoint")]
    Closed,
    /// Its process ended or panicked with the endpoint open.
    #[error("it ended without closing its endpoint")]
    Died,
    /// One of the two, and the launcher has not yet said which.
    #[error("it has ended or closed its endpoint")]
    Disconnected,
    /// It broke the protocol, or the way to it failed.
    #[error("{0}")]
    Broken(Box<str>),
}

/// A failed call. The endpoint stays usable after every error.
///
/// `Debug` prints the same sentence as `Display`, so that `main` can return the error.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The job has no such rank.
    #[error("there is no rank {rank}: this job has ranks 0 to {}", size - 1)]
    NoSuchRank {
        /// The rank asked for.
        rank: Rank,
        /// The number of ranks.
        size: u32,
    },
    /// The buffer is too short. The message stays queued.
    #[error("{} holds {} bytes, and the buffer only {capacity}: it stays queued for a larger one", Message(.message), message.bytes)]
    TooLong {
        /// The message.
        message: Status,
        /// The buffer's size in bytes.
        capacity: usize,
    },
    /// The message is not a whole number of elements. It stays queued.
    #[error("{} holds {} bytes, which is no multiple of the element's {element}: it stays queued for another type", Message(.message), message.bytes)]
    WrongType {
        /// The message.
        message: Status,
        /// The element's size in bytes.
        element: usize,
    },
    /// The peer is gone. Short messages that it sent before can still be received.
    #[error("rank {rank} is gone: {cause}")]
    PeerGone {
        /// The peer.
        rank: Rank,
        /// What became of it.
        cause: Gone,
    },
    /// The deadline passed. Nothing was sent or received.
    #[error("the deadline passed")]
    TimedOut,
    /// The request was cancelled before it was matched.
    #[error("the request was cancelled")]
    Cancelled,
    /// The receiver discarded the message.
    #[error("rank {0} discarded the message, or closed its endpoint without receiving it")]
    Refused(Rank),
    /// The sender's deadline passed just as this receive matched. The buffer is untouched.
    #[error("rank {0} withdrew the matched message, as its deadline had passed")]
    Withdrawn(Rank),
    /// Too many sends to one peer are waiting for their receives.
    #[error(
        "{limit} sends to rank {rank} are still unmatched, which is its limit: wait for some, or raise UNISONO_MAX_UNMATCHED"
    )]
    TooManyUnmatched {
        /// The peer.
        rank: Rank,
        /// Its limit.
        limit: u32,
    },
    /// Only this rank could end the wait, and it is the one waiting.
    #[error(
        "the wait would never end: it depends on this rank itself, or every other rank has left"
    )]
    Deadlock,
    /// A matched message was used with another endpoint, or used twice.
    #[error("the matched message belongs to another endpoint, or is already spent")]
    StaleHandle,
    /// A group's members called different operations, or with different arguments.
    #[error(transparent)]
    Disagreement(Box<Disagreement>),
    /// This member's arguments to a group are bad. The others get [`Error::Disagreement`].
    #[error("{0}")]
    BadCall(String),
    /// This member of the group has dropped it, or gone to shrink it.
    #[error("rank {0} of the group has dropped it, or gone to shrink it")]
    MemberLeft(Rank),
    /// This member of the group had data to pass on, and itself got an error instead.
    #[error("rank {0} of the group could not pass its data on, as the operation failed there")]
    Incomplete(Rank),
    /// Too few members are within reach to go on as a group. The others may be going on.
    #[error("only {reached} of the group's {size} members are within reach, which is no majority")]
    NoMajority {
        /// The members within reach.
        reached: u32,
        /// All members.
        size: u32,
    },
    /// A mailbox could not be made, found or used.
    #[error(transparent)]
    Mailbox(#[from] Box<crate::mailbox::Fault>),
    /// A segment could not be made, found or used.
    #[error(transparent)]
    Segment(#[from] Box<crate::segment::Fault>),
    /// A checkpoint could not be written or read.
    #[error(transparent)]
    Checkpoint(#[from] Box<crate::checkpoint::Fault>),
    /// A process could not be started, or did not join the job.
    #[error("cannot spawn a process: {0}")]
    Spawn(String),
    /// A setting has a bad value.
    #[error("{0}")]
    Setting(String),
    /// The endpoint could not join its job.
    #[error("cannot join the job: {0}")]
    Join(String),
    /// The system refused a resource.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// How a group's members disagree. The group stays usable, unless one has left it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("members disagree in the group's operation {operation}: {text}")]
pub struct Disagreement {
    /// Counts the group's operations, from 0.
    pub operation: u64,
    /// The members that differ from the most, by their ranks in the group.
    pub dissenters: Vec<Rank>,
    pub(crate) text: String,
}

struct Message<'a>(&'a Status);

impl fmt::Display for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the message from rank {} with tag {}", self.0.source, self.0.tag)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An error, with the buffer that the failed call had taken. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer.
    pub buffer: B,
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
