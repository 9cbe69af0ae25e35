//! Every way that an operation ends short of success: cancellation, a deadline, a lost peer, closing.

use super::op::{Mode, OpId, Outcome, Region, State};
use super::peer::{Outgoing, Target};
use super::{Claimed, Core, Engine};
use crate::matching::Pattern;
use crate::{Error, Gone, Source};
use unisono_drivers::Transport;
use unisono_uapi::{Context, Rank};

/// How far an endpoint has come in closing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    No,
    /// It is finishing its group operations.
    ButForGroups,
    Wholly,
}

impl Closing {
    #[inline]
    pub(super) fn refuses(self, context: Context) -> bool {
        self == Self::Wholly || self == Self::ButForGroups && context != Context::GROUPS
    }
}

impl<T: Transport> Engine<T> {
    /// Takes in what `rank` sent before it left, and fails what still depends on it.
    pub fn peer_left(&mut self, rank: Rank, cause: Gone) {
        if rank != self.core.rank && rank.index() < self.core.peers.len() {
            self.transport.forget(rank, &mut self.core);
            self.core.peer_gone(rank, cause);
        }
    }

    /// Whether nothing sent would be lost if the process ended, apart from unmatched offers.
    pub fn is_flushed(&self) -> bool {
        !self.core.has_messages_due()
            && !self.core.switchboard.has_mail()
            && self.core.segments.is_flushed()
            && self.transport.is_settled()
    }

    /// Whether a closing endpoint has nothing left to wait for.
    pub fn is_drained(&self) -> bool {
        self.core.ops.len() == self.core.idle_fetches() && self.is_flushed()
    }
}

impl Core {
    /// Cancels an operation if it is still unmatched. A send learns that from its receiver.
    pub fn cancel(&mut self, id: OpId) {
        let op = self.op(id);
        let key = op.key;
        match op.state {
            State::Posted(_) => self.fail_posted(id, key.peer, Outcome::Cancelled),
            State::Queued => {
                let outbox = &mut self.peers[key.peer.index()].outbox;
                let mut from_both_ends = (0..outbox.len()).flat_map(|i| [i, outbox.len() - 1 - i]);
                if let Some(at) =
                    from_both_ends.find(|&at| matches!(outbox[at], Outgoing::Send(it) if it == id))
                {
                    outbox.remove(at);
                }
                self.finish(id, Outcome::Cancelled);
            }
            State::Offered => {
                op.state = State::Retracting;
                self.busy_peer(key.peer).outbox.push_back(Outgoing::Retract(key, id));
            }
            // The retraction queues behind the last piece, when the send has become an offer.
            State::Pushing if op.mode == Some(Mode::Synchronous) => {
                self.busy_peer(key.peer).outbox.push_back(Outgoing::Retract(key, id));
            }
            _ => {}
        }
    }

    /// Lets an operation run on uncollected, keeping `buffer` until it is done.
    fn orphan(&mut self, id: OpId, buffer: Option<Box<dyn Send>>) {
        if self.is_done(id) {
            return self.release_orphan(id);
        }
        self.op(id).is_orphan = true;
        self.orphans.extend(buffer.map(|buffer| (id, buffer)));
    }

    /// For a dropped request: a send goes on, and a receive is cancelled if it can be.
    pub fn abandon(&mut self, id: OpId, buffer: Box<dyn Send>) {
        if self.op(id).mode.is_none() {
            self.cancel(id);
        }
        self.orphan(id, Some(buffer));
    }

    /// Frees the caller's buffer from a withdrawable send without waiting for the peer. Returns
    /// whether the message will be delivered, which it is once its payload has begun to leave.
    pub fn withdraw(&mut self, id: OpId) -> bool {
        let op = self.op(id);
        if !matches!(op.state, State::Pushing | State::Streaming(_)) {
            self.cancel(id);
            if !self.is_done(id) {
                self.op(id).state = State::Withdrawn;
            }
            self.orphan(id, None);
            return false;
        }
        // SAFETY: `start_send`'s contract.
        let copy = unsafe { op.region.get(0, op.len) }.to_vec();
        op.region = Region::of(&copy);
        self.orphan(id, Some(Box::new(copy)));
        true
    }

    fn fail_posted(&mut self, id: OpId, culprit: Rank, outcome: Outcome) {
        let op = self.op(id);
        op.key.peer = culprit;
        if let State::Posted(slot) = op.state {
            self.posted.remove(slot);
        }
        self.finish(id, outcome);
    }

    /// The gone peer that a wait for `pattern` should end with. A failure ends the wildcard
    /// waits of the moment, or else the next one, as any of them might have been for that peer.
    #[inline]
    fn culprit(&mut self, pattern: Pattern) -> Option<Rank> {
        match pattern.source() {
            Some(rank) => self.peers[rank.index()].gone.is_some().then_some(rank),
            None => self.untold_failure.take(),
        }
    }

    /// Whether a wait for a message from `source` would end with a gone peer.
    pub fn is_doomed(&self, Source(source): Source) -> bool {
        source.map_or(self.untold_failure.is_some(), |rank| {
            self.peers.get(rank.index()).is_none_or(|peer| peer.gone.is_some())
        })
    }

    #[inline]
    pub(super) fn fail_if_doomed(&mut self, id: OpId, pattern: Pattern) {
        if let Some(rank) = self.culprit(pattern) {
            self.fail_posted(id, rank, Outcome::PeerGone);
        }
    }

