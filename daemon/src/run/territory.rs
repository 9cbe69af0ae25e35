//! The machines that a job may use, and how the launcher logs in to each.

use super::Options;
use crate::cluster_file::ClusterFile;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use unisono::Driver;
use unisono_uapi::atlas::MachineId;

/// A machine that needs an agent.
pub struct Assignment {
    pub machine: MachineId,
    pub ranks: Vec<u32>,
    pub forwards: bool,
}

pub struct Territory {
    pub file: ClusterFile,
    /// The machines on which ranks may run, now or when spawned, in order.
    pub workers: Vec<MachineId>,
    /// The launcher's machine, if the file has it.
    own: Option<MachineId>,
}

impl Territory {
    /// Checks the files and flags. Also returns the machines that start, those with ranks first.
    pub fn survey(options: &Options, driver: Option<Driver>) -> Result<(Self, Vec<Assignment>)> {
        let given = options.cluster.as_deref().map(ClusterFile::read).transpose()?;
        let blocks = options.blocks(given.as_ref())?;
        let own = given.as_ref().and_then(|file| file.machine_called(&crate::node::host_name()));
        let mut file = given.unwrap_or_else(|| {
            let mut seen = BTreeSet::new();
            let names = blocks.iter().map(|(name, _)| name.clone());
            ClusterFile::of_hosts(names.filter(|name| seen.insert(name.to_lowercase())).collect())
        });
        file.atlas
            .networks
            .iter_mut()
            .for_each(|network| network.driver = driver.or(network.driver));
        let ids: HashMap<_, _> =
            file.atlas.all().map(|(id, it)| (it.name.to_lowercase(), id)).collect();
        let (flag, mut assignments) = (options.host_flag().unwrap_or_default(), Vec::new());
        for (name, ranks) in blocks {
            let machine =
                ids.get(&name.to_lowercase()).copied().or_else(|| file.machine_called(&name));
            let Some(machine) = machine else {
                anyhow::bail!("{flag} names {name:?}, which is no machine of the cluster file");
            };
            let is_in_node = file.atlas.machine(machine).node.is_some();
            ensure!(
                is_in_node,
                "{flag} names the gateway {name:?}: to run ranks, it must be in a [[node]]"
            );
            assignments.push(Assignment { machine, ranks, forwards: false });
        }
        let workers: Vec<_> = match options.host_flag() {
            Some(_) => assignments.iter().map(|it| it.machine).collect(),
            None => file.workers().into_iter().map(|(machine, _)| machine).collect(),
        };
        let territory = Self { file, workers, own };
        for machine in territory.gateways() {
            match assignments.iter_mut().find(|it| it.machine == machine) {
                Some(assignment) => assignment.forwards = true,
                None => assignments.push(Assignment { machine, ranks: Vec::new(), forwards: true }),
            }
        }
        Ok((territory, assignments))
    }

    /// The gateways on any route between two of the workers' zones.
    fn gateways(&self) -> BTreeSet<MachineId> {
        let atlas = &self.file.atlas;
        let zones: BTreeSet<_> = self.workers.iter().map(|&it| atlas.machine(it).zone).collect();
        let used = atlas
            .strands
            .iter()
            .filter(|((one, other), _)| zones.contains(one) && zones.contains(other));
        used.flat_map(|(_, strands)| strands).flatten().flatten().copied().collect()
    }

    pub fn name(&self, machine: MachineId) -> &str {
        &self.file.atlas.machine(machine).name
    }

    /// The ways to log in to `machine`, to be tried from the last: each is the hosts to pass, and then it.
    pub fn logins(&self, machine: MachineId) -> Vec<Vec<String>> {
        let detours =
            self.own.map(|own| self.file.control_routes(own, machine)).unwrap_or_default();
        let names = |route: Vec<MachineId>| {
            route.into_iter().chain([machine]).map(|it| self.file.control_name(it)).collect()
        };
        detours.into_iter().rev().chain([Vec::new()]).map(names).collect()
    }

    /// The worker for a rank on the node or machine called `name`: the one with the least `load`.
    pub fn choose(
        &self,
        name: &str,
        load: &BTreeMap<MachineId, usize>,
    ) -> Result<MachineId, String> {
        let atlas = &self.file.atlas;
        let node = atlas.nodes.iter().position(|node| node.eq_ignore_ascii_case(name));
        let is_meant = |&&machine: &&MachineId| match node {
            Some(node) => atlas.machine(machine).node == Some(node as u32),
            None => self.name(machine).eq_ignore_ascii_case(name),
        };
        let chosen = self.workers.iter().filter(is_meant).min_by_key(|machine| load.get(machine));
        chosen.copied().ok_or_else(|| {
            let some =
                Vec::from_iter(self.workers.iter().take(8).map(|&machine| self.name(machine)));
            format!(
                "there is no node or machine {name:?} in this job, whose first machines are {}",
                some.join(", ")
            )
        })
    }
}
