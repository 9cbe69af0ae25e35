//! A mailbox, as its owner has it.

use super::letter::{Contents, Letter};
use super::naming::ask;
use super::{Address, Fault, MAX_BODY_BYTES, MailboxId, label, open_tag};
use crate::future::until::{Manner, block, until};
use crate::future::whole::{self, Taken};
use crate::matching::Pattern;
use crate::names::{Answer, Name, Request, Space};
use crate::protocol::{Engine, Interest, Region, copy};
use crate::station::{Attempt, Look, Patience};
use crate::{Any, Error, Handle, Result, SharedEndpoint, Status};
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::mailbox::{Head, MAX_HEAD_BYTES, mailbox_tag};

/// Where posts, requests and broadcasts arrive. Those of one endpoint come in the order sent.
///
/// Dropping it frees its name, leaves its groups and discards what is unread.
#[derive(Debug)]
pub struct Mailbox<H: Handle = SharedEndpoint> {
    handle: H,
    id: MailboxId,
    name: Option<Name>,
    groups: Vec<Name>,
    /// Holds the latest short message. It only grows.
    room: Vec<u8>,
}

/// Copies a message to the start of `room`.
#[inline(always)]
pub fn keep(room: &mut Vec<u8>, status: Status, bytes: &[u8]) -> Status {
    if room.len() < bytes.len() {
        room.resize(bytes.len(), 0);
    }
    copy(&mut room[..bytes.len()], bytes);
    status
}

/// The longest payload.
pub const ANY_PAYLOAD: Region =
    Region { start: std::ptr::null_mut(), len: MAX_HEAD_BYTES + MAX_BODY_BYTES, unit: 1 };

/// Looks once for a letter. A sender's death or bad bytes cost only that sender's message.
#[inline(always)]
fn attempt(
    engine: &mut Engine<Lanes>,
    look: Look,
    pattern: Pattern,
    room: &mut Vec<u8>,
) -> Attempt<Result<Taken<Status>>> {
    match whole::take(engine, pattern, ANY_PAYLOAD, |status, bytes| keep(room, status, bytes)) {
        Attempt::Done(Err(error)) => pass_over(engine, pattern, error),
        Attempt::Pending(false) if look == Look::Stalled => {
            let core = &mut engine.core;
            match core.only_self_can_send(pattern) && core.find(pattern).is_none() {
                true => Attempt::Done(Err(Error::Deadlock)),
                false => Attempt::Pending(false),
            }
        }
        other => other,
    }
}

#[cold]
fn pass_over<R>(engine: &mut Engine<Lanes>, pattern: Pattern, error: Error) -> Attempt<Result<R>> {
    match error {
        Error::PeerGone { .. } => {}
        Error::TooLong { message, .. } => {
            engine.core.discard_next(Pattern::new(message.source.into(), pattern.filter()));
        }
        error => return Attempt::Done(Err(error)),
    }
    Attempt::Pending(true)
}

impl<H: Handle> Mailbox<H> {
    /// A mailbox under `name`, of 1 to 255 bytes. It fails with [`Fault::Taken`] if another
    /// mailbox of the job has that name.
    pub fn create(endpoint: H, name: &str) -> Result<Self> {
        block::<H, _>(Self::claim(endpoint, name, Manner::blocking::<H>()))
    }

    /// Like [`create`](Self::create). If it is dropped, the name stays free.
    pub async fn create_async(endpoint: H, name: &str) -> Result<Self> {
        Self::claim(endpoint, name, Manner::Polled).await
    }

    /// A mailbox with no name, which is reached through a group, or by its [`id`](Self::id).
    pub fn unnamed(endpoint: H) -> Result<Self> {
        let (rank, tag) = endpoint.enter(|it| (it.core.rank, open_tag(&mut it.core, mailbox_tag)));
        let id = MailboxId { rank, tag: tag? };
        Ok(Self { handle: endpoint, id, name: None, groups: Vec::new(), room: Vec::new() })
    }

    async fn claim(endpoint: H, text: &str, manner: Manner) -> Result<Self> {
        let (mut mailbox, name) = (Self::unnamed(endpoint)?, Name::new(Space::Mailbox, text));
        let claim = Request::Claim(name.clone(), mailbox.id.tag.0);
        if let Answer::Taken(holder) = ask(&mailbox.handle, manner, claim, None).await? {
            return Err(Fault::Taken { name: name.text, rank: holder.rank }.into());
        }
        mailbox.name = Some(name);
        Ok(mailbox)
    }

