//! Locks and semaphores, each in 8 bytes of a segment.

use super::atomics::check_alignment;
use super::{Fault, Segment};
use crate::protocol::segments::{Access, Span};
use crate::station::Patience;
use crate::{Error, Result};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_uapi::Rank;
use unisono_uapi::segment::word::{self, QUEUED};
use unisono_uapi::segment::{Status, Verb, Want};

const WORD_BYTES: usize = size_of::<u64>();

/// A lock that this rank holds. Dropping it unlocks, and loses any error in that.
#[derive(Debug)]
#[must_use = "dropping a guard unlocks"]
pub struct Guard<'s> {
    segment: &'s Segment<'s>,
    offset: usize,
    inherited_from: Option<Rank>,
}

/// A count of permits in a segment. It starts at 0, unless a `u64` is put there before any use.
#[derive(Clone, Copy, Debug)]
pub struct Semaphore<'s> {
    segment: &'s Segment<'s>,
    offset: usize,
}

/// A lock or a semaphore is 8 bytes at a multiple of 8, which nothing else may write to.
impl Segment<'_> {
    /// Takes the lock at `offset`. Those who have to wait get it in turn. If its holder ends, the
    /// next gets it, and can tell by [`Guard::inherited_from`].
    #[inline]
    pub fn lock(&self, offset: usize) -> Result<Guard<'_>> {
        self.guard(offset, Patience::Forever)
    }

    /// Like [`lock`](Self::lock), and fails with [`Error::TimedOut`] at `deadline`.
    pub fn lock_until(&self, offset: usize, deadline: Instant) -> Result<Guard<'_>> {
        self.guard(offset, Patience::Until(deadline))
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self, offset: usize) -> Result<Option<Guard<'_>>> {
        match self.guard(offset, Patience::None) {
            Err(Error::TimedOut | Error::Deadlock) => Ok(None),
            other => other.map(Some),
        }
    }

    /// The semaphore at `offset`.
    pub fn semaphore(&self, offset: usize) -> Result<Semaphore<'_>> {
        self.word(offset).map(|_| Semaphore { segment: self, offset })
    }

    #[inline]
    fn guard(&self, offset: usize, patience: Patience) -> Result<Guard<'_>> {
        let inherited_from = self.take(offset, Want::Exclusive, patience)?;
        Ok(Guard { segment: self, offset, inherited_from })
    }

    /// The word at `offset`, if it is mapped.
    #[inline(always)]
    fn word(&self, offset: usize) -> Result<Option<&AtomicU64>> {
        check_alignment(offset, WORD_BYTES)?;
        let place = self.locate(offset, WORD_BYTES)?.map(<*mut u8>::cast::<u64>);
        // SAFETY: it is aligned, and lies in memory that lasts as long as the handle.
        Ok(place.filter(|place| place.is_aligned()).map(|it| unsafe { AtomicU64::from_ptr(it) }))
    }

    fn about_word(&self, verb: Verb, offset: usize, want: Want, code: u32) -> Access {
        let mut access = self.access(verb, offset, 0, Span::NONE, Span::NONE);
        (access.unit, access.code) = (want as u8, code);
        access
    }

    /// For a [front end](super::raw): takes a lock or a permit, with no guard. Returns the rank that
    /// held the lock when it ended, if one did.
    ///
    /// Those who share a lock are only counted. So a wait to have it alone fails if any user of the
    /// segment is gone.
    #[inline]
    pub fn take(&self, offset: usize, want: Want, patience: Patience) -> Result<Option<Rank>> {
        if let Some(word) = self.word(offset)? {
            let may_pass = |bits: u64| bits & QUEUED == 0 || want == Want::Shared && bits != QUEUED;
            let take = |bits| word::take(bits, want, self.holder).filter(|_| may_pass(bits));
            let try_take = || word.try_update(SeqCst, Relaxed, take);
            match (try_take(), patience) {
                (Ok(_), _) => return Ok(None),
                (Err(0), Patience::None) => return Err(Error::TimedOut),
                (_, Patience::None) => {}
                _ if self.linger(|| try_take().is_ok(), word) => return Ok(None),
                _ => {}
            }
        }
        self.take_from_owner(offset, want, patience)
    }

    /// Tries for a moment, as most holders are quick, and unless others already wait.
    #[inline(never)]
    fn linger(&self, try_take: impl Fn() -> bool, word: &AtomicU64) -> bool {
        let (mut visit, mut tries) = (self.endpoint.visit(), 0);
        let (_, habits) = visit.with_habits();
        while word.load(Relaxed) & QUEUED == 0 && habits.linger(&mut tries, &|| true) {
            if try_take() {
                return true;
            }
        }
        false
    }

    #[inline(never)]
    fn take_from_owner(
        &self,
        offset: usize,
        want: Want,
        patience: Patience,
    ) -> Result<Option<Rank>> {
        let mut visit = self.endpoint.visit();
        let may_hold_unawares = visit.core.has_given_up_wait(self.id, offset as u64);
        let code = visit.core.add_wait(self.owner, self.about_word(Verb::Give, offset, want, 1));
        let mut access = self.about_word(Verb::Take, offset, want, code);
        let may_wait = !matches!(patience, Patience::None);
        access.len = may_wait.into();
        // SAFETY: it names none of the caller's memory.
        let started = unsafe { visit.start_access(self.owner, access) };
        drop(visit);
        let is_asked = started.is_ok();
        let waited = started.and_then(|_| {
            let patience = if may_wait { patience } else { Patience::Forever };
            self.wait(patience, may_wait, |core| core.verdict(code).is_some())
        });
        let mut visit = self.endpoint.visit();
        let verdict = visit.core.verdict(code);
        visit.core.end_wait(code, is_asked);
        visit.pump(Flush::All);
        match verdict {
            None => waited.map(|()| None),
            Some((Status::Done, _)) => Ok(None),
            Some((Status::Inherited, dead)) => Ok(Some(dead)),
            Some((Status::Busy, _)) => Err(Error::TimedOut),
            Some((Status::Lost, lost)) => Err(visit.core.lost_user(lost)),
            Some((Status::Deadlock, _)) if may_hold_unawares => {
                drop(visit);
                self.take_from_owner(offset, want, patience)
            }
            Some((Status::Deadlock, _)) => Err(Error::Deadlock),
            Some((status, _)) => {
                Err(Fault::of_status(status, self.owner, offset as u64, WORD_BYTES).into())
            }
        }
    }

    /// For a [front end](super::raw): gives back a lock, or adds `permits`. It flushes nothing.
    #[inline]
    pub fn give(&self, offset: usize, want: Want, permits: u32) -> Result<()> {
        let verb = match self.word(offset)? {
            None => Verb::Give,
            Some(word) => {
                let give = |bits| word::give(bits, want, self.holder, permits);
                match word.try_update(SeqCst, Relaxed, give) {
                    Ok(before) if before & QUEUED == 0 => return Ok(()),
                    Ok(_) => Verb::Wake,
                    Err(_) => return Err(Fault::BadWord(offset).into()),
                }
            }
        };
        self.tell_owner(self.about_word(verb, offset, want, permits))
    }

    #[inline(never)]
    fn tell_owner(&self, access: Access) -> Result<()> {
        if access.verb == Verb::Wake && self.owner == self.endpoint.rank() {
            let mut visit = self.endpoint.visit();
            visit.core.examine_queue(self.id, access.offset);
            visit.pump(Flush::All);
            return Ok(());
        }
        // SAFETY: it names none of the caller's memory.
        unsafe { self.start(access) }?;
        self.endpoint.raw().flush();
        Ok(())
    }

    /// Gives, so that whoever takes next sees all that this rank has put into any segment.
    #[inline]
    fn release(&self, offset: usize, want: Want, permits: u32) -> Result<()> {
        // What goes to this owner by messages keeps its order anyway.
        let tickets = self.endpoint.visit().cover_all(self.mapped.is_none().then_some(self.owner));
        for ticket in tickets {
            self.wait(Patience::Forever, false, |core| core.has_passed(ticket))?;
        }
        self.give(offset, want, permits)
    }
}

