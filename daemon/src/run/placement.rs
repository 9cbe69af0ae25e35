//! Which CPUs each rank gets, given what the agents report of their hosts.

use crate::ranges::ranges;
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::str::FromStr;
use unisono_uapi::launch::{Cpu, Site};

/// A set of CPUs that share something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    Cpu,
    Core,
    Cache,
    Numa,
}

impl Level {
    /// Which of this level's sets holds `cpu`.
    fn of(self, cpu: &Cpu) -> usize {
        match self {
            Self::Cpu => cpu.number,
            Self::Core => cpu.core,
            Self::Cache => cpu.cache,
            Self::Numa => cpu.node,
        }
    }
}

/// The value of `--bind`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Binding {
    Auto,
    None,
    Whole(Level),
    Cpus(Vec<usize>),
}

impl FromStr for Binding {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last).then_some(usize::from(first)..=last.into())
        };
        Ok(match text.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "none" => Self::None,
            "core" => Self::Whole(Level::Core),
            "cache" => Self::Whole(Level::Cache),
            "numa" => Self::Whole(Level::Numa),
            _ => {
                let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
                let ranges = ranges
                    .context("it is not auto, core, cache, numa, none, or a list such as 0,4-7")?;
                Self::Cpus(ranges.into_iter().flatten().collect())
            }
        })
    }
}

/// The value of `--place`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Place {
    /// Neighbouring cores, beginning near the NIC if the job spans hosts
    Core,
    /// Each last-level cache in turn
    Cache,
    /// Each NUMA node in turn
    Numa,
    /// Only cores near the NIC
    Nic,
}

/// How ranks are pinned.
pub struct Policy<'a> {
    pub bind: &'a Binding,
    pub place: Option<Place>,
    /// The interface that the job was told to use.
    pub interface: Option<&'a str>,
}

/// The CPUs of one rank. With none, it is not pinned.
pub type Pin = Vec<Cpu>;

/// How many ranks each CPU, core, cache and node of a machine has been given.
#[derive(Default)]
struct Loads(HashMap<(Level, usize), u32>);

impl Loads {
    fn get(&self, level: Level, cpu: &Cpu) -> u32 {
        self.0.get(&(level, level.of(cpu))).copied().unwrap_or(0)
    }

    fn add(&mut self, cpu: &Cpu) {
        for level in [Level::Cpu, Level::Core, Level::Cache, Level::Numa] {
            *self.0.entry((level, level.of(cpu))).or_default() += 1;
        }
    }

    fn ranks(&self) -> usize {
        self.0.iter().filter(|((level, _), _)| *level == Level::Cpu).map(|it| *it.1 as usize).sum()
    }
}

