//! One engine, and a peer whose frames the test chooses.

use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, Mode, OpId, Region};
use crate::{Any, Error, Gone, Tag};
use fastrand::Rng;
use std::os::fd::RawFd;
use unisono_drivers::shm::Segment;
use unisono_drivers::{AlignedBytes, Flush, Nanos, Refusal, Sink, Transport};
use unisono_uapi::Rank;
use unisono_uapi::frame::*;
use zerocopy::IntoBytes;

const SENDER: Rank = Rank(0);
const RECEIVER: Rank = Rank(1);
/// The one rank that shares the others' memory.
pub const NEIGHBOUR: Rank = Rank(2);

/// Keeps what is sent, for the test to carry.
#[derive(Default)]
pub struct Tray(Vec<Vec<u8>>);

impl Transport for Tray {
    fn frame_limit(&self, _peer: Rank) -> usize {
        256
    }

    fn send(
        &mut self,
        _peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        fill(self.0.push_mut(vec![0; len]));
        Ok(())
    }

    fn poll(&mut self, _from: Option<Rank>, _sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        None
    }

    fn shares_memory(&self, peer: Rank) -> bool {
        peer == NEIGHBOUR
    }

    fn share(&mut self, _peer: Rank, _segment: &Segment) -> Result<(), Refusal> {
        Ok(())
    }

    fn attend(&mut self, _sink: &mut impl Sink) {}

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn arm(&mut self) -> Option<Nanos> {
        None
    }

    fn disarm(&mut self) {}

    fn forget(&mut self, _peer: Rank, _sink: &mut impl Sink) {}
}

impl Engine<Tray> {
    pub fn of(rank: Rank) -> Self {
        Engine::new(Tray::default(), rank, &[100; 3], None)
    }

    pub fn sent_frames(&mut self) -> Vec<Vec<u8>> {
        while self.pump(Flush::All) {}
        std::mem::take(&mut self.transport.0)
    }

    pub fn hear(&mut self, from: Rank, frames: impl IntoIterator<Item = Vec<u8>>) {
        for frame in frames {
            self.core.frame(from, &AlignedBytes::copy_of(&frame)[..frame.len()]);
        }
    }

    /// The buffer is leaked, which keeps it valid.
    fn send(&mut self, tag: u64, len: usize, mode: Mode) -> OpId {
        let payload = vec![tag as u8; len].leak();
        // SAFETY: see above.
        unsafe {
            self.start_send(
                Key::new(Rank(1 - self.core.rank.0), Tag(tag).into()),
                Region::of(payload),
                mode,
            )
        }
    }

    /// Receives any message from the sender.
    ///
    /// # Safety
    /// `buffer` must outlive the operation.
    unsafe fn receive(&mut self, buffer: &mut [u8]) -> OpId {
        // SAFETY: the caller's promise.
        unsafe {
            self.start_receive(Pattern::new(SENDER.into(), Any.into()), Region::of_mut(buffer))
        }
    }
}

#[test]
fn frames_that_overtake_each_other_on_different_lanes_match_in_the_order_sent() {
    for seed in 0..50 {
        let (mut sender, mut receiver) = (Engine::of(SENDER), Engine::of(RECEIVER));
        let lens = [8, 1000, 0, EAGER_LIMIT + 1, 300, 5];
        for (tag, len) in (0..).zip(lens) {
            sender.send(tag, len, Mode::Standard);
        }
        let mut buffers = lens.map(|_| vec![9; EAGER_LIMIT + 1]);
        // SAFETY: the buffers are left alone until the end.
        let receives = buffers.each_mut().map(|buffer| unsafe { receiver.receive(buffer) });
        for _ in 0..2 {
            let mut frames = sender.sent_frames();
            Rng::with_seed(seed).shuffle(&mut frames);
            receiver.hear(SENDER, frames);
            sender.hear(RECEIVER, receiver.sent_frames());
        }
        for (tag, ((id, len), buffer)) in (0..).zip(receives.into_iter().zip(lens).zip(&buffers)) {
            assert_eq!(receiver.core.collect(id).unwrap().tag, Tag(tag));
            assert!(
                buffer[..len] == vec![tag as u8; len]
                    && buffer[len..].iter().all(|&byte| byte == 9)
            );
        }
    }
}

