//! The contract between the messaging core and a device.

use crate::Nanos;
use crate::memory::Mapping;
use crate::shm::Segment;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::Poll;
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;

/// The longest sleep on a transport that heeds [`Transport::watch`], which only a caller that is
/// awake can renew.
pub(crate) const LONGEST_SLEEP: Nanos = 250_000_000;

/// Why a transport did not take a frame. It never queues for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// There is no room now. Poll, and try again.
    Full,
    /// The peer is lost. [`Transport::attend`] reports why.
    Dead,
}

/// How a transport lost a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The peer's end closed.
    Disconnected,
    /// The peer broke the protocol, or this side lacked a resource.
    Broken(String),
}

/// What a flush may keep back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// Nothing: the caller is about to wait.
    All,
    /// The tail of a burst, which the next send would join. A lone frame always leaves.
    UnlessBurst,
}

/// The program's memory, for a device to reach by itself.
#[derive(Clone, Copy, Debug)]
pub struct Lent<'a> {
    /// Its first byte.
    pub start: *mut u8,
    /// Its length, which is not 0.
    pub len: usize,
    /// The segment that it lies in, if it is a library buffer.
    pub segment: Option<&'a Arc<Segment>>,
}

/// Which way a device moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory.
    Read,
    /// To it.
    Write,
}

/// Takes what a transport yields apart from a poll's frame.
pub trait Sink {
    /// A frame that was still waiting when a peer was lost or forgotten, or that a chore found.
    fn frame(&mut self, peer: Rank, frame: &[u8]);

    /// A segment that a peer has shared, before any frame sent after the sharing.
    fn segment(&mut self, _segment: Segment) {}

    /// A file that a peer has [passed](Transport::pass), before any frame sent after it.
    fn file(&mut self, _id: u64, _mapping: Mapping) {}

    /// The device has let go of the memory of `loan`. `is_fetched` says that all bytes have moved.
    fn returned(&mut self, _loan: u32, _is_fetched: bool) {}

    /// `peer` is lost. All its frames have been yielded, and all its loans returned.
    fn lost(&mut self, peer: Rank, loss: Loss);
}

/// What writes a whole frame, from what writes its head.
#[inline(always)]
pub(crate) fn join(
    head: usize,
    fill: impl FnOnce(&mut [u8]),
    tail: &[u8],
) -> impl FnOnce(&mut [u8]) {
    #[inline(always)]
    move |frame| {
        let (start, rest) = frame.split_at_mut(head);
        fill(start);
        // An empty slice points at no page, and `memcpy`'s masked load would trap to microcode.
        if !tail.is_empty() {
            rest.copy_from_slice(tail);
        }
    }
}

/// Carries frames reliably and in order to each peer.
pub trait Transport {
    /// The time by this transport's clock, which is virtual in a simulation.
    fn now(&self) -> Nanos {
        crate::now()
    }

    /// The largest frame for `peer`.
    fn frame_limit(&self, peer: Rank) -> usize;

    /// The frame size at which a message of `len` bytes reaches `peer` soonest.
    fn best_frame(&self, peer: Rank, _len: usize) -> usize {
        self.frame_limit(peer)
    }

