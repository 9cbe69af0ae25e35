//! Reliability and sealing, packet by packet, in virtual time.

use unisono_drivers::reliable::Reliable;
use unisono_drivers::sim::{Faults, Network, SimLink};
use unisono_drivers::{Flush, Loss, Nanos, Sink, Transport};
use unisono_uapi::Rank;

const A: Rank = Rank(0);
const B: Rank = Rank(1);
const DELAY: Nanos = 5_000;
const CLEAN: Faults =
    Faults { loss: 0.0, duplication: 0.0, reordering: 0.0, corruption: 0.0, delay: DELAY };

struct Count(usize);

impl Count {
    fn take_from(&mut self, end: &mut impl Transport) {
        while end.poll(None, self).is_some() {
            self.0 += 1;
        }
    }
}

impl Sink for Count {
    fn frame(&mut self, _peer: Rank, _frame: &[u8]) {
        self.0 += 1;
    }

    fn lost(&mut self, peer: Rank, loss: Loss) {
        panic!("lost {peer}: {loss:?}");
    }
}

struct Pair {
    network: Network,
    ends: [Reliable<SimLink>; 2],
    received: [Count; 2],
}

impl Pair {
    fn new(faults: Faults, is_sealed: bool) -> Self {
        let network = Network::new(9, 2, 1472, faults);
        Self {
            ends: [A, B].map(|rank| network.transport(1, rank, is_sealed)),
            network,
            received: [Count(0), Count(0)],
        }
    }

    fn send(&mut self, from: Rank, len: usize) -> bool {
        let end = &mut self.ends[from.index()];
        let is_taken = end.send(Rank(1 - from.0), len, |room| room.fill(b's')).is_ok();
        end.flush(Flush::UnlessBurst);
        is_taken
    }

    fn run_for(&mut self, span: Nanos) {
        for _ in 0..span / 1_000 {
            self.network.advance(1_000);
            for (end, count) in self.ends.iter_mut().zip(&mut self.received) {
                end.flush(Flush::All);
                end.attend(count);
                count.take_from(end);
            }
        }
    }

    /// The virtual time that `frames` full frames take.
    fn transfer(&mut self, frames: usize) -> Nanos {
        let (start, mut sent) = (self.network.now(), 0);
        while self.received[1].0 < frames {
            while sent < frames && self.send(A, 1384) {
                sent += 1;
            }
            self.run_for(1_000);
        }
        self.network.now() - start
    }
}

#[test]
fn a_ping_pong_costs_one_packet_a_message() {
    let mut pair = Pair::new(CLEAN, true);
    for round in 0..1000 {
        pair.send(Rank(round % 2), 24);
        pair.run_for(DELAY);
    }
    assert_eq!(pair.ends.each_ref().map(|end| end.counters().packets_sent), [500, 500]);
}

#[test]
fn a_burst_is_coalesced_and_spaced_sends_are_not() {
    for (gap, packets) in [(100, 23..=30), (10_000, 1000..=1000)] {
        let mut pair = Pair::new(CLEAN, true);
        for _ in 0..1000 {
            assert!(pair.send(A, 24));
            pair.network.advance(gap);
            pair.received[1].take_from(&mut pair.ends[1]);
            assert!(gap < 10_000 || !pair.ends[0].is_holding());
        }
        pair.run_for(100_000);
        assert_eq!(pair.received[1].0, 1000);
        let counters = pair.ends[0].counters();
        assert!(packets.contains(&counters.packets_sent), "{counters:?}");
    }
}

#[test]
fn a_clear_path_is_never_throttled_and_loss_costs_in_proportion() {
    let mut clean = Pair::new(CLEAN, true);
    let round_trips = clean.transfer(10_000) / (2 * DELAY);
    assert!(round_trips <= 10_000 / 256 + 10, "{round_trips}");
    assert_eq!(clean.ends[0].counters().retransmits, 0);
    let mut lossy = Pair::new(Faults { loss: 0.01, ..CLEAN }, true);
    let round_trips = lossy.transfer(10_000) / (2 * DELAY);
    let retransmits = lossy.ends[0].counters().retransmits;
    assert!(
        round_trips <= 1500 && (70..=150).contains(&retransmits),
        "{round_trips} {retransmits}"
    );
}

#[test]
fn a_long_partition_is_probed_gently_and_heals() {
    let mut pair = Pair::new(CLEAN, true);
    pair.network.partition(&[B]);
    (0..100).for_each(|_| assert!(pair.send(A, 1384)));
    pair.run_for(2_000_000_000);
    assert!(pair.ends[0].counters().retransmits < 20);
    pair.network.partition(&[]);
    pair.run_for(300_000_000);
    assert_eq!(pair.received[1].0, 100);
    assert!(pair.ends[0].is_settled());
}

#[test]
fn garbage_truncated_replayed_and_foreign_packets_are_dropped_and_counted() {
    for is_sealed in [true, false] {
        let mut pair = Pair::new(CLEAN, is_sealed);
        let mut stranger = pair.network.transport(2, A, is_sealed);
        pair.send(A, 100);
        let genuine = pair.network.tap(B).remove(0);
        assert_eq!(genuine.windows(8).any(|bytes| bytes == b"ssssssss"), !is_sealed);
        pair.run_for(DELAY);
        let mut inject = |datagram: &[u8]| {
            pair.network.inject(B, datagram);
            pair.run_for(DELAY);
            let counters = pair.ends[1].counters();
            [counters.malformed, counters.damaged, counters.replayed, counters.foreign]
        };
        assert_eq!(inject(b"garbage"), [1, 0, 0, 0]);
        assert_eq!(inject(&[genuine.clone(), vec![0; 2000]].concat()), [2, 0, 0, 0]);
        assert_eq!(inject(&genuine[..genuine.len() - 1]), [2, 1, 0, 0]);
        assert_eq!(inject(&genuine), [2, 1, 1, 0]);
        stranger.send(B, 8, |room| room.fill(0)).unwrap();
        stranger.flush(Flush::All);
        assert_eq!(inject(&[]), [3, 1, 1, 1]);
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..5_000 {
            let mut mutant = genuine[..rng.usize(1..=genuine.len())].to_vec();
            let at = rng.usize(..mutant.len());
            mutant[at] ^= rng.u8(1..);
            inject(&mutant);
        }
        assert_eq!(inject(&[]).iter().sum::<u64>(), 6 + 5_000 + 1);
        pair.send(A, 8);
        pair.run_for(DELAY);
        assert_eq!(pair.received[1].0, 2);
    }
}
