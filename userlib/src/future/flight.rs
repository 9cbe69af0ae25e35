//! Sends from a borrowed slice that may outlive the borrow. What cannot leave at once is copied.

use super::Reach;
use super::until::{Manner, until};
use crate::matching::Key;
use crate::protocol::{Engine, Interest, Mode, OpId, Region};
use crate::station::{Attempt, Orphan, Visit, leave_orphan};
use crate::{Error, Result};
use std::sync::Arc;
use std::time::Instant;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Transport};
use unisono_uapi::frame::EAGER_LIMIT;

/// A send that is still under way. If this is dropped, the message is delivered all the same.
#[derive(Debug)]
pub struct Flight {
    endpoint: u64,
    id: OpId,
    /// `None` once the operation is no longer this one's.
    copy: Option<Arc<[u8]>>,
}

impl Drop for Flight {
    fn drop(&mut self) {
        if let Some(copy) = self.copy.take() {
            leave_orphan(self.endpoint, Orphan::Request(self.id, Box::new(copy)));
        }
    }
}

/// A message for one or more ranks, which is copied at most once.
pub struct Cargo<'a> {
    bytes: &'a [u8],
    copy: Option<Arc<[u8]>>,
    mode: Mode,
}

impl<'a> Cargo<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], is_blocking: bool) -> Self {
        // A thread that blocks cannot receive, so what it sends its own rank is buffered.
        let mode = if is_blocking { Mode::Withdrawable } else { Mode::Unshown };
        Self { bytes, copy: None, mode }
    }
}

impl Visit<'_> {
    /// Starts a send. Returns `None` if it has already left.
    #[inline(always)]
    pub(crate) fn launch_send(
        &mut self,
        key: Key,
        cargo: &mut Cargo<'_>,
    ) -> Result<Option<Flight>> {
        if self.try_send_short(key, cargo.bytes) { Ok(None) } else { self.launch_long(key, cargo) }
    }

    /// The same, for a caller that does not depend on the receiver. Returns `None` if it cannot start.
    #[inline(always)]
    pub(crate) fn launch_send_unless_gone(
        &mut self,
        key: Key,
        cargo: &mut Cargo<'_>,
    ) -> Option<Option<Flight>> {
        // No error is made, as the launcher would take the peer for the cause of a later failure.
        let is_gone = self.core.is_doomed(key.peer.into());
        if is_gone { None } else { self.launch_send(key, cargo).ok() }
    }

    /// Starts a long send to this host in a library buffer, which the receiver takes over. That
    /// copy is then the only one until the receiver's own.
    fn launch_in_buffer(&mut self, key: Key, bytes: &[u8]) -> Result<Option<Flight>> {
        let is_worth_it = bytes.len() > EAGER_LIMIT
            && self.core.check_rank(key.peer).is_ok()
            && self.transport.shares_memory(key.peer);
        let Some(Ok(block)) = is_worth_it.then(|| self.core.heap.alloc(bytes.len())) else {
            return self.launch_send(key, &mut Cargo::new(bytes, false));
        };
        self.check_send(key)?;
        // SAFETY: the block is ours, and holds that much.
        unsafe { block.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let id = self.start_handover(key, block, bytes.len());
        Ok(Some(Flight { endpoint: self.endpoint_id(), id, copy: Some(Arc::default()) }))
    }

    #[inline(never)]
    fn launch_long(&mut self, key: Key, cargo: &mut Cargo<'_>) -> Result<Option<Flight>> {
        self.check_send(key)?;
        // SAFETY: the operation is collected or moved to the copy before this returns.
        let id = unsafe { self.start_send(key, Region::of(cargo.bytes), cargo.mode) };
        if self.core.is_done(id) {
            return self.core.collect(id).map(|_| None);
        }
        let copy = cargo.copy.get_or_insert_with(|| cargo.bytes.into()).clone();
        // SAFETY: the flight holds the copy, and if dropped leaves it to the endpoint.
        unsafe { self.core.rebase_send(id, Region::of(&copy)) };
        Ok(Some(Flight { endpoint: self.endpoint_id(), id, copy: Some(copy) }))
    }
}

impl Flight {
    /// Waits for the send's result, which is given once. It is `None` at the deadline.
    pub async fn end(
        &mut self,
        handle: &impl Reach,
        manner: Manner,
        deadline: Option<Instant>,
    ) -> Option<Result<()>> {
        let interest = Interest::End(self.id);
        let attempt = |engine: &mut Engine<Lanes>, _| match Attempt::to_end(engine, self.id) {
            Attempt::Done(()) => Attempt::Done(self.withdraw(engine)),
            Attempt::Pending(has_moved) => Attempt::Pending(has_moved),
        };
        until(handle, manner, interest, deadline, attempt).await
    }

    /// Ends the flight now. [`Error::TimedOut`] says that the message will never be delivered.
    pub fn withdraw(&mut self, engine: &mut Engine<Lanes>) -> Result<()> {
        let _copy = self.copy.take().expect("a flight ends once");
        if engine.core.is_done(self.id) {
            let collected = engine.core.collect(self.id).map(drop);
            return collected.inspect_err(|_| drop(engine.core.take_block(self.id)));
        }
        let is_delivered = engine.core.withdraw(self.id);
        engine.pump(Flush::All);
        is_delivered.then_some(()).ok_or(Error::TimedOut)
    }
}

/// Sends `bytes`. At the deadline the message is withdrawn, as by `send_until`.
pub async fn send(
    handle: &impl Reach,
    key: Key,
    bytes: &[u8],
    deadline: Option<Instant>,
) -> Result<()> {
    let launch = |visit: &mut Visit<'_>| match deadline {
        // A buffer that has been handed over cannot be withdrawn.
        None => visit.launch_in_buffer(key, bytes),
        Some(_) => visit.launch_send(key, &mut Cargo::new(bytes, false)),
    };
    let Some(mut flight) = handle.enter(launch)? else { return Ok(()) };
    match flight.end(handle, Manner::Polled, deadline).await {
        Some(result) => result,
        None => handle.enter(|visit| flight.withdraw(visit)),
    }
}
