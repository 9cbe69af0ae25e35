//! Names in a job with no agent: the lowest rank that is left serves them. No I/O, and no clock.
//!
//! A rank that takes over summons the others, and answers nothing until each has told it what it
//! holds or has gone. Nothing is sent, and nobody takes over, until a name is wanted.

use super::Table;
use std::collections::BTreeSet;
use unisono_drivers::Nanos;
use unisono_uapi::Rank;
use unisono_uapi::names::{AmongRanks, FromService, Request, ToService};

/// The service, in the rank that has it.
#[derive(Debug)]
pub struct Steward {
    table: Table,
    /// The ranks that have yet to say what they hold.
    unheard: BTreeSet<Rank>,
    deferred: Vec<(Rank, ToService)>,
    summonses: Vec<Rank>,
}

impl Steward {
    /// Begins to serve in rank `own`, as all lower ranks have gone.
    pub fn new(own: Rank, size: u32) -> Self {
        let unheard: BTreeSet<_> = (own.0..size).map(Rank).filter(|_| own != Rank(0)).collect();
        let summonses = unheard.iter().copied().collect();
        Self { table: Table::default(), unheard, deferred: Vec::new(), summonses }
    }

    pub fn hear(&mut self, rank: Rank, message: ToService, now: Nanos) {
        if self.unheard.is_empty() || matches!(message, ToService::Restore(_)) {
            self.table.hear(rank, message, now);
        } else {
            self.deferred.push((rank, message));
        }
    }

    /// `rank` has said all that it holds.
    pub fn note_restored(&mut self, rank: Rank, now: Nanos) {
        if self.unheard.remove(&rank) && self.unheard.is_empty() {
            // Watchers first, so that no join is answered behind their backs.
            let is_about_watching = |message: &ToService| {
                matches!(message, ToService::Ask(_, Request::Watch(_) | Request::Unwatch(_)))
            };
            self.deferred.sort_by_key(|(_, message)| !is_about_watching(message));
            self.deferred.drain(..).for_each(|(rank, message)| self.table.hear(rank, message, now));
        }
    }

    pub fn forget(&mut self, rank: Rank, now: Nanos) {
        self.deferred.retain(|(asker, _)| *asker != rank);
        self.table.forget(rank, now);
        self.note_restored(rank, now);
    }

    /// The ranks whose loss it must learn of.
    pub fn awaited(&self) -> Vec<Rank> {
        self.table.clients().chain(self.unheard.iter().copied()).collect()
    }

    /// What is to be sent by `now`, and to whom, in order.
    pub fn take_mail(&mut self, now: Nanos) -> Vec<(Rank, AmongRanks)> {
        self.table.tick(now);
        let summonses = self.summonses.drain(..).map(|rank| (rank, AmongRanks::Summons));
        let down = |(rank, news): (_, FromService)| (rank, AmongRanks::Down(news));
        summonses.chain(self.table.take_mail().into_iter().map(down)).collect()
    }
}
