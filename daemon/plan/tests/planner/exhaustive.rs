//! Small random cases, and their optimum over every topology and every single-path routing.

use std::collections::BTreeMap;

use fastrand::Rng;
use unisono_plan::{Distances, LinkType, Problem};

use crate::checker::check_loads;
use crate::planted::problem_of;

/// What a small case has besides a capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Twist {
    Plain,
    MaxDegree,
    Forwarding,
    Distances,
    LinkTypes,
    Survive,
}

/// A case that some topology satisfies and no tree does, with its least cost.
pub fn small_case(rng: &mut Rng, nodes: usize, twist: Twist) -> (Problem, f64) {
    loop {
        let count =
            rng.usize(nodes + 2..=if twist == Twist::Survive { nodes + 3 } else { 3 * nodes });
        let mut rates = BTreeMap::new();
        while rates.len() < count {
            let (from, to) = (rng.usize(..nodes), rng.usize(..nodes));
            if from != to {
                rates.insert((from, to), rng.u32(1..=9).into());
            }
        }
        let mut problem = problem_of(nodes, rates, rng.u32(9..=16).into());
        problem.flows.sort_by(|a, b| b.rate.total_cmp(&a.rate));
        let plain = problem.link_types[0].clone();
        match twist {
            Twist::Plain => {}
            Twist::MaxDegree => problem.limit_degree(3),
            Twist::Forwarding => {
                problem.nodes.iter_mut().for_each(|it| it.max_forward = rng.u32(..20).into());
            }
            Twist::Distances => {
                problem.distances =
                    Distances::Points((0..nodes).map(|_| [rng.f64(), rng.f64()]).collect());
                problem.link_types =
                    vec![LinkType { price: 0.1, price_per_distance: 1.0, ..plain }];
            }
            Twist::LinkTypes => {
                problem.link_types.push(LinkType {
                    name: "thin".into(),
                    capacity: 6.0,
                    price: 0.6,
                    ..plain
                });
            }
            Twist::Survive => problem.survive = true,
        }
        if let Some((cost, links)) = optimum(&problem)
            && links >= nodes
            && cheapest(&problem, nodes - 1).is_none()
        {
            return (problem, cost);
        }
    }
}

/// The least cost, and the number of links that it buys.
fn optimum(problem: &Problem) -> Option<(f64, usize)> {
    cheapest(problem, usize::MAX)
}

fn cheapest(problem: &Problem, max_links: usize) -> Option<(f64, usize)> {
    let nodes = problem.nodes.len();
    let pairs: Vec<_> = (0..nodes).flat_map(|b| (0..b).map(move |a| (a, b))).collect();
    let choices = problem.link_types.len() + 1;
    // A topology is a number, with a digit for each pair: no link, or a link's type.
    let links = |number: usize| {
        let digits = std::iter::successors(Some(number), move |rest| Some(rest / choices));
        let chosen = pairs.iter().zip(digits).filter(move |(_, rest)| rest % choices > 0);
        chosen.map(move |(&pair, rest)| (pair, &problem.link_types[rest % choices - 1]))
    };
    let mut own = vec![[0.0; 2]; nodes];
    for flow in &problem.flows {
        own[flow.from][0] += flow.rate;
        own[flow.to][1] += flow.rate;
    }
    let priced = (0..choices.pow(pairs.len() as u32)).filter_map(|number| {
        let (mut cost, mut count, mut ends) = (0.0, 0, [(0, 0.0); 8]);
        for ((a, b), kind) in links(number) {
            cost += kind.price + kind.price_per_distance * problem.distances.between(a, b)?;
            count += 1;
            [a, b]
                .into_iter()
                .for_each(|it| ends[it] = (ends[it].0 + 1, ends[it].1 + kind.capacity));
        }
        let suits = |it: usize| {
            ends[it].0 <= problem.nodes[it].max_degree && ends[it].1 >= own[it][0].max(own[it][1])
        };
        (count <= max_links && (0..nodes).all(suits)).then_some((cost, count, number))
    });
    let mut priced: Vec<_> = priced.collect();
    priced.sort_by(|a, b| a.0.total_cmp(&b.0));
    let fits = |&(_, _, number): &(f64, usize, usize)| {
        let both_ways =
            |((a, b), kind): (_, &LinkType)| [((a, b), kind.capacity), ((b, a), kind.capacity)];
        can_route(problem, &links(number).flat_map(both_ways).collect())
    };
    priced.into_iter().find(fits).map(|(cost, count, _)| (cost, count))
}

type Capacities = BTreeMap<(usize, usize), f64>;

fn can_route(problem: &Problem, capacities: &Capacities) -> bool {
    // What crosses a cut must fit in it, which rules out most topologies at once.
    let cut_fits = |side: u32| {
        let crosses = |a: usize, b: usize| side >> a & 1 > side >> b & 1;
        let demand = problem.flows.iter().filter(|it| crosses(it.from, it.to)).map(|it| it.rate);
        let supply = capacities.iter().filter(|((a, b), _)| crosses(*a, *b)).map(|(_, it)| it);
        demand.sum::<f64>() <= supply.sum()
    };
    if !(1..1 << problem.nodes.len()).all(cut_fits) {
        return false;
    }
    let options = problem.flows.iter().map(|flow| {
        let paths = simple_paths(capacities, flow.from, flow.to);
        if !problem.survive {
            return paths.into_iter().map(|path| vec![path]).collect();
        }
        let pairs = paths.iter().flat_map(|a| paths.iter().map(|b| vec![a.clone(), b.clone()]));
        let shared = |pair: &[Vec<usize>]| pair[0].iter().filter(|it| pair[1].contains(it)).count();
        pairs.filter(|pair| pair[0] != pair[1] && shared(pair) == 2).collect()
    });
    let options: Vec<Vec<_>> = options.collect();
    options.iter().all(|it| !it.is_empty())
        && extend(problem, capacities, &options, &mut Vec::new())
}

fn simple_paths(capacities: &Capacities, from: usize, to: usize) -> Vec<Vec<usize>> {
    let mut paths = vec![vec![from]];
    let mut next = 0;
    while let Some(path) = paths.get(next).cloned() {
        let last = path[path.len() - 1];
        let onward =
            capacities.keys().filter(|(a, b)| *a == last && last != to && !path.contains(b));
        paths.extend(onward.map(|&(_, b)| [&path[..], &[b]].concat()));
        next += 1;
    }
    paths.retain(|path| path.last() == Some(&to));
    paths
}

/// Whether the flows after those in `routes` can be routed too.
fn extend(
    problem: &Problem,
    capacities: &Capacities,
    options: &[Vec<Vec<Vec<usize>>>],
    routes: &mut Vec<Vec<Vec<usize>>>,
) -> bool {
    let Some(choices) = options.get(routes.len()) else { return true };
    choices.iter().any(|route| {
        routes.push(route.clone());
        let fits = check_loads(problem, capacities, routes).is_ok()
            && extend(problem, capacities, options, routes);
        routes.pop();
        fits
    })
}
