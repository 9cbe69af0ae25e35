//! Says what stands in the way when the search finds nothing that fits.

use super::network::{self, Network};

impl Network<'_> {
    /// The limit that the design breaks the most, and a flow that has a part in it.
    pub fn complaint(&self) -> String {
        let (network, model) = (self, self.model);
        let name = |node: usize| &model.problem.nodes[node].name;
        let heaviest_at = |resource| {
            let flows = (0..network.routes.len()).filter(|&flow| {
                let mut paths = network::paths(&network.routes[flow]);
                paths.any(|path| network.resources(path).any(|it| it == resource))
            });
            let flow = flows.max_by_key(|&flow| model.demands[flow].rate);
            flow.map_or("a flow".into(), |flow| model.problem.describe(flow))
        };
        let overloaded = network.gauges.overloaded().iter().copied();
        let Some(resource) = overloaded.min_by_key(|&it| network.gauges.get(it).room) else {
            let excess =
                |&node: &usize| network.degrees[node].saturating_sub(model.max_degree(node));
            let node = model.nodes().max_by_key(excess).unwrap_or(0);
            let exits = network.graph.exits(node).iter().flat_map(|&hop| [hop, hop.reversed()]);
            let busiest = exits.max_by_key(|&hop| network.worst_load(hop));
            let flow = heaviest_at(busiest.map_or(node, |hop| network.resource(hop)));
            let (name, limit) = (name(node), model.max_degree(node));
            let mut text = format!("{flow} needs a link at {name}, past its max degree of {limit}");
            if model.max_capacity() < model.total_rate {
                let capacity = model.rate_of(model.max_capacity());
                text += &format!(", with links held to a capacity of {capacity}");
            }
            return text;
        };
        let flow = heaviest_at(resource);
        let Some(hop) = network.hop_of(resource) else {
            let limit = model.problem.nodes[resource].max_forward;
            return format!("{flow} takes {} past its forwarding limit of {limit}", name(resource));
        };
        let (a, b) = (name(hop.from()), name(hop.to()));
        if model.least_price(hop.from(), hop.to()).is_none() {
            return format!("{flow} needs a link from {a} to {b}, where no link type reaches");
        }
        let capacity = model.rate_of(network.graph.capacity(hop.link()));
        let mut text =
            format!("{flow} takes the link from {a} to {b} past its capacity of {capacity}");
        if let Some(full) = model.nodes().find(|&it| network.degrees[it] >= model.max_degree(it)) {
            text += &format!(", with nodes at their max degree of {}", model.max_degree(full));
        }
        text
    }
}