impl Policy<'_> {
    /// The pin of each rank, given each host's name, site and number of ranks. Hosts on one
    /// machine, as containers are, share its CPUs.
    pub fn pin(&self, hosts: &[(&str, &Site, usize)]) -> Result<Vec<Pin>> {
        let mut machines = HashMap::<&str, Loads>::new();
        let mut crowded = HashSet::new();
        let mut pins = Vec::new();
        for &(name, site, ranks) in hosts {
            let machine = site.host.machine.as_str();
            let loads = machines.entry(machine).or_default();
            let near = self.check(site).with_context(|| format!("placing ranks on {name}"))?;
            for _ in 0..ranks {
                let cpu = self.choose(site, &near, loads);
                if let Some(cpu) = &cpu {
                    if *self.bind == Binding::Auto && loads.get(Level::Cpu, cpu) > 0 {
                        crowded.insert(machine);
                    }
                    loads.add(cpu);
                }
                pins.push((machine, cpu.map_or_else(Pin::new, |cpu| self.widen(site, &cpu))));
            }
        }
        // With more ranks than CPUs, the scheduler balances them better than any fixed choice.
        let keep = |(machine, pin)| match crowded.contains(machine) && self.place.is_none() {
            true => Pin::new(),
            false => pin,
        };
        Ok(pins.into_iter().map(keep).collect())
    }

    /// Refuses what `site` cannot do, and returns its CPUs that are near the NIC.
    fn check(&self, site: &Site) -> Result<HashSet<usize>> {
        let allowed = || site.cpus.iter().map(|cpu| cpu.number);
        if let Binding::Cpus(cpus) = self.bind
            && let Some(cpu) = cpus.iter().find(|&&cpu| allowed().all(|other| other != cpu))
        {
            bail!("--bind: CPU {cpu} is not among those allowed, {}", ranges(allowed()));
        }
        ensure!(
            self.place.is_none() || matches!(self.bind, Binding::Auto | Binding::Whole(_)),
            "--place has nothing to choose when --bind is none or a list"
        );
        if let Some(why) = &site.no_topology
            && (self.place.is_some() || matches!(self.bind, Binding::Whole(_)))
        {
            bail!("its cores, caches and NUMA nodes are not known: {why}");
        }
        let nics = site.nics.iter().filter(|nic| self.interface.is_none_or(|it| it == nic.name));
        let near: HashSet<_> = nics.flat_map(|nic| nic.cpus.iter().copied()).collect();
        ensure!(
            self.place != Some(Place::Nic) || allowed().any(|cpu| near.contains(&cpu)),
            "--place nic: no allowed CPU is near {}: list the CPUs with --bind",
            self.interface.unwrap_or("a physical interface that is up"),
        );
        Ok(near)
    }

    /// The next rank's CPU. Every core gets a rank before any gets a second.
    fn choose(&self, site: &Site, near: &HashSet<usize>, loads: &Loads) -> Option<Cpu> {
        let place = self.place.unwrap_or(match self.bind {
            Binding::Whole(Level::Cache) => Place::Cache,
            Binding::Whole(Level::Numa) => Place::Numa,
            _ => Place::Core,
        });
        let rank_of = |cpu: &Cpu| {
            let load = |level| loads.get(level, cpu);
            let is_far = !near.contains(&cpu.number);
            let spread = match place {
                Place::Core | Place::Nic => [0, 0],
                Place::Cache => [load(Level::Cache), load(Level::Numa)],
                Place::Numa => [load(Level::Numa), 0],
            };
            let order = [cpu.node, cpu.cache, cpu.core, cpu.number];
            (
                place == Place::Nic && is_far,
                load(Level::Cpu),
                load(Level::Core),
                spread,
                is_far,
                order,
            )
        };
        let mut cpus = site.cpus.iter().copied();
        match self.bind {
            Binding::None => None,
            Binding::Cpus(list) => {
                let number = list[loads.ranks() % list.len()];
                cpus.find(|cpu| cpu.number == number)
            }
            Binding::Auto | Binding::Whole(_) => cpus.min_by_key(rank_of),
        }
    }

    fn widen(&self, site: &Site, cpu: &Cpu) -> Pin {
        let level = if let Binding::Whole(level) = self.bind { *level } else { Level::Cpu };
        site.cpus.iter().copied().filter(|other| level.of(other) == level.of(cpu)).collect()
    }

    /// One host's pinning, in words.
    pub fn describe(&self, site: &Site, ranks: &[u32], pins: &[Pin]) -> String {
        let ranks = counted("rank", ranks.iter().map(|&rank| rank as usize).collect());
        if pins.iter().any(Vec::is_empty) {
            let why = if *self.bind == Binding::Auto { " (more ranks than CPUs)" } else { "" };
            return format!("{ranks} unpinned{why}");
        }
        let numbers = |pin: &[Cpu]| pin.iter().map(|cpu| cpu.number).collect::<Vec<_>>();
        let cpus = match pins.iter().all(|pin| pin.len() == 1) {
            true => counted("CPU", numbers(&pins.concat())),
            false => {
                let sets = pins.iter().map(|pin| format!("[{}]", ranges(numbers(pin))));
                format!("CPUs {}", sets.collect::<Vec<_>>().join(" "))
            }
        };
        let nodes = |cpus: &[Cpu]| cpus.iter().map(|cpu| cpu.node).collect::<BTreeSet<_>>();
        match nodes(&site.cpus).len() {
            1 => format!("{ranks} on {cpus}"),
            _ => {
                let used = counted("NUMA node", nodes(&pins.concat()).into_iter().collect());
                format!("{ranks} on {cpus} ({used})")
            }
        }
    }
}

