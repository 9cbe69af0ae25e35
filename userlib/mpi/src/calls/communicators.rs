//! Asking about communicators, and ending them.

use super::prelude::*;
use super::types::{set_name, write_name};
use crate::info::MEMORY_KINDS;

pub type CommOut<'a> = Out<'a, abi::Comm>;

/// The standard's hints. They only permit, so a communicator keeps them and needs to do no more.
const ASSERTIONS: [&str; 5] = [
    "mpi_assert_no_any_tag",
    "mpi_assert_no_any_source",
    "mpi_assert_exact_length",
    "mpi_assert_allow_overtaking",
    "mpi_assert_strict_persistent_collective_ordering",
];

pub fn comm_size(comm: Comm, size: Out<'_, c_int>) -> Result {
    give(size, comm.local.len() as c_int)
}

pub fn comm_rank(comm: Comm, rank: Out<'_, c_int>) -> Result {
    give(rank, comm.rank as c_int)
}

pub fn comm_group(comm: Comm, out: Out<'_, abi::Group>) -> Result {
    give(out, comm.local.clone().publish()?)
}

pub fn comm_test_inter(comm: Comm, flag: Flag<'_>) -> Result {
    give(flag, comm.remote.is_some())
}

pub fn remote(comm: &Communicator) -> Result<&Rc<Members>> {
    let Some(remote) = &comm.remote else { fail!(ERR_COMM, "it is no inter-communicator") };
    Ok(remote)
}

pub fn comm_remote_size(comm: Comm, size: Out<'_, c_int>) -> Result {
    give(size, remote(&comm)?.len() as c_int)
}

pub fn comm_remote_group(comm: Comm, out: Out<'_, abi::Group>) -> Result {
    give(out, remote(&comm)?.clone().publish()?)
}

pub fn comm_compare(first: Comm, second: Comm, result: Out<'_, c_int>) -> Result {
    const { assert!(abi::IDENT < abi::SIMILAR && abi::SIMILAR < abi::UNEQUAL) };
    let groups = first.local.compare(&second.local).max(first.peers().compare(second.peers()));
    give(
        result,
        if groups == abi::IDENT && !Rc::ptr_eq(&first, &second) { abi::CONGRUENT } else { groups },
    )
}

pub fn comm_get_name(handle: abi::Comm, text: Array<c_char>, len: Out<'_, c_int>) -> Result {
    match handle {
        abi::COMM_NULL => write_name(b"MPI_COMM_NULL", text, len),
        _ => write_name(&lookup::<_, Communicator>(handle)?.name.borrow(), text, len),
    }
}

pub fn comm_set_name(comm: Comm, text: &CStr) -> Result {
    set_name(&comm.name, text)
}

pub fn comm_get_info(comm: Comm, out: Out<'_, abi::Info>) -> Result {
    let hints = comm.hints.borrow();
    let assertions = ASSERTIONS.map(|key| (key, hints.get(key).unwrap_or(b"false")));
    let kinds = (MEMORY_KINDS.0, MEMORY_KINDS.1.as_bytes());
    give(out, Info::of(assertions.into_iter().chain([kinds])).publish()?)
}

pub fn comm_set_info(comm: Comm, hints: Info) -> Result {
    hints.0.iter().for_each(|(key, value)| comm.hints.borrow_mut().set(key, value));
    Ok(())
}

/// No process is ever spawned.
pub fn comm_get_parent(out: CommOut<'_>) -> Result {
    give(out, abi::COMM_NULL)
}

pub fn comm_free(handle: CommOut<'_>) -> Result {
    let comm: Comm = lookup(handle.get())?;
    let free = || {
        mpi().comms.borrow().get_freeable(handle.get())?;
        comm.attributes.clear(handle.get().0)?;
        comm.send_buffer.detach()?;
        mpi().comms.borrow_mut().remove(handle.get())?;
        give(handle, abi::COMM_NULL)
    };
    free().map_err(|failure| failure.on(Some(&comm)))
}
