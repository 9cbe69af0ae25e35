//! Making windows, asking about them, and ending them.

use super::constructors::check_intra;
use super::environment::alignment_of;
use super::prelude::*;
use super::types::{set_name, write_name};
use crate::info::MEMORY_KINDS;
use crate::window::{Facts, NONCONTIGUOUS, PAGE_BYTES, Window};

type WinOut<'a> = Out<'a, abi::Win>;

/// The standard's hints, with their defaults. They only permit, so a window just keeps them.
const HINTS: [(&str, &str); 7] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("mpi_accumulate_granularity", "0"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
    (NONCONTIGUOUS, "false"),
];

/// Returns the window's base.
fn make(
    flavor: c_int,
    base: Address,
    size: i64,
    unit: i64,
    hints: Info,
    comm: &Comm,
    out: WinOut<'_>,
) -> Result<Address> {
    check_intra(comm)?;
    ensure!(size >= 0, ERR_SIZE, "the size {size} is negative");
    let Ok(unit @ 1..) = c_int::try_from(unit) else {
        fail!(ERR_DISP, "the displacement unit {unit} is not from 1 to INT_MAX");
    };
    let alignment = alignment_of(&hints)?;
    ensure!(alignment <= PAGE_BYTES, ERR_INFO_VALUE, "a window is aligned to {PAGE_BYTES} at most");
    let window =
        Rc::new(Window::new(comm, Facts { base, size: size as isize, unit, flavor }, hints)?);
    window.handle.set(mpi().windows.borrow_mut().insert(window.clone())?);
    out.set(window.handle.get());
    Ok(window.facts.base)
}

const NOWHERE: Address = Address(std::ptr::null_mut());

pub fn win_create(
    base: Address,
    size: i64,
    unit: i64,
    hints: Info,
    comm: Comm,
    out: WinOut<'_>,
) -> Result {
    base.bytes().places(size.max(0) as usize).map_err(|it| it.in_class(abi::ERR_BASE))?;
    make(abi::WIN_FLAVOR_CREATE, base, size, unit, hints, &comm, out).map(drop)
}

pub fn win_allocate(
    size: i64,
    unit: i64,
    hints: Info,
    comm: Comm,
    base: Out<'_, Address>,
    out: WinOut<'_>,
) -> Result {
    give(base, make(abi::WIN_FLAVOR_ALLOCATE, NOWHERE, size, unit, hints, &comm, out)?)
}

pub fn win_allocate_shared(
    size: i64,
    unit: i64,
    hints: Info,
    comm: Comm,
    base: Out<'_, Address>,
    out: WinOut<'_>,
) -> Result {
    give(base, make(abi::WIN_FLAVOR_SHARED, NOWHERE, size, unit, hints, &comm, out)?)
}

pub fn win_create_dynamic(hints: Info, comm: Comm, out: WinOut<'_>) -> Result {
    make(abi::WIN_FLAVOR_DYNAMIC, NOWHERE, 0, 1, hints, &comm, out).map(drop)
}

fn own_dynamic_segment(window: &Window) -> Result<&unisono::segment::Segment<'static>> {
    let is_dynamic = window.facts.flavor == abi::WIN_FLAVOR_DYNAMIC;
    ensure!(is_dynamic, ERR_RMA_FLAVOR, "the window is not from MPI_Win_create_dynamic");
    Ok(window.segment(&window.targets[window.rank]))
}

pub fn win_attach(window: Win, base: Address, size: i64) -> Result {
    ensure!(size >= 0, ERR_SIZE, "the size {size} is negative");
    base.bytes().places(size as usize).map_err(|it| it.in_class(abi::ERR_BASE))?;
    // SAFETY: the program leaves the memory to the window until it detaches it.
    Ok(unsafe { own_dynamic_segment(&window)?.attach(base.0, size as usize) }?)
}

pub fn win_detach(window: Win, base: Address) -> Result {
    Ok(own_dynamic_segment(&window)?.detach(base.0)?)
}

/// Memory that is not mapped into this process has the size 0.
pub fn win_shared_query(
    window: Win,
    rank: c_int,
    size: Out<'_, i64>,
    unit: Number<'_>,
    base: Out<'_, Address>,
) -> Result {
    let is_dynamic = window.facts.flavor == abi::WIN_FLAVOR_DYNAMIC;
    ensure!(!is_dynamic, ERR_RMA_FLAVOR, "a dynamic window shares no memory");
    let first_filled = || window.targets.iter().position(|target| target.size > 0).unwrap_or(0);
    let target = &window.targets[window.member(rank)?.unwrap_or_else(first_filled)];
    let address = window.address_of(target);
    unit.set(target.unit);
    size.set(address.map_or(0, |_| target.size as i64));
    give(base, address.unwrap_or(NOWHERE))
}

pub fn win_free(handle: WinOut<'_>) -> Result {
    let window: Win = lookup(handle.get())?;
    let free = || {
        let exposure = window.exposure.take();
        let is_open = exposure.is_some() || window.holds.get() > 0;
        window.exposure.set(exposure);
        ensure!(!is_open, ERR_RMA_SYNC, "an epoch of a lock, a post or a start is still open");
        window.attributes.clear(handle.get().0)?;
        // With a member gone, the others must still be able to let go of their memory.
        let met = window.fence();
        mpi().windows.borrow_mut().remove(handle.replace(abi::WIN_NULL))?;
        met
    };
    free().map_err(|failure| failure.on_window(&window))
}

pub fn win_get_group(window: Win, out: Out<'_, abi::Group>) -> Result {
    give(out, window.members.clone().publish()?)
}

pub fn win_get_name(handle: abi::Win, text: Array<c_char>, len: Out<'_, c_int>) -> Result {
    match handle {
        abi::WIN_NULL => write_name(b"MPI_WIN_NULL", text, len),
        _ => write_name(&lookup::<_, Window>(handle)?.name.borrow(), text, len),
    }
}

pub fn win_set_name(window: Win, text: &CStr) -> Result {
    set_name(&window.name, text)
}

pub fn win_get_info(window: Win, out: Out<'_, abi::Info>) -> Result {
    let hints = window.hints.borrow();
    let used = HINTS.map(|(key, default)| (key, hints.get(key).unwrap_or(default.as_bytes())));
    let kinds = (MEMORY_KINDS.0, MEMORY_KINDS.1.as_bytes());
    give(out, Info::of(used.into_iter().chain([kinds])).publish()?)
}

pub fn win_set_info(window: Win, hints: Info) -> Result {
    let changeable = hints.0.iter().filter(|(key, _)| key != NONCONTIGUOUS.as_bytes());
    changeable.for_each(|(key, value)| window.hints.borrow_mut().set(key, value));
    Ok(())
}
