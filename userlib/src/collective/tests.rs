//! Groups over a simulated network, in virtual time, while packets, modules and members are lost.

use super::{CircleId, Rule, TaskId, Work};
use crate::matching::Pattern;
use crate::protocol::{Engine, Region};
use crate::{Any, Context, Error, Gone};
use fastrand::Rng;
use std::collections::VecDeque;
use unisono_drivers::module::overlay::{Kernel, left_subtree};
use unisono_drivers::reliable::Reliable;
use unisono_drivers::sim::{Faults, Network, SimLink};
use unisono_drivers::{Flush, Link, Nanos, Transport};
use unisono_uapi::Rank;
use unisono_uapi::group::{Element, Op, Verb};

const TIME_LIMIT: Nanos = 600_000_000_000;

/// A float that shows a member counted twice, left out, or added in another order.
fn contribution(rank: Rank, operation: u64, at: usize) -> f64 {
    let mut rng = Rng::with_seed(super::mix([rank.0.into(), operation, at as u64]));
    (rng.f64() + 1.0) * f64::from(1 << rng.u32(..20))
}

fn sum(members: &[Rank], operation: u64, at: usize) -> f64 {
    let [only] = members else {
        let (left, right) = members.split_at(left_subtree(members.len()));
        return sum(left, operation, at) + sum(right, operation, at);
    };
    contribution(*only, operation, at)
}

/// A rank that sums vectors of the given lengths, or a daemon's module.
struct Node {
    engine: Engine<Reliable<SimLink>>,
    /// Present while it has operations to run, or a group to shrink.
    circle: Option<CircleId>,
    members: Vec<Rank>,
    lengths: Vec<usize>,
    most_in_flight: usize,
    started: usize,
    in_flight: VecDeque<(TaskId, u64, Vec<f64>)>,
    completed: u64,
    has_failed: bool,
    /// The survivors and the operations that all have completed, if it went to shrink.
    shrunk: Option<Option<(Vec<u32>, u64)>>,
    is_dead: bool,
}

impl Node {
    fn step(&mut self) -> bool {
        self.engine.attend();
        let mut has_moved = self.engine.progress(Flush::All);
        let Some(circle) = self.circle else { return has_moved };
        while let Some((id, operation, sums)) =
            self.in_flight.pop_front_if(|it| self.engine.groups().is_done(it.0))
        {
            has_moved = true;
            match self.engine.groups().collect(id) {
                Ok(()) => {
                    assert!(
                        (0..)
                            .zip(sums)
                            .all(|(at, total)| total == sum(&self.members, operation, at))
                    );
                    self.completed += u64::from(!self.has_failed && self.shrunk.is_none());
                }
                Err(
                    Error::PeerGone { .. }
                    | Error::Incomplete(_)
                    | Error::MemberLeft(_)
                    | Error::Disagreement(_),
                ) => self.has_failed = true,
                Err(error) => panic!("{error}"),
            }
        }
        while !self.has_failed
            && self.started < self.lengths.len()
            && self.in_flight.len() < self.most_in_flight
        {
            self.start(circle);
            has_moved = true;
        }
        if self.in_flight.is_empty() && self.shrunk.is_some() {
            self.engine.leave(circle, true);
            self.circle = None;
        } else if self.in_flight.is_empty() {
            // One that got every result cannot know that the others did, so all go to shrink.
            let Some(outcome) = self.engine.shrink(circle) else { return has_moved };
            self.circle = outcome.as_ref().ok().map(|survivors| survivors.circle);
            self.shrunk = Some(outcome.ok().map(|it| (it.members, it.by_all)));
            let survivors = self.shrunk.iter().flatten().flat_map(|verdict| &verdict.0);
            self.members = survivors.map(|&member| Rank(member)).collect();
            (self.lengths, self.started, self.has_failed) = (vec![1], 0, false);
            return true;
        }
        has_moved
    }

    fn start(&mut self, circle: CircleId) {
        let (rank, operation) = (self.engine.core.rank, self.started as u64);
        let mut data: Vec<_> =
            (0..self.lengths[self.started]).map(|at| contribution(rank, operation, at)).collect();
        let (region, rule) =
            (Region::of_mut(&mut data), Rule::Module(Op::Sum, Kernel::new(Op::Sum, Element::F64)));
        let work = Work {
            rule: Some(rule),
            ..Work::new(Verb::Allreduce, Some(Element::F64), region, region)
        };
        // SAFETY: the vector is kept until the operation is done, or the node is never run again.
        let id = unsafe { self.engine.start_task(circle, work) };
        self.in_flight.push_back((id, operation, data));
        self.started += 1;
    }
}

struct Job {
    network: Network,
    size: usize,
    nodes: Vec<Node>,
    /// When which node learns of whose loss.
    notices: Vec<(Nanos, usize, Rank, Gone)>,
    /// Idle nodes poll, and do not send their acknowledgements to go to sleep.
    spins: bool,
}

