//! Starting a receive, and joining it to its message.

use super::bulk::Pull;
use super::inbound::key_of;
use super::layout::LayoutRef;
use super::op::{Op, OpId, Outcome, Region, State};
use super::peer::Target;
use super::waiting::{Body, Claimed};
use super::{Core, Engine};
use crate::Status;
use crate::matching::{Key, Pattern, Slot};
use unisono_drivers::memory::consume;
use unisono_drivers::{Flush, Sink, Transport};
use unisono_uapi::frame::{Envelope, Kind, Lead, credit_for};
use unisono_uapi::{Context, Rank, Tag};
use zerocopy::{FromBytes, IntoBytes};

/// What [`Engine::catch`] found.
pub enum Caught<R> {
    /// A short message, and what the reader made of it.
    Read(R),
    /// A longer message, which this receive into the region has begun to take.
    Begun(OpId),
    /// A message in the unexpected queue.
    Queued(Slot),
    /// Nothing; and whether anything else moved.
    Nothing(bool),
}

impl<T: Transport> Engine<T> {
    /// Looks once for a message that `pattern` accepts. If the oldest is short and `region` holds
    /// it, `read` may get it straight from the transport, with no queue in between.
    ///
    /// # Safety
    /// A [real](Region::is_real) region must be fit for [`start_receive`](Self::start_receive).
    #[inline(always)]
    pub unsafe fn catch<R>(
        &mut self,
        pattern: Pattern,
        region: Region,
        read: &mut impl FnMut(Status, &[u8]) -> R,
    ) -> Caught<R> {
        let core = &mut self.core;
        if let Some(slot) = core.find(pattern) {
            return Caught::Queued(slot);
        }
        let from = pattern.source().filter(|_| core.ops.is_empty() && !core.has_group_work);
        let Some((rank, frame)) = self.transport.poll(from, core) else {
            return Caught::Nothing(self.pump(Flush::All));
        };
        if let Some((status, payload)) = core.catch_short(rank, frame, pattern, region) {
            let result = read(status, payload);
            self.pump_briefly();
            return Caught::Read(result);
        }
        let begun = core.take_for_waiter(rank, frame, pattern, region);
        self.pump(Flush::All);
        match begun {
            Some(id) => Caught::Begun(id),
            None => self.core.find(pattern).map_or(Caught::Nothing(true), Caught::Queued),
        }
    }

    /// Receives a short message from this host with no operation, if it is the very next frame
    /// and nothing is queued.
    ///
    /// # Safety
    /// `region` must be valid for writes.
    #[inline(always)]
    pub unsafe fn try_receive_short(&mut self, pattern: Pattern, region: Region) -> Option<Status> {
        let core = &mut self.core;
        let source =
            pattern.source().filter(|_| core.posted.is_empty() && core.unexpected.is_empty());
        let source = source.filter(|&it| core.is_rank(it) && self.transport.shares_memory(it))?;
        let (rank, frame) = self.transport.poll(Some(source), core)?;
        let Some((status, payload)) = core.catch_short(rank, frame, pattern, region) else {
            core.frame(rank, frame);
            return None;
        };
        // SAFETY: the caller's promise, and the region holds the payload.
        unsafe { region.put(0, payload) };
        self.pump_briefly();
        Some(status)
    }

    /// Makes progress for the sake of one operation. Once no receive is posted, later frames stay
    /// in the transport, where they are cheaper to receive from than in the unexpected queue.
    #[inline]
    pub fn progress_for(&mut self, id: OpId) -> bool {
        self.take_frames(None, |core| core.posted.is_empty() && core.is_done(id))
            | self.pump(Flush::All)
    }

    /// Starts a receive, whose source has been checked.
    ///
    /// # Safety
    /// `region` must stay valid for writes, and unused by others, until the operation is done.
    #[inline(always)]
    pub unsafe fn start_receive(&mut self, pattern: Pattern, region: Region) -> OpId {
        let id = self.core.add_receive(region);
        // SAFETY: the caller's promise.
        unsafe { self.post(id, pattern) };
        id
    }

