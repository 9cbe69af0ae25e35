//! Starting a receive, and joining it to its message.

use super::bulk::Pull;
use super::inbound::key_of;
use super::op::{Op, OpId, Outcome, Region, State};
use super::peer::Target;
use super::waiting::{Body, Claimed};
use super::{Core, Engine};
use crate::Status;
use crate::matching::{Key, Pattern, Slot};
use unisono_drivers::shm::Segment;
use unisono_drivers::{Flow, Flush, Loss, Sink, Transport};
use unisono_uapi::Rank;
use unisono_uapi::frame::{Envelope, Kind, Lead, credit_for};
use zerocopy::FromBytes;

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

/// A sink that shows one receiver its short message where it lies, with no queue in between.
struct Catcher<'a, F, R> {
    core: &'a mut Core,
    pattern: Pattern,
    region: Region,
    read: &'a mut F,
    result: Option<R>,
    begun: Option<OpId>,
}

impl<F: FnMut(Status, &[u8]) -> R, R> Sink for Catcher<'_, F, R> {
    #[inline(always)]
    fn frame(&mut self, rank: Rank, frame: &[u8]) -> Flow {
        let core = &mut *self.core;
        if let Ok((envelope, payload)) = Envelope::read_from_prefix(frame) {
            let key = key_of(rank, envelope);
            let peer = &mut core.peers[rank.index()];
            if envelope.lead == Lead::new(Kind::Short, peer.next_in)
                && peer.is_orderly
                && self.pattern.accepts(key)
                && self.region.holds(payload.len())
                && (core.posted.is_empty() || core.posted.find(key).is_none())
            {
                peer.next_in = peer.next_in.wrapping_add(1);
                core.return_credit(rank, credit_for(payload.len()));
                self.result = Some((self.read)(key.status(payload.len()), payload));
                return Flow::Stop;
            }
            if envelope.lead == Lead::new(Kind::Begin, peer.next_in)
                && self.region.is_real()
                && self.pattern.accepts(key)
            {
                self.begun = core.receive_beginning(key, self.pattern, self.region, frame);
                return Flow::Stop;
            }
        }
        core.frame(rank, frame);
        // If that frame queued a match, no later one may overtake it.
        if core.find(self.pattern).is_some() { Flow::Stop } else { Flow::Continue }
    }

    fn segment(&mut self, segment: Segment) {
        self.core.segment(segment);
    }

    fn lost(&mut self, peer: Rank, loss: Loss) {
        self.core.lost(peer, loss);
    }
}

/// A sink that leaves later frames in the transport once an operation is done. They are cheaper
/// to receive from there than from the unexpected queue.
struct Awaiter<'a> {
    core: &'a mut Core,
    id: OpId,
}

impl Sink for Awaiter<'_> {
    #[inline]
    fn frame(&mut self, rank: Rank, frame: &[u8]) -> Flow {
        self.core.frame(rank, frame);
        if self.core.is_done(self.id) && self.core.posted.is_empty() {
            Flow::Stop
        } else {
            Flow::Continue
        }
    }

    fn segment(&mut self, segment: Segment) {
        self.core.segment(segment);
    }

    fn lost(&mut self, peer: Rank, loss: Loss) {
        self.core.lost(peer, loss);
    }
}

