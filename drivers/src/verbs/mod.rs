//! The RDMA transport, for InfiniBand and RoCE v2.
//!
//! It stands on the [network lanes](Net). They carry the letters that set up a connection, tell a
//! paused peer from a dead one, and serve the peers that no RDMA port reaches.

mod contact;
mod failure;
mod ibv;
mod inflow;
mod loans;
mod openings;
mod outflow;
mod pairing;
mod pins;
mod port;
mod rail;
mod rings;
mod survey;
#[cfg(test)]
mod tests;
mod transport;

pub use ibv::DEVICES;
pub use port::BUFFER_BYTES;
pub use survey::{Found, Survey};

use crate::net::Net;
use crate::seal::Party;
use crate::{Doing, Loss, Nanos};
use contact::{Connection, Stage};
use foldhash::HashMap;
use pairing::Pair;
use port::Port;
use rail::Rail;
use rustix::event::epoll;
use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use unisono_uapi::Rank;
use unisono_uapi::net::{Driver, LaneReport, NetCard};
use unisono_uapi::verbs::{MOST_PORTS, RdmaCounters, RdmaPort};

/// When busy peers write their short messages into a polled ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RingUse {
    /// Where the device promises to place a write's bytes in order.
    #[default]
    Auto,
    /// Always, on the operator's word that it does.
    On,
    /// Never.
    Off,
}

/// Which ports to use, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Devices, `device:port`s or network interfaces, the preferred one first, or none for all.
    pub ports: Vec<String>,
    /// The partition's key, or `None` for the first in each port's table.
    pub partition: Option<u16>,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// The traffic class, which on RoCE v2 is the IP header's DSCP and ECN byte.
    pub traffic_class: u8,
    /// The largest path MTU, or `None` for what both ports take.
    pub mtu: Option<u16>,
    /// When to use rings.
    pub ring: RingUse,
}

/// Ports that are open, before the peers are known.
#[derive(Debug)]
pub struct Ports {
    ports: Vec<Port>,
    options: Options,
    /// Each port that was fit for use and could not be opened, with the reason.
    pub shortfalls: Vec<String>,
}

impl Ports {
    /// Opens the best few of the usable ports for a job of `ranks`, or says why there is none.
    pub fn open(options: &Options, ranks: usize) -> io::Result<Self> {
        let survey = Survey::take(options)?;
        let lack = survey.lack(options);
        let (mut ports, mut shortfalls) = (Vec::new(), Vec::new());
        for found in survey.ports {
            let name = found.card.name.clone();
            match (ports.len() < MOST_PORTS).then(|| Port::open(found, ranks)) {
                Some(Ok(port)) => ports.push(port),
                Some(Err(error)) => shortfalls.push(format!("{name}: {error}")),
                None => break,
            }
        }
        if ports.is_empty() {
            return Err(io::Error::other(lack.unwrap_or_else(|| shortfalls.swap_remove(0))));
        }
        Ok(Self { ports, options: options.clone(), shortfalls })
    }

    /// What peers need to know.
    pub fn cards(&self) -> Vec<RdmaPort> {
        self.ports.iter().map(|port| port.found.card.clone()).collect()
    }
}

/// The way that frames take to a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Route {
    /// It has not been met, or has been forgotten.
    #[default]
    Absent,
    Rdma,
    Network,
}

#[derive(Debug, Default)]
struct Peer {
    route: Route,
    pairs: Box<[Pair]>,
    connection: Option<Box<Connection>>,
}

impl Peer {
    #[inline(always)]
    fn stage(&self) -> Option<&Stage> {
        self.connection.as_ref().map(|it| &it.stage)
    }

    #[inline(always)]
    fn open(&mut self) -> Option<&mut Connection> {
        self.connection.as_deref_mut().filter(|it| matches!(it.stage, Stage::Open))
    }

    #[inline(always)]
    fn rail(&mut self, index: usize) -> Option<&mut Rail> {
        self.connection.as_mut()?.rails[index].as_mut()
    }
}

/// The transport.
#[derive(Debug)]
pub struct Verbs {
    // The queue pairs are dropped first, so that the device stops before any memory goes.
    peers: Vec<Peer>,
    loans: HashMap<u32, loans::Loan>,
    openings: HashMap<u64, openings::Opening>,
    pins: pins::Pins,
    rings: rings::Rings,
    ports: Vec<Port>,
    /// An epoll set of the ports' descriptors.
    events: OwnedFd,
    net: Net,
    options: Options,
    /// Whether a peer that RDMA does not reach is lost, in place of being left to the network lanes.
    is_required: bool,
    chain: rail::Chain,
    arrivals: VecDeque<inflow::Arrival>,
    current: Option<inflow::Current>,
    /// Loans that have ended, and whether each fetched its payload.
    returned: Vec<(u32, bool)>,
    /// Letters that the network lanes had no room for.
    letters: VecDeque<(Rank, Vec<u8>)>,
    notices: Vec<String>,
    /// The peers with a connection.
    connected: Vec<Rank>,
    /// Those with packets that wait.
    unposted: Vec<Rank>,
    /// Those whose connection is being made, or has failed.
    unsettled: Vec<Rank>,
    /// Those with a failure that has not been looked into.
    troubled: Vec<Rank>,
    /// Peers on the network lanes that have given this rank up.
    lost: Vec<(Rank, Loss)>,
    /// Whether the network lanes carry frames too, and not only letters.
    is_net_used: bool,
    /// Whether every poll is to look at the network lanes, which costs a system call.
    is_net_busy: bool,
    is_nets_turn: bool,
    /// Counts the times that the caller turned from sending to waiting.
    epoch: u64,
    sleeps: u64,
    ring_turns: u32,
    next_chores: Nanos,
    next_sweep: Nanos,
    /// Until this time sleeps are short, so that the caller asks again to have a peer watched.
    watchful_until: Nanos,
    /// Something has happened since the last sleep, which may have made room.
    has_news: bool,
    wants_poll: bool,
    /// The caller waits to learn that its frames have arrived.
    wants_settling: Cell<bool>,
    /// The user has been told that long messages are copied.
    has_copied: bool,
    /// The user has been told that a segment could not be registered.
    has_served_segment: bool,
}

