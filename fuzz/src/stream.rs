//! A TCP connection to a real port on loopback: its hello, and then its parcels.

use crate::*;
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;
use unisono_drivers::net::{Io, Net, Options, Port, Reach};
use unisono_drivers::seal::Purpose;
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::stream::{ACK_NOW, FOR_DATA, Header, Hello, TUNNELLED};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// Makes what is sent of the piece with an index.
type Prepare = fn(usize, &[u8], bool) -> Vec<u8>;

/// The first piece as a hello and any other as a parcel, as the peer would send them.
fn seal(index: usize, piece: &[u8], is_sealed: bool) -> Vec<u8> {
    let (purpose, number) = match index {
        0 => (Purpose::Hello, Hello::read_from_prefix(piece).ok().map(|it| it.0.number)),
        _ => (Purpose::Parcel, Header::read_from_prefix(piece).ok().map(|it| it.0.number)),
    };
    let Some(number) = number else { return piece.into() };
    let seal = identity(PEER, is_sealed).seal_to(OWN, purpose);
    let mut sealed = [piece, &vec![0; seal.trailer_bytes()]].concat();
    seal.close(number.get(), &mut sealed);
    sealed
}

fn as_is(_index: usize, piece: &[u8], _is_sealed: bool) -> Vec<u8> {
    piece.into()
}

/// Returns whether a frame came out.
fn call(input: &[u8], prepare: Prepare) -> bool {
    let (is_sealed, stream) = split_mode(input);
    let options = Options {
        reach: Reach::Loopback,
        ports: None,
        has_datagrams: true,
        has_streams: true,
        may_bypass: false,
        is_for_neighbours: true,
        is_sealed,
        io: Io::Sockets,
    };
    // The peer's port is held, so that what is sent there reaches nobody else.
    let [port, peers] = [(); 2].map(|()| Port::open(&options).unwrap());
    let mut caller = TcpStream::connect((port.card().addresses[0].ip, port.card().port)).unwrap();
    // A reset in place of TIME_WAIT, or a long run would use up the ports.
    rustix::net::sockopt::set_socket_linger(&caller, Some(Duration::ZERO)).unwrap();
    caller.set_nodelay(true).and_then(|()| caller.set_nonblocking(true)).unwrap();
    let mut own = Net::new(port, identity(OWN, is_sealed), 2, 60_000_000_000).unwrap();
    own.meet(PEER, peers.card(), true).unwrap();
    let mut tally = Tally::default();
    for (index, piece) in pieces(stream).enumerate() {
        let bytes = prepare(index, piece, is_sealed);
        // In two parts, as TCP may cut anywhere.
        let (first, second) = bytes.split_at(input.len() % (bytes.len() + 1));
        for part in [first, second] {
            // It fails once the other side has hung up.
            let _ = caller.write_all(part);
            tally.turn(&mut own);
        }
    }
    drop(caller);
    own.forget(PEER.rank, &mut tally);
    tally.0 > 0
}

fn seeds(prepare: Prepare) -> Vec<Vec<u8>> {
    let hello = Hello {
        version: WIRE_VERSION,
        purpose: FOR_DATA,
        job: JOB_ON_WIRE,
        caller: PEER.rank.0.into(),
        callee: OWN.rank.0.into(),
        incarnation: OWN.incarnation.into(),
        number: 1.into(),
    };
    let parcel = |number: u64, segment: u32, flags: u8, body: &[u8]| {
        let (number, segment, len) = (number.into(), segment.into(), (body.len() as u32).into());
        [Header { flags, len, number, segment, ..Header::new_zeroed() }.as_bytes(), body].concat()
    };
    let pieces = [
        hello.as_bytes().to_vec(),
        parcel(0, 1, ACK_NOW, &record(9)),
        parcel(1, 0, 0, &[record(0), record(40)].concat()),
        parcel(2, 2, TUNNELLED, &record(48)),
        parcel(3, 0, 0, &[]),
    ];
    let seed = |is_sealed: bool| {
        let prepared = pieces.iter().enumerate().map(|(at, piece)| prepare(at, piece, is_sealed));
        [vec![is_sealed.into()], prepared.collect::<Vec<_>>().join(SEPARATOR)].concat()
    };
    vec![seed(false), seed(true)]
}

pub const RAW_STREAM: Target =
    Target { name: "raw_stream", run: |input| call(input, as_is), seeds: || seeds(seal) };

pub const SEALED_STREAM: Target =
    Target { name: "sealed_stream", run: |input| call(input, seal), seeds: || seeds(as_is) };
