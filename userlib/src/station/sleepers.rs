//! The futures that are pending on an endpoint, and who watches the transports for them.
//!
//! Up to two of them are *lookouts*, which have themselves polled again at once, as a blocking wait
//! spins. The rest sleep, and whoever takes in what they wait for wakes them. When all is quiet the
//! lookouts sleep too, and the keeper or a poller takes their place.

use crate::protocol::{Engine, Interest, Listing, Sleeper};
use foldhash::HashSet;
use slab::Slab;
use std::collections::BTreeSet;
use std::task::Waker;
use std::time::{Duration, Instant};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Nanos, Transport, now};

/// The keeper runs none of the program's operators, so their futures look this often themselves.
const OPERATOR_INTERVAL: Duration = Duration::from_millis(1);
/// The transports are told this often whose loss would end a sleep.
const WATCH_INTERVAL: Nanos = 200_000_000;

#[derive(Debug)]
struct Sleep {
    waker: Waker,
    interest: Interest,
    listing: Option<Listing>,
    until: Option<Instant>,
    /// Its index in [`Sleepers::asleep`].
    at: usize,
}

#[derive(Debug, Default)]
pub struct Sleepers {
    /// An entry for each pending future.
    table: Slab<Option<Sleep>>,
    asleep: Vec<Sleeper>,
    /// Those asleep whose interest the protocol does not list.
    unlisted: HashSet<Sleeper>,
    deadlines: BTreeSet<(Instant, Sleeper)>,
    /// The longest serving, and the latest to come. A task that receives in a loop keeps taking the
    /// second place, and so wakes nobody to stand in between its messages.
    lookouts: [Option<Sleeper>; 2],
    seen: Counts,
    next_watch: Nanos,
    /// To be woken once the station is left, as a waker may run any code.
    pub woken: Vec<Waker>,
    /// Likewise to be dropped.
    pub spent: Vec<Waker>,
    latest_woken: Option<Sleeper>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    upheavals: u64,
    finished: u64,
    names: u64,
}

impl Sleepers {
    #[inline]
    pub fn has_any(&self) -> bool {
        !self.asleep.is_empty()
    }

    #[inline]
    pub fn is_asleep(&self, future: Sleeper) -> bool {
        self.table[future as usize].is_some()
    }

    /// Whether no future is pending but `own`.
    #[inline]
    pub fn is_alone(&self, own: Option<Sleeper>) -> bool {
        self.table.len() == usize::from(own.is_some())
    }

    #[inline]
    pub fn has_lookout(&self) -> bool {
        self.lookouts != [None; 2]
    }

    #[inline]
    pub fn is_lookout(&self, future: Sleeper) -> bool {
        self.lookouts.contains(&Some(future))
    }

    /// Takes on a future that is pending for the first time, as a lookout.
    #[inline]
    pub fn enrol(&mut self) -> Sleeper {
        let future = self.table.insert(None) as Sleeper;
        self.appoint(future);
        future
    }

    /// `future` must be about to be polled.
    #[inline]
    pub fn appoint(&mut self, future: Sleeper) {
        self.lookouts[usize::from(self.lookouts[0].is_some())] = Some(future);
    }

    /// Makes a sleeper the lookout: one that is being woken anyway, if there is one.
    pub fn find_lookout(&mut self, engine: &mut Engine<Lanes>) {
        if self.woken.is_empty() || self.latest_woken.is_none() {
            self.asleep.last().copied().into_iter().for_each(|future| self.wake(future, engine));
        }
        self.lookouts[0] = self.latest_woken.take();
    }

    /// They have all been woken, and each finds its place again when it is polled.
    pub fn dismiss_lookouts(&mut self) {
        self.lookouts = [None; 2];
    }

    /// Forgets a future that is awake.
    #[inline]
    pub fn release(&mut self, future: Sleeper) {
        self.table.try_remove(future as usize);
        for place in self.lookouts.iter_mut().chain([&mut self.latest_woken]) {
            place.take_if(|it| *it == future);
        }
    }

