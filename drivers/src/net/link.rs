//! An endpoint's link to other hosts: a UDP socket, with an AF_XDP queue in front where it has one.

use super::detour::{Detour, Passport};
use super::port::{Io, Map, Port, Way};
use crate::tcp::conduit::Conduits;
use crate::udp::Udp;
use crate::unix::Slot;
use crate::xdp::{Grant, Queue};
use crate::{Link, Nanos};
use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use unisono_uapi::Rank;
use unisono_uapi::net::{NetCard, QueueTerms};
use unisono_uapi::packet::MIN_DATAGRAM;

/// Timeouts in a row after which datagrams go by every way.
const SEARCH_AFTER_TIMEOUTS: u32 = 2;
/// And after which the neighbour is looked up again, and TCP tried as a tunnel.
const DESPAIR_AFTER_TIMEOUTS: u32 = 8;
/// How long a tunnel is used before UDP gets another try.
const TUNNEL_TERM: Nanos = 10_000_000_000;
/// Datagrams that wait to enter or leave the tunnel.
const MOST_TUNNELLED: usize = 1024;

/// How a peer's datagrams go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Choice {
    /// By the way with this index.
    Sure(u8),
    /// By every way, until the peer is heard on one: the quickest that works.
    #[default]
    Searching,
    /// As `Searching`, and through TCP.
    Despairing,
    /// Through TCP, until this time.
    Tunnel(Nanos),
    /// Through the conduit to the gateway of the way with this index.
    Conduit(u8),
}

#[derive(Debug, Default)]
struct Path {
    ways: Box<[Way]>,
    choice: Choice,
    datagram_limit: usize,
    takes_batches: bool,
    may_tunnel: bool,
    /// For each way, the conduit that takes its datagrams, if this side may not send them by UDP.
    conduits: Box<[u32]>,
}

impl Path {
    fn sure_of(&self, way: usize) -> Choice {
        if self.conduits.is_empty() { Choice::Sure(way as u8) } else { Choice::Conduit(way as u8) }
    }

    fn index(&self) -> Option<usize> {
        let (Choice::Sure(index) | Choice::Conduit(index)) = self.choice else { return None };
        Some(index.into())
    }
}

/// The link. A datagram that misses the queue reaches the socket: slower, but not lost.
#[derive(Debug)]
pub struct NetLink {
    udp: Udp,
    queue: Option<Queue>,
    queue_descriptor: Slot,
    /// Present if this side has only TCP, and may have to reach gateways.
    conduits: Option<Box<(Conduits, Passport)>>,
    /// The gateway at the end of each conduit.
    conduit_ends: foldhash::HashMap<u32, IpAddr>,
    paths: Vec<Path>,
    map: Map,
    io: Io,
    has_streams: bool,
    /// Where the last datagram came from, unless through the tunnel.
    source: Option<IpAddr>,
    bypassed: u64,
    pub(super) to_tunnel: Vec<(Rank, Vec<u8>)>,
    from_tunnel: VecDeque<Vec<u8>>,
}

impl NetLink {
    /// The link of a port in a job of `ranks`, and the port's TCP listener.
    pub fn new(port: Port, ranks: usize) -> io::Result<(Self, OwnedFd)> {
        let mut udp = Udp::new(port.udp, !port.card.may_bypass)?;
        if port.io == Io::Uring {
            udp.set_quickest(false);
            udp.use_ring();
        }
        let link = Self {
            udp,
            queue: None,
            queue_descriptor: Slot::new()?,
            conduits: None,
            conduit_ends: Default::default(),
            paths: (0..ranks).map(|_| Path::default()).collect(),
            map: port.map,
            io: port.io,
            has_streams: port.card.has_streams,
            source: None,
            bypassed: 0,
            to_tunnel: Vec::new(),
            from_tunnel: VecDeque::new(),
        };
        Ok((link, port.listener))
    }

    /// Finds the ways to `peer`, or says why there is none.
    pub fn meet(
        &mut self,
        peer: Rank,
        card: &NetCard,
        is_on_this_host: bool,
    ) -> Result<&[Way], String> {
        let ways = self.map.ways(card, is_on_this_host)?;
        let path = Path {
            choice: if ways.len() == 1 { Choice::Sure(0) } else { Choice::Searching },
            datagram_limit: ways.iter().map(|way| way.datagram_limit).min().unwrap_or(MIN_DATAGRAM),
            takes_batches: !card.may_bypass,
            may_tunnel: self.has_streams && card.has_streams,
            ways: ways.into(),
            conduits: Box::default(),
        };
        Ok(self.take_path(peer, path))
    }

    fn take_path(&mut self, peer: Rank, path: Path) -> &[Way] {
        self.queue.iter_mut().for_each(|queue| queue.doubt(peer));
        self.paths[peer.index()] = path;
        &self.paths[peer.index()].ways
    }

    /// Sends datagrams for gateways over TCP from now on. It adds a descriptor.
    pub(super) fn use_conduits(&mut self, passport: Passport) -> io::Result<()> {
        self.conduits = Some(Box::new((Conduits::new()?, passport)));
        self.udp.set_quickest(false);
        Ok(())
    }

