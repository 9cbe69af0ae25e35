//! The forms in which a call runs: blocking, with a deadline, and in the background.

use super::stage::Staged;
use super::{Call, Group};
use crate::collective::{Task, TaskId};
use crate::protocol::Engine;
use crate::station::{Attempt, Patience, Visit, linger_as_future};
use crate::{Endpoint, Error, Result};
use std::marker::PhantomData;
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::group::Verb;

/// A group operation in flight.
///
/// If it is dropped, the operation still takes place, and the output is left as it was.
/// Closing the endpoint waits for it, unless a deadline for it has passed.
#[derive(Debug)]
#[must_use = "the output is written by `wait`"]
pub struct Pending<'a> {
    endpoint: &'a Endpoint,
    pub(crate) id: TaskId,
    staged: Option<Staged>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl Engine<Lanes> {
    /// Makes progress until an operation is done.
    #[inline(always)]
    pub(super) fn attempt_task(&mut self, id: TaskId) -> Attempt<()> {
        let has_moved = match self.groups() {
            groups if groups.is_done(id) => return Attempt::Done(()),
            // The wait itself polls the peers now and then.
            groups if groups.needs_only_board(id) => self.advance_groups(Flush::All),
            _ => self.progress_for_group(),
        };
        if self.groups().is_done(id) { Attempt::Done(()) } else { Attempt::Pending(has_moved) }
    }
}

impl Visit<'_> {
    #[inline(never)]
    fn complete_task(&mut self, id: TaskId) -> Result<()> {
        self.await_task(id, Patience::Forever);
        self.groups().collect(id)
    }

    /// Waits for an operation. Returns whether it is done.
    #[inline(always)]
    pub(crate) fn await_task(&mut self, id: TaskId, patience: Patience) -> bool {
        self.groups().is_done(id)
            || self.wait(patience, |engine, _| engine.attempt_task(id)).is_some()
    }
}

/// What the caller of an operation lingers for, before that joins the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lingering {
    /// The whole round, as a future may.
    AsFuture,
    /// The whole round.
    ForAll,
    /// The data that this member takes.
    ForOwn,
}

impl Endpoint {
    /// Starts an operation. Returns `None` if it is done already.
    ///
    /// # Safety
    /// All that it refers to must stay valid, and its output unused, until it is done.
    #[inline(always)]
    pub(super) unsafe fn run_quickly(&self, task: &mut Task, how: Lingering) -> Option<TaskId> {
        macro_rules! by_verb {
            ($($verb:ident)*) => {
                // SAFETY: the caller's promise.
                unsafe {
                    match task.work.verb {
                        $(Verb::$verb => self.run_as::<{ Verb::$verb as u8 }>(task, how),)*
                        _ => self.run_as::<{ Verb::Invalid as u8 }>(task, how),
                    }
                }
            };
        }
        by_verb!(Barrier Broadcast Gather Scatter Allgather AllToAll GatherVarying ScatterVarying
            AllgatherVarying AllToAllVarying Reduce Allreduce ReduceScatter Scan ExclusiveScan)
    }

    /// Compiled for each verb, which leaves a short operation little but its stores and loads.
    #[inline(never)]
    unsafe fn run_as<const VERB: u8>(&self, task: &mut Task, how: Lingering) -> Option<TaskId> {
        let mut visit = self.visit();
        let ((engine, habits), mut tries) = (visit.with_habits(), 0);
        task.work.verb = const { Verb::ALL[VERB as usize] };
        let linger = |is_for_neighbour: &dyn Fn() -> bool| match how {
            Lingering::AsFuture => linger_as_future(&mut tries, is_for_neighbour),
            _ => habits.linger(&mut tries, is_for_neighbour),
        };
        // SAFETY: the caller's promise.
        unsafe { engine.run_quickly(task, how == Lingering::ForOwn, linger) }
    }
}

