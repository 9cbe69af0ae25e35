//! The verbs transport on the devices of `scripts/with-rdma`: the common suite, and its own promises.

use super::*;
use std::task::Poll;
use unisono_drivers::Lent;
use unisono_drivers::shm::Heap;
use unisono_drivers::verbs::{self, Ports, RingUse, Verbs};
use unisono_uapi::frame::Location;
use unisono_uapi::net::NetCard;

const LOAN: u32 = 7;

fn on(ports: &str) -> verbs::Options {
    verbs::Options { ports: ports.split(',').map(Into::into).collect(), ..Default::default() }
}

/// Ends that have all met, one for each of `options`.
fn ends(options: &[verbs::Options]) -> Vec<Verbs> {
    let ranks = options.len();
    let open = |(rank, options)| {
        let port = Port::open(&port_options(false, Lane::Udp, Io::Sockets, true)).unwrap();
        let ports = Ports::open(options, ranks).unwrap();
        let card = NetCard { rdma_ports: ports.cards(), ..port.card().clone() };
        let net = Net::new(port, identity(Rank(rank), true), ranks, 60_000_000_000).unwrap();
        (Verbs::new(ports, net, ranks, true).unwrap(), card)
    };
    let (mut ends, cards): (Vec<_>, Vec<_>) = (0..).zip(options).map(open).unzip();
    for (rank, end) in (0..).zip(&mut ends) {
        for (peer, card) in (0..).zip(&cards).filter(|(peer, _)| *peer != rank) {
            end.meet(party(Rank(peer)), card, true).unwrap();
        }
    }
    ends
}

fn pair(options: [verbs::Options; 2]) -> Bench<Verbs> {
    Bench::new(ends(&options).try_into().unwrap(), None)
}

/// A pair that `a` alone has made contact on, once all `rails` work.
fn connected(options: [verbs::Options; 2], rails: usize) -> Bench<Verbs> {
    let mut bench = pair(options);
    bench.run_until(|bench| send(&mut bench.a, B, b"first").is_ok());
    if rails > 1 {
        let mut byte = 0;
        bench.expose(Lent { start: &raw mut byte, len: 1, segment: None });
        bench.recall();
    }
    bench.run_until(|bench| {
        let working = [bench.a.report(B), bench.b.report(A)].map(|it| it.rails.len());
        working == [rails; 2] && bench.at_b.frames == [b"first"]
    });
    bench.at_b.frames.clear();
    bench
}

fn ringed_pair() -> Bench<Verbs> {
    connected([(); 2].map(|()| verbs::Options { ring: RingUse::On, ..on("rxe0") }), 1)
}

impl Bench<Verbs> {
    fn round_trips(&mut self, count: usize) {
        for _ in 0..count {
            send(&mut self.a, B, &[1; 24]).unwrap();
            self.run_until(|bench| bench.at_b.frames.pop().is_some());
            send(&mut self.b, A, &[2; 24]).unwrap();
            self.run_until(|bench| bench.at_a.frames.pop().is_some());
        }
    }

    /// Has `a` open `memory` to `b`.
    fn expose(&mut self, memory: Lent<'_>) -> Location {
        let mut location = Poll::Pending;
        self.run_until(|bench| {
            // SAFETY: the tests' memory outlives their benches, or the recall.
            location = unsafe { bench.a.expose(B, LOAN, memory) }.unwrap();
            location.is_ready()
        });
        let Poll::Ready(location) = location else { unreachable!() };
        location
    }

    fn recall(&mut self) {
        self.a.recall(LOAN);
        self.run_until(|bench| bench.at_a.returned.pop() == Some((LOAN, false)));
    }

