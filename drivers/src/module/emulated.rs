//! The module in software: for each group, slots of two banks that collect a round's contributions.

use super::bundle::{self, Merger};
use super::{Above, Fault, Full, Module, Outlet, Wiring};
use foldhash::HashMap;
use std::ops::Range;
use unisono_uapi::Rank;
use unisono_uapi::group::{self, BANKS, Head, Topic};

/// A bank gives back any more memory than this when its round ends.
const BANK_BYTES_KEPT: usize = 32 << 10;
/// The most that all open rounds of a module hold. One of a thousand members holds up to 4 MiB.
const MOST_HELD_BYTES: usize = 128 << 20;

/// One round on its way through.
#[derive(Debug, Default)]
struct Bank {
    epoch: u16,
    /// The round that it holds or waits for. A late copy of an earlier one cannot pass for it.
    round: u64,
    /// A bit for each port that has contributed.
    arrived: Vec<u64>,
    /// How many of those are below.
    from_below: usize,
    /// The steps above for which the overlay has been sent.
    steps: usize,
    /// The bundles, where each port's lies, and where the overlay so far does.
    pile: Vec<u8>,
    spans: Vec<Range<usize>>,
    overlay: Range<usize>,
}

impl Bank {
    fn has(&self, port: usize) -> bool {
        self.arrived[port / 64] >> (port % 64) & 1 == 1
    }

    fn is_open(&self) -> bool {
        !self.pile.is_empty()
    }

    fn keep(&mut self, bundle: &[u8]) -> Range<usize> {
        self.pile.extend_from_slice(bundle);
        self.pile.len() - bundle.len()..self.pile.len()
    }

    fn recycle(&mut self) {
        (self.round, self.from_below, self.steps) = (self.round + BANKS as u64, 0, 0);
        self.arrived.fill(0);
        self.pile.clear();
        self.pile.shrink_to(BANK_BYTES_KEPT);
    }
}

/// A module's part in one group.
#[derive(Debug)]
struct Node {
    group: u64,
    epoch: u16,
    members: u32,
    /// Those below, and then those above.
    ports: Vec<Rank>,
    port_of: HashMap<Rank, usize>,
    below: usize,
    has_parent: bool,
    lost: Vec<usize>,
    /// The first round that cannot end.
    failed_from: u64,
    banks: [Bank; BANKS],
}

/// What nodes share while they merge.
#[derive(Debug, Default)]
struct Bench {
    merger: Merger,
    merged: Vec<u8>,
}

impl Node {
    fn new(wiring: Wiring, first_round: u64) -> Self {
        let (ports, has_parent) = (wiring.ports(), matches!(wiring.above, Above::Parent(_)));
        let Wiring { group, epoch, members, below, .. } = wiring;
        let banks = std::array::from_fn(|index| Bank {
            epoch,
            round: first_round + (index as u64).wrapping_sub(first_round) % BANKS as u64,
            arrived: vec![0; ports.len().div_ceil(64)],
            spans: vec![0..0; ports.len()],
            ..Bank::default()
        });
        let port_of = ports.iter().copied().zip(0..).collect();
        let (below, lost, failed_from) = (below.len(), Vec::new(), u64::MAX);
        Self { group, epoch, members, ports, port_of, below, has_parent, lost, failed_from, banks }
    }

    /// A member's own exchange with one neighbour, which takes none of the module's slots.
    fn is_exempt(&self, host: Rank) -> bool {
        self.below <= 2 && self.ports[..self.below].contains(&host)
    }

    fn head(&self, topic: Topic, round: u64) -> Head {
        Head::new(topic, self.group, self.epoch, round)
    }

    fn fail(&mut self, round: u64, culprit: Rank, outlet: &mut impl Outlet) {
        if round < self.failed_from {
            self.failed_from = round;
            let (head, body) = (self.head(Topic::Failure, round), group::encode(&culprit));
            self.ports.iter().for_each(|&port| outlet.emit(port, head, &body));
        }
    }

    fn fail_if_doomed(&mut self, index: usize, outlet: &mut impl Outlet) {
        let bank = &self.banks[index];
        if let Some(&port) = self.lost.iter().find(|&&port| bank.is_open() && !bank.has(port)) {
            self.fail(bank.round, self.ports[port], outlet);
        }
    }

