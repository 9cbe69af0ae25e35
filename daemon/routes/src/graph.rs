//! Nodes and links, with what they can carry and what they do carry.

use crate::{Hop, Path};

/// A node's number. Nodes are numbered from 0 in the order in which they were added.
pub type Node = usize;
/// A link's number. That of a removed link is given to the next one added.
pub type Link = usize;
/// A capacity or a load, in any one unit. The loads on one link or node must sum to a `Rate`.
pub type Rate = u64;

/// A capacity that is never reached.
pub const UNLIMITED: Rate = Rate::MAX;

#[derive(Clone, Copy, Debug)]
struct Gauge {
    capacity: Rate,
    load: Rate,
}

impl Gauge {
    #[inline]
    fn has_room(self, rate: Rate) -> bool {
        self.load.saturating_add(rate) <= self.capacity
    }
}

/// Nodes and the full-duplex links between them. Two nodes may have several links.
///
/// A link has its capacity each way. A node's load is what it forwards: paths that start or end
/// there do not count. Methods panic when given a node or link that the graph never had.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Gauge>,
    shareable: Vec<bool>,
    /// Sorted by neighbour, so that paths do not depend on the order in which links came and went.
    exits: Vec<Vec<Hop>>,
    /// By [`Hop::index`].
    directions: Vec<Gauge>,
    links: Vec<Option<Hop>>,
    removed: Vec<Link>,
}

impl Graph {
    /// Adds a node that forwards up to `capacity`, and that a path and its backup may not share.
    pub fn add_node(&mut self, capacity: Rate) -> Node {
        self.nodes.push(Gauge { capacity, load: 0 });
        self.shareable.push(false);
        self.exits.push(Vec::new());
        self.nodes.len() - 1
    }

    /// Adds a node that a path and its backup may both cross.
    pub fn add_shareable_node(&mut self, capacity: Rate) -> Node {
        let node = self.add_node(capacity);
        self.shareable[node] = true;
        node
    }

    /// Joins two nodes with a link that carries up to `capacity` each way.
    pub fn add_link(&mut self, a: Node, b: Node, capacity: Rate) -> Link {
        let idle = Gauge { capacity, load: 0 };
        let link = self.removed.pop().unwrap_or_else(|| {
            self.links.push(None);
            self.directions.extend([idle; 2]);
            self.links.len() - 1
        });
        let forth = Hop { from: a as u32, to: b as u32, index: 2 * link as u32 };
        self.links[link] = Some(forth);
        for hop in [forth, forth.reversed()] {
            self.directions[hop.index()] = idle;
            let exits = &mut self.exits[hop.from()];
            exits.insert(exits.partition_point(|exit| exit.to <= hop.to), hop);
        }
        link
    }

    /// Removes a link. Remove the loads of the paths that cross it first.
    pub fn remove_link(&mut self, link: Link) {
        let Some(hop) = self.links[link].take() else { return };
        for end in [hop.from(), hop.to()] {
            self.exits[end].retain(|exit| exit.link() != link);
        }
        self.removed.push(link);
    }

    /// Changes what a link carries each way. It keeps its load, even if that no longer fits.
    pub fn set_capacity(&mut self, link: Link, capacity: Rate) {
        self.directions[2 * link].capacity = capacity;
        self.directions[2 * link + 1].capacity = capacity;
    }

    /// Adds `rate` to each hop of `path` and to each node between its ends, whether it fits or not.
    pub fn add_load(&mut self, path: &Path, rate: Rate) {
        path.hops().iter().for_each(|hop| self.directions[hop.index()].load += rate);
        path.relays().for_each(|node| self.nodes[node].load += rate);
    }

    /// Undoes [`add_load`](Self::add_load).
    pub fn remove_load(&mut self, path: &Path, rate: Rate) {
        path.hops().iter().for_each(|hop| self.directions[hop.index()].load -= rate);
        path.relays().for_each(|node| self.nodes[node].load -= rate);
    }

    /// How many nodes there are.
    #[inline]
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Each link, as the hop from its first node to its second.
    pub fn links(&self) -> impl Iterator<Item = Hop> + '_ {
        self.links.iter().flatten().copied()
    }

    /// The hop from a link's first node to its second, unless the link was removed.
    #[inline]
    pub fn link(&self, link: Link) -> Option<Hop> {
        self.links[link]
    }

    /// The hops that leave `node`, in the order of the nodes that they reach.
    #[inline]
    pub fn exits(&self, node: Node) -> &[Hop] {
        &self.exits[node]
    }

    /// What a link carries at most, each way.
    #[inline]
    pub fn capacity(&self, link: Link) -> Rate {
        self.directions[2 * link].capacity
    }

    /// What one direction of a link carries.
    #[inline]
    pub fn load(&self, hop: Hop) -> Rate {
        self.directions[hop.index()].load
    }

    /// What `node` forwards at most.
    #[inline]
    pub fn node_capacity(&self, node: Node) -> Rate {
        self.nodes[node].capacity
    }

    /// What `node` forwards.
    #[inline]
    pub fn node_load(&self, node: Node) -> Rate {
        self.nodes[node].load
    }

    /// Whether a path and its backup may both cross `node`.
    #[inline]
    pub fn is_shareable(&self, node: Node) -> bool {
        self.shareable[node]
    }

    /// The load that a flow to `end` meets on `hop` and in the node after it, if `rate` fits in both.
    #[inline]
    pub fn load_if_room(&self, hop: Hop, end: Node, rate: Rate) -> Option<Rate> {
        let direction = self.directions[hop.index()];
        if !direction.has_room(rate) {
            return None;
        }
        if hop.to() == end {
            return Some(direction.load);
        }
        let relay = self.nodes[hop.to()];
        relay.has_room(rate).then_some(direction.load.saturating_add(relay.load))
    }
}