/// As `rank 3` or `ranks 0-3`.
fn counted(noun: &str, numbers: Vec<usize>) -> String {
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges(numbers))
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::ValueEnum;
    use std::ops::Range;
    use unisono_uapi::launch::{HostId, Nic};

    /// Two nodes of two caches of two cores of two threads, with siblings numbered side by side.
    fn server(machine: &str, nics: &[(&str, Range<usize>)]) -> Site {
        let cpu = |number| Cpu { number, core: number & !1, cache: number & !3, node: number / 8 };
        let nic = |(name, cpus): &(&str, Range<_>)| Nic {
            name: name.to_string(),
            cpus: cpus.clone().collect(),
        };
        Site {
            host: HostId { machine: machine.into(), network: 0 },
            cpus: (0..16).map(cpu).collect(),
            nics: nics.iter().map(nic).collect(),
            no_topology: None,
        }
    }

    /// What is shown for each host, under `BIND [PLACE [INTERFACE]]`.
    fn shown(flags: &str, hosts: &[(&Site, usize)]) -> String {
        let mut flags = flags.split(' ');
        let bind = &flags.next().unwrap().parse().unwrap();
        let place = flags.next().map(|place| Place::from_str(place, false).unwrap());
        let policy = Policy { bind, place, interface: flags.next() };
        let named: Vec<_> = hosts.iter().map(|&(site, ranks)| ("h", site, ranks)).collect();
        let pins = match policy.pin(&named) {
            Ok(pins) => pins,
            Err(error) => return format!("{error:#}"),
        };
        let mut next = 0;
        let describe = |&(site, ranks): &(&Site, usize)| {
            next += ranks;
            policy.describe(
                site,
                &Vec::from_iter((next - ranks) as u32..next as u32),
                &pins[next - ranks..next],
            )
        };
        hosts.iter().map(describe).collect::<Vec<_>>().join("; ")
    }

    #[test]
    fn every_core_gets_a_rank_before_any_sibling_thread() {
        let site = server("m", &[]);
        assert_eq!(shown("auto", &[(&site, 3)]), "ranks 0-2 on CPUs 0,2,4 (NUMA node 0)");
        assert_eq!(
            shown("auto", &[(&site, 10)]),
            "ranks 0-9 on CPUs 0,2,4,6,8,10,12,14,1,3 (NUMA nodes 0-1)"
        );
        assert_eq!(shown("auto", &[(&site, 17)]), "ranks 0-16 unpinned (more ranks than CPUs)");
    }

    #[test]
    fn ranks_spread_over_caches_or_nodes_and_may_have_the_whole_of_one() {
        let site = server("m", &[]);
        for (flags, cpus) in [
            ("auto cache", "0,8,4,12"),
            ("auto numa", "0,8,2,10"),
            ("core numa", "[0-1] [8-9] [2-3] [10-11]"),
            ("cache", "[0-3] [8-11] [4-7] [12-15]"),
            ("numa", "[0-7] [8-15] [0-7] [8-15]"),
        ] {
            let expected = format!("ranks 0-3 on CPUs {cpus} (NUMA nodes 0-1)");
            assert_eq!(shown(flags, &[(&site, 4)]), expected);
        }
    }

    #[test]
    fn ranks_begin_near_the_nic_and_can_be_kept_there() {
        let site = server("m", &[("ib0", 8..16)]);
        assert!(shown("auto", &[(&site, 5)]).contains("CPUs 8,10,12,14,0 "));
        assert!(shown("auto nic", &[(&site, 5)]).contains("CPUs 8,10,12,14,9 "));
        let site = server("m", &[("eth0", 0..8), ("ib0", 8..16)]);
        assert!(shown("auto nic ib0", &[(&site, 2)]).contains("CPUs 8,10 "));
        assert!(shown("auto nic bond0", &[(&site, 2)]).contains("no allowed CPU is near bond0"));
    }

    #[test]
    fn hosts_on_one_machine_share_its_cpus() {
        let narrow = |machine| {
            let site = server(machine, &[]);
            Site { cpus: site.cpus[1..4].to_vec(), ..site }
        };
        let (a, b) = (&narrow("m"), &narrow("n"));
        assert_eq!(
            shown("auto", &[(a, 1), (a, 2), (b, 1)]),
            "rank 0 on CPU 1; ranks 1-2 on CPUs 2-3; rank 3 on CPU 1"
        );
        let crowded = shown("auto", &[(a, 2), (a, 2), (b, 1)]);
        assert!(crowded.matches("unpinned").count() == 2 && crowded.ends_with("rank 4 on CPU 1"));
        assert_eq!(shown("3,2", &[(a, 1), (a, 2)]), "rank 0 on CPU 3; ranks 1-2 on CPUs 2-3");
        assert!(shown("0-2", &[(a, 1)]).ends_with("CPU 0 is not among those allowed, 1-3"));
    }

    #[test]
    fn a_host_of_unknown_shape_refuses_what_needs_it() {
        let site = Site { no_topology: Some("no hwloc".into()), ..server("m", &[]) };
        for flags in ["numa", "auto cache"] {
            assert!(shown(flags, &[(&site, 2)]).ends_with("are not known: no hwloc"));
        }
    }
}
