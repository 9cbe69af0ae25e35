//! Packets into [`Reliable`], and the headers that AF_XDP finds before them.

use crate::*;
use unisono_drivers::reliable::Reliable;
use unisono_drivers::seal::Purpose;
use unisono_drivers::sim::{Faults, Network};
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::packet::{ACK_NOW, HEADER_BYTES, Header};
use zerocopy::{FromBytes, IntoBytes};

const DATAGRAM_LIMIT: usize = 1472;

/// `packet` as the peer would send it, whatever it says.
fn seal(packet: &[u8], is_sealed: bool) -> Vec<u8> {
    let Ok((header, _)) = Header::read_from_prefix(packet) else { return packet.into() };
    let seal = identity(PEER, is_sealed).seal_to(OWN, Purpose::Packet);
    let mut packet = [packet, &vec![0; seal.trailer_bytes()]].concat();
    seal.close(header.number.get(), &mut packet);
    packet
}

/// Delivers each piece of `input` as `prepare` makes it. Returns whether a frame came out.
fn deliver(input: &[u8], prepare: fn(&[u8], bool) -> Vec<u8>) -> bool {
    let (is_sealed, packets) = split_mode(input);
    let network = Network::new(0, 2, DATAGRAM_LIMIT, Faults::default());
    let mut own =
        Reliable::new(network.link(OWN.rank), identity(OWN, is_sealed), 2, DATAGRAM_LIMIT);
    own.meet(PEER);
    let mut tally = Tally::default();
    for packet in pieces(packets) {
        network.inject(OWN.rank, &prepare(packet, is_sealed));
        tally.turn(&mut own);
        // From a microsecond to past every timer.
        network.advance(1000 << (packet.len() % 24));
    }
    own.forget(PEER.rank, &mut tally);
    tally.0 > 0
}

/// Segments out of order, with acknowledgements of both kinds.
fn seeds(prepare: fn(&[u8], bool) -> Vec<u8>) -> Vec<Vec<u8>> {
    let packet = |number: u64, segment: u32, sack_words: u8| {
        let header = Header {
            version: WIRE_VERSION,
            flags: ACK_NOW | sack_words,
            job: JOB_ON_WIRE,
            source: PEER.rank.0.into(),
            destination: OWN.rank.0.into(),
            number: number.into(),
            segment: segment.into(),
            ack: (number as u32 / 2).into(),
        };
        [header.as_bytes(), &record(5), &record(16), &vec![2; usize::from(sack_words) * 8]].concat()
    };
    let packets = [packet(0, 0, 0), packet(1, 2, 0), packet(2, 1, 1), packet(3, 3, 4)];
    let seed = |is_sealed: bool| {
        let mut packets = packets.each_ref().map(|packet| prepare(packet, is_sealed)).to_vec();
        packets.push(prepare(&packet(4, 0, 0)[..HEADER_BYTES], is_sealed));
        [vec![is_sealed.into()], packets.join(SEPARATOR)].concat()
    };
    vec![seed(false), seed(true)]
}

fn as_is(packet: &[u8], _is_sealed: bool) -> Vec<u8> {
    packet.into()
}

pub const RAW_PACKETS: Target =
    Target { name: "raw_packets", run: |input| deliver(input, as_is), seeds: || seeds(seal) };

pub const SEALED_PACKETS: Target =
    Target { name: "sealed_packets", run: |input| deliver(input, seal), seeds: || seeds(as_is) };

pub const XDP_HEADERS: Target = Target {
    name: "xdp_headers",
    run: |packet| unisono_drivers::xdp::split(packet).is_some(),
    seeds: || {
        let udp = [0, 9, 0, 9, 0, 12, 0, 0, 1, 2, 3, 4];
        [&[0x45; 20][..], &[0x60; 40]].map(|ip| [&[0; 14], ip, &udp].concat()).into()
    },
};
