//! Rounds by notes: each member contributes a bundle, and gets the bundle of all. It does no I/O
//! and reads no clock.
//!
//! Every member has a module inside it. A leaf's only passes its contribution up; the `tree` says
//! whose do more. `recovery` replaces modules that are lost, and shrinks groups.

mod council;
mod mail;
mod recovery;
mod seat;
mod serving;
mod tree;

pub use council::{Fate, NoMajority};
pub use mail::Letter;
pub use seat::slot;
pub use tree::{Circuit, FAN_IN, Tree, Uplink};

use foldhash::HashMap;
use mail::{Early, Mail};
use seat::{Seat, Standing};
use std::collections::VecDeque;
use std::sync::Arc;
use unisono_drivers::Nanos;
use unisono_drivers::module::{Emulated, Fault, Module};
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::group::{Head, Topic};
use zerocopy::FromBytes;

/// The groups for which one rank's or daemon's module has slots.
pub const MODULE_GROUPS: usize = 256;
/// The seats that stay after their groups have been dropped.
const MOST_CLOSED: usize = 1024;

/// All of one rank's rounds.
#[derive(Debug)]
pub struct Switchboard {
    rank: Rank,
    module: Emulated,
    /// Boxed, as the table has up to four places for each.
    seats: HashMap<u64, Box<Seat>>,
    closed: VecDeque<u64>,
    /// In a daemon: for each group, the ports that still use it.
    served: Option<HashMap<u64, Vec<Rank>>>,
    early: Early,
    fates: HashMap<Rank, Fate>,
    has_losses: bool,
    /// The groups with a council in session.
    deliberating: Vec<u64>,
    pub mail: Mail,
    /// The groups that have heard something.
    pub news: Vec<u64>,
    /// Peers that have broken the protocol.
    pub faults: Vec<(Rank, Fault)>,
    /// The latest echo that each peer has asked for.
    pub echoes: HashMap<Rank, u64>,
    /// The latest answer to an echo: its number, and the peer's clock.
    pub answer: Option<(u64, Nanos)>,
}

impl Switchboard {
    /// The switchboard of `rank`, whose module has slots for `groups`.
    pub fn new(rank: Rank, groups: usize) -> Self {
        Self {
            rank,
            module: Emulated::new(rank, groups),
            seats: HashMap::default(),
            closed: VecDeque::new(),
            served: None,
            early: Early::default(),
            fates: HashMap::default(),
            has_losses: false,
            deliberating: Vec::new(),
            mail: Mail::default(),
            news: Vec::new(),
            faults: Vec::new(),
            echoes: HashMap::default(),
            answer: None,
        }
    }

    /// Takes a seat in a group, whose rounds start once it is [wired](Self::wire).
    pub fn open(&mut self, group: u64, own: u32, circuit: Arc<Circuit>) {
        self.seats.insert(group, Seat::new(group, own, circuit).into());
        self.replay(group);
    }

    fn replay(&mut self, group: u64) {
        for (from, head, body) in self.early.take(group) {
            self.hear(from, head, &body);
        }
    }

    /// Connects the member to the modules of its epoch, and sends them its open rounds.
    pub fn wire(&mut self, group: u64) {
        let Some(seat) = self.seats.get_mut(&group) else { return };
        let wiring = seat.circuit.wiring(group, seat.epoch, seat.own);
        let neighbours = wiring.ports();
        seat.is_leaf = neighbours.iter().filter(|&&rank| rank != self.rank).count() == 1;
        seat.plug(&mut self.mail);
        seat.standing = Standing::Wired;
        seat.lacks_module = self.module.admit(wiring, seat.got).is_err();
        let (epoch, open) = (seat.epoch, seat.got..seat.sent);
        // What a neighbour sent before it went still counts.
        self.replay(group);
        neighbours.into_iter().for_each(|rank| self.note_loss(group, rank));
        if self.seats.get(&group).is_some_and(|seat| seat.epoch == epoch) {
            open.for_each(|round| self.submit(group, round));
        }
    }

    /// Contributes the bundle that `fill` writes to the next round. The caller must be done with
    /// the result of the round [`SLOTS`](unisono_uapi::group::SLOTS) before.
    pub fn contribute(&mut self, group: u64, fill: impl FnOnce(&mut Vec<u8>)) {
        let Some(seat) = self.seats.get_mut(&group) else { return };
        let round = seat.sent;
        let bundle = &mut seat.contributions[slot(round)];
        bundle.clear();
        fill(bundle);
        seat.sent += 1;
        self.submit(group, round);
    }

    fn submit(&mut self, group: u64, round: u64) {
        let seat = self.seats.get_mut(&group).filter(|seat| seat.standing == Standing::Wired);
        let Some(seat) = seat else { return };
        if seat.lacks_module {
            return self.convene_takeover(group);
        }
        let (head, bundle) = (
            seat.head(Topic::Contribution, round),
            std::mem::take(&mut seat.contributions[slot(round)]),
        );
        // A fault here lies in what others sent, and the module has failed the round for it.
        let _ = self.module.take(self.rank, head, &bundle, &mut seat.outlet(&mut self.mail));
        seat.contributions[slot(round)] = bundle;
    }

    /// The result of an open round, or the rank whose loss has ended it.
    pub fn result(&self, group: u64, round: u64) -> Option<Result<&[u8], Rank>> {
        let seat = self.seats.get(&group)?;
        match seat.failure {
            _ if round < seat.got => Some(Ok(&seat.results[slot(round)])),
            Some((first, culprit)) if first <= round => Some(Err(culprit)),
            _ => None,
        }
    }

    /// The group's epoch.
    pub fn epoch(&self, group: u64) -> u16 {
        self.seats.get(&group).map_or(0, |seat| seat.epoch)
    }