impl Job {
    fn new(
        seed: u64,
        faults: Faults,
        hosts: Vec<u32>,
        daemons: usize,
        lengths: &[usize],
        in_flight: usize,
    ) -> Self {
        let (size, peers) = (hosts.len(), hosts.len() + daemons);
        let network = Network::new(seed, peers, 1472, faults);
        let node = |rank: Rank| {
            let mut engine =
                Engine::new(network.transport(seed, rank, false), rank, &vec![1000; peers], None);
            engine.place(hosts.clone());
            Node {
                circle: (rank.index() < size).then(|| engine.world()),
                engine,
                members: (0..size as u32).map(Rank).collect(),
                lengths: lengths.into(),
                most_in_flight: in_flight,
                started: 0,
                in_flight: VecDeque::new(),
                completed: 0,
                has_failed: false,
                shrunk: None,
                is_dead: false,
            }
        };
        Self {
            nodes: (0..peers as u32).map(Rank).map(node).collect(),
            network,
            size,
            notices: Vec::new(),
            spins: false,
        }
    }

    fn random(seed: u64, rng: &mut Rng, daemons: usize) -> Self {
        let faults = Faults {
            loss: (seed % 4) as f64 * 0.05,
            duplication: rng.f64() * 0.2,
            reordering: rng.f64() * 0.3,
            corruption: 0.0,
            delay: rng.u64(500..100_000),
        };
        let mut hosts: Vec<_> =
            (0..rng.u32(3..=9)).map(|rank| if rank < 3 { rank } else { rng.u32(..5) }).collect();
        rng.shuffle(&mut hosts);
        let lengths: Vec<_> =
            (0..16).map(|_| [1, 1, 1, 3, 3, 200, 200, 600][rng.usize(..8)]).collect();
        Self::new(seed, faults, hosts, daemons, &lengths, rng.usize(1..=6))
    }

    fn describe(&mut self) -> String {
        let line = |Node { engine, circle, completed, shrunk, .. }: &mut Node| {
            let groups = engine.groups.as_ref().map(|groups| groups.report(&engine.core));
            let messages: Vec<_> =
                engine.core.operations(false).map(|it| (it.stage, it.peer)).collect();
            format!(
                "{}: {circle:?} {completed} {shrunk:?} {groups:?} {messages:?}\n",
                engine.core.rank
            )
        };
        self.living().map(line).collect()
    }

    fn living(&mut self) -> impl Iterator<Item = &mut Node> {
        self.nodes.iter_mut().filter(|node| !node.is_dead)
    }

    fn run_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        while !is_over(self) {
            let now = self.network.now();
            assert!(now < TIME_LIMIT, "it hangs:\n{}", self.describe());
            for (_, node, lost, cause) in self.notices.extract_if(.., |notice| notice.0 <= now) {
                self.nodes[node].engine.peer_left(lost, cause);
            }
            let has_moved = self.living().fold(false, |has_moved, node| node.step() | has_moved);
            for node in self.nodes.iter_mut().filter(|node| node.is_dead) {
                while node.engine.transport.link_mut().recv(|_| ()).is_some() {}
            }
            if has_moved || self.spins {
                self.network.advance(if has_moved { 0 } else { 200 });
                continue;
            }
            let timers: Vec<_> = self.living().map(|node| node.engine.arm()).collect();
            let notices = self.notices.iter().map(|notice| Some(notice.0 - now));
            let sleep =
                timers.into_iter().chain(notices).chain([self.network.until_next_arrival()]);
            self.network.advance(sleep.flatten().min().unwrap_or(250_000_000).max(200));
            self.living().for_each(|node| node.engine.transport.disarm());
        }
    }

    /// Runs until some member has got a random way, which leaves the others in mid-round.
    fn run_a_while(&mut self, rng: &mut Rng) {
        let goal = self.nodes.iter().map(|node| node.completed).max().unwrap_or(0) + rng.u64(..7);
        self.run_until(|job| {
            job.nodes.iter().any(|node| {
                node.completed >= goal.min(14) || node.shrunk.is_some() || node.has_failed
            })
        });
        let moment = self.network.now() + rng.u64(..100_000) * rng.u64(..2);
        self.run_until(|job| job.network.now() >= moment);
    }

    fn finish(&mut self) {
        self.run_until(|job| job.nodes.iter().all(|node| node.is_dead || node.circle.is_none()));
        let leftover = Pattern::new(Any.into(), Any.within(Context::GROUPS));
        assert!(self.living().all(|node| node.engine.core.find(leftover).is_none()));
    }

    /// Each other node notices in its own time, and the launcher says how it ended later still.
    fn kill(&mut self, victim: usize, rng: &mut Rng) {
        self.nodes[victim].is_dead = true;
        for node in 0..self.nodes.len() {
            let at = self.network.now() + rng.u64(..1_000_000);
            self.notices.push((at, node, Rank(victim as u32), Gone::Disconnected));
            if victim < self.size {
                self.notices.push((
                    at + rng.u64(..5_000_000),
                    node,
                    Rank(victim as u32),
                    Gone::Died,
                ));
            }
        }
    }

    /// What the survivors that went on have agreed, which must be one thing.
    fn verdict(&self) -> Option<&(Vec<u32>, u64)> {
        let mut verdicts = self
            .nodes
            .iter()
            .filter(|it| !it.is_dead)
            .filter_map(|it| it.shrunk.as_ref()?.as_ref());
        let first = verdicts.next()?;
        assert!(verdicts.all(|other| other == first));
        let completed = first.0.iter().map(|&member| self.nodes[member as usize].completed);
        assert_eq!(completed.min(), Some(first.1));
        Some(first)
    }
}

