//! The parcels exchanged with one peer, over however many connections there are.
//!
//! A parcel is kept until the peer acknowledges it, so that any connection may die.

use super::door::Redial;
use super::socket::{self, Watcher};
use super::wire::{Cut, Wire};
use crate::Nanos;
use crate::burst::Burst;
use crate::net::Standing;
use crate::pool::{Filled, Pool};
use crate::reliable::inflow::{Arrival, Inflow};
use crate::seal::{Identity, Party, Purpose, Seal};
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use unisono_uapi::Rank;
use unisono_uapi::packet::{HEADER_BYTES, RECORD_PREFIX, TAG_BYTES, record_bytes};
use unisono_uapi::stream::{ACK_NOW, Header, WINDOW};
use zerocopy::IntoBytes;

/// Frames are joined up to this size. A parcel this long leaves without waiting for a flush.
pub const LONG_PARCEL: usize = 16 << 10;
/// An acknowledgement is asked for this often, which keeps the buffers in use few and warm.
const ACK_EVERY_BYTES: usize = 1 << 20;
/// TCP repairs losses itself, so an acknowledgement only frees memory, and can wait for a ride.
const ACK_DELAY: Nanos = 1_000_000;
/// With no acknowledgement for this long, the connection in doubt gives way to the others.
const STALL: Nanos = 300_000_000;
/// A connection that looks slower is given a parcel this often, in case it no longer is.
const RETRY_WIRE: Nanos = 100_000_000;
const LONGEST_PAUSE: Nanos = 250_000_000;
/// The pause for a way that fails while another works.
const LONGEST_SPARE_PAUSE: Nanos = 5_000_000_000;
/// The most connections with one peer.
const MOST_WIRES: usize = 32;

#[derive(Debug)]
struct Parcel {
    /// Without bytes if it went straight to the socket.
    filled: Filled,
    flags: u8,
    is_sealed: bool,
    /// The connection that has taken it.
    carrier: Option<RawFd>,
}

#[derive(Debug)]
pub struct Flow {
    peer: Rank,
    pub wires: Vec<Wire>,
    /// The connection that last brought a parcel, which is the one to answer on.
    latest: RawFd,
    pub redial: Redial,
    /// Whether this side has wanted a connection, and so keeps one up on each way.
    pub is_caller: bool,
    ways: usize,
    /// Neither side has a second way, so neither gives a connection up for a stall.
    has_one_way: bool,
    /// A parcel that was not kept may have been lost.
    pub is_broken: bool,
    pub burst: Burst,
    /// Whether it is on the lane's list of flows to service.
    pub is_listed: bool,
    /// Every unacknowledged parcel, from segment `first` on.
    parcels: VecDeque<Parcel>,
    first: u32,
    /// The parcels before this one all have a carrier.
    carried: usize,
    bytes_since_ack_request: usize,
    /// When the oldest parcel is given up on, once the clock has been read for it.
    stall_at: Option<Nanos>,
    next_number: u64,
    newest_heard: u64,
    parcels_heard: u64,
    pub retransmits: u64,
    inflow: Inflow,
    closer: Seal,
    opener: Seal,
}

/// Writes the header of `bytes`, which ends with room for the trailer, and seals it.
#[inline]
fn seal(closer: &Seal, header: Header, bytes: &mut [u8]) {
    bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
    closer.close(header.number.get(), bytes);
}

impl Flow {
    pub fn new(identity: &Identity, peer: Party, ways: usize, has_one_way: bool) -> Self {
        Self {
            peer: peer.rank,
            wires: Vec::new(),
            latest: -1,
            redial: Redial::new(ways),
            is_caller: false,
            ways,
            has_one_way,
            is_broken: false,
            burst: Burst::default(),
            is_listed: false,
            parcels: VecDeque::new(),
            first: 0,
            carried: 0,
            bytes_since_ack_request: 0,
            stall_at: None,
            next_number: 0,
            newest_heard: 0,
            parcels_heard: 0,
            retransmits: 0,
            inflow: Inflow::default(),
            closer: identity.seal_to(peer, Purpose::Parcel),
            opener: identity.seal_from(peer, Purpose::Parcel),
        }
    }

    #[inline]
    pub fn unacknowledged(&self) -> usize {
        self.parcels.len()
    }

    pub fn standing(&self) -> Standing {
        Standing { heard: self.parcels_heard, owed: self.parcels.front().map(|_| self.first) }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.carried < self.parcels.len()
    }

