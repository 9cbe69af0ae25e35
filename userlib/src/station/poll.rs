//! One poll of a future: try, spin as a lookout, or go to sleep. And what a visit owes the sleepers.

use super::wait::{Habits, chore_interval, is_probe_due};
use super::{Attempt, Look, SUMMONED, Shared, Station, Visit, WATCHED};
use crate::matching::Pattern;
use crate::protocol::{Engine, Interest, Region, Sleeper};
use crate::{Plain, Status};
use std::cell::RefCell;
use std::task::Waker;
use std::time::Instant;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Nanos, Transport, now};
use unisono_uapi::status::Activity;

/// Attempts in one poll, while each moves something. An endpoint's only future makes them all, as
/// a trip through the executor takes as long as a message between cores.
const ATTEMPTS_PER_POLL: u32 = 16;
const BRIEF_SPINS: u32 = 32;
/// Polls between looks at the clock and at other peers, on a core of our own.
const POLLS_PER_LOOK: u32 = 8;
/// After so many futures in a row were ready at once, one yields, so that a flood of messages
/// starves no other task.
const LONGEST_STREAK: u32 = 128;
/// A future that is polled unwoken this soon after going to sleep has an executor that spins.
const SPINNING_EXECUTOR: Nanos = 20_000;

thread_local! {
    /// What lookouts have learnt about this thread's core. A task may move, and the core does not.
    static HABITS: RefCell<Habits> = const { RefCell::new(Habits::new()) };
}

/// [`Habits::linger`] for an operation that is about to become a future. On a core of its own that
/// lasts about as long as a trip through an executor.
#[inline]
pub fn linger_as_future(tries: &mut u32, is_for_neighbour: &dyn Fn() -> bool) -> bool {
    HABITS.with_borrow_mut(|habits| {
        (habits.is_core_shared() || *tries < BRIEF_SPINS) && habits.linger(tries, is_for_neighbour)
    })
}

/// What a future waits for.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub interest: Interest,
    pub deadline: Option<Instant>,
}

/// How a poll ends.
pub enum Turn<R> {
    Ready(R),
    TimedOut,
    /// The future is to be polled again soon.
    Again,
    /// The same, after a [`Pause`].
    Later(Pause),
    Asleep,
}

/// A chance for other threads to run, which is given outside the station.
pub struct Pause {
    time: Nanos,
    waited: Nanos,
    is_probe: bool,
}

impl Pause {
    pub fn take(self) {
        HABITS.with_borrow_mut(|habits| habits.pause(self.time, self.waited, self.is_probe));
    }
}

/// The lookouts' spinning since anything last moved.
#[derive(Debug, Default)]
pub struct Vigil {
    /// 0 until the next look.
    since: Nanos,
    next_probe: Nanos,
    polls_until_look: u32,
    polls_per_look: u32,
    streak: u32,
    /// The lookouts have just gone to sleep, and nobody has taken their place yet.
    is_ended: bool,
    /// When a future last went to sleep.
    ended_at: Nanos,
}

impl Vigil {
    #[inline]
    fn restart(&mut self) {
        (self.since, self.polls_until_look) = (0, self.polls_per_look);
    }
}