/// A member finds no majority for a takeover, or a shrink, that the others carry with its report.
const RARE_SEEDS: [u64; 2] = [40_358, 51_664];

fn for_each_seed(count: u64, simulate: impl Fn(u64, &mut Rng) + std::panic::RefUnwindSafe) {
    for seed in unisono_drivers::sim::seeds(count).chain(RARE_SEEDS) {
        let outcome = std::panic::catch_unwind(|| simulate(seed, &mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

#[test]
fn each_contribution_counts_once_under_loss_while_modules_are_killed_in_mid_round() {
    for_each_seed(1000, |seed, rng| {
        let mut job = Job::random(seed, rng, 2);
        let mut victims = [job.size, job.size + 1];
        victims.rotate_left(usize::from(seed % 8 == 0));
        for &victim in &victims[..rng.usize(1..=2)] {
            job.run_a_while(rng);
            job.kill(victim, rng);
        }
        job.finish();
        assert_eq!(job.verdict(), Some(&((0..job.size as u32).collect(), 16)));
        assert!(job.nodes.iter().all(|node| !node.has_failed));
    });
}

#[test]
fn when_members_die_the_rest_get_the_one_result_or_an_error_and_agree_how_to_go_on() {
    for_each_seed(1000, |seed, rng| {
        let mut job = Job::random(seed, rng, seed as usize % 3);
        for _ in 0..rng.u32(1..=3) {
            job.run_a_while(rng);
            job.kill(rng.usize(..job.nodes.len()), rng);
        }
        job.finish();
        let survivors = job.nodes[..job.size].iter().filter(|node| !node.is_dead);
        assert!(survivors.clone().all(|node| node.shrunk.as_ref().is_some_and(Option::is_some)));
        // One that died during the council may still be listed.
        let listed = job.verdict().map_or(&[][..], |verdict| &verdict.0);
        assert!(survivors.clone().all(|node| listed.contains(&node.engine.core.rank.0)));
    });
}

#[test]
fn a_partition_gives_no_round_two_results_and_only_a_majority_goes_on() {
    for_each_seed(1000, |seed, rng| {
        let mut job = Job::random(seed, rng, seed as usize % 3);
        job.run_a_while(rng);
        let (apart, rest): (Vec<_>, Vec<_>) =
            (0..job.nodes.len() as u32).map(Rank).partition(|_| rng.bool());
        job.network.partition(&apart);
        // One that heals leaves only some pairs sure that the other is lost.
        let (began, heals) = (job.network.now(), rng.bool());
        for (&a, &b) in apart.iter().flat_map(|a| rest.iter().map(move |b| (a, b))) {
            for (node, lost) in
                [(a, b), (b, a)].into_iter().take(if heals && rng.u8(..4) > 0 { 0 } else { 2 })
            {
                let cause = Gone::Broken("its host is silent".into());
                job.notices.push((began + rng.u64(..20_000_000), node.index(), lost, cause));
            }
        }
        if heals {
            job.run_until(|job| job.network.now() > began + 10_000_000);
            job.network.partition(&[]);
        }
        job.finish();
        let verdict = job.verdict();
        assert!(verdict.is_none_or(|(members, _)| 2 * members.len() > job.size));
        let has_majority =
            |side: &[Rank]| 2 * side.iter().filter(|it| it.index() < job.size).count() > job.size;
        assert!(heals || verdict.is_some() || !(has_majority(&apart) || has_majority(&rest)));
    });
}

#[test]
fn in_back_to_back_rounds_a_member_sends_one_packet_and_gets_one_acknowledgements_included() {
    // The ranks that host no module, in an exchange, under a member's module and under a daemon's.
    for (size, daemons, leaves) in [(2, 0, 0..2), (8, 0, 1..8), (8, 1, 0..8)] {
        let faults = Faults { delay: 2000, ..Faults::default() };
        let mut job = Job::new(0, faults, (0..size).collect(), daemons, &[1; 1100], 1);
        job.spins = true;
        let mut counts_at = |operations| {
            job.run_until(|job| leaves.clone().all(|leaf| job.nodes[leaf].completed >= operations));
            let counters = leaves.clone().map(|leaf| job.nodes[leaf].engine.transport.counters());
            counters.map(|it| (it.packets_sent, it.packets_received)).collect::<Vec<_>>()
        };
        let (before, after) = (counts_at(50), counts_at(1050));
        assert!(
            before.iter().zip(&after).all(|(a, b)| (b.0 - a.0, b.1 - a.1) == (1000, 1000)),
            "{before:?} {after:?}"
        );
    }
}
