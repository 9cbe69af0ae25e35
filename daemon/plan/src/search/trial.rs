//! Tries one change to the topology: reroutes the flows that it affects, and weighs the result.

use fastrand::Rng;
use unisono_routes::{Link, Node, Router};

use super::mix::Mix;
use super::moves::PROPOSALS;
use super::network::{Network, paths};
use super::routing;
use super::shortcuts::Shortcuts;
use crate::model::{BOUNDLESS, Offer};

/// One step from a topology to a neighbouring one.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub open: Vec<(Node, Node)>,
    pub close: Vec<Link>,
    pub resize: Option<(Link, Offer)>,
    /// Flows to reroute, besides those that lose a link or gain a shortcut.
    pub flows: Vec<usize>,
}

/// A network, and the terms on which changes to it are judged.
pub struct Walk<'a> {
    pub network: Network<'a>,
    pub rng: Rng,
    pub shortcuts: Shortcuts,
    pub router: Router,
    pub mix: Mix<{ PROPOSALS.len() }>,
    /// What a unit of load on one hop counts for, in money. Load stands in for the links that it
    /// will need, which guides the search where the cost alone is flat.
    pub load_price: f64,
    /// What a typical link counts for: its price, or its load where that weighs more.
    pub link_value: f64,
    /// The typical worsening that is accepted, as a share of `link_value`.
    pub temperature: f64,
    /// No change may raise the cost above this.
    pub ceiling: f64,
    /// Whether a change may break a limit.
    pub may_overload: bool,
    /// The steps by which changes of links are behind their share, beside changes of routes.
    pub due_to_links: f64,
}

impl<'a> Walk<'a> {
    pub fn new(network: Network<'a>, rng: Rng) -> Self {
        let link_value = (network.cost / network.link_count as f64).max(1e-30);
        Self {
            shortcuts: Shortcuts::new(network.degrees.len()),
            router: Router::default(),
            mix: Mix::new(),
            load_price: link_value * network.link_count as f64 / network.carried.max(1.0),
            link_value,
            temperature: 0.0,
            ceiling: f64::INFINITY,
            may_overload: true,
            due_to_links: 0.0,
            network,
            rng,
        }
    }

    /// What the search lowers.
    pub fn energy(&self) -> f64 {
        let network = &self.network;
        network.cost
            + self.load_price * (network.carried + network.gauges.strain)
            + self.link_value * network.degree_strain
    }

    pub fn reroute(&mut self, flow: usize) -> bool {
        let router = &mut self.router;
        self.network.reroute(flow, |network, before| routing::find(router, network, flow, before))
    }

    /// Keeps `change` if it lowers the energy, or by chance if it raises it a little.
    pub fn attempt(&mut self, change: &Change) -> bool {
        // Routes alone are quick to find again, and gain little by wandering.
        let heat = if change.open.is_empty() && change.close.is_empty() { 0.02 } else { 1.0 };
        let allowance = -heat * self.temperature * self.link_value * (1.0 - self.rng.f64()).ln();
        let is_kept = self.apply(change, allowance).is_some_and(|rise| rise <= allowance)
            && (self.may_overload || self.network.is_feasible());
        if is_kept {
            self.network.keep()
        } else {
            self.network.take_back()
        }
        is_kept
    }

