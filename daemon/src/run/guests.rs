//! Spawned ranks: finding each a host and a number, and answering its parent once all have met it.

use super::host::Host;
use super::territory::Assignment;
use super::{Job, News, verdict};
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;
use tokio::time::Instant;
use unisono_uapi::control::{Card, ToRank};
use unisono_uapi::launch::{Exit, ToAgent};
use unisono_uapi::named::PeerNews;
use unisono_uapi::spawn::{Outcome, Spawn};
use unisono_uapi::{MAX_RANKS, MOST_MODULES, Rank};

/// How long a parent waits for ranks that are stopped to meet its guest.
const MEETING_PATIENCE: Duration = Duration::from_secs(2);
const ENDING: &str = "the job is being ended";
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 30);

enum Stage {
    /// Its host's agent has yet to answer.
    Waiting(Spawn),
    Started,
    /// It has joined, and these ranks have yet to hear of it.
    Meeting(HashSet<Rank>),
}

struct Pending {
    parent: Rank,
    host: usize,
    stage: Stage,
    timeout: Duration,
    due: Instant,
}

#[derive(Default)]
pub struct Guests {
    asked_for: u32,
    /// Those whose parents wait.
    pending: BTreeMap<Rank, Pending>,
    joined: HashSet<Rank>,
}

impl Guests {
    /// Resolves when [`Job::hurry_guests`] is due.
    pub async fn due(&self) {
        match self.pending.values().map(|guest| guest.due).min() {
            Some(due) => tokio::time::sleep_until(due).await,
            None => std::future::pending().await,
        }
    }
}

impl Job {
    /// Whether the other ranks know of `rank`, so that its end is the job's affair.
    pub(super) fn is_member(&self, rank: Rank) -> bool {
        rank.0 < self.size || self.guests.joined.contains(&rank)
    }

    fn answer(&self, parent: Rank, outcome: Outcome) {
        let host = self.hosts.iter().find(|host| host.has(parent));
        host.inspect(|host| host.agent.send(&ToAgent::Spawned(parent, outcome.clone())));
    }

    fn conclude_guest(&mut self, guest: Rank, outcome: Outcome) {
        if let Some(Pending { parent, .. }) = self.guests.pending.remove(&guest) {
            self.answer(parent, outcome);
        }
    }

    /// The agent for a guest on `node`, which may have to be started.
    fn host_for(&mut self, node: &str) -> Result<usize, String> {
        let is_serving = |host: &Host| !host.is_dismissed && !host.is_finished;
        let load = self
            .hosts
            .iter()
            .filter(|host| is_serving(host))
            .map(|host| (host.machine, host.running));
        let machine = self.territory.choose(node, &load.collect())?;
        if let Some(index) =
            self.hosts.iter().position(|host| host.machine == machine && is_serving(host))
        {
            return Ok(index);
        }
        let assignment = Assignment { machine, ranks: Vec::new(), forwards: false };
        let started = Host::start(self.hosts.len(), assignment, &self.territory, &self.summons);
        self.hosts.push(started.map_err(|error| format!("{error:#}"))?);
        Ok(self.hosts.len() - 1)
    }

    pub(super) fn spawn(&mut self, parent: Rank, spawn: Spawn, timeout: Duration) {
        let guest = Rank(self.size + MOST_MODULES + self.guests.asked_for);
        let host = match guest.0 {
            _ if self.ending.is_some() => Err(ENDING.into()),
            MAX_RANKS.. => Err(format!("the job has used up its {MAX_RANKS} rank numbers")),
            _ => self.host_for(&spawn.node),
        };
        let Ok(host) = host.map_err(|why| self.answer(parent, Err(why))) else { return };
        let (stage, due) = (Stage::Waiting(spawn), Instant::now() + timeout.min(LONGEST_TIMEOUT));
        self.guests.asked_for += 1;
        self.guests.pending.insert(guest, Pending { parent, host, stage, timeout, due });
        self.hosts[host].running += 1;
        self.start_guests_of(host);
    }

