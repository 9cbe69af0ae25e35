//! The Ethernet, IPv4 and UDP headers of AF_XDP packets.

use etherparse::{EtherType, Ethernet2Header, IpNumber, Ipv4Header, UdpHeader, UdpSlice};
use std::net::SocketAddrV4;

const IP_AT: usize = Ethernet2Header::LEN;
const UDP_AT: usize = IP_AT + Ipv4Header::MIN_LEN;
/// The size of all three.
pub const BYTES: usize = UDP_AT + UdpHeader::LEN;

/// One end of a path.
#[derive(Clone, Copy, Debug)]
pub struct Station {
    pub mac: [u8; 6],
    pub address: SocketAddrV4,
}

/// The headers for one peer, made once and patched for each packet.
#[derive(Clone, Debug)]
pub struct Template {
    bytes: [u8; BYTES],
    /// The IP header's sum without its length and id.
    partial_sum: u32,
    next_id: u16,
}

impl Template {
    pub fn new(from: Station, to: Station) -> Self {
        let ethernet =
            Ethernet2Header { source: from.mac, destination: to.mac, ether_type: EtherType::IPV4 };
        let ip = Ipv4Header {
            time_to_live: 64,
            protocol: IpNumber::UDP,
            source: from.address.ip().octets(),
            destination: to.address.ip().octets(),
            // A narrower hop on the way then costs fragments, not the packet.
            dont_fragment: false,
            total_len: 0,
            ..Ipv4Header::default()
        };
        // IPv4 allows a UDP checksum of 0. The packet's own trailer covers the payload.
        let (source_port, destination_port) = (from.address.port(), to.address.port());
        let udp = UdpHeader { source_port, destination_port, length: 0, checksum: 0 };
        let mut bytes = [0; BYTES];
        bytes
            .copy_from_slice(&[&ethernet.to_bytes()[..], &ip.to_bytes(), &udp.to_bytes()].concat());
        Self { bytes, partial_sum: u32::from(!ip.calc_header_checksum()), next_id: 0 }
    }

    /// Writes the headers at the start of `packet`, and returns the room for its payload.
    #[inline]
    pub fn write<'a>(&mut self, packet: &'a mut [u8]) -> &'a mut [u8] {
        let (ip_len, udp_len) = ((packet.len() - IP_AT) as u16, (packet.len() - UDP_AT) as u16);
        self.next_id = self.next_id.wrapping_add(1);
        let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
        let checksum =
            !fold(fold(self.partial_sum + u32::from(ip_len) + u32::from(self.next_id))) as u16;
        let (headers, payload) = packet.split_at_mut(BYTES);
        headers.copy_from_slice(&self.bytes);
        for (at, value) in [
            (IP_AT + 2, ip_len),
            (IP_AT + 4, self.next_id),
            (IP_AT + 10, checksum),
            (UDP_AT + 4, udp_len),
        ] {
            headers[at..at + 2].copy_from_slice(&value.to_be_bytes());
        }
        payload
    }
}

/// The payload of a packet that the XDP program let through. Empty if its length is wrong.
#[inline]
pub fn payload(packet: &[u8]) -> &[u8] {
    let udp = packet.get(UDP_AT..).and_then(|udp| UdpSlice::from_slice(udp).ok());
    udp.map_or(&[], |udp| udp.payload())
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::{NetHeaders, PacketHeaders};

    #[test]
    fn every_length_and_id_gives_a_valid_packet() {
        let station =
            |mac, address: &str| Station { mac: [mac; 6], address: address.parse().unwrap() };
        let mut template =
            Template::new(station(2, "198.51.100.255:9"), station(4, "203.0.113.254:65535"));
        for round in 0..70_000 {
            let mut packet = vec![0; BYTES + round % 1473];
            template.write(&mut packet).fill(7);
            let parsed = PacketHeaders::from_ethernet_slice(&packet).unwrap();
            let Some(NetHeaders::Ipv4(ip, _)) = parsed.net else { panic!("not IPv4") };
            assert_eq!(ip.header_checksum, ip.calc_header_checksum());
            assert_eq!(parsed.transport.unwrap().udp().unwrap().destination_port, 65535);
            // Ethernet pads short packets.
            packet.extend([0; 18]);
            assert_eq!(payload(&packet), vec![7; round % 1473]);
        }
    }
}