impl<T: Transport> Engine<T> {
    /// Looks once for a message that `pattern` accepts. If the oldest is short and `region` holds
    /// it, `read` may get it straight from the transport.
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
        if let Some(slot) = self.core.find(pattern) {
            return Caught::Queued(slot);
        }
        let source = pattern.source().filter(|_| self.core.ops.is_empty());
        let mut catcher =
            Catcher { core: &mut self.core, pattern, region, read, result: None, begun: None };
        let has_moved = match source {
            Some(peer) => self.transport.poll_peer(peer, &mut catcher),
            None => poll_all(&mut self.transport, &mut catcher),
        };
        let Catcher { result, begun, .. } = catcher;
        let has_moved = has_moved | self.pump(Flush::All);
        match (result, begun) {
            (Some(result), _) => Caught::Read(result),
            (_, Some(id)) => Caught::Begun(id),
            _ => self.core.find(pattern).map_or(Caught::Nothing(has_moved), Caught::Queued),
        }
    }

    /// Makes progress for the sake of one operation. Returns whether anything moved.
    #[inline]
    pub fn progress_for(&mut self, id: OpId) -> bool {
        self.transport.poll(&mut Awaiter { core: &mut self.core, id }) | self.pump(Flush::All)
    }

    /// Starts a receive, whose source has been checked.
    ///
    /// # Safety
    /// `region` must stay valid for writes, and unused by others, until the operation is done.
    #[inline]
    pub unsafe fn start_receive(&mut self, pattern: Pattern, region: Region) -> OpId {
        let core = &mut self.core;
        let id = core.add_receive(region);
        match core.find(pattern) {
            None => {
                core.op(id).state = State::Posted(core.posted.push(pattern, id));
                core.fail_if_doomed(id, pattern);
            }
            Some(slot) => {
                let (key, waiting) = core.unexpected.get(slot);
                if core.admits(id, key, waiting.len) {
                    let message = core.claim(slot);
                    core.deliver(id, message);
                    self.pump(Flush::UnlessBurst);
                }
            }
        }
        id
    }

    /// Starts to receive a claimed message, which `region` holds.
    ///
    /// # Safety
    /// As for [`start_receive`](Self::start_receive).
    pub unsafe fn start_receive_claimed(&mut self, message: Claimed, region: Region) -> OpId {
        let id = self.core.add_receive(region);
        assert!(self.core.admits(id, message.key, message.waiting.len));
        self.core.deliver(id, message);
        self.pump(Flush::All);
        id
    }
}

/// Out of line, so that the common case, one source, stays small.
#[inline(never)]
fn poll_all(transport: &mut impl Transport, sink: &mut impl Sink) -> bool {
    transport.poll(sink)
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

    #[inline]
    fn add_receive(&mut self, region: Region) -> OpId {
        let key = Key { tag: 0.into(), context: 0.into(), peer: self.rank };
        self.ops.insert(Op::new(State::Assembling, key, region, None)) as OpId
    }

    /// Takes in a frame that begins an eager message, with a receive posted for just that frame.
    /// Returns the receive, unless an older one took the message.
    #[inline(never)]
    fn receive_beginning(
        &mut self,
        key: Key,
        pattern: Pattern,
        region: Region,
        frame: &[u8],
    ) -> Option<OpId> {
        let id = self.add_receive(region);
        self.op(id).state = State::Posted(self.posted.push(pattern, id));
        self.frame(key.peer, frame);
        if !matches!(self.op(id).state, State::Posted(_)) {
            return Some(id);
        }
        self.cancel(id);
        self.release(id);
        None
    }

    /// Gives a receive its message's envelope. Fails it if the message does not fit.
    #[inline]
    fn admits(&mut self, id: OpId, key: Key, len: usize) -> bool {
        let op = self.op(id);
        (op.key, op.len) = (key, len);
        let fits = op.region.holds(len);
        if !fits {
            self.finish(id, Outcome::Misfit);
        }
        fits
    }

    /// Takes the oldest posted receive that accepts and holds a message.
    #[inline]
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
        let region = self.op(id).region;
        match self.unpack(&message) {
            Some(Body::Staged(bytes)) => {
                // SAFETY: `start_receive`'s contract; the region holds `len` bytes.
                unsafe { region.put(0, &bytes[..partly.unwrap_or(len)]) };
                self.bodies.recycle(bytes);
            }
            Some(Body::Handed(block)) => {
                // SAFETY: as above; the block is ours, and `take_over` checked `len`.
                unsafe { region.put(0, std::slice::from_raw_parts(block.start(), len)) };
            }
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
