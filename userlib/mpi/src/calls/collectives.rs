//! The collectives that move data.

use super::prelude::*;
use crate::buffer::Unchecked;
use crate::collective::blocks::{Blocks, Flat, Named, Usage};
use crate::collective::{Form, Leg, Role, for_all, launch_exchange};
use unisono::group::Call;

/// A rank's own block, unless it may be in place and is.
#[inline(always)]
fn own_block(named: Unchecked, may_be_in_place: bool) -> Result<Blocks> {
    match may_be_in_place && named.address.is_in_place() {
        true => Ok(Blocks::Nothing),
        false => named.check().map(Blocks::Whole),
    }
}

fn one_each(comm: &Communicator, named: Named) -> Result<Vec<Leg>> {
    named.legs(0..comm.peers().len() as c_int)
}

/// Between a root and the remote group: the legs of the root, and those of the ranks it serves.
fn rooted_legs(
    (role, root): (Role, c_int),
    of_root: impl FnOnce() -> Result<Vec<Leg>>,
    own: Unchecked,
) -> Result<(Vec<Leg>, Vec<Leg>)> {
    Ok(match role {
        Role::Root => (of_root()?, Vec::new()),
        Role::Served => (Vec::new(), vec![(root, own.check()?)]),
        Role::Idle => Default::default(),
    })
}

pub fn barrier(comm: Comm, form: Form<'_>) -> Result {
    form.launch(comm, |channel| {
        channel.call(Flat::nothing(), Flat::nothing(), |_, _| Call::barrier())
    })
}

#[inline(always)]
pub fn bcast(data: Unchecked, root: c_int, comm: Comm, form: Form<'_>) -> Result {
    let role = Role::of(&comm, root)?;
    if comm.remote.is_some() {
        let (sends, receives) =
            rooted_legs((role, root), || Ok(for_all(&comm, &data.check()?)), data)?;
        return launch_exchange(form, comm, sends, receives);
    }
    let data = Blocks::Whole(data.check()?);
    form.launch(comm, move |channel| match role {
        // The root's buffer may be read-only, so its copy must not be unpacked.
        Role::Root => channel.call(data.flat(Usage::Read)?, Flat::nothing(), |data, _| {
            Call::broadcast(root as u32, data.bytes_mut())
        }),
        _ => channel.call(Flat::nothing(), data.flat(Usage::Written)?, |_, data| {
            Call::broadcast(root as u32, data.bytes_mut())
        }),
    })
}

/// The buffers of a gather or scatter within a group: the root's blocks, and this rank's own.
fn rooted_blocks(
    comm: &Communicator,
    role: Role,
    all: Named,
    own: Unchecked,
) -> Result<(Blocks, Blocks)> {
    let is_root = role == Role::Root;
    Ok((
        if is_root { all.check(comm.local.len())? } else { Blocks::Nothing },
        own_block(own, is_root)?,
    ))
}

pub fn gather(own: Unchecked, all: Named, root: c_int, comm: Comm, form: Form<'_>) -> Result {
    let (role, is_even) = (Role::of(&comm, root)?, all.is_even());
    if comm.remote.is_some() {
        let (receives, sends) = rooted_legs((role, root), || one_each(&comm, all), own)?;
        return launch_exchange(form, comm, sends, receives);
    }
    let (root, (all, own)) = (root as u32, rooted_blocks(&comm, role, all, own)?);
    form.launch(comm, move |channel| {
        let (is_in_place, usage) = in_place(&own);
        channel.call(own.flat(Usage::Read)?, all.flat(usage)?, |own, all| {
            match (all.open(), is_even, is_in_place) {
                ((all, _), true, false) => Call::gather(root, own.bytes(), all),
                ((all, _), true, true) => Call::gather_in_place(root, all),
                ((all, spans), false, false) => Call::gather_varying(root, own.bytes(), all, spans),
                ((all, spans), false, true) => Call::gather_varying_in_place(root, all, spans),
            }
        })
    })
}

/// Whether a rank's own block is in place, and so what becomes of the data that it is among.
fn in_place(own: &Blocks) -> (bool, Usage) {
    if matches!(own, Blocks::Nothing) { (true, Usage::Read) } else { (false, Usage::Written) }
}