    /// Starts a receive that has just been added.
    ///
    /// # Safety
    /// As for [`start_receive`](Self::start_receive).
    #[inline(always)]
    pub unsafe fn post(&mut self, id: OpId, pattern: Pattern) {
        let core = &mut self.core;
        match core.find(pattern) {
            None => {
                core.op(id).state = State::Posted(core.posted.push(pattern, id));
                core.fail_if_doomed(id, pattern);
            }
            Some(slot) => self.join(id, slot),
        }
    }

    /// Gives a receive the queued message that it has matched, if it fits.
    #[inline(never)]
    fn join(&mut self, id: OpId, slot: Slot) {
        let (key, waiting) = self.core.unexpected.get(slot);
        if self.core.admits(id, key, waiting.len) {
            let message = self.core.claim(slot);
            self.core.deliver(id, message);
            self.pump(Flush::UnlessBurst);
        }
    }

    /// Starts to receive a claimed message, which `region` holds.
    ///
    /// # Safety
    /// As for [`start_receive`](Self::start_receive).
    pub unsafe fn start_receive_claimed(&mut self, message: Claimed, region: Region) -> OpId {
        let id = self.core.add_receive(region);
        // SAFETY: the caller's promise.
        unsafe { self.give(id, message) };
        id
    }

    /// Gives a claimed message to a receive that has just been added, and that takes its length.
    ///
    /// # Safety
    /// As for [`start_receive`](Self::start_receive).
    pub unsafe fn give(&mut self, id: OpId, message: Claimed) {
        assert!(self.core.admits(id, message.key, message.waiting.len));
        self.core.deliver(id, message);
        self.pump(Flush::All);
    }
}

impl Core {
    /// The oldest unexpected message that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: Pattern) -> Option<Slot> {
        if self.unexpected.is_empty() { None } else { self.search(pattern) }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<Slot> {
        self.unexpected.find(pattern)
    }

    #[inline(always)]
    fn add_receive(&mut self, region: Region) -> OpId {
        // The slab copies its entry from the stack, and such a copy stalls on fields that were only
        // just stored. So it gets a constant, and the fields are set in place.
        const BLANK: Op = Op::new(
            State::Assembling,
            Key { tag: Tag(0), context: Context(0), peer: Rank(0) },
            Region::NOTHING,
            None,
        );
        let id = self.ops.insert(BLANK) as OpId;
        let op = &mut self.ops[id as usize];
        (op.key.peer, op.region, op.len) = (self.rank, region, region.len);
        id
    }

    /// Adds a receive that takes a message of any length, and keeps what fits.
    #[inline(always)]
    pub fn add_truncating_receive(&mut self, region: Region, layout: LayoutRef) -> OpId {
        let id = self.add_receive(region);
        let op = self.op(id);
        (op.layout, op.may_truncate) = (layout, true);
        id
    }

