//! Waiting: spin, then yield if the core is shared, then sleep.

use super::grace::Grace;
use super::pace::SLOW_TICK;
use super::{PARKED, Shared, Station, Visit};
use crate::protocol::{Core, Engine, OpId};
use std::mem::MaybeUninit;
use std::time::Instant;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Nanos, Transport, now, unix};
use unisono_uapi::status::Activity;

/// Attempts between looks at the clock and at other peers, on a core of our own.
const SPINS_PER_LOOK: u32 = 32;
/// How long a wait may watch shared memory alone.
const LINGERING_SPINS: u32 = 512;
const LINGERING_YIELDS: u32 = 8;
const SPINS_PER_YIELD: u32 = 128;
/// A wait this long starts to do chores, at intervals that grow with it.
const FIRST_CHORES: Nanos = 5_000;
const LONGEST_CHORE_INTERVAL: Nanos = 100_000;
/// On a shared core, every so many yields check that it still is.
const YIELDS_PER_PROBE: u32 = 64;
/// A core counts as shared until so many probes in a row have found nobody else.
const LONELY_PROBES: u32 = 3;
/// A yield that takes longer went to a thread that computes. A sleeper preempts such a thread on
/// waking, and a yielder does not, so waits then sleep for a multiple of the time lost.
const HOG_YIELD: Nanos = 1_000_000;
const HOG_PENALTY: Nanos = 8;
/// A yield that brought so many messages went to other ranks, however long it took.
const FRUITFUL_YIELD: u64 = 4;
/// A wait that has slept this long stops the keeper's timer, so that it costs nothing.
const PARK_AFTER: Nanos = 900_000;

/// How long a caller will wait.
#[derive(Clone, Copy, Debug)]
pub enum Patience {
    /// Not at all: it looks once.
    None,
    /// Until this time.
    Until(Instant),
    /// Until another thread [knocks](super::Knocker::knock).
    UntilKnock,
    /// For as long as it takes.
    Forever,
}

/// What a wait did since the last attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// It only spun.
    Quick,
    /// It polled every peer, and may have learnt of a loss.
    Thorough,
    /// It has no deadline, and nothing at all is moving.
    Stalled,
}

/// The result of one try at what a caller waits for.
pub enum Attempt<R> {
    Done(R),
    /// Not yet; and whether anything moved.
    Pending(bool),
}

impl Attempt<()> {
    /// Makes progress until an operation is done.
    #[inline(always)]
    pub fn to_end(engine: &mut Engine<Lanes>, id: OpId) -> Self {
        let has_moved = !engine.core.is_done(id) && engine.progress_for(id);
        if engine.core.is_done(id) { Self::Done(()) } else { Self::Pending(has_moved) }
    }

    /// Makes progress until `condition` holds.
    #[inline]
    pub fn when(engine: &mut Engine<Lanes>, condition: impl Fn(&Engine<Lanes>) -> bool) -> Self {
        if condition(engine) { Self::Done(()) } else { Self::Pending(engine.progress(Flush::All)) }
    }
}

/// What waits have learnt about this thread's core.
#[derive(Debug)]
pub struct Habits {
    spins_per_look: u32,
    is_core_shared: bool,
    lonely_probes: u32,
    yields: u32,
    hogged_until: Nanos,
    suspicious_until: Nanos,
    grace: Grace,
}

/// The course of one wait.
#[derive(Default)]
struct Lull {
    /// When something last moved; 0 before the first look.
    since: Nanos,
    has_moved: bool,
    is_quiet: bool,
    next_probe: Nanos,
    is_over: bool,
    heeds_knocks: bool,
}

pub fn nanos_until(deadline: Instant) -> Nanos {
    deadline.saturating_duration_since(Instant::now()).as_nanos().try_into().unwrap_or(Nanos::MAX)
}

/// The time between chores, in a wait that has lasted so long.
pub fn chore_interval(waited: Nanos) -> Nanos {
    if waited < FIRST_CHORES {
        LONGEST_CHORE_INTERVAL
    } else {
        (waited / 2).min(LONGEST_CHORE_INTERVAL)
    }
}

