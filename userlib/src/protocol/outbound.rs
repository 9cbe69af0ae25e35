//! From state to frames: what each peer is sent next, and by which protocol.

use super::op::{Mode, Op, OpId, Outcome, State};
use super::peer::Outgoing;
use super::{Core, Engine};
use crate::matching::Key;
use std::task::Poll;
use unisono_drivers::shm::Block;
use unisono_drivers::{Flush, Transport};
use unisono_uapi::Rank;
use unisono_uapi::frame::*;
use zerocopy::{Immutable, IntoBytes};

/// Frames sent to one peer in one turn, so that a long transfer starves nothing else.
const FRAMES_PER_TURN: usize = 32;
/// Granted payload for one peer in one turn, which is as long as a short message waits.
const BULK_PER_TURN: usize = 60 << 10;
/// After a short message was received during a transfer, so many pieces are cut to this size.
const HURRIED_PIECES: u32 = 8;
pub(super) const HURRIED_PIECE: usize = 24 << 10;
const BRIEF_PUMPS_PER_TURN: u32 = 256;

/// Writes `header`, and returns the rest of the frame.
///
/// Callers make the header inside the closure that fills the frame, from values moved into it. One
/// made on the stack would be loaded wider than it was stored, and such a load waits for every
/// earlier store, among them the last frame's stamp on its way to another core.
#[inline(always)]
pub fn put_header<H: IntoBytes + Immutable>(frame: &mut [u8], header: H) -> &mut [u8] {
    let (room, rest) = frame.split_at_mut(size_of::<H>());
    room.copy_from_slice(header.as_bytes());
    rest
}

/// The length of a send's next piece, after a header of `offset` bytes. In shared memory the last
/// two pieces share what is left, so that neither is a runt that overlaps with nothing.
#[inline]
fn next_piece(transport: &impl Transport, op: &Op, offset: usize, cap: usize) -> usize {
    let most = cap.min(transport.best_frame(op.key.peer, op.len) - offset);
    match op.len - op.moved {
        left if left <= most || !transport.shares_memory(op.key.peer) => left.min(most),
        left => (left / 2).next_multiple_of(64).min(most),
    }
}

impl<T: Transport> Engine<T> {
    /// Sends what is due and fits. Returns whether anything moved.
    #[inline(always)]
    pub fn pump(&mut self, how: Flush) -> bool {
        self.core.has_backlog() && self.pump_backlog(how, BULK_PER_TURN)
    }

    /// Like [`pump`](Self::pump), for a caller that has its message and may be about to answer.
    /// Granted payloads get only an occasional turn here, enough that they never stand still.
    #[inline(always)]
    pub(super) fn pump_briefly(&mut self) {
        if self.core.has_backlog() {
            let Core { busy, peers, pulls, .. } = &self.core;
            let is_streamed_to = |rank: &Rank| !peers[rank.index()].streams.is_empty();
            if !pulls.is_empty() || busy.iter().take(4).any(is_streamed_to) {
                self.core.hurried_pieces = HURRIED_PIECES;
            }
            self.core.brief_pumps = (self.core.brief_pumps + 1) % BRIEF_PUMPS_PER_TURN;
            self.pump_backlog(
                Flush::All,
                if self.core.brief_pumps == 0 { BULK_PER_TURN } else { 0 },
            );
        }
    }

    #[inline(never)]
    fn pump_backlog(&mut self, how: Flush, bulk_bytes: usize) -> bool {
        let mut has_moved = self.pull(bulk_bytes > 0);
        has_moved |= self.core.has_group_work && self.advance_groups(how);
        let mut index = 0;
        while let Some(&rank) = self.core.busy.get(index) {
            let mut bulk_left = bulk_bytes;
            for _ in 0..FRAMES_PER_TURN {
                match self.emit_next(rank, &mut bulk_left) {
                    Some(true) => has_moved = true,
                    Some(false) => break,
                    None => {
                        self.core.peers[rank.index()].is_busy = false;
                        break;
                    }
                }
            }
            if self.core.peers[rank.index()].is_busy {
                index += 1;
            } else {
                self.core.busy.swap_remove(index);
            }
        }
        if !self.core.recalls.is_empty() {
            self.recall_loans();
        }
        self.transport.flush(how);
        has_moved
    }

    /// Tries to send `rank` one frame, if any is due. Short frames go before bulk.
    #[inline]
    fn emit_next(&mut self, rank: Rank, bulk_left: &mut usize) -> Option<bool> {
        let peer = &self.core.peers[rank.index()];
        Some(if peer.gone.is_some() {
            return None;
        } else if let Some(&reply) = peer.replies.front() {
            self.emit_reply(rank, reply)
        } else if peer.is_credit_due() {
            self.emit_credit(rank)
        } else if let Some(&outgoing) = peer.outbox.front() {
            self.emit_outgoing(rank, outgoing)
        } else {
            let has_streams = !peer.streams.is_empty();
            // An eager message's pieces must not be parted, so these come after the outbox.
            match self.emit_for_segments(rank, bulk_left) {
                Some(false) | None if has_streams => {}
                outcome => return outcome,
            }
            let id = *self.core.peers[rank.index()].streams.front()?;
            *bulk_left > 0 && self.emit_granted(id, bulk_left)
        })
    }

