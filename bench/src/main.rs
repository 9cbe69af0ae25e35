//! `unisono-bench`: Unisono's speed beside the bare device's, and beside MPI's.

mod compare;
mod mailboxes;
mod measure;
mod plot;
mod report;
mod scaling;
mod summary;
mod task;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use report::Output;
use std::process::ExitCode;
use task::{Case, Interface, Sample, Task, Work, parse_size};
use unisono::{Driver, Endpoint, Rank};

#[derive(Parser)]
#[command(version, about = "Unisono's speed, beside the bare device's and beside MPI's")]
#[command(
    after_help = "All but `compare`, `simulate` and `manual` run as ranks: unisono run -n 2 unisono-bench latency"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// One-way latency; with no flags, also the first message and one message a millisecond
    Latency {
        /// Only the first message after start-up
        #[arg(long, conflicts_with = "paced")]
        first: bool,
        /// Only one message a millisecond
        #[arg(long)]
        paced: bool,
        /// Only while messages of SIZE go to the same rank
        #[arg(long, conflicts_with_all = ["first", "paced"])]
        beside: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Short messages a second, by blocking and by non-blocking calls
    Rate(Options),
    /// Bytes a second in one direction
    Bandwidth(Options),
    /// One-way latency of library buffers, whose payload is not touched
    Handover(Options),
    /// The cost of a match with SIZE receives posted
    Matching(Options),
    /// Puts, gets and atomics on another rank's segment
    Segments(Options),
    /// Group operations, on any number of ranks
    Groups {
        /// The kinds of work [default: all]
        #[arg(long, value_delimiter = ',')]
        work: Vec<Work>,
        #[command(flatten)]
        options: Options,
    },
    /// Mailboxes and futures, beside tagged messages, tokio and ZeroMQ
    Mailboxes(mailboxes::Options),
    /// A simulated round of 2 to 4,096 members, by modules and by recursive doubling
    Simulate(scaling::Options),
    /// The same work on Unisono and on each MPI found
    Compare(compare::Options),
    /// Write the man pages, and completions for bash, fish and zsh
    Manual(unisono_manual::Options),
    /// Raw samples, for `compare`
    #[command(hide = true)]
    Samples {
        interface: Interface,
        #[arg(long)]
        floor: bool,
        tasks: Vec<Task>,
    },
    /// Raw samples of iceoryx2, for `compare`
    #[cfg(feature = "iceoryx2")]
    #[command(hide = true)]
    Iceoryx2 { tasks: Vec<Task> },
}

#[derive(clap::Args)]
struct Options {
    /// The sizes, such as 8,4K,1M [default: a range]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,
    /// Samples of each size
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    samples: u32,
    #[command(flatten)]
    output: Output,
}

impl Options {
    fn cases(&self, works: &[Work], usual_sizes: &[usize]) -> Vec<Case> {
        let sizes = if self.size.is_empty() { usual_sizes } else { &self.size };
        works
            .iter()
            .flat_map(|&work| sizes.iter().map(move |&size| Case::new(work, size)))
            .collect()
    }
}

/// `repeats` passes over the cases, after the one first message that a run can have. Examples,
/// which take long, run once.
fn schedule(cases: &[Case], repeats: usize, is_networked: bool, ranks: u32) -> Vec<Task> {
    let first = cases.iter().find(|case| case.work == Work::First);
    let (examples, rest): (Vec<Case>, Vec<Case>) =
        cases.iter().filter(|it| it.work != Work::First).partition(|it| it.work.is_example());
    let passes = std::iter::repeat_n(&rest, repeats).flatten().chain(&examples);
    first.into_iter().chain(passes).map(|case| case.task(is_networked, ranks)).collect()
}

/// Joins the job. Unless the work is a group's, ranks past the second have no part, and get `None`.
fn join(is_for_group: bool) -> Result<Option<(Endpoint, Driver)>> {
    let endpoint = unisono::init()?;
    ensure!(
        endpoint.size() >= 2,
        "this needs two ranks: put `unisono run -n 2` before the command"
    );
    let (rank, last) = (endpoint.rank().0, if is_for_group { endpoint.size() - 1 } else { 1 });
    if rank > last {
        return Ok(None);
    }
    let driver = endpoint.driver(if rank == 0 { last } else { 0 })?;
    Ok(Some((endpoint, driver)))
}