    /// The way to the first gateway of a detour.
    pub(super) fn way_into(&mut self, detour: &Detour) -> Result<Way, String> {
        Ok(self.map.ways(&detour.entrance, false)?[0])
    }

    /// Reaches `peer` by one of `detours`, which is not empty, and the first while that works.
    pub(super) fn meet_beyond(
        &mut self,
        peer: Rank,
        detours: &[(&Detour, Way)],
        has_datagrams: bool,
        may_tunnel: bool,
    ) -> &[Way] {
        let mut numbers = Vec::new();
        if let Some((conduits, passport)) = self.conduits.as_deref_mut().filter(|_| has_datagrams) {
            for (Detour { machine, .. }, way) in detours {
                conduits.call(machine.0, way.address, passport.hello_for(*machine), &passport.pass);
                self.conduit_ends.insert(machine.0, way.address.ip());
                numbers.push(machine.0);
            }
        }
        let limits =
            detours.iter().map(|(detour, way)| detour.datagram_limit.min(way.datagram_limit));
        let mut path = Path {
            choice: Choice::Searching,
            datagram_limit: limits.min().unwrap_or(MIN_DATAGRAM),
            takes_batches: detours.iter().all(|(detour, _)| !detour.entrance.may_bypass),
            may_tunnel,
            ways: detours.iter().map(|(_, way)| *way).collect(),
            conduits: numbers.into(),
        };
        path.choice = path.sure_of(0);
        self.take_path(peer, path)
    }

    pub(super) fn grow(&mut self, ranks: usize) {
        self.paths.resize_with(ranks, Path::default);
        self.queue.iter_mut().for_each(|queue| queue.grow(ranks));
    }

    /// Whether datagrams for `peer` go through a conduit.
    pub(super) fn has_conduit_to(&self, peer: Rank) -> bool {
        !self.paths[peer.index()].conduits.is_empty()
    }

    /// Which of the ways to `peer` is in use, or the likeliest.
    pub(super) fn way_index(&self, peer: Rank) -> usize {
        self.paths[peer.index()].index().unwrap_or(0)
    }

    /// The longest sleep that the conduits allow.
    pub(super) fn patience(&self) -> Option<Nanos> {
        self.conduits.as_ref()?.0.patience()
    }

    /// The largest datagram that any peer may send here.
    pub fn largest_datagram(&self) -> usize {
        self.map.datagram_limit()
    }

    /// The way in use to `peer`, or the likeliest. There is none through a tunnel.
    pub fn way(&self, peer: Rank) -> Option<&Way> {
        let path = &self.paths[peer.index()];
        path.ways.get(self.way_index(peer)).filter(|_| !matches!(path.choice, Choice::Tunnel(_)))
    }

    /// The offered interface that leads to the most peers, which is the one to ask a queue for.
    pub fn wanted_interface(&self) -> Option<&str> {
        let mut peers_behind = std::collections::BTreeMap::<_, usize>::new();
        for way in (0..self.paths.len() as u32).filter_map(|peer| self.way(Rank(peer))) {
            *peers_behind.entry(way.interface).or_default() += 1;
        }
        let named = peers_behind.into_iter().filter_map(|(it, n)| Some((n, self.map.name_of(it)?)));
        named.rev().max_by_key(|(peers, _)| *peers).map(|(_, name)| name)
    }

    /// The UDP socket, which proves to a [`Broker`](crate::xdp::Broker) whose port it is.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }

    /// Sends and receives through a granted queue from now on.
    pub fn adopt_queue(&mut self, grant: Grant) -> io::Result<()> {
        let port = std::net::SocketAddr::try_from(rustix::net::getsockname(&self.udp)?)?.port();
        let queue = Queue::adopt(grant, port, self.paths.len())?;
        self.queue_descriptor.fill(&queue)?;
        self.udp.set_quickest(false);
        self.queue = Some(queue);
        if self.io != Io::Sockets {
            self.udp.use_ring();
        }
        Ok(())
    }

    /// Gives the queue up. What it held is lost, as any datagram may be.
    pub fn drop_queue(&mut self) {
        self.queue = None;
        self.udp.set_quickest(self.io != Io::Uring);
        self.queue_descriptor.clear();
    }

    /// The terms of the queue, if there is one.
    pub fn queue_terms(&self) -> Option<&QueueTerms> {
        self.queue.as_ref().map(Queue::terms)
    }

    /// Whether datagrams for `peer` leave through AF_XDP, once its address is resolved.
    pub fn bypasses_kernel(&self, peer: Rank) -> bool {
        let limit = self.datagram_limit(peer);
        self.queue.as_ref().zip(self.way(peer)).is_some_and(|(queue, way)| queue.serves(way, limit))
    }

    /// The datagrams received through AF_XDP.
    pub fn bypassed(&self) -> u64 {
        self.bypassed
    }