    fn emit(&mut self, rank: Rank, reply: Reply) -> bool {
        self.transport
            .send(rank, size_of::<Reply>(), |room| room.copy_from_slice(reply.as_bytes()))
            .is_ok()
    }

    fn emit_reply(&mut self, rank: Rank, reply: Reply) -> bool {
        let is_sent = self.emit(rank, reply);
        if is_sent {
            let peer = &mut self.core.peers[rank.index()];
            peer.replies.pop_front();
            peer.open_offers -= u32::from(reply.lead.kind() != Some(Kind::Withdrawn));
        }
        is_sent
    }

    fn emit_credit(&mut self, rank: Rank) -> bool {
        let owed = self.core.peers[rank.index()].owed;
        let is_sent = self.emit(rank, Reply::new(Kind::Credit, NO_HANDLE, owed));
        if is_sent {
            self.core.peers[rank.index()].owed = 0;
        }
        is_sent
    }

    #[inline]
    fn emit_offer(
        &mut self,
        kind: Kind,
        key: Key,
        len: usize,
        location: Location,
        handle: u32,
        piece: &[u8],
    ) -> bool {
        let lead = Lead::new(kind, self.core.peers[key.peer.index()].next_out);
        let Key { context, tag, .. } = key;
        let (segment, offset) = (location.segment.get(), location.offset.get());
        let head = if piece.is_empty() { size_of::<Offer>() } else { BEGIN_OFFSET };
        let sent = self.transport.send_with_tail(
            key.peer,
            head,
            #[inline(always)]
            move |frame| {
                let envelope = Envelope::new(lead, context, tag);
                let location = Location { segment: segment.into(), offset: offset.into() };
                let rest = put_header(
                    frame,
                    Offer { envelope, len: (len as u64).into(), location, handle: handle.into() },
                );
                if !piece.is_empty() {
                    put_header(rest, [0u8; BEGIN_OFFSET - size_of::<Offer>()]);
                }
            },
            piece,
        );
        let is_sent = sent.is_ok();
        if is_sent {
            let peer = &mut self.core.peers[key.peer.index()];
            peer.next_out = peer.next_out.wrapping_add(1);
            if kind == Kind::Begin || kind == Kind::Handover && handle == NO_HANDLE {
                peer.credit -= i64::from(credit_for(len));
            }
        }
        is_sent
    }

    /// Sends one frame for the head of the outbox, which stays there while it has more.
    fn emit_outgoing(&mut self, rank: Rank, outgoing: Outgoing) -> bool {
        let id = match outgoing {
            Outgoing::Send(id) if self.core.op(id).state == State::Pushing => {
                return self.emit_piece(id, usize::MAX).is_some();
            }
            Outgoing::Send(id) => id,
            Outgoing::Retract(key, handle) => {
                return self.emit_offer(Kind::Retract, key, 0, Location::default(), handle, &[])
                    && self.core.peers[rank.index()].outbox.pop_front().is_some();
            }
        };
        let Some(state) = self.emit_first(id) else { return false };
        if state != State::Pushing {
            self.core.peers[rank.index()].outbox.pop_front();
        }
        self.advance(id, state);
        true
    }

    fn advance(&mut self, id: OpId, state: State) {
        match state {
            State::Done(outcome) => self.core.finish(id, outcome),
            state => self.core.op(id).state = state,
        }
    }

    /// Chooses a send's protocol and sends its first frame. Returns the state that follows.
    fn emit_first(&mut self, id: OpId) -> Option<State> {
        let op = &self.core.ops[id as usize];
        let (key, region, len, mode) = (op.key, op.region, op.len, op.mode?);
        let peer = &self.core.peers[key.peer.index()];
        let is_buffered_anyway =
            key.peer == self.core.rank && matches!(mode, Mode::Blocking | Mode::Withdrawable);
        let has_credit = peer.credit >= credit_for(len).into() || is_buffered_anyway;
        let is_short = len <= peer.short_limit;
        let shares_memory = self.transport.shares_memory(key.peer);
        if op.is_handover && shares_memory {
            return self.emit_queued_handover(id, has_credit);
        }
        if is_short && has_credit && mode != Mode::Synchronous {
            // SAFETY: the send is queued, and the frame has room for just its bytes.
            let load = unsafe { op.loader(0) };
            return self.emit_short(key, len, load).then_some(State::Done(Outcome::Success));
        }
        let is_hidden = matches!(mode, Mode::Withdrawable | Mode::Unshown) || is_buffered_anyway;
        let may_show = op.layout.is_none() && !is_short && !is_hidden;
        let in_library = (may_show && shares_memory)
            .then(|| self.core.heap.locate(region.start.addr(), len))
            .flatten();
        let location = match in_library {
            Some((segment, offset)) => {
                self.transport.share(key.peer, segment).ok()?;
                Location { segment: segment.id().into(), offset: offset.into() }
            }
            None if has_credit && (len <= EAGER_LIMIT || is_buffered_anyway) => {
                return self.emit_begin(id);
            }
            None if !may_show || len <= EAGER_LIMIT => Location::default(),
            None if shares_memory => Location {
                segment: 0.into(),
                offset: (region.start.expose_provenance() as u64).into(),
            },
            None => match self.expose(id) {
                Some(Poll::Ready(location)) => location,
                Some(Poll::Pending) => return None,
                None => Location::default(),
            },
        };
        self.emit_offer(Kind::Announce, key, len, location, id, &[]).then_some(State::Offered)
    }

