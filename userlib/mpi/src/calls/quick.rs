//! The commonest calls in their commonest case, which counts no references and builds nothing.
//! Anything else, and every error, is left to the general function.

use super::Remote;
use super::prelude::*;
use crate::args::FIRST_ADDRESS;
use crate::buffer::Unchecked;
use crate::request::{DONE, Request};
use crate::threads;
use crate::window::update::find_rule;
use crate::window::{Hold, Target, Window};
use unisono::raw::Memory;
use unisono::segment::Segment;
use unisono::segment::raw::{Span, Ticket};
use unisono::{Error, Filter, Label, Source};

/// Shows `read` the object behind a handle, if there is one.
macro_rules! peek {
    ($table:ident[$handle:expr], $read:expr) => {
        mpi().$table.borrow().find($handle).and_then($read)
    };
}
pub(super) use peek;

/// The bytes of a buffer whose items lie back to back from its address.
#[inline(always)]
pub(super) fn plain<'a>(
    Unchecked { address: Address(start), count, datatype }: Unchecked,
) -> Option<&'a mut [u8]> {
    let size = peek!(types[datatype], |datatype| datatype.plain_size.get())?;
    let len = usize::from(size.get()) * u32::try_from(count).ok()? as usize;
    // SAFETY: the program lends its buffer. One that it calls const is only read.
    (start.addr() >= FIRST_ADDRESS).then(|| unsafe { std::slice::from_raw_parts_mut(start, len) })
}

/// Sends a short message, if it can leave at once.
#[inline(always)]
fn try_send(buffer: Unchecked, rank: c_int, tag: c_int, comm: abi::Comm) -> Option<()> {
    let route = peek!(comms[comm], |comm| comm.find_route(rank))?;
    let label = Label::new(route.context, u64::try_from(tag).ok()?);
    mpi().raw().try_send(route.rank, label, plain(buffer)?).then_some(())
}

#[inline(always)]
fn selection(rank: c_int, tag: c_int, comm: &Communicator) -> Option<(Source, Filter)> {
    let source = if rank == abi::ANY_SOURCE { None } else { Some(comm.find_route(rank)?.rank) };
    let tag = if tag == abi::ANY_TAG { None } else { Some(u64::try_from(tag).ok()?.into()) };
    Some((Source(source), Filter { context: comm.context.into(), tag }))
}

/// Keeps the general function out of the quick one's code and registers.
#[cold]
#[inline(never)]
pub(super) fn generally(call: impl FnOnce() -> Result) -> Result {
    call()
}

#[inline(always)]
pub fn quick_send(buffer: Unchecked, rank: c_int, tag: c_int, comm: abi::Comm) -> Result {
    match try_send(buffer, rank, tag, comm) {
        Some(()) => Ok(()),
        None => generally(move || super::send(buffer.check()?, rank, tag, lookup(comm)?)),
    }
}

#[inline(always)]
pub fn quick_isend(
    buffer: Unchecked,
    rank: c_int,
    tag: c_int,
    comm: abi::Comm,
    out: Out<'_, abi::Request>,
) -> Result {
    match try_send(buffer, rank, tag, comm) {
        Some(()) => give(out, DONE),
        None => generally(move || super::isend(buffer.check()?, rank, tag, lookup(comm)?, out)),
    }
}