impl<'e> Group<'e> {
    /// Runs `call`, and returns when this member's buffers are done with.
    ///
    /// All members must run the same operations in the same order, each in the form that it likes.
    #[inline(always)]
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        // SAFETY: it is waited for here.
        unsafe { self.begin(call, Lingering::ForAll) }?.map_or(Ok(()), Pending::wait)
    }

    /// Like [`run`](Self::run), and may return before others have called, as MPI's collectives do.
    /// That shortens a broadcast, scatter, gather, reduction to a root or scan of short data.
    ///
    /// Its result is right either way. If a member that it did not wait for disagrees, a later
    /// operation of the group fails with that [`Error::Disagreement`].
    #[inline(always)]
    pub fn run_ahead(&self, call: Call<'_>) -> Result<()> {
        // SAFETY: it is waited for here.
        unsafe { self.begin_ahead(call) }?.map_or(Ok(()), Pending::wait)
    }

    /// The part of [`run_ahead`](Self::run_ahead) that takes a moment at most. Returns the operation
    /// if it is still in flight.
    ///
    /// # Safety
    /// As for [`start_unstaged`](Self::start_unstaged).
    #[inline(always)]
    pub unsafe fn begin_ahead<'a>(&self, call: Call<'a>) -> Result<Option<Pending<'a>>>
    where
        'e: 'a,
    {
        // SAFETY: the caller's promise.
        unsafe { self.begin(call, Lingering::ForOwn) }
    }

    #[inline(always)]
    unsafe fn begin<'a>(&self, call: Call<'a>, how: Lingering) -> Result<Option<Pending<'a>>>
    where
        'e: 'a,
    {
        let endpoint = self.endpoint;
        // SAFETY: the result borrows the call's buffers and spans, and waits if it is dropped.
        let task = &mut Task::new(unsafe { call.0.unbound() }, self.circle);
        // SAFETY: as above.
        match unsafe { endpoint.run_quickly(task, how) } {
            Some(id) => Ok(Some(Pending { endpoint, id, staged: None, buffers: PhantomData })),
            None => task.result().map(|()| None),
        }
    }

    /// Like [`run`](Self::run), and fails with [`Error::TimedOut`] at `deadline`. This member has
    /// then still taken part, so the group stays in step, and its output is as it was.
    pub fn run_until(&self, call: Call<'_>, deadline: Instant) -> Result<()> {
        let pending = self.start(call);
        pending.wait_until(deadline)?;
        pending.wait()
    }

    /// Starts `call` on copies of its buffers. It goes on in any later call to the endpoint, and
    /// while the program computes. Any number may be in flight.
    pub fn start<'a>(&self, call: Call<'a>) -> Pending<'a>
    where
        'e: 'a,
    {
        let (work, staged) = Staged::new(self.endpoint, self.rank.0, call);
        // SAFETY: the stage lives until the operation is done, and the work refers to nothing else.
        let id = unsafe { self.endpoint.visit().start_task(self.circle, work) };
        Pending { endpoint: self.endpoint, id, staged: Some(staged), buffers: PhantomData }
    }

    /// Starts `call` with no copies, runs `meanwhile`, and then waits for the call.
    pub fn overlap<R>(&self, call: Call<'_>, meanwhile: impl FnOnce() -> R) -> Result<R> {
        // SAFETY: it is waited for here, or dropped by a panic.
        let pending = unsafe { self.start_unstaged(call) };
        let result = meanwhile();
        pending.wait().map(|()| result)
    }

    /// Like [`start`](Self::start), on the caller's own buffers. Dropping the result waits.
    ///
    /// # Safety
    /// The result must not be forgotten, unless the buffers last as long as the endpoint.
    #[inline]
    pub unsafe fn start_unstaged<'a>(&self, call: Call<'a>) -> Pending<'a>
    where
        'e: 'a,
    {
        // SAFETY: the caller's promise.
        let id = unsafe { self.endpoint.visit().start_task(self.circle, call.0.into_owned()) };
        Pending { endpoint: self.endpoint, id, staged: None, buffers: PhantomData }
    }
}

impl Pending<'_> {
    /// Whether [`wait`](Self::wait) would return at once. It makes no progress.
    pub fn is_done(&self) -> bool {
        self.endpoint.visit().groups().is_done(self.id)
    }

    /// Makes progress, and returns whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> bool {
        self.endpoint.visit().await_task(self.id, Patience::None)
    }

    /// Waits until [`wait`](Self::wait) would return at once. After [`Error::TimedOut`] the
    /// operation is still in flight.
    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        let mut visit = self.endpoint.visit();
        if !visit.await_task(self.id, Patience::Until(deadline)) {
            visit.groups().give_up(self.id);
            return Err(Error::TimedOut);
        }
        Ok(())
    }

    /// Waits for the operation to end, and writes its output.
    pub fn wait(self) -> Result<()> {
        std::mem::ManuallyDrop::new(self).conclude()
    }

    fn conclude(&mut self) -> Result<()> {
        let result = self.endpoint.visit().complete_task(self.id);
        // SAFETY: the operation is done, and the call's borrows still hold.
        self.staged
            .take()
            .into_iter()
            .for_each(|staged| unsafe { staged.deliver(self.endpoint, &result) });
        result
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        match self.staged.take() {
            Some(staged) => staged.orphan(&mut self.endpoint.visit(), self.id),
            // The caller has given up on the result, and so on any error.
            None => drop(self.conclude()),
        }
    }
}
