//! One job's names and sets, wherever they are served. No I/O, and no clock of its own.

use foldhash::{HashMap, HashSet};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use unisono_drivers::Nanos;
use unisono_uapi::Rank;
use unisono_uapi::names::*;

/// A watcher that takes longer over a change holds nobody up any more: its copy lapses.
pub const WATCHER_PATIENCE: Nanos = 1_000_000_000;

/// All that goes when a rank does.
#[derive(Debug, Default)]
struct Account {
    /// Its claims, joins and watches.
    held: HashSet<Request>,
    /// Its waiting look-ups, by number.
    waits: HashMap<u64, Name>,
}

#[derive(Debug, Default)]
struct Set {
    members: BTreeSet<Holder>,
    /// The version of its latest change.
    version: u64,
    /// Each watcher, and the version that it is known to have.
    watchers: BTreeMap<Rank, u64>,
    /// The same, with the slowest first.
    by_version: BTreeSet<(u64, Rank)>,
    /// The joins and leaves whose answers wait for a version to be seen, oldest first.
    held_back: VecDeque<(u64, Rank, u64)>,
}

impl Set {
    /// Notes the version that `rank` has, or that it no longer watches.
    fn mark(&mut self, rank: Rank, version: Option<u64>) {
        self.watchers.remove(&rank).map(|old| self.by_version.remove(&(old, rank)));
        self.watchers.extend(version.map(|version| (rank, version)));
        self.by_version.extend(version.map(|version| (version, rank)));
    }

    /// The slowest watcher, if it lacks `version`.
    fn laggard(&self, version: u64) -> Option<Rank> {
        self.by_version.first().filter(|(seen, _)| *seen < version).map(|&(_, rank)| rank)
    }
}

/// The service's state.
#[derive(Debug, Default)]
pub struct Table {
    /// A name has two holders only if services that could not reach each other both granted it.
    /// The first is then the one that is found.
    holders: HashMap<Name, BTreeSet<Holder>>,
    waiters: HashMap<Name, BTreeSet<(Rank, u64)>>,
    sets: HashMap<Name, Set>,
    accounts: HashMap<Rank, Account>,
    /// Counts the changes of all sets.
    version: u64,
    /// When each change that went to a watcher must have been seen, soonest first.
    deadlines: VecDeque<(Nanos, Name, u64)>,
    mail: Vec<(Rank, FromService)>,
}

impl Table {
    /// Takes a message from `rank`.
    pub fn hear(&mut self, rank: Rank, message: ToService, now: Nanos) {
        match message {
            ToService::Ask(number, request) => {
                if let Some(answer) = self.serve(rank, number, request, now) {
                    self.mail.push((rank, FromService::Answer(number, answer)));
                }
            }
            ToService::Withdraw(number) => {
                let waits = self.accounts.get_mut(&rank).map(|account| &mut account.waits);
                if let Some(name) = waits.and_then(|waits| waits.remove(&number)) {
                    remove_from(&mut self.waiters, &name, (rank, number));
                }
            }
            ToService::Seen(name, version) => {
                let Some(set) = self.sets.get_mut(&name) else { return };
                if set.watchers.get(&rank).is_some_and(|&seen| seen < version) {
                    set.mark(rank, Some(version.min(set.version)));
                    self.review(&name);
                }
            }
            ToService::Restore(request) => {
                let is_holding = matches!(request, Request::Claim(..) | Request::Join(..));
                if is_holding && self.admit(rank, &request).is_ok() {
                    self.apply(rank, &request, now);
                }
            }
        }
    }

    /// Lets go of all that `rank` holds or waits for.
    pub fn forget(&mut self, rank: Rank, now: Nanos) {
        let Some(Account { held, waits }) = self.accounts.remove(&rank) else { return };
        waits
            .iter()
            .for_each(|(&number, name)| remove_from(&mut self.waiters, name, (rank, number)));
        let (watches, rest): (Vec<_>, _) =
            held.iter().partition(|request| matches!(request, Request::Watch(_)));
        for undo in watches.into_iter().chain(rest).filter_map(Request::opposite) {
            self.apply(rank, &undo, now);
        }
        self.accounts.remove(&rank);
    }

