//! After a loss: failing the rounds that needed a member, replacing a module, shrinking a group.
//!
//! In a takeover each member fences its epoch and reports its last results. Any result that was
//! delivered anywhere is adopted, and the rounds after it go to the next epoch's modules.

use super::Switchboard;
use super::council::{Council, Fate, NoMajority};
use super::seat::{Seat, Standing, slot};
use unisono_drivers::Nanos;
use unisono_drivers::module::{Fault, Module, Outlet, bundle};
use unisono_uapi::Rank;
use unisono_uapi::group::{self, Head, Minutes, SLOTS, Topic};

/// Keeps the results of the member that is furthest ahead, and any culprit.
fn keep_furthest(minutes: &mut Minutes) {
    let reports = minutes.iter_mut().map(|(_, report)| group::decode(&std::mem::take(report)));
    let reports: Vec<group::Standing> = reports.flatten().collect();
    let culprit = reports.iter().find_map(|report| report.culprit);
    if let Some(furthest) = reports.into_iter().max_by_key(|report| report.rounds) {
        minutes[0].1 = group::encode(&group::Standing { culprit, ..furthest });
    }
}

/// Tells `to` not to count on `absentee`, which is this rank, in `group`.
fn tell_of_absence(mail: &mut impl Outlet, to: Rank, group: u64, absentee: Rank) {
    mail.emit(to, Head::new(Topic::Absent, group, 0, 0), &[]);
    mail.emit(to, Head::new(Topic::Failure, group, 0, 0), &group::encode(&absentee));
}

impl Seat {
    fn shrink_council(&mut self) -> &mut Council {
        self.shrink.get_or_insert_with(|| Council::new(self.own, self.circuit.size(), |_| {}))
    }

    fn tell_ports_of_failure(&self, culprit: Rank, mail: &mut impl Outlet) {
        let (head, body) = (self.head(Topic::Failure, 0), group::encode(&culprit));
        let ports = self.circuit.wiring(self.group, self.epoch, self.own).ports();
        ports.into_iter().filter(|&it| it != self.rank()).for_each(|it| mail.emit(it, head, &body));
    }

    /// Adopts what a takeover has found. Fails with the rank that keeps the group from going on.
    fn adopt(
        &mut self,
        outcome: Result<Minutes, NoMajority>,
        gone: Option<Rank>,
    ) -> Result<(), Rank> {
        let (members, size) = (self.circuit.members.clone(), self.circuit.size());
        let chair = members[0];
        let minutes = outcome.map_err(|_| gone.unwrap_or(chair))?;
        let report = minutes.first().and_then(|(_, report)| group::decode(report).ok());
        let group::Standing { rounds, results, culprit } = report.ok_or(chair)?;
        for (round, result) in (rounds.saturating_sub(results.len() as u64)..rounds).zip(results) {
            (bundle::check(&result, size) == Ok(size)).then_some(()).ok_or(chair)?;
            self.deliver(round, &result, chair);
        }
        let absent =
            (0..size).find(|&it| minutes.get(it as usize).is_none_or(|entry| entry.0 != it));
        culprit.or(absent.map(|member| members[member as usize])).map_or(Ok(()), Err)
    }
}

impl Switchboard {
    /// Nothing more will come from `rank`.
    pub fn lose(&mut self, rank: Rank, fate: Fate) {
        self.fates.insert(rank, fate);
        self.has_losses = true;
        self.echoes.remove(&rank);
        self.mail.letters.retain(|letter| letter.to != rank);
        self.unplug_everywhere(rank);
        for group in self.seats.keys().copied().collect::<Vec<_>>() {
            self.note_loss(group, rank);
            self.news.push(group);
        }
        self.deliberate_all(None);
    }

    /// Another process has taken `rank`. It is in none of the groups made so far.
    pub fn replace(&mut self, rank: Rank) {
        self.fates.remove(&rank);
        self.mail.letters.retain(|letter| letter.to != rank);
        for seat in self.seats.values_mut().filter(|seat| seat.circuit.members.contains(&rank)) {
            seat.note_absence(rank);
            if seat.standing != Standing::Closed {
                tell_of_absence(&mut self.mail, rank, seat.group, self.rank);
            }
        }
    }

    /// Tells `members` that this rank will never join `group`, and the `daemon` whose module may wait for it.
    pub fn stay_away(&mut self, group: u64, members: &[Rank], daemon: Option<Rank>) {
        if let Some(daemon) = daemon {
            self.mail.emit(daemon, Head::new(Topic::Absent, group, 0, 0), &[]);
        }
        for &member in members.iter().filter(|&&member| member != self.rank) {
            tell_of_absence(&mut self.mail, member, group, self.rank);
        }
    }

    /// Tells the group's module, if `rank` is gone.
    pub(super) fn note_loss(&mut self, group: u64, rank: Rank) {
        let seat = self.seats.get_mut(&group).filter(|seat| seat.fate(rank, &self.fates).is_some());
        match seat.filter(|seat| seat.standing == Standing::Wired) {
            Some(seat) if seat.circuit.daemon(seat.epoch) == Some(rank) => self.lose_module(group),
            Some(seat) => self.module.lose(group, rank, &mut seat.outlet(&mut self.mail)),
            None => {}
        }
    }

    /// The takeover waits for a round that needs it, as a daemon's module also goes when a job ends.
    pub(super) fn lose_module(&mut self, group: u64) {
        let Some(seat) = self.seats.get_mut(&group) else { return };
        seat.lacks_module = true;
        if seat.sent > seat.got {
            self.convene_takeover(group);
        }
    }

