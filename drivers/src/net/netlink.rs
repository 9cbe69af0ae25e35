//! Asks the kernel about interfaces, routes and neighbours.

use crate::Doing;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use std::io;
use std::net::{IpAddr, Ipv4Addr};

/// An interface that is up, with one of its IPv4 addresses.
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
    /// The IPv4 address.
    pub ip: Ipv4Addr,
}

/// The kernel's way to an address.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The outgoing interface's index.
    pub interface: u32,
    /// The first router, unless the address is on the link.
    pub gateway: Option<Ipv4Addr>,
    /// Whether the address is this host's own.
    pub is_local: bool,
}

/// The value of the first attribute of one kind.
macro_rules! attribute {
    ($message:expr, $pattern:pat => $value:expr) => {
        $message.attributes.iter().find_map(|attribute| match attribute {
            $pattern => Some($value),
            _ => None,
        })
    };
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

    /// Each IPv4 address of each interface that is up, in the kernel's order.
    pub fn interfaces(&self) -> io::Result<Vec<Interface>> {
        let links = self.ask(Message::GetLink(LinkMessage::default()), NLM_F_DUMP)?;
        let addresses = self.ask(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
        let describe = |message: &Message| {
            let Message::NewAddress(address) = message else { return None };
            let ip = attribute!(address, AddressAttribute::Local(IpAddr::V4(ip)) => *ip)?;
            let link = links.iter().find_map(|message| match message {
                Message::NewLink(link) if link.header.index == address.header.index => Some(link),
                _ => None,
            })?;
            let mac =
                attribute!(link, LinkAttribute::Address(mac) => mac.as_slice().try_into().ok());
            link.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp).then_some(Interface {
                name: attribute!(link, LinkAttribute::IfName(name) => name.clone())?,
                index: link.header.index,
                mtu: attribute!(link, LinkAttribute::Mtu(mtu) => *mtu as usize)?,
                mac: mac.flatten().filter(|_| link.header.link_layer_type == LinkLayerType::Ether),
                is_loopback: link.header.flags.contains(LinkFlags::Loopback),
                ip,
            })
        };
        Ok(addresses.iter().filter_map(describe).collect())
    }

    /// The route to `ip`, if there is one.
    pub fn route(&self, ip: Ipv4Addr) -> Option<Route> {
        let mut question = RouteMessage::default();
        question.header.address_family = AddressFamily::Inet;
        question.header.destination_prefix_length = 32;
        question.attributes.push(RouteAttribute::Destination(RouteAddress::Inet(ip)));
        let Message::NewRoute(route) = self.ask(Message::GetRoute(question), 0).ok()?.pop()? else {
            return None;
        };
        Some(Route {
            interface: attribute!(route, RouteAttribute::Oif(index) => *index)?,
            gateway: attribute!(route, RouteAttribute::Gateway(RouteAddress::Inet(ip)) => *ip),
            is_local: route.header.kind == RouteType::Local,
        })
    }

    /// The Ethernet address of `ip` on an interface, if the kernel has resolved it.
    pub fn neighbour(&self, interface: u32, ip: Ipv4Addr) -> Option<[u8; 6]> {
        let mut question = NeighbourMessage::default();
        question.header.family = AddressFamily::Inet;
        question.header.ifindex = interface;
        question.attributes.push(NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)));
        let Message::NewNeighbour(entry) =
            self.ask(Message::GetNeighbour(question), 0).ok()?.pop()?
        else {
            return None;
        };
        attribute!(entry, NeighbourAttribute::LinkLayerAddress(mac) => mac.as_slice().try_into().ok())?
    }
}
