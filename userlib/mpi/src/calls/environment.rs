//! Starting and ending, and what the library says about itself.

use super::prelude::*;
use crate::entry::{self, ENDED, STARTED};
use crate::{collective, handler, request, state, threads};
use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};
use std::sync::OnceLock;
use unisono::group::Call;

/// The thread level, and the thread that initialised MPI.
static BEGINNING: OnceLock<(c_int, usize)> = OnceLock::new();

pub fn init(argc: *mut c_int, argv: *mut *mut *mut c_char) -> Result {
    init_thread(argc, argv, abi::THREAD_SINGLE, &0.into())
}

pub fn init_thread(
    _argc: *mut c_int,
    _argv: *mut *mut *mut c_char,
    required: c_int,
    provided: Out<'_, c_int>,
) -> Result {
    let levels = [abi::THREAD_SINGLE, abi::THREAD_FUNNELED, abi::THREAD_SERIALIZED];
    let level = levels.into_iter().find(|&it| it >= required).unwrap_or(abi::THREAD_MULTIPLE);
    let is_first = BEGINNING.set((level, threads::current())).is_ok();
    ensure!(is_first, ERR_OTHER, "MPI can be initialised only once");
    state::start(level == abi::THREAD_MULTIPLE)?;
    give(provided, level)
}

pub fn finalize() -> Result {
    for handle in [abi::COMM_SELF, abi::COMM_WORLD] {
        let comm: Comm = lookup(handle)?;
        comm.attributes.clear(handle.0)?;
        comm.send_buffer.detach()?;
    }
    mpi().send_buffer.detach()?;
    // Until all are here, another rank may still need this one to receive or to serve a module.
    let met = collective::run(&mpi().endpoint().world(), Call::barrier());
    request::finish_detached();
    match met {
        // The survivors of a failure may end in good order.
        Err(failure) if failure.0.code != abi::ERR_PROC_ABORTED => return Err(failure),
        _ => drop(state::take_endpoint()),
    }
    Ok(())
}

pub fn abort(_comm: abi::Comm, code: c_int) -> Result {
    handler::abort(code, &format!("MPI_Abort was called with the code {code}"))
}

pub fn initialized(flag: Flag<'_>) -> Result {
    give(flag, entry::is(STARTED))
}

pub fn finalized(flag: Flag<'_>) -> Result {
    give(flag, entry::is(ENDED))
}

fn beginning() -> Result<(c_int, usize)> {
    let Some(&beginning) = BEGINNING.get() else {
        fail!(ERR_OTHER, "MPI_Init has not been called")
    };
    Ok(beginning)
}

pub fn query_thread(provided: Out<'_, c_int>) -> Result {
    give(provided, beginning()?.0)
}

pub fn is_thread_main(flag: Flag<'_>) -> Result {
    give(flag, beginning()?.1 == threads::current())
}

pub fn get_version(version: Out<'_, c_int>, subversion: Out<'_, c_int>) -> Result {
    give(version, abi::VERSION).and(give(subversion, abi::SUBVERSION))
}

pub fn abi_get_version(major: Out<'_, c_int>, minor: Out<'_, c_int>) -> Result {
    give(major, abi::ABI_VERSION).and(give(minor, abi::ABI_SUBVERSION))
}

pub fn get_library_version(text: Array<c_char>, len: Out<'_, c_int>) -> Result {
    let version = concat!("Unisono ", env!("CARGO_PKG_VERSION"));
    give(len, text.write_text(abi::MAX_LIBRARY_VERSION_STRING as usize, version.as_bytes())?)
}

pub fn get_processor_name(name: Array<c_char>, len: Out<'_, c_int>) -> Result {
    let system = rustix::system::uname();
    give(len, name.write_text(abi::MAX_PROCESSOR_NAME as usize, system.nodename().to_bytes())?)
}

/// The one resource that `MPI_Comm_split_type` knows.
pub const SHARED_MEMORY: &str = "mpi_shared_memory";

