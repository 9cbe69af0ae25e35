//! The topology planner: from the traffic between nodes to a cheap network that carries it, or to
//! a placement of ranks on the hosts of a cluster.

mod bounds;
mod design;
mod error;
mod input;
mod layouts;
mod model;
mod place;
mod plan;
mod problem;
mod report;
mod search;
mod shapes;

pub use error::Error;
pub use input::positive;
pub use place::{Exposure, Hosts, MAX_RANKS, Placement, place};
pub use plan::{Link, Plan, Route, plan};
pub use problem::{
    Distances, Flow, LinkType, MAX_FLOWS, MAX_LINK_TYPES, MAX_NODES, Node, Problem, Traffic,
};
pub use report::short;
pub use shapes::Figures;

/// How a search runs. The same settings and input always give the same result.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Where its random choices start.
    pub seed: u64,
    /// How many steps it takes, as a multiple of the usual.
    pub effort: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { seed: 1, effort: 1.0 }
    }
}

/// How far a search has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The share of its steps that it has taken. It may end early.
    pub done: f64,
    /// The least cost so far, once something fits.
    pub best: Option<f64>,
}