    /// Receives `frame` where it lies, if it is a short message for a caller with this pattern.
    #[inline(always)]
    fn catch_short<'a>(
        &mut self,
        rank: Rank,
        frame: &'a [u8],
        pattern: Pattern,
        region: Region,
    ) -> Option<(Status, &'a [u8])> {
        let (envelope, payload) = Envelope::read_from_prefix(frame).ok()?;
        let (key, peer) = (key_of(rank, envelope), &self.peers[rank.index()]);
        let is_caught = envelope.lead == Lead::new(Kind::Short, peer.next_in)
            && peer.is_orderly
            && pattern.accepts(key)
            && region.holds(payload.len())
            && (self.posted.is_empty() || !self.is_posted_for(key));
        if !is_caught {
            return None;
        }
        let peer = &mut self.peers[rank.index()];
        peer.next_in = peer.next_in.wrapping_add(1);
        self.return_credit(rank, credit_for(payload.len()));
        Some((key.status(payload.len()), payload))
    }

    #[inline(never)]
    fn is_posted_for(&mut self, key: Key) -> bool {
        self.posted.find(key).is_some()
    }

    /// Takes in a frame while a caller waits. If it begins an eager message, a receive is posted
    /// for just that frame, so that the first piece is not staged. Returns that receive, if it matched.
    #[inline(never)]
    fn take_for_waiter(
        &mut self,
        rank: Rank,
        frame: &[u8],
        pattern: Pattern,
        region: Region,
    ) -> Option<OpId> {
        let lead = Lead::new(Kind::Begin, self.peers[rank.index()].next_in);
        if !region.is_real() || !frame.starts_with(lead.as_bytes()) {
            self.frame(rank, frame);
            return None;
        }
        let id = self.add_receive(region);
        self.op(id).state = State::Posted(self.posted.push(pattern, id));
        self.frame(rank, frame);
        if !matches!(self.op(id).state, State::Posted(_)) {
            return Some(id);
        }
        self.cancel(id);
        self.release(id);
        None
    }

    /// Gives a receive its message's envelope. Fails it if the message does not fit.
    #[inline(always)]
    fn admits(&mut self, id: OpId, key: Key, len: usize) -> bool {
        let op = self.op(id);
        (op.key, op.len) = (key, len);
        let fits = op.may_truncate || op.region.holds(len);
        if !fits {
            self.finish(id, Outcome::Misfit);
        }
        fits
    }

    /// Takes the oldest posted receive that accepts and holds a message.
    #[inline(always)]
    pub(super) fn match_posted(&mut self, key: Key, len: usize) -> Option<OpId> {
        loop {
            let slot = self.posted.find(key)?;
            let id = self.posted.remove(slot);
            if self.admits(id, key, len) {
                return Some(id);
            }
        }
    }

    /// Moves a message into the receive that admitted it, or starts to.
    pub(super) fn deliver(&mut self, id: OpId, message: Claimed) {
        let (rank, len, handle) = (message.key.peer, message.waiting.len, message.waiting.handle);
        let is_gone = self.peers[rank.index()].gone.is_some();
        let partly = self.partly_filled(&message);
        match self.unpack(&message) {
            Some(Body::Staged(bytes)) => {
                // SAFETY: the receive has just admitted the message.
                unsafe { self.op(id).store(0, &bytes[..partly.unwrap_or(len)]) };
                self.bodies.recycle(bytes);
            }
            Some(Body::Handed(block)) => {
                // SAFETY: the block is ours, and `take_over` checked `len`.
                let bytes = unsafe { std::slice::from_raw_parts_mut(block.start(), len) };
                // SAFETY: the receive has just admitted the message.
                consume(bytes, |offset, piece| unsafe { self.op(id).store(offset, piece) });
            }
            Some(Body::Former(payload)) => return self.deliver_former(id, payload),
            Some(Body::Early(early)) => return self.inherit(id, early),
            _ if is_gone => return self.finish(id, Outcome::PeerGone),
            Some(Body::Located(location)) => {
                self.op(id).state = State::Pulling;
                return self.pulls.push_back(Pull { id, handle, location, took: 0 });
            }
            None if len > 0 => return self.grant(id, handle),
            None => {}
        }
        if partly.is_none() {
            self.answer(rank, Kind::Received, handle, 0);
            self.finish(id, Outcome::Success);
        } else if is_gone {
            self.retarget(rank, Target::Nowhere);
            self.finish(id, Outcome::PeerGone);
        } else {
            self.retarget(rank, Target::Op(id));
            self.op(id).state = State::Assembling;
        }
    }

    /// Asks the sender for the payload.
    pub(super) fn grant(&mut self, id: OpId, handle: u32) {
        let op = self.op(id);
        (op.state, op.moved) = (State::Granted, 0);
        let rank = op.key.peer;
        self.chooser.timing.take_if(|timing| timing.id == id);
        self.answer(rank, Kind::Grant, handle, id);
    }
}
