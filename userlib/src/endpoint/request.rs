//! Non-blocking sends and receives, and waiting for them.

use super::{Buffer, Endpoint, Plain};
use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, Mode, OpId, Region};
use crate::station::{Attempt, Look, Orphan, Patience, leave_orphan};
use crate::{Error, Failed, Filter, Label, Result, Source, Status};
use std::sync::Arc;
use std::time::Instant;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Transport};
use unisono_uapi::Rank;

mod sealed {
    use crate::protocol::Region;

    /// The bytes must stay where they are when the value moves, and stay valid if it is forgotten.
    pub trait Storage: Sized {
        fn region(&self) -> Region;

        /// The value, if nothing else keeps its bytes alive.
        fn into_owner(self) -> Option<Box<dyn Send>>;
    }

    pub trait Writable {
        fn region_mut(&mut self) -> Region;
    }
}

/// Memory that a [`Request`] holds: owned, or borrowed for a [`Scope`](crate::Scope).
pub trait Storage: sealed::Storage {}
/// What [`Endpoint::isend`] takes: `Vec<T>`, `Arc<[T]>`, [`Buffer<T>`] or `&'static [T]`.
pub trait SendStorage: Storage + Send + 'static {}
/// What [`Endpoint::irecv`] takes: `Vec<T>` or [`Buffer<T>`].
pub trait RecvStorage: SendStorage + sealed::Writable {}

macro_rules! storage {
    ($($kind:ty => |$this:ident| $owner:expr;)*) => {$(
        impl<T: Plain> Storage for $kind {}

        impl<T: Plain> sealed::Storage for $kind {
            #[inline]
            fn region(&self) -> Region {
                Region::of::<T>(self)
            }

            fn into_owner(self) -> Option<Box<dyn Send>> {
                let $this = self;
                $owner
            }
        }
    )*};
}

storage! {
    Vec<T> => |this| Some(Box::new(this));
    Arc<[T]> => |this| Some(Box::new(this));
    Buffer<T> => |this| Some(Box::new(this));
    &[T] => |_this| None;
    &mut [T] => |_this| None;
}

impl<T: Plain> SendStorage for Vec<T> {}
impl<T: Plain> SendStorage for Arc<[T]> {}
impl<T: Plain> SendStorage for Buffer<T> {}
impl<T: Plain> SendStorage for &'static [T] {}
impl<T: Plain> RecvStorage for Vec<T> {}
impl<T: Plain> RecvStorage for Buffer<T> {}

impl<T: Plain, B: std::ops::DerefMut<Target = [T]>> sealed::Writable for B {
    #[inline]
    fn region_mut(&mut self) -> Region {
        Region::of_mut(self)
    }
}

/// How a request ends: the message's status or the error, and the buffer either way.
pub type Completion<B> = Result<(Status, B), Failed<B>>;

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// A short message that left, or was there, at once.
    Ended(Status),
    Started {
        id: OpId,
        is_scoped: bool,
    },
}

/// A send or receive in flight, which holds its buffer until [waited for](Endpoint::wait).
///
/// If it is dropped, a send is still delivered, and a receive is cancelled unless it has matched.
/// If it is forgotten, an owned buffer leaks. Both are sound.
pub struct Request<B: Storage> {
    endpoint: u64,
    stage: Stage,
    /// `None` once the request has ended.
    buffer: Option<B>,
}

/// The buffer is left out, as the keeper thread or a device may be writing to it.
impl<B: Storage> std::fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("stage", &self.stage).finish_non_exhaustive()
    }
}

impl<B: Storage> Drop for Request<B> {
    #[inline]
    fn drop(&mut self) {
        if let (Some(buffer), Stage::Started { id, is_scoped: false }) =
            (self.buffer.take(), self.stage)
        {
            leave_orphan(
                self.endpoint,
                Orphan::Request(id, buffer.into_owner().unwrap_or(Box::new(()))),
            );
        }
    }
}

