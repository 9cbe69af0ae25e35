//! The topologies that walks start from.

use fastrand::Rng;
use unisono_routes::{Hop, Node, Router};

use super::network::Network;
use super::routing;
use crate::design::Design;
use crate::layouts::tour;
use crate::model::{BOUNDLESS, Model, Offer};

/// A link that carries nothing.
const STOPGAP: Offer = Offer { link_type: 0, capacity: 0, price: 0.0 };

impl<'a> Network<'a> {
    /// A ring, and direct links for the heaviest flows. It may break any limit.
    pub fn around_a_ring(model: &'a Model<'a>, rng: &mut Rng) -> Self {
        let mut network = Self::new(model);
        let uplinks = 1 + usize::from(model.problem.survive);
        let is_leaf = |&node: &Node| model.max_degree(node) < 2 || model.max_forward(node) == 0;
        let (mut leaves, mut core): (Vec<_>, Vec<_>) = model.nodes().partition(is_leaf);
        if core.len() < uplinks {
            core.append(&mut leaves);
        }
        let ring = tour(model, &core, rng.usize(..core.len()));
        for (&a, &b) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            network.join(a, b);
        }
        for leaf in tour(model, &leaves, 0).into_iter().flat_map(|leaf| vec![leaf; uplinks]) {
            let rank = |&hub: &Node| {
                let is_full = network.degrees[hub] >= model.max_degree(hub);
                let price = model.least_price(leaf, hub).unwrap_or(f64::INFINITY);
                (network.are_linked(leaf, hub), is_full, price.to_bits())
            };
            ring.iter().copied().min_by_key(rank).inspect(|&hub| network.join(leaf, hub));
        }
        for node in model.nodes() {
            model.nearest[node].iter().take(3).for_each(|&near| network.join_if_free(node, near));
        }
        let flows = model.heaviest_first();
        // Traffic crosses a few links, so a node needs some times the links that its own would fill.
        let wanted = |node: Node| {
            let own: f32 = model.partners[node].iter().map(|partner| partner.rate).sum();
            3 + (own / model.max_capacity() as f32) as usize
        };
        let wanted: Vec<_> = model.nodes().map(wanted).collect();
        for demand in flows.iter().map(|&flow| model.demands[flow]) {
            if [demand.from, demand.to].iter().all(|&end| network.degrees[end] < wanted[end]) {
                network.join_if_free(demand.from, demand.to);
            }
        }
        network.routed().expect("the ring offers every flow a route")
    }

    /// Each node has the links that its own flows need, one to each of the first so many hubs.
    /// There is no such start if it breaks a node's max degree, or where distance counts.
    pub fn around_hubs(model: &'a Model<'a>) -> Option<Self> {
        let mut network = model.has_equal_distances().then(|| Self::new(model))?;
        let needed: Vec<_> =
            model.nodes().map(|node| crate::bounds::links_needed(model, node)).collect();
        let mut hubs: Vec<_> = model.nodes().collect();
        hubs.sort_by_key(|&node| {
            std::cmp::Reverse((
                model.max_degree(node).min(needed.len()),
                model.max_forward(node),
                needed[node],
            ))
        });
        for node in model.nodes() {
            hubs.iter().take(needed[node]).for_each(|&hub| network.join(node, hub));
        }
        (network.excess_links == 0).then(|| network.routed())?
    }

    fn routed(mut self) -> Option<Self> {
        let mut router = Router::default();
        for flow in self.model.heaviest_first() {
            let find =
                |network: &Self, before: &_| routing::find(&mut router, network, flow, before);
            self.reroute(flow, find).then_some(())?;
        }
        self.keep();
        self.work.set(0);
        Some(self)
    }

    /// Where no type reaches, the link carries nothing, so the search has to do away with it.
    fn join(&mut self, a: Node, b: Node) {
        if a != b && !self.are_linked(a, b) {
            self.open(a, b, self.model.offer_for(a, b, BOUNDLESS).unwrap_or(STOPGAP));
        }
    }

    fn join_if_free(&mut self, a: Node, b: Node) {
        let is_free = |node| self.degrees[node] < self.model.max_degree(node);
        if is_free(a) && is_free(b) && self.model.least_price(a, b).is_some() {
            self.join(a, b);
        }
    }

    /// Takes up a design that fits, with the cheapest type for each link.
    pub fn resume(model: &'a Model<'a>, design: &Design) -> Self {
        let (mut network, loads) = (Self::new(model), design.worst_loads(model));
        // Routes name links by number, so the numbers of removed links are filled for the while.
        let mut idle = Vec::new();
        for link in 0..loads.hops.len() / 2 {
            let used = design.graph.link(link).filter(|&hop| loads.on_link(hop) > 0);
            let offer = |hop: Hop| model.offer_for(hop.from(), hop.to(), loads.on_link(hop));
            match used.and_then(|hop| Some((hop, offer(hop)?))) {
                Some((hop, offer)) => _ = network.open(hop.from(), hop.to(), offer),
                None => idle.push(network.open(0, 1, STOPGAP)),
            }
        }
        idle.into_iter().for_each(|link| network.close(link));
        for (flow, route) in design.routes.iter().enumerate() {
            network.reroute(flow, |_, _| Some(route.clone()));
        }
        network.keep();
        network.work.set(0);
        network
    }
}