    /// Sends an eager message's offer with its first piece.
    fn emit_begin(&mut self, id: OpId) -> Option<State> {
        let op = &self.core.ops[id as usize];
        let handle = if op.mode == Some(Mode::Synchronous) { id } else { NO_HANDLE };
        let piece = match op.layout {
            Some(_) => &[],
            // SAFETY: `start_send`'s contract.
            None => unsafe {
                op.region.get(0, next_piece(&self.transport, op, BEGIN_OFFSET, usize::MAX))
            },
        };
        self.emit_offer(Kind::Begin, op.key, op.len, Location::default(), handle, piece)
            .then_some(())?;
        let op = self.core.op(id);
        op.moved = piece.len();
        Some(if op.moved < op.len { State::Pushing } else { op.state_once_pushed() })
    }

    /// Without credit the buffer passes all the same, and the send waits until it is received.
    fn emit_queued_handover(&mut self, id: OpId, has_credit: bool) -> Option<State> {
        let (key, len, block) =
            (self.core.op(id).key, self.core.op(id).len, self.core.take_block(id)?);
        if let Err(block) =
            self.emit_handover(key, block, len, if has_credit { NO_HANDLE } else { id })
        {
            self.core.blocks.insert(id, block);
            return None;
        }
        // Nothing is left for a grant to ask for.
        self.core.op(id).moved = len;
        Some(if has_credit { State::Done(Outcome::Success) } else { State::Offered })
    }

    /// Gives the block back if there is no room.
    #[inline]
    pub(super) fn emit_handover(
        &mut self,
        key: Key,
        block: Block,
        len: usize,
        handle: u32,
    ) -> Result<(), Block> {
        let location =
            Location { segment: block.segment().id().into(), offset: block.offset().into() };
        if self.transport.share(key.peer, block.segment()).is_ok()
            && self.emit_offer(Kind::Handover, key, len, location, handle, &[])
        {
            block.hand_over();
            return Ok(());
        }
        Err(block)
    }

    /// Sends the next piece of a granted message, out of this turn's `bulk_left`.
    fn emit_granted(&mut self, id: OpId, bulk_left: &mut usize) -> bool {
        let is_hurried = self.core.hurried_pieces > 0;
        let Some(len) = self.emit_piece(id, if is_hurried { HURRIED_PIECE } else { usize::MAX })
        else {
            return false;
        };
        self.core.hurried_pieces -= u32::from(is_hurried);
        *bulk_left = if is_hurried { 0 } else { bulk_left.saturating_sub(len) };
        true
    }

    /// Sends up to `cap` bytes of an eager or a granted message, and returns how many.
    fn emit_piece(&mut self, id: OpId, cap: usize) -> Option<usize> {
        let op = &mut self.core.ops[id as usize];
        let peer = &mut self.core.peers[op.key.peer.index()];
        let (lead, handle) = match op.state {
            State::Streaming(handle) => (Lead::new(Kind::Data, 0), handle),
            _ => (Lead::new(Kind::More, peer.next_out), NO_HANDLE),
        };
        let len = next_piece(&self.transport, op, PAYLOAD_OFFSET, cap);
        // A granted message goes last piece first. Its end is what the sender wrote last and still
        // has in cache, and its start is what the receiver reads first.
        let offset = if op.state == State::Pushing { op.moved } else { op.len - op.moved - len };
        let header = move || Chunk { lead, handle: handle.into(), offset: (offset as u64).into() };
        let sent = if op.layout.is_some() {
            // SAFETY: the send is under way, and the piece lies within it.
            let load = unsafe { op.loader(offset) };
            let fill = move |frame: &mut [u8]| load(put_header(frame, header()));
            self.transport.send(op.key.peer, PAYLOAD_OFFSET + len, fill)
        } else {
            self.transport.send_with_tail(
                op.key.peer,
                PAYLOAD_OFFSET,
                #[inline(always)]
                move |frame| _ = put_header(frame, header()),
                // SAFETY: `start_send`'s contract.
                unsafe { op.region.get(offset, len) },
            )
        };
        sent.ok()?;
        op.moved += len;
        let is_eager = op.state == State::Pushing;
        peer.next_out = peer.next_out.wrapping_add(is_eager.into());
        if op.moved == op.len {
            if is_eager {
                peer.outbox.pop_front();
            } else {
                peer.streams.pop_front();
            }
            let state =
                if is_eager { op.state_once_pushed() } else { State::Done(Outcome::Success) };
            self.advance(id, state);
        }
        Some(len)
    }
}
