//! A rank's port: open before its peers are known, and the way to each once they are.

use super::netlink::{Interface, Netlink, Route};
use crate::{Doing, xdp};
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use unisono_uapi::net::{HostAddress, NetCard};
use unisono_uapi::packet::{MAX_DATAGRAM, MIN_DATAGRAM};

/// Every IPv6 path carries this much, and no router fragments more.
const IPV6_LEAST_MTU: usize = 1280;
/// Addresses offered, and ways kept to one peer.
const MOST_ADDRESSES: usize = 16;
const MOST_WAYS: usize = 8;
/// Tries at a port that is free for both UDP and TCP, where the kernel picks.
const PORT_TRIES: usize = 64;

/// Which of the host's addresses an endpoint offers.
#[derive(Clone, Copy, Debug)]
pub enum Reach<'a> {
    /// Loopback alone, for a job on one host.
    Loopback,
    /// Those of the interfaces with these names, the preferred one first.
    Named(&'a [String]),
    /// All but loopback, and those with these names.
    AllBut(&'a [String]),
}

/// Where the network lanes use io_uring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// Where it is faster: on the sockets that a rank watches beside its quickest lane.
    #[default]
    Auto,
    /// Also for the UDP socket where that is the quickest lane.
    Uring,
    /// Nowhere.
    Sockets,
}

/// What a port is opened for.
#[derive(Clone, Debug)]
pub struct Options<'a> {
    /// The addresses to offer.
    pub reach: Reach<'a>,
    /// The ports to choose from, or `None` for any.
    pub ports: Option<RangeInclusive<u16>>,
    /// Whether frames may travel in datagrams.
    pub has_datagrams: bool,
    /// Whether frames may travel on TCP.
    pub has_streams: bool,
    /// Whether the port may get an AF_XDP queue.
    pub may_bypass: bool,
    /// Whether it serves the ranks of this host too.
    pub is_for_neighbours: bool,
    /// Whether what it carries is sealed.
    pub is_sealed: bool,
    /// Where to use io_uring.
    pub io: Io,
}

/// One address of a peer's, and the route there.
#[derive(Clone, Copy, Debug)]
pub struct Way {
    /// The peer's address and port.
    pub address: SocketAddr,
    /// The index of the interface that leads there.
    pub interface: u32,
    /// The largest datagram that both ends take.
    pub datagram_limit: usize,
}

/// This host's side of the network, which finds the ways to peers.
#[derive(Debug)]
pub struct Map {
    netlink: Netlink,
    interfaces: Vec<Interface>,
    /// The routes looked up so far, as a host's ranks share its addresses.
    routes: HashMap<IpAddr, Option<Route>>,
    may_bypass: bool,
}

/// A port, held for both UDP and TCP.
#[derive(Debug)]
pub struct Port {
    pub(crate) map: Map,
    pub(crate) udp: OwnedFd,
    pub(crate) listener: OwnedFd,
    pub(crate) card: NetCard,
    pub(crate) io: Io,
}

fn bind(kind: SocketType, address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // An earlier job's connections linger in TIME_WAIT.
    sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
    net::bind(&socket, &address).map(|()| socket)
}

fn bind_both(ip: IpAddr, port: u16) -> rustix::io::Result<(OwnedFd, OwnedFd, u16)> {
    let udp = bind(SocketType::DGRAM, (ip, port).into())?;
    let address = SocketAddr::try_from(net::getsockname(&udp)?)?;
    let listener = bind(SocketType::STREAM, address)?;
    crate::tcp::listen(&listener)?;
    Ok((udp, listener, address.port()))
}

fn offered(all: Vec<Interface>, reach: Reach<'_>) -> io::Result<Vec<Interface>> {
    let (mut chosen, wanted): (Vec<Interface>, _) = match reach {
        Reach::Named(names) => (
            names
                .iter()
                .filter_map(|name| all.iter().find(|it| it.name == *name))
                .cloned()
                .collect(),
            format!("no interface {:?}", names.join(",")),
        ),
        Reach::Loopback => (
            all.iter().filter(|it| it.is_loopback).cloned().collect(),
            "no loopback interface".into(),
        ),
        Reach::AllBut(names) => (
            all.iter().filter(|it| !it.is_loopback && !names.contains(&it.name)).cloned().collect(),
            "no network interface".into(),
        ),
    };
    match (reach, &mut chosen[..]) {
        (_, []) => {
            let names: Vec<_> = all.iter().map(|interface| &interface.name).collect();
            return Err(io::Error::other(format!(
                "{wanted} is up with an address; these are: {names:?}"
            )));
        }
        (Reach::Loopback, [loopback, ..]) => loopback.ips.truncate(1),
        (Reach::AllBut(_), [_, _, ..]) => {
            chosen.sort_by_cached_key(|it| std::cmp::Reverse(it.speed()))
        }
        _ => {}
    }
    Ok(chosen)
}

