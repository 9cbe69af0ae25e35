//! Group messages: the notes that members and modules exchange, and a host's board.
//!
//! A note is a [`Head`] and a body, in one frame of kind `Group`. A longer note goes on in further
//! frames, each a bare [`Lead`] and more of the body. A lead's sequence number is 1 while more follows.
//!
//! A bundle is a list of [`Piece`]s in rank order, each followed by its body, padded to 8 bytes.

use crate::Rank;
use crate::frame::{Kind, Lead};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

/// The rounds that a member may have open. Round `r` uses slot `r % SLOTS`.
pub const SLOTS: u64 = 8;
/// Each slot has two banks: a member that has a round's result starts on the slot's next round,
/// while others are still at the last.
pub const BANKS: usize = 2 * SLOTS as usize;
/// The longest note.
pub const MAX_NOTE_BYTES: usize = 8 << 20;

/// A board starts with a word that counts the members that are done with it.
pub const BOARD_LEFT: usize = 0;
/// A board's 64 bits that say, once a member has given up, in which round (the high half) and one
/// more than the rank whose loss was the cause.
pub const BOARD_FAILURE: usize = 136;
/// A board's word that is set while any member may be asleep.
pub const BOARD_ANY_ASLEEP: usize = 128;
/// Offset of a word for each member that says until which round. A word each for its last CPU
/// follows, then the banks' cells, and their areas.
pub const BOARD_ASLEEP: usize = 256;
/// A cell is two 64-bit words. The first holds a stamp (12 bits), the declared length or
/// [`CELL_LONG`] (4 bits) and the [`Signature`]. The second holds a long length, or a short payload.
pub const CELL_BYTES: usize = 16;
/// In place of a length above 8.
pub const CELL_LONG: u64 = 15;

macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, TryFromBytes)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The value with this number.
            #[inline]
            pub fn from_code(code: u8) -> Option<Self> {
                Self::try_read_from_bytes(&[code]).ok()
            }
        }
    };
}

coded! {
    /// What an operation does.
    Verb {
        /// Waits for all.
        Barrier,
        /// From the root to all.
        Broadcast,
        /// From all to the root.
        Gather,
        /// A part of the root's to each.
        Scatter,
        /// From all to all.
        Allgather,
        /// A part of each member's to each.
        AllToAll,
        /// `Gather`, in differing lengths.
        GatherVarying,
        /// `Scatter`, in differing lengths.
        ScatterVarying,
        /// `Allgather`, in differing lengths.
        AllgatherVarying,
        /// `AllToAll`, in differing lengths.
        AllToAllVarying,
        /// The overlay, for the root.
        Reduce,
        /// The overlay, for all.
        Allreduce,
        /// A part of the overlay for each.
        ReduceScatter,
        /// For each member, the overlay up to its own.
        Scan,
        /// For each member, the overlay of those before it.
        ExclusiveScan,
        /// A later round of an operation on a board.
        More,
        /// The member's arguments were refused.
        Invalid,
        /// The member is done with the group.
        Leave,
    }
}

coded! {
    /// How a module overlays two elements.
    Op {
        /// Bitwise AND.
        And,
        /// Bitwise OR.
        Or,
        /// Bitwise XOR.
        Xor,
        /// 1 if neither is 0.
        LogicalAnd,
        /// 1 unless both are 0.
        LogicalOr,
        /// 1 if just one is 0.
        LogicalXor,
        /// The lesser. A NaN wins, and -0 is less than +0.
        Min,
        /// The greater. A NaN wins, and +0 is greater than -0.
        Max,
        /// The sum. Integers wrap.
        Sum,
        /// The product. Integers wrap.
        Product,
        /// On C's `struct { T value; int index; }`: the lesser value, and of equals the lesser index.
        MinAt,
        /// Likewise, with the greater value.
        MaxAt,
    }
}

coded! {
    /// A type of number that a module can overlay.
    #[expect(missing_docs, reason = "each is the type of its name")]
    Element { I8, I16, I32, I64, U8, U16, U32, U64, F32, F64, }
}

/// All that members must agree on but the length, in 48 bits: the verb (8), the operator and the
/// element (4 each, 15 for the program's own), the root (16), and a check of sizes and counts (16).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub u64);

impl Signature {
    /// The bits that it takes.
    pub const BITS: u32 = 48;

    /// A signature.
    #[inline(always)]
    pub fn new(
        verb: Verb,
        op: Option<Op>,
        element: Option<Element>,
        root: u16,
        check: u16,
    ) -> Self {
        let (op, element) = (op.map_or(15, |it| it as u64), element.map_or(15, |it| it as u64));
        let (root, check) = (u64::from(root), u64::from(check));
        Self(verb as u64 | op << 8 | element << 12 | root << 16 | check << 32)
    }

    /// That of a verb with no arguments.
    #[inline(always)]
    pub fn bare(verb: Verb) -> Self {
        Self::new(verb, None, None, 0, 0)
    }

