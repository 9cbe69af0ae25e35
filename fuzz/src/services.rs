//! What serves many ranks: the table of names, a module, and a segment's owner.

use crate::*;
use serde::{Deserialize, Serialize};
use unisono::Gone;
use unisono::names::{Desk, Name, Request, Space, Table};
use unisono::protocol::Engine;
use unisono::protocol::segments::{Access, Extent, Span, Store};
use unisono_drivers::AlignedBytes;
use unisono_drivers::module::bundle::{self, Run};
use unisono_drivers::module::{Above, Emulated, Module, Wiring};
use unisono_drivers::sim::{Faults, Network};
use unisono_uapi::frame::{Kind, Lead};
use unisono_uapi::group::{self, Element, Head, Op, Signature, Topic};
use unisono_uapi::names::{FromService, ToService};
use unisono_uapi::segment::{self, Update, Verb};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const RANKS: u8 = 4;

#[derive(Serialize, Deserialize)]
enum NameStep {
    Up(u8, ToService),
    Down(FromService),
    Leave(u8),
    Wait(u32),
}

fn name() -> Name {
    Name::new(Space::MailboxGroup, "a")
}

/// The table hears from any rank. A desk hears all that the table says, and anything else too.
fn serve_names(input: &[u8]) -> bool {
    let (mut table, mut desk, mut now) = (Table::default(), Desk::default(), 0);
    [Request::Watch(name()), Request::Await(name())].into_iter().for_each(|it| _ = desk.ask(it));
    let rank = |number: u8| Rank((number % RANKS).into());
    let is_valid = for_each_value(input, |step| {
        match step {
            NameStep::Up(from, message) => table.hear(rank(from), message, now),
            NameStep::Down(news) => desk.hear(news),
            NameStep::Leave(from) => table.forget(rank(from), now),
            NameStep::Wait(time) => now += u64::from(time),
        }
        table.tick(now);
        table.take_mail().into_iter().for_each(|(_, news)| desk.hear(news));
    });
    (0..RANKS).for_each(|from| table.forget(rank(from), now));
    let is_empty = table.holder(&name()).is_none() && table.clients().next().is_none();
    assert!(is_empty && table.deadline().is_none(), "something outlives its rank");
    is_valid
}

pub const NAMES: Target = Target {
    name: "names",
    run: serve_names,
    seeds: || {
        let requests = [
            Request::Watch(name()),
            Request::Await(name()),
            Request::Join(name(), 1),
            Request::Claim(name(), 2),
        ];
        let asked = (0..)
            .zip(requests)
            .map(|(it, request)| NameStep::Up(it, ToService::Ask(it.into(), request)));
        let rest = [
            NameStep::Up(0, ToService::Seen(name(), 1)),
            NameStep::Up(1, ToService::Restore(Request::Claim(name(), 3))),
            NameStep::Down(FromService::Lapsed(name())),
            NameStep::Leave(2),
            NameStep::Wait(u32::MAX),
        ];
        vec![join_values(asked.chain(rest))]
    },
};

/// Each piece is a sender and a note. Group 0 ends here, group 1 has a parent, and group 2 a peer.
fn run_module(input: &[u8]) -> bool {
    let (mut module, mut results) = (Emulated::new(Rank(9), 3), 0);
    let aboves = [Above::Peers(Vec::new()), Above::Parent(Rank(3)), Above::Peers(vec![Rank(3)])];
    for (group, above) in (0..).zip(aboves) {
        let (members, below) = (if group == 0 { 3 } else { 4 }, (0..3).map(Rank).collect());
        module.admit(Wiring { group, epoch: 0, members, below, above }, 0).unwrap();
    }
    let mut outlet = |_: Rank, head: Head, body: &[u8]| {
        if head.topic() != Some(Topic::Failure) {
            results += bundle::runs(&AlignedBytes::copy_of(body)[..body.len()]).count();
        }
    };
    for (from, note) in pieces(input).filter_map(<[u8]>::split_first) {
        if let Ok((head, body)) = Head::read_from_prefix(&AlignedBytes::copy_of(note)[..note.len()])
        {
            let _ = module.take(Rank((from % RANKS).into()), head, body, &mut outlet);
        }
    }
    (0..3).for_each(|group| module.lose(group, Rank(1), &mut outlet));
    results > 0
}

