//! The changes that the search proposes.

use unisono_routes::{Hop, Link, Node, Path};

use super::gauges::Resource;
use super::ledger::Ledger;
use super::network::paths;
use super::trial::{Change, Walk};

/// The kinds of change to the links.
pub const PROPOSALS: [fn(&mut Walk) -> Option<Change>; 8] = [
    |walk| walk.shortcut().map(|pair| walk.within_degrees(pair, Vec::new())),
    |walk| walk.spare_link().map(|link| Change { close: vec![link], ..Change::default() }),
    |walk| walk.shortcut().and_then(|pair| walk.exchange(pair, Vec::new())),
    |walk| walk.bypass(),
    |walk| walk.any_pair().and_then(|pair| walk.exchange(pair, Vec::new())),
    |walk| walk.any_pair().and_then(|pair| walk.cross_over(pair)),
    |walk| walk.splice(),
    |walk| walk.any_link().and_then(|hop| walk.shrink(hop.link())),
];

impl Walk<'_> {
    /// Tries one change to the links.
    pub fn change_links(&mut self) {
        let (kind, start) = (self.mix.next(), self.network.work.get());
        self.network.charge(10);
        let before = self.energy();
        let is_kept = PROPOSALS[kind](self).is_some_and(|change| self.attempt(&change));
        let gain = is_kept.then(|| (before - self.energy()) / self.link_value);
        self.mix.note(kind, self.network.work.get() - start, gain);
    }

    /// Tries a new route for a flow that overloads something, or else for any flow.
    pub fn change_route(&mut self, relieve: bool) {
        let culprit = if relieve { self.culprit().map(|(flow, _)| flow) } else { None };
        let flow = culprit.unwrap_or_else(|| self.rng.usize(..self.network.routes.len()));
        self.attempt(&Change { flows: vec![flow], ..Change::default() });
    }

    fn any_node(&mut self) -> Node {
        self.rng.usize(self.network.model.nodes())
    }

    pub fn any_link(&mut self) -> Option<Hop> {
        (0..64).find_map(|_| self.network.graph.link(self.rng.usize(..self.network.cables.len())))
    }

    fn any_exit(&mut self, node: Node) -> Option<Hop> {
        self.rng.choice(self.network.graph.exits(node)).copied()
    }

    fn any_pair(&mut self) -> Option<(Node, Node)> {
        let a = self.any_node();
        let near = self.rng.choice(&self.network.model.nearest[a]).filter(|_| self.rng.u8(..8) > 0);
        let b = near.copied().unwrap_or_else(|| self.any_node());
        (a != b && !self.network.are_linked(a, b)).then_some((a, b))
    }

    fn least_worth(&self, links: impl Iterator<Item = Hop>) -> Option<Hop> {
        let worth = |hop: &Hop| self.network.cables[hop.link()].worth;
        links.min_by(|a, b| worth(a).total_cmp(&worth(b)))
    }

    /// A link that there is reason to think can go.
    pub fn spare_link(&mut self) -> Option<Link> {
        if self.network.excess_links > 0 && self.rng.bool() {
            let (first, nodes) = (self.any_node(), self.network.degrees.len());
            let mut around = (first..nodes).chain(0..first).take(64);
            if let Some(node) = around.find(|&node| self.free_ports(node) < 0) {
                return self.spare_exit(node).map(Hop::link);
            }
        }
        let count = self.rng.usize(1..=8);
        let drawn: Vec<_> = (0..count).filter_map(|_| self.any_link()).collect();
        self.least_worth(drawn.into_iter()).map(Hop::link)
    }

    fn spare_exit(&mut self, node: Node) -> Option<Hop> {
        let drawn = [(); 2].map(|()| self.any_exit(node));
        self.least_worth(drawn.into_iter().flatten())
    }

    fn free_ports(&self, node: Node) -> isize {
        let limit = self.network.model.max_degree(node).min(isize::MAX as usize);
        limit as isize - self.network.degrees[node] as isize
    }

    /// A pair of nodes between which a link would save much load for its price.
    fn shortcut(&mut self) -> Option<(Node, Node)> {
        let a = self.any_node();
        let (network, load_price, link_value) = (&self.network, self.load_price, self.link_value);
        let merit = |b: Node, saving: f64| {
            let is_full = network.degrees[b] >= network.model.max_degree(b);
            let port = if is_full { link_value * network.degree_weights[b].min(0.5) } else { 0.0 };
            Some(load_price * saving - network.model.least_price(a, b)? - port)
        };
        Some((a, self.shortcuts.best_from(network, a, &mut self.rng, merit)?))
    }

    /// Adds a link, and as a rule makes room for it at an end that is full.
    fn within_degrees(&mut self, (a, b): (Node, Node), flows: Vec<usize>) -> Change {
        let mut change = Change { open: vec![(a, b)], flows, ..Change::default() };
        let full: Vec<_> = [a, b].into_iter().filter(|&end| self.free_ports(end) <= 0).collect();
        if full.is_empty() || self.rng.u8(..3) == 0 {
            return change;
        }
        let given_up: Vec<_> = full.into_iter().filter_map(|end| self.spare_exit(end)).collect();
        change.close = given_up.iter().map(|hop| hop.link()).collect();
        change.close.dedup();
        if let [first, second] = given_up[..]
            && self.rng.bool()
        {
            change.open.push((first.to(), second.to()));
        }
        change
    }

    /// Adds a link in place of another: one at either end, one on the way between them, or any.
    fn exchange(&mut self, (a, b): (Node, Node), flows: Vec<usize>) -> Option<Change> {
        let mut change = self.within_degrees((a, b), flows);
        if change.close.is_empty() {
            change.close.push(match self.rng.u8(..4) {
                0 => self.spare_exit(a)?.link(),
                1 => self.spare_exit(b)?.link(),
                2 => self.spare_link()?,
                _ => {
                    let toll = |_| {
                        self.network.charge(1);
                        Some(0)
                    };
                    let way = self.router.path_by(&self.network.graph, a, b, toll)?;
                    self.rng.choice(way.hops())?.link()
                }
            });
        }
        Some(change)
    }

    /// Links `a` to `b`, and a former neighbour of each to the other's. Degrees stay as they are.
    fn cross_over(&mut self, (a, b): (Node, Node)) -> Option<Change> {
        let (first, second) = (self.any_exit(a)?, self.any_exit(b)?);
        let open = vec![(a, b), (first.to(), second.to())];
        Some(Change { open, close: vec![first.link(), second.link()], ..Change::default() })
    }

    /// Puts a node into the middle of a link, taking it out of the chain that it is in, if any.
    fn splice(&mut self) -> Option<Change> {
        let (node, beside) = self.any_pair()?;
        let split = self.any_exit(beside)?;
        let open = vec![(beside, node), (node, split.to())];
        let mut change = Change { open, close: vec![split.link()], ..Change::default() };
        match *self.network.graph.exits(node) {
            [only] => change.close.push(only.link()),
            [left, right] => {
                change.close.extend([left.link(), right.link()]);
                if !self.network.are_linked(left.to(), right.to()) {
                    change.open.push((left.to(), right.to()));
                }
            }
            _ => {}
        }
        Some(change)
    }

    /// Gives a link the next cheaper type, and reroutes about as many flows as no longer fit.
    pub fn shrink(&mut self, link: Link) -> Option<Change> {
        let network = &self.network;
        let (hop, cable) = (network.graph.link(link)?, &network.cables[link]);
        let offers = network.model.offers(hop.from(), hop.to());
        let cheaper = offers.filter(|offer| offer.price < cable.offer.price);
        let offer = cheaper.max_by_key(|offer| offer.capacity)?;
        let excess = |hop| network.worst_load(hop).saturating_sub(offer.capacity);
        let mut to_move = 2 * (excess(hop) + excess(hop.reversed()));
        let mut flows: Vec<_> = cable.flows.iter().map(|&flow| flow as usize).collect();
        self.rng.shuffle(&mut flows);
        flows.retain(|&flow| {
            let is_needed = to_move > 0;
            to_move = to_move.saturating_sub(network.model.demands[flow].rate);
            is_needed
        });
        Some(Change { resize: Some((link, offer)), flows, ..Change::default() })
    }

    /// A flow that has a part in overloading a resource, and that resource.
    fn culprit(&mut self) -> Option<(usize, Resource)> {
        let resource = *self.rng.choice(self.network.gauges.overloaded())?;
        Some((self.culprit_at(resource)?, resource))
    }

    pub fn culprit_at(&mut self, resource: Resource) -> Option<usize> {
        (0..32).find_map(|_| {
            let hop = self.network.hop_of(resource).or_else(|| self.any_exit(resource))?;
            let flow = *self.rng.choice(&self.network.cables[hop.link()].flows)? as usize;
            self.path_over(flow, resource).map(|_| flow)
        })
    }

    /// The path or backup of `flow` that counts towards the worst load on `resource`.
    fn path_over(&self, flow: usize, resource: Resource) -> Option<&Path> {
        let (network, route) = (&self.network, &self.network.routes[flow]);
        network.charge(3);
        let path = paths(route).find(|path| network.resources(path).any(|it| it == resource))?;
        let counts = |ledger: &Ledger| {
            *path == route.path || ledger.is_worst(resource, &network.failures(&route.path))
        };
        network.ledger.as_ref().is_none_or(counts).then_some(path)
    }

    /// A link that leads a flow around a resource that it overloads.
    fn bypass(&mut self) -> Option<Change> {
        let (flow, resource) = self.culprit()?;
        let nodes: Vec<_> = self.path_over(flow, resource)?.nodes().collect();
        let hop = self.network.hop_of(resource);
        let after = nodes.iter().position(|&node| node == hop.map_or(resource, Hop::to))?;
        let mut ends = [
            nodes[self.rng.usize(..after)],
            nodes[self.rng.usize(after + usize::from(hop.is_none())..nodes.len())],
        ];
        if self.network.are_linked(ends[0], ends[1]) || self.rng.u8(..4) == 0 {
            let end = &mut ends[self.rng.usize(..2)];
            *end = if self.rng.bool() { self.any_exit(*end)?.to() } else { self.any_node() };
        }
        let mut flows: Vec<_> = (0..3).filter_map(|_| self.culprit_at(resource)).collect();
        flows.insert(0, flow);
        flows.dedup();
        let [a, b] = ends;
        if a == b || self.network.are_linked(a, b) {
            return None;
        }
        let is_affordable =
            self.network.cost + self.network.model.least_price(a, b)? <= self.ceiling;
        if is_affordable && self.rng.bool() {
            return Some(self.within_degrees((a, b), flows));
        }
        self.exchange((a, b), flows)
    }
}
