//! Which host each rank gets, from `--hosts`, a hostfile or a placement.

use anyhow::{Context, Result, bail, ensure};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::net::Ipv6Addr;
use std::str::FromStr;
use unisono_uapi::MAX_RANKS;

/// A host as the remote shell is to be given it, and its ranks.
pub type Block = (String, Vec<u32>);

/// Numbers the ranks host by host, and leaves out the hosts that get none.
fn blocks<'a>(counts: impl Iterator<Item = (&'a String, u32)>) -> Vec<Block> {
    let mut next = 0;
    let block = |(name, count): (&String, u32)| {
        next += count;
        (name.clone(), (next - count..next).collect())
    };
    counts.filter(|(_, count)| *count > 0).map(block).collect()
}

fn parse_count(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|&count| count <= MAX_RANKS);
    count.with_context(|| format!("{text:?} is no number of ranks from 0 to {MAX_RANKS}"))
}

/// Reads `[USER@]HOST[:COUNT]`, where an IPv6 address needs brackets to take a count.
fn parse_host(text: &str) -> Result<(String, Option<u32>)> {
    // The remote shell would take a leading dash for an option.
    let is_word = |word: &str| {
        !word.is_empty()
            && !word.starts_with('-')
            && word.chars().all(|it| it.is_alphanumeric() || "._-+/@".contains(it))
    };
    let is_ipv6 = |text: &str| {
        let (address, zone) = text.split_once('%').unwrap_or((text, "none"));
        address.parse::<Ipv6Addr>().is_ok() && is_word(zone)
    };
    let (user, place) = text.split_at(text.rfind('@').map_or(0, |at| at + 1));
    let (host, count) = match place.rsplit_once(':') {
        Some((host, count)) if !is_ipv6(place) && !place.ends_with(']') => (host, Some(count)),
        _ => (place, None),
    };
    let address = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let host = address.filter(|address| is_ipv6(address)).unwrap_or(host);
    ensure!(
        !host.contains('['),
        "{text:?} is no host name: write a range out, as `scontrol show hostnames` does"
    );
    ensure!(
        (is_word(host) || is_ipv6(host)) && user.strip_suffix('@').is_none_or(is_word),
        "{text:?} is no host name"
    );
    Ok((format!("{user}{host}"), count.map(parse_count).transpose()?))
}

pub fn is_host_name(text: &str) -> bool {
    parse_host(text).is_ok_and(|(_, count)| count.is_none())
}

/// The value of `--hosts`: names, each with its number of ranks if that was given.
#[derive(Clone, Debug)]
pub struct HostList(Vec<(String, Option<u32>)>);

impl FromStr for HostList {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let hosts: Vec<_> = entries.map(parse_host).collect::<Result<_>>()?;
        ensure!(!hosts.is_empty(), "it names no host");
        Ok(Self(hosts))
    }
}

impl HostList {
    pub fn of(names: impl Iterator<Item = String>) -> Self {
        Self(names.map(|name| (name, None)).collect())
    }

    pub fn entries(&self) -> &[(String, Option<u32>)] {
        &self.0
    }

    /// Hosts with a count get that many of `ranks`, and the others equal shares of the rest.
    pub fn share(&self, ranks: u32) -> Result<Vec<Block>> {
        let fixed: u64 = self.0.iter().filter_map(|(_, count)| count.map(u64::from)).sum();
        let mut open_hosts = self.0.iter().filter(|(_, count)| count.is_none()).count() as u32;
        if fixed > ranks.into() || fixed < ranks.into() && open_hosts == 0 {
            bail!("--hosts places {fixed} ranks, and -n asks for {ranks}");
        }
        let mut open_ranks = ranks - fixed as u32;
        Ok(blocks(self.0.iter().map(|(name, count)| {
            let count = count.unwrap_or_else(|| {
                let share = open_ranks.div_ceil(open_hosts);
                (open_ranks, open_hosts) = (open_ranks - share, open_hosts - 1);
                share
            });
            (name, count)
        })))
    }
}

/// What a hostfile says of one host.
#[derive(Debug, PartialEq, Eq)]
struct Offer {
    name: String,
    slots: u32,
    max_slots: u32,
}

