//! Which daemons are in the cluster, by the SWIM protocol, and the links to them.

use super::Cluster;
use super::link::{Errand, Link};
use crate::daemon::names::Registry;
use crate::daemon::wall_clock_ms;
use crate::node::{lock, log};
use foca::{AccumulatingRuntime, Foca, NoCustomBroadcast, OwnedNotification, PostcardCodec};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;
use unisono_uapi::cluster::{NameNews, NodeId};

/// The size of cluster that SWIM's timing is set for. A silent node is down after about 10 s.
const EXPECTED_NODES: NonZero<u32> = NonZero::new(100).unwrap();
/// A node that is down is still called on, in case it was only cut off.
const DOWN_CALL_INTERVAL: Duration = Duration::from_secs(5);
const DOWN_KEPT: Duration = Duration::from_secs(3600);
/// How long a link to a node that is no member outlasts its last use.
const LINK_KEPT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Id(NodeId);

impl foca::Identity for Id {
    type Addr = SocketAddr;

    fn renew(&self) -> Option<Self> {
        let generation = wall_clock_ms().max(self.0.generation.saturating_add(1));
        Some(Self(NodeId { generation, ..self.0.clone() }))
    }

    fn addr(&self) -> SocketAddr {
        self.0.address
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.0.generation > other.0.generation
    }
}

type Swim = Foca<Id, PostcardCodec, SmallRng, NoCustomBroadcast>;

struct Contact {
    link: Link,
    used_at: Instant,
    /// Dropping it ends the connection that the node has dialled.
    hang_up: Option<oneshot::Sender<()>>,
}

pub struct Members {
    swim: Swim,
    contacts: HashMap<SocketAddr, Contact>,
    pub seeds: HashSet<SocketAddr>,
}

/// Where a gateway listens beside the address that it is known by.
pub fn other_addresses(node: &NodeId) -> impl Iterator<Item = SocketAddr> {
    let ips = node.gateway.iter().flat_map(|card| &card.addresses).map(|it| it.ip);
    ips.map(|ip| (ip, node.address.port()).into()).filter(|it| *it != node.address)
}

async fn ring(cluster: Arc<Cluster>, delay: Duration, timer: foca::Timer<Id>) {
    tokio::time::sleep(delay).await;
    lock(&cluster.members).drive(&cluster, |swim, asked| swim.handle_timer(timer, asked));
}

impl Members {
    pub fn new(own: NodeId) -> Self {
        let mut config = foca::Config::new_lan(EXPECTED_NODES);
        config.remove_down_after = Some(DOWN_KEPT);
        // Packets travel over a stream, so a newcomer can be told of many members at once.
        config.max_packet_size = NonZero::new(32 << 10).expect("it is not 0");
        if let Some(calls) = &mut config.periodic_announce_to_down_members {
            calls.frequency = DOWN_CALL_INTERVAL;
        }
        let rng = SmallRng::seed_from_u64(fastrand::u64(..));
        let swim = Foca::new(Id(own), config, rng, PostcardCodec);
        Self { swim, contacts: HashMap::new(), seeds: HashSet::new() }
    }

    pub fn identity(&self) -> &NodeId {
        &self.swim.identity().0
    }

    /// Every other node that is known, and whether it is up.
    pub fn all(&self) -> Vec<(NodeId, bool)> {
        let others = self.swim.iter_membership_state();
        let others = others.filter(|member| member.id().0.address != self.identity().address);
        others.map(|member| (member.id().0.clone(), member.state() != foca::State::Down)).collect()
    }

    fn contact(&mut self, cluster: &Arc<Cluster>, address: SocketAddr) -> &mut Contact {
        let used_at = Instant::now();
        let open =
            || Contact { link: Link::open(cluster.clone(), address), used_at, hang_up: None };
        let contact = self.contacts.entry(address).or_insert_with(open);
        contact.used_at = used_at;
        contact
    }

