//! Who holds which rank of each named job. No I/O, and no clock of its own.
//!
//! Each daemon decides for its own seats, and keeps a copy of every other's. None of it is stored:
//! ranks show their tickets again after a restart. So a seat that is missing means nothing, and only
//! one that is [over](Tenure::Over) tells of a departure.
//!
//! A seat is claimed, then checked against every other daemon's, and only then held. Should a
//! partition let two hold one rank, the later wins, as a rank can never go back to an earlier peer.

use super::library::Library;
use crate::node::{Reason, Refusal};
use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use unisono_uapi::Rank;
use unisono_uapi::atlas::GatewayCards;
use unisono_uapi::cluster::{JobName, Seat, Seats, Tenure};
use unisono_uapi::control::{Card, Departure};
use unisono_uapi::named::{Application, PeerNews, Ticket};

/// A seat that is over is kept this long for the news to spread, unless this many follow it.
const OVER_KEPT_MS: u64 = 10_000;
const MOST_OVER: usize = 1024;

#[derive(Default)]
pub struct Registry {
    /// Every gateway that has been up.
    pub gateways: GatewayCards,
    own: Seats,
    /// Counts the changes of `own`.
    version: u64,
    /// The seats in `own` that are over, each with when it ended.
    over: VecDeque<(u64, JobName, Ticket)>,
    others: HashMap<SocketAddr, Seats>,
    /// The names that the seats' holders have taken.
    pub library: Arc<Library>,
}

/// What a rank has been told of each peer: its latest holder, and whether that has gone. And of the gateways.
#[derive(Default)]
pub struct Told(HashMap<Rank, (Ticket, bool)>, GatewayCards);

fn order(ticket: &Ticket) -> (u64, u64) {
    (ticket.epoch, ticket.incarnation)
}

fn is_live(seat: &Seat) -> bool {
    !matches!(seat.tenure, Tenure::Over(_))
}

impl Registry {
    pub fn own(&self) -> (u64, &Seats) {
        (self.version, &self.own)
    }

    /// Replaces what is known of another node's seats.
    pub fn learn(&mut self, node: SocketAddr, seats: Seats) {
        self.others.insert(node, seats);
        self.others.retain(|_, seats| !seats.is_empty());
    }

    pub fn has_seats_on(&self, node: SocketAddr) -> bool {
        self.others.get(&node).is_some_and(|seats| seats.values().flatten().any(is_live))
    }

    /// The other nodes on which `job` has ranks.
    pub fn nodes_of(&self, job: &JobName) -> HashSet<SocketAddr> {
        let has_ranks = |seats: &Seats| seats.get(job).is_some_and(|it| it.iter().any(is_live));
        self.others.iter().filter(|(_, seats)| has_ranks(seats)).map(|(node, _)| *node).collect()
    }

    /// For each job's number and rank, the latest process to have shown a card.
    pub fn latest_holders(&self) -> HashMap<(u64, Rank), (&JobName, Ticket, &Card)> {
        let jobs = self.others.values().chain([&self.own]).flatten();
        let seats = jobs.flat_map(|(job, seats)| seats.iter().map(move |seat| (job, seat)));
        let mut holders =
            Vec::from_iter(seats.filter_map(|(job, it)| Some((job, it.ticket, it.card.as_ref()?))));
        holders.sort_by_key(|(_, ticket, _)| order(ticket));
        holders.into_iter().map(|holder| ((holder.1.job, holder.1.rank), holder)).collect()
    }

