//! From frames to state. Nothing that a peer sends is trusted: a frame that breaks the protocol
//! cuts that peer off.

use super::Core;
use super::op::{Op, Outcome, State};
use super::peer::{Assembly, Target};
use super::segments::FIRST_LOAN;
use super::waiting::{Body, Claimed, NO_BODY, Waiting};
use crate::Gone;
use crate::matching::Key;
use unisono_drivers::memory::{Mapping, copy_past_cache};
use unisono_drivers::shm::{Block, Segment};
use unisono_drivers::{AlignedBytes, Loss, Sink};
use unisono_uapi::frame::*;
use unisono_uapi::{Context, Rank, Tag};
use zerocopy::FromBytes;

/// The most that is kept of one peer's frames that came out of order.
const MOST_EARLY_BYTES: usize = 16 << 20;

/// A message this long would only push itself out of the cache.
const UNCACHED_FROM: usize = 16 << 20;

/// How a peer broke the protocol.
pub(super) type Verdict = Result<(), &'static str>;

pub(super) fn require(condition: bool, fault: &'static str) -> Verdict {
    condition.then_some(()).ok_or(fault)
}

#[inline]
pub(super) fn split<H: FromBytes>(frame: &[u8]) -> Result<(H, &[u8]), &'static str> {
    H::read_from_prefix(frame).map_err(|_| "it sent a frame that is cut short")
}

#[inline]
pub fn key_of(rank: Rank, envelope: Envelope) -> Key {
    Key { tag: envelope.tag.get().into(), context: envelope.context.get().into(), peer: rank }
}

impl Sink for Core {
    #[inline(never)]
    fn frame(&mut self, rank: Rank, frame: &[u8]) {
        if self.peers[rank.index()].gone.is_none()
            && let Err(fault) = self.on_frame(rank, frame)
        {
            self.broken(rank, fault);
        }
    }

    fn segment(&mut self, segment: Segment) {
        self.heap.adopt(segment);
    }

    fn file(&mut self, id: u64, mapping: Mapping) {
        self.segments.receive_file(id, mapping);
    }

    fn returned(&mut self, loan: u32, is_fetched: bool) {
        match loan {
            ..FIRST_LOAN => self.on_returned(loan, is_fetched),
            _ => self.on_access_returned(loan, is_fetched),
        }
    }

    fn lost(&mut self, rank: Rank, loss: Loss) {
        match loss {
            Loss::Disconnected => self.peer_gone(rank, Gone::Disconnected),
            Loss::Broken(why) => self.peer_gone(rank, Gone::Broken(why.into())),
        }
    }
}

impl Core {
    #[inline]
    fn on_frame(&mut self, rank: Rank, frame: &[u8]) -> Verdict {
        let (lead, _) = split::<Lead>(frame)?;
        let kind = lead.kind().ok_or("it sent a frame of an unknown kind")?;
        if kind == Kind::Group {
            return self.on_note(rank, lead, frame);
        }
        require(
            !self.is_module(rank) && !self.is_module(self.rank),
            "it took a module for a rank",
        )?;
        if !kind.is_sequenced() {
            return match kind {
                Kind::Data => self.on_data(rank, frame),

                _ => self.on_reply(rank, kind, frame),
            };
        }
        let peer = &self.peers[rank.index()];
        if lead.sequence() != peer.next_in & SEQUENCE_MASK {
            return self.keep_early(rank, lead, frame);
        }
        self.on_sequenced(rank, kind, frame)?;
        if self.peers[rank.index()].is_orderly { Ok(()) } else { self.catch_up(rank) }
    }

    #[cold]
    fn keep_early(&mut self, rank: Rank, lead: Lead, frame: &[u8]) -> Verdict {
        let peer = &mut self.peers[rank.index()];
        let lead_by = lead.sequence().wrapping_sub(peer.next_in) & SEQUENCE_MASK;
        peer.early_bytes += frame.len() + 64;
        peer.is_orderly = false;
        let is_new = peer
            .early
            .insert(lead.sequence(), (AlignedBytes::copy_of(frame), frame.len()))
            .is_none();
        require(
            is_new && lead_by < SEQUENCE_MASK / 2 && peer.early_bytes <= MOST_EARLY_BYTES,
            "it sent frames twice, or far out of order",
        )
    }

    #[cold]
    fn catch_up(&mut self, rank: Rank) -> Verdict {
        loop {
            let peer = &mut self.peers[rank.index()];
            let Some((bytes, len)) = peer.early.remove(&(peer.next_in & SEQUENCE_MASK)) else {
                peer.is_orderly = peer.early.is_empty();
                return Ok(());
            };
            peer.early_bytes -= len + 64;
            if let Some(kind) = split::<Lead>(&bytes)?.0.kind() {
                self.on_sequenced(rank, kind, &bytes[..len])?;
            }
        }
    }

