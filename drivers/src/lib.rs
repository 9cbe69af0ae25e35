//! Unisono's devices.
//!
//! A [`Transport`] carries frames reliably and in order: [`shm`], [`tcp`], [`verbs`], and
//! [`reliable`] over any [`Link`]. A link carries lossy datagrams: [`xdp`], [`udp`] and the simulated [`sim`].
//! [`net`] joins the lanes to other hosts, and [`lanes`] joins those with shared memory.
//! The [`module`] combines the messages of a group, and a [`gateway`] joins networks.

mod agenda;
mod burst;
mod bytes;
pub mod gateway;
pub mod lanes;
mod link;
pub mod memory;
pub mod module;
pub mod net;
mod pool;
pub mod reliable;
pub mod seal;
pub mod shm;
pub mod sim;
pub mod tcp;
mod transport;
pub mod udp;
pub mod unix;
pub mod uring;
pub mod verbs;
pub mod xdp;

pub use bytes::AlignedBytes;
pub use link::Link;
pub use transport::{Direction, Flush, Lent, Loss, Refusal, Sink, Transport};

/// A time or a span, in nanoseconds.
pub type Nanos = u64;

/// The monotonic clock.
#[inline]
pub fn now() -> Nanos {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Bytes from the kernel's random generator.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    const { assert!(N <= 256, "the kernel may cut longer requests short") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}

/// Prefixes an I/O error with what was being done.
pub trait Doing<T> {
    /// Makes the error read "`what`: cause", and keeps its kind.
    fn doing(self, what: impl std::fmt::Display) -> std::io::Result<T>;
}

impl<T, E: Into<std::io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl std::fmt::Display) -> std::io::Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            std::io::Error::new(cause.kind(), format!("{what}: {cause}"))
        })
    }
}
