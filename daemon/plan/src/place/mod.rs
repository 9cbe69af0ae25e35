//! Puts a job's ranks on hosts so that those which talk the most are the closest.
//!
//! The hosts are split where they are farthest apart, and the ranks where they talk the least,
//! until each group has one host. Then single ranks swap places.

mod bisect;

use fastrand::Rng;

use crate::{Error, Settings, Traffic};
use bisect::{Vertex, add_up, bisect};

/// The most ranks that are placed, which is the most that a job has.
pub const MAX_RANKS: usize = 1 << 16;

/// Where ranks can go.
pub struct Hosts<'a> {
    /// How many ranks each host takes. Those without a number share the rest equally.
    pub slots: Vec<Option<usize>>,
    /// The number of networks that traffic between two different hosts crosses, at least 1.
    pub distance: &'a dyn Fn(usize, usize) -> u8,
}

/// How much a placement puts on the network.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Exposure {
    /// The sum of the rates between ranks on different hosts.
    pub between_hosts: f64,
    /// The same, with each rate counted once for each network that it crosses.
    pub cost: f64,
}

/// A host for each rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// By rank, the index of its host.
    pub hosts: Vec<usize>,
    /// What this placement does.
    pub exposure: Exposure,
    /// What filling the hosts in order does, as the launcher would without a placement.
    pub in_order: Exposure,
}

struct Placer<'a> {
    /// By rank: other ranks, with the rate to and from each in whole units.
    talk: Vec<Vec<(usize, i64)>>,
    slots: Vec<usize>,
    distance: &'a dyn Fn(usize, usize) -> u8,
    rng: Rng,
    tries: usize,
}

/// Places the ranks of `traffic`, whose names are rank numbers. Without a count of `ranks`, the
/// highest that it names is the last.
pub fn place(
    traffic: &Traffic,
    ranks: Option<usize>,
    hosts: &Hosts,
    settings: &Settings,
) -> Result<Placement, Error> {
    let limit = ranks.unwrap_or(MAX_RANKS);
    Error::check_count("ranks", limit, MAX_RANKS)?;
    let rank = |name: &String| {
        let rank = name.parse().ok().filter(|&rank: &usize| rank < limit);
        rank.ok_or_else(|| {
            Error::Input(format!("the node {name:?} is not a rank number below {limit}"))
        })
    };
    let rank_of = traffic.names.iter().map(rank).collect::<Result<Vec<_>, _>>()?;
    let ranks = ranks.unwrap_or(rank_of.iter().max().map_or(0, |last| last + 1));
    let flows = traffic.flows.iter().map(|flow| (rank_of[flow.from], rank_of[flow.to], flow.rate));
    let total: f64 = flows.clone().map(|(_, _, rate)| rate).sum();
    let mut talk = vec![Vec::new(); ranks];
    for (from, to, rate) in flows.clone().filter(|(from, to, _)| from != to) {
        let units = (rate / total * 1e14).ceil() as i64;
        talk[from].push((to, units));
        talk[to].push((from, units));
    }
    talk.iter_mut().for_each(add_up);

    let (slots, rng) = (share(&hosts.slots, ranks)?, Rng::with_seed(settings.seed));
    let size = ranks + traffic.flows.len();
    let tries = (settings.effort * (4e5 / size as f64).clamp(2.0, 16.0)).ceil() as usize;
    let mut placer = Placer { talk, slots, distance: hosts.distance, rng, tries };
    let filled =
        placer.slots.iter().enumerate().flat_map(|(host, &slots)| std::iter::repeat_n(host, slots));
    let in_order: Vec<_> = filled.take(ranks).collect();
    let mut placed = vec![0; ranks];
    let usable = (0..placer.slots.len()).filter(|&host| placer.slots[host] > 0);
    placer.divide(usable.collect(), (0..ranks).collect(), &mut placed);
    let steps = (settings.effort * (2e6 + 100.0 * size as f64)) as usize;
    let annealed = placer.anneal(placed.clone(), 0.5, steps);
    let settled = placer.anneal(placed, 0.0, steps);

    let exposure = |placed: &[usize]| {
        let apart =
            flows.clone().map(|(from, to, rate)| (placer.between(placed[from], placed[to]), rate));
        apart.filter(|it| it.0 > 0).fold(
            Exposure { between_hosts: 0.0, cost: 0.0 },
            |sum, (distance, rate)| Exposure {
                between_hosts: sum.between_hosts + rate,
                cost: sum.cost + rate * distance as f64,
            },
        )
    };
    let before = exposure(&in_order);
    let candidates = [in_order, settled, annealed].into_iter();
    let hosts = candidates.min_by_key(|it| exposure(it).cost.to_bits()).unwrap_or_default();
    Ok(Placement { exposure: exposure(&hosts), in_order: before, hosts })
}

/// Each host's slots, once those without a number have shared what the others leave.
fn share(slots: &[Option<usize>], ranks: usize) -> Result<Vec<usize>, Error> {
    let fixed: usize = slots.iter().flatten().map(|&slots| slots.min(ranks)).sum();
    let (mut left, mut open) =
        (ranks.saturating_sub(fixed), slots.iter().filter(|it| it.is_none()).count());
    if left > 0 && open == 0 {
        return Err(Error::Input(format!(
            "the hosts have {fixed} slots, and there are {ranks} ranks"
        )));
    }
    let mut next_share = || {
        let share = left.div_ceil(open);
        (left, open) = (left - share, open - 1);
        share
    };
    Ok(slots.iter().map(|slots| slots.unwrap_or_else(&mut next_share).min(ranks)).collect())
}

