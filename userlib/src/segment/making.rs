//! Making a segment, opening another rank's, and doing both as a group.

use super::raw::Part;
use super::{Fault, Mapped, Segment};
use crate::group::Call;
use crate::protocol::segments::{Span, Store, Ticket};
use crate::{Endpoint, Group, Result};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use unisono_drivers::Transport;
use unisono_drivers::memory::Mapping;
use unisono_uapi::Rank;
use unisono_uapi::segment::{HEADER_BYTES, HEADER_CLOSED, Opening, Verb};

/// A segment of each member of a group, in the group's order. It is a slice of them.
///
/// Dropping it ends this member's segment, so members meet at a barrier first.
#[derive(Debug)]
pub struct Segments<'e> {
    parts: Box<[Segment<'e>]>,
    own: usize,
}

impl<'e> Segments<'e> {
    /// This member's.
    pub fn own(&self) -> &Segment<'e> {
        &self.parts[self.own]
    }

    /// [Flushes](Segment::flush) them all at once.
    pub fn flush(&self) -> Result<()> {
        self.parts.iter().for_each(Segment::start_flush);
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        let unflushed = self.parts.iter().filter(|part| part.unflushed.get() != 0);
        unflushed.map(Segment::flush).fold(Ok(()), Result::and)
    }
}

impl<'e> std::ops::Deref for Segments<'e> {
    type Target = [Segment<'e>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.parts
    }
}

pub(super) fn new_store(len: usize) -> Result<Store> {
    let total = len.checked_add(HEADER_BYTES).filter(|&total| total <= isize::MAX as usize);
    let total = total.ok_or(std::io::Error::from(std::io::ErrorKind::OutOfMemory))?;
    let (mapping, file) = Mapping::create("unisono-segment", total)?;
    Ok(Store::File(Arc::new(mapping), Some(Arc::new(file)), len))
}

impl Mapped {
    fn of_file(file: Arc<Mapping>) -> Self {
        let (start, closed) = (file.base().wrapping_add(HEADER_BYTES), file.word(HEADER_CLOSED));
        Self { start, closed: closed.into(), _file: Some(file) }
    }

    /// The program's memory has no header, and so never says that it is closed.
    fn of_program(start: *mut u8) -> Self {
        static OPEN: AtomicU32 = AtomicU32::new(0);
        Self { start, closed: NonNull::from(&OPEN), _file: None }
    }
}

impl<'e> Segment<'e> {
    /// A handle that reaches the segment by messages.
    fn new(endpoint: &'e Endpoint, owner: Rank, id: u64, len: usize) -> Self {
        let view = endpoint.visit().core.segments.add_view(owner);
        let (mapped, holder, unflushed, is_maker, name) = Default::default();
        Self { endpoint, mapped, len, owner, id, view, holder, unflushed, is_maker, name }
    }

    /// # Safety
    /// As for [`Group::segments_of`].
    pub(super) unsafe fn make(endpoint: &'e Endpoint, part: Part) -> Result<Self> {
        let (store, id) = (part.into_store()?, u64::from_le_bytes(unisono_drivers::random()?) | 1);
        let len = store.extent().map_or(usize::MAX, |extent| extent.len);
        let mut segment = Self::new(endpoint, endpoint.rank(), id, len);
        segment.mapped = match &store {
            Store::File(file, ..) => Some(Mapped::of_file(file.clone())),
            Store::Lent(extent) => Some(Mapped::of_program(extent.start)),
            Store::Attached(_) => None,
        };
        let core = &mut endpoint.visit().core;
        (segment.holder, segment.is_maker) = (core.holder_word(segment.owner), true);
        // SAFETY: the caller's promise, and dropping the handle withdraws it.
        unsafe { core.export_segment(id, store) };
        Ok(segment)
    }

    /// Asks `owner` for its segment `id`.
    pub(super) fn open(endpoint: &'e Endpoint, owner: Rank, id: u64) -> Result<Self> {
        endpoint.visit().core.check_rank(owner)?;
        let mut segment = Self::new(endpoint, owner, id, 0);
        open_all(std::slice::from_mut(&mut segment), |_| true).map(|()| segment)
    }

