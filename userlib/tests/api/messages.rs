use crate::*;
use unisono::settings::Bulk;
use unisono::{Any, Error, Label, Tag, testing};

fn send_every_size(endpoint: &mut Endpoint) -> Result<()> {
    for len in SIZES.repeat(2) {
        if endpoint.rank() == Rank(0) {
            endpoint.send(1, 1, &payload(len))?;
            endpoint.ssend(1, 2, &payload(len))?;
            continue;
        }
        let mut room = vec![0xaa; len + 8];
        let status = endpoint.recv(0, 1, &mut room)?;
        assert_eq!((status.source, status.tag, status.bytes), (Rank(0), Tag(1), len));
        assert!(room == [payload(len), vec![0xaa; 8]].concat(), "{len}");
        assert!(endpoint.recv_vec::<u8>(Any, Any)?.1 == payload(len), "{len}");
    }
    Ok(())
}

#[test]
fn every_size_arrives_whole() {
    on_each_driver(2, send_every_size);
    for bulk in [Bulk::Copy, Bulk::Attach] {
        let mut settings = Settings::default();
        settings.bulk = Some(bulk);
        testing::run_with(2, &settings, send_every_size);
    }
}

#[test]
fn a_message_past_4_gib_arrives_whole() {
    const WORDS: usize = (1 << 29) + 12_345;
    const STEP: usize = 100_003;
    pair(
        |endpoint| {
            // Pages that are never written take no memory.
            let mut words = vec![0u64; WORDS];
            (0..WORDS).rev().step_by(STEP).for_each(|at| words[at] = at as u64);
            endpoint.send(1, 0, &words)
        },
        |endpoint| {
            let (status, words) = endpoint.recv_vec::<u64>(0, 0)?;
            assert_eq!(status.bytes, WORDS * 8);
            assert!((0..WORDS).rev().step_by(STEP).all(|at| words[at] == at as u64));
            Ok(())
        },
    );
}

#[test]
fn no_message_overtakes_another_whatever_their_protocols() {
    pair(
        |endpoint| {
            let sends: Result<Vec<_>, _> =
                SIZES.iter().rev().map(|&len| endpoint.isend(1, 5, payload(len))).collect();
            meet(endpoint)?;
            Ok(endpoint.wait_all(sends?).map(drop)?)
        },
        |endpoint| {
            meet(endpoint)?;
            for &len in SIZES.iter().rev() {
                assert!(endpoint.recv_vec::<u8>(0, 5)?.1 == payload(len));
            }
            Ok(())
        },
    );
}

#[test]
fn tags_pick_messages_and_contexts_keep_wildcards_apart() {
    pair(
        |endpoint| {
            for (context, tag) in [(1, 7), (0, u64::MAX), (0, 7), (u32::MAX, 0), (1, 8)] {
                endpoint.send(1, Label::new(context, tag), &[u64::from(context), tag])?;
            }
            Ok(())
        },
        |endpoint| {
            let take = |filter: unisono::Filter| endpoint.recv_vec::<u64>(Any, filter).unwrap().1;
            assert_eq!(take(Label::new(1, 8).into()), [1, 8]);
            assert_eq!(take(Tag(7).into()), [0, 7]);
            assert_eq!(take(Any.into()), [0, u64::MAX]);
            assert_eq!(endpoint.try_probe(Any, Any)?, None);
            assert_eq!(take(Any.within(u32::MAX)), [u32::MAX.into(), 0]);
            assert_eq!(take(Any.within(1)), [1, 7]);
            Ok(())
        },
    );
}

#[test]
fn a_wildcard_receiver_gets_each_senders_stream_in_order() {
    on_each_driver(5, |endpoint| {
        if endpoint.rank() != Rank(0) {
            return (0..30_000u32)
                .try_for_each(|number| endpoint.send(0, u64::from(number), &[number]));
        }
        let mut next = [0; 5];
        for _ in 0..4 * 30_000 {
            let mut number = [0u32];
            let source = endpoint.recv(Any, Any, &mut number)?.source;
            assert_eq!(number[0], next[source.index()]);
            next[source.index()] += 1;
        }
        Ok(())
    });
}

#[test]
fn a_rank_can_send_itself_any_size_without_a_launcher() -> Result<()> {
    let endpoint = unisono::init()?;
    assert_eq!((endpoint.rank(), endpoint.size()), (Rank(0), 1));
    SIZES.iter().try_for_each(|&len| endpoint.send(0, 1, &payload(len)))?;
    for len in SIZES {
        assert!(endpoint.recv_vec::<u8>(0, 1)?.1 == payload(len));
        let receive = endpoint.irecv(0, 2, vec![0u8; len])?;
        endpoint.ssend(0, 2, &payload(len))?;
        assert!(endpoint.wait(receive)?.1 == payload(len));
    }
    endpoint.send(0, 3, &[1u8])?;
    assert!(endpoint.try_recv(0, 3, &mut [0u8])?.is_some());
    Ok(())
}

