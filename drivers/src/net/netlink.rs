//! Asks the kernel about interfaces, routes and neighbours.

use crate::Doing;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage, LinkXdp};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use std::io;
use std::net::IpAddr;

/// The value of the first attribute of one kind.
macro_rules! attribute {
    ($message:expr, $pattern:pat => $value:expr) => {
        $message.attributes.iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
}

/// An interface that is up and has an address.
#[derive(Clone, Debug)]
pub struct Interface {
    /// Its name.
    pub name: String,
    /// Its index.
    pub index: u32,
    /// Its MTU.
    pub mtu: usize,
    /// Its address, if it is an Ethernet device.
    pub mac: Option<[u8; 6]>,
    /// Whether it is the loopback device.
    pub is_loopback: bool,
    /// Its addresses, but for link-local IPv6 ones, IPv4 first.
    pub ips: Vec<IpAddr>,
    /// The id of its XDP program, if it has one.
    pub xdp_program: Option<u32>,
}

impl Interface {
    /// The first address of a family, which is the one that AF_XDP uses.
    pub fn first_ip(&self, is_ipv4: bool) -> Option<IpAddr> {
        self.ips.iter().copied().find(|ip| ip.is_ipv4() == is_ipv4)
    }

    /// The speed that it declares, in Mbit/s, or 0.
    pub fn speed(&self) -> u32 {
        let number = |file| {
            let text = std::fs::read_to_string(format!("/sys/class/net/{}/{file}", self.name));
            text.ok()?.trim().parse::<u32>().ok()
        };
        // /sys may show another namespace's interfaces.
        number("speed").filter(|_| number("ifindex") == Some(self.index)).unwrap_or(0)
    }
}

/// The kernel's way to an address.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The outgoing interface's index.
    pub interface: u32,
    /// The first router, unless the address is on the link.
    pub gateway: Option<IpAddr>,
    /// The address that packets there come from.
    pub source: Option<IpAddr>,
    /// Whether the address is this host's own.
    pub is_local: bool,
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

fn family_of(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The address that a message gives an interface, unless other hosts cannot use it.
fn usable_ip(address: &AddressMessage) -> Option<IpAddr> {
    let ip = attribute!(address, AddressAttribute::Local(ip) => *ip)
        .or(attribute!(address, AddressAttribute::Address(ip) => *ip))?;
    let is_link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let unready = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    (!is_link_local && !address.header.flags.intersects(unready)).then_some(ip)
}

/// A routing socket.
#[derive(Debug)]
pub struct Netlink(Socket);

impl Netlink {
    /// Opens one.
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_ROUTE).map(Self).doing("opening a netlink socket")
    }

    fn ask(&self, question: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(question);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0)?;
        let mut answers = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(len) = rest.first_chunk().map(|len| u32::from_ne_bytes(*len) as usize) {
                // An interface of a kind that the parser does not know is skipped.
                match NetlinkMessage::<Message>::deserialize(rest).map(|message| message.payload) {
                    Ok(NetlinkPayload::InnerMessage(answer)) => answers.push(answer),
                    Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                    Ok(NetlinkPayload::Done(_)) => return Ok(answers),
                    _ => {}
                }
                rest = rest.get(len.max(1).next_multiple_of(4)..).unwrap_or_default();
            }
            if flags != NLM_F_DUMP {
                return Ok(answers);
            }
        }
    }

    /// The interfaces that are up and have an address, in the kernel's order.
    pub fn interfaces(&self) -> io::Result<Vec<Interface>> {
        let links = self.ask(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)?;
        let addresses = self.ask(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
        let describe = |message: &Message| {
            let Message::NewLink(link) = message else { return None };
            let own_ip = |message: &Message| match message {
                Message::NewAddress(it) if it.header.index == link.header.index => usable_ip(it),
                _ => None,
            };
            let mut ips: Vec<_> = addresses.iter().filter_map(own_ip).collect();
            ips.sort_by_key(IpAddr::is_ipv6);
            let is_up = link.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
            let mac =
                attribute!(link, LinkAttribute::Address(mac) => mac.as_slice().try_into().ok());
            let program =
                |it: &LinkXdp| if let LinkXdp::ProgId(id) = it { Some(*id) } else { None };
            let xdp = attribute!(link, LinkAttribute::Xdp(xdp) => xdp.iter().find_map(program));
            (is_up && !ips.is_empty()).then_some(Interface {
                name: attribute!(link, LinkAttribute::IfName(name) => name.clone())?,
                index: link.header.index,
                mtu: attribute!(link, LinkAttribute::Mtu(mtu) => *mtu as usize)?,
                mac: mac.flatten().filter(|_| link.header.link_layer_type == LinkLayerType::Ether),
                is_loopback: link.header.flags.contains(LinkFlags::Loopback),
                ips,
                xdp_program: xdp.flatten(),
            })
        };
        Ok(links.iter().filter_map(describe).collect())
    }

    /// The one of those called `name`.
    pub fn interface(&self, name: &str) -> io::Result<Interface> {
        let found = self.interfaces()?.into_iter().find(|interface| interface.name == name);
        found.ok_or_else(|| io::Error::other("no such interface is up with an address"))
    }

    /// The route to `ip`, if there is one.
    pub fn route(&self, ip: IpAddr) -> Option<Route> {
        let mut question = RouteMessage::default();
        question.header.address_family = family_of(ip);
        question.header.destination_prefix_length = if ip.is_ipv4() { 32 } else { 128 };
        question.attributes.push(RouteAttribute::Destination(ip.into()));
        let Message::NewRoute(route) = self.ask(Message::GetRoute(question), 0).ok()?.pop()? else {
            return None;
        };
        Some(Route {
            interface: attribute!(route, RouteAttribute::Oif(index) => *index)?,
            gateway: attribute!(route, RouteAttribute::Gateway(it) => it).and_then(ip_of),
            source: attribute!(route, RouteAttribute::PrefSource(it) => it).and_then(ip_of),
            is_local: route.header.kind == RouteType::Local,
        })
    }

    /// The Ethernet address of `ip` on an interface, if the kernel has resolved it.
    pub fn neighbour(&self, interface: u32, ip: IpAddr) -> Option<[u8; 6]> {
        let mut question = NeighbourMessage::default();
        question.header.family = family_of(ip);
        question.header.ifindex = interface;
        question.attributes.push(NeighbourAttribute::Destination(match ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
        let Message::NewNeighbour(entry) =
            self.ask(Message::GetNeighbour(question), 0).ok()?.pop()?
        else {
            return None;
        };
        attribute!(entry, NeighbourAttribute::LinkLayerAddress(mac) => mac.as_slice().try_into().ok())?
    }
}
