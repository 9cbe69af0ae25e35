//! Memory that another process, or the kernel, uses at the same time.

use crate::Doing;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

/// The longest range that is claimed line by line.
pub const SHORT_BYTES: usize = 2048 + 64;

/// What a ring needs of its memory. The model checker supplies its own.
///
/// Every offset must lie within the memory, and a word's must be a multiple of 4.
pub trait Memory {
    /// Loads the word at `offset`.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn load(&self, offset: usize, order: Ordering) -> u32;

    /// Stores the word at `offset`.
    ///
    /// # Safety
    /// See the trait.
    unsafe fn store(&self, offset: usize, value: u32, order: Ordering);

    /// Lends bytes for reading.
    ///
    /// # Safety
    /// See the trait. The ring's protocol must keep writers away from them.
    unsafe fn read<R>(&self, offset: usize, len: usize, read: impl FnOnce(&[u8]) -> R) -> R;

    /// Lends bytes for writing.
    ///
    /// # Safety
    /// See the trait. The ring's protocol must keep all others away from them.
    unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8]));

    /// Starts to take the line at `offset` from other cores' caches. Any offset is harmless.
    fn claim(&self, _offset: usize) {}

    /// Claims each line of a short range. A long one is better left to the copy, which streams.
    #[inline(always)]
    fn claim_short(&self, offset: usize, len: usize) {
        if len <= SHORT_BYTES {
            (offset & !63..offset + len).step_by(64).for_each(|line| self.claim(line));
        }
    }
}

/// A shared mapping.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Makes and maps `len` zero bytes that live only as long as their descriptors and mappings.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let make = || {
            let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, len as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            io::Result::Ok((Self::of_device(&file, 0, len)?, file))
        };
        make().doing(format_args!("making {len} bytes of shared memory"))
    }

    /// Maps a peer's memfd, if it holds `len` bytes and cannot shrink, which would be a SIGBUS.
    pub fn adopt(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || (fs::fstat(file)?.st_size as u64) < len as u64 {
            return Err(io::Error::other("its shared memory is too short or may shrink"));
        }
        Self::of_device(&file, 0, len)
    }

    /// Maps `len` bytes at `offset` of a descriptor.
    pub fn of_device(file: &impl AsRawFd, offset: u64, len: usize) -> io::Result<Self> {
        MmapOptions::new().offset(offset).len(len).map_raw(file.as_raw_fd()).map(Self)
    }

    /// The first byte.
    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The word at `offset`.
    ///
    /// # Panics
    /// If there is none.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset < self.size() && self.size() - offset >= 4);
        // SAFETY: just checked.
        unsafe { self.word_unchecked(offset) }
    }

    #[inline]
    unsafe fn word_unchecked(&self, offset: usize) -> &AtomicU32 {
        debug_assert!(offset.is_multiple_of(4) && offset + 4 <= self.size());
        // SAFETY: the caller keeps the word aligned and inside the mapping, which `self` holds.
        unsafe { AtomicU32::from_ptr(self.base().add(offset).cast()) }
    }
}

impl Memory for Mapping {
    #[inline]
    unsafe fn load(&self, offset: usize, order: Ordering) -> u32 {
        // SAFETY: the trait's contract.
        unsafe { self.word_unchecked(offset) }.load(order)
    }

    #[inline]
    unsafe fn store(&self, offset: usize, value: u32, order: Ordering) {
        // SAFETY: the trait's contract.
        unsafe { self.word_unchecked(offset) }.store(value, order);
    }

    #[inline(always)]
    unsafe fn read<R>(&self, offset: usize, len: usize, read: impl FnOnce(&[u8]) -> R) -> R {
        debug_assert!(offset + len <= self.size());
        // SAFETY: the trait's contract.
        read(unsafe { std::slice::from_raw_parts(self.base().add(offset), len) })
    }

    #[inline(always)]
    unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        debug_assert!(offset + len <= self.size());
        // SAFETY: the trait's contract.
        fill(unsafe { std::slice::from_raw_parts_mut(self.base().add(offset), len) });
    }

    #[inline]
    fn claim(&self, offset: usize) {
        claim(self.base().wrapping_add(offset));
    }
}

/// Starts to fetch the cache line at `line` for writing.
#[inline(always)]
pub fn claim(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault and changes no memory.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch cannot fault and changes no memory.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
    let _ = line;
}

/// Whether a reader should [`scrub`] what it has read, where it is the only one.
///
/// On Zen 4, a line that was only read stays in its writer's cache too, and the next store to it
/// waits for a trip between the cores, one line after another. A line that its reader has also
/// written moves whole, and many can be on their way at once: bulk goes up to six times as fast.
pub fn should_scrub() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const ZEN_3_AND_4: u32 = 0x19;
        static ANSWER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            let signature = __cpuid(1).eax;
            __cpuid(0).ebx.to_le_bytes() == *b"Auth"
                && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == ZEN_3_AND_4
        });
        *ANSWER
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Zeroes one of the `len` bytes at `start` in each of their lines. See [`should_scrub`].
///
/// # Safety
/// They must be valid for writes, and nobody may need them any more.
#[inline(always)]
pub unsafe fn scrub(start: *mut u8, len: usize) {
    let mut at = 0;
    while at < len {
        // SAFETY: the caller's promise.
        unsafe { start.add(at).write_volatile(0) };
        at += 64 - (start.addr() + at) % 64;
    }
}

