//! What surrounds the protocol engine in a process: who may use it when, and how they wait.

mod bell;
mod gate;
mod grace;
mod keeper;
mod knocker;
mod pace;
mod poll;
mod registry;
mod sleepers;
mod wait;

pub use keeper::Keeper;
pub use knocker::Knocker;
pub use poll::{Goal, Turn, linger_as_future};
pub use registry::{Orphan, leave_orphan};
pub use wait::{Attempt, Look, Patience};

use crate::job::Control;
use crate::protocol::{Closing, Engine};
use crate::{Gone, Settings};
use gate::{FIRST_NOTICE, Gate};
use pace::Pace;
use std::io;
use std::mem::{ManuallyDrop, take};
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Nanos, Transport};
use unisono_uapi::control::Departure;
use unisono_uapi::status::Activity;

/// Requests have been dropped.
const ORPHANS: u32 = FIRST_NOTICE;
/// The keeper left the transports armed.
const ARMED: u32 = FIRST_NOTICE << 1;
/// The keeper's timer is stopped.
const PARKED: u32 = FIRST_NOTICE << 2;
/// A tick has passed, in which the owner may not have polled every peer.
const NUDGED: u32 = FIRST_NOTICE << 3;
/// A descriptor is readable.
const READABLE: u32 = FIRST_NOTICE << 4;
/// The keeper serves as a progress thread. This one is never taken down.
const EAGER: u32 = FIRST_NOTICE << 5;
/// Futures sleep or a poller is armed, and each visit must tell them what it has taken in.
const WATCHED: u32 = FIRST_NOTICE << 6;
/// The keeper is to stand in now, and not only after an idle tick.
const SUMMONED: u32 = FIRST_NOTICE << 7;
/// The program sleeps on a poller, which wakes it when the keeper wakes.
const POLLED: u32 = FIRST_NOTICE << 8;

/// All that one thread at a time may touch.
#[derive(Debug)]
pub struct Station {
    pub engine: Engine<Lanes>,
    control: Control,
    /// How long a wait polls before it sleeps, or `None` for ever.
    spin: Option<Nanos>,
    last_chores: Nanos,
    habits: wait::Habits,
    sleepers: sleepers::Sleepers,
    vigil: poll::Vigil,
    bell: Option<bell::Bell>,
}

/// What an endpoint, its keeper and its dropped requests share.
#[derive(Debug)]
pub struct Shared {
    gate: Gate<Station>,
    pace: Pace,
    orphans: Mutex<Vec<Orphan>>,
    /// The station's descriptors, which stay open as long as it lives.
    descriptors: Vec<RawFd>,
    /// Set once a front end has asked for it.
    pub knocker: OnceLock<Arc<Knocker>>,
    /// Unique in the process.
    pub id: u64,
}

impl Shared {
    pub fn new(
        engine: Engine<Lanes>,
        control: Control,
        settings: &Settings,
    ) -> io::Result<Arc<Self>> {
        let mut descriptors = engine.transport.descriptors();
        descriptors.push(control.descriptor());
        let spin = settings.spin.map(|spin| spin.as_nanos().try_into().unwrap_or(Nanos::MAX));
        let (last_chores, sleepers, vigil, bell) = Default::default();
        let habits = wait::Habits::new();
        let mut station =
            Station { engine, control, spin, last_chores, habits, sleepers, vigil, bell };
        // News that was read along with the directory would wake no sleeper.
        station.control.catch_up(&mut station.engine, Activity::Joining);
        let (gate, pace) = (Gate::new(station), Pace::new()?);
        if settings.progress_thread {
            gate.post(EAGER);
        }
        let (orphans, knocker) = Default::default();
        Ok(registry::register(|id| Self { gate, pace, orphans, descriptors, knocker, id }))
    }

    /// Whether the owner is inside.
    #[inline(always)]
    pub fn is_entered(&self) -> bool {
        !self.gate.visits().is_multiple_of(2)
    }

