//! Reading a payload straight from a sender on this host, where that is the faster way.

use super::Engine;
use super::op::{OpId, Outcome};
use super::outbound::HURRIED_PIECE;
use crate::settings::Bulk;
use unisono_drivers::memory::should_scrub;
use unisono_drivers::{Nanos, Transport};
use unisono_uapi::frame::{Kind, Location};

/// The most that is read before other peers get a turn.
const PIECE_BYTES: usize = 512 << 10;
/// Each way is tried this often for a size before either is trusted.
const TRIALS: u32 = 3;
/// After that, one transfer in this many takes the slower way, in case it no longer is.
const RETRY_EVERY: u32 = 512;

/// A matched message whose sender said where it lies.
#[derive(Debug)]
pub struct Pull {
    pub id: OpId,
    pub handle: u32,
    pub location: Location,
    pub took: Nanos,
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    transfers: u32,
    /// Nanoseconds for a mebibyte by copy and by attach, or 0 if not known.
    cost: [u64; 2],
}

fn cost_of(len: usize, took: Nanos) -> u64 {
    (((u128::from(took) << 20) / len as u128) as u64).max(1)
}

/// Times both ways for each power of two, and picks the faster.
#[derive(Debug)]
pub struct Chooser {
    forced: Option<Bulk>,
    records: Vec<Record>,
    /// The latest granted transfer. One that began earlier shared the ring with it.
    pub timing: Option<Timing>,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub id: OpId,
    len: usize,
    began: Nanos,
    has_ended: bool,
}

impl Chooser {
    pub fn new(forced: Option<Bulk>) -> Self {
        Self { forced, records: vec![Record::default(); usize::BITS as usize], timing: None }
    }

    /// Notes that a granted transfer is whole. The clock is read at the next [`Engine::pull`].
    pub fn note_end(&mut self, id: OpId) {
        self.timing.iter_mut().for_each(|timing| timing.has_ended |= timing.id == id);
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.timing.is_some_and(|timing| timing.has_ended)
    }

    /// Whether RDMA may reach the program's buffers.
    pub fn may_show(&self) -> bool {
        self.forced != Some(Bulk::Copy)
    }

    /// A sender's memory cannot be scrubbed. Where that matters, attach slows the sender's next
    /// writes to it, which no timing here would show.
    fn prefers_copy(&mut self, len: usize) -> bool {
        self.forced.is_none() && should_scrub() || self.choose(len) == Bulk::Copy
    }

    fn choose(&mut self, len: usize) -> Bulk {
        let record = &mut self.records[len.ilog2() as usize];
        let turn = record.transfers;
        record.transfers = turn.checked_add(1).unwrap_or(2 * TRIALS);
        let [copy, attach] = record.cost;
        let is_attach = match turn {
            _ if turn < 2 * TRIALS => turn >= TRIALS && (attach == 0 || attach < copy * 3 / 2),
            _ => (attach != 0 && attach < copy) != turn.is_multiple_of(RETRY_EVERY),
        };
        self.forced.unwrap_or(if is_attach { Bulk::Attach } else { Bulk::Copy })
    }

    /// Whether the first `piece` of a long transfer shows attach to be far the slower way. Starting
    /// over then costs less than finishing the trial.
    fn gives_up_on_attach(&mut self, len: usize, piece: usize, took: Nanos) -> bool {
        let whole = took.saturating_mul(len.div_ceil(piece) as u64);
        let [copy, _] = self.records[len.ilog2() as usize].cost;
        let is_slow = self.forced.is_none() && copy != 0 && cost_of(len, whole) > copy * 3 / 2;
        if is_slow {
            self.record(Bulk::Attach, len, whole);
        }
        is_slow
    }

    /// Noise only ever adds time, so a lower figure is taken at once and a higher one slowly.
    fn record(&mut self, way: Bulk, len: usize, took: Nanos) {
        let sample = cost_of(len, took);
        let cost = &mut self.records[len.ilog2() as usize].cost[way as usize];
        *cost = if *cost == 0 { sample } else { sample.min(*cost + *cost / 16) };
    }
}

