//! Quick forms of what the example `targets` measures, at a fraction of the usual effort.

use crate::checked_plan;
use crate::exhaustive::{Twist, small_case};
use crate::planted::{Hidden, Pattern, planted};

#[test]
fn small_cases_are_within_three_percent_of_the_exhaustive_optimum() {
    use Twist::*;
    let mut rng = fastrand::Rng::with_seed(7);
    let twists = [Plain, Plain, MaxDegree, Forwarding, Distances, Survive].repeat(4);
    let gaps =
        twists.iter().map(|&twist| (5, twist)).chain([(4, LinkTypes); 4]).map(|(nodes, twist)| {
            let (problem, optimum) = small_case(&mut rng, nodes, twist);
            let gap = checked_plan(&problem, 0.1).unwrap().cost / optimum - 1.0;
            assert!(gap > -1e-9, "{problem:?} has a plan below its optimum");
            gap
        });
    let gaps: Vec<_> = gaps.collect();
    assert!(gaps.iter().sum::<f64>() <= 0.03 * gaps.len() as f64, "{gaps:?}");
}

#[test]
fn larger_cases_are_within_fifteen_percent_of_a_planted_design() {
    for (hidden, pattern, max_degree) in [
        (Hidden::Torus, Pattern::Full(2), 6),
        (Hidden::Chords(4), Pattern::Uniform, 4),
        (Hidden::Clusters, Pattern::Near(3), 64),
        (Hidden::Hypercube, Pattern::Heavy, 8),
    ] {
        let (mut problem, cost) = planted(hidden, pattern, 64, 600, 7);
        problem.limit_degree(max_degree);
        let plan = checked_plan(&problem, 0.15).unwrap();
        assert!(plan.cost <= 1.15 * cost, "{hidden:?}: {} against {cost}", plan.cost);
    }
}
