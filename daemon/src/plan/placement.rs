//! `unisono plan --cluster` and `--hosts`: the hosts to place ranks on, and the placement file.

use super::Options;
use crate::cluster_file::ClusterFile;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, HashSet};
use std::io::{IsTerminal, Write};
use unisono_plan::{Hosts, Settings, Traffic, short};

struct Host {
    name: String,
    slots: Option<u32>,
    /// Hosts of one zone are equally far from any other.
    zone: usize,
}

/// The hosts, and by zones the number of networks between them.
fn site(options: &Options) -> Result<(Vec<Host>, Vec<Vec<u8>>)> {
    let Some(path) = &options.site.cluster else {
        let (mut hosts, mut names) = (Vec::new(), HashSet::new());
        for (name, slots) in options.site.hosts.iter().flat_map(|list| list.entries()) {
            ensure!(names.insert(name), "--hosts names {name} twice: write {name}:N for N ranks");
            hosts.push(Host { name: name.clone(), slots: *slots, zone: 0 });
        }
        return Ok((hosts, vec![vec![1]]));
    };
    let file = ClusterFile::read(path)?;
    let (mut zones, mut members) = (BTreeMap::new(), Vec::new());
    let host = |(id, slots)| {
        let machine = file.atlas.machine(id);
        let zone = *zones.entry(machine.zone).or_insert_with(|| {
            members.push(id);
            members.len() - 1
        });
        Host { name: machine.name.clone(), slots, zone }
    };
    let hosts = file.workers().into_iter().map(host).collect();
    let networks = |from, to| u8::try_from(1 + file.gateways_between(from, to)).unwrap_or(u8::MAX);
    let row = |&from| members.iter().map(|&to| networks(from, to)).collect();
    Ok((hosts, members.iter().map(row).collect()))
}

/// The placement file: line N names the host of rank N. With `--json`, the same as an object.
pub fn place(options: &Options, traffic: &Traffic, settings: &Settings) -> Result<String> {
    let (hosts, networks) = site(options)?;
    let offer = Hosts {
        slots: hosts.iter().map(|host| host.slots.map(|slots| slots as usize)).collect(),
        distance: &|a, b| networks[hosts[a].zone][hosts[b].zone],
    };
    let placement = unisono_plan::place(traffic, options.site.ranks, &offer, settings)?;
    let names: Vec<_> = placement.hosts.iter().map(|&host| hosts[host].name.as_str()).collect();
    let (placed, in_order) = (placement.exposure, placement.in_order);
    if options.json {
        let json = serde_json::json!({ "version": 1, "hosts": names, "placed": placed, "in_order": in_order });
        return Ok(format!("{json}\n"));
    }
    let summary = format!(
        "{} ranks; the rate between hosts is {} as placed, and {} with the ranks in order",
        names.len(),
        short(placed.between_hosts),
        short(in_order.between_hosts)
    );
    if !options.quiet && !std::io::stdout().is_terminal() {
        let _ = writeln!(std::io::stderr(), "unisono: {summary}");
    }
    Ok(format!("# {summary}\n{}\n", names.join("\n")))
}
