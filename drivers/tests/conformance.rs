//! What every transport promises, checked on each.

#[path = "support/hosts.rs"]
mod hosts;

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use unisono_drivers::net::{NetLink, Port, Reach};
use unisono_drivers::reliable::{Identity, Reliable};
use unisono_drivers::shm::{Listener, Shm};
use unisono_drivers::sim::{Faults, Network};
use unisono_drivers::{Flush, Loss, Refusal, Sink, Transport, random, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::JobKey;

const A: Rank = Rank(0);
const B: Rank = Rank(1);

#[derive(Default)]
struct Inbox {
    frames: Vec<Vec<u8>>,
    losses: Vec<(Rank, Loss)>,
    /// Whether it takes one frame a turn, and not all that wait.
    is_slow: bool,
}

impl Sink for Inbox {
    fn frame(&mut self, _peer: Rank, frame: &[u8]) {
        assert!(frame.as_ptr().addr().is_multiple_of(8));
        self.frames.push(frame.to_vec());
    }

    fn lost(&mut self, peer: Rank, loss: Loss) {
        self.losses.push((peer, loss));
    }
}

struct Bench<T> {
    a: T,
    b: T,
    at_a: Inbox,
    at_b: Inbox,
    /// Present if time is virtual.
    network: Option<Network>,
}

fn send(from: &mut impl Transport, to: Rank, frame: &[u8]) -> Result<(), Refusal> {
    from.send(to, frame.len(), |room| {
        assert!(room.as_ptr().addr().is_multiple_of(8));
        room.copy_from_slice(frame);
    })
}

impl<T: Transport> Bench<T> {
    fn new([a, b]: [T; 2], network: Option<Network>) -> Self {
        Self { a, b, at_a: Inbox::default(), at_b: Inbox::default(), network }
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "no progress");
            for (end, inbox) in [(&mut self.a, &mut self.at_a), (&mut self.b, &mut self.at_b)] {
                end.flush(Flush::All);
                end.attend(inbox);
                while let Some((peer, frame)) = end.poll(None, inbox) {
                    inbox.frame(peer, frame);
                    if inbox.is_slow {
                        break;
                    }
                }
            }
            self.network.iter().for_each(|network| network.advance(5_000));
        }
    }

    fn frames_of_every_size_arrive_once_and_in_order_both_ways(&mut self) {
        let mut rng = fastrand::Rng::with_seed(3);
        let limit = self.a.frame_limit(B).min(self.b.frame_limit(A));
        let lens: Vec<_> = (0..=130)
            .chain([limit, limit - 1])
            .chain((0..1500).map(|_| rng.usize(..=limit.min(9000))))
            .collect();
        let frames: Vec<Vec<u8>> =
            lens.iter().map(|&len| (0..len).map(|_| rng.u8(..)).collect()).collect();
        let mut next = [0, 0];
        self.run_until(|bench| {
            for (next, (from, to)) in next.iter_mut().zip([(&mut bench.a, B), (&mut bench.b, A)]) {
                *next += frames[*next..]
                    .iter()
                    .take_while(|frame| send(from, to, frame).is_ok())
                    .count();
            }
            bench.at_a.frames.len().min(bench.at_b.frames.len()) >= frames.len()
                && bench.a.is_settled()
                && bench.b.is_settled()
        });
        assert!(std::mem::take(&mut self.at_a.frames) == frames);
        assert!(std::mem::take(&mut self.at_b.frames) == frames);
    }

    fn it_says_full_rather_than_queueing(&mut self) {
        let numbered = |number: u64| number.to_le_bytes().repeat(8);
        let taken = (0..1_000_000)
            .take_while(|&number| send(&mut self.a, B, &numbered(number)).is_ok())
            .count();
        assert_eq!(send(&mut self.a, B, &numbered(0)), Err(Refusal::Full));
        self.at_b.is_slow = true;
        self.run_until(|bench| bench.at_b.frames.len() == taken && bench.a.is_settled());
        self.at_b.is_slow = false;
        assert!(self.at_b.frames.drain(..).eq((0..taken as u64).map(numbered)));
    }

    fn a_panic_while_filling_sends_nothing(&mut self) {
        let attempt = std::panic::AssertUnwindSafe(|| {
            self.a.send(B, 100, |_| std::panic::resume_unwind(Box::new(())))
        });
        assert!(std::panic::catch_unwind(attempt).is_err());
        send(&mut self.a, B, b"after").unwrap();
        self.run_until(|bench| !bench.at_b.frames.is_empty() && bench.a.is_settled());
        assert_eq!(std::mem::take(&mut self.at_b.frames), [b"after"]);
    }

    fn a_lone_frame_leaves_at_once_and_wakes_a_sleeper(&mut self) {
        self.run_until(|bench| bench.b.arm() != Some(0));
        if self.network.is_none() {
            // SAFETY: the transport keeps its descriptors open.
            self.run_until(|bench| {
                bench.b.arm() != Some(0)
                    && !unsafe { unix::sleep_on(&bench.b.descriptors(), Some(0)) }
            });
        }
        send(&mut self.a, B, b"wake").unwrap();
        self.a.flush(Flush::UnlessBurst);
        assert!(!self.a.is_holding());
        if self.network.is_none() {
            // SAFETY: the transport keeps its descriptors open.
            assert!(unsafe { unix::sleep_on(&self.b.descriptors(), Some(20_000_000_000)) });
        }
        self.b.disarm();
        self.run_until(|bench| !bench.at_b.frames.is_empty() && bench.a.is_settled());
        assert_eq!(std::mem::take(&mut self.at_b.frames), [b"wake"]);
    }

    fn forgetting_a_peer_yields_its_last_frames_and_refuses_more(&mut self) {
        self.at_b.is_slow = true;
        (0..3).for_each(|number| send(&mut self.a, B, &[number]).unwrap());
        self.run_until(|bench| !bench.at_b.frames.is_empty());
        self.b.forget(A, &mut self.at_b);
        assert_eq!(self.at_b.frames, [[0], [1], [2]]);
        assert_eq!(send(&mut self.b, A, b"late"), Err(Refusal::Dead));
    }

    fn conform(mut self) -> Self {
        self.frames_of_every_size_arrive_once_and_in_order_both_ways();
        self.it_says_full_rather_than_queueing();
        self.a_panic_while_filling_sends_nothing();
        self.a_lone_frame_leaves_at_once_and_wakes_a_sleeper();
        assert_eq!((&self.at_a.losses, &self.at_b.losses), (&vec![], &vec![]));
        self.forgetting_a_peer_yields_its_last_frames_and_refuses_more();
        self
    }
}

