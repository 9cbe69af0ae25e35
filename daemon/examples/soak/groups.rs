//! Group operations and a group's segments, each checked against what its inputs imply.

use crate::crew::FOREVER;
use crate::payload::{Payload, compare, length, rng_of};
use crate::witness;
use fastrand::Rng;
use std::time::Instant;
use unisono::future::block_on;
use unisono::group::{Call, Concatenation, Op, Shape, Speeches};
use unisono::{Group, Result};

const OPERATIONS: u32 = 16;
const BRIEF_GROUPS: u32 = 12;
const LONGEST: usize = 48 << 10;

/// Runs operations on `group`, and on groups made from it. All members' `rng` are alike.
pub fn exercise(group: &Group<'_>, rng: &mut Rng) -> Result<()> {
    operate(group, rng)?;
    // The library remembers the last thousand groups. This fills that list early in the run.
    (0..BRIEF_GROUPS).try_for_each(|_| group.duplicate().barrier())?;
    let (host, mut for_child) = (group.host_of(group.rank()), rng.fork());
    match rng.u8(..5) {
        0 => operate(&group.reshaped(Shape::Flat)?, &mut for_child),
        1 => operate(&group.reshaped(Shape::Exchange)?, &mut for_child),
        2 => operate(&group.split(host, 0)?.expect("it has a colour"), &mut for_child),
        3 => operate(&group.duplicate(), &mut for_child),
        _ => use_segments(group, for_child.u64(..)),
    }
}

fn operate(group: &Group<'_>, rng: &mut Rng) -> Result<()> {
    let before = group.report().paths;
    (0..OPERATIONS).try_for_each(|_| one_operation(group, rng.u64(..)))?;
    let after = group.report().paths;
    witness::count("operations on a board", after.board - before.board);
    witness::count("operations on modules", after.module - before.module);
    witness::count("operations on a daemon", after.daemon - before.daemon);
    witness::count("operations by exchange", after.exchange - before.exchange);
    witness::count("operations by the hosts", after.hosts - before.hosts);
    Ok(())
}

fn one_operation(group: &Group<'_>, seed: u64) -> Result<()> {
    let (own, size, mut rng) = (group.rank().index(), group.size() as usize, rng_of(seed));
    let (len, root) = (length(&mut rng, 8 * LONGEST) / 8, rng.usize(..size));
    let numbers = |member: usize, len: usize| {
        let mut rng = rng_of((seed, member));
        Vec::from_iter((0..len).map(|_| rng.u64(..)))
    };
    let sum = |members: std::ops::Range<usize>, len| {
        members.fold(vec![0u64; len], |sums, member| {
            sums.iter().zip(numbers(member, len)).map(|(sum, it)| sum.wrapping_add(it)).collect()
        })
    };
    let part = len / size;
    let all = |len_of: &dyn Fn(usize) -> usize| {
        Vec::from_iter((0..size).flat_map(|it| numbers(it, len_of(it))))
    };
    let own_part = |whole: Vec<u64>| whole[own * part..][..part].to_vec();
    // Members may differ in the form.
    let run = |call: Call<'_>| match rng_of((seed, "form", own)).u8(..6) {
        0 => group.start(call).wait(),
        1 => block_on(group.run_async(call)),
        2 => group.run_until(call, Instant::now() + FOREVER),
        3 => group.run(call),
        _ => group.run_ahead(call),
    };
    let check = |expected: Vec<u64>, operation: &dyn Fn(&mut [u64]) -> Result<()>| {
        let mut found = vec![0; expected.len()];
        operation(&mut found).map(|()| compare(&found, &expected))
    };
    let (input, parts, at) = (numbers(own, len), numbers(own, part * size), root as u32);
    let at_root = |result| if own == root { result } else { Vec::new() };
    match rng.u8(..13) {
        0 => run(Call::barrier()),
        1 => check(sum(0..own + 1, len), &|out| run(Call::scan(Op::Sum, &input, out))),
        2 => check(at_root(sum(0..size, len)), &|out| run(Call::reduce(at, Op::Sum, &input, out))),
        3 => check(all(&|_| part), &|out| run(Call::allgather(&input[..part], out))),
        4 => check(at_root(all(&|_| part)), &|out| run(Call::gather(at, &input[..part], out))),
        5 => check(own_part(numbers(root, len)), &|out| run(Call::scatter(at, &parts, out))),
        6 => check(own_part(sum(0..size, len)), &|out| {
            run(Call::reduce_scatter(Op::Sum, &parts, out))
        }),
        7 => {
            let expected = (0..size).flat_map(|member| own_part(numbers(member, len))).collect();
            check(expected, &|out| run(Call::all_to_all(&parts, out)))
        }
        8 => {
            let mut data = input;
            run(Call::broadcast(at, &mut data)).map(|()| compare(&data, &numbers(root, len)))
        }
        9 => {
            let (len_of, mut found) = (|member| len >> member, Concatenation::default());
            run(Call::concat(&input[..len_of(own)], &mut found))?;
            compare(found.whole(), &all(&len_of));
            Ok(())
        }
        10 => {
            let (len_of, mut heard) =
                (|member| part * usize::from(member <= root), Speeches::default());
            group.speak((own <= root).then_some(&input[..part]), &mut heard)?;
            compare(&Vec::from_iter(heard.iter().flat_map(|(_, it)| it.to_vec())), &all(&len_of));
            Ok(())
        }
        _ => check(sum(0..size, len), &|out| run(Call::allreduce(Op::Sum, &input, out))),
    }?;
    witness::progress("group operations");
    Ok(())
}

fn use_segments(group: &Group<'_>, seed: u64) -> Result<()> {
    const LOCK: usize = 0;
    const SEMAPHORE: usize = 8;
    const ADDED: usize = 16;
    const GUARDED: usize = 24;
    const SLOT: usize = (600 << 10) + 1;
    let (own, size) = (group.rank().index(), group.size() as usize);
    let slot = |writer: usize| 32 + writer * SLOT;
    let payload =
        |writer: usize, owner: usize| Payload::draw(&mut rng_of((seed, writer, owner)), SLOT);
    let segments = group.segments(slot(size))?;
    for (owner, segment) in segments.iter().enumerate() {
        segment.put(slot(own), &payload(own, owner).bytes())?;
        segment.fetch_add(ADDED, 1u64)?;
        let (guard, mut guarded) = (segment.lock(LOCK)?, [0u64]);
        segment.get(GUARDED, &mut guarded)?;
        segment.put(GUARDED, &[guarded[0] + 1])?;
        guard.unlock()?;
        segment.semaphore(SEMAPHORE)?.post(1)?;
    }
    segments.flush()?;
    group.barrier()?;
    for (owner, segment) in segments.iter().enumerate() {
        let writer = (own + 1) % size;
        let mut found = vec![0; payload(writer, owner).len];
        segment.get(slot(writer), &mut found)?;
        payload(writer, owner).check(&found);
        compare(&[segment.load::<u64>(ADDED)?, segment.load(GUARDED)?], &[size as u64; 2]);
        assert!(segment.semaphore(SEMAPHORE)?.try_wait()?, "a permit is missing");
    }
    group.barrier()?;
    witness::progress("rounds of segments");
    Ok(())
}
