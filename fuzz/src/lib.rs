//! The bodies of the fuzz targets, and the valid inputs that each starts from.
//!
//! `scripts/fuzz` runs them under libFuzzer. `cargo test` runs them on seeded changes of those inputs.

mod board;
mod datagrams;
mod engine;
mod messages;
mod notes;
mod services;
mod stream;
mod texts;
mod values;

use serde::{Serialize, de::DeserializeOwned};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use unisono_drivers::seal::{Identity, Party};
use unisono_drivers::{Flush, Loss, Sink, Transport};
use unisono_uapi::control::{FromRank, JobKey, ToRank};
use unisono_uapi::launch::{FromAgent, ToAgent};
use unisono_uapi::{Rank, cluster};

/// One decoder under test.
pub struct Target {
    /// What `scripts/fuzz` calls it.
    pub name: &'static str,
    /// Feeds it an input, and panics at a fault. Returns whether the input was taken for valid.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that it takes for valid. They are made by code, so that they follow the formats.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub static TARGETS: &[Target] = &[
    messages::target::<FromRank>("from_rank"),
    messages::target::<ToRank>("to_rank"),
    messages::target::<FromAgent>("from_agent"),
    messages::target::<ToAgent>("to_agent"),
    messages::target::<cluster::ToNode>("to_node"),
    messages::NODE_ANSWER,
    messages::CLUSTER_WIRE,
    texts::PMI_REPLY,
    texts::HOSTFILE,
    texts::CLUSTER_FILE,
    texts::FLOWS,
    texts::TASK_FILE,
    texts::SETTINGS_FILE,
    texts::DAEMON_CONFIG,
    datagrams::RAW_PACKETS,
    datagrams::SEALED_PACKETS,
    datagrams::XDP_HEADERS,
    stream::RAW_STREAM,
    stream::SEALED_STREAM,
    engine::FRAMES,
    notes::NOTES,
    engine::RING,
    services::NAMES,
    services::MODULE,
    services::SEGMENT_FRAMES,
    values::LETTERS,
    values::CHECKPOINT,
    board::BOARD_MESSAGES,
    board::BOARD_RECORDS,
];

/// The endpoint under test, and the one that the input speaks for.
const OWN: Party = Party { rank: Rank(1), incarnation: 11 };
const PEER: Party = Party { rank: Rank(0), incarnation: 10 };
const JOB: u64 = 1;
const JOB_ON_WIRE: [u8; 6] = [1, 0, 0, 0, 0, 0];

fn identity(own: Party, is_sealed: bool) -> Identity {
    Identity { job: JOB, key: JobKey([1; 32]), own, ranks: u32::MAX, is_sealed }
}

/// Parts the packets, frames or letters of an input. Unlike lengths, it survives an insertion.
const SEPARATOR: &[u8] = b"\xfe|\xfe";

fn pieces(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    std::iter::from_fn(move || {
        let bytes = rest?;
        let end = bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        rest = end.map(|end| &bytes[end + SEPARATOR.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    })
}

/// Shows `each` the pieces that are values in postcard, and returns whether all are.
fn for_each_value<T: DeserializeOwned>(input: &[u8], mut each: impl FnMut(T)) -> bool {
    pieces(input).filter(|piece| postcard::from_bytes(piece).map(&mut each).is_err()).count() == 0
}

fn join_values(values: impl IntoIterator<Item = impl Serialize>) -> Vec<u8> {
    Vec::from_iter(values.into_iter().map(|it| postcard::to_stdvec(&it).unwrap())).join(SEPARATOR)
}

/// Shows `read` the path of a file that holds `bytes`.
fn as_file<R>(bytes: &[u8], read: impl FnOnce(&Path) -> R) -> R {
    let file = rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    let mut file = std::fs::File::from(file);
    file.write_all(bytes).unwrap();
    read(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())
}

/// Whether an input's endpoints seal what they send, and the rest of it.
fn split_mode(input: &[u8]) -> (bool, &[u8]) {
    input.split_first().map_or((false, input), |(mode, rest)| (mode & 1 == 1, rest))
}

/// A record that holds `len` bytes, as packets and parcels carry them.
fn record(len: usize) -> Vec<u8> {
    [&(len as u64).to_le_bytes()[..], &vec![7; len.next_multiple_of(8)]].concat()
}

/// Checks and counts the frames that a transport yields.
#[derive(Default)]
struct Tally(usize);

impl Sink for Tally {
    fn frame(&mut self, peer: Rank, frame: &[u8]) {
        assert!(peer == PEER.rank && frame.as_ptr().addr().is_multiple_of(8));
        std::hint::black_box(frame.to_vec());
        self.0 += 1;
    }

    fn lost(&mut self, _peer: Rank, _loss: Loss) {}
}

impl Tally {
    /// Gives `transport` a turn at all that it does, with a frame to be acknowledged.
    fn turn(&mut self, transport: &mut impl Transport) {
        transport.attend(self);
        while let Some((peer, frame)) = transport.poll(None, self) {
            self.frame(peer, frame);
        }
        // A peer that has been cut off is refused.
        let _ = transport.send(PEER.rank, 100, |frame| frame.fill(1));
        transport.flush(Flush::All);
        transport.arm();
        transport.disarm();
    }
}
