//! Messages that have arrived and that no receive has taken.

use super::Core;
use super::op::copy;
use super::peer::Target;
use crate::Status;
use crate::matching::{Key, Slot};
use slab::Slab;
use unisono_drivers::AlignedBytes;
use unisono_drivers::shm::Block;
use unisono_uapi::Rank;
use unisono_uapi::frame::{Kind, Location, NO_HANDLE, Reply, credit_for};

/// Spare staging buffers are kept up to this total.
const SPARE_BYTES_KEPT: usize = 2 << 20;
pub const NO_BODY: u32 = u32::MAX;

/// An entry of the unexpected queue. A bare announcement needs nothing more.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub len: usize,
    /// The sender's handle, or [`NO_HANDLE`].
    pub handle: u32,
    /// An index into [`Bodies`], or [`NO_BODY`].
    pub body: u32,
}

const _: () = assert!(size_of::<Waiting>() == 16);

/// A message taken out of the queue, which only its holder can receive.
#[derive(Debug)]
pub struct Claimed {
    pub(super) key: Key,
    pub(super) waiting: Waiting,
}

/// A waiting message's payload, or the way to it.
#[derive(Debug)]
pub enum Body {
    Staged(AlignedBytes),
    Handed(Block),
    Located(Location),
    /// The sender is owed nothing for this message: its rank has passed to another process, or the
    /// payload was fetched early. Holds the payload, if all of it had come.
    Former(Option<Box<Body>>),
    Early(super::early::Early),
}

/// The bodies of waiting messages.
#[derive(Debug, Default)]
pub struct Bodies {
    pub table: Slab<Body>,
    /// Staging buffers, by the logarithm of their size.
    spare: Vec<Vec<AlignedBytes>>,
    spare_bytes: usize,
}

impl Bodies {
    #[inline]
    pub fn insert(&mut self, body: Body) -> u32 {
        self.table.insert(body) as u32
    }

    /// A new body with room for `len` bytes, which starts with `first`.
    #[inline(always)]
    pub fn stage(&mut self, len: usize, first: &[u8]) -> u32 {
        let size = len.max(32).next_power_of_two();
        let reused = self.spare.get_mut(size.trailing_zeros() as usize).and_then(Vec::pop);
        self.spare_bytes -= if reused.is_some() { size } else { 0 };
        let mut bytes = reused.unwrap_or_else(|| AlignedBytes::zeroed(size));
        copy(&mut bytes[..first.len()], first);
        // The slab's copy of a body that was only just made would stall, so it is made in place.
        let body = self.insert(const { Body::Former(None) });
        std::mem::forget(std::mem::replace(&mut self.table[body as usize], Body::Staged(bytes)));
        body
    }

    #[inline(always)]
    pub fn recycle(&mut self, bytes: AlignedBytes) {
        if self.spare_bytes + bytes.len() <= SPARE_BYTES_KEPT {
            let class = bytes.len().trailing_zeros() as usize;
            if self.spare.len() <= class {
                self.spare.resize_with(class + 1, Vec::new);
            }
            self.spare_bytes += bytes.len();
            self.spare[class].push(bytes);
        }
    }
}

impl Core {
    /// The credit that a message takes until it is received.
    #[inline]
    pub(super) fn credit_of(&self, waiting: Waiting) -> u32 {
        match self.bodies.table.get(waiting.body as usize) {
            Some(Body::Staged(_)) => credit_for(waiting.len),
            Some(Body::Handed(_)) if waiting.handle == NO_HANDLE => credit_for(waiting.len),
            _ => 0,
        }
    }

    #[inline(always)]
    pub(super) fn return_credit(&mut self, rank: Rank, credit: u32) {
        let peer = &mut self.peers[rank.index()];
        peer.owed = peer.owed.saturating_add(credit);
        if peer.is_credit_due() {
            self.busy_peer(rank);
        }
    }

    /// Answers an offer, if it asked for that.
    #[inline]
    pub(super) fn answer(&mut self, rank: Rank, kind: Kind, handle: u32, value: u32) {
        if handle != NO_HANDLE && self.peers[rank.index()].gone.is_none() {
            self.busy_peer(rank).replies.push_back(Reply::new(kind, handle, value));
        }
    }

    #[inline]
    pub fn status_at(&self, slot: Slot) -> Status {
        let (key, waiting) = self.unexpected.get(slot);
        key.status(waiting.len)
    }

    #[inline(always)]
    pub fn claim(&mut self, slot: Slot) -> Claimed {
        let (key, waiting) = self.unexpected.remove(slot);
        Claimed { key, waiting }
    }

    /// Ends a message's wait: returns its credit and takes its body.
    #[inline(always)]
    pub(super) fn unpack(&mut self, Claimed { key, waiting }: &Claimed) -> Option<Body> {
        let credit = self.credit_of(*waiting);
        self.peers[key.peer.index()].held -= u64::from(credit);
        self.return_credit(key.peer, credit);
        self.bodies.table.try_remove(waiting.body as usize)
    }

    /// If the message's pieces are still arriving, the number of bytes that have.
    #[inline]
    pub(super) fn partly_filled(&self, Claimed { key, waiting }: &Claimed) -> Option<usize> {
        let assembly = self.peers[key.peer.index()].assembly?;
        (assembly.target == Target::Body(waiting.body)).then_some(assembly.filled)
    }

    /// Sends the pieces still to come of `rank`'s eager message to `target`.
    pub(super) fn retarget(&mut self, rank: Rank, target: Target) {
        if let Some(assembly) = &mut self.peers[rank.index()].assembly {
            assembly.target = target;
        }
    }

    /// Throws a message away, and tells its sender by `kind`.
    pub(super) fn drop_message(&mut self, message: Claimed, kind: Kind) {
        if self.partly_filled(&message).is_some() {
            // The answer follows the last piece, when the sender is ready for it.
            self.retarget(message.key.peer, Target::Nowhere);
        } else {
            self.answer(message.key.peer, kind, message.waiting.handle, 0);
        }
        if let Some(Body::Staged(bytes)) = self.unpack(&message) {
            self.bodies.recycle(bytes);
        }
    }

    pub fn discard(&mut self, message: Claimed) {
        self.drop_message(message, Kind::Refused);
    }

    /// Receives the message at `slot` by taking its body, if that is whole and `is_wanted`.
    #[inline(always)]
    fn take_body(&mut self, slot: Slot, is_wanted: impl FnOnce(&Body) -> bool) -> Option<Body> {
        let (key, waiting) = self.unexpected.get(slot);
        let body = self.bodies.table.get(waiting.body as usize)?;
        if !is_wanted(body) || self.partly_filled(&Claimed { key, waiting }).is_some() {
            return None;
        }
        let message = self.claim(slot);
        self.answer(key.peer, Kind::Received, waiting.handle, 0);
        self.unpack(&message)
    }

    /// Receives the message at `slot`, if it is a library buffer that was handed over.
    #[inline]
    pub fn take_handed(&mut self, slot: Slot) -> Option<Block> {
        match self.take_body(slot, |body| matches!(body, Body::Handed(_)))? {
            Body::Handed(block) => Some(block),
            _ => None,
        }
    }

    /// Receives the message at `slot`, if it is staged whole.
    #[inline(always)]
    pub fn take_staged(&mut self, slot: Slot) -> Option<AlignedBytes> {
        match self.take_body(slot, |body| matches!(body, Body::Staged(_)))? {
            Body::Staged(bytes) => Some(bytes),
            _ => None,
        }
    }

    #[inline]
    pub fn recycle(&mut self, staged: AlignedBytes) {
        self.bodies.recycle(staged);
    }
}
