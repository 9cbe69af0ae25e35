//! Shared segments, mapped and by messages.

use crate::late;
use std::time::{Duration, Instant};
use unisono::group::Op;
use unisono::segment::raw::{Part, Rule, Span, Update};
use unisono::segment::{Fault, Path};
use unisono::testing::{run, run_with};
use unisono::{Driver, Endpoint, Error, Rank, Result};

/// Runs `body` where other ranks' segments are mapped, and where they are not.
fn on_every_path(ranks: u32, body: impl Fn(&mut Endpoint, Path) -> Result<()> + Sync) {
    run(ranks, |endpoint| body(endpoint, Path::Direct));
    for driver in [Driver::Udp, Driver::Tcp] {
        run_with(ranks, &crate::with_driver(driver), |endpoint| body(endpoint, Path::Messages));
    }
}

fn fault<T: std::fmt::Debug>(result: Result<T>) -> Fault {
    match result {
        Err(Error::Segment(fault)) => *fault,
        other => panic!("{other:?} is no segment's fault"),
    }
}

#[test]
fn random_puts_and_gets_agree_with_a_plain_array() {
    const LEN: usize = (8 << 20) + 3;
    on_every_path(2, |endpoint, path| {
        let segments = endpoint.world().segments(LEN)?;
        let theirs = &segments[1 - endpoint.rank().index()];
        assert_eq!((theirs.path(), theirs.len(), segments.own().path()), (path, LEN, Path::Direct));
        let mut rng = fastrand::Rng::with_seed(endpoint.rank().0.into());
        let (mut model, mut noise) = (vec![0u8; LEN], vec![0u8; LEN + 256]);
        rng.fill(&mut noise);
        for round in 0..400 {
            let most = 1 << rng.u32(..18);
            let len = if round % 200 == 0 { LEN } else { rng.usize(..=most) };
            let at = rng.usize(..=LEN - len);
            if round == 0 || round != 200 && rng.bool() {
                let data = &noise[rng.usize(..256)..][..len];
                model[at..][..len].copy_from_slice(data);
                theirs.put(at, data)?;
            } else {
                let mut got = vec![0u8; len];
                theirs.get(at, &mut got)?;
                assert!(got == model[at..][..len], "{len} bytes at {at}");
            }
        }
        theirs.flush()?;
        let (sent, mut own) = (endpoint.isend(theirs.owner(), 0, model)?, vec![0u8; LEN]);
        let (_, expected) = endpoint.recv_vec::<u8>(theirs.owner(), 0)?;
        endpoint.wait(sent)?;
        segments.own().get(0, &mut own)?;
        assert!(own == expected);
        endpoint.world().barrier()
    });
}

#[test]
fn access_outside_a_segment_is_an_error_and_changes_nothing() {
    on_every_path(2, |endpoint, _| {
        let segments = endpoint.world().segments(64)?;
        for segment in segments.iter() {
            for offset in [57, 64, 1 << 40, usize::MAX - 7] {
                let (owner, size) = (segment.owner(), Some(64));
                let outside = Fault::OutOfRange { owner, offset, len: 8, size };
                assert_eq!(fault(segment.put(offset, &[!0u64])), outside);
                assert_eq!(fault(segment.get(offset, &mut [0u64])), outside);
                if offset.is_multiple_of(8) {
                    assert_eq!(fault(segment.swap(offset, !0u64)), outside);
                    assert_eq!(fault(segment.lock(offset)), outside);
                    assert_eq!(fault(segment.semaphore(offset)), outside);
                }
            }
            assert_eq!(fault(segment.load::<u64>(4)), Fault::Misaligned { offset: 4, unit: 8 });
            assert_eq!(fault(segment.fetch_op(0, Op::MinAt, 1i32)), Fault::BadUpdate);
            let mut all = [1u8; 64];
            segment.get(0, &mut all)?;
            assert_eq!(all, [0; 64]);
        }
        endpoint.world().barrier()
    });
}

/// Only the owner knows what is attached, so only it can refuse.
#[test]
fn an_owner_refuses_what_lies_outside_its_memory() {
    on_every_path(2, |endpoint, _| {
        let (world, mut memory) = (endpoint.world(), [7u64; 6]);
        let middle = memory[2..].as_mut_ptr().cast::<u8>();
        // SAFETY: the memory outlives the segments, and is not used meanwhile.
        let segments = unsafe { world.segments_of(Part::Attached) }?;
        // SAFETY: as above.
        unsafe {
            segments.own().attach(middle, 16)?;
            assert_eq!(
                fault(segments.own().attach(middle.add(8), 16)),
                Fault::Attachment(middle.addr() + 8)
            );
        }
        let mut addresses = [0; 2];
        world.allgather(&[middle.addr()], &mut addresses)?;
        let other = 1 - endpoint.rank().index();
        let (theirs, start) = (&segments[other], addresses[other]);
        for offset in [0, start - 8, start + 16, start + 9] {
            let outside = Fault::OutOfRange { owner: theirs.owner(), offset, len: 8, size: None };
            assert_eq!(fault(theirs.put(offset, &[0u64]).and_then(|()| theirs.flush())), outside);
            assert_eq!(fault(theirs.get(offset, &mut [0u64])), outside);
        }
        assert!(matches!(fault(theirs.swap(start + 16, 0u64)), Fault::OutOfRange { .. }));
        assert!(matches!(fault(theirs.lock(start + 16)), Fault::OutOfRange { .. }));
        theirs.put(start, &[1u64, 2])?;
        theirs.flush()?;
        world.barrier()?;
        drop(segments);
        assert_eq!(memory, [7, 7, 1, 2, 7, 7]);
        Ok(())
    });
}