pub fn scatter(all: Named, own: Unchecked, root: c_int, comm: Comm, form: Form<'_>) -> Result {
    let (role, is_even) = (Role::of(&comm, root)?, all.is_even());
    if comm.remote.is_some() {
        let (sends, receives) = rooted_legs((role, root), || one_each(&comm, all), own)?;
        return launch_exchange(form, comm, sends, receives);
    }
    let (root, (all, own)) = (root as u32, rooted_blocks(&comm, role, all, own)?);
    form.launch(comm, move |channel| {
        let (is_in_place, _) = in_place(&own);
        channel.call(all.flat(Usage::Read)?, own.flat(Usage::Written)?, |all, own| {
            match (all.open(), is_even, is_in_place) {
                ((all, _), true, false) => Call::scatter(root, all, own.bytes_mut()),
                ((all, _), true, true) => Call::scatter_in_place(root, all),
                ((all, spans), false, false) => {
                    Call::scatter_varying(root, all, spans, own.bytes_mut())
                }
                ((all, spans), false, true) => Call::scatter_varying_in_place(root, all, spans),
            }
        })
    })
}

pub fn allgather(own: Unchecked, all: Named, comm: Comm, form: Form<'_>) -> Result {
    if comm.remote.is_some() {
        let (sends, receives) = (for_all(&comm, &own.check()?), one_each(&comm, all)?);
        return launch_exchange(form, comm, sends, receives);
    }
    let (is_even, own, all) = (all.is_even(), own_block(own, true)?, all.check(comm.local.len())?);
    form.launch(comm, move |channel| {
        let (is_in_place, usage) = in_place(&own);
        channel.call(own.flat(Usage::Read)?, all.flat(usage)?, |own, all| {
            match (all.open(), is_even, is_in_place) {
                ((all, _), true, false) => Call::allgather(own.bytes(), all),
                ((all, _), true, true) => Call::allgather_in_place(all),
                ((all, spans), false, false) => Call::allgather_varying(own.bytes(), all, spans),
                ((all, spans), false, true) => Call::allgather_varying_in_place(all, spans),
            }
        })
    })
}

pub fn alltoall(input: Named, output: Named, comm: Comm, form: Form<'_>) -> Result {
    if comm.remote.is_some() {
        let (sends, receives) = (one_each(&comm, input)?, one_each(&comm, output)?);
        return launch_exchange(form, comm, sends, receives);
    }
    let (is_even, output) = (output.is_even(), output.check(comm.local.len())?);
    let (input, usage) = match input.is_in_place() {
        true => (output.clone(), Usage::Saved),
        false => (input.check(comm.local.len())?, Usage::Read),
    };
    form.launch(comm, move |channel| {
        channel.call(input.flat(usage)?, output.flat(Usage::Written)?, |input, output| {
            let ((input, sent), (output, received)) = (input.open(), output.open());
            match is_even {
                true => Call::all_to_all(input, output),
                false => Call::all_to_all_varying(input, sent, output, received),
            }
        })
    })
}

/// The legs of a neighbourhood collective, given those that go out to `destinations`.
fn with_neighbours(
    comm: Comm,
    sends: impl FnOnce(&[c_int]) -> Result<Vec<Leg>>,
    output: Named,
    form: Form<'_>,
) -> Result {
    let topology = super::topology::topology(&comm)?;
    let (sources, destinations) = topology.neighbours(comm.rank);
    let mut receives = output.legs(sources.into_iter())?;
    if topology.kind() == abi::CART {
        // In a ring of one or two both neighbours are one rank, whose first block went downwards.
        receives.chunks_mut(2).for_each(<[Leg]>::reverse);
    }
    let sends = sends(&destinations)?;
    launch_exchange(form, comm, sends, receives)
}

pub fn neighbor_allgather(own: Unchecked, all: Named, comm: Comm, form: Form<'_>) -> Result {
    with_neighbours(
        comm,
        |peers| peers.iter().map(|&peer| Ok((peer, own.check()?))).collect(),
        all,
        form,
    )
}

pub fn neighbor_alltoall(input: Named, output: Named, comm: Comm, form: Form<'_>) -> Result {
    with_neighbours(comm, |peers| input.legs(peers.iter().copied()), output, form)
}
