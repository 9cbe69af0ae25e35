//! The Ethernet, IP and UDP headers of AF_XDP packets.

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, UdpHeader, UdpSlice,
};
use std::net::{IpAddr, SocketAddr};

const IP_AT: usize = Ethernet2Header::LEN;
/// The size of all three over IPv4.
pub const IPV4_BYTES: usize = IP_AT + Ipv4Header::MIN_LEN + UdpHeader::LEN;
/// The size of all three over IPv6.
pub const IPV6_BYTES: usize = IP_AT + Ipv6Header::LEN + UdpHeader::LEN;
const HOP_LIMIT: u8 = 64;

/// The size of the headers of a packet to `ip`.
#[inline]
pub fn bytes_for(ip: IpAddr) -> usize {
    if ip.is_ipv4() { IPV4_BYTES } else { IPV6_BYTES }
}

/// One end of a path.
#[derive(Clone, Copy, Debug)]
pub struct Station {
    pub mac: [u8; 6],
    pub address: SocketAddr,
}

/// The headers for one peer, made once and patched for each packet.
#[derive(Clone, Debug)]
pub enum Template {
    V4 {
        bytes: [u8; IPV4_BYTES],
        /// The IP header's sum without its length and id.
        partial_sum: u32,
        next_id: u16,
    },
    V6([u8; IPV6_BYTES]),
}

#[inline]
fn patch(packet: &mut [u8], at: usize, value: u16) {
    packet[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

impl Template {
    /// The template, if both ends are of one family.
    pub fn new(from: Station, to: Station) -> Option<Self> {
        let (source_port, destination_port) = (from.address.port(), to.address.port());
        let join = |ether_type, ip: &[u8]| {
            let ethernet = Ethernet2Header { source: from.mac, destination: to.mac, ether_type };
            let udp = UdpHeader { source_port, destination_port, length: 0, checksum: 0 };
            [&ethernet.to_bytes()[..], ip, &udp.to_bytes()].concat()
        };
        match (from.address.ip(), to.address.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let ip = Ipv4Header {
                    time_to_live: HOP_LIMIT,
                    protocol: IpNumber::UDP,
                    source: source.octets(),
                    destination: destination.octets(),
                    // A narrower hop on the way then costs fragments, not the packet.
                    dont_fragment: false,
                    total_len: 0,
                    ..Ipv4Header::default()
                };
                let bytes = join(EtherType::IPV4, &ip.to_bytes()).try_into().ok()?;
                Some(Self::V4 {
                    bytes,
                    partial_sum: u32::from(!ip.calc_header_checksum()),
                    next_id: 0,
                })
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let ip = Ipv6Header {
                    hop_limit: HOP_LIMIT,
                    next_header: IpNumber::UDP,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv6Header::default()
                };
                join(EtherType::IPV6, &ip.to_bytes()).try_into().ok().map(Self::V6)
            }
            _ => None,
        }
    }

    /// The size of the headers.
    #[inline]
    pub fn bytes(&self) -> usize {
        if matches!(self, Self::V4 { .. }) { IPV4_BYTES } else { IPV6_BYTES }
    }

    /// Writes the headers at the start of `packet`, and has `fill` write the payload.
    #[inline]
    pub fn write(&mut self, packet: &mut [u8], fill: impl FnOnce(&mut [u8])) {
        let udp_at = self.bytes() - UdpHeader::LEN;
        let udp_len = (packet.len() - udp_at) as u16;
        fill(&mut packet[self.bytes()..]);
        match self {
            // IPv4 allows a UDP checksum of 0. The payload has its own trailer.
            Self::V4 { bytes, partial_sum, next_id } => {
                let ip_len = udp_len + Ipv4Header::MIN_LEN as u16;
                *next_id = next_id.wrapping_add(1);
                let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
                let sum = fold(fold(*partial_sum + u32::from(ip_len) + u32::from(*next_id)));
                packet[..IPV4_BYTES].copy_from_slice(bytes);
                patch(packet, IP_AT + 2, ip_len);
                patch(packet, IP_AT + 4, *next_id);
                patch(packet, IP_AT + 10, !sum as u16);
                patch(packet, udp_at + 4, udp_len);
            }
            Self::V6(bytes) => {
                packet[..IPV6_BYTES].copy_from_slice(bytes);
                patch(packet, IP_AT + 4, udp_len);
                patch(packet, udp_at + 4, udp_len);
                // The addresses and the datagram lie side by side.
                let sum = Sum16BitWords::new()
                    .add_2bytes(udp_len.to_be_bytes())
                    .add_2bytes([0, IpNumber::UDP.0])
                    .add_slice(&packet[IP_AT + 8..]);
                patch(packet, udp_at + 6, sum.to_ones_complement_with_no_zero().to_be());
            }
        }
    }
}

/// The source and payload of a packet that the XDP program let through, unless it is cut short.
#[inline]
pub fn split(packet: &[u8]) -> Option<(IpAddr, &[u8])> {
    let ip = packet.get(IP_AT..)?;
    let (source, udp) = if ip.first()? >> 4 == 4 {
        (IpAddr::from(*ip.get(12..)?.first_chunk::<4>()?), ip.get(Ipv4Header::MIN_LEN..)?)
    } else {
        (IpAddr::from(*ip.get(8..)?.first_chunk::<16>()?), ip.get(Ipv6Header::LEN..)?)
    };
    Some((source, UdpSlice::from_slice(udp).ok()?.payload()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::{NetHeaders, PacketHeaders};

    #[test]
    fn every_length_and_id_gives_a_valid_packet() {
        let station =
            |mac, address: &str| Station { mac: [mac; 6], address: address.parse().unwrap() };
        for (from, to, rounds) in [
            (station(2, "198.51.100.255:9"), station(4, "203.0.113.254:65535"), 70_000),
            (station(2, "[2001:db8::ffff]:9"), station(4, "[2001:db8:1::2]:65535"), 3_000),
        ] {
            let mut template = Template::new(from, to).unwrap();
            for round in 0..rounds {
                let payload = vec![round as u8; round % 1473];
                let mut packet = vec![0; template.bytes() + payload.len()];
                template.write(&mut packet, |room| room.copy_from_slice(&payload));
                let parsed = PacketHeaders::from_ethernet_slice(&packet).unwrap();
                let udp = parsed.transport.unwrap().udp().unwrap();
                match parsed.net.unwrap() {
                    NetHeaders::Ipv4(ip, _) => {
                        assert_eq!(ip.header_checksum, ip.calc_header_checksum())
                    }
                    NetHeaders::Ipv6(ip, _) => {
                        assert_eq!(Ok(udp.checksum), udp.calc_checksum_ipv6(&ip, &payload))
                    }
                    NetHeaders::Arp(_) => panic!("not IP"),
                }
                assert_eq!(udp.destination_port, 65535);
                // Ethernet pads short packets.
                packet.extend([0; 18]);
                assert_eq!(split(&packet), Some((from.address.ip(), &payload[..])));
            }
        }
    }
}
