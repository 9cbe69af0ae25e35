//! Sealing: each packet is encrypted and authenticated with AEGIS, or else carries a CRC.

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x4::Aegis128X4;
use unisono_uapi::control::JobKey;
use unisono_uapi::packet::{CRC_BYTES, HEADER_BYTES, TAG_BYTES};
use unisono_uapi::{MOST_MODULES, Rank};

/// Bodies this long take the cipher's wide variant, which is slower to start and faster after.
const WIDE_FROM: usize = 4096;

/// One end of a flow of packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Party {
    /// Its rank.
    pub rank: Rank,
    /// Its endpoint's incarnation.
    pub incarnation: u64,
}

/// What a key is for. Each numbers its packets apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Datagrams.
    Packet,
    /// What a TCP connection carries.
    Parcel,
    /// The opening of a TCP connection.
    Hello,
    /// The answer to that.
    Answer,
}

/// Who an endpoint is, and what it needs to seal packets.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The job's id.
    pub job: u64,
    /// The job's secret.
    pub key: JobKey,
    /// The endpoint.
    pub own: Party,
    /// The job's first ranks. The [`MOST_MODULES`] peers after them have only the [`module_key`].
    pub ranks: u32,
    /// Whether packets are encrypted and authenticated, or only carry a checksum.
    pub is_sealed: bool,
}

/// The secret that a job's modules hold, from which the ranks' own cannot be had.
pub fn module_key(key: &JobKey) -> JobKey {
    JobKey(blake3::derive_key("unisono module", &key.0))
}

/// The secret by which a gateway knows who opens a conduit. It opens no packet.
pub fn gateway_pass(key: &JobKey) -> JobKey {
    JobKey(blake3::derive_key("unisono gateway", &key.0))
}

impl Identity {
    fn key_for(&self, peer: Party) -> JobKey {
        let is_module = peer.rank.0.checked_sub(self.ranks).is_some_and(|it| it < MOST_MODULES);
        if is_module { module_key(&self.key) } else { self.key.clone() }
    }

    #[inline]
    pub(crate) fn job_on_wire(&self) -> [u8; 6] {
        unisono_uapi::packet::job_on_wire(self.job)
    }

    /// The seal of what goes to `peer`.
    pub fn seal_to(&self, peer: Party, purpose: Purpose) -> Seal {
        Seal::derive(&self.key_for(peer), self.own, peer, purpose, self.is_sealed)
    }

    /// The seal of what comes from `peer`.
    pub fn seal_from(&self, peer: Party, purpose: Purpose) -> Seal {
        Seal::derive(&self.key_for(peer), peer, self.own, purpose, self.is_sealed)
    }
}

/// Protects the packets that go one way between two endpoints for one purpose.
#[derive(Clone)]
pub struct Seal(Method);

#[derive(Clone)]
enum Method {
    /// A key for each variant.
    Aegis { narrow: [u8; 16], wide: [u8; 16] },
    /// The CRC's first value, which ties it to the flow.
    Crc(u32),
    /// TCP has a checksum, and the connection's hello ties it to the flow.
    Bare,
}

impl std::fmt::Debug for Seal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Seal(..)")
    }
}

/// Evaluates `$call` with `$cipher` bound to the variant for a body of `$len` bytes.
macro_rules! with_cipher {
    ($narrow:ident, $wide:ident, $number:ident, $len:expr, $cipher:ident => $call:expr) => {{
        let nonce = u128::from($number).to_le_bytes();
        if $len < WIDE_FROM {
            let $cipher = Aegis128L::<TAG_BYTES>::new($narrow, &nonce);
            $call
        } else {
            let $cipher = Aegis128X4::<TAG_BYTES>::new($wide, &nonce);
            $call
        }
    }};
}

