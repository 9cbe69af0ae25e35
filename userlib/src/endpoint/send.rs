//! Blocking sends.

use super::{Endpoint, Plain};
use crate::matching::Key;
use crate::protocol::{Mode, Region};
use crate::station::{Patience, Visit};
use crate::{Error, Label, Result};
use std::time::Instant;
use unisono_uapi::Rank;
use zerocopy::IntoBytes;

impl Endpoint {
    /// Sends `data`, and returns when the slice is free again. The message is then delivered even
    /// if this thread never calls the library again.
    ///
    /// A message of up to 256 KiB usually leaves at once. A larger one waits for its receive, as
    /// does any while the receiver holds 512 KiB from this rank unreceived. So two ranks must not
    /// both send before they receive: one uses [`isend`](Self::isend) or a [`scope`](Self::scope).
    #[inline]
    pub fn send<T: Plain>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        data: &[T],
    ) -> Result<()> {
        let key = Key::new(to.into(), label.into());
        let mut visit = self.visit();
        if visit.try_send_short(key, data.as_bytes()) {
            return Ok(());
        }
        visit.send(key, data.as_bytes(), Mode::Blocking)
    }

    /// Like [`send`](Self::send), and returns only when a receive has matched the message.
    pub fn ssend<T: Plain>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        data: &[T],
    ) -> Result<()> {
        let key = Key::new(to.into(), label.into());
        self.visit().send(key, data.as_bytes(), Mode::Synchronous)
    }

    /// Like [`send`](Self::send), and returns by `deadline` even if the peer is stopped.
    ///
    /// After [`Error::TimedOut`] the message is never delivered. If its payload had begun to leave,
    /// the library copies it and finishes the send in the background, which is a success.
    pub fn send_until<T: Plain>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        data: &[T],
        deadline: Instant,
    ) -> Result<()> {
        let key = Key::new(to.into(), label.into());
        let mut visit = self.visit();
        if visit.try_send_short(key, data.as_bytes()) {
            return Ok(());
        }
        visit.check_send(key)?;
        // SAFETY: the operation is collected or withdrawn before this returns.
        let id = unsafe { visit.start_send(key, Region::of(data), Mode::Withdrawable) };
        if visit.await_op(id, Patience::Until(deadline)) {
            return visit.core.collect(id).map(drop);
        }
        let is_delivered = visit.core.withdraw(id);
        visit.pump(unisono_drivers::Flush::All);
        is_delivered.then_some(()).ok_or(Error::TimedOut)
    }
}

impl Visit<'_> {
    #[inline(never)]
    fn send(&mut self, key: Key, data: &[u8], mode: Mode) -> Result<()> {
        self.check_send(key)?;
        // SAFETY: the operation is complete before this returns.
        let id = unsafe { self.start_send(key, Region::of(data), mode) };
        self.complete(id).map(drop)
    }
}
