//! What all queue pairs of a port share: one receive queue, one completion queue, and its events.

use super::memory::blame_limit;
use super::sys::*;
use super::{Device, Owned, check};
use crate::Doing;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

/// The most receives in one post.
pub const RECEIVE_BATCH: usize = 16;
/// About what a hardware queue takes for an entry, in memory that counts as locked.
const ENTRY_BYTES: usize = 64;

#[derive(Debug)]
pub struct Queues {
    pub(super) receives: Owned<ibv_srq>,
    pub(super) completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub device: Arc<Device>,
}

impl Queues {
    pub fn new(device: Arc<Device>, receives: usize, completions: usize) -> io::Result<Self> {
        let Device { library, context, domain, .. } = &*device;
        let explain = |error| blame_limit(error, (receives + completions) * ENTRY_BYTES);
        let mut wish =
            ibv_srq_init_attr { max_wr: receives as u32, max_sge: 1, ..Default::default() };
        // SAFETY: the fields are declared, and so dropped, before what they are made from.
        unsafe {
            let channel = (library.ibv_create_comp_channel)(context.raw);
            let channel = Owned::new(channel, library.ibv_destroy_comp_channel)
                .doing("making a completion channel")?;
            let raw =
                (library.ibv_create_cq)(context.raw, completions as _, null_mut(), channel.raw, 0);
            let completions = (Owned::new(raw, library.ibv_destroy_cq).map_err(explain))
                .doing("making a completion queue")?;
            let raw = (library.ibv_create_srq)(domain.raw, &mut wish);
            let receives = (Owned::new(raw, library.ibv_destroy_srq).map_err(explain))
                .doing("making a shared receive queue")?;
            let queues = Self { receives, completions, channel, device };
            rustix::io::ioctl_fionbio(queues.events(), true)?;
            Ok(queues)
        }
    }

    /// Posts up to [`RECEIVE_BATCH`] buffers in one call, each with the id that its completion has.
    ///
    /// # Safety
    /// The buffers must be left alone until they complete, or the queues are dropped.
    pub unsafe fn post(&self, buffers: impl Iterator<Item = (u64, ibv_sge)>) -> io::Result<()> {
        let mut batch = [(ibv_recv_wr::default(), ibv_sge::default()); RECEIVE_BATCH];
        let mut next = null_mut();
        for ((request, place), (wr_id, buffer)) in batch.iter_mut().zip(buffers) {
            *place = buffer;
            *request = ibv_recv_wr { wr_id, next, sg_list: place, num_sge: 1 };
            next = request;
        }
        let post = self.device.ops.post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise; the chain is read only during the call.
        check(unsafe { post(self.receives.raw, next, &mut null_mut()) })
    }

    /// Takes completions, in the order in which each queue finished them.
    #[inline(always)]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> io::Result<&'a [ibv_wc]> {
        let poll = self.device.ops.poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: it writes as many entries as it returns, and no more than it is offered.
        unsafe {
            let count = poll(self.completions.raw, room.len() as _, room.as_mut_ptr().cast());
            let count = usize::try_from(count).map_err(|_| io::ErrorKind::InvalidData)?;
            Ok(std::slice::from_raw_parts(room.as_ptr().cast(), count))
        }
    }

    /// Has [`events`](Self::events) turn readable at the next completion. One that is there already
    /// raises no event, so poll afterwards: ibv_req_notify_cq(3).
    pub fn arm(&self) -> io::Result<()> {
        let request = self.device.ops.req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is alive.
        check(unsafe { request(self.completions.raw, 0) })
    }

    /// Reads and acknowledges events. Destroying the queue waits for that: ibv_get_cq_event(3).
    pub fn clear_events(&self) {
        let library = self.device.library;
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive, and serves one queue.
        unsafe {
            while (library.ibv_get_cq_event)(self.channel.raw, &mut queue, &mut context) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }

    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw).fd) }
    }
}
