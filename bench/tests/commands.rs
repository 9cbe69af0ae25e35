//! The commands as users run them. The figures are checked for sense, never for speed.

use serde_json::Value;
use std::path::Path;
use std::process::{Command, Output};

const BENCH: &str = env!("CARGO_BIN_EXE_unisono-bench");

/// `cargo test --workspace` builds the launcher beside the benchmark.
fn as_ranks(ranks: u32, arguments: &str) -> Output {
    let mut launcher = Command::new(Path::new(BENCH).with_file_name("unisono"));
    launcher
        .args(["run", "-n", &ranks.to_string(), BENCH])
        .args(arguments.split_whitespace())
        .output()
        .unwrap()
}

fn json_lines(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[test]
fn latency_prints_a_json_object_for_each_size_and_draws_a_plot() {
    let scratch = tempfile::tempdir().unwrap();
    let plot = scratch.path().join("plot.svg");
    let lines =
        json_lines(as_ranks(2, &format!("latency --size 8,64K --json --plot {}", plot.display())));
    assert_eq!(lines.len(), 2);
    for (line, size) in lines.iter().zip([8, 65536]) {
        assert!(line["size"] == size && line["driver"] == "shm", "{line}");
        let times =
            ["p50_ns", "p99_ns", "p999_ns", "max_ns"].map(|name| line[name].as_f64().unwrap());
        assert!(times[0] > 0.0 && times.is_sorted(), "{line}");
    }
    assert!(std::fs::read_to_string(plot).unwrap().contains("Unisono"));
}

#[test]
fn compare_gives_unisono_and_any_mpich_the_same_work() {
    let arguments = "compare --only mpich --rounds 1 --work startup,beside,stream --size 1M --json";
    let lines = json_lines(Command::new(BENCH).args(arguments.split(' ')).output().unwrap());
    let has_started = |library: &str| {
        lines.iter().any(|it| {
            it["work"] == "startup" && it["library"].as_str().unwrap().starts_with(library)
        })
    };
    assert!(has_started("Unisono"), "{lines:?}");
    assert!(
        has_started("MPICH") || std::env::var_os("CI").is_none(),
        "CI installs MPICH: {lines:?}"
    );
}

#[test]
fn every_kind_of_a_groups_work_runs_and_checks_its_results() {
    let lines = json_lines(as_ranks(3, "groups --size 8,40K --samples 1 --json"));
    assert!(lines.iter().all(|line| line["p50_ns"].as_f64().is_some()), "{lines:?}");
    let arguments = "compare --only mpich --rounds 1 --group 2 --size 16K";
    let output = Command::new(BENCH).args(arguments.split(' ')).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !complaints.contains("leaving out"), "{complaints}");
}

#[test]
fn mistakes_get_a_message_that_names_them() {
    let alone = Command::new(BENCH).arg("latency").output().unwrap();
    for (output, message) in [
        (alone, "this needs two ranks"),
        (as_ranks(2, "rate --size 9G"), "the largest size is 8 GiB"),
    ] {
        let printed = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && printed.contains(message), "{printed}");
    }
}

#[test]
fn a_sweep_sorts_the_rows_of_each_interface_by_their_gain() {
    let arguments = "compare --sweep --driver shm --only mpich --interface async,mpi --rounds 1 \
        --work exchange,probe,unexpected,startup --json";
    let output = Command::new(BENCH).args(arguments.split(' ')).output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr).into_owned();
    // Only CI is sure to have MPICH.
    if !output.status.success() && std::env::var_os("CI").is_none() {
        return assert!(complaints.contains("nothing was compared"), "{complaints}");
    }
    let rows = json_lines(output);
    let gain = |row: &Value| row["peer_ns"].as_f64().unwrap() / row["p50_ns"].as_f64().unwrap();
    assert!(rows.len() >= 2 && rows.iter().map(gain).is_sorted(), "{rows:?}");
    assert!(rows.iter().all(|row| row["driver"] == "shm"), "{rows:?}");
    assert!(!complaints.contains("leaving out"), "{complaints}");
}