    pub(super) fn take_from_tunnel(&mut self, datagram: Vec<u8>) {
        if self.from_tunnel.len() < MOST_TUNNELLED {
            self.from_tunnel.push_back(datagram);
        }
    }

    #[cold]
    fn send_unsure(&mut self, peer: Rank, datagram: Vec<u8>) {
        let path = &mut self.paths[peer.index()];
        if matches!(path.choice, Choice::Tunnel(until) if until < crate::now()) {
            path.choice = Choice::Despairing;
        }
        let fill = |room: &mut [u8]| room.copy_from_slice(&datagram);
        for (index, way) in path.ways.iter().enumerate() {
            match path.conduits.get(index).zip(self.conduits.as_mut()) {
                _ if matches!(path.choice, Choice::Tunnel(_)) => {}
                Some((&number, conduits)) => conduits.0.send(number, datagram.len(), fill),
                None => self.udp.send(way.address, datagram.len(), false, fill),
            }
        }
        if path.choice != Choice::Searching && self.to_tunnel.len() < MOST_TUNNELLED {
            self.to_tunnel.push((peer, datagram));
        }
    }

    #[cold]
    fn choose_source(&mut self, peer: Rank) {
        let path = &mut self.paths[peer.index()];
        let known = path.ways.iter().position(|way| Some(way.address.ip()) == self.source);
        let choice = match (self.source, known, path.choice) {
            (None, _, Choice::Tunnel(_)) => return,
            (Some(_), None, Choice::Sure(_) | Choice::Conduit(_)) => return,
            (None, ..) => Choice::Tunnel(crate::now() + TUNNEL_TERM),
            (Some(_), known, _) => path.sure_of(known.unwrap_or(0)),
        };
        path.choice = choice;
    }
}

impl Link for NetLink {
    #[inline]
    fn datagram_limit(&self, peer: Rank) -> usize {
        self.paths[peer.index()].datagram_limit.max(MIN_DATAGRAM)
    }

    #[inline]
    fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8])) {
        let path = &self.paths[peer.index()];
        let Choice::Sure(index) = path.choice else {
            if let (Choice::Conduit(index), Some(conduits)) = (path.choice, &mut self.conduits) {
                return conduits.0.send(path.conduits[usize::from(index)], len, fill);
            }
            let mut datagram = vec![0; len];
            fill(&mut datagram);
            return self.send_unsure(peer, datagram);
        };
        let way = &path.ways[usize::from(index)];
        if let Some(queue) = &mut self.queue
            && queue.reaches(peer, way, len)
        {
            queue.send(peer, len, fill);
        } else {
            self.udp.send(way.address, len, path.takes_batches, fill);
        }
    }

    #[inline]
    fn flush(&mut self) {
        if let Some(queue) = &mut self.queue {
            queue.flush();
        }
        self.udp.flush();
        if let Some(conduits) = &mut self.conduits {
            conduits.0.flush();
        }
    }

    #[inline]
    fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        if self.udp.fetch() {
            let (source, datagram) = self.udp.fetched();
            self.source = Some(source);
            return Some(read(datagram));
        }
        if let Some(datagram) = self.from_tunnel.pop_front() {
            self.source = None;
            return Some(read(&datagram));
        }
        if let Some(conduits) = &mut self.conduits {
            let (number, datagram) = conduits.0.recv()?;
            self.source = self.conduit_ends.get(&number).copied();
            return Some(read(datagram));
        }
        self.queue.as_mut()?.recv(|source, datagram| {
            (self.source, self.bypassed) = (Some(source), self.bypassed + 1);
            read(datagram)
        })
    }

    fn attend(&mut self) {
        self.udp.expect();
        self.conduits.iter_mut().for_each(|conduits| conduits.0.attend());
        self.flush();
    }

    fn doubt(&mut self, peer: Rank, timeouts: u32) {
        let path = &mut self.paths[peer.index()];
        if timeouts >= DESPAIR_AFTER_TIMEOUTS {
            // The kernel checks a stale neighbour when a packet passes through it.
            self.queue.iter_mut().for_each(|queue| queue.doubt(peer));
        }
        if timeouts >= DESPAIR_AFTER_TIMEOUTS && path.may_tunnel {
            path.choice = Choice::Despairing;
        } else if timeouts >= SEARCH_AFTER_TIMEOUTS && path.ways.len() > 1 && path.index().is_some()
        {
            path.choice = Choice::Searching;
        }
    }

    #[inline]
    fn trust(&mut self, peer: Rank, is_probe: bool) {
        if is_probe || self.paths[peer.index()].index().is_none() {
            self.choose_source(peer);
        }
    }

    fn arm(&mut self) -> bool {
        self.queue.iter_mut().for_each(Queue::arm);
        !self.udp.has_backlog() && self.from_tunnel.is_empty()
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let [main, favourite] = self.udp.descriptors();
        let queue = self.queue_descriptor.as_fd().as_raw_fd();
        // A side that has conduits has no queue.
        vec![main, favourite, self.conduits.as_ref().map_or(queue, |it| it.0.descriptor())]
    }
}
