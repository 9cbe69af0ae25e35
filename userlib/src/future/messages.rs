//! Futures for tagged messages, the same on an endpoint and on a shared one.

use super::flight::{self, attempt_end};
use super::until::{Manner, until};
use super::whole::{self, Taken};
use super::{Reach, SharedEndpoint};
use crate::matching::{Key, Pattern, Slot};
use crate::protocol::{Caught, Core, Engine, Interest, Region, copy};
use crate::station::{Attempt, Look};
use crate::{
    Buffer, Endpoint, Filter, Label, Matched, Plain, Request, Result, Source, Status, Storage,
};
use unisono_drivers::lanes::Lanes;
use unisono_uapi::Rank;
use zerocopy::IntoBytes;

/// Repeats `attempt` until it finds a message for `pattern`, or none can come.
#[inline(always)]
async fn seek<R>(
    handle: &impl Reach,
    pattern: Pattern,
    mut attempt: impl FnMut(&mut Engine<Lanes>) -> Attempt<Result<R>>,
) -> Result<R> {
    let attempt = {
        #[inline(always)]
        move |engine: &mut Engine<Lanes>, _: Look| {
            if let Some(Err(error)) = pattern.source().map(|rank| engine.core.check_rank(rank)) {
                return Attempt::Done(Err(error));
            }
            match attempt(engine) {
                Attempt::Pending(has_moved) if engine.core.find(pattern).is_none() => {
                    let doom = engine.core.doom(pattern, false);
                    doom.map_or(Attempt::Pending(has_moved), |error| Attempt::Done(Err(error)))
                }
                other => other,
            }
        }
    };
    let found = until(handle, Manner::Polled, Interest::Message(pattern), None, attempt);
    found.await.expect("there is no deadline")
}

/// Has `then` act on the oldest message for `pattern` once that is queued.
async fn seek_queued<R>(
    handle: &impl Reach,
    pattern: Pattern,
    mut then: impl FnMut(&mut Core, Slot) -> R,
) -> Result<R> {
    // SAFETY: the region is not real.
    seek(handle, pattern, |engine| {
        match unsafe { engine.catch(pattern, Region::NOTHING, &mut |_, _| ()) } {
            Caught::Queued(slot) => Attempt::Done(Ok(then(&mut engine.core, slot))),
            Caught::Nothing(has_moved) => Attempt::Pending(has_moved),
            Caught::Read(()) | Caught::Begun(_) => unreachable!("nothing fits the region"),
        }
    })
    .await
}

#[inline(always)]
async fn recv<T: Plain>(handle: &impl Reach, pattern: Pattern, buffer: &mut [T]) -> Result<Status> {
    let taken = seek(
        handle,
        pattern,
        #[inline(always)]
        |engine| {
            whole::take(engine, pattern, Region::of_mut(buffer), |status, bytes| {
                copy(&mut buffer.as_mut_bytes()[..bytes.len()], bytes);
                status
            })
        },
    );
    match taken.await? {
        Taken::Read(status) => Ok(status),
        Taken::InBuffer(status, bytes) => {
            buffer.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
            Ok(status)
        }
    }
}

fn to_vec<T: Plain>(status: Status, bytes: &[u8]) -> (Status, Vec<T>) {
    let mut elements = vec![T::new_zeroed(); status.count::<T>()];
    elements.as_mut_bytes().copy_from_slice(bytes);
    (status, elements)
}

async fn recv_vec<T: Plain>(handle: &impl Reach, pattern: Pattern) -> Result<(Status, Vec<T>)> {
    let attempt = |engine: &mut _| whole::take(engine, pattern, Region::unbounded::<T>(), to_vec);
    match seek(handle, pattern, attempt).await? {
        Taken::Read(message) => Ok(message),
        Taken::InBuffer(status, bytes) => Ok(to_vec(status, &bytes)),
    }
}

async fn recv_buffer<T: Plain>(
    handle: &impl Reach,
    pattern: Pattern,
) -> Result<(Status, Buffer<T>)> {
    let attempt = |engine: &mut _| whole::take_buffer(engine, pattern);
    seek(handle, pattern, attempt).await
}

macro_rules! futures_of {
    ($($endpoint:ty),*) => {$(
        /// Futures. Each is safe to cancel: see [the module](crate::future).
        impl $endpoint {
            /// Like [`Endpoint::send`]. Once it has been polled, the message is delivered even if
            /// the future is dropped: what cannot leave at once is copied.
            #[inline]
            pub async fn send_async<T: Plain>(
                &self,
                to: impl Into<Rank>,
                label: impl Into<Label>,
                data: &[T],
            ) -> Result<()> {
                flight::send(self, Key::new(to.into(), label.into()), data.as_bytes(), None).await
            }

            /// Like [`Endpoint::recv`]. Until the poll that ends it, the message keeps its place in
            /// the queue and `buffer` is untouched. A long message so takes one more copy.
            #[inline]
            pub async fn recv_async<T: Plain>(
                &self,
                from: impl Into<Source>,
                filter: impl Into<Filter>,
                buffer: &mut [T],
            ) -> Result<Status> {
                recv(self, Pattern::new(from.into(), filter.into()), buffer).await
            }

            /// Like [`recv_async`](Self::recv_async), into a new vector of the message's length.
            pub async fn recv_vec_async<T: Plain>(
                &self,
                from: impl Into<Source>,
                filter: impl Into<Filter>,
            ) -> Result<(Status, Vec<T>)> {
                recv_vec(self, Pattern::new(from.into(), filter.into())).await
            }

            /// Like [`recv_async`](Self::recv_async), into a library buffer. A long message takes
            /// no more copies than with [`Endpoint::recv_buffer`].
            pub async fn recv_buffer_async<T: Plain>(
                &self,
                from: impl Into<Source>,
                filter: impl Into<Filter>,
            ) -> Result<(Status, Buffer<T>)> {
                recv_buffer(self, Pattern::new(from.into(), filter.into())).await
            }

            /// Like [`Endpoint::probe`].
            pub async fn probe_async(
                &self,
                from: impl Into<Source>,
                filter: impl Into<Filter>,
            ) -> Result<Status> {
                let pattern = Pattern::new(from.into(), filter.into());
                seek_queued(self, pattern, |core, slot| core.status_at(slot)).await
            }

            /// Like [`Endpoint::mprobe`]. The message is claimed by the poll that ends the future.
            pub async fn mprobe_async(
                &self,
                from: impl Into<Source>,
                filter: impl Into<Filter>,
            ) -> Result<Matched> {
                let id = self.reach(|endpoint| endpoint.shared.id);
                let pattern = Pattern::new(from.into(), filter.into());
                seek_queued(self, pattern, |core, slot| Matched::claim(id, core, slot)).await
            }

            /// Resolves when [`wait`](Self::wait) would return at once. It only borrows the
            /// request, which stays in flight if the future is dropped.
            pub async fn ready<B: Storage>(&self, request: &mut Request<B>) {
                if let Some(id) = self.reach(|endpoint| endpoint.op_of(request)) {
                    let attempt = |engine: &mut _, _| attempt_end(engine, id);
                    until(self, Manner::Polled, Interest::End(id), None, attempt).await;
                }
            }
        }
    )*};
}

futures_of!(Endpoint, SharedEndpoint);
