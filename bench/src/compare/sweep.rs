//! `compare --sweep`: every kind of work, interface and driver, with sizes and ranks from a seed.
//!
//! Each stage is a process of its own, as those across a link need test hosts.

use super::ranking::{self, Row};
use super::{Contest, Options, cases};
use anyhow::{Context, Result, ensure};
use std::process::{Command, Stdio};
use unisono::Driver;

/// Samples of each case in one run of a contender.
const REPEATS: usize = 2;
const MOST_EXTRA_ROUNDS: usize = 4;

pub fn sweep(options: &Options) -> Result<()> {
    let random = &mut fastrand::Rng::with_seed(options.seed);
    let [few, many, hosts] =
        [(3, 8), (20, 40), (3, 8)].map(|(least, most)| cases::between(random, least, most));
    let mut rows: Vec<Row> = Vec::new();
    for (is_networked, ranks) in [(false, 2), (false, few), (false, many), (true, 2), (true, hosts)]
    {
        let is_wanted = |driver: &Driver| is_networked == (*driver != Driver::Shm);
        if !options.driver.iter().any(is_wanted)
            || ranks > 2
                && !options.work.is_empty()
                && !options.work.iter().any(|it| it.is_groups() || it.is_example())
        {
            continue;
        }
        eprintln!("{ranks} ranks on {}", if is_networked { "a host each" } else { "one host" });
        let mut stage = Command::new(std::env::current_exe()?);
        stage.args(std::env::args_os().skip(1)).args(["--stage", &ranks.to_string()]);
        stage.args(is_networked.then_some("--net")).stderr(Stdio::inherit());
        let output = stage.output().context("starting a stage")?;
        ensure!(output.status.success(), "a stage of the sweep failed: {}", output.status);
        rows.extend(serde_json::from_slice::<Vec<Row>>(&output.stdout)?);
    }
    ensure!(!rows.is_empty(), "nothing was compared: scripts/peers installs the peers");
    ranking::sort(&mut rows);
    if !options.output.json {
        println!("{}", ranking::describe(&rows));
    }
    for row in rows.iter().filter(|_| options.output.json) {
        println!("{}", serde_json::to_string(row)?);
    }
    Ok(())
}

/// Prints the rows of one stage. Cases that lack like samples get further rounds.
pub fn stage(options: &Options, mut contest: Contest) -> Result<()> {
    let (ranks, rounds) = (options.ranks(), options.rounds());
    let seed = options.seed ^ u64::from(ranks) << 32 ^ u64::from(options.net) << 48;
    let mut cases = cases::drawn(seed, ranks, options.net);
    cases.retain(|case| options.work.is_empty() || options.work.contains(&case.work));
    contest.play(&cases, REPEATS, rounds)?;
    for extra in 0.. {
        let (rows, unpaired) = ranking::rows(&contest.groups(), ranks);
        if unpaired.is_empty() || extra == MOST_EXTRA_ROUNDS {
            for (case, library) in unpaired {
                let [work, size] = case.label();
                eprintln!("no row for {library}, {work}, {size}: the floor changed too often");
            }
            println!("{}", serde_json::to_string(&rows)?);
            break;
        }
        let is_missing = |name: &String| unpaired.iter().any(|(_, library)| library == name);
        contest.contenders.retain(|it| !it.is_ours() || is_missing(&it.name));
        cases.retain(|case| unpaired.iter().any(|(missing, _)| missing == case));
        contest.play(&cases, REPEATS, 1)?;
    }
    Ok(())
}
