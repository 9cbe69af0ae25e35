//! Making and asking about topologies.

use super::communicators::CommOut;
use super::constructors::{check_intra, publish, select};
use super::groups::{length, or_undefined};
use super::prelude::*;
use crate::collective::run;
use crate::topology::{Axis, Edge, Graph, Grid, Topology, balanced_factors};
use unisono::group::{Call, packed};

type Ints = Array<c_int>;
type IntOut<'a> = Out<'a, c_int>;

pub fn topology(comm: &Communicator) -> Result<Rc<Topology>> {
    let Some(topology) = comm.topology.borrow().clone() else {
        fail!(ERR_TOPOLOGY, "the communicator has no topology");
    };
    Ok(topology)
}

/// Binds the pattern to the topology of `$comm`, or fails.
macro_rules! expect {
    ($pattern:pat = $comm:expr, $noun:literal) => {
        let topology = topology(&$comm)?;
        let $pattern = &*topology else { fail!(ERR_TOPOLOGY, "the topology is not {}", $noun) };
    };
}

fn create(
    old: &Communicator,
    places: impl Iterator<Item = usize>,
    topology: Topology,
    out: CommOut<'_>,
) -> Result {
    let new = select(old, places)?;
    publish(new.inspect(|new| drop(new.topology.replace(Some(Rc::new(topology))))), out)
}

pub fn topo_test(comm: Comm, kind: IntOut<'_>) -> Result {
    give(kind, comm.topology.borrow().as_ref().map_or(abi::UNDEFINED, |it| it.kind()))
}

fn dimensions(count: c_int) -> Result<usize> {
    ensure!(count >= 0, ERR_DIMS, "there cannot be {count} dimensions");
    Ok(count as usize)
}

pub fn dims_create(nodes: c_int, count: c_int, lens: Ints) -> Result {
    ensure!(nodes > 0, ERR_ARG, "a grid cannot have {nodes} nodes");
    let (free, fixed): (Vec<_>, Vec<_>) =
        lens.places(dimensions(count)?)?.iter().partition(|len| len.get() == 0);
    let left = fixed.iter().try_fold(nodes, |left, len| {
        (len.get() > 0 && left % len.get() == 0).then(|| left / len.get())
    });
    let Some(factors) = left.and_then(|left| balanced_factors(left, free.len())) else {
        fail!(ERR_DIMS, "no grid of {nodes} nodes has the dimensions that are given");
    };
    free.into_iter().zip(factors).try_for_each(|(len, factor)| give(len, factor))
}

/// The grid, and its number of nodes.
fn read_grid(
    comm: &Communicator,
    count: c_int,
    lens: Ints,
    periods: Ints,
) -> Result<(Grid, usize)> {
    let (lens, periods, size) =
        (lens.read(dimensions(count)?)?, periods.read(count as usize)?, comm.local.len());
    ensure!(
        lens.iter().all(|&len| len > 0),
        ERR_DIMS,
        "the dimensions {lens:?} are not all positive"
    );
    let nodes = lens.iter().fold(1usize, |nodes, &len| nodes.saturating_mul(len as usize));
    ensure!(nodes <= size, ERR_ARG, "a grid of {lens:?} needs more than {size} ranks");
    let axes =
        lens.iter().zip(periods).map(|(&len, period)| Axis { len, is_periodic: period != 0 });
    Ok((Grid(axes.collect()), nodes))
}

pub fn cart_create(
    old: Comm,
    count: c_int,
    lens: Ints,
    periods: Ints,
    _may_reorder: bool,
    out: CommOut<'_>,
) -> Result {
    out.set(abi::COMM_NULL);
    let (grid, nodes) = read_grid(&old, count, lens, periods)?;
    create(&old, 0..nodes, Topology::Grid(grid), out)
}

fn map(comm: &Communicator, nodes: usize, rank: IntOut<'_>) -> Result {
    check_intra(comm)?;
    give(rank, or_undefined(Some(comm.rank).filter(|&own| own < nodes)))
}

pub fn cart_map(comm: Comm, count: c_int, lens: Ints, periods: Ints, rank: IntOut<'_>) -> Result {
    map(&comm, read_grid(&comm, count, lens, periods)?.1, rank)
}

pub fn cart_sub(old: Comm, keeps: Ints, out: CommOut<'_>) -> Result {
    expect!(Topology::Grid(grid) = old, "Cartesian");
    let (keeps, own) = (keeps.read(grid.0.len())?, grid.coordinates(old.rank));
    let is_with_us = |&rank: &usize| {
        grid.coordinates(rank)
            .iter()
            .zip(&own)
            .zip(&keeps)
            .all(|((a, b), &keeps)| keeps != 0 || a == b)
    };
    let axes = grid.0.iter().zip(&keeps).filter(|&(_, &keeps)| keeps != 0).map(|(&axis, _)| axis);
    create(&old, (0..old.local.len()).filter(is_with_us), Topology::Grid(Grid(axes.collect())), out)
}

