//! The planner's answer, and the way to it.

use serde::Serialize;
use unisono_routes::Path;

use crate::design::Design;
use crate::model::Model;
use crate::{Error, Figures, MAX_FLOWS, MAX_LINK_TYPES, MAX_NODES, Problem, Progress, Settings};
use crate::{bounds, search, shapes};

/// A link to buy.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Link {
    /// One end.
    pub a: String,
    /// The other.
    pub b: String,
    /// What it can carry each way. Where links have no limit, what it must.
    pub capacity: f64,
    /// The name of its type, unless that is the default.
    #[serde(rename = "type", skip_serializing_if = "String::is_empty")]
    pub link_type: String,
    /// Its price.
    pub cost: f64,
    /// What it carries from `a` to `b`, and from `b` to `a`.
    pub load: [f64; 2],
    /// The most that it carries either way, after any one failure if the plan must survive that.
    pub worst_load: f64,
}

/// The way that a flow takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Route {
    /// The sender.
    pub from: String,
    /// The receiver.
    pub to: String,
    /// The flow's rate.
    pub rate: f64,
    /// The nodes on its way, with both ends.
    pub path: Vec<String>,
    /// The same for when a link or node on `path` has failed, if the plan must survive that.
    pub backup: Option<Vec<String>>,
}

/// A topology that carries the traffic. It serializes as the planner's JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    /// Of the JSON's form.
    pub version: u32,
    /// The sum of the links' prices.
    pub cost: f64,
    /// No topology costs less. The optimum may lie well above it.
    pub lower_bound: f64,
    /// Whether the load fits after any one failure.
    pub survives: bool,
    /// The plan's own figures, and then those of the usual topologies.
    pub comparison: Vec<Figures>,
    /// The links.
    pub links: Vec<Link>,
    /// One for each flow, in the flows' order.
    pub routes: Vec<Route>,
}

/// Searches for the cheapest topology for `problem`, telling `report` how far it has come.
pub fn plan(
    problem: &Problem,
    settings: &Settings,
    mut report: impl FnMut(Progress),
) -> Result<Plan, Error> {
    Error::check_count("nodes", problem.nodes.len(), MAX_NODES)?;
    Error::check_count("flows", problem.flows.len(), MAX_FLOWS)?;
    Error::check_count("link types", problem.link_types.len(), MAX_LINK_TYPES)?;
    if problem.flows.is_empty() {
        return Err(Error::NoFlows);
    }
    let model = Model::new(problem);
    bounds::check(&model)?;
    let bound = bounds::least_cost(&model);
    let (shapes, known) = shapes::compare(&model);
    let design = search::search(&model, settings, known, bound, &mut report)?;
    Ok(Plan::of(&model, design, bound, shapes))
}

impl Plan {
    fn of(model: &Model, mut design: Design, lower_bound: f64, shapes: Vec<Figures>) -> Self {
        let (problem, worst) = (model.problem, design.worst_loads(model));
        let idle: Vec<_> = design.graph.links().filter(|&hop| worst.on_link(hop) == 0).collect();
        idle.into_iter().for_each(|hop| design.graph.remove_link(hop.link()));
        let graph = &design.graph;
        let name = |node: usize| problem.nodes[node].name.clone();
        let names = |path: &Path| path.nodes().map(name).collect();
        let hops = model.nodes().flat_map(|node| graph.exits(node));
        let links = hops.filter(|hop| hop.from() < hop.to()).map(|&hop| {
            let offer = model.offer_for(hop.from(), hop.to(), worst.on_link(hop));
            let offer = offer.expect("a link that carries load is within reach");
            let link_type = &problem.link_types[offer.link_type];
            let worst_load = model.rate_of(worst.on_link(hop));
            Link {
                a: name(hop.from()),
                b: name(hop.to()),
                capacity: Some(link_type.capacity)
                    .filter(|it| it.is_finite())
                    .unwrap_or(worst_load),
                link_type: link_type.name.clone(),
                cost: offer.price,
                load: [hop, hop.reversed()].map(|hop| model.rate_of(graph.load(hop))),
                worst_load,
            }
        });
        let routes = problem.flows.iter().zip(&design.routes).map(|(flow, route)| Route {
            from: name(flow.from),
            to: name(flow.to),
            rate: flow.rate,
            path: names(&route.path),
            backup: route.backup.as_ref().map(names),
        });
        let figures = Figures::of("plan", model, graph, &worst);
        Self {
            version: 1,
            cost: figures.cost,
            lower_bound,
            survives: problem.survive,
            comparison: [figures].into_iter().chain(shapes).collect(),
            links: links.collect(),
            routes: routes.collect(),
        }
    }
}
