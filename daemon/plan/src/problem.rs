//! What the planner is asked: the traffic, what links can be bought, and the nodes' limits.

use std::collections::BTreeMap;

/// The most nodes that a topology is planned for.
pub const MAX_NODES: usize = 8192;
/// The most flows that are planned for or placed.
pub const MAX_FLOWS: usize = 1 << 21;
/// The most link types.
pub const MAX_LINK_TYPES: usize = 64;

/// Steady traffic in one direction, which takes one path. Its ends are indices of nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Flow {
    /// The sender.
    pub from: usize,
    /// The receiver, another node.
    pub to: usize,
    /// Above zero, in the unit of the capacities.
    pub rate: f64,
}

/// Named nodes and the flows between them, at most one for each ordered pair.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    /// Each node's name.
    pub names: Vec<String>,
    /// The flows.
    pub flows: Vec<Flow>,
}

/// A node, with its limits.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Its name.
    pub name: String,
    /// The most links that it takes.
    pub max_degree: usize,
    /// The most that it forwards for other nodes, in sum.
    pub max_forward: f64,
}

/// A kind of full-duplex link that can be bought.
#[derive(Clone, Debug, PartialEq)]
pub struct LinkType {
    /// Its name, which is empty for the default type.
    pub name: String,
    /// What it carries each way. It may be infinite.
    pub capacity: f64,
    /// What a link costs, whatever its length.
    pub price: f64,
    /// What each unit of its length adds to that.
    pub price_per_distance: f64,
    /// The longest that it can be.
    pub reach: f64,
}

/// How far nodes are from each other.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Distances {
    /// All are 1 apart.
    #[default]
    Equal,
    /// Each node's position in a plane.
    Points(Vec<[f64; 2]>),
    /// By pair, the lower index first. A pair that is missing cannot be linked.
    Table(BTreeMap<(usize, usize), f64>),
}

impl Distances {
    /// The length of a link between two nodes, unless there can be none.
    pub fn between(&self, a: usize, b: usize) -> Option<f64> {
        match self {
            Self::Equal => Some(1.0),
            Self::Points(points) => {
                let (x, y) = (points[a][0] - points[b][0], points[a][1] - points[b][1]);
                Some((x * x + y * y).sqrt())
            }
            Self::Table(table) => table.get(&(a.min(b), a.max(b))).copied(),
        }
    }
}

/// Everything that a plan must respect.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// The nodes. One without flows is linked only if it is of use in forwarding.
    pub nodes: Vec<Node>,
    /// The traffic.
    pub flows: Vec<Flow>,
    /// What can be bought. Two nodes get at most one link.
    pub link_types: Vec<LinkType>,
    /// The lengths of links.
    pub distances: Distances,
    /// Whether each flow needs a backup, and the load must fit after any one failure.
    pub survive: bool,
}

impl Problem {
    /// Links of cost 1 that carry `capacity` each way, between nodes without limits.
    pub fn new(traffic: Traffic, capacity: f64) -> Self {
        let link_type = LinkType {
            name: String::new(),
            capacity,
            price: 1.0,
            price_per_distance: 0.0,
            reach: f64::INFINITY,
        };
        Self {
            nodes: traffic.names.into_iter().map(Node::unlimited).collect(),
            flows: traffic.flows,
            link_types: vec![link_type],
            distances: Distances::Equal,
            survive: false,
        }
    }

    /// Holds every node to at most `links` links.
    pub fn limit_degree(&mut self, links: usize) {
        self.nodes.iter_mut().for_each(|node| node.max_degree = node.max_degree.min(links));
    }

    /// A flow, as messages name it.
    pub(crate) fn describe(&self, flow: usize) -> String {
        let Flow { from, to, rate } = self.flows[flow];
        let (from, to) = (&self.nodes[from].name, &self.nodes[to].name);
        format!("the flow from {from} to {to} (rate {rate})")
    }
}

impl Node {
    /// A node that takes any number of links and forwards any amount.
    pub fn unlimited(name: String) -> Self {
        Self { name, max_degree: usize::MAX, max_forward: f64::INFINITY }
    }
}