#[inline(always)]
pub fn quick_recv(
    buffer: Unchecked,
    rank: c_int,
    tag: c_int,
    comm: abi::Comm,
    out: StatusOut<'_>,
) -> Result {
    if let Some((source, filter)) = peek!(comms[comm], |comm| selection(rank, tag, comm))
        && let Some((room, patience)) = plain(buffer).zip(threads::patience())
    {
        match mpi().raw().recv(source, filter, room, patience) {
            Ok(message) => {
                out.set(|| {
                    peek!(comms[comm], |comm| Some(comm.status(message))).expect("it was just used")
                });
                return Ok(());
            }
            // Any message is still queued, for a receive that can be posted and can truncate.
            Err(Error::TimedOut | Error::TooLong { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    generally(move || super::recv(buffer.check()?, rank, tag, lookup(comm)?, out))
}

#[inline(always)]
pub fn quick_irecv(
    buffer: Unchecked,
    rank: c_int,
    tag: c_int,
    handle: abi::Comm,
    out: Out<'_, abi::Request>,
) -> Result {
    if let Some(comm) = mpi().comms.borrow().find(handle)
        && let Some(((source, filter), room)) = selection(rank, tag, comm).zip(plain(buffer))
    {
        let mut requests = mpi().requests.borrow_mut();
        requests.make_room()?;
        let request = |work| Request { work: Some(work), plan: None, comm: Some(comm.clone()) };
        if let Some(message) = mpi().raw().try_recv(source, filter, room) {
            return give(out, requests.fill(|| request(Work::Received(message))));
        }
        let memory = Memory { start: room.as_mut_ptr(), len: room.len(), layout: None };
        // SAFETY: the program leaves its buffer alone until the request has ended.
        let transfer = unsafe { mpi().raw().start_recv(source, filter, memory) }?;
        return give(out, requests.fill(|| request(Work::Receive(transfer, None))));
    }
    generally(move || super::irecv(buffer.check()?, rank, tag, lookup(handle)?, out))
}

/// Starts an access of plain items that are alike on both sides, if the epoch is open and all is well.
#[inline(always)]
fn try_access(
    origin: Unchecked,
    remote: Remote,
    window: abi::Win,
    writes_origin: bool,
    start: impl FnOnce(&Segment<'static>, usize, usize, Span) -> unisono::Result<Option<Ticket>>,
) -> Option<Result> {
    let is_alike = (origin.count, origin.datatype) == (remote.count, remote.datatype);
    let bytes = plain(origin).filter(|_| is_alike)?;
    let windows = mpi().windows.borrow();
    let window = windows.find(window)?;
    let target = window.open_target(remote.rank)?;
    let offset = target.locate(remote.displacement, 0..bytes.len() as isize)?;
    let started = start(window.segment(target), offset, bytes.len(), Span::at(bytes.as_mut_ptr()));
    Some(
        started
            .map(|it| it.map_or((), |ticket| target.note(ticket, writes_origin)))
            .map_err(Into::into),
    )
}

#[inline(always)]
pub fn quick_put(origin: Unchecked, remote: Remote, window: abi::Win) -> Result {
    // SAFETY: the program leaves its buffer alone until a flush.
    try_access(origin, remote, window, false, |it, at, len, from| unsafe {
        it.start_put(at, len, from)
    })
    .unwrap_or_else(|| generally(move || super::put(origin, remote, lookup(window)?)))
}

#[inline(always)]
pub fn quick_get(origin: Unchecked, remote: Remote, window: abi::Win) -> Result {
    // SAFETY: the program leaves its buffer alone until a flush.
    try_access(origin, remote, window, true, |it, at, len, into| unsafe {
        it.start_get(at, len, into)
    })
    .unwrap_or_else(|| generally(move || super::get(origin, remote, lookup(window)?)))
}

#[inline(always)]
pub fn quick_fetch_and_op(
    origin: Address,
    result: Address,
    datatype: abi::Datatype,
    rank: c_int,
    displacement: i64,
    op: abi::Op,
    window: abi::Win,
) -> Result {
    let one = |address| Unchecked { address, count: 1, datatype };
    let remote = Remote { rank, displacement, count: 1, datatype };
    let try_fetch = || {
        let rule = find_rule(op, peek!(types[datatype], |it| it.map.unit)?)?;
        let operands = Span::at(plain(one(origin))?.as_ptr());
        // SAFETY: the program leaves its buffers alone until a flush.
        try_access(one(result), remote, window, true, |it, at, len, old| unsafe {
            it.start_update(at, len, rule, operands, old)
        })
    };
    try_fetch().unwrap_or_else(|| {
        generally(move || {
            super::get_accumulate(one(origin), one(result), remote, op, lookup(window)?)
        })
    })
}

#[inline(always)]
fn try_flush(rank: c_int, window: abi::Win, is_done: fn(&Window, &Target) -> bool) -> Option<()> {
    peek!(windows[window], |window| {
        let target = window.targets.get(rank as usize).filter(|_| rank as usize != window.rank)?;
        (matches!(target.hold.get(), Hold::Passive(_)) && is_done(window, target)).then_some(())
    })
}

#[inline(always)]
pub fn quick_win_flush(rank: c_int, window: abi::Win) -> Result {
    try_flush(rank, window, Window::try_flush)
        .map_or_else(|| generally(move || super::win_flush(rank, lookup(window)?)), Ok)
}

#[inline(always)]
pub fn quick_win_flush_local(rank: c_int, window: abi::Win) -> Result {
    try_flush(rank, window, |_, target| target.has_had_no_ticket())
        .map_or_else(|| generally(move || super::win_flush_local(rank, lookup(window)?)), Ok)
}
