//! Transfers on raw memory, for a front end in another language that keeps its own books.

use super::{Endpoint, Matched};
use crate::group::Pending;
use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, OpId, Region};
use crate::station::Attempt;
use crate::{Error, Filter, Label, Result, Source, Status};
use std::ptr::NonNull;
use std::sync::Arc;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Transport};
use unisono_uapi::Rank;

pub use crate::protocol::{Layout, Mode};
pub use crate::station::{Knocker, Patience};

/// The bytes of a message, or the room for one.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The first byte, or what `layout` counts from. Without a layout it is never null.
    pub start: *mut u8,
    /// The number of bytes, gaps left out.
    pub len: usize,
    /// Where the bytes lie, unless they are one run.
    pub layout: Option<NonNull<dyn Layout>>,
}

impl Memory {
    #[inline]
    fn region(self) -> Region {
        Region { start: self.start, len: self.len, unit: 1 }
    }
}

/// A send or receive in flight. It holds its memory and layout until [`Raw::finish`].
#[derive(Debug)]
#[must_use = "a transfer must be finished"]
pub struct Transfer(OpId);

/// An endpoint's raw interface. Its methods take only transfers and operations that the same endpoint started.
#[derive(Clone, Copy, Debug)]
pub struct Raw<'a>(&'a Endpoint);

/// What a [`Raw::wait_for`] may ask about.
#[derive(Debug)]
pub struct Watch<'a>(pub(crate) &'a mut Engine<Lanes>);

impl Endpoint {
    /// The interface on raw memory.
    #[inline]
    pub fn raw(&self) -> Raw<'_> {
        Raw(self)
    }
}

impl Watch<'_> {
    /// Whether `transfer` has ended.
    #[inline]
    pub fn is_done(&self, transfer: &Transfer) -> bool {
        self.0.core.is_done(transfer.0)
    }

    /// Whether a group's operation has ended.
    #[inline]
    pub fn has_ended(&self, pending: &Pending<'_>) -> bool {
        self.0.groups.as_ref().is_some_and(|groups| groups.is_done(pending.id))
    }

    /// Whether a probe would return at once: with a message, or because its source is gone.
    pub fn has_message(&mut self, from: Source, filter: Filter) -> bool {
        let core = &mut self.0.core;
        core.find(Pattern::new(from, filter)).is_some() || core.is_doomed(from)
    }
}