impl Verbs {
    pub(crate) fn grow(&mut self, ranks: usize) {
        self.net.grow(ranks);
        self.rings.grow(ranks);
        self.peers.resize_with(ranks, Peer::default);
    }

    /// The transport on `ports` and `net`, in a job of `ranks` of which none is met yet.
    pub fn new(ports: Ports, net: Net, ranks: usize, is_required: bool) -> io::Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC).doing("making an epoll set")?;
        for (index, port) in (0..).zip(&ports.ports) {
            for descriptor in port.descriptors() {
                epoll::add(
                    &events,
                    descriptor,
                    epoll::EventData::new_u64(index),
                    epoll::EventFlags::IN,
                )?;
            }
        }
        Ok(Self {
            peers: (0..ranks).map(|_| Peer::default()).collect(),
            loans: HashMap::default(),
            openings: HashMap::default(),
            pins: pins::Pins::default(),
            rings: rings::Rings::new(ranks)?,
            ports: ports.ports,
            events,
            net,
            options: ports.options,
            is_required,
            chain: rail::Chain::default(),
            arrivals: VecDeque::with_capacity(64),
            current: None,
            returned: Vec::new(),
            letters: VecDeque::new(),
            notices: Vec::new(),
            connected: Vec::new(),
            unposted: Vec::new(),
            unsettled: Vec::new(),
            troubled: Vec::new(),
            lost: Vec::new(),
            is_net_used: false,
            is_net_busy: false,
            is_nets_turn: false,
            epoch: 1,
            sleeps: 0,
            ring_turns: 0,
            next_chores: 0,
            next_sweep: 0,
            watchful_until: 0,
            has_news: false,
            wants_poll: false,
            wants_settling: Cell::new(false),
            has_copied: false,
            has_served_segment: false,
        })
    }

    /// Takes on a peer, or says why it is out of reach. An earlier one of its rank must be forgotten.
    pub fn meet(
        &mut self,
        peer: Party,
        card: &NetCard,
        is_on_this_host: bool,
    ) -> Result<(), String> {
        let ours: Vec<_> = self.ports.iter().map(|port| port.found.card.clone()).collect();
        let theirs = &card.rdma_ports;
        let pairs = pairing::pair_up(&ours, theirs, self.net.rank() < peer.rank);
        let lack = pairs.is_empty().then(|| match theirs[..] {
            [] => format!("it has opened no RDMA port on {}", card.host),
            _ => {
                format!("no RDMA port of {} is in a subnet and partition with one here", card.host)
            }
        });
        if let Some(why) = lack.as_ref().filter(|_| self.is_required) {
            return Err(why.clone());
        }
        self.net.meet(peer, card, is_on_this_host)?;
        self.peers[peer.rank.index()] =
            Peer { route: Route::Rdma, pairs: pairs.into(), connection: None };
        lack.inspect(|why| self.pass_to_network(peer.rank, why));
        Ok(())
    }

    /// The network lanes beneath.
    pub fn net(&self) -> &Net {
        &self.net
    }

    /// Those, to be changed.
    pub fn net_mut(&mut self) -> &mut Net {
        &mut self.net
    }

    /// What has been asked of the devices.
    pub fn counters(&self) -> RdmaCounters {
        let counters = self.chain.counters;
        RdmaCounters { registrations: counters.registrations + self.pins.registrations, ..counters }
    }

    /// The names of the open ports.
    pub fn port_names(&self) -> impl Iterator<Item = &str> {
        self.ports.iter().map(Port::name)
    }

    /// Something that the user should be told, once.
    pub fn take_notice(&mut self) -> Option<String> {
        self.notices.pop()
    }

    /// The state of the lanes to `peer`.
    pub fn report(&self, peer: Rank) -> LaneReport {
        let state = &self.peers[peer.index()];
        if state.route == Route::Network {
            return self.net.report(peer);
        }
        let rails = state.connection.iter().flat_map(|it| it.rails.iter().flatten());
        let describe = |rail: &Rail| (self.ports[rail.port].name().into(), rail.bytes_read);
        let rails = rails.filter(|rail| rail.is_usable()).map(describe).collect();
        LaneReport { driver: Driver::Verbs, rails, ..LaneReport::default() }
    }
}
