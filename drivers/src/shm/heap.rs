//! An endpoint's library buffers: the segments it made, and those that peers have shared.

use super::{Block, Segment};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use unisono_uapi::Rank;

const SMALLEST_BLOCK: usize = 64;
/// A size's first segment holds this much, and each further one doubles the number of blocks, so
/// descriptors grow with the logarithm of use.
const FIRST_SEGMENT_BYTES: usize = 4 << 20;
/// So that a few large buffers in turn share one list of freed blocks. Unused ones cost no memory.
const FEWEST_BLOCKS: usize = 4;
const MOST_BLOCKS: usize = 1 << 24;
/// Free blocks keep their pages up to this total, as fresh pages are slow to touch.
const IDLE_BYTES_KEPT: usize = 256 << 20;
/// Smaller blocks share pages, which are never given back.
const SMALLEST_RELEASED: usize = 4096;

/// A segment of this endpoint's making.
#[derive(Debug)]
struct Pool {
    segment: Arc<Segment>,
    /// For each block used so far, whether it is out.
    lent: Vec<bool>,
    /// Free blocks that still have their pages.
    warm: Vec<u32>,
    cold: Vec<u32>,
}

impl Pool {
    fn lend(&mut self, index: u32) -> Block {
        self.lent[index as usize] = true;
        Block::new(self.segment.clone(), index)
    }

    fn lend_cold(&mut self) -> Option<Block> {
        if self.cold.is_empty() && self.lent.len() < self.segment.blocks() as usize {
            self.cold.push(self.lent.len() as u32);
            self.lent.push(false);
        }
        self.cold.pop().map(|index| self.lend(index))
    }

    /// Collects freed blocks, and adds those that keep their pages to `idle_bytes`.
    fn reclaim(&mut self, idle_bytes: &mut usize) {
        let bytes = self.segment.block_bytes();
        self.segment.take_freed(|index| {
            if !self.lent.get_mut(index as usize).is_some_and(std::mem::take) {
                return false;
            }
            if *idle_bytes + bytes > IDLE_BYTES_KEPT && bytes >= SMALLEST_RELEASED {
                self.segment.release_pages(index);
                self.cold.push(index);
            } else {
                *idle_bytes += bytes;
                self.warm.push(index);
            }
            true
        });
    }
}

/// Lends blocks, and finds segments by id or by address.
#[derive(Debug, Default)]
pub struct Heap {
    /// Indexed by the logarithm of the block size.
    pools: Vec<Vec<Pool>>,
    idle_bytes: usize,
    by_id: HashMap<u64, Arc<Segment>>,
    by_address: BTreeMap<usize, Arc<Segment>>,
    /// For each segment of another's making, the peers that have passed it and so may name it.
    senders: HashMap<u64, HashSet<Rank>>,
}

impl Heap {
    /// A block of at least `len` bytes, with whatever it held last.
    pub fn alloc(&mut self, len: usize) -> io::Result<Block> {
        let bytes = len.max(SMALLEST_BLOCK).checked_next_power_of_two();
        let bytes = bytes.ok_or(io::ErrorKind::OutOfMemory)?;
        let class = bytes.trailing_zeros() as usize;
        if self.pools.len() <= class {
            self.pools.resize_with(class + 1, Vec::new);
        }
        for pool in &mut self.pools[class] {
            if pool.warm.is_empty() {
                pool.reclaim(&mut self.idle_bytes);
            }
            if let Some(index) = pool.warm.pop() {
                self.idle_bytes -= bytes;
                return Ok(pool.lend(index));
            }
        }
        if let Some(block) = self.pools[class].iter_mut().find_map(Pool::lend_cold) {
            return Ok(block);
        }
        let blocks = match self.pools[class].last() {
            Some(pool) => (pool.segment.blocks() as usize * 2).min(MOST_BLOCKS),
            None => FIRST_SEGMENT_BYTES.div_ceil(bytes).max(FEWEST_BLOCKS),
        };
        let segment = self.adopt(Segment::create(blocks as u32, bytes)?).clone();
        let pool = Pool { segment, lent: vec![false], warm: Vec::new(), cold: Vec::new() };
        Ok(self.pools[class].push_mut(pool).lend(0))
    }

    /// Prepares to collect blocks of `len` bytes, for a buffer that has come is often answered by
    /// one of its size.
    #[inline]
    pub fn expect(&self, len: usize) {
        let pools =
            self.pools.get(len.max(SMALLEST_BLOCK).next_power_of_two().trailing_zeros() as usize);
        pools.into_iter().flatten().for_each(|pool| pool.segment.claim_free_list());
    }

    /// Collects freed blocks of every size, giving back the pages past what the heap keeps.
    pub fn trim(&mut self) {
        self.pools.iter_mut().flatten().for_each(|pool| pool.reclaim(&mut self.idle_bytes));
    }