    /// Why a wait for `pattern`, which nothing queued matches, cannot succeed. `is_final` says
    /// that nothing is moving and that the caller will not stop waiting.
    pub fn doom(&mut self, pattern: Pattern, is_final: bool) -> Option<Error> {
        self.awaited = Some(pattern);
        let gone = self.culprit(pattern).map(|rank| self.gone_error(rank));
        gone.or((is_final && self.only_self_can_send(pattern)).then_some(Error::Deadlock))
    }

    /// Whether every other rank has left for good, and this one has sent itself all.
    pub fn is_alone(&self) -> bool {
        self.only_self_can_send(Pattern::new(Source(None), crate::Any.into()))
    }

    pub(crate) fn only_self_can_send(&self, pattern: Pattern) -> bool {
        let is_alone = self.others_alive == 0
            && (!self.is_open || self.size == 1)
            && self.peers.iter().all(|peer| peer.in_doubt_until.is_none());
        !self.peers[self.rank.index()].is_busy
            && pattern.source().map_or(is_alone, |rank| rank == self.rank)
    }

    /// Whether only a further call by this rank could end the operation, given that nothing moves.
    pub fn is_deadlocked(&self, id: OpId) -> bool {
        let op = &self.ops[id as usize];
        match op.state {
            State::Posted(slot) => self.only_self_can_send(self.posted.pattern(slot)),
            State::Offered => op.key.peer == self.rank && !self.peers[self.rank.index()].is_busy,
            _ => false,
        }
    }

    /// Ends a deadlocked operation.
    pub fn break_deadlock(&mut self, id: OpId) {
        let (key, state) = (self.op(id).key, self.op(id).state);
        if state == State::Offered {
            // A matched probe may hold the message, and must still find the buffer.
            let Some(slot) = self.unexpected.find_where(key, |waiting| waiting.handle == id) else {
                return;
            };
            let mut message = self.claim(slot);
            message.waiting.handle = unisono_uapi::frame::NO_HANDLE;
            self.peers[self.rank.index()].open_offers -= 1;
            self.discard(message);
        }
        self.fail_posted(id, self.rank, Outcome::Deadlock);
    }

    /// Cuts off a peer that broke the protocol.
    #[cold]
    pub(super) fn broken(&mut self, rank: Rank, fault: &str) {
        self.to_forget.push(rank);
        self.peer_gone(rank, Gone::Broken(fault.into()));
    }

    pub(super) fn peer_gone(&mut self, rank: Rank, cause: Gone) {
        self.interests.upheavals += 1;
        let is_rank = self.is_rank(rank);
        let peer = &mut self.peers[rank.index()];
        let is_new_failure =
            is_rank && matches!(cause, Gone::Died | Gone::Broken(_)) && !peer.has_failed;
        peer.has_failed |= is_new_failure;
        self.others_alive -= usize::from(is_rank && peer.gone.is_none() && rank != self.rank);
        if matches!(peer.gone, None | Some(Gone::Disconnected)) {
            let is_unexplained = is_rank && matches!(cause, Gone::Disconnected);
            peer.in_doubt_until = is_unexplained.then_some(0);
            self.switchboard.lose(rank, (&cause).into());
            (peer.gone, self.has_group_work) = (Some(cause), true);
        }
        (peer.credit, peer.is_orderly) = (-1, false);
        (peer.outbox, peer.replies, peer.streams, peer.early) = Default::default();
        // A half-staged message keeps its assembly, which marks it as incomplete.
        peer.assembly.take_if(|assembly| matches!(assembly.target, Target::Op(_)));
        self.pulls.retain(|pull| self.ops[pull.id as usize].key.peer != rank);
        let mut is_told = !is_new_failure;
        let mut depends_on_it = |op: &super::op::Op| match op.state {
            State::Done(_) => false,
            State::Posted(slot) => match self.posted.pattern(slot).source() {
                Some(source) => source == rank,
                None => {
                    is_told = true;
                    is_new_failure
                }
            },
            _ => op.key.peer == rank,
        };
        let doomed: Vec<_> =
            self.ops.iter().filter(|(_, op)| depends_on_it(op)).map(|(id, _)| id).collect();
        for id in doomed {
            self.fail_posted(id as OpId, rank, Outcome::PeerGone);
        }
        if !is_told {
            self.untold_failure.get_or_insert(rank);
        }
        self.lose_segment_peer(rank, is_new_failure);
        self.clear_up_after(rank);
    }

    /// Stops receiving. Refusing what waits keeps two closing ranks from waiting for each other.
    pub fn begin_close(&mut self, closing: Closing) {
        self.closing = closing;
        let context = |op: &super::op::Op| match op.state {
            State::Posted(slot) => self.posted.pattern(slot).filter().context,
            _ => op.key.context,
        };
        let ops = self.ops.iter().filter(|(_, op)| !op.is_orphan && closing.refuses(context(op)));
        let ids: Vec<_> = ops.map(|(id, _)| id as OpId).collect();
        for id in ids {
            self.abandon(id, Box::new(()));
        }
        let mut queued = std::mem::take(&mut self.unexpected);
        while let Some((key, waiting)) = queued.first().map(|slot| queued.remove(slot)) {
            match closing.refuses(key.context) {
                true => self.discard(Claimed { key, waiting }),
                false => self.unexpected.push(key, waiting),
            }
        }
    }
}
