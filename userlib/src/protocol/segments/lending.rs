//! Puts and gets over RDMA. Whatever the device cannot do, or fails at, goes by messages instead.

use super::channel::{Access, Input};
use crate::protocol::{Core, Engine};
use unisono_drivers::shm::Heap;
use unisono_drivers::{Direction, Lent, Transport};
use unisono_uapi::Rank;
use unisono_uapi::segment::Verb;

/// The numbers of these loans start here, clear of those of messages.
pub const FIRST_LOAN: u32 = 1 << 31;
/// Up to this size, a copy costs less than registering the caller's memory.
const LONGEST_STAGED: usize = 64 << 10;
/// The most accesses to one peer that a device has, and the most that wait for it in copies.
const MOST_LENT: usize = 64;

/// An access that a device has.
#[derive(Debug)]
pub struct Lending {
    pub access: Access,
    loan: u32,
    /// Once it is back, whether all bytes have moved.
    has_succeeded: Option<bool>,
}

/// Gives a short access a library buffer. Returns whether it has one.
fn stage(access: &mut Access, heap: &mut Heap) -> bool {
    if let Input::Borrowed(input) = access.input
        && access.len <= LONGEST_STAGED
        && let Ok(block) = heap.alloc(access.len)
    {
        if access.verb == Verb::Put {
            // SAFETY: `start_access`'s contract, and the block is ours and long enough.
            unsafe { input.load(std::slice::from_raw_parts_mut(block.start(), access.len)) };
        }
        access.input = Input::Staged(block);
    }
    matches!(access.input, Input::Staged(_))
}

impl<T: Transport> Engine<T> {
    /// Marks an access for the device, if the segment's keys have come, and else asks for them.
    /// Returns whether it is now done with the caller's memory.
    #[inline(never)]
    pub(super) fn route(&mut self, owner: Rank, access: &mut Access) -> bool {
        if !matches!(access.verb, Verb::Put | Verb::Get) || !self.core.chooser.may_show() {
            return false;
        }
        let channel = self.core.segments.channel(owner);
        let Some(&keys) = channel.keys.get(&access.segment) else {
            channel.keys.insert(access.segment, None);
            self.core.enqueue(owner, Access::new(Verb::AskKeys, 0, access.segment, 0));
            return false;
        };
        let Some(mut there) = keys else { return false };
        there.offset = there.offset.get().wrapping_add(access.offset).into();
        access.there = Some(there);
        channel.cover(channel.started);
        access.verb == Verb::Put
            && channel.queue.len() < MOST_LENT
            && stage(access, &mut self.core.heap)
    }

    /// Gives the oldest access to the device, or else marks it for messages.
    #[inline(never)]
    pub(super) fn lend_access(&mut self, rank: Rank) -> Option<bool> {
        let Core { segments, heap, .. } = &mut self.core;
        let channel = segments.channels.get_mut(&rank)?;
        let has_failure = channel.lent.iter().any(|it| it.has_succeeded == Some(false));
        if has_failure || channel.lent.len() >= MOST_LENT {
            return None;
        }
        let access = channel.queue.front_mut()?;
        let (direction, span) = match (stage(access, heap), access.verb) {
            (_, Verb::Put) => (Direction::Write, access.input.span()),
            (true, _) => (Direction::Read, access.input.span()),
            (false, _) => (Direction::Read, access.output),
        };
        let segment = heap.locate(span.start.addr(), access.len).map(|(segment, _)| segment);
        let here = Lent { start: span.start, len: access.len, segment };
        let loan = FIRST_LOAN + segments.loans.vacant_key() as u32;
        let there = access.there.take()?;
        access.wants_answer = true;
        // SAFETY: `start_access`'s contract, and the access is not done until the loan is back.
        let mut reach = || unsafe { self.transport.reach(rank, loan, there, here, direction) };
        if span.layout.is_none() && reach() {
            segments.loans.insert(rank);
            let access = channel.queue.pop_front()?;
            channel.lent.push_back(Lending { access, loan, has_succeeded: None });
        }
        Some(true)
    }
}

impl Core {
    pub(in crate::protocol) fn on_access_returned(&mut self, loan: u32, has_succeeded: bool) {
        let rank = self.segments.loans.remove((loan - FIRST_LOAN) as usize);
        let channel = self.segments.channel(rank);
        let is_it = |it: &&mut Lending| it.loan == loan && it.has_succeeded.is_none();
        if let Some(lending) = channel.lent.iter_mut().find(is_it) {
            lending.has_succeeded = Some(has_succeeded);
        }
        while let Some(Lending { access, .. }) =
            channel.lent.pop_front_if(|it| it.has_succeeded == Some(true))
        {
            if let (Verb::Get, Input::Staged(block)) = (access.verb, &access.input) {
                // SAFETY: `start_access`'s contract, and the device has filled the block.
                unsafe {
                    access.output.store(std::slice::from_raw_parts(block.start(), access.len))
                };
            }
            (channel.sent, channel.done) = (channel.sent + 1, channel.done + 1);
        }
        if channel.lent.iter().all(|it| it.has_succeeded.is_some()) {
            while let Some(failed) = channel.lent.pop_back() {
                channel.queue.push_front(failed.access);
            }
        }
        if self.peers[rank.index()].gone.is_some() {
            self.abandon_channel(rank);
        } else if !self.segments.channel(rank).queue.is_empty() {
            self.busy_peer(rank);
        }
    }

    /// Whether puts and gets to this segment go by RDMA.
    pub fn has_keys(&self, owner: Rank, segment: u64) -> bool {
        let keys = self.segments.channels.get(&owner).and_then(|it| it.keys.get(&segment));
        keys.is_some_and(Option::is_some)
    }
}
