//! The contract of a device that carries lossy datagrams.

use crate::Nanos;
use std::os::fd::RawFd;
use unisono_uapi::Rank;

/// Carries datagrams, which it may lose, repeat, reorder or damage.
pub trait Link {
    /// The time by this link's clock, which is virtual in a simulation.
    #[inline]
    fn now(&self) -> Nanos {
        crate::now()
    }

    /// The largest datagram for `peer`.
    fn datagram_limit(&self, peer: Rank) -> usize;

    /// Lends `len` bytes for `fill` to write a datagram in. It may wait for a flush.
    fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8]));

    /// Rings the doorbell.
    fn flush(&mut self);

    /// Shows `read` the next datagram, whose origin is unverified.
    fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R>;

    /// Does what is too slow for every [`recv`](Self::recv).
    fn attend(&mut self) {}

    /// `peer` has let so many timeouts in a row pass, so the way there may be the wrong one.
    fn doubt(&mut self, _peer: Rank, _timeouts: u32) {}

    /// The datagram last received has proved to be `peer`'s. A probe asks to be answered that way.
    #[inline]
    fn trust(&mut self, _peer: Rank, _is_probe: bool) {}

    /// Prepares for a sleep, after [`recv`](Self::recv) has found nothing. Returns false if a
    /// datagram waits that no descriptor would show.
    fn arm(&mut self) -> bool {
        true
    }

    /// The descriptors that turn readable when a datagram arrives.
    fn descriptors(&self) -> Vec<RawFd>;
}
