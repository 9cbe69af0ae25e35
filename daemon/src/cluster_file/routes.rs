//! The routes between a cluster's zones, through its gateways.

use unisono_routes::{Graph, Hop, Node, Path, Rate, Router, UNLIMITED};
use unisono_uapi::atlas::{Atlas, MachineId, Route, Strand};

/// The most strands over which two zones' traffic is spread.
const MOST_STRANDS: usize = 8;

/// Machines that are in the same networks.
struct Zone {
    node: Node,
    /// One of them.
    sample: MachineId,
    /// Those that run ranks.
    workers: Vec<MachineId>,
    gateways: usize,
}

/// The gateways come first in the graph, then the networks, and then the zones.
struct Layout {
    graph: Graph,
    gateways: Vec<MachineId>,
    zones: Vec<Zone>,
}

impl Layout {
    fn of(atlas: &Atlas, capacity: Rate) -> Self {
        let gateways: Vec<_> =
            atlas.all().filter(|(_, it)| it.is_gateway).map(|(id, _)| id).collect();
        let mut graph = Graph::default();
        gateways.iter().for_each(|_| _ = graph.add_node(capacity));
        let networks: Vec<_> =
            atlas.networks.iter().map(|_| graph.add_shareable_node(UNLIMITED)).collect();
        for (node, &gateway) in gateways.iter().enumerate() {
            for &network in &atlas.machine(gateway).networks {
                graph.add_link(node, networks[network as usize], UNLIMITED);
            }
        }
        let mut zones = Vec::<Zone>::new();
        for (id, machine) in atlas.all() {
            if machine.zone as usize == zones.len() {
                let node = graph.add_node(UNLIMITED);
                let near = (0..gateways.len())
                    .filter(|&it| atlas.network_between(id, gateways[it]).is_some());
                let count = near.map(|gateway| graph.add_link(node, gateway, UNLIMITED)).count();
                zones.push(Zone { node, sample: id, workers: Vec::new(), gateways: count });
            }
            zones[machine.zone as usize].workers.extend(machine.node.map(|_| id));
        }
        Self { graph, gateways, zones }
    }

    fn route(&self, path: &Path) -> Route {
        path.nodes().filter_map(|node| self.gateways.get(node).copied()).collect()
    }

    /// Finds a strand with room for `pairs` of machines, and loads its first route.
    fn strand(&mut self, router: &mut Router, ends: [Node; 2], pairs: Rate) -> Option<Strand> {
        let (graph, first_zone, [from, to]) = (&self.graph, self.zones[0].node, ends);
        // Only gateways forward, though other machines may be in two networks as well.
        let toll = |hop: Hop| {
            graph.load_if_room(hop, to, pairs).filter(|_| hop.to() < first_zone || hop.to() == to)
        };
        let found = router.path_with_backup_by(graph, from, to, toll)?;
        self.graph.add_load(&found.path, pairs);
        Some([&found.path].into_iter().chain(&found.backup).map(|path| self.route(path)).collect())
    }
}

/// For each of `count` strands, the pairs of machines that take it.
fn pairs_by_strand(ours: &[MachineId], theirs: &[MachineId], count: usize) -> Vec<Rate> {
    let [ours, theirs] = [ours, theirs].map(|machines| {
        let mut by_rest = vec![0u64; count];
        machines.iter().for_each(|it| by_rest[it.0 as usize % count] += 1);
        by_rest
    });
    let pairs =
        |strand| (0..count).map(|rest| ours[rest] * theirs[(count + strand - rest) % count]).sum();
    (0..count).map(pairs).collect()
}

/// Works out the strands, for gateways that each serve up to `capacity` pairs of machines. Else
/// returns a network that cannot be reached, and why.
pub fn lay(atlas: &mut Atlas, capacity: Option<u32>) -> Result<(), (u32, String)> {
    let mut layout = Layout::of(atlas, capacity.map_or(UNLIMITED, Rate::from));
    let mut router = Router::default();
    for (to, from) in (0..layout.zones.len()).flat_map(|to| (0..to).map(move |from| (to, from))) {
        let (ours, theirs) = (&layout.zones[from], &layout.zones[to]);
        if atlas.network_between(ours.sample, theirs.sample).is_some() {
            continue;
        }
        let (ends, samples) = ([ours.node, theirs.node], [ours.sample, theirs.sample]);
        let count = ours.gateways.min(theirs.gateways).clamp(1, MOST_STRANDS);
        for pairs in pairs_by_strand(&ours.workers, &theirs.workers, count) {
            let Some(strand) = layout.strand(&mut router, ends, pairs) else {
                let [here, there] = samples.map(|it| atlas.machine(it).networks[0]);
                let [from, to] = [here, there].map(|it| &atlas.networks[it as usize].name);
                let why = match layout.strand(&mut router, ends, 0) {
                    Some(_) => format!(
                        "no gateway has room for {pairs} more pairs of machines: raise their capacity, or add one"
                    ),
                    None => "no chain of [gateways] joins them".into(),
                };
                return Err((
                    there,
                    format!("the network {to:?} cannot be reached from {from:?}: {why}"),
                ));
            };
            atlas.strands.entry((from as u32, to as u32)).or_default().push(strand);
        }
    }
    Ok(())
}
