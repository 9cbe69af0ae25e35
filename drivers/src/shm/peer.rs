//! The fast path to and from one peer: a frame goes in its cell, a shuttle, or the data area.

use super::ring::{Consumer, Popped, Producer};
use super::shuttle::{Dock, Shuttle};
use super::socket;
use super::trail::Trail;
use crate::memory::{Mapping, Memory, SHORT_BYTES, scrub};
use foldhash::HashSet;
use std::os::fd::OwnedFd;
use unisono_uapi::shm::INLINE_BYTES;

#[derive(Debug)]
pub struct Outbound {
    pub ring: Producer<Mapping>,
    /// The last send was refused, so a sleep should end when there is room.
    pub is_blocked: bool,
    pub socket: OwnedFd,
    pub shared_segments: HashSet<u64>,
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.ring.leave();
    }
}

#[derive(Debug)]
pub struct Inbound {
    pub ring: Consumer<Mapping>,
    pub socket: OwnedFd,
    pub pid: libc::pid_t,
    trail: Trail,
    /// Where the last frame lies in the ring, if it is to be scrubbed once its loan has ended.
    lent: Option<(usize, usize)>,
}

impl Inbound {
    pub fn new(ring: Consumer<Mapping>, socket: OwnedFd, pid: libc::pid_t) -> Self {
        Self { trail: Trail::new(ring.parts().1.data_bytes()), ring, socket, pid, lent: None }
    }

    /// Gives the room of the frames taken so far back to the peer.
    #[inline(always)]
    pub fn report(&mut self) {
        self.lent = None;
        if self.ring.report() {
            socket::ring_doorbell(&self.socket);
        }
    }

    #[inline(always)]
    fn end_loan(&mut self) {
        let Some((offset, len)) = self.lent else { return };
        self.ring.scrub_last_cell();
        if len > INLINE_BYTES {
            // SAFETY: the frame lies in the ring, and is this side's until it reports.
            unsafe { scrub(self.ring.parts().0.base().add(offset), len) };
        }
        if self.trail.is_trailing() && !self.ring.is_ready() {
            self.look_away();
        }
    }

    #[inline(never)]
    fn look_away(&mut self) {
        let until = crate::now() + self.trail.begin_absence();
        while crate::now() < until {
            std::hint::spin_loop();
        }
    }
}

/// Both rings have one geometry.
#[derive(Debug, Default)]
pub struct Peer {
    pub outbound: Option<Box<Outbound>>,
    pub inbound: Option<Box<Inbound>>,
    pub dock: Dock,
    /// Its incarnation, if it is on this host and not lost.
    pub name: Option<u64>,
    pub is_watched: bool,
}

impl Peer {
    /// The memory and offset of a shuttle, if `len` bytes fit it.
    #[inline(always)]
    fn locate(&self, shuttle: Shuttle, len: usize) -> Option<(&Mapping, usize)> {
        let (memory, geometry) = match shuttle.is_in_our_ring() {
            true => self.outbound.as_ref()?.ring.parts(),
            false => self.inbound.as_ref()?.ring.parts(),
        };
        Some((memory, geometry.shuttle(shuttle.index(), len)?))
    }

    /// Returns false if there is no room, or no outbound ring.
    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut fill = Some(fill);
        let is_shuttled = len > INLINE_BYTES && self.push_in_shuttle(len, &mut fill);
        let Some(outbound) = &mut self.outbound else { return false };
        let is_sent = is_shuttled || fill.is_some_and(|fill| outbound.ring.push(len, fill));
        outbound.is_blocked = !is_sent;
        if outbound.ring.take_doorbell_request() {
            socket::ring_doorbell(&outbound.socket);
        }
        is_sent
    }

    #[inline(always)]
    fn push_in_shuttle(&mut self, len: usize, fill: &mut Option<impl FnOnce(&mut [u8])>) -> bool {
        let has_cell = self.outbound.as_mut().is_some_and(|outbound| outbound.ring.claim_cell());
        let Some(shuttle) = self.dock.top().filter(|_| has_cell) else { return false };
        let Some((memory, offset)) = self.locate(shuttle, len) else { return false };
        let Some(fill) = fill.take() else { return false };
        // SAFETY: `locate` checked the range, and this side holds the shuttle.
        unsafe { memory.write(offset, len, fill) };
        self.dock.depart(shuttle);
        self.outbound
            .as_mut()
            .is_some_and(|outbound| outbound.ring.push_shuttle(shuttle.name(), len))
    }

    /// Takes the next cell, which ends the loan of the frame before.
    #[inline(always)]
    pub fn pop(&mut self) -> Taken {
        let Some(inbound) = &mut self.inbound else { return Taken::Nothing };
        inbound.end_loan();
        inbound.report();
        let frame = |memory: &Mapping, offset, len| {
            Taken::Frame(std::ptr::slice_from_raw_parts(memory.base().wrapping_add(offset), len))
        };
        let count = |trail: &mut Trail, len| {
            if trail.count(len) {
                let sent = self.outbound.as_ref().map_or(0, |outbound| outbound.ring.cells_sent());
                trail.end_lap(crate::now(), sent);
            }
        };
        match inbound.ring.pop() {
            Popped::Empty => Taken::Nothing,
            Popped::Frame { offset, len } => {
                count(&mut inbound.trail, len);
                if len >= inbound.trail.scrubs_from {
                    inbound.lent = Some((offset, len));
                }
                frame(inbound.ring.parts().0, offset, len)
            }
            // It is not scrubbed, as this side is the next to write it.
            Popped::Shuttle { name, len } => {
                count(&mut inbound.trail, len);
                let shuttle = Shuttle::from_peer(name).filter(|&shuttle| self.dock.arrive(shuttle));
                let Some((memory, offset)) = shuttle.and_then(|shuttle| self.locate(shuttle, len))
                else {
                    return Taken::Corrupt;
                };
                // The start of a long frame is enough: the copy streams the rest.
                memory.claim_short(offset, if len <= SHORT_BYTES { len } else { SHORT_BYTES / 2 });
                frame(memory, offset, len)
            }
            Popped::Mark => Taken::Mark,
            Popped::Corrupt => Taken::Corrupt,
        }
    }
}

/// What [`Peer::pop`] found.
pub enum Taken {
    Nothing,
    /// Valid until the peer is next used.
    Frame(*const [u8]),
    Mark,
    Corrupt,
}