    /// Makes `change`, for the caller to keep or take back, and returns the rise in energy.
    /// It gives up once that looks set to pass `allowance`, or if a flow is left without a route.
    pub fn apply(&mut self, change: &Change, allowance: f64) -> Option<f64> {
        let (before, ceiling) =
            (self.energy(), self.ceiling.max(self.network.cost * (1.0 + 1e-12)));
        let model = self.network.model;
        let has_sizes = model.capacities.len() > 1;
        self.network.charge(10);
        change.close.iter().for_each(|&link| self.network.close(link));
        change.resize.inspect(|&(link, offer)| self.network.resize(link, offer));
        // Sizes are settled last, and may yet win back this much.
        let mut leeway = 0.0;
        let mut opened = Vec::new();
        for &(a, b) in &change.open {
            if a == b || self.network.are_linked(a, b) {
                return None;
            }
            let offer = model.offer_for(a, b, BOUNDLESS)?;
            leeway += offer.price - model.least_price(a, b)?;
            opened.push(self.network.open(a, b, offer));
        }
        if self.network.cost - leeway > ceiling
            || !self.may_overload && self.network.excess_links > 0
            || change.close.iter().any(|&link| self.cuts_off_an_end(link))
        {
            return None;
        }
        let mut attracted: Vec<_> = change.flows.iter().map(|&flow| (0.0, flow)).collect();
        for &(a, b) in &change.open {
            self.shortcuts.attracted(&self.network, a, b, &mut attracted);
        }
        if !opened.is_empty() {
            let most: f64 = attracted.iter().map(|&(saved, flow)| saved + self.relief(flow)).sum();
            // Not all that a link attracts will fit on it.
            let hoped = if change.flows.is_empty() { 0.85 * most } else { most };
            if self.energy() - before - self.load_price * hoped > allowance + leeway {
                return None;
            }
        }
        attracted.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, flow) in attracted {
            self.reroute(flow).then_some(())?;
        }
        let strain = self.network.gauges.strain;
        for &link in &change.close {
            let limit = before + allowance + leeway;
            self.vacate(link, limit, has_sizes.then_some(strain))?;
        }
        if has_sizes {
            self.network.touched_links().into_iter().for_each(|link| self.fit(link, ceiling));
        }
        let rise = self.energy() - before;
        opened.into_iter().for_each(|link| self.network.cables[link].worth = -rise);
        (self.network.cost <= ceiling).then_some(rise)
    }

    /// Whether a closed link leaves a node that has flows with too few links for them.
    fn cuts_off_an_end(&self, link: Link) -> bool {
        let (network, model) = (&self.network, self.network.model);
        let needed = 1 + usize::from(model.problem.survive);
        let is_cut =
            |node: Node| network.degrees[node] < needed && !model.partners[node].is_empty();
        network.graph.link(link).is_some_and(|hop| is_cut(hop.from()) || is_cut(hop.to()))
    }

    /// The most by which moving `flow` could lower the strain.
    fn relief(&self, flow: usize) -> f64 {
        let network = &self.network;
        let rate = network.model.demands[flow].rate as i64;
        network.charge(3);
        let resources = paths(&network.routes[flow]).flat_map(|path| network.resources(path));
        -resources.map(|resource| network.gauges.strain_of_adding(resource, -rate)).sum::<f64>()
    }

    /// Moves the flows off a closed link, unless the energy looks set to pass `limit`. Strain above
    /// `curable_from` is overlooked, as larger links may cure it.
    fn vacate(&mut self, link: Link, limit: f64, curable_from: Option<f64>) -> Option<()> {
        let demands = &self.network.model.demands;
        let mut flows = self.network.cables[link].flows.clone();
        flows.sort_unstable_by_key(|&flow| (std::cmp::Reverse(demands[flow as usize].rate), flow));
        self.network.charge(flows.len());
        let rate = |&flow: &u32| demands[flow as usize].rate as f64;
        let firm_energy = |walk: &Self| {
            let curable = curable_from.map_or(0.0, |from| walk.network.gauges.strain - from);
            walk.energy() - walk.load_price * curable.max(0.0)
        };
        let (start, total, mut moved) =
            (firm_energy(self), flows.iter().map(rate).sum::<f64>(), 0.0);
        let price = self.network.cables[link].offer.price;
        self.network.cables[link].worth = -price;
        for (count, flow) in (1..).zip(&flows) {
            if !self.reroute(*flow as usize) {
                self.network.cables[link].worth = self.link_value;
                return None;
            }
            moved += rate(flow);
            let loss = firm_energy(self) - start;
            let still_to_come = loss * (total - moved) / moved;
            self.network.cables[link].worth = loss + still_to_come - price;
            // The more flows have moved, the better they foretell the rest.
            let trust = f64::from(count) / (f64::from(count) + 4.0);
            if start + loss + trust * still_to_come > limit && moved < total {
                return None;
            }
        }
        Some(())
    }

    /// Gives a link the type that is best for its load, within the ceiling.
    fn fit(&mut self, link: Link, ceiling: f64) {
        let network = &self.network;
        let Some(forth) = network.graph.link(link).filter(|&hop| network.is_open(hop)) else {
            return;
        };
        let present = network.cables[link].offer;
        let energy = |offer: &Offer| {
            let strain = |hop| {
                let room = offer.capacity as i64 - network.worst_load(hop) as i64;
                network.gauges.strain_at(network.resource(hop), room)
            };
            let strain = strain(forth) + strain(forth.reversed());
            let is_barred = strain > 0.0 && !self.may_overload;
            if is_barred { f64::INFINITY } else { offer.price + self.load_price * strain }
        };
        network.charge(2 * network.model.capacities.len());
        let affordable = (ceiling - network.cost).max(0.0) + present.price;
        let offers = network.model.offers(forth.from(), forth.to());
        let best = offers
            .filter(|offer| offer.price <= affordable)
            .min_by(|a, b| energy(a).total_cmp(&energy(b)));
        if let Some(best) = best.filter(|best| energy(best) < energy(&present)) {
            self.network.resize(link, best);
        }
    }
}
