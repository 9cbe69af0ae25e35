//! This side's end of a ring shared with the kernel.

use crate::memory::Memory;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Release};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Where a ring's parts lie in its memory.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub producer: usize,
    pub consumer: usize,
    pub entries: usize,
    pub flags: usize,
    /// A power of two.
    pub capacity: u32,
}

/// Either end: a ring is used only through `push` and `publish`, or only through `pop` and `release`.
#[derive(Debug)]
pub struct Ring<M, T> {
    memory: M,
    layout: Layout,
    /// This end's position.
    ours: u32,
    /// The other end's, when last read.
    theirs: u32,
    entry: PhantomData<T>,
}

impl<M: Memory, T: FromBytes + IntoBytes + Immutable> Ring<M, T> {
    /// One end of a fresh ring.
    ///
    /// # Safety
    /// `memory` must hold the layout, and have no other end of the same kind.
    pub unsafe fn new(memory: M, layout: Layout) -> Self {
        Self { memory, layout, ours: 0, theirs: 0, entry: PhantomData }
    }

    /// For the producer: goes on where an earlier one, which pushed `count`, left off.
    pub fn after(self, count: u32) -> Self {
        Self { ours: count, ..self }
    }

    /// Whether the kernel has stopped looking at the ring, until a system call.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // The driver sets the flag and then looks at the ring once more; this is the mirror image.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        // SAFETY: a word of the layout.
        unsafe { self.memory.load(self.layout.flags, Acquire) & libc::XDP_RING_NEED_WAKEUP != 0 }
    }

    #[inline]
    fn take_slot(&mut self) -> usize {
        let index = self.ours & (self.layout.capacity - 1);
        self.ours = self.ours.wrapping_add(1);
        self.layout.entries + index as usize * size_of::<T>()
    }

    /// For the producer: entries that the other end has not consumed.
    #[inline]
    pub fn pending(&mut self) -> u32 {
        // SAFETY: a word of the layout. Pairs with the other end's `release`.
        self.theirs = unsafe { self.memory.load(self.layout.consumer, Acquire) };
        self.ours.wrapping_sub(self.theirs)
    }

    /// Adds an entry, unless the ring is full.
    #[inline]
    pub fn push(&mut self, entry: T) -> bool {
        let capacity = self.layout.capacity;
        if self.ours.wrapping_sub(self.theirs) >= capacity && self.pending() >= capacity {
            return false;
        }
        let slot = self.take_slot();
        // SAFETY: a slot of the layout, which the consumer has released.
        unsafe {
            self.memory.write(slot, size_of::<T>(), |room| room.copy_from_slice(entry.as_bytes()))
        };
        true
    }

    /// Shows the consumer what was pushed.
    #[inline]
    pub fn publish(&self) {
        // SAFETY: a word of the layout. Pairs with the other end's load in `is_ready`.
        unsafe { self.memory.store(self.layout.producer, self.ours, Release) }
    }

    /// For the consumer: whether there is an entry.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        if self.ours == self.theirs {
            // SAFETY: a word of the layout. Pairs with the other end's `publish`.
            self.theirs = unsafe { self.memory.load(self.layout.producer, Acquire) };
        }
        self.ours != self.theirs
    }

    /// Takes the next entry.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        if !self.is_ready() {
            return None;
        }
        let slot = self.take_slot();
        // SAFETY: a slot of the layout, which the producer has published.
        unsafe { self.memory.read(slot, size_of::<T>(), |bytes| T::read_from_bytes(bytes).ok()) }
    }

    /// Gives the popped entries' slots back to the producer.
    #[inline]
    pub fn release(&self) {
        // SAFETY: a word of the layout. Pairs with the other end's load in `pending`.
        unsafe { self.memory.store(self.layout.consumer, self.ours, Release) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::model::Model;

    #[test]
    fn loom_finds_no_race_when_slots_are_reused() {
        loom::model(|| {
            let layout = Layout { producer: 0, consumer: 4, entries: 8, flags: 0, capacity: 2 };
            let memory = Model::new(24, [0, 4]);
            // SAFETY: the memory holds the layout, and one end of each kind.
            let (mut producer, mut consumer): (Ring<_, u64>, Ring<_, u64>) =
                unsafe { (Ring::new(memory.clone(), layout), Ring::new(memory, layout)) };
            let writer = loom::thread::spawn(move || {
                for entry in 1..=3 {
                    while !producer.push(entry) {
                        loom::thread::yield_now();
                    }
                    producer.publish();
                }
            });
            let mut seen = Vec::new();
            while seen.len() < 3 {
                match consumer.pop() {
                    Some(entry) => {
                        seen.push(entry);
                        consumer.release();
                    }
                    None => loom::thread::yield_now(),
                }
            }
            assert_eq!(seen, [1, 2, 3]);
            writer.join().unwrap();
        });
    }
}
