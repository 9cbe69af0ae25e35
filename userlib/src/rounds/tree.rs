//! Which member hosts which module. Every member works this out alike, so nobody has to be told.

use foldhash::HashMap;
use std::sync::Arc;
use unisono_drivers::module::{Above, Wiring};
use unisono_uapi::Rank;

/// The most members or modules that one module of one level serves.
pub const FAN_IN: usize = 16;

/// The modules of a group. The first member of each cluster hosts the cluster's module.
#[derive(Clone, Debug)]
pub struct Tree {
    /// For each member, the one whose module it reports to, or itself.
    parents: Vec<u32>,
    /// Those that report to nobody.
    top: Vec<u32>,
    /// Whether they exchange among themselves, however many they are.
    is_exchange: bool,
}

impl Tree {
    /// One module for all.
    pub fn flat(members: u32) -> Self {
        Self { parents: (0..members).collect(), top: (0..members).collect(), is_exchange: false }
    }

    /// A module for each cluster of each level. `levels` has each member's cluster, the smallest
    /// clusters first. One that is too wide for a module gets further levels.
    pub fn of_clusters<'a>(members: u32, levels: impl IntoIterator<Item = &'a [u32]>) -> Self {
        let mut tree = Self::flat(members);
        for level in levels {
            let mut clusters = HashMap::<u32, Vec<u32>>::default();
            tree.top
                .iter()
                .for_each(|&it| clusters.entry(level[it as usize]).or_default().push(it));
            if clusters.len() > 1 {
                tree.top = clusters.into_values().flat_map(|it| tree.narrow(it, 1)).collect();
                tree.top.sort_unstable();
            }
        }
        tree.top = tree.narrow(tree.top.clone(), FAN_IN);
        tree
    }

    /// No modules: recursive doubling, after some neighbours have paired up to leave a power of two.
    pub fn exchange(members: u32) -> Self {
        let paired = 2 * (members - (1 << members.ilog2()));
        let parents: Vec<_> =
            (0..members).map(|it| if it < paired { it & !1 } else { it }).collect();
        let top = (0..members).filter(|&it| parents[it as usize] == it).collect();
        Self { parents, top, is_exchange: true }
    }

    /// Puts modules over `nodes` until at most `most` are left.
    fn narrow(&mut self, mut nodes: Vec<u32>, most: usize) -> Vec<u32> {
        while nodes.len() > most {
            for cluster in nodes.chunks(FAN_IN) {
                cluster.iter().for_each(|&it| self.parents[it as usize] = cluster[0]);
            }
            nodes = nodes.into_iter().step_by(FAN_IN).collect();
        }
        nodes
    }
}

/// Where a member's contributions go, in the group's own ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uplink {
    Member(u32),
    Daemon(Rank),
    /// It is the root, or exchanges with others.
    None,
}

/// A group's members, and its modules in each epoch: those of daemons in turn, then those inside
/// members, and last none.
#[derive(Debug)]
pub struct Circuit {
    pub members: Arc<[Rank]>,
    /// Whether the first member is asked for a board, which would replace all modules.
    pub may_use_board: bool,
    tree: Tree,
    daemons: Vec<Rank>,
}

impl Circuit {
    pub fn new(members: Arc<[Rank]>, tree: Tree, daemons: &[Rank], may_use_board: bool) -> Self {
        // Two exchange in half the time of a trip to a module.
        let has_root = tree.top.len() > 2 && !tree.is_exchange;
        Self {
            members,
            may_use_board,
            tree,
            daemons: if has_root { daemons.to_vec() } else { Vec::new() },
        }
    }

    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Whether `rank` is a member, or one of the modules in daemons.
    pub fn has(&self, rank: Rank) -> bool {
        self.members.contains(&rank) || self.daemons.contains(&rank)
    }

    /// The daemon's module at the root, if any.
    pub fn daemon(&self, epoch: u16) -> Option<Rank> {
        self.daemons.get(usize::from(epoch)).copied()
    }

    /// The ranks right below the root.
    pub fn top(&self) -> Vec<Rank> {
        self.tree.top.iter().map(|&member| self.members[member as usize]).collect()
    }

    pub fn has_modules(&self, epoch: u16) -> bool {
        self.size() > 2 && !self.tree.is_exchange && usize::from(epoch) <= self.daemons.len()
    }

    fn with_tree<R>(&self, epoch: u16, read: impl FnOnce(&Tree, bool) -> R) -> R {
        if !self.has_modules(epoch) {
            return read(&Tree::exchange(self.size()), true);
        }
        read(&self.tree, self.tree.top.len() == 2)
    }

    /// Each member's uplink.
    pub fn uplinks(&self, epoch: u16) -> Vec<Uplink> {
        self.with_tree(epoch, |tree, is_exchange| {
            let uplink = |(member, &parent)| match self.daemon(epoch) {
                _ if parent != member => Uplink::Member(parent),
                Some(daemon) => Uplink::Daemon(daemon),
                None if is_exchange || member == tree.top[0] => Uplink::None,
                None => Uplink::Member(tree.top[0]),
            };
            (0..).zip(&tree.parents).map(uplink).collect()
        })
    }

    /// The wiring of the module inside `own`.
    pub fn wiring(&self, group: u64, epoch: u16, own: u32) -> Wiring {
        let (uplinks, rank) = (self.uplinks(epoch), |member: u32| self.members[member as usize]);
        let above = match uplinks[own as usize] {
            Uplink::Member(parent) => Above::Parent(rank(parent)),
            Uplink::Daemon(daemon) => Above::Parent(daemon),
            Uplink::None => Above::Peers(self.with_tree(epoch, |Tree { top, .. }, is_exchange| {
                let at = top.partition_point(|&member| member < own);
                let steps = if is_exchange { top.len().ilog2() } else { 0 };
                (0..steps).map(|step| rank(top[at ^ 1 << step])).collect()
            })),
        };
        // The last are the farthest and have the most below them, so they get results first.
        let children =
            (0..self.size()).rev().filter(|&it| uplinks[it as usize] == Uplink::Member(own));
        let below = children.chain([own]).map(rank).collect();
        Wiring { group, epoch, members: self.size(), below, above }
    }
}
