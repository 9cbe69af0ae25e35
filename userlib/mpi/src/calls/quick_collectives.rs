//! Blocking collectives within a group, on plain items and with a built-in operator. Anything
//! else, and every error, is left to the general function, which makes the same call of the group.

use super::prelude::*;
use super::quick::{generally, peek, plain};
use crate::args::{FIRST_ADDRESS, count as natural};
use crate::buffer::Unchecked;
use crate::collective::blocks::{Named, Types};
use crate::collective::operator::{builtin, module_element};
use crate::collective::{Form, run};
use std::ops::Range;
use unisono::group::{Call, Operator};

type Spans = Vec<Range<usize>>;

/// Runs the call that `make` gives, with room for its spans, if the form allows.
#[inline(always)]
fn quickly(
    comm: &Communicator,
    form: &Form<'_>,
    make: impl for<'a> FnOnce(&'a mut Spans, &'a mut Spans) -> Option<Call<'a>>,
) -> Option<Result> {
    if !matches!(form, Form::Blocking) || comm.remote.is_some() {
        return None;
    }
    let [mut sent, mut received] = mpi().spans.each_ref().map(|spans| spans.take());
    let result = make(&mut sent, &mut received).map(|call| {
        // Other ranks may go the general way, which takes a tag.
        comm.next_tag();
        run(&comm.group, call)
    });
    mpi().spans[0].set(sent);
    mpi().spans[1].set(received);
    result
}

/// The bytes of a block for each rank. If they vary, `spans` is told where each lies.
#[inline(always)]
fn blocks<'a>(named: Named, comm: &Communicator, spans: &mut Spans) -> Option<&'a mut [u8]> {
    let ranks = comm.local.len();
    let (Address(start), counts, places, datatype) = match named {
        Named::Even(one) => {
            return plain(Unchecked { count: one.count.checked_mul(ranks as i64)?, ..one });
        }
        Named::Varying { address, counts, places, types: Types::One(datatype) } => {
            (address, counts, places, datatype)
        }
        Named::Varying { .. } => return None,
    };
    let size = usize::from(peek!(types[datatype], |datatype| datatype.plain_size.get())?.get());
    let bytes = |numbers: Numbers, at| {
        Some(u32::try_from(numbers.natural(at, ranks)?).ok()? as usize * size)
    };
    let mut len = 0;
    spans.clear();
    for at in 0..ranks {
        let (place, count) = (bytes(places, at)?, bytes(counts, at)?);
        // An empty block's place need not lie in the buffer.
        let span = if count == 0 { 0..0 } else { place..place + count };
        len = len.max(span.end);
        spans.push(span);
    }
    // SAFETY: the program lends its blocks, and only they are ever touched.
    (start.addr() >= FIRST_ADDRESS).then(|| unsafe { std::slice::from_raw_parts_mut(start, len) })
}

/// The root, if it is a rank, and whether it is this one.
#[inline(always)]
fn rooted(root: c_int, comm: &Communicator) -> Option<(u32, bool)> {
    ((root as usize) < comm.local.len()).then_some((root as u32, root as usize == comm.rank))
}

#[inline(always)]
pub fn quick_barrier(comm: Comm, form: Form<'_>) -> Result {
    match form {
        Form::Blocking => run(&comm.group, Call::barrier()),
        _ => generally(move || super::barrier(comm, form)),
    }
}

#[inline(always)]
pub fn quick_bcast(data: Unchecked, root: c_int, comm: Comm, form: Form<'_>) -> Result {
    quickly(&comm, &form, |_, _| Some(Call::broadcast(rooted(root, &comm)?.0, plain(data)?)))
        .unwrap_or_else(|| generally(move || super::bcast(data, root, comm, form)))
}

#[inline(always)]
pub fn quick_gather(own: Unchecked, all: Named, root: c_int, comm: Comm, form: Form<'_>) -> Result {
    quickly(&comm, &form, |_, spans| {
        let ((root, is_root), input) = (rooted(root, &comm)?, plain(own)?);
        let output = if is_root { blocks(all, &comm, spans)? } else { &mut [] };
        Some(match all.is_even() {
            true => Call::gather(root, input, output),
            false => Call::gather_varying(root, input, output, if is_root { spans } else { &[] }),
        })
    })
    .unwrap_or_else(|| generally(move || super::gather(own, all, root, comm, form)))
}

