//! Tables of the objects that a program holds handles to.
//!
//! A handle is an index, a generation and a kind, in 31 bits so that it also fits an `int`. The
//! predefined handles are small numbers, and so are their own indices. A lookup compares all the
//! bits, which catches any garbage, and a freed handle until its slot's sixteenth reuse.

use crate::abi::Handle;
use crate::error::{Failure, Result};
use std::marker::PhantomData;

const INDEX_BITS: usize = 23;
const INDEX_MASK: usize = (1 << INDEX_BITS) - 1;
const GENERATION_MASK: usize = 0xf << INDEX_BITS;
const KIND_SHIFT: usize = INDEX_BITS + 4;

struct Slot<T> {
    handle: usize,
    object: Option<T>,
}

pub struct Table<H, T> {
    slots: Vec<Slot<T>>,
    vacant: Vec<u32>,
    kind: PhantomData<H>,
}

#[cold]
#[inline(never)]
fn bad_handle<H: Handle>(handle: H) -> Failure {
    let (noun, bits) = (H::NOUN, handle.bits());
    match handle == H::NULL {
        true => Failure::new(H::CLASS, format_args!("the {noun} is the null handle")),
        false => Failure::new(H::CLASS, format_args!("{bits:#x} is no {noun}, or it was freed")),
    }
}

fn is_predefined(handle: impl Handle) -> bool {
    handle.bits() >> KIND_SHIFT == 0
}

/// A handle of its kind that no table gives out.
pub const fn reserved<H: Handle>() -> usize {
    H::KIND << KIND_SHIFT | INDEX_MASK
}

impl<H: Handle, T> Default for Table<H, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Handle, T> Table<H, T> {
    pub const fn new() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), kind: PhantomData }
    }

    /// Gives a predefined handle its object. It must come before any `insert`.
    pub fn predefine(&mut self, handle: H, object: T) {
        let len = self.slots.len().max(handle.bits() + 1);
        self.slots.resize_with(len, || Slot { handle: 0, object: None });
        self.slots[handle.bits()] = Slot { handle: handle.bits(), object: Some(object) };
    }

    /// Fails if an `insert` would, for callers that could not undo what they are about to store.
    #[inline]
    pub fn make_room(&mut self) -> Result {
        if self.vacant.is_empty() { self.grow() } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self) -> Result {
        let (index, noun) = (self.slots.len(), H::NOUN);
        ensure!(index < INDEX_MASK, ERR_NO_MEM, "each of {index} {noun} handles is in use");
        self.slots.push(Slot { handle: H::KIND << KIND_SHIFT | index, object: None });
        self.vacant.push(index as u32);
        Ok(())
    }

    #[inline]
    pub fn insert(&mut self, object: T) -> Result<H> {
        self.make_room().map(|()| self.fill(|| object))
    }

    /// Inserts after [`make_room`](Self::make_room). The object is made in place, which spares a copy.
    #[inline(always)]
    pub fn fill(&mut self, make: impl FnOnce() -> T) -> H {
        let slot = &mut self.slots[self.vacant.pop().expect("room was made") as usize];
        // SAFETY: the place is a field, and holds nothing that must be dropped.
        unsafe { (&raw mut slot.object).write(Some(make())) };
        H::from_bits(slot.handle)
    }

    #[inline(always)]
    pub fn find(&self, handle: H) -> Option<&T> {
        let slot = self.slots.get(handle.bits() & INDEX_MASK)?;
        slot.object.as_ref().filter(|_| slot.handle == handle.bits())
    }

    #[inline(always)]
    pub fn get(&self, handle: H) -> Result<&T> {
        self.find(handle).ok_or_else(|| bad_handle(handle))
    }

    #[inline]
    pub fn get_mut(&mut self, handle: H) -> Result<&mut T> {
        let slot = self.slots.get_mut(handle.bits() & INDEX_MASK);
        let slot = slot.filter(|slot| slot.handle == handle.bits());
        slot.and_then(|slot| slot.object.as_mut()).ok_or_else(|| bad_handle(handle))
    }

    /// The object, if the program may free it.
    #[inline]
    pub fn get_freeable(&self, handle: H) -> Result<&T> {
        let object = self.get(handle)?;
        match is_predefined(handle) {
            true => Err(Failure::new(H::CLASS, format_args!("the {} is predefined", H::NOUN))),
            false => Ok(object),
        }
    }

    #[inline]
    pub fn remove(&mut self, handle: H) -> Result<T> {
        self.get_freeable(handle)?;
        Ok(self.vacate(handle).take().expect("it was just found"))
    }

    /// Ends a live handle. The caller must empty the place that this returns.
    #[inline(always)]
    pub fn vacate(&mut self, handle: H) -> &mut Option<T> {
        let (bits, index) = (handle.bits(), handle.bits() & INDEX_MASK);
        self.vacant.push(index as u32);
        let slot = &mut self.slots[index];
        slot.handle = bits & !GENERATION_MASK | (bits + (1 << INDEX_BITS)) & GENERATION_MASK;
        &mut slot.object
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi;

    #[test]
    fn only_the_live_handle_of_the_right_kind_finds_an_object() {
        let mut table = Table::<abi::Comm, u8>::new();
        table.predefine(abi::COMM_WORLD, 0);
        let first = table.insert(1).ok().unwrap();
        assert_eq!(table.remove(first).ok(), Some(1));
        let second = table.insert(2).ok().unwrap();
        assert_eq!((table.find(abi::COMM_WORLD), table.find(second)), (Some(&0), Some(&2)));
        assert!(i32::try_from(second.0).is_ok());
        for bad in [first.0, 0, abi::COMM_NULL.0, second.0 ^ 3 << KIND_SHIFT, second.0 | 1 << 40] {
            assert_eq!(table.find(abi::Comm(bad)), None);
        }
        assert!(table.remove(abi::COMM_WORLD).is_err());
    }
}
