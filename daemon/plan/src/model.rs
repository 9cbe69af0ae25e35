//! A problem in the form that the search reads: whole rates, and each node's flows.

use unisono_routes::{Graph, Node, Rate};

use crate::{Distances, Problem};

/// More than any load, and far from overflow.
pub const BOUNDLESS: Rate = 1 << 60;
/// How many of its nearest nodes each node knows.
const NEIGHBOURS: usize = 8;

/// A flow with a whole rate.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub from: Node,
    pub to: Node,
    pub rate: Rate,
}

/// A flow, seen from either of its ends.
#[derive(Clone, Copy, Debug)]
pub struct Partner {
    pub flow: u32,
    pub node: u32,
    pub rate: f32,
}

/// A link type, priced for one pair of nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    pub link_type: usize,
    pub capacity: Rate,
    pub price: f64,
}

pub struct Model<'a> {
    pub problem: &'a Problem,
    pub demands: Vec<Demand>,
    pub partners: Vec<Vec<Partner>>,
    /// For each node the nearest that it can be linked to, if distances differ.
    pub nearest: Vec<Vec<Node>>,
    pub total_rate: Rate,
    /// Of each link type.
    pub capacities: Vec<Rate>,
    /// A power of ten, so that rates which fit exactly in decimal fit here too.
    units_per_rate: f64,
}

impl<'a> Model<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let total: f64 = problem.flows.iter().map(|flow| flow.rate).sum();
        let mut model = Self {
            problem,
            demands: Vec::new(),
            partners: vec![Vec::new(); problem.nodes.len()],
            nearest: Vec::new(),
            total_rate: 0,
            capacities: Vec::new(),
            units_per_rate: 10f64.powi((15.0 - total.log10()).floor().clamp(-99.0, 99.0) as i32),
        };
        for (index, flow) in problem.flows.iter().enumerate() {
            let rate = model.units(flow.rate).max(1);
            model.demands.push(Demand { from: flow.from, to: flow.to, rate });
            model.total_rate += rate;
            for (end, other) in [(flow.from, flow.to), (flow.to, flow.from)] {
                let partner = Partner { flow: index as u32, node: other as u32, rate: rate as f32 };
                model.partners[end].push(partner);
            }
        }
        model.capacities = problem.link_types.iter().map(|it| model.units(it.capacity)).collect();
        model.nearest = model.nodes().map(|node| model.find_nearest(node)).collect();
        model
    }

    fn find_nearest(&self, node: Node) -> Vec<Node> {
        if self.has_equal_distances() {
            return Vec::new();
        }
        let others = self.nodes().filter(|&other| other != node);
        let mut priced: Vec<_> =
            others.filter_map(|other| Some((self.least_price(node, other)?, other))).collect();
        let by_price = |a: &(f64, Node), b: &(f64, Node)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        if priced.len() > NEIGHBOURS {
            priced.select_nth_unstable_by(NEIGHBOURS, by_price);
            priced.truncate(NEIGHBOURS);
        }
        priced.sort_by(by_price);
        priced.into_iter().map(|(_, other)| other).collect()
    }

    pub fn has_equal_distances(&self) -> bool {
        matches!(self.problem.distances, Distances::Equal)
    }

    pub fn nodes(&self) -> std::ops::Range<Node> {
        0..self.problem.nodes.len()
    }

    fn units(&self, rate: f64) -> Rate {
        ((rate * self.units_per_rate).round() as Rate).min(BOUNDLESS)
    }

    /// A load in the user's unit.
    pub fn rate_of(&self, units: Rate) -> f64 {
        units as f64 / self.units_per_rate
    }

    pub fn max_degree(&self, node: Node) -> usize {
        self.problem.nodes[node].max_degree
    }

    pub fn max_forward(&self, node: Node) -> Rate {
        self.units(self.problem.nodes[node].max_forward)
    }

    pub fn max_capacity(&self) -> Rate {
        self.capacities.iter().copied().max().unwrap_or(0)
    }

    /// The link types that reach from `a` to `b`.
    #[inline]
    pub fn offers(&self, a: Node, b: Node) -> impl Iterator<Item = Offer> + '_ {
        let distance = self.problem.distances.between(a, b);
        self.problem.link_types.iter().enumerate().filter_map(move |(index, link_type)| {
            let distance = distance.filter(|&distance| distance <= link_type.reach)?;
            let price = link_type.price + link_type.price_per_distance * distance;
            Some(Offer { link_type: index, capacity: self.capacities[index], price })
        })
    }

    #[inline]
    pub fn least_price(&self, a: Node, b: Node) -> Option<f64> {
        self.offers(a, b).map(|offer| offer.price).reduce(f64::min)
    }

    /// The cheapest offer that carries `load`, or else the largest.
    pub fn offer_for(&self, a: Node, b: Node, load: Rate) -> Option<Offer> {
        let shortfall = |offer: &Offer| load.saturating_sub(offer.capacity);
        self.offers(a, b).min_by(|x, y| {
            let by_price = x.price.total_cmp(&y.price).then(y.capacity.cmp(&x.capacity));
            shortfall(x).cmp(&shortfall(y)).then(by_price)
        })
    }

    /// The nodes, with no links yet.
    pub fn empty_graph(&self) -> Graph {
        let mut graph = Graph::default();
        self.nodes().for_each(|node| _ = graph.add_node(self.max_forward(node)));
        graph
    }

    /// The flows' indices. Heavy flows are the hardest to fit, so they are routed first.
    pub fn heaviest_first(&self) -> Vec<usize> {
        let mut flows: Vec<_> = (0..self.demands.len()).collect();
        flows.sort_by_key(|&flow| std::cmp::Reverse(self.demands[flow].rate));
        flows
    }
}
