//! A program's buffer: an address, a count and a datatype.

use crate::abi;
use crate::args::{Address, Arg, FIRST_ADDRESS, arg, count};
use crate::datatype::Type;
use crate::error::Result;
use crate::state::lookup;
use std::ptr::NonNull;
use std::rc::Rc;
use unisono::raw::{Layout, Memory};

/// A buffer that has been checked.
#[derive(Clone)]
pub struct Buffer {
    origin: *mut u8,
    /// The length of its data, gaps left out.
    pub bytes: usize,
    pub datatype: Rc<Type>,
}

/// A buffer as the program named it, which some ranks of a collective must ignore.
#[derive(Clone, Copy)]
pub struct Unchecked {
    pub address: Address,
    pub count: i64,
    pub datatype: abi::Datatype,
}

impl<P, C: Into<i64>> Arg<(P, C, abi::Datatype)> for Unchecked
where
    Address: Arg<P>,
{
    #[inline(always)]
    unsafe fn from_c((address, count, datatype): (P, C, abi::Datatype)) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { address: unsafe { arg(address) }?, count: count.into(), datatype })
    }
}

impl<P, C: Into<i64>> Arg<(P, C, abi::Datatype)> for Buffer
where
    Address: Arg<P>,
{
    #[inline(always)]
    unsafe fn from_c(raw: (P, C, abi::Datatype)) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { arg::<_, Unchecked>(raw) }?.check()
    }
}

impl Unchecked {
    #[inline(always)]
    pub fn check(self) -> Result<Buffer> {
        // Programs leave the type of an empty buffer unset.
        let is_unset = self.count == 0 && self.datatype == abi::DATATYPE_NULL;
        let datatype = lookup(if is_unset { abi::BYTE } else { self.datatype });
        Buffer::new(self.address, count(self.count)?, datatype?)
    }
}

/// Room for `bytes`, or an error in place of the allocator's abort.
pub fn scratch(bytes: usize) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    ensure!(room.try_reserve_exact(bytes).is_ok(), ERR_NO_MEM, "no room to stage {bytes} bytes");
    room.resize(bytes, 0);
    Ok(room)
}

/// `bytes` as memory for a transfer, which must end before they are moved or freed.
pub fn memory_of(bytes: &mut [u8]) -> Memory {
    Memory { start: bytes.as_mut_ptr(), len: bytes.len(), layout: None }
}

impl Buffer {
    #[inline(always)]
    pub fn new(Address(origin): Address, count: usize, datatype: Rc<Type>) -> Result<Self> {
        let bytes = count.checked_mul(datatype.map.size()).filter(|&it| it <= isize::MAX as usize);
        let first = origin.addr().wrapping_add_signed(datatype.map.true_bounds.start);
        match bytes {
            Some(bytes)
                if datatype.is_committed.get() && (first >= FIRST_ADDRESS || bytes == 0) =>
            {
                Ok(Self { origin, bytes, datatype })
            }
            _ => Self::explain(origin, count, bytes.is_some(), datatype.is_committed.get()),
        }
    }

    /// The library's own bytes, which must outlive every use of the result.
    pub fn of_bytes(bytes: &mut [u8]) -> Result<Self> {
        Self::new(Address(bytes.as_mut_ptr()), bytes.len(), lookup(abi::BYTE)?)
    }

    /// The number of items, or 0 if they are empty.
    pub fn count(&self) -> usize {
        self.bytes / self.datatype.map.size().max(1)
    }

    /// Makes plain bytes of an array of elements that [are padded](Type::is_padded).
    #[inline]
    pub fn include_padding(&mut self) -> Result {
        if self.datatype.is_padded()? {
            let bytes = self.count().saturating_mul(self.datatype.map.extent() as usize);
            *self = Self::new(Address(self.origin), bytes, lookup(abi::BYTE)?)?;
        }
        Ok(())
    }

    #[cold]
    fn explain(origin: *mut u8, count: usize, fits: bool, is_committed: bool) -> Result<Self> {
        ensure!(is_committed, ERR_TYPE, "the datatype has not been committed");
        ensure!(fits, ERR_COUNT, "{count} items of this datatype exceed the address space");
        ensure!(origin.addr() != abi::IN_PLACE, ERR_BUFFER, "MPI_IN_PLACE is not allowed here");
        fail!(ERR_BUFFER, "a buffer of {count} items is at {origin:p}")
    }

    /// It is valid while the program's memory is, and the datatype lives.
    #[inline(always)]
    pub fn memory(&self) -> Memory {
        let (len, layout) = (self.bytes, &self.datatype.map.layout);
        match layout.run_of(len) {
            _ if len == 0 => memory_of(&mut []),
            Some(offset) => {
                Memory { start: self.origin.wrapping_offset(offset), len, layout: None }
            }
            None => Memory { start: self.origin, len, layout: Some(NonNull::from(layout)) },
        }
    }

    /// Copies the data to the start of `packed`.
    pub fn pack_into(&self, packed: &mut [u8]) {
        // SAFETY: the program's promise that the buffer is readable.
        unsafe { self.datatype.map.layout.gather(self.origin, 0, &mut packed[..self.bytes]) }
    }

    pub fn pack(&self) -> Result<Vec<u8>> {
        let mut packed = scratch(self.bytes)?;
        self.pack_into(&mut packed);
        Ok(packed)
    }

    /// Fills the buffer from the start of `packed`, as far as both go.
    pub fn unpack(&self, packed: &[u8]) {
        let packed = &packed[..packed.len().min(self.bytes)];
        // SAFETY: the program's promise that the buffer is writable.
        unsafe { self.datatype.map.layout.scatter(self.origin, 0, packed) }
    }
}
