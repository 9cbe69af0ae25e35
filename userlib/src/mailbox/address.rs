//! Finding a mailbox, and posting to it.

use super::codec::{Draft, fill_post, short_post_bytes};
use super::naming::ask;
use super::{Fault, key, label};
use crate::future::flight;
use crate::future::until::{Manner, block};
use crate::names::{Answer, Holder, Name, Request, Space};
use crate::{Endpoint, Error, Handle, Result, SharedEndpoint};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use unisono_uapi::mailbox::{Head, mailbox_tag};
use unisono_uapi::{Rank, Tag};

/// Stands for one mailbox throughout its job, and never for a later one. It can be sent in a
/// message, and [`Address::of`] makes it an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MailboxId {
    pub(super) rank: Rank,
    pub(super) tag: Tag,
}

impl MailboxId {
    /// The rank that has the mailbox.
    pub fn rank(self) -> Rank {
        self.rank
    }

    pub(super) fn held_by(Holder { rank, id }: Holder) -> Self {
        Self { rank, tag: mailbox_tag(id) }
    }
}

/// The way to one mailbox. It does not follow the name to a later mailbox.
#[derive(Clone, Debug)]
pub struct Address<H: Handle = SharedEndpoint> {
    pub(super) handle: H,
    pub(super) id: MailboxId,
    /// Raised inside the station, which orders it for waits. A post may see it late.
    pub(super) has_gone: Arc<AtomicBool>,
}

impl<H: Handle> Address<H> {
    /// The address of the mailbox `id`.
    pub fn of(endpoint: H, id: MailboxId) -> Self {
        let id = MailboxId { tag: mailbox_tag(id.tag.0), ..id };
        let has_gone = endpoint.enter(|visit| visit.core.office.follow(id.rank, id.tag));
        Self { handle: endpoint, id, has_gone }
    }

    /// Looks `name` up, and fails with [`Fault::Missing`] if no mailbox has it now.
    pub fn find(endpoint: H, name: &str) -> Result<Self> {
        block::<H, _>(Self::resolve(endpoint, Request::Lookup, name, Manner::blocking::<H>(), None))
    }

    /// Like [`find`](Self::find).
    pub async fn find_async(endpoint: H, name: &str) -> Result<Self> {
        Self::resolve(endpoint, Request::Lookup, name, Manner::Polled, None).await
    }

    /// Waits until a mailbox has `name`, and fails with [`Error::TimedOut`] at `deadline`.
    pub fn wait_for(endpoint: H, name: &str, deadline: Instant) -> Result<Self> {
        let manner = Manner::blocking::<H>();
        block::<H, _>(Self::resolve(endpoint, Request::Await, name, manner, Some(deadline)))
    }

    /// Like [`wait_for`](Self::wait_for).
    pub async fn wait_for_async(endpoint: H, name: &str, deadline: Instant) -> Result<Self> {
        Self::resolve(endpoint, Request::Await, name, Manner::Polled, Some(deadline)).await
    }

    async fn resolve(
        endpoint: H,
        question: fn(Name) -> Request,
        name: &str,
        manner: Manner,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        match ask(&endpoint, manner, question(Name::new(Space::Mailbox, name)), deadline).await? {
            Answer::Found(holder) => Ok(Self::of(endpoint, MailboxId::held_by(holder))),
            _ => Err(Fault::Missing(name.into()).into()),
        }
    }

    /// The mailbox that it leads to.
    pub fn id(&self) -> MailboxId {
        self.id
    }

    /// Posts `value`. It waits only as [`Endpoint::send`](crate::Endpoint::send) does: for a long
    /// message, or while the receiver holds 512 KiB of this rank's unread.
    ///
    /// A mailbox that has gone discards the post and tells this rank, whose later posts fail with
    /// [`Fault::Closed`]. If its rank has gone, the error is [`Error::PeerGone`].
    ///
    /// `value` may be serialised more than once. If that calls this endpoint, the process aborts.
    #[inline(always)]
    pub fn post<T: Serialize + ?Sized>(&self, value: &T) -> Result<()> {
        self.post_by(value, None)
    }

    /// Like [`post`](Self::post), and returns by `deadline`. After [`Error::TimedOut`] the message
    /// is never delivered.
    #[inline]
    pub fn post_until<T: Serialize + ?Sized>(&self, value: &T, deadline: Instant) -> Result<()> {
        self.post_by(value, Some(deadline))
    }

    /// Like [`post`](Self::post). Once it has been polled, the message is delivered even if the
    /// future is dropped.
    #[inline]
    pub fn post_async<'a, T: Serialize + ?Sized>(
        &'a self,
        value: &T,
    ) -> impl Future<Output = Result<()>> + use<'a, H, T> {
        let draft = Draft::of(Head::Post, value);
        async move { self.post_polled(&draft?, None).await }
    }

    #[inline(always)]
    fn post_by<T: Serialize + ?Sized>(&self, value: &T, deadline: Option<Instant>) -> Result<()> {
        // A shared endpoint's lock must not be held while the value takes one of the program's.
        if !H::IS_SHARED && self.try_post_short(value) {
            Ok(())
        } else {
            self.post_slowly(value, deadline)
        }
    }

    /// Encodes `value` straight into a frame, if that can leave at once.
    #[inline(always)]
    fn try_post_short<T: Serialize + ?Sized>(&self, value: &T) -> bool {
        let len = short_post_bytes(value).filter(|_| !self.has_gone.load(Relaxed));
        let Some(len) = len else { return false };
        let (key, mut is_filled) = (key(self.id.rank, self.id.tag), false);
        self.handle.enter(
            #[inline(always)]
            |visit| {
                visit.try_send_in_place(
                    key,
                    len,
                    #[inline(always)]
                    |room| is_filled = fill_post(room, value),
                )
            },
        );
        is_filled
    }

    #[inline(never)]
    fn post_slowly<T: Serialize + ?Sized>(
        &self,
        value: &T,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let payload = &Draft::of(Head::Post, value)?[..];
        self.check_open()?;
        let (to, label) = (self.id.rank, label(self.id.tag));
        // What a rank sends itself is buffered, so that waits for nobody.
        if H::IS_SHARED && to != self.handle.reach(Endpoint::rank) {
            return block::<H, _>(self.post_polled(payload, deadline));
        }
        let sent = self.handle.reach(|endpoint| match deadline {
            Some(deadline) => endpoint.send_until(to, label, payload, deadline),
            None => endpoint.send(to, label, payload),
        });
        sent.map_err(|error| self.explain(error))
    }

    #[inline(always)]
    async fn post_polled(&self, payload: &[u8], deadline: Option<Instant>) -> Result<()> {
        self.check_open()?;
        let sent = flight::send(&self.handle, key(self.id.rank, self.id.tag), payload, deadline);
        sent.await.map_err(|error| self.explain(error))
    }

    #[inline(always)]
    pub(super) fn check_open(&self) -> Result<()> {
        if self.has_gone.load(Relaxed) { Err(Fault::Closed(self.id.rank).into()) } else { Ok(()) }
    }

    /// Only a mailbox that has gone refuses a post.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        if matches!(error, Error::Refused(_)) { Fault::Closed(self.id.rank).into() } else { error }
    }
}