    /// Remembers a segment, unless it is known already.
    pub fn adopt(&mut self, segment: Segment) -> &Arc<Segment> {
        let sender = segment.sender;
        let known = self.by_id.entry(segment.id()).or_insert_with(|| {
            let segment = Arc::new(segment);
            self.by_address.insert(segment.address(), segment.clone());
            segment
        });
        if known.sender.is_some() {
            self.senders.entry(known.id()).or_default().extend(sender);
        }
        known
    }

    /// Lets go of the segments that only `peer` could name. Their blocks stay valid.
    pub fn forget(&mut self, peer: Rank) {
        let unused =
            self.senders.extract_if(|_, senders| senders.remove(&peer) && senders.is_empty());
        for segment in unused.filter_map(|(id, _)| self.by_id.remove(&id)) {
            self.by_address.remove(&segment.address());
        }
    }

    /// The segment called `id`.
    #[inline]
    pub fn segment(&self, id: u64) -> Option<&Arc<Segment>> {
        self.by_id.get(&id)
    }

    /// The segment that holds `len` bytes at `address`, and their offset in it.
    pub fn locate(&self, address: usize, len: usize) -> Option<(&Arc<Segment>, u64)> {
        let (base, segment) = self.by_address.range(..=address).next_back()?;
        let offset = (address - base) as u64;
        segment.bytes_at(offset, len).map(|_| (segment, offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_blocks_never_overlap_and_freed_ones_are_reused() {
        let mut heap = Heap::default();
        let mut rng = fastrand::Rng::with_seed(2);
        let mut live: Vec<(Block, usize)> = Vec::new();
        for _ in 0..20_000 {
            if live.len() < 64 {
                let len = 1 << rng.u32(0..22);
                let block = heap.alloc(len).unwrap();
                let start = block.start().addr();
                assert!(heap.locate(start, len).is_some());
                for (other, other_len) in &live {
                    let other = other.start().addr();
                    assert!(start + len <= other || other + other_len <= start);
                }
                live.push((block, len));
            } else {
                live.swap_remove(rng.usize(..live.len()));
            }
        }
        assert!(heap.by_id.len() < 32, "{} segments", heap.by_id.len());
    }

    #[test]
    fn a_block_freed_twice_by_a_faulty_peer_is_lent_once() {
        let mut heap = Heap::default();
        let block = heap.alloc(64).unwrap();
        drop(Block::take_over(block.segment(), block.offset(), 64).unwrap());
        drop(block);
        let (first, second) = (heap.alloc(64).unwrap(), heap.alloc(64).unwrap());
        assert_ne!(first.start(), second.start());
    }

    #[test]
    fn a_segment_goes_with_the_last_peer_that_passed_it_and_its_last_block() {
        let (mut maker, mut heap) = (Heap::default(), Heap::default());
        let (theirs, ours) = (maker.alloc(64).unwrap(), heap.alloc(64).unwrap());
        for (segment, sender) in [(theirs.segment(), 1), (theirs.segment(), 2), (ours.segment(), 1)]
        {
            let file = segment.file().try_clone_to_owned().unwrap();
            heap.adopt(
                Segment::adopt(Rank(sender), segment.id(), segment.blocks(), 64, file).unwrap(),
            );
        }
        heap.forget(Rank(1));
        let mapped = Arc::downgrade(heap.segment(theirs.segment().id()).unwrap());
        let held = Block::take_over(&mapped.upgrade().unwrap(), theirs.offset(), 64);
        heap.forget(Rank(2));
        assert_eq!(mapped.strong_count(), 1);
        drop(held);
        assert!(mapped.upgrade().is_none() && heap.segment(ours.segment().id()).is_some());
    }

    #[test]
    fn only_whole_blocks_can_be_taken_over() {
        let block = Heap::default().alloc(128).unwrap();
        let offset = block.offset();
        for (offset, len) in [(0, 1), (offset + 64, 1), (offset, 129), (u64::MAX - 127, 1)] {
            assert!(Block::take_over(block.segment(), offset, len).is_none());
        }
    }

    #[test]
    fn idle_pages_past_the_limit_go_back_to_the_system() {
        let mut heap = Heap::default();
        let block = heap.alloc(IDLE_BYTES_KEPT * 2).unwrap();
        let segment = block.segment().clone();
        // SAFETY: the block is ours, and larger than this.
        unsafe { block.start().write_bytes(1, 8 << 20) };
        let resident = || rustix::fs::fstat(segment.file()).unwrap().st_blocks * 512;
        assert!(resident() >= 8 << 20);
        drop(block);
        heap.trim();
        assert!(resident() <= 2 << 20);
    }
}