fn measure_and_show(cases: &[Case], options: &Options) -> Result<()> {
    let Some((endpoint, driver)) = join(cases.iter().any(|case| case.work.is_groups()))? else {
        return Ok(());
    };
    let is_first = endpoint.rank() == Rank(0);
    let tasks = schedule(cases, options.samples as usize, driver != Driver::Shm, endpoint.size());
    // Each line wakes the launcher, so there is one a second at most.
    let mut last_shown = std::time::Instant::now();
    let samples = measure::measure(endpoint, Interface::Rust, true, &tasks, |done| {
        if is_first && last_shown.elapsed().as_secs() >= 1 {
            eprintln!("measuring: {}%", 100 * done / tasks.len());
            last_shown = std::time::Instant::now();
        }
    })?;
    if !is_first {
        return Ok(());
    }
    let entry = |sample| summary::Entry {
        library: compare::UNISONO.into(),
        driver: Some(driver.to_string()),
        sample,
    };
    options.output.show_own(
        &summary::summarize(&samples.into_iter().map(entry).collect::<Vec<_>>()),
        &driver.to_string(),
    )
}

fn print_samples(tasks: &[Task], take: impl FnOnce(Endpoint) -> Result<Vec<Sample>>) -> Result<()> {
    let Some((endpoint, driver)) = join(tasks.iter().any(|task| task.case.work.is_groups()))?
    else {
        return Ok(());
    };
    let is_first = endpoint.rank() == Rank(0);
    for sample in take(endpoint)?.into_iter().filter(|_| is_first) {
        println!(
            "{}",
            serde_json::to_string(&compare::Line { sample, driver: Some(driver.to_string()) })?
        );
    }
    Ok(())
}

fn run(command: Command) -> Result<()> {
    const K: usize = 1 << 10;
    const M: usize = 1 << 20;
    let (cases, options) = match &command {
        Command::Latency { first: true, options, .. } => {
            (options.cases(&[Work::First], &[8]), options)
        }
        Command::Latency { paced: true, options, .. } => {
            (options.cases(&[Work::Paced], &[8]), options)
        }
        Command::Latency { beside: true, options, .. } => {
            (options.cases(&[Work::Beside], &[16 * M]), options)
        }
        Command::Latency { options, .. } => {
            let mut cases = options.cases(&[Work::Latency], &[8, 64, 256, K, 4 * K, 64 * K, M]);
            if options.size.is_empty() {
                cases.extend(options.cases(&[Work::First, Work::Paced], &[8]));
            }
            (cases, options)
        }
        Command::Rate(options) => {
            (options.cases(&[Work::Stream, Work::Window], &[8, 64, K]), options)
        }
        Command::Bandwidth(options) => {
            (options.cases(&[Work::Stream], &[4 * K, 64 * K, M, 16 * M]), options)
        }
        Command::Handover(options) => {
            (options.cases(&[Work::Handover], &[4 * K, M, 64 * M]), options)
        }
        Command::Matching(options) => {
            (options.cases(&[Work::Matching], &[1, 100, 10_000]), options)
        }
        Command::Segments(options) => {
            let mut cases = options.cases(&[Work::Put, Work::Get, Work::Puts], &[8, K, 64 * K, M]);
            cases.push(Case::new(Work::FetchAdd, 8));
            (cases, options)
        }
        Command::Groups { work, options } => {
            (Case::of_groups(work, &options.size, &[8, 64 * K])?, options)
        }
        Command::Mailboxes(options) => return mailboxes::show(options),
        Command::Simulate(options) => return scaling::show(options),
        Command::Compare(options) => return compare::compare(options),
        Command::Manual(options) => return options.write(&Cli::command()),
        Command::Samples { interface, floor, tasks } => {
            return print_samples(tasks, |endpoint| {
                measure::measure(endpoint, *interface, *floor, tasks, drop)
            });
        }
        #[cfg(feature = "iceoryx2")]
        Command::Iceoryx2 { tasks } => {
            return print_samples(tasks, |endpoint| measure::measure_iceoryx2(&endpoint, tasks));
        }
    };
    measure_and_show(&cases, options)
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse().command) else { return ExitCode::SUCCESS };
    eprintln!("unisono-bench: {error:#}");
    ExitCode::FAILURE
}
