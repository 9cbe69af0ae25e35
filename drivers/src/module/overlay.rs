//! Overlaying vectors, with the widest SIMD that the processor has, and the tree that fixes the order.
//!
//! Members combine in one binary tree: ranks 0 and 1, 2 and 3, then those pairs, and so on. A
//! float result therefore has the same bits wherever and in whichever pieces it is computed.

use std::ops::Range;
use unisono_uapi::group::{Element, Op};

/// The number of members in the left subtree of a tree over `members`, which is at least 2.
#[inline]
pub fn left_subtree(members: usize) -> usize {
    members.next_power_of_two() / 2
}

/// Whether two runs of a group of `members` are the two halves of one subtree.
pub fn are_siblings(left: &Range<u32>, right: &Range<u32>, members: u32) -> bool {
    let width = left.end - left.start;
    width.is_power_of_two()
        && left.start.is_multiple_of(2 * width)
        && *right == (left.end..members.min(left.end + width))
}

type Loop = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// One operator on one type.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    run: Loop,
    unit: u32,
    /// Whether every order of combination gives the same bits.
    pub is_exact: bool,
}

impl Kernel {
    /// The kernel of `op` on `element`.
    #[inline(always)]
    pub fn new(op: Op, element: Element) -> Self {
        match element {
            Element::I8 => Self::of::<i8>(op),
            Element::I16 => Self::of::<i16>(op),
            Element::I32 => Self::of::<i32>(op),
            Element::I64 => Self::of::<i64>(op),
            Element::U8 => Self::of::<u8>(op),
            Element::U16 => Self::of::<u16>(op),
            Element::U32 => Self::of::<u32>(op),
            Element::U64 => Self::of::<u64>(op),
            Element::F32 => Self::of::<f32>(op),
            Element::F64 => Self::of::<f64>(op),
        }
    }

    #[inline(always)]
    fn of<T: Lane>(op: Op) -> Self {
        macro_rules! choose {
            ($($op:ident)*) => {
                match op {
                    $(Op::$op => (vectors::<T, { Op::$op as u8 }> as Loop, size_of::<T>()),)*
                    Op::MinAt => (pairs::<T, false> as Loop, size_of::<Indexed<T>>()),
                    Op::MaxAt => (pairs::<T, true> as Loop, size_of::<Indexed<T>>()),
                }
            };
        }
        let (run, unit) = choose!(And Or Xor LogicalAnd LogicalOr LogicalXor Min Max Sum Product);
        Self {
            run,
            unit: unit as u32,
            is_exact: !(T::ROUNDS && matches!(op, Op::Sum | Op::Product)),
        }
    }

    /// The size of an element.
    #[inline]
    pub fn unit(self) -> usize {
        self.unit as usize
    }

    /// Overlays the whole elements in `len` bytes, at any alignment.
    ///
    /// # Safety
    /// All three must be valid for `len` bytes. `out` may be either input, but not overlap one.
    #[inline]
    pub unsafe fn apply(self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.run)(out, left, right, len) }
    }

    /// Overlays `right` onto `left`.
    ///
    /// # Panics
    /// If they differ in length.
    pub fn onto(self, left: &mut [u8], right: &[u8]) {
        assert_eq!(left.len(), right.len());
        let out = left.as_mut_ptr();
        // SAFETY: both are slices of this length, and a mutable one overlaps no other.
        unsafe { self.apply(out, out, right.as_ptr(), right.len()) }
    }
}

trait Lane: Copy + PartialOrd {
    const ROUNDS: bool;

    fn overlay(op: Op, left: Self, right: Self) -> Self;
}