impl Placer<'_> {
    fn between(&self, a: usize, b: usize) -> i64 {
        if a == b { 0 } else { (self.distance)(a, b).max(1).into() }
    }

    fn room(&self, hosts: &[usize]) -> usize {
        hosts.iter().map(|&host| self.slots[host]).sum()
    }

    /// Two groups that lie apart if some do, and otherwise have about as many slots.
    fn split_hosts(&self, mut hosts: Vec<usize>) -> [Vec<usize>; 2] {
        let farthest =
            |from| hosts.iter().copied().max_by_key(|&it| self.between(from, it)).unwrap_or(from);
        let (a, b) = (farthest(farthest(hosts[0])), farthest(hosts[0]));
        let leaning = |host| self.between(host, a).max(1) - self.between(host, b).max(1);
        hosts.sort_by_key(|&host| leaning(host));
        let (total, mut before) = (self.room(&hosts), 0);
        let cut = (1..hosts.len()).min_by_key(|&cut| {
            before += self.slots[hosts[cut - 1]];
            (leaning(hosts[cut - 1]) == leaning(hosts[cut]), total.abs_diff(2 * before))
        });
        let second = hosts.split_off(cut.unwrap_or(1));
        [hosts, second]
    }

    /// Places `ranks`, which are sorted, on `hosts`. Until a rank has its own host, `placed` has
    /// the first of its group's, which tells other ranks roughly where it will be.
    fn divide(&mut self, hosts: Vec<usize>, ranks: Vec<usize>, placed: &mut [usize]) {
        if hosts.len() == 1 || ranks.is_empty() {
            return ranks.iter().for_each(|&rank| placed[rank] = hosts[0]);
        }
        let groups = self.split_hosts(hosts);
        let [first, second] = [groups[0][0], groups[1][0]];
        let vertex = |&rank: &usize| {
            let mut vertex = Vertex { size: 1, ..Vertex::default() };
            for &(other, rate) in &self.talk[rank] {
                let from = |host| rate * self.between(host, placed[other]);
                match ranks.binary_search(&other) {
                    Ok(index) => vertex.edges.push((index, rate * self.between(first, second))),
                    Err(_) => vertex.pull += from(second) - from(first),
                }
            }
            vertex
        };
        let graph: Vec<_> = ranks.iter().map(vertex).collect();
        let rooms = [self.room(&groups[0]), self.room(&groups[1])];
        let sizes = ranks.len().saturating_sub(rooms[1])..=rooms[0].min(ranks.len());
        let mut halves = [Vec::new(), Vec::new()];
        for (rank, is_first) in
            ranks.into_iter().zip(bisect(&graph, &sizes, self.tries, &mut self.rng))
        {
            halves[usize::from(!is_first)].push(rank);
            placed[rank] = if is_first { first } else { second };
        }
        drop(graph);
        groups.into_iter().zip(halves).for_each(|(hosts, ranks)| self.divide(hosts, ranks, placed));
    }

    /// Moves ranks, mostly to their partners' hosts, in exchange for another unless a slot is free.
    /// At first it accepts a loss of about `heat` times the mean rate, and in the end none.
    fn anneal(&mut self, mut placed: Vec<usize>, heat: f64, all_steps: usize) -> Vec<usize> {
        let rates = self.talk.iter().flatten().map(|&(_, rate)| rate as f64);
        let heat = heat * rates.clone().sum::<f64>() / rates.count().max(1) as f64;
        let mut steps = all_steps;
        let mut residents = vec![Vec::new(); self.slots.len()];
        placed.iter().enumerate().for_each(|(rank, &host)| residents[host].push(rank));
        while steps > 0 {
            steps -= 1;
            let rank = self.rng.usize(..placed.len());
            let Some(&(partner, _)) = self.rng.choice(&self.talk[rank]) else { continue };
            let anywhere = (self.rng.u8(..8) == 0).then(|| self.rng.usize(..self.slots.len()));
            let (here, there) = (placed[rank], anywhere.unwrap_or(placed[partner]));
            if here == there || self.slots[there] == 0 {
                continue;
            }
            let slot = self.rng.usize(..self.slots[there]);
            let other = residents[there].get(slot).copied();
            let rise = |mover: usize, from, to| -> i64 {
                let stayers =
                    self.talk[mover].iter().filter(|it| it.0 != rank && Some(it.0) != other);
                stayers
                    .map(|&(it, rate)| {
                        rate * (self.between(to, placed[it]) - self.between(from, placed[it]))
                    })
                    .sum()
            };
            steps = steps
                .saturating_sub(self.talk[rank].len() + other.map_or(0, |it| self.talk[it].len()));
            let rise = rise(rank, here, there) + other.map_or(0, |other| rise(other, there, here));
            let heat = heat * (steps as f64 / all_steps as f64 - 0.1).max(0.0);
            if rise > 0 && rise as f64 > -heat * (1.0 - self.rng.f64()).ln() {
                continue;
            }
            residents[here].retain(|&it| it != rank);
            residents[there].push(rank);
            placed[rank] = there;
            if let Some(other) = other {
                residents[there].swap_remove(slot);
                residents[here].push(other);
                placed[other] = here;
            }
            steps = steps.saturating_sub(residents[here].len() / 16);
        }
        placed
    }
}
