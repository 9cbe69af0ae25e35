//! Where each rank is: its machine, logical node and network, and the gateways on the way there.

use crate::protocol::Engine;
use crate::segment::{Segment, Segments};
use crate::{Driver, Endpoint, Error, Gone, Group, Result};
use foldhash::HashMap;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::net::Detour;
use unisono_drivers::seal::Party;
use unisono_uapi::Rank;
use unisono_uapi::atlas::{Atlas, Chart, GatewayCards, MachineId};
use unisono_uapi::control::Card;

/// The label of a node's group among those made from the group of all ranks.
const NODE_GROUP: u64 = u64::from_le_bytes(*b"the node");

/// Where a rank is.
///
/// Without a cluster file each host is a node, and all are in one network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// Its machine's name.
    pub machine: String,
    /// Its logical node. Nodes are numbered from 0 across all networks.
    pub node: u32,
    /// That node's name.
    pub node_name: String,
    /// Its machine's first network, numbered from 0 in the order of the cluster file.
    pub network: u32,
    /// That network's name.
    pub network_name: String,
}

#[derive(Debug, Default)]
pub struct Geography {
    chart: Option<Chart>,
    /// Each rank that has come, with the machine of its latest holder.
    machines: HashMap<Rank, MachineId>,
}

/// The chart of a job whose launcher has only numbered its hosts.
pub fn chart_of_hosts(host_of: &[u32], own: u32) -> Chart {
    let hosts = 0..=host_of.iter().copied().fold(own, u32::max);
    let atlas = Atlas::of_hosts(hosts.map(|number| format!("host{number}")));
    Chart { atlas, own: MachineId(own), gateways: GatewayCards::new() }
}

impl Geography {
    pub fn new(rank: Rank, chart: Option<Chart>) -> Result<Self> {
        if chart.as_ref().is_some_and(|chart| !chart.is_sound()) {
            return Err(Error::Join("the chart of the cluster makes no sense".into()));
        }
        Ok(Self { machines: chart.iter().map(|chart| (rank, chart.own)).collect(), chart })
    }

    pub fn own(&self) -> Option<MachineId> {
        self.chart.as_ref().map(|chart| chart.own)
    }

    pub fn has_gateways(&self) -> bool {
        self.chart.as_ref().is_some_and(|chart| !chart.atlas.strands.is_empty())
    }

    /// The interfaces that no message may take.
    pub fn control_interfaces(&self) -> &[String] {
        self.chart.as_ref().map_or(&[], |chart| &chart.atlas.control_interfaces)
    }

    /// The driver and the interfaces that this machine's networks name.
    pub fn wishes(&self) -> (Option<Driver>, Option<Vec<String>>) {
        let wishes =
            |Chart { atlas, own, .. }: &Chart| (atlas.driver_of(*own), atlas.interfaces_of(*own));
        self.chart.as_ref().map(wishes).unwrap_or_default()
    }

    pub fn hear_of_gateways(&mut self, gateways: GatewayCards) {
        if let Some(chart) = &mut self.chart {
            chart.gateways = gateways;
        }
    }

    /// Has `lanes` take on a rank, directly or through gateways, or says why it is out of reach.
    pub fn meet(
        &mut self,
        lanes: &mut Lanes,
        rank: Rank,
        card: &Card,
        is_near: bool,
    ) -> Result<(), String> {
        lanes.make_room_for(rank);
        let Some(Chart { atlas, own, gateways }) = &self.chart else {
            return lanes.meet(rank, card, is_near);
        };
        let theirs = card.machine.filter(|&it| atlas.has(it));
        let theirs = theirs.ok_or("its machine has another cluster file than this one, or none")?;
        self.machines.insert(rank, theirs);
        let net = card.net.as_ref().filter(|_| !is_near);
        match net.and_then(|net| Some((net, Detour::all(atlas, gateways, (*own, theirs), net)?))) {
            Some((net, detours)) => {
                let party = Party { rank, incarnation: card.incarnation };
                lanes.meet_by_network(rank, |lane| lane.meet_beyond(party, net, &detours?))
            }
            None => lanes.meet(rank, card, is_near),
        }
    }

    /// Starts on a process that has come to a running job. One that is out of reach is gone at once.
    pub fn receive(&mut self, engine: &mut Engine<Lanes>, rank: Rank, card: &Card, is_near: bool) {
        let met = self.meet(&mut engine.transport, rank, card, is_near);
        engine.peer_came(rank, card.max_unmatched);
        if let Err(why) = met {
            engine.peer_left(rank, Gone::Broken(why.into()));
        }
    }

    /// For each of `cards`, a number that it shares with those in the same networks. Empty if no
    /// gateway lies between any two.
    pub fn zones_of(&self, cards: &[Card]) -> Vec<u32> {
        let Some(Chart { atlas, .. }) = &self.chart else { return Vec::new() };
        let machines = cards.iter().map(|card| card.machine.filter(|&it| atlas.has(it)));
        let zones: Vec<_> = machines.map(|it| it.map_or(0, |it| atlas.machine(it).zone)).collect();
        let present: foldhash::HashSet<_> = zones.iter().collect();
        let is_used = |(one, other): &(u32, u32)| present.contains(one) && present.contains(other);
        if atlas.strands.keys().any(is_used) { zones } else { Vec::new() }
    }

    fn locate(&self, rank: Rank) -> Option<Location> {
        let atlas = &self.chart.as_ref()?.atlas;
        let machine = atlas.machine(*self.machines.get(&rank)?);
        let (node, network) = (machine.node?, machine.networks[0]);
        Some(Location {
            machine: machine.name.clone(),
            node,
            node_name: atlas.nodes[node as usize].clone(),
            network,
            network_name: atlas.networks[network as usize].name.clone(),
        })
    }
}

impl Endpoint {
    /// Where `rank` is.
    ///
    /// A [named job](crate::NamedJob) knows that only from its daemon's cluster file, and once the
    /// rank has come.
    pub fn location(&self, rank: impl Into<Rank>) -> Result<Location> {
        let (rank, mut visit) = (rank.into(), self.visit());
        visit.core.check_rank(rank)?;
        let geography = &visit.control().geography;
        geography.locate(rank).ok_or_else(|| {
            Error::BadCall(match geography.chart {
                Some(_) => format!("rank {rank} has yet to come, so where it is is not known"),
                None => "the daemon has no cluster file, so this job knows of no nodes".into(),
            })
        })
    }

    /// Joins the other ranks of this rank's logical node, with a shared segment of `len` zeroed
    /// bytes that the first of them holds. They all call it. A spawned rank is alone in its own.
    pub fn node(&self, len: usize) -> Result<Node<'_>> {
        let (world, node) = (self.world(), self.location(self.rank())?.node);
        let mut members = Vec::new();
        for (member, &rank) in (0..).map(Rank).zip(world.members()) {
            members.extend((self.location(rank)?.node == node).then_some(member));
        }
        let group = world.subset(NODE_GROUP, &members)?;
        Ok(Node { segments: group.segments(if group.rank() == Rank(0) { len } else { 0 })?, group })
    }
}

/// The ranks of a logical node. Dropping the first one's ends the segment, so meet at a barrier before.
#[derive(Debug)]
pub struct Node<'e> {
    segments: Segments<'e>,
    group: Group<'e>,
}

impl<'e> Node<'e> {
    /// The node's ranks, in the job's order.
    pub fn group(&self) -> &Group<'e> {
        &self.group
    }

    /// The node's segment.
    pub fn segment(&self) -> &Segment<'e> {
        &self.segments[0]
    }
}
