//! All of an endpoint's transports as one, chosen for each peer without a virtual call.

use crate::net::Net;
use crate::seal::Party;
use crate::shm::{Segment, Shm};
use crate::verbs::Verbs;
use crate::{Direction, Flush, Lent, Nanos, Refusal, Sink, Transport};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::task::Poll;
use unisono_uapi::Rank;
use unisono_uapi::control::Card;
use unisono_uapi::frame::Location;
use unisono_uapi::net::LaneReport;

/// What leads to the peers that shared memory does not.
#[derive(Debug)]
pub enum Far {
    /// Nothing.
    None,
    /// Datagrams and TCP.
    Net(Box<Net>),
    /// RDMA, with those beneath it.
    Verbs(Box<Verbs>),
}

/// Shared memory for the peers on this host, and the network for the rest.
#[derive(Debug)]
pub struct Lanes {
    shm: Shm,
    far: Far,
    /// For each rank, whether the network leads there.
    is_remote: Vec<bool>,
    /// Whether the next poll starts with the network, so that neither lane starves the other.
    is_fars_turn: bool,
}

/// Evaluates `$call` with `$lane` bound to the far transport, if there is one and `$condition`
/// holds, and else `$otherwise`.
macro_rules! on_far {
    ([$($far:tt)*] $lane:ident $(if $condition:expr)? => $call:expr, else $otherwise:expr) => {
        match $($far)* {
            Far::Net($lane) $(if $condition)? => $call,
            Far::Verbs($lane) $(if $condition)? => $call,
            _ => $otherwise,
        }
    };
}

/// Evaluates `$call` with `$lane` bound to `$peer`'s transport.
macro_rules! on_lane {
    ($self:ident, $peer:expr, [$($borrow:tt)*] $lane:ident => $call:expr) => {
        on_far!([$($borrow)* $self.far] $lane if $self.is_remote[$peer.index()] => $call, else {
            let $lane = $($borrow)* $self.shm;
            $call
        })
    };
}

impl Lanes {
    /// The lanes of a job of `ranks`. A send to a peer is refused until it is [met](Self::meet).
    pub fn new(shm: Shm, far: Far, ranks: usize) -> Self {
        Self { shm, far, is_remote: vec![false; ranks], is_fars_turn: false }
    }

    /// Takes on another rank, or says why it is out of reach. An earlier one of its number must
    /// be forgotten, and the same incarnation must never be met twice: its nonces would repeat.
    pub fn meet(&mut self, rank: Rank, card: &Card, is_on_this_host: bool) -> Result<(), String> {
        let theirs = card.net.as_ref().filter(|it| !is_on_this_host || it.is_for_neighbours);
        let has_ours = self.net().is_some_and(|it| !is_on_this_host || it.is_for_neighbours());
        self.is_remote[rank.index()] = has_ours && theirs.is_some();
        let party = Party { rank, incarnation: card.incarnation };
        let mismatch = || Err("it differs from this rank in the driver setting".into());
        match theirs {
            Some(theirs) => {
                on_far!([&mut self.far] far if has_ours => far.meet(party, theirs, is_on_this_host), else mismatch())
            }
            None if is_on_this_host && !has_ours => {
                self.shm.meet(rank, card.incarnation);
                self.shm.prepare_ring(rank);
                Ok(())
            }
            None => mismatch(),
        }
    }

    /// Takes on a peer as `meet` has the datagram and TCP lanes do: one behind a gateway, or where a
    /// module in a daemon is at either end. It shares no memory, and has no RDMA.
    pub fn meet_by_network(
        &mut self,
        rank: Rank,
        meet: impl FnOnce(&mut Net) -> Result<(), String>,
    ) -> Result<(), String> {
        meet(self.net_mut().ok_or("this rank has no network lane")?)?;
        self.is_remote[rank.index()] = true;
        Ok(())
    }

    /// Lets a rank past the last be met.
    pub fn make_room_for(&mut self, rank: Rank) {
        let ranks = rank.index() + 1;
        if ranks > self.is_remote.len() {
            self.is_remote.resize(ranks, false);
            self.shm.grow(ranks);
            on_far!([&mut self.far] far => far.grow(ranks), else ());
        }
    }

    /// The datagram and TCP lanes, if the endpoint has them.
    pub fn net(&self) -> Option<&Net> {
        match &self.far {
            Far::None => None,
            Far::Net(net) => Some(net),
            Far::Verbs(verbs) => Some(verbs.net()),
        }
    }

    /// Those lanes, to be changed.
    pub fn net_mut(&mut self) -> Option<&mut Net> {
        match &mut self.far {
            Far::None => None,
            Far::Net(net) => Some(net),
            Far::Verbs(verbs) => Some(verbs.net_mut()),
        }
    }

    /// The RDMA transport, if the endpoint has it.
    pub fn verbs(&self) -> Option<&Verbs> {
        if let Far::Verbs(verbs) = &self.far { Some(verbs) } else { None }
    }

    /// Something that the user should be told, once.
    pub fn take_notice(&mut self) -> Option<String> {
        if let Far::Verbs(verbs) = &mut self.far { verbs.take_notice() } else { None }
    }