pub fn get_hw_resource_info(info: Out<'_, abi::Info>) -> Result {
    give(info, Info::of([(SHARED_MEMORY, "true")]).publish()?)
}

pub fn abi_get_info(info: Out<'_, abi::Info>) -> Result {
    let sizes = ["mpi_aint_size", "mpi_count_size", "mpi_offset_size"];
    give(info, Info::of(sizes.map(|key| (key, size_of::<i64>().to_string()))).publish()?)
}

pub fn abi_get_fortran_info(out: Out<'_, abi::Info>) -> Result {
    let mut info = Info::default();
    for predefined in crate::datatype::predefined::ALL {
        let name = predefined.name.to_lowercase();
        let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let (key, value) = match &*name {
            "logical" | "integer" | "real" | "double_precision" => {
                ("size", predefined.size.to_string())
            }
            "double_complex" => ("supported", "true".into()),
            _ if stem != name => ("supported", "true".into()),
            _ => continue,
        };
        info.set(format!("mpi_{name}_{key}").as_bytes(), value.as_bytes());
    }
    give(out, info.publish()?)
}

pub fn abi_get_fortran_booleans(
    size: c_int,
    yes: Address,
    no: Address,
    is_set: Flag<'_>,
) -> Result {
    ensure!(matches!(size, 1 | 2 | 4 | 8 | 16), ERR_ARG, "no logical type has {size} bytes");
    yes.bytes().write(size as usize, &1u128.to_le_bytes())?;
    no.bytes().write(size as usize, &0u128.to_le_bytes())?;
    give(is_set, true)
}

pub fn abi_set_fortran_info(_info: Info) -> Result {
    fail!(ERR_ABI, "Fortran's types and values are fixed to those of gfortran")
}

pub fn abi_set_fortran_booleans(_size: c_int, _yes: Address, _no: Address) -> Result {
    abi_set_fortran_info(Info::default())
}

/// The standard gives it no effect but in a profiler.
pub fn pcontrol(_level: c_int) -> Result {
    Ok(())
}

/// The alignment that `hints` ask of new memory.
pub fn alignment_of(hints: &Info) -> Result<usize> {
    Ok(match hints.get("mpi_minimum_memory_alignment").map(String::from_utf8_lossy) {
        None => 1,
        Some(text) => match text.parse::<usize>() {
            Ok(alignment) if alignment.is_power_of_two() => alignment,
            _ => fail!(ERR_INFO_VALUE, "the alignment {text:?} is no power of two"),
        },
    })
}

pub fn alloc_mem(size: isize, hints: Info, address: Out<'_, Address>) -> Result {
    ensure!(size >= 0, ERR_SIZE, "the size {size} is negative");
    let alignment = alignment_of(&hints)?;
    let mut buffer = match mpi().endpoint().alloc::<u8>(size as usize + (alignment - 1)) {
        Ok(buffer) => buffer,
        Err(error) => fail!(ERR_NO_MEM, "cannot allocate {size} bytes: {error}"),
    };
    let start = buffer.as_mut_ptr().map_addr(|start| start.next_multiple_of(alignment));
    mpi().allocations.borrow_mut().insert(start.addr(), buffer);
    give(address, Address(start))
}

pub fn free_mem(Address(start): Address) -> Result {
    let is_known =
        start.is_null() || mpi().allocations.borrow_mut().remove(&start.addr()).is_some();
    ensure!(is_known, ERR_BASE, "{start:p} is not from MPI_Alloc_mem, or was freed");
    Ok(())
}

fn seconds(time: Timespec) -> f64 {
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

pub fn wtime() -> f64 {
    seconds(clock_gettime(ClockId::Monotonic))
}

pub fn wtick() -> f64 {
    seconds(clock_getres(ClockId::Monotonic))
}

pub fn toint(handle: impl Handle) -> c_int {
    handle.bits() as c_int
}

pub fn fromint<H: Handle>(number: c_int) -> H {
    H::from_bits(number as usize)
}
