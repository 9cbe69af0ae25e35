//! What every transport promises, checked on each.

#[path = "../support/hosts.rs"]
mod hosts;
mod verbs;

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use unisono_drivers::net::{Io, Net, Options, Port, Reach};
use unisono_drivers::seal::{Identity, Party};
use unisono_drivers::shm::{Listener, Shm};
use unisono_drivers::sim::{Faults, Network};
use unisono_drivers::xdp::{self, Broker, Grant, Lease};
use unisono_drivers::{Flush, Loss, Refusal, Sink, Transport, random, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::JobKey;
use unisono_uapi::net::XdpMode;

const A: Rank = Rank(0);
const B: Rank = Rank(1);

#[derive(Default)]
struct Inbox {
    frames: Vec<Vec<u8>>,
    losses: Vec<(Rank, Loss)>,
    returned: Vec<(u32, bool)>,
    /// Whether it takes one frame a turn, and not all that wait.
    is_slow: bool,
}

impl Sink for Inbox {
    fn frame(&mut self, _peer: Rank, frame: &[u8]) {
        assert!(frame.as_ptr().addr().is_multiple_of(8));
        self.frames.push(frame.to_vec());
    }

    fn returned(&mut self, loan: u32, is_fetched: bool) {
        self.returned.push((loan, is_fetched));
    }

    fn lost(&mut self, peer: Rank, loss: Loss) {
        self.losses.push((peer, loss));
    }
}

impl Inbox {
    fn take_turn(&mut self, end: &mut impl Transport) {
        end.flush(Flush::All);
        end.attend(self);
        while let Some((peer, frame)) = end.poll(None, self) {
            self.frame(peer, frame);
            if self.is_slow {
                break;
            }
        }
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
            self.at_a.take_turn(&mut self.a);
            self.at_b.take_turn(&mut self.b);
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
            let is_readable = |end: &T| unsafe { unix::sleep_on(&end.descriptors(), Some(0)) };
            // A transport that asks for a mere nap is not ready to be woken. RDMA's grow to 10 ms.
            let may_sleep = |end: &mut T| end.arm().is_none_or(|safe| safe > 10_000_000);
            self.run_until(|bench| may_sleep(&mut bench.b) && !is_readable(&bench.b));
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
    let (mut pair, names) = unmet_shm_pair(jobs);
    pair[0].meet(B, names[1]);
    pair[1].meet(A, names[0]);
    pair
}

fn unmet_shm_pair(jobs: [u64; 2]) -> ([Shm; 2], [u64; 2]) {
    let names = [(); 2].map(|()| u64::from_le_bytes(random().unwrap()));
    let end = |rank: Rank| {
        Shm::new(Listener::bind(names[rank.index()]).unwrap(), jobs[rank.index()], rank, 2, 2)
            .unwrap()
    };
    ([A, B].map(end), names)
}

#[test]
fn shm_keeps_a_ring_that_comes_before_the_news_of_its_sender() {
    let ([mut a, mut b], names) = unmet_shm_pair([1, 1]);
    a.meet(B, names[1]);
    send(&mut a, B, b"early").unwrap();
    let mut inbox = Inbox::default();
    b.attend(&mut inbox);
    assert_eq!(b.poll(None, &mut inbox), None);
    b.meet(A, names[0]);
    assert_eq!(b.poll(None, &mut inbox), Some((A, &b"early"[..])));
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

#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Udp,
    Xdp,
    Tcp,
}

fn port_options(is_apart: bool, lane: Lane, io: Io, is_sealed: bool) -> Options<'static> {
    Options {
        reach: if is_apart { Reach::AllBut(&[]) } else { Reach::Loopback },
        ports: None,
        has_datagrams: lane != Lane::Tcp,
        has_streams: lane == Lane::Tcp,
        may_bypass: lane == Lane::Xdp,
        is_for_neighbours: !is_apart,
        is_sealed,
        io,
    }
}

fn party(rank: Rank) -> Party {
    Party { rank, incarnation: 5 + u64::from(rank.0) }
}

fn identity(rank: Rank, is_sealed: bool) -> Identity {
    Identity { job: 1, key: JobKey([1; 32]), own: party(rank), ranks: u32::MAX, is_sealed }
}

fn net_pair(is_apart: bool, lanes: [Lane; 2], io: Io, is_sealed: bool) -> ([Net; 2], Vec<Lease>) {
    let open = |rank: Rank| {
        let options = port_options(is_apart, lanes[rank.index()], io, is_sealed);
        (rank, on_host(is_apart, rank, || Port::open(&options).unwrap()))
    };
    let ports = [A, B].map(open);
    let cards = ports.each_ref().map(|(_, port)| port.card().clone());
    let mut leases = Vec::new();
    let ends = ports.map(|(rank, port)| {
        let other = Rank(1 - rank.0);
        let mut net = Net::new(port, identity(rank, is_sealed), 2, 60_000_000_000).unwrap();
        net.meet(party(other), &cards[other.index()], !is_apart).unwrap();
        if lanes[rank.index()] == Lane::Xdp {
            let link = net.link_mut();
            on_host(is_apart, rank, || {
                let (lease, grant) =
                    Broker::default().grant("eth0", &Default::default(), link.socket()).unwrap();
                link.adopt_queue(grant).unwrap();
                leases.push(lease);
            });
        }
        net
    });
    (ends, leases)
}

/// Polls each end so often that it takes to io_uring, where it may.
fn spin(mut ends: [Net; 2]) -> [Net; 2] {
    for end in &mut ends {
        (0..5000).for_each(|_| assert_eq!(end.poll(None, &mut Inbox::default()), None));
    }
    ends
}

#[test]
fn udp_conforms_on_sockets_and_on_io_uring() {
    for io in [Io::Sockets, Io::Uring] {
        Bench::new(spin(net_pair(false, [Lane::Udp; 2], io, true).0), None).conform();
    }
}

#[test]
fn an_idle_network_wakes_its_sleeper_to_renew_the_watch() {
    let ([mut idle, _peer], _) = net_pair(false, [Lane::Udp; 2], Io::Sockets, true);
    assert!(idle.arm().is_some_and(|sleep| sleep < 1_000_000_000));
}

#[test]
fn a_ring_passes_to_the_thread_that_polls() {
    let ends = spin(net_pair(false, [Lane::Udp; 2], Io::Uring, true).0);
    let mut bench = Bench::new(ends, None);
    for _ in 0..3 {
        let [a, b] = [bench.a, bench.b];
        let elsewhere = move || {
            let mut bench = Bench::new([a, b], None);
            bench.frames_of_every_size_arrive_once_and_in_order_both_ways();
            spin([bench.a, bench.b])
        };
        bench = Bench::new(std::thread::spawn(elsewhere).join().unwrap(), None);
        bench.frames_of_every_size_arrive_once_and_in_order_both_ways();
    }
}

#[test]
fn tcp_conforms_sealed_and_not() {
    for is_sealed in [true, false] {
        Bench::new(net_pair(false, [Lane::Tcp; 2], Io::Auto, is_sealed).0, None).conform();
    }
}

#[test]
fn xdp_conforms_with_itself_and_with_udp_over_ipv4_and_ipv6() {
    let Some(_) = hosts::among_hosts("pair") else { return };
    let to_ipv6 = "for i in 1 2; do
        ip -n h$i address flush eth0 scope global
        ip -n h$i address add 2001:db8::$i/64 dev eth0 nodad
    done";
    for change in ["true", to_ipv6] {
        hosts::shell(change);
        for lanes in [[Lane::Xdp, Lane::Xdp], [Lane::Xdp, Lane::Udp], [Lane::Udp, Lane::Xdp]] {
            let (ends, _leases) = net_pair(true, lanes, Io::Auto, true);
            let Bench { a, b, .. } = Bench::new(spin(ends), None).conform();
            for (end, lane) in [a, b].iter().zip(lanes) {
                let counters = end.datagrams().counters();
                let is_all_bypassed =
                    end.datagrams().link().bypassed() >= counters.packets_received;
                assert_eq!(is_all_bypassed, lane == Lane::Xdp, "{counters:?}");
                assert_eq!((counters.damaged, counters.malformed), (0, 0));
            }
        }
    }
}

#[test]
fn xdp_passes_other_traffic_and_yields_to_another_program() {
    let Some(_) = hosts::among_hosts("pair") else { return };
    let _ends = net_pair(true, [Lane::Xdp; 2], Io::Auto, true);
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
    let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    let refusal = Broker::default().grant("eth0", &Default::default(), socket.as_fd()).unwrap_err();
    assert!(refusal.to_string().contains("another XDP program"), "{refusal}");
    assert!(attached.contains("xdpgeneric") && hosts::shell("ip link show eth0") == attached);
}

#[test]
fn a_broker_gives_each_port_its_own_queue_and_says_what_the_interface_lacks() {
    let Some(_) = hosts::among_hosts("pair") else { return };
    hosts::shell("ip link add wide numrxqueues 2 numtxqueues 2 type veth peer name far numrxqueues 2 numtxqueues 2
        ip address add 198.19.0.1/24 dev wide; ip link set wide up; ip link set far up");
    let options =
        xdp::Options { mode: XdpMode::ZeroCopy, busy_poll: true, steer: true, queues: Vec::new() };
    let mut broker = Broker::default();
    let mut grant = |address: &str| {
        broker.grant("wide", &options, std::net::UdpSocket::bind(address).unwrap().as_fd())
    };
    assert!(grant("127.0.0.1:0").unwrap_err().to_string().contains("does not hold a UDP port"));
    let granted = [(); 2].map(|()| grant("0.0.0.0:0").unwrap());
    for (queue, (_, Grant { terms, .. })) in (0..).zip(&granted) {
        assert_eq!(
            (terms.queue, terms.mode, terms.is_busy_polled, terms.is_steered),
            (queue, XdpMode::Native, true, false)
        );
        let lacks = terms.shortfalls.join("; ");
        assert!(lacks.contains("no zero-copy") && lacks.contains("no flow steering"), "{lacks}");
    }
    assert!(grant("0.0.0.0:0").unwrap_err().to_string().contains("no queue left"));
    drop(granted);
    assert_eq!(grant("0.0.0.0:0").unwrap().1.terms.queue, 0);
}