    #[inline(always)]
    fn on_sequenced(&mut self, rank: Rank, kind: Kind, frame: &[u8]) -> Verdict {
        let peer = &mut self.peers[rank.index()];
        peer.next_in = peer.next_in.wrapping_add(1);
        require(
            peer.assembly.is_some() == (kind == Kind::More),
            "it interleaved two eager messages",
        )?;
        match kind {
            Kind::Short => {
                let (envelope, payload) = split(frame)?;
                self.accept_short(key_of(rank, envelope), payload)
            }
            Kind::More => split::<Chunk>(frame)
                .and_then(|(chunk, piece)| self.on_piece(rank, chunk.offset.get(), piece)),
            Kind::Segment => self.on_segment_frame(rank, frame),
            _ => self.on_offer(rank, kind, frame),
        }
    }

    #[inline(always)]
    pub(super) fn accept_short(&mut self, key: Key, payload: &[u8]) -> Verdict {
        let len = payload.len();
        let Some(id) = self.match_posted(key, len) else {
            return self.queue_short(key.peer, key.context, key.tag, payload);
        };
        // SAFETY: the receive has just matched this payload.
        unsafe { self.op(id).store(0, payload) };
        self.return_credit(key.peer, credit_for(len));
        self.finish_receive(id);
        Ok(())
    }

    /// It takes the key in parts, which stay in registers.
    #[inline(never)]
    fn queue_short(&mut self, peer: Rank, context: Context, tag: Tag, payload: &[u8]) -> Verdict {
        let len = payload.len();
        require(len <= EAGER_LIMIT, "it sent a message too long for its credit")?;
        let body = self.bodies.stage(len, payload);
        self.arrive(Key { tag, context, peer }, Waiting { len, handle: NO_HANDLE, body }, None)
    }

    /// Gives a message to `receive`, or queues it.
    #[inline(always)]
    fn arrive(&mut self, key: Key, waiting: Waiting, receive: Option<u32>) -> Verdict {
        let credit = self.credit_of(waiting);
        let peer = &mut self.peers[key.peer.index()];
        peer.held += u64::from(credit);
        let is_within_credit = peer.held <= CREDIT_WINDOW.into() || key.peer == self.rank;
        match receive {
            Some(id) => self.deliver(id, Claimed { key, waiting }),
            None if self.closing.refuses(key.context) || self.is_spent(key) => {
                self.discard(Claimed { key, waiting })
            }
            None if self.is_undeliverable(key) => self.turn_away(Claimed { key, waiting }),
            None => {
                self.unexpected.push(key, waiting);
                self.interests.on_arrival(key);
            }
        }
        require(is_within_credit, "it sent more than its credit")
    }

    fn on_offer(&mut self, rank: Rank, kind: Kind, frame: &[u8]) -> Verdict {
        let (offer, _) = split::<Offer>(frame)?;
        let (key, handle, location) =
            (key_of(rank, offer.envelope), offer.handle.get(), offer.location);
        if kind == Kind::Retract {
            // If it is not there, it has been matched, and that answer stands.
            if let Some(slot) = self.unexpected.find_where(key, |waiting| waiting.handle == handle)
            {
                let message = self.claim(slot);
                self.drop_message(message, Kind::Retracted);
            }
            return Ok(());
        }
        let len = isize::try_from(offer.len.get()).map_err(|_| "it offered an impossible length")?
            as usize;
        let limit = self.peers[self.rank.index()].max_unmatched;
        let peer = &mut self.peers[rank.index()];
        peer.open_offers += u32::from(handle != NO_HANDLE);
        require(
            peer.open_offers <= limit,
            "it sent more unmatched messages than this rank allows",
        )?;
        let body = match kind {
            Kind::Begin => {
                return self.on_begin(
                    key,
                    len,
                    handle,
                    frame.get(BEGIN_OFFSET..).unwrap_or_default(),
                );
            }
            Kind::Handover => {
                self.heap.expect(len);
                let segment = self.heap.segment(location.segment.get());
                let block = segment
                    .and_then(|it| Block::take_over(it, location.offset.get(), offer.len.get()));
                self.bodies.insert(Body::Handed(
                    block.ok_or("it handed over a buffer that does not exist")?,
                ))
            }
            _ if handle == NO_HANDLE => return Err("it announced a message without a handle"),
            _ if location == Location::default() || len == 0 => NO_BODY,
            _ => self.bodies.insert(Body::Located(location)),
        };
        let receive = self.match_posted(key, len);
        self.arrive(key, Waiting { len, handle, body }, receive)
    }

