//! A send or receive in progress, and its result.

use super::Core;
use super::layout::LayoutRef;
use crate::matching::{Key, Slot};
use crate::{Error, Gone, Result, Status};
use unisono_drivers::shm::Block;
use unisono_uapi::Rank;

/// An operation's number, which is also its handle on the wire.
pub type OpId = u32;

pub(super) const NO_OP: OpId = OpId::MAX;
/// A table that held more operations than this frees its memory when it empties.
const MOST_KEPT: usize = 1 << 16;

/// The caller's memory that an operation reads or writes.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub start: *mut u8,
    pub len: usize,
    /// The size of an element.
    pub unit: usize,
}

impl Region {
    /// Holds no message, not even an empty one.
    pub const NOTHING: Self = Self { start: std::ptr::null_mut(), len: 0, unit: 0 };

    /// A region that is only read.
    #[inline]
    pub fn of<T>(slice: &[T]) -> Self {
        Self {
            start: slice.as_ptr().cast_mut().cast(),
            len: size_of_val(slice),
            unit: size_of::<T>(),
        }
    }

    #[inline]
    pub fn of_mut<T>(slice: &mut [T]) -> Self {
        const { assert!(size_of::<T>() > 0, "elements must have a size") };
        Self { len: size_of_val(slice), start: slice.as_mut_ptr().cast(), unit: size_of::<T>() }
    }

    /// Room for any whole number of `T`, to ask whether a message is one.
    #[inline]
    pub fn unbounded<T>() -> Self {
        Self { start: std::ptr::null_mut(), len: usize::MAX, ..Self::of_mut::<T>(&mut []) }
    }

    /// Whether it is memory, and not only a question of size.
    #[inline]
    pub fn is_real(self) -> bool {
        !self.start.is_null()
    }

    #[inline]
    pub fn holds(self, len: usize) -> bool {
        // A mask spares the usual element sizes a division.
        let excess = if self.unit.is_power_of_two() {
            Some(len & (self.unit - 1))
        } else {
            len.checked_rem(self.unit)
        };
        len <= self.len && excess == Some(0)
    }

    #[inline]
    pub fn check(self, message: Status) -> Result<()> {
        if self.holds(message.bytes) { Ok(()) } else { Err(self.misfit(message)) }
    }

    /// Why the region does not [hold](Self::holds) `message`.
    #[cold]
    fn misfit(self, message: Status) -> Error {
        if message.bytes > self.len {
            Error::TooLong { message, capacity: self.len }
        } else {
            Error::WrongType { message, element: self.unit }
        }
    }

    /// # Safety
    /// The region must be valid for writes, and hold the bytes at that offset.
    #[inline]
    pub unsafe fn put(self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise.
        copy(unsafe { self.get_mut(offset, bytes.len()) }, bytes);
    }

    /// # Safety
    /// The region must be valid for writes while the result lives, and hold the range.
    #[inline]
    pub unsafe fn get_mut<'a>(self, offset: usize, len: usize) -> &'a mut [u8] {
        debug_assert!(offset + len <= self.len);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }

    /// # Safety
    /// The region must be valid for reads while the result lives, and hold the range.
    #[inline]
    pub unsafe fn get<'a>(self, offset: usize, len: usize) -> &'a [u8] {
        debug_assert!(offset + len <= self.len);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }
    }
}

/// Copies between slices of one length, without a call for the shortest messages.
#[inline(always)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    let len = from.len();
    if (8..=16).contains(&len) {
        to[..8].copy_from_slice(&from[..8]);
        to[len - 8..len].copy_from_slice(&from[len - 8..]);
    } else if len > 0 {
        // An empty slice points at no page, and `memcpy`'s masked load would trap to microcode.
        to.copy_from_slice(from);
    }
}

/// How a send completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// When the buffer is free again.
    Standard,
    /// As `Standard`, for a caller that waits: a send to self is buffered, whatever its size.
    Blocking,
    /// As `Blocking`, and the receiver is never shown the buffer, so that it can be taken back.
    Withdrawable,
    /// As `Standard`, and the receiver is never shown the buffer, so that it can be moved.
    Unshown,
    /// When a receive has matched it.
    Synchronous,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Success,
    /// The region does not hold the message.
    Misfit,
    PeerGone,
    Cancelled,
    Refused,
    Withdrawn,
    Deadlock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A send in the outbox.
    Queued,
    /// An eager send whose pieces are leaving.
    Pushing,
    /// A send that waits for the receiver's answer.
    Offered,
    /// The same, with a retraction on its way.
    Retracting,
    /// The same, and the buffer is back with the caller.
    Withdrawn,
    /// A granted send, with the receiver's handle.
    Streaming(u32),
    /// A receive in the posted queue.
    Posted(Slot),
    /// A receive that takes the pieces of an eager message.
    Assembling,
    /// A receive that waits for [`Engine::pull`](super::Engine::pull).
    Pulling,
    /// A receive that has asked for the payload.
    Granted,
    /// A receive that the device is reading, with the sender's handle.
    Fetching(u32),
    /// It ends so, once the device has let go of its buffer.
    Returning(Outcome),
    Done(Outcome),
}

