//! Members that disagree, leave or die.

use crate::on_every_path;
use unisono::group::{Cluster, Op, Shape};
use unisono::{Error, Rank, Result, testing};

fn text(result: Result<()>) -> String {
    result
        .unwrap_err()
        .to_string()
        .split_once(": ")
        .map(|(_, text)| text.into())
        .unwrap_or_default()
}

#[test]
fn members_that_disagree_all_get_one_error_that_names_them_and_can_go_on() {
    on_every_path(5, |group| {
        let own = group.rank().0;
        let differ = |odd: &[u32], unusual: &dyn Fn() -> Result<()>| match odd.contains(&own) {
            true => unusual(),
            false => group.allreduce_in_place(Op::Sum, &mut [0.0f64]),
        };
        let usual = "allreduce (Sum) on 8 bytes of f64";
        assert_eq!(
            text(differ(&[3], &|| group.barrier())),
            format!("ranks 0-2, 4: {usual}; rank 3: barrier")
        );
        assert_eq!(
            text(differ(&[0, 1], &|| group.allreduce_in_place(Op::Sum, &mut [0i64]))),
            format!("ranks 2-4: {usual}; ranks 0-1: allreduce (Sum) on 8 bytes of i64")
        );
        let longer =
            differ(&[4], &|| group.allreduce_in_place(Op::Sum, &mut vec![0.0f64; 1 << 17]));
        assert!(matches!(&longer, Err(Error::Disagreement(it)) if it.dissenters == [Rank(4)]));
        assert!(text(longer).ends_with("rank 4: allreduce (Sum) on 1048576 bytes of f64"));
        assert!(
            text(differ(&[1], &|| group.allreduce_in_place(Op::Max, &mut [0.0f64])))
                .contains("rank 1: allreduce (Max)")
        );
        let roots = text(group.broadcast(u32::from(own == 2), &mut vec![[0u8; 3]; 50_000]));
        assert!(
            roots.ends_with("rank 2: broadcast on 150000 bytes of its own 3-byte type with root 1"),
            "{roots}"
        );
        let counts = if own == 0 { [2, 1, 1, 0, 1] } else { [2, 1, 1, 1, 0] };
        let shares = group.reduce_scatter_varying(
            Op::Sum,
            &[0; 5],
            &counts,
            &mut vec![0; counts[own as usize]],
        );
        assert!(matches!(shares, Err(Error::Disagreement(it)) if it.dissenters == [Rank(0)]));
        assert_eq!(group.count(true)?, 5);
        Ok(())
    });
}

#[test]
fn bad_arguments_are_named_to_their_caller_and_hang_nobody() {
    on_every_path(3, |group| {
        let is_odd = group.rank() == Rank(1);
        let expect = |result: Result<()>, fault: &str| match is_odd {
            true => assert_eq!(result.unwrap_err().to_string(), fault),
            false => assert!(text(result).ends_with("rank 1: a call with bad arguments")),
        };
        expect(
            group.broadcast(if is_odd { 9 } else { 0 }, &mut [0]),
            "the root is 9, in a group of 3",
        );
        expect(
            group.allgather(&[0], &mut vec![0; 3 + usize::from(is_odd)]),
            "the output has 4 elements, and needs 3",
        );
        let spans = [0..1, 1..2, 2..3 + usize::from(is_odd)];
        expect(
            group.allgather_varying(&[0], &mut [0; 3], &spans),
            "span 2 is 2..4, in an output of 3 elements",
        );
        expect(
            group.histogram(&[1], &[0, if is_odd { -1 } else { 1 }]).map(drop),
            "the edges of a histogram must rise",
        );
        group.barrier()
    });
}

#[test]
fn a_part_of_the_wrong_length_is_an_error_where_it_lands() {
    for len in [2, 400_000] {
        on_every_path(2, |group| {
            let (input, mut output) = (vec![7u8; 2 * len], vec![0; 2 * len]);
            let (sends, receives) = ([0..len, len..2 * len], [0..len - 1, len..2 * len - 1]);
            let mut mixed = receives.clone();
            mixed[group.rank().index()] = sends[group.rank().index()].clone();
            let (own, other) = (group.rank().0, 1 - group.rank().0);
            assert_eq!(
                text(group.all_to_all_varying(&input, &sends, &mut output, &mixed)),
                format!("rank {other} sends {len} bytes where rank {own} expects {}", len - 1)
            );
            assert!(group.allgather_varying(&input[..len], &mut output, &mixed).is_err());
            group.barrier()
        });
    }
}

#[test]
fn using_a_group_that_a_member_has_dropped_is_an_error() {
    on_every_path(4, |group| {
        let copy = group.duplicate();
        if group.rank() != Rank(0) {
            assert!(text(copy.barrier()).ends_with("rank 0: dropping or shrinking the group"));
            assert!(matches!(copy.barrier(), Err(Error::MemberLeft(Rank(0)))));
        }
        drop(copy);
        group.barrier()
    });
}

#[test]
fn the_others_can_shrink_a_group_that_a_member_has_dropped() {
    for leaver in [0, 2] {
        on_every_path(3, |group| {
            let copy = group.duplicate();
            if group.rank() != Rank(leaver) {
                assert_eq!(copy.shrink()?.group.count(true)?, 2);
            }
            drop(copy);
            group.barrier()
        });
    }
}

#[test]
fn a_mistake_that_the_group_outlived_is_not_where_it_must_go_on_from() {
    on_every_path(3, |group| {
        let (copy, len) = (group.duplicate(), 50_000);
        let mut spans = unisono::group::packed([len; 3]);
        spans[2].end -= usize::from(group.rank() == Rank(0));
        let outcome = copy.allgather_varying(&vec![0u8; len], &mut vec![0; 3 * len], &spans);
        assert!(outcome.is_err() || group.rank() != Rank(0));
        (0..4).try_for_each(|_| copy.barrier())?;
        assert_eq!(copy.shrink()?.completed, 5);
        Ok(())
    });
}

#[test]
fn the_survivors_of_any_member_get_errors_shrink_the_group_and_go_on() {
    for (victim, path, len) in
        (0..5).flat_map(|it| (0..3).map(move |path| (it, path, 1 << (4 * it))))
    {
        testing::run(5, |endpoint| {
            let world = endpoint.world();
            let (cluster, exchange) =
                (Cluster::new(&world, &[world.rank().0 / 2], 0)?, world.reshaped(Shape::Exchange)?);
            let group = [&world, cluster.group(), &exchange][path].duplicate();
            (0..3).try_for_each(|_| group.barrier())?;
            if world.rank() == Rank(victim) {
                // It goes without a word to the group.
                std::mem::forget(group);
                return Ok(());
            }
            let failure = group.allreduce_in_place(Op::Sum, &mut vec![0u32; len]).unwrap_err();
            assert!(
                matches!(failure, Error::PeerGone { rank, .. } if rank == Rank(victim)),
                "{failure}"
            );
            let shrunk = group.shrink()?;
            assert_eq!(
                (&shrunk.lost[..], shrunk.completed, shrunk.completed_by_any),
                (&[Rank(victim)][..], 3, 3)
            );
            assert_eq!(shrunk.group.count(true)?, 4);
            Ok(())
        });
    }
}