    pub fn send(&mut self, cluster: &Arc<Cluster>, to: SocketAddr, errand: Errand) {
        if to != cluster.address {
            self.contact(cluster, to).link.send(errand);
        }
    }

    /// Gives SWIM an event, and does what it asks for.
    fn drive(
        &mut self,
        cluster: &Arc<Cluster>,
        event: impl FnOnce(&mut Swim, &mut AccumulatingRuntime<Id>) -> Result<(), foca::Error>,
    ) {
        let mut asked = AccumulatingRuntime::new();
        // Its errors are packets that are stale or meant for an earlier generation.
        let _ = event(&mut self.swim, &mut asked);
        while let Some((Id(to), packet)) = asked.to_send() {
            self.send(cluster, to.address, Errand::Swim(packet.into()));
        }
        while let Some((delay, timer)) = asked.to_schedule() {
            tokio::spawn(ring(cluster.clone(), delay, timer));
        }
        while let Some(notification) = asked.to_notify() {
            match notification {
                OwnedNotification::MemberUp(Id(node)) => {
                    log(format_args!("node {} at {} is up", node.name, node.address));
                    self.contact(cluster, node.address);
                    self.note_gateway(cluster, node);
                }
                OwnedNotification::MemberDown(Id(node)) => {
                    log(format_args!("node {} at {} is down", node.name, node.address));
                }
                _ => {}
            }
        }
    }

    /// Keeps a gateway's card for good, as it comes back on the same port.
    fn note_gateway(&mut self, cluster: &Cluster, node: NodeId) {
        // It may have been a seed under another address, and two links would oust each other.
        other_addresses(&node).for_each(|address| drop(self.contacts.remove(&address)));
        let machine = cluster.site.as_ref().and_then(|site| site.file.machine_called(&node.name));
        if let Some((machine, card)) = machine.zip(node.gateway) {
            let learn = |it: &mut Registry| it.gateways.insert(machine, card.clone()) != Some(card);
            cluster.registry.send_if_modified(learn);
        }
    }

    pub fn on_packet(&mut self, cluster: &Arc<Cluster>, packet: &[u8]) {
        self.drive(cluster, |swim, asked| swim.handle_data(packet, asked));
    }

    /// A daemon has called and proven itself. That is quicker word of it than gossip, and all that
    /// a restarted seed has to go by.
    pub fn on_call(
        &mut self,
        cluster: &Arc<Cluster>,
        caller: NodeId,
        hang_up: oneshot::Sender<()>,
    ) {
        self.contact(cluster, caller.address).hang_up = Some(hang_up);
        self.note_gateway(cluster, caller.clone());
        let alive = std::iter::once(foca::Member::alive(Id(caller)));
        self.drive(cluster, |swim, asked| swim.apply_many(alive, true, asked));
    }

    /// Calls on the seeds that are no members, and lets go of nodes that are gone.
    pub fn tend(&mut self, cluster: &Arc<Cluster>) {
        let up: HashSet<_> = self.swim.iter_members().map(|member| member.id().0.address).collect();
        let aliases = self.swim.iter_members().flat_map(|member| other_addresses(&member.id().0));
        for address in &(&self.seeds - &up) - &aliases.collect() {
            let seed = Id(NodeId { address, generation: 0, name: String::new(), gateway: None });
            self.drive(cluster, |swim, asked| swim.announce(seed, asked));
        }
        self.contacts.retain(|&address, contact| {
            if up.contains(&address) {
                return true;
            }
            // A daemon's death is not its ranks' death: they keep their seats while the host answers.
            let has_seats = cluster.registry.borrow().has_seats_on(address);
            let is_kept = match has_seats {
                true => !contact.link.is_host_silent(),
                false => contact.used_at.elapsed() < LINK_KEPT,
            };
            if !is_kept {
                cluster
                    .registry
                    .send_modify(|registry| registry.learn(address, Default::default()));
                cluster.registry.borrow().library.learn(address, NameNews::Tenants(Vec::new()));
            }
            is_kept
        });
    }
}