pub fn cartdim_get(comm: Comm, count: IntOut<'_>) -> Result {
    expect!(Topology::Grid(grid) = comm, "Cartesian");
    give(count, grid.0.len() as c_int)
}

pub fn cart_get(comm: Comm, room: c_int, lens: Ints, periods: Ints, coordinates: Ints) -> Result {
    expect!(Topology::Grid(grid) = comm, "Cartesian");
    cart_coords(comm.clone(), comm.rank as c_int, room, coordinates)?;
    lens.write(room as usize, &Vec::from_iter(grid.0.iter().map(|axis| axis.len)))?;
    periods.write(room as usize, &Vec::from_iter(grid.0.iter().map(|axis| axis.is_periodic.into())))
}

pub fn cart_coords(comm: Comm, rank: c_int, room: c_int, coordinates: Ints) -> Result {
    expect!(Topology::Grid(grid) = comm, "Cartesian");
    let count = grid.0.len();
    ensure!(length(room)? >= count, ERR_ARG, "there is room for {room} of {count} dimensions");
    coordinates.write(count, &grid.coordinates(comm.local.check(rank)?))
}

pub fn cart_rank(comm: Comm, coordinates: Ints, out: IntOut<'_>) -> Result {
    expect!(Topology::Grid(grid) = comm, "Cartesian");
    let coordinates = coordinates.read(grid.0.len())?;
    let Some(rank) = grid.rank_at(coordinates.iter().map(|&it| it.into())) else {
        fail!(ERR_ARG, "{coordinates:?} is off the grid");
    };
    give(out, rank)
}

pub fn cart_shift(
    comm: Comm,
    axis: c_int,
    steps: i64,
    source: IntOut<'_>,
    destination: IntOut<'_>,
) -> Result {
    expect!(Topology::Grid(grid) = comm, "Cartesian");
    let count = grid.0.len();
    ensure!((axis as usize) < count, ERR_DIMS, "there is no dimension {axis} among {count}");
    let [below, above] = grid.shift(comm.rank, axis as usize, steps);
    give(source, below).and(give(destination, above))
}

fn read_graph(comm: &Communicator, nodes: c_int, ends: Ints, edges: Ints) -> Result<Graph> {
    let size = comm.local.len();
    ensure!(
        length(nodes)? <= size,
        ERR_ARG,
        "a graph of {nodes} nodes needs more than {size} ranks"
    );
    let ends = ends.read(nodes as usize)?;
    ensure!([0].iter().chain(&ends).is_sorted(), ERR_ARG, "the graph's index must not fall");
    let edges = edges.read(ends.last().map_or(0, |&last| last as usize))?;
    if let Some(stray) = edges.iter().find(|edge| !(0..nodes).contains(edge)) {
        fail!(ERR_RANK, "an edge leads to {stray}, in a graph of {nodes} nodes");
    }
    Ok(Graph { ends, edges })
}

pub fn graph_create(
    old: Comm,
    nodes: c_int,
    ends: Ints,
    edges: Ints,
    _may_reorder: bool,
    out: CommOut<'_>,
) -> Result {
    let graph = read_graph(&old, nodes, ends, edges)?;
    create(&old, 0..graph.ends.len(), Topology::Graph(graph), out)
}

pub fn graph_map(comm: Comm, nodes: c_int, ends: Ints, edges: Ints, rank: IntOut<'_>) -> Result {
    map(&comm, read_graph(&comm, nodes, ends, edges)?.ends.len(), rank)
}

pub fn graphdims_get(comm: Comm, nodes: IntOut<'_>, edges: IntOut<'_>) -> Result {
    expect!(Topology::Graph(graph) = comm, "a graph");
    give(nodes, graph.ends.len() as c_int).and(give(edges, graph.edges.len() as c_int))
}

pub fn graph_get(
    comm: Comm,
    most_ends: c_int,
    most_edges: c_int,
    ends: Ints,
    edges: Ints,
) -> Result {
    expect!(Topology::Graph(graph) = comm, "a graph");
    ends.write(length(most_ends)?, &graph.ends).and(edges.write(length(most_edges)?, &graph.edges))
}

pub fn graph_neighbors_count(comm: Comm, rank: c_int, count: IntOut<'_>) -> Result {
    expect!(Topology::Graph(graph) = comm, "a graph");
    give(count, graph.neighbours(comm.local.check(rank)?).len() as c_int)
}

