//! Blocking receives.

use super::{Endpoint, Plain};
use crate::matching::{Pattern, Slot};
use crate::protocol::{Caught, Claimed, OpId, Region};
use crate::station::{Attempt, Look, Patience, Visit};
use crate::{Error, Filter, Result, Source, Status};
use std::time::Instant;
use unisono_drivers::Flush;

/// A message that a wait has found.
pub enum Found<R> {
    /// It was short, and has been read where it lay.
    Read(R),
    /// It is on its way into the region.
    Begun(OpId),
    /// It is in the unexpected queue.
    Queued(Slot),
}

/// `None` in place of [`Error::TimedOut`].
pub fn unless_timed_out<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::TimedOut) => Ok(None),
        other => other.map(Some),
    }
}

impl Endpoint {
    /// Waits for the oldest matching message, and copies it to the start of `buffer`.
    ///
    /// If `buffer` is too short or of the wrong type, the message stays queued.
    #[inline]
    pub fn recv<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        buffer: &mut [T],
    ) -> Result<Status> {
        self.recv_patiently(Pattern::new(from.into(), filter.into()), buffer, Patience::Forever)
    }

    /// Like [`recv`](Self::recv), and fails with [`Error::TimedOut`] if no message has come by
    /// `deadline`. A transfer that has begun is finished; to bound that too, use
    /// [`irecv`](Self::irecv) and [`wait_until`](Self::wait_until).
    pub fn recv_until<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        buffer: &mut [T],
        deadline: Instant,
    ) -> Result<Status> {
        self.recv_patiently(
            Pattern::new(from.into(), filter.into()),
            buffer,
            Patience::Until(deadline),
        )
    }

    /// Like [`recv`](Self::recv), and returns `None` if no message has come yet.
    pub fn try_recv<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        buffer: &mut [T],
    ) -> Result<Option<Status>> {
        unless_timed_out(self.recv_patiently(
            Pattern::new(from.into(), filter.into()),
            buffer,
            Patience::None,
        ))
    }

    /// Like [`recv`](Self::recv), into a new vector of the message's length.
    pub fn recv_vec<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
    ) -> Result<(Status, Vec<T>)> {
        let pattern = Pattern::new(from.into(), filter.into());
        self.visit().receive_queued::<T, _>(pattern, Patience::Forever, |visit, slot, status| {
            let room = T::new_vec_zeroed(status.count::<T>());
            let mut room =
                room.map_err(|_| std::io::Error::from(std::io::ErrorKind::OutOfMemory))?;
            let message = visit.core.claim(slot);
            Ok((visit.receive_claimed(message, &mut room)?, room))
        })
    }

    #[inline(always)]
    pub(super) fn recv_patiently<T: Plain>(
        &self,
        pattern: Pattern,
        buffer: &mut [T],
        patience: Patience,
    ) -> Result<Status> {
        let region = Region::of_mut(buffer);
        let mut visit = self.visit();
        loop {
            let copy_out = |status, payload: &[u8]| {
                // SAFETY: `buffer` is borrowed for this call, and `find` checked that it holds the payload.
                unsafe { region.put(0, payload) };
                status
            };
            // SAFETY: `buffer` is borrowed for this call, which completes any receive begun.
            let result = match unsafe { visit.find(pattern, region, patience, copy_out) }? {
                Found::Read(status) => return Ok(status),
                Found::Begun(id) => visit.complete(id),
                Found::Queued(slot) => {
                    let status = visit.core.status_at(slot);
                    region.check(status)?;
                    // SAFETY: as above, and the region holds the message.
                    if unsafe { visit.receive_staged(slot, region.start, status.bytes) } {
                        return Ok(status);
                    }
                    let message = visit.core.claim(slot);
                    visit.receive_claimed(message, buffer)
                }
            };
            if !matches!(result, Err(Error::Withdrawn(_))) {
                return result;
            }
        }
    }
}

impl Visit<'_> {
    /// Waits for a message that `pattern` accepts. `read` may be given it, if `region` holds it.
    ///
    /// # Safety
    /// A real region must stay valid for writes until a receive begun in it is done.
    #[inline(always)]
    pub(super) unsafe fn find<R>(
        &mut self,
        pattern: Pattern,
        region: Region,
        patience: Patience,
        mut read: impl FnMut(Status, &[u8]) -> R,
    ) -> Result<Found<R>> {
        if let Some(source) = pattern.source() {
            self.core.check_rank(source)?;
        }
        let found = self.wait(
            patience,
            #[inline(always)]
            // SAFETY: the caller's promise.
            |engine, look| match unsafe { engine.catch(pattern, region, &mut read) } {
                Caught::Begun(id) => Attempt::Done(Ok(Found::Begun(id))),
                Caught::Read(result) => Attempt::Done(Ok(Found::Read(result))),
                Caught::Queued(slot) => Attempt::Done(Ok(Found::Queued(slot))),
                Caught::Nothing(has_moved) if look == Look::Quick => Attempt::Pending(has_moved),
                Caught::Nothing(has_moved) => {
                    match engine.core.doom(pattern, look == Look::Stalled && !has_moved) {
                        Some(error) => Attempt::Done(Err(error)),
                        None => Attempt::Pending(has_moved),
                    }
                }
            },
        );
        let Some(found) = found else { return Err(Error::TimedOut) };
        found
    }

    /// Waits until a message that `pattern` accepts is in the unexpected queue.
    #[inline]
    pub(super) fn find_queued(&mut self, pattern: Pattern, patience: Patience) -> Result<Slot> {
        // SAFETY: the region is not real.
        match unsafe { self.find(pattern, Region::NOTHING, patience, |_, _| ()) }? {
            Found::Queued(slot) => Ok(slot),
            Found::Read(()) | Found::Begun(_) => unreachable!("nothing fits the region"),
        }
    }

    /// Has `take` receive the next matching message, once that is known to be whole `T`s.
    #[inline]
    pub(super) fn receive_queued<T, R>(
        &mut self,
        pattern: Pattern,
        patience: Patience,
        mut take: impl FnMut(&mut Self, Slot, Status) -> Result<R>,
    ) -> Result<R> {
        loop {
            let slot = self.find_queued(pattern, patience)?;
            let status = self.core.status_at(slot);
            Region::unbounded::<T>().check(status)?;
            match take(self, slot, status) {
                Err(Error::Withdrawn(_)) => {}
                result => return result,
            }
        }
    }

    /// Receives the message at `slot`, of `len` bytes, if it is staged whole.
    ///
    /// # Safety
    /// `start` must be valid for so many.
    #[inline(never)]
    unsafe fn receive_staged(&mut self, slot: Slot, start: *mut u8, len: usize) -> bool {
        let Some(staged) = self.core.take_staged(slot) else { return false };
        // SAFETY: the caller's promise.
        unsafe { Region { start, len, unit: 1 }.put(0, &staged[..len]) };
        self.core.recycle(staged);
        self.pump(Flush::All);
        true
    }

    /// Receives a message that `buffer` holds.
    #[inline(never)]
    pub(super) fn receive_claimed<T: Plain>(
        &mut self,
        message: Claimed,
        buffer: &mut [T],
    ) -> Result<Status> {
        // SAFETY: the operation is complete before this returns.
        let id = unsafe { self.start_receive_claimed(message, Region::of_mut(buffer)) };
        self.complete(id)
    }
}
