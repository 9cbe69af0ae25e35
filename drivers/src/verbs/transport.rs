//! The transport's face: which calls go to RDMA and which to the network lanes, chores, and sleep.

use super::contact::Stage;
use super::outflow::BODY_BYTES;
use super::rail::Rail;
use super::{Peer, Route, Verbs};
use crate::transport::join;
use crate::{Direction, Flush, Lent, Loss, Nanos, Refusal, Sink, Transport};
use std::os::fd::{AsRawFd, RawFd};
use std::task::Poll;
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::packet::RECORD_PREFIX;
use unisono_uapi::verbs::LETTER_MARK;

/// While only RDMA carries frames, the chores that cost system calls are this far apart.
const CHORES: Nanos = 1_000_000;
/// The time between looks for idle rings, stale registrations and halted queue pairs.
const SWEEP: Nanos = 100_000_000;
/// A caller that still depends on a peer says so again within this time.
const WATCH_TERM: Nanos = 3_000_000_000;

/// Keeps what the network lanes yield, until the transport is free to sort it.
#[derive(Default)]
struct Remains {
    frames: Vec<(Rank, Vec<u8>)>,
    losses: Vec<(Rank, Loss)>,
}

impl Sink for Remains {
    fn frame(&mut self, peer: Rank, frame: &[u8]) {
        self.frames.push((peer, frame.to_vec()));
    }

    fn lost(&mut self, peer: Rank, loss: Loss) {
        self.losses.push((peer, loss));
    }
}

impl Verbs {
    #[inline(always)]
    fn is_by_network(&self, peer: Rank) -> bool {
        self.peers[peer.index()].route == Route::Network
    }

    /// Why a peer whose connection is not open takes no frame. The first refusal makes contact.
    #[cold]
    fn refusal(&mut self, peer: Rank) -> Refusal {
        self.call(peer, 0);
        match self.peers[peer.index()].stage() {
            None | Some(Stage::Failed(..)) => Refusal::Dead,
            Some(_) => Refusal::Full,
        }
    }

    fn needs_network(&self) -> bool {
        let is_calling = |peer: &Rank| {
            self.peers[peer.index()].connection.as_ref().is_some_and(|it| it.is_calling())
        };
        self.is_net_used || self.unsettled.iter().any(is_calling) || !self.net.is_settled()
    }

    /// The next frame on the network lanes that is no letter, valid until they are next used.
    fn next_from_network(&mut self, sink: &mut impl Sink) -> Option<(Rank, *const [u8])> {
        loop {
            let Some((peer, frame)) = self.net.poll(None, sink) else {
                self.is_net_busy = self.needs_network();
                return None;
            };
            let Some(letter) = frame.strip_prefix(&LETTER_MARK).map(<[u8]>::to_vec) else {
                (self.is_net_used, self.is_net_busy) = (true, true);
                return Some((peer, frame));
            };
            self.hear(peer, &letter);
        }
    }

    fn sort(&mut self, remains: Remains, sink: &mut impl Sink) {
        for (peer, frame) in remains.frames {
            match frame.strip_prefix(&LETTER_MARK) {
                Some(letter) => self.hear(peer, letter),
                None => sink.frame(peer, &crate::AlignedBytes::copy_of(&frame)[..frame.len()]),
            }
        }
        for (peer, loss) in remains.losses {
            // If it gave a reason before it left, that is the better one.
            let loss = match self.peers[peer.index()].stage() {
                Some(Stage::Failed(why, 0)) => Loss::Broken(why.clone()),
                _ => loss,
            };
            self.part_from(peer, sink);
            sink.lost(peer, loss);
        }
    }

    /// Takes down the RDMA side of `peer`, and yields what that still held.
    fn part_from(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.close_rails(peer);
        self.drain(peer, sink);
        self.dismantle(peer);
        self.peers[peer.index()] = Peer::default();
        self.letters.retain(|(other, _)| *other != peer);
        self.lost.retain(|(other, _)| *other != peer);
        self.return_loans(sink);
    }

    #[inline(always)]
    fn return_loans(&mut self, sink: &mut impl Sink) {
        if !self.returned.is_empty() {
            self.returned.drain(..).for_each(|(loan, is_fetched)| sink.returned(loan, is_fetched));
        }
    }

