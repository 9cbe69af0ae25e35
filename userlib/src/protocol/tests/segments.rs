//! A segment's owner and user, with the frames between them in the test's hands.

use super::scripted::{NEIGHBOUR, Tray};
use crate::protocol::Engine;
use crate::protocol::segments::{Access, Extent, Input, Span, Store};
use crate::segment::Fault;
use crate::{Error, Gone, Presence};
use fastrand::Rng;
use unisono_uapi::Rank;
use unisono_uapi::frame::{Kind, Lead};
use unisono_uapi::segment::{Opening, Request, Status, Update, Verb, Want};
use zerocopy::{FromZeros, IntoBytes};

const USER: Rank = Rank(0);
const OWNER: Rank = Rank(1);
const SEGMENT: u64 = 5;
const LEN: usize = 2048;
/// The bytes on either side of the segment, which nothing may touch.
const MARGIN: usize = 64;

/// An owner, and its memory with the margins. That is leaked, which keeps it valid.
fn owner() -> (Engine<Tray>, *mut [u8; LEN + 2 * MARGIN]) {
    let memory = Box::into_raw(Box::new([7; LEN + 2 * MARGIN]));
    let (mut engine, start) = (Engine::of(OWNER), memory.cast::<u8>().wrapping_add(MARGIN));
    // SAFETY: see above.
    unsafe { engine.core.export_segment(SEGMENT, Store::Lent(Extent { start, len: LEN })) };
    (engine, memory)
}

fn has_whole_margins(memory: *mut [u8; LEN + 2 * MARGIN]) -> bool {
    // SAFETY: it is leaked, and no engine runs meanwhile.
    let memory = unsafe { &*memory };
    memory[..MARGIN] == [7; MARGIN] && memory[MARGIN + LEN..] == [7; MARGIN]
}

#[test]
fn accesses_keep_their_order_across_lanes_and_the_owner_checks_each_range() {
    for seed in 0..20 {
        let (mut user, (mut owner, memory), mut rng) =
            (Engine::of(USER), owner(), Rng::with_seed(seed));
        let (view, mut found) = (user.core.segments.add_view(OWNER), [0u8; 1000]);
        let (ones, twos, room) = ([1u8; 1000], [2u8; 500], Span::at(found.as_mut_ptr()));
        let mut start = |verb, offset, len, input: &[u8]| {
            let mut access = Access::new(verb, view, SEGMENT, offset);
            (access.len, access.input) = (len, Input::Borrowed(Span::at(input.as_ptr())));
            access.output = room;
            // SAFETY: the buffers outlast the exchange below.
            unsafe { user.start_access(OWNER, access) }.unwrap()
        };
        start(Verb::Put, 0, 1000, &ones);
        start(Verb::Put, LEN as u64 - 7, 8, &ones);
        start(Verb::Put, 500, 500, &twos);
        let ticket = start(Verb::Get, 0, 1000, &[]);
        let mut frames = user.sent_frames();
        rng.shuffle(&mut frames);
        owner.hear(USER, frames);
        let mut frames = owner.sent_frames();
        rng.shuffle(&mut frames);
        assert!(!user.core.has_passed(ticket));
        user.hear(OWNER, frames);
        assert!(user.core.has_passed(ticket) && has_whole_margins(memory));
        assert!(found[..500] == [1; 500] && found[500..] == twos);
        let outside = Fault::OutOfRange { owner: OWNER, offset: LEN - 7, len: 8, size: None };
        let error = user.core.segments.take_error(view);
        assert!(matches!(error, Some(Error::Segment(fault)) if *fault == outside));
    }
}

#[test]
fn no_request_reaches_past_a_segment() {
    let (mut rng, mut answers) = (Rng::with_seed(1), 0);
    for _ in 0..300 {
        let (mut owner, memory) = owner();
        for sequence in 0..200 {
            let (mut request, near) = (Request::new_zeroed(), rng.u64(..64));
            let len = [0, 1, 8, 16, rng.u32(..64), LEN as u32 + 1][rng.usize(..6)];
            request.lead = Lead::new(Kind::Segment, sequence);
            // Now and then it is an answer, or no verb at all.
            let verbs = if rng.u8(..) == 0 { 20 } else { Verb::Answer as u8 };
            (request.verb, request.wants_answer) = (rng.u8(..verbs), rng.u8(..2));
            let units = if request.verb == Verb::Take as u8 { 3 } else { 9 };
            request.unit = [0, 1, 2, 4, 8, 8, 16, 32, 33][rng.usize(..units)];
            request.segment = (SEGMENT + u64::from(rng.u8(..20) == 0)).into();
            request.offset = [near, LEN as u64 - near, u64::MAX - near][rng.usize(..3)].into();
            request.code = u32::from_le_bytes([rng.u8(..6), rng.u8(..13), rng.u8(..11), 0]).into();
            request.len = len.into();
            let operands = Update::from_code(request.code.get()).map_or(1, Update::operands);
            let payload = [len as usize, operands * len as usize, rng.usize(..80)][rng.usize(..3)];
            owner.hear(USER, [[request.as_bytes(), &vec![rng.u8(8..); payload]].concat()]);
            answers += owner.sent_frames().len();
        }
        assert!(has_whole_margins(memory));
    }
    assert!(answers > 20_000, "only {answers} requests were served");
}

