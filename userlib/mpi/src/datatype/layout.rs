//! Where a datatype's bytes lie, reduced to runs and strides, and the loops that copy them.

use std::ptr::copy_nonoverlapping;
use std::sync::Arc;

/// A list with at most this many entries is merged into a list that contains it.
const LONGEST_INLINED: usize = 16;
const UNROLL: usize = 8;

/// Some bytes, in the order that they are packed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Piece {
    offset: isize,
    pub size: usize,
    form: Form,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum Form {
    #[default]
    Run,
    /// Copies of a piece at this distance, as many as the size takes.
    Repeat(isize, Arc<Piece>),
    /// Pieces that are not empty, each with the number of bytes before it.
    List(Arc<[(usize, Piece)]>),
}

/// A datatype's piece, repeated at its extent for as long as a message is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub piece: Piece,
    pub extent: isize,
}

impl Piece {
    pub fn run(size: usize) -> Self {
        Self { offset: 0, size, form: Form::Run }
    }

    pub fn shifted(self, by: isize) -> Self {
        Self { offset: self.offset.wrapping_add(by), ..self }
    }

    /// The caller has checked that the result's size and bounds do not overflow.
    pub fn repeated(self, count: usize, stride: isize) -> Self {
        let size = self.size * count;
        let continues = |step: isize, item: &Self| {
            step.checked_mul((self.size / item.size) as isize) == Some(stride)
        };
        match &self.form {
            _ if size == 0 => Self::default(),
            _ if count == 1 => self,
            Form::Run if stride == self.size as isize => Self { size, ..self },
            Form::Repeat(step, item) if continues(*step, item) => Self { size, ..self },
            _ => {
                let offset = self.offset;
                Self {
                    offset,
                    size,
                    form: Form::Repeat(stride, Arc::new(Self { offset: 0, ..self })),
                }
            }
        }
    }

    pub fn joined(pieces: impl IntoIterator<Item = Self>) -> Self {
        let mut list: Vec<Self> = Vec::new();
        let mut push = |piece: Self| match list.last_mut() {
            Some(last) if last.is_continued_by(&piece) => last.size += piece.size,
            _ => list.push(piece),
        };
        for piece in pieces.into_iter().filter(|piece| piece.size > 0) {
            match &piece.form {
                Form::List(inner) if inner.len() <= LONGEST_INLINED => {
                    inner.iter().for_each(|(_, it)| push(it.clone().shifted(piece.offset)))
                }
                _ => push(piece),
            }
        }
        let [first, second, ..] = &list[..] else { return list.pop().unwrap_or_default() };
        let stride = second.offset.wrapping_sub(first.offset);
        if list.windows(2).all(|pair| pair[0].clone().shifted(stride) == pair[1]) {
            return first.clone().repeated(list.len(), stride);
        }
        let mut size = 0;
        let entry = |piece: Self| {
            size += piece.size;
            (size - piece.size, piece)
        };
        let entries = list.into_iter().map(entry).collect();
        Self { offset: 0, size, form: Form::List(entries) }
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        matches!((&self.form, &next.form), (Form::Run, Form::Run))
            && self.offset.wrapping_add_unsigned(self.size) == next.offset
    }
}

/// A copy between laid-out memory and packed bytes: to them if `PACKS`, else from them.
///
/// Each method needs the laid-out bytes that it is asked for, and as many at `packed`, to be valid.
struct Mover<const PACKS: bool> {
    packed: *mut u8,
}

