//! A mailbox, as its owner has it.

use super::letter::Letter;
use super::naming::ask;
use super::{Address, Fault, MailboxId, label, open_tag, tray};
use crate::future::until::{Manner, block, until};
use crate::future::whole::{self, Receipt};
use crate::matching::Pattern;
use crate::names::{Answer, Name, Request, Space};
use crate::protocol::{Engine, Interest};
use crate::station::{Attempt, Look, Patience};
use crate::{Any, Error, Handle, Result, SharedEndpoint};
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::mailbox::{Head, mailbox_tag};

/// Where posts, requests and broadcasts arrive. Those of one endpoint come in the order sent.
///
/// Dropping it frees its name, leaves its groups and discards what is unread.
#[derive(Debug)]
pub struct Mailbox<H: Handle = SharedEndpoint> {
    handle: H,
    id: MailboxId,
    name: Option<Name>,
    groups: Vec<Name>,
    /// The latest letter.
    receipt: Receipt,
    room: Vec<u8>,
}

/// Looks once for a letter. A sender's death or bad bytes cost only that sender's message.
#[inline(always)]
fn attempt(
    engine: &mut Engine<Lanes>,
    look: Look,
    pattern: Pattern,
    receipt: &mut Receipt,
    room: &mut Vec<u8>,
) -> Attempt<()> {
    let is_letter =
        |head: Option<(Head, &[u8])>| matches!(head, Some((Head::Post | Head::Request(_), _)));
    match tray::fill(engine, pattern, receipt, room) {
        Attempt::Done(()) if receipt.error.is_some() || !is_letter(tray::open(receipt, room)) => {
            pass_over(engine, pattern, receipt)
        }
        Attempt::Pending(false) if look == Look::Stalled => {
            let core = &mut engine.core;
            match core.only_self_can_send(pattern) && core.find(pattern).is_none() {
                true => receipt.fail(Error::Deadlock),
                false => Attempt::Pending(false),
            }
        }
        other => other,
    }
}

#[cold]
fn pass_over(engine: &mut Engine<Lanes>, pattern: Pattern, receipt: &mut Receipt) -> Attempt<()> {
    match std::mem::replace(receipt, Receipt::BLANK).error {
        None | Some(Error::PeerGone { .. }) => {}
        Some(Error::TooLong { message, .. }) => {
            engine.core.discard_next(Pattern::new(message.source.into(), pattern.filter()));
        }
        Some(error) => return receipt.fail(error),
    }
    whole::passed_over(engine)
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
        let (name, groups, room) = Default::default();
        Ok(Self { handle: endpoint, id, name, groups, receipt: Receipt::BLANK, room })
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

    /// Waits for the next letter. No other rank's death ends the wait, but on an unshared endpoint
    /// it fails with [`Error::Deadlock`] once no other rank is left, or can come.
    #[inline(always)]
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
        let pattern = self.begin();
        let Self { handle, receipt, room, .. } = self;
        if H::IS_SHARED && !matches!(patience, Patience::None) {
            // A letter that is there already needs no executor.
            let first = handle.enter(|visit| attempt(visit, Look::Quick, pattern, receipt, room));
            let deadline = if let Patience::Until(it) = patience { Some(it) } else { None };
            return match first {
                Attempt::Done(()) => self.conclude(Some(())),
                Attempt::Pending(_) => block::<H, _>(self.recv_polled(deadline)),
            };
        }
        let found = handle.enter(
            #[inline(always)]
            |visit| {
                visit.wait(
                    patience,
                    #[inline(always)]
                    |engine, look| attempt(engine, look, pattern, receipt, room),
                )
            },
        );
        self.conclude(found)
    }

    #[inline(always)]
    async fn recv_polled(&mut self, deadline: Option<Instant>) -> Result<Letter<'_, H>> {
        let pattern = self.begin();
        let Self { handle, receipt, room, .. } = self;
        let found = until(
            handle,
            Manner::Polled,
            Interest::Message(pattern),
            deadline,
            #[inline(always)]
            |engine: &mut _, look| attempt(engine, look, pattern, receipt, room),
        )
        .await;
        self.conclude(found)
    }

    /// Frees the last letter's buffer, and returns what the next must match.
    #[inline(always)]
    fn begin(&mut self) -> Pattern {
        self.receipt.buffer = None;
        Pattern::new(Any.into(), label(self.id.tag).into())
    }

    #[inline(always)]
    fn conclude(&mut self, found: Option<()>) -> Result<Letter<'_, H>> {
        self.receipt.check()?;
        match found.and_then(|()| tray::open(&self.receipt, &self.room)) {
            Some((head, body)) => {
                Ok(Letter::new(&self.handle, self.receipt.status.source, head, body))
            }
            None => Err(Error::TimedOut),
        }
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
        let (tag, name, groups) = (self.id.tag, self.name.take(), std::mem::take(&mut self.groups));
        self.handle.tidy(move |visit| {
            let release = name.map(|name| Request::Release(name, tag.0));
            let leaves = groups.into_iter().map(|group| Request::Leave(group, tag.0));
            leaves.chain(release).for_each(|request| visit.core.names.tell(request));
            visit.core.close_tag(tag);
            visit.pump(Flush::All);
        });
    }
}
