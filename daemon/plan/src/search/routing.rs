//! Which way a flow goes: the shortest path with room, or else the one that overloads the least.

use unisono_routes::{Hop, Node, Path, Route, Router};

use super::gauges::Resource;
use super::ledger::Failure;
use super::network::Network;

/// The toll of one hop, beside which crowding only breaks ties.
const HOP_TOLL: f64 = 1024.0;

/// The tolls that one flow meets, on its path or on its backup.
struct Tolls<'a> {
    network: &'a Network<'a>,
    end: Node,
    rate: u64,
    /// For a backup, the failures that bring it into use.
    failures: Option<Vec<Failure>>,
}

impl Tolls<'_> {
    /// How much the flow adds to the worst load on `resource`, if that overloads it.
    #[inline]
    fn overloads(&self, resource: Resource) -> Option<i64> {
        let room = self.network.gauges.get(resource).room;
        if self.rate as i64 <= room {
            return None;
        }
        let (Some(ledger), Some(failures)) = (&self.network.ledger, &self.failures) else {
            return Some(self.rate as i64);
        };
        self.network.charge(failures.len());
        Some(ledger.growth(resource, failures, self.rate)).filter(|&growth| growth > room.max(0))
    }

    #[inline]
    fn relay(&self, hop: Hop) -> Option<Resource> {
        (self.network.limits_forwarding && hop.to() != self.end).then_some(hop.to())
    }

    #[inline]
    fn if_room(&self, hop: Hop) -> Option<u64> {
        self.network.charge(1);
        let resource = self.network.resource(hop);
        let gauge = self.network.gauges.get(resource);
        let is_barred = gauge.is_closed
            || self.overloads(resource).is_some()
            || self.relay(hop).is_some_and(|node| self.overloads(node).is_some());
        (!is_barred).then_some(gauge.crowding.into())
    }

    #[inline]
    fn at_any_load(&self, hop: Hop) -> Option<u64> {
        self.network.charge(2);
        let (resource, gauges) = (self.network.resource(hop), &self.network.gauges);
        let gauge = gauges.get(resource);
        let fine = |resource| {
            self.overloads(resource).map_or(0, |load| {
                let hops = gauges.strain_of_adding(resource, load) / self.rate as i64 as f64;
                (hops * HOP_TOLL).min(1e14) as i64 as u64
            })
        };
        let plain = HOP_TOLL as u64 + u64::from(gauge.crowding);
        (!gauge.is_closed).then(|| plain + fine(resource) + self.relay(hop).map_or(0, fine))
    }
}

/// A route for `flow`, which has been lifted from the route `before`.
pub fn find(router: &mut Router, network: &Network, flow: usize, before: &Route) -> Option<Route> {
    let (graph, demand) = (&network.graph, network.model.demands[flow]);
    let (from, to) = (demand.from, demand.to);
    // A longer way uses up more room, so overloading something may be the lesser evil.
    let is_near = |path: &Path, before: &Path| path.hops().len() <= before.hops().len();
    let mut tolls = Tolls { network, end: to, rate: demand.rate, failures: None };
    network.charge(12);
    let path = router
        .path_by(graph, from, to, |hop| tolls.if_room(hop))
        .filter(|path| is_near(path, &before.path))
        .or_else(|| router.cheapest_by(graph, from, to, |hop| tolls.at_any_load(hop)))?;
    if !network.model.problem.survive {
        return Some(Route { path, backup: None });
    }
    tolls.failures = Some(network.failures(&path));
    network.charge(24);
    let backup = router
        .backup_by(graph, &path, |hop| tolls.if_room(hop))
        .filter(|backup| before.backup.as_ref().is_some_and(|before| is_near(backup, before)))
        .or_else(|| router.cheapest_backup_by(graph, &path, |hop| tolls.at_any_load(hop)));
    if backup.is_some() {
        return Some(Route { path, backup });
    }
    tolls.failures = None;
    let pair = router.path_with_backup_by(graph, from, to, |hop| tolls.at_any_load(hop));
    pair.filter(|route| route.backup.is_some())
}