impl<const PACKS: bool> Mover<PACKS> {
    #[inline(always)]
    unsafe fn copy(laid_out: *mut u8, packed: *mut u8, len: usize) {
        let (from, to) = if PACKS { (laid_out, packed) } else { (packed, laid_out) };
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(from, to, len) }
    }

    /// Moves runs of `N` to `2 * N` bytes by two copies of fixed size, which need no call.
    #[inline(always)]
    unsafe fn short_runs<const N: usize>(
        &self,
        at: *mut u8,
        len: usize,
        count: usize,
        stride: isize,
    ) {
        let one = |index: usize| {
            let at = at.wrapping_offset(index as isize * stride);
            // SAFETY: the caller's promise.
            unsafe {
                let packed = self.packed.add(index * len);
                Self::copy(at, packed, N);
                if len != N {
                    Self::copy(at.add(len - N), packed.add(len - N), N);
                }
            }
        };
        // Otherwise the loop's own counting takes longer than the shortest runs.
        let unrolled = count - count % UNROLL;
        for first in (0..unrolled).step_by(UNROLL) {
            (0..UNROLL).for_each(|more| one(first + more));
        }
        (unrolled..count).for_each(one);
    }

    #[inline(always)]
    unsafe fn runs(&mut self, at: *mut u8, len: usize, count: usize, stride: isize) {
        // SAFETY: the caller's promise.
        unsafe {
            match len {
                1 => self.short_runs::<1>(at, 1, count, stride),
                4 => self.short_runs::<4>(at, 4, count, stride),
                8 => self.short_runs::<8>(at, 8, count, stride),
                16 => self.short_runs::<16>(at, 16, count, stride),
                2..4 => self.short_runs::<2>(at, len, count, stride),
                5..8 => self.short_runs::<4>(at, len, count, stride),
                9..16 => self.short_runs::<8>(at, len, count, stride),
                17..=32 => self.short_runs::<16>(at, len, count, stride),
                33..=64 => self.short_runs::<32>(at, len, count, stride),
                65..=128 => self.short_runs::<64>(at, len, count, stride),
                _ => (0..count).for_each(|index| {
                    let at = at.wrapping_offset(index as isize * stride);
                    Self::copy(at, self.packed.add(index * len), len)
                }),
            }
            self.packed = self.packed.add(count * len);
        }
    }

    /// Moves `len` of a piece's bytes, after the first `skip`.
    #[inline(always)]
    unsafe fn piece(&mut self, origin: *mut u8, piece: &Piece, skip: usize, len: usize) {
        let at = origin.wrapping_offset(piece.offset);
        // SAFETY: the caller's promise.
        unsafe {
            match &piece.form {
                Form::Run => self.runs(at.wrapping_add(skip), len, 1, 0),
                Form::Repeat(stride, item) => self.repeat(at, item, *stride, skip, len),
                Form::List(entries) => self.list(at, entries, skip, len),
            }
        }
    }

    #[inline(never)]
    unsafe fn list(
        &mut self,
        at: *mut u8,
        entries: &[(usize, Piece)],
        skip: usize,
        mut len: usize,
    ) {
        let first = if skip == 0 { 0 } else { entries.partition_point(|it| it.0 <= skip) - 1 };
        for (before, piece) in &entries[first..] {
            let skip = skip.saturating_sub(*before);
            let part = len.min(piece.size - skip);
            // SAFETY: the caller's promise.
            unsafe { self.piece(at, piece, skip, part) };
            len -= part;
            if len == 0 {
                break;
            }
        }
    }

    #[inline(never)]
    unsafe fn repeat(&mut self, at: *mut u8, item: &Piece, stride: isize, skip: usize, len: usize) {
        let nth = |index: usize| at.wrapping_offset(stride.wrapping_mul(index as isize));
        let (first, end) = (skip.div_ceil(item.size), (skip + len) / item.size);
        let head = len.min(first * item.size - skip);
        let tail = len - head - end.saturating_sub(first) * item.size;
        // SAFETY: the caller's promise; the head, the whole items and the tail make up the range.
        unsafe {
            if head > 0 {
                self.piece(nth(first - 1), item, skip % item.size, head);
            }
            if let Form::Run = item.form {
                let at = nth(first).wrapping_offset(item.offset);
                self.runs(at, item.size, end.saturating_sub(first), stride);
            } else {
                (first..end).for_each(|index| self.piece(nth(index), item, 0, item.size));
            }
            if tail > 0 {
                self.piece(nth(end), item, 0, tail);
            }
        }
    }

    unsafe fn message(mut self, layout: &Layout, origin: *mut u8, skip: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match layout.run_of(skip + len) {
                _ if len == 0 => {}
                Some(offset) => {
                    self.runs(origin.wrapping_offset(offset + skip as isize), len, 1, 0)
                }
                None => self.repeat(origin, &layout.piece, layout.extent, skip, len),
            }
        }
    }
}

impl Layout {
    /// If a message of `len` bytes is one run, its offset.
    #[inline(always)]
    pub fn run_of(&self, len: usize) -> Option<isize> {
        let Piece { offset, size, form } = &self.piece;
        (matches!(form, Form::Run) && (self.extent == *size as isize || len <= *size))
            .then_some(*offset)
    }

    /// Shows `visit` the offset and length of each run of a message of `len` bytes, in order.
    #[inline]
    pub fn try_for_each_run<E>(&self, len: usize, visit: &mut Visitor<'_, E>) -> Result<(), E> {
        match self.run_of(len) {
            Some(offset) => visit(offset, len),
            None => self.piece.visit_copies(0, self.extent, len, visit),
        }
    }
}

type Visitor<'a, E> = dyn FnMut(isize, usize) -> Result<(), E> + 'a;

impl Piece {
    /// Visits the runs in the first `len` bytes of copies of it, which are `stride` apart from `origin`.
    fn visit_copies<E>(
        &self,
        origin: isize,
        stride: isize,
        len: usize,
        visit: &mut Visitor<'_, E>,
    ) -> Result<(), E> {
        (0..len.div_ceil(self.size)).try_for_each(|index| {
            let at =
                origin.wrapping_add(stride.wrapping_mul(index as isize)).wrapping_add(self.offset);
            let len = self.size.min(len - index * self.size);
            match &self.form {
                Form::Run => visit(at, len),
                Form::Repeat(stride, item) => item.visit_copies(at, *stride, len, visit),
                Form::List(entries) => (entries.iter().take_while(|(before, _)| *before < len))
                    .try_for_each(|(before, it)| {
                        it.visit_copies(at, 0, it.size.min(len - before), visit)
                    }),
            }
        })
    }
}

