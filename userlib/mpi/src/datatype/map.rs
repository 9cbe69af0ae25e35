//! A type map, and the four operations from which every constructor is made.

use super::layout::{Layout, Piece};
use super::predefined::Predefined;
use super::signature::Signature;
use crate::error::Result;
use std::ops::Range;

#[derive(Clone, Default)]
pub struct Map {
    pub layout: Layout,
    pub signature: Signature,
    pub lower_bound: isize,
    /// The span of its data.
    pub true_bounds: Range<isize>,
    /// Its bounds were set by resizing, and so override those of its neighbours in a struct.
    is_resized: bool,
    pub alignment: usize,
    /// The predefined type that it is all made of, if there is one.
    pub unit: Option<&'static Predefined>,
}

/// `value`, if it can be an address or a size.
pub fn fit(value: i128) -> Result<isize> {
    match isize::try_from(value) {
        Ok(value) => Ok(value),
        Err(_) => fail!(ERR_VALUE_TOO_LARGE, "the datatype exceeds the address space"),
    }
}

/// `span`, with its ends moved outwards by `less` and `more`.
fn stretch(span: &Range<isize>, less: i128, more: i128) -> Result<Range<isize>> {
    Ok(fit(span.start as i128 + less)?..fit(span.end as i128 + more)?)
}

fn hull(spans: impl Iterator<Item = Range<isize>>) -> Range<isize> {
    spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

impl Map {
    pub fn of_element(element: &'static Predefined) -> Self {
        Self {
            layout: Layout { piece: Piece::run(element.size), extent: element.size as isize },
            signature: Signature::of_element(element),
            true_bounds: 0..element.size as isize,
            alignment: element.alignment(),
            unit: Some(element),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.layout.piece.size
    }

    #[inline(always)]
    pub fn extent(&self) -> isize {
        self.layout.extent
    }

    pub fn bounds(&self) -> Range<isize> {
        self.lower_bound..self.lower_bound + self.extent()
    }

    fn with_bounds(mut self, bounds: Range<isize>) -> Result<Self> {
        self.lower_bound = bounds.start;
        self.layout.extent = fit(bounds.end as i128 - bounds.start as i128)?;
        fit(self.true_bounds.end as i128 - self.true_bounds.start as i128).map(|_| self)
    }

    /// It has neither data nor bounds.
    fn is_void(&self) -> bool {
        self.size() == 0 && !self.is_resized
    }

    /// `count` copies, `stride` bytes apart.
    pub fn repeated(&self, count: usize, stride: isize) -> Result<Self> {
        if count == 0 || self.is_void() {
            return Ok(Self::default());
        }
        fit(self.size() as i128 * count as i128)?;
        let last = (count - 1) as i128 * stride as i128;
        let (less, more) = (last.min(0), last.max(0));
        let true_bounds =
            if self.size() == 0 { 0..0 } else { stretch(&self.true_bounds, less, more)? };
        let layout = Layout { piece: self.layout.piece.clone().repeated(count, stride), extent: 0 };
        Self { layout, signature: self.signature.repeated(count), true_bounds, ..*self }
            .with_bounds(stretch(&self.bounds(), less, more)?)
    }

    /// The span of the data of `count` items, of which there are some, unless it overflows.
    #[inline]
    pub fn span_of(&self, count: usize) -> Option<Range<isize>> {
        let last = isize::try_from(count - 1).ok()?.checked_mul(self.extent())?;
        let Range { start, end } = self.true_bounds;
        Some(start.checked_add(last.min(0))?..end.checked_add(last.max(0))?)
    }

    /// `count` copies, an extent apart.
    pub fn contiguous(&self, count: usize) -> Result<Self> {
        self.repeated(count, self.extent())
    }

    pub fn shifted(mut self, by: isize) -> Result<Self> {
        if self.is_void() {
            return Ok(self);
        }
        if self.size() > 0 {
            self.true_bounds = stretch(&self.true_bounds, by as i128, by as i128)?;
            self.layout.piece = self.layout.piece.shifted(by);
        }
        let bounds = stretch(&self.bounds(), by as i128, by as i128)?;
        self.with_bounds(bounds)
    }

    pub fn resized(self, lower_bound: isize, extent: isize) -> Result<Self> {
        let bounds = lower_bound..fit(lower_bound as i128 + extent as i128)?;
        Self { is_resized: true, ..self }.with_bounds(bounds)
    }

    pub fn joined(parts: Vec<Self>) -> Result<Self> {
        fit(parts.iter().map(|part| part.size() as i128).sum())?;
        let is_resized = parts.iter().any(|part| part.is_resized);
        let bounding = parts.iter().filter(|part| !part.is_void() && part.is_resized == is_resized);
        let filled = || parts.iter().filter(|part| part.size() > 0);
        let unit = filled().next().and_then(|first| first.unit);
        let piece = Piece::joined(parts.iter().map(|part| part.layout.piece.clone()));
        let joined = Self {
            layout: Layout { piece, extent: 0 },
            signature: Signature::joined(parts.iter().map(|part| &part.signature)),
            lower_bound: 0,
            true_bounds: hull(filled().map(|part| part.true_bounds.clone())),
            is_resized,
            alignment: filled().map(|part| part.alignment).max().unwrap_or(0),
            unit: unit.filter(|_| filled().all(|part| part.unit == unit)),
        };
        joined.with_bounds(hull(bounding.map(Self::bounds)))
    }

    /// With the padding that C puts at the end of a struct.
    pub fn padded(self) -> Result<Self> {
        if self.is_resized || self.alignment == 0 {
            return Ok(self);
        }
        let padding = (-self.extent()).rem_euclid(self.alignment as isize);
        let bounds = stretch(&self.bounds(), 0, padding as i128)?;
        self.with_bounds(bounds)
    }

    /// C's `struct { first; second; }`.
    pub fn pair(first: &Self, second: &Self) -> Result<Self> {
        let offset = first.size().next_multiple_of(second.alignment);
        Self::joined(vec![first.clone(), second.clone().shifted(offset as isize)?])?.padded()
    }
}