    /// The state of the network lanes to `peer`, unless shared memory leads there.
    pub fn report(&self, peer: Rank) -> Option<LaneReport> {
        on_far!([&self.far] far if self.is_remote[peer.index()] => Some(far.report(peer)), else None)
    }
}

impl Transport for Lanes {
    #[inline(always)]
    fn frame_limit(&self, peer: Rank) -> usize {
        on_lane!(self, peer, [&] lane => lane.frame_limit(peer))
    }

    #[inline(always)]
    fn best_frame(&self, peer: Rank, len: usize) -> usize {
        on_lane!(self, peer, [&] lane => lane.best_frame(peer, len))
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        on_lane!(self, peer, [&mut] lane => lane.send(peer, len, fill))
    }

    #[inline(always)]
    fn send_with_tail(
        &mut self,
        peer: Rank,
        head: usize,
        fill: impl FnOnce(&mut [u8]),
        tail: &[u8],
    ) -> Result<(), Refusal> {
        on_lane!(self, peer, [&mut] lane => lane.send_with_tail(peer, head, fill, tail))
    }

    #[inline(always)]
    fn flush(&mut self, how: Flush) {
        on_far!([&mut self.far] far => far.flush(how), else ());
    }

    #[inline(always)]
    fn is_holding(&self) -> bool {
        on_far!([&self.far] far => far.is_holding(), else false)
    }

    #[inline(always)]
    fn wants_poll(&self) -> bool {
        on_far!([&self.far] far => far.wants_poll(), else false)
    }

    #[inline(always)]
    fn poll(&mut self, from: Option<Rank>, sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        let shm = &mut self.shm;
        on_far!([&mut self.far] far => {
            self.is_fars_turn ^= true;
            match from {
                Some(peer) if self.is_remote[peer.index()] => far.poll(from, sink),
                Some(_) => shm.poll(from, sink),
                None if self.is_fars_turn => far.poll(None, sink).or_else(|| shm.poll(None, sink)),
                None => shm.poll(None, sink).or_else(|| far.poll(None, sink)),
            }
        }, else shm.poll(from, sink))
    }

    fn attend(&mut self, sink: &mut impl Sink) {
        self.shm.attend(sink);
        on_far!([&mut self.far] far => far.attend(sink), else ());
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let far = on_far!([&self.far] far => far.descriptors(), else Vec::new());
        [self.shm.descriptors(), far].concat()
    }

    fn arm(&mut self) -> Option<Nanos> {
        let near = self.shm.arm();
        near.into_iter().chain(on_far!([&mut self.far] far => far.arm(), else None)).min()
    }

    fn disarm(&mut self) {
        self.shm.disarm();
        on_far!([&mut self.far] far => far.disarm(), else ());
    }

    fn is_settled(&self) -> bool {
        on_far!([&self.far] far => far.is_settled(), else true)
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        on_lane!(self, peer, [&mut] lane => lane.forget(peer, sink));
    }

    fn watch(&mut self, peer: Rank) {
        on_lane!(self, peer, [&mut] lane => lane.watch(peer));
    }

    #[inline]
    fn shares_memory(&self, peer: Rank) -> bool {
        on_lane!(self, peer, [&] lane => lane.shares_memory(peer))
    }

    #[inline]
    fn share(&mut self, peer: Rank, segment: &Segment) -> Result<(), Refusal> {
        on_lane!(self, peer, [&mut] lane => lane.share(peer, segment))
    }

    fn pass(
        &mut self,
        peer: Rank,
        id: u64,
        file: BorrowedFd<'_>,
        len: usize,
    ) -> Result<(), Refusal> {
        on_lane!(self, peer, [&mut] lane => lane.pass(peer, id, file, len))
    }

    fn read(&mut self, peer: Rank, address: u64, into: &mut [u8]) -> io::Result<()> {
        on_lane!(self, peer, [&mut] lane => lane.read(peer, address, into))
    }

    fn stands_by(&self, peer: Rank) -> bool {
        on_lane!(self, peer, [&] lane => lane.stands_by(peer))
    }

    unsafe fn expose(&mut self, peer: Rank, loan: u32, memory: Lent<'_>) -> Option<Poll<Location>> {
        // SAFETY: the caller's promise.
        unsafe { on_lane!(self, peer, [&mut] lane => lane.expose(peer, loan, memory)) }
    }

    unsafe fn fetch(&mut self, peer: Rank, loan: u32, from: Location, into: Lent<'_>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { on_lane!(self, peer, [&mut] lane => lane.fetch(peer, loan, from, into)) }
    }

    fn recall(&mut self, loan: u32) {
        on_far!([&mut self.far] far => far.recall(loan), else ());
    }

    #[inline]
    fn reaches_memory(&self, peer: Rank) -> bool {
        on_lane!(self, peer, [&] lane => lane.reaches_memory(peer))
    }

    unsafe fn open_up(&mut self, peer: Rank, id: u64, memory: Lent<'_>) -> Option<Location> {
        // SAFETY: the caller's promise.
        unsafe { on_lane!(self, peer, [&mut] lane => lane.open_up(peer, id, memory)) }
    }

    fn close_up(&mut self, id: u64) {
        on_far!([&mut self.far] far => far.close_up(id), else ());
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
        unsafe {
            on_lane!(self, peer, [&mut] lane => lane.reach(peer, loan, there, here, direction))
        }
    }
}
