//! The collectives that combine data, and their operators.

use super::prelude::*;
use crate::buffer::scratch;
use crate::collective::blocks::{Blocks, Flat, Usage};
use crate::collective::operator::{Custom, Function, Reduction, builtin};
use crate::collective::{Form, Leg, Role, for_all, launch_exchange};
use std::ops::Range;
use unisono::group::{Call, Operator};

pub fn op_create(function: Function, commutes: bool, out: Out<'_, abi::Op>) -> Result {
    give(out, mpi().operators.borrow_mut().insert(Custom { function, commutes })?)
}

pub fn op_free(handle: Out<'_, abi::Op>) -> Result {
    mpi().operators.borrow_mut().remove(handle.get())?;
    give(handle, abi::OP_NULL)
}

pub fn op_commutative(op: abi::Op, flag: Flag<'_>) -> Result {
    match op {
        abi::REPLACE | abi::NO_OP => give(flag, false),
        _ => give(flag, builtin(op).is_some() || mpi().operators.borrow().get(op)?.commutes),
    }
}

pub fn reduce_local(
    left: Address,
    right: Address,
    Count(count): Count,
    datatype: Rc<Type>,
    op: abi::Op,
) -> Result {
    let reduction = Reduction::new(op, datatype)?;
    let usage = if left.0 == right.0 { Usage::Saved } else { Usage::Read };
    let flat = |address, usage| Blocks::Whole(reduction.operands(address, count)?).flat(usage);
    let (left, mut right) = (flat(left, usage)?, flat(right, Usage::Read)?);
    reduction.operator.apply(left.bytes(), right.bytes_mut());
    right.unload();
    Ok(())
}

