//! Non-blocking operations on borrowed slices.

use super::{Endpoint, Plain, Request};
use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, Mode};
use crate::station::{Attempt, Look, Patience};
use crate::{Error, Filter, Label, Result, Source};
use std::marker::PhantomData;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::Rank;

/// Starts operations on slices that outlive it. See [`Endpoint::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    endpoint: &'env Endpoint,
    depth: u32,
    /// Invariant, as in `std::thread::Scope`, so that neither lifetime can shrink.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// Ends a scope even if its body panics.
struct Guard<'a> {
    endpoint: &'a Endpoint,
    depth: u32,
}

impl Guard<'_> {
    /// Collects the scope's operations as they end. At the first failure it cancels the rest.
    fn finish(&self, mut is_cancelled: bool) -> Result<()> {
        let mut visit = self.endpoint.visit();
        let mut left = std::mem::take(&mut visit.core.scratch);
        left.extend(visit.core.ops_of_scope(self.depth));
        left.reverse();
        let (mut result, mut must_cancel, mut searched_at) = (Ok(()), is_cancelled, None);
        visit.wait(Patience::Forever, |engine: &mut Engine<Lanes>, look| {
            let core = &mut engine.core;
            if std::mem::take(&mut must_cancel) {
                left.iter().for_each(|&id| core.cancel(id));
            }
            if look == Look::Stalled
                && let Some(&id) = left.iter().find(|&&id| core.is_deadlocked(id))
            {
                core.break_deadlock(id);
            }
            // A search costs as much as is left, so with much left it waits for a lull.
            let is_due = |searched_at: u64| {
                core.finished
                    > searched_at + if look == Look::Stalled { 0 } else { left.len() as u64 / 8 }
            };
            if searched_at.is_none_or(is_due) {
                searched_at = Some(core.finished);
                left.retain(|&id| {
                    let is_done = core.is_done(id);
                    if is_done
                        && let Err(error) = core.collect(id)
                        && !is_cancelled
                        && !matches!(error, Error::Cancelled)
                    {
                        (result, is_cancelled, must_cancel) = (Err(error), true, true);
                    }
                    !is_done
                });
            }
            if left.is_empty() {
                Attempt::Done(())
            } else {
                Attempt::Pending(engine.progress(Flush::All) || must_cancel)
            }
        });
        visit.core.scratch = left;
        visit.core.close_scope();
        result
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        // With everything cancelled there is no further error to report.
        let _ = self.finish(true);
    }
}

impl Endpoint {
    /// Runs `body`, which may start sends and receives on borrowed slices, and then waits for
    /// those it did not wait for itself. If one of them or `body` fails, the rest are cancelled.
    ///
    /// ```
    /// # unisono::testing::run(2, |endpoint| {
    /// let other = 1 - endpoint.rank().0;
    /// let (mine, mut theirs) = (vec![1.0f64; 1 << 20], vec![0.0f64; 1 << 20]);
    /// endpoint.scope(|scope| {
    ///     scope.irecv(other, 0, &mut theirs)?;
    ///     scope.isend(other, 0, &mine)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(mine, theirs);
    /// # Ok(()) });
    /// ```
    ///
    /// A slice that dies before the scope ends is refused:
    ///
    /// ```compile_fail,E0597
    /// # let endpoint = unisono::init().unwrap();
    /// endpoint.scope(|scope| {
    ///     let mut short_lived = [0u8; 8];
    ///     std::mem::forget(scope.irecv(0, 0, &mut short_lived)?);
    ///     Ok(())
    /// });
    /// ```
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let depth = self.visit().core.open_scope();
        let guard = Guard { endpoint: self, depth };
        let result = body(&Scope { endpoint: self, depth, lifetimes: PhantomData })?;
        std::mem::ManuallyDrop::new(guard).finish(false).map(|()| result)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts to send `data`. The request may be waited for, or left to the scope.
    #[inline]
    pub fn isend<T: Plain>(
        &'scope self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        data: &'scope [T],
    ) -> Result<Request<&'scope [T]>> {
        let key = Key::new(to.into(), label.into());
        // SAFETY: `data` outlives the scope, whose guard ends the operation.
        Ok(unsafe { self.endpoint.start_send(key, data, Mode::Standard, Some(self.depth)) }?)
    }

    /// Like [`isend`](Self::isend), and the request ends only when a receive has matched.
    pub fn issend<T: Plain>(
        &'scope self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        data: &'scope [T],
    ) -> Result<Request<&'scope [T]>> {
        let key = Key::new(to.into(), label.into());
        // SAFETY: `data` outlives the scope, whose guard ends the operation.
        Ok(unsafe { self.endpoint.start_send(key, data, Mode::Synchronous, Some(self.depth)) }?)
    }

    /// Starts to receive into `buffer`. The request may be waited for, or left to the scope.
    #[inline]
    pub fn irecv<T: Plain>(
        &'scope self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        buffer: &'scope mut [T],
    ) -> Result<Request<&'scope mut [T]>> {
        let pattern = Pattern::new(from.into(), filter.into());
        // SAFETY: `buffer` outlives the scope, whose guard ends the operation.
        Ok(unsafe { self.endpoint.start_receive(pattern, buffer, Some(self.depth)) }?)
    }
}
