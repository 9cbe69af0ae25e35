//! Messages that wait for a receive.

use super::chains::Chains;
use super::list::{List, NONE, Slot};
use super::{Key, Pattern, Shape};

/// The queue of unexpected messages. Each shape of pattern has its own index.
#[derive(Debug)]
pub struct Unexpected<T> {
    list: List<T>,
    indexes: [Chains; 4],
    /// For each shape, this message and all before it are indexed.
    last_indexed: [Slot; 4],
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Default::default(), last_indexed: [NONE; 4] }
    }
}

impl<T: Copy> Unexpected<T> {
    /// Whether no message waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Adds a message.
    #[inline(always)]
    pub fn push(&mut self, key: Key, value: T) {
        self.list.push(key, value);
    }

    /// The message at `slot`.
    #[inline]
    pub fn get(&self, slot: Slot) -> (Key, T) {
        (self.list[slot].key, self.list[slot].value)
    }

    /// Changes the message at `slot`, which keeps its key and its place.
    pub fn set(&mut self, slot: Slot, value: T) {
        self.list.set(slot, value);
    }

    /// The oldest message of all.
    pub fn first(&self) -> Option<Slot> {
        self.list.after(NONE)
    }

    /// All messages, the newest first.
    pub fn newest_first(&self) -> impl Iterator<Item = Slot> {
        std::iter::successors(self.list.before(NONE), |&slot| self.list.before(slot))
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<Slot> {
        self.first_indexed(pattern)
            .or_else(|| self.index_until(pattern.shape, |key| pattern.accepts(key)))
    }

    /// The next message after `slot` whose key `is_wanted`. It passes over all before that one.
    pub fn find_after(&self, slot: Slot, is_wanted: impl Fn(Key) -> bool) -> Option<Slot> {
        let mut later = std::iter::successors(self.list.after(slot), |&slot| self.list.after(slot));
        later.find(|&slot| is_wanted(self.list[slot].key))
    }

    /// A message with exactly `key` whose value passes `test`.
    pub fn find_where(&mut self, key: Key, test: impl Fn(T) -> bool) -> Option<Slot> {
        self.index_until(Shape::EXACT, |_| false);
        self.indexes[Shape::EXACT.index()]
            .outside_in(key)
            .find(|&slot| self.list[slot].key == key && test(self.list[slot].value))
    }

    #[inline]
    fn first_indexed(&self, Pattern { key, shape }: Pattern) -> Option<Slot> {
        self.indexes[shape.index()].first(key, |slot| shape.project(self.list[slot].key))
    }

    /// Extends the index of `shape` up to the first message that `is_wanted`, and returns that.
    #[inline]
    fn index_until(&mut self, shape: Shape, is_wanted: impl Fn(Key) -> bool) -> Option<Slot> {
        let last_indexed = &mut self.last_indexed[shape.index()];
        loop {
            let slot = self.list.after(*last_indexed)?;
            if is_wanted(self.list[slot].key) {
                return Some(slot);
            }
            self.indexes[shape.index()].append(slot, |slot| shape.project(self.list[slot].key));
            *last_indexed = slot;
        }
    }

    /// Removes a message.
    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> (Key, T) {
        if self.last_indexed != [NONE; 4] {
            self.unindex(slot);
        }
        let message = self.list.remove(slot);
        if self.list.is_empty_and_oversized() {
            self.free_memory();
        }
        message
    }

    #[cold]
    fn free_memory(&mut self) {
        *self = Self::default();
    }

    fn unindex(&mut self, slot: Slot) {
        let node = &self.list[slot];
        for shape in Shape::ALL {
            if self.indexes[shape.index()].contains(slot) {
                self.indexes[shape.index()].unlink(slot, shape.project(node.key));
            }
            if self.last_indexed[shape.index()] == slot {
                self.last_indexed[shape.index()] = node.previous;
            }
        }
    }
}
