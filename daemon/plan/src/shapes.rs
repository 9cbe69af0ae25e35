//! The usual topologies, priced and loaded with the same traffic for comparison.

use std::collections::BTreeSet;

use serde::Serialize;
use unisono_routes::{Graph, Hop, Node, Route, Router};

use crate::design::{Design, Loads};
use crate::layouts::{Pairs, ring, star, torus, tour, tree, used_mesh};
use crate::model::{BOUNDLESS, Model};
use crate::search::Found;

/// Routes of more hops than this in sum are not kept, which spares the memory of a vast ring's.
const MAX_KEPT_HOPS: usize = 1 << 24;

/// How a topology does with the traffic.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Figures {
    /// `plan`, `ring`, `star`, `torus` or `full mesh`.
    pub name: &'static str,
    /// The number of links.
    pub links: usize,
    /// With the cheapest type that carries each link's load, or else the largest.
    pub cost: f64,
    /// The most links at one node.
    pub max_degree: usize,
    /// The hops of a path, averaged by rate.
    pub mean_hops: f64,
    /// The load on the busiest link, in its busier direction.
    pub max_load: f64,
    /// Why it will not do, if it will not.
    pub fault: Option<&'static str>,
}

impl Figures {
    pub(crate) fn of(name: &'static str, model: &Model, graph: &Graph, worst: &Loads) -> Self {
        let offer = |hop: Hop| model.offer_for(hop.from(), hop.to(), worst.on_link(hop));
        let carried =
            graph.links().map(|hop| (graph.load(hop) + graph.load(hop.reversed())) as f64);
        let degree = |node| graph.exits(node).len();
        let faults = [
            (graph.links().any(|hop| offer(hop).is_none()), "out of reach"),
            (model.nodes().any(|node| degree(node) > model.max_degree(node)), "over max degree"),
            (
                graph.links().any(|it| worst.on_link(it) > graph.capacity(it.link())),
                "over capacity",
            ),
            (
                model.nodes().any(|it| worst.nodes[it] > model.max_forward(it)),
                "over forwarding limit",
            ),
        ];
        Self {
            name,
            links: graph.links().count(),
            cost: graph.links().filter_map(offer).fold(0.0, |sum, offer| sum + offer.price),
            max_degree: model.nodes().map(degree).max().unwrap_or(0),
            mean_hops: carried.fold(0.0, |a, b| a + b) / model.total_rate.max(1) as f64,
            max_load: model.rate_of(worst.hops.iter().copied().max().unwrap_or(0)),
            fault: faults.into_iter().find_map(|(applies, fault)| applies.then_some(fault)),
        }
    }
}

/// Routes every flow by its shortest path with room, or with `overload` by its shortest.
/// The routes are left out once they are too many. It gives up on an overload above `to_beat`.
fn load(model: &Model, mut graph: Graph, overload: bool, to_beat: f64) -> Option<Design> {
    let (mut router, mut hops) = (Router::default(), 0);
    let mut routes = vec![Route::default(); model.demands.len()];
    for flow in model.heaviest_first() {
        let demand = model.demands[flow];
        let toll = |hop| match overload {
            true => Some(graph.load(hop)),
            false => graph.load_if_room(hop, demand.to, demand.rate),
        };
        let route = if model.problem.survive && !overload && hops <= MAX_KEPT_HOPS {
            router.path_with_backup_by(&graph, demand.from, demand.to, toll)?
        } else {
            Route { path: router.path_by(&graph, demand.from, demand.to, toll)?, backup: None }
        };
        graph.add_load(&route.path, demand.rate);
        let is_beaten = |&hop: &Hop| {
            graph.load(hop) > graph.capacity(hop.link()) && model.rate_of(graph.load(hop)) > to_beat
        };
        if overload && route.path.hops().iter().any(is_beaten) {
            return None;
        }
        hops += route.path.hops().len() + route.backup.as_ref().map_or(0, |it| it.hops().len());
        if hops <= MAX_KEPT_HOPS && !overload {
            routes[flow] = route;
        }
    }
    if hops > MAX_KEPT_HOPS || overload {
        routes.clear();
    }
    Some(Design { graph, routes })
}

