//! An endpoint for many threads and tasks.

use super::{Reach, block_on};
use crate::{Completion, Endpoint, Filter, Label, Plain, Request, Result, Source, Status, Storage};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
use unisono_uapi::Rank;

/// An [`Endpoint`] that is `Clone`, `Send` and `Sync`, as are its futures `Send`.
///
/// A lock is held while a call moves data, and never while it waits, so one thread's wait holds up
/// no other's send. The endpoint closes when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct SharedEndpoint {
    inner: Arc<ReentrantMutex<Inner>>,
    rank: Rank,
    size: u32,
    id: u64,
}

#[derive(Debug)]
enum Inner {
    Owned(Endpoint),
    /// `None` once the loan has ended.
    Lent(Cell<Option<NonNull<Endpoint>>>),
}

// SAFETY: the pointer stands for a `&mut Endpoint`, which is `Send`.
unsafe impl Send for Inner {}

/// Ends a loan, even if the borrower panics.
struct Loan(SharedEndpoint);

impl Drop for Loan {
    fn drop(&mut self) {
        if let Inner::Lent(endpoint) = &*self.0.inner.lock() {
            endpoint.set(None);
        }
    }
}

impl Endpoint {
    /// Makes this an endpoint for many threads and tasks.
    pub fn into_shared(self) -> SharedEndpoint {
        let (rank, size, id) = (self.rank(), self.size(), self.shared.id);
        SharedEndpoint { inner: Arc::new(Inner::Owned(self).into()), rank, size, id }
    }

    /// Shares this endpoint while `body` runs. After that, a clone or mailbox can only be dropped:
    /// using it panics.
    pub fn share<R>(&mut self, body: impl FnOnce(&SharedEndpoint) -> R) -> R {
        let (rank, size, id) = (self.rank(), self.size(), self.shared.id);
        let inner = Arc::new(Inner::Lent(Cell::new(Some(self.into()))).into());
        body(&Loan(SharedEndpoint { inner, rank, size, id }).0)
    }
}

impl Reach for SharedEndpoint {
    const IS_SHARED: bool = true;

    #[inline(always)]
    fn lend<R>(&self, is_polite: bool, work: impl FnOnce(&Endpoint) -> R) -> Option<R> {
        let guard = self.inner.lock();
        let result = work(match &*guard {
            Inner::Owned(endpoint) => endpoint,
            // SAFETY: the loan lasts at least as long as the lock is held, and one thread holds it.
            Inner::Lent(endpoint) => unsafe { endpoint.get()?.as_ref() },
        });
        if is_polite {
            ReentrantMutexGuard::unlock_fair(guard);
        }
        Some(result)
    }

    fn endpoint_id(&self) -> u64 {
        self.id
    }
}

impl SharedEndpoint {
    /// This endpoint's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks in the job.
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Lends the endpoint itself, for calls that do not wait, such as `isend` and `try_recv`.
    /// Every other thread and future is held up until `work` returns.
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&Endpoint) -> R) -> R {
        self.reach(work)
    }

    /// Like [`Endpoint::send`].
    #[inline]
    pub fn send<T: Plain>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        data: &[T],
    ) -> Result<()> {
        match to.into() {
            // It is buffered, and so waits for nobody.
            to if to == self.rank => {
                let label = label.into();
                self.with(|endpoint| endpoint.send(to, label, data))
            }
            to => block_on(self.send_async(to, label, data)),
        }
    }

    /// Like [`Endpoint::recv`].
    #[inline]
    pub fn recv<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        buffer: &mut [T],
    ) -> Result<Status> {
        block_on(self.recv_async(from, filter, buffer))
    }

    /// Like [`Endpoint::recv_vec`].
    pub fn recv_vec<T: Plain>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
    ) -> Result<(Status, Vec<T>)> {
        block_on(self.recv_vec_async(from, filter))
    }

    /// Like [`Endpoint::wait`].
    pub fn wait<B: Storage>(&self, mut request: Request<B>) -> Completion<B> {
        block_on(self.ready(&mut request));
        self.with(|endpoint| endpoint.wait(request))
    }
}