    /// Every seat of `job`, and whether it is on this node.
    fn seats<'a>(&'a self, job: &'a JobName) -> impl Iterator<Item = (&'a Seat, bool)> {
        let nodes = self.others.values().map(|it| (it, false)).chain([(&self.own, true)]);
        nodes.flat_map(|(seats, is_own)| {
            seats.get(job).into_iter().flatten().map(move |seat| (seat, is_own))
        })
    }

    fn change<R>(&mut self, job: &JobName, change: impl FnOnce(&mut Vec<Seat>) -> R) -> R {
        self.version += 1;
        let seats = self.own.entry(job.clone()).or_default();
        let result = change(seats);
        if seats.is_empty() {
            self.own.remove(job);
        }
        result
    }

    fn edit(&mut self, job: &JobName, ticket: Ticket, edit: impl FnOnce(&mut Seat)) {
        self.change(job, |seats| seats.iter_mut().find(|seat| seat.ticket == ticket).map(edit));
    }

    fn remove(&mut self, job: &JobName, ticket: Ticket) {
        self.change(job, |seats| seats.retain(|seat| seat.ticket != ticket));
    }

    fn is_another_users(&self, JobName { name, .. }: &JobName) -> bool {
        let [first, last] = [0, u32::MAX].map(|uid| JobName { name: name.clone(), uid });
        let nodes = self.others.values().chain([&self.own]);
        nodes.flat_map(|it| it.range(&first..=&last)).flat_map(|(_, seats)| seats).any(is_live)
    }

    /// Claims a rank that is free as far as this node knows, in the job numbered `number`.
    pub fn claim(
        &mut self,
        job: &JobName,
        number: u64,
        application: &Application,
        now_ms: u64,
    ) -> Result<Ticket, Refusal> {
        let &Application { ref name, size, ref ranks, incarnation } = application;
        let refuse = |why: String| Reason::Job.because(why);
        let live = || self.seats(job).map(|(seat, _)| seat).filter(|seat| is_live(seat));
        if live().next().is_none() && self.is_another_users(job) {
            return Err(Reason::Permission
                .because(format_args!("the job {name:?} is another user's: choose another name")));
        }
        if let Some(other) = live().map(|seat| seat.ticket.size).find(|&other| other != size) {
            return Err(refuse(format!("the job {name:?} has {other} ranks, not {size}")));
        }
        let taken: HashSet<_> = live().map(|seat| seat.ticket.rank).collect();
        let Some(rank) = ranks.clone().map(Rank).find(|rank| !taken.contains(rank)) else {
            return Err(refuse(match (ranks.start, ranks.end - 1) {
                (first, last) if first < last => {
                    format!("ranks {first} to {last} of the job {name:?} are all taken")
                }
                (only, _) => format!("another process holds rank {only} of the job {name:?}"),
            }));
        };
        // The clock orders it after holders that are forgotten, and the rest is against skew.
        let later = self.seats(job).map(|(seat, _)| seat.ticket.epoch.saturating_add(1));
        let ticket =
            Ticket { job: number, size, rank, epoch: later.fold(now_ms, u64::max), incarnation };
        self.change(job, |seats| seats.push(Seat { ticket, tenure: Tenure::Claimed, card: None }));
        Ok(ticket)
    }

    /// Turns a claim into a hold, or drops it for a rival. `answers` are the seats that the other
    /// nodes had once they knew of the claim. Of two claims at once, each then sees the other.
    pub fn decide(&mut self, job: &JobName, ticket: Ticket, answers: &[Seat]) -> bool {
        let is_ahead = |seat: &Seat| match seat.tenure {
            Tenure::Claimed => order(&seat.ticket) < order(&ticket),
            Tenure::Held => true,
            Tenure::Over(_) => false,
        };
        let is_rival =
            |seat: &&Seat| seat.ticket.rank == ticket.rank || seat.ticket.size != ticket.size;
        let is_lost =
            self.seats(job).map(|(seat, _)| seat).chain(answers).filter(is_rival).any(is_ahead);
        if is_lost {
            self.remove(job, ticket);
        } else {
            self.edit(job, ticket, |seat| seat.tenure = Tenure::Held);
        }
        !is_lost
    }

    /// Takes back a rank that held its seat under an earlier daemon.
    pub fn resume(&mut self, job: &JobName, ticket: Ticket) -> Result<(), Refusal> {
        if self.seats(job).any(|(seat, is_own)| is_own && seat.ticket == ticket) {
            return Err(Reason::Replaced.because("its ticket has been used"));
        }
        self.change(job, |seats| seats.push(Seat { ticket, tenure: Tenure::Held, card: None }));
        Ok(())
    }

    pub fn show_card(&mut self, job: &JobName, ticket: Ticket, card: Card) {
        self.edit(job, ticket, |seat| seat.card = Some(card));
    }

    pub fn leave(&mut self, job: &JobName, ticket: Ticket, departure: Departure, now_ms: u64) {
        self.edit(job, ticket, |seat| seat.tenure = Tenure::Over(departure));
        self.over.push_back((now_ms, job.clone(), ticket));
        self.expire(now_ms);
    }

    /// Forgets the seats that have been over for long enough. Returns whether there were any.
    pub fn expire(&mut self, now_ms: u64) -> bool {
        let before = self.version;
        while let Some((ended, ..)) = self.over.front()
            && (self.over.len() > MOST_OVER || now_ms.abs_diff(*ended) >= OVER_KEPT_MS)
            && let Some((_, job, ticket)) = self.over.pop_front()
        {
            self.remove(&job, ticket);
        }
        self.version != before
    }

    /// What the holder of `own` has yet to hear, or that it has been replaced. A rank that
    /// `is_new` here is not introduced to those that have already gone.
    pub fn news(
        &self,
        job: &JobName,
        own: Ticket,
        Told(told, gateways): &mut Told,
        is_new: bool,
    ) -> Result<Vec<PeerNews>, Refusal> {
        let is_peer = |seat: &Seat| seat.tenure != Tenure::Claimed && seat.ticket.job == own.job;
        let mut seats: Vec<_> = self.seats(job).filter(|(seat, _)| is_peer(seat)).collect();
        seats.sort_by_key(|(seat, _)| order(&seat.ticket));
        let known: HashSet<_> = seats.iter().map(|(seat, _)| seat.ticket.incarnation).collect();
        told.retain(|_, (ticket, _)| known.contains(&ticket.incarnation));
        let mut news = Vec::new();
        if *gateways != self.gateways {
            gateways.clone_from(&self.gateways);
            news.push(PeerNews::Gateways(gateways.clone()));
        }
        for (&Seat { ticket, tenure, ref card }, is_near) in seats {
            let Ticket { rank, epoch, incarnation, .. } = ticket;
            if rank == own.rank && order(&ticket) > order(&own) {
                return Err(Reason::Replaced.because(format_args!(
                    "a later process has taken rank {rank} of the job {:?}",
                    job.name
                )));
            }
            let Some(card) = card.as_ref().filter(|_| rank != own.rank) else { continue };
            if told.get(&rank).is_none_or(|(latest, _)| order(latest) < order(&ticket)) {
                told.insert(rank, (ticket, false));
                if tenure == Tenure::Held || !is_new {
                    news.push(PeerNews::Came { rank, epoch, card: card.clone(), is_near });
                }
            }
            if let Tenure::Over(departure) = tenure
                && let Some((_, has_gone @ false)) =
                    told.get_mut(&rank).filter(|(it, _)| *it == ticket)
            {
                *has_gone = true;
                news.push(PeerNews::Went { rank, incarnation, departure });
            }
        }
        Ok(news)
    }
}

#[cfg(test)]
#[path = "registry_tests.rs"]
mod tests;
