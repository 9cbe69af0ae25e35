//! Which host and CPU each rank gets.

use anyhow::{Context, Result, bail, ensure};
use std::collections::HashMap;
use std::ops::Range;
use std::str::FromStr;
use unisono_uapi::launch::Site;

/// The value of `--hosts`: names, each with its number of ranks if that was given.
#[derive(Clone, Debug)]
pub struct HostList(Vec<(String, Option<u32>)>);

impl FromStr for HostList {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |entry: &str| {
            // An IPv6 address has several colons, and no count.
            let (name, count) =
                match entry.split_once(':').filter(|(_, count)| !count.contains(':')) {
                    Some((name, count)) => (
                        name,
                        Some(
                            count
                                .parse()
                                .ok()
                                .with_context(|| format!("{count:?} is no number of ranks"))?,
                        ),
                    ),
                    None => (entry, None),
                };
            // The remote shell would take a leading dash for an option.
            ensure!(
                !name.is_empty() && !name.starts_with('-') && !name.contains(char::is_whitespace),
                "{name:?} is no host name"
            );
            Ok((name.to_owned(), count))
        };
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let hosts: Vec<_> = entries.map(parse).collect::<Result<_>>()?;
        ensure!(!hosts.is_empty(), "it names no host");
        Ok(Self(hosts))
    }
}

impl HostList {
    pub fn local() -> Self {
        Self(vec![("localhost".into(), None)])
    }

    /// Each host that gets any of `ranks`, with its block of them.
    pub fn share(&self, ranks: u32) -> Result<Vec<(String, Range<u32>)>> {
        let fixed: u64 = self.0.iter().filter_map(|(_, count)| count.map(u64::from)).sum();
        let mut open_hosts = self.0.iter().filter(|(_, count)| count.is_none()).count() as u32;
        if fixed > ranks.into() || fixed < ranks.into() && open_hosts == 0 {
            bail!("--hosts places {fixed} ranks, and -n asks for {ranks}");
        }
        let (mut open_ranks, mut next) = (ranks - fixed as u32, 0);
        let blocks = self.0.iter().map(|(name, count)| {
            let count = count.unwrap_or_else(|| {
                let share = open_ranks.div_ceil(open_hosts);
                (open_ranks, open_hosts) = (open_ranks - share, open_hosts - 1);
                share
            });
            next += count;
            (name.clone(), next - count..next)
        });
        Ok(blocks.filter(|(_, block)| !block.is_empty()).collect())
    }
}

/// The value of `--bind`.
#[derive(Clone, Debug)]
pub enum Binding {
    Auto,
    None,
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
            _ => {
                let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
                Self::Cpus(
                    ranges
                        .context("it is not auto, none, or a list such as 0,4-7")?
                        .into_iter()
                        .flatten()
                        .collect(),
                )
            }
        })
    }
}

impl Binding {
    /// For each rank's site, its CPU if it is pinned. Hosts on one machine, as containers are,
    /// take its CPUs in turn.
    pub fn pin(&self, sites: &[&Site]) -> Result<Vec<Option<usize>>> {
        let mut taken: HashMap<&str, Vec<usize>> = HashMap::new();
        let mut crowded = Vec::new();
        let mut pins = Vec::new();
        for site in sites {
            let taken = taken.entry(&site.machine).or_default();
            let cpu = match self {
                Self::None => None,
                Self::Auto => site.cpus.iter().copied().find(|cpu| !taken.contains(cpu)),
                Self::Cpus(cpus) => Some(cpus[taken.len() % cpus.len()]),
            };
            match cpu {
                Some(cpu) if !site.cpus.contains(&cpu) => {
                    bail!("--bind: CPU {cpu} is not among those allowed, {}", ranges(&site.cpus))
                }
                Some(cpu) => taken.push(cpu),
                None if !crowded.contains(&&site.machine) => crowded.push(&site.machine),
                None => {}
            }
            pins.push(cpu);
        }
        // With more ranks than CPUs, the scheduler balances them better than any fixed choice.
        Ok(pins
            .into_iter()
            .zip(sites)
            .map(|(cpu, site)| cpu.filter(|_| !crowded.contains(&&site.machine)))
            .collect())
    }

    /// One host's pinning, in words.
    pub fn describe(&self, ranks: Range<u32>, pins: &[Option<usize>]) -> String {
        let plural = if ranks.len() == 1 { "" } else { "s" };
        let ranks = ranges(&ranks.map(|rank| rank as usize).collect::<Vec<_>>());
        match (pins.iter().copied().collect::<Option<Vec<_>>>(), self) {
            (Some(cpus), _) => {
                format!("rank{plural} {ranks} on CPU{plural} {}", self::ranges(&cpus))
            }
            (None, Self::Auto) => format!("rank{plural} {ranks} unpinned (more ranks than CPUs)"),
            (None, _) => format!("rank{plural} {ranks} unpinned"),
        }
    }
}

/// Numbers as `0-3,8`.
fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(hosts: &str, ranks: u32) -> Result<Vec<(String, Range<u32>)>> {
        hosts.parse::<HostList>()?.share(ranks)
    }

    #[test]
    fn hosts_get_equal_blocks_unless_counted() {
        assert_eq!(
            share("a, b,c,", 5).unwrap(),
            [("a".into(), 0..2), ("b".into(), 2..4), ("c".into(), 4..5)]
        );
        assert_eq!(share("a:3,::1,c", 4).unwrap(), [("a".into(), 0..3), ("::1".into(), 3..4)]);
        for (hosts, ranks) in
            [("a:1,b:1", 3), ("a:4,b", 3), ("a:x", 1), ("-oProxyCommand=x", 1), (",", 1)]
        {
            assert!(share(hosts, ranks).is_err(), "{hosts}");
        }
    }

    #[test]
    fn hosts_on_one_machine_share_its_cpus() {
        let site =
            |machine: &str, network| Site { machine: machine.into(), network, cpus: vec![2, 3] };
        let (a, b, c) = (site("m", 1), site("m", 2), site("n", 1));
        let pin = |binding: &str, sites: &[&Site]| binding.parse::<Binding>()?.pin(sites);
        assert_eq!(pin("auto", &[&a, &b, &c]).unwrap(), [Some(2), Some(3), Some(2)]);
        assert_eq!(pin("auto", &[&a, &a, &b, &c]).unwrap(), [None, None, None, Some(2)]);
        assert_eq!(pin("3,2", &[&a, &a, &b]).unwrap(), [Some(3), Some(2), Some(3)]);
        assert!(
            pin("1-2", &[&a])
                .unwrap_err()
                .to_string()
                .contains("CPU 1 is not among those allowed, 2-3")
        );
    }
}
