//! Clusters of clusters, pipelines and the metronome.

use crate::on_every_path;
use std::time::{Duration, Instant};
use unisono::group::{Cluster, Metronome, Mode, Op, Order, Pace, Pipeline};
use unisono::{Rank, testing};

#[test]
fn sub_clusters_work_on_their_own_tasks_and_the_leader_switches_modes() {
    testing::run(8, |endpoint| {
        let (world, rank) = (endpoint.world(), endpoint.rank().0);
        let mut cluster =
            Cluster::new(&world, &[10 - rank / 4, rank / 2], u64::from(rank * 3 % 8))?;
        assert_eq!((cluster.leader(), cluster.parts()), (Rank(5), 2));
        assert_eq!(cluster.group().count(true)?, 8);

        let order = Order::Delegate(&[&[3], &[50, 0]]);
        assert_eq!(cluster.direct(cluster.leads().then_some(order))?, Mode::Autonomous);
        let rounds = cluster.task()[0];
        assert_eq!(cluster.task().len(), 1 + rank as usize / 4);
        let rack = cluster.part().unwrap();
        assert_eq!(rack.group().members()[rack.leader().index()], Rank([2, 5][rank as usize / 4]));
        // The racks run different numbers of rounds, and each delegates in turn.
        let total = (0..rounds)
            .try_fold(0, |total, _| rack.group().count(true).map(|it| total + it as u8))?;
        rack.direct(Some(Order::Delegate(&[&[1], &[2]])))?;
        let mut from_host = [rack.task()[0]];
        rack.part().unwrap().group().allreduce_in_place(Op::Sum, &mut from_host)?;
        assert_eq!(rack.finish(&from_host)?, [[2], [4]]);
        assert_eq!(cluster.finish(&[total, rank as u8])?, [[12, 2], [200, 5]]);

        for (order, mode, on_board) in
            [(Order::Flatten, Mode::Flat, true), (Order::Synchronize, Mode::Synchronous, false)]
        {
            assert_eq!(cluster.direct(Some(order))?, mode);
            assert_eq!(cluster.group().count(true)?, 8);
            assert_eq!(cluster.group().report().paths.board > 0, on_board);
        }
        let too_few = cluster.direct(Some(Order::Delegate(&[]))).unwrap_err().to_string();
        assert!(too_few.ends_with(if cluster.leads() {
            "0 tasks, for 2 sub-clusters"
        } else {
            "rank 5: a call with bad arguments"
        }));
        Ok(())
    });
}

#[test]
fn items_flow_through_a_pipeline_whose_stages_move() {
    on_every_path(3, |group| {
        let mut pipeline = Pipeline::new(group, &[0, 1, 1, 2].map(Rank), Pace::Barrier)?;
        for step in 0..10u8 {
            if step == 5 && group.rank() == Rank(2) {
                pipeline.reassign(1, 0)?;
            }
            pipeline.step(|stage, before, output| match stage {
                0 => output.push(step),
                _ => output.extend(before[stage - 1].iter().chain(&[group.rank().0 as u8])),
            })?;
            let second_stage = u8::from(step < 8);
            assert!(step < 3 || pipeline.outputs()[3] == [step - 3, second_stage, 1, 2]);
        }
        assert_eq!((pipeline.owners(), pipeline.steps()), (&[0, 0, 1, 2].map(Rank)[..], 10));
        assert!(pipeline.reassign(4, 0).is_err() && pipeline.reassign(0, 3).is_err());
        assert!(
            Pipeline::new(group, &[group.rank()], Pace::Barrier)
                .unwrap_err()
                .to_string()
                .contains("rank 1 has another pipeline")
        );
        Ok(())
    });
}

#[test]
fn a_periodic_pipeline_never_steps_early_and_counts_overruns() {
    testing::run(2, |endpoint| {
        let (world, period, began) = (endpoint.world(), Duration::from_millis(5), Instant::now());
        let mut pipeline = Pipeline::new(&world, &[Rank(1)], Pace::Period(period))?;
        for step in 0..6 {
            pipeline.step(|_, _, _| assert!(began.elapsed() >= period * step))?;
        }
        let before = pipeline.overruns();
        pipeline.step(|_, _, _| std::thread::sleep(period * 3))?;
        assert_eq!(pipeline.overruns(), before + 1);
        Ok(())
    });
}

#[test]
fn a_metronome_measures_delays_along_the_tree_and_reports_one_skew() {
    let seen = on_every_path(8, |group| {
        let mut metronome = Metronome::new(group)?;
        metronome.release()?;
        metronome.start()?;
        Ok((metronome.delays().to_vec(), metronome.skew()?))
    });
    assert!(seen.iter().all(|member| *member == seen[0]));
    let (on_board, in_tree) = (&seen[0][0].0, &seen[0][1].0);
    assert_eq!(*on_board, [Duration::ZERO; 8]);
    assert!(in_tree[0].is_zero() && in_tree[0] < in_tree[2] && in_tree[2] < in_tree[3]);
}
