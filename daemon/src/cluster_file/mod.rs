//! The cluster file: a site's networks, logical nodes and gateways.

mod draft;
mod fields;
mod routes;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use std::collections::HashSet;
use std::path::Path;
use unisono_uapi::atlas::{Atlas, MachineId};

/// A network that carries logins and the daemons' talk, and no message.
#[derive(Debug)]
pub struct ControlNetwork {
    pub interface: String,
    /// Makes a machine's name its name in this network.
    suffix: String,
    machines: HashSet<MachineId>,
}

#[derive(Debug, Default)]
pub struct ClusterFile {
    pub atlas: Atlas,
    /// For each machine, the ranks that it takes, if that is given.
    slots: Vec<Option<u32>>,
    control: Vec<ControlNetwork>,
}

impl ClusterFile {
    pub fn read(path: &Path) -> Result<Self> {
        let parsed = crate::text_file::read(path).and_then(|text| Self::parse(&text));
        parsed.with_context(|| path.display().to_string())
    }

    /// What stands for a file where there is none: one network of `names`.
    pub fn of_hosts(names: Vec<String>) -> Self {
        Self { slots: vec![None; names.len()], atlas: Atlas::of_hosts(names), control: Vec::new() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        draft::parse(text)
    }

    /// The machines that take ranks, node by node, each with its slots if they are given.
    pub fn workers(&self) -> Vec<(MachineId, Option<u32>)> {
        let mut workers: Vec<_> =
            self.atlas.all().filter_map(|(id, it)| Some((it.node?, id))).collect();
        workers.sort_unstable();
        workers.into_iter().map(|(_, id)| (id, self.slots[id.0 as usize])).collect()
    }

    /// The gateways on the preferred route between two machines.
    pub fn gateways_between(&self, from: MachineId, to: MachineId) -> usize {
        self.atlas.routes(from, to).first().map_or(0, Vec::len)
    }

    pub fn control_network_of(&self, machine: MachineId) -> Option<&ControlNetwork> {
        self.control.iter().find(|network| network.machines.contains(&machine))
    }

    /// The name under which control traffic reaches `machine`.
    pub fn control_name(&self, machine: MachineId) -> String {
        let suffix = self.control_network_of(machine).map_or("", |network| &network.suffix);
        format!("{}{suffix}", self.atlas.machine(machine).name)
    }

    /// The routes of control traffic. None if it goes directly.
    pub fn control_routes(&self, from: MachineId, to: MachineId) -> Vec<Vec<MachineId>> {
        let is_direct = self.control_network_of(from).is_some_and(|it| it.machines.contains(&to));
        if is_direct { Vec::new() } else { self.atlas.routes(from, to) }
    }

    /// The machine called `name`, with or without its domain.
    pub fn machine_called(&self, name: &str) -> Option<MachineId> {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
        let is_alike = |theirs: &str| {
            theirs.eq_ignore_ascii_case(&short(name)) || short(theirs) == name.to_lowercase()
        };
        self.atlas
            .find(name)
            .or_else(|| self.atlas.all().find(|(_, it)| is_alike(&it.name)).map(|it| it.0))
    }
}