    /// Asks for the completions that a caller who waits for its frames to arrive needs.
    fn settle(&mut self) {
        for &peer in if self.wants_settling.take() { &self.connected[..] } else { &[] } {
            if let Some(connection) = self.peers[peer.index()].open()
                && let Some(rail) = &mut connection.rails[connection.lead]
                && rail.has_silent_tail()
                && !rail.probe(&mut self.chain)
            {
                self.troubled.push(peer);
            }
        }
    }

    fn do_chores(&mut self, now: Nanos, sink: &mut impl Sink) {
        self.next_chores = now + CHORES;
        if !self.is_net_busy
            && let Some((peer, frame)) = self.next_from_network(sink)
        {
            // SAFETY: it is used before the lanes are.
            sink.frame(peer, unsafe { &*frame });
        }
        let mut remains = Remains::default();
        self.net.attend(&mut remains);
        self.sort(remains, sink);
        if !self.letters.is_empty() {
            self.send_letters();
        }
        self.mind_unsettled(now, sink);
        if now >= self.next_sweep {
            self.close_rings(now, true);
            self.sweep(now);
        }
    }

    /// Reads the devices' descriptors, and drops what is no longer needed.
    fn sweep(&mut self, now: Nanos) {
        self.next_sweep = now + SWEEP;
        self.read_events(now);
        self.pins.drop_stale();
        for index in 0..self.ports.len() {
            if !self.ports[index].halted.is_empty() {
                self.reap_all_of(index);
                self.ports[index].halted.retain(|(_, since)| now < since + SWEEP);
            }
        }
    }
}

impl Transport for Verbs {
    #[inline]
    fn frame_limit(&self, peer: Rank) -> usize {
        if self.is_by_network(peer) {
            self.net.frame_limit(peer)
        } else {
            BODY_BYTES - RECORD_PREFIX
        }
    }

    #[inline]
    fn best_frame(&self, peer: Rank, len: usize) -> usize {
        if self.is_by_network(peer) {
            self.net.best_frame(peer, len)
        } else {
            self.frame_limit(peer)
        }
    }

    // Not inlined, so that the other lanes' short paths stay as small as they are without it.
    #[inline(never)]
    fn send(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        if self.peers[peer.index()].open().is_some() {
            self.append(peer, len, fill)
        } else if self.is_by_network(peer) {
            self.net.send(peer, len, fill)
        } else {
            Err(self.refusal(peer))
        }
    }

    #[inline(never)]
    fn send_with_tail(
        &mut self,
        peer: Rank,
        head: usize,
        fill: impl FnOnce(&mut [u8]),
        tail: &[u8],
    ) -> Result<(), Refusal> {
        if self.is_by_network(peer) {
            return self.net.send_with_tail(peer, head, fill, tail);
        }
        self.send(peer, head + tail.len(), join(head, fill, tail))
    }

    fn flush(&mut self, how: Flush) {
        self.epoch += u64::from(how == Flush::All);
        if !self.unposted.is_empty() {
            self.post_waiting(how);
        }
        if self.is_net_busy {
            self.net.flush(how);
        }
    }

    #[inline]
    fn is_holding(&self) -> bool {
        !self.unposted.is_empty() || self.is_net_busy && self.net.is_holding()
    }

    #[inline]
    fn wants_poll(&self) -> bool {
        self.wants_poll || self.is_net_busy && self.net.wants_poll()
    }

    #[inline(never)]
    fn poll(&mut self, _from: Option<Rank>, sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        self.wants_poll = false;
        let next = if !self.is_net_busy {
            self.next_frame()
        } else if std::mem::replace(&mut self.is_nets_turn, false) {
            self.next_from_network(sink).or_else(|| self.next_frame())
        } else {
            self.is_nets_turn = true;
            self.next_frame().or_else(|| self.next_from_network(sink))
        };
        self.return_loans(sink);
        // SAFETY: the frame stays as it is until the next call, which the borrow of `self` ends with.
        next.map(|(peer, frame)| (peer, unsafe { &*frame }))
    }

