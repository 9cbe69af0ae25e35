//! Fetching a message while it keeps its place in the unexpected queue.
//!
//! A receive that may be cancelled takes only messages that are whole, in one step. Any other is
//! first fetched into a library buffer, and meanwhile any receive can match it as before.

use super::Core;
use super::op::{Op, OpId, Outcome, Region, State};
use super::waiting::{Body, Claimed, Waiting};
use crate::matching::{Key, Pattern, Slot};
use crate::{Error, Result};
use unisono_drivers::AlignedBytes;
use unisono_drivers::shm::Block;
use unisono_uapi::Rank;
use unisono_uapi::frame::{Kind, NO_HANDLE};

/// The body of a message whose fetch has not succeeded.
#[derive(Clone, Copy, Debug)]
pub enum Early {
    /// This receive of the library's own is at work.
    Coming(OpId),
    Failed(Outcome),
}

/// A fetch in progress.
#[derive(Debug)]
pub struct Fetch {
    block: Block,
    key: Key,
    body: u32,
    /// The receive that has matched the message since.
    heir: Option<OpId>,
}

/// How far a queued message has come.
#[derive(Debug)]
pub enum Ripeness {
    Whole,
    Coming,
    /// It will never be whole, and has left the queue.
    Lost(Error),
}

/// A message taken whole. It may be longer than the message.
#[derive(Debug)]
pub enum Payload {
    /// To be [recycled](Core::recycle).
    Staged(AlignedBytes),
    Block(Block),
}

impl Core {
    /// Has the message at `slot` fetched, unless it is whole. It stays queued if there is no room.
    pub fn ripen(&mut self, slot: Slot) -> Result<Ripeness> {
        let (key, waiting) = self.unexpected.get(slot);
        let is_partial = self.partly_filled(&Claimed { key, waiting }).is_some();
        let outcome = match self.bodies.table.get(waiting.body as usize) {
            Some(Body::Staged(_)) if !is_partial => return Ok(Ripeness::Whole),
            Some(Body::Handed(_) | Body::Former(Some(_))) => return Ok(Ripeness::Whole),
            Some(Body::Early(Early::Coming(_))) => return Ok(Ripeness::Coming),
            Some(&Body::Early(Early::Failed(outcome))) => outcome,
            Some(Body::Former(None)) => Outcome::PeerGone,
            _ => return self.start_fetch(slot).and_then(|()| self.ripen(slot)),
        };
        let message = self.claim(slot);
        self.discard(message);
        Ok(Ripeness::Lost(match outcome {
            Outcome::Withdrawn => Error::Withdrawn(key.peer),
            _ => self.gone_error(key.peer),
        }))
    }

    fn start_fetch(&mut self, slot: Slot) -> Result<()> {
        let (key, waiting) = self.unexpected.get(slot);
        let block = self.heap.alloc(waiting.len)?;
        let region = Region { start: block.start(), len: waiting.len, unit: 1 };
        let op = Op::new(State::Assembling, key, region, None);
        let id = self.ops.insert(Op { is_orphan: true, is_watched: true, ..op }) as OpId;
        let body = self.bodies.insert(Body::Early(Early::Coming(id)));
        self.unexpected.set(slot, Waiting { handle: NO_HANDLE, body, ..waiting });
        self.fetches.insert(id, Fetch { block, key, body, heir: None });
        self.deliver(id, Claimed { key, waiting });
        Ok(())
    }

    /// The fetches that closing need not wait for: no device can reach their buffers.
    pub(super) fn idle_fetches(&self) -> usize {
        self.fetches.keys().filter(|&&id| !self.ops[id as usize].is_lent).count()
    }

    /// The next message after `slot` that `pattern` accepts, from none of `senders`.
    pub fn find_past(&self, slot: Slot, pattern: Pattern, senders: &[Rank]) -> Option<Slot> {
        self.unexpected.find_after(slot, |key| pattern.accepts(key) && !senders.contains(&key.peer))
    }