    /// The message is matched before its first piece is placed, so that a waiting receive gets
    /// every piece directly.
    fn on_begin(&mut self, key: Key, len: usize, handle: u32, piece: &[u8]) -> Verdict {
        require(
            len <= EAGER_LIMIT || key.peer == self.rank,
            "it sent a message too long for its credit",
        )?;
        let body = self.bodies.stage(len, &[]);
        self.peers[key.peer.index()].assembly =
            Some(Assembly { target: Target::Body(body), filled: 0, len, handle });
        let receive = self.match_posted(key, len);
        self.arrive(key, Waiting { len, handle, body }, receive)?;
        self.on_piece(key.peer, 0, piece)
    }

    fn on_piece(&mut self, rank: Rank, offset: u64, piece: &[u8]) -> Verdict {
        let slot = &mut self.peers[rank.index()].assembly;
        let Some(assembly) = slot else { return Ok(()) };
        let Assembly { target, filled, len, handle } = *assembly;
        require(
            offset == filled as u64 && piece.len() <= len - filled,
            "it sent a misplaced piece",
        )?;
        assembly.filled += piece.len();
        let is_whole = slot.take_if(|assembly| assembly.filled == len).is_some();
        match target {
            Target::Op(id) => {
                // SAFETY: the receive is assembling, and the range was just checked.
                unsafe { self.op(id).store(filled, piece) };
                if is_whole {
                    self.answer(rank, Kind::Received, handle, 0);
                    self.finish(id, Outcome::Success);
                }
            }
            Target::Body(body) => {
                if let Body::Staged(bytes) = &mut self.bodies.table[body as usize] {
                    bytes[filled..][..piece.len()].copy_from_slice(piece);
                }
            }
            Target::Nowhere if is_whole => self.answer(rank, Kind::Refused, handle, 0),
            Target::Nowhere => {}
        }
        Ok(())
    }

    /// The operation with `rank` that a frame names.
    fn named_op(&mut self, rank: Rank, handle: u32) -> Result<&mut Op, &'static str> {
        let op = self.ops.get_mut(handle as usize).filter(|op| op.key.peer == rank);
        op.ok_or("it named an operation that does not exist")
    }

    fn on_data(&mut self, rank: Rank, frame: &[u8]) -> Verdict {
        let (chunk, piece) = split::<Chunk>(frame)?;
        let op = self.named_op(rank, chunk.handle.get())?;
        require(op.state == State::Granted, "it sent data that was not asked for")?;
        let room = (op.len as u64).checked_sub(chunk.offset.get()).map(|room| room as usize);
        require(
            room.is_some_and(|room| piece.len() <= room.min(op.len - op.moved)),
            "it sent a misplaced piece",
        )?;
        let offset = chunk.offset.get() as usize;
        // SAFETY: `start_receive`'s contract, and the range was just checked.
        unsafe {
            if op.len >= UNCACHED_FROM && op.is_direct() {
                copy_past_cache(op.region.get_mut(offset, piece.len()), piece)
            } else {
                op.store(offset, piece)
            }
        }
        op.moved += piece.len();
        if op.moved == op.len {
            self.chooser.note_end(chunk.handle.get());
            self.finish(chunk.handle.get(), Outcome::Success);
        }
        Ok(())
    }

    fn on_reply(&mut self, rank: Rank, kind: Kind, frame: &[u8]) -> Verdict {
        let (reply, _) = split::<Reply>(frame)?;
        let (id, value) = (reply.handle.get(), reply.value.get());
        if kind == Kind::Credit {
            let credit = &mut self.peers[rank.index()].credit;
            *credit += i64::from(value);
            return require(
                *credit <= CREDIT_WINDOW.into(),
                "it returned credit that it never had",
            );
        }
        let op = self.named_op(rank, id)?;
        let is_offered = matches!(op.state, State::Offered | State::Retracting | State::Withdrawn);
        let outcome = match (kind, op.state) {
            (Kind::Grant, State::Withdrawn) => {
                self.answer(rank, Kind::Withdrawn, value, 0);
                Outcome::Cancelled
            }
            (Kind::Grant, _) if is_offered && op.moved < op.len => {
                op.state = State::Streaming(value);
                self.busy_peer(rank).streams.push_back(id);
                return Ok(());
            }
            (Kind::Received, _) if is_offered => Outcome::Success,
            (Kind::Retracted, _) if is_offered => Outcome::Cancelled,
            (Kind::Refused, _) if is_offered => Outcome::Refused,
            (Kind::Withdrawn, State::Granted) => Outcome::Withdrawn,
            _ => return Err("it answered an operation that was not waiting for that"),
        };
        self.finish(id, outcome);
        Ok(())
    }
}
