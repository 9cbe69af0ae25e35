//! `unisono plan`, as a command. The planner's own tests are in its crate.

use crate::hosts::{among_hosts, shell};
use crate::*;
use std::path::Path;

/// Writes `files` in `folder`, and plans there.
fn plan(folder: &Path, files: &[(&str, &[u8])], flags: &str) -> Ended {
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes).unwrap());
    let mut command = Command::new(LAUNCHER);
    Job::start(command.current_dir(folder).arg("plan").args(flags.split_whitespace())).end()
}

#[test]
fn a_spreadsheets_file_gives_a_summary_json_and_a_picture() {
    let folder = tempfile::tempdir().unwrap();
    let text = "\u{feff}From\tTo\tRate\r\nKöln\tb\t6k\r\nb\tc\t6,5\r\n";
    let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let run = |flags| {
        let flags = format!("flows.txt --effort 0.05 --capacity 10k {flags}");
        plan(folder.path(), &[("flows.txt", &wide)], &flags).expect(0, "").out
    };
    let summary = run("--svg plan.svg");
    assert!(
        ["Cost 2:", "ring", "star", "torus", "full mesh"].iter().all(|it| summary.contains(it))
    );
    assert!(std::fs::read_to_string(folder.path().join("plan.svg")).unwrap().contains(">Köln<"));
    let json: serde_json::Value = serde_json::from_str(&run("--survive --json")).unwrap();
    assert_eq!((&json["cost"], &json["links"][0]["capacity"]), (&3.0.into(), &1e4.into()));
    let route = serde_json::json!(
        { "from": "b", "to": "c", "rate": 6.5, "path": ["b", "c"], "backup": ["b", "Köln", "c"] }
    );
    assert_eq!(json["routes"][1], route);
}

#[test]
fn a_refusal_names_the_file_and_row_or_the_flow_and_limit() {
    let folder = tempfile::tempdir().unwrap();
    let files: [(_, &[u8]); _] = [("good", b"a,b,7\n"), ("bad", b"from,to,rate\na,b,-7\n")];
    for (flags, status, message) in [
        ("bad", 255, "bad: row 2: the rate -7 is negative"),
        ("good --distances bad", 255, "bad: row 2: the distance -7 is negative"),
        ("good --capacity 5", 255, "from a to b (rate 7) is impossible: it takes one path"),
        ("good --capacity -5", 2, "it must be above zero"),
        ("good --hosts h1 --survive", 2, "cannot be used with"),
        ("good --hosts h1", 255, "\"a\" is not a rank number"),
    ] {
        assert_eq!(plan(folder.path(), &files, flags).expect(status, message).out, "");
    }
}

#[test]
fn a_long_search_shows_progress_unless_told_not_to() {
    let folder = tempfile::tempdir().unwrap();
    let flows = String::from_iter((0..40).map(|node| format!("{node},{},1\n", (node + 1) % 40)));
    let run = |flags| plan(folder.path(), &[("flows", flows.as_bytes())], flags);
    run("flows --effort 0.05").expect(0, "searching:");
    assert_eq!(run("flows --effort 0.05 --quiet").expect(0, "").err, "");
}

#[test]
fn heavy_talkers_share_a_network_of_the_cluster_file() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = b"[[network]]\nname = 'east'\nmachines = ['e1', 'e2', 'gw']\n\
        [[network]]\nname = 'west'\nmachines = ['gw', 'w1', 'w2']\n[gateways]\nmachines = ['gw']\n";
    let files: [(_, &[u8]); _] = [("site", cluster), ("flows", b"0,2,9\n1,3,9\n0,1,1\n")];
    let placement = plan(folder.path(), &files, "flows --cluster site").expect(0, "4 ranks").out;
    let mut hosts: Vec<_> = placement.lines().filter(|line| !line.starts_with('#')).collect();
    assert!(hosts[0][..1] == hosts[2][..1] && hosts[1][..1] == hosts[3][..1], "{placement}");
    hosts.sort_unstable();
    assert_eq!(hosts, ["e1", "e2", "w1", "w2"]);
}

/// A grid of 2 by 8 cells, dealt to the ranks at random. Each trades 1 MiB with each neighbour.
fn shuffled_stencil(endpoint: &mut Endpoint) -> Result<()> {
    let mut cells = Vec::from_iter((0..16u32).map(|cell| (cell / 2, cell % 2)));
    fastrand::Rng::with_seed(1).shuffle(&mut cells);
    let (x, y) = cells[endpoint.rank().0 as usize];
    let is_beside = |rank: &Rank| {
        let (theirs_x, theirs_y) = cells[rank.0 as usize];
        x.abs_diff(theirs_x) + y.abs_diff(theirs_y) == 1
    };
    let neighbours: Vec<_> = endpoint.ranks().filter(is_beside).collect();
    for step in 0..16u64 {
        let sends = neighbours.iter().map(|&to| endpoint.isend(to, step, vec![0u8; 1 << 16]));
        let sends = sends.collect::<std::result::Result<Vec<_>, _>>()?;
        neighbours.iter().try_for_each(|&from| endpoint.recv_vec::<u8>(from, step).map(drop))?;
        endpoint.wait_all(sends)?;
    }
    Ok(())
}

#[test]
fn placing_a_recorded_stencil_at_least_halves_the_bytes_between_hosts() {
    as_rank(shuffled_stencil);
    let Some(rsh) = among_hosts("4") else { return };
    shell("mkdir /run/job");
    std::env::set_current_dir("/run/job").unwrap();
    let sent_by = |host| {
        let counter = format!("ip netns exec h{host} cat /sys/class/net/eth0/statistics/tx_bytes");
        shell(&counter).trim().parse::<u64>().unwrap()
    };
    let bytes_of = |flags| {
        let before: u64 = (1..=4).map(sent_by).sum();
        Job::of_this_test(&format!("--rsh {rsh} {flags}")).succeed();
        (1..=4).map(sent_by).sum::<u64>() - before
    };
    let shuffled = bytes_of("-n 16 --hosts h1,h2,h3,h4 --record-traffic traffic.csv");
    let placement = plan(Path::new("."), &[], "traffic.csv --hosts h1,h2,h3,h4").expect(0, "").out;
    std::fs::write("placement.txt", placement).unwrap();
    let placed = bytes_of("--placement placement.txt");
    println!("bytes between hosts: {shuffled} shuffled, {placed} placed");
    // The best placement still parts 6 pairs of neighbours.
    assert!((12 << 20..=shuffled / 2).contains(&placed), "{placed} bytes against {shuffled}");
}
