//! Spawned ranks, which are numbered after the job's first ranks and its modules.

use super::Core;
use super::peer::Peer;
use crate::Gone;
use unisono_uapi::{MOST_MODULES, Rank};

impl Peer {
    /// A number that no process has had yet.
    pub(super) fn vacant() -> Self {
        Self { credit: -1, gone: Some(Gone::Disconnected), ..Self::default() }
    }
}

impl Core {
    #[inline]
    pub(super) fn is_module(&self, peer: Rank) -> bool {
        peer.0.wrapping_sub(self.size) < MOST_MODULES
    }

    #[inline]
    pub(super) fn is_rank(&self, peer: Rank) -> bool {
        peer.0 < self.size || peer.index() < self.peers.len() && !self.is_module(peer)
    }

    /// Whether this rank was spawned.
    pub(crate) fn is_guest(&self) -> bool {
        self.rank.0 >= self.size + MOST_MODULES
    }

    /// The job's first ranks, and those spawned since.
    pub(crate) fn all_ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.size).chain(self.size + MOST_MODULES..self.peers.len() as u32).map(Rank)
    }

    /// Makes room for a spawned rank. Returns false if it can be none, or has been met.
    pub(crate) fn expect_guest(&mut self, rank: Rank) -> bool {
        let is_possible = (self.size + MOST_MODULES..unisono_uapi::MAX_RANKS).contains(&rank.0);
        if is_possible && rank.index() >= self.peers.len() {
            self.peers.resize_with(rank.index() + 1, Peer::vacant);
        }
        is_possible && self.peers[rank.index()].holders == 0
    }

    /// The bytes of the messages sent to each other rank, if there were any.
    pub(crate) fn traffic(&self) -> Vec<(Rank, u64)> {
        let sent = self.all_ranks().map(|rank| (rank, self.peers[rank.index()].bytes_sent));
        sent.filter(|&(rank, bytes)| rank != self.rank && bytes > 0).collect()
    }
}
