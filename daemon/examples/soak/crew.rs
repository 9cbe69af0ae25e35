//! A crew: ranks that go through epochs of seeded work together, and survive the loss of some.
//!
//! Rank 0 announces each epoch's members. They exchange messages and mail, passing over whoever has
//! gone. Then they run group operations until one fails, and shrink the group to agree on who is left.

use crate::payload::rng_of;
use crate::witness::{self, Note};
use crate::{Job, Part, Sabotage, groups, mail, messages};
use fastrand::Rng;
use std::time::{Duration, Instant};
use unisono::{Any, Endpoint, Error, Presence, Rank, Result};

const LEADER: Rank = Rank(0);
/// Tags in context 0. Each round has a context of its own, from 1.
const HELLO: u64 = 0;
const ROSTER: u64 = 1;
pub const NEVER_SENT: u64 = 2;
const ROUNDS: u32 = 8;
/// Longer than the conductor's patience.
pub const FOREVER: Duration = Duration::from_secs(24 * 3600);

/// One epoch, as all its members know it.
#[derive(Debug)]
pub struct Epoch {
    pub number: u64,
    job: Job,
    seed: u64,
    pub members: Vec<Rank>,
    /// The process of each rank of the job, or 0 for one that is no member.
    pids: Vec<u32>,
}

impl Epoch {
    /// The same numbers on every member.
    pub fn rng(&self, key: impl std::hash::Hash) -> Rng {
        rng_of((self.seed, self.number, key))
    }

    pub fn others(&self, endpoint: &Endpoint) -> Vec<Rank> {
        self.members.iter().copied().filter(|&rank| rank != endpoint.rank()).collect()
    }

    /// Leaves it to the conductor whether `peer` had a reason to fail.
    pub fn excuse<T>(&self, peer: Rank, outcome: Result<T>) -> Option<T> {
        let blame = |error: &Error| {
            // An exile that went on could shrink the crew to one without a lasting rank.
            if !self.job.is_mortal(peer.0) {
                witness::give_up(error);
            }
            let names_peer = matches!(error, Error::PeerGone { rank, .. } if *rank == peer);
            let suspects = names_peer.then_some(self.pids[peer.index()]);
            witness::tell(Note::Blame(
                suspects.into_iter().collect(),
                format!("with rank {peer}: {error}"),
            ));
        };
        outcome.inspect_err(blame).ok()
    }

    /// Whether `peer` is still there. Its absence needs an excuse.
    pub fn is_there(&self, endpoint: &Endpoint, peer: Rank) -> bool {
        endpoint.presence(peer).is_ok_and(|it| it != Presence::Gone)
            || self.excuse(peer, endpoint.probe(peer, NEVER_SENT)).is_some()
    }

    /// Runs the epoch, and returns the ranks lost and the operations completed.
    fn run(&self, endpoint: &mut Endpoint) -> Result<(Vec<Rank>, u64)> {
        for round in 1..=ROUNDS {
            match self.rng(round).u8(..8) {
                0..4 => messages::in_pairs(endpoint, self, round),
                4..6 => messages::all_to_all(endpoint, self, round)?,
                6 => messages::from_threads(endpoint, self, round),
                _ => mail::exchange(endpoint, self, round)?,
            }
        }
        let world = endpoint.world();
        if self.job == Job::Launched {
            groups::exercise(&world, &mut self.rng("world"))?;
        }
        let group = world.subset(self.number, &self.members)?;
        if let Err(error) = groups::exercise(&group, &mut self.rng("group")) {
            witness::tell(Note::Blame(self.pids.clone(), format!("in a group: {error}")));
        }
        self.others(endpoint).into_iter().for_each(|peer| _ = self.is_there(endpoint, peer));
        let shrunk = group.shrink()?;
        for &rank in &shrunk.lost {
            assert!(self.excuse(rank, endpoint.probe(rank, NEVER_SENT)).is_none());
            // Dropping a claimed message discards it.
            for round in 1..=ROUNDS {
                while let Ok(Some(_)) = endpoint.try_mprobe(rank, Any.within(round)) {}
            }
        }
        Ok((shrunk.lost, shrunk.completed))
    }
}

/// Takes in the ranks that have said hello. At first it waits for all.
fn admit(endpoint: &Endpoint, pids: &mut [u32], is_first: bool) -> Result<()> {
    for (rank, pid) in endpoint.ranks().zip(pids).filter(|(_, pid)| **pid == 0) {
        if is_first || endpoint.try_probe(rank, HELLO).is_ok_and(|it| it.is_some()) {
            endpoint.recv(rank, HELLO, std::slice::from_mut(pid))?;
        }
    }
    Ok(())
}

pub fn run(mut endpoint: Endpoint, part: Part) -> Result<()> {
    // Closing would leave the others waiting.
    serve(&mut endpoint, part).map_err(|error| witness::give_up(&error))
}

fn serve(endpoint: &mut Endpoint, Part { job, seed, .. }: Part) -> Result<()> {
    let is_leader = endpoint.rank() == LEADER;
    let mut pids = vec![0; endpoint.size() as usize];
    let (mut number, mut completed, mut lost) = (0, None, Vec::new());
    let mut retransmits = 0;
    endpoint.send(LEADER, HELLO, &[std::process::id()])?;
    loop {
        let known = pids.clone();
        // The epoch's number or 0 at the end, the operations of the last, and each rank's process.
        let roster: Vec<u64> = if is_leader {
            admit(endpoint, &mut pids, number == 0)?;
            let head = [if job.is_stopped() { 0 } else { number + 1 }, completed.unwrap_or(0)];
            head.into_iter().chain(pids.iter().map(|&pid| pid.into())).collect()
        } else {
            endpoint.recv_vec(LEADER, ROSTER)?.1
        };
        (number, pids) = (roster[0], roster[2..].iter().map(|&pid| pid as u32).collect());
        assert!(
            completed.is_none_or(|own| own == roster[1])
                && known.iter().zip(&pids).all(|(&old, &new)| old == 0 || old == new)
                && lost.iter().all(|rank: &Rank| pids[rank.index()] == 0),
            "survivors disagree: {completed:?}, {known:?} and {lost:?} against {roster:?}"
        );
        let members = endpoint.ranks().filter(|rank| pids[rank.index()] != 0).collect();
        let mut epoch = Epoch { number, job, seed, members, pids: pids.clone() };
        // The first members run the modules.
        epoch.rng("order").shuffle(&mut epoch.members);
        for peer in epoch.others(endpoint) {
            if known[peer.index()] == 0 {
                endpoint.await_peer(peer, Instant::now() + FOREVER)?;
            }
            if is_leader {
                epoch.excuse(peer, endpoint.send(peer, ROSTER, &roster));
            }
        }
        if number == 0 {
            return Ok(());
        } else if is_leader && witness::commits_once(Sabotage::Hang) {
            endpoint.probe(Any, NEVER_SENT)?;
        } else if is_leader && witness::commits_once(Sabotage::Death) {
            std::process::abort();
        }

        let outcome = epoch.run(endpoint)?;
        // All have been through this epoch, so all have seen those go who were lost in the last.
        for rank in lost.iter().filter(|_| is_leader && job == Job::Named) {
            witness::tell(Note::Vacant(rank.0));
        }
        (lost, completed) = (outcome.0, Some(outcome.1));
        lost.iter().for_each(|rank| pids[rank.index()] = 0);
        let total = endpoint.net_counters().packets.retransmits;
        witness::count(
            "retransmits",
            total.saturating_sub(std::mem::replace(&mut retransmits, total)),
        );
        witness::progress("epochs");
    }
}
