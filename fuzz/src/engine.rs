//! The protocol engine, given frames directly or through a peer's ring and letters.

use crate::*;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use unisono::matching::{Key, Pattern};
use unisono::protocol::{Engine, Mode, Region};
use unisono::{Any, Gone, Tag};
use unisono_drivers::memory::Mapping;
use unisono_drivers::shm::ring::{Geometry, Producer};
use unisono_drivers::shm::{Listener, Shm};
use unisono_drivers::sim::{Faults, Network};
use unisono_drivers::{AlignedBytes, random, unix};
use unisono_uapi::WIRE_VERSION;
use unisono_uapi::frame::*;
use unisono_uapi::shm::{LETTER_RING, LETTER_SEGMENT, Letter, SEGMENT_ALIGN};
use zerocopy::{FromBytes, IntoBytes};

const BUFFER_BYTES: usize = 600;
const GUARD: [u8; 64] = [0xee; 64];
const SEGMENT_ID: u64 = 5;

/// Has `feed` play the peer of an engine with sends and receives of each kind under way.
/// Returns whether a message was received, and the peer not cut off.
fn exercise<T: Transport>(transport: T, feed: impl FnOnce(&mut Engine<T>)) -> bool {
    static PAYLOAD: [u8; EAGER_LIMIT + 1] = [3; EAGER_LIMIT + 1];
    let mut buffers = [(); 3].map(|()| [&GUARD[..], &[0; BUFFER_BYTES], &GUARD].concat());
    let mut engine = Engine::new(transport, OWN.rank, &[20; 2], None);
    let to_peer = Key::new(PEER.rank, Tag(0).into());
    // SAFETY: the buffers outlive the engine, and are left alone until it is drained.
    let receives = unsafe {
        engine.start_send(to_peer, Region::of(&PAYLOAD[..10]), Mode::Synchronous);
        engine.start_send(to_peer, Region::of(&PAYLOAD), Mode::Withdrawable);
        let cancelled = engine.start_send(to_peer, Region::of(&PAYLOAD), Mode::Standard);
        engine.pump(Flush::All);
        engine.core.cancel(cancelled);
        buffers.each_mut().map(|buffer| {
            let region = Region::of_mut(&mut buffer[GUARD.len()..][..BUFFER_BYTES]);
            engine.start_receive(Pattern::new(PEER.rank.into(), Any.into()), region)
        })
    };
    feed(&mut engine);
    let is_present = engine.check_send(to_peer).is_ok();
    engine.peer_left(PEER.rank, Gone::Closed);
    let received = receives.map(|id| {
        while !engine.core.is_done(id) {
            assert!(engine.progress(Flush::All), "a receive from a peer that has left never ends");
        }
        engine.core.collect(id)
    });
    engine.core.begin_close(unisono::protocol::Closing::Wholly);
    while engine.progress(Flush::All) {}
    assert!(engine.is_drained());
    assert!(buffers.iter().all(|buffer| buffer.starts_with(&GUARD) && buffer.ends_with(&GUARD)));
    is_present && received.iter().any(Result::is_ok)
}

fn envelope(kind: Kind, sequence: u32) -> Envelope {
    Envelope::new(Lead::new(kind, sequence), 0.into(), 0.into())
}

fn offer(kind: Kind, sequence: u32, handle: u32, location: Location) -> Vec<u8> {
    let envelope = envelope(kind, sequence);
    Offer { envelope, len: 40.into(), location, handle: handle.into() }.as_bytes().into()
}

/// A message by each protocol, one of them early, and an answer to each send.
fn conversation() -> Vec<Vec<u8>> {
    let nowhere = Location::default();
    let chunk = |kind, sequence, handle: u32, offset: u64, len| {
        let (lead, handle, offset) = (Lead::new(kind, sequence), handle.into(), offset.into());
        [Chunk { lead, handle, offset }.as_bytes(), &vec![2; len]].concat()
    };
    let mut begin = offer(Kind::Begin, 1, NO_HANDLE, nowhere);
    begin.resize(BEGIN_OFFSET + 16, 0);
    let replies = [(Kind::Received, 0), (Kind::Grant, 1), (Kind::Retracted, 2), (Kind::Credit, 0)];
    let mut frames = vec![
        begin,
        [envelope(Kind::Short, 0).as_bytes(), b"short"].concat(),
        chunk(Kind::More, 2, 0, 16, 24),
        offer(Kind::Announce, 3, 8, nowhere),
        chunk(Kind::Data, 0, 5, 0, 40),
        offer(Kind::Announce, 4, 9, nowhere),
        offer(Kind::Retract, 5, 9, nowhere),
    ];
    frames.extend(replies.map(|(kind, handle)| Reply::new(kind, handle, 0).as_bytes().into()));
    frames
}