    /// What `b` gets by reading `len` bytes there, if it may.
    fn fetch(&mut self, from: Location, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let into = Lent { start: bytes.as_mut_ptr(), len, segment: None };
        // SAFETY: the bytes are left alone until the loan is returned.
        assert!(unsafe { self.b.fetch(A, LOAN, from, into) });
        self.run_until(|bench| !bench.at_b.returned.is_empty());
        (self.at_b.returned.pop() == Some((LOAN, true))).then_some(bytes)
    }
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn verbs_conforms_when_both_sides_start_at_once() {
    let Bench { a, .. } = pair([on("rxe0"), on("rxe0")]).conform();
    let counters = a.counters();
    assert!(counters.inline > 0 && counters.requests > counters.posts, "{counters:?}");
    // Soft-RoCE does not promise to write in order.
    assert_eq!((counters.ring_writes, counters.registrations), (0, 0));
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn verbs_conforms_with_rings_across_a_link_with_a_path_of_its_own() {
    let options = |ports| verbs::Options {
        ring: RingUse::On,
        mtu: Some(2048),
        partition: Some(0x7fff),
        service_level: 3,
        traffic_class: 106,
        ..on(ports)
    };
    let mut bench = connected([options("v0"), options("rxe1:1")], 1);
    bench.round_trips(100);
    assert!(bench.a.counters().ring_writes > 0);
    bench.conform();
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_short_message_costs_one_post_and_few_ask_for_a_completion() {
    for ring in [RingUse::Off, RingUse::On] {
        let mut bench = connected([(); 2].map(|()| verbs::Options { ring, ..on("rxe0") }), 1);
        bench.round_trips(100);
        let before = bench.a.counters();
        bench.round_trips(700);
        let after = bench.a.counters();
        let more =
            |count: fn(&unisono_uapi::verbs::RdmaCounters) -> u64| count(&after) - count(&before);
        // A machine that stalls for a tenth of a second makes a ring look idle, and it is reopened.
        let slack = if ring == RingUse::On { 10 } else { 0 };
        assert!((700..=700 + slack).contains(&more(|it| it.posts)), "{before:?} {after:?}");
        assert_eq!([more(|it| it.requests), more(|it| it.inline)], [more(|it| it.posts); 2]);
        assert!(more(|it| it.signalled) <= 100 + slack && more(|it| it.registrations) == 0);
        assert_eq!(more(|it| it.ring_writes) > 350, ring == RingUse::On, "{before:?} {after:?}");
    }
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_ring_is_closed_for_a_sleep_and_opened_again_for_a_busy_peer() {
    let mut bench = ringed_pair();
    for _ in 0..3 {
        let before = bench.a.counters().ring_writes;
        bench.round_trips(100);
        assert!(bench.a.counters().ring_writes > before);
        // The writer has not heard of the closing, so its next frame wakes nobody.
        let nap = std::iter::repeat_with(|| bench.b.arm()).take(100).find(|&it| it != Some(0));
        assert!(matches!(nap, Some(Some(..=10_000_000))), "{nap:?}");
        bench.a_lone_frame_leaves_at_once_and_wakes_a_sleeper();
    }
    assert_eq!(bench.b.counters().registrations, 1);
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn order_holds_while_rings_open_and_close_under_traffic_both_ways() {
    let mut bench = ringed_pair();
    let mut rng = fastrand::Rng::with_seed(8);
    let frame = |number: usize| {
        vec![number as u8; if number.is_multiple_of(23) { 900 } else { number % 40 }]
    };
    let mut sent = [0; 2];
    bench.run_until(|bench| {
        for (sent, (end, to)) in sent.iter_mut().zip([(&mut bench.a, B), (&mut bench.b, A)]) {
            if rng.u32(..60) == 0 {
                end.arm();
                end.disarm();
            }
            for _ in 0..rng.u32(..4) {
                *sent += usize::from(*sent < 3000 && send(end, to, &frame(*sent)).is_ok());
                end.flush(Flush::All);
            }
        }
        assert_eq!((&bench.at_a.losses, &bench.at_b.losses), (&vec![], &vec![]));
        bench.at_a.frames.len() + bench.at_b.frames.len() == 6000
    });
    for (end, inbox) in [(bench.a, bench.at_a), (bench.b, bench.at_b)] {
        assert!(inbox.frames.into_iter().eq((0..3000).map(frame)));
        assert!((100..2500).contains(&end.counters().ring_writes), "{:?}", end.counters());
    }
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_key_opens_only_the_offered_bytes_and_only_until_the_loan_ends() {
    const LEN: usize = 5000;
    let mut heap = Heap::default();
    let (block, mut ordinary) = (heap.alloc(4 * LEN).unwrap(), vec![0; 4 * LEN]);
    for (start, segment) in [(ordinary.as_mut_ptr(), None), (block.start(), Some(block.segment()))]
    {
        // SAFETY: both have that room.
        unsafe { start.write_bytes(9, 4 * LEN) };
        let memory = Lent { start: start.wrapping_add(LEN), len: LEN, segment };
        for (shift, is_recalled) in [(-1, false), (1, false), (0, true)] {
            let mut bench = connected([on("rxe0"), on("rxe0")], 1);
            let mut location = bench.expose(memory);
            assert_eq!(bench.fetch(location, LEN), Some(vec![9; LEN]));
            if is_recalled {
                bench.recall();
            }
            location.offset = location.offset.get().wrapping_add_signed(shift).into();
            assert_eq!(bench.fetch(location, LEN), None);
            bench.run_until(|bench| !bench.at_b.losses.is_empty());
            let loss = &bench.at_b.losses[0].1;
            assert!(matches!(loss, Loss::Broken(why) if why.contains("access")), "{loss:?}");
        }
    }
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_library_buffer_is_registered_once_until_its_pages_are_given_back() {
    const LEN: usize = 64 << 10;
    let mut bench = connected([on("rxe0"), on("rxe0")], 1);
    let mut heap = Heap::default();
    let mut transfer = |heap: &mut Heap, byte| {
        let block = heap.alloc(LEN).unwrap();
        // SAFETY: the block is ours.
        unsafe { block.start().write_bytes(byte, LEN) };
        let location =
            bench.expose(Lent { start: block.start(), len: LEN, segment: Some(block.segment()) });
        assert!(bench.fetch(location, LEN) == Some(vec![byte; LEN]));
        bench.recall();
        (block, bench.a.counters().registrations)
    };
    let (first, _) = transfer(&mut heap, 1);
    let start = first.start();
    drop(first);
    for byte in 2..5 {
        assert_eq!(transfer(&mut heap, byte).1, 1);
    }
    // With this much idle already, the heap gives the block's pages back.
    let (block, _) = transfer(&mut heap, 5);
    drop(heap.alloc(256 << 20).unwrap());
    heap.trim();
    drop(block);
    heap.trim();
    let (again, registrations) = transfer(&mut heap, 6);
    assert_eq!((again.start(), registrations), (start, 2));
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_read_longer_than_the_device_allows_is_split_and_striped() {
    // Soft-RoCE takes messages of up to 8 MiB.
    let mut payload = vec![0; (9 << 20) + 13];
    fastrand::Rng::with_seed(5).fill(&mut payload);
    let mut bench = connected([on("rxe0,rxe2"), on("rxe3,rxe1")], 2);
    let location =
        bench.expose(Lent { start: payload.as_mut_ptr(), len: payload.len(), segment: None });
    assert!(bench.fetch(location, payload.len()).is_some_and(|bytes| bytes == payload));
    let rails = bench.b.report(A).rails;
    assert!(rails.iter().all(|(_, bytes)| *bytes >= 1 << 20), "{rails:?}");
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn an_idle_peer_takes_under_16_kib() {
    const RANKS: u32 = 12;
    let resident_bytes = || {
        let totals = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let kib = totals.lines().find_map(|line| line.strip_prefix("Rss:")).unwrap();
        kib.trim_end_matches("kB").trim().parse::<u32>().unwrap() << 10
    };
    let mut ends = ends(&vec![on("rxe0,rxe2"); RANKS as usize]);
    let mut connect = |step: u32| {
        let (mut unsent, mut inbox) = (vec![true; RANKS as usize], Inbox::default());
        let deadline = Instant::now() + Duration::from_secs(60);
        while inbox.frames.len() < RANKS as usize || !ends.iter().all(Verbs::is_settled) {
            assert!(Instant::now() < deadline, "no progress");
            for ((rank, end), is_unsent) in (0..).zip(&mut ends).zip(&mut unsent) {
                *is_unsent =
                    *is_unsent && send(end, Rank((rank + step) % RANKS), b"hello").is_err();
                inbox.take_turn(end);
            }
        }
    };
    // The first two peers of each end pay for what all share.
    connect(1);
    let before = resident_bytes();
    (2..RANKS).for_each(connect);
    let each = (resident_bytes() - before) / (RANKS * (RANKS - 3));
    println!("{each} bytes for each idle peer");
    assert!(each < 16 << 10, "{each} bytes");
}
