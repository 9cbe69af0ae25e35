//! A path and a backup that no one failure takes both of.

use std::collections::VecDeque;

use crate::{Graph, Hop, Node, Path, Rate, Router};

/// A path, and what to use when it fails.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The path in use.
    pub path: Path,
    /// It shares no link with `path`, and no node but the ends and shareable ones.
    /// `None` means that no two such paths exist.
    pub backup: Option<Path>,
}

impl Router {
    /// Two paths that each have room for `rate`, whenever two exist; else the one that does.
    ///
    /// The path is that of [`path`](Self::path), unless that would leave no way for a backup.
    /// Then the two are the pair of fewest hops in sum, and the path is the shorter.
    pub fn path_with_backup(
        &mut self,
        graph: &Graph,
        from: Node,
        to: Node,
        rate: Rate,
    ) -> Option<Route> {
        self.path_with_backup_by(graph, from, to, |hop| graph.load_if_room(hop, to, rate))
    }

    /// As [`path_with_backup`](Self::path_with_backup), over the hops that have a `toll`.
    pub fn path_with_backup_by(
        &mut self,
        graph: &Graph,
        from: Node,
        to: Node,
        toll: impl Fn(Hop) -> Option<u64>,
    ) -> Option<Route> {
        let path = self.path_by(graph, from, to, &toll)?;
        if let Some(backup) = self.backup_by(graph, &path, &toll) {
            return Some(Route { path, backup: Some(backup) });
        }
        Some(untangle(graph, &path, to, &toll).unwrap_or(Route { path, backup: None }))
    }

    /// As [`path_by`](Self::path_by), among the paths that can be a backup of `path`.
    pub fn backup_by(
        &mut self,
        graph: &Graph,
        path: &Path,
        toll: impl Fn(Hop) -> Option<u64>,
    ) -> Option<Path> {
        let to = path.nodes().last()?;
        self.path_by(graph, path.start, to, avoiding(graph, path, toll))
    }

    /// As [`cheapest_by`](Self::cheapest_by), among the paths that can be a backup of `path`.
    pub fn cheapest_backup_by(
        &mut self,
        graph: &Graph,
        path: &Path,
        toll: impl Fn(Hop) -> Option<u64>,
    ) -> Option<Path> {
        let to = path.nodes().last()?;
        self.cheapest_by(graph, path.start, to, avoiding(graph, path, toll))
    }
}

/// `toll`, less the hops that a backup of `path` may not take.
fn avoiding(
    graph: &Graph,
    path: &Path,
    toll: impl Fn(Hop) -> Option<u64>,
) -> impl Fn(Hop) -> Option<u64> {
    let mut links: Vec<_> = path.links().collect();
    let mut relays: Vec<_> = path.relays().filter(|&node| !graph.is_shareable(node)).collect();
    links.sort_unstable();
    relays.sort_unstable();
    move |hop| {
        let is_taken =
            links.binary_search(&hop.link()).is_ok() || relays.binary_search(&hop.to()).is_ok();
        if is_taken { None } else { toll(hop) }
    }
}

/// Finds the shortest pair where the shortest path, `first`, blocks every backup (Bhandari's
/// method). A second path may run backwards along the first; such hops cancel, and what is left of
/// the two falls into two disjoint paths.
fn untangle(
    graph: &Graph,
    first: &Path,
    to: Node,
    toll: impl Fn(Hop) -> Option<u64>,
) -> Option<Route> {
    let mut hops = first.hops.clone();
    for hop in second_path(graph, first, to, toll)? {
        match hops.iter().position(|&taken| taken == hop.reversed()) {
            Some(cancelled) => drop(hops.remove(cancelled)),
            None => hops.push(hop),
        }
    }
    let mut pair = [(); 2].map(|()| Path { start: first.start, hops: Vec::new() });
    for path in &mut pair {
        let mut node = path.start;
        while node != to {
            let hop = hops.remove(hops.iter().position(|hop| hop.from() == node)?);
            path.hops.push(hop);
            node = hop.to();
        }
    }
    pair.sort_by_key(|path| path.hops.len());
    let [path, backup] = pair;
    Some(Route { path, backup: Some(backup) })
}

/// The hops, in no order, of the shortest path in what `first` leaves, where undoing a hop of
/// `first` counts as minus one (Bellman-Ford).
fn second_path(
    graph: &Graph,
    first: &Path,
    to: Node,
    toll: impl Fn(Hop) -> Option<u64>,
) -> Option<Vec<Hop>> {
    let mut arrival = vec![None; graph.node_count()];
    first.hops.iter().for_each(|&hop| arrival[hop.to()] = Some(hop));
    // A state is twice a node, plus one if the search may leave it by any hop. One that runs into
    // a node that `first` holds may only go backwards from there.
    let holds = |node: Node| arrival[node].is_some() && node != to && !graph.is_shareable(node);
    let (start, goal) = (2 * first.start + 1, 2 * to + 1);
    let mut distance = vec![(i64::MAX, 0u64); 2 * graph.node_count()];
    let mut came_by = vec![(start, Hop::default()); distance.len()];
    distance[start] = (0, 0);
    let mut queue = VecDeque::from([start]);
    while let Some(state) = queue.pop_front() {
        let (node, is_free) = (state / 2, state % 2 == 1);
        for &hop in graph.exits(node) {
            let (next, hops, toll) = if arrival[node] == Some(hop.reversed()) {
                (2 * hop.to() + 1, -1, 0)
            } else if let Some(toll) = toll(hop)
                && is_free
                && arrival[hop.to()] != Some(hop)
            {
                (2 * hop.to() + usize::from(!holds(hop.to())), 1, toll)
            } else {
                continue;
            };
            let through = (distance[state].0 + hops, distance[state].1.saturating_add(toll));
            if through < distance[next] {
                (distance[next], came_by[next]) = (through, (state, hop));
                queue.push_back(next);
            }
        }
    }
    if distance[goal].0 == i64::MAX {
        return None;
    }
    let (mut state, mut hops) = (goal, Vec::new());
    while state != start {
        hops.push(came_by[state].1);
        state = came_by[state].0;
    }
    Some(hops)
}
