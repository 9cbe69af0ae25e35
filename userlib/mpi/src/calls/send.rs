//! Sends, in every mode and form. A ready send is a standard one.

use super::prelude::*;
use crate::buffered::SendBuffer;
use crate::request::{issue, prepare};
use unisono::raw::Mode;
use unisono::{Label, Rank};

/// Where a send goes, unless to `MPI_PROC_NULL`.
pub type Destination = Option<(Rank, Label)>;
type RequestOut<'a> = Out<'a, abi::Request>;

#[inline(always)]
pub fn start_send(buffer: &Buffer, to: Destination, mode: Mode) -> Result<Work> {
    let Some((rank, label)) = to else { return Ok(Work::Done) };
    let memory = buffer.memory();
    // SAFETY: the program leaves its buffer alone meanwhile, and the work keeps the layout.
    Ok(match unsafe { mpi().raw().start_send(rank, label, memory, mode) }? {
        None => Work::Done,
        Some(transfer) => Work::Send(transfer, memory.layout.map(|_| buffer.datatype.clone())),
    })
}

fn start_buffered(buffer: &Buffer, to: Destination, comm: &Communicator) -> Result<Work> {
    let room = if comm.send_buffer.is_attached() { &comm.send_buffer } else { &mpi().send_buffer };
    to.map_or(Ok(()), |(rank, label)| room.send(buffer, rank, label)).map(|()| Work::Done)
}

/// Defines a mode's three forms by how it starts. `$standard` is what a standard send would be.
macro_rules! send_modes {
    ($($blocking:ident, $immediate:ident, $persistent:ident: |$buffer:ident, $to:ident, $comm:pat_param, $standard:pat_param| $start:expr;)*) => {$(
        pub fn $blocking($buffer: Buffer, rank: c_int, tag: c_int, comm: Comm) -> Result {
            let ($to, $comm, $standard) = (comm.destination(rank, tag)?, &comm, Mode::Blocking);
            match $start? {
                Work::Done => Ok(()),
                work => work.complete(),
            }
        }

        pub fn $immediate($buffer: Buffer, rank: c_int, tag: c_int, comm: Comm, out: RequestOut<'_>) -> Result {
            let ($to, $comm, $standard) = (comm.destination(rank, tag)?, &comm, Mode::Standard);
            issue(out, Some(&comm), || $start)
        }

        pub fn $persistent($buffer: Buffer, rank: c_int, tag: c_int, comm: Comm, out: RequestOut<'_>) -> Result {
            let $to = comm.destination(rank, tag)?;
            prepare(out, comm.clone(), move || {
                let ($comm, $standard) = (&comm, Mode::Standard);
                $start
            })
        }
    )*};
}

send_modes! {
    send, isend, send_init: |buffer, to, _, standard| start_send(&buffer, to, standard);
    ssend, issend, ssend_init: |buffer, to, _, _| start_send(&buffer, to, Mode::Synchronous);
    bsend, ibsend, bsend_init: |buffer, to, comm, _| start_buffered(&buffer, to, comm);
}

fn detach(room: &Rc<SendBuffer>, address: Out<'_, Address>, size: Number<'_>) -> Result {
    let (start, len) = room.detach()?;
    size.set(len);
    give(address, start)
}

pub fn buffer_attach(address: Address, size: i64) -> Result {
    mpi().send_buffer.attach(address, size)
}

pub fn comm_attach_buffer(comm: Comm, address: Address, size: i64) -> Result {
    comm.send_buffer.attach(address, size)
}

pub fn buffer_detach(address: Out<'_, Address>, size: Number<'_>) -> Result {
    detach(&mpi().send_buffer, address, size)
}

pub fn comm_detach_buffer(comm: Comm, address: Out<'_, Address>, size: Number<'_>) -> Result {
    detach(&comm.send_buffer, address, size)
}

pub fn buffer_flush() -> Result {
    mpi().send_buffer.flush().complete()
}

pub fn comm_flush_buffer(comm: Comm) -> Result {
    comm.send_buffer.flush().complete()
}

pub fn buffer_iflush(out: RequestOut<'_>) -> Result {
    issue(out, None, || Ok(mpi().send_buffer.flush()))
}

pub fn comm_iflush_buffer(comm: Comm, out: RequestOut<'_>) -> Result {
    issue(out, Some(&comm), || Ok(comm.send_buffer.flush()))
}
