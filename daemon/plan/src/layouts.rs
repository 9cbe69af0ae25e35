//! Which pairs of nodes the usual topologies link.

use unisono_routes::Node;

use crate::model::Model;

pub type Pairs = Vec<(Node, Node)>;

pub fn ring(order: impl Iterator<Item = Node> + Clone) -> Pairs {
    order.clone().zip(order.cycle().skip(1)).collect()
}

/// As nearly square as can be. The last row is short if the count has no divisor near its root.
pub fn torus(order: &[Node]) -> Pairs {
    let root = (order.len() as f64).sqrt().ceil() as usize;
    let width = (root..2 * root).find(|&width| order.len().is_multiple_of(width)).unwrap_or(root);
    let rows = order.chunks(width).flat_map(|row| ring(row.iter().copied()));
    let columns = (0..width).flat_map(|it| ring(order.iter().copied().skip(it).step_by(width)));
    rows.chain(columns).collect()
}

/// Around the node that is fittest to be the hub, and of those the busiest.
pub fn star(model: &Model, talkers: &[Node]) -> Pairs {
    let fitness = |&node: &Node| {
        let own = model.partners[node].iter().map(|it| model.demands[it.flow as usize].rate);
        (model.max_degree(node).min(talkers.len()), model.max_forward(node), own.sum::<u64>())
    };
    let hub = model.nodes().max_by_key(fitness).unwrap_or(0);
    talkers.iter().map(|&node| (hub, node)).collect()
}

/// The links of a full mesh that are used: the direct ones, and for backups those by a third node.
pub fn used_mesh(model: &Model, talkers: &[Node]) -> Pairs {
    let mut pairs = Pairs::new();
    for (index, demand) in model.demands.iter().enumerate() {
        pairs.push((demand.from, demand.to));
        let thirds = (index..index + 3).map(|at| talkers[at % talkers.len()]);
        let mut thirds = thirds.filter(|&it| it != demand.from && it != demand.to);
        if let Some(third) = thirds.next().filter(|_| model.problem.survive) {
            pairs.extend([(demand.from, third), (third, demand.to)]);
        }
    }
    pairs
}

/// The cheapest links, and then those of the heaviest flows, that close no cycle (Kruskal).
pub fn tree(model: &Model) -> Pairs {
    let talking =
        model.heaviest_first().into_iter().map(|it| (model.demands[it].from, model.demands[it].to));
    let near = model.nodes().flat_map(|a| model.nearest[a].iter().map(move |&b| (a, b)));
    let mut pairs: Pairs = talking.chain(near).collect();
    pairs.sort_by_cached_key(|&(a, b)| price(model, a, b).to_bits());
    let (mut groups, mut degrees) = (Vec::from_iter(model.nodes()), vec![0; model.nodes().len()]);
    pairs.retain(|&(a, b)| {
        let (kept, merged) = (groups[a], groups[b]);
        let is_taken =
            kept != merged && [a, b].iter().all(|&it| degrees[it] < model.max_degree(it));
        if is_taken {
            groups.iter_mut().filter(|group| **group == merged).for_each(|group| *group = kept);
            [a, b].iter().for_each(|&end| degrees[end] += 1);
        }
        is_taken
    });
    pairs
}

/// Where there can be no link, more than any link costs.
fn price(model: &Model, a: Node, b: Node) -> f64 {
    model.least_price(a, b).unwrap_or(1e100)
}

/// `nodes` in an order in which each is near the one before, or else talks much with it.
pub fn tour(model: &Model, nodes: &[Node], first: usize) -> Vec<Node> {
    let mut is_left = vec![false; model.nodes().len()];
    nodes.iter().for_each(|&node| is_left[node] = true);
    let mut order = Vec::new();
    let mut next = nodes.get(first).copied();
    while let Some(node) = next {
        is_left[node] = false;
        order.push(node);
        let mut left = nodes.iter().copied().filter(|&other| is_left[other]);
        next = if model.has_equal_distances() {
            // Going back to an earlier node's partners keeps together the nodes that talk.
            let heaviest = |&node: &Node| {
                let partners = model.partners[node].iter().filter(|it| is_left[it.node as Node]);
                partners.max_by(|a, b| a.rate.total_cmp(&b.rate)).map(|it| it.node as Node)
            };
            order.iter().rev().take(64).find_map(heaviest).or_else(|| left.next())
        } else {
            left.min_by(|&a, &b| price(model, node, a).total_cmp(&price(model, node, b)))
        };
    }
    uncross(model, &mut order);
    order
}

/// Reverses stretches of a round trip for as long as that makes it cheaper (2-opt).
fn uncross(model: &Model, order: &mut [Node]) {
    let (count, mut places) = (order.len(), vec![None; model.nodes().len()]);
    order.iter().enumerate().for_each(|(place, &node)| places[node] = Some(place));
    let mut has_gained = true;
    while std::mem::take(&mut has_gained) {
        // A node is joined to one near it, and so are the two that follow them, or that precede them.
        for (place, back) in (0..count).flat_map(|place| [(place, 0), (place, count - 1)]) {
            let stretch = model.nearest[order[place]].iter().find_map(|&near| {
                let ends = [place, places[near]?].map(|end| (end + back) % count);
                let (first, last) = (ends[0].min(ends[1]), ends[0].max(ends[1]));
                let [a, b, c, d] = [first, first + 1, last, last + 1].map(|it| order[it % count]);
                let (before, after) = (
                    price(model, a, b) + price(model, c, d),
                    price(model, a, c) + price(model, b, d),
                );
                (after < before * (1.0 - 1e-9)).then_some(first + 1..last + 1)
            });
            if let Some(stretch) = stretch {
                order[stretch.clone()].reverse();
                stretch.for_each(|place| places[order[place]] = Some(place));
                has_gained = true;
            }
        }
    }
}
