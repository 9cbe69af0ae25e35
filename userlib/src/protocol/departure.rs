//! What a peer that has gone leaves behind, and that nobody would otherwise remove.

use super::Core;
use super::early::Early;
use super::op::Outcome;
use super::waiting::{Body, Claimed};
use foldhash::HashSet;
use unisono_uapi::{Context, Rank};

impl Core {
    /// `rank` has gone, and all operations with it have ended.
    #[cold]
    pub(super) fn clear_up_after(&mut self, rank: Rank) {
        self.cut_mail_at_first_loss(rank);
        // One of a job's first ranks that has closed may have named a board that is yet to be
        // joined. There are only so many of those, where others come and go without end.
        if self.is_open || rank.0 >= self.size || self.peers[rank.index()].has_failed {
            self.heap.forget(rank);
        }
    }

    /// A short letter can be whole while a long one before it never will be. A mailbox passes over
    /// that one in silence, so all after it must go too, or its reader would see a gap.
    fn cut_mail_at_first_loss(&mut self, rank: Rank) {
        let mut torn = HashSet::default();
        let mut next = self.unexpected.first();
        while let Some(slot) = next {
            next = self.unexpected.find_after(slot, |key| key.peer == rank);
            let (key, waiting) = self.unexpected.get(slot);
            let is_mail = key.peer == rank && key.context == Context::MAILBOXES;
            if is_mail && (torn.contains(&key.tag) || self.is_lost(&Claimed { key, waiting })) {
                torn.insert(key.tag);
                let message = self.claim(slot);
                self.discard(message);
            }
        }
    }

    /// Whether a message from a peer that has gone was meant to arrive, and cannot.
    fn is_lost(&self, message: &Claimed) -> bool {
        match self.bodies.table.get(message.waiting.body as usize) {
            Some(Body::Staged(_)) => self.partly_filled(message).is_some(),
            Some(Body::Handed(_) | Body::Former(Some(_))) => false,
            Some(Body::Early(Early::Failed(Outcome::Withdrawn))) => false,
            _ => true,
        }
    }
}
