//! The result of a concatenated group message.

use crate::Plain;
use crate::collective::Pile;
use std::marker::PhantomData;
use std::ops::{Index, Range};
use unisono_uapi::Rank;
use zerocopy::FromBytes;

/// Every member's message, back to back in rank order. It keeps its memory for the next use.
#[derive(Clone, Debug)]
pub struct Concatenation<T> {
    pub(super) pile: Pile,
    element: PhantomData<T>,
}

impl<T> Default for Concatenation<T> {
    fn default() -> Self {
        const { assert!(align_of::<T>() <= 64, "messages are aligned to 64 bytes") };
        Self { pile: Pile::default(), element: PhantomData }
    }
}

impl<T: Plain> Concatenation<T> {
    fn at(&self, span: Range<usize>) -> &[T] {
        <[T]>::ref_from_bytes(&self.pile.bytes()[span]).expect("spans are whole, aligned elements")
    }

    /// All the messages as one.
    pub fn whole(&self) -> &[T] {
        self.at(0..self.pile.spans.last().map_or(0, |last| last.end))
    }

    /// Each member's message.
    pub fn parts(&self) -> impl ExactSizeIterator<Item = &[T]> {
        self.pile.spans.iter().map(|span| self.at(span.clone()))
    }
}

impl<T: Plain> Index<Rank> for Concatenation<T> {
    type Output = [T];

    fn index(&self, member: Rank) -> &[T] {
        self.at(self.pile.spans[member.index()].clone())
    }
}