    /// The segment that the next parcel will be, if all before `mark` are acknowledged.
    pub fn mark_after(&self, mark: u32) -> Option<u32> {
        let is_reached =
            mark.wrapping_sub(self.first).wrapping_sub(1) as usize >= self.parcels.len();
        is_reached.then(|| self.first.wrapping_add(self.parcels.len() as u32))
    }

    /// Has `fill` write a frame into a parcel, and returns that parcel's length, unless the window is full.
    #[inline]
    pub fn append(
        &mut self,
        pool: &mut Pool,
        flags: u8,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<usize> {
        let is_full = self.parcels.len() == WINDOW;
        match self.parcels.back_mut() {
            Some(last)
                if !last.is_sealed
                    && last.flags == flags
                    && last.filled.len + record_bytes(len) <= 2 * LONG_PARCEL =>
            {
                last.filled.append_record(len, fill);
            }
            _ if is_full => return None,
            _ => {
                let mut filled = Filled { bytes: pool.take(), len: HEADER_BYTES };
                filled.append_record(len, fill);
                self.parcels.push_back(Parcel { filled, flags, is_sealed: false, carrier: None });
            }
        }
        self.parcels.back().map(|last| last.filled.len)
    }

    /// Makes a parcel of one long frame, reading `tail` only once, unless the window is full.
    ///
    /// Unsealed and with no other way to send it again by, `tail` goes straight to the socket.
    pub fn append_long(
        &mut self,
        pool: &mut Pool,
        head: usize,
        fill: impl FnOnce(&mut [u8]),
        tail: &[u8],
        watcher: &Watcher,
    ) -> Option<()> {
        let is_direct =
            self.has_one_way && self.closer.trailer_bytes() == 0 && !self.wires.is_empty();
        let direct = if is_direct { Some(self.pick(0)?) } else { None };
        (self.parcels.len() < WINDOW).then_some(())?;
        let (len, tail_at) = (head + tail.len(), HEADER_BYTES + RECORD_PREFIX + head);
        let mut filled = Filled { bytes: pool.take(), len: HEADER_BYTES };
        filled.append_record(len, |frame| fill(&mut frame[..head]));
        let header = self.header(0, Some(self.parcels.len()), filled.len);
        filled.bytes[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        let Some(index) = direct else {
            filled.len += self.closer.trailer_bytes();
            self.closer.close_around(
                header.number.get(),
                &mut filled.bytes[..filled.len],
                tail_at,
                tail,
            );
            self.parcels.push_back(Parcel { filled, flags: 0, is_sealed: true, carrier: None });
            return Some(());
        };
        let parts =
            [&filled.bytes[..tail_at], tail, &filled.bytes[tail_at + tail.len()..filled.len]];
        let written = self.wires[index].write(self.peer, parts, watcher);
        pool.give(std::mem::take(&mut filled.bytes));
        let carrier = Some(self.wires[index].socket.as_raw_fd());
        self.parcels.push_back(Parcel { filled, flags: 0, is_sealed: true, carrier });
        written.unwrap_or_else(|Cut| self.cut(index, watcher));
        Some(())
    }

    /// The header of the parcel at `index`, or of a bare acknowledgement, `len` bytes with its body.
    #[inline]
    fn header(&mut self, mut flags: u8, index: Option<usize>, len: usize) -> Header {
        self.bytes_since_ack_request += len;
        if index.is_some() && self.bytes_since_ack_request >= ACK_EVERY_BYTES {
            (flags, self.bytes_since_ack_request) = (flags | ACK_NOW, 0);
        }
        self.next_number += 1;
        Header {
            flags,
            reserved: Default::default(),
            len: ((len - HEADER_BYTES) as u32).into(),
            number: self.next_number.into(),
            segment: self.first.wrapping_add(index.unwrap_or(0) as u32).into(),
            ack: self.inflow.take_ack().0.into(),
        }
    }

    /// The connection on which `len` bytes would arrive first, unless it has no room.
    #[inline]
    fn pick(&mut self, len: usize) -> Option<usize> {
        let index = if self.wires.len() < 2 {
            0
        } else if len < LONG_PARCEL || self.has_one_way {
            self.index_of(self.latest).unwrap_or(0)
        } else {
            let now = crate::now();
            let delay = |wire: &Wire| match now - wire.tried_at > RETRY_WIRE && !wire.is_blocked() {
                true => 0,
                false => socket::delay(&wire.socket, len),
            };
            let (index, wire) =
                self.wires.iter_mut().enumerate().min_by_key(|(_, wire)| delay(wire))?;
            wire.tried_at = now;
            index
        };
        self.wires.get(index).is_some_and(|wire| !wire.is_blocked()).then_some(index)
    }

    #[inline]
    pub fn index_of(&self, fd: RawFd) -> Option<usize> {
        self.wires.iter().position(|wire| wire.socket.as_raw_fd() == fd)
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        self.wires.iter().map(|wire| wire.socket.as_raw_fd()).collect()
    }

    /// Whether `fd` is the only connection, and has nothing to write.
    pub fn has_only(&self, fd: RawFd) -> bool {
        matches!(&self.wires[..], [only] if only.socket.as_raw_fd() == fd && !only.is_blocked())
    }

    /// The connection on which acknowledgements are likeliest to come.
    pub fn latest_wire(&self) -> RawFd {
        self.wires[self.index_of(self.latest).unwrap_or(0)].socket.as_raw_fd()
    }

    /// Whether the ways without a connection are worth calling.
    pub fn wants_wires(&self) -> bool {
        !self.parcels.is_empty() && (self.is_caller || self.wires.len() < self.ways)
    }

    /// Tries to unblock a connection. Returns whether that changed anything.
    pub fn resume(&mut self, fd: RawFd, watcher: &Watcher) -> bool {
        let blocked = self.index_of(fd).filter(|&index| self.wires[index].is_blocked());
        if let Some(index) = blocked
            && self.wires[index].resume(self.peer, watcher).is_err()
        {
            self.cut(index, watcher);
        }
        blocked.is_some()
    }

    /// Hands parcels to the connections while they have room.
    #[inline]
    pub fn send_parcels(&mut self, watcher: &Watcher) {
        while let Some(parcel) = self.parcels.get(self.carried) {
            if parcel.carrier.is_some() {
                self.carried += 1;
                continue;
            }
            let (flags, len, is_sealed) = (parcel.flags, parcel.filled.len, parcel.is_sealed);
            let Some(index) = self.pick(len) else { break };
            let header = (!is_sealed).then(|| self.header(flags, Some(self.carried), len));
            let (parcel, wire) = (&mut self.parcels[self.carried], &mut self.wires[index]);
            if let Some(header) = header {
                (parcel.filled.len, parcel.is_sealed) = (len + self.closer.trailer_bytes(), true);
                seal(&self.closer, header, &mut parcel.filled.bytes[..parcel.filled.len]);
            }
            parcel.carrier = Some(wire.socket.as_raw_fd());
            if wire.write(self.peer, [&parcel.filled.bytes[..parcel.filled.len]], watcher).is_err()
            {
                self.cut(index, watcher);
            }
        }
    }

    /// Whether the sender should look for acknowledgements now.
    #[inline]
    pub fn is_filling(&self) -> bool {
        let bytes = self.parcels.len() * self.parcels.back().map_or(0, |last| last.filled.len);
        self.parcels.len() > 3 * WINDOW / 8 || bytes > 3 * ACK_EVERY_BYTES / 2
    }

    fn send_ack(&mut self, watcher: &Watcher) -> bool {
        let Some(index) = self.pick(0) else { return false };
        let mut room = [0; HEADER_BYTES + TAG_BYTES];
        let bytes = &mut room[..HEADER_BYTES + self.closer.trailer_bytes()];
        let header = self.header(0, None, HEADER_BYTES);
        seal(&self.closer, header, bytes);
        if self.wires[index].write(self.peer, [bytes], watcher).is_err() {
            self.cut(index, watcher);
        }
        true
    }

    pub fn add_wire(&mut self, wire: Wire, watcher: &Watcher) {
        if self.wires.len() == MOST_WIRES {
            self.cut(0, watcher);
        }
        self.wires.push(wire);
    }

    pub fn on_failed_call(&mut self, way: usize) {
        self.redial
            .release(way, if self.wires.is_empty() { LONGEST_PAUSE } else { LONGEST_SPARE_PAUSE });
    }

    /// Gives a connection up. Its parcels, and the acknowledgement it may have held, go again.
    #[cold]
    pub fn cut(&mut self, index: usize, watcher: &Watcher) {
        let wire = self.wires.remove(index);
        watcher.close(&wire.socket);
        for parcel in
            self.parcels.iter_mut().filter(|it| it.carrier == Some(wire.socket.as_raw_fd()))
        {
            let is_kept = !parcel.filled.bytes.is_empty();
            parcel.carrier = (!is_kept).then_some(-1);
            self.retransmits += u64::from(is_kept);
            self.is_broken |= !is_kept;
        }
        (self.carried, self.stall_at) = (0, None);
        if self.parcels_heard > 0 {
            self.inflow.demand_ack();
        }
        wire.way.into_iter().for_each(|way| self.on_failed_call(way));
    }

    /// Reads a connection once, and shows `deliver` each body whose turn has come.
    /// Returns whether there was a parcel.
    #[inline]
    pub fn receive(
        &mut self,
        index: usize,
        pool: &mut Pool,
        mut deliver: impl FnMut(Filled, &mut Pool),
    ) -> Result<bool, Cut> {
        let (mut has_come, mut bodies) = (false, 0);
        while !has_come || self.wires[index].has_surplus() {
            let wire = &mut self.wires[index];
            let Some((header, mut parcel)) =
                wire.read(pool, self.opener.trailer_bytes(), !has_come)?
            else {
                break;
            };
            (has_come, self.latest) = (true, wire.socket.as_raw_fd());
            let number = header.number.get();
            let body = self.opener.open(number, &mut parcel.bytes[..parcel.len]).ok_or(Cut)?;
            bodies += usize::from(body > 0);
            // Segment numbers wrap, so a replay from long ago could pass for new. And each body
            // takes a buffer, so a peer that ignores the window could take any amount of memory.
            if number < self.newest_heard.saturating_sub(1 << 30) || bodies > 2 * WINDOW {
                return Err(Cut);
            }
            self.newest_heard = self.newest_heard.max(number);
            self.parcels_heard += 1;
            self.on_ack(pool, header.ack.get());
            parcel.len = HEADER_BYTES + body;
            let arrival = match body {
                0 => Arrival::Useless(parcel),
                _ => self.inflow.on_segment(
                    header.segment.get(),
                    parcel,
                    header.flags & ACK_NOW != 0,
                ),
            };
            match arrival {
                Arrival::InOrder(parcel) => deliver(parcel, pool),
                Arrival::Early => {}
                Arrival::Useless(parcel) => pool.give(parcel.bytes),
            }
            while let Some(parcel) = self.inflow.next_in_order() {
                deliver(parcel, pool);
            }
        }
        Ok(has_come)
    }

    /// Takes in an acknowledgement. One that is stale, or for parcels never sent, is ignored.
    #[inline]
    fn on_ack(&mut self, pool: &mut Pool, ack: u32) {
        let count = ack.wrapping_sub(self.first) as usize;
        if self.parcels.get(count.wrapping_sub(1)).is_some_and(|newest| newest.is_sealed) {
            self.parcels
                .drain(..count)
                .map(|parcel| parcel.filled.bytes)
                .filter(|bytes| !bytes.is_empty())
                .for_each(|bytes| pool.give(bytes));
            (self.first, self.carried, self.stall_at) =
                (ack, self.carried.saturating_sub(count), None);
        }
    }

    #[inline]
    pub fn is_ack_urgent(&self) -> bool {
        self.inflow.is_ack_urgent()
    }

    /// Sends what there is room for and acknowledgements due by `ack_by`, and gives up a stalled
    /// connection. Returns when it next needs to be called.
    pub fn service(&mut self, now: Nanos, ack_by: Nanos, watcher: &Watcher) -> Nanos {
        let in_doubt = self
            .parcels
            .front()
            .and_then(|oldest| oldest.carrier)
            .filter(|_| self.wires.len() > 1 && !self.has_one_way);
        self.stall_at = in_doubt.map(|_| self.stall_at.unwrap_or(now + STALL));
        if self.stall_at.is_some_and(|due| due <= now)
            && let Some(index) = in_doubt.and_then(|fd| self.index_of(fd))
        {
            self.cut(index, watcher);
            self.stall_at = Some(now + STALL);
        }
        if !self.burst.is_holding {
            self.send_parcels(watcher);
        }
        self.burst.note_sent(now);
        // One that finds no room leaves when a connection has some.
        let is_stuck =
            self.inflow.ack_deadline(now, ACK_DELAY) <= ack_by && !self.send_ack(watcher);
        let ack_at = if is_stuck { Nanos::MAX } else { self.inflow.ack_deadline(now, ACK_DELAY) };
        ack_at.min(self.stall_at.unwrap_or(Nanos::MAX))
    }
}
