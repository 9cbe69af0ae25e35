//! The shortest path with room: a breadth-first search from both ends.

use crate::cheapest::Front;
use crate::{Graph, Hop, Node, Path, Rate};

/// How one search reached a node.
#[derive(Clone, Copy, Debug, Default)]
struct Visit {
    /// Layers are numbered on from search to search, so that nothing has to be cleared.
    layer: u64,
    toll: u64,
    /// Towards the end from which this side searches.
    back: Hop,
}

/// The search from one end.
#[derive(Clone, Debug, Default)]
struct Side {
    visits: Vec<Visit>,
    frontier: Vec<Node>,
    first_layer: u64,
    layer: u64,
}

impl Side {
    fn start(&mut self, nodes: usize, end: Node) {
        self.visits.resize(nodes, Visit::default());
        self.layer += 1;
        self.first_layer = self.layer;
        self.visits[end] = Visit { layer: self.layer, ..Visit::default() };
        self.frontier.clear();
        self.frontier.push(end);
    }

    /// Goes one hop further. Returns the cheapest node that `other` has reached too, if any.
    #[inline]
    fn advance(
        &mut self,
        graph: &Graph,
        other: &Side,
        spare: &mut Vec<Node>,
        toll: impl Fn(Hop) -> Option<u64>,
    ) -> Option<Node> {
        std::mem::swap(&mut self.frontier, spare);
        self.frontier.clear();
        self.layer += 1;
        for &node in spare.iter() {
            let so_far = self.visits[node].toll;
            for &hop in graph.exits(node) {
                let visit = &mut self.visits[hop.to()];
                if (self.first_layer..self.layer).contains(&visit.layer) {
                    continue;
                }
                let Some(toll) = toll(hop) else { continue };
                let toll = so_far.saturating_add(toll);
                if visit.layer != self.layer {
                    self.frontier.push(hop.to());
                } else if visit.toll <= toll {
                    continue;
                }
                *visit = Visit { layer: self.layer, toll, back: hop.reversed() };
            }
        }
        let met = self.frontier.iter().filter(|&&node| other.has_reached(node));
        met.min_by_key(|&&node| self.visits[node].toll.saturating_add(other.visits[node].toll))
            .copied()
    }

    #[inline]
    fn has_reached(&self, node: Node) -> bool {
        self.visits[node].layer >= self.first_layer
    }

    /// The hops from `node` to this side's end.
    fn way_back(&self, mut node: Node) -> impl Iterator<Item = Hop> + '_ {
        let hops = (self.visits[node].layer - self.first_layer) as usize;
        (0..hops).map(move |_| {
            let hop = self.visits[node].back;
            node = hop.to();
            hop
        })
    }
}

/// Finds paths. It holds only working memory, so one router serves any number of graphs.
#[derive(Clone, Debug, Default)]
pub struct Router {
    forward: Side,
    backward: Side,
    spare: Vec<Node>,
    pub(crate) fronts: [Front; 2],
}

impl Router {
    /// The path of fewest hops that `rate` would not overload; of several, that whose links and
    /// nodes carry the least in sum. It adds no load: see [`Graph::add_load`].
    pub fn path(&mut self, graph: &Graph, from: Node, to: Node, rate: Rate) -> Option<Path> {
        self.path_by(graph, from, to, |hop| graph.load_if_room(hop, to, rate))
    }

    /// The path of fewest hops among those that have a `toll`; of several, that of least toll.
    pub fn path_by(
        &mut self,
        graph: &Graph,
        from: Node,
        to: Node,
        toll: impl Fn(Hop) -> Option<u64>,
    ) -> Option<Path> {
        let Self { forward, backward, spare, .. } = self;
        forward.start(graph.node_count(), from);
        backward.start(graph.node_count(), to);
        let mut middle = (from == to).then_some(from);
        while middle.is_none() && !forward.frontier.is_empty() && !backward.frontier.is_empty() {
            middle = if forward.frontier.len() <= backward.frontier.len() {
                forward.advance(graph, backward, spare, &toll)
            } else {
                backward.advance(graph, forward, spare, |hop| toll(hop.reversed()))
            };
        }
        Some(Path::joining(from, forward.way_back(middle?), backward.way_back(middle?)))
    }
}
