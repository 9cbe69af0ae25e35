//! How one thread asks another to come out of a wait.

use rustix::event::{EventfdFlags, eventfd};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use unisono_drivers::{Nanos, unix};

/// Ends an endpoint's waits that have [`Patience::UntilKnock`](super::Patience), from any thread.
#[derive(Debug)]
pub struct Knocker {
    knocks: AtomicU32,
    is_asleep: AtomicBool,
    bell: OwnedFd,
}

impl Knocker {
    pub(crate) fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { knocks: AtomicU32::new(0), is_asleep: AtomicBool::new(false), bell })
    }

    /// Runs `meanwhile`. Until it returns, such waits end as soon as they find nothing to do.
    pub fn knock<R>(&self, meanwhile: impl FnOnce() -> R) -> R {
        // These two pair with the store and the load in `sleep_on`: one side sees the other.
        self.knocks.fetch_add(1, SeqCst);
        if self.is_asleep.load(SeqCst) {
            // It fails only if the bell is already ringing.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
        let result = meanwhile();
        self.knocks.fetch_sub(1, Relaxed);
        result
    }

    pub(super) fn is_knocking(&self) -> bool {
        self.knocks.load(SeqCst) != 0
    }

    /// Sleeps until a descriptor is readable, time is up, or somebody knocks.
    ///
    /// # Safety
    /// The descriptors must be open.
    pub(super) unsafe fn sleep_on(&self, descriptors: &[RawFd], timeout: Option<Nanos>) {
        self.is_asleep.store(true, SeqCst);
        if !self.is_knocking() {
            // SAFETY: the caller's promise, and the bell is ours.
            unsafe { unix::sleep_on(&[descriptors, &[self.bell.as_raw_fd()]].concat(), timeout) };
        }
        self.is_asleep.store(false, Relaxed);
        // It fails only if the bell has not rung.
        let _ = rustix::io::read(&self.bell, &mut [0u8; 8]);
    }
}