impl Offer {
    /// Reads a line that is not blank and has lost its comment.
    fn parse(line: &str) -> Result<Self> {
        let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let mut words = line.split_whitespace();
        let (mut name, mut slots) = parse_host(words.next().unwrap_or_default())?;
        let mut max_slots = None;
        for word in words {
            let is_number = word.bytes().all(|byte| byte.is_ascii_digit());
            let (key, value) = match word.split_once('=') {
                Some((key, value)) => (key.to_lowercase().replace('-', "_"), value),
                None if is_number => ("slots".into(), word),
                None => bail!("{word:?} is no NAME=VALUE: give each host a line of its own"),
            };
            let count = match key.as_str() {
                "slots" | "cpu" | "count" => &mut slots,
                "max_slots" | "slots_max" => &mut max_slots,
                "user" | "username" => {
                    ensure!(!name.contains('@'), "it gives the user twice");
                    name = parse_host(&format!("{value}@{name}"))?.0;
                    continue;
                }
                "port" => bail!("set a host's port in ssh's own configuration"),
                "binding" => bail!("use --bind and --place in place of {word:?}"),
                "ifhn" => bail!("use --interface in place of {word:?}"),
                _ => bail!("{key:?} is none of slots, max_slots and user"),
            };
            ensure!(count.replace(parse_count(value)?).is_none(), "it gives the {key} twice");
        }
        let (slots, max_slots) = (slots.or(max_slots).unwrap_or(1), max_slots.unwrap_or(MAX_RANKS));
        ensure!(slots <= max_slots, "its {slots} slots are more than max_slots={max_slots}");
        Ok(Self { name, slots, max_slots })
    }
}

/// A list of hosts as Open MPI, MPICH or a batch system has it.
#[derive(Debug)]
pub struct Hostfile(Vec<Offer>);

/// Reads a placement: a host on each line, the first for rank 0.
pub fn parse_placement(text: &str) -> Result<Vec<Block>> {
    let (mut blocks, mut index_of) = (Vec::<Block>::new(), HashMap::new());
    let text = text.replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    for (rank, (number, name)) in (0..).zip((1..).zip(lines).filter(|(_, name)| !name.is_empty())) {
        ensure!(
            is_host_name(name),
            "line {number}: {name:?} is no host name: each rank has a line with its host"
        );
        ensure!(rank < MAX_RANKS, "line {number}: a job has at most {MAX_RANKS} ranks");
        let index = *index_of.entry(name.to_lowercase()).or_insert(blocks.len());
        blocks.extend((index == blocks.len()).then(|| (name.into(), Vec::new())));
        blocks[index].1.push(rank);
    }
    ensure!(!blocks.is_empty(), "it places no rank");
    Ok(blocks)
}