    fn take(
        &mut self,
        port: usize,
        head: Head,
        body: &[u8],
        bench: &mut Bench,
        outlet: &mut impl Outlet,
    ) -> Result<(), Fault> {
        let round = head.round.get();
        let index = round as usize % BANKS;
        let bank = &mut self.banks[index];
        if head.epoch.get() != bank.epoch || round < bank.round || round >= self.failed_from {
            return Ok(());
        }
        if round > bank.round {
            return Err("it has more rounds open than there are slots");
        }
        if bank.has(port) {
            return Ok(());
        }
        let count = bundle::check(body, self.members)?;
        let is_result = self.has_parent && port == self.below;
        if is_result != (head.topic() == Some(Topic::Result)) || is_result && bank.steps == 0 {
            return Err("it sent a group note out of turn");
        }
        if is_result {
            return self.finish(index, count, body, outlet);
        }
        bank.arrived[port / 64] |= 1 << (port % 64);
        bank.spans[port] = bank.keep(body);
        bank.from_below += usize::from(port < self.below);
        if bank.from_below == self.below {
            self.climb(index, bench, outlet)?;
        }
        self.fail_if_doomed(index, outlet);
        Ok(())
    }

    /// Takes a round that is complete below through as many steps above as it can.
    fn climb(
        &mut self,
        index: usize,
        bench: &mut Bench,
        outlet: &mut impl Outlet,
    ) -> Result<(), Fault> {
        let Bench { merger, merged } = bench;
        loop {
            let bank = &mut self.banks[index];
            let next_port = self.below + bank.steps;
            let count = if bank.steps == 0 {
                let spans = bank.spans[..self.below].iter().cloned();
                merger.merge(&bank.pile, spans, self.members, merged)?
            } else if bank.has(next_port - 1) {
                let spans = [bank.overlay.clone(), bank.spans[next_port - 1].clone()];
                merger.merge(&bank.pile, spans.into_iter(), self.members, merged)?
            } else {
                return Ok(());
            };
            let Some(&next) = self.ports.get(next_port) else {
                return self.finish(index, count, merged, outlet);
            };
            outlet.emit(
                next,
                Head::new(Topic::Contribution, self.group, self.epoch, bank.round),
                merged,
            );
            bank.steps += 1;
            if !self.has_parent {
                bank.overlay = bank.keep(merged);
            }
        }
    }

    fn finish(
        &mut self,
        index: usize,
        count: u32,
        result: &[u8],
        outlet: &mut impl Outlet,
    ) -> Result<(), Fault> {
        if count != self.members {
            return Err("it left a member out of a round");
        }
        let head = self.head(Topic::Result, self.banks[index].round);
        self.ports[..self.below].iter().for_each(|&port| outlet.emit(port, head, result));
        self.banks[index].recycle();
        Ok(())
    }
}

/// An emulated module.
#[derive(Debug)]
pub struct Emulated {
    /// The rank inside which it runs.
    host: Rank,
    nodes: HashMap<u64, Node>,
    free_groups: usize,
    held_bytes: usize,
    bench: Bench,
}

impl Emulated {
    /// The module inside `host`, with slots for `groups` groups.
    pub fn new(host: Rank, groups: usize) -> Self {
        Self {
            host,
            nodes: HashMap::default(),
            free_groups: groups,
            held_bytes: 0,
            bench: Bench::default(),
        }
    }
}

impl Module for Emulated {
    fn admit(&mut self, wiring: Wiring, round: u64) -> Result<(), Full> {
        self.dismiss(wiring.group);
        let node = Node::new(wiring, round);
        if !node.is_exempt(self.host) {
            self.free_groups = self.free_groups.checked_sub(1).ok_or(Full)?;
        }
        self.nodes.insert(node.group, node);
        Ok(())
    }

    fn dismiss(&mut self, group: u64) {
        if let Some(node) = self.nodes.remove(&group) {
            self.free_groups += usize::from(!node.is_exempt(self.host));
            self.held_bytes -= node.banks.iter().map(|bank| bank.pile.len()).sum::<usize>();
        }
    }

