//! How members decide one thing, point to point, while any of them may fail: Paxos, once.
//!
//! The chair is the first member that is not absent, and its rank is its ballot. It collects a
//! report from each of the rest, and the decision is those reports. It needs a majority, unless
//! every other member is known to have died, so two sides of a partition never both decide.

use std::collections::{BTreeMap, BTreeSet};
use unisono_drivers::Nanos;
use unisono_uapi::group::{Minutes, Motion};

/// How long a chair without a majority waits for the launcher to say that the absent have died.
const GRACE: Nanos = 2_000_000_000;

/// What became of a rank that is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Its process has ended with the endpoint open.
    Died,
    /// Probably so, but nobody has said it yet.
    Unsure,
    /// It may be going on without this rank, or have done so and closed.
    Lost,
}

/// Too few members could be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoMajority {
    pub reached: u32,
}

#[derive(Debug)]
enum Chair {
    Claiming { reports: BTreeMap<u32, Vec<u8>>, latest: Option<(u32, Minutes)> },
    Proposing { minutes: Minutes, accepted: BTreeSet<u32> },
}

#[derive(Debug)]
pub struct Council {
    own: u32,
    size: u32,
    /// Shortens the reports before they go to everyone.
    condense: fn(&mut Minutes),
    /// A member takes part once it has one.
    pub report: Option<Vec<u8>>,
    promised: u32,
    owes_promise: bool,
    accepted: Option<(u32, Minutes)>,
    followed: Option<u32>,
    chair: Option<Chair>,
    refusers: BTreeSet<u32>,
    /// Those that wait to hear the outcome from here, and those that have.
    askers: BTreeSet<u32>,
    told: BTreeSet<u32>,
    short_since: Option<Nanos>,
    pub outcome: Option<Result<Minutes, NoMajority>>,
    /// Motions for other members.
    pub outbox: Vec<(u32, Motion)>,
}

impl Council {
    pub fn new(own: u32, size: u32, condense: fn(&mut Minutes)) -> Self {
        Self {
            own,
            size,
            condense,
            report: None,
            promised: 0,
            owes_promise: false,
            accepted: None,
            followed: None,
            chair: None,
            refusers: BTreeSet::new(),
            askers: BTreeSet::new(),
            told: BTreeSet::new(),
            short_since: None,
            outcome: None,
            outbox: Vec::new(),
        }
    }

    /// Takes a motion. [`advance`](Self::advance) must follow.
    pub fn hear(&mut self, from: u32, motion: Motion) {
        if matches!(motion, Motion::Plea | Motion::Claim | Motion::Propose(_)) {
            self.askers.insert(from);
        }
        match (motion, &mut self.chair) {
            _ if self.outcome.is_some() => {}
            (Motion::Claim | Motion::Propose(_), _) if from < self.promised => {
                self.outbox.push((from, Motion::Refused));
            }
            (Motion::Claim, _) => {
                if self.owes_promise && self.promised != from {
                    self.outbox.push((self.promised, Motion::Refused));
                }
                (self.promised, self.owes_promise) = (from, true);
            }
            (Motion::Propose(minutes), _) => {
                (self.promised, self.accepted) = (from, Some((from, minutes)));
                self.outbox.push((from, Motion::Accept));
            }
            (Motion::Promise { report, accepted }, Some(Chair::Claiming { reports, latest })) => {
                reports.insert(from, report);
                *latest = [latest.take(), accepted].into_iter().flatten().max_by_key(|it| it.0);
            }
            (Motion::Accept, Some(Chair::Proposing { accepted, .. })) => _ = accepted.insert(from),
            (Motion::Decided(minutes), _) => self.outcome = Some(Ok(minutes)),
            (Motion::Refused, _) => _ = self.refusers.insert(from),
            (Motion::Plea | Motion::Promise { .. } | Motion::Accept, _) => {}
        }
    }

