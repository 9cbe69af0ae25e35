//! What ranks and gateways know of a cluster file: its machines, networks and routes.

use crate::net::{Driver, NetCard};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A machine's place in [`Atlas::machines`].
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct MachineId(pub u32);

/// Machines that reach each other directly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    /// Its name.
    pub name: String,
    /// The one driver to use in it, if any.
    pub driver: Option<Driver>,
    /// The interface by which each of its machines is in it, if that is given.
    pub interface: Option<String>,
}

/// A machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// Its name.
    pub name: String,
    /// The networks that carry its messages, by their places in [`Atlas::networks`]. At least one.
    pub networks: Vec<u32>,
    /// A number that it shares with the machines that are in the same networks.
    pub zone: u32,
    /// Its logical node. A machine that only forwards has none.
    pub node: Option<u32>,
    /// Whether it forwards.
    pub is_gateway: bool,
}

/// The gateways from one zone to another, in order.
pub type Route = Vec<MachineId>;

/// The shortest route with room, and a backup that shares no gateway with it, if there is one.
pub type Strand = Vec<Route>;

/// A cluster file, with its routes worked out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Atlas {
    /// The networks that carry messages.
    pub networks: Vec<Network>,
    /// The machines.
    pub machines: Vec<Machine>,
    /// The logical nodes' names.
    pub nodes: Vec<String>,
    /// The interfaces that are kept for control traffic.
    pub control_interfaces: Vec<String>,
    /// For two zones that share no network, the lesser first, the strands that their pairs of
    /// machines take in turn.
    pub strands: BTreeMap<(u32, u32), Vec<Strand>>,
}

/// How to reach each gateway that is up.
pub type GatewayCards = BTreeMap<MachineId, NetCard>;

/// An atlas, as one machine holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chart {
    /// The cluster.
    pub atlas: Atlas,
    /// The machine.
    pub own: MachineId,
    /// The gateways that are up.
    pub gateways: GatewayCards,
}

impl Chart {
    /// Whether its atlas [is sound](Atlas::is_sound), and has its machine.
    pub fn is_sound(&self) -> bool {
        self.atlas.is_sound() && self.atlas.has(self.own)
    }
}

impl Atlas {
    /// Machines in one network, each a node of its own.
    pub fn of_hosts(names: impl IntoIterator<Item = String>) -> Self {
        let nodes = Vec::from_iter(names);
        let machine = |(node, name): (u32, &String)| Machine {
            name: name.clone(),
            networks: vec![0],
            zone: 0,
            node: Some(node),
            is_gateway: false,
        };
        let networks = vec![Network { name: "default".into(), driver: None, interface: None }];
        Self {
            networks,
            machines: (0..).zip(&nodes).map(machine).collect(),
            nodes,
            ..Self::default()
        }
    }

    /// Whether every number in it names something. No other method may be called unless it does.
    pub fn is_sound(&self) -> bool {
        let is_network = |&network: &u32| (network as usize) < self.networks.len();
        let is_route = |route: &Route| !route.is_empty() && route.iter().all(|&it| self.has(it));
        self.machines.iter().all(|it| !it.networks.is_empty() && it.networks.iter().all(is_network))
            && self
                .machines
                .iter()
                .flat_map(|it| it.node)
                .all(|it| (it as usize) < self.nodes.len())
            && self.strands.values().all(|strands| !strands.is_empty())
            && self.strands.values().flatten().flatten().all(is_route)
    }

    /// Whether there is such a machine. The other methods take only those.
    pub fn has(&self, machine: MachineId) -> bool {
        (machine.0 as usize) < self.machines.len()
    }

    /// A machine.
    #[inline]
    pub fn machine(&self, machine: MachineId) -> &Machine {
        &self.machines[machine.0 as usize]
    }

    /// Every machine.
    pub fn all(&self) -> impl Iterator<Item = (MachineId, &Machine)> {
        (0..).map(MachineId).zip(&self.machines)
    }

    /// The machine called `name`, in any letter case.
    pub fn find(&self, name: &str) -> Option<MachineId> {
        self.all().find(|(_, it)| it.name.eq_ignore_ascii_case(name)).map(|(id, _)| id)
    }

    /// The networks that carry a machine's messages.
    pub fn networks_of(&self, machine: MachineId) -> impl Iterator<Item = &Network> + Clone {
        self.machine(machine).networks.iter().map(|&network| &self.networks[network as usize])
    }

    /// The first network that both machines are in.
    pub fn network_between(&self, one: MachineId, other: MachineId) -> Option<&Network> {
        let theirs = &self.machine(other).networks;
        let shared = self.machine(one).networks.iter().find(|it| theirs.contains(it));
        shared.map(|&network| &self.networks[network as usize])
    }

    /// The driver of a machine's ranks: the one that all its networks name.
    pub fn driver_of(&self, machine: MachineId) -> Option<Driver> {
        let drivers = self.networks_of(machine).map(|network| network.driver);
        drivers.reduce(|one, other| one.filter(|_| one == other)).flatten()
    }

    /// The interfaces of a machine's networks, if they all name one.
    pub fn interfaces_of(&self, machine: MachineId) -> Option<Vec<String>> {
        self.networks_of(machine).map(|network| network.interface.clone()).collect()
    }

    /// The strand between two machines, and whether it is written from `to` to `from`.
    #[inline]
    fn strand(&self, from: MachineId, to: MachineId) -> Option<(&Strand, bool)> {
        let (ours, theirs) = (self.machine(from).zone, self.machine(to).zone);
        let strands = self.strands.get(&(ours.min(theirs), ours.max(theirs)))?;
        Some((&strands[(from.0 as usize + to.0 as usize) % strands.len()], theirs < ours))
    }

    /// The routes between two machines, the preferred one first. None if they share a network.
    /// The way back takes the same gateways.
    pub fn routes(&self, from: MachineId, to: MachineId) -> Vec<Route> {
        let Some((strand, is_reversed)) = self.strand(from, to) else { return Vec::new() };
        let mut routes = strand.clone();
        routes.iter_mut().filter(|_| is_reversed).for_each(|route| route.reverse());
        routes
    }

    /// Where `gateway` passes on what goes between two machines: to a gateway, or `to` itself.
    /// As the routes of a strand share no gateway, a packet need not say which it is on.
    #[inline]
    pub fn next_after(
        &self,
        gateway: MachineId,
        from: MachineId,
        to: MachineId,
    ) -> Option<MachineId> {
        let (strand, is_reversed) = self.strand(from, to)?;
        strand.iter().find_map(|route| {
            let at = route.iter().position(|&it| it == gateway)?;
            let next = if is_reversed { at.wrapping_sub(1) } else { at + 1 };
            Some(route.get(next).copied().unwrap_or(to))
        })
    }
}
