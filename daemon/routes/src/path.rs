//! A way through a graph, and its steps.

use crate::{Link, Node};

/// One direction of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    pub(crate) from: u32,
    pub(crate) to: u32,
    pub(crate) index: u32,
}

impl Hop {
    /// The node that it leaves.
    #[inline]
    pub fn from(self) -> Node {
        self.from as Node
    }

    /// The node that it reaches.
    #[inline]
    pub fn to(self) -> Node {
        self.to as Node
    }

    /// The link that it is a direction of.
    #[inline]
    pub fn link(self) -> Link {
        self.index() / 2
    }

    /// A number for tables by direction: twice the link's, or one more.
    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The link's other direction.
    #[inline]
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, index: self.index ^ 1 }
    }
}

/// Hops from one node to another, visiting no node twice. From a node to itself there are none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub(crate) start: Node,
    pub(crate) hops: Vec<Hop>,
}

impl Path {
    /// Joins the ways from a node in the middle to the start and to the end.
    #[inline]
    pub(crate) fn joining(
        start: Node,
        to_start: impl Iterator<Item = Hop>,
        to_end: impl Iterator<Item = Hop>,
    ) -> Self {
        let mut hops = Vec::with_capacity(6);
        hops.extend(to_start.map(Hop::reversed));
        hops.reverse();
        hops.extend(to_end);
        Self { start, hops }
    }

    /// Its steps, in order.
    #[inline]
    pub fn hops(&self) -> &[Hop] {
        &self.hops
    }

    /// Its nodes in order, with both ends.
    pub fn nodes(&self) -> impl Iterator<Item = Node> + '_ {
        std::iter::once(self.start).chain(self.hops.iter().map(|hop| hop.to()))
    }

    /// Its nodes in order, without the ends: those that forward.
    pub fn relays(&self) -> impl Iterator<Item = Node> + '_ {
        self.hops.iter().skip(1).map(|hop| hop.from())
    }

    /// Its links, in order.
    pub fn links(&self) -> impl Iterator<Item = Link> + '_ {
        self.hops.iter().map(|hop| hop.link())
    }
}