fn assess(
    name: &'static str,
    model: &Model,
    pairs: Pairs,
    to_beat: f64,
) -> Option<(Figures, Option<Found>)> {
    let mut graph = model.empty_graph();
    let pairs = pairs.into_iter().filter(|(a, b)| a != b).map(|(a, b)| (a.min(b), a.max(b)));
    for (a, b) in pairs.collect::<BTreeSet<_>>() {
        graph.add_link(a, b, model.offer_for(a, b, BOUNDLESS).map_or(0, |offer| offer.capacity));
    }
    let design =
        load(model, graph.clone(), false, to_beat).or_else(|| load(model, graph, true, to_beat))?;
    let mut figures = Figures::of(name, model, &design.graph, &design.worst_loads(model));
    let is_routed = !design.routes.is_empty();
    if model.problem.survive && !is_routed {
        figures.fault.get_or_insert("backups not tried");
    } else if model.problem.survive && design.routes.iter().any(|route| route.backup.is_none()) {
        figures.fault.get_or_insert("no backups");
    }
    let (cost, carried) = (figures.cost, figures.mean_hops * model.total_rate as f64);
    let found = (figures.fault.is_none() && is_routed).then_some(Found { design, cost, carried });
    Some((figures, found))
}

/// A ring, a star, a torus and a full mesh of the nodes that have flows, and the best that fits.
pub fn compare(model: &Model) -> (Vec<Figures>, Option<Found>) {
    let talkers: Vec<_> = model.nodes().filter(|&node| !model.partners[node].is_empty()).collect();
    let toured = tour(model, &talkers, 0);
    // A spanning tree is not shown, but where capacity is ample it is hard to beat.
    let tree =
        (!model.problem.survive).then(|| assess("tree", model, tree(model), f64::INFINITY)?.1);
    let mut best = tree.flatten();
    let mut best_of = |name, layouts: Vec<Pairs>| {
        let mut to_beat = f64::INFINITY;
        let figures = layouts.into_iter().filter_map(|pairs| {
            let (figures, found) = assess(name, model, pairs, to_beat)?;
            // Long paths are slow to route, and where all cost the same, only the least load shows.
            if model.has_equal_distances() && model.capacities.len() == 1 {
                to_beat = to_beat.min(figures.max_load);
            }
            let rank = |found: &Found| (found.cost.to_bits(), found.carried.to_bits());
            best = best.take().into_iter().chain(found).min_by_key(rank);
            Some(figures)
        });
        let rank = |it: &Figures| (it.fault.is_some(), it.cost.to_bits(), it.max_load.to_bits());
        figures.min_by_key(rank).expect("each shape joins the ends of every flow")
    };
    let mut figures = vec![
        best_of("ring", vec![ring(toured.iter().copied()), ring(talkers.iter().copied())]),
        best_of("star", vec![star(model, &talkers)]),
        best_of("torus", vec![torus(&toured), torus(&talkers)]),
    ];
    let used = used_mesh(model, &talkers);
    let mut mesh = best_of("full mesh", vec![used.clone()]);
    complete_mesh(&mut mesh, model, &talkers, &used);
    figures.push(mesh);
    (figures, best)
}

/// Counts in the links that a full mesh has besides the `used` ones.
fn complete_mesh(mesh: &mut Figures, model: &Model, talkers: &[Node], used: &Pairs) {
    let mut is_used = vec![Vec::new(); model.nodes().len()];
    for &(a, b) in used {
        let row = &mut is_used[a.max(b)];
        row.resize(a.max(b) + 1, false);
        row[a.min(b)] = true;
    }
    for (index, &a) in talkers.iter().enumerate() {
        for &b in talkers[..index].iter().filter(|&&b| is_used[a].get(b) != Some(&true)) {
            mesh.links += 1;
            match model.least_price(a, b) {
                Some(price) => mesh.cost += price,
                None => mesh.fault = Some("out of reach"),
            }
        }
    }
    mesh.max_degree = talkers.len() - 1;
    if talkers.iter().any(|&node| model.max_degree(node) < mesh.max_degree) {
        mesh.fault.get_or_insert("over max degree");
    }
}
