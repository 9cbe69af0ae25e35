//! A lock whose owner pays two plain stores and a load, and whose guest pays the rest.
//!
//! Each side sets its own flag and then reads the other's. That needs a fence between the two,
//! and the guest's `membarrier` call runs one on the owner's behalf.

use rustix::thread::{MembarrierCommand, membarrier};
use std::cell::UnsafeCell;
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};
use std::sync::{Mutex, PoisonError};

/// A guest is inside, or about to find out whether it may be.
const CLAIMED: u32 = 1;
/// The kernel has refused `membarrier`, so the owner runs its own fence.
const UNASSISTED: u32 = 2;
/// The lowest bit that is free for notices.
pub const FIRST_NOTICE: u32 = 4;

#[derive(Debug)]
pub struct Gate<T> {
    /// Counts the owner's entries and exits: odd while it is inside.
    visits: AtomicU64,
    flags: AtomicU32,
    /// Held by a guest throughout its claim.
    guest: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the gate lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Gate<T> {}

impl<T> Gate<T> {
    pub fn new(value: T) -> Self {
        let is_assisted = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        let flags = AtomicU32::new(if is_assisted { 0 } else { UNASSISTED });
        Self { visits: AtomicU64::new(0), flags, guest: Mutex::new(()), value: value.into() }
    }

    /// Enters as the owner. Returns the value, and whether any of `notices` may be posted.
    ///
    /// # Safety
    /// There is one owner, which must not use the value once it has [left](Self::leave). If it
    /// enters while it is inside, the process aborts.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn enter(&self, notices: u32) -> (&mut T, bool) {
        let visits = self.visits.load(Relaxed);
        self.visits.store(visits + 1, Relaxed);
        compiler_fence(SeqCst);
        // Pairs with the Release that clears CLAIMED in `claim`.
        let flags = self.flags.load(Acquire) & (CLAIMED | UNASSISTED | notices);
        let is_flagged = flags | (visits as u32 & 1) != 0;
        if is_flagged {
            self.wait_for_guest();
        }
        // SAFETY: no guest is inside, and any later one sees an odd count.
        (unsafe { &mut *self.value.get() }, is_flagged)
    }

    #[cold]
    fn wait_for_guest(&self) {
        if self.visits.load(Relaxed).is_multiple_of(2) {
            // `eprintln!` would panic on a closed pipe, and unwind past the abort.
            let why = "unisono: an operator or a `Serialize` has called the endpoint that runs it";
            let _ = writeln!(std::io::stderr(), "{why}");
            std::process::abort();
        }
        // Pairs with the fence in `claim`.
        fence(SeqCst);
        if self.flags.load(Acquire) & CLAIMED != 0 {
            drop(self.guest.lock());
        }
    }

    /// # Safety
    /// The owner must be inside.
    #[inline(always)]
    pub unsafe fn leave(&self) {
        // Pairs with the Acquire load in `visits`.
        self.visits.store(self.visits.load(Relaxed) + 1, Release);
    }

    pub fn visits(&self) -> u64 {
        // Pairs with the Release store in `leave`.
        self.visits.load(Acquire)
    }

    /// Runs `work` as a guest, if the owner has stayed outside since the count was `visits`.
    pub fn claim<R>(&self, visits: u64, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if !visits.is_multiple_of(2) || self.visits() != visits {
            return None;
        }
        let _guest = self.guest.lock().unwrap_or_else(PoisonError::into_inner);
        let is_assisted = self.flags.fetch_or(CLAIMED, Relaxed) & UNASSISTED == 0;
        // Pairs with the fence in `wait_for_guest`, or the one that `membarrier` runs for the owner.
        fence(SeqCst);
        let is_fenced = !is_assisted || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        if !is_fenced {
            // A filter installed since. The owner sees this long before the next claim.
            self.flags.fetch_or(UNASSISTED, Relaxed);
        }
        // SAFETY: the owner is outside, and on entering would see CLAIMED and wait for the lock.
        let result =
            (is_fenced && self.visits() == visits).then(|| work(unsafe { &mut *self.value.get() }));
        self.flags.fetch_and(!CLAIMED, Release);
        result
    }

    /// Leaves notices for the owner. They order nothing by themselves.
    pub fn post(&self, notices: u32) {
        self.flags.fetch_or(notices, Relaxed);
    }

    #[inline(always)]
    pub fn has(&self, notices: u32) -> bool {
        self.flags.load(Relaxed) & notices != 0
    }

    /// Clears `notices`, and returns whether any was posted.
    pub fn take(&self, notices: u32) -> bool {
        self.has(notices) && self.flags.fetch_and(!notices, Relaxed) & notices != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicBool;

    #[test]
    fn owner_and_guest_are_never_inside_together() {
        for flags in [0, UNASSISTED] {
            let gate = Gate::new(0u64);
            gate.post(flags);
            let add_slowly = |count: &mut u64| {
                let before = std::hint::black_box(*count);
                std::hint::spin_loop();
                *std::hint::black_box(count) = before + 1;
            };
            let is_over = AtomicBool::new(false);
            let mut by_owner = 0;
            let by_guest = 2000;
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    let claims = std::iter::repeat_with(|| gate.claim(gate.visits(), add_slowly));
                    claims.flatten().take(by_guest).for_each(drop);
                    is_over.store(true, Relaxed);
                });
                while !is_over.load(Relaxed) {
                    // SAFETY: this thread is the one owner.
                    unsafe {
                        add_slowly(gate.enter(0).0);
                        gate.leave();
                    }
                    by_owner += 1;
                    (0..by_owner % 200).for_each(|_| std::hint::spin_loop());
                }
            });
            assert_eq!(gate.value.into_inner(), by_owner + by_guest as u64);
        }
    }
}
