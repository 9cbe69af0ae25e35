//! A member with group operations in flight, given the other member's notes.

use crate::*;
use unisono::Gone;
use unisono::collective::{Rule, Work};
use unisono::group::{Element, Op};
use unisono::protocol::{Engine, Region};
use unisono_drivers::AlignedBytes;
use unisono_drivers::module::overlay::Kernel;
use unisono_drivers::reliable::Reliable;
use unisono_drivers::sim::{Faults, Network, SimLink};
use unisono_uapi::group::{self, Head, Motion, Topic, Verb};
use zerocopy::IntoBytes;

const GUARD: u64 = 0xeeee_eeee_eeee_eeee;
const VERBS: [Verb; 4] = [Verb::Allreduce, Verb::Scan, Verb::AllToAllVarying, Verb::Allgather];

/// Has `feed` play with a member of a pair. Returns whether an operation succeeded.
fn exercise(rank: Rank, feed: impl FnOnce(&mut Engine<Reliable<SimLink>>, &Network)) -> bool {
    let network = Network::new(0, 2, 8192, Faults::default());
    let mut outputs = [[GUARD; 6]; VERBS.len()];
    let mut engine = Engine::new(network.transport(JOB, rank, false), rank, &[20; 2], None);
    let world = engine.world();
    let start = |(verb, output): (Verb, &mut [u64; 6])| {
        let input =
            Region::of(if verb == Verb::Allgather { &[1u64, 2][..] } else { &[1, 2, 3, 4] });
        let rule = Some(Rule::Module(Op::Sum, Kernel::new(Op::Sum, Element::F64)));
        let mut work =
            Work::new(verb, Some(Element::F64), input, Region::of_mut(&mut output[1..5]));
        match verb {
            Verb::AllToAllVarying => {
                (work.sends, work.receives) = (vec![0..2, 2..4].into(), vec![2..4, 0..2].into())
            }
            Verb::Allreduce | Verb::Scan => work.rule = rule,
            _ => {}
        }
        // SAFETY: the outputs outlive the engine, and are left alone until the operations are done.
        unsafe { engine.start_task(world, work) }
    };
    let tasks: Vec<_> = VERBS.into_iter().zip(&mut outputs).map(start).collect();
    feed(&mut engine, &network);
    engine.peer_left(Rank(1 - rank.0), Gone::Died);
    let mut has_succeeded = false;
    for id in tasks {
        while !engine.groups().is_done(id) {
            assert!(engine.progress(Flush::All), "an operation with a dead member never ends");
        }
        has_succeeded |= engine.groups().collect(id).is_ok();
    }
    assert!(engine.shrink(world).is_some());
    assert!(outputs.iter().all(|output| output[0] == GUARD && output[5] == GUARD));
    has_succeeded
}

/// What the peer sends for the same operations, and a note on each other topic.
fn conversation() -> Vec<Vec<u8>> {
    struct Notes(Vec<Vec<u8>>);
    impl Sink for Notes {
        fn frame(&mut self, _: Rank, _: &[u8]) {}
        fn lost(&mut self, _: Rank, _: unisono_drivers::Loss) {}
    }
    let mut notes = Notes(Vec::new());
    exercise(PEER.rank, |_, network| {
        let mut own = network.transport(JOB, OWN.rank, false);
        while let Some(frame) = own.poll(None, &mut notes).map(|(_, frame)| frame.to_vec()) {
            notes.0.push(frame);
        }
    });
    let note = |topic, body: &[u8]| [Head::new(topic, 0, 0, 2).as_bytes(), body].concat();
    notes.0.extend([
        note(Topic::Echo, &[]),
        note(Topic::Abort, &[]),
        note(Topic::Failure, &group::encode(&PEER.rank)),
        note(
            Topic::Takeover,
            &group::encode(&Motion::Decided(vec![(0, vec![1, 1, 0, 0]), (1, Vec::new())])),
        ),
        note(Topic::Shrink, &group::encode(&Motion::Propose(vec![(0, vec![1])]))),
    ]);
    notes.0
}

pub const NOTES: Target = Target {
    name: "notes",
    run: |input| {
        exercise(OWN.rank, |engine, _| {
            for frame in pieces(input) {
                engine.core.frame(PEER.rank, &AlignedBytes::copy_of(frame)[..frame.len()]);
                engine.progress(Flush::All);
            }
        })
    },
    seeds: || vec![conversation().join(SEPARATOR)],
};