impl Visit<'_> {
    /// Polls the future that is known as `own`, once it has been pending. A waker that it had is
    /// left in `stale`, to be dropped outside the station.
    #[inline(always)]
    pub fn poll<R>(
        &mut self,
        own: &mut Option<Sleeper>,
        goal: &Goal,
        (waker, stale): (&Waker, &mut Option<Waker>),
        attempt: &mut impl FnMut(&mut Engine<Lanes>, Look) -> Attempt<R>,
    ) -> Turn<R> {
        let station = &mut *self.station;
        match *own {
            Some(future) if station.sleepers.is_asleep(future) => *stale = station.disturb(future),
            None if station.vigil.streak >= LONGEST_STREAK => {
                station.vigil.streak = 0;
                return Turn::Again;
            }
            _ => {}
        }
        station.engine.transport.flush(Flush::All);
        let may_linger = station.vigil.polls_per_look > 0 && station.sleepers.is_alone(*own);
        // Each change that `look` makes is followed by another attempt.
        let mut verdict = None;
        let turn = 'poll: loop {
            let look = if verdict.is_some() { Look::Thorough } else { Look::Quick };
            for _ in 0..ATTEMPTS_PER_POLL {
                match attempt(&mut station.engine, look) {
                    Attempt::Done(result) => break 'poll Turn::Ready(result),
                    Attempt::Pending(true) => station.vigil.since = 0,
                    Attempt::Pending(false) if may_linger && look == Look::Quick => {
                        std::hint::spin_loop()
                    }
                    Attempt::Pending(false) => break,
                }
            }
            match verdict {
                Some(Turn::TimedOut) => break Turn::TimedOut,
                Some(turn) => return turn,
                None => {}
            }
            let future = *own.get_or_insert_with(|| station.enrol());
            let is_over = goal.deadline.is_some_and(|deadline| deadline <= Instant::now());
            if !is_over && station.spins_on(future) {
                return Turn::Again;
            }
            verdict = Some(station.look(self.shared, future, goal, waker, is_over));
        };
        station.vigil.streak += 1;
        if let Some(future) = own.take() {
            if station.sleepers.is_asleep(future) {
                // It is this poll's waker, so this is not its last clone.
                drop(station.sleepers.rouse(future, &mut station.engine));
            }
            station.sleepers.release(future);
        }
        turn
    }

    /// Receives a short message that is there already, with no future, unless it is time to yield.
    #[inline(always)]
    pub fn receive_at_once<T: Plain>(
        &mut self,
        pattern: Pattern,
        room: &mut [T],
    ) -> Option<Status> {
        let Station { engine, vigil, .. } = &mut *self.station;
        if vigil.streak >= LONGEST_STREAK {
            return None;
        }
        // SAFETY: the region is borrowed for this call.
        let status = unsafe { engine.try_receive_short(pattern, Region::of_mut(room)) }?;
        vigil.streak += 1;
        Some(status)
    }

    /// Forgets a pending future. Its waker is dropped once the station is left.
    pub fn forget_future(&mut self, future: Sleeper) {
        let Station { sleepers, engine, .. } = &mut *self.station;
        let waker = sleepers.rouse(future, engine);
        sleepers.spent.extend(waker);
        sleepers.release(future);
    }
}

/// Those to be woken once the station is left. One alone needs no allocation.
#[derive(Default)]
pub(super) struct Woken {
    futures: (Option<Waker>, Vec<Waker>),
    _spent: Vec<Waker>,
    has_keeper: bool,
}

impl Woken {
    pub fn take(station: &mut Station) -> Self {
        let woken = &mut station.sleepers.woken;
        let futures = (woken.pop(), if woken.is_empty() { Vec::new() } else { woken.split_off(0) });
        Self { futures, _spent: std::mem::take(&mut station.sleepers.spent), has_keeper: false }
    }

    pub fn wake(self, shared: &Shared) {
        if self.has_keeper {
            shared.gate.post(SUMMONED);
            shared.pace.summon();
        }
        self.futures.1.into_iter().chain(self.futures.0).for_each(Waker::wake);
    }
}

impl Station {
    /// Ends a visit with somebody watching for the sleepers.
    pub(super) fn hand_over(&mut self, shared: &Shared) -> Woken {
        self.sleepers.collect(&mut self.engine);
        let has_keeper = self.relieve(shared);
        self.serve_poller(shared);
        if !self.sleepers.has_any() && !self.is_poller_armed() {
            shared.gate.take(WATCHED);
        }
        Woken { has_keeper, ..Woken::take(self) }
    }

    /// What the program does while the keeper stands in.
    pub(super) fn activity_while_away(&self) -> Activity {
        match self.sleepers.has_any() {
            true => Activity::Waiting { quiet_ms: (now() - self.vigil.ended_at) / 1_000_000 },
            false => Activity::Computing,
        }
    }

