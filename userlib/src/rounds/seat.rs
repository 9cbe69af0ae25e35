//! What a member keeps for one group: its open rounds, and the last results.

use super::council::{Council, Fate};
use super::mail::Mail;
use super::tree::Circuit;
use foldhash::HashMap;
use std::sync::Arc;
use unisono_drivers::module::Outlet;
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::group::{self, Head, Plug, SLOTS, Topic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The group has a board, or may get one.
    Unwired,
    Wired,
    /// The epoch is over, and a takeover will start the next.
    Fenced,
    /// The takeover has found that there can be no next.
    Failed,
    /// The program is done with the group. The seat stays a while to answer latecomers.
    Closed,
}

#[derive(Debug)]
pub struct Seat {
    pub group: u64,
    pub own: u32,
    pub circuit: Arc<Circuit>,
    pub epoch: u16,
    pub standing: Standing,
    /// The rounds contributed to, and those whose results have come.
    pub sent: u64,
    pub got: u64,
    /// For each slot, its last contribution and result. Nobody is more than [`SLOTS`] rounds
    /// behind, so these are all that a takeover can need.
    pub contributions: [Vec<u8>; SLOTS as usize],
    pub results: [Vec<u8>; SLOTS as usize],
    /// The first round that cannot end, and the rank whose loss is the cause.
    pub failure: Option<(u64, Rank)>,
    /// The first operation that a member has given up on, and that member.
    pub abort: Option<(u64, Rank)>,
    /// A module of this epoch is gone or full.
    pub lacks_module: bool,
    /// In this epoch the member passes on nothing but its own contributions.
    pub is_leaf: bool,
    /// The council that ends each epoch so far.
    pub takeovers: Vec<Council>,
    pub shrink: Option<Council>,
    /// Members that are in the job and not in the group: they never came, or their ranks have
    /// passed to other processes.
    absent: Vec<Rank>,
    /// What the first member has said of a board.
    pub board: Option<Location>,
}

pub fn slot(round: u64) -> usize {
    (round % SLOTS) as usize
}

impl Seat {
    pub fn new(group: u64, own: u32, circuit: Arc<Circuit>) -> Self {
        Self {
            group,
            own,
            circuit,
            epoch: 0,
            standing: Standing::Unwired,
            sent: 0,
            got: 0,
            contributions: Default::default(),
            results: Default::default(),
            failure: None,
            abort: None,
            lacks_module: false,
            is_leaf: false,
            takeovers: Vec::new(),
            shrink: None,
            absent: Vec::new(),
            board: None,
        }
    }

    pub fn head(&self, topic: Topic, round: u64) -> Head {
        Head::new(topic, self.group, self.epoch, round)
    }

    /// This member's rank in the job.
    pub fn rank(&self) -> Rank {
        self.circuit.members[self.own as usize]
    }

    /// The daemon's module of this epoch, if this member is right below it.
    fn daemon_above(&self) -> Option<Rank> {
        self.circuit.daemon(self.epoch).filter(|_| self.circuit.top().contains(&self.rank()))
    }

    pub fn plug(&self, mail: &mut Mail) {
        if let Some(daemon) = self.daemon_above() {
            let plug = Plug { members: self.circuit.size(), ports: self.circuit.top() };
            mail.emit(daemon, self.head(Topic::Plug, self.got), &group::encode(&plug));
        }
    }

    pub fn unplug(&self, mail: &mut Mail) {
        if let Some(daemon) = self.daemon_above() {
            mail.emit(daemon, self.head(Topic::Unplug, 0), &[]);
        }
    }

    pub fn fate(&self, rank: Rank, fates: &HashMap<Rank, Fate>) -> Option<Fate> {
        if self.absent.contains(&rank) { Some(Fate::Lost) } else { fates.get(&rank).copied() }
    }

    pub fn note_absence(&mut self, rank: Rank) {
        if !self.absent.contains(&rank) {
            self.absent.push(rank);
        }
    }

    pub fn fail(&mut self, round: u64, culprit: Rank) {
        self.failure = self.failure.into_iter().chain([(round, culprit)]).min_by_key(|it| it.0);
    }

    /// Takes a result, which must be the next.
    pub fn deliver(&mut self, round: u64, result: &[u8], cause_if_not: Rank) {
        if round == self.got && round < self.sent {
            result.clone_into(&mut self.results[slot(round)]);
            self.got += 1;
        } else if round >= self.got {
            self.fail(self.got, cause_if_not);
        }
    }

    /// Takes what the module inside this member sends, and mails what is for others.
    pub fn outlet<'a>(&'a mut self, mail: &'a mut Mail) -> impl Outlet + 'a {
        let rank = self.rank();
        move |to: Rank, head: Head, body: &[u8]| match head.topic() {
            _ if to != rank => mail.emit(to, head, body),
            Some(Topic::Result) => self.deliver(head.round.get(), body, rank),
            _ => self.fail(head.round.get(), group::decode(body).unwrap_or(rank)),
        }
    }
}
