//! The stages of the search: what each asks of a walk, and how it sets the walk's terms.

use fastrand::Rng;

use super::network::Network;
use super::trial::{Change, Walk};
use super::{ROUNDING, Search};
use crate::model::Model;

/// How often shaping sets its terms anew.
const EPOCHS: u64 = 300;
/// The share of the load that is overload, which shaping aims for at its start and at its end.
const OVERLOAD: [f64; 2] = [0.02, 0.003];
/// The least that a link past a node's max degree counts for, in links' worth, likewise.
const DEGREE_WEIGHT: [f64; 2] = [0.3, 2.0];

impl Search<'_> {
    pub(super) fn shape(&mut self, walk: &mut Walk, temperature: f64, steps: u64) {
        for epoch in 0..EPOCHS {
            let done = epoch as f64 / EPOCHS as f64;
            let between = |[first, last]: [f64; 2]| first * (last / first).powf(done);
            // Heat pays only where there are changes enough to undo the harm that it does.
            let changes_per_link =
                steps as f64 / walk.mix.mean_steps() / walk.network.link_count as f64;
            let heat = temperature * (changes_per_link / 60.0).min(1.0);
            walk.temperature = between([1.0, 0.2]) * heat;
            let cost_before = walk.network.cost;
            walk.wander(steps * (epoch + 1) / EPOCHS, 0.2);
            // Dearer load buys more links. They come with a lag, so their drift counts against it.
            let overload = walk.network.gauges.excess as f64 / walk.network.carried;
            let drift = (cost_before.max(1e-30) / walk.network.cost.max(1e-30)).clamp(0.98, 1.02);
            let error = (overload / between(OVERLOAD)).clamp(0.5, 2.0);
            let drift = if overload > 0.0 { drift } else { 1.0 };
            walk.scale_load_price(error.powf(0.1) * drift.powi(10), 0.1);
            walk.network.reweigh_degrees(1.1, between(DEGREE_WEIGHT));
            self.consider(walk);
            self.tell(walk);
            if self.is_at_bound() {
                return;
            }
        }
    }

    pub(super) fn squeeze(&mut self, walk: &mut Walk, until: u64) {
        let model = walk.network.model;
        // Ten typical flows.
        let margin = 10 * u128::from(model.total_rate) / model.demands.len() as u128;
        let mut excess_at_first = walk.network.gauges.excess;
        walk.temperature = 0.01;
        for turn in 0u64.. {
            if walk.network.is_feasible() && walk.network.cost <= walk.ceiling {
                self.consider(walk);
                walk.ceiling = walk.network.cost * (1.0 - 2.0 * ROUNDING) - f64::MIN_POSITIVE;
                walk.economise();
                excess_at_first = walk.network.gauges.excess;
            }
            // Any plan is better than none, so the first may take longer, and cost what it will.
            let end = if self.best.is_some() { until } else { until + until / 2 };
            if walk.network.work.get() >= end || self.is_at_bound() {
                break;
            }
            walk.mend();
            // Weights that rose regardless would send flows on detours that overload ever more.
            let is_spreading = walk.network.gauges.excess > excess_at_first + margin;
            let has_fitted = walk.ceiling < f64::INFINITY;
            let (rise, fall) = match (is_spreading, has_fitted) {
                (true, _) => (1.0, 0.97),
                (false, true) => (1.2, 0.995),
                // Weights that fell would let an overload wander for ever, never worth a link.
                (false, false) => (1.2, 1.0),
            };
            let steps = walk.network.gauges.reweigh(rise, fall);
            walk.network.charge(steps);
            if walk.network.is_feasible() {
                walk.scale_load_price(0.99, 0.001);
            } else if !has_fitted && (is_spreading || walk.network.work.get() > until) {
                walk.scale_load_price(1.01, 0.001);
            }
            if turn % 4 == 0 {
                walk.network.reweigh_degrees(1.2, DEGREE_WEIGHT[1]);
                self.tell(walk);
            }
        }
    }

    pub(super) fn polish(&mut self, model: &Model, rng: Rng, steps: u64) {
        let Some(best) = &mut self.best else { return };
        // Taking up a design books each hop of a backup against each failure on its path.
        let bookings = best.design.routes.iter().filter_map(|route| {
            Some((route.path.hops().len() * route.backup.as_ref()?.hops().len()) as u64)
        });
        if bookings.sum::<u64>() > steps {
            return;
        }
        let mut walk = Walk::new(Network::resume(model, &best.design), rng);
        (best.cost, best.carried) = (walk.network.cost, walk.network.carried);
        walk.may_overload = false;
        for epoch in 1..=EPOCHS {
            walk.ceiling = walk.network.cost;
            walk.wander(steps * epoch / EPOCHS, 0.5);
            self.tell(&walk);
        }
        self.consider(&walk);
    }
}

impl Walk<'_> {
    /// The steps that `action` takes.
    fn steps_of(&mut self, action: impl FnOnce(&mut Self)) -> f64 {
        let start = self.network.work.get();
        action(self);
        (self.network.work.get() - start) as f64
    }

    /// Changes links until step `until`, and routes for `route_share` as many steps.
    fn wander(&mut self, until: u64, route_share: f64) {
        while self.network.work.get() < until {
            if self.due_to_links >= 0.0 {
                self.due_to_links -= self.steps_of(Self::change_links);
            } else {
                let both = |walk: &mut Self| {
                    [false, true].into_iter().for_each(|it| walk.change_route(it))
                };
                self.due_to_links += self.steps_of(both) / route_share;
            }
        }
    }

    /// Offers a few flows of each overload a new route, and then changes links for a shorter while.
    fn mend(&mut self) {
        let overloaded = self.network.gauges.overloaded().len();
        let share = if overloaded == 0 { 8.0 } else { 0.5 };
        for turn in 0..8 + 4 * overloaded {
            self.due_to_links += share * self.steps_of(|walk| walk.change_route(turn % 4 != 0));
            if overloaded > 0 && self.network.is_feasible() {
                return;
            }
        }
        while self.due_to_links > 0.0 {
            self.due_to_links -= self.steps_of(Self::change_links);
        }
    }

    /// The load's weight is what all of it counts for, as a share of the cost.
    fn scale_load_price(&mut self, factor: f64, least_weight: f64) {
        let network = &self.network;
        let cost = network.cost.max(1e-30);
        let weight = (self.load_price * factor * network.carried / cost).clamp(least_weight, 30.0);
        self.load_price = weight * cost / network.carried;
        self.link_value = cost / network.link_count as f64 * (0.7 * weight).max(0.25);
    }

    /// Removes or shrinks whichever of a few links is missed the least for what that saves.
    fn economise(&mut self) {
        let mut best: Option<(f64, Change)> = None;
        for _ in 0..16 {
            let Some(link) = self.spare_link() else { continue };
            let removal = Change { close: vec![link], ..Change::default() };
            for change in self.shrink(link).into_iter().chain([removal]) {
                let cost = self.network.cost;
                let rise = self.apply(&change, f64::INFINITY);
                let saving = cost - self.network.cost;
                self.network.take_back();
                if let Some(loss) = rise.filter(|_| saving > 0.0).map(|rise| rise / saving)
                    && best.as_ref().is_none_or(|best| loss < best.0)
                {
                    best = Some((loss, change));
                }
            }
        }
        match best.and_then(|(_, change)| self.apply(&change, f64::INFINITY)) {
            Some(_) => self.network.keep(),
            None => self.network.take_back(),
        }
    }
}