    /// Enters as the owner.
    ///
    /// # Safety
    /// Only the endpoint calls this, from one thread at a time.
    #[inline(always)]
    pub unsafe fn visit(&self) -> Visit<'_> {
        // SAFETY: the caller's promise, and the visit leaves when dropped.
        let (station, is_flagged) = unsafe { self.gate.enter(ORPHANS | ARMED) };
        if is_flagged {
            self.tidy(station);
        }
        Visit { shared: self, station }
    }

    /// Brings the station up to date with what happened while nobody was inside.
    #[cold]
    fn tidy(&self, station: &mut Station) {
        if self.gate.take(ARMED) {
            station.engine.transport.disarm();
        }
        if self.gate.take(ORPHANS) {
            let orphans = take(&mut *self.orphans.lock().unwrap_or_else(PoisonError::into_inner));
            // The caller is inside already, and leaves by itself.
            let mut visit = ManuallyDrop::new(Visit { shared: self, station });
            for orphan in orphans {
                match orphan {
                    Orphan::Request(id, buffer) => visit.core.abandon(id, buffer),
                    Orphan::Message(held) => {
                        let message = visit.core.redeem(held);
                        visit.core.discard(message);
                    }
                    Orphan::Chore(chore) => chore(&mut visit),
                }
            }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        registry::unregister(self.id);
    }
}

impl Station {
    /// The chores that cost system calls: new contacts, lost peers, and the control plane's news.
    pub fn attend(&mut self, activity: Activity) {
        self.sleepers.watch_peers(&mut self.engine);
        self.engine.attend();
        self.control.attend(&mut self.engine, activity);
    }

    /// Acknowledges what has arrived, and makes known that this rank leaves in good order.
    fn say_goodbye(&mut self) {
        self.engine.transport.arm();
        self.engine.transport.disarm();
        self.control.pass_on_notices(&mut self.engine.transport);
        self.control.report_traffic(&self.engine.core);
        self.control.take_leave(self.engine.core.blamed.get(), Departure::Closed);
    }
}

/// The owner's stay inside the gate.
#[derive(Debug)]
pub struct Visit<'a> {
    shared: &'a Shared,
    station: &'a mut Station,
}

impl Visit<'_> {
    pub fn endpoint_id(&self) -> u64 {
        self.shared.id
    }

    pub fn control(&mut self) -> &mut Control {
        &mut self.station.control
    }

    /// Waits until nothing sent can be lost, and leaves the job.
    pub fn close(&mut self) {
        if !self.groups().is_settled() {
            self.core.begin_close(Closing::ButForGroups);
            self.leave_all();
            self.wait(Patience::Forever, |engine, _| match engine.groups().is_settled() {
                true => Attempt::Done(()),
                false => Attempt::Pending(engine.progress(Flush::All)),
            });
        }
        self.core.begin_close(Closing::Wholly);
        self.wait(Patience::Forever, |engine, _| Attempt::when(engine, Engine::is_drained));
        self.station.say_goodbye();
    }

    /// Leaves at once, and tells peers to stop trusting the buffers on offer.
    pub fn abort(&mut self) {
        self.station.control.take_leave(self.core.blamed.get(), Departure::Died);
        self.core.all_ranks().for_each(|rank| self.peer_left(rank, Gone::Disconnected));
    }

    /// Done on the way out, when the caller's own message has already left.
    #[cold]
    fn catch_up(shared: &Shared, station: &mut Station) -> Option<poll::Woken> {
        if shared.gate.take(READABLE) {
            station.attend(Activity::Messaging);
        }
        if shared.gate.take(NUDGED) {
            station.engine.progress(Flush::UnlessBurst);
        }
        if shared.gate.take(PARKED) {
            shared.pace.resume();
        }
        let has_work_to_hand_over = shared.gate.has(EAGER) && station.engine.core.has_operations();
        if has_work_to_hand_over || station.engine.transport.is_holding() {
            shared.pace.hurry();
        }
        shared.gate.has(WATCHED).then(|| station.hand_over(shared))
    }

    #[cold]
    #[inline(never)]
    fn leave_slowly(shared: &Shared, station: *mut Station) {
        // SAFETY: the caller is inside until the next line, and is then done.
        let woken = Self::catch_up(shared, unsafe { &mut *station });
        // SAFETY: as above.
        unsafe { shared.gate.leave() };
        woken.into_iter().for_each(|woken| woken.wake(shared));
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        const NOTICES: u32 = PARKED | NUDGED | READABLE | EAGER | WATCHED;
        if self.shared.gate.has(NOTICES) || self.transport.is_holding() {
            return Self::leave_slowly(self.shared, self.station);
        }
        // SAFETY: a visit is inside from `Shared::visit` until here.
        unsafe { self.shared.gate.leave() };
    }
}

impl Deref for Visit<'_> {
    type Target = Engine<Lanes>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.station.engine
    }
}

impl DerefMut for Visit<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.station.engine
    }
}