/// The owner's own updates are direct, so by messages the two paths meet.
#[test]
fn atomics_lose_no_update() {
    const ROUNDS: u32 = 300;
    on_every_path(3, |endpoint, _| {
        let segments = endpoint.world().segments(4096)?;
        let shared = &segments[0];
        let mut tickets = 0;
        for _ in 0..ROUNDS {
            tickets += shared.fetch_add(0, 1u64)?;
            shared.fetch_add(8, 0.5f64)?;
            shared.fetch_op(16, Op::Xor, 1u8 << endpoint.rank().0)?;
            let mut seen = shared.load::<u32>(20)?;
            while let found = shared.compare_and_swap(20, seen, seen + 1)?
                && found != seen
            {
                seen = found;
            }
            shared.accumulate(64, Op::Sum, &[2i16; 1000])?;
            // An element that no processor can update in one step.
            let update = Update::Overlay(Op::Sum, unisono::group::Element::U64);
            let ones = Span::at([1u64; 2].as_ptr().cast());
            // SAFETY: a single element's operands are copied at once.
            unsafe { shared.start_update(33, 16, Rule { update, unit: 16 }, ones, Span::NONE) }?;
        }
        shared.flush()?;
        let (all, mut total) = (u64::from(3 * ROUNDS), [0]);
        endpoint.world().allreduce(Op::Sum, &[tickets], &mut total)?;
        assert_eq!(total, [all * (all - 1) / 2]);
        assert_eq!((shared.load(8)?, shared.load(16)?), (all as f64 / 2.0, 0u8));
        assert_eq!(shared.load::<u32>(20)?, 3 * ROUNDS);
        let (mut sums, mut wide) = ([0i16; 1000], [0u64; 2]);
        shared.get(64, &mut sums)?;
        shared.get(33, &mut wide)?;
        assert_eq!((sums, wide), ([2 * all as i16; 1000], [all; 2]));
        endpoint.world().barrier()
    });
}

#[test]
fn a_lock_guards_data_in_another_ranks_segment() {
    on_every_path(3, |endpoint, _| {
        let segments = endpoint.world().segments(8)?;
        let (lock, data, mut count) = (&segments[0], &segments[1], [0u64]);
        for _ in 0..200 {
            let guard = lock.lock(0)?;
            assert_eq!(guard.inherited_from(), None);
            data.get(0, &mut count)?;
            data.put(0, &[count[0] + 1])?;
        }
        endpoint.world().barrier()?;
        assert_eq!(data.load::<u64>(0)?, 600);
        endpoint.world().barrier()
    });
}

#[test]
fn a_wait_that_is_given_up_takes_nothing() {
    on_every_path(2, |endpoint, _| {
        let (world, segments) = (endpoint.world(), endpoint.world().segments(24)?);
        let (shared, is_owner) = (&segments[0], endpoint.rank() == Rank(0));
        let (semaphore, brief) = (shared.semaphore(8)?, Duration::from_millis(2));
        let guard = is_owner.then(|| shared.lock(0)).transpose()?;
        world.barrier()?;
        assert!(shared.try_lock(0)?.is_none() && !semaphore.try_wait()?);
        assert!(matches!(semaphore.wait_until(Instant::now() + brief), Err(Error::TimedOut)));
        match shared.lock_until(0, Instant::now() + brief) {
            Err(Error::Deadlock) if is_owner => {}
            Err(Error::TimedOut) if !is_owner => {}
            other => panic!("{other:?}"),
        }
        world.barrier()?;
        drop(guard);
        // These deadlines pass with the verdicts on their way.
        for _ in 0..100 {
            drop(shared.lock_until(0, Instant::now()));
            semaphore.post(1)?;
            if semaphore.wait_until(Instant::now()).is_err() {
                semaphore.wait()?;
            }
        }
        drop(shared.lock(0)?);
        shared.put(16, &[u64::MAX >> 1])?;
        assert_eq!(fault(shared.lock(16)), Fault::BadWord(16));
        world.barrier()?;
        assert!(!semaphore.try_wait()?);
        world.barrier()
    });
}