#[inline(always)]
fn logical(op: Op, left: bool, right: bool) -> u8 {
    u8::from(match op {
        Op::LogicalAnd => left & right,
        Op::LogicalOr => left | right,
        _ => left ^ right,
    })
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Lane for $type {
            const ROUNDS: bool = false;

            #[inline(always)]
            fn overlay(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::And => left & right,
                    Op::Or => left | right,
                    Op::Xor => left ^ right,
                    Op::Min | Op::MinAt => left.min(right),
                    Op::Max | Op::MaxAt => left.max(right),
                    Op::Sum => left.wrapping_add(right),
                    Op::Product => left.wrapping_mul(right),
                    _ => logical(op, left != 0, right != 0) as Self,
                }
            }
        }
    )*};
}

integers!(i8 i16 i32 i64 u8 u16 u32 u64);

macro_rules! floats {
    ($($type:ty)*) => {$(
        impl Lane for $type {
            const ROUNDS: bool = true;

            #[inline(always)]
            fn overlay(op: Op, left: Self, right: Self) -> Self {
                let bits = |op| Self::from_bits(Lane::overlay(op, left.to_bits(), right.to_bits()));
                let result = match op {
                    Op::And | Op::Or | Op::Xor => return bits(op),
                    Op::Sum => left + right,
                    Op::Product => left * right,
                    Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor => {
                        logical(op, left != 0.0, right != 0.0).into()
                    }
                    _ if left.is_nan() | right.is_nan() => Self::NAN,
                    // Only zeros are equal and differ, and then by the sign bit.
                    Op::Min | Op::MinAt if left == right => bits(Op::Or),
                    Op::Max | Op::MaxAt if left == right => bits(Op::And),
                    Op::Min | Op::MinAt => if left < right { left } else { right },
                    Op::Max | Op::MaxAt => if left > right { left } else { right },
                };
                // Which NaN comes out depends on the processor and on the order of the operands.
                if result.is_nan() { Self::NAN } else { result }
            }
        }
    )*};
}

floats!(f32 f64);

/// A plain loop, for the compiler to vectorise.
#[inline(always)]
unsafe fn each<T: Lane, const OP: u8>(out: *mut u8, left: *const u8, right: *const u8, len: usize) {
    let op = const { Op::ALL[OP as usize] };
    let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    for at in 0..len / size_of::<T>() {
        // SAFETY: `Kernel::apply`'s contract.
        unsafe {
            let result =
                T::overlay(op, left.add(at).read_unaligned(), right.add(at).read_unaligned());
            out.add(at).write_unaligned(result);
        }
    }
}

