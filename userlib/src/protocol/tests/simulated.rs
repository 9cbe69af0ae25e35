//! Whole jobs on the simulated network. Each rank sleeps whenever the engine says it may, so a
//! forgotten timer or wake-up shows as a stall.

use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, Mode, OpId, Region};
use crate::{Error, Filter, Label, Source};
use fastrand::Rng;
use std::collections::VecDeque;
use unisono_drivers::reliable::Reliable;
use unisono_drivers::sim::{Faults, Network, SimLink};
use unisono_drivers::{Flush, Nanos, Transport};
use unisono_uapi::frame::{CREDIT_WINDOW, EAGER_LIMIT};
use unisono_uapi::{Context, Rank, Tag};

const RANKS: u32 = 3;
const MESSAGES_PER_RANK: u64 = 40;
const LONGEST: usize = EAGER_LIMIT + 9000;
const TIME_LIMIT: Nanos = 120_000_000_000;

#[derive(Clone, Copy)]
struct Message {
    from: Rank,
    to: Rank,
    label: Label,
    len: usize,
    /// Unique, and the seed of the payload.
    id: u64,
    mode: Mode,
    is_cancelled: bool,
}

impl Message {
    fn random(rng: &mut Rng, from: Rank, id: u64) -> Self {
        let len = match rng.u32(..20) {
            0..=1 => rng.usize(EAGER_LIMIT - 9000..=LONGEST),
            2..=6 => rng.usize(..6000),
            _ => rng.usize(..24),
        };
        let to = Rank((from.0 + rng.u32(1..RANKS)) % RANKS);
        let is_cancelled = rng.u32(..12) == 0;
        let mode =
            if is_cancelled || rng.u32(..5) == 0 { Mode::Synchronous } else { Mode::Standard };
        // Context 2 has no receives, so a cancellation there must succeed.
        let context = if is_cancelled { 2 } else { rng.u32(..2) };
        Self { from, to, label: Label::new(context, rng.u64(..3)), len, id, mode, is_cancelled }
    }

    fn payload(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        Rng::with_seed(self.id).fill(&mut bytes);
        bytes
    }
}

struct Node {
    engine: Engine<Reliable<SimLink>>,
    to_send: VecDeque<Message>,
    /// What is meant for this rank and not yet received, in the order sent.
    expected: Vec<Message>,
    sends: Vec<(OpId, Message, Vec<u8>)>,
    /// One at a time, so that the model knows which messages it may match.
    receive: Option<(OpId, Pattern)>,
    buffer: Vec<u8>,
    /// A slow receiver makes its senders run out of credit.
    receives_from: Nanos,
}

impl Node {
    fn step(&mut self, rng: &mut Rng, now: Nanos) -> bool {
        let mut has_moved = false;
        for message in self.to_send.drain(..rng.usize(1..8).min(self.to_send.len())) {
            let (key, payload) = (Key::new(message.to, message.label), message.payload());
            if message.mode == Mode::Synchronous || !self.engine.try_send_short(key, &payload) {
                self.engine.check_send(key).unwrap();
                // SAFETY: `sends` keeps the payload until the operation is collected.
                let id = unsafe { self.engine.start_send(key, Region::of(&payload), message.mode) };
                if message.is_cancelled {
                    self.engine.core.cancel(id);
                }
                self.sends.push((id, message, payload));
            }
            has_moved = true;
        }
        if self.receive.is_none() && !self.expected.is_empty() && now >= self.receives_from {
            let wanted = self.expected[rng.usize(..self.expected.len())];
            let source = Source(rng.bool().then_some(wanted.from));
            let pattern = Pattern::new(
                source,
                Filter {
                    context: wanted.label.context,
                    tag: rng.bool().then_some(wanted.label.tag),
                },
            );
            // SAFETY: the buffer is left alone until the operation is collected.
            self.receive = Some((
                unsafe { self.engine.start_receive(pattern, Region::of_mut(&mut self.buffer)) },
                pattern,
            ));
            has_moved = true;
        }
        self.engine.attend();
        has_moved | self.engine.progress(Flush::All) | self.collect()
    }

    fn collect(&mut self) -> bool {
        let core = &mut self.engine.core;
        let done: Vec<_> = self.sends.extract_if(.., |(id, ..)| core.is_done(*id)).collect();
        for (id, message, _) in &done {
            match core.collect(*id) {
                Err(Error::Cancelled) => assert!(message.is_cancelled),
                result => assert!(result.is_ok() && !message.is_cancelled, "{result:?}"),
            }
        }
        let Some((id, pattern)) = self.receive.take_if(|(id, _)| core.is_done(*id)) else {
            return !done.is_empty();
        };
        let status = core.collect(id).unwrap();
        let is_due =
            |it: &Message| it.from == status.source && pattern.accepts(Key::new(it.from, it.label));
        let oldest = self
            .expected
            .remove(self.expected.iter().position(is_due).expect("a message came twice"));
        assert_eq!((status.tag, status.bytes), (oldest.label.tag, oldest.len));
        assert!(
            self.buffer[..oldest.len] == oldest.payload(),
            "message {} is damaged or overtaken",
            oldest.id
        );
        true
    }