impl Hostfile {
    pub fn of(hosts: impl Iterator<Item = (String, u32)>) -> Self {
        Self(hosts.map(|(name, slots)| Offer { name, slots, max_slots: MAX_RANKS }).collect())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
        let (mut offers, mut index_of) = (Vec::<Offer>::new(), HashMap::new());
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            let line = line.split('#').next().and_then(|line| line.split("//").next());
            let Some(line) = line.filter(|line| !line.trim().is_empty()) else { continue };
            let offer = Offer::parse(line).with_context(|| format!("line {number}"))?;
            // Letter case counts in a user's name, and not in a host's.
            let (user, host) = offer.name.rsplit_once('@').unwrap_or(("", &offer.name));
            let key = (user.to_owned(), host.to_lowercase());
            let index = *index_of.entry(key).or_insert(offers.len());
            match offers.get_mut(index) {
                None => offers.push(offer),
                Some(first) => {
                    first.slots = MAX_RANKS.min(first.slots + offer.slots);
                    first.max_slots = MAX_RANKS.min(first.max_slots + offer.max_slots);
                }
            }
        }
        offers.retain(|offer| offer.slots > 0);
        ensure!(!offers.is_empty(), "it names no host with a slot");
        Ok(Self(offers))
    }

    /// Fills the slots in order, all of them by default. Further ranks are shared out in
    /// proportion to the slots, as far as `max_slots` allows.
    pub fn share(&self, ranks: Option<u32>) -> Result<Vec<Block>> {
        let total = |of: fn(&Offer) -> u32| self.0.iter().map(|it| u64::from(of(it))).sum::<u64>();
        let (slots, most) = (total(|offer| offer.slots), total(|offer| offer.max_slots));
        let mut left = ranks.map_or(slots, u64::from);
        ensure!(left <= most, "its max_slots allow {most} ranks, and -n asks for {left}");
        ensure!(
            left <= MAX_RANKS.into(),
            "its {slots} slots are more than a job's {MAX_RANKS} ranks"
        );
        let mut counts = Vec::new();
        for offer in &self.0 {
            counts.push(left.min(offer.slots.into()));
            left = left.saturating_sub(offer.slots.into());
        }
        // The emptiest host is on top. Its load is a fraction with 32 bits after the point.
        let next_turn = |index: usize, count: u64| {
            let Offer { slots, max_slots, .. } = self.0[index];
            (count < max_slots.into()).then(|| Reverse(((count << 32) / u64::from(slots), index)))
        };
        let mut turns: BinaryHeap<_> = counts
            .iter()
            .enumerate()
            .filter_map(|(index, &count)| next_turn(index, count))
            .collect();
        for _ in 0..left {
            let Some(Reverse((_, index))) = turns.pop() else { break };
            counts[index] += 1;
            turns.extend(next_turn(index, counts[index]));
        }
        Ok(blocks(self.0.iter().zip(counts).map(|(offer, count)| (&offer.name, count as u32))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(blocks: Result<Vec<Block>>) -> String {
        let run = |run: &[u32]| format!("{}..{}", run[0], run[0] as usize + run.len());
        let show = |(name, ranks): &Block| {
            let runs = Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b).map(run));
            format!("{name}={}", runs.join(","))
        };
        match blocks {
            Ok(blocks) => blocks.iter().map(show).collect::<Vec<_>>().join(" "),
            Err(error) => format!("{error:#}"),
        }
    }

    fn from_file(text: &str, ranks: Option<u32>) -> String {
        show(Hostfile::parse(text.as_bytes()).and_then(|file| file.share(ranks)))
    }

    #[test]
    fn a_placement_has_a_line_for_each_rank() {
        assert_eq!(
            show(parse_placement("# by hand\r\nb\r\n a \r\n\r\nB # again\rb")),
            "b=0..1,2..4 a=1..2"
        );
        assert!(show(parse_placement("a\n\na:2")).starts_with("line 3: \"a:2\" is no host name"));
        assert_eq!(show(parse_placement("# nothing")), "it places no rank");
    }

    #[test]
    fn listed_hosts_get_equal_blocks_unless_counted() {
        let share = |hosts: &str, ranks| hosts.parse::<HostList>()?.share(ranks);
        assert_eq!(show(share("a, b,c,", 5)), "a=0..2 b=2..4 c=4..5");
        assert_eq!(show(share("a:3,::1,c", 4)), "a=0..3 ::1=3..4");
        for (hosts, ranks) in
            [("a:1,b:1", 3), ("a:4,b", 3), ("a:x", 1), ("-oProxyCommand=x", 1), (",", 1)]
        {
            assert!(share(hosts, ranks).is_err(), "{hosts}");
        }
    }

    #[test]
    fn every_dialect_of_hostfile_means_the_same() {
        for text in [
            "a slots=2\nb slots=1 max_slots=4\n",
            "a:2\nb",
            "a\nb\nA\n",
            "\u{feff}# rack 1\r\n\r\n  a\tSlots = 2 # two\r\nb:1 // one\r\nc slots=0\r\n",
            "a max-slots=2 # two\rb 1\r",
        ] {
            assert_eq!(from_file(text, None), "a=0..2 b=2..3", "{text:?}");
        }
        assert_eq!(
            from_file(
                "me@a:2\nb user=you\nfe80::1%eth0 slots=2\nme@[2001:db8::2]:3\n[::2]\n",
                None
            ),
            "me@a=0..2 you@b=2..3 fe80::1%eth0=3..5 me@2001:db8::2=5..8 ::2=8..9"
        );
    }

    #[test]
    fn slots_fill_in_order_and_overflow_in_proportion() {
        let text = "a slots=4\nb slots=2\nc slots=2 max_slots=3";
        assert_eq!(from_file(text, Some(5)), "a=0..4 b=4..5");
        assert_eq!(from_file(text, Some(12)), "a=0..6 b=6..9 c=9..12");
        assert_eq!(from_file(text, Some(18)), "a=0..10 b=10..15 c=15..18");
        assert_eq!(from_file("a\nb\nc", Some(8)), "a=0..3 b=3..6 c=6..8");
        assert_eq!(
            from_file("a max_slots=2\nb:1 max_slots=2", Some(5)),
            "its max_slots allow 4 ranks, and -n asks for 5"
        );
    }

    #[test]
    fn a_mistake_in_a_hostfile_names_its_line() {
        for (line, message) in [
            ("b slots=four", "\"four\" is no number of ranks"),
            ("b:99999999999", "is no number of ranks"),
            ("b:2 slots=2", "the slots twice"),
            ("b slots=4 max_slots=2", "more than max_slots=2"),
            ("b slot=4", "\"slot\" is none of"),
            ("b c", "a line of its own"),
            ("node[01-04]", "write a range out"),
            ("b,c", "no host name"),
            ("-oProxyCommand", "no host name"),
            ("b user=-o", "no host name"),
            ("$(reboot)@b", "no host name"),
        ] {
            let error = from_file(&format!("a\r\n\r\n{line}\r\n"), None);
            assert!(error.starts_with("line 3: ") && error.contains(message), "{error}");
        }
        assert_eq!(from_file("# nothing\n", Some(1)), "it names no host with a slot");
    }
}
