//! A topology with a route for every flow, and the most that each link carries in any one failure.

use unisono_routes::{Graph, Hop, Path, Rate, Route};

use crate::model::Model;

#[derive(Clone)]
pub struct Design {
    /// It holds the loads of the routes' paths.
    pub graph: Graph,
    pub routes: Vec<Route>,
}

/// Loads by [`Hop::index`] and by node.
#[derive(Clone)]
pub struct Loads {
    pub hops: Vec<Rate>,
    pub nodes: Vec<Rate>,
}

impl Loads {
    pub fn of(graph: &Graph) -> Self {
        let mut hops = vec![0; graph.links().last().map_or(0, |hop| hop.index() + 2)];
        for hop in graph.links().flat_map(|hop| [hop, hop.reversed()]) {
            hops[hop.index()] = graph.load(hop);
        }
        Self { hops, nodes: (0..graph.node_count()).map(|node| graph.node_load(node)).collect() }
    }

    /// In the busier direction.
    pub fn on_link(&self, hop: Hop) -> Rate {
        self.hops[hop.index()].max(self.hops[hop.reversed().index()])
    }
}

impl Design {
    /// The loads at their highest, with nothing failed or with any one link or node failed.
    ///
    /// Neighbouring failures hit much the same flows. So they are taken in the order of a walk, and
    /// only the flows that differ are moved, which keeps long rings affordable.
    pub fn worst_loads(&self, model: &Model) -> Loads {
        let mut worst = Loads::of(&self.graph);
        if !model.problem.survive {
            return worst;
        }
        let nodes = self.graph.node_count();
        let mut hit_by = vec![Vec::new(); nodes + worst.hops.len() / 2];
        for (flow, route) in self.routes.iter().enumerate() {
            let parts = route.path.nodes().chain(route.path.links().map(|link| nodes + link));
            parts.for_each(|part| hit_by[part].push(flow as u32));
        }
        let mut graph = self.graph.clone();
        let mut in_use: Vec<_> = self.routes.iter().map(|route| Some(&route.path)).collect();
        let mut last_hit = vec![usize::MAX; self.routes.len()];
        let mut hit_before: &[u32] = &[];
        for failed in self.walk() {
            hit_by[failed].iter().for_each(|&flow| last_hit[flow as usize] = failed);
            let mut grown = Vec::new();
            for flow in hit_before.iter().chain(&hit_by[failed]).map(|&flow| flow as usize) {
                let (route, demand) = (&self.routes[flow], model.demands[flow]);
                let path: Option<&Path> = match last_hit[flow] == failed {
                    false => Some(&route.path),
                    true if failed == demand.from || failed == demand.to => None,
                    true => route.backup.as_ref(),
                };
                if path.map(std::ptr::from_ref) != in_use[flow].map(std::ptr::from_ref) {
                    in_use[flow].inspect(|path| graph.remove_load(path, demand.rate));
                    in_use[flow] = path.inspect(|path| graph.add_load(path, demand.rate));
                    grown.extend(path);
                }
            }
            for &hop in grown.iter().flat_map(|path| path.hops()) {
                worst.hops[hop.index()] = worst.hops[hop.index()].max(graph.load(hop));
                worst.nodes[hop.to()] = worst.nodes[hop.to()].max(graph.node_load(hop.to()));
            }
            hit_before = &hit_by[failed];
        }
        worst
    }

    /// Every node, and every link as its number plus the count of nodes, depth first.
    fn walk(&self) -> Vec<usize> {
        let nodes = self.graph.node_count();
        let mut is_seen = vec![false; nodes + self.graph.links().last().map_or(0, Hop::link) + 1];
        let (mut order, mut stack) = (Vec::new(), Vec::from_iter(0..nodes));
        while let Some(part) = stack.pop() {
            if std::mem::replace(&mut is_seen[part], true) {
                continue;
            }
            order.push(part);
            match part.checked_sub(nodes).and_then(|link| self.graph.link(link)) {
                Some(hop) => stack.extend([hop.from(), hop.to()]),
                None => stack.extend(self.graph.exits(part).iter().map(|hop| nodes + hop.link())),
            }
        }
        order
    }
}
