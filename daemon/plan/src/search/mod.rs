//! The search for a cheap topology, in three stages.
//!
//! *Shaping* anneals the links, and keeps as many as leave the network slightly overloaded.
//! *Squeezing* mends the overloads, takes a link away, and mends again for as long as that works.
//! *Polishing* shortens the routes of the best design at no more cost.
//! Time is counted in steps, so a seed always gives the same design.

mod complaint;
mod edits;
mod gauges;
mod ledger;
mod mix;
mod moves;
mod network;
mod routing;
mod shortcuts;
mod stages;
mod start;
mod trial;

use fastrand::Rng;

use crate::design::Design;
use crate::model::Model;
use crate::{Error, Progress, Settings};
use network::Network;
use trial::Walk;

/// Steps for each unit of a problem's size, which is the geometric mean of its nodes and flows.
const STEPS_PER_SIZE: f64 = 220_000.0;
/// Past this size steps grow more slowly: each takes longer, as the network outgrows the cache, and
/// more of them gain next to nothing.
const LARGE_SIZE: f64 = 1024.0;
/// Costs that differ by less than this share are the same.
const ROUNDING: f64 = 1e-9;

/// A design that fits.
pub struct Found {
    pub design: Design,
    pub cost: f64,
    /// Rate times hops, which decides between designs of one cost.
    pub carried: f64,
}

struct Search<'a> {
    best: Option<Found>,
    /// No design costs less.
    bound: f64,
    /// Steps taken by walks that have ended, and those allowed in all.
    spent: u64,
    budget: u64,
    /// What was wrong with the last design that did not fit.
    complaint: String,
    report: &'a mut dyn FnMut(Progress),
}

/// The cheapest design that the search comes upon, which is no worse than `known`.
pub fn search(
    model: &Model,
    settings: &Settings,
    known: Option<Found>,
    bound: f64,
    report: &mut dyn FnMut(Progress),
) -> Result<Design, Error> {
    let size = ((model.nodes().len() * model.demands.len()) as f64).sqrt();
    let paid_size = size.max(25.0) / (size / LARGE_SIZE).max(1.0).cbrt();
    let budget = (STEPS_PER_SIZE * settings.effort * paid_size) as u64;
    let mut search =
        Search { best: known, bound, spent: 0, budget, complaint: String::new(), report };
    let mut rng = Rng::with_seed(settings.seed);
    let polishing = budget / 20;
    // Designs with hubs and designs without lie too far apart for one walk to see both.
    if !search.is_at_bound()
        && let Some(network) = Network::around_hubs(model)
    {
        search.walk(Walk::new(network, rng.fork()), 0.1, budget / 7);
    }
    // A small problem is better served by several short walks than by a long one.
    let walks = (100.0 * settings.effort.sqrt() / size).clamp(1.0, 12.0) as u64;
    let steps = (budget - polishing).saturating_sub(search.spent) / walks;
    for _ in 0..walks {
        if !search.is_at_bound() {
            let network = Network::around_a_ring(model, &mut rng);
            search.walk(Walk::new(network, rng.fork()), 0.5, steps);
        }
    }
    search.polish(model, rng, polishing);
    search.best.map(|best| best.design).ok_or(Error::NotFound(search.complaint))
}

impl Search<'_> {
    fn walk(&mut self, mut walk: Walk, temperature: f64, steps: u64) {
        self.shape(&mut walk, temperature, steps / 10 * 7);
        self.squeeze(&mut walk, steps);
        self.spent += walk.network.work.get();
        if self.best.is_none() {
            self.complaint = walk.network.complaint();
        }
    }

    fn is_at_bound(&self) -> bool {
        self.best.as_ref().is_some_and(|best| best.cost <= self.bound * (1.0 + ROUNDING))
    }

    fn tell(&mut self, walk: &Walk) {
        let done = ((self.spent + walk.network.work.get()) as f64 / self.budget as f64).min(1.0);
        (self.report)(Progress { done, best: self.best.as_ref().map(|best| best.cost) });
    }

    /// Keeps the walk's design if it fits and is the best yet.
    fn consider(&mut self, walk: &Walk) {
        let Network { cost, carried, .. } = walk.network;
        let is_better = |best: &Found| {
            cost < best.cost * (1.0 - ROUNDING)
                || cost <= best.cost * (1.0 + ROUNDING) && carried < best.carried
        };
        if walk.network.is_feasible() && self.best.as_ref().is_none_or(is_better) {
            self.best = Some(Found { design: walk.network.design(), cost, carried });
        }
    }
}
