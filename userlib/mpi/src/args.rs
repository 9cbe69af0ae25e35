//! From C's arguments to checked ones. An implementation says by its parameter types what it wants.

use crate::abi;
use crate::error::Result;
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};

/// What an argument of the C type `C` can become.
pub trait Arg<C>: Sized {
    /// # Safety
    /// A pointer must be null, or valid for all that the standard says the call does with it, for
    /// as long as the standard says. That is also what makes the result's methods safe.
    unsafe fn from_c(raw: C) -> Result<Self>;
}

/// # Safety
/// As for [`Arg::from_c`].
#[inline(always)]
pub unsafe fn arg<C, A: Arg<C>>(raw: C) -> Result<A> {
    // SAFETY: the caller's promise.
    unsafe { A::from_c(raw) }
}

impl<T> Arg<T> for T {
    #[inline(always)]
    unsafe fn from_c(raw: T) -> Result<T> {
        Ok(raw)
    }
}

/// Implements [`Arg`] for each `from => to` by an expression.
macro_rules! conversions {
    ($($(<$($generic:tt),*>)? [$from:ty => $to:ty] |$raw:pat_param| $body:expr;)*) => {$(
        impl$(<$($generic),*>)? $crate::args::Arg<$from> for $to {
            #[inline(always)]
            unsafe fn from_c($raw: $from) -> $crate::error::Result<Self> {
                $body
            }
        }
    )*};
}
pub(crate) use conversions;

/// A place for a result, or for an argument that is also one. Places may alias.
pub type Out<'a, T> = &'a Cell<T>;

/// A status that the program may have chosen to ignore.
#[derive(Clone, Copy)]
pub struct StatusOut<'a>(pub Option<Out<'a, abi::Status>>);

impl StatusOut<'_> {
    pub const IGNORED: Self = Self(None);

    /// Sets all but the error field, which only calls that end several requests may touch.
    #[inline(always)]
    pub fn set(self, status: impl FnOnce() -> abi::Status) {
        if let Some(out) = self.0 {
            let mut status = status();
            status.error = out.get().error;
            out.set(status);
        }
    }
}

/// A number of things.
#[derive(Clone, Copy)]
pub struct Count(pub usize);

#[inline(always)]
pub fn count(number: impl Into<i64>) -> Result<usize> {
    #[cold]
    fn negative(number: i64) -> Result<usize> {
        fail!(ERR_COUNT, "the count {number} is negative")
    }
    let number = number.into();
    usize::try_from(number).or_else(|_| negative(number))
}

/// An address that only its datatype gives a meaning to.
#[derive(Clone, Copy)]
pub struct Address(pub *mut u8);

impl Address {
    /// For a buffer that stands only for a shape. No datatype reaches the first page from here.
    pub const ANY: Self = Self(std::ptr::without_provenance_mut(1 << 62));

    #[inline]
    pub fn is_in_place(self) -> bool {
        self.0.addr() == abi::IN_PLACE
    }

    pub fn bytes(self) -> Array<u8> {
        Array(self.0)
    }
}

/// An array whose length other arguments give.
pub struct Array<T>(*mut T);

impl<T> Clone for Array<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Array<T> {}

impl<T: Copy> Array<T> {
    pub fn address(self) -> usize {
        self.0.addr()
    }

    #[inline]
    pub fn places<'a>(self, len: usize) -> Result<&'a [Cell<T>]> {
        if len == 0 {
            return Ok(&[]);
        }
        ensure!(is_usable(self.0), ERR_ARG, "an array of {len} is at {:p}", self.0);
        // SAFETY: `from_c`'s contract. Arrays that C calls const are only read.
        Ok(unsafe { std::slice::from_raw_parts(self.0.cast(), len) })
    }

    pub fn read(self, len: usize) -> Result<Vec<T>> {
        Ok(self.places(len)?.iter().map(Cell::get).collect())
    }

    /// Stores as many of `values` as `room` allows.
    pub fn write(self, room: usize, values: &[T]) -> Result {
        let places = self.places(room.min(values.len()))?;
        places.iter().zip(values).for_each(|(place, &value)| place.set(value));
        Ok(())
    }
}

impl Array<c_char> {
    /// Stores as much of `text` as fits in `room` with its terminator. Returns that length.
    pub fn write_text(self, room: usize, text: &[u8]) -> Result<c_int> {
        let kept = text.iter().take(room.saturating_sub(1)).chain(&[0]);
        let kept: Vec<_> = kept.map(|&byte| byte as c_char).collect();
        self.write(room, &kept).map(|()| kept.len() as c_int - 1)
    }
}

/// An array of `int`, or of one of the 64-bit types.
#[derive(Clone, Copy)]
pub enum Numbers {
    Small(Array<c_int>),
    Large(Array<i64>),
}

impl Numbers {
    /// The number at `index` of `len`, unless it is negative.
    #[inline(always)]
    pub fn natural(self, index: usize, len: usize) -> Option<usize> {
        match self {
            Self::Small(array) => array.places(len).ok()?[index].get().try_into().ok(),
            Self::Large(array) => array.places(len).ok()?[index].get().try_into().ok(),
        }
    }

