//! The thread that takes over an endpoint left idle, so that a send that has returned is delivered.

use super::{ARMED, NUDGED, PARKED, READABLE, Shared, Station};
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::JoinHandle;
use unisono_drivers::{Doing, Flush, Nanos, Transport, unix};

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
        // A panic there has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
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

fn keep(shared: &Shared) {
    let Shared { gate, pace, .. } = shared;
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
        while !pace.is_closed()
            && let Some(timeout) = gate.claim(seen, |station| stand_in(shared, station, seen))
        {
            sleep_on(&all, timeout);
        }
        seen = gate.visits();
        gate.post(if sleep_on(stations, Some(0)) { NUDGED | READABLE } else { NUDGED });
    }
}

/// Does all that can be done, or until the owner is back. Returns how long to sleep.
fn stand_in(shared: &Shared, station: &mut Station, visits: u64) -> Option<Nanos> {
    shared.pace.stop();
    shared.tidy(station);
    station.attend();
    while station.engine.progress(Flush::All) {
        if shared.gate.visits() != visits {
            shared.gate.post(PARKED);
            return Some(0);
        }
    }
    station.engine.core.heap.trim();
    shared.gate.post(PARKED | ARMED);
    station.engine.transport.arm()
}