fn contributions(group: u64, is_overlaid: bool) -> Vec<u8> {
    let note = |member: u8| {
        let signature = match is_overlaid {
            true => Signature::new(group::Verb::Allreduce, Some(Op::Sum), Some(Element::U64), 0, 0),
            false => Signature::new(group::Verb::Allgather, None, None, 0, 0),
        };
        let (members, mut bundle) = (member.into()..u32::from(member) + 1, Vec::new());
        Run { members, signature, declared: 8, is_overlaid, body: &[member; 8] }.write(&mut bundle);
        [&[member], Head::new(Topic::Contribution, group, 0, 0).as_bytes(), &bundle].concat()
    };
    Vec::from_iter((0..RANKS).map(note)).join(SEPARATOR)
}

pub const MODULE: Target = Target {
    name: "module",
    run: run_module,
    seeds: || (0..6).map(|index| contributions(index / 2, index % 2 == 0)).collect(),
};

const SEGMENT: u64 = 5;
const GUARD: u64 = 0xeeee_eeee_eeee_eeee;

/// The peer's frames reach a rank that owns a segment, and has a get from the peer's under way.
fn serve_segment(input: &[u8]) -> bool {
    let (mut memory, mut fetched) = ([0; 34], [GUARD; 4]);
    (memory[0], memory[33]) = (GUARD, GUARD);
    let network = Network::new(0, 2, 8192, Faults { loss: 1.0, ..Faults::default() });
    let mut engine = Engine::new(network.transport(JOB, OWN.rank, false), OWN.rank, &[20; 2], None);
    let extent = Extent { start: memory[1..33].as_mut_ptr().cast(), len: 256 };
    let mut get = Access::new(Verb::Get, 0, SEGMENT, 0);
    (get.len, get.output) = (16, Span::at(fetched[1..3].as_mut_ptr().cast()));
    // SAFETY: both arrays outlive the engine, and are left alone until it is dropped.
    let ticket = unsafe {
        engine.core.export_segment(SEGMENT, Store::Lent(extent));
        engine.start_access(PEER.rank, get).unwrap()
    };
    for frame in pieces(input) {
        engine.progress(Flush::All);
        engine.core.frame(PEER.rank, &AlignedBytes::copy_of(frame)[..frame.len()]);
    }
    let is_present = engine.core.presence(PEER.rank) == unisono::Presence::Present;
    engine.peer_left(PEER.rank, Gone::Died);
    while engine.progress(Flush::All) {}
    assert!(engine.core.has_passed(ticket), "an access to a dead owner never ends");
    drop(engine);
    assert_eq!([memory[0], memory[33], fetched[0], fetched[3]], [GUARD; 4]);
    is_present
}

fn accesses() -> Vec<u8> {
    let sum = Update::Overlay(Op::Sum, Element::U64).code();
    let requests = [
        (Verb::Open, 0, 0, 0, 0),
        (Verb::Put, 1, 8, 0, 8),
        (Verb::Get, 1, 8, 0, 0),
        (Verb::FetchUpdate, 8, 8, sum, 8),
        (Verb::Update, 8, 8, Update::CompareAndSwap.code(), 16),
        (Verb::Take, segment::Want::Permit as u8, 1, 1, 0),
        (Verb::Give, segment::Want::Permit as u8, 0, 2, 0),
        (Verb::Cancel, 0, 0, 1, 0),
        (Verb::Flush, 0, 0, 0, 0),
    ];
    let request =
        |(sequence, (verb, unit, len, code, payload)): (u32, (Verb, u8, u32, u32, usize))| {
            let mut request = segment::Request::new_zeroed();
            (request.lead, request.segment) = (Lead::new(Kind::Segment, sequence), SEGMENT.into());
            (request.verb, request.unit, request.len, request.code) =
                (verb as u8, unit, len.into(), code.into());
            [request.as_bytes(), &vec![0; payload]].concat()
        };
    let mut answer = segment::Answer::new_zeroed();
    (answer.lead, answer.verb) =
        (Lead::new(Kind::Segment, requests.len() as u32), Verb::Answer as u8);
    let frames = (0..).zip(requests).map(request).chain([[answer.as_bytes(), &[1; 16]].concat()]);
    Vec::from_iter(frames).join(SEPARATOR)
}

pub const SEGMENT_FRAMES: Target =
    Target { name: "segment_frames", run: serve_segment, seeds: || vec![accesses()] };
