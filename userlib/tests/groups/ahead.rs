//! Members that run ahead of a round.

use crate::on_every_path;
use std::time::Duration;
use unisono::group::{Call, Op, Shape, packed};
use unisono::{Error, Group, Rank, Result, testing};

/// Runs one operation that `rng` draws, in a form that `own_rng` draws, and checks its result.
fn run_one(group: &Group<'_>, rng: &mut fastrand::Rng, own_rng: &mut fastrand::Rng) -> Result<()> {
    let (own, size) = (group.rank().0, group.size());
    let (root, salt) = (rng.u32(..size), rng.u32(..1000));
    let len = [0, 1, 2, 3, 40, 40, 1000, 1100, 8200][rng.usize(..9)];
    let part = |member: u32| (0..len as u32).map(move |at| at + salt * (member + 1));
    let sum = |members: u32| {
        (0..len as u32).map(|at| members * at + salt * members * (members + 1) / 2).collect()
    };
    let (mine, all) = (Vec::from_iter(part(own)), Vec::from_iter((0..size).flat_map(part)));
    let (spans, is_root) = (packed(vec![len; size as usize]), own == root);
    let (mut one, mut many) = (mine.clone(), vec![0; if is_root { all.len() } else { 0 }]);
    let verb = rng.u8(..9);
    let (call, expected) = match verb {
        0 => (Call::broadcast(root, &mut one), part(root).collect()),
        1 => (Call::scatter(root, &all, zeroed(&mut one)), mine.clone()),
        2 => (Call::scatter_varying(root, &all, &spans, zeroed(&mut one)), mine.clone()),
        3 => (Call::gather(root, &mine, &mut many), mine.clone()),
        4 => (Call::gather_varying(root, &mine, &mut many, &spans), mine.clone()),
        5 if is_root => (Call::reduce(root, Op::Sum, &mine, &mut one), sum(size)),
        5 => (Call::reduce(root, Op::Sum, &mine, &mut []), mine.clone()),
        6 => (Call::scan(Op::Sum, &mine, zeroed(&mut one)), sum(own + 1)),
        7 => (Call::exclusive_scan(Op::Sum, &mine, &mut one), sum(own.max(1))),
        _ => (Call::allreduce(Op::Sum, &mine, &mut one), sum(size)),
    };
    match own_rng.u8(..16) {
        0 => group.run(call),
        1 => group.start(call).wait(),
        _ => group.run_ahead(call),
    }?;
    assert!(one == expected && (!is_root || !matches!(verb, 3 | 4) || many == all), "verb {verb}");
    Ok(())
}

fn zeroed(output: &mut [u32]) -> &mut [u32] {
    output.fill(0);
    output
}

#[test]
fn results_are_the_same_whoever_runs_ahead_and_whoever_sleeps() {
    for ranks in [2, 3, 6] {
        on_every_path(ranks, |group| {
            let mut rng = fastrand::Rng::with_seed(ranks.into());
            let mut own_rng = fastrand::Rng::with_seed(100 + u64::from(group.rank().0));
            (0..1000).try_for_each(|_| {
                if own_rng.u8(..) == 0 {
                    std::thread::sleep(Duration::from_millis(3));
                }
                run_one(group, &mut rng, &mut own_rng)
            })
        });
    }
}

/// Runs `body` on two members, with a board and with notes.
fn in_pairs(body: impl Fn(&Group<'_>) -> Result<()> + Sync) {
    for shape in [Shape::Tree, Shape::Exchange] {
        testing::run(2, |endpoint| {
            let group = endpoint.world().reshaped(shape)?;
            group.barrier().and_then(|()| body(&group))
        });
    }
}

#[test]
fn a_root_returns_before_the_others_have_called_and_closing_loses_nothing() {
    in_pairs(|group| {
        let (endpoint, is_root) = (group.endpoint(), group.rank() == Rank(0));
        if !is_root {
            endpoint.recv::<u8>(0, 0, &mut [])?;
        }
        for number in 1..=8 {
            let mut data = [if is_root { number } else { 0 }; 20];
            group.run_ahead(Call::broadcast(0, &mut data))?;
            assert_eq!(data, [number; 20]);
        }
        if is_root { endpoint.send(1, 0, b"") } else { Ok(()) }
    });
}

#[test]
fn a_disagreement_that_nobody_waited_for_fails_a_later_operation_once() {
    in_pairs(|group| {
        group.run_ahead(Call::broadcast(group.rank(), &mut [0u8]))?;
        let Err(Error::Disagreement(late)) = group.barrier() else { panic!("it went unnoticed") };
        assert_eq!((late.operation, &late.dissenters[..]), (1, &[Rank(1)][..]));
        assert!(late.to_string().ends_with("with root 1"), "{late}");
        group.barrier()
    });
}

#[test]
fn a_member_takes_no_data_from_a_source_that_disagrees() {
    on_every_path(4, |group| {
        let (own, mut data) = (group.rank().0, [group.rank().0; 3]);
        let first = group.run_ahead(Call::broadcast(0, &mut data[..2 + usize::from(own == 2)]));
        assert!(own != 2 || first.is_err() && data == [2; 3]);
        assert!(first.is_err() || data[..2] == [0; 2]);
        let errors = [first, group.barrier()].into_iter().filter_map(Result::err);
        let errors = Vec::from_iter(errors);
        assert!(matches!(&errors[..], [Error::Disagreement(it)] if it.dissenters == [Rank(2)]));
        group.barrier()
    });
}

#[test]
fn a_member_that_runs_ahead_of_one_that_has_gone_is_soon_told() {
    for says_so in [false, true] {
        in_pairs(|group| {
            let copy = group.duplicate();
            copy.barrier()?;
            if group.rank() == Rank(1) {
                if !says_so {
                    std::mem::forget(copy);
                }
                return Ok(());
            }
            let [.., last] = [(); 9].map(|()| copy.run_ahead(Call::broadcast(0, &mut [0u8])));
            assert!(matches!(last, Err(Error::MemberLeft(Rank(1)) | Error::PeerGone { .. })));
            Ok(())
        });
    }
}
