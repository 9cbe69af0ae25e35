//! Composite clusters: a tree of sub-clusters that act as one, or each on a task of its own.

use super::{Call, Concatenation, DUPLICATE, Group, Shape};
use crate::collective::Layout;
use crate::{Error, Result};
use foldhash::HashMap;
use unisono_uapi::Rank;

/// The deepest that a member's place may lie.
const MOST_LEVELS: usize = 16;

/// How a cluster's members work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Together, with the tree of modules acting as one.
    Synchronous,
    /// Together, on one module.
    Flat,
    /// Each sub-cluster on its own task.
    Autonomous,
}

/// What a leader tells its cluster.
#[derive(Clone, Copy, Debug)]
pub enum Order<'a> {
    /// Work in [`Mode::Synchronous`].
    Synchronize,
    /// Work in [`Mode::Flat`].
    Flatten,
    /// Work in [`Mode::Autonomous`], with one of these tasks for each sub-cluster.
    Delegate(&'a [&'a [u8]]),
}

/// A group whose modules form a tree, with an elected leader.
///
/// Each sub-cluster is a cluster too, with its own group, leader and sub-clusters.
#[derive(Debug)]
pub struct Cluster<'e> {
    tree: Group<'e>,
    flat: Option<Group<'e>>,
    leader: Rank,
    mode: Mode,
    /// For each member, which sub-cluster it is in.
    part_of: Vec<u32>,
    part: Option<Box<Cluster<'e>>>,
    task: Vec<u8>,
}

/// Numbers the distinct prefixes of `len` in the order in which they first appear.
fn number_prefixes(places: &Concatenation<u32>, len: usize) -> Vec<u32> {
    let mut numbers = HashMap::default();
    let number = |place| {
        let next = numbers.len() as u32;
        *numbers.entry(<[u32]>::split_at(place, len).0).or_insert(next)
    };
    places.parts().map(number).collect()
}

impl<'e> Cluster<'e> {
    /// Makes a cluster of `group`'s members, which all call it. `place` names this member's
    /// sub-cluster at each level, from the top: `[rack, host]`, say. At every level, the member
    /// with the greatest `id` leads.
    pub fn new(group: &Group<'e>, place: &[u32], id: u64) -> Result<Self> {
        group.check_all_say("number of levels", place.len() as u64)?;
        if place.len() > MOST_LEVELS {
            return Err(Error::BadCall(format!("a cluster has at most {MOST_LEVELS} levels")));
        }
        let mut places = Concatenation::default();
        group.concat(place, &mut places)?;
        if places.parts().any(|theirs| theirs.len() != place.len()) {
            return Err(Error::BadCall("members' places differ in depth".into()));
        }
        let mut levels: Vec<_> =
            (1..=place.len()).rev().map(|len| number_prefixes(&places, len)).collect();
        let layout = if place.is_empty() { Layout::ByHost } else { Layout::Clusters(&levels) };
        let tree = group.derive(DUPLICATE, group.members.clone(), layout);
        let leader = tree.elect(Some(id))?.unwrap_or_default();
        let part = match place.split_first() {
            Some((&top, below)) => {
                tree.split(Some(top), 0)?.map(|part| Self::new(&part, below, id))
            }
            None => None,
        };
        let (part_of, part) = (levels.pop().unwrap_or_default(), part.transpose()?.map(Box::new));
        Ok(Self {
            tree,
            flat: None,
            leader,
            mode: Mode::Synchronous,
            part_of,
            part,
            task: Vec::new(),
        })
    }

    /// All members, on the modules of the present mode.
    pub fn group(&self) -> &Group<'e> {
        self.flat.as_ref().filter(|_| self.mode == Mode::Flat).unwrap_or(&self.tree)
    }

    /// The leader's rank in the group.
    pub fn leader(&self) -> Rank {
        self.leader
    }

    /// Whether this member is the leader.
    pub fn leads(&self) -> bool {
        self.tree.rank == self.leader
    }

    /// The present mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The number of sub-clusters. They are in the order of their first members.
    pub fn parts(&self) -> usize {
        self.part_of.iter().max().map_or(0, |&last| last as usize + 1)
    }

    /// This member's sub-cluster, unless this is the lowest level.
    pub fn part(&mut self) -> Option<&mut Self> {
        self.part.as_deref_mut()
    }

    /// In autonomous mode, the task of this member's sub-cluster.
    pub fn task(&self) -> &[u8] {
        &self.task
    }

    /// The leader gives `order`, and all take it up. Every member calls it, and the others'
    /// orders do not count. Returns the new mode.
    pub fn direct(&mut self, order: Option<Order<'_>>) -> Result<Mode> {
        const MODES: [Mode; 3] = [Mode::Synchronous, Mode::Flat, Mode::Autonomous];
        let (mode, tasks) = match order.filter(|_| self.leads()) {
            Some(Order::Flatten) => (Mode::Flat, &[][..]),
            Some(Order::Delegate(tasks)) => (Mode::Autonomous, tasks),
            Some(Order::Synchronize) | None => (Mode::Synchronous, &[][..]),
        };
        let parts = self.parts();
        let mut plan = vec![mode as u64; 1 + parts];
        plan[1..].iter_mut().zip(tasks).for_each(|(len, task)| *len = task.len() as u64);
        self.group().run(match mode {
            _ if self.leads() && order.is_none() => {
                Call::refused("the leader has given no order".into())
            }
            Mode::Autonomous if tasks.len() != parts || parts == 0 => {
                Call::refused(format!("there are {} tasks, for {parts} sub-clusters", tasks.len()))
            }
            _ => Call::broadcast(self.leader, &mut plan),
        })?;
        let mode = MODES[plan[0] as usize % MODES.len()];
        self.task.clear();
        if mode == Mode::Autonomous && parts > 0 {
            let by_part = super::packed(plan[1..].iter().map(|&len| len as usize));
            let spans: Vec<_> =
                self.part_of.iter().map(|&part| by_part[part as usize].clone()).collect();
            let (mut task, len) = (Vec::new(), spans[self.tree.rank.index()].len());
            task.try_reserve(len).map_err(std::io::Error::from)?;
            task.resize(len, 0);
            self.group().scatter_varying(self.leader, &tasks.concat(), &spans, &mut task)?;
            self.task = task;
        }
        if mode == Mode::Flat && self.flat.is_none() {
            self.flat = Some(self.tree.reshaped(Shape::Flat)?);
        }
        self.mode = mode;
        Ok(mode)
    }

    /// Ends this member's work on the task, and with it autonomous mode. Until all its members
    /// have called it, a sub-cluster is one busy port of the module above. Returns each
    /// sub-cluster's result, which is what its leader gave.
    pub fn finish(&mut self, result: &[u8]) -> Result<Vec<Vec<u8>>> {
        let speaks = self.part.as_ref().is_some_and(|part| part.leads());
        let mut all = Concatenation::default();
        self.tree.run(match self.mode {
            Mode::Autonomous => Call::concat(if speaks { result } else { &[] }, &mut all),
            _ => Call::refused("the cluster has no tasks out".into()),
        })?;
        self.mode = Mode::Synchronous;
        let mut results = vec![Vec::new(); self.parts()];
        all.parts()
            .zip(&self.part_of)
            .for_each(|(said, &part)| results[part as usize].extend(said));
        Ok(results)
    }
}
