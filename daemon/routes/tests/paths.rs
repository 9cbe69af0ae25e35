//! The router against a list of every path, on small random graphs.

use unisono_routes::{Graph, Hop, Node, Path, Rate, Router, UNLIMITED};

fn graph_of(nodes: usize, links: &[(Node, Node)]) -> Graph {
    let mut graph = Graph::default();
    (0..nodes).for_each(|_| _ = graph.add_node(UNLIMITED));
    links.iter().for_each(|&(a, b)| _ = graph.add_link(a, b, 10));
    graph
}

fn random_graph(rng: &mut fastrand::Rng, router: &mut Router) -> Graph {
    let (mut graph, nodes) = (Graph::default(), rng.usize(2..11));
    for _ in 0..nodes {
        match rng.u8(..5) {
            0 => graph.add_shareable_node(rng.u64(..30)),
            _ => graph.add_node(rng.u64(..30)),
        };
    }
    for _ in 0..rng.usize(nodes..2 * nodes) {
        graph.add_link(rng.usize(..nodes), rng.usize(..nodes), rng.u64(1..12));
    }
    for _ in 0..6 {
        let rate = rng.u64(1..4);
        if let Some(path) = router.path(&graph, rng.usize(..nodes), rng.usize(..nodes), rate) {
            graph.add_load(&path, rate);
        }
    }
    graph
}

fn all_paths(graph: &Graph, from: Node, to: Node, rate: Rate) -> Vec<Vec<Hop>> {
    let (mut open, mut paths) = (vec![Vec::<Hop>::new()], Vec::new());
    while let Some(hops) = open.pop() {
        let node = hops.last().map_or(from, |hop| hop.to());
        if node == to {
            paths.push(hops);
        } else if node == from || graph.node_load(node) + rate <= graph.node_capacity(node) {
            for &hop in graph.exits(node) {
                let is_new = hop.to() != node && hops.iter().all(|past| past.from() != hop.to());
                if is_new && graph.load(hop) + rate <= graph.capacity(hop.link()) {
                    open.push([&hops[..], &[hop]].concat());
                }
            }
        }
    }
    paths
}

fn are_disjoint(graph: &Graph, a: &[Hop], b: &[Hop]) -> bool {
    let shared_relay = |x: &Hop| b[1..].iter().any(|y| x.from() == y.from());
    a.iter().all(|x| b.iter().all(|y| x.link() != y.link()))
        && !a[1..].iter().any(|x| shared_relay(x) && !graph.is_shareable(x.from()))
}

#[test]
fn the_path_is_the_shortest_with_room_and_then_the_least_loaded() {
    let (mut rng, mut router) = (fastrand::Rng::with_seed(1), Router::default());
    for _ in 0..5000 {
        let graph = random_graph(&mut rng, &mut router);
        let rank = |hops: &[Hop]| {
            let relayed: Rate = hops[1..].iter().map(|hop| graph.node_load(hop.from())).sum();
            (hops.len(), relayed + hops.iter().map(|&hop| graph.load(hop)).sum::<Rate>())
        };
        let (all, found) = (all_paths(&graph, 0, 1, 2), router.path(&graph, 0, 1, 2));
        assert!(found.iter().all(|path| all.contains(&path.hops().to_vec())));
        assert_eq!(found.map(|path| rank(path.hops())), all.iter().map(|hops| rank(hops)).min());
    }
}

#[test]
fn the_cheapest_path_pays_the_least_toll() {
    let (mut rng, mut router) = (fastrand::Rng::with_seed(3), Router::default());
    for _ in 0..20_000 {
        let graph = random_graph(&mut rng, &mut router);
        let tolls: Vec<_> = (0..40).map(|_| 1 + (rng.u64(..64) >> rng.u32(..6))).collect();
        let sum = |hops: &[Hop]| hops.iter().map(|hop| tolls[hop.index()]).sum::<u64>();
        let toll = |hop: Hop| graph.load_if_room(hop, 1, 1).map(|_| tolls[hop.index()]);
        let (all, found) = (all_paths(&graph, 0, 1, 1), router.cheapest_by(&graph, 0, 1, toll));
        assert!(found.iter().all(|path| all.contains(&path.hops().to_vec())));
        assert_eq!(found.map(|path| sum(path.hops())), all.iter().map(|hops| sum(hops)).min());
    }
}

#[test]
fn a_backup_is_found_whenever_a_pair_exists() {
    let (mut rng, mut router) = (fastrand::Rng::with_seed(2), Router::default());
    let mut traps = 0;
    for _ in 0..50_000 {
        let graph = random_graph(&mut rng, &mut router);
        let all = all_paths(&graph, 0, 1, 1);
        let pairs = all.iter().flat_map(|a| all.iter().map(move |b| (a, b)));
        let disjoint = pairs.filter(|(a, b)| are_disjoint(&graph, a, b));
        let fewest_hops = disjoint.map(|(a, b)| a.len() + b.len()).min();
        let Some(route) = router.path_with_backup(&graph, 0, 1, 1) else {
            assert!(all.is_empty());
            continue;
        };
        assert!(all.contains(&route.path.hops().to_vec()));
        assert_eq!(route.backup.is_some(), fewest_hops.is_some());
        let Some(backup) = route.backup else { continue };
        assert!(all.contains(&backup.hops().to_vec()));
        assert!(are_disjoint(&graph, route.path.hops(), backup.hops()));
        if router.path(&graph, 0, 1, 1).unwrap() != route.path {
            traps += 1;
            assert_eq!(Some(route.path.hops().len() + backup.hops().len()), fewest_hops);
        }
    }
    assert!(traps >= 10, "only {traps} cases were traps");
}

#[test]
fn a_shortest_path_that_blocks_every_backup_is_given_up() {
    let links = [(0, 1), (1, 2), (2, 3), (0, 4), (4, 5), (5, 2), (1, 6), (6, 7), (7, 3)];
    let (graph, mut router) = (graph_of(8, &links), Router::default());
    assert!(router.path(&graph, 0, 3, 1).unwrap().nodes().eq([0, 1, 2, 3]));
    let route = router.path_with_backup(&graph, 0, 3, 1).unwrap();
    assert!(route.path.nodes().eq([0, 1, 6, 7, 3]));
    assert!(route.backup.unwrap().nodes().eq([0, 4, 5, 2, 3]));
}

#[test]
fn removing_a_load_or_a_link_is_seen_by_the_next_path() {
    let (mut graph, mut router) = (graph_of(3, &[(0, 1), (1, 2), (0, 2)]), Router::default());
    let mut nodes = |graph: &Graph, from, to| {
        router.path(graph, from, to, 6).as_ref().map(|path| Path::nodes(path).collect::<Vec<_>>())
    };
    let direct = Router::default().path(&graph, 0, 2, 6).unwrap();
    graph.add_load(&direct, 6);
    assert_eq!(nodes(&graph, 0, 2), Some(vec![0, 1, 2]));
    assert_eq!(nodes(&graph, 2, 0), Some(vec![2, 0]));
    graph.remove_link(0);
    assert_eq!(nodes(&graph, 0, 2), None);
    graph.remove_load(&direct, 6);
    assert_eq!(nodes(&graph, 0, 2), Some(vec![0, 2]));
    assert_eq!(nodes(&graph, 1, 1), Some(vec![1]));
}
