//! Measures the planner against exhaustive optima and planted designs. Every plan is checked.
//!
//!     cargo run --release -p unisono-plan --example targets -- small|planted|large|survive|place [SEED [FILTER]]

#[path = "../tests/planner/checker.rs"]
mod checker;
#[path = "../tests/planner/exhaustive.rs"]
mod exhaustive;
#[path = "../tests/planner/planted.rs"]
mod planted;
#[path = "../tests/planner/stencil.rs"]
mod stencil;

use std::time::Instant;

use exhaustive::Twist;
use planted::{Hidden, Pattern};
use unisono_plan::{Hosts, Problem, Settings, place, plan};

/// The cost, if there is a plan, and the seconds that planning took.
fn timed(problem: &Problem) -> (Option<f64>, f64) {
    let start = Instant::now();
    let plan = plan(problem, &Settings::default(), |_| {});
    let seconds = start.elapsed().as_secs_f64();
    (plan.ok().map(|plan| checker::verified_cost(problem, &plan)), seconds)
}

fn small(seed: u64, is_chosen: impl Fn(&str) -> bool) {
    use Twist::*;
    let mut rng = fastrand::Rng::with_seed(seed);
    for (twist, nodes, cases) in [
        (Plain, 5, 100),
        (Plain, 6, 100),
        (Plain, 7, 20),
        (MaxDegree, 6, 50),
        (Forwarding, 6, 50),
        (Distances, 6, 50),
        (LinkTypes, 5, 50),
        (Survive, 5, 50),
    ] {
        let (name, mut rng) = (format!("{twist:?} {nodes}"), rng.fork());
        if !is_chosen(&name) {
            continue;
        }
        let gaps = (0..cases).filter_map(|_| {
            let (problem, optimum) = exhaustive::small_case(&mut rng, nodes, twist);
            Some(100.0 * (timed(&problem).0? / optimum - 1.0))
        });
        let gaps: Vec<_> = gaps.collect();
        println!(
            "{name:14} {} of {cases} solved, {} optimally; mean gap {:.2}%, worst {:.1}%",
            gaps.len(),
            gaps.iter().filter(|&&gap| gap < 1e-6).count(),
            gaps.iter().sum::<f64>() / gaps.len() as f64,
            gaps.iter().copied().fold(0.0, f64::max),
        );
    }
}

fn large(nodes: usize, flows: usize, seed: u64, is_chosen: impl Fn(&str) -> bool) {
    use {Hidden::*, Pattern::*};
    for (hidden, pattern, max_degree) in [
        (Torus, Uniform, None),
        (Torus, Near(3), None),
        (Torus, Near(3), Some(4)),
        (Torus, Full(3), None),
        (Torus, Heavy, None),
        (Chords(1), Full(6), None),
        (Chords(2), Near(4), Some(3)),
        (Chords(4), Uniform, Some(4)),
        (Chords(4), Full(3), None),
        (Chords(4), Full(3), Some(6)),
        (Chords(4), Heavy, Some(4)),
        (Chords(8), Full(2), None),
        (Chords(8), Full(2), Some(10)),
        (Clusters, Full(3), None),
        (Chords(4), Near(3), Some(4)),
        (Torus, Full(3), Some(4)),
        (Hypercube, Full(2), None),
    ] {
        let limit = max_degree.map_or(String::new(), |degree| format!(" degree {degree}"));
        let name = format!("{hidden:?} {pattern:?}{limit}");
        if !is_chosen(&name) {
            continue;
        }
        let (mut problem, planted) = planted::planted(hidden, pattern, nodes, flows, seed);
        problem.limit_degree(max_degree.unwrap_or(usize::MAX));
        let (cost, seconds) = timed(&problem);
        let result = cost.map_or("no plan".into(), |cost| {
            format!("plan {cost:5} {:+6.1}%", 100.0 * (cost / planted - 1.0))
        });
        println!("{name:28} planted {planted:5}  {result}  {seconds:.1} s");
    }
}

/// There is no planted design to compare with here, only the plan that need not survive.
fn survival(seed: u64) {
    let (mut problem, _) = planted::planted(Hidden::Torus, Pattern::Near(3), 256, 4000, seed);
    for survive in [false, true] {
        problem.survive = survive;
        let (cost, seconds) = timed(&problem);
        println!("survive {survive:5}  plan {:5}  {seconds:.1} s", cost.unwrap_or(f64::NAN));
    }
}

/// Against cutting the grid into equal cubes, one for each host.
fn stencils(seed: u64) {
    for (side, dimensions, tiles) in [(16, 2, 4), (60, 2, 6), (16, 3, 4), (256, 2, 32), (40, 3, 10)]
    {
        let traffic = stencil::shuffled_stencil(side, dimensions, seed);
        let hosts = Hosts { slots: vec![None; usize::pow(tiles, dimensions)], distance: &|_, _| 1 };
        let start = Instant::now();
        let placement = place(&traffic, None, &hosts, &Settings::default()).unwrap();
        println!(
            "{side}^{dimensions} ranks on {} hosts: in order {}, placed {}, cubes {}  {:.1} s",
            hosts.slots.len(),
            placement.in_order.between_hosts,
            placement.exposure.between_hosts,
            2 * dimensions as usize * (tiles - 1) * side.pow(dimensions - 1),
            start.elapsed().as_secs_f64()
        );
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let seed = arguments.get(1).map_or(1, |seed| seed.parse().expect("a seed is a number"));
    let is_chosen = |name: &str| {
        arguments.get(2).is_none_or(|filter| filter.split(',').any(|part| name.ends_with(part)))
    };
    match arguments.first().map(String::as_str) {
        Some("small") => small(seed, is_chosen),
        Some("planted") => large(256, 4000, seed, is_chosen),
        Some("large") => large(2560, 40_000, seed, is_chosen),
        Some("survive") => survival(seed),
        Some("place") => stencils(seed),
        _ => eprintln!("usage: targets small|planted|large|survive|place [SEED [FILTER]]"),
    }
}
