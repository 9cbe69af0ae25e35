//! The protocol's part in a checkpoint: bringing every message in flight to rest in its receiver's
//! queue, showing what lies there, and putting that back in a later process.
//!
//! A rank sends a marker after its messages to each peer. A peer's envelopes are taken in order,
//! so once the marker is answered, all before it are queued there.

use super::op::{Mode, Op, OpId, Region, State};
use super::waiting::{Body, Waiting};
use super::{Core, Engine};
use crate::matching::{Key, Slot};
use crate::{Label, Result};
use unisono_drivers::Transport;
use unisono_uapi::frame::{Kind, NO_HANDLE};
use unisono_uapi::{Context, Rank};

fn is_programs(context: Context) -> bool {
    context < Context::FIRST_RESERVED
}

/// For each peer, its sequence number when nothing to it was in flight.
pub type Marks = Vec<u32>;

impl<T: Transport> Engine<T> {
    /// Starts a marker to each peer that has been sent anything since `marks`, and adds it to `sends`.
    pub fn send_markers(&mut self, marks: &Marks, sends: &mut Vec<OpId>) -> Result<()> {
        for rank in (0..self.core.size).map(Rank) {
            let peer = &self.core.peers[rank.index()];
            if peer.outbox.is_empty()
                && peer.next_out == marks.get(rank.index()).map_or(0, |it| *it)
            {
                continue;
            }
            let key = Key::new(rank, Label::new(Context::CHECKPOINTS, 0));
            self.check_send(key)?;
            // SAFETY: the region is empty.
            sends.push(unsafe { self.start_send(key, Region::of::<u8>(&[]), Mode::Synchronous) });
        }
        Ok(())
    }
}

impl Core {
    pub fn marks(&self) -> Marks {
        self.peers.iter().map(|peer| peer.next_out).collect()
    }

    /// Answers the markers and fetches the program's messages, among those that have come since the
    /// count of arrivals was `seen`, or among all. It goes on past a message that finds no room.
    pub fn take_in_arrivals(&mut self, seen: &mut Option<u64>) -> Result<()> {
        let before = seen.replace(self.interests.arrivals);
        let count = before.map_or(usize::MAX, |before| (self.interests.arrivals - before) as usize);
        let slots: Vec<_> = self.unexpected.newest_first().take(count).collect();
        let mut outcome = Ok(());
        for slot in slots.into_iter().rev() {
            match self.unexpected.get(slot).0.context {
                Context::CHECKPOINTS => {
                    let marker = self.claim(slot);
                    self.drop_message(marker, Kind::Received);
                }
                context if is_programs(context) => {
                    outcome = outcome.and(self.ripen(slot).map(drop))
                }
                _ => {}
            }
        }
        outcome
    }

    pub fn is_fetching(&self) -> bool {
        !self.fetches.is_empty()
    }

    /// Whether the program has a receive or a matched message that it has yet to collect.
    pub fn has_open_receive(&self) -> bool {
        let context = |op: &Op| match op.state {
            State::Posted(slot) => self.posted.pattern(slot).filter().context,
            _ => op.key.context,
        };
        let is_open = |op: &Op| op.mode.is_none() && !op.is_orphan && is_programs(context(op));
        self.held_messages > 0 || self.ops.iter().any(|(_, op)| is_open(op))
    }

    /// The sender of a post that waits in one of this rank's mailboxes.
    pub fn unread_mail(&self) -> Option<Rank> {
        let mut keys = self.unexpected.newest_first().map(|slot| self.unexpected.get(slot).0);
        keys.find(|key| key.context == Context::MAILBOXES).map(|key| key.peer)
    }

    /// The program's messages that are queued whole, oldest first.
    pub fn queued_messages(&self) -> Vec<(Key, &[u8])> {
        let mut messages: Vec<_> =
            self.unexpected.newest_first().filter_map(|slot| self.whole_at(slot)).collect();
        messages.reverse();
        messages
    }

    fn whole_at(&self, slot: Slot) -> Option<(Key, &[u8])> {
        let (key, Waiting { len, body, .. }) = self.unexpected.get(slot);
        // A spawned rank is gone after a restart, and its messages with it.
        let is_saved = is_programs(key.context) && key.peer.0 < self.size;
        let body = match self.bodies.table.get(body as usize).filter(|_| is_saved)? {
            Body::Former(payload) => payload.as_deref()?,
            body => body,
        };
        match body {
            Body::Staged(bytes) => Some((key, &bytes[..len])),
            Body::Handed(block) => {
                // SAFETY: the block is ours while the message is queued, and holds it.
                Some((key, unsafe { std::slice::from_raw_parts(block.start(), len) }))
            }
            _ => None,
        }
    }

    /// Queues a message from a checkpoint. Its sender is owed nothing for it.
    pub fn requeue(&mut self, key: Key, payload: &[u8]) {
        let body = self.bodies.stage(payload.len(), payload);
        let slot = &mut self.bodies.table[body as usize];
        *slot = Body::Former(Some(std::mem::replace(slot, Body::Former(None)).into()));
        self.unexpected.push(key, Waiting { len: payload.len(), handle: NO_HANDLE, body });
        self.interests.on_arrival(key);
    }
}