impl<T: Transport> Engine<T> {
    /// Works on the oldest pull, if it `may_read`. Returns whether it did.
    #[inline]
    pub(super) fn pull(&mut self, may_read: bool) -> bool {
        if let Some(Timing { len, began, .. }) =
            self.core.chooser.timing.take_if(|timing| timing.has_ended)
        {
            self.core.chooser.record(Bulk::Copy, len, self.transport.now().saturating_sub(began));
        }
        let next = self
            .core
            .pulls
            .pop_front_if(|pull| may_read || self.core.ops[pull.id as usize].moved == 0);
        next.map(|pull| self.pull_piece(pull)).is_some()
    }

    fn pull_piece(&mut self, mut pull: Pull) {
        let core = &mut self.core;
        let op = &mut core.ops[pull.id as usize];
        let (rank, len) = (op.key.peer, op.len);
        let is_hurried = op.moved > 0 && core.hurried_pieces > 0;
        core.hurried_pieces -= u32::from(is_hurried);
        let piece = (len - op.moved).min(if is_hurried { HURRIED_PIECE } else { PIECE_BYTES });
        let offset = pull.location.offset.get().wrapping_add(op.moved as u64);
        if !op.is_direct() {
            return core.grant(pull.id, pull.handle);
        }
        if !self.transport.shares_memory(rank) {
            return self.fetch(pull);
        }
        // SAFETY: `start_receive`'s contract; the region holds `len` bytes.
        let into = unsafe { op.region.get_mut(op.moved, piece) };
        let is_attach = pull.location.segment.get() == 0;
        if is_attach {
            let began = self.transport.now();
            let peer = &mut core.peers[rank.index()];
            if op.moved == 0 && (peer.is_attach_denied || core.chooser.prefers_copy(len)) {
                core.grant(pull.id, pull.handle);
                core.chooser.timing = Some(Timing { id: pull.id, len, began, has_ended: false });
                return;
            }
            if self.transport.read(rank, offset, into).is_err() {
                peer.is_attach_denied = true;
                return core.grant(pull.id, pull.handle);
            }
            pull.took += self.transport.now() - began;
            if op.moved == 0
                && piece < len
                && core.chooser.gives_up_on_attach(len, piece, pull.took)
            {
                return core.grant(pull.id, pull.handle);
            }
        } else {
            let segment = core.heap.segment(pull.location.segment.get());
            let Some(from) = segment.and_then(|segment| segment.bytes_at(offset, piece)) else {
                return core.broken(rank, "it offered memory that it has not shared");
            };
            // SAFETY: `bytes_at` checked the range. A faulty peer could name our own buffer, so
            // the ranges may overlap.
            unsafe { std::ptr::copy(from, into.as_mut_ptr(), piece) };
        }
        op.moved += piece;
        if op.moved < len {
            return core.pulls.push_front(pull);
        }
        if !self.transport.stands_by(rank) {
            // It left while we read, and may have reused the memory.
            return core.finish(pull.id, Outcome::PeerGone);
        }
        if is_attach {
            core.chooser.record(Bulk::Attach, len, pull.took);
        }
        core.answer(rank, Kind::Received, pull.handle, 0);
        core.finish(pull.id, Outcome::Success);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share_of_attach(chooser: &mut Chooser, copy: Nanos, attach: Nanos) -> usize {
        let transfer = |_: &u32| {
            let way = chooser.choose(1 << 20);
            chooser.record(way, 1 << 20, if way == Bulk::Copy { copy } else { attach });
            way == Bulk::Attach
        };
        (0..10_000).filter(transfer).count() / 100
    }

    #[test]
    fn the_faster_way_is_taken_and_a_change_is_noticed() {
        let mut chooser = Chooser::new(None);
        assert_eq!(share_of_attach(&mut chooser, 40_000, 90_000), 0);
        assert!(share_of_attach(&mut chooser, 40_000, 20_000) >= 94);
        assert_eq!(share_of_attach(&mut chooser, 40_000, 90_000), 0);
    }
}