    /// Takes what the owner has said and sent.
    fn finish_opening(
        &mut self,
        ticket: Result<Option<Ticket>>,
        opening: *const Opening,
    ) -> Result<()> {
        let answered = ticket.and_then(|it| it.map_or(Ok(()), |ticket| self.finish(ticket)));
        // SAFETY: the caller's opening is valid, and the engine is done with it.
        let Opening { len, holder, location } = unsafe { opening.read() };
        (self.len, self.holder) = (len.get() as usize, holder.get());
        let mut visit = self.endpoint.visit();
        let least = len.get().saturating_add(HEADER_BYTES as u64);
        let file = visit.core.segments.take_file(self.id, self.view, least);
        let buffers = visit.core.heap.segment(location.segment.get()).cloned();
        let start = buffers.as_ref().and_then(|it| it.bytes_at(location.offset.get(), self.len));
        visit.core.segments.keep_mapped(self.view, buffers);
        let start = start.filter(|_| visit.transport.shares_memory(self.owner));
        self.mapped = file.map(Mapped::of_file).or(start.map(Mapped::of_program));
        answered
    }
}

/// Asks all owners at once, of the segments that `is_wanted`.
fn open_all(segments: &mut [Segment<'_>], is_wanted: impl Fn(&Segment<'_>) -> bool) -> Result<()> {
    let mut wanted: Vec<_> = segments.iter_mut().filter(|segment| is_wanted(segment)).collect();
    let mut openings = vec![Opening::default(); wanted.len()];
    let rooms: Vec<*mut Opening> = openings.iter_mut().map(std::ptr::from_mut).collect();
    let ask = |(segment, room): (&&mut Segment<'_>, &*mut Opening)| {
        segment.endpoint.visit().core.segments.expect_file(segment.id);
        let room = Span::at(room.cast());
        // SAFETY: every ticket is waited for below, while the openings live.
        unsafe {
            segment.start(segment.access(Verb::Open, 0, size_of::<Opening>(), Span::NONE, room))
        }
    };
    let tickets: Vec<_> = wanted.iter().zip(&rooms).map(ask).collect();
    let all = wanted.iter_mut().zip(tickets).zip(rooms);
    all.map(|((segment, ticket), room)| segment.finish_opening(ticket, room))
        .fold(Ok(()), Result::and)
}

impl<'e> Group<'e> {
    /// Makes a segment of `len` bytes on each member, and gives each member all of them. Every
    /// member calls it, with a length of its own, which may be 0.
    pub fn segments(&self, len: usize) -> Result<Segments<'e>> {
        // SAFETY: the memory is the library's.
        unsafe { self.segments_of(Part::New(len)) }
    }

    /// Like [`segments`](Self::segments), on the memory that each member names.
    ///
    /// # Safety
    /// The program's memory must be valid for reads and writes until all members have dropped the
    /// result, or this one has and no other uses it any more.
    pub unsafe fn segments_of(&self, part: Part) -> Result<Segments<'e>> {
        let (endpoint, own) = (self.endpoint(), self.rank().index());
        // SAFETY: the caller's promise.
        let made = unsafe { Segment::make(endpoint, part) };
        let card = made.as_ref().map_or([0; 2], |segment| [segment.id, segment.len as u64]);
        let mut cards = vec![[0; 2]; self.members().len()];
        self.run_for_segments(Call::allgather(&[card], &mut cards))?;
        let mut made = Some(made?);
        if let Some(member) = cards.iter().position(|[id, _]| *id == 0) {
            return Err(Fault::NotMade(Rank(member as u32)).into());
        }
        let part = |(member, ([id, len], &owner)): (usize, ([u64; 2], &Rank))| {
            let theirs = || Segment::new(endpoint, owner, id, len as usize);
            made.take_if(|_| member == own).unwrap_or_else(theirs)
        };
        let mut parts: Box<[_]> =
            cards.into_iter().zip(self.members()).enumerate().map(part).collect();
        let opened = open_all(&mut parts, |part| {
            !part.is_maker
                && !part.is_empty()
                && endpoint.visit().transport.shares_memory(part.owner)
        });
        opened.and(self.run_for_segments(Call::barrier()))?;
        endpoint.visit().core.seal_segment(card[0], self.members());
        Ok(Segments { parts, own })
    }

    /// Runs `call`, and waits in the front end's way if there is one.
    fn run_for_segments(&self, call: Call<'_>) -> Result<()> {
        let Some(waiter) = self.endpoint().visit().core.segments.waiter else {
            return self.run(call);
        };
        // SAFETY: it has ended before this returns.
        let pending = unsafe { self.start_unstaged(call) };
        waiter(&|watch| watch.has_ended(&pending));
        pending.wait()
    }
}
