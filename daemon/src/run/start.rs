//! From agents that have answered to running ranks: gateways first, and then each host's orders.

use super::placement::Policy;
use super::{Job, console};
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::io::{self, IsTerminal};
use unisono_drivers::seal::gateway_pass;
use unisono_uapi::Rank;
use unisono_uapi::atlas::{Chart, GatewayCards};
use unisono_uapi::control::{Home, Plan};
use unisono_uapi::launch::{GatewayOrders, HostId, Orders, Site, ToAgent};

/// What the orders of all hosts have in common.
pub struct Briefing {
    plan: Plan,
    numbers: HashMap<HostId, u32>,
    gateways: GatewayCards,
    may_spread: bool,
    directory: std::path::PathBuf,
}

impl Job {
    fn chart(&self, index: usize, gateways: GatewayCards) -> Chart {
        Chart { atlas: self.territory.file.atlas.clone(), own: self.hosts[index].machine, gateways }
    }

    pub(super) fn on_hello(&mut self, index: usize, site: Site) -> Result<()> {
        self.hosts[index].site = Some(site);
        if self.hosts[index].forwards {
            let Plan { job, key, .. } = Plan::new(self.secret, Vec::new());
            let (chart, environment) =
                (self.chart(index, GatewayCards::new()), self.environment.clone());
            let orders = GatewayOrders { job, pass: gateway_pass(&key), chart, environment };
            self.hosts[index].agent.send(&ToAgent::Forward(orders));
        } else if self.briefing.is_some() {
            self.start_guests_of(index);
        }
        self.start_if_ready()
    }

    /// Starts the ranks, once every host has answered and every gateway is open or lost.
    pub(super) fn start_if_ready(&mut self) -> Result<()> {
        let mut living = self.hosts.iter().filter(|host| !host.is_finished);
        let is_ready =
            living.all(|host| host.site.is_some() && host.forwards == host.gateway.is_some());
        if !is_ready || self.briefing.is_some() {
            return Ok(());
        }
        // Hosts with ranks come first.
        let working = self.hosts.iter().filter(|host| !host.ranks.is_empty());
        let sites: Vec<_> = working
            .filter_map(|host| Some((host.name.as_str(), host.site.as_ref()?, host.ranks.len())))
            .collect();
        let interface = self.settings.interfaces.first().map(String::as_str);
        let policy = Policy { bind: &self.options.bind, place: self.options.place, interface };
        let (pins, mut host_of) = (policy.pin(&sites)?, vec![0; self.size as usize]);
        let numbers = HostId::number(sites.iter().map(|(_, site, _)| &site.host));
        let (mut pins, mut all_ranks) = (&pins[..], Vec::new());
        for ((host, (name, site, count)), number) in self.hosts.iter().zip(&sites).zip(&numbers) {
            let theirs = pins.split_off(..*count).expect("each rank has a pin");
            if !self.options.quiet {
                self.printer
                    .say(format_args!("{name}: {}", policy.describe(site, &host.ranks, theirs)));
            }
            host.ranks.iter().for_each(|&rank| host_of[rank as usize] = *number);
            let cpus = theirs.iter().map(|pin| pin.iter().map(|cpu| cpu.number).collect());
            all_ranks.push(host.ranks.iter().copied().map(Rank).zip(cpus).collect());
        }
        let open = self.hosts.iter().filter(|host| !host.is_finished);
        let gateways: GatewayCards =
            open.filter_map(|host| Some((host.machine, host.gateway.clone()?))).collect();
        let forwarding = self.hosts.iter().filter(|host| host.forwards);
        forwarding.for_each(|host| host.agent.send(&ToAgent::Gateways(gateways.clone())));
        self.briefing = Some(Briefing {
            plan: Plan::new(self.secret, host_of),
            numbers: sites.iter().map(|(_, site, _)| site.host.clone()).zip(numbers).collect(),
            gateways,
            may_spread: self.territory.workers.len() > sites.len(),
            directory: std::env::current_dir().context("finding the working directory")?,
        });
        all_ranks.into_iter().enumerate().for_each(|(index, ranks)| self.brief(index, ranks));
        let first = &self.hosts[0].agent;
        if self.is_again {
            first.send(&ToAgent::Input(Vec::new()));
        } else {
            self.input_taken = Some(console::forward_input(first.clone()));
        }
        Ok(())
    }

    /// Has a host start `ranks`, each on its CPUs, and tells it the news so far.
    pub(super) fn brief(&mut self, index: usize, ranks: Vec<(Rank, Vec<usize>)>) {
        let (Some(briefing), Some(site)) = (&self.briefing, &self.hosts[index].site) else {
            return;
        };
        let home = Home {
            host: briefing.numbers.get(&site.host).copied().unwrap_or(u32::MAX),
            chart: self.chart(index, briefing.gateways.clone()),
            may_spread: briefing.may_spread,
            records_traffic: self.traffic.is_some(),
        };
        let host = &mut self.hosts[index];
        host.agent.send(&ToAgent::Start(Orders {
            plan: Plan { home: Some(home.into()), ..briefing.plan.clone() },
            ranks,
            command: self.options.command.clone(),
            environment: self.environment.clone(),
            directory: briefing.directory.clone().into(),
            is_watched: [io::stdout().is_terminal(), io::stderr().is_terminal()],
        }));
        host.is_briefed = true;
        self.news.iter().for_each(|news| news.tell(host));
    }
}