#[inline]
fn crc(initial: u32, bytes: &[u8]) -> [u8; CRC_BYTES] {
    let mut hasher = crc32fast::Hasher::new_with_initial(initial);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

impl Seal {
    /// The seal of one flow. No two flows share a key, so a packet's number is a safe nonce.
    fn derive(key: &JobKey, from: Party, to: Party, purpose: Purpose, is_sealed: bool) -> Self {
        let is_sealed = is_sealed || matches!(purpose, Purpose::Hello | Purpose::Answer);
        let mut hasher = blake3::Hasher::new_keyed(&key.0);
        hasher.update(b"unisono flow").update(&[purpose as u8, is_sealed.into()]);
        for party in [from, to] {
            hasher.update(&party.rank.0.to_le_bytes()).update(&party.incarnation.to_le_bytes());
        }
        let [narrow, wide]: [[u8; 16]; 2] = zerocopy::transmute!(*hasher.finalize().as_bytes());
        Self(match purpose {
            _ if is_sealed => Method::Aegis { narrow, wide },
            Purpose::Parcel => Method::Bare,
            _ => Method::Crc(u128::from_le_bytes(narrow) as u32),
        })
    }

    /// The size of the trailer.
    #[inline]
    pub fn trailer_bytes(&self) -> usize {
        match self.0 {
            Method::Aegis { .. } => TAG_BYTES,
            Method::Bare => 0,
            Method::Crc(_) => CRC_BYTES,
        }
    }

    /// Seals a header and body in place, writing the trailer at the end of `packet`.
    #[inline]
    pub fn close(&self, number: u64, packet: &mut [u8]) {
        let (covered, trailer) = packet.split_at_mut(packet.len() - self.trailer_bytes());
        match &self.0 {
            Method::Aegis { narrow, wide } => {
                let (header, body) = covered.split_at_mut(HEADER_BYTES);
                let tag = with_cipher!(narrow, wide, number, body.len(), cipher => cipher.encrypt_in_place(body, header));
                trailer.copy_from_slice(&tag);
            }
            Method::Bare => {}
            Method::Crc(initial) => trailer.copy_from_slice(&crc(*initial, covered)),
        }
    }

    /// Like [`close`](Self::close), for a packet whose bytes from `at` on are still in `rest`. Only
    /// padding may follow them. It reads `rest` once, where a copy and a seal would twice.
    #[inline]
    pub fn close_around(&self, number: u64, packet: &mut [u8], at: usize, rest: &[u8]) {
        let Method::Aegis { narrow, wide } = &self.0 else {
            packet[at..][..rest.len()].copy_from_slice(rest);
            return self.close(number, packet);
        };
        let (covered, trailer) = packet.split_at_mut(packet.len() - TAG_BYTES);
        let (header, body) = covered.split_at_mut(HEADER_BYTES);
        with_cipher!(narrow, wide, number, body.len(), cipher => {
            let (before, after) = body.split_at_mut(at - HEADER_BYTES);
            let (room, padding) = after.split_at_mut(rest.len());
            let mut encryptor = cipher.encryptor(header);
            encryptor.update_in_place(before);
            encryptor.update(rest, room);
            encryptor.update_in_place(padding);
            trailer.copy_from_slice(&encryptor.finalize());
        });
    }

    /// Verifies `packet` and opens it in place. Returns the length of its body.
    #[inline]
    pub fn open(&self, number: u64, packet: &mut [u8]) -> Option<usize> {
        let body_len = packet.len().checked_sub(HEADER_BYTES + self.trailer_bytes())?;
        let (covered, trailer) = packet.split_at_mut(HEADER_BYTES + body_len);
        let is_intact = match &self.0 {
            Method::Aegis { narrow, wide } => {
                let ((header, body), tag) =
                    (covered.split_at_mut(HEADER_BYTES), trailer.first_chunk()?);
                with_cipher!(narrow, wide, number, body_len, cipher => cipher.decrypt_in_place(body, tag, header)).is_ok()
            }
            Method::Bare => true,
            Method::Crc(initial) => *trailer == crc(*initial, covered),
        };
        is_intact.then_some(body_len)
    }
}

/// Remembers which recent packet numbers have been seen.
#[derive(Debug, Default)]
pub struct ReplayWindow {
    /// One past the highest number seen.
    end: u64,
    /// Bit `i`: number `end - 1 - i` was seen.
    seen: u128,
}

impl ReplayWindow {
    /// Notes an authentic packet. Returns false if it was seen before, or is too old to tell.
    #[inline]
    pub fn admit(&mut self, number: u64) -> bool {
        let clamp = |distance: u64| distance.min(128) as u32;
        if number >= self.end {
            let Some(end) = number.checked_add(1) else { return false };
            self.seen = self.seen.unbounded_shl(clamp(end - self.end)) | 1;
            self.end = end;
            return true;
        }
        let bit = 1u128.unbounded_shl(clamp(self.end - 1 - number));
        let is_new = bit & !self.seen != 0;
        self.seen |= bit;
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: JobKey = JobKey([7; 32]);
    const A: Party = Party { rank: Rank(0), incarnation: 10 };
    const B: Party = Party { rank: Rank(1), incarnation: 11 };

    fn sealed_by(seal: &Seal) -> Vec<u8> {
        let mut packet = vec![5; HEADER_BYTES + 40 + seal.trailer_bytes()];
        seal.close(3, &mut packet);
        packet
    }

    #[test]
    fn any_flipped_bit_or_cut_is_refused() {
        for is_sealed in [true, false] {
            let seal = Seal::derive(&KEY, A, B, Purpose::Packet, is_sealed);
            let packet = sealed_by(&seal);
            assert_eq!(packet[HEADER_BYTES..][..40] != [5; 40], is_sealed);
            let mut opened = packet.clone();
            assert_eq!(seal.open(3, &mut opened), Some(40));
            assert_eq!(opened[..HEADER_BYTES + 40], [5; HEADER_BYTES + 40]);
            for bit in 0..packet.len() * 8 {
                let mut damaged = packet.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(seal.open(3, &mut damaged), None);
                assert_eq!(seal.open(3, &mut packet.clone()[..bit / 8]), None);
            }
        }
    }

    #[test]
    fn long_bodies_are_sealed_too() {
        let seal = Seal::derive(&KEY, A, B, Purpose::Parcel, true);
        for len in [WIDE_FROM - 1, WIDE_FROM, 70_000] {
            let mut packet = vec![5; HEADER_BYTES + len + TAG_BYTES];
            seal.close(3, &mut packet);
            assert!(!packet[HEADER_BYTES..].windows(8).any(|window| window == [5; 8]));
            let mut fused = vec![5; packet.len()];
            seal.close_around(3, &mut fused, HEADER_BYTES + 24, &vec![5; len - 27]);
            assert!(fused == packet);
            assert_eq!(seal.open(4, &mut packet.clone()), None);
            assert_eq!(seal.open(3, &mut packet), Some(len));
            assert!(packet[..HEADER_BYTES + len].iter().all(|&byte| byte == 5));
        }
    }

    #[test]
    fn no_other_flow_opens_a_packet() {
        for is_sealed in [true, false] {
            let packet = sealed_by(&Seal::derive(&KEY, A, B, Purpose::Packet, is_sealed));
            for other in [
                Seal::derive(&JobKey([8; 32]), A, B, Purpose::Packet, is_sealed),
                Seal::derive(&KEY, B, A, Purpose::Packet, is_sealed),
                Seal::derive(&KEY, Party { incarnation: 12, ..A }, B, Purpose::Packet, is_sealed),
                Seal::derive(&KEY, A, Party { incarnation: 12, ..B }, Purpose::Packet, is_sealed),
                Seal::derive(&KEY, A, B, Purpose::Hello, is_sealed),
                Seal::derive(&KEY, A, B, Purpose::Packet, !is_sealed),
            ] {
                assert_eq!(other.open(3, &mut packet.clone()), None);
            }
        }
    }

    #[test]
    fn each_number_is_admitted_once_within_the_window() {
        let mut window = ReplayWindow::default();
        let numbers = [0, 0, 5, 3, 3, 5, 200, 73, 72, 73, 1 << 40, 200];
        let expected = [1, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 0];
        assert_eq!(numbers.map(|number| u8::from(window.admit(number))), expected);
    }
}
