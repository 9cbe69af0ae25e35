//! Atomic operations on the numbers in a segment.

use super::raw::{Rule, Span, Update};
use super::{Fault, Segment, span_of};
use crate::Result;
use crate::group::{Number, Op};

/// These are atomic against each other, whichever ranks call them and by whichever paths. A number
/// must lie at a multiple of its size, and all must take it for one of the same size.
impl Segment<'_> {
    /// The number at `offset`.
    #[inline]
    pub fn load<T: Number>(&self, offset: usize) -> Result<T> {
        self.fetch(offset, Update::Read, &[])
    }

    /// Stores `value`, and returns the number that was there.
    #[inline]
    pub fn swap<T: Number>(&self, offset: usize, value: T) -> Result<T> {
        self.fetch(offset, Update::Replace, &[value])
    }

    /// Stores `new` if the number has the bits of `expected`. Returns the number that was there.
    #[inline]
    pub fn compare_and_swap<T: Number>(&self, offset: usize, expected: T, new: T) -> Result<T> {
        self.fetch(offset, Update::CompareAndSwap, &[new, expected])
    }

    /// Adds `value`, and returns the number that was there. Integers wrap.
    #[inline]
    pub fn fetch_add<T: Number>(&self, offset: usize, value: T) -> Result<T> {
        self.fetch_op(offset, Op::Sum, value)
    }

    /// Overlays `value` by `op`, and returns the number that was there.
    #[inline]
    pub fn fetch_op<T: Number>(&self, offset: usize, op: Op, value: T) -> Result<T> {
        self.fetch(offset, Update::Overlay(op, T::ELEMENT), &[value])
    }

    /// Overlays `values` by `op`, each as one atomic step. Like a [`put`](Self::put), it waits for
    /// no answer.
    #[inline]
    pub fn accumulate<T: Number>(&self, offset: usize, op: Op, values: &[T]) -> Result<()> {
        let rule = rule_for::<T>(offset, Update::Overlay(op, T::ELEMENT))?;
        // SAFETY: the values outlast the wait.
        let ticket = unsafe {
            self.start_update(offset, size_of_val(values), rule, span_of(values), Span::NONE)
        }?;
        ticket.map_or(Ok(()), |ticket| self.finish(ticket))
    }

    #[inline(always)]
    fn fetch<T: Number>(&self, offset: usize, update: Update, operands: &[T]) -> Result<T> {
        let (rule, mut old) = (rule_for::<T>(offset, update)?, T::new_zeroed());
        let room = Span::at((&raw mut old).cast());
        // SAFETY: the callers give the operands that the update takes, and both outlast the wait.
        let ticket =
            unsafe { self.start_update(offset, size_of::<T>(), rule, span_of(operands), room) }?;
        ticket.map_or(Ok(()), |ticket| self.finish(ticket)).map(|()| old)
    }
}

#[inline(always)]
pub(super) fn check_alignment(offset: usize, unit: usize) -> Result<()> {
    if offset.is_multiple_of(unit) {
        Ok(())
    } else {
        Err(Fault::Misaligned { offset, unit }.into())
    }
}

#[inline(always)]
fn rule_for<T>(offset: usize, update: Update) -> Result<Rule> {
    check_alignment(offset, size_of::<T>()).map(|()| Rule { update, unit: size_of::<T>() as u8 })
}
