//! Shared segments: one rank's memory, which others read and write without its help.
//!
//! ```
//! # unisono::testing::run(3, |endpoint| {
//! let counters = endpoint.world().segments(8)?;
//! counters[0].fetch_add(0, 1u64)?;
//! endpoint.world().barrier()?;
//! assert_eq!(counters[0].load::<u64>(0)?, 3);
//! # endpoint.world().barrier() });
//! ```
//!
//! A rank makes a segment under a name with [`Endpoint::create_segment`], or each member of a group
//! makes one with [`Group::segments`](crate::Group::segments).

mod atomics;
mod fault;
mod making;
mod named;
pub mod raw;
mod words;

pub use fault::Fault;
pub use making::Segments;
pub use words::{Guard, Semaphore};

use crate::names::{Name, Request};
use crate::protocol::segments::{Access, Extent, Input, Span, Ticket};
use crate::protocol::{Core, Engine};
use crate::station::{Attempt, Look, Patience};
use crate::{Endpoint, Error, Plain, Result};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::memory::Mapping;
use unisono_uapi::Rank;
use unisono_uapi::segment::Verb;

/// How puts and gets reach a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// By loads and stores, as it is mapped into this process.
    Direct,
    /// By the RDMA device. The first access asks for the keys, and goes by messages itself.
    Rdma,
    /// By messages, which the owner's library answers.
    Messages,
}

/// A segment's bytes in this process.
#[derive(Debug)]
struct Mapped {
    start: *mut u8,
    /// Not 0 once the segment is closed. It lies in `_file`, or is static.
    closed: NonNull<AtomicU32>,
    /// Library buffers need none, as they stay mapped for as long as the endpoint lives.
    _file: Option<Arc<Mapping>>,
}

/// A handle to bytes that one rank owns, and that start as zeros. Offsets count bytes.
///
/// A rank's accesses to one segment take effect in the order made. Puts and gets that overlap
/// another rank's at the same time may mix their bytes: use the atomics, or a [lock](Self::lock).
///
/// Dropping the handle that made the segment ends it. Further accesses then fail.
#[derive(Debug)]
pub struct Segment<'e> {
    endpoint: &'e Endpoint,
    mapped: Option<Mapped>,
    len: usize,
    owner: Rank,
    id: u64,
    view: u64,
    /// What this rank writes into a lock that it takes directly.
    holder: u64,
    /// The count of the latest access that is not known to be done, or 0.
    unflushed: Cell<u64>,
    /// This handle made the segment.
    is_maker: bool,
    name: Option<Name>,
}

