//! Reading a cluster file's tables, and checking them against each other.

use super::fields::{Field, line_at, pick};
use super::{ClusterFile, ControlNetwork, routes};
use crate::run::host_list::is_host_name;
use anyhow::{Result, anyhow, bail};
use std::collections::{HashMap, HashSet};
use toml::de::DeTable;
use unisono::Driver;
use unisono_uapi::MAX_RANKS;
use unisono_uapi::atlas::{Atlas, Machine, MachineId, Network};

const MOST_NETWORKS: usize = 64;
const MOST_GATEWAYS: usize = 256;
/// Routes are worked out for each two zones.
const MOST_ZONES: usize = 256;

/// A name that is taken, in lower case, and where.
#[derive(Default)]
struct Taken<'a>(HashMap<String, Field<'a>>);

impl<'a> Taken<'a> {
    fn take(&mut self, what: &str, field: Field<'a>) -> Result<&'a str> {
        let name = field.text()?;
        match self.0.insert(name.to_lowercase(), field) {
            Some(first) => {
                Err(field
                    .fault(format_args!("{what} {name:?} is on line {} already", first.line())))
            }
            None => Ok(name),
        }
    }
}

#[derive(Default)]
struct Draft<'a> {
    file: ClusterFile,
    atlas: Atlas,
    ids: HashMap<String, MachineId>,
    network_names: Taken<'a>,
    /// The name of each network that carries messages.
    networks: Vec<Field<'a>>,
    /// Each control network's machines, which may come before their other networks.
    controlled: Vec<Vec<Field<'a>>>,
}

fn driver_in(field: Field<'_>) -> Result<Option<Driver>> {
    let (text, all) = (field.text()?, [Driver::Xdp, Driver::Udp, Driver::Tcp, Driver::Verbs]);
    let driver = all.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
    let is_known = driver.is_some() || text.eq_ignore_ascii_case("auto");
    is_known
        .then_some(driver)
        .ok_or_else(|| field.takes(&format!("auto, xdp, udp, tcp or verbs, not {text:?}")))
}

pub fn parse(text: &str) -> Result<ClusterFile> {
    let root = DeTable::parse(text).map_err(|error| {
        anyhow!(
            "line {}: {}",
            line_at(text, error.span().map_or(0, |it| it.start)),
            error.message()
        )
    })?;
    let [networks, nodes, gateways] = pick(text, root.get_ref(), ["network", "node", "gateways"])?;
    let mut draft = Draft::default();
    networks.into_iter().flat_map(Field::items).try_for_each(|table| draft.add_network(table))?;
    if draft.networks.is_empty() {
        bail!("it has no [[network]] for messages");
    }
    draft.check_control_networks()?;
    let capacity = gateways.map(|table| draft.add_gateways(table)).transpose()?.flatten();
    draft.add_nodes(nodes.map_or(Vec::new(), Field::items))?;
    draft.number_zones()?;
    let Draft { mut atlas, file, networks, .. } = draft;
    routes::lay(&mut atlas, capacity)
        .map_err(|(network, why)| networks[network as usize].fault(why))?;
    Ok(ClusterFile { atlas, ..file })
}

impl<'a> Draft<'a> {
    fn add_network(&mut self, table: Field<'a>) -> Result<()> {
        let [name_field, machines, driver, interface, slots, control, suffix] = table.table([
            "name",
            "machines",
            "driver",
            "interface",
            "slots",
            "control",
            "suffix",
        ])?;
        let name_field = name_field.ok_or_else(|| table.fault("the network has no name"))?;
        let name = self.network_names.take("the network", name_field)?.to_owned();
        if self.network_names.0.len() > MOST_NETWORKS {
            return Err(table.fault(format_args!("there may be {MOST_NETWORKS} networks at most")));
        }
        let (machines, mut listed) = (table.machines(machines)?, Taken::default());
        for &machine in &machines {
            let name = listed.take("the network's machine", machine)?;
            if !is_host_name(name) {
                return Err(machine
                    .fault(format_args!("{name:?} is no host name: give each its own quotes")));
            }
        }
        let interface = interface.map(Field::text).transpose()?.map(String::from);
        if control.map(Field::switch).transpose()? == Some(true) {
            if let Some(field) = driver.or(slots) {
                return Err(field.fault("a control network has no driver and no slots"));
            }
            let lack =
                || table.fault("a control network needs an interface, for messages to keep off");
            let (interface, suffix) =
                (interface.ok_or_else(lack)?, suffix.map(Field::text).transpose()?);
            if !is_host_name(&format!("a{}", suffix.unwrap_or_default())) {
                return Err(table.fault("the suffix can be no part of a host name"));
            }
            self.atlas.control_interfaces.push(interface.clone());
            let (suffix, machines_of_it) = (suffix.unwrap_or_default().into(), HashSet::new());
            self.file.control.push(ControlNetwork { interface, suffix, machines: machines_of_it });
            self.controlled.push(machines);
            return Ok(());
        }
        if let Some(field) = suffix {
            return Err(field.fault("only a network with `control = true` has a suffix"));
        }
        let slots = slots.map(|field| field.count(MAX_RANKS)).transpose()?;
        for machine in machines {
            let index = self.add_machine(machine)?.0 as usize;
            self.atlas.machines[index].networks.push(self.networks.len() as u32);
            self.file.slots[index] = self.file.slots[index].or(slots);
        }
        let driver = driver.map(driver_in).transpose()?.flatten();
        self.atlas.networks.push(Network { name, driver, interface });
        self.networks.push(name_field);
        Ok(())
    }