    /// Receives the message at `slot`, which [is whole](Ripeness::Whole).
    pub fn take_whole(&mut self, slot: Slot) -> Payload {
        let message = self.claim(slot);
        self.answer(message.key.peer, Kind::Received, message.waiting.handle, 0);
        let body = match self.unpack(&message) {
            Some(Body::Former(payload)) => payload.map(|payload| *payload),
            other => other,
        };
        match body {
            Some(Body::Staged(bytes)) => Payload::Staged(bytes),
            Some(Body::Handed(block)) => Payload::Block(block),
            other => unreachable!("took a message that is {other:?}"),
        }
    }

    /// Like [`take_whole`](Self::take_whole), in a library buffer. It stays queued if there is none.
    pub fn take_in_block(&mut self, slot: Slot) -> Result<Block> {
        let waiting = self.unexpected.get(slot).1;
        let is_in_block = match &self.bodies.table[waiting.body as usize] {
            Body::Former(Some(body)) => matches!(**body, Body::Handed(_)),
            body => matches!(body, Body::Handed(_)),
        };
        let fresh = (!is_in_block).then(|| self.heap.alloc(waiting.len)).transpose()?;
        match (self.take_whole(slot), fresh) {
            (Payload::Block(block), _) => Ok(block),
            (Payload::Staged(bytes), Some(block)) => {
                // SAFETY: the block is ours, and both hold the message.
                unsafe {
                    std::ptr::copy_nonoverlapping(bytes.as_ptr(), block.start(), waiting.len)
                };
                self.recycle(bytes);
                Ok(block)
            }
            (Payload::Staged(_), None) => unreachable!("a staged message has just got its block"),
        }
    }

    /// Has the receive `id`, which has matched a message, end as that message's fetch does.
    #[cold]
    pub(super) fn inherit(&mut self, id: OpId, early: Early) {
        let rank = self.op(id).key.peer;
        match early {
            Early::Failed(outcome) => self.finish(id, outcome),
            Early::Coming(_) if self.peers[rank.index()].gone.is_some() => {
                self.finish(id, Outcome::PeerGone)
            }
            Early::Coming(fetch) => {
                self.op(id).state = State::Assembling;
                self.fetches.entry(fetch).and_modify(|fetch| fetch.heir = Some(id));
            }
        }
    }

    /// Acts on the end of an operation that is a fetch, or that a future waits for.
    #[cold]
    pub(super) fn on_watched_end(&mut self, id: OpId, outcome: Outcome) {
        let Some(Fetch { block, key, body, heir }) = self.fetches.remove(&id) else {
            return self.interests.on_end(id);
        };
        self.interests.on_arrival(key);
        let queued = self.bodies.table.get_mut(body as usize);
        let queued = queued.filter(|it| matches!(it, Body::Early(Early::Coming(by)) if *by == id));
        match (queued, heir, outcome) {
            (Some(queued), _, Outcome::Success) => {
                *queued = Body::Former(Some(Body::Handed(block).into()))
            }
            (Some(queued), ..) => *queued = Body::Early(Early::Failed(outcome)),
            // The loss of the peer ends the heir, as it does all receives from there.
            (None, ..) if self.peers[key.peer.index()].gone.is_some() => {}
            (None, Some(heir), Outcome::Success) => {
                self.deliver_former(heir, Some(Body::Handed(block).into()))
            }
            (None, Some(heir), _) => self.finish(heir, outcome),
            (None, None, _) => {}
        }
    }

    /// Moves an unfinished send that has never [shown](super::Mode::Unshown) its buffer to `copy`.
    ///
    /// # Safety
    /// `copy` must have the same bytes, and is then as the buffer was for `start_send`.
    pub unsafe fn rebase_send(&mut self, id: OpId, copy: Region) {
        self.op(id).region = copy;
    }
}
