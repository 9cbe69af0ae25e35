//! Puts, gets and atomics on a window. Each run of the target's datatype is one access to a segment.

use super::prelude::*;
use crate::buffer::Unchecked;
use crate::request::issue;
use crate::window::update::rule_of;
use unisono::segment::raw::{Rule, Span, Ticket, Update};

/// Where an access goes, as the program named it.
#[derive(Clone, Copy)]
pub struct Remote {
    pub rank: c_int,
    pub displacement: i64,
    pub count: i64,
    pub datatype: abi::Datatype,
}

impl<C: Into<i64>> crate::args::Arg<(c_int, isize, C, abi::Datatype)> for Remote {
    #[inline(always)]
    unsafe fn from_c(
        (rank, at, count, datatype): (c_int, isize, C, abi::Datatype),
    ) -> Result<Self> {
        Ok(Self { rank, displacement: at as i64, count: count.into(), datatype })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Put,
    Get,
    Accumulate(abi::Op),
    CompareAndSwap,
}

/// An access that is under way, and the segment's ticket for it.
pub struct Access {
    window: Win,
    member: usize,
    pub ticket: Ticket,
}

impl Access {
    /// Reports on it, once its ticket has passed.
    pub fn conclude(self) -> Result {
        let Self { window, member, ticket } = self;
        let result = window.segment(&window.targets[member]).finish(ticket);
        result.map_err(|error| crate::error::Failure::from(error).on_window(&window))
    }
}

/// Checks an access, and starts it. Returns it, unless it is done with the program's memory.
fn start(
    window: &Win,
    action: Action,
    input: Option<Unchecked>,
    output: Option<Unchecked>,
    Remote { rank, displacement, count, datatype }: Remote,
) -> Result<Option<Access>> {
    let Some(member) = window.member(rank)? else { return Ok(None) };
    let input = input.filter(|_| action != Action::Accumulate(abi::NO_OP));
    let (mut input, mut output) =
        (input.map(Unchecked::check).transpose()?, output.map(Unchecked::check).transpose()?);
    // It is only a shape, so any address will do.
    let mut remote = Unchecked { address: Address::ANY, count, datatype }.check()?;
    let unit = remote.datatype.map.unit;
    let rule = match (action, unit) {
        (Action::Put | Action::Get, _) => None,
        _ if remote.bytes == 0 => None,
        (_, None) => fail!(ERR_TYPE, "an atomic access needs elements of one predefined type"),
        (Action::Accumulate(op), Some(unit)) => Some(rule_of(op, unit)?),
        (_, Some(unit)) => Some(Rule { update: Update::CompareAndSwap, unit: unit.extent() as u8 }),
    };
    if rule.is_some() {
        for buffer in [&mut input, &mut output].into_iter().flatten().filter(|it| it.bytes > 0) {
            let is_alike = buffer.datatype.map.unit == unit;
            ensure!(is_alike, ERR_TYPE, "the buffers of an atomic access differ in their elements");
            buffer.include_padding()?;
        }
        remote.include_padding()?;
    }
    let len = match (action, &input) {
        (Action::CompareAndSwap, _) | (_, None) => remote.bytes,
        (_, Some(input)) => input.bytes,
    };
    let room = output.as_ref().map_or(len, |output| output.bytes).min(remote.bytes);
    ensure!(len <= room, ERR_TRUNCATE, "the access has {len} bytes, and room for only {room}");
    let target = window.enter(member)?;
    if len == 0 {
        return Ok(None);
    }
    ensure!(displacement >= 0, ERR_DISP, "the displacement {displacement} is negative");
    let span = remote.datatype.map.span_of(remote.count());
    let Some(offset) = span.and_then(|span| target.locate(displacement, span)) else {
        let (bytes, size, unit) = (remote.bytes, target.size, target.unit);
        fail!(
            ERR_RMA_RANGE,
            "{bytes} bytes at displacement {displacement} in units of {unit} lie outside rank {rank}'s {size}"
        );
    };
    let span_of =
        |buffer: &Option<Buffer>| buffer.as_ref().map_or(Span::NONE, |it| it.memory().into());
    let (segment, from, into) = (window.segment(target), span_of(&input), span_of(&output));
    let (layout, mut latest, mut moved) = (&remote.datatype.map.layout, None, 0);
    let started = layout.try_for_each_run(len, &mut |at, len| {
        let (at, from, into) =
            (offset.wrapping_add_signed(at), from.after(moved), into.after(moved));
        moved += len;
        // SAFETY: the program leaves its buffers alone until a flush, and the target keeps their layouts.
        let ticket = unsafe {
            match rule {
                Some(rule) => segment.start_update(at, len, rule, from, into),
                None if action == Action::Put => segment.start_put(at, len, from),
                None => segment.start_get(at, len, into),
            }
        };
        ticket.map(|ticket| latest = ticket.or(latest))
    });
    if let Some(ticket) = latest {
        target.note(ticket, output.is_some());
        let laid_out = input.iter().chain(&output).filter(|it| it.memory().layout.is_some());
        laid_out.for_each(|buffer| target.keep(&buffer.datatype));
    }
    started?;
    Ok(latest.map(|ticket| Access { window: window.clone(), member, ticket }))
}

fn request(out: Out<'_, abi::Request>, start: impl FnOnce() -> Result<Option<Access>>) -> Result {
    issue(out, None, || Ok(start()?.map_or(Work::Done, |access| Work::Access(Box::new(access)))))
}

pub fn put(origin: Unchecked, remote: Remote, window: Win) -> Result {
    start(&window, Action::Put, Some(origin), None, remote).map(drop)
}

pub fn rput(origin: Unchecked, remote: Remote, window: Win, out: Out<'_, abi::Request>) -> Result {
    request(out, || start(&window, Action::Put, Some(origin), None, remote))
}

pub fn get(origin: Unchecked, remote: Remote, window: Win) -> Result {
    start(&window, Action::Get, None, Some(origin), remote).map(drop)
}

pub fn rget(origin: Unchecked, remote: Remote, window: Win, out: Out<'_, abi::Request>) -> Result {
    request(out, || start(&window, Action::Get, None, Some(origin), remote))
}

fn start_accumulate(
    origin: Unchecked,
    remote: Remote,
    op: abi::Op,
    window: &Win,
) -> Result<Option<Access>> {
    ensure!(op != abi::NO_OP, ERR_OP, "MPI_NO_OP is only for the calls that fetch");
    start(window, Action::Accumulate(op), Some(origin), None, remote)
}

pub fn accumulate(origin: Unchecked, remote: Remote, op: abi::Op, window: Win) -> Result {
    start_accumulate(origin, remote, op, &window).map(drop)
}

pub fn raccumulate(
    origin: Unchecked,
    remote: Remote,
    op: abi::Op,
    window: Win,
    out: Out<'_, abi::Request>,
) -> Result {
    request(out, || start_accumulate(origin, remote, op, &window))
}

pub fn get_accumulate(
    origin: Unchecked,
    result: Unchecked,
    remote: Remote,
    op: abi::Op,
    window: Win,
) -> Result {
    start(&window, Action::Accumulate(op), Some(origin), Some(result), remote).map(drop)
}

pub fn rget_accumulate(
    origin: Unchecked,
    result: Unchecked,
    remote: Remote,
    op: abi::Op,
    window: Win,
    out: Out<'_, abi::Request>,
) -> Result {
    request(out, || start(&window, Action::Accumulate(op), Some(origin), Some(result), remote))
}

pub fn compare_and_swap(
    new: Address,
    expected: Address,
    result: Address,
    datatype: abi::Datatype,
    rank: c_int,
    displacement: i64,
    window: Win,
) -> Result {
    if rank == abi::PROC_NULL {
        return Ok(());
    }
    let of = |address, count| Unchecked { address, count, datatype };
    let (new, expected) = (of(new, 1).check()?, of(expected, 1).check()?);
    let is_number = new.datatype.map.unit.is_some_and(|unit| unit.size == new.bytes);
    ensure!(is_number, ERR_TYPE, "only a predefined number can be compared and swapped");
    // A segment copies a single element's operands at once.
    let mut operands = [0; 2 * unisono::segment::raw::WIDEST_ELEMENT];
    new.pack_into(&mut operands);
    expected.pack_into(&mut operands[new.bytes..]);
    let operands = Some(of(Address(operands.as_mut_ptr()), 2));
    let remote = Remote { rank, displacement, count: 1, datatype };
    start(&window, Action::CompareAndSwap, operands, Some(of(result, 1)), remote).map(drop)
}