impl unisono::raw::Layout for Layout {
    unsafe fn gather(&self, start: *const u8, offset: usize, into: &mut [u8]) {
        let mover = Mover::<true> { packed: into.as_mut_ptr() };
        // SAFETY: the caller's promise. The laid-out memory is only read.
        unsafe { mover.message(self, start.cast_mut(), offset, into.len()) }
    }

    unsafe fn scatter(&self, start: *mut u8, offset: usize, bytes: &[u8]) {
        let mover = Mover::<false> { packed: bytes.as_ptr().cast_mut() };
        // SAFETY: the caller's promise. The packed bytes are only read.
        unsafe { mover.message(self, start, offset, bytes.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use fastrand::Rng;
    use unisono::raw::Layout as _;

    /// A piece, and the offset of each of its bytes.
    fn random_piece(rng: &mut Rng, depth: u32) -> (Piece, Vec<isize>) {
        let shift = rng.isize(-40..40);
        let (piece, offsets): (_, Vec<isize>) = match rng.u32(..3).min(depth) {
            0 => {
                let size = if rng.bool() { rng.usize(..10) } else { rng.usize(..150) };
                (Piece::run(size), (0..size as isize).collect())
            }
            1 => {
                let (item, offsets) = random_piece(rng, depth - 1);
                let count = rng.isize(0..if depth == 1 { 20 } else { 5 });
                let stride = if rng.bool() { item.size as isize } else { rng.isize(-90..90) };
                let all = (0..count).flat_map(|i| offsets.iter().map(move |it| it + i * stride));
                (item.repeated(count as usize, stride), all.collect())
            }
            _ => {
                let parts = (0..rng.u32(..5)).map(|_| random_piece(rng, depth - 1));
                let (pieces, offsets): (Vec<_>, Vec<_>) = parts.unzip();
                (Piece::joined(pieces), offsets.concat())
            }
        };
        (piece.shifted(shift), offsets.into_iter().map(|offset| offset + shift).collect())
    }

    #[test]
    fn any_range_of_any_layout_moves_the_bytes_that_a_plain_loop_would() {
        const MIDDLE: isize = 1 << 16;
        let mut rng = Rng::with_seed(1);
        let memory: Vec<u8> = (0..2 * MIDDLE).map(|_| rng.u8(..)).collect();
        for _ in 0..3000 {
            let (piece, offsets) = random_piece(&mut rng, 3);
            let extent = if rng.bool() { piece.size as isize } else { rng.isize(-99..99) };
            let places =
                (0..3).flat_map(|i| offsets.iter().map(move |it| MIDDLE + it + i * extent));
            let places: Vec<_> = places.map(|place| place as usize).collect();
            let skip = rng.usize(..=places.len());
            let places = &places[skip..rng.usize(skip..=places.len())];
            let expected: Vec<_> = places.iter().map(|&place| memory[place]).collect();
            let mut restored = vec![0; memory.len()];
            places.iter().for_each(|&place| restored[place] = memory[place]);

            let layout = Layout { piece, extent };
            let (mut packed, mut unpacked) = (vec![0; places.len()], vec![0; memory.len()]);
            // SAFETY: indexing has just shown that every place is in the memory.
            unsafe {
                layout.gather(memory.as_ptr().offset(MIDDLE), skip, &mut packed);
                layout.scatter(unpacked.as_mut_ptr().offset(MIDDLE), skip, &expected);
            }
            assert!(packed == expected && unpacked == restored, "{layout:?} from {skip}");

            let (len, mut visited) = (skip + places.len(), Vec::new());
            let mut visit = |at: isize, len: usize| {
                visited.extend(((MIDDLE + at) as usize..).take(len));
                Ok::<(), ()>(())
            };
            assert!(len == 0 || layout.try_for_each_run(len, &mut visit).is_ok());
            assert_eq!(visited[skip..], *places, "{layout:?}");
        }
    }

    #[test]
    fn regular_pieces_collapse_into_runs_and_strides() {
        let column = Piece::run(8).repeated(100, 800);
        let listed =
            (0..100).flat_map(|row| [0, 4].map(|at| Piece::run(4).shifted(row * 800 + at)));
        assert_eq!(Piece::joined(listed), column);
        assert_eq!(Piece::run(8).repeated(10, 800).repeated(10, 8000), column);
        assert_eq!(Piece::run(8).repeated(4, 8).repeated(2, 32), Piece::run(64));
    }
}