#[test]
fn a_probe_leaves_the_message_and_a_matched_probe_hides_it() {
    pair(
        |endpoint| {
            SIZES.iter().try_for_each(|&len| endpoint.send(1, 3, &payload(len)))?;
            let discarded = endpoint.ssend(1, 4, &payload(50_000));
            assert!(matches!(discarded, Err(Error::Refused(Rank(1)))), "{discarded:?}");
            meet(endpoint)
        },
        |endpoint| {
            for len in SIZES {
                let status = endpoint.probe(Any, 3)?;
                assert_eq!((status.bytes, endpoint.try_probe(0, Any)?), (len, Some(status)));
                let mut matched = endpoint.mprobe(0, 3)?;
                assert_eq!(matched.status(), status);
                assert_ne!(endpoint.try_probe(0, 3)?, Some(status));
                let mut room = vec![0u8; len];
                assert!(len == 0 || endpoint.recv_matched(&mut matched, &mut room[1..]).is_err());
                endpoint.recv_matched(&mut matched, &mut room)?;
                assert!(room == payload(len));
                assert!(matches!(
                    endpoint.recv_matched(&mut matched, &mut room),
                    Err(Error::StaleHandle)
                ));
            }
            drop(endpoint.mprobe(0, 4)?);
            meet(endpoint)
        },
    );
}

#[test]
fn a_deadline_passes_with_nothing_sent_or_received() {
    pair(
        |endpoint| {
            let timed_out = endpoint.send_until(1, 1, &payload(1 << 20), soon());
            assert!(matches!(timed_out, Err(Error::TimedOut)));
            meet(endpoint)?;
            meet(endpoint)?;
            endpoint.send_until(1, 1, &payload(2 << 20), Instant::now() + Duration::from_secs(60))
        },
        |endpoint| {
            meet(endpoint)?;
            let deadline = soon();
            assert!(matches!(
                endpoint.recv_until(0, 1, &mut [0u8; 8], deadline),
                Err(Error::TimedOut)
            ));
            assert!(Instant::now() >= deadline);
            assert!(matches!(endpoint.probe_until(Any, Any, soon()), Err(Error::TimedOut)));
            assert!(matches!(endpoint.mprobe_until(Any, Any, soon()), Err(Error::TimedOut)));
            assert!(matches!(endpoint.recv_buffer_until::<u8>(0, 1, soon()), Err(Error::TimedOut)));
            assert!(
                endpoint.try_recv(0, 1, &mut [0u8])?.is_none()
                    && endpoint.try_mprobe(0, 1)?.is_none()
            );
            meet(endpoint)?;
            assert!(endpoint.recv_vec::<u8>(0, 1)?.1 == payload(2 << 20));
            Ok(())
        },
    );
}

#[test]
fn sends_are_delivered_while_the_sender_never_calls_the_library() {
    let received = std::sync::Barrier::new(2);
    pair(
        |endpoint| {
            let large = endpoint.isend(1, 2, payload(3 << 20))?;
            (0..50u8).try_for_each(|number| endpoint.send(1, 1, &[number]))?;
            received.wait();
            Ok(endpoint.wait(large).map(drop)?)
        },
        |endpoint| {
            (0..50)
                .for_each(|number| assert_eq!(endpoint.recv_vec::<u8>(0, 1).unwrap().1, [number]));
            assert!(endpoint.recv_vec::<u8>(0, 2)?.1 == payload(3 << 20));
            received.wait();
            Ok(())
        },
    );
}

#[test]
fn sleeping_at_once_loses_no_wake_up() {
    let mut settings = Settings::default();
    settings.spin = Some(Duration::ZERO);
    testing::run_with(2, &settings, |endpoint| {
        (0..5_000).try_for_each(|_| meet(endpoint))?;
        send_every_size(endpoint)
    });
}

#[test]
fn messages_to_self_keep_their_order_whatever_their_sizes() -> Result<()> {
    let (endpoint, mut random) = (unisono::init()?, fastrand::Rng::with_seed(3));
    let sizes: Vec<_> = (0..300).map(|_| SIZES[random.usize(..15)]).collect();
    for batch in sizes.chunks(5) {
        let sends: Vec<_> = batch.iter().map(|&len| endpoint.isend(0, 0, payload(len))).collect();
        for &len in batch {
            assert!(endpoint.recv_vec::<u8>(0, 0)?.1 == payload(len));
        }
        endpoint.wait_all(sends.into_iter().map(Result::unwrap))?;
    }
    Ok(())
}

#[test]
fn a_long_one_way_stream_arrives_whole_and_in_order() {
    let size_of = |number: usize| [8, 100, 1_000, 5_000, 40_000][number / 4_000] + number % 7;
    let numbers = || (0..16_100).map(|number| (number, size_of(number)));
    pair(
        |endpoint| {
            numbers().try_for_each(|(at, len)| endpoint.send(1, 0, &vec![at as u8 | 1; len]))
        },
        |endpoint| {
            let mut room = vec![0u8; 50_000];
            for (number, len) in numbers() {
                let (status, filled) = endpoint.wait(endpoint.irecv(0, 0, room)?)?;
                assert!(status.bytes == len && filled[..len] == vec![number as u8 | 1; len]);
                room = filled;
            }
            Ok(())
        },
    );
}
