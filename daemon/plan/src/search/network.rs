//! The topology under search, with its routes and running totals.

use std::cell::Cell;

use unisono_routes::{Graph, Hop, Link, Node, Path, Rate, Route};

use super::edits::Undo;
use super::gauges::{Gauges, Resource};
use super::ledger::{Failure, Ledger};
use crate::design::Design;
use crate::model::{BOUNDLESS, Model, Offer};

/// What a hop of a backup counts for, against one of a path in use.
const BACKUP_SHARE: f64 = 0.25;

#[derive(Clone)]
pub struct Cable {
    pub offer: Offer,
    /// Those whose path or backup crosses it.
    pub flows: Vec<u32>,
    /// What doing without it cost when that was last tried.
    pub worth: f64,
}

pub struct Network<'a> {
    pub model: &'a Model<'a>,
    pub graph: Graph,
    pub gauges: Gauges,
    /// Kept only where a failure could overload something.
    pub ledger: Option<Ledger>,
    pub cables: Vec<Cable>,
    pub routes: Vec<Route>,
    /// The hops of each flow's path.
    pub lengths: Vec<u16>,
    /// Links that are open.
    pub degrees: Vec<usize>,
    pub link_count: usize,
    pub cost: f64,
    /// Rate times hops, over all flows.
    pub carried: f64,
    /// Links past their nodes' limits.
    pub excess_links: usize,
    /// What such a link counts for at each node, and in sum.
    pub degree_weights: Vec<f64>,
    pub degree_strain: f64,
    pub limits_forwarding: bool,
    /// Steps done, each about the cost of looking at one hop. It is the search's clock.
    pub work: Cell<u64>,
    pub journal: Vec<Undo>,
}

impl<'a> Network<'a> {
    /// No links and no routes.
    pub fn new(model: &'a Model<'a>) -> Self {
        let (nodes, flows) = (model.nodes().len(), model.demands.len());
        let binds = |limit: Rate| limit < model.total_rate;
        let limits_forwarding = model.nodes().any(|node| binds(model.max_forward(node)));
        let can_overload = limits_forwarding
            || !model.has_equal_distances()
            || model.capacities.iter().copied().any(binds);
        let mut network = Self {
            model,
            graph: model.empty_graph(),
            gauges: Gauges::new(model.total_rate as f64 / flows as f64),
            ledger: (model.problem.survive && can_overload).then(Ledger::default),
            cables: Vec::new(),
            routes: vec![Route::default(); flows],
            lengths: vec![0; flows],
            degrees: vec![0; nodes],
            link_count: 0,
            cost: 0.0,
            carried: 0.0,
            excess_links: 0,
            degree_weights: vec![0.0; nodes],
            degree_strain: 0.0,
            limits_forwarding,
            work: Cell::new(0),
            journal: Vec::new(),
        };
        network.grow_to(nodes);
        model.nodes().for_each(|node| network.gauge_node(node));
        network
    }

    #[inline]
    pub fn charge(&self, steps: usize) {
        self.work.set(self.work.get() + steps as u64);
    }

    pub fn is_feasible(&self) -> bool {
        self.gauges.excess == 0 && self.excess_links == 0
    }

    pub fn design(&self) -> Design {
        self.charge(8 * self.routes.len() + self.carried_hops() / 4);
        Design { graph: self.graph.clone(), routes: self.routes.clone() }
    }

    fn carried_hops(&self) -> usize {
        self.lengths.iter().map(|&hops| usize::from(hops)).sum()
    }

    #[inline]
    pub fn resource(&self, hop: Hop) -> Resource {
        self.degrees.len() + hop.index()
    }

    /// The hop that a resource is, unless it is a node.
    pub fn hop_of(&self, resource: Resource) -> Option<Hop> {
        let index = resource.checked_sub(self.degrees.len())?;
        self.graph.link(index / 2).map(|hop| if index % 2 == 0 { hop } else { hop.reversed() })
    }