fn shm_pair(jobs: [u64; 2]) -> [Shm; 2] {
    let names = [(); 2].map(|()| Some(u64::from_le_bytes(random().unwrap())));
    [A, B].map(|rank| {
        Shm::new(
            Listener::bind(names[rank.index()].unwrap()).unwrap(),
            jobs[rank.index()],
            rank,
            &names,
        )
        .unwrap()
    })
}

#[test]
fn shm_conforms() {
    Bench::new(shm_pair([1, 1]), None).conform();
}

#[test]
fn shm_reports_a_peer_that_ends_only_after_its_frames() {
    let [mut a, mut b] = shm_pair([1, 1]);
    send(&mut a, B, b"last words").unwrap();
    drop(a);
    let mut inbox = Inbox::default();
    assert_eq!(send(&mut b, A, b"anyone?"), Err(Refusal::Dead));
    b.attend(&mut inbox);
    assert_eq!(
        (inbox.frames, inbox.losses),
        (vec![b"last words".to_vec()], vec![(A, Loss::Disconnected)])
    );
}

#[test]
fn shm_takes_no_ring_from_another_job() {
    let mut bench = Bench::new(shm_pair([1, 2]), None);
    send(&mut bench.a, B, b"stranger").unwrap();
    bench.run_until(|bench| !bench.at_a.losses.is_empty());
    assert!(bench.at_b.frames.is_empty() && bench.at_b.losses.is_empty());
}

