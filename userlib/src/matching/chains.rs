//! A hash index over a list, in ten bytes an entry.
//!
//! Each bucket chains its entries in the list's order, so the first with a key is its oldest.

use super::Key;
use super::list::{MOST_KEPT, NONE, Slot, reserve_for};
use foldhash::fast::RandomState;
use std::hash::BuildHasher;

/// A place in a circular chain.
#[derive(Clone, Copy, Debug)]
struct Link {
    previous: Slot,
    next: Slot,
}

const UNLINKED: Link = Link { previous: NONE, next: NONE };

/// Keys stay in the list, behind `key_of`.
#[derive(Debug, Default)]
pub struct Chains {
    /// Each bucket's first slot. There are none, or a power of two.
    firsts: Vec<Slot>,
    links: Vec<Link>,
    len: usize,
    hasher: RandomState,
}

impl Chains {
    #[inline]
    pub fn contains(&self, slot: Slot) -> bool {
        self.links.get(slot as usize).is_some_and(|link| link.next != NONE)
    }

    #[inline]
    fn bucket(&self, key: Key) -> usize {
        self.hasher.hash_one(key) as usize & (self.firsts.len() - 1)
    }

    /// The first slot of the chain that holds `key`'s entries, among others.
    #[inline]
    fn chain_of(&self, key: Key) -> Option<Slot> {
        (self.len > 0).then(|| self.firsts[self.bucket(key)]).filter(|&first| first != NONE)
    }

    #[inline]
    pub fn first(&self, key: Key, key_of: impl Fn(Slot) -> Key) -> Option<Slot> {
        let first = self.chain_of(key)?;
        let next = |&slot: &Slot| Some(self.links[slot as usize].next).filter(|&it| it != first);
        let mut slot = first;
        while key_of(slot) != key {
            slot = next(&slot)?;
        }
        Some(slot)
    }

    /// The chain that holds `key`'s entries, from both ends inwards, as cancellations favour the ends.
    pub fn outside_in(&self, key: Key) -> impl Iterator<Item = Slot> {
        let ends = self.chain_of(key).map(|first| (first, self.links[first as usize].previous));
        let inward = |&(front, back): &(Slot, Slot)| {
            let next = self.links[front as usize].next;
            (front != back && next != back).then(|| (next, self.links[back as usize].previous))
        };
        std::iter::successors(ends, inward).flat_map(<[Slot; 2]>::from)
    }

    #[inline]
    pub fn append(&mut self, slot: Slot, key_of: impl Fn(Slot) -> Key) {
        if self.links.len() <= slot as usize {
            reserve_for(&mut self.links, slot as usize + 1);
            self.links.resize(slot as usize + 1, UNLINKED);
        }
        // A small table is sparse for speed, and a large one dense for memory.
        let buckets = self.firsts.len();
        if self.len >= if buckets < 2 * MOST_KEPT { buckets / 4 } else { buckets * 2 } {
            self.grow(&key_of);
        }
        self.len += 1;
        self.link(slot, key_of(slot));
    }

    #[inline]
    fn link(&mut self, slot: Slot, key: Key) {
        let bucket = self.bucket(key);
        self.links[slot as usize] = match self.firsts[bucket] {
            NONE => {
                self.firsts[bucket] = slot;
                Link { previous: slot, next: slot }
            }
            first => {
                let last = std::mem::replace(&mut self.links[first as usize].previous, slot);
                self.links[last as usize].next = slot;
                Link { previous: last, next: first }
            }
        };
    }

    /// Splits each bucket in two, in place.
    #[cold]
    fn grow(&mut self, key_of: &impl Fn(Slot) -> Key) {
        let before = self.firsts.len();
        reserve_for(&mut self.firsts, 2 * before);
        self.firsts.resize((2 * before).max(16), NONE);
        for bucket in 0..before {
            let first = std::mem::replace(&mut self.firsts[bucket], NONE);
            let mut slot = first;
            while slot != NONE {
                let next = self.links[slot as usize].next;
                self.link(slot, key_of(slot));
                slot = if next == first { NONE } else { next };
            }
        }
    }

    #[inline]
    pub fn unlink(&mut self, slot: Slot, key: Key) {
        let Link { previous, next } = self.links[slot as usize];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        self.links[slot as usize] = UNLINKED;
        self.len -= 1;
        let bucket = self.bucket(key);
        if self.firsts[bucket] == slot {
            self.firsts[bucket] = if next == slot { NONE } else { next };
        }
    }
}