/// Between two groups: makes the `sends`, gets `count` items from each remote rank, and leaves the
/// combination of their `share` in `output`.
fn across(
    (comm, form): (Comm, Form<'_>),
    reduction: Reduction,
    sends: Vec<Leg>,
    count: usize,
    (share, output): (Range<usize>, Address),
) -> Result {
    let output = reduction.operands(output, share.len())?;
    let (len, skip) =
        (count.saturating_mul(reduction.item_bytes()), share.start * reduction.item_bytes());
    form.launch(comm, move |channel| {
        let parts = (0..channel.comm.peers().len()).map(|_| scratch(len));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let receives =
            (0..).zip(&mut parts).map(|(peer, part)| Ok((peer, Buffer::of_bytes(part)?)));
        let receives = receives.collect::<Result<Vec<_>>>()?;
        let (operator, output) = (reduction.operator.clone(), output.clone());
        Ok(channel.exchange(&sends, &receives, move || {
            let shares = parts.iter_mut().map(|part| &mut part[skip..][..output.bytes]);
            let result = shares.reduce(|left, right| {
                operator.apply(left, right);
                right
            });
            result.inspect(|result| output.unpack(result));
            Ok(())
        }))
    })
}

/// Within one group: `apart` or `in_place` makes the call. `usage` is that of a separate output.
fn within(
    (comm, form): (Comm, Form<'_>),
    (reduction, count): (Reduction, usize),
    (input, output, usage): (Address, Address, Usage),
    apart: impl for<'a> Fn(&Operator<u8>, &'a [u8], &'a mut [u8]) -> Call<'a> + 'static,
    in_place: impl for<'a> Fn(&Operator<u8>, &'a mut [u8]) -> Call<'a> + 'static,
) -> Result {
    // One buffer for both is not allowed, but other libraries let it pass.
    let is_in_place = input.is_in_place() || input.0 == output.0;
    let input = if is_in_place {
        Blocks::Nothing
    } else {
        Blocks::Whole(reduction.operands(input, count)?)
    };
    if usage == Usage::Read && comm.rank == 0 && !is_in_place {
        // The first rank of an exclusive scan gets nothing, and need have no buffer for it.
        return form.launch(comm, move |channel| {
            channel.call(input.flat(Usage::Saved)?, Flat::nothing(), |copy, _| {
                in_place(&reduction.operator, copy.bytes_mut())
            })
        });
    }
    let output = Blocks::Whole(reduction.operands(output, count)?);
    let (operator, usage) = (reduction.operator, if is_in_place { Usage::Read } else { usage });
    form.launch(comm, move |channel| {
        channel.call(input.flat(Usage::Read)?, output.flat(usage)?, |input, output| {
            match is_in_place {
                true => in_place(&operator, output.bytes_mut()),
                false => apart(&operator, input.bytes(), output.bytes_mut()),
            }
        })
    })
}

#[expect(clippy::too_many_arguments)]
pub fn reduce(
    input: Address,
    output: Address,
    count: i64,
    datatype: abi::Datatype,
    op: abi::Op,
    root: c_int,
    comm: Comm,
    form: Form<'_>,
) -> Result {
    let role = Role::of(&comm, root)?;
    if role == Role::Idle {
        return launch_exchange(form, comm, Vec::new(), Vec::new());
    }
    let (reduction, count) = (Reduction::new(op, lookup(datatype)?)?, crate::args::count(count)?);
    match (role, comm.remote.is_some()) {
        (Role::Root, true) => {
            across((comm, form), reduction, Vec::new(), count, (0..count, output))
        }
        (_, true) => {
            launch_exchange(form, comm, vec![(root, reduction.operands(input, count)?)], Vec::new())
        }
        (Role::Root, false) => within(
            (comm, form),
            (reduction, count),
            (input, output, Usage::Written),
            move |op, input, output| Call::reduce(root as u32, op, input, output),
            move |op, data| Call::reduce_in_place(root as u32, op, data),
        ),
        (_, false) => {
            let input = Blocks::Whole(reduction.operands(input, count)?);
            form.launch(comm, move |channel| {
                channel.call(input.flat(Usage::Read)?, Flat::nothing(), |input, nothing| {
                    Call::reduce(
                        root as u32,
                        &reduction.operator,
                        input.bytes(),
                        nothing.bytes_mut(),
                    )
                })
            })
        }
    }
}

/// Every rank gives `count` items, and gets `share` of those that the other group gave.
fn across_all(
    (comm, form): (Comm, Form<'_>),
    (reduction, count): (Reduction, usize),
    input: Address,
    share: (Range<usize>, Address),
) -> Result {
    let sends = for_all(&comm, &reduction.operands(input, count)?);
    across((comm, form), reduction, sends, count, share)
}

/// Defines reductions in which every rank has the same part, each by its two calls and what it does
/// between two groups.
macro_rules! symmetric {
    ($($name:ident: $apart:ident, $in_place:ident, $usage:ident, $may_cross:literal;)*) => {$(
pub fn $name(
            input: Address,
            output: Address,
            Count(count): Count,
            datatype: Rc<Type>,
            op: abi::Op,
            comm: Comm,
            form: Form<'_>,
        ) -> Result {
            let operands = (Reduction::new(op, datatype)?, count);
            if comm.remote.is_some() {
                ensure!($may_cross, ERR_COMM, "an inter-communicator has no scans");
                return across_all((comm, form), operands, input, (0..count, output));
            }
            within(
                (comm, form),
                operands,
                (input, output, Usage::$usage),
|op, input, output| Call::$apart(op, input, output),
|op, data| Call::$in_place(op, data),
            )
        }
    )*};
}

symmetric! {
    allreduce: allreduce, allreduce_in_place, Written, true;
    scan: scan, scan_in_place, Written, false;
    // The first rank's output must stay as it is.
    exscan: exclusive_scan, exclusive_scan_in_place, Read, false;
}

fn scatter_shares(
    (input, output): (Address, Address),
    counts: Vec<usize>,
    reduction: Reduction,
    comm: Comm,
    form: Form<'_>,
) -> Result {
    let shares = unisono::group::packed(counts.iter().copied());
    let (total, share) = (shares.last().map_or(0, |last| last.end), shares[comm.rank].clone());
    if comm.remote.is_some() {
        return across_all((comm, form), (reduction, total), input, (share, output));
    }
    let is_in_place = input.is_in_place() || input.0 == output.0;
    let (input, usage) = if is_in_place { (output, Usage::Saved) } else { (input, Usage::Read) };
    let input = Blocks::Whole(reduction.operands(input, total)?);
    let output = Blocks::Whole(reduction.operands(output, share.len())?);
    let lens: Vec<_> = counts.iter().map(|count| count * reduction.item_bytes()).collect();
    form.launch(comm, move |channel| {
        channel.call(input.flat(usage)?, output.flat(Usage::Written)?, |input, output| {
            Call::reduce_scatter_varying(
                &reduction.operator,
                input.bytes(),
                &lens,
                output.bytes_mut(),
            )
        })
    })
}

pub fn reduce_scatter(
    input: Address,
    output: Address,
    counts: Numbers,
    datatype: Rc<Type>,
    op: abi::Op,
    comm: Comm,
    form: Form<'_>,
) -> Result {
    scatter_shares(
        (input, output),
        counts.counts(comm.local.len())?,
        Reduction::new(op, datatype)?,
        comm,
        form,
    )
}

pub fn reduce_scatter_block(
    input: Address,
    output: Address,
    Count(count): Count,
    datatype: Rc<Type>,
    op: abi::Op,
    comm: Comm,
    form: Form<'_>,
) -> Result {
    scatter_shares(
        (input, output),
        vec![count; comm.local.len()],
        Reduction::new(op, datatype)?,
        comm,
        form,
    )
}