#[test]
fn a_grant_that_crosses_a_withdrawal_is_answered_and_moves_no_data() {
    let (mut sender, mut receiver) = (Engine::of(SENDER), Engine::of(RECEIVER));
    let send = sender.send(1, EAGER_LIMIT + 1, Mode::Withdrawable);
    let mut buffer = vec![9; EAGER_LIMIT + 1];
    // SAFETY: the buffer is left alone until the end.
    let receive = unsafe { receiver.receive(&mut buffer) };
    receiver.hear(SENDER, sender.sent_frames());
    assert!(!sender.core.withdraw(send));
    sender.hear(RECEIVER, receiver.sent_frames());
    receiver.hear(SENDER, sender.sent_frames());
    assert!(matches!(receiver.core.collect(receive), Err(Error::Withdrawn(SENDER))));
    assert!(sender.is_drained() && buffer.iter().all(|&byte| byte == 9));
}

#[test]
fn a_half_arrived_message_from_a_dead_peer_is_an_error_and_whole_ones_are_kept() {
    let (mut sender, mut receiver) = (Engine::of(SENDER), Engine::of(RECEIVER));
    sender.send(1, 1000, Mode::Standard);
    sender.send(2, 1000, Mode::Standard);
    let mut frames = sender.sent_frames();
    frames.pop();
    receiver.hear(SENDER, frames);
    receiver.peer_left(SENDER, Gone::Died);
    let results = [(); 3].map(|()| {
        let mut buffer = [0; 1000];
        // SAFETY: with the peer gone, the operation ends at once.
        let id = unsafe { receiver.receive(&mut buffer) };
        receiver.core.collect(id).map(|status| status.tag)
    });
    let is_dead = |result: &Result<Tag, Error>| {
        matches!(result, Err(Error::PeerGone { rank: SENDER, cause: Gone::Died }))
    };
    assert!(
        matches!(results[0], Ok(Tag(1))) && is_dead(&results[1]) && is_dead(&results[2]),
        "{results:?}"
    );
}

#[test]
fn a_peer_that_ignores_its_credit_or_its_cap_is_cut_off() {
    for (kind, most) in [(Kind::Short, CREDIT_WINDOW / credit_for(28)), (Kind::Announce, 100)] {
        let mut receiver = Engine::of(RECEIVER);
        let frame = |sequence| {
            let envelope = Envelope::new(Lead::new(kind, sequence), 0.into(), 0.into());
            Offer {
                envelope,
                len: 1.into(),
                location: Location::default(),
                handle: sequence.into(),
            }
            .as_bytes()
            .to_vec()
        };
        receiver.hear(SENDER, (0..most).map(frame));
        assert_eq!(receiver.core.peers[0].gone, None);
        receiver.hear(SENDER, [frame(most)]);
        assert!(matches!(receiver.core.peers[0].gone, Some(Gone::Broken(_))));
    }
}

/// Both sides run a real exchange, in which one frame in ten is damaged, repeated or dropped.
#[test]
fn no_frame_panics_an_engine_or_reaches_outside_a_buffer() {
    const GUARD: usize = 64;
    let mut cut_off = 0;
    for seed in unisono_drivers::sim::seeds(5000) {
        let mut rng = Rng::with_seed(seed);
        let mut engines = [Engine::of(SENDER), Engine::of(RECEIVER)];
        engines[0].core.peers[1].credit = rng.i64(0..2000);
        let mut buffers: Vec<_> = (0..6).map(|_| vec![0xee; 600 + 2 * GUARD]).collect();
        for buffer in &mut buffers {
            let mode = rng.choice([Mode::Standard, Mode::Synchronous, Mode::Withdrawable]).unwrap();
            let id = engines[0].send(1, rng.usize(..700), mode);
            match rng.u32(..6) {
                0 => engines[0].core.cancel(id),
                1 if mode == Mode::Withdrawable && !engines[0].core.is_done(id) => {
                    _ = engines[0].core.withdraw(id)
                }
                _ => {}
            }
            // SAFETY: the buffers outlive all use of the engines.
            unsafe { engines[1].receive(&mut buffer[GUARD..GUARD + 600]) };
            for from in [0, 1, 0] {
                for mut frame in engines[from].sent_frames() {
                    let at = rng.usize(..frame.len().min(44));
                    match rng.u32(..50) {
                        0 => frame[at] = rng.u8(..),
                        1 => frame[0] = rng.u8(..16),
                        2 => frame.truncate(at),
                        3 => engines[1 - from].hear(Rank(from as u32), [frame.clone()]),
                        4 => continue,
                        _ => {}
                    }
                    engines[1 - from].hear(Rank(from as u32), [frame]);
                }
            }
        }
        cut_off +=
            engines.iter().filter(|it| it.core.peers.iter().any(|peer| peer.has_failed)).count();
        for (engine, other) in engines.iter_mut().zip([RECEIVER, SENDER]) {
            engine.peer_left(other, Gone::Closed);
            engine.core.begin_close(crate::protocol::Closing::Wholly);
            engine.sent_frames();
            assert!(engine.is_drained() && engine.core.peers[2].gone.is_none(), "seed {seed}");
        }
        assert!(
            buffers
                .iter()
                .all(|it| it[..GUARD] == [0xee; GUARD] && it[GUARD + 600..] == [0xee; GUARD])
        );
    }
    assert!(cut_off > 1000, "{cut_off}");
}

