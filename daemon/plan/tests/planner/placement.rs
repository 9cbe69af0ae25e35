//! Ranks on hosts.

use unisono_plan::{Error, Hosts, Placement, Settings, Traffic};

use crate::stencil::shuffled_stencil;

fn place(
    traffic: &Traffic,
    ranks: Option<usize>,
    slots: &[Option<usize>],
    distance: fn(usize, usize) -> u8,
) -> Result<Placement, Error> {
    let hosts = Hosts { slots: slots.to_vec(), distance: &distance };
    let placement = unisono_plan::place(traffic, ranks, &hosts, &Settings::default())?;
    for (host, slots) in slots.iter().enumerate() {
        assert!(slots.is_none_or(|slots| count(&placement, host) <= slots));
    }
    let host = |node: usize| placement.hosts[traffic.names[node].parse::<usize>().unwrap()];
    let apart = traffic.flows.iter().filter(|flow| host(flow.from) != host(flow.to));
    assert_eq!(apart.map(|flow| flow.rate).sum::<f64>(), placement.exposure.between_hosts);
    Ok(placement)
}

fn count(placement: &Placement, host: usize) -> usize {
    placement.hosts.iter().filter(|&&it| it == host).count()
}

#[test]
fn a_shuffled_grid_is_cut_into_tiles() {
    let traffic = shuffled_stencil(16, 2, 1);
    let placement = place(&traffic, None, &[None; 16], |_, _| 1).unwrap();
    // Three cuts each way, across 16 pairs that talk in both directions.
    assert_eq!(placement.exposure.between_hosts, 192.0);
    assert!((0..16).all(|host| count(&placement, host) == 16));
    assert_eq!(placement, place(&traffic, None, &[None; 16], |_, _| 1).unwrap());
}

#[test]
fn neighbouring_tiles_go_to_neighbouring_networks() {
    // Four networks in a row, whose hosts are listed in turn.
    let distance = |a: usize, b: usize| 1 + 4 * (a % 4).abs_diff(b % 4) as u8;
    let placement = place(&shuffled_stencil(64, 1, 1), None, &[Some(8); 8], distance).unwrap();
    assert_eq!(placement.exposure.cost, 2.0 * (4.0 + 3.0 * 5.0));
}

#[test]
fn spare_slots_stay_empty_and_silent_ranks_get_a_place() {
    let traffic = Traffic::read("0,3,5\n3,4,5\n1,2,5\n").unwrap();
    let placement =
        place(&traffic, Some(6), &[Some(2), Some(0), Some(2), Some(3)], |_, _| 1).unwrap();
    assert_eq!((placement.hosts.len(), placement.exposure.between_hosts), (6, 0.0));
}

#[test]
fn any_slots_are_kept_to_and_the_order_of_ranks_is_never_better() {
    let mut rng = fastrand::Rng::with_seed(1);
    for seed in 0..40 {
        let mut traffic = shuffled_stencil(rng.usize(2..9), 2, seed);
        traffic.flows.retain(|_| rng.bool());
        let mut slots: Vec<_> = (0..rng.usize(..9)).map(|_| Some(rng.usize(..20))).collect();
        slots.push(None);
        let placement = place(&traffic, None, &slots, |a, b| 1 + (a % 3 != b % 3) as u8).unwrap();
        assert!(placement.exposure.cost <= placement.in_order.cost);
    }
}

#[test]
fn too_few_slots_or_a_name_that_is_no_rank_is_refused() {
    let refusal = |flows, ranks| {
        place(&Traffic::read(flows).unwrap(), ranks, &[Some(2); 2], |_, _| 1)
            .unwrap_err()
            .to_string()
    };
    assert_eq!(refusal("0,4,1", None), "the hosts have 4 slots, and there are 5 ranks");
    assert_eq!(refusal("0,4,1", Some(4)), "the node \"4\" is not a rank number below 4");
    assert_eq!(refusal("0,b,1", None), "the node \"b\" is not a rank number below 65536");
}