    /// Does what the news allows. `now` is given on the calls that come with time.
    pub fn advance(&mut self, fate: &dyn Fn(u32) -> Option<Fate>, now: Option<Nanos>) {
        if let (Some(report), None) = (self.report.clone(), &self.outcome) {
            if std::mem::take(&mut self.owes_promise) {
                let promise =
                    Motion::Promise { report: report.clone(), accepted: self.accepted.clone() };
                self.outbox.push((self.promised, promise));
            }
            let first = self.present(fate).next().filter(|&first| first < self.own);
            match first {
                Some(first) if self.followed.replace(first) != Some(first) => {
                    self.outbox.push((first, Motion::Plea));
                }
                Some(_) => {}
                None => self.preside(report, fate, now),
            }
        }
        let Some(outcome) = &self.outcome else { return };
        for asker in std::mem::take(&mut self.askers) {
            if self.told.insert(asker) {
                self.outbox.push((asker, outcome.clone().map_or(Motion::Refused, Motion::Decided)));
            }
        }
    }

    /// The other members that may still answer.
    fn present(&self, fate: &dyn Fn(u32) -> Option<Fate>) -> impl Iterator<Item = u32> {
        (0..self.size)
            .filter(move |it| *it != self.own && fate(*it).is_none() && !self.refusers.contains(it))
    }

    /// The members whose silence would keep this one waiting.
    pub fn awaited(&self, fate: &dyn Fn(u32) -> Option<Fate>) -> Vec<u32> {
        match self.chair {
            _ if self.outcome.is_some() => Vec::new(),
            Some(_) => self.present(fate).collect(),
            None => self.followed.into_iter().collect(),
        }
    }

    fn preside(&mut self, report: Vec<u8>, fate: &dyn Fn(u32) -> Option<Fate>, now: Option<Nanos>) {
        let present: Vec<_> = self.present(fate).collect();
        let mut chair = self.chair.take().unwrap_or_else(|| {
            self.promised = self.promised.max(self.own);
            self.askers.extend(&present);
            self.outbox.extend(present.iter().map(|&member| (member, Motion::Claim)));
            Chair::Claiming { reports: [(self.own, report)].into(), latest: self.accepted.clone() }
        });
        if let Chair::Claiming { reports, latest } = &mut chair
            && self.is_carried(&|member| reports.contains_key(&member), &present, fate, now)
        {
            let minutes = latest.take().map(|(_, minutes)| minutes).unwrap_or_else(|| {
                let mut minutes = std::mem::take(reports).into_iter().collect();
                (self.condense)(&mut minutes);
                minutes
            });
            self.accepted = Some((self.own, minutes.clone()));
            self.outbox.extend(present.iter().map(|&it| (it, Motion::Propose(minutes.clone()))));
            chair = Chair::Proposing { minutes, accepted: [self.own].into() };
        }
        if let Chair::Proposing { minutes, accepted } = &mut chair
            && self.is_carried(&|member| accepted.contains(&member), &present, fate, now)
        {
            self.outcome = Some(Ok(std::mem::take(minutes)));
        }
        self.chair = Some(chair);
    }

    /// Whether all present have voted, and are enough. If they are too few, the council ends.
    fn is_carried(
        &mut self,
        has_voted: &dyn Fn(u32) -> bool,
        present: &[u32],
        fate: &dyn Fn(u32) -> Option<Fate>,
        now: Option<Nanos>,
    ) -> bool {
        if !present.iter().all(|&member| has_voted(member)) {
            return false;
        }
        let absent: Vec<_> = (0..self.size).filter(|&it| !has_voted(it)).map(fate).collect();
        let reached = self.size - absent.len() as u32;
        if 2 * reached > self.size || absent.iter().all(|&it| it == Some(Fate::Died)) {
            return true;
        }
        let may_hear_more = absent.contains(&Some(Fate::Unsure))
            && now.is_none_or(|now| now < *self.short_since.get_or_insert(now) + GRACE);
        if !may_hear_more {
            self.outcome = Some(Err(NoMajority { reached }));
        }
        false
    }
}
