//! Rendezvous over RDMA, where the device reaches the program's buffers by itself.
//!
//! An operation whose buffer is on loan to the device cannot end, however it fares, until the
//! transport has returned the loan. The loan's number is the operation's.

use super::bulk::Pull;
use super::op::{OpId, Outcome, State};
use super::{Core, Engine};
use std::task::Poll;
use unisono_drivers::{Lent, Transport};
use unisono_uapi::frame::{Kind, Location};

impl<T: Transport> Engine<T> {
    /// Opens a send's buffer to its receiver, if the transport can.
    pub(super) fn expose(&mut self, id: OpId) -> Option<Poll<Location>> {
        let peer = self.core.chooser.may_show().then(|| self.core.op(id).key.peer)?;
        // SAFETY: `start_send`'s contract, and the operation outlasts the loan.
        let exposure = unsafe { self.transport.expose(peer, id, self.core.lent(id)) };
        self.core.op(id).is_lent |= exposure.is_some();
        exposure
    }

    /// Has the device read a matched message, or else asks its sender for it.
    pub(super) fn fetch(&mut self, Pull { id, handle, location, .. }: Pull) {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let peer = core.op(id).key.peer;
        // SAFETY: `start_receive`'s contract, and the operation outlasts the loan.
        if core.chooser.may_show() && unsafe { transport.fetch(peer, id, location, core.lent(id)) }
        {
            let op = core.op(id);
            (op.state, op.is_lent) = (State::Fetching(handle), true);
        } else {
            core.grant(id, handle);
        }
    }

    /// Asks for the buffers of the operations that would otherwise have ended.
    #[cold]
    pub(super) fn recall_loans(&mut self) {
        for id in self.core.recalls.drain(..) {
            // The loan may have ended by itself, and its number be another's.
            if matches!(
                self.core.ops.get(id as usize).map(|op| op.state),
                Some(State::Returning(_))
            ) {
                self.transport.recall(id);
            }
        }
    }
}

impl Core {
    fn lent(&self, id: OpId) -> Lent<'_> {
        let op = &self.ops[id as usize];
        let segment = self.heap.locate(op.region.start.addr(), op.len).map(|(segment, _)| segment);
        Lent { start: op.region.start, len: op.len, segment }
    }

    /// Ends an operation once its loan is back. The first outcome stands.
    #[cold]
    pub(super) fn finish_later(&mut self, id: OpId, outcome: Outcome) {
        let op = self.op(id);
        if !matches!(op.state, State::Returning(_)) {
            op.state = State::Returning(outcome);
            let peer = op.key.peer;
            self.recalls.push(id);
            // That brings on a pump, with no further test on the short path.
            self.busy_peer(peer);
        }
    }

    pub(super) fn on_returned(&mut self, id: OpId, is_fetched: bool) {
        let op = self.op(id);
        op.is_lent = false;
        match (op.state, op.key.peer) {
            (State::Returning(outcome), _) => self.finish(id, outcome),
            (State::Fetching(handle), peer) if is_fetched => {
                self.answer(peer, Kind::Received, handle, 0);
                self.finish(id, Outcome::Success);
            }
            (State::Fetching(handle), _) => self.grant(id, handle),
            _ => {}
        }
    }
}
