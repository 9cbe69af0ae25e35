//! Heat in a square plate whose top edge is hot, by Jacobi's method on a grid of ranks.
//! `userlib/mpi/examples/halo.c` is the same program in MPI.
//!
//! ```sh
//! unisono run -n 4 halo EDGE STEPS
//! ```

use std::process::ExitCode;
use unisono::Endpoint;
use unisono::group::Op;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One side of a block, and the rank beyond it. Cells are places in the block's array.
struct Side {
    neighbour: u32,
    first_own: usize,
    first_halo: usize,
    stride: usize,
    outgoing: Vec<f64>,
    incoming: Vec<f64>,
}

/// Sends the block's outermost cells to the neighbours, and fills its halo with theirs.
fn exchange(endpoint: &Endpoint, sides: &mut [Side], cells: &mut [f64]) -> unisono::Result<()> {
    endpoint.scope(|scope| {
        for side in sides.iter_mut() {
            for (index, value) in side.outgoing.iter_mut().enumerate() {
                *value = cells[side.first_own + index * side.stride];
            }
            scope.irecv(side.neighbour, 0, &mut side.incoming)?;
            scope.isend(side.neighbour, 0, &side.outgoing)?;
        }
        Ok(())
    })?;
    for side in sides {
        for (index, value) in side.incoming.iter().enumerate() {
            cells[side.first_halo + index * side.stride] = *value;
        }
    }
    Ok(())
}

/// Makes each cell the mean of the four around it, and returns the greatest change.
fn sweep(cells: &[f64], next: &mut [f64], pitch: usize) -> f64 {
    let mut greatest = 0.0;
    for y in 1..cells.len() / pitch - 1 {
        let [above, row, below] = [y - 1, y, y + 1].map(|y| &cells[y * pitch..][..pitch]);
        let around = row.windows(3).zip(above[1..].iter().zip(&below[1..]));
        for (new, (row, (above, below))) in next[y * pitch + 1..].iter_mut().zip(around) {
            *new = 0.25 * ((above + below) + (row[0] + row[2]));
            let change = (*new - row[1]).abs();
            greatest = if change > greatest { change } else { greatest };
        }
    }
    greatest
}

fn solve(edge: usize, steps: usize) -> Result<()> {
    let endpoint = unisono::init()?;
    let (rank, size) = (endpoint.rank().0, endpoint.size());
    let columns = (1..=size.isqrt()).rfind(|columns| size % columns == 0).unwrap_or(1);
    let rows = size / columns;
    if edge < rows as usize {
        return Err(format!("{size} ranks need an edge of at least {rows}").into());
    }
    let (row, column) = (rank / columns, rank % columns);
    let share = |part: u32, parts: u32| (edge + part as usize) / parts as usize;
    let (height, width) = (share(row, rows), share(column, columns));

    let pitch = width + 2;
    let mut cells = vec![0.0; (height + 2) * pitch];
    if row == 0 {
        cells[..pitch].fill(1.0);
    }
    let mut next = cells.clone();
    let side = |neighbour, first_own, first_halo, stride, len| {
        let (outgoing, incoming) = (vec![0.0; len], vec![0.0; len]);
        Side { neighbour, first_own, first_halo, stride, outgoing, incoming }
    };
    let (top, bottom, right) = (pitch + 1, height * pitch + 1, pitch + width);
    let sides = [
        (row > 0).then(|| side(rank - columns, top, top - pitch, 1, width)),
        (row + 1 < rows).then(|| side(rank + columns, bottom, bottom + pitch, 1, width)),
        (column > 0).then(|| side(rank - 1, top, top - 1, pitch, height)),
        (column + 1 < columns).then(|| side(rank + 1, right, right + 1, pitch, height)),
    ];
    let mut sides = Vec::from_iter(sides.into_iter().flatten());

    let (world, mut residual) = (endpoint.world(), [0.0]);
    for _ in 0..steps {
        exchange(&endpoint, &mut sides, &mut cells)?;
        // Unlike a sum, a maximum is the same however the plate is divided.
        world.allreduce(Op::Max, &[sweep(&cells, &mut next, pitch)], &mut residual)?;
        std::mem::swap(&mut cells, &mut next);
    }
    if rank == 0 {
        println!("{steps} steps, residual {:.15}", residual[0]);
    }
    Ok(())
}

fn main() -> ExitCode {
    let numbers = Vec::from_iter(std::env::args().skip(1).map(|word| word.parse()));
    let result = match numbers[..] {
        [Ok(edge @ 1..=1_000_000), Ok(steps @ 1..)] => solve(edge, steps),
        _ => Err("usage: halo EDGE STEPS".into()),
    };
    result
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
