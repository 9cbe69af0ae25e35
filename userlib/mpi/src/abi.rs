//! The ABI's types and constants, less the "MPI_" of their names.

use std::ffi::{c_int, c_void};

pub use constants::*;

#[allow(dead_code)]
mod constants {
    use super::*;

    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

/// What a program holds in place of an object. It is a number, and never dereferenced.
pub trait Handle: Copy + PartialEq {
    /// Tells its handles from those of other kinds.
    const KIND: usize;
    /// The error class for a bad one.
    const CLASS: c_int;
    const NOUN: &str;
    const NULL: Self;

    fn from_bits(bits: usize) -> Self;
    fn bits(self) -> usize;
}

macro_rules! handles {
    ($($name:ident: $kind:literal, $class:ident, $null:expr, $noun:literal;)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl Handle for $name {
            const KIND: usize = $kind;
            const CLASS: c_int = $class;
            const NOUN: &str = $noun;
            const NULL: Self = $null;

            #[inline]
            fn from_bits(bits: usize) -> Self {
                Self(bits)
            }

            #[inline]
            fn bits(self) -> usize {
                self.0
            }
        }
    )*};
}

handles! {
    Comm: 1, ERR_COMM, COMM_NULL, "communicator";
    Datatype: 2, ERR_TYPE, DATATYPE_NULL, "datatype";
    Errhandler: 3, ERR_ERRHANDLER, ERRHANDLER_NULL, "error handler";
    File: 4, ERR_FILE, FILE_NULL, "file";
    Group: 5, ERR_GROUP, GROUP_NULL, "group";
    Info: 6, ERR_INFO, INFO_NULL, "info object";
    Message: 7, ERR_REQUEST, MESSAGE_NULL, "message";
    Op: 8, ERR_OP, OP_NULL, "operator";
    Request: 9, ERR_REQUEST, REQUEST_NULL, "request";
    Session: 10, ERR_SESSION, SESSION_NULL, "session";
    Win: 11, ERR_WIN, WIN_NULL, "window";
    Keyval: 12, ERR_KEYVAL, Keyval(KEYVAL_INVALID as usize), "attribute key";
}

/// `MPI_Status`. The program sees the first three fields.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
pub struct Status {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub is_cancelled: c_int,
    pub bytes: u64,
    unused: u64,
}

const _: () = assert!(size_of::<Status>() == F_STATUS_SIZE as usize * size_of::<c_int>());

impl Status {
    pub const EMPTY: Self = Self::new(ANY_SOURCE, ANY_TAG, 0);
    pub const OF_NOBODY: Self = Self::new(PROC_NULL, ANY_TAG, 0);
    pub const CANCELLED: Self = Self { is_cancelled: 1, ..Self::EMPTY };

    pub const fn new(source: c_int, tag: c_int, bytes: usize) -> Self {
        Self { source, tag, error: SUCCESS, is_cancelled: 0, bytes: bytes as u64, unused: 0 }
    }
}

pub type UserFunction = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int, *mut Datatype);
pub type UserFunctionC = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut i64, *mut Datatype);