    /// Has `waker` woken by anything from now on that may end `future`'s wait.
    pub fn lull(
        &mut self,
        future: Sleeper,
        waker: Waker,
        interest: Interest,
        mut until: Option<Instant>,
        engine: &mut Engine<Lanes>,
    ) {
        self.collect(engine);
        let listing = engine.core.list(interest, future);
        if listing.is_none() {
            self.unlisted.insert(future);
        }
        if matches!(interest, Interest::Task(_)) && engine.groups().calls_back() {
            until = until.into_iter().chain([Instant::now() + OPERATOR_INTERVAL]).min();
        }
        self.deadlines.extend(until.map(|until| (until, future)));
        let sleep = Sleep { waker, interest, listing, until, at: self.asleep.len() };
        self.table[future as usize] = Some(sleep);
        self.asleep.push(future);
    }

    /// Ends a future's sleep without waking it. The waker must be dropped outside the station.
    pub fn rouse(&mut self, future: Sleeper, engine: &mut Engine<Lanes>) -> Option<Waker> {
        self.take_due(engine);
        self.unlist(future, engine)
    }

    fn unlist(&mut self, future: Sleeper, engine: &mut Engine<Lanes>) -> Option<Waker> {
        let sleep = self.table[future as usize].take()?;
        self.asleep.swap_remove(sleep.at);
        if let Some(Some(moved)) = self.asleep.get(sleep.at).map(|&it| &mut self.table[it as usize])
        {
            moved.at = sleep.at;
        }
        match (sleep.listing, sleep.interest) {
            (Some(listing), _) => engine.core.interests.unlist(listing, future),
            (None, Interest::Task(_) | Interest::Names) => _ = self.unlisted.remove(&future),
            (None, _) => {}
        }
        sleep.until.into_iter().for_each(|until| _ = self.deadlines.remove(&(until, future)));
        Some(sleep.waker)
    }

    fn wake(&mut self, future: Sleeper, engine: &mut Engine<Lanes>) {
        if let Some(waker) = self.unlist(future, engine) {
            self.woken.push(waker);
            self.latest_woken = Some(future);
        }
    }

    fn take_due(&mut self, engine: &mut Engine<Lanes>) {
        let mut due = std::mem::take(&mut engine.core.interests.due);
        for future in due.drain(..) {
            self.table[future as usize].iter_mut().for_each(|sleep| sleep.listing = None);
            self.wake(future, engine);
        }
        engine.core.interests.due = due;
    }

    /// Finds the sleepers that are to be [woken](Self::woken).
    pub fn collect(&mut self, engine: &mut Engine<Lanes>) {
        self.take_due(engine);
        let core = &engine.core;
        let (upheavals, names) = (core.interests.upheavals, core.names.changes());
        let seen =
            std::mem::replace(&mut self.seen, Counts { upheavals, finished: core.finished, names });
        while let Some(&future) = self.asleep.last().filter(|_| upheavals != seen.upheavals) {
            self.wake(future, engine);
        }
        if self.seen != seen && !self.unlisted.is_empty() {
            let is_met = |future: &Sleeper| match self.interest_of(*future) {
                Some(Interest::Task(id)) => engine.groups().is_done(id),
                _ => names != seen.names,
            };
            let met: Vec<_> = self.unlisted.iter().copied().filter(is_met).collect();
            met.into_iter().for_each(|future| self.wake(future, engine));
        }
        while let Some(&(_, future)) = self.deadlines.first().filter(|it| it.0 <= Instant::now()) {
            self.wake(future, engine);
        }
    }

    fn interest_of(&self, future: Sleeper) -> Option<Interest> {
        self.table[future as usize].as_ref().map(|sleep| sleep.interest)
    }

    /// Arms the transports, and returns the longest sleep that is safe for them and the sleepers.
    pub fn arm(&self, engine: &mut Engine<Lanes>) -> Option<Nanos> {
        let left = self.deadlines.first().map(|(until, _)| super::wait::nanos_until(*until));
        engine.arm().into_iter().chain(left).min()
    }

    /// Tells the transports which peers the sleepers depend on, as the protocol does for receives.
    #[inline]
    pub fn watch_peers(&mut self, engine: &mut Engine<Lanes>) {
        if !self.has_any() || now() < self.next_watch {
            return;
        }
        self.next_watch = now() + WATCH_INTERVAL;
        let mut sources = HashSet::default();
        for interest in self.asleep.iter().filter_map(|&future| self.interest_of(future)) {
            match interest {
                Interest::Message(pattern) if pattern.source().is_some() => {
                    sources.extend(pattern.source())
                }
                Interest::Message(pattern) => engine.core.awaited = Some(pattern),
                _ => {}
            }
        }
        sources.remove(&engine.core.rank);
        sources.into_iter().for_each(|peer| engine.transport.watch(peer));
    }
}