    /// Whether the group's rounds need nothing of this member once it has contributed.
    pub fn is_leaf(&self, group: u64) -> bool {
        self.seats.get(&group).is_some_and(|seat| seat.is_leaf && seat.standing == Standing::Wired)
    }

    /// What the group's first member has said of a board.
    pub fn board(&self, group: u64) -> Option<Location> {
        self.seats.get(&group)?.board
    }

    /// A member that takes no point-to-point steps for `operation`.
    pub fn quitter(&self, group: u64, operation: u64) -> Option<Rank> {
        self.seats.get(&group)?.abort.filter(|abort| abort.0 <= operation).map(|abort| abort.1)
    }

    /// Whether there is anything to be sent, or anyone to be cut off.
    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        !(self.mail.letters.is_empty() && self.faults.is_empty() && self.echoes.is_empty())
    }

    /// Whether any rank is gone, or has been.
    #[inline]
    pub fn has_losses(&self) -> bool {
        self.has_losses
    }

    /// Whether a member of `group` is gone.
    pub fn is_gone(&self, group: u64, rank: Rank) -> bool {
        self.seats.get(&group).is_some_and(|seat| seat.fate(rank, &self.fates).is_some())
    }

    /// Gives up the seat, which stays a while to answer those that go on with the group. Unless
    /// all have left it in good order, they may need its last results.
    pub fn close(&mut self, group: u64, is_in_order: bool) {
        self.fence(group);
        let Some(seat) = self.seats.get_mut(&group) else { return };
        seat.contributions = Default::default();
        if is_in_order {
            seat.results = Default::default();
        }
        seat.standing = Standing::Closed;
        self.deliberate(group, None);
        self.early.take(group);
        self.closed.push_back(group);
        if self.closed.len() > MOST_CLOSED {
            self.closed.pop_front().map(|oldest| self.seats.remove(&oldest));
        }
    }

    /// Has the modules of the seat's epoch forget it.
    fn fence(&mut self, group: u64) {
        let seat = self.seats.get_mut(&group).filter(|seat| seat.standing == Standing::Wired);
        let Some(seat) = seat else { return };
        seat.standing = Standing::Fenced;
        self.module.dismiss(group);
        seat.unplug(&mut self.mail);
    }

    /// Takes a whole note.
    pub fn hear(&mut self, from: Rank, head: Head, body: &[u8]) {
        if let Err(fault) = self.route(from, head, body) {
            self.faults.push((from, fault));
        }
    }

    fn route(&mut self, from: Rank, head: Head, body: &[u8]) -> Result<(), Fault> {
        const CUT_SHORT: Fault = "it sent a group note of the wrong length";
        let (group, epoch) = (head.group.get(), head.epoch.get());
        let topic = head.topic().ok_or("it sent a group note of an unknown kind")?;
        match topic {
            Topic::Nudge => return Ok(()),
            Topic::Echo => {
                self.echoes.insert(from, head.round.get());
                return Ok(());
            }
            Topic::Answer => {
                let clock = body.try_into().map_err(|_| CUT_SHORT)?;
                self.answer = Some((head.round.get(), Nanos::from_le_bytes(clock)));
                return Ok(());
            }
            _ if self.served.is_some() => return self.serve(from, topic, head, body),
            _ => {}
        }
        let Some(seat) = self.seats.get_mut(&group) else {
            return self.early.keep(from, head, body);
        };
        if self.news.last() != Some(&group) {
            self.news.push(group);
        }
        match (topic, seat.standing) {
            // One that was left out of a shrunk group cannot know that it was.
            (Topic::Absent | Topic::Failure, _) if !seat.circuit.has(from) => Ok(()),
            (Topic::Shrink, _) => self.hear_motion(from, head, body),
            (Topic::Abort, _) => {
                seat.abort = seat.abort.into_iter().chain([(head.round.get(), from)]).min();
                Ok(())
            }
            (Topic::Absent, _) => {
                seat.note_absence(from);
                self.has_losses = true;
                self.note_loss(group, from);
                self.deliberate(group, None);
                Ok(())
            }
            (Topic::Board, _) if from == seat.circuit.members[0] => {
                seat.board = Some(Location::read_from_bytes(body).map_err(|_| CUT_SHORT)?);
                Ok(())
            }
            (Topic::Board | Topic::Plug | Topic::Unplug, _) => {
                Err("it sent a group note out of turn")
            }
            (_, Standing::Unwired) => self.early.keep(from, head, body),
            (Topic::Takeover, _) if epoch <= seat.epoch => self.hear_motion(from, head, body),
            (_, Standing::Closed) => Ok(()),
            _ if epoch > seat.epoch => self.early.keep(from, head, body),
            _ if epoch < seat.epoch => Ok(()),
            (Topic::Full, _) => {
                self.lose_module(group);
                Ok(())
            }
            _ => self.module.take(from, head, body, &mut seat.outlet(&mut self.mail)),
        }
    }

    /// Shows `each` the ranks that `group` waits for.
    pub fn awaited(&self, group: u64, each: &mut dyn FnMut(Rank)) {
        self.module.awaited(group, each);
        let Some(seat) = self.seats.get(&group) else { return };
        let members = &seat.circuit.members;
        for council in seat.takeovers.last().into_iter().chain(&seat.shrink) {
            let awaited = council.awaited(&|it| seat.fate(members[it as usize], &self.fates));
            awaited.into_iter().for_each(|member| each(members[member as usize]));
        }
    }

    /// The groups that may wait for ranks though no operation of this rank does.
    pub fn unattended(&self) -> impl Iterator<Item = u64> {
        self.deliberating.iter().chain(self.served.iter().flat_map(HashMap::keys)).copied()
    }
}