    /// When [`tick`](Self::tick) is next due.
    pub fn deadline(&self) -> Option<Nanos> {
        self.deadlines.front().map(|&(due, ..)| due)
    }

    /// Gives up on the watchers that are late.
    pub fn tick(&mut self, now: Nanos) {
        while let Some((_, name, version)) = self.deadlines.pop_front_if(|(due, ..)| *due <= now) {
            while let Some(rank) = self.sets.get(&name).and_then(|set| set.laggard(version)) {
                self.mail.push((rank, FromService::Lapsed(name.clone())));
                self.apply(rank, &Request::Unwatch(name.clone()), now);
            }
        }
    }

    /// What is to be sent, and to whom, in order.
    pub fn take_mail(&mut self) -> Vec<(Rank, FromService)> {
        std::mem::take(&mut self.mail)
    }

    /// Who holds `name`.
    pub fn holder(&self, name: &Name) -> Option<Holder> {
        self.holders.get(name)?.first().copied()
    }

    /// The version of the latest change to any set.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Whether every watcher of `set` has its changes up to `version`.
    pub fn has_spread(&self, set: &Name, version: u64) -> bool {
        self.sets.get(set).is_none_or(|set| set.laggard(version.min(set.version)).is_none())
    }

    /// The ranks that hold or wait for anything, or once did.
    pub fn clients(&self) -> impl Iterator<Item = Rank> {
        self.accounts.keys().copied()
    }

    /// The claims and joins of `rank`.
    pub fn holdings(&self, rank: Rank) -> impl Iterator<Item = &Request> {
        let held = self.accounts.get(&rank).into_iter().flat_map(|account| &account.held);
        held.filter(|request| !matches!(request, Request::Watch(_)))
    }

    /// How much of [`MAX_ENTRIES`] `rank` has used.
    pub fn entries(&self, rank: Rank) -> usize {
        self.accounts.get(&rank).map_or(0, |account| account.held.len() + account.waits.len())
    }

    /// Whether `request` is within the limits.
    pub fn admit(&self, rank: Rank, request: &Request) -> Result<(), Refusal> {
        request.name().check()?;
        let is_new = || self.accounts.get(&rank).is_none_or(|it| !it.held.contains(request));
        let is_crowded =
            |set| self.sets.get(set).is_some_and(|set| set.members.len() >= MAX_MEMBERS);
        if request.adds_entry() && self.entries(rank) >= MAX_ENTRIES && is_new() {
            Err(Refusal::TooMany)
        } else if matches!(request, Request::Join(set, _) if is_crowded(set)) && is_new() {
            Err(Refusal::Crowded)
        } else {
            Ok(())
        }
    }

    /// Returns the answer, unless that comes later.
    fn serve(&mut self, rank: Rank, number: u64, request: Request, now: Nanos) -> Option<Answer> {
        let holder = self.holder(request.name());
        if let (Request::Lookup(_) | Request::Await(_), Some(holder)) = (&request, holder) {
            return Some(Answer::Found(holder));
        } else if let Err(refusal) = self.admit(rank, &request) {
            return Some(Answer::Refused(refusal));
        }
        match (&request, holder) {
            (Request::Lookup(_), None) => Some(Answer::Missing),
            (Request::Await(name), None) => {
                self.hear(rank, ToService::Withdraw(number), now);
                self.accounts.entry(rank).or_default().waits.insert(number, name.clone());
                self.waiters.entry(name.clone()).or_default().insert((rank, number));
                None
            }
            (&Request::Claim(_, id), Some(holder)) if holder != (Holder { rank, id }) => {
                Some(Answer::Taken(holder))
            }
            (Request::Watch(name), _) => {
                self.apply(rank, &request, now);
                let members = self.sets[name].members.iter().copied().collect();
                self.mail.push((rank, FromService::Members(number, name.clone(), members)));
                Some(Answer::Done)
            }
            (Request::Join(name, _) | Request::Leave(name, _), _) => {
                self.apply(rank, &request, now);
                let set = self.sets.get_mut(name).filter(|set| set.laggard(set.version).is_some());
                let Some(set) = set else { return Some(Answer::Done) };
                set.held_back.push_back((set.version, rank, number));
                None
            }
            _ => {
                self.apply(rank, &request, now);
                Some(Answer::Done)
            }
        }
    }

