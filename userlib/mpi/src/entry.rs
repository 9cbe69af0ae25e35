//! What surrounds every call: the check that it may be made now, the lock, and the error handler.

use crate::error::{Failure, Result};
use crate::handler::{self, Scope};
use crate::{abi, threads};
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// When a function may be called. See `table/supported.txt`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Running,
    Local,
    Anytime,
}

/// `MPI_Init` has returned.
pub const STARTED: u8 = 1;
/// `MPI_Finalize` has returned.
pub const ENDED: u8 = 2;
/// The level is `MPI_THREAD_MULTIPLE`.
pub const THREADED: u8 = 4;
/// The endpoint is calling the program's reduction operator, and so must not be used.
pub const IN_OPERATOR: u8 = 8;

/// Only a thread that is inside a call changes it.
static PHASE: AtomicU8 = AtomicU8::new(0);

#[inline(always)]
pub fn is(flag: u8) -> bool {
    // Pairs with the Release store in `set`.
    PHASE.load(Acquire) & flag != 0
}

pub fn set(flags: u8, is_on: bool) {
    let phase = PHASE.load(Relaxed);
    PHASE.store(if is_on { phase | flags } else { phase & !flags }, Release);
}

pub fn is_running() -> bool {
    is(STARTED) && !is(ENDED)
}

#[cold]
fn check_phase(access: Access) -> Result {
    ensure!(is(STARTED), ERR_OTHER, "MPI_Init has not been called");
    ensure!(!is(ENDED), ERR_OTHER, "MPI_Finalize has been called");
    ensure!(access == Access::Local, ERR_OTHER, "a reduction operator must not communicate");
    Ok(())
}

#[inline(always)]
pub fn enter(
    name: &'static str,
    access: Access,
    scope: Scope,
    call: impl FnOnce() -> Result,
) -> c_int {
    let is_plain = access == Access::Anytime || PHASE.load(Acquire) == STARTED;
    let turn = if is_plain { None } else { threads::take_turn() };
    let result = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || {
            if !is_plain && PHASE.load(Acquire) != STARTED | THREADED {
                check_phase(access)?;
            }
            call()
        },
    ));
    let code = match result {
        Ok(Ok(())) => abi::SUCCESS,
        Ok(Err(failure)) => raise(name, scope, Some(failure)),
        Err(_) => raise(name, scope, None),
    };
    drop(turn);
    code
}

/// Reports a failure, or a panic.
#[cold]
#[inline(never)]
fn raise(name: &str, scope: Scope, failure: Option<Failure>) -> c_int {
    let _turn = threads::take_turn();
    let report = || {
        let panicked = || Failure::new(abi::ERR_INTERN, format_args!("the library panicked"));
        handler::raise(name, scope, failure.unwrap_or_else(panicked))
    };
    catch_unwind(AssertUnwindSafe(report)).unwrap_or(abi::ERR_INTERN)
}

/// The body of every unsupported function.
#[inline(never)]
pub fn refuse(name: &str, scope: Scope, area: &str) -> c_int {
    let cause = format_args!("Unisono lacks this part of MPI ({})", area.replace('`', ""));
    raise(name, scope, Some(Failure::new(abi::ERR_UNSUPPORTED_OPERATION, cause)))
}