/// Shows `read` each piece of `bytes` with its offset, for the last time. See [`should_scrub`].
#[inline]
pub fn consume(bytes: &mut [u8], mut read: impl FnMut(usize, &[u8])) {
    const PIECE_BYTES: usize = 32 << 10;
    if bytes.len() <= SHORT_BYTES || !should_scrub() {
        return read(0, bytes);
    }
    for (index, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
        read(index * PIECE_BYTES, piece);
        // SAFETY: it is a slice, which the caller has given up.
        unsafe { scrub(piece.as_mut_ptr(), piece.len()) };
    }
}

/// Copies without filling the cache, for a destination too large to stay there.
pub fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: any bytes are a vector, each load stays within its chunk, and the fence orders the
    // stores before anything else touches them.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let (head, body, tail) = to.align_to_mut::<__m128i>();
        let (first, rest) = from.split_at(head.len());
        let (middle, last) = rest.split_at(size_of_val(body));
        head.iter_mut().zip(first).for_each(|(to, from)| *to = *from);
        for (slot, chunk) in body.iter_mut().zip(middle.chunks_exact(16)) {
            _mm_stream_si128(slot, _mm_loadu_si128(chunk.as_ptr().cast()));
        }
        _mm_sfence();
        tail.iter_mut().zip(last).for_each(|(to, from)| *to = *from);
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
}

#[cfg(test)]
pub(crate) mod model {
    //! Memory under loom, which reports every race between its words and bytes.

    use super::Memory;
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::AtomicU32;
    use std::collections::HashMap;
    use std::sync::Arc;
    use std::sync::atomic::Ordering;

    #[derive(Clone)]
    pub struct Model {
        words: Arc<HashMap<usize, AtomicU32>>,
        octets: Arc<[UnsafeCell<[u8; 8]>]>,
    }

    impl Model {
        pub fn new(len: usize, words: impl IntoIterator<Item = usize>) -> Self {
            Self {
                words: Arc::new(words.into_iter().map(|at| (at, AtomicU32::new(0))).collect()),
                octets: (0..len / 8).map(|_| UnsafeCell::new([0; 8])).collect(),
            }
        }
    }

    impl Memory for Model {
        unsafe fn load(&self, offset: usize, order: Ordering) -> u32 {
            self.words[&offset].load(order)
        }

        unsafe fn store(&self, offset: usize, value: u32, order: Ordering) {
            self.words[&offset].store(value, order);
        }

        unsafe fn read<R>(&self, offset: usize, len: usize, read: impl FnOnce(&[u8]) -> R) -> R {
            let octets = &self.octets[offset / 8..][..len.div_ceil(8)];
            // SAFETY: loom checks the access.
            let bytes: Vec<u8> = octets.iter().flat_map(|o| o.with(|p| unsafe { *p })).collect();
            read(&bytes[..len])
        }

        unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
            let mut bytes = vec![[0; 8]; len.div_ceil(8)];
            fill(&mut bytes.as_flattened_mut()[..len]);
            for (octet, value) in self.octets[offset / 8..][..bytes.len()].iter().zip(bytes) {
                // SAFETY: loom checks the access.
                octet.with_mut(|p| unsafe { *p = value });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn scrubbing_touches_each_line_and_nothing_outside_the_range() {
        #[repr(align(64))]
        struct Lines([u8; 256]);
        for (start, len) in (0..70).flat_map(|start| (0..150).map(move |len| (start, len))) {
            let mut lines = Lines([1; 256]);
            // SAFETY: the range lies in the array.
            unsafe { super::scrub(lines.0[start..].as_mut_ptr(), len) };
            let is_first_in_line = |at: &usize| *at == start || at.is_multiple_of(64);
            let zeroed = (0..256).filter(|&at| lines.0[at] == 0);
            assert!(zeroed.eq((start..start + len).filter(is_first_in_line)));
        }
    }

    #[test]
    fn a_copy_past_the_cache_is_exact_at_every_alignment() {
        let from: Vec<u8> = (1..=200).collect();
        for (start, len) in (0..33).flat_map(|start| (0..100).map(move |len| (start, len))) {
            let mut to = [0; 140];
            super::copy_past_cache(&mut to[start..][..len], &from[3..][..len]);
            assert_eq!(to[start..][..len], from[3..][..len]);
            assert!(to[..start].iter().chain(&to[start + len..]).all(|&byte| byte == 0));
        }
    }
}
