//! What can be told without a search: demands that no topology meets, and a cost that none beats.

use unisono_routes::{Node, Rate, Router};

use crate::Error;
use crate::model::Model;

/// The fewest links that carry a node's own flows, which cannot be split.
pub fn links_needed(model: &Model, node: Node) -> usize {
    let capacity = model.max_capacity().max(1);
    let own = model.partners[node].iter().map(|partner| model.demands[partner.flow as usize]);
    let needed = |sends: bool| {
        let rates = own.clone().filter(|it| (it.from == node) == sends).map(|it| it.rate);
        let too_large_to_share = rates.clone().filter(|&rate| rate > capacity / 2).count();
        too_large_to_share.max(rates.sum::<Rate>().div_ceil(capacity) as usize)
    };
    let links = needed(true).max(needed(false));
    links + usize::from(model.problem.survive && links > 0)
}

/// Refuses a demand that is plainly impossible, naming a flow and the limit.
pub fn check(model: &Model) -> Result<(), Error> {
    let (problem, nodes) = (model.problem, model.nodes().len());
    let capacity = problem.link_types.iter().map(|it| it.capacity).fold(0.0, f64::max);
    let refuse =
        |flow: usize, why: String| Err(Error::Impossible { flow: problem.describe(flow), why });
    let flows = model.heaviest_first();
    if let Some(&flow) = flows.first().filter(|&&flow| problem.flows[flow].rate > capacity) {
        return refuse(flow, format!("it takes one path, and a link's capacity is {capacity}"));
    }
    for node in model.nodes() {
        let (needed, name) = (links_needed(model, node), &problem.nodes[node].name);
        let limit = match model.max_degree(node) {
            limit if needed > limit => format!("its max degree is {limit}"),
            _ if needed >= nodes => format!("only {} other node(s) can be linked to it", nodes - 1),
            _ => continue,
        };
        let own = model.partners[node].iter().map(|partner| partner.flow as usize);
        let flow = own.max_by_key(|&flow| model.demands[flow].rate).unwrap_or(0);
        let size =
            if capacity.is_finite() { format!(" of capacity {capacity}") } else { "".into() };
        let backups = if problem.survive { " and their backups" } else { "" };
        let why =
            format!("{name} needs {needed} link(s){size} for its flows{backups}, and {limit}");
        return refuse(flow, why);
    }
    check_reach(model, &flows).map_or(Ok(()), |(flow, why)| refuse(flow, why.into()))
}

/// A flow that would have no route even if every possible link were there for it alone.
fn check_reach(model: &Model, flows: &[usize]) -> Option<(usize, &'static str)> {
    /// With more possible links than this, the search is left to find out.
    const MAX_LINKS: usize = 20_000;
    let mut graph = model.empty_graph();
    let pairs = model.nodes().flat_map(|a| (0..a).map(move |b| (a, b)));
    let links = pairs.filter_map(|(a, b)| Some((a, b, model.offer_for(a, b, Rate::MAX)?.capacity)));
    for (a, b, capacity) in links {
        (graph.add_link(a, b, capacity) < MAX_LINKS).then_some(())?;
    }
    let mut router = Router::default();
    flows.iter().find_map(|&flow| {
        let crate::model::Demand { from, to, rate } = model.demands[flow];
        if router.path(&graph, from, to, rate).is_none() {
            return Some((flow, "no path has the capacity for it within the links' reach and the nodes' forwarding limits"));
        }
        (model.problem.survive && router.path_with_backup(&graph, from, to, rate)?.backup.is_none())
            .then_some((flow, "no backup has the capacity for it within the links' reach and the nodes' forwarding limits"))
    })
}

/// No topology costs less than this.
pub fn least_cost(model: &Model) -> f64 {
    let cheapest_at = |node: Node| {
        let nearest = model.nearest[node].first().copied().unwrap_or(usize::from(node == 0));
        model.least_price(node, nearest).unwrap_or(0.0)
    };
    // Each group of nodes that talk must be connected: a tree at least, or a ring to survive.
    let (mut to_connect, mut is_seen) = (0.0, vec![false; model.nodes().len()]);
    let talkers = model.nodes().filter(|&node| !model.partners[node].is_empty());
    for first in talkers.clone() {
        let (mut stack, mut dearest) = (vec![first], 0f64);
        while let Some(node) = stack.pop() {
            if !std::mem::replace(&mut is_seen[node], true) {
                to_connect += cheapest_at(node);
                dearest = dearest.max(cheapest_at(node));
                stack.extend(model.partners[node].iter().map(|partner| partner.node as Node));
            }
        }
        to_connect -= if model.problem.survive { 0.0 } else { dearest };
    }
    let ends = talkers.map(|node| links_needed(model, node) as f64 * cheapest_at(node));
    let bound = to_connect.max(ends.sum::<f64>() / 2.0);
    match (model.has_equal_distances(), &model.capacities[..], cheapest_at(0)) {
        (true, [_], price) if price > 0.0 => (bound / price - 1e-9).ceil() * price,
        _ => bound,
    }
}
