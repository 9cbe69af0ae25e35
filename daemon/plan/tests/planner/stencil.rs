//! The traffic of a grid of ranks, numbered at random.

use unisono_plan::{Flow, Traffic};

/// Each cell sends 1 to each neighbour, on a grid of `side` cells in each of `dimensions`.
pub fn shuffled_stencil(side: usize, dimensions: u32, seed: u64) -> Traffic {
    let cells = side.pow(dimensions);
    let mut ranks: Vec<_> = (0..cells).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut ranks);
    let strides = (0..dimensions).map(|dimension| side.pow(dimension));
    let steps = strides.flat_map(|stride| (0..cells).map(move |cell| (cell, stride)));
    let inner = steps.filter(|(cell, stride)| cell / stride % side + 1 < side);
    let pairs = inner.flat_map(|(cell, stride)| [(cell, cell + stride), (cell + stride, cell)]);
    Traffic {
        names: (0..cells).map(|rank| rank.to_string()).collect(),
        flows: pairs.map(|(a, b)| Flow { from: ranks[a], to: ranks[b], rate: 1.0 }).collect(),
    }
}
