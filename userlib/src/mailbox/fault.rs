//! What can go wrong with a mailbox alone.

use super::MAX_BODY_BYTES;
use crate::Error;
use unisono_uapi::Rank;

/// What can go wrong with a mailbox alone. [`Error::mailbox_fault`] finds one in an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Another mailbox has the name.
    #[error("the mailbox {name:?} exists already, at rank {rank}")]
    Taken {
        /// The name.
        name: String,
        /// Its owner.
        rank: Rank,
    },
    /// No mailbox has the name.
    #[error("there is no mailbox {0:?}: `Address::wait_for` waits for one")]
    Missing(String),
    /// The name service refuses the name, or cannot be had.
    #[error("{0}")]
    Naming(String),
    /// The mailbox has been dropped, or its rank has passed to another process.
    #[error("the mailbox at rank {0} has gone: look its name up again")]
    Closed(Rank),
    /// The request was received, and dropped without a reply.
    #[error("rank {0} dropped the request without a reply")]
    Declined(Rank),
    /// The value is too long, and nothing was sent.
    #[error("the message is over {MAX_BODY_BYTES} bytes, which is a mailbox's limit")]
    TooLong,
    /// The value cannot be serialised, and nothing was sent.
    #[error("the message cannot be encoded: {0}")]
    Encode(String),
    /// The message is not of the type asked for.
    #[error("the message from rank {rank} is no {wanted}: {why}")]
    Decode {
        /// Its sender.
        rank: Rank,
        /// The type's name.
        wanted: &'static str,
        /// What did not fit.
        why: String,
    },
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self::Mailbox(fault.into())
    }
}

impl Error {
    /// The fault inside an [`Error::Mailbox`], to match on.
    pub fn mailbox_fault(&self) -> Option<&Fault> {
        if let Self::Mailbox(fault) = self { Some(fault) } else { None }
    }
}
