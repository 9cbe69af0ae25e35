//! A peer that breaks the protocol, played by posting raw packets on a real queue pair.

use super::ibv::sys::*;
use super::rail::Work;
use super::*;
use crate::net::{self, Io, Reach};
use crate::seal::Identity;
use crate::{Sink, Transport};
use std::time::{Duration, Instant};
use unisono_uapi::control::JobKey;
use unisono_uapi::verbs::{Content, LETTER_MARK, Letter, SLOT_BYTES, Trailer};
use zerocopy::IntoBytes;

const VICTIM: Rank = Rank(1);

type Spoil = fn(&mut Trailer);

#[derive(Default)]
struct Losses(Vec<Loss>);

impl Sink for Losses {
    fn frame(&mut self, _peer: Rank, _frame: &[u8]) {}

    fn lost(&mut self, _peer: Rank, loss: Loss) {
        self.0.push(loss);
    }
}

/// Runs both ends until `is_done`, which sees the first end and the victim's losses.
fn run(ends: &mut [Verbs; 2], mut is_done: impl FnMut(&mut Verbs, &[Loss]) -> bool) {
    let (deadline, mut losses) =
        (Instant::now() + Duration::from_secs(30), <[Losses; 2]>::default());
    while !is_done(&mut ends[0], &losses[1].0) {
        assert!(Instant::now() < deadline, "no progress");
        for (end, losses) in ends.iter_mut().zip(&mut losses) {
            end.flush(crate::Flush::All);
            end.attend(losses);
            while end.poll(None, losses).is_some() {}
        }
    }
}

/// Two ends, of which the first may write to the victim's ring.
fn busy_pair() -> [Verbs; 2] {
    let party = |rank: u32| Party { rank: Rank(rank), incarnation: rank.into() };
    let options = Options { ports: vec!["rxe0".into()], ring: RingUse::On, ..Options::default() };
    let opened = [0, 1].map(|rank| {
        let port = net::Port::open(&net::Options {
            reach: Reach::Loopback,
            ports: None,
            has_datagrams: true,
            has_streams: true,
            may_bypass: false,
            is_for_neighbours: true,
            is_sealed: true,
            io: Io::Sockets,
        });
        let (port, ports) = (port.unwrap(), Ports::open(&options, 2).unwrap());
        let card = NetCard { rdma_ports: ports.cards(), ..port.card().clone() };
        let identity = Identity {
            job: 1,
            key: JobKey([1; 32]),
            own: party(rank),
            ranks: u32::MAX,
            is_sealed: true,
        };
        let net = Net::new(port, identity, 2, 60_000_000_000).unwrap();
        (Verbs::new(ports, net, 2, true).unwrap(), card)
    });
    let [(mut first, first_card), (mut victim, victims_card)] = opened;
    first.meet(party(1), &victims_card, true).unwrap();
    victim.meet(party(0), &first_card, true).unwrap();
    let mut ends = [first, victim];
    run(&mut ends, |end, _| {
        let has_ring = end.peers[1].open().is_some_and(|it| it.outflow.ring.is_some());
        if !has_ring {
            let _ = end.send(VICTIM, 0, |_| ());
        }
        has_ring
    });
    run(&mut ends, |end, _| end.is_settled());
    ends
}

/// Posts `body` and a trailer that `spoil` has changed, by a send or into the ring.
fn post(end: &mut Verbs, body: &[u8], is_write: bool, spoil: Spoil) {
    let connection = end.peers[1].open().unwrap();
    let sequence = connection.outflow.posted;
    let mut trailer = Trailer {
        sequence: sequence.into(),
        consumed: 0.into(),
        len: (body.len() as u16).into(),
        reserved: 0,
        content: Content::Frames as u8,
    };
    spoil(&mut trailer);
    let packet = [body, trailer.as_bytes()].concat();
    let ring = connection.outflow.ring.unwrap();
    let end_of_slot = (usize::from(sequence % unisono_uapi::verbs::WINDOW) + 1) * SLOT_BYTES;
    let request = ibv_send_wr {
        opcode: if is_write { IBV_WR_RDMA_WRITE } else { IBV_WR_SEND },
        send_flags: IBV_SEND_INLINE,
        remote_addr: ring.address.get() + (end_of_slot - packet.len()) as u64,
        rkey: ring.key.get(),
        ..Default::default()
    };
    let span =
        ibv_sge { addr: packet.as_ptr().addr() as u64, length: packet.len() as u32, lkey: 0 };
    let rail = connection.rails[0].as_mut().unwrap();
    rail.stage(&mut end.chain, Work::Packet { buffer: None, has_frames: false }, request, span);
    // SAFETY: the packet goes inline.
    assert!(unsafe { rail.post(&mut end.chain) });
}

#[track_caller]
fn assert_cut_off(fault: &str, misbehave: impl FnOnce(&mut Verbs)) {
    let mut ends = busy_pair();
    misbehave(&mut ends[0]);
    run(&mut ends, |_, losses| match losses {
        [] => false,
        [Loss::Broken(why)] if why.contains(fault) => true,
        _ => panic!("{losses:?}, not {fault:?}"),
    });
}

#[test]
#[ignore = "needs RDMA: scripts/test-verbs runs it"]
fn a_peer_that_sends_nonsense_is_cut_off() {
    let overrun = 9u64.to_le_bytes();
    let cases: [(_, &[u8], _, Spoil); 10] = [
        ("cut short", &[], false, |it| it.len = 60_000.into()),
        ("out of order", &[], false, |it| it.sequence += 1),
        ("out of order", &[], false, |it| it.sequence -= 1),
        ("no sense", &[], false, |it| it.content = 99),
        ("no sense", &[], false, |it| it.content = Content::RingClosed as u8),
        ("without an address", &[0; 8], false, |it| it.content = Content::OpenRing as u8),
        ("overruns", &overrun, false, |_| ()),
        ("overruns", &overrun, true, |_| ()),
        ("misplaced", &[], true, |it| it.len = 60_000.into()),
        ("misplaced", &[0; 3], true, |_| ()),
    ];
    for (fault, body, is_write, spoil) in cases {
        assert_cut_off(fault, |end| post(end, body, is_write, spoil));
    }
    assert_cut_off("no sense", |end| end.tell(VICTIM, &Letter::Ready(200, Ok(()))));
    assert_cut_off("no sense", |end| {
        end.letters.push_back((VICTIM, [LETTER_MARK, [0xff; 8]].concat()));
        end.send_letters();
    });
}
