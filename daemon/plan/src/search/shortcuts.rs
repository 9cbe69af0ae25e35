//! Which new link would shorten the most traffic, and which flows would take it.
//!
//! Both look only at the surroundings of the link's ends, so they take no longer in a larger network.

use fastrand::Rng;
use unisono_routes::Node;

use super::network::Network;

const FAR: u16 = u16::MAX / 4;
/// The most nodes whose distance from one end is measured.
const MEASURED: usize = 400;
/// The most nodes near one end whose flows are looked at.
const SCANNED: usize = 20;

/// The nodes around one, nearest first.
struct Surroundings {
    nodes: Vec<Node>,
    hops: Vec<u16>,
}

impl Surroundings {
    fn explore(&mut self, network: &Network, centre: Node, radius: u16, most: usize) {
        self.nodes.drain(..).for_each(|node| self.hops[node] = FAR);
        self.nodes.push(centre);
        self.hops[centre] = 0;
        let mut next = 0;
        while let Some(&node) = self.nodes.get(next)
            && self.hops[node] < radius
            && self.nodes.len() < most
        {
            network.charge(1 + network.graph.exits(node).len() / 2);
            for &hop in network.graph.exits(node) {
                if self.hops[hop.to()] == FAR && network.is_open(hop) {
                    self.hops[hop.to()] = self.hops[node] + 1;
                    self.nodes.push(hop.to());
                }
            }
            next += 1;
        }
    }
}

pub struct Shortcuts {
    ends: [Surroundings; 2],
    savings: Vec<f32>,
    candidates: Vec<Node>,
}

impl Shortcuts {
    pub fn new(nodes: usize) -> Self {
        let ends = [(); 2].map(|()| Surroundings { nodes: Vec::new(), hops: vec![FAR; nodes] });
        Self { ends, savings: vec![0.0; nodes], candidates: Vec::new() }
    }

    /// The node to link `node` to. `merit` judges each by the load that the link would save.
    pub fn best_from(
        &mut self,
        network: &Network,
        node: Node,
        rng: &mut Rng,
        merit: impl Fn(Node, f64) -> Option<f64>,
    ) -> Option<Node> {
        let Self { ends: [around, _], savings, candidates } = self;
        let mut credit = |other: Node, saving: f32| {
            if savings[other] == 0.0 {
                candidates.push(other);
            }
            savings[other] += saving;
        };
        around.explore(network, node, FAR, SCANNED);
        let mut credits = 0;
        for &near in around.nodes.iter().take(SCANNED) {
            let partners = &network.model.partners[near];
            credits += partners.len();
            for partner in partners {
                let hops = network.lengths[partner.flow as usize];
                let saved = hops.saturating_sub(around.hops[near] + 1);
                if saved > 0 {
                    credit(partner.node as Node, partner.rate * f32::from(saved));
                }
                if saved > 1 {
                    let exits = network.graph.exits(partner.node as Node);
                    exits
                        .iter()
                        .for_each(|hop| credit(hop.to(), partner.rate * f32::from(saved - 1)));
                    credits += exits.len();
                }
            }
        }
        network.charge(credits / 3 + candidates.len() / 2);
        let mut best = (f64::NEG_INFINITY, None);
        for other in candidates.drain(..) {
            // The noise lets the runners-up have their turn.
            let saving = std::mem::take(&mut savings[other]) * (1.0 + 0.5 * rng.f32());
            if around.hops[other] > 1
                && let Some(merit) = merit(other, saving.into()).filter(|&merit| merit > best.0)
            {
                best = (merit, Some(other));
            }
        }
        best.1
    }

    /// Adds to `flows` those that a link from `a` to `b` would shorten, each with the load saved.
    pub fn attracted(
        &mut self,
        network: &Network,
        a: Node,
        b: Node,
        flows: &mut Vec<(f64, usize)>,
    ) {
        let mean_hops = network.carried / network.model.total_rate as f64;
        let radius = mean_hops.round().max(2.0) as u16;
        let [first, second] = &mut self.ends;
        first.explore(network, a, radius, MEASURED);
        second.explore(network, b, radius, MEASURED);
        for (near, far) in [(&*first, &*second), (&*second, &*first)] {
            // A flow is found from the end that is nearer to the link.
            for &node in near.nodes.iter().take(SCANNED) {
                if 2 * near.hops[node] > radius {
                    break;
                }
                network.charge(network.model.partners[node].len() / 4);
                for partner in &network.model.partners[node] {
                    let beyond = far.hops[partner.node as Node];
                    let hops = network.lengths[partner.flow as usize];
                    let saved = hops.saturating_sub(near.hops[node] + 1 + beyond);
                    if saved > 0 && (near.hops[node], node) < (beyond, partner.node as Node) {
                        flows.push((
                            f64::from(partner.rate * f32::from(saved)),
                            partner.flow as usize,
                        ));
                    }
                }
            }
        }
    }
}