impl Port {
    /// Opens a port.
    pub fn open(options: &Options<'_>) -> io::Result<Self> {
        let netlink = Netlink::open()?;
        let interfaces = offered(netlink.interfaces()?, options.reach)?;
        let map =
            Map { netlink, interfaces, routes: HashMap::default(), may_bypass: options.may_bypass };
        let addresses: Vec<_> = map.addresses().take(MOST_ADDRESSES).collect();
        let ip = match (options.reach, &addresses[..]) {
            (Reach::Loopback, [only, ..]) => only.ip,
            _ if addresses.iter().all(|it| it.ip.is_ipv4()) => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        let ports: Vec<u16> = options.ports.clone().map_or(vec![0; PORT_TRIES], Iterator::collect);
        let mut tries = ports.iter().map(|&port| bind_both(ip, port));
        let Some(bound) = tries.find(|result| !matches!(result, Err(Errno::ADDRINUSE))) else {
            let range = options.ports.clone().unwrap_or(1024..=u16::MAX);
            return Err(io::Error::other(format!(
                "no port from {} to {} is free for both UDP and TCP: each rank of a host needs one",
                range.start(),
                range.end()
            )));
        };
        let (udp, listener, port) = bound.doing("opening a port")?;
        let card = NetCard {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            addresses,
            port,
            sealed: options.is_sealed,
            has_datagrams: options.has_datagrams,
            has_streams: options.has_streams,
            may_bypass: options.may_bypass,
            is_for_neighbours: options.is_for_neighbours,
            rdma_ports: Vec::new(),
        };
        Ok(Self { map, udp, listener, card, io: options.io })
    }

    /// What peers need to know.
    pub fn card(&self) -> &NetCard {
        &self.card
    }
}

impl Map {
    fn limit(&self, mtu: usize, ip: IpAddr) -> usize {
        let most = if self.may_bypass { xdp::DATAGRAM_LIMIT } else { MAX_DATAGRAM };
        let headers = if ip.is_ipv4() { 28 } else { 48 };
        mtu.saturating_sub(headers).clamp(MIN_DATAGRAM, most)
    }

    fn addresses(&self) -> impl Iterator<Item = HostAddress> {
        self.interfaces.iter().flat_map(|it| {
            it.ips
                .iter()
                .map(|&ip| HostAddress { ip, datagram_limit: self.limit(it.mtu, ip) as u16 })
        })
    }

    /// The largest datagram that any peer may send here.
    pub fn datagram_limit(&self) -> usize {
        self.addresses().map(|it| it.datagram_limit.into()).max().unwrap_or(MIN_DATAGRAM)
    }

    /// The name of an offered interface.
    pub fn name_of(&self, index: u32) -> Option<&str> {
        self.interfaces.iter().find(|it| it.index == index).map(|it| it.name.as_str())
    }

    /// The ways to the owner of `card`, the likeliest first. Which of them lead there is learnt by
    /// trying.
    pub fn ways(&mut self, card: &NetCard, is_on_this_host: bool) -> Result<Vec<Way>, String> {
        let has_ipv6 = self.addresses().any(|it| it.ip.is_ipv6());
        let mut ways = Vec::new();
        for &HostAddress { ip, datagram_limit } in card.addresses.iter().take(MOST_ADDRESSES) {
            let route = self.routes.entry(ip).or_default();
            *route = route.or_else(|| self.netlink.route(ip));
            // Two hosts may both have an address, such as that of a container bridge.
            let is_usable =
                |it: &Route| it.is_local == is_on_this_host && (ip.is_ipv4() || has_ipv6);
            let Some(route) = route.filter(is_usable) else { continue };
            let ours = self.interfaces.iter().position(|it| it.index == route.interface);
            let our_limit = match ours {
                _ if ip.is_ipv6() && route.gateway.is_some() => self.limit(IPV6_LEAST_MTU, ip),
                Some(ours) => self.limit(self.interfaces[ours].mtu, ip),
                None => self.datagram_limit(),
            };
            let way = Way {
                address: (ip, card.port).into(),
                interface: route.interface,
                datagram_limit: usize::from(datagram_limit).clamp(MIN_DATAGRAM, our_limit),
            };
            ways.push(((ours.is_none(), route.gateway.is_some(), ours), way));
        }
        ways.sort_by_key(|(order, _)| *order);
        let Some(&((is_best_elsewhere, ..), _)) = ways.first() else {
            let ips: Vec<_> = card.addresses.iter().map(|address| address.ip).collect();
            return Err(format!("no route leads to its host {}, which has {ips:?}", card.host));
        };
        // An interface that is not offered serves only where nothing else does.
        ways.retain(|((is_elsewhere, ..), _)| *is_elsewhere == is_best_elsewhere);
        Ok(ways
            .into_iter()
            .map(|(_, way)| way)
            .take(if is_on_this_host { 1 } else { MOST_WAYS })
            .collect())
    }
}