    #[inline]
    fn enrol(&mut self) -> Sleeper {
        self.vigil.streak = 0;
        self.vigil.restart();
        self.sleepers.enrol()
    }

    /// Ends the sleep of a future that is polled unwoken.
    #[cold]
    fn disturb(&mut self, future: Sleeper) -> Option<Waker> {
        if !self.sleepers.has_lookout() && now() - self.vigil.ended_at < SPINNING_EXECUTOR {
            self.vigil.restart();
        }
        self.sleepers.rouse(future, &mut self.engine)
    }

    /// Whether `future` is a lookout that need not look around yet.
    #[inline(always)]
    fn spins_on(&mut self, future: Sleeper) -> bool {
        if !self.sleepers.has_lookout() {
            self.sleepers.appoint(future);
        }
        if self.vigil.polls_until_look == 0 || !self.sleepers.is_lookout(future) {
            return false;
        }
        self.vigil.polls_until_look -= 1;
        // Its own attempt may have polled only its own peer.
        if self.sleepers.has_any() && self.engine.progress(Flush::All) {
            self.vigil.since = 0;
        }
        true
    }

    /// The slow part of a poll.
    #[inline(never)]
    fn look<R>(
        &mut self,
        shared: &Shared,
        future: Sleeper,
        goal: &Goal,
        waker: &Waker,
        is_over: bool,
    ) -> Turn<R> {
        if is_over || self.sleepers.is_lookout(future) {
            let pause = self.keep_vigil(is_over);
            match pause {
                _ if is_over => return Turn::TimedOut,
                Some(pause) => return Turn::Later(pause),
                None => self.sleepers.dismiss_lookouts(),
            }
        }
        self.sleepers.lull(future, waker.clone(), goal.interest, goal.deadline, &mut self.engine);
        shared.gate.post(WATCHED);
        self.vigil.ended_at = now();
        self.vigil.is_ended = !self.sleepers.has_lookout();
        Turn::Asleep
    }

    /// Polls every peer and does the chores that are due. Returns `None` if it is time to sleep.
    fn keep_vigil(&mut self, is_over: bool) -> Option<Pause> {
        let time = now();
        let waited = if self.vigil.since == 0 { 0 } else { time - self.vigil.since };
        // With no spinning at all, the chores are left to whoever takes the lookout's place.
        if (self.spin != Some(0) || is_over) && time - self.last_chores >= chore_interval(waited) {
            self.last_chores = time;
            self.attend(Activity::Messaging);
        }
        let has_moved = self.engine.progress(Flush::All);
        let vigil = &mut self.vigil;
        if has_moved || vigil.since == 0 {
            (vigil.since, vigil.next_probe) = (time, Habits::FIRST_PROBE);
        }
        let waited = time - vigil.since;
        let (is_shared, is_hogged) =
            HABITS.with_borrow(|it| (it.is_core_shared(), it.is_hogged(time)));
        vigil.polls_per_look = if self.spin == Some(0) || is_shared { 0 } else { POLLS_PER_LOOK };
        if !has_moved && self.spin.is_some_and(|spin| waited >= spin || is_hogged) {
            vigil.polls_until_look = 0;
            return None;
        }
        vigil.polls_until_look = vigil.polls_per_look;
        let is_probe = self.spin.is_some() && is_probe_due(&mut vigil.next_probe, waited);
        Some(Pause { time, waited, is_probe })
    }

    /// Sees to it that somebody watches for the sleepers. Returns whether that must be the keeper.
    fn relieve(&mut self, shared: &Shared) -> bool {
        let is_driven = self.is_driven();
        let is_ended = std::mem::take(&mut self.vigil.is_ended);
        if !self.sleepers.has_any() {
            return false;
        }
        if !self.sleepers.has_lookout() {
            if is_ended || is_driven && self.spin == Some(0) {
                return !is_driven;
            }
            self.sleepers.find_lookout(&mut self.engine);
            self.vigil.restart();
        }
        // A lookout's task may be busy with something else, and then the keeper steps in soon.
        if self.sleepers.has_any() {
            shared.pace.hurry();
        }
        false
    }
}
