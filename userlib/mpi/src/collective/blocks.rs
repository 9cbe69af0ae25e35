//! A buffer with a block for each rank, and its bytes as a group wants them.

use super::Leg;
use crate::abi;
use crate::args::{Address, Arg, Array, Numbers, arg, count};
use crate::buffer::{Buffer, Unchecked, scratch};
use crate::datatype::{Type, fit};
use crate::error::Result;
use crate::state::lookup;
use std::ffi::c_int;
use std::ops::Range;
use std::rc::Rc;

/// Blocks as the program named them, which some ranks must ignore.
#[derive(Clone, Copy)]
pub enum Named {
    /// All alike, back to back.
    Even(Unchecked),
    Varying {
        address: Address,
        counts: Numbers,
        places: Numbers,
        types: Types,
    },
}

#[derive(Clone, Copy)]
pub enum Types {
    /// Places count in its extent.
    One(abi::Datatype),
    /// Places count in bytes.
    Each(Array<abi::Datatype>),
}

crate::args::conversions! {
    [abi::Datatype => Types] |raw| Ok(Types::One(raw));
    // SAFETY: `from_c`'s contract.
    [*const abi::Datatype => Types] |raw| unsafe { arg(raw) }.map(Types::Each);
}

impl<P, C> Arg<(P, C, abi::Datatype)> for Named
where
    Unchecked: Arg<(P, C, abi::Datatype)>,
{
    #[inline(always)]
    unsafe fn from_c(raw: (P, C, abi::Datatype)) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { arg(raw) }.map(Self::Even)
    }
}

impl<P, C, D, T> Arg<(P, C, D, T)> for Named
where
    Address: Arg<P>,
    Numbers: Arg<C> + Arg<D>,
    Types: Arg<T>,
{
    unsafe fn from_c((address, counts, places, types): (P, C, D, T)) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe {
            let (counts, places) = (arg(counts)?, arg(places)?);
            Self::Varying { address: arg(address)?, counts, places, types: arg(types)? }
        })
    }
}

impl Named {
    #[inline]
    pub fn is_in_place(self) -> bool {
        match self {
            Self::Even(Unchecked { address, .. }) | Self::Varying { address, .. } => {
                address.is_in_place()
            }
        }
    }

    #[inline]
    pub fn is_even(self) -> bool {
        matches!(self, Self::Even(_))
    }

    /// Checks that many blocks.
    #[inline(always)]
    pub fn check(self, blocks: usize) -> Result<Blocks> {
        match self {
            Self::Even(one) => {
                let all = count(one.count)?.saturating_mul(blocks);
                Buffer::new(one.address, all, lookup(one.datatype)?).map(Blocks::Whole)
            }
            Self::Varying { .. } => self.split(blocks).map(|parts| Blocks::Parts(parts.into())),
        }
    }

    /// Each of that many blocks.
    pub fn split(self, blocks: usize) -> Result<Vec<Buffer>> {
        let block = |Address(origin), place: i128, len: i64, datatype: Rc<Type>| {
            let len = count(len)?;
            ensure!(
                len == 0 || !Address(origin).is_in_place(),
                ERR_BUFFER,
                "MPI_IN_PLACE is not allowed here"
            );
            Buffer::new(Address(origin.wrapping_offset(fit(place)?)), len, datatype)
        };
        match self {
            Self::Even(_) if blocks == 0 => Ok(Vec::new()),
            Self::Even(one) => {
                let datatype = one.check()?.datatype;
                let step = fit(one.count as i128 * datatype.map.extent() as i128)? as i128;
                (0..blocks as i128)
                    .map(|at| block(one.address, at * step, one.count, datatype.clone()))
                    .collect()
            }
            Self::Varying { address, counts, places, types } => {
                let (counts, places) = (counts.read(blocks)?, places.read(blocks)?);
                let each = |at: usize| {
                    let (datatype, unit) = match types {
                        Types::One(handle) => {
                            lookup::<_, Type>(handle).map(|it| (it.clone(), it.map.extent()))?
                        }
                        // Programs leave the types of empty blocks unset.
                        Types::Each(_) if counts[at] == 0 => (lookup(abi::BYTE)?, 1),
                        Types::Each(all) => (lookup(all.places(blocks)?[at].get())?, 1),
                    };
                    block(address, places[at] as i128 * unit as i128, counts[at], datatype)
                };
                (0..blocks).map(each).collect()
            }
        }
    }