    fn is_done(&self) -> bool {
        self.to_send.is_empty() && self.expected.is_empty() && self.engine.is_drained()
    }
}

/// Returns the virtual time taken and the packets sent.
fn simulate(seed: u64) -> (Nanos, u64) {
    let mut rng = Rng::with_seed(seed);
    let faults = Faults {
        loss: (seed % 5) as f64 * 0.05,
        duplication: rng.f64() * 0.1,
        reordering: rng.f64() * 0.3,
        corruption: rng.f64() * 0.05,
        delay: rng.u64(500..200_000),
    };
    let network =
        Network::new(seed, RANKS as usize, rng.choice([548, 1472, 8972]).unwrap(), faults);
    let is_sealed = rng.bool();
    let ids = 0..u64::from(RANKS) * MESSAGES_PER_RANK;
    let messages: Vec<_> =
        ids.map(|id| Message::random(&mut rng, Rank(id as u32 % RANKS), id)).collect();
    let node = |rank| Node {
        engine: Engine::new(
            network.transport(seed, rank, is_sealed),
            rank,
            &[1000; RANKS as usize],
            None,
        ),
        to_send: messages.iter().filter(|it| it.from == rank).copied().collect(),
        expected: messages.iter().filter(|it| it.to == rank && !it.is_cancelled).copied().collect(),
        sends: Vec::new(),
        receive: None,
        buffer: vec![0; LONGEST],
        receives_from: if rng.bool() { 0 } else { rng.u64(..300) * faults.delay },
    };
    let mut nodes: Vec<_> = (0..RANKS).map(Rank).map(node).collect();
    // One rank's sequence numbers wrap, and its credit is short.
    for peer in 1..RANKS as usize {
        let start = u32::MAX - rng.u32(..20);
        let outgoing = &mut nodes[0].engine.core.peers[peer];
        (outgoing.next_out, outgoing.credit) = (start, rng.i64(0..CREDIT_WINDOW.into()));
        nodes[peer].engine.core.peers[0].next_in = start;
    }
    let cut_at = rng.u64(..100) * faults.delay;
    let cut = cut_at..cut_at + if rng.u32(..4) == 0 { rng.u64(..2_000_000_000) } else { 0 };
    while !nodes.iter().all(Node::is_done) {
        let now = network.now();
        assert!(now < TIME_LIMIT, "seed {seed} is too slow");
        network.partition(if cut.contains(&now) { &[Rank(1)] } else { &[] });
        let moved =
            nodes.iter_mut().map(|node| node.step(&mut rng, now)).filter(|moved| *moved).count();
        let sleep = if moved > 0 {
            Some(0)
        } else {
            let timers: Vec<_> = nodes.iter_mut().map(|node| node.engine.transport.arm()).collect();
            let wakings = nodes.iter().map(|node| node.receives_from.checked_sub(now));
            timers.into_iter().chain(wakings).chain([network.until_next_arrival()]).flatten().min()
        };
        network.advance(sleep.unwrap_or_else(|| panic!("seed {seed} has stalled")).max(200));
        nodes.iter_mut().for_each(|node| node.engine.transport.disarm());
    }
    for Node { engine, .. } in &mut nodes {
        let leftover = |context| {
            engine.core.find(Pattern::new(
                Source(None),
                Filter { context: Context(context), tag: None::<Tag> },
            ))
        };
        assert_eq!([0, 1, 2].map(leftover), [None; 3], "seed {seed}");
        assert!(engine.core.peers.iter().all(|peer| (
            peer.held,
            peer.open_offers,
            peer.open_sends
        ) == (0, 0, 0)));
        assert!(engine.core.bodies.table.is_empty());
    }
    (network.now(), nodes.iter().map(|node| node.engine.transport.counters().packets_sent).sum())
}

#[test]
fn each_message_arrives_once_whole_and_in_order_with_up_to_a_fifth_lost() {
    for seed in unisono_drivers::sim::seeds(1200) {
        assert!(std::panic::catch_unwind(|| simulate(seed)).is_ok(), "seed {seed} failed");
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    assert_eq!(simulate(4), simulate(4));
    assert_ne!(simulate(4), simulate(9));
}
