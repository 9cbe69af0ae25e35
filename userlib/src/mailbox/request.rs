//! A post that waits for its reply.
//!
//! Each request has a tag of its own, which is open only while it waits. A late reply so finds no
//! tag, and is discarded as it arrives.

use super::codec::{Draft, decode, decode_into};
use super::{Address, Fault, key, label, open_tag, tray};
use crate::future::Reach;
use crate::future::flight::{Cargo, Flight};
use crate::future::until::{Manner, block, until};
use crate::future::whole::Receipt;
use crate::matching::Pattern;
use crate::protocol::{Engine, Interest};
use crate::station::{Attempt, Look, Visit};
use crate::{Error, Handle, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::mailbox::{Head, ticket_tag};
use unisono_uapi::{Rank, Tag};

/// A request that has been sent. Dropping it closes its ticket.
struct Asking<'h, H: Reach> {
    handle: &'h H,
    ticket: Tag,
    flight: Option<Flight>,
    /// It has had its result, so what has not left yet need never leave.
    is_over: bool,
}

impl<H: Reach> Drop for Asking<'_, H> {
    #[inline(always)]
    fn drop(&mut self) {
        let (ticket, flight) = (self.ticket, self.flight.take().filter(|_| self.is_over));
        self.handle.tidy(move |visit| {
            if let Some(mut flight) = flight {
                let _ = flight.withdraw(visit);
            }
            visit.core.close_tag(ticket);
            visit.pump(Flush::All);
        });
    }
}

impl<H: Handle> Address<H> {
    /// Posts `value`, and waits for the [reply](super::Letter::reply).
    ///
    /// At `deadline` it fails with [`Error::TimedOut`]; the request may still be served, and its
    /// reply is discarded. It fails sooner if the mailbox or its rank goes, or drops the request.
    #[inline]
    pub fn request<R: DeserializeOwned>(
        &self,
        value: &(impl Serialize + ?Sized),
        deadline: Instant,
    ) -> Result<R> {
        let (draft, manner) = (draft_of(value), Manner::blocking::<H>());
        block::<H, _>(self.exchange(draft, manner, deadline, |rank, body| decode(rank, body)))
    }

    /// Like [`request`](Self::request), and a `String`, `Vec` or [`Bytes`](super::Bytes) keeps its memory.
    #[inline]
    pub fn request_into<R: DeserializeOwned>(
        &self,
        value: &(impl Serialize + ?Sized),
        reply: &mut R,
        deadline: Instant,
    ) -> Result<()> {
        let read = |rank, body: &[u8]| decode_into(rank, body, reply);
        block::<H, _>(self.exchange(draft_of(value), Manner::blocking::<H>(), deadline, read))
    }

    /// Like [`request`](Self::request). Any number may be in flight. Once it has been polled, the
    /// request is delivered even if the future is dropped, and its reply is then discarded.
    #[inline]
    pub async fn request_async<R: DeserializeOwned>(
        &self,
        value: &(impl Serialize + ?Sized),
        deadline: Instant,
    ) -> Result<R> {
        let draft = draft_of(value);
        self.exchange(draft, Manner::Polled, deadline, |rank, body| decode(rank, body)).await
    }

    #[inline(always)]
    async fn exchange<R>(
        &self,
        draft: Result<Draft>,
        manner: Manner,
        deadline: Instant,
        read: impl FnOnce(Rank, &[u8]) -> Result<R>,
    ) -> Result<R> {
        let (mut draft, handle, rank) = (draft?, &self.handle, self.id.rank);
        let (ticket, holder, flight) = handle.enter(|it| self.start(it, &mut draft, manner))?;
        let mut asking = Asking { handle, ticket, flight, is_over: false };
        let pattern = Pattern::new(rank.into(), label(ticket).into());
        // The request's buffer takes the reply.
        let (room, has_gone, mut receipt) = (&mut *draft, &*self.has_gone, Receipt::BLANK);
        let attempt = |engine: &mut Engine<Lanes>, look| {
            let has_moved = match tray::fill(engine, pattern, &mut receipt, room) {
                Attempt::Pending(has_moved)
                    if look != Look::Quick && engine.core.find(pattern).is_none() =>
                {
                    has_moved
                }
                other => return other,
            };
            engine.core.awaited = Some(pattern);
            let closure = has_gone.load(Relaxed).then(|| Fault::Closed(rank).into());
            let error = closure.or_else(|| engine.core.loss_of(rank, holder));
            error.map_or(Attempt::Pending(has_moved), |error| receipt.fail(error))
        };
        let taken =
            until(handle, manner, Interest::Message(pattern), Some(deadline), attempt).await;
        asking.is_over = true;
        drop(asking);
        taken.ok_or(Error::TimedOut).and_then(|()| receipt.check())?;
        match tray::open(&receipt, &draft) {
            Some((Head::Reply, body)) => read(rank, body),
            _ => Err(Fault::Declined(rank).into()),
        }
    }

    /// Returns the ticket, which process of its rank has the mailbox, and what is still to leave.
    #[inline(always)]
    fn start(
        &self,
        visit: &mut Visit<'_>,
        draft: &mut [u8],
        manner: Manner,
    ) -> Result<(Tag, u32, Option<Flight>)> {
        self.check_open()?;
        let ticket = open_tag(&mut visit.core, ticket_tag)?;
        Head::Request(ticket).put(draft);
        let holder = visit.core.holder_of(self.id.rank);
        let sent = visit.launch_send(
            key(self.id.rank, self.id.tag),
            &mut Cargo::new(draft, manner == Manner::Inline),
        );
        Ok((ticket, holder, sent.inspect_err(|_| visit.core.close_tag(ticket))?))
    }
}

/// Its ticket is filled in later.
#[inline(always)]
fn draft_of(value: &(impl Serialize + ?Sized)) -> Result<Draft> {
    Draft::of(Head::Request(Tag(0)), value)
}