#[test]
fn the_simulated_link_conforms_with_and_without_faults() {
    let rough =
        Faults { loss: 0.2, duplication: 0.1, reordering: 0.2, corruption: 0.1, delay: 10_000 };
    for (faults, is_sealed) in [(Faults::default(), true), (rough, true), (rough, false)] {
        let network = Network::new(4, 2, 1472, faults);
        Bench::new([A, B].map(|rank| network.transport(1, rank, is_sealed)), Some(network))
            .conform();
    }
}

/// Runs `work` with this thread on the test host of `rank`, if there are hosts.
fn on_host<R: Send>(is_apart: bool, rank: Rank, work: impl FnOnce() -> R + Send) -> R {
    let move_and_work = || {
        if is_apart {
            let namespace = std::fs::File::open(format!("/run/netns/h{}", rank.0 + 1)).unwrap();
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        }
        work()
    };
    std::thread::scope(|threads| threads.spawn(move_and_work).join().unwrap())
}

fn net_pair(is_apart: bool, bypasses: [bool; 2]) -> [Reliable<NetLink>; 2] {
    let reach = if is_apart { Reach::Any } else { Reach::Loopback };
    let ports = [A, B].map(|rank| {
        (rank, on_host(is_apart, rank, || Port::open(reach, bypasses[rank.index()]).unwrap()))
    });
    let cards = ports.each_ref().map(|(_, port)| port.card(true, false).unwrap());
    ports.map(|(rank, mut port)| {
        let other = Rank(1 - rank.0);
        let interface =
            port.find_peers([(other, &cards[other.index()], !is_apart)].into_iter()).unwrap();
        let open_queue =
            |interface| on_host(is_apart, rank, || port.open_queue(&interface, 2).unwrap());
        let queue = interface.filter(|_| bypasses[rank.index()]).map(open_queue);
        let identity = Identity {
            job: 1,
            key: JobKey([1; 32]),
            rank,
            incarnations: vec![5, 6],
            is_sealed: true,
        };
        let limit = port.datagram_limit();
        Reliable::new(port.into_link(queue), identity, limit)
    })
}

#[test]
fn udp_conforms() {
    Bench::new(net_pair(false, [false; 2]), None).conform();
}

#[test]
fn xdp_conforms_with_itself_and_with_udp() {
    let Some(_) = hosts::among_hosts("pair") else { return };
    for bypasses in [[true, true], [true, false], [false, true]] {
        let Bench { a, b, .. } = Bench::new(net_pair(true, bypasses), None).conform();
        for (end, bypasses) in [a, b].iter().zip(bypasses) {
            let counters = end.counters();
            assert_eq!(
                end.link().bypassed() >= counters.packets_received,
                bypasses,
                "{counters:?}"
            );
            assert_eq!((counters.damaged, counters.malformed), (0, 0));
        }
    }
}

#[test]
fn xdp_passes_other_traffic_and_yields_to_another_program() {
    let Some(_) = hosts::among_hosts("pair") else { return };
    let _ends = net_pair(true, [true, true]);
    let bind = |rank: Rank| {
        on_host(true, rank, || {
            std::net::UdpSocket::bind((Ipv4Addr::new(198, 18, 0, rank.0 as u8 + 1), 0)).unwrap()
        })
    };
    let (from, to) = (bind(A), bind(B));
    to.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    for len in [0, 10, 5000] {
        from.send_to(&vec![1; len], to.local_addr().unwrap()).unwrap();
        assert_eq!(to.recv(&mut [0; 9000]).unwrap(), len);
    }
    let attached = hosts::shell("ip link show eth0");
    let interface =
        unisono_drivers::net::Netlink::open().unwrap().interfaces().unwrap().pop().unwrap();
    let refusal = Port::open(Reach::Any, true).unwrap().open_queue(&interface, 2).unwrap_err();
    assert!(refusal.to_string().contains("another XDP program"), "{refusal}");
    assert!(attached.contains("xdpgeneric") && hosts::shell("ip link show eth0") == attached);
}
