//! Finding this host's network, and the way to each peer on it.

mod link;
mod netlink;

pub use link::NetLink;
pub use netlink::{Interface, Netlink, Route};

use crate::udp::{Destination, UdpLink};
use crate::xdp::{self, Queue};
use foldhash::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use unisono_uapi::Rank;
use unisono_uapi::control::{HostAddress, NetCard};
use unisono_uapi::packet::{MAX_DATAGRAM, MIN_DATAGRAM};

const IP_AND_UDP_BYTES: usize = 28;

/// Which of the host's addresses an endpoint offers.
#[derive(Clone, Copy, Debug)]
pub enum Reach<'a> {
    /// Loopback alone, for a job on one host.
    Loopback,
    /// Those of the interface with this name.
    Named(&'a str),
    /// All but loopback.
    Any,
}

/// A UDP port, open before the peers are known.
#[derive(Debug)]
pub struct Port {
    udp: UdpLink,
    netlink: Netlink,
    interfaces: Vec<Interface>,
    may_bypass: bool,
}

impl Port {
    /// Opens a port. `may_bypass` keeps its datagrams small enough for AF_XDP.
    pub fn open(reach: Reach<'_>, may_bypass: bool) -> io::Result<Self> {
        let netlink = Netlink::open()?;
        let all = netlink.interfaces()?;
        let is_offered = |interface: &&Interface| match reach {
            Reach::Loopback => interface.is_loopback,
            Reach::Named(name) => interface.name == name,
            Reach::Any => !interface.is_loopback,
        };
        let interfaces: Vec<_> = all.iter().filter(is_offered).cloned().collect();
        let ip = match (reach, interfaces.first()) {
            (Reach::Any, Some(_)) => Ipv4Addr::UNSPECIFIED,
            (_, Some(interface)) => interface.ip,
            (_, None) => {
                let wanted = match reach {
                    Reach::Loopback => "no loopback interface".into(),
                    Reach::Named(name) => format!("no interface {name:?}"),
                    Reach::Any => "no network interface".into(),
                };
                let names: Vec<_> = all.iter().map(|interface| &interface.name).collect();
                return Err(io::Error::other(format!(
                    "{wanted} is up with an IPv4 address; these are: {names:?}"
                )));
            }
        };
        let interfaces =
            interfaces.into_iter().filter(|it| ip.is_unspecified() || it.ip == ip).collect();
        Ok(Self { udp: UdpLink::bind(ip)?, netlink, interfaces, may_bypass })
    }

    fn limit_on(&self, interface: &Interface) -> usize {
        let most = if self.may_bypass { xdp::DATAGRAM_LIMIT } else { MAX_DATAGRAM };
        interface.mtu.saturating_sub(IP_AND_UDP_BYTES).clamp(MIN_DATAGRAM, most)
    }

    /// The largest datagram that any peer may send here.
    pub fn datagram_limit(&self) -> usize {
        self.interfaces
            .iter()
            .map(|interface| self.limit_on(interface))
            .max()
            .unwrap_or(MIN_DATAGRAM)
    }

    /// What peers need to know.
    pub fn card(&self, sealed: bool, is_for_neighbours: bool) -> io::Result<NetCard> {
        let address = |it: &Interface| HostAddress {
            ip: it.ip.into(),
            datagram_limit: self.limit_on(it) as u16,
        };
        Ok(NetCard {
            addresses: self.interfaces.iter().map(address).collect(),
            port: self.udp.port()?,
            sealed,
            is_for_neighbours,
        })
    }

    /// Picks the address for each peer, given with whether it is on this host. Returns the
    /// interface that leads to the most peers on other hosts.
    pub fn find_peers<'a>(
        &mut self,
        peers: impl Iterator<Item = (Rank, &'a NetCard, bool)>,
    ) -> io::Result<Option<Interface>> {
        let mut routes = HashMap::default();
        let mut peers_behind = vec![0; self.interfaces.len()];
        for (peer, card, is_on_this_host) in peers {
            let candidates = card.addresses.iter().filter_map(|address| {
                let IpAddr::V4(ip) = address.ip else { return None };
                let route = (*routes.entry(ip).or_insert_with(|| self.netlink.route(ip)))?;
                // Two hosts may both have an address, such as that of a container bridge.
                (route.is_local == is_on_this_host).then_some((ip, address.datagram_limit, route))
            });
            let Some((ip, limit, route)) =
                candidates.min_by_key(|(.., route)| route.gateway.is_some())
            else {
                let ips: Vec<_> = card.addresses.iter().map(|address| address.ip).collect();
                return Err(io::Error::other(format!(
                    "no route leads to rank {peer}, which has {ips:?}"
                )));
            };
            let ours = self.interfaces.iter().position(|it| it.index == route.interface);
            let our_limit =
                ours.map_or(self.datagram_limit(), |i| self.limit_on(&self.interfaces[i]));
            let datagram_limit = usize::from(limit).clamp(MIN_DATAGRAM, our_limit);
            self.udp.add_peer(
                peer,
                Destination { address: SocketAddrV4::new(ip, card.port), datagram_limit },
            );
            if let Some(ours) = ours.filter(|_| !is_on_this_host) {
                peers_behind[ours] += 1;
            }
        }
        let busiest =
            self.interfaces.iter().zip(peers_behind).rev().max_by_key(|(_, peers)| *peers);
        Ok(busiest.filter(|(_, peers)| *peers > 0).map(|(interface, _)| interface.clone()))
    }

    /// Takes this port's packets from `interface` past the kernel, in a job of `ranks`.
    pub fn open_queue(&self, interface: &Interface, ranks: usize) -> io::Result<Queue> {
        Queue::open(interface, self.udp.port()?, ranks)
    }

    /// The finished link.
    pub fn into_link(self, queue: Option<Queue>) -> NetLink {
        NetLink::new(self.udp, queue)
    }
}
