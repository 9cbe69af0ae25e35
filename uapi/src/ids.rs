//! The numbers that address a message.

use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl From<$inner> for $name {
            #[inline]
            fn from(number: $inner) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// An endpoint's number in its job, from 0.
    Rank(u32)
}
id! {
    /// A number by which a receiver picks messages. Every value is the program's to use.
    Tag(u64)
}
id! {
    /// A separate space of tags: no receive, not even a wildcard, matches across contexts.
    Context(u32)
}

impl Context {
    /// Reserved for the messages that group operations exchange.
    pub const GROUPS: Self = Self(u32::MAX);
    /// Reserved for mailboxes.
    pub const MAILBOXES: Self = Self(u32::MAX - 1);
    /// Reserved for shared segments.
    pub const SEGMENTS: Self = Self(u32::MAX - 2);
    /// Reserved for checkpoints.
    pub const CHECKPOINTS: Self = Self(u32::MAX - 3);
    /// The contexts from this one on are the library's own.
    pub const FIRST_RESERVED: Self = Self(u32::MAX - 15);
}

impl Rank {
    /// The rank as an index into a table of peers.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
