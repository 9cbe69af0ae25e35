//! Group messages: all members send at once, a module overlays or concatenates what they sent, and
//! all get one result.
//!
//! ```
//! # unisono::testing::run(3, |endpoint| {
//! use unisono::group::Op;
//!
//! let world = endpoint.world();
//! let mut total = [0.0];
//! world.allreduce(Op::Sum, &[1.5], &mut total)?;
//! assert_eq!(total, [4.5]);
//! # Ok(()) });
//! ```

mod call;
mod cluster;
mod concatenation;
mod metronome;
mod operator;
mod overlays;
mod pending;
mod pipeline;
mod running;
mod scale;
mod stage;

pub use call::{Call, packed};
pub use cluster::{Cluster, Mode, Order};
pub use concatenation::Concatenation;
pub use metronome::{Metronome, Skew};
pub use operator::{Number, Operator};
pub use overlays::{Busy, Sign};
pub use pending::Pending;
pub use pipeline::{Pace, Pipeline};
pub use running::{Running, SharedGroup};
pub use scale::{Scale, Speeches};
pub(crate) use stage::Stage;
pub use unisono_uapi::group::{Element, Op};
pub use unisono_uapi::status::{GroupReport, Paths};

use crate::collective::{CircleId, Layout, Survivors, mix};
use crate::protocol::Engine;
use crate::station::{Attempt, Patience};
use crate::{Endpoint, Error, Result};
use std::sync::Arc;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::Rank;

/// The labels of groups that all members of another make. A subset's is a hash.
const DUPLICATE: u64 = 0;
const SPLIT: u64 = 1;

/// Some of a job's ranks, in an order. Each has a rank in the group, from 0.
///
/// Dropping it waits for nobody. Members that go on using it then get errors that name this one.
#[derive(Debug)]
pub struct Group<'e> {
    endpoint: &'e Endpoint,
    circle: CircleId,
    rank: Rank,
    members: Arc<[Rank]>,
    is_world: bool,
}

/// Where a group's modules are. Results do not depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Shared memory on one host; else a module for each host, and a tree above those.
    Tree,
    /// One module for all members.
    Flat,
    /// No module: members exchange by recursive doubling.
    Exchange,
}

/// What [`Group::shrink`] has agreed. It is the same on every survivor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk<'e> {
    /// The survivors, in their old order.
    pub group: Group<'e>,
    /// The other members, by their ranks in the job.
    pub lost: Vec<Rank>,
    /// How many of the old group's operations every survivor has completed. Go on from there.
    pub completed: u64,
    /// How many any survivor has.
    pub completed_by_any: u64,
}

impl Endpoint {
    /// The group of all ranks. Every call gives the same group.
    pub fn world(&self) -> Group<'_> {
        let circle = self.visit().world();
        Group::at(self, circle, true)
    }
}

impl<'e> Group<'e> {
    fn at(endpoint: &'e Endpoint, circle: CircleId, is_world: bool) -> Self {
        let mut visit = endpoint.visit();
        let (circuit, own) = visit.groups().circuit(circle);
        Self { endpoint, circle, rank: Rank(own), members: circuit.members.clone(), is_world }
    }

    fn derive(&self, label: u64, members: Arc<[Rank]>, layout: Layout<'_>) -> Self {
        let circle = self.endpoint.visit().derive(self.circle, label, members, layout);
        Self::at(self.endpoint, circle, false)
    }

    /// This member's rank in the group.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Each member's rank in the job.
    #[inline]
    pub fn members(&self) -> &[Rank] {
        &self.members
    }