macro_rules! widths {
    ($($(#[$feature:meta])* $name:ident;)*) => {$(
        $(#[$feature])*
        #[inline(never)]
        unsafe fn $name<T: Lane, const OP: u8>(
            out: *mut u8,
            left: *const u8,
            right: *const u8,
            len: usize,
        ) {
            // Every operator commutes. The compiler must see that two pointers are one, or it
            // takes them for an overlap and goes element by element.
            let (left, right) = if right == out { (right, left) } else { (left, right) };
            // SAFETY: `Kernel::apply`'s contract.
            unsafe {
                match left == out {
                    true => each::<T, OP>(out, out, right, len),
                    false => each::<T, OP>(out, left, right, len),
                }
            }
        }
    )*};
}

widths! {
    baseline;
    #[cfg(target_arch = "x86_64")] #[target_feature(enable = "avx2")] avx2;
    #[cfg(target_arch = "x86_64")] #[target_feature(enable = "avx512f,avx512bw,avx512dq")] avx512;
}

/// The loops that this processor can run, the widest first.
#[inline(always)]
fn usable<T: Lane, const OP: u8>() -> impl Iterator<Item = Loop> {
    #[cfg(target_arch = "x86_64")]
    let wide = {
        use std::arch::is_x86_feature_detected as has;
        let has_avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq");
        let widest = has_avx512.then_some(avx512::<T, OP> as Loop);
        widest.into_iter().chain(has!("avx2").then_some(avx2::<T, OP> as Loop))
    };
    #[cfg(not(target_arch = "x86_64"))]
    let wide = std::iter::empty();
    wide.chain([baseline::<T, OP> as Loop])
}

unsafe fn vectors<T: Lane, const OP: u8>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
) {
    // SAFETY: `Kernel::apply`'s contract, and the processor has what the loop needs.
    unsafe {
        if len == size_of::<T>() {
            each::<T, OP>(out, left, right, size_of::<T>());
        } else if let Some(widest) = usable::<T, OP>().next() {
            widest(out, left, right, len);
        }
    }
}

#[repr(C)]
struct Indexed<T> {
    value: T,
    index: i32,
}

unsafe fn pairs<T: Lane, const IS_MAX: bool>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    len: usize,
) {
    let size = size_of::<Indexed<T>>();
    for at in (0..len / size).map(|index| index * size) {
        // SAFETY: `Kernel::apply`'s contract. The winner is copied as bytes, with its padding.
        unsafe {
            let (left, right) = (left.add(at), right.add(at));
            let [a, b] = [left, right].map(|side| side.cast::<Indexed<T>>().read_unaligned());
            let is_nan = |value: T| value.partial_cmp(&value).is_none();
            let order = match a.value.partial_cmp(&b.value) {
                Some(order) if IS_MAX => order.reverse(),
                Some(order) => order,
                None => is_nan(b.value).cmp(&is_nan(a.value)),
            };
            let winner = if order.then(a.index.cmp(&b.index)).is_le() { left } else { right };
            winner.copy_to(out.add(at), size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

    fn every_width_matches_the_scalar<T: Lane, const OP: u8>() {
        let mut rng = fastrand::Rng::with_seed(OP.into());
        // These bytes make zeros, infinities and NaNs of both signs common.
        let mut bytes = || -> Vec<u8> {
            (0..4097).map(|_| [0, 0, 0x80, 0x7f, 0xff, 0xf0, rng.u8(..)][rng.usize(..7)]).collect()
        };
        let (left, right) = (bytes(), bytes());
        let (left, right, mut expected) = (left[1..].as_ptr(), right.as_ptr(), [0; 4096]);
        for at in (0..4096).step_by(size_of::<T>()) {
            // SAFETY: all hold 4096 bytes.
            unsafe {
                vectors::<T, OP>(
                    expected.as_mut_ptr().add(at),
                    left.add(at),
                    right.add(at),
                    size_of::<T>(),
                )
            };
        }
        for width in usable::<T, OP>() {
            let mut out = [0; 4096];
            // SAFETY: as above.
            unsafe { width(out.as_mut_ptr(), right, left, 4096) };
            assert!(
                out == expected,
                "{:?} on {}",
                Op::ALL[OP as usize],
                std::any::type_name::<T>()
            );
        }
    }

    #[test]
    fn every_simd_width_gives_the_same_bits_with_the_operands_either_way() {
        macro_rules! check {
            ($($op:ident)*) => {$(
                every_width_matches_the_scalar::<i8, { Op::$op as u8 }>();
                every_width_matches_the_scalar::<u64, { Op::$op as u8 }>();
                every_width_matches_the_scalar::<f32, { Op::$op as u8 }>();
                every_width_matches_the_scalar::<f64, { Op::$op as u8 }>();
            )*};
        }
        check!(And Or Xor LogicalAnd LogicalOr LogicalXor Min Max Sum Product);
    }

    #[test]
    fn float_extremes_order_the_zeros_and_let_a_nan_win() {
        let (left, right) = ([0.0, -0.0, f64::NAN, 1.0], [-0.0, 0.0, 5.0, f64::INFINITY]);
        for (op, expected) in
            [(Op::Min, [-0.0, -0.0, f64::NAN, 1.0]), (Op::Max, [0.0, 0.0, f64::NAN, f64::INFINITY])]
        {
            let mut out = left;
            Kernel::new(op, Element::F64).onto(out.as_mut_bytes(), right.as_bytes());
            assert_eq!(out.as_bytes(), expected.as_bytes());
        }
    }
}
