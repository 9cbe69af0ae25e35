//! Finding the sockets that are ready, at the least cost to a quicker lane, and reading them.

use super::socket::Role;
use super::{Tcp, WARMTH};
use crate::pool::{Filled, Pool};
use crate::uring::Sign;
use std::os::fd::RawFd;
use unisono_uapi::Rank;
use unisono_uapi::packet::{HEADER_BYTES, split_record};
use unisono_uapi::stream::{TUNNELLED, WINDOW};

/// Polls between looks at the other sockets and the clock, while a connection is being read.
const POLLS_PER_LOOK: u32 = 8;
/// Beside another lane, without io_uring: polls between looks while none is.
const COLD_POLLS_PER_LOOK: u32 = 32;

impl Tcp {
    /// Serves one connection. Returns whether it brought a parcel.
    #[inline]
    pub(super) fn receive(&mut self, peer: Rank, fd: RawFd) -> bool {
        let Some(flow) = self.flows[peer.index()].as_deref_mut() else { return false };
        let Some(index) = flow.index_of(fd) else { return false };
        let deliver = |parcel: Filled, pool: &mut Pool| {
            if parcel.bytes[0] & TUNNELLED == 0 {
                return self.inbox.push(peer, parcel);
            }
            let first = split_record(&parcel.bytes[HEADER_BYTES..parcel.len]);
            let records = std::iter::successors(first, |(_, rest)| split_record(rest));
            self.tunnelled.extend(records.map(|(datagram, _)| datagram.to_vec()));
            pool.give(parcel.bytes);
        };
        let result = flow.receive(index, &mut self.pool, deliver);
        if matches!(result, Ok(false)) {
            return false;
        }
        if result.is_err() {
            flow.cut(index, &self.watcher);
        }
        let is_urgent = flow.is_ack_urgent();
        (self.warm, self.has_news) = (Some((peer, fd, WARMTH)), true);
        self.touch(peer);
        if is_urgent {
            self.tick(false);
        }
        result.is_ok()
    }

    fn serve(&mut self, role: Role, fd: RawFd) {
        match role {
            Role::Listener => self.door.accept_all(&self.watcher),
            Role::Call => self.door.advance(fd, &self.watcher),
            Role::Tether(peer) => self
                .tethers
                .get_mut(&peer)
                .into_iter()
                .for_each(|it| it.on_ready(fd, &self.watcher)),
            Role::Wire(peer) => {
                if self.flows[peer.index()].as_mut().is_some_and(|it| it.resume(fd, &self.watcher))
                {
                    self.touch(peer);
                    self.tick(false);
                }
                self.receive(peer, fd);
            }
        }
        self.take_outcomes();
    }

    /// Receives until there is a frame to deliver, or nothing more.
    #[inline]
    pub(super) fn refill(&mut self) {
        self.polls = self.polls.wrapping_add(1);
        let must_look = match &mut self.warm {
            Some((peer, fd, polls_left)) => {
                let (peer, fd) = (*peer, *fd);
                *polls_left -= u32::from(self.is_beside_other_lane);
                let has_cooled = self.warm.take_if(|(.., polls_left)| *polls_left == 0).is_some();
                self.receive(peer, fd);
                has_cooled || self.polls.is_multiple_of(POLLS_PER_LOOK)
            }
            None if !self.is_beside_other_lane => true,
            None => match self.bell.look(self.watcher.descriptor()) {
                Sign::Rung(()) => true,
                Sign::Quiet => false,
                Sign::Unknown => self.polls.is_multiple_of(COLD_POLLS_PER_LOOK),
            },
        };
        if must_look || !self.ready.is_empty() {
            self.look(must_look);
        }
    }

    #[inline(never)]
    fn look(&mut self, may_collect: bool) {
        // A lone connection is read directly, and `attend` sees to the rest.
        let is_lone = |(peer, fd, _)| {
            self.agenda.open.len() == 1 && self.flow(peer).is_some_and(|flow| flow.has_only(fd))
        };
        if may_collect && self.ready.is_empty() && !self.warm.is_some_and(is_lone) {
            self.watcher.collect(&mut self.ready);
        }
        let before = self.inbox.packets();
        while self.inbox.packets() == before
            && let Some((role, fd)) = self.ready.pop_front()
        {
            self.serve(role, fd);
        }
        if !self.inbox.has_frames() {
            self.tick(false);
        }
    }

    pub(super) fn take_in(&mut self) {
        if self.ready.is_empty() {
            self.watcher.collect(&mut self.ready);
        }
        while let Some((role, fd)) = self.ready.pop_front() {
            if self.inbox.packets() < WINDOW || !matches!(role, Role::Wire(_)) {
                self.serve(role, fd);
            }
        }
        self.wants_poll |= self.inbox.has_frames();
    }
}
