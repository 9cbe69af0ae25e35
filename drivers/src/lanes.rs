//! All of an endpoint's transports as one, chosen for each peer without a virtual call.

use crate::net::Net;
use crate::seal::Party;
use crate::shm::{Segment, Shm};
use crate::{Flush, Nanos, Refusal, Sink, Transport};
use std::io;
use std::os::fd::RawFd;
use unisono_uapi::Rank;
use unisono_uapi::control::Card;
use unisono_uapi::net::LaneReport;

/// Shared memory for the peers on this host, and the network for the rest.
#[derive(Debug)]
pub struct Lanes {
    shm: Shm,
    net: Option<Box<Net>>,
    /// For each rank, whether the network leads there.
    is_remote: Vec<bool>,
    /// Whether the next poll starts with the network, so that neither lane starves the other.
    is_nets_turn: bool,
}

/// Evaluates `$call` with `$lane` bound to `$peer`'s transport.
macro_rules! on_lane {
    ($self:ident, $peer:expr, [$($borrow:tt)*] $lane:ident => $call:expr) => {
        match $($borrow)* $self.net {
            Some($lane) if $self.is_remote[$peer.index()] => $call,
            _ => {
                let $lane = $($borrow)* $self.shm;
                $call
            }
        }
    };
}

impl Lanes {
    /// The lanes of a job of `ranks`. A send to a peer is refused until it is [met](Self::meet).
    pub fn new(shm: Shm, net: Option<Net>, ranks: usize) -> Self {
        Self { shm, net: net.map(Box::new), is_remote: vec![false; ranks], is_nets_turn: false }
    }

    /// Takes on another rank, or says why it is out of reach. An earlier one of its number must
    /// be forgotten, and the same incarnation must never be met twice: its nonces would repeat.
    pub fn meet(&mut self, rank: Rank, card: &Card, is_on_this_host: bool) -> Result<(), String> {
        let theirs = card.net.as_ref().filter(|it| !is_on_this_host || it.is_for_neighbours);
        let ours = self.net.as_mut().filter(|it| !is_on_this_host || it.is_for_neighbours());
        self.is_remote[rank.index()] = ours.is_some() && theirs.is_some();
        match (ours, theirs) {
            (Some(net), Some(theirs)) => {
                net.meet(Party { rank, incarnation: card.incarnation }, theirs, is_on_this_host)
            }
            (None, None) if is_on_this_host => {
                self.shm.meet(rank, card.incarnation);
                Ok(())
            }
            _ => Err("it differs from this rank in the driver setting".into()),
        }
    }

    /// The network lanes, if the endpoint has them.
    #[inline(always)]
    pub fn net(&self) -> Option<&Net> {
        self.net.as_deref()
    }

    /// The network lanes, to be changed.
    pub fn net_mut(&mut self) -> Option<&mut Net> {
        self.net.as_deref_mut()
    }

    /// The state of the network lanes to `peer`, unless shared memory leads there.
    pub fn report(&self, peer: Rank) -> Option<LaneReport> {
        self.net().filter(|_| self.is_remote[peer.index()]).map(|net| net.report(peer))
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
        if let Some(net) = &mut self.net {
            net.flush(how);
        }
    }

    #[inline(always)]
    fn is_holding(&self) -> bool {
        self.net().is_some_and(Net::is_holding)
    }

    #[inline(always)]
    fn wants_poll(&self) -> bool {
        self.net().is_some_and(Net::wants_poll)
    }

    #[inline(always)]
    fn poll(&mut self, from: Option<Rank>, sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        let Some(net) = &mut self.net else { return self.shm.poll(from, sink) };
        self.is_nets_turn ^= true;
        match from {
            Some(peer) if self.is_remote[peer.index()] => net.poll(from, sink),
            Some(_) => self.shm.poll(from, sink),
            None if self.is_nets_turn => net.poll(None, sink).or_else(|| self.shm.poll(None, sink)),
            None => self.shm.poll(None, sink).or_else(|| net.poll(None, sink)),
        }
    }

    fn attend(&mut self, sink: &mut impl Sink) {
        self.shm.attend(sink);
        if let Some(net) = &mut self.net {
            net.attend(sink);
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        [self.shm.descriptors(), self.net().map(Net::descriptors).unwrap_or_default()].concat()
    }

    fn arm(&mut self) -> Option<Nanos> {
        [self.shm.arm(), self.net.as_mut().and_then(|net| net.arm())].into_iter().flatten().min()
    }

    fn disarm(&mut self) {
        self.shm.disarm();
        if let Some(net) = &mut self.net {
            net.disarm();
        }
    }

    fn is_settled(&self) -> bool {
        self.net().is_none_or(Net::is_settled)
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

    fn read(&mut self, peer: Rank, address: u64, into: &mut [u8]) -> io::Result<()> {
        on_lane!(self, peer, [&mut] lane => lane.read(peer, address, into))
    }

    fn stands_by(&self, peer: Rank) -> bool {
        on_lane!(self, peer, [&] lane => lane.stands_by(peer))
    }
}
