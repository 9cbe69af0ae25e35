//! Zero copy: library buffers that change owner, and messages written and read in place.

use super::Endpoint;
use super::receive::{Found, unless_timed_out};
use crate::matching::{Key, Pattern, Slot};
use crate::protocol::Region;
use crate::station::{Patience, Visit};
use crate::{Failed, Filter, Label, Result, Source, Status};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::shm::Block;
use unisono_uapi::Rank;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A type that is nothing but its bytes: the numbers, arrays of them, and any struct that derives
/// zerocopy's `FromBytes`, `IntoBytes` and `Immutable`. It travels in the host's byte order.
pub trait Plain: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static> Plain for T {}

/// A slice in memory that the ranks of a host share. Sending it there passes ownership, in the
/// same time for any size.
///
/// Dropping it, on any rank or thread, gives it back to the rank that allocated it. It may
/// outlive its endpoint.
#[derive(Debug)]
pub struct Buffer<T = u8> {
    block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Plain> Buffer<T> {
    /// `block` must hold `len` elements.
    #[inline]
    pub(crate) fn new(block: Block, len: usize) -> Self {
        const { assert!(align_of::<T>() <= 64, "buffers are aligned to 64 bytes") };
        Self { block, len, element: PhantomData }
    }

    /// The same bytes, which must be a whole number of `U`.
    pub(crate) fn cast<U: Plain>(self) -> Buffer<U> {
        Buffer::new(self.block, self.len * size_of::<T>() / size_of::<U>())
    }

    /// Keeps only the first `len` elements, for a message that turned out shorter.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl<T: Plain> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the block is ours, aligned and long enough, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.block.start().cast(), self.len) }
    }
}

impl<T: Plain> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.block.start().cast(), self.len) }
    }
}

impl Endpoint {
    /// Borrows a buffer of `len` elements from the library. It may hold an earlier message.
    #[inline]
    pub fn alloc<T: Plain>(&self, len: usize) -> Result<Buffer<T>> {
        self.visit().alloc(len)
    }

