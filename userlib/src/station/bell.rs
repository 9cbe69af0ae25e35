//! One descriptor that turns readable when the endpoint needs a look, for a loop of the program's.

use super::pace::{new_timer, set_timer};
use super::{ARMED, POLLED, Shared, Station, Visit, WATCHED};
use crate::{Error, Result};
use rustix::event::{EventfdFlags, epoll, eventfd};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use unisono_drivers::{Doing, Flush, Nanos, now};
use unisono_uapi::status::Activity;

/// The station's side of a [`Poller`](crate::future::Poller).
#[derive(Debug)]
pub struct Bell {
    /// Holds the station's descriptors, and the two below.
    set: Arc<OwnedFd>,
    ringer: OwnedFd,
    timer: OwnedFd,
    is_rung: bool,
    /// When the timer expires, or `Nanos::MAX`.
    due: Nanos,
    /// The program sleeps on the descriptor.
    is_armed: bool,
    /// It watches for the futures, and has no use for events itself.
    is_driving: bool,
    seen: Option<u64>,
}

fn watch(set: &OwnedFd, descriptor: impl AsFd) -> rustix::io::Result<()> {
    epoll::add(set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
}

impl Bell {
    fn new(shared: &Shared) -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let ringer = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = new_timer()?;
        let own = [ringer.as_fd(), timer.as_fd()];
        own.into_iter().chain(shared.borrow_descriptors()).try_for_each(|it| watch(&set, it))?;
        let (is_rung, is_armed, is_driving, seen) = Default::default();
        Ok(Self {
            set: set.into(),
            ringer,
            timer,
            is_rung,
            due: Nanos::MAX,
            is_armed,
            is_driving,
            seen,
        })
    }

    fn ring(&mut self) {
        if !std::mem::replace(&mut self.is_rung, true) {
            // It fails only if the bell is already ringing.
            let _ = rustix::io::write(&self.ringer, &1u64.to_ne_bytes());
        }
    }

    /// Setting the timer also takes back an expiry.
    fn set_timer(&mut self, sleep: Option<Nanos>) {
        if sleep.is_some() || self.due != Nanos::MAX {
            set_timer(&self.timer, sleep.unwrap_or(0), 0);
        }
        self.due = sleep.map_or(Nanos::MAX, |sleep| now().saturating_add(sleep));
    }
}

impl Shared {
    fn borrow_descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: the station keeps them open.
        self.descriptors.iter().map(|&it| unsafe { BorrowedFd::borrow_raw(it) })
    }
}

impl Station {
    pub(super) fn is_poller_armed(&self) -> bool {
        self.bell.as_ref().is_some_and(|bell| bell.is_armed)
    }

    pub(super) fn is_driven(&self) -> bool {
        self.bell.as_ref().is_some_and(|bell| bell.is_driving)
    }

    /// Grows with all that a program could be waiting for.
    fn events(&self) -> u64 {
        let core = &self.engine.core;
        core.interests.arrivals + core.interests.upheavals + core.finished + core.names.changes()
    }

    /// Whether the program sleeps through an event.
    fn must_ring(&self) -> bool {
        self.bell.as_ref().is_some_and(|bell| {
            bell.is_armed && !bell.is_driving && !bell.is_rung && bell.seen != Some(self.events())
        })
    }

    pub(super) fn has_somebody_to_wake(&self) -> bool {
        !self.sleepers.woken.is_empty() || self.must_ring()
    }

    pub(super) fn ring_for_events(&mut self) {
        if self.must_ring() {
            self.bell.iter_mut().for_each(Bell::ring);
        }
    }

    /// Whether the transports are the poller's to watch just now.
    fn needs_poller(&self) -> bool {
        !self.is_driven() || self.sleepers.has_any() && !self.sleepers.has_lookout()
    }

    fn arm_for_poller(&mut self, shared: &Shared) -> Option<Nanos> {
        let sleep = self.sleepers.arm(&mut self.engine);
        shared.gate.post(ARMED);
        if let Some(bell) = self.bell.as_ref().filter(|_| self.engine.transport.net().is_some()) {
            // The network's descriptors come to stand for other sockets, which epoll does not
            // follow. Adding one that is unchanged fails, and does no harm.
            let mut all = shared.borrow_descriptors().skip(1).peekable();
            while let Some(descriptor) = all.next().filter(|_| all.peek().is_some()) {
                let _ = watch(&bell.set, descriptor);
            }
        }
        sleep
    }

    /// Keeps a poller's promise through a visit that was made while it is armed.
    pub(super) fn serve_poller(&mut self, shared: &Shared) {
        self.ring_for_events();
        let is_silent = self.bell.as_ref().is_some_and(|bell| bell.is_armed && !bell.is_rung);
        if is_silent && self.needs_poller() && !shared.gate.has(ARMED) {
            match (self.arm_for_poller(shared), &mut self.bell) {
                (Some(0), Some(bell)) => bell.ring(),
                (Some(sleep), Some(bell)) if now().saturating_add(sleep) < bell.due => {
                    bell.set_timer(Some(sleep))
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> {
    /// Returns the descriptor.
    pub fn open_poller(&mut self) -> Result<Arc<OwnedFd>> {
        if self.station.bell.is_some() {
            return Err(Error::BadCall("the endpoint has a poller already".into()));
        }
        let bell = Bell::new(self.shared).doing("making a poller")?;
        Ok(self.station.bell.insert(bell).set.clone())
    }

    pub fn close_poller(&mut self) {
        self.disarm_poller();
        self.station.bell = None;
    }

    /// Has the poller watch for the futures from now on.
    pub fn set_driving(&mut self) {
        self.station.bell.iter_mut().for_each(|bell| bell.is_driving = true);
    }

    /// Returns whether the program may sleep on the descriptor.
    pub fn arm_poller(&mut self) -> bool {
        let (shared, station) = (self.shared, &mut *self.station);
        // What has come is answered first: the chores cost system calls.
        if station.has_news_for_poller() {
            return false;
        }
        station.attend(Activity::Messaging);
        station.last_chores = now();
        if station.has_news_for_poller() {
            return false;
        }
        let sleep = if station.needs_poller() { station.arm_for_poller(shared) } else { None };
        let Some(bell) = station.bell.as_mut().filter(|_| sleep != Some(0)) else { return false };
        if std::mem::take(&mut bell.is_rung) {
            // It fails only if the bell has not rung.
            let _ = rustix::io::read(&bell.ringer, &mut [0u8; 8]);
        }
        bell.set_timer(sleep);
        bell.is_armed = true;
        shared.gate.post(WATCHED | POLLED);
        true
    }

    pub fn disarm_poller(&mut self) {
        self.station.bell.iter_mut().for_each(|bell| bell.is_armed = false);
        self.shared.gate.take(POLLED);
    }
}

impl Station {
    /// Makes progress, and returns whether the program should look before it sleeps.
    fn has_news_for_poller(&mut self) -> bool {
        let has_moved = self.engine.progress(Flush::All);
        self.sleepers.collect(&mut self.engine);
        let events = self.events();
        let is_new =
            |bell: &mut Bell| bell.seen.replace(events) != Some(events) && !bell.is_driving;
        self.bell.as_mut().is_some_and(is_new) || has_moved || self.has_somebody_to_wake()
    }
}
