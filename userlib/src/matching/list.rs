//! A doubly linked list in one vector, with 32-bit links to keep a million entries small.

use super::Key;

/// An entry's place in its queue.
pub type Slot = u32;
pub const NONE: Slot = Slot::MAX;
/// A queue that held more than this frees its memory when it empties.
pub const MOST_KEPT: usize = 1 << 16;
/// Allocators map a block this large apart, and unmap it when it is freed.
const MAPPED_APART_BYTES: usize = 32 << 20;

/// Makes room for `len` elements. A long vector takes one leap, as untouched pages cost nothing
/// and doubling would leave each outgrown copy resident.
#[inline]
pub fn reserve_for<T>(vector: &mut Vec<T>, len: usize) {
    if len > vector.capacity() && len > MOST_KEPT {
        vector.reserve(len.max(MAPPED_APART_BYTES / size_of::<T>()) - vector.len());
    }
}

#[derive(Debug)]
pub struct Node<T> {
    pub key: Key,
    pub value: T,
    pub previous: Slot,
    next: Slot,
}

#[derive(Debug)]
pub struct List<T> {
    nodes: Vec<Node<T>>,
    first: Slot,
    last: Slot,
    free: Slot,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), first: NONE, last: NONE, free: NONE }
    }
}

impl<T: Copy> List<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first == NONE
    }

    #[inline]
    pub fn is_empty_and_oversized(&self) -> bool {
        self.is_empty() && self.nodes.len() > MOST_KEPT
    }

    /// The entry after `slot`, where [`NONE`] stands before the first.
    #[inline]
    pub fn after(&self, slot: Slot) -> Option<Slot> {
        let next = if slot == NONE { self.first } else { self[slot].next };
        (next != NONE).then_some(next)
    }

    /// The entry before `slot`, where [`NONE`] stands after the last.
    pub fn before(&self, slot: Slot) -> Option<Slot> {
        let previous = if slot == NONE { self.last } else { self[slot].previous };
        (previous != NONE).then_some(previous)
    }

    #[inline(always)]
    pub fn push(&mut self, key: Key, value: T) -> Slot {
        let node = Node { key, value, previous: self.last, next: NONE };
        let slot = match self.nodes.get_mut(self.free as usize) {
            Some(vacant) => std::mem::replace(&mut self.free, std::mem::replace(vacant, node).next),
            None => {
                let len = self.nodes.len() + 1;
                reserve_for(&mut self.nodes, len);
                self.nodes.push(node);
                self.nodes.len() as Slot - 1
            }
        };
        match self.nodes.get_mut(self.last as usize) {
            Some(last) => last.next = slot,
            None => self.first = slot,
        }
        self.last = slot;
        slot
    }

    pub fn set(&mut self, slot: Slot, value: T) {
        self.nodes[slot as usize].value = value;
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: Slot) -> (Key, T) {
        let Node { key, value, previous, next } = self[slot];
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => self.first = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => self.last = previous,
        }
        self.nodes[slot as usize].next = std::mem::replace(&mut self.free, slot);
        (key, value)
    }
}

impl<T> std::ops::Index<Slot> for List<T> {
    type Output = Node<T>;

    #[inline]
    fn index(&self, slot: Slot) -> &Node<T> {
        &self.nodes[slot as usize]
    }
}