    /// The verb, unless it is unknown.
    #[inline]
    pub fn verb(self) -> Option<Verb> {
        Verb::from_code(self.0 as u8)
    }

    /// The operator, if a module knows it.
    #[inline]
    pub fn op(self) -> Option<Op> {
        Op::from_code((self.0 >> 8) as u8 & 15)
    }

    /// The element, if it is a number.
    #[inline]
    pub fn element(self) -> Option<Element> {
        Element::from_code((self.0 >> 12) as u8 & 15)
    }

    /// The root.
    pub fn root(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The check.
    pub fn check(self) -> u16 {
        (self.0 >> 32) as u16
    }
}

coded! {
    /// What a note is about.
    Topic {
        /// A bundle, on its way up or across.
        Contribution,
        /// The bundle of all members, on its way down.
        Result,
        /// No round from this one on will end. The body is a [`Rank`], whose loss is the cause.
        Failure,
        /// The sender takes no point-to-point steps for the operations from this number on.
        Abort,
        /// The sender will never join the group, though it may be listed.
        Absent,
        /// To a daemon's module: serve this group. The body is a [`Plug`].
        Plug,
        /// To a daemon's module: this port has no more use for the group.
        Unplug,
        /// From a daemon's module: it has no slots for the group.
        Full,
        /// From a host's first member. The body is the board's `Location`, all zero if there is none.
        Board,
        /// Wakes a member that sleeps on a board.
        Nudge,
        /// Asks for an `Answer` with the same round.
        Echo,
        /// The body is the clock, in nanoseconds.
        Answer,
        /// A [`Motion`] to replace the epoch's modules.
        Takeover,
        /// A [`Motion`] to go on without the members that are gone.
        Shrink,
        /// For or from the name service, in a job with no agent. It is about no group.
        Names,
    }
}

/// What opens a note.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Head {
    /// The frame's kind, and whether the note goes on.
    pub lead: Lead,
    /// A [`Topic`].
    pub topic: U16,
    /// Counts the group's takeovers.
    pub epoch: U16,
    /// The group's id.
    pub group: U64,
    /// The round, in full.
    pub round: U64,
}

impl Head {
    /// A head.
    #[inline]
    pub fn new(topic: Topic, group: u64, epoch: u16, round: u64) -> Self {
        Self {
            lead: Lead::new(Kind::Group, 0),
            topic: (topic as u16).into(),
            epoch: epoch.into(),
            group: group.into(),
            round: round.into(),
        }
    }

    /// The topic, unless it is unknown.
    #[inline]
    pub fn topic(&self) -> Option<Topic> {
        Topic::from_code(self.topic.get().try_into().ok()?)
    }
}

/// In [`Piece::signature`]: the body is the members' overlay, not their payloads back to back.
pub const OVERLAID: u64 = 1 << 63;

/// What a run of members has contributed.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Piece {
    /// The first member.
    pub first: U16,
    /// The last.
    pub last: U16,
    /// The length of the body.
    pub bytes: U32,
    /// Their [`Signature`], and perhaps [`OVERLAID`].
    pub signature: U64,
    /// The length that each has declared. What is too long for a module is not in the body.
    pub declared: U64,
}

/// What a daemon's module is told of a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plug {
    /// The number of members.
    pub members: u32,
    /// The ranks right below the module.
    pub ports: Vec<Rank>,
}

/// What the members that took part in a council have reported, by their ranks in the group.
pub type Minutes = Vec<(u32, Vec<u8>)>;

/// A step of a council. A ballot is the rank of its chair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Motion {
    /// To the chair: open the council.
    Plea,
    /// From the chair: heed no earlier one, and report.
    Claim,
    /// The answer, with the last ballot that the member accepted.
    Promise {
        /// The member's report.
        report: Vec<u8>,
        /// That ballot, and what it proposed.
        accepted: Option<(u32, Minutes)>,
    },
    /// From the chair.
    Propose(Minutes),
    /// The answer.
    Accept,
    /// A majority has accepted these.
    Decided(Minutes),
    /// The receiver can have no decision from the sender.
    Refused,
}

/// A member's report to a takeover.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    /// The rounds whose results it has had.
    pub rounds: u64,
    /// The last of those results, the oldest first.
    pub results: Vec<Vec<u8>>,
    /// The rank whose loss has ended the group, if it knows one.
    pub culprit: Option<Rank>,
}

/// The body of a note that holds `value`.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("notes hold plain data")
}

/// The value that a note's body holds.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, &'static str> {
    postcard::from_bytes(body).map_err(|_| "it sent a malformed group note")
}

const _: () = assert!(size_of::<Head>() + size_of::<Piece>() + 8 <= crate::shm::INLINE_BYTES);
const _: () = assert!(crate::MAX_RANKS <= 1 << 16);
