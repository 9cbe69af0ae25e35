//! `unisono board simulate`.

use anyhow::{Context, Result};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use unisono_board::sim::{Scenario, Simulation};

const COLUMNS: usize = 64;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Options {
    /// Workers, of one slot each
    #[arg(long, value_name = "N", default_value_t = 100)]
    workers: u32,
    /// Boards, each of which every worker reads
    #[arg(long, value_name = "N", default_value_t = 1)]
    boards: u32,
    /// Tasks: graphs of 10 to 100 subtasks of 1 to 10 s, due after three critical paths
    #[arg(long, value_name = "N", default_value_t = 100)]
    tasks: u32,
    /// The share of workers that die, and of boards that restart with their stores
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    fail: f64,
    /// The share of workers that run ten times slower
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    slow: f64,
    /// The share of messages between workers that are lost
    #[arg(long, value_name = "FRACTION", default_value_t = 0.0)]
    loss: f64,
    /// The work that arrives, as a share of what the workers can do
    #[arg(long, value_name = "FRACTION", default_value_t = 0.7)]
    load: f64,
    /// How long a message takes
    #[arg(long, value_name = "TIME", default_value = "5ms", value_parser = unisono_board::file::parse_time)]
    delay: Duration,
    /// The same seed gives the same run
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Draw the timeline into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// The figures, above a timeline in blocks.
fn describe(simulation: &Simulation) -> String {
    let report = &simulation.report;
    let (running, ready) = (simulation.running(COLUMNS), simulation.ready(COLUMNS));
    let top = running.iter().chain(&ready).copied().fold(1.0, f64::max);
    let blocks = |means: &[f64]| {
        let block = |mean: &f64| " ▁▂▃▄▅▆▇█".chars().nth((mean / top * 8.0).round() as usize);
        means.iter().filter_map(block).collect::<String>()
    };
    let shares = format!(
        "{:.4}  ({:.1} s on subtasks, {:.1} s dispatching, {:.1} s idle beside a ready one, {:.1} s lost)",
        report.useful_share, report.useful_s, report.dispatching_s, report.idle_s, report.lost_s
    );
    let failures = format!(
        "{} workers died, {} boards restarted",
        report.workers_failed, report.boards_restarted
    );
    let rows = [
        ("submitted", report.submitted.to_string()),
        ("solved", report.solved.to_string()),
        ("on_time", report.on_time.to_string()),
        ("useful_share", shares),
        ("failures", failures),
        ("running", format!("|{}|", blocks(&running))),
        ("ready", format!("|{}|", blocks(&ready))),
        ("", format!("{:.0} virtual seconds; a full block is {top:.0} subtasks", report.elapsed_s)),
    ];
    rows.map(|(name, value)| format!("{name:14}{value}")).join("\n")
}

pub fn run(options: &Options) -> Result<()> {
    let &Options { workers, boards, tasks, fail, slow, loss, load, delay, seed, .. } = options;
    let scenario = Scenario { workers, boards, tasks, fail, slow, loss, load, delay, seed };
    let simulation = scenario.run().map_err(anyhow::Error::msg)?;
    if let Some(path) = &options.svg {
        std::fs::write(path, simulation.picture()).with_context(|| path.display().to_string())?;
    }
    let text = match options.json {
        true => serde_json::to_string(&simulation.report)?,
        false => describe(&simulation),
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