pub fn graph_neighbors(comm: Comm, rank: c_int, room: c_int, out: Ints) -> Result {
    expect!(Topology::Graph(graph) = comm, "a graph");
    out.write(length(room)?, graph.neighbours(comm.local.check(rank)?))
}

fn is_weighted(weights: Ints) -> bool {
    weights.address() != abi::UNWEIGHTED
}

fn read_edges(comm: &Communicator, count: usize, ranks: Ints, weights: Ints) -> Result<Vec<Edge>> {
    let ranks = ranks.read(count)?;
    let weights = if is_weighted(weights) { weights.read(count)? } else { vec![1; count] };
    let edge = |(rank, weight): (c_int, c_int)| {
        ensure!(weight >= 0, ERR_ARG, "the weight {weight} is negative");
        comm.route(rank).map(|_| [rank, weight])
    };
    ranks.into_iter().zip(weights).map(edge).collect()
}

#[expect(clippy::too_many_arguments)]
pub fn dist_graph_create_adjacent(
    old: Comm,
    in_degree: c_int,
    sources: Ints,
    in_weights: Ints,
    out_degree: c_int,
    destinations: Ints,
    out_weights: Ints,
    _: Info,
    _may_reorder: bool,
    out: CommOut<'_>,
) -> Result {
    let incoming = read_edges(&old, length(in_degree)?, sources, in_weights)?;
    let outgoing = read_edges(&old, length(out_degree)?, destinations, out_weights)?;
    let is_weighted = is_weighted(in_weights) && is_weighted(out_weights);
    create(
        &old,
        0..old.local.len(),
        Topology::Distributed { edges: [incoming, outgoing], is_weighted },
        out,
    )
}

/// Gives each rank its list, and returns all that this one was given.
fn deliver(comm: &Communicator, lists: &[Vec<Edge>]) -> Result<Vec<Edge>> {
    let sent: Vec<_> = lists.iter().map(Vec::len).collect();
    let mut received = vec![0; lists.len()];
    run(&comm.group, Call::all_to_all(&sent, &mut received))?;
    let mut edges = vec![[0; 2]; received.iter().sum()];
    run(
        &comm.group,
        Call::all_to_all_varying(&lists.concat(), &packed(sent), &mut edges, &packed(received)),
    )?;
    Ok(edges)
}

#[expect(clippy::too_many_arguments)]
pub fn dist_graph_create(
    old: Comm,
    count: c_int,
    sources: Ints,
    degrees: Ints,
    destinations: Ints,
    weights: Ints,
    _: Info,
    _may_reorder: bool,
    out: CommOut<'_>,
) -> Result {
    check_intra(&old)?;
    let (sources, degrees) = (sources.read(length(count)?)?, degrees.read(count as usize)?);
    let spans = packed(degrees.into_iter().map(length).collect::<Result<Vec<_>>>()?);
    let edges = read_edges(&old, spans.last().map_or(0, |last| last.end), destinations, weights)?;
    let [mut incoming, mut outgoing] = [(); 2].map(|()| vec![Vec::new(); old.local.len()]);
    for (source, span) in sources.into_iter().zip(spans) {
        for &[destination, weight] in &edges[span] {
            incoming[old.local.check(destination)?].push([source, weight]);
            outgoing[old.local.check(source)?].push([destination, weight]);
        }
    }
    let edges = [deliver(&old, &incoming)?, deliver(&old, &outgoing)?];
    create(
        &old,
        0..old.local.len(),
        Topology::Distributed { edges, is_weighted: is_weighted(weights) },
        out,
    )
}

pub fn dist_graph_neighbors_count(
    comm: Comm,
    in_degree: IntOut<'_>,
    out_degree: IntOut<'_>,
    flag: Flag<'_>,
) -> Result {
    expect!(Topology::Distributed { edges, is_weighted } = comm, "a distributed graph");
    in_degree.set(edges[0].len() as c_int);
    out_degree.set(edges[1].len() as c_int);
    give(flag, *is_weighted)
}

pub fn dist_graph_neighbors(
    comm: Comm,
    most_in: c_int,
    sources: Ints,
    in_weights: Ints,
    most_out: c_int,
    destinations: Ints,
    out_weights: Ints,
) -> Result {
    expect!(
        Topology::Distributed { edges, is_weighted: has_weights } = comm,
        "a distributed graph"
    );
    let sides = [(most_in, sources, in_weights), (most_out, destinations, out_weights)];
    for (edges, (room, ranks, weights)) in edges.iter().zip(sides) {
        let column = |at: usize| Vec::from_iter(edges.iter().map(|edge| edge[at]));
        ranks.write(length(room)?, &column(0))?;
        if *has_weights && is_weighted(weights) {
            weights.write(room as usize, &column(1))?;
        }
    }
    Ok(())
}