#[test]
fn a_peer_that_asks_past_its_window_and_reads_nothing_is_cut_off() {
    let ((mut owner, _), mut request) = (owner(), Request::new_zeroed());
    (request.verb, request.segment, request.len) = (Verb::Get as u8, SEGMENT.into(), 8.into());
    for sequence in 0..70_000 {
        assert!(sequence > 60_000 || owner.core.presence(USER) == Presence::Present);
        request.lead = Lead::new(Kind::Segment, sequence);
        owner.hear(USER, [request.as_bytes().to_vec()]);
    }
    assert_eq!(owner.core.presence(USER), Presence::Gone);
}

/// An owner, whose lock at offset 0 the neighbour has mapped and taken.
fn owner_with_a_held_lock() -> Engine<Tray> {
    let (mut owner, mut open) = (Engine::of(OWNER), Request::new_zeroed());
    let block = std::mem::ManuallyDrop::new(owner.core.heap.alloc(8).unwrap());
    // SAFETY: the block is aligned, and is never freed.
    unsafe {
        block.start().cast::<u64>().write(owner.core.holder_word(NEIGHBOUR));
        owner.core.export_segment(SEGMENT, Store::Lent(Extent { start: block.start(), len: 8 }));
    }
    (open.lead, open.verb) = (Lead::new(Kind::Segment, 0), Verb::Open as u8);
    (open.segment, open.len) = (SEGMENT.into(), (size_of::<Opening>() as u32).into());
    owner.hear(NEIGHBOUR, [open.as_bytes().to_vec()]);
    assert_eq!(owner.sent_frames().len(), 1);
    owner
}

/// Starts to wait for that lock, and returns the wait's code.
fn ask_for_lock(user: &mut Engine<Tray>) -> u32 {
    let about = |verb, code| {
        let mut access = Access::new(verb, 0, SEGMENT, 0);
        (access.unit, access.code, access.len) = (Want::Exclusive as u8, code, 1);
        access
    };
    let code = user.core.add_wait(OWNER, about(Verb::Give, 1));
    // SAFETY: it names no memory.
    unsafe { user.start_access(OWNER, about(Verb::Take, code)) }.unwrap();
    code
}

fn exchange(user: &mut Engine<Tray>, owner: &mut Engine<Tray>) {
    owner.hear(USER, user.sent_frames());
    user.hear(OWNER, owner.sent_frames());
}

#[test]
fn a_lock_inherited_by_a_wait_that_was_given_up_still_warns_its_next_holder() {
    let (mut user, mut owner) = (Engine::of(USER), owner_with_a_held_lock());
    owner.peer_left(NEIGHBOUR, Gone::Died);
    let first = ask_for_lock(&mut user);
    user.core.end_wait(first, true);
    assert!(user.core.has_given_up_wait(SEGMENT, 0) && !user.core.has_given_up_wait(SEGMENT, 8));
    exchange(&mut user, &mut owner);
    let second = ask_for_lock(&mut user);
    exchange(&mut user, &mut owner);
    // A verdict stands though the owner then leaves.
    user.peer_left(OWNER, Gone::Closed);
    assert_eq!(user.core.verdict(second), Some((Status::Inherited, USER)));
}

#[test]
fn a_holder_that_is_cut_off_and_has_the_segment_mapped_keeps_its_lock() {
    let (mut user, mut owner) = (Engine::of(USER), owner_with_a_held_lock());
    let wait = ask_for_lock(&mut user);
    exchange(&mut user, &mut owner);
    assert_eq!(user.core.verdict(wait), None);
    owner.peer_left(NEIGHBOUR, Gone::Broken("a fault".into()));
    exchange(&mut user, &mut owner);
    assert_eq!(user.core.verdict(wait), Some((Status::Lost, NEIGHBOUR)));
}

#[test]
fn a_holder_that_is_cut_off_loses_its_lock_if_only_its_ranks_earlier_process_had_mapped_it() {
    let (mut user, mut owner) = (Engine::of(USER), owner_with_a_held_lock());
    owner.peer_left(NEIGHBOUR, Gone::Died);
    owner.peer_came(NEIGHBOUR, 100);
    let mut successor = Engine::of(NEIGHBOUR);
    let first = ask_for_lock(&mut successor);
    owner.hear(NEIGHBOUR, successor.sent_frames());
    successor.hear(OWNER, owner.sent_frames());
    assert_eq!(successor.core.verdict(first), Some((Status::Inherited, NEIGHBOUR)));
    let wait = ask_for_lock(&mut user);
    exchange(&mut user, &mut owner);
    assert_eq!(user.core.verdict(wait), None);
    owner.peer_left(NEIGHBOUR, Gone::Broken("its host is silent".into()));
    exchange(&mut user, &mut owner);
    assert_eq!(user.core.verdict(wait), Some((Status::Inherited, NEIGHBOUR)));
}
