//! A daemon's place in its cluster file: whom it calls first, and its work as a gateway.

use crate::cluster_file::ClusterFile;
use crate::daemon::config::{ClusterConfig, Seed};
use crate::daemon::key::ClusterKey;
use crate::daemon::names;
use crate::forwarder::{Forwarder, Terms};
use crate::node::log;
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use unisono_drivers::net::Netlink;
use unisono_drivers::seal::gateway_pass;
use unisono_drivers::xdp;
use unisono_uapi::atlas::{Chart, GatewayCards, MachineId};

/// The most gateways, and the most other machines, that a daemon calls at its start.
const MOST_SEEDS: [usize; 2] = [16, 3];

pub struct Site {
    pub file: ClusterFile,
    pub own: MachineId,
    pub forwarder: Option<Arc<Forwarder>>,
}

impl Site {
    /// The place of the node called `name` in the file at `path`.
    pub fn read(path: &Path, name: &str) -> Result<Self> {
        let file = ClusterFile::read(path)?;
        let stranger =
            || format!("{} has no machine {name:?}: set this node's name", path.display());
        Ok(Self { own: file.machine_called(name).with_context(stranger)?, file, forwarder: None })
    }

    /// Machines that this one reaches directly, of which gateways lead to all the rest.
    pub fn seeds(&self) -> Vec<Seed> {
        let is_near = |&machine: &MachineId| {
            machine != self.own && self.file.control_routes(self.own, machine).is_empty()
        };
        let near = self.file.atlas.all().map(|(machine, _)| machine).filter(is_near);
        let (gateways, others): (Vec<_>, Vec<_>) =
            near.partition(|&it| self.file.atlas.machine(it).is_gateway);
        let chosen = [gateways, others]
            .into_iter()
            .zip(MOST_SEEDS)
            .flat_map(|(all, most)| all.into_iter().take(most));
        chosen.map(|machine| Seed { host: self.file.control_name(machine), port: None }).collect()
    }

    /// This machine's address in its control network, if it has one.
    pub fn control_address(&self) -> Result<Option<IpAddr>> {
        let Some(network) = self.file.control_network_of(self.own) else { return Ok(None) };
        let interface = Netlink::open()?.interface(&network.interface);
        let interface =
            interface.with_context(|| format!("the control interface {}", network.interface))?;
        Ok(interface.first_ip(true).or(interface.first_ip(false)))
    }

    pub fn chart(&self, gateways: GatewayCards) -> Chart {
        Chart { atlas: self.file.atlas.clone(), own: self.own, gateways }
    }

    /// Starts to forward, if this machine is a gateway.
    pub fn open_gateway(
        &mut self,
        config: &ClusterConfig,
        key: &ClusterKey,
        xdp: impl Fn(&str) -> xdp::Options + Send + 'static,
    ) -> Result<()> {
        if self.file.atlas.machine(self.own).is_gateway {
            let terms = Terms {
                // Ranks that have met through it find it again after a restart.
                ports: Some(config.gateway_port.get()..=config.gateway_port.get()),
                spin: unisono::Settings::default().spin,
                xdp: Box::new(xdp),
                notify: Box::new(|text| log(format_args!("gateway: {text}"))),
            };
            let started = Forwarder::start(
                self.file.atlas.clone().into(),
                self.own,
                key.gateway_pass(),
                terms,
            );
            self.forwarder = Some(started?.into());
        }
        Ok(())
    }
}

/// Keeps a gateway told of the other gateways, and of the ranks of all named jobs.
pub async fn brief(forwarder: Arc<Forwarder>, registry: names::Shared, key: ClusterKey) {
    let (mut changes, mut gateways, mut ranks) =
        (registry.subscribe(), GatewayCards::new(), HashMap::new());
    loop {
        {
            let registry = changes.borrow_and_update();
            for (&machine, card) in &registry.gateways {
                if gateways.insert(machine, card.clone()).as_ref() != Some(card) {
                    forwarder.meet_gateway(machine, card);
                }
            }
            let holders = registry.latest_holders();
            let gone = ranks.extract_if(|place, _| !holders.contains_key(place));
            gone.for_each(|((job, rank), _)| forwarder.forget(job, rank));
            for (place, (name, ticket, card)) in holders {
                if ranks.insert(place, ticket) != Some(ticket) {
                    let pass = gateway_pass(&key.job_key(name, ticket.size));
                    forwarder.meet(ticket.job, pass, ticket.rank, card);
                }
            }
        }
        changes.changed().await.expect("`registry` is its sender");
    }
}
