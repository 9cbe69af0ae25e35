//! A queue pair to one peer, and the account of what is in its send queue.

use super::ibv::sys::*;
use super::ibv::{QueuePair, Window};
use std::collections::VecDeque;
use std::ops::Range;
use unisono_uapi::verbs::RdmaCounters;

/// The requests that a send queue holds. It is most of a peer's memory, and frames that find it
/// full join one packet. Some devices add one and round up to a power of two.
pub const DEPTH: usize = 15;
/// A request leaves the queue only when it or a later one is signalled, so one in this many is.
const SIGNAL_EVERY: usize = DEPTH / 2;

/// What a request is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    /// A packet, and the buffer that it holds unless it went inline.
    Packet { buffer: Option<u16>, has_frames: bool },
    /// A write of nothing, which the peer's device answers by itself.
    Probe,
    /// A piece of a loan's payload, which for a segment may be written too.
    Read(u32, Range<usize>),
    /// Opens a loan's window.
    Bind(u32),
    /// Closes it.
    Invalidate(u32),
}

/// How far the making of a rail has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Offered,
    /// This end is connected, and the peer's is not known to be.
    Connected,
    Probed,
    /// The peer's device has answered.
    Proven,
}

/// Requests that are posted in one call.
#[derive(Debug)]
pub struct Chain {
    links: Box<[(ibv_send_wr, ibv_sge); DEPTH]>,
    len: usize,
    /// One of them holds something until it is known to be done.
    needs_signal: bool,
    pub counters: RdmaCounters,
}

// SAFETY: its pointers mean something only between staging and posting, which is within one call.
unsafe impl Send for Chain {}

impl Default for Chain {
    fn default() -> Self {
        let links = Box::new([Default::default(); DEPTH]);
        Self { links, len: 0, needs_signal: false, counters: RdmaCounters::default() }
    }
}

#[derive(Debug)]
pub struct Rail {
    /// Closed windows, which cost a system call to make.
    pub spare_windows: Vec<Window>,
    pub pair: QueuePair,
    pub port: usize,
    pub step: Step,
    /// Whether it places the bytes of a write in order, once that has been asked.
    pub is_ordered: Option<bool>,
    /// Why it has failed. Nothing is posted after that.
    pub failure: Option<String>,
    /// Binds and invalidations that have found no room yet.
    pub backlog: VecDeque<Work>,
    pub reads: usize,
    pub bytes_read: u64,
    posted: VecDeque<Work>,
    /// The id of the oldest request in `posted`.
    oldest: u64,
    unsignalled: usize,
}

impl Rail {
    pub fn new(pair: QueuePair, port: usize) -> Self {
        Self {
            spare_windows: Vec::new(),
            pair,
            port,
            step: Step::Offered,
            is_ordered: None,
            failure: None,
            backlog: VecDeque::new(),
            reads: 0,
            bytes_read: 0,
            posted: VecDeque::with_capacity(DEPTH),
            oldest: 0,
            unsignalled: 0,
        }
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        if self.failure.is_some() { 0 } else { DEPTH - self.posted.len() }
    }

    pub fn is_usable(&self) -> bool {
        self.step == Step::Proven && self.failure.is_none()
    }

    /// Adds a request to `chain`, for which there must be [room](Self::room). One with an empty
    /// `span` has no memory: to some devices, a length of 0 would mean 2 GiB.
    #[inline(always)]
    pub fn stage(&mut self, chain: &mut Chain, work: Work, request: ibv_send_wr, span: ibv_sge) {
        let wr_id = self.oldest + self.posted.len() as u64;
        chain.links[chain.len] =
            (ibv_send_wr { wr_id, num_sge: (span.length > 0).into(), ..request }, span);
        chain.len += 1;
        chain.needs_signal |= !matches!(work, Work::Packet { buffer: None, .. });
        self.posted.push_back(work);
    }

    /// Posts what has been staged, with one ring of the doorbell. Returns whether the rail took it.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    #[must_use]
    pub unsafe fn post(&mut self, chain: &mut Chain) -> bool {
        let links = &mut chain.links[..std::mem::take(&mut chain.len)];
        let (count, counters) = (links.len(), &mut chain.counters);
        let Some((last, _)) = links.last_mut() else { return true };
        self.unsignalled += count;
        if std::mem::take(&mut chain.needs_signal) || self.unsignalled >= SIGNAL_EVERY {
            last.send_flags |= IBV_SEND_SIGNALED;
            self.unsignalled = 0;
        }
        let mut next = std::ptr::null_mut();
        for (request, span) in links.iter_mut().rev() {
            counters.signalled += u64::from(request.send_flags & IBV_SEND_SIGNALED != 0);
            (request.next, request.sg_list) = (next, span);
            next = request;
        }
        counters.posts += 1;
        counters.requests += count as u64;
        // SAFETY: the caller's promise.
        let result = unsafe { self.pair.post(next) };
        result.map_err(|error| self.failure = Some(format!("posting failed: {error}"))).is_ok()
    }

    /// Asks the peer's device for an answer, which also shows that all before has arrived. A write
    /// of no bytes needs no key.
    #[must_use]
    pub fn probe(&mut self, chain: &mut Chain) -> bool {
        if self.room() > 0 {
            let request = ibv_send_wr { opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
            self.stage(chain, Work::Probe, request, ibv_sge::default());
        }
        // SAFETY: it names no memory.
        unsafe { self.post(chain) }
    }

    /// The next request that the completion of `id` shows to be done. A send queue completes in order.
    #[inline]
    pub fn retire(&mut self, id: u64) -> Option<Work> {
        let work = if self.oldest <= id { self.posted.pop_front()? } else { return None };
        self.oldest += 1;
        Some(work)
    }

    /// Whether frames are not yet known to have arrived.
    pub fn has_frames_out(&self) -> bool {
        self.posted.iter().any(|work| matches!(work, Work::Packet { has_frames: true, .. }))
    }

    /// Whether a completion is due.
    pub fn awaits_completion(&self) -> bool {
        self.posted.len() > self.unsignalled
    }

    /// Whether no completion will come for its latest requests.
    pub fn has_silent_tail(&self) -> bool {
        self.unsignalled > 0
    }

    /// What was posted or waiting, and is not known to be done.
    pub fn take_unfinished(&mut self) -> Vec<Work> {
        self.posted.drain(..).chain(self.backlog.drain(..)).collect()
    }
}
