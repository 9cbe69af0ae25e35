//! Futures for tagged messages, the same on an endpoint and on a shared one.

use super::flight;
use super::until::{Manner, until};
use super::whole::{self, Receipt};
use super::{Reach, SharedEndpoint};
use crate::matching::{Key, Pattern, Slot};
use crate::protocol::{Core, Engine, Interest, Region, copy};
use crate::station::{Attempt, Look};
use crate::{
    Buffer, Endpoint, Filter, Label, Matched, Plain, Request, Result, Source, Status, Storage,
};
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::memory::consume;
use unisono_uapi::Rank;
use zerocopy::IntoBytes;

/// Repeats `attempt` until it finds a message for `pattern`, or none can come.
#[inline(always)]
fn seek<H: Reach>(
    handle: &H,
    pattern: Pattern,
    receipt: &mut Receipt,
    mut attempt: impl FnMut(&mut Engine<Lanes>, &mut Receipt) -> Attempt<()>,
) -> impl Future<Output = Option<()>> {
    until(
        handle,
        Manner::Polled,
        Interest::Message(pattern),
        None,
        #[inline(always)]
        move |engine: &mut Engine<Lanes>, look: Look| {
            if let Some(Err(error)) = pattern.source().map(|rank| engine.core.check_rank(rank)) {
                return receipt.fail(error);
            }
            match attempt(engine, receipt) {
                Attempt::Pending(has_moved)
                    if look != Look::Quick && engine.core.find(pattern).is_none() =>
                {
                    let doom = engine.core.doom(pattern, false);
                    doom.map_or(Attempt::Pending(has_moved), |error| receipt.fail(error))
                }
                other => other,
            }
        },
    )
}

/// Has `then` act on the oldest message for `pattern` once that is queued.
async fn seek_queued<R>(
    handle: &impl Reach,
    pattern: Pattern,
    mut then: impl FnMut(&mut Core, Slot) -> R,
) -> Result<R> {
    let (mut receipt, mut found) = (Receipt::BLANK, None);
    let attempt = |engine: &mut Engine<Lanes>, _: &mut Receipt| {
        let Some(slot) = engine.core.find(pattern) else {
            return Attempt::Pending(engine.progress(Flush::All));
        };
        found = Some(then(&mut engine.core, slot));
        Attempt::Done(())
    };
    seek(handle, pattern, &mut receipt, attempt).await;
    receipt.check().map(|()| found.expect("it ends with an error or a message"))
}

async fn recv_vec<T: Plain>(handle: &impl Reach, pattern: Pattern) -> Result<(Status, Vec<T>)> {
    let (mut receipt, mut elements) = (Receipt::BLANK, Vec::new());
    let mut read = |bytes: &[u8]| {
        elements = vec![T::new_zeroed(); bytes.len() / size_of::<T>()];
        elements.as_mut_bytes().copy_from_slice(bytes);
    };
    let attempt = |engine: &mut Engine<Lanes>, receipt: &mut Receipt| {
        whole::take(engine, pattern, Region::unbounded::<T>(), receipt, &mut read)
    };
    seek(handle, pattern, &mut receipt, attempt).await;
    receipt.check()?;
    receipt.buffer.iter().for_each(|bytes| read(bytes));
    Ok((receipt.status, elements))
}

async fn recv_buffer<T: Plain>(
    handle: &impl Reach,
    pattern: Pattern,
) -> Result<(Status, Buffer<T>)> {
    let mut receipt = Receipt::BLANK;
    let attempt = |engine: &mut Engine<Lanes>, receipt: &mut Receipt| {
        whole::take_buffer(engine, pattern, Region::unbounded::<T>(), receipt)
    };
    seek(handle, pattern, &mut receipt, attempt).await;
    receipt.check()?;
    Ok((receipt.status, receipt.buffer.expect("it ends with an error or a buffer").cast()))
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
                let key = Key::new(to.into(), label.into());
                if self.enter(#[inline(always)] |visit| visit.try_send_short(key, data.as_bytes())) {
                    return Ok(());
                }
                flight::send(self, key, data.as_bytes(), None).await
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
                let pattern = Pattern::new(from.into(), filter.into());
                if let Some(status) = self.enter(#[inline(always)] |it| it.receive_at_once(pattern, buffer)) {
                    return Ok(status);
                }
                let mut receipt = Receipt::BLANK;
                seek(self, pattern, &mut receipt, #[inline(always)] |engine, receipt| {
                    let room = Region::of_mut(buffer);
                    whole::take(engine, pattern, room, receipt, #[inline(always)] |bytes| {
                        copy(&mut buffer.as_mut_bytes()[..bytes.len()], bytes)
                    })
                })
                .await;
                receipt.check()?;
                if let Some(bytes) = &mut receipt.buffer {
                    let room = buffer.as_mut_bytes();
                    consume(bytes, |at, piece| room[at..][..piece.len()].copy_from_slice(piece));
                }
                Ok(receipt.status)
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
                let id = self.endpoint_id();
                let pattern = Pattern::new(from.into(), filter.into());
                seek_queued(self, pattern, |core, slot| Matched::claim(id, core, slot)).await
            }

            /// Resolves when [`wait`](Self::wait) would return at once. It only borrows the
            /// request, which stays in flight if the future is dropped.
            pub async fn ready<B: Storage>(&self, request: &mut Request<B>) {
                if let Some(id) = self.reach(|endpoint| endpoint.op_of(request)) {
                    let attempt = |engine: &mut _, _| Attempt::to_end(engine, id);
                    until(self, Manner::Polled, Interest::End(id), None, attempt).await;
                }
            }
        }
    )*};
}

futures_of!(Endpoint, SharedEndpoint);
