//! Intel MPI 2021's `mpi_abi.h` gives five constants that we use other values than the standard
//! does. A binary does not show which header it had, so `UNISONO_MPI_HEADER` says.

use crate::abi;
use crate::error::Result;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static IS_INTEL: AtomicBool = AtomicBool::new(false);

pub fn read_environment() -> Result {
    let header = std::env::var_os("UNISONO_MPI_HEADER").unwrap_or_default();
    let is_known = ["", "standard", "intel"].iter().any(|known| header == *known);
    ensure!(is_known, ERR_ARG, "UNISONO_MPI_HEADER is {header:?}, not \"standard\" or \"intel\"");
    IS_INTEL.store(header == "intel", Relaxed);
    Ok(())
}

/// What the program means by `MPI_ERRORS_RETURN`. It has swapped places with `MPI_ERRORS_ABORT`.
pub fn errors_return() -> abi::Errhandler {
    if IS_INTEL.load(Relaxed) { abi::ERRORS_ABORT } else { abi::ERRORS_RETURN }
}

/// The standard's number for an attribute key of the program's.
pub fn standard_key(key: c_int) -> c_int {
    match key {
        _ if !IS_INTEL.load(Relaxed) => key,
        505 => abi::UNIVERSE_SIZE,
        506 => abi::APPNUM,
        507 => abi::LASTUSEDCODE,
        _ => key,
    }
}
