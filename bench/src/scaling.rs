//! `simulate`: the library's own rounds on a modelled network, for groups larger than any machine here.
//!
//! A note takes a fixed delay on the wire, and costs its sender and its receiver a fixed time each,
//! one note after another. All members start together, and a round lasts until the last has its result.

use crate::report::{show_time, table};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use unisono::Rank;
use unisono::rounds::{Circuit, Letter, MODULE_GROUPS, Switchboard, Tree};
use unisono_drivers::Nanos;
use unisono_drivers::module::bundle::{self, Run};
use unisono_uapi::group::{Element, Head, Op, Signature, Verb};
use zerocopy::FromBytes;

const GROUP: u64 = 1;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    model: Model,
    /// Also draw the times, as an SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::Args)]
struct Model {
    /// The wire's one-way delay
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    delay_ns: Nanos,
    /// What it costs to send a note, and to receive one
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(..=1_000_000_000))]
    cost_ns: Nanos,
}

impl Model {
    /// The time of an 8-byte sum.
    fn round(self, size: u32, tree: Tree) -> Result<Nanos> {
        let circuit = Arc::new(Circuit::new((0..size).map(Rank).collect(), tree, &[], false));
        let (mut members, mut wire) = (Vec::new(), BTreeMap::new());
        let send =
            |from: u32, member: &mut Switchboard, clock: &mut Nanos, wire: &mut BTreeMap<_, _>| {
                for Letter { to, bytes, .. } in member.mail.letters.drain(..) {
                    *clock += self.cost_ns;
                    wire.insert((*clock + self.delay_ns, from, to), bytes);
                }
            };
        for own in 0..size {
            let (mut member, mut clock) = (Switchboard::new(Rank(own), MODULE_GROUPS), 0);
            let signature =
                Signature::new(Verb::Allreduce, Some(Op::Sum), Some(Element::U64), 0, 0);
            let body = &u64::from(own).to_ne_bytes();
            let run =
                Run { members: own..own + 1, signature, declared: 8, is_overlaid: true, body };
            member.open(GROUP, own, circuit.clone());
            member.wire(GROUP);
            member.contribute(GROUP, |bundle| run.write(bundle));
            send(own, &mut member, &mut clock, &mut wire);
            members.push((member, clock));
        }
        while let Some(((arrival, from, to), note)) = wire.pop_first() {
            let ((member, clock), (head, body)) = (
                &mut members[to.index()],
                Head::read_from_prefix(&note).ok().context("a note is cut short")?,
            );
            *clock = arrival.max(*clock) + self.cost_ns;
            member.hear(Rank(from), head, body);
            send(to.0, member, clock, &mut wire);
        }
        let sum = (0..u64::from(size)).sum::<u64>().to_ne_bytes();
        let has_sum = |member: &Switchboard| matches!(member.result(GROUP, 0), Some(Ok(result)) if bundle::runs(result).map(|run| run.body).eq([&sum]));
        ensure!(members.iter().all(|(member, _)| has_sum(member)), "a member lacks the sum");
        Ok(members.iter().map(|(_, clock)| *clock).max().unwrap_or(0))
    }
}

fn tree(size: u32) -> Tree {
    Tree::of_clusters(size, [])
}

pub fn show(&Options { model, ref plot }: &Options) -> Result<()> {
    let ways = [
        ("tree of modules", tree as fn(_) -> _),
        ("one module", Tree::flat),
        ("recursive doubling", Tree::exchange),
    ];
    let mut lines = ways.map(|(name, _)| (name, Vec::new()));
    let mut rows = Vec::new();
    for size in (1..=12).map(|power| 1 << power) {
        let row = rows.push_mut(vec![u32::to_string(&size)]);
        for ((_, tree), (_, points)) in ways.iter().zip(&mut lines) {
            let time = model.round(size, tree(size))? as f64;
            points.push((size.into(), time));
            row.push(show_time(time));
        }
    }
    let (delay, cost) = (show_time(model.delay_ns as f64), show_time(model.cost_ns as f64));
    let caption = format!("A simulated 8-byte sum: {delay} on the wire, {cost} a frame");
    let header = ["members"].into_iter().chain(ways.map(|way| way.0)).map(Into::into).collect();
    println!("{caption}.\n\n{}", table(header, rows.into_iter()));
    let Some(path) = plot else { return Ok(()) };
    let svg = crate::plot::time_by(&lines, &caption, ("members", &|size| size.to_string()))?;
    std::fs::write(path, svg).with_context(|| format!("writing {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use unisono::rounds::FAN_IN;

    #[test]
    fn a_rounds_time_grows_only_with_the_trees_depth_and_the_cost_of_frames() {
        for (size, depth) in [(3, 1), (16, 1), (33, 2), (256, 2), (1000, 3), (4096, 3)] {
            let time = |cost_ns| Model { delay_ns: 1000, cost_ns }.round(size, tree(size)).unwrap();
            assert_eq!(time(0), 2 * depth * 1000, "{size} members");
            assert!(
                (1..=2 * depth * (FAN_IN as u64 + 1) * 10).contains(&(time(10) - time(0))),
                "{size} members"
            );
        }
        let free = Model { delay_ns: 1000, cost_ns: 0 };
        let trips =
            [tree(2), Tree::flat(4096), Tree::exchange(4096)].into_iter().zip([2, 4096, 4096]);
        assert_eq!(
            trips.map(|(tree, size)| free.round(size, tree).unwrap()).collect::<Vec<_>>(),
            [1000, 2000, 12_000]
        );
    }
}