    /// Lends `len` bytes, aligned to 8, for `fill` to write a frame in. If it panics, nothing is
    /// sent. The frame may wait for [`flush`](Self::flush).
    fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8]))
    -> Result<(), Refusal>;

    /// Like [`send`](Self::send), for a frame of `head` bytes that `fill` writes and then `tail`,
    /// which a transport may be able to send without copying it first.
    #[inline(always)]
    fn send_with_tail(
        &mut self,
        peer: Rank,
        head: usize,
        fill: impl FnOnce(&mut [u8]),
        tail: &[u8],
    ) -> Result<(), Refusal> {
        self.send(peer, head + tail.len(), join(head, fill, tail))
    }

    /// Sends the frames taken so far on their way.
    fn flush(&mut self, _how: Flush) {}

    /// Whether [`Flush::UnlessBurst`] has kept frames back.
    fn is_holding(&self) -> bool {
        false
    }

    /// Whether a caller that only sends should poll, so that its frames keep leaving.
    fn wants_poll(&self) -> bool {
        false
    }

    /// Lends the next frame, aligned to 8 bytes, until the next call. With `from` it is free to
    /// look at that peer alone. Only segments, files and returned loans go to `sink`.
    fn poll(&mut self, from: Option<Rank>, sink: &mut impl Sink) -> Option<(Rank, &[u8])>;

    /// Does what is too slow for every poll: new contacts, lost peers, timers. Call it every few
    /// tens of microseconds while polling, and after a sleep.
    fn attend(&mut self, sink: &mut impl Sink);

    /// The descriptors to sleep on. They stay the same for the transport's life.
    fn descriptors(&self) -> Vec<RawFd>;

    /// Has a descriptor turn readable at the next frame, or when a full peer has room. Returns
    /// the longest sleep that is safe, which is 0 if there is work already.
    fn arm(&mut self) -> Option<Nanos>;

    /// Undoes [`arm`](Self::arm).
    fn disarm(&mut self);

    /// Whether every frame taken would still arrive if this process ended now.
    fn is_settled(&self) -> bool {
        true
    }

    /// Yields all that has arrived from `peer`, and refuses it from then on.
    fn forget(&mut self, peer: Rank, sink: &mut impl Sink);

    /// The caller depends on `peer`, which should be reported if lost even if it was never
    /// talked to. Call it again while that lasts.
    fn watch(&mut self, _peer: Rank) {}

    /// Whether `peer` can map this side's segments and, if the kernel allows, read its memory.
    fn shares_memory(&self, _peer: Rank) -> bool {
        false
    }

    /// Passes `segment` to `peer`, unless that was done before.
    fn share(&mut self, _peer: Rank, _segment: &Segment) -> Result<(), Refusal> {
        Err(Refusal::Dead)
    }

    /// Has `peer` map the first `len` bytes of a sealed memfd. Neither side keeps note of it.
    fn pass(
        &mut self,
        _peer: Rank,
        _id: u64,
        _file: BorrowedFd<'_>,
        _len: usize,
    ) -> Result<(), Refusal> {
        Err(Refusal::Dead)
    }

    /// Copies from `address` in `peer`'s memory.
    fn read(&mut self, _peer: Rank, _address: u64, _into: &mut [u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether `peer` still stands by the memory it offered. Ask after reading that memory.
    fn stands_by(&self, _peer: Rank) -> bool {
        false
    }

    /// Opens `memory` for `peer` to [`fetch`](Self::fetch), as the loan with this number, unless
    /// the transport cannot. While that is pending, poll and ask again.
    ///
    /// # Safety
    /// Unless the result is `None`, `memory` must stay valid until the loan is
    /// [returned](Sink::returned) or the transport dropped.
    unsafe fn expose(
        &mut self,
        _peer: Rank,
        _loan: u32,
        _memory: Lent<'_>,
    ) -> Option<Poll<Location>> {
        None
    }

    /// Starts to fill `into` from what `peer` has exposed, as the loan with this number, which ends
    /// by itself. Returns whether it could start.
    ///
    /// # Safety
    /// If so, `into` must stay valid and unused until the loan is [returned](Sink::returned) or the
    /// transport dropped.
    unsafe fn fetch(&mut self, _peer: Rank, _loan: u32, _from: Location, _into: Lent<'_>) -> bool {
        false
    }

    /// Has a loan returned as soon as the device can let go.
    fn recall(&mut self, _loan: u32) {}

    /// Whether a device can [`reach`](Self::reach) into `peer`'s memory.
    fn reaches_memory(&self, _peer: Rank) -> bool {
        false
    }

    /// Opens `memory` for `peer` to [`reach`](Self::reach) into, as the segment `id`, if it can.
    ///
    /// # Safety
    /// The device may write to those pages until [`close_up`](Self::close_up), or the transport's
    /// drop. An id must always stand for the same memory.
    unsafe fn open_up(&mut self, _peer: Rank, _id: u64, _memory: Lent<'_>) -> Option<Location> {
        None
    }

    /// Closes the segment `id` to all peers. One that still reaches into it is lost.
    fn close_up(&mut self, _id: u64) {}

    /// Like [`fetch`](Self::fetch) in either direction, for memory that `peer` has opened up. Those
    /// to one peer start in order.
    ///
    /// # Safety
    /// As for [`fetch`](Self::fetch). For a write, `here` need only be readable.
    unsafe fn reach(
        &mut self,
        _peer: Rank,
        _loan: u32,
        _there: Location,
        _here: Lent<'_>,
        _direction: Direction,
    ) -> bool {
        false
    }
}