    /// Its name, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_ref().map(|name| &name.text[..])
    }

    /// What stands for it in a message.
    pub fn id(&self) -> MailboxId {
        self.id
    }

    /// Its address, for this endpoint's own posts.
    pub fn address(&self) -> Address<H> {
        Address::of(self.handle.clone(), self.id)
    }

    #[inline(always)]
    fn pattern(&self) -> Pattern {
        Pattern::new(Any.into(), label(self.id.tag).into())
    }

    /// Waits for the next letter. No other rank's death ends the wait, but on an unshared endpoint
    /// it fails with [`Error::Deadlock`] once no other rank is left, or can come.
    #[inline]
    pub fn recv(&mut self) -> Result<Letter<'_, H>> {
        self.recv_patiently(Patience::Forever)
    }

    /// Like [`recv`](Self::recv), and fails with [`Error::TimedOut`] at `deadline`, even in the
    /// middle of a long message. That is not lost.
    pub fn recv_until(&mut self, deadline: Instant) -> Result<Letter<'_, H>> {
        self.recv_patiently(Patience::Until(deadline))
    }

    /// Like [`recv`](Self::recv), and returns `None` if no letter has come yet.
    pub fn try_recv(&mut self) -> Result<Option<Letter<'_, H>>> {
        crate::endpoint::unless_timed_out(self.recv_patiently(Patience::None))
    }

    /// Like [`recv`](Self::recv). If it is dropped, no letter has been taken.
    #[inline]
    pub async fn recv_async(&mut self) -> Result<Letter<'_, H>> {
        self.recv_polled(None).await
    }

    #[inline(always)]
    fn recv_patiently(&mut self, patience: Patience) -> Result<Letter<'_, H>> {
        match patience {
            Patience::Until(deadline) if H::IS_SHARED => {
                return block::<H, _>(self.recv_polled(Some(deadline)));
            }
            Patience::Forever if H::IS_SHARED => return block::<H, _>(self.recv_polled(None)),
            _ => {}
        }
        let pattern = self.pattern();
        loop {
            let taken = self.handle.enter(
                #[inline(always)]
                |visit| {
                    visit.wait(
                        patience,
                        #[inline(always)]
                        |engine, look| attempt(engine, look, pattern, &mut self.room),
                    )
                },
            );
            let Some(taken) = taken else { return Err(Error::TimedOut) };
            if let Some(contents) = self.open(taken?) {
                return Ok(Letter::new(&self.handle, contents, &self.room));
            }
        }
    }

    #[inline(always)]
    async fn recv_polled(&mut self, deadline: Option<Instant>) -> Result<Letter<'_, H>> {
        let (pattern, manner) = (self.pattern(), Manner::Polled);
        loop {
            let once = |engine: &mut _, look| attempt(engine, look, pattern, &mut self.room);
            let taken = until(&self.handle, manner, Interest::Message(pattern), deadline, once);
            let Some(taken) = taken.await else { return Err(Error::TimedOut) };
            if let Some(contents) = self.open(taken?) {
                return Ok(Letter::new(&self.handle, contents, &self.room));
            }
        }
    }

    /// A message that is no post or request is passed over.
    #[inline(always)]
    fn open(&self, taken: Taken<Status>) -> Option<Contents> {
        Contents::of(taken, &self.room)
            .filter(|contents| matches!(contents.head, Head::Post | Head::Request(_)))
    }

    /// Joins the [group](super::MailboxGroup) of this name. The mailbox gets every broadcast that
    /// begins after this returns. Joining twice is joining once.
    pub fn join(&mut self, group: &str) -> Result<()> {
        block::<H, _>(self.enter(group, Manner::blocking::<H>()))
    }

    /// Like [`join`](Self::join). If it is dropped, the mailbox leaves again.
    pub async fn join_async(&mut self, group: &str) -> Result<()> {
        self.enter(group, Manner::Polled).await
    }

    /// Leaves a group, if it is a member. It gets no broadcast that begins after this returns.
    pub fn leave(&mut self, group: &str) -> Result<()> {
        block::<H, _>(self.quit(group, Manner::blocking::<H>()))
    }

    /// Like [`leave`](Self::leave). Once it has been polled, the mailbox leaves even if it is dropped.
    pub async fn leave_async(&mut self, group: &str) -> Result<()> {
        self.quit(group, Manner::Polled).await
    }

    async fn enter(&mut self, group: &str, manner: Manner) -> Result<()> {
        let group = Name::new(Space::MailboxGroup, group);
        if !self.groups.contains(&group) {
            ask(&self.handle, manner, Request::Join(group.clone(), self.id.tag.0), None).await?;
            self.groups.push(group);
        }
        Ok(())
    }

    async fn quit(&mut self, group: &str, manner: Manner) -> Result<()> {
        let Some(at) = self.groups.iter().position(|it| it.text == group) else { return Ok(()) };
        let leave = Request::Leave(self.groups.swap_remove(at), self.id.tag.0);
        ask(&self.handle, manner, leave, None).await.map(drop)
    }
}

impl<H: Handle> Drop for Mailbox<H> {
    fn drop(&mut self) {
        let (tag, name, groups) = (self.id.tag, self.name.take(), self.groups.drain(..));
        self.handle.tidy(|visit| {
            let release = name.map(|name| Request::Release(name, tag.0));
            let leaves = groups.map(|group| Request::Leave(group, tag.0));
            leaves.chain(release).for_each(|request| visit.core.names.tell(request));
            visit.core.close_tag(tag);
            visit.pump(Flush::All);
        });
    }
}
