//! Atomic updates of a segment's elements, the same for a user that maps it and for its owner.
//!
//! An aligned element of up to 8 bytes is changed by the processor's atomics. Any other is changed
//! only by its owner's engine, which does one thing at a time. No RDMA device ever changes one, as
//! a device's atomics are not atomic against a processor's.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use unisono_drivers::module::overlay;
use unisono_uapi::group::{Element, Op};
use unisono_uapi::segment::{Update, WIDEST_ELEMENT};

/// Overlays `bytes` of whole elements from `operands` onto `elements`, at any alignment.
pub type Kernel = unsafe extern "C" fn(operands: *const u8, elements: *mut u8, bytes: usize);

/// Finds the kernel of an [`Update::Foreign`], if it is for elements of this size.
pub type Kernels = fn(number: u32, unit: usize) -> Option<Kernel>;

/// An update, and the size of the elements that it is atomic for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// What is done to each element.
    pub update: Update,
    /// Its size in bytes, up to 32.
    pub unit: u8,
}

#[derive(Clone, Copy, Debug)]
enum How {
    Read,
    Replace,
    CompareAndSwap,
    Add,
    Overlay(overlay::Kernel),
    Foreign(Kernel),
}

/// A rule that has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    how: How,
    unit: usize,
}

impl Rule {
    /// Whether the processor can update such an element at `address` in one step.
    #[inline(always)]
    pub fn is_native_at(self, address: usize) -> bool {
        matches!(self.unit, 1 | 2 | 4 | 8) && address & (usize::from(self.unit) - 1) == 0
    }

    /// What to run on `len` bytes, if the rule is known and they are whole elements.
    #[inline(always)]
    pub fn check(self, len: usize, kernels: impl FnOnce() -> Option<Kernels>) -> Option<Step> {
        let unit = usize::from(self.unit);
        if !(1..=WIDEST_ELEMENT).contains(&unit) || len != unit && !len.is_multiple_of(unit) {
            return None;
        }
        let how = match self.update {
            Update::Read => How::Read,
            Update::Replace => How::Replace,
            Update::CompareAndSwap => (len == unit).then_some(How::CompareAndSwap)?,
            Update::Overlay(op, element) => {
                let kernel = overlay::Kernel::new(op, element);
                let is_integer = !matches!(element, Element::F32 | Element::F64);
                match kernel.unit() == unit {
                    true if op == Op::Sum && is_integer && unit <= 8 => How::Add,
                    is_one => (is_one || unit.is_multiple_of(kernel.unit()))
                        .then_some(How::Overlay(kernel))?,
                }
            }
            Update::Foreign(number) => How::Foreign(kernels()?(number, unit)?),
        };
        Some(Step { how, unit })
    }
}

macro_rules! natively {
    ($($name:ident: $atomic:ty, $bits:ty;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, place: *mut u8, len: usize, operands: *const u8, old: *mut u8) {
            for at in (0..len).step_by(size_of::<$bits>()) {
                // SAFETY: `apply`'s contract, and it has checked the alignment.
                unsafe {
                    let element = <$atomic>::from_ptr(place.add(at).cast());
                    let operand = |index| operands.add(at).cast::<$bits>().add(index).read_unaligned();
                    let before = match self.how {
                        How::Read => element.load(SeqCst),
                        How::Replace => element.swap(operand(0), SeqCst),
                        How::Add => element.fetch_add(operand(0), SeqCst),
                        How::CompareAndSwap => element
                            .compare_exchange(operand(1), operand(0), SeqCst, SeqCst)
                            .unwrap_or_else(|found| found),
                        How::Overlay(_) | How::Foreign(_) => element.update(SeqCst, SeqCst, |mut bits| {
                            self.plainly((&raw mut bits).cast(), size_of::<$bits>(), operands.add(at));
                            bits
                        }),
                    };
                    if !old.is_null() {
                        old.add(at).cast::<$bits>().write_unaligned(before);
                    }
                }
            }
        }
    )*};
}

impl Step {
    /// Updates the `len` bytes at `place`, and leaves them as they were in `old` unless that is null.
    ///
    /// # Safety
    /// `len` must be whole elements, for which all three are valid and none overlaps `place`. Only
    /// the owner's engine may update elements that are not [native](Rule::is_native_at).
    #[inline(always)]
    pub unsafe fn apply(self, place: *mut u8, len: usize, operands: *const u8, old: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.unit, place.addr() & (self.unit - 1)) {
                (8, 0) => self.by_64_bits(place, len, operands, old),
                (4, 0) => self.by_32_bits(place, len, operands, old),
                (2, 0) => self.by_16_bits(place, len, operands, old),
                (1, _) => self.by_8_bits(place, len, operands, old),
                _ => {
                    if !old.is_null() {
                        old.copy_from(place, len);
                    }
                    self.plainly(place, len, operands);
                }
            }
        }
    }

    natively! {
        by_8_bits: AtomicU8, u8;
        by_16_bits: AtomicU16, u16;
        by_32_bits: AtomicU32, u32;
        by_64_bits: AtomicU64, u64;
    }

    #[inline]
    unsafe fn plainly(self, place: *mut u8, len: usize, operands: *const u8) {
        // SAFETY: `apply`'s contract.
        unsafe {
            let is_expected = || (0..len).all(|at| *place.add(at) == *operands.add(len + at));
            match self.how {
                How::Read => {}
                How::CompareAndSwap if !is_expected() => {}
                How::Replace | How::CompareAndSwap => place.copy_from(operands, len),
                How::Add => {
                    let element = [Element::U8, Element::U16, Element::U32, Element::U64];
                    let kernel = overlay::Kernel::new(Op::Sum, element[self.unit.ilog2() as usize]);
                    kernel.apply(place, place, operands, len)
                }
                How::Overlay(kernel) => kernel.apply(place, place, operands, len),
                How::Foreign(kernel) => kernel(operands, place, len),
            }
        }
    }
}