impl Endpoint {
    /// Starts to send `buffer`, which the request holds meanwhile.
    #[inline]
    pub fn isend<B: SendStorage>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        // SAFETY: the buffer is owned.
        unsafe { self.start_send(Key::new(to.into(), label.into()), buffer, Mode::Standard, None) }
    }

    /// Like [`isend`](Self::isend), and the request ends only when a receive has matched.
    pub fn issend<B: SendStorage>(
        &self,
        to: impl Into<Rank>,
        label: impl Into<Label>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        // SAFETY: the buffer is owned.
        unsafe {
            self.start_send(Key::new(to.into(), label.into()), buffer, Mode::Synchronous, None)
        }
    }

    /// Starts to receive into the start of `buffer`, whose length does not change.
    #[inline]
    pub fn irecv<B: RecvStorage>(
        &self,
        from: impl Into<Source>,
        filter: impl Into<Filter>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        // SAFETY: the buffer is owned.
        unsafe { self.start_receive(Pattern::new(from.into(), filter.into()), buffer, None) }
    }

    /// # Safety
    /// A borrowed buffer must outlive `scope`.
    #[inline(always)]
    pub(super) unsafe fn start_send<B: Storage>(
        &self,
        key: Key,
        buffer: B,
        mode: Mode,
        scope: Option<u32>,
    ) -> Result<Request<B>, Failed<B>> {
        let region = buffer.region();
        let mut visit = self.visit();
        // SAFETY: the region is `buffer`'s.
        if mode == Mode::Standard && visit.try_send_short(key, unsafe { region.get(0, region.len) })
        {
            let status = Key { peer: self.rank, ..key }.status(region.len);
            return Ok(self.ended(status, buffer));
        }
        if let Err(error) = visit.check_send(key) {
            return Err(Failed { error, buffer });
        }
        // SAFETY: the request holds the buffer, and if dropped leaves it to the endpoint or scope.
        let id = unsafe { visit.start_send(key, region, mode) };
        Ok(self.request(&mut visit, id, buffer, scope))
    }

    /// # Safety
    /// A borrowed buffer must outlive `scope`.
    #[inline(always)]
    pub(super) unsafe fn start_receive<B: Storage + sealed::Writable>(
        &self,
        pattern: Pattern,
        mut buffer: B,
        scope: Option<u32>,
    ) -> Result<Request<B>, Failed<B>> {
        let mut visit = self.visit();
        let region = buffer.region_mut();
        // SAFETY: the region is `buffer`'s.
        if let Some(status) = unsafe { visit.try_receive_short(pattern, region) } {
            return Ok(self.ended(status, buffer));
        }
        if let Some(Err(error)) = pattern.source().map(|source| visit.core.check_rank(source)) {
            return Err(Failed { error, buffer });
        }
        // SAFETY: the request holds the buffer, and if dropped leaves it to the endpoint or scope.
        let id = unsafe { visit.start_receive(pattern, region) };
        Ok(self.request(&mut visit, id, buffer, scope))
    }

    #[inline(always)]
    fn ended<B: Storage>(&self, status: Status, buffer: B) -> Request<B> {
        Request { endpoint: self.shared.id, stage: Stage::Ended(status), buffer: Some(buffer) }
    }

    #[inline(always)]
    fn request<B: Storage>(
        &self,
        engine: &mut Engine<Lanes>,
        id: OpId,
        buffer: B,
        scope: Option<u32>,
    ) -> Request<B> {
        if let Some(scope) = scope {
            engine.core.add_to_scope(id, scope);
        }
        let stage = Stage::Started { id, is_scoped: scope.is_some() };
        Request { endpoint: self.shared.id, stage, buffer: Some(buffer) }
    }

    /// The operation that `request` waits for, if any.
    ///
    /// # Panics
    /// If another endpoint made the request, as its buffer could not be handed back safely.
    #[inline]
    pub(crate) fn op_of<B: Storage>(&self, request: &Request<B>) -> Option<OpId> {
        assert!(request.endpoint == self.shared.id, "the request belongs to another endpoint");
        match request.stage {
            Stage::Ended(_) => None,
            Stage::Started { id, .. } => Some(id),
        }
    }

    /// Waits for `request` to end.
    ///
    /// # Panics
    /// If another endpoint made it. The same goes for every method that takes a request.
    #[inline]
    pub fn wait<B: Storage>(&self, mut request: Request<B>) -> Completion<B> {
        self.op_of(&request);
        let mut visit = self.visit();
        let result = match request.stage {
            Stage::Started { id, .. } if !visit.core.is_done(id) => visit.complete(id),
            Stage::Started { id, .. } => visit.core.collect(id),
            Stage::Ended(status) => Ok(status),
        };
        visit.transport.flush(Flush::All);
        let buffer = request.buffer.take().expect("a request ends once");
        match result {
            Ok(status) => Ok((status, buffer)),
            Err(error) => Err(Failed { error, buffer }),
        }
    }

    /// Makes progress, and returns whether [`wait`](Self::wait) would return at once.
    pub fn test<B: Storage>(&self, request: &Request<B>) -> bool {
        self.first_done(std::slice::from_ref(request), Patience::None).is_some()
    }

    /// Waits until [`wait`](Self::wait) would return at once. After [`Error::TimedOut`] the
    /// request is still in flight.
    pub fn wait_until<B: Storage>(&self, request: &Request<B>, deadline: Instant) -> Result<()> {
        self.wait_any_until(std::slice::from_ref(request), deadline).map(drop)
    }

    /// Waits until one of `requests` has ended, and returns the index of the first such, for the
    /// caller to pass to [`wait`](Self::wait). Returns `None` if there are none.
    pub fn wait_any<B: Storage>(&self, requests: &[Request<B>]) -> Option<usize> {
        (!requests.is_empty()).then(|| self.first_done(requests, Patience::Forever))?
    }

    /// Like [`wait_any`](Self::wait_any), and fails with [`Error::TimedOut`] at `deadline`.
    pub fn wait_any_until<B: Storage>(
        &self,
        requests: &[Request<B>],
        deadline: Instant,
    ) -> Result<usize> {
        self.first_done(requests, Patience::Until(deadline)).ok_or(Error::TimedOut)
    }

    /// Waits for each request, and returns their results in order. At the first failure it drops
    /// the rest; a loop over [`wait`](Self::wait) sees every result, and allocates nothing.
    pub fn wait_all<B: Storage>(
        &self,
        requests: impl IntoIterator<Item = Request<B>>,
    ) -> Result<Vec<(Status, B)>, Failed<B>> {
        requests.into_iter().map(|request| self.wait(request)).collect()
    }

    /// Asks to cancel `request`. If it was still unmatched, and not an eager send that has left,
    /// [`wait`](Self::wait) then gives [`Error::Cancelled`]; otherwise it ends as it would have.
    pub fn cancel<B: Storage>(&self, request: &Request<B>) {
        if let Some(id) = self.op_of(request) {
            let mut visit = self.visit();
            visit.core.cancel(id);
            visit.pump(Flush::All);
        }
    }

    fn first_done<B: Storage>(&self, requests: &[Request<B>], patience: Patience) -> Option<usize> {
        let ids = || requests.iter().map(|request| self.op_of(request));
        let mut searched_at = None;
        self.visit().wait(patience, |engine, look| {
            let core = &mut engine.core;
            if look == Look::Stalled
                && ids().flatten().all(|id| core.is_deadlocked(id))
                && let Some(id) = ids().flatten().next()
            {
                core.break_deadlock(id);
            }
            // The list is searched again only when something has ended.
            if searched_at.replace(core.finished) != Some(core.finished)
                && let Some(index) = ids().position(|id| id.is_none_or(|id| core.is_done(id)))
            {
                return Attempt::Done(index);
            }
            Attempt::Pending(engine.progress(Flush::All))
        })
    }
}
