//! Making datatypes for parts of arrays with several dimensions.

use super::prelude::*;
use super::type_constructors::{Many, TypeOut, distance};
use crate::datatype::{Map, Recipe};

/// Nests one map for each dimension. `select` takes a dimension's part, from items of the one inside.
fn nest(
    old: &Type,
    sizes: &[i64],
    order: c_int,
    select: impl Fn(usize, &Map) -> Result<Map>,
) -> Result<Map> {
    let mut innermost_first: Vec<_> = (0..sizes.len()).collect();
    match order {
        abi::ORDER_C => innermost_first.reverse(),
        abi::ORDER_FORTRAN => {}
        _ => fail!(ERR_ARG, "{order} is neither MPI_ORDER_C nor MPI_ORDER_FORTRAN"),
    }
    innermost_first.into_iter().try_fold(old.map.clone(), |item, axis| {
        ensure!(sizes[axis] > 0, ERR_ARG, "dimension {axis} has the size {}", sizes[axis]);
        select(axis, &item)?.resized(0, distance(sizes[axis], item.extent())?)
    })
}

fn dimensions(count: c_int) -> Result<usize> {
    ensure!(count > 0, ERR_DIMS, "an array cannot have {count} dimensions");
    Ok(count as usize)
}

pub fn type_create_subarray(
    count: c_int,
    sizes: Many,
    lens: Many,
    starts: Many,
    order: c_int,
    old: Rc<Type>,
    out: TypeOut<'_>,
) -> Result {
    let mut recipe = Recipe::of(abi::COMBINER_SUBARRAY, std::slice::from_ref(&old));
    recipe.integers.push(count);
    let mut read = |numbers| recipe.many(numbers, dimensions(count)?);
    let (sizes, lens, starts) = (read(sizes)?, read(lens)?, read(starts)?);
    recipe.integers.push(order);
    let map = nest(&old, &sizes, order, |axis, item| {
        let (size, len, start) = (sizes[axis], lens[axis], starts[axis]);
        let fits = (0..=size).contains(&len) && (0..=size - len).contains(&start);
        ensure!(fits, ERR_ARG, "dimension {axis}, of size {size}, has no {len} items from {start}");
        item.contiguous(len as usize)?.shifted(distance(start, item.extent())?)
    })?;
    recipe.publish(map, out)
}

/// The length of the blocks that are dealt in turn to `owners`. Every distribution is such a deal.
fn block_len(distribution: i64, asked: i64, size: i64, owners: i64) -> Result<i64> {
    let is_default = asked == abi::DISTRIBUTE_DFLT_DARG.into();
    let even_share = (size - 1) / owners + 1;
    Ok(match distribution as c_int {
        abi::DISTRIBUTE_NONE => size,
        abi::DISTRIBUTE_BLOCK if is_default => even_share,
        abi::DISTRIBUTE_CYCLIC if is_default => 1,
        abi::DISTRIBUTE_BLOCK if asked >= even_share => asked,
        abi::DISTRIBUTE_CYCLIC if asked > 0 => asked,
        _ => fail!(
            ERR_ARG,
            "distribution {distribution} cannot deal {size} items in blocks of {asked}"
        ),
    })
}

#[expect(clippy::too_many_arguments)]
pub fn type_create_darray(
    processes: c_int,
    rank: c_int,
    count: c_int,
    sizes: Many,
    distributions: Many,
    asked: Many,
    grid: Many,
    order: c_int,
    old: Rc<Type>,
    out: TypeOut<'_>,
) -> Result {
    let mut recipe = Recipe::of(abi::COMBINER_DARRAY, std::slice::from_ref(&old));
    recipe.integers.extend([processes, rank, count]);
    let mut read = |numbers| recipe.many(numbers, dimensions(count)?);
    let (sizes, distributions) = (read(sizes)?, read(distributions)?);
    let (asked, grid) = (read(asked)?, read(grid)?);
    recipe.integers.push(order);
    ensure!((0..processes).contains(&rank), ERR_RANK, "there is no rank {rank} among {processes}");
    let cells =
        grid.iter().try_fold(1i64, |cells, &len| cells.checked_mul(len).filter(|_| len > 0));
    ensure!(cells == Some(processes.into()), ERR_ARG, "{processes} processes are no grid {grid:?}");
    let map = nest(&old, &sizes, order, |axis, item| {
        let (size, owners) = (sizes[axis], grid[axis]);
        let len = block_len(distributions[axis], asked[axis], size, owners)?.min(size);
        let place = i64::from(rank) / grid[axis + 1..].iter().product::<i64>() % owners;
        let (first, round) = (place.saturating_mul(len).min(size), owners.saturating_mul(len));
        let (rounds, left) = ((size - first) / round, (size - first) % round);
        let at = |index| distance(index, item.extent());
        let whole =
            item.contiguous(len as usize)?.repeated(rounds as usize, at(round.min(size))?)?;
        let last = item.contiguous(left.min(len) as usize)?.shifted(at(rounds * round)?)?;
        Map::joined(vec![whole, last])?.shifted(at(first)?)
    })?;
    recipe.publish(map, out)
}
