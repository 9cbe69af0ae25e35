//! Error handlers and error codes. They exist before `MPI_Init` too, so they have locks of their own.

use crate::communicator::Communicator;
use crate::error::{self, Failure, Result};
use crate::handles::Table;
use crate::state::{self, lookup, mpi};
use crate::{abi, entry, threads};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::Write;
use std::rc::Rc;

/// Its first argument leads to the handle of a communicator or a window.
pub type Function = unsafe extern "C" fn(*mut usize, *mut c_int, ...);

/// What a call says about whose handler hears of its errors.
#[derive(Clone, Copy)]
pub enum Scope {
    Comm(abi::Comm),
    Window(abi::Win),
    Handler(abi::Errhandler),
}

struct Custom {
    function: Function,
    /// Each object that has it, and each time that the program was given the handle.
    holders: usize,
}

static HANDLERS: Mutex<Table<abi::Errhandler, Custom>> = Mutex::new(Table::new());

/// A hold on an error handler.
pub struct Handler(abi::Errhandler);

fn is_builtin(handle: abi::Errhandler) -> bool {
    matches!(handle, abi::ERRORS_ARE_FATAL | abi::ERRORS_ABORT | abi::ERRORS_RETURN)
}

impl Handler {
    pub const FATAL: Self = Self(abi::ERRORS_ARE_FATAL);

    pub fn create(function: Function) -> Result<Self> {
        HANDLERS.lock().insert(Custom { function, holders: 1 }).map(Self)
    }

    pub fn hold(handle: abi::Errhandler) -> Result<Self> {
        if !is_builtin(handle) {
            HANDLERS.lock().get_mut(handle)?.holders += 1;
        }
        Ok(Self(handle))
    }

    /// Passes the hold to the program.
    pub fn into_handle(self) -> abi::Errhandler {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Ends one of the program's holds.
    pub fn release(handle: abi::Errhandler) -> Result {
        if !is_builtin(handle) {
            let mut handlers = HANDLERS.lock();
            handlers.get_mut(handle)?.holders -= 1;
            if handlers.get(handle)?.holders == 0 {
                handlers.remove(handle)?;
            }
        }
        Ok(())
    }

    pub fn invoke(&self, mut owner: usize, mut code: c_int, report: &str) {
        let function = HANDLERS.lock().find(self.0).map(|it| it.function);
        match function {
            // SAFETY: the program gave it as a handler.
            Some(function) => threads::outside(|| unsafe { function(&mut owner, &mut code) }),
            None if self.0 == crate::dialect::errors_return() => {}
            None => {
                complain(report);
                // This tells the launcher which peer failed first, if one did.
                state::take_endpoint().into_iter().for_each(unisono::Endpoint::abort);
                exit(code)
            }
        }
    }
}

impl Clone for Handler {
    fn clone(&self) -> Self {
        Self::hold(self.0).unwrap_or(Self::FATAL)
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // It fails only if the program freed the handler more often than it was given it.
        let _ = Self::release(self.0);
    }
}

/// A class or code that the program added.
pub struct Added {
    pub class: c_int,
    pub text: Vec<u8>,
}

pub struct Codes {
    pub added: BTreeMap<c_int, Added>,
    /// For each predefined class, the last failure in it.
    latest: BTreeMap<c_int, String>,
}

pub static CODES: Mutex<Codes> =
    Mutex::new(Codes { added: BTreeMap::new(), latest: BTreeMap::new() });

impl Codes {
    pub fn class_of(&self, code: c_int) -> Result<c_int> {
        match (error::describe(code), self.added.get(&code)) {
            (Some(_), _) => Ok(code),
            (None, Some(added)) => Ok(added.class),
            (None, None) => fail!(ERR_ARG, "{code} is no error code"),
        }
    }

    pub fn text_of(&self, code: c_int) -> Option<Vec<u8>> {
        match (error::describe(code), self.latest.get(&code)) {
            (Some(words), Some(latest)) => Some(format!("{words} (last seen in {latest})").into()),
            (Some(words), None) => Some(words.into()),
            (None, _) => self.added.get(&code).map(|added| added.text.clone()),
        }
    }
}

/// The communicator for errors that have none: `MPI_COMM_SELF`, as the standard says. Programs
/// older than MPI 4 set a handler on `MPI_COMM_WORLD` alone, and then get that one.
fn default_comm() -> Option<Rc<Communicator>> {
    let own: Rc<Communicator> = lookup(abi::COMM_SELF).ok()?;
    if own.handler.borrow().is_some() { Some(own) } else { lookup(abi::COMM_WORLD).ok() }
}

/// Passes a failure of the function `name` to its handler, and returns its code.
pub fn raise(name: &str, scope: Scope, Failure(details): Failure) -> c_int {
    let error::Details { code, cause, comm, window } = *details;
    let words = error::describe(code).unwrap_or("an error of the program's own");
    let report = format!("{name}: {cause} ({words})");
    CODES.lock().latest.insert(code, format!("{name}: {cause}"));
    let named = match scope {
        Scope::Comm(handle) => handle,
        Scope::Window(_) => abi::COMM_NULL,
        Scope::Handler(handle) => match Handler::hold(handle) {
            Ok(handler) => return (handler.invoke(abi::COMM_NULL.0, code, &report), code).1,
            Err(_) => abi::COMM_NULL,
        },
    };
    if !entry::is_running() {
        abort(code, &report);
    }
    let named_window =
        || if let Scope::Window(handle) = scope { lookup(handle).ok() } else { None };
    if let Some(window) = window.or_else(named_window) {
        window.call_handler(code, &report);
        return code;
    }
    let comm = comm.or_else(|| lookup(named).ok()).or_else(default_comm);
    comm.expect("the predefined communicators exist").call_handler(code, &report);
    code
}

fn complain(report: &str) {
    let rank = entry::is_running().then(|| format!("rank {}: ", mpi().endpoint().rank()));
    // SAFETY: a null stream means all of them.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    let line = format!("unisono: {}{report}\n", rank.unwrap_or_default());
    // There is nobody left to tell if this fails.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Ends this process with a status that makes the launcher end the job.
fn exit(code: c_int) -> ! {
    // SAFETY: it has no precondition. Exit hooks are left out, as they may call MPI.
    unsafe { libc::_exit(if code & 0xff == 0 { 1 } else { code }) }
}

/// Ends the job. It takes no lock and leaves the endpoint alone, so any thread may call it at any time.
pub fn abort(code: c_int, report: &str) -> ! {
    complain(report);
    exit(code)
}
