//! Plans whose right answer is known, impossible demands, and the checker itself.

use serde_json::{Value, json};
use unisono_plan::{Distances, LinkType, Settings};

use crate::checker::check;
use crate::planted::{Hidden, Pattern, planted, problem_of};
use crate::{checked_plan, problem};

const SQUARE: &str = "a,b,6\nb,c,6\nc,d,6\nd,a,6\na,c,3\n";
const EFFORT: f64 = 0.05;

fn links(plan: &unisono_plan::Plan) -> String {
    let links = plan.links.iter().map(|it| format!("{}-{}{}", it.a, it.b, it.link_type));
    links.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_same_seed_gives_the_same_plan_and_another_seed_another() {
    let (mut problem, _) = planted(Hidden::Torus, Pattern::Near(3), 25, 150, 1);
    problem.survive = true;
    let plan = |seed| unisono_plan::plan(&problem, &Settings { seed, effort: EFFORT }, |_| {});
    assert_eq!(plan(5).unwrap(), plan(5).unwrap());
    assert_ne!(plan(5).unwrap(), plan(6).unwrap());
}

#[test]
fn without_a_capacity_each_group_gets_a_tree_of_links_as_large_as_their_load() {
    let plan =
        checked_plan(&problem("a,b,5\nb,c,7\na,c,1\nx,y,2\n", f64::INFINITY), EFFORT).unwrap();
    assert_eq!((links(&plan), plan.lower_bound), ("a-b b-c x-y".into(), 3.0));
    assert!(plan.links.iter().map(|link| link.capacity).eq([6.0, 8.0, 2.0]));
}

#[test]
fn decimal_rates_that_fill_a_link_exactly_fit() {
    let plan = checked_plan(&problem("a,b,0.1\na,c,0.2\nb,c,0.1\n", 0.3), EFFORT).unwrap();
    assert_eq!(plan.cost, 2.0);
}

#[test]
fn survival_takes_a_ring_where_there_is_room_and_more_where_there_is_not() {
    let (mut problem, _) = planted(Hidden::Torus, Pattern::Uniform, 36, 200, 1);
    problem.survive = true;
    let tight = checked_plan(&problem, EFFORT).unwrap();
    problem.link_types[0].capacity = f64::INFINITY;
    assert_eq!(checked_plan(&problem, EFFORT).unwrap().cost, 36.0);
    assert!(
        tight.cost > 36.0
            && tight.links.iter().any(|it| it.worst_load > it.load[0].max(it.load[1]))
    );
}

#[test]
fn hosts_with_one_port_are_joined_through_a_switch_that_has_no_flows() {
    let mut problem = problem(SQUARE, 10.0);
    problem.read_nodes("name,ports\na,1\nb,1\nc,1\nd,1\ns,8\nt,3\n").unwrap();
    assert_eq!(links(&checked_plan(&problem, EFFORT).unwrap()), "a-s b-s c-s d-s");
}

#[test]
fn each_link_gets_the_cheapest_type_that_reaches_and_carries_its_load() {
    let mut problem = problem("a,b,50\na,d,5\n", 1.0);
    let types = "name,capacity,price,price per distance,reach\nS,10,1,,3\nL,100,4,,3\nF,10,2,1,\n";
    problem.read_link_types(types).unwrap();
    problem.read_distances("a,b,1\nb,c,2\nc,d,5\na,d,9\n").unwrap();
    let plan = checked_plan(&problem, EFFORT).unwrap();
    assert_eq!((links(&plan), plan.cost), ("a-bL b-cS d-cF".into(), 12.0));
}

#[test]
fn the_usual_topologies_are_counted_and_loaded_right() {
    let pairs = (0..9).flat_map(|a| (0..9).map(move |b| (a, b))).filter(|(a, b)| a != b);
    let plan =
        checked_plan(&problem_of(9, pairs.map(|pair| (pair, 1.0)).collect(), 9.0), EFFORT).unwrap();
    let rows =
        plan.comparison.iter().map(|it| (it.name, it.links, it.max_degree, it.mean_hops, it.fault));
    let rows: Vec<_> = rows.skip(1).collect();
    assert_eq!(
        rows,
        [
            ("ring", 9, 2, 2.5, Some("over capacity")),
            ("star", 8, 8, 16.0 / 9.0, None),
            ("torus", 18, 4, 1.5, None),
            ("full mesh", 36, 8, 1.0, None)
        ]
    );
    assert_eq!((plan.comparison[1].max_load, plan.cost), (10.0, 8.0));
    assert!(
        plan.to_string().starts_with("Cost 8: 8 link(s) carry 72 flow(s). No topology costs less.")
    );
}

#[test]
fn an_impossible_demand_names_the_flow_and_the_limit() {
    let all_pairs = String::from_iter((0..25).map(|it| format!("{},{},4\n", it / 5, it % 5)));
    let refusal = |flows: &str, adjust: fn(&mut unisono_plan::Problem)| {
        let mut problem = problem(flows, 10.0);
        adjust(&mut problem);
        checked_plan(&problem, EFFORT).unwrap_err().to_string()
    };
    for (message, flow, limit) in [
        (refusal("a,b,1\nb,c,11", |_| {}), "from b to c (rate 11)", "capacity is 10"),
        (refusal("a,b,6\na,c,7\na,d,6", |it| it.limit_degree(2)), "from a to c", "max degree is 2"),
        (refusal("a,b,1", |it| it.survive = true), "from a to b", "only 1 other node"),
        (refusal(SQUARE, |it| it.read_distances("a,b,1\nc,d,1").unwrap()), "from b to c", "reach"),
        (refusal("a,b,1\nb,c,1", |it| it.limit_degree(1)), "from ", "max degree of 1"),
        (refusal(&all_pairs, |it| it.limit_degree(2)), "from ", "capacity of 10"),
    ] {
        assert!(
            message.contains(&format!("the flow {flow}")) && message.contains(limit),
            "{message}"
        );
    }
}

#[test]
fn any_mix_of_limits_gives_a_valid_plan_or_a_refusal() {
    let (mut rng, mut planned) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..300 {
        let nodes = rng.usize(2..12);
        let flow = |_| {
            let from = rng.usize(..nodes);
            ((from, (from + rng.usize(1..nodes)) % nodes), rng.f64() * 5.0 + 1e-9)
        };
        let mut problem = problem_of(nodes, (0..nodes * 2).map(flow).collect(), 20.0);
        problem.flows.truncate(rng.usize(1..=2 * nodes));
        problem.survive = rng.bool();
        for node in &mut problem.nodes {
            node.max_degree = rng.choice([1, 2, 3, 4, 4, 9, 9, usize::MAX]).unwrap();
            node.max_forward = rng.choice([0.0, 8.0, 30.0, f64::INFINITY]).unwrap();
        }
        if rng.bool() {
            problem.distances = Distances::Points((0..nodes).map(|_| [rng.f64(), 0.0]).collect());
        }
        for name in 0..rng.usize(..3) {
            let [capacity, price, price_per_distance] =
                [9.0, 2.0, 2.0].map(|most| (most * rng.f64()).floor());
            problem.link_types[0].reach = 0.5;
            let (name, reach) = (name.to_string(), 2.0 * rng.f64());
            problem.link_types.push(LinkType { name, capacity, price, price_per_distance, reach });
        }
        planned += usize::from(checked_plan(&problem, 0.003).is_ok());
    }
    assert!(planned > 100, "{planned}");
}

#[test]
fn names_stay_text_in_the_picture() {
    let problem = problem("<script>&,b,1234\n", 2000.0);
    let svg = checked_plan(&problem, EFFORT).unwrap().svg(&problem);
    assert!(svg.contains(">&lt;script&gt;&amp;<") && !svg.contains("<script"));
    assert!(svg.contains(">1234/2000<") && !svg.contains("NaN"));
}

#[test]
fn the_checker_refuses_each_kind_of_wrong_plan() {
    let mut problem = problem("a,b,6\na,c,4\n", 10.0);
    problem.survive = true;
    let link = |a, b| json!({ "a": a, "b": b, "capacity": 10 });
    let route =
        |to, via| json!({ "from": "a", "to": to, "path": ["a", to], "backup": ["a", via, to] });
    let right = json!({
        "cost": 3, "lower_bound": 3,
        "links": [link("a", "b"), link("b", "c"), link("a", "c")],
        "routes": [route("b", "c"), route("c", "b")],
    });
    assert_eq!(check(&problem, &right), Ok(3.0));
    for (place, value, message) in [
        ("/cost", json!(2), "it costs 3"),
        ("/links/0/capacity", json!(11), "not on offer"),
        ("/links/1", link("b", "a"), "twice"),
        ("/routes/0/backup", Value::Null, "lacks a path"),
        ("/routes/0/backup", json!(["a", "b"]), "shares a link"),
        ("/routes/0/path", json!(["a", "c", "b"]), "shares a node"),
        ("/routes/0/path", json!(["a", "c"]), "strays"),
        ("/routes/0/path", json!(["a", "a", "b"]), "jumps"),
    ] {
        let mut wrong = right.clone();
        *wrong.pointer_mut(place).unwrap() = value;
        assert!(check(&problem, &wrong).unwrap_err().contains(message), "{message}");
    }
    problem.nodes[2].max_forward = 5.0;
    assert!(check(&problem, &right).unwrap_err().contains("forwards 6"));
    problem.flows[1].rate = 5.0;
    assert!(check(&problem, &right).unwrap_err().contains("carries 11"));
    problem.limit_degree(1);
    assert!(check(&problem, &right).unwrap_err().contains("one too many"));
}
