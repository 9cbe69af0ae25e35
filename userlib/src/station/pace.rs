//! The timer that wakes the keeper.

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use unisono_drivers::{Doing, Nanos, unix};

/// Each tick may interrupt the owner, so they are rare.
pub const SLOW_TICK: Nanos = 10_000_000;
/// The tick while the tail of a burst is held back, or futures depend on a lookout.
pub const FAST_TICK: Nanos = 250_000;

const STOPPED: u8 = 0;
const SLOW: u8 = 1;
const FAST: u8 = 2;
/// Fast, with no burst since the last tick.
const COOLING: u8 = 3;
const CLOSED: u8 = 4;

#[derive(Debug)]
pub struct Pace {
    timer: OwnedFd,
    /// Changed only under `changing`, which also orders it.
    state: AtomicU8,
    changing: Mutex<()>,
}

pub fn new_timer() -> io::Result<OwnedFd> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    time::timerfd_create(TimerfdClockId::Monotonic, flags).doing("making a timer")
}

/// Takes back any expiry. A `first` of 0 stops the timer.
pub fn set_timer(timer: &OwnedFd, first: Nanos, interval: Nanos) {
    let setting =
        Itimerspec { it_interval: unix::timespec(interval), it_value: unix::timespec(first) };
    time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting)
        .expect("the timer and its times are valid");
}

impl Pace {
    pub fn new() -> io::Result<Self> {
        let pace = Self { timer: new_timer()?, state: STOPPED.into(), changing: Mutex::default() };
        pace.resume();
        Ok(pace)
    }

    fn change(&self, next: impl FnOnce(u8) -> u8) {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        let old = self.state.load(Relaxed);
        let new = if old == CLOSED { CLOSED } else { next(old) };
        self.state.store(new, Relaxed);
        let tick = |state| match state {
            STOPPED => 0,
            SLOW => SLOW_TICK,
            FAST | COOLING => FAST_TICK,
            _ => 1,
        };
        if tick(new) != tick(old) {
            set_timer(&self.timer, tick(new), if new == CLOSED { 0 } else { tick(new) });
        }
    }

    pub fn stop(&self) {
        self.change(|_| STOPPED);
    }

    pub fn resume(&self) {
        self.change(|state| if state == STOPPED { SLOW } else { state });
    }

    #[inline]
    pub fn hurry(&self) {
        if self.state.load(Relaxed) != FAST {
            self.change(|_| FAST);
        }
    }

    /// Ticks now, and fast from then on.
    pub fn summon(&self) {
        let _changing = self.changing.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.is_closed() {
            self.state.store(FAST, Relaxed);
            set_timer(&self.timer, 1, FAST_TICK);
        }
    }

    /// Wakes the keeper for the last time.
    pub fn close(&self) {
        self.change(|_| CLOSED);
    }

    pub fn is_closed(&self) -> bool {
        self.state.load(Relaxed) == CLOSED
    }

    /// Consumes a tick, if one is due, and slows down after a whole tick without a burst.
    pub fn take_tick(&self) -> bool {
        let has_ticked = rustix::io::read(&self.timer, &mut [0; 8]).is_ok();
        if has_ticked {
            self.change(|state| match state {
                FAST => COOLING,
                COOLING => SLOW,
                other => other,
            });
        }
        has_ticked
    }

    pub fn descriptor(&self) -> RawFd {
        self.timer.as_raw_fd()
    }
}
