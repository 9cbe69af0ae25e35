//! Ranks that come late, or come again in another process.
//!
//! The protocol starts afresh with each holder of a rank. Whole messages from an earlier holder can
//! still be received, but its successor must get neither their credit nor their answers.

use super::op::{OpId, Outcome};
use super::peer::{Peer, Target};
use super::waiting::{Body, Claimed, Waiting};
use super::{Core, Engine};
use crate::matching::Slot;
use crate::{Gone, Result};
use unisono_drivers::Transport;
use unisono_uapi::Rank;
use unisono_uapi::frame::{NO_HANDLE, PAYLOAD_OFFSET};
use unisono_uapi::status::Presence;

/// A claimed message in the program's hands, where a change of its sender cannot reach it.
#[derive(Debug)]
pub struct Held {
    message: Claimed,
    /// Which holder of its rank sent it.
    holder: u32,
}

impl<T: Transport> Engine<T> {
    /// Starts on a process that has taken `rank`, and that the transport has just met. Any earlier
    /// holder must have [left](Self::peer_left).
    pub fn peer_came(&mut self, rank: Rank, max_unmatched: u32) {
        let core = &mut self.core;
        core.interests.upheavals += 1;
        let short_limit = self.transport.best_frame(rank, 0) - PAYLOAD_OFFSET;
        let peer = &mut core.peers[rank.index()];
        if peer.gone.is_none() {
            // The sends that have waited for it can now leave.
            (peer.short_limit, peer.max_unmatched, peer.holders) = (short_limit, max_unmatched, 1);
            return;
        }
        let (holders, is_busy) = (peer.holders.wrapping_add(1).max(1), peer.is_busy);
        let fresh = Peer { holders, is_busy, ..Peer::new(short_limit, max_unmatched) };
        if let Some(Target::Body(body)) =
            std::mem::replace(peer, fresh).assembly.map(|it| it.target)
        {
            core.bodies.table[body as usize] = Body::Former(None);
        }
        core.others_alive += 1;
        core.switchboard.replace(rank);
        core.segments.replace(rank);
        core.has_group_work = true;
        core.to_forget.retain(|&other| other != rank);
        let mut queued = std::mem::take(&mut core.unexpected);
        while let Some((key, waiting)) = queued.first().map(|slot| queued.remove(slot)) {
            let waiting = if key.peer == rank { core.disown(waiting) } else { waiting };
            core.unexpected.push(key, waiting);
        }
    }
}

impl Core {
    /// Makes this the engine of a named job, where nobody else has come yet.
    pub fn await_all(&mut self) {
        (self.is_open, self.names.may_hear_too_little) = (true, true);
        for (rank, peer) in (0..).map(Rank).zip(&mut self.peers) {
            peer.holders = u32::from(rank == self.rank);
        }
    }

    /// This rank is cut off by `cause`, so nobody will come, and it no longer matters why they went.
    pub fn await_none(&mut self, cause: &Gone) {
        if std::mem::take(&mut self.is_open) {
            self.peers
                .iter_mut()
                .filter_map(|peer| peer.gone.as_mut())
                .for_each(|it| it.clone_from(cause));
        }
    }

    /// How a wait for `rank` to be present ends, if it ends now.
    pub fn end_of_await(&self, rank: Rank) -> Option<Result<()>> {
        match self.presence(rank) {
            Presence::Present => Some(Ok(())),
            Presence::Gone if !self.is_open => Some(Err(self.gone_error(rank))),
            Presence::Gone | Presence::Awaited => None,
        }
    }

    pub fn presence(&self, rank: Rank) -> Presence {
        match &self.peers[rank.index()] {
            Peer { gone: Some(_), .. } => Presence::Gone,
            Peer { holders: 0, .. } => Presence::Awaited,
            _ => Presence::Present,
        }
    }

    /// Takes the message at `slot` out of the queue, for as long as the program likes.
    pub fn hold(&mut self, slot: Slot) -> Held {
        let message = self.claim(slot);
        self.held_messages += 1;
        Held { holder: self.peers[message.key.peer.index()].holders, message }
    }

    /// A held message, fit to be received or discarded now.
    pub fn redeem(&mut self, Held { mut message, holder }: Held) -> Claimed {
        self.held_messages -= 1;
        if holder != self.peers[message.key.peer.index()].holders {
            message.waiting = self.disown(message.waiting);
        }
        message
    }

    /// Cuts a message's ties to the rank that sent it.
    fn disown(&mut self, waiting: Waiting) -> Waiting {
        let payload = match self.bodies.table.try_remove(waiting.body as usize) {
            Some(Body::Former(payload)) => payload,
            Some(Body::Located(_) | Body::Early(_)) | None => None,
            Some(whole) => Some(Box::new(whole)),
        };
        Waiting { handle: NO_HANDLE, body: self.bodies.insert(Body::Former(payload)), ..waiting }
    }

    /// Ends the receive that has matched a disowned message.
    #[cold]
    pub(super) fn deliver_former(&mut self, id: OpId, payload: Option<Box<Body>>) {
        let len = self.op(id).len;
        let start = match payload.as_deref() {
            Some(Body::Staged(bytes)) => bytes.as_ptr(),
            Some(Body::Handed(block)) => block.start(),
            _ => return self.finish(id, Outcome::PeerGone),
        };
        // SAFETY: the receive has matched, and a whole payload holds `len` bytes.
        unsafe { self.op(id).store(0, std::slice::from_raw_parts(start, len)) };
        self.finish(id, Outcome::Success);
    }
}
