//! An open port: its queues, and the packet buffers that all its peers share.

use super::ibv::sys::{IBV_ACCESS_LOCAL_WRITE, ibv_sge};
use super::ibv::{QueuePair, Queues, RECEIVE_BATCH, Region};
use super::rail::DEPTH;
use super::survey::Found;
use crate::Nanos;
use crate::memory::Mapping;
use foldhash::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use unisono_uapi::Rank;
use unisono_uapi::verbs::PACKET_BYTES;

/// Five peers' whole windows. Beyond that the device has senders wait, and loses nothing.
const RECEIVE_BUFFERS: u16 = 160;
const SEND_BUFFERS: u16 = 96;
/// With fewer send buffers free than this, a peer gets one at most, so that a few peers that have
/// stopped cannot take them all.
const SCARCE_BELOW: usize = 40;
/// These are kept for packets without frames, which the others may be waiting behind.
const KEPT_FOR_CONTROL: usize = 4;
/// Room for halted queue pairs, beside the new ones of ranks that have come again.
const SPARE_PAIRS: usize = 32;
/// The memory that a port locks for its buffers.
pub const BUFFER_BYTES: usize = (RECEIVE_BUFFERS + SEND_BUFFERS) as usize * PACKET_BYTES;
/// Marks the id of a receive. A failed completion has no opcode to tell by: ibv_poll_cq(3).
pub const RECEIVE: u64 = 1 << 63;

#[derive(Debug)]
pub struct Port {
    /// The peer and rail of each queue pair, by its number.
    pub owners: HashMap<u32, (Rank, usize)>,
    /// Halted queue pairs, and since when. Destroying one at once could drop the completion of a
    /// receive that it had begun, and so lose the buffer.
    pub halted: Vec<(QueuePair, Nanos)>,
    /// The most queue pairs whose completions all fit. An overrun would be fatal: ibv_poll_cq(3).
    most_pairs: usize,
    /// Why the port can no longer be used.
    pub failure: Option<String>,
    /// Since when its link has been down, if it is.
    pub down_since: Option<Nanos>,
    free: Vec<u16>,
    spent: Vec<u16>,
    // The memory is last, so that the device has let go of it before it is unmapped.
    pub queues: Arc<Queues>,
    pub found: Found,
    region: Region,
    memory: Mapping,
}

impl Port {
    /// Opens a port for a job of `ranks`.
    pub fn open(found: Found, ranks: usize) -> io::Result<Self> {
        let (device, receives) = (&found.device, usize::from(RECEIVE_BUFFERS));
        // Shared memory is never copied on write, so it stays the device's across a fork.
        let (memory, _) = Mapping::create("unisono-verbs", BUFFER_BYTES)?;
        // SAFETY: a buffer is either posted or in this side's hands, never both.
        let region =
            unsafe { Region::new(device, memory.base(), BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE) }?;
        let completions =
            (receives + (ranks + SPARE_PAIRS) * DEPTH).min(device.limits.max_cqe as usize);
        let mut port = Self {
            owners: HashMap::default(),
            halted: Vec::new(),
            most_pairs: completions.saturating_sub(receives) / DEPTH,
            failure: None,
            down_since: None,
            free: (RECEIVE_BUFFERS..RECEIVE_BUFFERS + SEND_BUFFERS).collect(),
            spent: Vec::with_capacity(RECEIVE_BATCH),
            queues: Arc::new(Queues::new(device.clone(), receives, completions)?),
            found,
            region,
            memory,
        };
        (0..RECEIVE_BUFFERS).for_each(|buffer| port.recycle(buffer));
        port.failure.take().map_or(Ok(port), |why| Err(io::Error::other(why)))
    }

    pub fn name(&self) -> &str {
        &self.found.card.name
    }

    /// The descriptors of its completion events and its device's other events.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.queues.events(), self.found.device.events()]
    }

    pub fn make_pair(&mut self) -> io::Result<QueuePair> {
        if let Some(why) = &self.failure {
            return Err(io::Error::other(why.as_str()));
        }
        if self.owners.len() + self.halted.len() >= self.most_pairs {
            let most = self.most_pairs;
            return Err(io::Error::other(format!(
                "its completion queue serves {most} peers at most"
            )));
        }
        QueuePair::new(&self.queues, self.found.number, self.found.partition_index, DEPTH)
    }

    /// The first of a buffer's [`PACKET_BYTES`].
    #[inline(always)]
    pub fn start_of(&self, buffer: u16) -> *mut u8 {
        self.memory.base().wrapping_add(usize::from(buffer) * PACKET_BYTES)
    }

    /// The first `len` bytes of a buffer, for a request.
    #[inline(always)]
    pub fn span_of(&self, buffer: u16, len: usize) -> ibv_sge {
        let addr = self.start_of(buffer).expose_provenance() as u64;
        ibv_sge { addr, length: len as u32, lkey: self.region.local_key }
    }

    /// A buffer for frames to a peer, which may be holding others.
    #[inline]
    pub fn take_for_frames(&mut self, holds_others: bool) -> Option<u16> {
        let reserve = if holds_others { SCARCE_BELOW } else { KEPT_FOR_CONTROL };
        if self.free.len() > reserve { self.free.pop() } else { None }
    }

    pub fn take_for_control(&mut self) -> Option<u16> {
        self.free.pop()
    }

    #[inline]
    pub fn give_back(&mut self, send_buffer: u16) {
        self.free.push(send_buffer);
    }

    /// Returns a receive buffer to the device, once there is a batch of them.
    #[inline]
    pub fn recycle(&mut self, buffer: u16) {
        self.spent.push(buffer);
        if self.spent.len() == RECEIVE_BATCH {
            let request = |&it: &u16| (RECEIVE | u64::from(it), self.span_of(it, PACKET_BYTES));
            // SAFETY: nothing refers to a spent buffer.
            if let Err(error) = unsafe { self.queues.post(self.spent.iter().map(request)) } {
                self.failure = Some(format!("posting receives: {error}"));
            }
            self.spent.clear();
        }
    }
}