/// If it is, the next is at twice the time.
pub fn is_probe_due(next: &mut Nanos, waited: Nanos) -> bool {
    let is_due = waited >= *next;
    if is_due {
        *next = waited * 2;
    }
    is_due
}

fn involuntary_switches() -> libc::c_long {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: zeros are a valid `rusage`, and the kernel writes no more than one.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw
    }
}

impl Habits {
    /// A wait this long checks whether another thread wants the core, and again at each doubling.
    pub const FIRST_PROBE: Nanos = 20_000;

    pub const fn new() -> Self {
        Self {
            spins_per_look: SPINS_PER_LOOK,
            is_core_shared: false,
            lonely_probes: LONELY_PROBES,
            yields: 0,
            hogged_until: 0,
            suspicious_until: 0,
            grace: Grace::new(),
        }
    }

    pub fn is_core_shared(&self) -> bool {
        self.is_core_shared
    }

    /// Whether a thread that computes has the core, so that a wait should sleep.
    pub fn is_hogged(&self, time: Nanos) -> bool {
        time < self.hogged_until
    }

    /// Yields a shared core, or with `is_probe` finds out whether it is one.
    pub fn pause(&mut self, time: Nanos, waited: Nanos, is_probe: bool) {
        if self.is_core_shared && !self.is_hogged(time) {
            if !self.grace.spins_on(time, waited) {
                self.take_turns(time);
            }
        } else if is_probe {
            self.give_way(time, true);
        }
    }

    /// Passes a moment, for a wait that watches nothing but shared memory. Returns false once it
    /// should become a [full one](Visit::wait). `tries` starts at 0.
    #[inline(always)]
    pub fn linger(&mut self, tries: &mut u32, is_for_neighbour: &dyn Fn() -> bool) -> bool {
        *tries += 1;
        // On a shared core too, spinning beats going round those that wait for the same thing.
        if !self.is_core_shared || !tries.is_multiple_of(SPINS_PER_YIELD) && !is_for_neighbour() {
            std::hint::spin_loop();
            return *tries < LINGERING_SPINS;
        }
        let time = now();
        *tries += LINGERING_SPINS / LINGERING_YIELDS;
        let may_yield = *tries <= LINGERING_SPINS && time >= self.hogged_until;
        if may_yield {
            self.take_turns(time);
        }
        may_yield
    }

    /// Yields a core that is known to be shared.
    fn take_turns(&mut self, time: Nanos) {
        self.yields = (self.yields + 1) % YIELDS_PER_PROBE;
        self.give_way(time, self.yields == 0);
    }

    /// Lets others run. A probe also asks the scheduler whether any did.
    fn give_way(&mut self, began: Nanos, is_probe: bool) {
        let before = is_probe.then(involuntary_switches);
        std::thread::yield_now();
        if let Some(before) = before {
            // The others may all be asleep for a moment, and spinning would then hold them up.
            let is_alone = involuntary_switches() == before;
            self.lonely_probes = if is_alone { self.lonely_probes.saturating_add(1) } else { 0 };
            self.is_core_shared = self.lonely_probes < LONELY_PROBES;
            self.spins_per_look = if self.is_core_shared { 1 } else { SPINS_PER_LOOK };
        }
        self.grace.turn_began = now();
        let took = self.grace.turn_began - began;
        if self.is_core_shared && took > HOG_YIELD {
            // One slow yield may be a passing daemon. A thread that computes takes the next too.
            if began < self.suspicious_until {
                self.hogged_until = began + HOG_PENALTY * took.min(SLOW_TICK);
            }
            self.suspicious_until = self.hogged_until.max(began + took) + HOG_YIELD;
        }
    }
}

