//! Large cases, made from a hidden design that is known to carry them.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use unisono_plan::{Flow, Problem, Traffic};

pub fn problem_of(nodes: usize, rates: BTreeMap<(usize, usize), f64>, capacity: f64) -> Problem {
    let names = (0..nodes).map(|node| format!("n{node}")).collect();
    let flows = rates.into_iter().map(|((from, to), rate)| Flow { from, to, rate }).collect();
    Problem::new(Traffic { names, flows }, capacity)
}

/// The hidden topology.
#[derive(Clone, Copy, Debug)]
pub enum Hidden {
    Torus,
    /// A ring, and this many random links for every 4 nodes.
    Chords(usize),
    /// Rings of 16 with a chord at each node, and 4 links from each ring to others.
    Clusters,
    Hypercube,
}

/// How the flows are chosen.
#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// Between any two nodes. The capacity is the busiest link's load.
    Uniform,
    /// Between nodes at most this many hops apart, likewise.
    Near(usize),
    /// The same, but rates are then raised until every flow crosses a link that is full.
    Full(usize),
    /// A flow of 60% of the capacity each way on every link, and light ones between any nodes.
    Heavy,
}

fn links(hidden: Hidden, nodes: usize, rng: &mut Rng) -> BTreeSet<(usize, usize)> {
    let all = 0..nodes;
    let pairs: Vec<_> = match hidden {
        Hidden::Torus => {
            let width = (nodes.isqrt()..).find(|&width| nodes.is_multiple_of(width)).unwrap();
            let beside = |it: usize| it - it % width + (it + 1) % width;
            all.flat_map(|it| [(it, beside(it)), (it, (it + width) % nodes)]).collect()
        }
        Hidden::Chords(count) => {
            let mut ends: Vec<_> = (0..count * nodes / 2).map(|end| end % nodes).collect();
            rng.shuffle(&mut ends);
            let ring = all.map(|it| (it, (it + 1) % nodes));
            ring.chain(ends.chunks_exact(2).map(|ends| (ends[0], ends[1]))).collect()
        }
        Hidden::Clusters => {
            let within = |it: usize, step| (it, it - it % 16 + (it + step) % 16);
            let out = |it: usize| match it % 16 {
                0 => (it, (it + 24) % nodes),
                4 | 10 | 13 => (it, rng.usize(..nodes)),
                _ => within(it, 5),
            };
            all.clone().map(|it| within(it, 1)).chain(all.map(out)).collect()
        }
        Hidden::Hypercube => all
            .flat_map(|it| (0..nodes.ilog2()).map(move |bit| (it, (it ^ 1 << bit) % nodes)))
            .collect(),
    };
    pairs.into_iter().filter(|(a, b)| a != b).map(|(a, b)| (a.min(b), a.max(b))).collect()
}

/// A problem with shuffled node numbers, and the cost of the design that it was made from.
pub fn planted(
    hidden: Hidden,
    pattern: Pattern,
    nodes: usize,
    flows: usize,
    seed: u64,
) -> (Problem, f64) {
    let mut rng = Rng::with_seed(seed);
    let links = links(hidden, nodes, &mut rng);
    let mut neighbours = vec![Vec::new(); nodes];
    for (a, b) in links.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
        neighbours[a].push(b);
    }
    let mut routes = BTreeMap::new();
    if matches!(pattern, Pattern::Heavy) {
        let both_ways = links.iter().flat_map(|&(a, b)| [(a, b), (b, a)]);
        routes.extend(both_ways.map(|hop| (hop, (0.0, vec![hop]))));
    }
    let radius = if let Pattern::Near(hops) | Pattern::Full(hops) = pattern { hops } else { nodes };
    let mut loads = BTreeMap::<_, f64>::new();
    while routes.len() < flows {
        let (from, rate) = (rng.usize(..nodes), f64::from(rng.u32(1..=10)));
        let path = random_path(&neighbours, &loads, from, radius, &mut rng);
        routes.entry((from, path[0].1)).or_insert_with(|| {
            path.iter().for_each(|&hop| *loads.entry(hop).or_default() += rate);
            (rate, path)
        });
    }
    let mut capacity = loads.values().copied().fold(0.0, f64::max);
    if matches!(pattern, Pattern::Heavy) {
        capacity *= 2.5;
        routes.values_mut().filter(|it| it.0 == 0.0).for_each(|it| it.0 = (0.6 * capacity).floor());
    }
    let mut is_rising = matches!(pattern, Pattern::Full(_));
    while std::mem::take(&mut is_rising) {
        for (rate, path) in routes.values_mut() {
            if path.iter().all(|hop| loads[hop] < capacity) {
                path.iter().for_each(|hop| *loads.get_mut(hop).unwrap() += 1.0);
                (*rate, is_rising) = (*rate + 1.0, true);
            }
        }
    }
    let mut label: Vec<_> = (0..nodes).collect();
    rng.shuffle(&mut label);
    let rates = routes.into_iter().map(|((from, to), (rate, _))| ((label[from], label[to]), rate));
    (problem_of(nodes, rates.collect(), capacity), links.len() as f64)
}

/// The least loaded of the shortest paths to a random node within `radius`, last hop first.
fn random_path(
    neighbours: &[Vec<usize>],
    loads: &BTreeMap<(usize, usize), f64>,
    from: usize,
    radius: usize,
    rng: &mut Rng,
) -> Vec<(usize, usize)> {
    let (mut order, mut hops) = (vec![from], vec![usize::MAX; neighbours.len()]);
    hops[from] = 0;
    let mut next = 0;
    while let Some(&node) = order.get(next).filter(|&&node| hops[node] < radius) {
        for &other in &neighbours[node] {
            if hops[other] == usize::MAX {
                hops[other] = hops[node] + 1;
                order.push(other);
            }
        }
        next += 1;
    }
    let (mut node, mut path) = (order[rng.usize(1..order.len())], Vec::new());
    while node != from {
        let back = neighbours[node].iter().filter(|&&it| hops[it] == hops[node] - 1);
        let load = |hop: &(usize, usize)| loads.get(hop).map_or(0, |&load| load as u64);
        let hop = back.map(|&it| (it, node)).min_by_key(load).unwrap();
        path.push(hop);
        node = hop.0;
    }
    path
}
