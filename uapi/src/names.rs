//! The name service: what a rank asks of it, and what it hears back.
//!
//! The service keeps nothing that its ranks do not know. One that restarts or moves is told again.

use crate::Rank;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The longest name. The shortest has one byte.
pub const MAX_NAME_BYTES: usize = 255;
/// The most names, memberships, watches and waiting look-ups of one rank, all together.
pub const MAX_ENTRIES: usize = 100_000;
/// The most members of a set.
pub const MAX_MEMBERS: usize = 500_000;

/// What a name stands for. Equal texts in different spaces are different names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Space {
    /// A mailbox.
    Mailbox,
    /// A shared segment.
    Segment,
    /// A group of mailboxes.
    MailboxGroup,
}

/// A name within one job. Claims and sets are apart, so one name can be both.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    /// What it stands for.
    pub space: Space,
    /// Compared byte by byte.
    pub text: String,
}

impl Name {
    /// The name `text` in `space`.
    pub fn new(space: Space, text: impl Into<String>) -> Self {
        Self { space, text: text.into() }
    }

    /// Whether its length is within bounds.
    pub fn check(&self) -> Result<(), Refusal> {
        match self.text.len() {
            1..=MAX_NAME_BYTES => Ok(()),
            bytes => Err(Refusal::Length(bytes)),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.space {
            Space::Mailbox => "mailbox",
            Space::Segment => "segment",
            Space::MailboxGroup => "mailbox group",
        };
        write!(f, "the {kind} {:?}", self.text)
    }
}

/// The owner of a name, or a member of a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Holder {
    /// The rank that asked.
    pub rank: Rank,
    /// Chosen by that rank. In a named job it should differ from those of the rank's earlier holders.
    pub id: u64,
}

/// What a rank asks. One rank's requests about a name take effect in the order asked. All that it
/// holds goes when it leaves the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Request {
    /// Takes a name for this rank and id: [`Answer::Done`], or [`Answer::Taken`] if another has it.
    Claim(Name, u64),
    /// Gives a name back, if this rank holds it with this id: [`Answer::Done`].
    Release(Name, u64),
    /// [`Answer::Found`] or [`Answer::Missing`].
    Lookup(Name),
    /// [`Answer::Found`], as soon as somebody holds the name.
    Await(Name),
    /// Adds this rank and id to a set: [`Answer::Done`], once every watcher has the change or has
    /// been told that its copy has [lapsed](FromService::Lapsed).
    Join(Name, u64),
    /// Takes them out again: [`Answer::Done`], likewise.
    Leave(Name, u64),
    /// Asks for a copy of a set, which may be empty, and its changes: [`Answer::Done`], once the
    /// rank has the copy.
    Watch(Name),
    /// Undoes one `Watch`: [`Answer::Done`].
    Unwatch(Name),
}

impl Request {
    /// What it is about.
    pub fn name(&self) -> &Name {
        match self {
            Self::Claim(name, _) | Self::Release(name, _) => name,
            Self::Join(name, _) | Self::Leave(name, _) => name,
            Self::Lookup(name) | Self::Await(name) | Self::Watch(name) | Self::Unwatch(name) => {
                name
            }
        }
    }

    /// Whether it may count towards [`MAX_ENTRIES`].
    pub fn adds_entry(&self) -> bool {
        matches!(self, Self::Claim(..) | Self::Await(_) | Self::Join(..) | Self::Watch(_))
    }

    /// The request that undoes this one, or that this one undoes.
    pub fn opposite(&self) -> Option<Self> {
        Some(match self.clone() {
            Self::Claim(name, id) => Self::Release(name, id),
            Self::Release(name, id) => Self::Claim(name, id),
            Self::Join(name, id) => Self::Leave(name, id),
            Self::Leave(name, id) => Self::Join(name, id),
            Self::Watch(name) => Self::Unwatch(name),
            Self::Unwatch(name) => Self::Watch(name),
            Self::Lookup(_) | Self::Await(_) => return None,
        })
    }
}

/// The answer to a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// As asked.
    Done,
    /// The name is this holder's.
    Taken(Holder),
    /// The name's holder.
    Found(Holder),
    /// Nobody holds the name.
    Missing,
    /// Any request can end so.
    Refused(Refusal),
}

/// Why the service does not do as asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// The name has this many bytes.
    #[error("a name has 1 to {MAX_NAME_BYTES} bytes, not {0}")]
    Length(usize),
    /// The rank is at [`MAX_ENTRIES`].
    #[error(
        "this rank has {MAX_ENTRIES} names, memberships and waiting look-ups, which is the limit"
    )]
    TooMany,
    /// The set is at [`MAX_MEMBERS`].
    #[error("the group has {MAX_MEMBERS} members, which is the limit")]
    Crowded,
    /// The service cannot be had, for this reason.
    #[error("names are not being served: {0}")]
    Unavailable(String),
}

/// From a rank to the service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToService {
    /// A request, and a number for its answer.
    Ask(u64, Request),
    /// The [`Request::Await`] with this number needs no answer.
    Withdraw(u64),
    /// The rank has a set's changes up to this version.
    Seen(Name, u64),
    /// A claim or join that an earlier service granted. It has no answer.
    Restore(Request),
}

/// From the service to a rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromService {
    /// The answer to the request with this number.
    Answer(u64, Answer),
    /// All members of a set, in order, for the [`Request::Watch`] with this number.
    Members(u64, Name, Vec<Holder>),
    /// A change to a watched set, to be answered by [`ToService::Seen`].
    Change {
        /// The set.
        set: Name,
        /// Grows with each change.
        version: u64,
        /// Who has come or gone.
        member: Holder,
        /// Whether it has come.
        is_in: bool,
    },
    /// The rank was too slow to answer a change. It hears of no more until it watches again.
    Lapsed(Name),
}

/// Between the ranks of a job with no agent, where the lowest rank that is left serves the names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AmongRanks {
    /// To that rank.
    Up(ToService),
    /// From it.
    Down(FromService),
    /// The sender has taken over, and waits to be told what the receiver holds.
    Summons,
    /// The sender has told all that it holds.
    Restored,
}
