//! Bytes that sender and receiver both work out from a seed.

use crate::{Sabotage, witness};
use fastrand::Rng;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// Where a frame, a lane or a protocol gives way to the next.
const EDGES: [usize; 7] = [48, 1400, 4 << 10, 16 << 10, 32 << 10, 64 << 10, 256 << 10];

/// The same numbers in every process that gives the same `key`.
pub fn rng_of(key: impl Hash) -> Rng {
    Rng::with_seed(BuildHasherDefault::<DefaultHasher>::default().hash_one(key))
}

/// A length of any magnitude, which is often at an edge.
pub fn length(rng: &mut Rng, longest: usize) -> usize {
    match rng.u8(..5) {
        0 => (EDGES[rng.usize(..EDGES.len())] + rng.usize(..=96) - 48).min(longest),
        _ => rng.usize(..=longest) >> rng.u32(..=longest.ilog2()),
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Payload {
    seed: u64,
    pub len: usize,
}

impl Payload {
    pub fn draw(rng: &mut Rng, longest: usize) -> Self {
        Self { seed: rng.u64(..), len: length(rng, longest) }
    }

    fn expected(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        Rng::with_seed(self.seed).fill(&mut bytes);
        bytes
    }

    /// What to send.
    pub fn bytes(self) -> Vec<u8> {
        let mut bytes = self.expected();
        if self.len > 1000 && witness::commits_once(Sabotage::Byte) {
            bytes[self.len / 2] ^= 1;
        }
        bytes
    }

    #[track_caller]
    pub fn check(self, found: &[u8]) {
        assert!(found.len() == self.len, "wrong length: {}, not {}", found.len(), self.len);
        compare(found, &self.expected());
    }
}

#[track_caller]
pub fn compare<T: PartialEq>(found: &[T], expected: &[T]) {
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(one, other)| one == other).count();
        panic!("wrong byte in element {at} of {}, where {} were due", found.len(), expected.len());
    }
    witness::count("bytes checked", size_of_val(found) as u64);
}