    pub(super) fn convene_takeover(&mut self, group: u64) {
        self.join_takeover(group);
        self.deliberate(group, None);
    }

    fn join_takeover(&mut self, group: u64) {
        self.fence(group);
        let Some(seat) = self.seats.get_mut(&group) else { return };
        if seat.takeovers.len() == usize::from(seat.epoch) {
            let kept = seat.got.saturating_sub(SLOTS)..seat.got;
            let report = group::Standing {
                rounds: seat.got,
                results: kept.map(|round| seat.results[slot(round)].clone()).collect(),
                culprit: (seat.failure.map(|(_, culprit)| culprit))
                    .or((seat.standing == Standing::Closed).then_some(self.rank)),
            };
            let council = Council::new(seat.own, seat.circuit.size(), keep_furthest);
            seat.takeovers.push_mut(council).report = Some(group::encode(&report));
        }
    }

    /// Takes part in shrinking `group`.
    pub fn convene_shrink(&mut self, group: u64, report: Vec<u8>) {
        if let Some(seat) = self.seats.get_mut(&group) {
            seat.shrink_council().report.get_or_insert(report);
            self.deliberate(group, None);
        }
    }

    /// The survivors' reports, once they have agreed who they are.
    pub fn shrunk(&self, group: u64) -> Option<&Result<Minutes, NoMajority>> {
        self.seats.get(&group)?.shrink.as_ref()?.outcome.as_ref()
    }

    pub(super) fn hear_motion(&mut self, from: Rank, head: Head, body: &[u8]) -> Result<(), Fault> {
        let (group, epoch, motion) = (head.group.get(), head.epoch.get(), group::decode(body)?);
        let is_takeover = head.topic() == Some(Topic::Takeover);
        let members = self.seats.get(&group).map_or(&[][..], |seat| &seat.circuit.members);
        let member = members.iter().position(|&member| member == from);
        let member = member.ok_or("it spoke in a group that it is not in")? as u32;
        if is_takeover && epoch == self.epoch(group) {
            self.join_takeover(group);
        }
        if let Some(seat) = self.seats.get_mut(&group) {
            match is_takeover {
                true => seat.takeovers[usize::from(epoch)].hear(member, motion),
                false => seat.shrink_council().hear(member, motion),
            }
        }
        self.deliberate(group, None);
        Ok(())
    }

    /// Lets time pass for the councils in session. Returns whether there are any.
    pub fn tick(&mut self, now: Nanos) -> bool {
        let is_in_session = !self.deliberating.is_empty();
        self.deliberate_all(Some(now));
        is_in_session
    }

    fn deliberate_all(&mut self, now: Option<Nanos>) {
        for group in std::mem::take(&mut self.deliberating) {
            self.deliberate(group, now);
            self.news.push(group);
        }
    }

    pub(super) fn deliberate(&mut self, group: u64, now: Option<Nanos>) {
        let Some(seat) = self.seats.get_mut(&group) else { return };
        if let Some(council) = seat.shrink.as_mut().filter(|_| seat.standing == Standing::Closed) {
            council.outcome.get_or_insert(Err(NoMajority { reached: 0 }));
        }
        let (mut takeovers, mut shrink) = (std::mem::take(&mut seat.takeovers), seat.shrink.take());
        let members = &seat.circuit.members;
        let fate = |member: u32| seat.fate(members[member as usize], &self.fates);
        let heads = (0..).map(|epoch| Head::new(Topic::Takeover, group, epoch, 0));
        let councils = takeovers.iter_mut().zip(heads);
        for (council, head) in councils.chain(shrink.iter_mut().zip([seat.head(Topic::Shrink, 0)]))
        {
            council.advance(&fate, now);
            for (to, motion) in council.outbox.drain(..).filter(|&(to, _)| fate(to).is_none()) {
                self.mail.emit(members[to as usize], head, &group::encode(&motion));
            }
            if council.outcome.is_none() && !self.deliberating.contains(&group) {
                self.deliberating.push(group);
            }
        }
        let outcome = takeovers.get(usize::from(seat.epoch)).and_then(|it| it.outcome.clone());
        let gone =
            outcome.as_ref().and_then(|_| (0..seat.circuit.size()).find(|&it| fate(it).is_some()));
        let gone = gone.map(|member| members[member as usize]);
        (seat.takeovers, seat.shrink) = (takeovers, shrink);
        let Some(outcome) = outcome.filter(|_| seat.standing == Standing::Fenced) else { return };
        let others_may_go_on = outcome.is_err() && seat.circuit.has_modules(seat.epoch);
        let culprit = match seat.adopt(outcome, gone) {
            Ok(()) if seat.circuit.has_modules(seat.epoch) => {
                seat.epoch += 1;
                return self.wire(group);
            }
            // Only a faulty member calls for a takeover when no module is left to lose.
            Ok(()) => self.rank,
            Err(culprit) => culprit,
        };
        seat.standing = Standing::Failed;
        seat.fail(seat.got, culprit);
        // A neighbour that the chair could not reach still waits for this member's module, perhaps
        // even for results that were adopted here.
        seat.tell_ports_of_failure(culprit, &mut self.mail);
        if others_may_go_on {
            // They may have carried the takeover with this member's report, and then count on it in
            // the next epoch: for its contributions, and in any further council.
            seat.epoch += 1;
            seat.plug(&mut self.mail);
            seat.tell_ports_of_failure(culprit, &mut self.mail);
            seat.unplug(&mut self.mail);
            self.replay(group);
        }
    }
}