    /// Makes the change that `request` asks for, and tells those who wait for it or watch it.
    pub fn apply(&mut self, rank: Rank, request: &Request, now: Nanos) {
        let held = &mut self.accounts.entry(rank).or_default().held;
        match request {
            Request::Claim(..) | Request::Join(..) | Request::Watch(_) => {
                held.insert(request.clone());
            }
            _ => _ = request.opposite().map(|undone| held.remove(&undone)),
        }
        match *request {
            Request::Claim(ref name, id) => self.grant(name, Holder { rank, id }),
            Request::Release(ref name, id) => {
                remove_from(&mut self.holders, name, Holder { rank, id })
            }
            Request::Join(ref name, id) => self.change(name, Holder { rank, id }, true, now),
            Request::Leave(ref name, id) => self.change(name, Holder { rank, id }, false, now),
            Request::Watch(ref name) => {
                let set = self.sets.entry(name.clone()).or_default();
                // One that watches already still owes word of the changes before this copy.
                set.mark(rank, Some(*set.watchers.get(&rank).unwrap_or(&set.version)));
            }
            Request::Unwatch(ref name) => {
                self.sets.get_mut(name).into_iter().for_each(|set| set.mark(rank, None));
                self.review(name);
            }
            Request::Lookup(_) | Request::Await(_) => {}
        }
    }

    fn grant(&mut self, name: &Name, holder: Holder) {
        self.holders.entry(name.clone()).or_default().insert(holder);
        for (rank, number) in self.waiters.remove(name).unwrap_or_default() {
            self.accounts.get_mut(&rank).map(|account| account.waits.remove(&number));
            self.mail.push((rank, FromService::Answer(number, Answer::Found(holder))));
        }
    }

    fn change(&mut self, name: &Name, member: Holder, is_in: bool, now: Nanos) {
        let set = self.sets.entry(name.clone()).or_default();
        if if is_in { set.members.insert(member) } else { set.members.remove(&member) } {
            self.version += 1;
            set.version = self.version;
            let change =
                FromService::Change { set: name.clone(), version: set.version, member, is_in };
            self.mail.extend(set.watchers.keys().map(|&rank| (rank, change.clone())));
            if !set.watchers.is_empty() {
                self.deadlines.push_back((now + WATCHER_PATIENCE, name.clone(), set.version));
            }
        }
        self.review(name);
    }

    /// Sends the answers that no watcher holds back any more, and drops a set that is not in use.
    fn review(&mut self, name: &Name) {
        let Some(set) = self.sets.get_mut(name) else { return };
        while let Some(&(version, rank, number)) = set.held_back.front()
            && set.laggard(version).is_none()
        {
            set.held_back.pop_front();
            self.mail.push((rank, FromService::Answer(number, Answer::Done)));
        }
        if set.members.is_empty() && set.watchers.is_empty() {
            self.sets.remove(name);
        }
        let is_seen = |(_, name, version): &mut (Nanos, Name, u64)| {
            self.sets.get(name).is_none_or(|set| set.laggard(*version).is_none())
        };
        while self.deadlines.pop_front_if(is_seen).is_some() {}
    }
}

fn remove_from<T: Ord>(lists: &mut HashMap<Name, BTreeSet<T>>, name: &Name, item: T) {
    if lists.get_mut(name).is_some_and(|list| list.remove(&item) && list.is_empty()) {
        lists.remove(name);
    }
}
