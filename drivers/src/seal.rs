//! Sealing: each packet is encrypted and authenticated with AEGIS-128L, or else carries a CRC.

use aegis::aegis128l::Aegis128L;
use unisono_uapi::Rank;
use unisono_uapi::control::JobKey;
use unisono_uapi::packet::{CRC_BYTES, HEADER_BYTES, TAG_BYTES};

/// One end of a flow of packets.
#[derive(Clone, Copy, Debug)]
pub struct Party {
    /// Its rank.
    pub rank: Rank,
    /// Its endpoint's incarnation.
    pub incarnation: u64,
}

/// Protects the packets that go one way between two endpoints on one lane.
#[derive(Clone)]
pub struct Seal(Method);

#[derive(Clone)]
enum Method {
    Aegis([u8; 16]),
    /// The CRC's first value, which ties it to the flow.
    Crc(u32),
}

impl std::fmt::Debug for Seal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Seal(..)")
    }
}

#[inline]
fn cipher(key: &[u8; 16], number: u64) -> Aegis128L<TAG_BYTES> {
    Aegis128L::new(key, &u128::from(number).to_le_bytes())
}

#[inline]
fn crc(initial: u32, bytes: &[u8]) -> [u8; CRC_BYTES] {
    let mut hasher = crc32fast::Hasher::new_with_initial(initial);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

impl Seal {
    /// The seal of one flow. No two flows share a key, so a packet's number is a safe nonce.
    pub fn derive(key: &JobKey, from: Party, to: Party, lane: u32, is_sealed: bool) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&key.0);
        hasher.update(if is_sealed { b"unisono packet key" } else { b"unisono packet crc" });
        for party in [from, to] {
            hasher.update(&party.rank.0.to_le_bytes()).update(&party.incarnation.to_le_bytes());
        }
        let mut derived = [0; 16];
        hasher.update(&lane.to_le_bytes()).finalize_xof().fill(&mut derived);
        Self(if is_sealed {
            Method::Aegis(derived)
        } else {
            Method::Crc(u128::from_le_bytes(derived) as u32)
        })
    }

    /// The size of the trailer.
    #[inline]
    pub fn trailer_bytes(&self) -> usize {
        match self.0 {
            Method::Aegis(_) => TAG_BYTES,
            Method::Crc(_) => CRC_BYTES,
        }
    }

    /// Seals a header and body in place, writing the trailer at the end of `packet`.
    #[inline]
    pub fn close(&self, number: u64, packet: &mut [u8]) {
        let (covered, trailer) = packet.split_at_mut(packet.len() - self.trailer_bytes());
        match &self.0 {
            Method::Aegis(key) => {
                let (header, body) = covered.split_at_mut(HEADER_BYTES);
                trailer.copy_from_slice(&cipher(key, number).encrypt_in_place(body, header));
            }
            Method::Crc(initial) => trailer.copy_from_slice(&crc(*initial, covered)),
        }
    }

    /// Verifies `packet` and opens it in place. Returns the length of its body.
    #[inline]
    pub fn open(&self, number: u64, packet: &mut [u8]) -> Option<usize> {
        let body_len = packet.len().checked_sub(HEADER_BYTES + self.trailer_bytes())?;
        let (covered, trailer) = packet.split_at_mut(HEADER_BYTES + body_len);
        let is_intact = match &self.0 {
            Method::Aegis(key) => {
                let (header, body) = covered.split_at_mut(HEADER_BYTES);
                cipher(key, number).decrypt_in_place(body, trailer.first_chunk()?, header).is_ok()
            }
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
            let seal = Seal::derive(&KEY, A, B, 0, is_sealed);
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
    fn no_other_flow_opens_a_packet() {
        for is_sealed in [true, false] {
            let packet = sealed_by(&Seal::derive(&KEY, A, B, 0, is_sealed));
            for other in [
                Seal::derive(&JobKey([8; 32]), A, B, 0, is_sealed),
                Seal::derive(&KEY, B, A, 0, is_sealed),
                Seal::derive(&KEY, Party { incarnation: 12, ..A }, B, 0, is_sealed),
                Seal::derive(&KEY, A, Party { incarnation: 12, ..B }, 0, is_sealed),
                Seal::derive(&KEY, A, B, 1, is_sealed),
                Seal::derive(&KEY, A, B, 0, !is_sealed),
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