#[derive(Debug)]
pub struct Op {
    pub state: State,
    /// For a receive, valid once matched or failed.
    pub key: Key,
    /// Valid until the operation is done.
    pub region: Region,
    pub layout: LayoutRef,
    /// A receive that takes a message of any length, and keeps what fits.
    pub may_truncate: bool,
    /// The message's length.
    pub len: usize,
    pub moved: usize,
    /// `None` for a receive.
    pub mode: Option<Mode>,
    /// The depth of its scope, or 0.
    pub scope: u32,
    /// Its neighbours in the list of that scope's operations.
    pub older: OpId,
    pub newer: OpId,
    /// Nobody will collect it.
    pub is_orphan: bool,
    /// It is a fetch, or a future has waited for it.
    pub is_watched: bool,
    /// It hands over a library buffer, which is in [`Core::blocks`] until it has left.
    pub is_handover: bool,
    /// The device may reach its buffer.
    pub is_lent: bool,
}

impl Op {
    #[inline]
    pub const fn new(state: State, key: Key, region: Region, mode: Option<Mode>) -> Self {
        Self {
            state,
            key,
            region,
            layout: None,
            may_truncate: false,
            len: region.len,
            moved: 0,
            mode,
            scope: 0,
            older: NO_OP,
            newer: NO_OP,
            is_orphan: false,
            is_watched: false,
            is_handover: false,
            is_lent: false,
        }
    }

    /// What follows an eager send's last piece.
    pub fn state_once_pushed(&self) -> State {
        if self.mode == Some(Mode::Synchronous) {
            State::Offered
        } else {
            State::Done(Outcome::Success)
        }
    }
}

impl Core {
    #[inline]
    pub(super) fn op(&mut self, id: OpId) -> &mut Op {
        &mut self.ops[id as usize]
    }

    /// Like [`finish`](Self::finish), with the commonest case in line.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, id: OpId) {
        let op = &mut self.ops[id as usize];
        if op.is_lent | op.is_orphan | op.is_watched {
            return self.finish(id, Outcome::Success);
        }
        op.state = State::Done(Outcome::Success);
        self.finished += 1;
    }

    pub(super) fn finish(&mut self, id: OpId, outcome: Outcome) {
        let op = &mut self.ops[id as usize];
        if op.is_lent {
            return self.finish_later(id, outcome);
        }
        op.state = State::Done(outcome);
        self.finished += 1;
        if op.mode.is_some() {
            self.peers[op.key.peer.index()].open_sends -= 1;
        }
        let is_watched = op.is_watched;
        if op.is_orphan {
            self.release_orphan(id);
        }
        if is_watched {
            self.on_watched_end(id, outcome);
        }
    }

    /// Ends an operation that nobody collects, and frees what it holds.
    pub(super) fn release_orphan(&mut self, id: OpId) {
        self.release(id);
        self.orphans.remove(&id);
        self.blocks.remove(&id);
    }

    #[inline(always)]
    pub(super) fn release(&mut self, id: OpId) {
        if self.op(id).scope != 0 {
            self.remove_from_scope(id);
        }
        self.ops.try_remove(id as usize);
        if self.ops.is_empty() && self.ops.capacity() > MOST_KEPT {
            self.ops = slab::Slab::new();
        }
    }

    #[inline]
    pub fn is_done(&self, id: OpId) -> bool {
        matches!(self.ops[id as usize].state, State::Done(_))
    }

    /// The length of an operation's region.
    #[inline]
    pub fn capacity_of(&self, id: OpId) -> usize {
        self.ops[id as usize].region.len
    }

    /// The library buffer that a failed hand-over still holds.
    pub fn take_block(&mut self, id: OpId) -> Option<Block> {
        self.blocks.remove(&id)
    }

    #[inline(always)]
    fn status_of(&self, op: &Op) -> Status {
        if op.mode.is_some() { Key { peer: self.rank, ..op.key } } else { op.key }.status(op.len)
    }

    /// Ends an operation if it has succeeded, and was not cut short.
    #[inline(always)]
    pub fn collect_whole(&mut self, id: OpId) -> Option<Status> {
        let op = &self.ops[id as usize];
        if op.state != State::Done(Outcome::Success) || op.len > op.region.len {
            return None;
        }
        let status = self.status_of(op);
        self.release(id);
        Some(status)
    }

    /// The result of an operation that is done, which ends it.
    #[inline(always)]
    pub fn collect(&mut self, id: OpId) -> Result<Status> {
        self.collect_whole(id).map_or_else(|| self.collect_rest(id), Ok)
    }

    #[cold]
    fn collect_rest(&mut self, id: OpId) -> Result<Status> {
        let op = &self.ops[id as usize];
        let status = self.status_of(op);
        let result = match op.state {
            State::Done(Outcome::Success) => Ok(status),
            _ => Err(self.error_of(op, status)),
        };
        self.release(id);
        result
    }

    #[cold]
    fn error_of(&self, op: &Op, status: Status) -> Error {
        match op.state {
            State::Done(Outcome::Misfit) => op.region.misfit(status),
            State::Done(Outcome::PeerGone) => self.gone_error(op.key.peer),
            State::Done(Outcome::Cancelled) => Error::Cancelled,
            State::Done(Outcome::Refused) => Error::Refused(self.blame(op.key.peer)),
            State::Done(Outcome::Withdrawn) => Error::Withdrawn(op.key.peer),
            State::Done(Outcome::Deadlock) => Error::Deadlock,
            state => unreachable!("collected an operation that is {state:?}"),
        }
    }

    pub(super) fn gone_error(&self, rank: Rank) -> Error {
        let cause = self.peers[rank.index()].gone.clone().unwrap_or(Gone::Disconnected);
        Error::PeerGone { rank: self.blame(rank), cause }
    }

    pub(super) fn blame(&self, rank: Rank) -> Rank {
        self.blamed.set(self.blamed.get().or(Some(rank)));
        rank
    }
}