    /// Hands `buffer` over. On this host nothing is copied. Like [`send`](Self::send), it waits
    /// for the receive once the receiver holds too much unreceived.
    ///
    /// A failure returns the buffer, unless it had already left.
    pub fn send_buffer<T: Plain>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        buffer: Buffer<T>,
    ) -> Result<(), Failed<Option<Buffer<T>>>> {
        let key = Key::new(to.into(), label.into());
        let mut visit = self.visit();
        let Buffer { block, len, .. } = buffer;
        let Err(block) = visit.try_handover(key, block, len * size_of::<T>()) else {
            return Ok(());
        };
        if let Err(error) = visit.check_send(key) {
            return Err(Failed { error, buffer: Some(Buffer::new(block, len)) });
        }
        let id = visit.start_handover(key, block, len * size_of::<T>());
        if !visit.core.is_done(id) {
            visit.await_op(id, Patience::Forever);
        }
        let buffer = visit.core.take_block(id).map(|block| Buffer::new(block, len));
        visit.core.collect(id).map(drop).map_err(|error| Failed { error, buffer })
    }

    /// Waits for a matching message, and returns it in a library buffer: the very one that was
    /// handed over, if the sender is on this host.
    pub fn recv_buffer<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
    ) -> Result<(Status, Buffer<T>)> {
        self.recv_buffer_patiently(Pattern::new(from.into(), filter.into()), Patience::Forever)
    }

    /// Like [`recv_buffer`](Self::recv_buffer), and fails with [`TimedOut`](crate::Error::TimedOut) if no message
    /// has come by `deadline`.
    pub fn recv_buffer_until<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        deadline: Instant,
    ) -> Result<(Status, Buffer<T>)> {
        self.recv_buffer_patiently(
            Pattern::new(from.into(), filter.into()),
            Patience::Until(deadline),
        )
    }

    /// Like [`recv_buffer`](Self::recv_buffer), and returns `None` if no message has come yet.
    pub fn try_recv_buffer<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
    ) -> Result<Option<(Status, Buffer<T>)>> {
        unless_timed_out(
            self.recv_buffer_patiently(Pattern::new(from.into(), filter.into()), Patience::None),
        )
    }

    #[inline]
    fn recv_buffer_patiently<T: Plain>(
        &self,
        pattern: Pattern,
        patience: Patience,
    ) -> Result<(Status, Buffer<T>)> {
        self.visit().receive_queued::<T, _>(pattern, patience, |visit, slot, status| {
            Ok((status, visit.take_buffer(slot)?))
        })
    }

    /// Sends `len` elements that `fill` writes straight into the device's memory, or for a longer
    /// message into a library buffer. `fill` must write them all: they start as old messages.
    #[inline]
    pub fn send_with<T: Plain>(
        &mut self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        len: usize,
        fill: impl FnOnce(&mut [T]),
    ) -> Result<()> {
        const { assert!(align_of::<T>() <= 8, "frames are aligned to 8 bytes") };
        let (to, label) = (to.into(), label.into());
        let mut fill = Some(fill);
        let mut fill_once = |room: &mut [T]| fill.take().map_or((), |fill| fill(room));
        let in_place = |room: &mut [u8]| {
            fill_once(<[T]>::mut_from_bytes(room).expect("sized and aligned for T"))
        };
        if self.visit().try_send_in_place(
            Key::new(to, label),
            len.saturating_mul(size_of::<T>()),
            in_place,
        ) {
            return Ok(());
        }
        self.visit().check_send(Key::new(to, label))?;
        let mut buffer = self.alloc(len)?;
        fill_once(&mut buffer);
        Ok(self.send_buffer(to, label, buffer)?)
    }

    /// Waits for a matching message, and shows it to `read` where it lies: in the device's memory
    /// if it is short, or in the buffer that was handed over. Nothing else moves meanwhile.
    #[inline]
    pub fn recv_with<T: Plain, R>(
        &mut self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        read: impl FnOnce(Status, &[T]) -> R,
    ) -> Result<R> {
        const { assert!(align_of::<T>() <= 8, "frames are aligned to 8 bytes") };
        let pattern = Pattern::new(from.into(), filter.into());
        let mut read = Some(read);
        let mut read_once = |status: Status, bytes: &[u8]| {
            let elements =
                <[T]>::ref_from_bytes(&bytes[..status.bytes]).expect("sized and aligned for T");
            read.take().expect("one message is read")(status, elements)
        };
        let mut visit = self.visit();
        // SAFETY: the region is not real.
        let found = unsafe {
            visit.find(pattern, Region::unbounded::<T>(), Patience::Forever, &mut read_once)
        };
        if let Found::Read(result) = found? {
            return Ok(result);
        }
        visit.receive_queued::<T, _>(pattern, Patience::Forever, |visit, slot, status| {
            let Some(staged) = visit.core.take_staged(slot) else {
                return Ok(read_once(status, &visit.take_buffer::<u8>(slot)?));
            };
            visit.pump(Flush::All);
            let result = read_once(status, &staged);
            visit.core.recycle(staged);
            Ok(result)
        })
    }
}

impl Visit<'_> {
    #[inline]
    fn alloc<T: Plain>(&mut self, len: usize) -> Result<Buffer<T>> {
        Ok(Buffer::new(self.core.heap.alloc(len.saturating_mul(size_of::<T>()))?, len))
    }

    /// Receives the message at `slot`, which is whole `T`s, as a library buffer.
    #[inline]
    fn take_buffer<T: Plain>(&mut self, slot: Slot) -> Result<Buffer<T>> {
        let len = self.core.status_at(slot).count::<T>();
        if let Some(block) = self.core.take_handed(slot) {
            self.pump(Flush::All);
            return Ok(Buffer::new(block, len));
        }
        let mut buffer = self.alloc(len)?;
        let message = self.core.claim(slot);
        self.receive_claimed(message, &mut buffer)?;
        Ok(buffer)
    }
}