pub const FRAMES: Target = Target {
    name: "frames",
    run: |input| {
        let network = Network::new(0, 2, 8192, Faults { loss: 1.0, ..Faults::default() });
        exercise(network.transport(JOB, OWN.rank, false), |engine| {
            for frame in pieces(input) {
                engine.core.frame(PEER.rank, &AlignedBytes::copy_of(frame)[..frame.len()]);
                engine.progress(Flush::All);
            }
        })
    },
    seeds: || vec![conversation().join(SEPARATOR)],
};

/// So many ranks on a host have the smallest rings.
const RANKS_ON_HOST: usize = 128;

fn geometry() -> Geometry {
    Geometry::new(64, 32 << 10).expect("both are powers of two")
}

/// The first piece is the peer's ring. The others are letters, each with the ring or a segment.
fn read_ring(input: &[u8]) -> bool {
    let [own_name, peers_name] = [(); 2].map(|()| u64::from_le_bytes(random().unwrap()));
    let _peers_listener = Listener::bind(peers_name).unwrap();
    let mut shm =
        Shm::new(Listener::bind(own_name).unwrap(), JOB, OWN.rank, 2, RANKS_ON_HOST).unwrap();
    shm.meet(PEER.rank, peers_name);
    let (mut pieces, ring_bytes) = (pieces(input), geometry().total_bytes());
    let [ring, segment] = [ring_bytes, 2 * SEGMENT_ALIGN]
        .map(|len| File::from(Mapping::create("fuzz", len).unwrap().1));
    let contents = pieces.next().unwrap_or_default();
    ring.write_all_at(&contents[..contents.len().min(ring_bytes)], 0).unwrap();
    let socket = unix::connect(own_name, SocketType::SEQPACKET).unwrap();
    for (index, letter) in pieces.take(8).enumerate() {
        // The name is new in each run, so an input says how it differs from that.
        let mut letter = letter.to_vec();
        Letter::mut_from_prefix(&mut letter)
            .into_iter()
            .for_each(|(it, _)| it.incarnation ^= peers_name);
        let files = [if index == 0 { ring.as_fd() } else { segment.as_fd() }];
        let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut enclosed = SendAncillaryBuffer::new(&mut space);
        enclosed.push(SendAncillaryMessage::ScmRights(&files));
        // One that is too long for the socket is not sent.
        let _ = net::sendmsg(
            &socket,
            &[std::io::IoSlice::new(&letter)],
            &mut enclosed,
            SendFlags::empty(),
        );
    }
    exercise(shm, |engine| {
        engine.attend();
        while engine.progress(Flush::All) {}
        engine.attend();
    })
}

/// Frames in a cell and in the data area, and payloads that lie in a segment.
fn ring_seed() -> Vec<u8> {
    let (memory, file) = Mapping::create("seed", geometry().total_bytes()).unwrap();
    // SAFETY: the memory has the geometry's size, and no other producer.
    let mut producer = unsafe { Producer::new(memory, geometry()) };
    let block = |index: u64| Location {
        segment: SEGMENT_ID.into(),
        offset: (SEGMENT_ALIGN as u64 + 64 * index).into(),
    };
    producer.push_mark();
    for frame in [
        offer(Kind::Handover, 0, NO_HANDLE, block(0)),
        offer(Kind::Announce, 1, 4, block(1)),
        [envelope(Kind::Short, 2).as_bytes(), &[1; 100]].concat(),
        offer(Kind::Handover, 3, 6, block(2)),
    ] {
        assert!(producer.push(frame.len(), |room| room.copy_from_slice(&frame)));
    }
    let mut ring = vec![0; geometry().total_bytes()];
    File::from(file).read_exact_at(&mut ring, 0).unwrap();
    ring.truncate(ring.iter().rposition(|&byte| byte != 0).unwrap() + 1);
    let letter = |kind, id: u64, count: u32, bytes: u64| {
        let (rank, id, count, bytes) = (PEER.rank.0.into(), id.into(), count.into(), bytes.into());
        Letter { version: WIRE_VERSION, kind, rank, id, count, bytes, incarnation: 0.into() }
            .as_bytes()
            .to_vec()
    };
    let first = letter(LETTER_RING, JOB, geometry().cells(), geometry().data_bytes().into());
    [ring, first, letter(LETTER_SEGMENT, SEGMENT_ID, 4, 64)].join(SEPARATOR)
}

pub const RING: Target = Target { name: "ring", run: read_ring, seeds: || vec![ring_seed()] };