#[test]
fn semaphores_carry_a_bounded_queue() {
    const SLOTS: usize = 4;
    on_every_path(3, |endpoint, _| {
        let segments = endpoint.world().segments(16 + 8 * SLOTS)?;
        let queue = &segments[0];
        let (filled, free) = (queue.semaphore(0)?, queue.semaphore(8)?);
        let slot = |item: u64| 16 + 8 * (item as usize % SLOTS);
        match endpoint.rank().0 {
            0 => free.post(SLOTS as u32)?,
            1 => (0..500).try_for_each(|item| {
                free.wait().and_then(|()| queue.put(slot(item), &[item])).and(filled.post(1))
            })?,
            _ => (0..500).try_for_each(|item| {
                filled.wait()?;
                assert_eq!(queue.load::<u64>(slot(item))?, item);
                free.post(1)
            })?,
        }
        endpoint.world().barrier()
    });
}

#[test]
fn a_lock_passes_on_when_its_holder_leaves_or_panics() {
    on_every_path(3, |endpoint, _| {
        let (world, segments) = (endpoint.world(), endpoint.world().segments(16)?);
        let shared = &segments[0];
        if endpoint.rank() == Rank(1) {
            std::mem::forget(shared.lock(0)?);
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                let _guard = shared.lock(8).unwrap();
                std::panic::resume_unwind(Box::new(()));
            }));
            return world.barrier();
        }
        world.barrier()?;
        if endpoint.rank() == Rank(0) {
            return endpoint.recv::<u8>(2, 0, &mut []).map(drop);
        }
        for offset in [8, 0] {
            assert_eq!(shared.lock(offset)?.inherited_from(), Some(Rank(1)));
            assert_eq!(shared.lock(offset)?.inherited_from(), None);
        }
        endpoint.send::<u8>(0, 0, &[])
    });
}

#[test]
fn a_wait_that_nobody_is_left_to_end_is_an_error() {
    run(1, |endpoint| {
        let segment = endpoint.create_segment("alone", 8)?;
        assert!(matches!(segment.semaphore(0)?.wait(), Err(Error::Deadlock)));
        Ok(())
    });
}

#[test]
fn a_name_leads_to_its_segment_until_that_is_dropped() {
    on_every_path(2, |endpoint, path| {
        let world = endpoint.world();
        assert_eq!(fault(endpoint.open_segment("none")), Fault::Missing("none".into()));
        assert!(matches!(fault(endpoint.create_segment("", 1)), Fault::Name(_)));
        if endpoint.rank() == Rank(0) {
            let segment = endpoint.create_segment("table", 24)?;
            segment.semaphore(0)?.wait()?;
            assert_eq!(endpoint.open_segment("table")?.load::<u64>(8)?, 42);
            let guard = segment.lock(16)?;
            world.barrier()?;
            std::mem::forget(guard);
            drop(segment);
            let again = endpoint.create_segment("table", 1)?;
            return world.barrier().and_then(|()| world.barrier()).map(|()| drop(again));
        }
        let segment = endpoint.await_segment("table", late())?;
        assert_eq!((segment.owner(), segment.len(), segment.path()), (Rank(0), 24, path));
        let taken = Fault::Taken { name: "table".into(), owner: Rank(0) };
        assert_eq!(fault(endpoint.create_segment("table", 8)), taken);
        segment.put(8, &[42u64])?;
        segment.semaphore(0)?.post(1)?;
        world.barrier()?;
        assert_eq!(fault(segment.lock(16)), Fault::Closed(Rank(0)));
        world.barrier()?;
        assert_eq!(fault(segment.load::<u64>(8)), Fault::Closed(Rank(0)));
        assert_eq!(endpoint.open_segment("table")?.len(), 1);
        world.barrier()
    });
}

#[test]
fn a_segment_is_served_while_its_owner_computes() {
    on_every_path(2, |endpoint, _| {
        if endpoint.rank() == Rank(0) {
            let (segment, deadline) = (endpoint.create_segment("busy", 16)?, late());
            // A direct load does not enter the library.
            while segment.load::<u64>(8)? < 20 {
                assert!(Instant::now() < deadline);
                std::thread::sleep(Duration::from_millis(1));
            }
            return endpoint.world().barrier();
        }
        let segment = endpoint.await_segment("busy", late())?;
        for round in 0..20u64 {
            let _guard = segment.lock(0)?;
            assert_eq!(segment.fetch_add(8, 1)?, round);
        }
        endpoint.world().barrier()
    });
}

#[test]
fn a_member_that_cannot_make_its_segment_fails_them_all() {
    run(2, |endpoint| {
        let (world, is_greedy) = (endpoint.world(), endpoint.rank() == Rank(1));
        match world.segments(if is_greedy { usize::MAX } else { 8 }) {
            Err(Error::Io(_)) if is_greedy => {}
            other => assert_eq!(fault(other), Fault::NotMade(Rank(1))),
        }
        let segments = world.segments(endpoint.rank().index())?;
        assert_eq!(segments.iter().map(|it| it.len()).collect::<Vec<_>>(), [0, 1]);
        world.barrier()
    });
}
