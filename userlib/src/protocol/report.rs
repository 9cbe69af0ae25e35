//! What the protocol can tell `unisono status`.

use super::Core;
use super::op::{Op, State};
use crate::Filter;
use crate::matching::Pattern;
use unisono_uapi::Rank;
use unisono_uapi::status::{Operation, Stage};

fn unmatched(pattern: Pattern) -> Operation {
    let Filter { context, tag } = pattern.filter();
    Operation { stage: Stage::ReceiveUnmatched, peer: pattern.source(), context, tag, bytes: None }
}

impl Core {
    /// The unfinished operations, starting with the blocking receive if the caller `is_waiting`.
    pub fn operations(&self, is_waiting: bool) -> impl Iterator<Item = Operation> {
        let blocking = self.awaited.filter(|_| is_waiting).map(unmatched);
        blocking.into_iter().chain(self.ops.iter().filter_map(|(_, op)| self.describe(op)))
    }

    fn describe(&self, op: &Op) -> Option<Operation> {
        let stage = match op.state {
            State::Done(_) => return None,
            State::Returning(_) if op.mode.is_some() => Stage::Sending,
            State::Returning(_) => Stage::Receiving,
            State::Posted(slot) => return Some(unmatched(self.posted.pattern(slot))),
            State::Queued => Stage::SendQueued,
            State::Offered | State::Retracting | State::Withdrawn => Stage::SendUnmatched,
            State::Pushing | State::Streaming(_) => Stage::Sending,
            State::Assembling | State::Pulling | State::Granted | State::Fetching(_) => {
                Stage::Receiving
            }
        };
        let (key, bytes) = (op.key, Some(op.len as u64));
        Some(Operation {
            stage,
            peer: Some(key.peer),
            context: key.context,
            tag: Some(key.tag),
            bytes,
        })
    }

    /// Every other rank, starting with those that this one has talked to.
    pub fn peers_by_interest(&self) -> impl Iterator<Item = Rank> {
        let those = move |has_talked: bool| {
            self.all_ranks().map(|rank| (rank, &self.peers[rank.index()])).filter_map(
                move |(rank, peer)| {
                    let is_silent = peer.next_in == 0 && peer.next_out == 0 && peer.open_sends == 0;
                    (rank != self.rank && is_silent != has_talked).then_some(rank)
                },
            )
        };
        those(true).chain(those(false))
    }

    /// Whether any operation has been started and not collected.
    #[inline]
    pub fn has_operations(&self) -> bool {
        !self.ops.is_empty() || self.has_group_work
    }
}
