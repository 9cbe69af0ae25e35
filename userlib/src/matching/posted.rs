//! Receives that wait for a message.

use super::chains::Chains;
use super::list::{List, NONE, Slot};
use super::{Key, Pattern, Shape};

#[derive(Clone, Copy, Debug)]
struct Receive {
    id: u32,
    shape: Shape,
    order: u64,
}

/// The queue of posted receives. Each indexed one is in the index of its own shape.
#[derive(Debug)]
pub struct Posted {
    list: List<Receive>,
    indexes: [Chains; 4],
    /// This receive and all before it are indexed.
    last_indexed: Slot,
    posts: u64,
}

impl Default for Posted {
    fn default() -> Self {
        Self { list: List::default(), indexes: Default::default(), last_indexed: NONE, posts: 0 }
    }
}

impl Posted {
    /// Whether no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Posts the receive called `id`.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, id: u32) -> Slot {
        self.posts += 1;
        self.list.push(pattern.key, Receive { id, shape: pattern.shape, order: self.posts })
    }

    /// The pattern at `slot`.
    #[inline]
    pub fn pattern(&self, slot: Slot) -> Pattern {
        Pattern { key: self.list[slot].key, shape: self.list[slot].value.shape }
    }

    /// The oldest receive that accepts `key`.
    #[inline(always)]
    pub fn find(&mut self, key: Key) -> Option<Slot> {
        let first = self.list.after(NONE)?;
        if self.pattern(first).accepts(key) { Some(first) } else { self.search(key) }
    }

    #[inline(never)]
    fn search(&mut self, key: Key) -> Option<Slot> {
        let key_of = |slot| self.list[slot].key;
        if self.last_indexed != NONE {
            let first_of =
                |shape: Shape| self.indexes[shape.index()].first(shape.project(key), key_of);
            let oldest = Shape::ALL
                .into_iter()
                .filter_map(first_of)
                .min_by_key(|&slot| self.list[slot].value.order);
            if oldest.is_some() {
                return oldest;
            }
        }
        loop {
            let slot = self.list.after(self.last_indexed)?;
            let pattern = self.pattern(slot);
            if pattern.accepts(key) {
                return Some(slot);
            }
            self.indexes[pattern.shape.index()].append(slot, key_of);
            self.last_indexed = slot;
        }
    }

    /// Removes a receive, and returns its id.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> u32 {
        if self.last_indexed != NONE {
            self.unindex(slot);
        }
        let (_, receive) = self.list.remove(slot);
        if self.list.is_empty_and_oversized() {
            self.free_memory();
        }
        receive.id
    }

    #[inline(never)]
    fn unindex(&mut self, slot: Slot) {
        let node = &self.list[slot];
        let index = &mut self.indexes[node.value.shape.index()];
        if index.contains(slot) {
            index.unlink(slot, node.key);
        }
        if self.last_indexed == slot {
            self.last_indexed = node.previous;
        }
    }

    #[cold]
    fn free_memory(&mut self) {
        *self = Self::default();
    }
}
