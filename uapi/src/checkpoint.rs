//! A rank's file of a checkpoint. Unlike the other layouts it is stored, so it has a version of its
//! own, and every later release must open it.
//!
//! A file is a [`Preamble`] and then sections, each followed by the CRC-32 of all bytes before
//! but the CRCs:
//!
//! 1. The [`Head`], in postcard.
//! 2. For each of its [`Part`]s, that part's bytes.
//! 3. A 64-bit count of messages, and for each a [`Saved`] and its payload, oldest first.
//!
//! Every version starts with the preamble, a head and that CRC, so that a newer file is never taken
//! for a damaged one.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What every file starts with.
pub const MAGIC: [u8; 8] = *b"UNICKPT\n";
/// The version that this release writes.
pub const VERSION: u32 = 1;

/// The start of a file.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Preamble {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// The layout of all that follows.
    pub version: U32,
    /// The length of the head.
    pub head_bytes: U32,
}

/// What a file holds, and whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// Grows with each checkpoint, across restarts too.
    pub number: u64,
    /// Drawn afresh at each start of the job. All files of a checkpoint have the same.
    pub launch: u64,
    /// The job's number of ranks.
    pub size: u32,
    /// The rank that wrote it.
    pub rank: u32,
    /// The byte order of [`Form::Elements`] and of messages, which are stored as they lay in memory.
    pub is_big_endian: bool,
    /// Tells the job from others. By default it is the rank's command line.
    pub identity: String,
    /// The rank's state.
    pub parts: Vec<Part>,
}

/// A piece of a rank's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// What the program calls it.
    pub name: String,
    /// How it is stored.
    pub form: Form,
    /// Its length.
    pub bytes: u64,
}

/// How a [`Part`] is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// One value, in postcard.
    Value,
    /// Plain elements of this many bytes each.
    Elements(u64),
}

/// A message that had been sent to the rank, and not yet received.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Saved {
    /// Its sender.
    pub source: U32,
    /// Its context.
    pub context: U32,
    /// Its tag.
    pub tag: U64,
    /// The length of its payload.
    pub bytes: U64,
}
