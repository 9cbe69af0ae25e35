//! Virtual topologies. Ranks are never reordered.

use crate::abi;
use std::ffi::c_int;

pub enum Topology {
    Grid(Grid),
    Graph(Graph),
    /// The edges that come in, and those that go out.
    Distributed {
        edges: [Vec<Edge>; 2],
        is_weighted: bool,
    },
}

/// The rank at the other end, and the weight.
pub type Edge = [c_int; 2];

#[derive(Clone, Copy)]
pub struct Axis {
    pub len: c_int,
    pub is_periodic: bool,
}

/// Its ranks count in row-major order.
pub struct Grid(pub Vec<Axis>);

pub struct Graph {
    /// For each node, where its edges end.
    pub ends: Vec<c_int>,
    pub edges: Vec<c_int>,
}

impl Grid {
    pub fn coordinates(&self, mut rank: usize) -> Vec<c_int> {
        let mut coordinates = vec![0; self.0.len()];
        for (coordinate, axis) in coordinates.iter_mut().zip(&self.0).rev() {
            (*coordinate, rank) = ((rank % axis.len as usize) as c_int, rank / axis.len as usize);
        }
        coordinates
    }

    /// The rank at these coordinates, unless they are off the grid.
    pub fn rank_at(&self, coordinates: impl IntoIterator<Item = i64>) -> Option<c_int> {
        coordinates.into_iter().zip(&self.0).try_fold(0, |rank, (coordinate, axis)| {
            let wrapped = coordinate.rem_euclid(axis.len.into());
            (axis.is_periodic || wrapped == coordinate).then(|| rank * axis.len + wrapped as c_int)
        })
    }

    /// The ranks `steps` below and above `rank` along an axis, or `MPI_PROC_NULL`.
    pub fn shift(&self, rank: usize, axis: usize, steps: i64) -> [c_int; 2] {
        [-steps, steps].map(|steps| {
            let mut coordinates: Vec<_> =
                self.coordinates(rank).into_iter().map(i64::from).collect();
            coordinates[axis] += steps;
            self.rank_at(coordinates).unwrap_or(abi::PROC_NULL)
        })
    }
}

impl Graph {
    pub fn neighbours(&self, node: usize) -> &[c_int] {
        let start = node.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.edges[start as usize..self.ends[node] as usize]
    }
}

impl Topology {
    pub fn kind(&self) -> c_int {
        match self {
            Self::Grid(_) => abi::CART,
            Self::Graph(_) => abi::GRAPH,
            Self::Distributed { .. } => abi::DIST_GRAPH,
        }
    }

    /// The sources and the destinations of `rank`, which is this process's.
    pub fn neighbours(&self, rank: usize) -> (Vec<c_int>, Vec<c_int>) {
        let both: Vec<_> = match self {
            Self::Grid(grid) => {
                (0..grid.0.len()).flat_map(|axis| grid.shift(rank, axis, 1)).collect()
            }
            Self::Graph(graph) => graph.neighbours(rank).into(),
            Self::Distributed { edges, .. } => {
                return edges
                    .each_ref()
                    .map(|edges| edges.iter().map(|edge| edge[0]).collect())
                    .into();
            }
        };
        (both.clone(), both)
    }
}

/// `count` falling factors of `product`: with the least spread, and then the greatest last.
pub fn balanced_factors(product: c_int, count: usize) -> Option<Vec<c_int>> {
    fn search(divisors: &[c_int], product: c_int, count: usize) -> Option<Vec<c_int>> {
        if product == 1 || count == 0 {
            return (product == 1).then(|| vec![1; count]);
        }
        let reaches =
            |first: c_int| first.checked_pow(count.min(32) as u32).is_none_or(|it| it >= product);
        let firsts =
            divisors.iter().enumerate().filter(|&(_, &it)| product % it == 0 && reaches(it));
        let choices = firsts.filter_map(|(at, &first)| {
            Some([vec![first], search(&divisors[..=at], product / first, count - 1)?].concat())
        });
        choices.min_by_key(|factors| (factors[0] - factors[count - 1], -factors[count - 1]))
    }
    let small = (1..=product.isqrt()).filter(|divisor| product % divisor == 0);
    let mut divisors: Vec<_> = small.flat_map(|divisor| [divisor, product / divisor]).collect();
    divisors.sort_unstable();
    divisors.dedup();
    search(&divisors, product, count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_are_as_even_as_can_be() {
        for expected in [
            &[9, 8][..],
            &[7, 1, 1],
            &[3, 2, 2],
            &[1, 1],
            &[],
            &[c_int::MAX, 1],
            &[5, 4, 3, 3],
            &[21, 16, 15],
        ] {
            let product = expected.iter().product();
            assert_eq!(balanced_factors(product, expected.len()).unwrap(), expected);
        }
        assert_eq!(balanced_factors(2, 0), None);
    }
}