    /// The endpoint, for messages to single members.
    pub fn endpoint(&self) -> &'e Endpoint {
        self.endpoint
    }

    /// A number that `member` shares with those of its host, if there is such a member. In a named
    /// job, each counts as a host of its own.
    pub fn host_of(&self, member: impl Into<Rank>) -> Option<u32> {
        let rank = *self.members.get(member.into().index())?;
        Some(self.endpoint.visit().groups().host_of(rank))
    }

    /// Which paths this member's operations have taken, and what it waits for.
    pub fn report(&self) -> GroupReport {
        self.inspect(|groups, core| groups.report_on(self.circle, core))
    }

    fn inspect<R>(
        &self,
        read: impl FnOnce(&crate::collective::Groups, &crate::protocol::Core) -> R,
    ) -> R {
        let visit = self.endpoint.visit();
        read(visit.groups.as_ref().expect("they are not being advanced"), &visit.core)
    }

    /// A group of the same members, whose operations are apart from this one's. Every member
    /// calls it, and none waits.
    pub fn duplicate(&self) -> Self {
        self.derive(DUPLICATE, self.members.clone(), Layout::Same)
    }

    /// A duplicate in another shape, which all members must name alike.
    pub fn reshaped(&self, shape: Shape) -> Result<Self> {
        self.check_all_say("shape", shape as u64)?;
        let layout = match shape {
            Shape::Tree => Layout::ByHost,
            Shape::Flat => Layout::Flat,
            Shape::Exchange => Layout::Exchange,
        };
        Ok(self.derive(DUPLICATE, self.members.clone(), layout))
    }

    /// A group for each colour, ordered by `key` and then by rank. Every member calls it.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        let mut all = vec![[0; 2]; self.members.len()];
        self.allgather(&[[colour.map_or(-1, i64::from), key]], &mut all)?;
        let serial = self.endpoint.visit().groups().count_offspring(self.circle, SPLIT);
        Ok(colour.map(|colour| {
            let alike = all
                .iter()
                .zip(self.members())
                .filter(|([theirs, _], _)| *theirs == i64::from(colour));
            let mut alike: Vec<_> = alike.map(|([_, key], &rank)| (*key, rank)).collect();
            alike.sort_by_key(|&(key, _)| key);
            let members = alike.into_iter().map(|(_, rank)| rank).collect();
            let circle = self.endpoint.visit().open_circle(
                mix([serial, colour.into()]),
                members,
                Layout::ByHost,
                None,
            );
            Self::at(self.endpoint, circle, false)
        }))
    }

    /// The group of these members of this one, in this order. Only they call it, with the same
    /// `label`, and none waits. It works even if this group has lost a member.
    pub fn subset(&self, label: u64, members: &[Rank]) -> Result<Self> {
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        let fault = match (sorted.last(), sorted.windows(2).find(|pair| pair[0] == pair[1])) {
            (Some(last), _) if last.0 >= self.size() => {
                format!("rank {last} is not in a group of {}", self.size())
            }
            (_, Some(twice)) => format!("rank {} is listed twice", twice[0]),
            _ if !members.contains(&self.rank) => {
                format!("the caller, rank {}, is not listed", self.rank)
            }
            _ => {
                let label =
                    mix([label].into_iter().chain(members.iter().map(|member| member.0.into())));
                let members = members.iter().map(|member| self.members[member.index()]).collect();
                return Ok(self.derive(label, members, Layout::ByHost));
            }
        };
        Err(Error::BadCall(fault))
    }

    /// Agrees with the other survivors who they are and how far they came, and makes their group.
    /// Every survivor calls it, and this group has no more operations.
    ///
    /// It needs a majority of the members, unless all the rest are known to have died. So at most
    /// one side of a partition goes on, and the other gets [`Error::NoMajority`].
    pub fn shrink(&self) -> Result<Shrunk<'e>> {
        let attempt = |engine: &mut Engine<Lanes>, _| match engine.shrink(self.circle) {
            Some(outcome) => Attempt::Done(outcome),
            None => Attempt::Pending(engine.progress(Flush::All)),
        };
        let outcome = self.endpoint.visit().wait(Patience::Forever, attempt);
        let Survivors { circle, members, by_all, by_any } =
            outcome.unwrap_or(Err(Error::TimedOut))?;
        let lost = (0..self.size()).filter(|member| members.binary_search(member).is_err());
        Ok(Shrunk {
            group: Self::at(self.endpoint, circle, false),
            lost: lost.map(|member| self.members[member as usize]).collect(),
            completed: by_all,
            completed_by_any: by_any,
        })
    }

    /// One operation, which fails on every member unless all give the same `value` for `what`.
    fn check_all_say(&self, what: &str, value: u64) -> Result<()> {
        let mut all = vec![0; self.members.len()];
        self.allgather(&[value], &mut all)?;
        let dissenters = (0..).map(Rank).zip(&all).filter(|(_, theirs)| **theirs != all[0]);
        let dissenters: Vec<_> = dissenters.map(|(member, _)| member).collect();
        let Some(first) = dissenters.first() else { return Ok(()) };
        let text = format!("rank {first} has another {what} than rank 0");
        let operation = self.endpoint.visit().groups().started(self.circle) - 1;
        Err(Error::Disagreement(crate::Disagreement { operation, dissenters, text }.into()))
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        if !self.is_world {
            self.endpoint.visit().leave(self.circle, true);
        }
    }
}
