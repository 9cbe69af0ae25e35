//! All of an endpoint's transports as one, chosen for each peer without a virtual call.

use crate::net::NetLink;
use crate::reliable::Reliable;
use crate::shm::{Segment, Shm};
use crate::{Flush, Nanos, Refusal, Sink, Transport};
use std::io;
use std::os::fd::RawFd;
use unisono_uapi::Rank;

/// Shared memory for the peers on this host, and the network for the rest.
#[derive(Debug)]
pub struct Lanes {
    shm: Shm,
    net: Option<Box<Reliable<NetLink>>>,
    /// For each rank, whether the network leads there. Empty without a network.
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
    /// Lanes with `net` for the ranks that its flags mark, and `shm` for the rest.
    pub fn new(shm: Shm, net: Option<(Reliable<NetLink>, Vec<bool>)>) -> Self {
        let (net, is_remote) = net.unzip();
        Self {
            shm,
            net: net.map(Box::new),
            is_remote: is_remote.unwrap_or_default(),
            is_nets_turn: false,
        }
    }

    /// The network lane, if the endpoint has one.
    pub fn net(&self) -> Option<&Reliable<NetLink>> {
        self.net.as_deref()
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
    fn flush(&mut self, how: Flush) {
        if let Some(net) = &mut self.net {
            net.flush(how);
        }
    }

    #[inline(always)]
    fn is_holding(&self) -> bool {
        self.net().is_some_and(Reliable::is_holding)
    }

    #[inline(always)]
    fn wants_poll(&self) -> bool {
        self.net().is_some_and(Reliable::wants_poll)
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
        [self.shm.descriptors(), self.net().map(Reliable::descriptors).unwrap_or_default()].concat()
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
        self.net().is_none_or(Reliable::is_settled)
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        on_lane!(self, peer, [&mut] lane => lane.forget(peer, sink));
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
