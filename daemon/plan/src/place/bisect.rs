//! Splits ranks in two with little traffic between the halves.
//!
//! Ranks that talk much are merged level by level, the smallest graph is split, and the split is
//! refined on the way back by moving one vertex at a time (Fiduccia and Mattheyses).

use std::collections::BinaryHeap;
use std::ops::RangeInclusive;

use fastrand::Rng;

/// A graph this small is split without merging further.
const SMALL: usize = 24;

#[derive(Clone, Default)]
pub struct Vertex {
    /// How many ranks it stands for.
    pub size: usize,
    /// What it saves, on its traffic with ranks elsewhere, by being in the first half.
    pub pull: i64,
    /// Other vertices, each with the cost of being apart from it.
    pub edges: Vec<(usize, i64)>,
}

/// For each vertex whether it is in the first half, whose size is to be within `sizes`.
/// The best of `tries`.
pub fn bisect(
    graph: &[Vertex],
    sizes: &RangeInclusive<usize>,
    tries: usize,
    rng: &mut Rng,
) -> Vec<bool> {
    let splits = (0..tries).map(|_| split(graph, sizes, rng));
    splits.min_by_key(Split::rank).map_or(Vec::new(), |best| best.is_first)
}

fn split<'a>(graph: &'a [Vertex], sizes: &RangeInclusive<usize>, rng: &mut Rng) -> Split<'a> {
    let merged = (graph.len() > SMALL).then(|| merge(graph, rng));
    if let Some((coarse, parents)) = merged.filter(|it| it.0.len() < graph.len() * 9 / 10) {
        let halves = split(&coarse, sizes, rng).is_first;
        return Split::refined(
            graph,
            sizes,
            parents.iter().map(|&parent| halves[parent]).collect(),
        );
    }
    let grown = (0..4).map(|_| {
        let seed = rng.usize(..graph.len());
        Split::refined(graph, sizes, (0..graph.len()).map(|vertex| vertex == seed).collect())
    });
    grown.min_by_key(Split::rank).expect("there are tries")
}

/// Pairs each vertex with its heaviest free neighbour. Returns the new graph and who went where.
fn merge(graph: &[Vertex], rng: &mut Rng) -> (Vec<Vertex>, Vec<usize>) {
    let largest = graph.iter().map(|vertex| vertex.size).sum::<usize>().div_ceil(SMALL / 3);
    let mut order: Vec<_> = (0..graph.len()).collect();
    rng.shuffle(&mut order);
    let (mut coarse, mut parents) = (Vec::new(), vec![usize::MAX; graph.len()]);
    for vertex in order {
        if parents[vertex] == usize::MAX {
            let free = graph[vertex].edges.iter().filter(|&&(other, _)| {
                parents[other] == usize::MAX && graph[vertex].size + graph[other].size <= largest
            });
            let density =
                |&&(other, cost): &&(usize, i64)| (cost / graph[other].size as i64, rng.u8(..));
            let mate = free.max_by_key(density).map_or(vertex, |&(other, _)| other);
            (parents[vertex], parents[mate]) = (coarse.len(), coarse.len());
            coarse.push(Vertex::default());
        }
    }
    for (vertex, &parent) in graph.iter().zip(&parents) {
        let edges = vertex.edges.iter().map(|&(other, cost)| (parents[other], cost));
        coarse[parent].edges.extend(edges.filter(|&(other, _)| other != parent));
        coarse[parent].size += vertex.size;
        coarse[parent].pull += vertex.pull;
    }
    coarse.iter_mut().for_each(|vertex| add_up(&mut vertex.edges));
    (coarse, parents)
}

/// Makes one edge of those to the same vertex.
pub fn add_up(edges: &mut Vec<(usize, i64)>) {
    edges.sort_unstable();
    edges.dedup_by(|next, kept| {
        let is_same = next.0 == kept.0;
        kept.1 += if is_same { next.1 } else { 0 };
        is_same
    });
}

struct Split<'a> {
    graph: &'a [Vertex],
    sizes: RangeInclusive<usize>,
    /// How far outside `sizes` is good enough, as merged vertices cannot meet them exactly.
    tolerance: usize,
    is_first: Vec<bool>,
    /// What moving each vertex to the other half would save.
    gains: Vec<i64>,
    size: usize,
    /// Relative to having every vertex in the second half.
    cost: i64,
}

impl<'a> Split<'a> {
    fn refined(graph: &'a [Vertex], sizes: &RangeInclusive<usize>, is_first: Vec<bool>) -> Self {
        let gain = |vertex: &Vertex| vertex.pull - vertex.edges.iter().map(|it| it.1).sum::<i64>();
        let mut split = Self {
            graph,
            sizes: sizes.clone(),
            tolerance: graph.iter().map(|vertex| vertex.size - 1).max().unwrap_or(0),
            is_first: vec![false; graph.len()],
            gains: graph.iter().map(gain).collect(),
            size: 0,
            cost: 0,
        };
        (0..graph.len()).filter(|&vertex| is_first[vertex]).for_each(|vertex| split.flip(vertex));
        for _ in 0..8 {
            if !split.improve() {
                break;
            }
        }
        split
    }

    fn rank(&self) -> (usize, i64) {
        let nearest = self.size.clamp(*self.sizes.start(), *self.sizes.end());
        (self.size.abs_diff(nearest).saturating_sub(self.tolerance), self.cost)
    }

    fn flip(&mut self, vertex: usize) {
        let Vertex { size, edges, .. } = &self.graph[vertex];
        self.is_first[vertex] ^= true;
        self.size = if self.is_first[vertex] { self.size + size } else { self.size - size };
        self.cost -= self.gains[vertex];
        self.gains[vertex] *= -1;
        for &(other, cost) in edges {
            self.gains[other] +=
                if self.is_first[other] == self.is_first[vertex] { -2 } else { 2 } * cost;
        }
    }

    /// Moves the most gainful vertices once each, even at a loss, and keeps the best split seen.
    fn improve(&mut self) -> bool {
        // Of equal gains the latest comes first, which moves a patch as a whole.
        let mut queues = [BinaryHeap::new(), BinaryHeap::new()];
        for (vertex, &gain) in self.gains.iter().enumerate() {
            queues[usize::from(self.is_first[vertex])].push((gain, 0, vertex));
        }
        let (mut moved, mut has_moved) = (Vec::new(), vec![false; self.graph.len()]);
        let (mut best, mut kept) = (self.rank(), 0);
        while moved.len() - kept < 8 + 4 * self.graph.len().isqrt() {
            let tops = queues.each_mut().map(|queue| {
                while queue
                    .peek()
                    .is_some_and(|&(gain, _, it)| has_moved[it] || gain != self.gains[it])
                {
                    queue.pop();
                }
                queue.peek().copied()
            });
            let top = match self.size {
                size if size + self.tolerance / 2 < *self.sizes.start() => tops[0],
                size if size > *self.sizes.end() + self.tolerance / 2 => tops[1],
                _ => tops[0].max(tops[1]),
            };
            let Some((_, _, vertex)) = top else { break };
            self.flip(vertex);
            has_moved[vertex] = true;
            moved.push(vertex);
            for &(other, _) in self.graph[vertex].edges.iter().filter(|it| !has_moved[it.0]) {
                queues[usize::from(self.is_first[other])].push((
                    self.gains[other],
                    moved.len(),
                    other,
                ));
            }
            if self.rank() < best {
                (best, kept) = (self.rank(), moved.len());
            }
        }
        moved.drain(kept..).for_each(|vertex| self.flip(vertex));
        kept > 0
    }
}