    pub fn read(self, len: usize) -> Result<Vec<i64>> {
        match self {
            Self::Small(array) => Ok(array.places(len)?.iter().map(|it| it.get().into()).collect()),
            Self::Large(array) => array.read(len),
        }
    }

    pub fn counts(self, len: usize) -> Result<Vec<usize>> {
        self.read(len)?.into_iter().map(count).collect()
    }
}

/// A place for an `int`, or for one of the 64-bit types.
#[derive(Clone, Copy)]
pub enum Number<'a> {
    Small(Out<'a, c_int>),
    Large(Out<'a, i64>),
}

impl Number<'_> {
    pub fn get(self) -> i64 {
        match self {
            Self::Small(out) => out.get().into(),
            Self::Large(out) => out.get(),
        }
    }

    /// Stores `value`, or `MPI_UNDEFINED` if there is none or it does not fit.
    pub fn set(self, value: impl Into<Option<usize>>) {
        let value = value.into().and_then(|it| i64::try_from(it).ok());
        let value = value.unwrap_or(abi::UNDEFINED.into());
        match self {
            Self::Small(out) => out.set(value.try_into().unwrap_or(abi::UNDEFINED)),
            Self::Large(out) => out.set(value),
        }
    }
}

/// No object lies in the first page, where null and MPI's special addresses are.
pub const FIRST_ADDRESS: usize = 4096;

#[inline(always)]
fn is_usable<T>(pointer: *mut T) -> bool {
    pointer.addr() >= FIRST_ADDRESS && pointer.is_aligned()
}

/// # Safety
/// As for [`Arg::from_c`].
#[inline(always)]
unsafe fn place<'a, T>(pointer: *mut T) -> Result<Out<'a, T>> {
    #[cold]
    fn unusable(address: usize) -> Result {
        fail!(ERR_ARG, "a pointer argument is {address:#x}, which is null or misaligned")
    }
    if !is_usable(pointer) {
        unusable(pointer.addr())?;
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { &*pointer.cast() })
}

const _: () = assert!(size_of::<isize>() == size_of::<i64>(), "MPI_Aint must have 64 bits");

conversions! {
    [c_int => i64] |raw| Ok(raw.into());
    [isize => i64] |raw| Ok(raw as i64);
    [c_int => bool] |raw| Ok(raw != 0);
    [c_int => Count] |raw| count(raw).map(Count);
    [i64 => Count] |raw| count(raw).map(Count);
    [isize => Count] |raw| count(raw as i64).map(Count);
    [*const c_void => Address] |raw| Ok(Address(raw.cast_mut().cast()));
    [*mut c_void => Address] |raw| Ok(Address(raw.cast()));
    <T> [*const T => Array<T>] |raw| Ok(Array(raw.cast_mut()));
    <T> [*mut T => Array<T>] |raw| Ok(Array(raw));
    [*mut isize => Array<i64>] |raw| Ok(Array(raw.cast()));
    [*const c_int => Numbers] |raw| Ok(Numbers::Small(Array(raw.cast_mut())));
    [*const i64 => Numbers] |raw| Ok(Numbers::Large(Array(raw.cast_mut())));
    [*const isize => Numbers] |raw| Ok(Numbers::Large(Array(raw.cast_mut().cast())));
    // SAFETY: `from_c`'s contract, here and below.
    <'a, T> [*mut T => Out<'a, T>] |raw| unsafe { place(raw) };
    // SAFETY: as above.
    <'a> [*mut c_void => Out<'a, Address>] |raw| unsafe { place(raw.cast()) };
    // SAFETY: as above.
    <'a> [*mut isize => Out<'a, i64>] |raw| unsafe { place(raw.cast()) };
    // SAFETY: as above.
    <'a> [*mut c_int => Number<'a>] |raw| unsafe { place(raw) }.map(Number::Small);
    // SAFETY: as above.
    <'a> [*mut i64 => Number<'a>] |raw| unsafe { place(raw) }.map(Number::Large);
    // SAFETY: as above.
    <'a> [*mut isize => Number<'a>] |raw| unsafe { place(raw.cast()) }.map(Number::Large);
    // SAFETY: as above.
    [*const abi::Status => abi::Status] |raw| unsafe { place(raw.cast_mut()) }.map(Cell::get);
    <'a> [*mut abi::Status => StatusOut<'a>] |raw| {
        // SAFETY: as above.
        (!raw.is_null()).then(|| unsafe { place(raw) }).transpose().map(StatusOut)
    };
    // SAFETY: as above.
    <'a> [*const c_char => &'a CStr] |raw| unsafe { place(raw.cast_mut()).map(|_| CStr::from_ptr(raw)) };
}

/// A function of the program's, as its address.
#[derive(Clone, Copy)]
pub struct Callback(*mut c_void);

conversions! {
    [*mut c_void => Callback] |raw| Ok(Callback(raw));
}

impl Callback {
    pub fn address(self) -> usize {
        self.0.addr()
    }

    /// The function, unless this is null or one of MPI's stand-ins.
    ///
    /// # Safety
    /// `F` must be the function pointer type that the standard gives the argument.
    pub unsafe fn get<F: Copy>(self) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the caller's promise.
        (self.address() >= FIRST_ADDRESS).then(|| unsafe { std::mem::transmute_copy(&self.0) })
    }
}