impl Segment<'_> {
    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The rank whose memory it is.
    #[inline]
    pub fn owner(&self) -> Rank {
        self.owner
    }

    /// How this rank's puts and gets reach it now.
    pub fn path(&self) -> Path {
        match self.mapped {
            Some(_) => Path::Direct,
            None if self.endpoint.visit().core.has_keys(self.owner, self.id) => Path::Rdma,
            None => Path::Messages,
        }
    }

    /// Its first byte, if the path is direct. It is valid while the handle lives. Other ranks may
    /// change the bytes at any time, so a reference to them needs the program's own agreement.
    #[inline]
    pub fn as_ptr(&self) -> Option<*mut u8> {
        self.mapped.as_ref().map(|mapped| mapped.start)
    }

    /// Stores `data` at `offset`. It returns once `data` may be reused, and [`flush`](Self::flush)
    /// once other ranks can see it. A failure on the way is reported by the next call that waits.
    #[inline]
    pub fn put<T: Plain>(&self, offset: usize, data: &[T]) -> Result<()> {
        // SAFETY: the data outlasts the wait.
        let ticket = unsafe { self.start_put(offset, size_of_val(data), span_of(data)) }?;
        ticket.map_or(Ok(()), |ticket| self.finish(ticket))
    }

    /// Fills `into` from `offset` on.
    #[inline]
    pub fn get<T: Plain>(&self, offset: usize, into: &mut [T]) -> Result<()> {
        let (len, into) = (size_of_val(into), Span::at(into.as_mut_ptr().cast()));
        // SAFETY: the room outlasts the wait, and any bytes are a `T`.
        let ticket = unsafe { self.start_get(offset, len, into) }?;
        ticket.map_or(Ok(()), |ticket| self.finish(ticket))
    }

    /// Waits until every access through this handle has taken effect.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        if self.try_flush() { Ok(()) } else { self.flush_channel() }
    }

    #[inline(never)]
    fn flush_channel(&self) -> Result<()> {
        let ticket = Ticket { owner: self.owner, count: self.unflushed.get(), is_for_answer: true };
        self.endpoint.visit().cover(ticket);
        self.finish(ticket)
    }

    /// Where `len` bytes at `offset` lie in this process, if they do.
    #[inline(always)]
    fn locate(&self, offset: usize, len: usize) -> Result<Option<*mut u8>> {
        let start = self.as_ptr().unwrap_or_default();
        let Some(place) = (Extent { start, len: self.len }).at(offset as u64, len) else {
            return Err(self.out_of_range(offset, len));
        };
        // SAFETY: the word lives as long as the mapping. The load pairs with `withdraw_segment`.
        match self.mapped.as_ref().map(|it| unsafe { it.closed.as_ref() }.load(Acquire)) {
            None => Ok(None),
            Some(0) => Ok(Some(place)),
            Some(_) => Err(self.closed()),
        }
    }

    #[cold]
    fn out_of_range(&self, offset: usize, len: usize) -> Error {
        Fault::OutOfRange { owner: self.owner, offset, len, size: Some(self.len) }.into()
    }

    #[cold]
    fn closed(&self) -> Error {
        self.endpoint.visit().core.closed_error(self.owner)
    }

    fn access(&self, verb: Verb, offset: usize, len: usize, input: Span, output: Span) -> Access {
        let mut access = Access::new(verb, self.view, self.id, offset as u64);
        (access.len, access.input, access.output) = (len, Input::Borrowed(input), output);
        access
    }

    /// Returns a ticket, unless the caller's memory is free already.
    ///
    /// # Safety
    /// As for [`Engine::start_access`].
    #[inline(never)]
    unsafe fn start(&self, access: Access) -> Result<Option<Ticket>> {
        // Else a flush on the direct path would come to wait for the owner.
        let needs_flush = !matches!(access.verb, Verb::Take | Verb::Wake);
        let mut visit = self.endpoint.visit();
        // SAFETY: the caller's promise.
        let ticket = unsafe { visit.start_access(self.owner, access) }?;
        if needs_flush {
            self.unflushed.set(visit.core.latest_ticket(self.owner).count);
        }
        Ok((ticket.is_for_answer || !visit.core.has_passed(ticket)).then_some(ticket))
    }

    /// Makes progress until `condition` holds. It fails at the deadline, and if `needs_others`
    /// while all other ranks have left.
    #[inline]
    fn wait(
        &self,
        patience: Patience,
        needs_others: bool,
        condition: impl Fn(&Core) -> bool,
    ) -> Result<()> {
        let mut visit = self.endpoint.visit();
        if condition(&visit.core) {
            return Ok(());
        } else if let (Some(waiter), Patience::Forever) = (visit.core.segments.waiter, patience) {
            drop(visit);
            waiter(&|watch| condition(&watch.0.core));
            return Ok(());
        }
        let attempt = |engine: &mut Engine<Lanes>, look| {
            let has_moved = !condition(&engine.core) && engine.progress_until(&condition);
            if condition(&engine.core) {
                Attempt::Done(Ok(()))
            } else if needs_others && look == Look::Stalled && engine.core.is_alone() {
                Attempt::Done(Err(Error::Deadlock))
            } else {
                Attempt::Pending(has_moved)
            }
        };
        visit.wait(patience, attempt).unwrap_or(Err(Error::TimedOut))
    }
}

impl Drop for Segment<'_> {
    fn drop(&mut self) {
        let mut visit = self.endpoint.visit();
        visit.core.segments.remove_view(self.view);
        if self.is_maker {
            visit.withdraw_segment(self.id);
            if let Some(name) = self.name.take() {
                visit.core.names.tell(Request::Release(name, self.id));
            }
            visit.pump(Flush::All);
        }
    }
}

#[inline(always)]
fn span_of<T>(data: &[T]) -> Span {
    Span::at(data.as_ptr().cast())
}