    fn take(
        &mut self,
        from: Rank,
        head: Head,
        body: &[u8],
        outlet: &mut impl Outlet,
    ) -> Result<(), Fault> {
        let node = self.nodes.get_mut(&head.group.get());
        let Some(node) = node.filter(|node| node.epoch == head.epoch.get()) else { return Ok(()) };
        if head.topic() == Some(Topic::Failure) {
            node.fail(head.round.get(), group::decode(body)?, outlet);
            return Ok(());
        }
        let port =
            *node.port_of.get(&from).ok_or("it contributed to a module that is not its own")?;
        let held = |node: &Node| node.banks[head.round.get() as usize % BANKS].pile.len();
        let others = self.held_bytes - held(node);
        let verdict = match self.held_bytes + body.len() <= MOST_HELD_BYTES {
            true => node.take(port, head, body, &mut self.bench, outlet),
            false => Err("its contribution takes a module past its 128 MiB"),
        };
        self.held_bytes = others + held(node);
        verdict.inspect_err(|_| node.fail(head.round.get(), from, outlet))
    }

    fn lose(&mut self, group: u64, rank: Rank, outlet: &mut impl Outlet) {
        if let Some(node) = self.nodes.get_mut(&group)
            && let Some(&port) = node.port_of.get(&rank)
            && !node.lost.contains(&port)
        {
            node.lost.push(port);
            (0..BANKS).for_each(|index| node.fail_if_doomed(index, outlet));
        }
    }

    fn awaited(&self, group: u64, each: &mut dyn FnMut(Rank)) {
        let Some(node) = self.nodes.get(&group) else { return };
        let open = node.banks.iter().filter(|bank| bank.is_open() && bank.round < node.failed_from);
        if let Some(oldest) = open.min_by_key(|bank| bank.round) {
            let missing = node.ports.iter().enumerate().filter(|&(port, _)| !oldest.has(port));
            missing.for_each(|(_, &rank)| each(rank));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::bundle::Run;
    use super::*;
    use unisono_uapi::group::{Element, Op, SLOTS, Signature, Verb};

    /// No reliable transport stands in between here, as none would before a switch.
    #[test]
    fn late_duplicates_reordering_and_old_epochs_change_no_result() {
        for seed in crate::sim::seeds(200) {
            let (mut rng, mut module) =
                (fastrand::Rng::with_seed(seed), Emulated::new(Rank(99), 1));
            let (below, above) = ((0..5).map(Rank).collect(), Above::Peers(Vec::new()));
            module.admit(Wiring { group: 7, epoch: 1, members: 5, below, above }, 0).unwrap();
            let (mut sums, mut sent) = (std::collections::BTreeMap::new(), Vec::new());
            while sums.len() < 100 {
                let oldest_open = (0..).find(|round| !sums.contains_key(round)).unwrap();
                let fresh = (rng.u32(..5), oldest_open + rng.u64(..SLOTS), rng.u16(..4).min(1));
                sent.push(fresh);
                let (member, round, epoch) =
                    if rng.bool() { fresh } else { sent[rng.usize(..sent.len())] };
                let body = &((round + 1000 * u64::from(1 - epoch)) << (12 * member)).to_ne_bytes();
                let signature =
                    Signature::new(Verb::Allreduce, Some(Op::Sum), Some(Element::U64), 0, 0);
                let mut bundle = Vec::new();
                Run {
                    members: member..member + 1,
                    signature,
                    declared: 8,
                    is_overlaid: true,
                    body,
                }
                .write(&mut bundle);
                let mut outlet = |to: Rank, head: Head, result: &[u8]| {
                    let sum = u64::from_ne_bytes(
                        bundle::runs(result).next().unwrap().body.try_into().unwrap(),
                    );
                    assert!(to != Rank(0) || sums.insert(head.round.get(), sum).is_none());
                };
                module
                    .take(
                        Rank(member),
                        Head::new(Topic::Contribution, 7, epoch, round),
                        &bundle,
                        &mut outlet,
                    )
                    .unwrap();
            }
            assert!(
                sums.iter().all(|(round, sum)| *sum == round * 0x001_001_001_001_001),
                "seed {seed}"
            );
        }
    }
}