    /// What `path` puts load on.
    pub fn resources<'p>(&self, path: &'p Path) -> impl Iterator<Item = Resource> + use<'p> {
        let (nodes, relays) = (self.degrees.len(), self.limits_forwarding);
        let hops = path.hops().iter().map(move |hop| nodes + hop.index());
        hops.chain(path.relays().take_while(move |_| relays))
    }

    /// The failures that move a flow from `path` to its backup.
    pub fn failures(&self, path: &Path) -> Vec<Failure> {
        let links = path.links().map(|link| self.degrees.len() + link);
        links.chain(path.relays()).map(|part| part as Failure).collect()
    }

    #[inline]
    pub fn is_open(&self, hop: Hop) -> bool {
        !self.gauges.get(self.resource(hop)).is_closed
    }

    pub fn are_linked(&self, a: Node, b: Node) -> bool {
        self.graph.exits(a).binary_search_by_key(&b, |hop| hop.to()).is_ok()
    }

    /// The most that `hop` carries, in any one failure if those count.
    #[inline]
    pub fn worst_load(&self, hop: Hop) -> Rate {
        self.graph.load(hop) + self.reserve(self.resource(hop))
    }

    #[inline]
    fn reserve(&self, resource: Resource) -> Rate {
        self.ledger.as_ref().map_or(0, |ledger| ledger.reserve(resource))
    }

    pub(super) fn grow_to(&mut self, resources: usize) {
        self.gauges.grow_to(resources);
        self.ledger.iter_mut().for_each(|ledger| ledger.grow_to(resources));
    }

    #[inline]
    fn gauge_hop(&mut self, hop: Hop) {
        self.gauges.set(self.resource(hop), self.worst_load(hop), self.graph.capacity(hop.link()));
    }

    fn gauge_node(&mut self, node: Node) {
        let load = self.graph.node_load(node) + self.reserve(node);
        self.gauges.set(node, load, self.graph.node_capacity(node));
    }

    /// Puts a link into the totals, or takes it out. A closed link keeps its flows for now.
    pub(super) fn set_open(&mut self, link: Link, is_open: bool) {
        let Some(forth) = self.graph.link(link) else { return };
        let (offer, sign) = (self.cables[link].offer, if is_open { 1 } else { -1 });
        self.cost += sign as f64 * offer.price;
        self.link_count = self.link_count.strict_add_signed(sign);
        self.graph.set_capacity(link, if is_open { offer.capacity } else { BOUNDLESS });
        for hop in [forth, forth.reversed()] {
            self.gauges.set_closed(self.resource(hop), !is_open);
            self.gauge_hop(hop);
            let (node, before) = (hop.from(), self.degrees[hop.from()]);
            self.degrees[node] = before.strict_add_signed(sign);
            if before.max(self.degrees[node]) > self.model.max_degree(node) {
                self.excess_links = self.excess_links.strict_add_signed(sign);
                self.degree_strain += sign as f64 * self.degree_weights[node];
            }
        }
        self.charge(8);
    }

    pub(super) fn lift(&mut self, flow: usize) -> Route {
        let route = std::mem::take(&mut self.routes[flow]);
        self.graph.remove_load(&route.path, self.model.demands[flow].rate);
        for link in paths(&route).flat_map(Path::links) {
            let flows = &mut self.cables[link].flows;
            let position = flows.iter().rposition(|&other| other as usize == flow);
            flows.swap_remove(position.expect("a link lists the flows that cross it"));
            let searched = flows.len();
            self.charge(searched / 32);
        }
        self.account(flow, &route, -1);
        route
    }

    pub(super) fn lay(&mut self, flow: usize, route: Route) {
        self.graph.add_load(&route.path, self.model.demands[flow].rate);
        for link in paths(&route).flat_map(Path::links) {
            self.cables[link].flows.push(flow as u32);
        }
        self.account(flow, &route, 1);
        self.lengths[flow] = route.path.hops().len() as u16;
        self.routes[flow] = route;
    }

    /// Brings the ledger, the gauges and the totals up to date with a route that came or went.
    fn account(&mut self, flow: usize, route: &Route, sign: i64) {
        let demand = self.model.demands[flow];
        let rate = sign * demand.rate as i64;
        let backup_hops = route.backup.as_ref().map_or(0, |backup| backup.hops().len());
        let hops = route.path.hops().len();
        self.carried += rate as f64 * (hops as f64 + BACKUP_SHARE * backup_hops as f64);
        self.charge(4 + 2 * (hops + backup_hops));
        if let Some(backup) = &route.backup
            && let Some(mut ledger) = self.ledger.take()
        {
            let mut failures = self.failures(&route.path);
            self.resources(backup).for_each(|it| self.charge(ledger.post(it, &failures, rate)));
            // When one of its ends fails, a flow stops.
            failures.extend([demand.from as Failure, demand.to as Failure]);
            let freed = self.resources(&route.path);
            freed.for_each(|it| self.charge(ledger.post(it, &failures, -rate)));
            self.ledger = Some(ledger);
        }
        for path in paths(route) {
            path.hops().iter().for_each(|&hop| self.gauge_hop(hop));
            if self.limits_forwarding {
                path.relays().for_each(|node| self.gauge_node(node));
            }
        }
    }

    /// Makes excess links dearer where there are some, and cheaper elsewhere, down to `least`.
    pub fn reweigh_degrees(&mut self, rise: f64, least: f64) {
        self.degree_strain = 0.0;
        for (node, weight) in self.degree_weights.iter_mut().enumerate() {
            let excess = self.degrees[node].saturating_sub(self.model.max_degree(node));
            *weight = (*weight * if excess > 0 { rise } else { 0.99 }).clamp(least, 1e6);
            self.degree_strain += *weight * excess as f64;
        }
        self.charge(self.degrees.len() / 4);
    }
}

/// A route's path and its backup.
#[inline]
pub fn paths(route: &Route) -> impl Iterator<Item = &Path> {
    std::iter::once(&route.path).chain(&route.backup)
}
