//! What the protocol keeps for each peer.

use super::op::OpId;
use crate::Gone;
use crate::matching::Key;
use std::collections::{BTreeMap, VecDeque};
use unisono_drivers::AlignedBytes;
use unisono_uapi::frame::{CREDIT_WINDOW, Reply, credit_for};

/// Something that takes a place in the order of messages to a peer.
#[derive(Clone, Copy, Debug)]
pub enum Outgoing {
    Send(OpId),
    Retract(Key, OpId),
}

/// Where the pieces of an eager message go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Op(OpId),
    Body(u32),
    Nowhere,
}

/// The eager message whose pieces are arriving. A peer sends one at a time.
#[derive(Clone, Copy, Debug)]
pub struct Assembly {
    pub target: Target,
    pub filled: usize,
    pub len: usize,
    /// For a synchronous send, the sender's handle.
    pub handle: u32,
}

#[derive(Debug, Default)]
pub struct Peer {
    /// What may still be sent eagerly. Negative when the peer is gone, or is this rank and overdrawn.
    pub credit: i64,
    /// The longest message that is sent as one frame.
    pub short_limit: usize,
    /// The payload of all messages sent to it.
    pub bytes_sent: u64,
    pub next_out: u32,
    pub next_in: u32,
    /// Credit for messages received, not yet returned.
    pub owed: u32,
    pub is_busy: bool,
    /// The peer is not gone and has no frame in `early`, so its next frame needs no more thought.
    pub is_orderly: bool,
    pub outbox: VecDeque<Outgoing>,
    pub replies: VecDeque<Reply>,
    /// Granted sends, whose payload is on its way.
    pub streams: VecDeque<OpId>,
    /// Sends to the peer that have not finished, and the most that it allows.
    pub open_sends: u32,
    pub max_unmatched: u32,
    /// The peer's offers that have not been answered.
    pub open_offers: u32,
    /// The credit that the peer's unexpected messages hold.
    pub held: u64,
    pub assembly: Option<Assembly>,
    /// Frames that overtook one before them on another lane, with their lengths.
    pub early: BTreeMap<u32, (AlignedBytes, usize)>,
    pub early_bytes: usize,
    /// The start of a group note whose end has yet to come.
    pub note: Vec<u8>,
    pub is_attach_denied: bool,
    pub watched_at: unisono_drivers::Nanos,
    pub gone: Option<Gone>,
    /// It has disconnected, and word of whether it died may come until then; 0 if that is not set yet.
    pub in_doubt_until: Option<unisono_drivers::Nanos>,
    /// Whether the peer has been found to have failed, as against closed.
    pub has_failed: bool,
    /// How many processes have held the rank so far.
    pub holders: u32,
}

impl Peer {
    pub fn new(short_limit: usize, max_unmatched: u32) -> Self {
        Self {
            credit: CREDIT_WINDOW.into(),
            short_limit,
            max_unmatched,
            is_orderly: true,
            holders: 1,
            ..Self::default()
        }
    }

    /// Whether a message of `len` bytes has credit, and nothing to wait behind.
    #[inline(always)]
    pub fn is_clear_for(&self, len: usize) -> bool {
        self.credit >= credit_for(len).into() && self.outbox.is_empty()
    }

    /// Credit goes back in lumps, which leaves the sender at least three quarters of its window.
    #[inline]
    pub fn is_credit_due(&self) -> bool {
        self.owed >= CREDIT_WINDOW / 4
    }
}