impl Raw<'_> {
    /// Sends `bytes` if they are few and can leave at once. Returns whether it did.
    #[inline(always)]
    pub fn try_send(self, to: Rank, label: Label, bytes: &[u8]) -> bool {
        self.0.visit().try_send_short(Key::new(to, label), bytes)
    }

    /// Starts a send. Returns `None` if it has already left.
    ///
    /// # Safety
    /// `memory` must stay valid and unchanged until the transfer is done, and the transfer must be
    /// given to no other endpoint.
    #[inline(always)]
    pub unsafe fn start_send(
        self,
        to: Rank,
        label: Label,
        memory: Memory,
        mode: Mode,
    ) -> Result<Option<Transfer>> {
        let (key, region) = (Key::new(to, label), memory.region());
        let mut visit = self.0.visit();
        if mode != Mode::Synchronous && memory.layout.is_none() {
            // SAFETY: the caller's promise.
            if visit.try_send_short(key, unsafe { region.get(0, region.len) }) {
                return Ok(None);
            }
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { visit.start_laid_out_send(key, region, memory.layout, mode) }?.map(Transfer))
    }

    /// Receives like [`Endpoint::recv`], and fails with [`Error::TimedOut`] when patience runs out.
    #[inline(always)]
    pub fn recv(
        self,
        from: Source,
        filter: Filter,
        buffer: &mut [u8],
        patience: Patience,
    ) -> Result<Status> {
        self.0.recv_patiently(Pattern::new(from, filter), buffer, patience)
    }

    /// Receives a short message that fits `room`, if it is there and nothing is ahead of it.
    #[inline(always)]
    pub fn try_recv(self, from: Source, filter: Filter, room: &mut [u8]) -> Option<Status> {
        // SAFETY: the region is borrowed for this call.
        unsafe {
            self.0.visit().try_receive_short(Pattern::new(from, filter), Region::of_mut(room))
        }
    }

    /// Starts a receive. It takes a message that is too long as well, and keeps what fits.
    ///
    /// # Safety
    /// `memory` must stay valid for writes, and unused by others, until the transfer is done, and
    /// the transfer must be given to no other endpoint.
    #[inline(always)]
    pub unsafe fn start_recv(
        self,
        from: Source,
        filter: Filter,
        memory: Memory,
    ) -> Result<Transfer> {
        let mut visit = self.0.visit();
        if let Source(Some(source)) = from {
            visit.core.check_rank(source)?;
        }
        let id = visit.core.add_truncating_receive(memory.region(), memory.layout);
        // SAFETY: the caller's promise.
        unsafe { visit.post(id, Pattern::new(from, filter)) };
        Ok(Transfer(id))
    }

    /// Like [`start_recv`](Self::start_recv), for a matched message.
    ///
    /// # Safety
    /// As for [`start_recv`](Self::start_recv).
    pub unsafe fn start_recv_matched(
        self,
        mut matched: Matched,
        memory: Memory,
    ) -> Result<Transfer> {
        let message = matched.spend(self.0)?;
        let mut visit = self.0.visit();
        let message = visit.core.redeem(message);
        let id = visit.core.add_truncating_receive(memory.region(), memory.layout);
        // SAFETY: the caller's promise.
        unsafe { visit.give(id, message) };
        Ok(Transfer(id))
    }

    /// Waits for one transfer, and returns whether it is done. With [`Patience::Forever`], a wait
    /// that only this rank could end fails the transfer.
    #[inline(always)]
    pub fn wait(self, transfer: &Transfer, patience: Patience) -> bool {
        let mut visit = self.0.visit();
        visit.core.is_done(transfer.0) || visit.await_op(transfer.0, patience)
    }

    /// Waits for a group's operation, and returns whether it has ended.
    #[inline]
    pub fn wait_for_group(self, pending: &Pending<'_>, patience: Patience) -> bool {
        self.0.visit().await_task(pending.id, patience)
    }

    /// Makes progress until `condition` holds or patience runs out, and returns whether it holds.
    /// If `condition` uses the endpoint, the process aborts.
    #[inline]
    pub fn wait_for(
        self,
        patience: Patience,
        mut condition: impl FnMut(&mut Watch<'_>) -> bool,
    ) -> bool {
        let attempt = |engine: &mut Engine<Lanes>, _| match condition(&mut Watch(engine)) {
            true => Attempt::Done(()),
            false => Attempt::Pending(engine.progress(Flush::All)),
        };
        self.0.visit().wait(patience, attempt).is_some()
    }

    /// Asks `question` without making progress. If it uses the endpoint, the process aborts.
    #[inline]
    pub fn look<R>(self, question: impl FnOnce(&mut Watch<'_>) -> R) -> R {
        question(&mut Watch(&mut self.0.visit()))
    }

    /// The result of a transfer that is done. A receive that was cut short gives
    /// [`Error::TooLong`], though its message is spent.
    ///
    /// # Panics
    /// If it is not done.
    #[inline(always)]
    pub fn finish(self, transfer: Transfer) -> Result<Status> {
        let mut visit = self.0.visit();
        if let Some(message) = visit.core.collect_whole(transfer.0) {
            return Ok(message);
        }
        let capacity = visit.core.capacity_of(transfer.0);
        Err(Error::TooLong { message: visit.core.collect(transfer.0)?, capacity })
    }

    /// Waits for a transfer, and finishes it if it is then done without any error.
    ///
    /// # Safety
    /// If so, the transfer must not be used again.
    #[inline(always)]
    pub unsafe fn try_finish(self, transfer: &Transfer, patience: Patience) -> Option<Status> {
        let mut visit = self.0.visit();
        if !visit.core.is_done(transfer.0) {
            visit.await_op(transfer.0, patience);
        }
        visit.core.collect_whole(transfer.0)
    }

    /// Like [`Endpoint::cancel`].
    pub fn cancel(self, transfer: &Transfer) {
        let mut visit = self.0.visit();
        visit.core.cancel(transfer.0);
        visit.pump(Flush::All);
    }

    /// Sends the tail of a burst now.
    #[inline]
    pub fn flush(self) {
        self.0.visit().transport.flush(Flush::All);
    }

    /// What other threads need to end this endpoint's waits with [`Patience::UntilKnock`].
    pub fn knocker(self) -> Result<Arc<Knocker>> {
        let slot = &self.0.shared.knocker;
        if let Some(knocker) = slot.get() {
            return Ok(knocker.clone());
        }
        let knocker = Arc::new(Knocker::new()?);
        Ok(slot.get_or_init(|| knocker).clone())
    }
}
