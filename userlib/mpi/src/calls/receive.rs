//! Receives, probes, and the calls that both send and receive.

use super::prelude::*;
use super::send::{Destination, start_send};
use crate::buffer::Unchecked;
use crate::request::{issue, prepare};
use crate::threads;
use unisono::raw::Mode;
use unisono::{Filter, Source};

/// What a receive accepts, unless it is from `MPI_PROC_NULL`.
pub type Selection = Option<(Source, Filter)>;
type RequestOut<'a> = Out<'a, abi::Request>;
type MessageOut<'a> = Out<'a, abi::Message>;

#[inline(always)]
pub fn start_receive(buffer: &Buffer, from: Selection) -> Result<Work> {
    let Some((source, filter)) = from else {
        return Ok(Work::ended(abi::Status::OF_NOBODY, Ok(())));
    };
    let memory = buffer.memory();
    // SAFETY: the program leaves its buffer alone meanwhile, and the work keeps the layout.
    let transfer = unsafe { mpi().raw().start_recv(source, filter, memory) }?;
    Ok(Work::Receive(transfer, memory.layout.map(|_| buffer.datatype.clone())))
}

fn await_receive(work: Work, comm: &Comm, status: StatusOut<'_>) -> Result {
    work.wait();
    work.conclude(Some(comm), status).map_err(|failure| failure.on(Some(comm)))
}

pub fn recv(buffer: Buffer, rank: c_int, tag: c_int, comm: Comm, status: StatusOut<'_>) -> Result {
    recv_by_request(&buffer, comm.selection(rank, tag)?, &comm, status)
}

fn recv_by_request(buffer: &Buffer, from: Selection, comm: &Comm, status: StatusOut<'_>) -> Result {
    await_receive(start_receive(buffer, from)?, comm, status)
}

pub fn irecv(buffer: Buffer, rank: c_int, tag: c_int, comm: Comm, out: RequestOut<'_>) -> Result {
    let from = comm.selection(rank, tag)?;
    issue(out, Some(&comm), || start_receive(&buffer, from))
}

pub fn recv_init(
    buffer: Buffer,
    rank: c_int,
    tag: c_int,
    comm: Comm,
    out: RequestOut<'_>,
) -> Result {
    let from = comm.selection(rank, tag)?;
    prepare(out, comm, move || start_receive(&buffer, from))
}

/// Starts both halves. `copy` is what `outgoing` lies in, if that is the library's.
fn start_both(
    (outgoing, to): (&Buffer, Destination),
    (incoming, from): (&Buffer, Selection),
    copy: Vec<u8>,
) -> Result<Work> {
    let sending = start_send(outgoing, to, Mode::Standard)?;
    let receiving = start_receive(incoming, from);
    if let Work::Done = sending {
        return receiving;
    }
    Ok(Work::all([receiving, Ok(sending)], move || {
        drop(copy);
        Ok(())
    }))
}

fn start_replacing(buffer: &Buffer, to: Destination, from: Selection) -> Result<Work> {
    let mut copy = buffer.pack()?;
    start_both((&Buffer::of_bytes(&mut copy)?, to), (buffer, from), copy)
}

#[expect(clippy::too_many_arguments)]
pub fn sendrecv(
    outgoing: Buffer,
    destination: c_int,
    send_tag: c_int,
    room: Unchecked,
    source: c_int,
    tag: c_int,
    comm: Comm,
    status: StatusOut<'_>,
) -> Result {
    let (to, from) = (comm.destination(destination, send_tag)?, comm.selection(source, tag)?);
    let incoming = room.check()?;
    match start_send(&outgoing, to, Mode::Standard)? {
        Work::Done => super::quick_recv(room, source, tag, comm.handle.get(), status),
        sending => recv_by_request(&incoming, from, &comm, status).and(sending.complete()),
    }
}

#[expect(clippy::too_many_arguments)]
pub fn isendrecv(
    outgoing: Buffer,
    destination: c_int,
    send_tag: c_int,
    incoming: Buffer,
    source: c_int,
    tag: c_int,
    comm: Comm,
    out: RequestOut<'_>,
) -> Result {
    let (to, from) = (comm.destination(destination, send_tag)?, comm.selection(source, tag)?);
    issue(out, Some(&comm), || start_both((&outgoing, to), (&incoming, from), Vec::new()))
}