    fn attend(&mut self, sink: &mut impl Sink) {
        self.settle();
        while let Some(peer) = self.troubled.pop() {
            self.review(peer);
        }
        let now = crate::now();
        if self.is_net_busy || now >= self.next_chores {
            self.do_chores(now, sink);
        }
        self.return_loans(sink);
    }

    fn descriptors(&self) -> Vec<RawFd> {
        [vec![self.events.as_raw_fd()], self.net.descriptors()].concat()
    }

    fn arm(&mut self) -> Option<Nanos> {
        let now = crate::now();
        self.sleeps += 1;
        self.flush(Flush::All);
        self.settle();
        let nap = self.close_rings(now, false);
        self.sweep(now);
        for port in self.ports.iter_mut().filter(|port| !port.owners.is_empty()) {
            if let Err(error) = port.queues.arm() {
                port.failure.get_or_insert(format!("asking for an event: {error}"));
                self.has_news = true;
            }
        }
        self.reap();
        // Whatever ends the sleep may be on the network lanes.
        self.next_chores = 0;
        let report_at = |peer: &Rank| match self.peers[peer.index()].stage() {
            Some(Stage::Failed(_, report_at)) => Some(report_at.saturating_sub(now)),
            _ => None,
        };
        let report = self.unsettled.iter().filter_map(report_at).min();
        let has_work = self.has_packets() | std::mem::take(&mut self.has_news)
            || !self.troubled.is_empty()
            || !self.lost.is_empty()
            || !self.returned.is_empty();
        let watch = now < self.watchful_until
            || self.ports.iter().any(|port| port.down_since.is_some() && !port.owners.is_empty());
        [has_work.then_some(0), nap, report, watch.then_some(SWEEP), self.net.arm()]
            .into_iter()
            .flatten()
            .min()
    }

    fn disarm(&mut self) {
        self.net.disarm();
    }

    fn is_settled(&self) -> bool {
        let is_owed_by = |peer: &Rank| {
            self.peers[peer.index()].connection.as_ref().is_some_and(|it| {
                matches!(it.stage, Stage::Failed(..))
                    || it.outflow.has_frames()
                    || it.rails.iter().flatten().any(Rail::has_frames_out)
            })
        };
        self.wants_settling.set(self.connected.iter().any(is_owed_by));
        !self.wants_settling.get() && self.letters.is_empty() && self.net.is_settled()
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        let mut remains = Remains::default();
        self.net.forget(peer, &mut remains);
        self.sort(remains, sink);
        self.part_from(peer, sink);
    }

    /// A peer that keeps sending is plainly there, and is spared the network lanes' questions.
    fn watch(&mut self, peer: Rank) {
        let connection = self.peers[peer.index()].open();
        if connection.is_some_and(|it| std::mem::take(&mut it.inflow.is_heard)) {
            self.watchful_until = crate::now() + WATCH_TERM;
        } else {
            self.net.watch(peer);
        }
    }

    unsafe fn expose(&mut self, peer: Rank, loan: u32, memory: Lent<'_>) -> Option<Poll<Location>> {
        // SAFETY: the caller's promise.
        unsafe { self.offer(peer, loan, memory) }
    }

    unsafe fn fetch(&mut self, peer: Rank, loan: u32, from: Location, into: Lent<'_>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.start_transfer(peer, loan, from, into, Direction::Read) }
    }

    fn recall(&mut self, loan: u32) {
        self.recall_loan(loan);
    }

    #[inline]
    fn reaches_memory(&self, peer: Rank) -> bool {
        self.peers[peer.index()].route == Route::Rdma
    }

    unsafe fn open_up(&mut self, peer: Rank, id: u64, memory: Lent<'_>) -> Option<Location> {
        // SAFETY: the caller's promise.
        unsafe { self.open_segment(peer, id, memory) }
    }

    fn close_up(&mut self, id: u64) {
        self.openings.remove(&id);
    }

    unsafe fn reach(
        &mut self,
        peer: Rank,
        loan: u32,
        there: Location,
        here: Lent<'_>,
        direction: Direction,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.start_access(peer, loan, there, here, direction) }
    }
}
