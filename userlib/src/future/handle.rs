//! The ways to hold an endpoint, so that what is built on one is written once for all.

use crate::Endpoint;
use crate::station::{Orphan, Visit, leave_orphan};
use std::rc::Rc;

/// A hold on an endpoint: `&Endpoint` or `Rc<Endpoint>` on one thread, which take no lock, and
/// [`SharedEndpoint`](super::SharedEndpoint) or a reference to it on many.
#[expect(private_bounds, reason = "the inside is for this crate alone")]
pub trait Handle: Reach + Clone {}

impl<H: Reach + Clone> Handle for H {}

/// The inside of a [`Handle`].
pub(crate) trait Reach {
    /// Whether other threads may want the endpoint, so that no wait may keep it.
    const IS_SHARED: bool;

    /// Lends the endpoint, unless it was itself on a loan that has ended. With `is_polite`, a
    /// thread that waits for it has it next.
    fn lend<R>(&self, is_polite: bool, work: impl FnOnce(&Endpoint) -> R) -> Option<R>;

    #[inline(always)]
    fn reach<R>(&self, work: impl FnOnce(&Endpoint) -> R) -> R {
        self.lend(false, work).unwrap_or_else(|| outlived())
    }

    /// Runs `work` inside the station.
    #[inline(always)]
    fn enter<R>(&self, work: impl FnOnce(&mut Visit<'_>) -> R) -> R {
        self.reach(
            #[inline(always)]
            |endpoint| work(&mut endpoint.visit()),
        )
    }

    fn endpoint_id(&self) -> u64 {
        self.reach(|endpoint| endpoint.shared.id)
    }

    /// Like [`enter`](Self::enter), for a destructor, which must not panic. If a loan has ended,
    /// or the station itself drops an operator that owns this, `work` is left to the endpoint.
    #[inline(always)]
    fn tidy(&self, work: impl FnOnce(&mut Visit<'_>) + Send + 'static) {
        let mut work = Some(work);
        self.lend(false, |endpoint| {
            work.take_if(|_| !endpoint.shared.is_entered()).map(|work| work(&mut endpoint.visit()))
        });
        if let Some(work) = work {
            leave_orphan(self.endpoint_id(), Orphan::Chore(Box::new(work)));
        }
    }
}

#[cold]
pub fn outlived() -> ! {
    panic!("a SharedEndpoint was used after the call to `Endpoint::share` that lent it")
}

impl Reach for Endpoint {
    const IS_SHARED: bool = false;

    #[inline(always)]
    fn lend<R>(&self, _: bool, work: impl FnOnce(&Endpoint) -> R) -> Option<R> {
        Some(work(self))
    }
}

impl<H: Reach> Reach for &H {
    const IS_SHARED: bool = H::IS_SHARED;

    #[inline(always)]
    fn lend<R>(&self, is_polite: bool, work: impl FnOnce(&Endpoint) -> R) -> Option<R> {
        H::lend(self, is_polite, work)
    }

    fn endpoint_id(&self) -> u64 {
        H::endpoint_id(self)
    }
}

impl Reach for Rc<Endpoint> {
    const IS_SHARED: bool = false;

    #[inline(always)]
    fn lend<R>(&self, _: bool, work: impl FnOnce(&Endpoint) -> R) -> Option<R> {
        Some(work(self))
    }
}
