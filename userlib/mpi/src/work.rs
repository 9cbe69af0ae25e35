//! An operation under way: what to wait for, and how it ends.

use crate::args::{Address, StatusOut};
use crate::buffered::SendBuffer;
use crate::calls::Access;
use crate::communicator::Communicator;
use crate::datatype::Type;
use crate::error::{Result, from_callback};
use crate::state::mpi;
use crate::{abi, threads};
use std::cell::Cell;
use std::ffi::c_int;
use std::rc::Rc;
use unisono::Error;
use unisono::group::Pending;
use unisono::raw::{Transfer, Watch};

/// The datatype whose layout a transfer uses, if it does.
pub type Keep = Option<Rc<Type>>;

pub enum Work {
    /// It has succeeded, and has nothing to report.
    Done,
    Send(Transfer, #[expect(dead_code)] Keep),
    Receive(Transfer, Keep),
    /// A receive whose message was there at once.
    Received(unisono::Status),
    Group(Box<Pending<'static>>),
    Access(Box<Access>),
    /// It has ended, with this status and result.
    Ended(Box<(abi::Status, Result)>),
    Compound(Box<Compound>),
    /// So many buffered sends must have left.
    Flush(Rc<SendBuffer>, u64),
    General(Rc<General>),
}

/// Several operations, and a last step that also keeps their memory alive.
pub struct Compound {
    parts: Vec<Work>,
    then: Box<dyn FnOnce() -> Result>,
}

/// A generalized request, which the program carries out.
pub struct General {
    pub query: Option<unsafe extern "C" fn(*mut u8, *mut abi::Status) -> c_int>,
    pub free: Option<unsafe extern "C" fn(*mut u8) -> c_int>,
    pub cancel: Option<unsafe extern "C" fn(*mut u8, c_int) -> c_int>,
    pub state: Address,
    pub is_complete: Cell<bool>,
    pub is_freed: Cell<bool>,
}

impl General {
    pub fn query(&self, out: StatusOut<'_>) -> Result {
        let (mut status, state) = (abi::Status::EMPTY, self.state.0);
        // SAFETY: the program gave it as a query function.
        let code =
            self.query.map(|query| threads::outside(|| unsafe { query(state, &mut status) }));
        out.set(|| status);
        from_callback(code.unwrap_or_default(), "query function")
    }

    pub fn free(&self) -> Result {
        // SAFETY: the program gave it as a free function.
        let code = self.free.map(|free| threads::outside(|| unsafe { free(self.state.0) }));
        from_callback(code.unwrap_or_default(), "free function")
    }

    pub fn cancel(&self) -> Result {
        let (state, is_complete) = (self.state.0, self.is_complete.get().into());
        // SAFETY: the program gave it as a cancel function.
        let code = self.cancel.map(|it| threads::outside(|| unsafe { it(state, is_complete) }));
        from_callback(code.unwrap_or_default(), "cancel function")
    }
}

/// Ends a transfer that is done. `comm` is given for a receive whose status is wanted.
#[inline(always)]
fn finish(transfer: Transfer, comm: Option<&Communicator>, out: StatusOut<'_>) -> Result {
    let status = |message| comm.map_or(abi::Status::EMPTY, |comm| comm.status(message));
    match mpi().raw().finish(transfer) {
        Ok(message) => out.set(|| status(message)),
        Err(Error::Cancelled) => out.set(|| abi::Status::CANCELLED),
        Err(error) => {
            if let Error::TooLong { mut message, capacity } = error {
                message.bytes = capacity;
                out.set(|| status(message));
            }
            return Err(error.into());
        }
    }
    Ok(())
}

impl Work {
    pub fn ended(status: abi::Status, result: Result) -> Self {
        Self::Ended(Box::new((status, result)))
    }

    /// Its status is that of the first part. A part that failed to start fails it in the end, as
    /// the others must still be waited for.
    pub fn all(
        parts: impl IntoIterator<Item = Result<Self>>,
        then: impl FnOnce() -> Result + 'static,
    ) -> Self {
        let failed = |failure| Self::ended(abi::Status::EMPTY, Err(failure));
        let parts = parts.into_iter().map(|part| part.unwrap_or_else(failed)).collect();
        Self::Compound(Box::new(Compound { parts, then: Box::new(then) }))
    }

    pub fn is_done(&self, watch: &Watch<'_>) -> bool {
        match self {
            Self::Done | Self::Received(_) | Self::Ended(_) => true,
            Self::Send(transfer, _) | Self::Receive(transfer, _) => watch.is_done(transfer),
            Self::Group(pending) => watch.has_ended(pending),
            Self::Access(access) => watch.has_passed(access.ticket),
            Self::Compound(compound) => compound.parts.iter().all(|part| part.is_done(watch)),
            Self::Flush(buffer, count) => buffer.has_sent(*count, watch),
            Self::General(general) => general.is_complete.get(),
        }
    }

    /// Waits in the quickest way, if it is simple and no other thread is in the way. Returns
    /// whether it is done.
    #[inline(always)]
    pub fn wait_alone(&self) -> bool {
        match (self, threads::patience()) {
            (Self::Done | Self::Received(_), _) => true,
            (Self::Send(it, _) | Self::Receive(it, _), Some(patience)) => {
                mpi().raw().wait(it, patience)
            }
            (Self::Group(pending), Some(patience)) => mpi().raw().wait_for_group(pending, patience),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn wait(&self) {
        if !self.wait_alone() {
            threads::wait(&|watch| self.is_done(watch));
        }
    }

    /// Waits for it, and ends it.
    pub fn complete(self) -> Result {
        self.wait();
        self.conclude(None, StatusOut::IGNORED)
    }

    /// Ends it, once it is done. `comm` is the one that it receives in.
    #[inline(always)]
    pub fn conclude(self, comm: Option<&Communicator>, out: StatusOut<'_>) -> Result {
        match self {
            Self::Send(transfer, _) => finish(transfer, None, out),
            Self::Receive(transfer, _) => finish(transfer, comm, out),
            other => other.conclude_slowly(comm, out),
        }
    }

    #[inline(never)]
    fn conclude_slowly(self, comm: Option<&Communicator>, mut out: StatusOut<'_>) -> Result {
        out.set(|| abi::Status::EMPTY);
        match self {
            Self::Done => Ok(()),
            Self::Send(..) | Self::Receive(..) => self.conclude(comm, out),
            Self::Received(message) => {
                comm.inspect(|comm| out.set(|| comm.status(message)));
                Ok(())
            }
            Self::Group(pending) => Ok(pending.wait()?),
            Self::Access(access) => access.conclude(),
            Self::Ended(ending) => {
                out.set(|| ending.0);
                ending.1
            }
            Self::Compound(compound) => {
                let Compound { parts, then } = *compound;
                let mut result = Ok(());
                for part in parts {
                    let out = std::mem::replace(&mut out, StatusOut::IGNORED);
                    result = result.and(part.conclude(comm, out));
                }
                result.and_then(|()| then())
            }
            Self::Flush(buffer, _) => buffer.sweep(),
            Self::General(general) => general.query(out).and(general.free()),
        }
    }
}
