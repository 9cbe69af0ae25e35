//! The thread that takes over an endpoint left idle, so that a send that has returned is delivered.
//!
//! It also watches the transports for futures that sleep, and wakes them.
//!
//! As a progress thread it takes over sooner, polls while a transfer lasts, and keeps off the
//! owner's core.

use super::pace::FAST_TICK;
use super::poll::Woken;
use super::{ARMED, EAGER, NUDGED, PARKED, POLLED, READABLE, SUMMONED, Shared, Station};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::JoinHandle;
use unisono_drivers::{Doing, Flush, Nanos, now, unix};

/// A progress thread with unfinished operations polls for this long after anything has moved.
const EAGER_SPIN: Nanos = 500_000;

#[derive(Debug)]
pub struct Keeper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub fn start(shared: &Arc<Shared>) -> io::Result<Self> {
        let theirs = shared.clone();
        let builder = std::thread::Builder::new().name("unisono-keeper".into());
        let thread =
            without_signals(|| builder.spawn(move || keep(&theirs))).doing("starting a thread")?;
        Ok(Self { shared: shared.clone(), thread: Some(thread) })
    }

    pub fn stop(&mut self) {
        self.shared.pace.close();
        // A waker that the keeper drops may have been the endpoint's last owner.
        let is_another = |it: &JoinHandle<()>| it.thread().id() != std::thread::current().id();
        // A panic there has been printed already.
        let _ = self.thread.take().filter(is_another).map(JoinHandle::join);
    }
}

/// A thread spawned meanwhile inherits the mask, and so never takes the program's signals.
fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = spawn();
    // SAFETY: `before` was written above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}

/// If this thread has inherited a pinning to one CPU, moves it to the others that it may use.
fn leave_owners_cpu() {
    let Some(own) = sched_getaffinity(None).ok().filter(|own| own.count() == 1) else { return };
    let mut others = CpuSet::new();
    (0..CpuSet::MAX_CPU).filter(|&cpu| !own.is_set(cpu)).for_each(|cpu| others.set(cpu));
    // It fails if there are none, and the thread then takes turns with the owner.
    let _ = sched_setaffinity(None, &others);
}

fn keep(shared: &Shared) {
    let Shared { gate, pace, .. } = shared;
    if gate.has(EAGER) {
        leave_owners_cpu();
    }
    let all = [&[pace.descriptor()], &shared.descriptors[..]].concat();
    let (timer, stations) = all.split_at(1);
    // SAFETY: `shared` keeps them all open.
    let sleep_on = |descriptors, timeout| unsafe { unix::sleep_on(descriptors, timeout) };
    let mut seen = gate.visits();
    while !pace.is_closed() {
        sleep_on(timer, None);
        if !pace.take_tick() {
            continue;
        }
        if gate.take(SUMMONED) {
            seen = gate.visits();
        }
        while !pace.is_closed()
            && let Some((timeout, woken)) = gate.claim(seen, |it| stand_in(shared, it, seen))
        {
            woken.wake(shared);
            sleep_on(&all, timeout);
            if gate.has(POLLED) {
                // The owner has been woken as well, and must not find the gate taken.
                sleep_on(timer, Some(FAST_TICK));
            }
        }
        seen = gate.visits();
        gate.post(if sleep_on(stations, Some(0)) { NUDGED | READABLE } else { NUDGED });
    }
}

/// Does all that can be done, or until the owner is back. Returns how long to sleep, and whom to wake.
fn stand_in(shared: &Shared, station: &mut Station, visits: u64) -> (Option<Nanos>, Woken) {
    station.sleepers.dismiss_lookouts();
    station.engine.core.is_owner_away = true;
    let sleep = serve(shared, station, visits);
    station.engine.core.is_owner_away = false;
    station.ring_for_events();
    (sleep, Woken::take(station))
}

fn serve(shared: &Shared, station: &mut Station, visits: u64) -> Option<Nanos> {
    shared.pace.stop();
    shared.tidy(station);
    station.attend(station.activity_while_away());
    let mut spin_until = 0;
    loop {
        let has_moved = station.engine.progress(Flush::All);
        station.sleepers.collect(&mut station.engine);
        if shared.gate.visits() != visits || has_moved && station.has_somebody_to_wake() {
            shared.gate.post(PARKED);
            return Some(0);
        }
        if has_moved && shared.gate.has(EAGER) {
            spin_until = now() + EAGER_SPIN;
        } else if !has_moved {
            if now() >= spin_until || !station.engine.core.has_operations() {
                break;
            }
            // The core may be another rank's.
            std::thread::yield_now();
            station.engine.attend();
        }
    }
    station.engine.core.heap.trim();
    shared.gate.post(PARKED | ARMED);
    station.sleepers.arm(&mut station.engine)
}
