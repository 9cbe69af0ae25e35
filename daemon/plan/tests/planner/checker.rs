//! Verifies a plan from its JSON alone. It shares no code with the planner.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use unisono_plan::{Distances, Plan, Problem};

const TOLERANCE: f64 = 1.0 + 1e-9;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}

type Capacities = BTreeMap<(usize, usize), f64>;

/// The plan's cost. It panics if the plan breaks any rule of `problem`.
#[track_caller]
pub fn verified_cost(problem: &Problem, plan: &Plan) -> f64 {
    check(problem, &serde_json::to_value(plan).unwrap()).unwrap()
}

pub fn check(problem: &Problem, json: &Value) -> Result<f64, String> {
    let index: BTreeMap<_, _> = problem.nodes.iter().map(|it| it.name.as_str()).zip(0..).collect();
    let node = |name: &Value| -> usize { index[name.as_str().unwrap()] };
    let (mut capacities, mut cost) = (Capacities::new(), 0.0);
    let mut degrees = vec![0; index.len()];
    for link in json["links"].as_array().unwrap() {
        let (a, b, capacity) =
            (node(&link["a"]), node(&link["b"]), link["capacity"].as_f64().unwrap());
        for (from, to) in [(a, b), (b, a)] {
            require!(capacities.insert((from, to), capacity).is_none(), "{link} is there twice");
            degrees[from] += 1;
            require!(degrees[from] <= problem.nodes[from].max_degree, "{link} is one too many");
        }
        let length = match &problem.distances {
            Distances::Equal => 1.0,
            Distances::Points(at) => (at[a][0] - at[b][0]).hypot(at[a][1] - at[b][1]),
            Distances::Table(table) => *table.get(&(a.min(b), a.max(b))).ok_or("no such pair")?,
        };
        let name = link["type"].as_str().unwrap_or("");
        let kind = problem.link_types.iter().find(|it| it.name == name).ok_or("no such type")?;
        require!(
            capacity == kind.capacity || kind.capacity.is_infinite(),
            "{link} is not on offer"
        );
        require!(length <= kind.reach * TOLERANCE, "{link} is too long");
        cost += kind.price + kind.price_per_distance * length;
    }
    let stated = json["cost"].as_f64().unwrap();
    require!(stated <= cost * TOLERANCE && cost <= stated * TOLERANCE, "it costs {cost}");
    require!(json["lower_bound"].as_f64().unwrap() <= cost * TOLERANCE, "the bound is no bound");

    let listed = json["routes"].as_array().unwrap();
    require!(listed.len() == problem.flows.len(), "a flow has no route");
    let mut routes = Vec::new();
    for (flow, route) in problem.flows.iter().zip(listed) {
        require!((node(&route["from"]), node(&route["to"])) == (flow.from, flow.to), "{route}");
        let ways = [&route["path"], &route["backup"]].into_iter().map_while(Value::as_array);
        let ways: Vec<Vec<_>> = ways.map(|way| way.iter().map(node).collect()).collect();
        require!(ways.len() == 1 + usize::from(problem.survive), "{route} lacks a path");
        let mut crossed = BTreeSet::from([flow.from, flow.to]);
        for way in &ways {
            require!(
                way.first() == Some(&flow.from) && way.last() == Some(&flow.to),
                "{route} strays"
            );
            require!(
                way.windows(2).all(|it| capacities.contains_key(&(it[0], it[1]))),
                "{route} jumps"
            );
            require!(
                way[1..way.len() - 1].iter().all(|&it| crossed.insert(it)),
                "{route} shares a node"
            );
        }
        require!(ways.len() == 1 || ways[0] != ways[1], "{route} shares a link");
        routes.push(ways);
    }
    check_loads(problem, &capacities, &routes).map(|()| cost)
}

/// Tries the intact network, and then each failure. `routes` may cover only the first flows.
pub fn check_loads(
    problem: &Problem,
    capacities: &Capacities,
    routes: &[Vec<Vec<usize>>],
) -> Result<(), String> {
    let mut failures = vec![Vec::new()];
    if problem.survive {
        failures.extend((0..problem.nodes.len()).map(|node| vec![node]));
        failures.extend(capacities.keys().filter(|(a, b)| a < b).map(|&(a, b)| vec![a, b]));
    }
    for failed in failures {
        let is_hit = |way: &[usize]| match failed[..] {
            [node] => way.contains(&node),
            [a, b] => way.windows(2).any(|hop| hop == [a, b] || hop == [b, a]),
            _ => false,
        };
        let (mut loads, mut forwarded) = (Capacities::new(), vec![0.0; problem.nodes.len()]);
        for (flow, ways) in problem.flows.iter().zip(routes) {
            let Some(way) = ways.iter().find(|way| !is_hit(way)) else {
                require!(failed == [flow.from] || failed == [flow.to], "{failed:?} cuts {flow:?}");
                continue;
            };
            way.windows(2).for_each(|hop| *loads.entry((hop[0], hop[1])).or_default() += flow.rate);
            way[1..way.len() - 1].iter().for_each(|&node| forwarded[node] += flow.rate);
        }
        for (hop, load) in loads {
            require!(
                load <= capacities[&hop] * TOLERANCE,
                "without {failed:?}, {hop:?} carries {load}"
            );
        }
        for (node, load) in problem.nodes.iter().zip(forwarded) {
            require!(
                load <= node.max_forward * TOLERANCE,
                "without {failed:?}, {node:?} forwards {load}"
            );
        }
    }
    Ok(())
}
