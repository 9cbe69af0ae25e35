//! The simulator's ledger checks in every run that a subtask starts only after its dependencies,
//! that no slot is overfilled, and that no subtask has two results.

use crate::sim::{Report, Scenario};

#[track_caller]
fn solve(scenario: Scenario) -> Report {
    let report = scenario.run().unwrap().report;
    let counts = [report.submitted, report.solved];
    assert_eq!(counts, [scenario.tasks; 2], "{scenario:?}\n{report:?}");
    report
}

#[test]
fn time_is_well_used_and_deadlines_are_met_at_every_size() {
    let sizes =
        [(1, 1, 3), (1, 100, 10), (10, 100, 30), (100, 1, 100), (100, 10, 100), (5000, 1, 200)];
    for (workers, boards, tasks) in sizes {
        for (fail, least) in [(0.0, 0.97), (0.1, 0.94)] {
            let report = solve(Scenario { fail, ..Scenario::new(workers, boards, tasks) });
            assert!(report.useful_share >= least, "{report:?}");
            assert!(workers < 100 || report.on_time * 100 >= tasks * 95, "{report:?}");
            assert_eq!(report.workers_failed, (f64::from(workers) * fail) as u32);
            assert_eq!(report.boards_restarted > 0, fail > 0.0);
            assert!(fail > 0.0 || report.lost_s == 0.0);
        }
    }
}

#[test]
fn the_share_charges_for_delays_and_for_lost_work() {
    let with_delay = |ms| {
        solve(Scenario { delay: std::time::Duration::from_millis(ms), ..Scenario::new(50, 2, 20) })
    };
    let (near, far) = (with_delay(5), with_delay(100));
    assert_eq!(near.useful_s, far.useful_s);
    assert!(far.dispatching_s > 10.0 * near.dispatching_s && far.idle_s > 10.0 * near.idle_s);
    assert!(far.useful_share < 0.94, "{far:?}");
    let failing = solve(Scenario { fail: 0.5, ..Scenario::new(50, 2, 20) });
    assert!(failing.useful_s == near.useful_s && failing.lost_s > 20.0, "{failing:?}");
}

/// So many workers may die in it that a subtask is given up.
fn run_any_mix(seed: u64) -> Report {
    let mut rng = fastrand::Rng::with_seed(seed);
    let scenario = Scenario {
        fail: rng.f64() * 0.7,
        slow: rng.f64() * 0.3,
        loss: rng.f64() * 0.3,
        load: 0.2 + rng.f64() * 3.0,
        delay: std::time::Duration::from_millis(rng.u64(1..=100)),
        seed,
        ..Scenario::new(rng.u32(1..40), rng.u32(1..5), rng.u32(1..6))
    };
    let report = scenario.run().unwrap().report;
    let is_whole =
        report.submitted == scenario.tasks && report.solved + report.deadly >= scenario.tasks;
    assert!(is_whole, "{scenario:?}\n{report:?}");
    report
}

#[test]
fn every_task_is_solved_once_under_any_mix_of_faults_and_a_seed_repeats() {
    let seeds = std::env::var("UNISONO_TEST_SEEDS").map_or(100, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let report = run_any_mix(seed);
        assert!(seed % 10 != 0 || run_any_mix(seed) == report);
    }
}

#[test]
fn a_subtask_under_which_five_workers_have_died_fails_only_its_own_task() {
    let report = run_any_mix(6287);
    assert_eq!([report.submitted, report.solved, report.deadly], [3, 2, 1]);
}
