//! Rings that busy peers write their short packets into, which spares each a completion and a
//! receive buffer.
//!
//! A write wakes nobody, so a rank closes its rings before it sleeps. Until a writer has confirmed
//! that, the rank only naps.

use super::ibv::Region;
use super::ibv::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE};
use super::outflow::Packet;
use super::port::Port;
use super::{RingUse, Verbs};
use crate::Nanos;
use crate::memory::Mapping;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use unisono_uapi::Rank;
use unisono_uapi::verbs::*;
use zerocopy::FromBytes;

/// Every poll looks at each open ring, so there are few.
const RINGS: usize = 16;
const RING_BYTES: usize = WINDOW as usize * SLOT_BYTES;
/// A peer is busy after so many short packets with no sleep in between.
const BUSY_AFTER: u32 = 64;
/// A nap is a quarter of the time that a closing has taken so far, within these bounds.
const SHORTEST_NAP: Nanos = 50_000;
const LONGEST_NAP: Nanos = 10_000_000;
/// A peer that has this many packets waiting for it keeps asking for answers, and takes none.
const MOST_WAITING: usize = 2 * WINDOW as usize;
const NO_RING: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// With the count of consumed packets at the last sweep.
    Open(Option<u16>),
    /// Since this time.
    Closing(Nanos),
    /// It stays registered for its peer, until another needs the memory.
    Closed,
}

#[derive(Debug)]
struct Ring {
    peer: Rank,
    state: State,
    /// Of this ring alone, so that the key opens nothing else. It never has relaxed ordering.
    region: Region,
}

#[derive(Debug)]
pub struct Rings {
    rings: [Option<Ring>; RINGS],
    /// Each peer's ring, unless that is closed.
    index_of: Vec<u8>,
    /// The peers whose rings are not closed.
    writers: Vec<Rank>,
    turn: usize,
    memory: Mapping,
}

impl Rings {
    pub fn grow(&mut self, ranks: usize) {
        self.index_of.resize(ranks, NO_RING);
    }

    pub fn new(ranks: usize) -> io::Result<Self> {
        Ok(Self {
            rings: Default::default(),
            index_of: vec![NO_RING; ranks],
            writers: Vec::with_capacity(RINGS),
            turn: 0,
            memory: Mapping::create("unisono-verbs-rings", RINGS * RING_BYTES)?.0,
        })
    }

    #[inline(always)]
    pub fn is_any_open(&self) -> bool {
        !self.writers.is_empty()
    }

    #[inline(always)]
    pub fn open_count(&self) -> usize {
        self.writers.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        self.writers.iter().copied()
    }

    /// Each writer in turn. There must be one.
    #[inline(always)]
    pub fn next_in_turn(&mut self) -> Rank {
        self.turn = if self.turn + 1 < self.writers.len() { self.turn + 1 } else { 0 };
        self.writers[self.turn]
    }

    /// The word in which the packet with this number ends.
    #[inline(always)]
    fn trailer(&self, peer: Rank, sequence: u16) -> Option<&AtomicU64> {
        let index = usize::from(self.index_of[peer.index()]);
        let end = index * RING_BYTES + (usize::from(sequence % WINDOW) + 1) * SLOT_BYTES;
        let word = self.memory.base().wrapping_add(end - TRAILER_BYTES).cast();
        // SAFETY: the word is aligned, and lies in the mapping.
        (index < RINGS).then(|| unsafe { AtomicU64::from_ptr(word) })
    }

    /// The trailer of that packet and its address, if all of it has been written.
    #[inline(always)]
    pub fn peek(&self, peer: Rank, sequence: u16) -> Option<(Trailer, *mut u8)> {
        let word = self.trailer(peer, sequence)?;
        // Pairs with the device's write, whose last byte is the last to appear.
        let trailer: Trailer = zerocopy::transmute!(word.load(Acquire));
        (trailer.content != 0).then_some((trailer, word.as_ptr().cast()))
    }

    /// Empties a slot, before the credit for it goes back.
    #[inline(always)]
    pub fn clear(&self, peer: Rank, sequence: u16) {
        // Pairs with the writer's next lap, which the credit allows.
        self.trailer(peer, sequence).inspect(|word| word.store(0, Release));
    }

    fn of(&mut self, peer: Rank) -> Option<&mut Ring> {
        self.rings.get_mut(usize::from(self.index_of[peer.index()]))?.as_mut()
    }

    fn stop_polling(&mut self, peer: Rank) {
        self.index_of[peer.index()] = NO_RING;
        self.writers.retain(|&other| other != peer);
    }

    pub fn remove(&mut self, peer: Rank) {
        self.stop_polling(peer);
        self.rings.iter_mut().for_each(|ring| drop(ring.take_if(|it| it.peer == peer)));
    }

