//! Starting a send.

use super::layout::LayoutRef;
use super::op::{Mode, Op, OpId, Region, State, copy};
use super::outbound::put_header;
use super::peer::Outgoing;
use super::{Core, Engine};
use crate::matching::Key;
use crate::{Error, Result};
use unisono_drivers::shm::Block;
use unisono_drivers::{Flush, Transport};
use unisono_uapi::frame::{Envelope, Kind, Lead, NO_HANDLE, PAYLOAD_OFFSET, credit_for};
use unisono_uapi::{Context, Tag};

impl<T: Transport> Engine<T> {
    /// The short path: sends `payload` as one frame, if that is possible at once.
    #[inline(always)]
    pub fn try_send_short(&mut self, key: Key, payload: &[u8]) -> bool {
        if key.peer == self.core.rank && self.core.try_send_to_self(key.context, key.tag, payload) {
            return true;
        }
        self.try_send_in_place(
            key,
            payload.len(),
            #[inline(always)]
            |room| copy(room, payload),
        )
    }

    /// The same, with `fill` writing the payload into the transport's own buffer.
    #[inline(always)]
    pub fn try_send_in_place(
        &mut self,
        key: Key,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let is_clear = self
            .core
            .peers
            .get(key.peer.index())
            .is_some_and(|peer| len <= peer.short_limit && peer.is_clear_for(len));
        let is_sent = is_clear && self.emit_short(key, len, fill);
        if is_sent {
            self.core.peers[key.peer.index()].bytes_sent += len as u64;
            self.after_send();
        }
        is_sent
    }

    #[inline(always)]
    pub(super) fn emit_short(
        &mut self,
        key: Key,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let peer = &mut self.core.peers[key.peer.index()];
        let (lead, Key { context, tag, .. }) = (Lead::new(Kind::Short, peer.next_out), key);
        let sent = self.transport.send(
            key.peer,
            PAYLOAD_OFFSET + len,
            #[inline(always)]
            move |frame| fill(put_header(frame, Envelope::new(lead, context, tag))),
        );
        if sent.is_ok() {
            peer.next_out = peer.next_out.wrapping_add(1);
            peer.credit -= i64::from(credit_for(len));
        }
        sent.is_ok()
    }

    #[inline(always)]
    fn after_send(&mut self) {
        self.transport.flush(Flush::UnlessBurst);
        if self.transport.wants_poll() {
            self.progress(Flush::UnlessBurst);
        }
    }

    /// Why no further send to `key.peer` may start, if so.
    pub fn check_send(&mut self, key: Key) -> Result<()> {
        self.core.check_rank(key.peer)?;
        let is_at_limit = |engine: &Self| {
            let peer = &engine.core.peers[key.peer.index()];
            peer.open_sends >= peer.max_unmatched
        };
        if is_at_limit(self) {
            self.attend();
            self.progress(Flush::All);
        }
        let peer = &self.core.peers[key.peer.index()];
        match peer.gone {
            Some(_) => Err(self.core.gone_error(key.peer)),
            None if is_at_limit(self) => {
                Err(Error::TooManyUnmatched { rank: key.peer, limit: peer.max_unmatched })
            }
            None => Ok(()),
        }
    }

    /// Starts a send that has passed [`check_send`](Self::check_send).
    ///
    /// # Safety
    /// `region` must stay valid and unchanged until the operation is done or withdrawn.
    pub unsafe fn start_send(&mut self, key: Key, region: Region, mode: Mode) -> OpId {
        self.enqueue(Op::new(State::Queued, key, region, Some(mode)))
    }

    /// Checks and starts a send that may have a layout. Returns `None` if it has already left.
    ///
    /// # Safety
    /// As for [`start_send`](Self::start_send), and the layout must live as long.
    #[inline(never)]
    pub unsafe fn start_laid_out_send(
        &mut self,
        key: Key,
        region: Region,
        layout: LayoutRef,
        mode: Mode,
    ) -> Result<Option<OpId>> {
        let op = Op { layout, ..Op::new(State::Queued, key, region, Some(mode)) };
        // SAFETY: the caller's promise.
        let load = unsafe { op.loader(0) };
        if layout.is_some()
            && mode != Mode::Synchronous
            && self.try_send_in_place(key, op.len, load)
        {
            return Ok(None);
        }
        self.check_send(key).map(|()| Some(self.enqueue(op)))
    }

    /// The short path of a hand-over. Gives the block back if it cannot leave at once.
    #[inline]
    pub fn try_handover(&mut self, key: Key, block: Block, len: usize) -> Result<(), Block> {
        let is_clear =
            self.core.peers.get(key.peer.index()).is_some_and(|peer| peer.is_clear_for(len));
        if is_clear && self.transport.shares_memory(key.peer) {
            self.emit_handover(key, block, len, NO_HANDLE)?;
            self.core.peers[key.peer.index()].bytes_sent += len as u64;
            Ok(())
        } else {
            Err(block)
        }
    }

    /// Starts to hand over the first `len` bytes of `block`, after [`check_send`](Self::check_send).
    pub fn start_handover(&mut self, key: Key, block: Block, len: usize) -> OpId {
        let region = Region { start: block.start(), len, unit: 1 };
        self.core.blocks.insert(self.core.ops.vacant_key() as OpId, block);
        self.enqueue(Op {
            is_handover: true,
            ..Op::new(State::Queued, key, region, Some(Mode::Blocking))
        })
    }

    fn enqueue(&mut self, op: Op) -> OpId {
        let (rank, len) = (op.key.peer, op.len);
        let id = self.core.ops.insert(op) as OpId;
        let peer = self.core.busy_peer(rank);
        peer.open_sends += 1;
        peer.bytes_sent += len as u64;
        peer.outbox.push_back(Outgoing::Send(id));
        if peer.credit < credit_for(len).into() {
            // Returned credit may be lying unread.
            self.take_frames(Some(rank), |_| false);
        }
        self.pump(Flush::UnlessBurst);
        self.after_send();
        id
    }
}

impl Core {
    /// Takes in a short message from this rank with no frame, unless an earlier one is on its way.
    /// A key would be passed through memory, and copying it from there stalls.
    #[inline(never)]
    fn try_send_to_self(&mut self, context: Context, tag: Tag, payload: &[u8]) -> bool {
        let key = Key { tag, context, peer: self.rank };
        let (own, len) = (&mut self.peers[key.peer.index()], payload.len());
        if own.next_in != own.next_out || len > own.short_limit || !own.is_clear_for(len) {
            return false;
        }
        own.credit -= i64::from(credit_for(len));
        own.bytes_sent += len as u64;
        self.accept_short(key, payload).expect("this rank keeps to its own limits");
        true
    }
}
