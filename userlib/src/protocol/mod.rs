//! The messaging protocol, over any transport. It does no I/O and reads no clock of its own.
//!
//! `send` and `receive` start operations. `inbound` turns frames into changes of state, and
//! `outbound` turns state into frames. `ending` has every way to stop short of success.

mod bulk;
mod departure;
mod early;
mod ending;
mod guests;
mod inbound;
mod interests;
mod layout;
mod loans;
mod notes;
mod office;
mod op;
mod outbound;
mod peer;
mod receive;
mod rejoin;
mod report;
mod scopes;
pub mod segments;
mod send;
mod snapshot;
#[cfg(test)]
mod tests;
mod waiting;
mod watch;

pub use early::{Payload, Ripeness};
pub use ending::Closing;
pub use interests::{Interest, Listing, Sleeper};
pub use layout::Layout;
pub use op::{Mode, OpId, Region, copy};
pub use receive::Caught;
pub use rejoin::Held;
pub use waiting::Claimed;

use crate::collective::Groups;
use crate::matching::{Pattern, Posted, Unexpected};
use crate::rounds::{MODULE_GROUPS, Switchboard};
use crate::settings::Bulk;
use crate::{Error, Result};
use foldhash::HashMap;
use op::Op;
use peer::Peer;
use slab::Slab;
use std::cell::Cell;
use std::collections::VecDeque;
use unisono_drivers::shm::{Block, Heap};
use unisono_drivers::{Flush, Nanos, Sink, Transport};
use unisono_uapi::frame::PAYLOAD_OFFSET;
use unisono_uapi::{Rank, Tag};
use waiting::{Bodies, Waiting};

/// Frames taken in before what is due is sent.
const FRAMES_PER_POLL: usize = 256;

/// The protocol's state and the transport that it runs on.
#[derive(Debug)]
pub struct Engine<T> {
    pub transport: T,
    pub core: Core,
    /// Taken out while they are advanced, as they start sends and receives of their own.
    pub(crate) groups: Option<Box<Groups>>,
}

/// The protocol's state. It is apart from the transport so that it can take frames during a poll.
pub struct Core {
    pub(crate) rank: Rank,
    /// The job's first ranks. Further peers are modules in daemons, and then spawned ranks.
    pub(crate) size: u32,
    peers: Vec<Peer>,
    /// The peers that have something to be sent.
    busy: Vec<Rank>,
    posted: Posted,
    unexpected: Unexpected<Waiting>,
    ops: Slab<Op>,
    bodies: Bodies,
    /// Matched messages to be read straight from the sender's memory.
    pulls: VecDeque<bulk::Pull>,
    chooser: bulk::Chooser,
    fetches: HashMap<OpId, early::Fetch>,
    pub(crate) interests: interests::Interests,
    pub(crate) office: Box<office::Office>,
    /// Operations that wait only for their buffers, which the transport has yet to be asked for.
    recalls: Vec<OpId>,
    pub heap: Heap,
    /// The buffers of dropped requests, kept until the protocol is done with them.
    orphans: HashMap<OpId, Box<dyn Send>>,
    /// The library buffers of hand-overs that could not leave at once.
    blocks: HashMap<OpId, Block>,
    /// For each open scope, innermost last, its newest operation not yet collected.
    scopes: Vec<OpId>,
    /// The messages that the program has matched, and not yet received.
    held_messages: usize,
    /// Peers found gone that the transport has yet to be told of.
    to_forget: Vec<Rank>,
    /// The first peer that an error has named, for the launcher.
    pub blamed: Cell<Option<Rank>>,
    /// A failure that no wildcard receive has been told of.
    untold_failure: Option<Rank>,
    others_alive: usize,
    /// Ranks may come late, and come again.
    is_open: bool,
    pub(crate) closing: Closing,
    pub(crate) switchboard: Box<Switchboard>,
    pub(crate) names: Box<crate::names::Desk>,
    pub(crate) segments: Box<segments::Segments>,
    /// The tags of the latest group operations that were given up.
    spent_tags: VecDeque<Tag>,
    /// Whether [`Engine::advance_groups`] may have anything to do.
    pub(crate) has_group_work: bool,
    /// The keeper stands in, and must not run the program's operators.
    pub(crate) is_owner_away: bool,
    next_watch: Nanos,
    brief_pumps: u32,
    hurried_pieces: u32,
    /// What the caller's blocking receive or probe waits for, which is in no queue.
    pub awaited: Option<Pattern>,
    /// Counts the operations that have ended.
    pub finished: u64,
    /// A list for callers to reuse, so that they need not allocate one.
    pub scratch: Vec<OpId>,
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Core")
            .field("rank", &self.rank)
            .field("ops", &self.ops)
            .finish_non_exhaustive()
    }
}