    /// Opens a ring for `peer`, if one is to be had, and says whether it had to be registered.
    fn open(&mut self, peer: Rank, port: &Port) -> Option<(RingAddress, bool)> {
        let find = |is_it: &dyn Fn(&Option<Ring>) -> bool| self.rings.iter().position(is_it);
        let own = find(&|ring| ring.as_ref().is_some_and(|it| it.peer == peer));
        let index = (own.or_else(|| find(&Option::is_none)))
            .or_else(|| find(&|ring| ring.as_ref().is_some_and(|it| it.state == State::Closed)))?;
        let (slot, start) =
            (&mut self.rings[index], self.memory.base().wrapping_add(index * RING_BYTES));
        if own.is_none() {
            *slot = None;
            let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
            // SAFETY: the ring lies in the mapping, and its last key is gone. A slot is read only
            // while its writer has no credit for it.
            let region = unsafe {
                start.write_bytes(0, RING_BYTES);
                Region::new(&port.found.device, start, RING_BYTES, access).ok()?
            };
            *slot = Some(Ring { peer, state: State::Closed, region });
        }
        let ring = slot.as_mut()?;
        ring.state = State::Open(None);
        self.index_of[peer.index()] = index as u8;
        self.writers.push(peer);
        let (address, key) =
            ((start.expose_provenance() as u64).into(), ring.region.remote_key.into());
        Some((RingAddress { address, key, reserved: 0.into() }, own.is_none()))
    }
}

impl Verbs {
    /// Notes a short packet that came by a send on this rail.
    #[inline(always)]
    pub(super) fn count_towards_ring(&mut self, peer: Rank, rail: usize) {
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        let (count, sleep) = &mut connection.inflow.streak;
        *count = if *sleep == self.sleeps { count.wrapping_add(1) } else { 1 };
        *sleep = self.sleeps;
        if count.is_multiple_of(BUSY_AFTER) && self.rings.of(peer).is_none() {
            self.offer_ring(peer, rail);
        }
    }

    #[cold]
    fn offer_ring(&mut self, peer: Rank, rail: usize) {
        let Some(rail) = self.peers[peer.index()].rail(rail) else { return };
        let is_safe = match self.options.ring {
            RingUse::Auto => {
                *rail.is_ordered.get_or_insert_with(|| rail.pair.places_writes_in_order())
            }
            forced => forced == RingUse::On,
        };
        if is_safe && let Some((ring, is_new)) = self.rings.open(peer, &self.ports[rail.port]) {
            self.chain.counters.registrations += u64::from(is_new);
            self.send_control(peer, Packet::OpenRing(ring));
        }
    }

    /// Acts on a packet without frames, all before which have been consumed.
    #[cold]
    pub(super) fn on_control(
        &mut self,
        peer: Rank,
        content: Option<Content>,
        body: &[u8],
    ) -> Result<(), &'static str> {
        let Some(connection) = &mut self.peers[peer.index()].connection else { return Ok(()) };
        let outflow = &mut connection.outflow;
        match (content, self.rings.of(peer)) {
            (Some(Content::OpenRing), _) if outflow.backlog() < MOST_WAITING => {
                let ring = RingAddress::read_from_bytes(body);
                outflow.ring = Some(ring.map_err(|_| "it offered a ring without an address")?);
            }
            (Some(Content::CloseRing), _) if outflow.ring.take().is_some() => {
                self.send_control(peer, Packet::Control(Content::RingClosed));
            }
            (Some(Content::RingClosed), Some(ring @ Ring { state: State::Closing(_), .. })) => {
                ring.state = State::Closed;
                self.rings.stop_polling(peer);
            }
            _ => return Err("it sent a packet that makes no sense"),
        }
        Ok(())
    }

    /// Starts to close all rings, or those that have carried nothing since the last such call.
    /// Returns the longest sleep that is safe.
    pub(super) fn close_rings(&mut self, now: Nanos, spares_busy: bool) -> Option<Nanos> {
        let mut nap = None;
        for index in 0..RINGS {
            let Some(Ring { peer, state, .. }) = &mut self.rings.rings[index] else { continue };
            let consumed =
                self.peers[peer.index()].connection.as_ref().map(|it| it.inflow.consumed);
            let since = match *state {
                State::Closed => continue,
                State::Closing(since) => since,
                State::Open(before) if spares_busy && before != consumed => {
                    *state = State::Open(consumed);
                    continue;
                }
                State::Open(_) => {
                    *state = State::Closing(now);
                    let peer = *peer;
                    self.send_control(peer, Packet::Control(Content::CloseRing));
                    now
                }
            };
            let safe = ((now - since) / 4).clamp(SHORTEST_NAP, LONGEST_NAP);
            nap = Some(safe.min(nap.unwrap_or(safe)));
        }
        nap
    }
}