/// A receiver whose sender has left it one message of each sort, and the next sender.
/// In order: whole, synchronous and whole, only announced, and cut short.
fn with_messages_of_a_former_sender(before: impl FnOnce(&mut Engine<Tray>)) -> [Engine<Tray>; 2] {
    let (mut sender, mut receiver) = (Engine::of(SENDER), Engine::of(RECEIVER));
    sender.send(0, EAGER_LIMIT, Mode::Standard);
    sender.send(1, 1000, Mode::Synchronous);
    sender.send(2, EAGER_LIMIT + 1, Mode::Standard);
    sender.send(3, 1000, Mode::Standard);
    let mut frames = sender.sent_frames();
    frames.pop();
    receiver.hear(SENDER, frames);
    before(&mut receiver);
    receiver.peer_left(SENDER, Gone::Died);
    receiver.peer_came(SENDER, 100);
    [Engine::of(SENDER), receiver]
}

#[test]
fn a_former_senders_messages_earn_its_successor_no_credit_and_no_answer() {
    for is_held in [false, true] {
        let pattern = Pattern::new(SENDER.into(), Any.into());
        let hold_all = |receiver: &mut Engine<Tray>| -> Vec<_> {
            let core = &mut receiver.core;
            std::iter::from_fn(|| core.find(pattern).map(|slot| core.hold(slot))).collect()
        };
        let mut held = Vec::new();
        let [mut sender, mut receiver] = with_messages_of_a_former_sender(|receiver| {
            if is_held {
                held = hold_all(receiver);
            }
        });
        // The successor is in the middle of a message of its own.
        sender.send(4, 1000, Mode::Standard);
        let mut frames = sender.sent_frames();
        let last = frames.pop();
        receiver.hear(SENDER, frames);
        held.extend(hold_all(&mut receiver));
        let mut buffers = [(); 5].map(|()| vec![9u8; EAGER_LIMIT + 1]);
        let mut receives = Vec::new();
        for (message, buffer) in held.into_iter().zip(&mut buffers) {
            let message = receiver.core.redeem(message);
            // SAFETY: the buffers are left alone until the end.
            receives
                .push(unsafe { receiver.start_receive_claimed(message, Region::of_mut(buffer)) });
        }
        receiver.hear(SENDER, last);
        let results = receives.into_iter().map(|id| receiver.core.collect(id));
        let lens: Vec<_> = results.map(|result| result.ok().map(|status| status.bytes)).collect();
        assert_eq!(lens, [Some(EAGER_LIMIT), Some(1000), None, None, Some(1000)]);
        for (tag, (len, buffer)) in (0..).zip(lens.into_iter().zip(&buffers)) {
            assert!(buffer[..len.unwrap_or(0)].iter().all(|&byte| byte == tag));
        }
        assert_eq!(receiver.sent_frames(), [[0u8; 0]; 0]);
    }
}

#[test]
fn discarding_a_former_senders_messages_tells_its_successor_nothing() {
    let [_, mut receiver] = with_messages_of_a_former_sender(|_| {});
    receiver.core.begin_close(crate::protocol::Closing::Wholly);
    assert!(receiver.sent_frames().is_empty() && receiver.is_drained());
}
