//! A client's [`Line`], for a task to wait on.

use super::{Reason, Refusal};
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use unisono::line::Line;
use unisono_uapi::control::{FromRank, MAX_REQUEST_BYTES};

/// How long a client may take to say what it wants, or to read an answer.
pub const PATIENCE: Duration = Duration::from_secs(5);

#[expect(clippy::large_enum_variant, reason = "an event is matched at once, and never stored")]
pub enum Event {
    Message(FromRank),
    /// What had not fitted the socket has left.
    Flushed,
    HungUp,
}

pub struct Connection(AsyncFd<Line>);

impl Connection {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        // SAFETY: a line owns one socket for all its life, and is never replaced in here.
        Ok(Self(unsafe { AsyncFd::register(Line::new(socket, MAX_REQUEST_BYTES)) }?))
    }

    pub fn line(&mut self) -> &mut Line {
        self.0.get_mut()
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self) -> Result<Event, Refusal> {
        loop {
            let is_flushed = self.line().is_flushed();
            let interest = if is_flushed {
                Interest::READABLE
            } else {
                Interest::READABLE | Interest::WRITABLE
            };
            let Ok(mut ready) = self.0.ready_mut(interest).await else { return Ok(Event::HungUp) };
            let line = ready.get_inner_mut();
            match line.poll() {
                Ok(Some(message)) => return Ok(Event::Message(message)),
                Ok(None) if !is_flushed && line.flush() => return Ok(Event::Flushed),
                Ok(None) => ready.clear_ready(),
                Err(error) => {
                    return error
                        .downcast()
                        .map_or(Ok(Event::HungUp), |bad| Err(Refusal::of_bytes(bad)));
                }
            }
        }
    }

    /// Waits until the client has made room for all that it was sent.
    pub async fn drain(&mut self) -> Result<(), Refusal> {
        let flushing = async {
            while let Ok(mut ready) = self.0.writable_mut().await
                && !ready.get_inner_mut().flush()
            {
                ready.clear_ready();
            }
        };
        let too_slow =
            |_| Reason::Slow.because(format!("it left an answer unread for {PATIENCE:?}"));
        tokio::time::timeout(PATIENCE, flushing).await.map_err(too_slow)
    }
}