    /// Starts the guests that wait for a host, if its agent has answered.
    pub(super) fn start_guests_of(&mut self, index: usize) {
        let Host { site: Some(_), is_dismissed: false, is_briefed, .. } = self.hosts[index] else {
            return;
        };
        if !is_briefed {
            self.brief(index, Vec::new());
        }
        for (&guest, pending) in self.guests.pending.iter_mut().filter(|(_, it)| it.host == index) {
            if let Stage::Waiting(spawn) = &mut pending.stage {
                self.hosts[index].ranks.push(guest.0);
                self.hosts[index].agent.send(&ToAgent::Spawn(
                    guest,
                    pending.parent,
                    std::mem::take(spawn),
                ));
                pending.stage = Stage::Started;
            }
        }
    }

    pub(super) fn introduce_guest(&mut self, index: usize, guest: Rank, card: Card) {
        // One that has come too late is being killed.
        let Some(pending @ Pending { stage: Stage::Started, .. }) =
            self.guests.pending.get_mut(&guest)
        else {
            return;
        };
        (pending.stage, pending.due) =
            (Stage::Meeting(self.present.clone()), Instant::now() + MEETING_PATIENCE);
        self.guests.joined.insert(guest);
        self.present.insert(guest);
        let about = self.hosts[index].site.as_ref().map(|site| site.host.clone());
        let message = ToRank::Peer(PeerNews::Came { rank: guest, epoch: 0, card, is_near: false });
        self.publish(News { message, about });
    }

    /// `rank` has met `guest`, or with `None` needs to meet nobody any more.
    pub(super) fn note_meeting(&mut self, rank: Rank, guest: Option<Rank>) {
        let mut known_to_all = Vec::new();
        for (&it, pending) in
            self.guests.pending.iter_mut().filter(|(it, _)| guest.is_none_or(|guest| guest == **it))
        {
            if let Stage::Meeting(strangers) = &mut pending.stage {
                strangers.remove(&rank);
                known_to_all.extend(strangers.is_empty().then_some(it));
            }
        }
        known_to_all.into_iter().for_each(|guest| self.conclude_guest(guest, Ok(guest)));
    }

    /// A guest has ended without joining.
    pub(super) fn mourn_guest(&mut self, guest: Rank, exit: &Exit) {
        let when =
            if matches!(exit, Exit::NotStarted(..)) { "" } else { " before it had joined the job" };
        self.conclude_guest(guest, Err(format!("it {}{when}", verdict::describe(exit))));
    }

    /// A host is lost, and with it the guests that had yet to join.
    pub(super) fn lose_guests_of(&mut self, index: usize, why: &str) {
        let lost = self
            .guests
            .pending
            .iter()
            .filter(|(guest, it)| it.host == index && !self.is_member(**guest));
        for guest in Vec::from_iter(lost.map(|(&guest, _)| guest)) {
            self.conclude_guest(guest, Err(why.into()));
        }
    }

    /// Gives up the guests that have no process yet, and so would miss a signal.
    pub(super) fn turn_away_waiting_guests(&mut self) {
        let waiting =
            self.guests.pending.extract_if(.., |_, it| matches!(it.stage, Stage::Waiting(_)));
        for (_, Pending { parent, host, .. }) in Vec::from_iter(waiting) {
            self.hosts[host].running -= 1;
            self.answer(parent, Err(ENDING.into()));
            self.dismiss_idle_agents();
        }
    }

    /// Answers the parents that have waited long enough.
    pub(super) fn hurry_guests(&mut self) {
        let late = self.guests.pending.extract_if(.., |_, guest| guest.due <= Instant::now());
        for (guest, Pending { parent, host, stage, timeout, .. }) in Vec::from_iter(late) {
            match stage {
                Stage::Waiting(_) => self.hosts[host].running -= 1,
                Stage::Started => self.hosts[host].agent.send(&ToAgent::Kill(guest)),
                Stage::Meeting(_) => {}
            }
            let outcome = self.is_member(guest).then_some(guest);
            self.answer(
                parent,
                outcome.ok_or_else(|| format!("it had not joined after {timeout:?}")),
            );
        }
        self.dismiss_idle_agents();
    }
}