    fn add_machine(&mut self, field: Field<'a>) -> Result<MachineId> {
        let (name, next) = (field.text()?, MachineId(self.ids.len() as u32));
        let id = *self.ids.entry(name.to_lowercase()).or_insert(next);
        if id.0 >= MAX_RANKS {
            return Err(field.fault(format_args!("there may be {MAX_RANKS} machines at most")));
        } else if id == next {
            let (name, networks) = (name.into(), Vec::new());
            self.atlas.machines.push(Machine {
                name,
                networks,
                zone: 0,
                node: None,
                is_gateway: false,
            });
            self.file.slots.push(None);
        }
        Ok(id)
    }

    fn known(&self, field: Field<'a>) -> Result<MachineId> {
        let name = field.text()?;
        let unknown = || {
            field.fault(format_args!("the machine {name:?} is in no network that carries messages"))
        };
        self.ids.get(&name.to_lowercase()).copied().ok_or_else(unknown)
    }

    fn check_control_networks(&mut self) -> Result<()> {
        for (index, machines) in self.controlled.iter().enumerate() {
            let known = machines.iter().map(|&machine| self.known(machine));
            self.file.control[index].machines = known.collect::<Result<_>>()?;
        }
        let is_kept = |it: &Network| {
            it.interface.as_ref().is_some_and(|it| self.atlas.control_interfaces.contains(it))
        };
        match self.atlas.networks.iter().position(is_kept) {
            Some(index) => {
                Err(self.networks[index].fault("this network has a control network's interface"))
            }
            None => Ok(()),
        }
    }

    /// Returns their capacity.
    fn add_gateways(&mut self, table: Field<'a>) -> Result<Option<u32>> {
        let [machines, capacity] = table.table(["machines", "capacity"])?;
        let mut listed = Taken::default();
        for field in table.machines(machines)? {
            let (name, id) = (listed.take("the gateway", field)?, self.known(field)?);
            let machine = &mut self.atlas.machines[id.0 as usize];
            machine.is_gateway = true;
            if machine.networks.len() < 2 {
                return Err(field.fault(format_args!(
                    "the gateway {name:?} is in one network only, and joins nothing"
                )));
            } else if listed.0.len() > MOST_GATEWAYS {
                return Err(
                    field.fault(format_args!("there may be {MOST_GATEWAYS} gateways at most"))
                );
            }
        }
        capacity.map(|field| field.count(u32::MAX)).transpose()
    }

    /// Numbers the nodes in the order of their first machines.
    fn add_nodes(&mut self, tables: Vec<Field<'a>>) -> Result<()> {
        let (mut placed, mut names) = (Taken::default(), Taken::default());
        let (mut table_of, mut nodes) = (HashMap::new(), Vec::new());
        for table in tables {
            let [machines, name, slots] = table.table(["machines", "name", "slots"])?;
            let slots = slots.map(|field| field.count(MAX_RANKS)).transpose()?;
            for field in table.machines(machines)? {
                let id = self.known(field)?;
                placed.take("a node's machine", field)?;
                table_of.insert(id, nodes.len());
                self.file.slots[id.0 as usize] = slots.or(self.file.slots[id.0 as usize]);
            }
            if let Some(field) = name {
                let namesake = self.ids.get(&names.take("the node", field)?.to_lowercase());
                if namesake.is_some_and(|id| table_of.get(id) != Some(&nodes.len())) {
                    return Err(field.fault("the node has the name of a machine that is not in it"));
                }
            }
            nodes.push((name.map(Field::text).transpose()?, None));
        }
        let Atlas { machines, nodes: all, .. } = &mut self.atlas;
        for (id, machine) in (0..).map(MachineId).zip(machines) {
            let mut alone = (None, None);
            let (name, number) = match table_of.get(&id) {
                Some(&table) => &mut nodes[table],
                None if machine.is_gateway => continue,
                None => &mut alone,
            };
            machine.node = Some(*number.get_or_insert_with(|| {
                all.push(name.unwrap_or(&machine.name).into());
                all.len() as u32 - 1
            }));
        }
        if all.is_empty() {
            bail!("every machine is a gateway: list those that run ranks in a [[node]]");
        }
        Ok(())
    }

    fn number_zones(&mut self) -> Result<()> {
        let mut zones = HashMap::new();
        for machine in &mut self.atlas.machines {
            let next = zones.len() as u32;
            machine.zone = *zones.entry(machine.networks.clone()).or_insert(next);
        }
        if zones.len() > MOST_ZONES {
            bail!("the machines are in over {MOST_ZONES} different sets of networks");
        }
        Ok(())
    }
}
