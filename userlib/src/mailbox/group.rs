//! Broadcasts to the mailboxes that have joined a name.

use super::codec::Draft;
use super::naming::ask;
use super::{Fault, MailboxId, key};
use crate::future::flight::{Cargo, Flight};
use crate::future::until::{Manner, block, until};
use crate::names::{Name, Request, Space};
use crate::protocol::{Engine, Interest};
use crate::station::Attempt;
use crate::{Error, Handle, Result, SharedEndpoint};
use serde::Serialize;
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::mailbox::Head;

/// The way to all mailboxes that have [joined](super::Mailbox::join) a name. Anyone can open one,
/// member or not, before or after the members come.
///
/// A broadcast that succeeds reaches every mailbox whose join had returned when it began and that
/// stays, exactly once, and in order with all else that this endpoint sends there. One that fails or
/// is dropped reaches none. If the sender's process dies, each member has some prefix of its
/// broadcasts, and not all members the same.
#[derive(Debug)]
pub struct MailboxGroup<H: Handle = SharedEndpoint> {
    handle: H,
    name: Name,
    members: Vec<MailboxId>,
    /// Which copy of the set `members` is.
    version: u64,
    /// The last broadcast, to those that had no room for it.
    backlog: Vec<Flight>,
}

impl<H: Handle> MailboxGroup<H> {
    /// Opens the group `name`, which may be empty.
    pub fn open(endpoint: H, name: &str) -> Result<Self> {
        block::<H, _>(Self::watch(endpoint, name, Manner::blocking::<H>()))
    }

    /// Like [`open`](Self::open).
    pub async fn open_async(endpoint: H, name: &str) -> Result<Self> {
        Self::watch(endpoint, name, Manner::Polled).await
    }

    async fn watch(handle: H, name: &str, manner: Manner) -> Result<Self> {
        let name = Name::new(Space::MailboxGroup, name);
        ask(&handle, manner, Request::Watch(name.clone()), None).await?;
        Ok(Self { handle, name, members: Vec::new(), version: 0, backlog: Vec::new() })
    }

    /// The members, by rank.
    pub fn members(&mut self) -> Result<&[MailboxId]> {
        block::<H, _>(self.refresh(0, Manner::blocking::<H>(), None))?;
        Ok(&self.members)
    }

    /// Waits until there are at least `count` members, and fails with [`Error::TimedOut`] at `deadline`.
    pub fn wait_for_members(&mut self, count: usize, deadline: Instant) -> Result<&[MailboxId]> {
        block::<H, _>(self.refresh(count, Manner::blocking::<H>(), Some(deadline)))?;
        Ok(&self.members)
    }

    /// Like [`wait_for_members`](Self::wait_for_members).
    pub async fn wait_for_members_async(
        &mut self,
        count: usize,
        deadline: Instant,
    ) -> Result<&[MailboxId]> {
        self.refresh(count, Manner::Polled, Some(deadline)).await?;
        Ok(&self.members)
    }

    /// Sends `value` to every member, and returns how many there are. It first waits until the
    /// last broadcast has left for all, so the slowest member sets the pace.
    pub fn broadcast<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<usize> {
        block::<H, _>(self.spread(Draft::of(Head::Post, value), true, None))
    }

    /// Like [`broadcast`](Self::broadcast), and fails with [`Error::TimedOut`] at `deadline`.
    pub fn broadcast_until<T: Serialize + ?Sized>(
        &mut self,
        value: &T,
        deadline: Instant,
    ) -> Result<usize> {
        block::<H, _>(self.spread(Draft::of(Head::Post, value), true, Some(deadline)))
    }

    /// Like [`broadcast`](Self::broadcast). The message leaves in the poll that ends the future.
    pub fn broadcast_async<'a, T: Serialize + ?Sized>(
        &'a mut self,
        value: &T,
    ) -> impl Future<Output = Result<usize>> + use<'a, H, T> {
        self.spread(Draft::of(Head::Post, value), false, None)
    }

    async fn spread(
        &mut self,
        draft: Result<Draft>,
        is_blocking: bool,
        deadline: Option<Instant>,
    ) -> Result<usize> {
        let (draft, manner) =
            (draft?, if is_blocking { Manner::blocking::<H>() } else { Manner::Polled });
        while let Some(flight) = self.backlog.last_mut() {
            // A failure says that the member has gone.
            let _ = flight.end(&self.handle, manner, deadline).await.ok_or(Error::TimedOut)?;
            self.backlog.pop();
        }
        self.refresh(0, manner, deadline).await?;
        self.handle.enter(|visit| {
            for alike in self.members.chunk_by(|one, other| one.rank == other.rank) {
                visit.core.check_room(alike[0].rank, alike.len())?;
            }
            let (mut cargo, mut reached) = (Cargo::new(&draft, is_blocking), 0);
            for member in &self.members {
                if let Some(flight) =
                    visit.launch_send_unless_gone(key(member.rank, member.tag), &mut cargo)
                {
                    self.backlog.extend(flight);
                    reached += 1;
                }
            }
            Ok(reached)
        })
    }

    /// Brings `members` up to date, once there are `count` of them.
    async fn refresh(
        &mut self,
        count: usize,
        manner: Manner,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let Self { handle, name, members, version, .. } = self;
        handle.enter(|visit| visit.freshen_names());
        let attempt = |engine: &mut Engine<Lanes>, _| match engine.core.names.members(name) {
            Some(copy) if copy.holders.len() >= count => {
                if std::mem::replace(version, copy.version) != copy.version {
                    members.clear();
                    members.extend(copy.holders.iter().copied().map(MailboxId::held_by));
                }
                Attempt::Done(Ok(()))
            }
            None if !engine.core.names.is_awaiting(name) => Attempt::Done(Err(Fault::Naming(
                format!("{name} is no longer being served"),
            )
            .into())),
            _ => Attempt::Pending(engine.progress(Flush::All)),
        };
        until(handle, manner, Interest::Names, deadline, attempt).await.ok_or(Error::TimedOut)?
    }
}

impl<H: Handle> Drop for MailboxGroup<H> {
    fn drop(&mut self) {
        let unwatch = Request::Unwatch(self.name.clone());
        self.handle.tidy(move |visit| visit.core.names.tell(unwatch));
    }
}