#[inline(always)]
pub fn quick_scatter(
    all: Named,
    own: Unchecked,
    root: c_int,
    comm: Comm,
    form: Form<'_>,
) -> Result {
    quickly(&comm, &form, |spans, _| {
        let ((root, is_root), output) = (rooted(root, &comm)?, plain(own)?);
        let input = if is_root { blocks(all, &comm, spans)? } else { &mut [] };
        Some(match all.is_even() {
            true => Call::scatter(root, input, output),
            false => Call::scatter_varying(root, input, if is_root { spans } else { &[] }, output),
        })
    })
    .unwrap_or_else(|| generally(move || super::scatter(all, own, root, comm, form)))
}

#[inline(always)]
pub fn quick_allgather(own: Unchecked, all: Named, comm: Comm, form: Form<'_>) -> Result {
    quickly(&comm, &form, |_, spans| {
        let (input, output) = (plain(own)?, blocks(all, &comm, spans)?);
        Some(match all.is_even() {
            true => Call::allgather(input, output),
            false => Call::allgather_varying(input, output, spans),
        })
    })
    .unwrap_or_else(|| generally(move || super::allgather(own, all, comm, form)))
}

#[inline(always)]
pub fn quick_alltoall(given: Named, got: Named, comm: Comm, form: Form<'_>) -> Result {
    quickly(&comm, &form, |sent, received| {
        let (input, output) = (blocks(given, &comm, sent)?, blocks(got, &comm, received)?);
        Some(match got.is_even() {
            true => Call::all_to_all(input, output),
            false => Call::all_to_all_varying(input, sent, output, received),
        })
    })
    .unwrap_or_else(|| generally(move || super::alltoall(given, got, comm, form)))
}

#[inline(always)]
fn operator(op: abi::Op, datatype: abi::Datatype) -> Option<Operator<u8>> {
    let op = builtin(op)?;
    peek!(types[datatype], |it| Some(Operator::on_bytes(op, module_element(op, it.map.unit?)?)))
}

#[inline(always)]
#[expect(clippy::too_many_arguments)]
pub fn quick_reduce(
    input: Address,
    output: Address,
    count: i64,
    datatype: abi::Datatype,
    op: abi::Op,
    root: c_int,
    comm: Comm,
    form: Form<'_>,
) -> Result {
    let bytes = |address| plain(Unchecked { address, count, datatype });
    quickly(&comm, &form, |_, _| {
        let (root, is_root) = rooted(root, &comm).filter(|_| input.0 != output.0)?;
        let result = if is_root { bytes(output)? } else { &mut [] };
        Some(Call::reduce(root, operator(op, datatype)?, bytes(input)?, result))
    })
    .unwrap_or_else(|| {
        generally(move || super::reduce(input, output, count, datatype, op, root, comm, form))
    })
}

/// Defines reductions in which every rank has the same part, each by its general function and by
/// its call, given the operator, the input's address, the bytes of so many parts, and the output.
macro_rules! symmetric {
    ($($name:ident: $general:ident, |$comm:ident, $op:ident, $input:ident, $parts:ident, $result:ident| $call:expr;)*) => {$(
        #[inline(always)]
        pub fn $name(
            $input: Address,
            output: Address,
            count: i64,
            datatype: abi::Datatype,
            op: abi::Op,
            $comm: Comm,
            form: Form<'_>,
        ) -> Result {
            let $parts = |address, parts: usize| {
                plain(Unchecked { address, count: count.checked_mul(parts as i64)?, datatype })
            };
            quickly(&$comm, &form, |_, _| {
                let $op = operator(op, datatype).filter(|_| $input.0 != output.0)?;
                let $result = $parts(output, 1)?;
                Some($call)
            })
            .unwrap_or_else(|| {
                let count = Count(natural(count)?);
                generally(move || super::$general($input, output, count, lookup(datatype)?, op, $comm, form))
            })
        }
    )*};
}

symmetric! {
    quick_allreduce: allreduce, |comm, op, input, parts, result| match input.is_in_place() {
        true => Call::allreduce_in_place(op, result),
        false => Call::allreduce(op, parts(input, 1)?, result),
    };
    quick_scan: scan, |comm, op, input, parts, result| Call::scan(op, parts(input, 1)?, result);
    quick_reduce_scatter_block: reduce_scatter_block, |comm, op, input, parts, result| {
        Call::reduce_scatter(op, parts(input, comm.local.len())?, result)
    };
}