    /// A block for each of `peers`.
    pub fn legs(self, peers: impl ExactSizeIterator<Item = c_int>) -> Result<Vec<Leg>> {
        let blocks = self.split(peers.len())?;
        Ok(peers.zip(blocks).collect())
    }
}

/// Blocks that have been checked.
#[derive(Clone)]
pub enum Blocks {
    Nothing,
    Whole(Buffer),
    Parts(Rc<[Buffer]>),
}

/// What becomes of the data in a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// It is read, and perhaps then replaced.
    Read,
    /// It is only replaced.
    Written,
    /// It is read while it is being replaced, so a copy is needed.
    Saved,
}

/// The bytes of some blocks: the program's own if each is one run, or else a packed copy.
pub struct Flat {
    start: *mut u8,
    len: usize,
    /// Where each of [`Blocks::Parts`] lies.
    spans: Vec<Range<usize>>,
    copy: Option<Box<(Vec<u8>, Blocks)>>,
}

impl Blocks {
    fn buffers(&self) -> &[Buffer] {
        match self {
            Self::Nothing => &[],
            Self::Whole(buffer) => std::slice::from_ref(buffer),
            Self::Parts(parts) => parts,
        }
    }

    #[inline(always)]
    pub fn flat(&self, usage: Usage) -> Result<Flat> {
        match self {
            Self::Nothing => Ok(Flat::nothing()),
            Self::Whole(buffer) if usage != Usage::Saved && buffer.memory().layout.is_none() => {
                Ok(Flat { start: buffer.memory().start, len: buffer.bytes, ..Flat::nothing() })
            }
            _ => self.flat_slowly(usage),
        }
    }

    #[inline(never)]
    fn flat_slowly(&self, usage: Usage) -> Result<Flat> {
        let memories = || self.buffers().iter().map(Buffer::memory);
        if usage != Usage::Saved && memories().all(|memory| memory.layout.is_none()) {
            let starts = memories().filter(|memory| memory.len > 0).map(|memory| memory.start);
            let start = starts.min().unwrap_or(Flat::nothing().start);
            let spans = memories().map(|memory| {
                let offset = if memory.len == 0 { 0 } else { memory.start.addr() - start.addr() };
                offset..offset + memory.len
            });
            let spans: Vec<_> = spans.collect();
            let len = spans.iter().map(|span| span.end).max().unwrap_or(0);
            return Ok(Flat { start, len, spans, copy: None });
        }
        let spans = unisono::group::packed(memories().map(|memory| memory.len));
        let mut bytes = scratch(spans.last().map_or(0, |last| last.end))?;
        for (buffer, span) in self.buffers().iter().zip(&spans).filter(|_| usage != Usage::Written)
        {
            buffer.pack_into(&mut bytes[span.clone()]);
        }
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        Ok(Flat { start, len, spans, copy: Some(Box::new((bytes, self.clone()))) })
    }
}

impl Flat {
    #[inline(always)]
    pub fn nothing() -> Self {
        Self { start: std::ptr::dangling_mut(), len: 0, spans: Vec::new(), copy: None }
    }

    #[inline(always)]
    pub fn is_copy(&self) -> bool {
        self.copy.is_some()
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they are the copy, or the program's for the call. Between the spans of the latter
        // may lie anything, even another buffer: a call keeps only the address, and touches the spans.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// The bytes and the spans.
    #[inline(always)]
    pub fn open(&mut self) -> (&mut [u8], &[Range<usize>]) {
        // SAFETY: as for `bytes`.
        (unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }, &self.spans)
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.open().0
    }

    /// Gives the program what is in the copy, if there is one.
    #[inline(always)]
    pub fn unload(self) {
        if let Some(copy) = &self.copy {
            let (bytes, blocks) = &**copy;
            blocks
                .buffers()
                .iter()
                .zip(&self.spans)
                .for_each(|(it, span)| it.unpack(&bytes[span.clone()]));
        }
    }
}