// SAFETY: the raw pointers in `ops` stand for borrows of plain bytes, which any thread may use.
unsafe impl Send for Core {}

impl<T: Transport> Engine<T> {
    /// The engine of `rank`. `max_unmatched` has each rank's limit.
    pub fn new(transport: T, rank: Rank, max_unmatched: &[u32], bulk: Option<Bulk>) -> Self {
        let peer = |(other, &limit)| {
            Peer::new(transport.best_frame(Rank(other), 0) - PAYLOAD_OFFSET, limit)
        };
        let core = Core {
            rank,
            size: max_unmatched.len() as u32,
            peers: (0..).zip(max_unmatched).map(peer).collect(),
            busy: Vec::new(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            ops: Slab::new(),
            bodies: Bodies::default(),
            pulls: VecDeque::new(),
            chooser: bulk::Chooser::new(bulk),
            fetches: HashMap::default(),
            interests: Default::default(),
            office: Box::default(),
            recalls: Vec::new(),
            heap: Heap::default(),
            orphans: HashMap::default(),
            blocks: HashMap::default(),
            scopes: Vec::new(),
            held_messages: 0,
            to_forget: Vec::new(),
            blamed: Cell::new(None),
            untold_failure: None,
            others_alive: max_unmatched.len() - 1,
            is_open: false,
            closing: Closing::No,
            switchboard: Box::new(Switchboard::new(rank, MODULE_GROUPS)),
            names: Box::default(),
            segments: Box::default(),
            spent_tags: VecDeque::new(),
            has_group_work: false,
            is_owner_away: false,
            next_watch: 0,
            brief_pumps: 0,
            hurried_pieces: 0,
            awaited: None,
            finished: 0,
            scratch: Vec::new(),
        };
        Self { transport, core, groups: Some(Box::default()) }
    }

    /// Takes in frames from every peer and sends what is due. Returns whether anything moved.
    #[inline(never)]
    pub fn progress(&mut self, how: Flush) -> bool {
        // Frames past the last posted receive are cheaper to receive from the transport later.
        let had_posted = !self.core.posted.is_empty();
        self.take_frames(None, |core| had_posted && core.posted.is_empty()) | self.pump(how)
    }

    /// Takes in a bounded number of frames, until `is_enough`. Returns whether there was any.
    #[inline(always)]
    fn take_frames(&mut self, from: Option<Rank>, is_enough: impl Fn(&Core) -> bool) -> bool {
        for taken in 0..FRAMES_PER_POLL {
            let Some((rank, frame)) = self.transport.poll(from, &mut self.core) else {
                return taken > 0;
            };
            self.core.frame(rank, frame);
            if is_enough(&self.core) {
                break;
            }
        }
        true
    }

    /// Does the transport's slow chores.
    pub fn attend(&mut self) {
        self.watch_peers();
        self.close_unused_openings();
        self.transport.attend(&mut self.core);
        self.core.has_group_work |= self.core.switchboard.tick(self.transport.now());
        while let Some(peer) = self.core.to_forget.pop() {
            self.transport.forget(peer, &mut self.core);
        }
    }
}

impl Core {
    #[inline]
    pub fn check_rank(&self, rank: Rank) -> Result<()> {
        if self.is_rank(rank) {
            return Ok(());
        }
        Err(Error::NoSuchRank { rank, size: self.size })
    }

    /// Whether [`Engine::pump`] has anything to do.
    #[inline(always)]
    pub(crate) fn has_backlog(&self) -> bool {
        self.has_group_work || self.has_messages_due()
    }

    #[inline(always)]
    fn has_messages_due(&self) -> bool {
        !self.busy.is_empty() || !self.pulls.is_empty() || self.chooser.has_ended()
    }

    /// `peer`, listed as having something to be sent.
    #[inline]
    fn busy_peer(&mut self, peer: Rank) -> &mut Peer {
        let state = &mut self.peers[peer.index()];
        if !std::mem::replace(&mut state.is_busy, true) {
            self.busy.push(peer);
        }
        state
    }
}
