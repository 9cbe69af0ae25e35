//! A simulated network in virtual time, with seeded faults.

use crate::reliable::Reliable;
use crate::seal::{Identity, Party};
use crate::{Link, Nanos};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::rc::Rc;
use unisono_uapi::Rank;
use unisono_uapi::control::JobKey;

/// The seeds that a simulation is run with: `usual` many, or as many as `UNISONO_TEST_SEEDS` says.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    let count = std::env::var("UNISONO_TEST_SEEDS").ok();
    0..count.map_or(usual, |count| count.parse().expect("UNISONO_TEST_SEEDS is a number"))
}

/// What the network does to datagrams. Each chance is from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The chance that a datagram is lost.
    pub loss: f64,
    /// The chance that it arrives twice.
    pub duplication: f64,
    /// The chance that it takes up to ten times as long, so that others overtake it.
    pub reordering: f64,
    /// The chance that a bit is flipped or the end cut off.
    pub corruption: f64,
    /// The time from one rank to another.
    pub delay: Nanos,
}

#[derive(Debug)]
struct State {
    now: Nanos,
    rng: fastrand::Rng,
    faults: Faults,
    /// For each rank, its side of the partition.
    sides: Vec<bool>,
    /// For each rank, the datagrams on their way, by arrival time and then order of sending.
    queues: Vec<BTreeMap<(Nanos, u64), Vec<u8>>>,
    datagrams: u64,
}

impl State {
    fn happens(&mut self, chance: f64) -> bool {
        self.rng.f64() < chance
    }

    fn enqueue(&mut self, to: Rank, delay: Nanos, datagram: Vec<u8>) {
        self.datagrams += 1;
        self.queues[to.index()].insert((self.now + delay, self.datagrams), datagram);
    }

    fn carry(&mut self, from: Rank, to: Rank, datagram: &[u8]) {
        let faults = self.faults;
        if self.sides[from.index()] != self.sides[to.index()] || self.happens(faults.loss) {
            return;
        }
        for _ in 0..=u8::from(self.happens(faults.duplication)) {
            let mut copy = datagram.to_vec();
            if !copy.is_empty() && self.happens(faults.corruption) {
                let at = self.rng.usize(..copy.len());
                if self.rng.bool() { copy.truncate(at) } else { copy[at] ^= 1 << self.rng.u8(..8) }
            }
            let factor = if self.happens(faults.reordering) { self.rng.u64(2..=10) } else { 1 };
            self.enqueue(to, faults.delay * factor, copy);
        }
    }
}

/// A handle on a simulated network. The same seed and calls give the same run.
#[derive(Clone, Debug)]
pub struct Network {
    state: Rc<RefCell<State>>,
    datagram_limit: usize,
}

impl Network {
    /// A network of `ranks` that carries datagrams of up to `datagram_limit` bytes.
    pub fn new(seed: u64, ranks: usize, datagram_limit: usize, faults: Faults) -> Self {
        let state = State {
            now: 0,
            rng: fastrand::Rng::with_seed(seed),
            faults,
            sides: vec![false; ranks],
            queues: vec![BTreeMap::new(); ranks],
            datagrams: 0,
        };
        Self { state: Rc::new(RefCell::new(state)), datagram_limit }
    }

    /// `rank`'s link.
    pub fn link(&self, rank: Rank) -> SimLink {
        SimLink { network: self.clone(), rank }
    }

    /// `rank`'s transport in the job numbered `job`.
    pub fn transport(&self, job: u64, rank: Rank, is_sealed: bool) -> Reliable<SimLink> {
        let party = |rank: Rank| Party { rank, incarnation: rank.0.into() };
        let identity = Identity {
            job,
            key: JobKey([job as u8; 32]),
            own: party(rank),
            ranks: u32::MAX,
            is_sealed,
        };
        let ranks = self.state.borrow().sides.len();
        let mut transport = Reliable::new(self.link(rank), identity, ranks, self.datagram_limit);
        (0..ranks as u32).for_each(|peer| transport.meet(party(Rank(peer))));
        transport
    }

    /// Changes the faults for datagrams sent from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.state.borrow_mut().faults = faults;
    }

    /// Cuts `ranks` off from the rest. No ranks heals the network.
    pub fn partition(&self, ranks: &[Rank]) {
        let sides = &mut self.state.borrow_mut().sides;
        sides.fill(false);
        ranks.iter().for_each(|rank| sides[rank.index()] = true);
    }

    /// The virtual time.
    pub fn now(&self) -> Nanos {
        self.state.borrow().now
    }

    /// Lets time pass.
    pub fn advance(&self, by: Nanos) {
        self.state.borrow_mut().now += by;
    }

    /// How long until the next datagram arrives anywhere.
    pub fn until_next_arrival(&self) -> Option<Nanos> {
        let state = self.state.borrow();
        let next = state.queues.iter().filter_map(|queue| Some(queue.first_key_value()?.0.0)).min();
        next.map(|time| time.saturating_sub(state.now))
    }

    /// Delivers any bytes to `to` at once.
    pub fn inject(&self, to: Rank, datagram: &[u8]) {
        self.state.borrow_mut().enqueue(to, 0, datagram.to_vec());
    }

    /// Copies of the datagrams on their way to `to`.
    pub fn tap(&self, to: Rank) -> Vec<Vec<u8>> {
        self.state.borrow().queues[to.index()].values().cloned().collect()
    }
}

/// One rank's link to a [`Network`].
#[derive(Debug)]
pub struct SimLink {
    network: Network,
    rank: Rank,
}

impl Link for SimLink {
    fn now(&self) -> Nanos {
        self.network.now()
    }

    fn datagram_limit(&self, _peer: Rank) -> usize {
        self.network.datagram_limit
    }

    fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8])) {
        assert!(len <= self.network.datagram_limit);
        let mut datagram = vec![0; len];
        fill(&mut datagram);
        self.network.state.borrow_mut().carry(self.rank, peer, &datagram);
    }

    fn flush(&mut self) {}

    fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let state = &mut *self.network.state.borrow_mut();
        let next = state.queues[self.rank.index()].first_entry()?;
        (next.key().0 <= state.now).then(|| read(&next.remove()))
    }

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }
}
