//! Segments on raw memory, for a front end in another language that keeps its own books.

use super::{Fault, Segment};
use crate::protocol::segments::{Extent, Step, Store};
use crate::raw::Watch;
use crate::station::Patience;
use crate::{Endpoint, Result};
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use unisono_uapi::segment::Verb;

pub use crate::protocol::segments::{Kernel, Kernels, Rule, Span, Ticket, Waiter};
pub use unisono_uapi::segment::{Update, WIDEST_ELEMENT, Want};

/// The memory that a member gives to [`Group::segments_of`](crate::Group::segments_of).
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// So many new bytes.
    New(usize),
    /// So many of the program's. Ranks on this host reach a [`Buffer`](crate::Buffer)'s directly.
    Lent(*mut u8, usize),
    /// Whatever the member [attaches](Segment::attach). An offset is an address of that member's.
    Attached,
}

impl Endpoint {
    /// Has segments find foreign updates by `kernels`, and wait by `waiter` if there is one.
    ///
    /// # Safety
    /// `waiter` must return only once its condition has held, and must not unwind. A kernel must
    /// keep to the bytes that it is given, on any thread.
    pub unsafe fn adapt_segments(&self, kernels: Kernels, waiter: Option<Waiter>) {
        let segments = &mut self.visit().core.segments;
        (segments.kernels, segments.waiter) = (Some(kernels), waiter);
    }
}

impl Watch<'_> {
    /// Whether the access with this ticket is done with the caller's memory.
    #[inline]
    pub fn has_passed(&self, ticket: Ticket) -> bool {
        self.0.core.has_passed(ticket)
    }
}