pub fn sendrecv_replace(
    buffer: Buffer,
    destination: c_int,
    send_tag: c_int,
    source: c_int,
    tag: c_int,
    comm: Comm,
    status: StatusOut<'_>,
) -> Result {
    let (to, from) = (comm.destination(destination, send_tag)?, comm.selection(source, tag)?);
    await_receive(start_replacing(&buffer, to, from)?, &comm, status)
}

pub fn isendrecv_replace(
    buffer: Buffer,
    destination: c_int,
    send_tag: c_int,
    source: c_int,
    tag: c_int,
    comm: Comm,
    out: RequestOut<'_>,
) -> Result {
    let (to, from) = (comm.destination(destination, send_tag)?, comm.selection(source, tag)?);
    issue(out, Some(&comm), || start_replacing(&buffer, to, from))
}

/// Looks for a message, and claims it if there is a place for its handle. Returns whether it found one.
fn look(
    (rank, tag, comm): (c_int, c_int, &Comm),
    waits: bool,
    claim: Option<MessageOut<'_>>,
    status: StatusOut<'_>,
) -> Result<bool> {
    let Some((source, filter)) = comm.selection(rank, tag)? else {
        claim.inspect(|out| out.set(abi::MESSAGE_NO_PROC));
        status.set(|| abi::Status::OF_NOBODY);
        return Ok(true);
    };
    if waits {
        threads::wait(&|watch| watch.has_message(source, filter));
    } else if !threads::poll(|watch| watch.has_message(source, filter)) {
        return Ok(false);
    }
    // The lock has been held since the message was seen, so neither of these waits.
    let message = match claim {
        None => mpi().endpoint().probe(source, filter)?,
        Some(out) => {
            let matched = mpi().endpoint().mprobe(source, filter)?;
            let message = matched.status();
            out.set(mpi().messages.borrow_mut().insert((matched, comm.clone()))?);
            message
        }
    };
    status.set(|| comm.status(message));
    Ok(true)
}

pub fn probe(rank: c_int, tag: c_int, comm: Comm, status: StatusOut<'_>) -> Result {
    look((rank, tag, &comm), true, None, status).map(drop)
}

pub fn iprobe(
    rank: c_int,
    tag: c_int,
    comm: Comm,
    flag: Flag<'_>,
    status: StatusOut<'_>,
) -> Result {
    give(flag, look((rank, tag, &comm), false, None, status)?)
}

pub fn mprobe(
    rank: c_int,
    tag: c_int,
    comm: Comm,
    out: MessageOut<'_>,
    status: StatusOut<'_>,
) -> Result {
    look((rank, tag, &comm), true, Some(out), status).map(drop)
}

pub fn improbe(
    rank: c_int,
    tag: c_int,
    comm: Comm,
    flag: Flag<'_>,
    out: MessageOut<'_>,
    status: StatusOut<'_>,
) -> Result {
    out.set(abi::MESSAGE_NULL);
    give(flag, look((rank, tag, &comm), false, Some(out), status)?)
}

/// The communicator that a matched message came in.
fn comm_of(message: abi::Message) -> Result<Comm> {
    match message {
        abi::MESSAGE_NO_PROC => lookup(abi::COMM_SELF),
        _ => Ok(mpi().messages.borrow().get(message)?.1.clone()),
    }
}

fn start_matched(buffer: &Buffer, message: MessageOut<'_>) -> Result<Work> {
    let (matched, _) = match message.replace(abi::MESSAGE_NULL) {
        abi::MESSAGE_NO_PROC => return start_receive(buffer, None),
        handle => mpi().messages.borrow_mut().remove(handle)?,
    };
    // SAFETY: the program leaves its buffer alone meanwhile, and the work keeps the layout.
    let transfer = unsafe { mpi().raw().start_recv_matched(matched, buffer.memory()) }?;
    Ok(Work::Receive(transfer, Some(buffer.datatype.clone())))
}

pub fn mrecv(buffer: Buffer, message: MessageOut<'_>, status: StatusOut<'_>) -> Result {
    let comm = comm_of(message.get())?;
    await_receive(start_matched(&buffer, message)?, &comm, status)
}

pub fn imrecv(buffer: Buffer, message: MessageOut<'_>, out: RequestOut<'_>) -> Result {
    issue(out, Some(&comm_of(message.get())?), || start_matched(&buffer, message))
}
