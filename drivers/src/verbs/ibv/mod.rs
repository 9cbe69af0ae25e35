//! Owned handles over libibverbs. Each keeps alive what it was made from, so any order of drops is right.

mod device;
mod library;
mod memory;
mod queue_pair;
mod queues;
pub mod sys;

pub use device::{DEVICES, Device, Event};
pub use library::Library;
pub use memory::{Region, Window};
pub use queue_pair::{Path, QueuePair};
pub use queues::{Queues, RECEIVE_BATCH};

use std::ffi::c_int;
use std::io;

/// An object of the library's, and the call that destroys it.
#[derive(Debug)]
struct Owned<T> {
    raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs locks its objects itself, unless a thread domain is asked for.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that makes an object, or else sets `errno`.
    ///
    /// # Safety
    /// `destroy` must fit `raw`, and whatever `raw` was made from must outlive the result.
    unsafe fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        if raw.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self { raw, destroy }) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s contract. It fails only once the device is gone, and its objects with it.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// The result of a call that returns an error's number, or -1 with `errno` set, as some providers do.
#[inline]
fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}
