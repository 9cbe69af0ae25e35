//! What can go wrong with a segment alone.

use crate::Error;
use unisono_uapi::Rank;
use unisono_uapi::names::Refusal;
use unisono_uapi::segment::Status;

/// What can go wrong with a segment alone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The access lies outside the segment, wholly or in part.
    #[error("{len} bytes at offset {offset} lie outside rank {owner}'s segment{}",
        .size.map(|size| format!(" of {size} bytes")).unwrap_or_default())]
    OutOfRange {
        /// The segment's owner.
        owner: Rank,
        /// Where the access starts.
        offset: usize,
        /// Its length in bytes.
        len: usize,
        /// The segment's length, unless it was the owner that refused.
        size: Option<usize>,
    },
    /// An atomic, a lock or a semaphore is not at a multiple of its size.
    #[error("the offset {offset} is no multiple of {unit}, the size of what is to be there")]
    Misaligned {
        /// The offset.
        offset: usize,
        /// The size.
        unit: usize,
    },
    /// The owner has dropped the segment.
    #[error("rank {0} has dropped the segment")]
    Closed(Rank),
    /// The operator does not apply to these elements.
    #[error("the operator does not apply to these elements of a segment")]
    BadUpdate,
    /// Something else has been stored over a lock or a semaphore, or a semaphore is full.
    #[error("the 8 bytes at offset {0} hold no lock or semaphore that allows this")]
    BadWord(usize),
    /// Another segment has the name.
    #[error("rank {owner} already has a segment called {name:?}")]
    Taken {
        /// The name.
        name: String,
        /// That segment's owner.
        owner: Rank,
    },
    /// No segment has the name.
    #[error("there is no segment called {0:?}")]
    Missing(String),
    /// The name service has refused.
    #[error("a segment's name was refused: {0}")]
    Name(Refusal),
    /// This member of the group got an error in place of its segment.
    #[error("rank {0} of the group could not make its segment")]
    NotMade(Rank),
    /// Memory to be attached overlaps some that is, or memory to be detached is not attached.
    #[error("the memory at {0:#x} overlaps what is attached, or is not where that starts")]
    Attachment(usize),
}

impl Fault {
    /// What `owner` means by answering an access with `status`.
    #[cold]
    pub(crate) fn of_status(status: Status, owner: Rank, offset: u64, len: usize) -> Self {
        let offset = offset as usize;
        match status {
            Status::Closed => Self::Closed(owner),
            Status::OutOfRange => Self::OutOfRange { owner, offset, len, size: None },
            Status::BadUpdate => Self::BadUpdate,
            _ => Self::BadWord(offset),
        }
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self::Segment(Box::new(fault))
    }
}
