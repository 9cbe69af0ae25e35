//! A message that has been received, and the way to answer it.

use super::codec::{Draft, decode, decode_into};
use super::key;
use crate::future::Reach;
use crate::future::flight::Cargo;
use crate::station::Visit;
use crate::{Handle, Result, SharedEndpoint};
use serde::{Deserialize, Serialize};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use unisono_uapi::mailbox::Head;
use unisono_uapi::{Rank, Tag};

/// No ticket has this value.
const NO_TICKET: u64 = 0;

/// A post, request or broadcast, which lies in its mailbox's reusable buffer.
///
/// If a request is dropped unanswered, its sender gets [`Fault::Declined`](super::Fault::Declined).
#[derive(Debug)]
pub struct Letter<'a, H: Handle = SharedEndpoint> {
    handle: &'a H,
    body: &'a [u8],
    source: Rank,
    is_request: bool,
    /// Atomic only so that a letter can be borrowed across an `await`. The sender takes one reply,
    /// however many threads race to give it.
    ticket: AtomicU64,
}

/// The right to answer one request later, from anywhere that the handle can go.
///
/// If it is dropped unused, the sender gets [`Fault::Declined`](super::Fault::Declined).
#[derive(Debug)]
pub struct Replier<H: Handle = SharedEndpoint> {
    handle: H,
    to: Rank,
    ticket: Option<Tag>,
}

/// Never waits and never fails: a client that is slow or gone is no trouble of the server's.
#[inline(always)]
fn answer(visit: &mut Visit<'_>, to: Rank, ticket: Tag, payload: &[u8]) {
    visit.launch_send_unless_gone(key(to, ticket), &mut Cargo::new(payload, false));
}

#[cold]
fn decline(handle: &impl Reach, to: Rank, ticket: Tag) {
    handle.tidy(move |visit| answer(visit, to, ticket, &[Head::Declined.kind()]));
}

impl<'a, H: Handle> Letter<'a, H> {
    #[inline(always)]
    pub(super) fn new(handle: &'a H, source: Rank, head: Head, body: &'a [u8]) -> Self {
        let ticket = if let Head::Request(ticket) = head { ticket.0 } else { NO_TICKET };
        Self { handle, body, source, is_request: ticket != NO_TICKET, ticket: ticket.into() }
    }

    /// The rank that sent it.
    #[inline]
    pub fn source(&self) -> Rank {
        self.source
    }

    /// Its encoded value.
    #[inline(always)]
    pub fn bytes(&self) -> &'a [u8] {
        self.body
    }

    /// Its value, whose `&str` and `&[u8]` fields borrow from the mailbox. After
    /// [`Fault::Decode`](super::Fault::Decode) it can be read as another type.
    #[inline(always)]
    pub fn read<T: Deserialize<'a>>(&self) -> Result<T> {
        decode(self.source(), self.bytes())
    }

    /// Like [`read`](Self::read), and a `String`, `Vec` or [`Bytes`](super::Bytes) keeps its memory.
    #[inline]
    pub fn read_into<T: Deserialize<'a>>(&self, place: &mut T) -> Result<()> {
        decode_into(self.source(), self.bytes(), place)
    }

    /// Whether its sender waits for a reply.
    #[inline]
    pub fn is_request(&self) -> bool {
        self.is_request
    }

    #[inline(always)]
    fn take_ticket(&self) -> Option<Tag> {
        let ticket = self.ticket.load(Relaxed);
        self.ticket.store(NO_TICKET, Relaxed);
        (ticket != NO_TICKET).then_some(Tag(ticket))
    }

    /// Answers a request. It never waits, and fails only if `value` cannot be encoded. A second
    /// reply goes nowhere, as does one to a post, or to a sender that has given up or gone.
    #[inline]
    pub fn reply<T: Serialize + ?Sized>(&self, value: &T) -> Result<()> {
        let draft = Draft::of(Head::Reply, value)?;
        if let Some(ticket) = self.take_ticket() {
            self.handle.enter(|visit| answer(visit, self.source, ticket, &draft));
        }
        Ok(())
    }

    /// Takes over the duty to [`reply`](Self::reply), so that the mailbox can go on receiving.
    pub fn replier(&self) -> Replier<H> {
        Replier { handle: self.handle.clone(), to: self.source(), ticket: self.take_ticket() }
    }
}

impl<H: Handle> Drop for Letter<'_, H> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(ticket) = self.take_ticket() {
            decline(self.handle, self.source(), ticket);
        }
    }
}

impl<H: Handle> Replier<H> {
    /// Like [`Letter::reply`].
    pub fn reply<T: Serialize + ?Sized>(mut self, value: &T) -> Result<()> {
        let draft = Draft::of(Head::Reply, value)?;
        if let Some(ticket) = self.ticket.take() {
            self.handle.enter(|visit| answer(visit, self.to, ticket, &draft));
        }
        Ok(())
    }
}

impl<H: Handle> Drop for Replier<H> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            decline(&self.handle, self.to, ticket);
        }
    }
}
