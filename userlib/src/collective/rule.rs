//! How two vectors are combined, and how many are, in the one tree that fixes the order.

use super::pile::Pile;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use unisono_drivers::module::overlay::{Kernel, left_subtree};
use unisono_uapi::group::Op;

/// Many vectors are combined in tiles of this size, whose partial results stay in the first cache.
const TILE_BYTES: usize = 4096;

/// A program's operator. It combines its first argument into its second.
pub type Custom = Arc<dyn Fn(&[u8], &mut [u8]) + Send + Sync>;

#[derive(Clone)]
pub enum Rule {
    Module(Op, Kernel),
    /// With the size of an element.
    Custom(Custom, usize),
}

impl std::fmt::Debug for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.op().fmt(f)
    }
}

impl Rule {
    #[inline(always)]
    pub fn op(&self) -> Option<Op> {
        match self {
            Self::Module(op, _) => Some(*op),
            Self::Custom(..) => None,
        }
    }

    #[inline(always)]
    pub fn unit(&self) -> usize {
        match self {
            Self::Module(_, kernel) => kernel.unit(),
            Self::Custom(_, unit) => *unit,
        }
    }

    /// # Safety
    /// As for [`Kernel::apply`].
    #[inline(always)]
    pub unsafe fn apply(&self, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Module(_, kernel) => kernel.apply(out, left, right, len),
                Self::Custom(custom, _) => call(custom, out, left, right, len),
            }
        }
    }

    /// Combines `len` bytes of each of the first `members` into `out`.
    ///
    /// # Safety
    /// All must be valid for `len` bytes. `out` may be one of the parts, but not overlap any.
    #[inline(always)]
    pub unsafe fn fold(
        &self,
        members: usize,
        part: impl Fn(usize) -> *const u8,
        out: *mut u8,
        len: usize,
        scratch: &mut Pile,
    ) {
        // SAFETY: the caller's promise, and `scratch` gets a tile for each level of the tree.
        unsafe {
            match members {
                _ if len == 0 => {}
                0 => {}
                1 => part(0).copy_to(out, len),
                2 => self.apply(out, part(0), part(1), len),
                _ => {
                    let tile = match self {
                        Self::Module(..) => TILE_BYTES.min(len),
                        Self::Custom(..) => len,
                    };
                    let spare = scratch.room(tile * (members.ilog2() as usize + 1));
                    for at in (0..len).step_by(tile) {
                        let fold = Fold { rule: self, part: &part, at, len: tile.min(len - at) };
                        fold.subtree(0, members, out.add(at), spare);
                    }
                }
            }
        }
    }
}

unsafe fn call(custom: &Custom, out: *mut u8, left: *const u8, right: *const u8, len: usize) {
    // SAFETY: `Rule::apply`'s contract, and `left` is copied if `out` is the same memory.
    unsafe {
        let left = std::slice::from_raw_parts(left, len);
        let saved = (left.as_ptr() == out.cast_const()).then(|| left.to_vec());
        let left = saved.as_deref().unwrap_or(left);
        if right != out.cast_const() {
            right.copy_to_nonoverlapping(out, len);
        }
        let out = std::slice::from_raw_parts_mut(out, len);
        // Unwinding would free buffers that the operation holds, and going on would spread garbage.
        if catch_unwind(AssertUnwindSafe(|| custom(left, out))).is_err() {
            std::process::abort();
        }
    }
}

/// One tile of a fold.
struct Fold<'a, P> {
    rule: &'a Rule,
    part: &'a P,
    at: usize,
    len: usize,
}

impl<P: Fn(usize) -> *const u8> Fold<'_, P> {
    /// Returns where the result lies: a part, or `out`. Every left subtree is done before `out`
    /// is first written, so a part that is `out` has been read by then.
    #[inline(always)]
    unsafe fn subtree(
        &self,
        first: usize,
        members: usize,
        out: *mut u8,
        spare: *mut u8,
    ) -> *const u8 {
        // SAFETY: `Rule::fold`'s contract.
        unsafe {
            if members == 1 {
                return (self.part)(first).add(self.at);
            }
            self.branch(first, members, out, spare);
        }
        out
    }

    unsafe fn branch(&self, first: usize, members: usize, out: *mut u8, spare: *mut u8) {
        let (half, deeper) = (left_subtree(members), spare.wrapping_add(self.len));
        // SAFETY: `Rule::fold`'s contract.
        unsafe {
            let left = self.subtree(first, half, spare, deeper);
            let right = self.subtree(first + half, members - half, out, deeper);
            self.rule.apply(out, left, right, self.len);
        }
    }
}
