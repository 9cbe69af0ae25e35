//! The path of least toll, however many hops it takes: Dijkstra's search from both ends.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::{Graph, Hop, Node, Path, Router};

#[derive(Clone, Copy, Debug, Default)]
struct Label {
    /// The search that wrote it, so that nothing has to be cleared.
    search: u64,
    toll: u64,
    /// Towards the end from which this side searches.
    back: Hop,
}

/// The search from one end.
#[derive(Clone, Debug, Default)]
pub(crate) struct Front {
    labels: Vec<Label>,
    queue: BinaryHeap<Reverse<(u64, u32)>>,
    search: u64,
    end: Node,
}

impl Front {
    fn start(&mut self, nodes: usize, end: Node) {
        self.labels.resize(nodes, Label::default());
        (self.search, self.end) = (self.search + 1, end);
        self.labels[end] = Label { search: self.search, ..Label::default() };
        self.queue.clear();
        self.queue.push(Reverse((0, end as u32)));
    }

    #[inline]
    fn toll_to(&self, node: Node) -> Option<u64> {
        let label = &self.labels[node];
        (label.search == self.search).then_some(label.toll)
    }

    #[inline]
    fn nearest(&self) -> Option<u64> {
        self.queue.peek().map(|nearest| nearest.0.0)
    }

    /// Leaves the nearest node, and keeps in `best` the toll and the middle of the best path yet.
    #[inline]
    fn advance(
        &mut self,
        graph: &Graph,
        other: &Front,
        best: &mut (u64, Node),
        toll: impl Fn(Hop) -> Option<u64>,
    ) {
        let Some(Reverse((so_far, node))) = self.queue.pop() else { return };
        if self.labels[node as Node].toll < so_far {
            return;
        }
        let still_to_pay = other.nearest().unwrap_or(0);
        for &hop in graph.exits(node as Node) {
            let known = self.toll_to(hop.to()).unwrap_or(u64::MAX);
            if known <= so_far {
                continue;
            }
            let Some(toll) = toll(hop).map(|toll| so_far.saturating_add(toll.max(1))) else {
                continue;
            };
            if toll >= known {
                continue;
            }
            self.labels[hop.to()] = Label { search: self.search, toll, back: hop.reversed() };
            if let Some(rest) = other.toll_to(hop.to()) {
                *best = (*best).min((toll.saturating_add(rest), hop.to()));
            }
            if toll.saturating_add(still_to_pay) < best.0 {
                self.queue.push(Reverse((toll, hop.to)));
            }
        }
    }

    fn way_back(&self, node: Node) -> impl Iterator<Item = Hop> + '_ {
        let back = |node: Node| (node != self.end).then(|| self.labels[node].back);
        std::iter::successors(back(node), move |hop| back(hop.to()))
    }
}

impl Router {
    /// The path of least toll in sum, over the hops that have a `toll`. A hop costs at least 1.
    pub fn cheapest_by(
        &mut self,
        graph: &Graph,
        from: Node,
        to: Node,
        toll: impl Fn(Hop) -> Option<u64>,
    ) -> Option<Path> {
        let [forward, backward] = &mut self.fronts;
        forward.start(graph.node_count(), from);
        backward.start(graph.node_count(), to);
        let mut best = (if from == to { 0 } else { u64::MAX }, from);
        while let (Some(ahead), Some(behind)) = (forward.nearest(), backward.nearest())
            && ahead.saturating_add(behind) < best.0
        {
            if forward.queue.len() <= backward.queue.len() {
                forward.advance(graph, backward, &mut best, &toll);
            } else {
                backward.advance(graph, forward, &mut best, |hop| toll(hop.reversed()));
            }
        }
        let (toll, middle) = best;
        (toll < u64::MAX)
            .then(|| Path::joining(from, forward.way_back(middle), backward.way_back(middle)))
    }
}
