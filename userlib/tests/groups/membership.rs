//! Splitting, duplicating and choosing members, and the limits on modules.

use unisono::group::{Call, Cluster, Op};
use unisono::{Group, Rank, Result, testing};

fn job_ranks(group: &Group<'_>) -> Result<Vec<u32>> {
    let mut all = vec![0; group.size() as usize];
    group.allgather(&[group.endpoint().rank().0], &mut all).map(|()| all)
}

#[test]
fn a_split_orders_by_key_and_then_by_rank() {
    let groups = testing::run(7, |endpoint| {
        let (world, rank) = (endpoint.world(), endpoint.rank().0);
        let half = world.split((rank != 3).then_some(rank % 2), -i64::from(rank / 4))?;
        // The member that had no colour must not be out of step in the next.
        assert_eq!(world.split(Some(0), 0)?.unwrap().count(true)?, 7);
        half.as_ref().map(job_ranks).transpose()
    });
    assert_eq!(
        groups[..4],
        [Some(vec![4, 6, 0, 2]), Some(vec![5, 1]), Some(vec![4, 6, 0, 2]), None]
    );
}

#[test]
fn only_its_members_make_a_subset() {
    testing::run(4, |endpoint| {
        let (world, members) = (endpoint.world(), [3, 0, 2].map(Rank));
        for _ in 0..2 {
            match world.subset(7, &members) {
                Ok(group) => assert_eq!(job_ranks(&group)?, [3, 0, 2]),
                Err(error) => assert_eq!(error.to_string(), "the caller, rank 1, is not listed"),
            }
        }
        let refusal = |members: &[u32]| {
            world
                .subset(0, &members.iter().map(|&it| Rank(it)).collect::<Vec<_>>())
                .unwrap_err()
                .to_string()
        };
        assert_eq!(refusal(&[1, 2, 1]), "rank 1 is listed twice");
        assert_eq!(refusal(&[4, 0]), "rank 4 is not in a group of 4");
        Ok(())
    });
}

#[test]
fn duplicates_keep_their_operations_apart() {
    testing::run(2, |endpoint| {
        let groups = [endpoint.world().duplicate(), endpoint.world().duplicate()];
        let (mut a, mut b) = ([1u8], [10u8]);
        let mut calls = [
            (0, Call::allreduce_in_place(Op::Sum, &mut a)),
            (1, Call::allreduce_in_place(Op::Sum, &mut b)),
        ];
        calls.rotate_left(endpoint.rank().index());
        calls
            .map(|(index, call)| groups[index].start(call))
            .into_iter()
            .try_for_each(|it| it.wait())?;
        assert_eq!((a, b), ([2], [20]));
        Ok(())
    });
}

#[test]
fn when_boards_and_slots_run_out_the_hosts_do_the_work_until_some_are_free() {
    testing::run(3, |endpoint| {
        let world = endpoint.world();
        let path = |group: &Group<'_>| {
            assert_eq!(job_ranks(group)?, [0, 1, 2]);
            let paths = group.report().paths;
            Result::Ok(
                [paths.board, paths.module, paths.exchange]
                    .iter()
                    .position(|&count| count > 0)
                    .unwrap(),
            )
        };
        let mut groups: Vec<_> = (0..520).map(|_| world.duplicate()).collect();
        let paths = groups.iter().map(path).collect::<Result<Vec<_>>>()?;
        assert_eq!(
            paths.chunk_by(|a, b| a == b).map(|it| (it[0], it.len())).collect::<Vec<_>>(),
            [(0, 255), (1, 256), (2, 9)]
        );
        groups.clear();
        // Behind everyone's leaving, on the same rings.
        endpoint.ranks().try_for_each(|rank| endpoint.send(rank, 0, b""))?;
        endpoint.ranks().try_for_each(|rank| endpoint.recv::<u8>(rank, 0, &mut []).map(drop))?;
        assert_eq!(path(&world.duplicate())?, 0);
        assert_eq!(path(Cluster::new(&world, &[0], 0)?.group())?, 1);
        Ok(())
    });
}