/// Each `start` returns a ticket, unless the access is done with the caller's memory already.
impl Segment<'_> {
    /// Starts to store `len` bytes.
    ///
    /// # Safety
    /// `from` must hold them, and stay valid and unchanged until the ticket has passed.
    #[inline(always)]
    pub unsafe fn start_put(
        &self,
        offset: usize,
        len: usize,
        from: Span,
    ) -> Result<Option<Ticket>> {
        // SAFETY: the caller's promise, and the range has been checked. Other ranks may use it
        // meanwhile, so its slice goes only to a copy, and no byte of it decides anything.
        unsafe {
            match self.locate(offset, len)? {
                _ if len == 0 => {}
                Some(place) => from.load(from_raw_parts_mut(place, len)),
                None => return self.start(self.access(Verb::Put, offset, len, from, Span::NONE)),
            }
        }
        Ok(None)
    }

    /// Starts to read `len` bytes. They are read at any time until the ticket passes, so it may see
    /// this rank's later accesses too.
    ///
    /// # Safety
    /// `into` must have room for them, and stay valid and unused until the ticket has passed.
    #[inline(always)]
    pub unsafe fn start_get(
        &self,
        offset: usize,
        len: usize,
        into: Span,
    ) -> Result<Option<Ticket>> {
        // SAFETY: as in `start_put`.
        unsafe {
            match self.locate(offset, len)? {
                _ if len == 0 => {}
                Some(place) => into.store(from_raw_parts(place, len)),
                None => return self.start(self.access(Verb::Get, offset, len, Span::NONE, into)),
            }
        }
        Ok(None)
    }

    /// Starts to update `len` bytes, at any alignment. `old` gets them as they were, unless it is
    /// [`Span::NONE`].
    ///
    /// # Safety
    /// As for [`start_put`](Self::start_put) and [`start_get`](Self::start_get). The operands for a
    /// single element are copied at once.
    #[inline(always)]
    pub unsafe fn start_update(
        &self,
        offset: usize,
        len: usize,
        rule: Rule,
        operands: Span,
        old: Span,
    ) -> Result<Option<Ticket>> {
        let place = self.locate(offset, len)?.filter(|place| rule.is_native_at(place.addr()));
        let kernels = || self.endpoint.visit().core.segments.kernels;
        let step = rule.check(len, kernels).ok_or(Fault::BadUpdate)?;
        // SAFETY: the caller's promise, and the range has been checked.
        unsafe {
            match place {
                _ if len == 0 => {}
                Some(place) if operands.layout.is_none() && old.layout.is_none() => {
                    step.apply(place, len, operands.start, old.start)
                }
                Some(place) => update_by_parts(step, rule, place, len, operands, old),
                None => {
                    let verb = if old.is_none() { Verb::Update } else { Verb::FetchUpdate };
                    let mut access = self.access(verb, offset, len, operands, old);
                    access.follow(rule);
                    return self.start(access);
                }
            }
        }
        Ok(None)
    }

    /// Waits for one of this handle's tickets, and reports the first failure of its accesses.
    #[inline(never)]
    pub fn finish(&self, ticket: Ticket) -> Result<()> {
        self.wait(Patience::Forever, false, |core| core.has_passed(ticket))?;
        if ticket.is_for_answer && ticket.count == self.unflushed.get() {
            self.unflushed.set(0);
        }
        self.endpoint.visit().core.segments.take_error(self.view).map_or(Ok(()), Err)
    }

    /// [Flushes](Self::flush) if that needs no waiting, and returns whether it did.
    #[inline(always)]
    pub fn try_flush(&self) -> bool {
        fence(SeqCst);
        self.unflushed.get() == 0
    }

    /// Asks for what [`flush`](Self::flush) waits for, so that several flushes overlap.
    #[inline]
    pub fn start_flush(&self) {
        if let count @ 1.. = self.unflushed.get() {
            self.endpoint.visit().cover(Ticket { owner: self.owner, count, is_for_answer: true });
        }
    }

    /// Adds `len` bytes at `start` to this rank's own [`Part::Attached`].
    ///
    /// # Safety
    /// They must be valid for reads and writes until they are detached, or the handle is dropped.
    pub unsafe fn attach(&self, start: *mut u8, len: usize) -> Result<()> {
        let address = start.expose_provenance();
        self.change_attachments(address, |ranges| {
            let end = address.checked_add(len.max(1))?;
            let last = ranges.range(..end).next_back();
            let is_apart = last.is_none_or(|(start, len)| start + len.max(&1) <= address);
            is_apart.then(|| _ = ranges.insert(address, len))
        })
    }

    /// Takes back the memory that was attached at `start`.
    pub fn detach(&self, start: *mut u8) -> Result<()> {
        self.change_attachments(start.addr(), |ranges| ranges.remove(&start.addr()).map(drop))
    }

    fn change_attachments(
        &self,
        address: usize,
        change: impl FnOnce(&mut std::collections::BTreeMap<usize, usize>) -> Option<()>,
    ) -> Result<()> {
        let mut visit = self.endpoint.visit();
        // SAFETY: only `attach` adds memory, with its caller's promise.
        match unsafe { visit.core.store_of(self.id) } {
            Some(Store::Attached(ranges)) => change(ranges),
            _ => None,
        }
        .ok_or_else(|| Fault::Attachment(address).into())
    }
}

impl Part {
    pub(super) fn into_store(self) -> Result<Store> {
        Ok(match self {
            Self::New(len) => super::making::new_store(len)?,
            Self::Lent(start, len) => Store::Lent(Extent { start, len }),
            Self::Attached => Store::Attached(Default::default()),
        })
    }
}

/// An update whose operands or results have a layout.
///
/// # Safety
/// As for [`Segment::start_update`], and `place` must hold `len` bytes of native elements.
#[inline(never)]
unsafe fn update_by_parts(
    step: Step,
    rule: Rule,
    place: *mut u8,
    len: usize,
    operands: Span,
    old: Span,
) {
    const PART: usize = 1024;
    let (mut ours, mut theirs) = ([0; PART], [0; PART]);
    for at in (0..len).step_by(PART) {
        let len = PART.min(len - at);
        // SAFETY: the caller's promise. An update with two operands has one element.
        unsafe {
            operands.after(at).load(&mut ours[..len * rule.update.operands()]);
            step.apply(place.add(at), len, ours.as_ptr(), theirs.as_mut_ptr());
            old.after(at).store(&theirs[..if old.is_none() { 0 } else { len }]);
        }
    }
}
