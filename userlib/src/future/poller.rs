//! A descriptor for a loop of the program's own.

use super::Handle;
use super::executor::yield_now;
use crate::Result;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

/// A descriptor that turns readable when an endpoint needs a look, for `epoll`, `poll` or `select`,
/// level- or edge-triggered. An endpoint has one at a time. Never read from it.
///
/// ```
/// # unisono::testing::run(2, |endpoint| {
/// # use rustix::event::{PollFd, PollFlags, poll};
/// # if endpoint.rank().0 == 1 { return endpoint.send(0, 7, &[1u64]); }
/// let mut poller = unisono::future::Poller::new(&*endpoint)?;
/// while endpoint.try_recv(1, 7, &mut [0u64])?.is_none() {
///     if let Some(armed) = poller.arm() {
///         let _ = poll(&mut [PollFd::new(&armed, PollFlags::IN)], None);
///     }
/// }
/// # Ok(()) });
/// ```
#[derive(Debug)]
pub struct Poller<H: Handle> {
    handle: H,
    descriptor: Arc<OwnedFd>,
}

/// While this lives, the [`Poller`]'s descriptor turns readable at the next event.
#[derive(Debug)]
#[must_use = "the descriptor is armed only while this lives"]
pub struct Armed<'a, H: Handle>(&'a Poller<H>);

impl<H: Handle> Poller<H> {
    /// The poller of `endpoint`.
    pub fn new(endpoint: H) -> Result<Self> {
        Ok(Self { descriptor: endpoint.enter(|visit| visit.open_poller())?, handle: endpoint })
    }

    /// Asks whether the program may sleep on the descriptor. Call it after trying all that the
    /// program waits for, and each until it gives nothing.
    ///
    /// `None` says to try it all again, as something has happened since the last call. Otherwise
    /// the descriptor turns readable at the next event, whichever thread or call takes that in: a
    /// message, the end of a request or group operation, or a peer that comes or goes. It may also
    /// turn readable with none, when the transports need a turn.
    pub fn arm(&mut self) -> Option<Armed<'_, H>> {
        self.arm_shared()
    }

    fn arm_shared(&self) -> Option<Armed<'_, H>> {
        self.handle.enter(|visit| visit.arm_poller()).then(|| Armed(self))
    }

    /// Has the executor's own reactor wake the endpoint's futures, in place of the library's
    /// thread, which saves each wake-up a switch between threads. Spawn it as a task.
    ///
    /// `readable` waits until the descriptor is readable, and clears that. This ends only with its error.
    pub async fn drive<F, E>(self, mut readable: impl FnMut() -> F) -> E
    where
        F: Future<Output = Result<(), E>>,
    {
        self.handle.enter(|visit| visit.set_driving());
        loop {
            match self.arm_shared() {
                None => yield_now().await,
                Some(_armed) => {
                    if let Err(error) = readable().await {
                        return error;
                    }
                }
            }
        }
    }
}

impl<H: Handle> Drop for Poller<H> {
    fn drop(&mut self) {
        self.handle.tidy(|visit| visit.close_poller());
    }
}

impl<H: Handle> Drop for Armed<'_, H> {
    fn drop(&mut self) {
        self.0.handle.tidy(|visit| visit.disarm_poller());
    }
}

impl<H: Handle> AsFd for Poller<H> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl<H: Handle> AsRawFd for Poller<H> {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}

impl<H: Handle> AsFd for Armed<'_, H> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
