//! Looking at a message before receiving it.

use super::receive::unless_timed_out;
use super::{Endpoint, Plain};
use crate::matching::{Pattern, Slot};
use crate::protocol::{Core, Held, Region};
use crate::station::{Orphan, Patience, leave_orphan};
use crate::{Error, Filter, Result, Source, Status};
use std::time::Instant;

/// A message that no other receive can take. Dropping it discards the message.
#[derive(Debug)]
#[must_use = "dropping a matched message discards it"]
pub struct Matched {
    endpoint: u64,
    status: Status,
    message: Option<Held>,
}

impl Matched {
    pub(crate) fn claim(endpoint: u64, core: &mut Core, slot: Slot) -> Self {
        Self { endpoint, status: core.status_at(slot), message: Some(core.hold(slot)) }
    }

    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    pub(super) fn spend(&mut self, endpoint: &Endpoint) -> Result<Held> {
        let is_its_own = self.endpoint == endpoint.shared.id;
        self.message.take_if(|_| is_its_own).ok_or(Error::StaleHandle)
    }
}

impl Drop for Matched {
    fn drop(&mut self) {
        if let Some(message) = self.message.take() {
            leave_orphan(self.endpoint, Orphan::Message(message));
        }
    }
}

impl Endpoint {
    /// Waits for a matching message, and describes it. It stays queued.
    pub fn probe(&self, from: impl Into<Source>, filter: impl Into<Filter>) -> Result<Status> {
        self.peek(Pattern::new(from.into(), filter.into()), Patience::Forever)
    }

    /// Like [`probe`](Self::probe), and fails with [`Error::TimedOut`] at `deadline`.
    pub fn probe_until(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        deadline: Instant,
    ) -> Result<Status> {
        self.peek(Pattern::new(from.into(), filter.into()), Patience::Until(deadline))
    }

    /// Like [`probe`](Self::probe), and returns `None` if no message has come yet.
    pub fn try_probe(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
    ) -> Result<Option<Status>> {
        unless_timed_out(self.peek(Pattern::new(from.into(), filter.into()), Patience::None))
    }

    /// Waits for a matching message, and takes it out of the queue for
    /// [`recv_matched`](Self::recv_matched).
    pub fn mprobe(&self, from: impl Into<Source>, filter: impl Into<Filter>) -> Result<Matched> {
        self.claim(Pattern::new(from.into(), filter.into()), Patience::Forever)
    }

    /// Like [`mprobe`](Self::mprobe), and fails with [`Error::TimedOut`] at `deadline`.
    pub fn mprobe_until(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        deadline: Instant,
    ) -> Result<Matched> {
        self.claim(Pattern::new(from.into(), filter.into()), Patience::Until(deadline))
    }

    /// Like [`mprobe`](Self::mprobe), and returns `None` if no message has come yet.
    pub fn try_mprobe(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
    ) -> Result<Option<Matched>> {
        unless_timed_out(self.claim(Pattern::new(from.into(), filter.into()), Patience::None))
    }

    /// Receives a matched message. If `buffer` does not hold it, `matched` can be tried again.
    pub fn recv_matched<T: Plain>(
        &self,
        matched: &mut Matched,
        buffer: &mut [T],
    ) -> Result<Status> {
        Region::of_mut(buffer).check(matched.status)?;
        let message = matched.spend(self)?;
        let mut visit = self.visit();
        let message = visit.core.redeem(message);
        visit.receive_claimed(message, buffer)
    }

    fn peek(&self, pattern: Pattern, patience: Patience) -> Result<Status> {
        let mut visit = self.visit();
        let slot = visit.find_queued(pattern, patience)?;
        Ok(visit.core.status_at(slot))
    }

    fn claim(&self, pattern: Pattern, patience: Patience) -> Result<Matched> {
        let mut visit = self.visit();
        let slot = visit.find_queued(pattern, patience)?;
        Ok(Matched::claim(self.shared.id, &mut visit.core, slot))
    }
}