impl Guard<'_> {
    /// The rank that held the lock when it ended or panicked, if that is how this one got it. What the lock
    /// guards may then be half changed.
    pub fn inherited_from(&self) -> Option<Rank> {
        self.inherited_from
    }

    /// Unlocks. The next holder sees all that this rank has put into any segment.
    #[inline]
    pub fn unlock(self) -> Result<()> {
        let guard = std::mem::ManuallyDrop::new(self);
        guard.segment.release(guard.offset, Want::Exclusive, 1)
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        let times = if std::thread::panicking() { 0 } else { 1 };
        let _ = self.segment.release(self.offset, Want::Exclusive, times);
    }
}

impl Semaphore<'_> {
    /// Adds permits. Whoever takes one sees all that this rank has put into any segment.
    #[inline]
    pub fn post(&self, permits: u32) -> Result<()> {
        self.segment.release(self.offset, Want::Permit, permits)
    }

    /// Takes a permit. Those who have to wait get theirs in turn.
    ///
    /// If a user of the segment dies, the waits of the moment fail with [`Error::PeerGone`], or else
    /// the next one, as that rank may have been about to post.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        self.segment.take(self.offset, Want::Permit, Patience::Forever).map(drop)
    }

    /// Like [`wait`](Self::wait), and fails with [`Error::TimedOut`] at `deadline`.
    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        self.segment.take(self.offset, Want::Permit, Patience::Until(deadline)).map(drop)
    }

    /// Takes a permit if there is one, and returns whether it did.
    pub fn try_wait(&self) -> Result<bool> {
        match self.segment.take(self.offset, Want::Permit, Patience::None) {
            Err(Error::TimedOut) => Ok(false),
            other => other.map(|_| true),
        }
    }
}