impl Visit<'_> {
    /// The engine, and what waits have learnt.
    #[inline(always)]
    pub fn with_habits(&mut self) -> (&mut Engine<Lanes>, &mut Habits) {
        (&mut self.station.engine, &mut self.station.habits)
    }

    /// Repeats `attempt` until it is done, or patience runs out.
    #[inline(always)]
    pub fn wait<R>(
        &mut self,
        patience: Patience,
        mut attempt: impl FnMut(&mut Engine<Lanes>, Look) -> Attempt<R>,
    ) -> Option<R> {
        let station = &mut *self.station;
        station.engine.transport.flush(Flush::All);
        let mut lull = Lull::default();
        let mut look = Look::Quick;
        let mut spins =
            if matches!(patience, Patience::None) { 1 } else { station.habits.spins_per_look };
        loop {
            match attempt(&mut station.engine, look) {
                Attempt::Done(result) => return Some(result),
                Attempt::Pending(true) => lull.has_moved = true,
                Attempt::Pending(false) if lull.is_over => return None,
                Attempt::Pending(false) => std::hint::spin_loop(),
            }
            look = Look::Quick;
            spins -= 1;
            if spins == 0 {
                if lull.is_over {
                    return None;
                }
                look = station.look_around(self.shared, &mut lull, patience);
                // Past the deadline, a transfer that keeps moving must not hold the caller.
                spins = if lull.is_over { 1 } else { station.habits.spins_per_look };
            }
        }
    }
}

impl Station {
    /// The slow part of a wait. An attempt follows every change that it makes before it sleeps.
    #[inline(never)]
    fn look_around(&mut self, shared: &Shared, lull: &mut Lull, patience: Patience) -> Look {
        let time = now();
        let left = match patience {
            Patience::None => Some(0),
            Patience::Until(deadline) => Some(nanos_until(deadline)),
            Patience::UntilKnock => shared.knocker.get().filter(|it| it.is_knocking()).map(|_| 0),
            Patience::Forever => None,
        };
        lull.heeds_knocks = matches!(patience, Patience::UntilKnock);
        lull.is_over = left == Some(0);
        if lull.since == 0 {
            self.engine.core.awaited = None;
        }
        if std::mem::take(&mut lull.has_moved) || lull.since == 0 {
            lull.is_quiet = lull.since == 0;
            (lull.since, lull.next_probe) = (time, Habits::FIRST_PROBE);
        }
        let waited = time - lull.since;
        let has_slept = lull.is_quiet && !lull.is_over && self.rest(shared, lull, time, left);
        let does_chores = has_slept || time - self.last_chores >= chore_interval(waited);
        if does_chores {
            self.last_chores = time;
            self.attend(match if has_slept { now() - lull.since } else { waited } {
                ..SLOW_TICK => Activity::Messaging,
                quiet => Activity::Waiting { quiet_ms: quiet / 1_000_000 },
            });
        }
        let events = |core: &Core| core.finished + core.interests.arrivals;
        let before = events(&self.engine.core);
        lull.has_moved = self.engine.progress(Flush::All);
        if events(&self.engine.core) >= before + FRUITFUL_YIELD {
            (self.habits.hogged_until, self.habits.suspicious_until) = (0, 0);
        }
        lull.is_quiet = !lull.has_moved;
        if lull.is_quiet && does_chores && waited > 0 && matches!(patience, Patience::Forever) {
            Look::Stalled
        } else {
            Look::Thorough
        }
    }

    /// Yields or sleeps if it is time to. Returns whether it slept.
    fn rest(&mut self, shared: &Shared, lull: &mut Lull, time: Nanos, left: Option<Nanos>) -> bool {
        let Some(spin) = self.spin else { return false };
        let waited = time - lull.since;
        let is_hogged = self.habits.is_hogged(time);
        // Never at the first look: the caller has yet to hear of peers that were already gone.
        if waited > 0 && (waited >= spin || is_hogged) {
            if waited >= spin.saturating_add(PARK_AFTER) {
                shared.pace.stop();
                shared.gate.post(PARKED);
            }
            let timeout = [self.engine.arm(), left].into_iter().flatten().min();
            // SAFETY: the station keeps them open.
            unsafe {
                match shared.knocker.get().filter(|_| lull.heeds_knocks) {
                    Some(knocker) => knocker.sleep_on(&shared.descriptors, timeout),
                    None => _ = unix::sleep_on(&shared.descriptors, timeout),
                }
            }
            self.engine.transport.disarm();
            return true;
        }
        self.habits.pause(time, waited, is_probe_due(&mut lull.next_probe, waited));
        false
    }
}
