//! `unisono plan`: reads the files, runs the planner, and prints what it found.

mod placement;
mod progress;

use crate::run::host_list::HostList;
use anyhow::{Context, Result};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use unisono_plan::{Problem, Settings, Traffic, positive};

/// It keeps the count of steps far from overflow.
const MAX_EFFORT: f64 = 1000.0;

#[derive(clap::Args)]
pub struct Options {
    /// The traffic: rows of from,to,rate, or a matrix
    #[arg(value_name = "FLOWS.csv")]
    flows: PathBuf,
    /// Print JSON, with every link and route
    #[arg(long)]
    json: bool,
    /// Where the search's random choices start; the same seed gives the same plan
    #[arg(long, value_name = "N", default_value_t = Settings::default().seed)]
    seed: u64,
    /// How long to search, as a multiple of the usual
    #[arg(long, value_name = "X", default_value_t = Settings::default().effort, value_parser = effort)]
    effort: f64,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    topology: Topology,
    #[command(flatten)]
    site: Site,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Planning a topology")]
struct Topology {
    /// What a link carries each way, in the unit of the rates, such as 40 or 12.5G [default: no limit]
    #[arg(long, value_name = "C", value_parser = positive, allow_negative_numbers = true)]
    capacity: Option<f64>,
    /// The most links at any node
    #[arg(long, value_name = "D")]
    max_degree: Option<usize>,
    /// Give each flow a backup path, and leave room for the failure of any one link or node
    #[arg(long)]
    survive: bool,
    /// The links on offer: rows of name,capacity,price,price_per_distance,reach
    #[arg(long, value_name = "FILE", conflicts_with = "capacity")]
    link_types: Option<PathBuf>,
    /// Nodes' limits and positions: rows of name,max_degree,max_forward,x,y
    #[arg(long, value_name = "FILE")]
    nodes: Option<PathBuf>,
    /// The pairs that can be linked: rows of from,to,distance, or a matrix
    #[arg(long, value_name = "FILE")]
    distances: Option<PathBuf>,
    /// Draw the plan, with its loads
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Placing ranks, for `unisono run --placement`")]
#[group(conflicts_with = "Topology")]
struct Site {
    /// Place the ranks on the machines of a cluster file
    #[arg(long, value_name = "FILE", group = "machines")]
    cluster: Option<PathBuf>,
    /// Place them on these hosts, in equal shares; HOST:N takes up to N
    #[arg(long, value_name = "A,B,...", group = "machines")]
    hosts: Option<HostList>,
    /// The number of ranks [default: up to the highest in the traffic]
    #[arg(short = 'n', long, value_name = "N", requires = "machines")]
    ranks: Option<usize>,
}

fn effort(text: &str) -> Result<f64, String> {
    Some(positive(text)?).filter(|&it| it <= MAX_EFFORT).ok_or(format!("the most is {MAX_EFFORT}"))
}

pub fn run(options: &Options) -> Result<()> {
    let traffic = read(&options.flows, Traffic::read)?;
    let settings = Settings { seed: options.seed, effort: options.effort };
    if options.site.cluster.is_some() || options.site.hosts.is_some() {
        return print(&placement::place(options, &traffic, &settings)?);
    }
    let problem = options.topology.problem(traffic)?;
    let mut meter = (!options.quiet).then(|| progress::Meter::new(problem.nodes.len()));
    let show = move |progress| meter.iter_mut().for_each(|meter| meter.show(progress));
    let plan = unisono_plan::plan(&problem, &settings, show)?;
    // It is printed first, so that a picture which cannot be written loses no search.
    print(&if options.json { serde_json::to_string(&plan)? + "\n" } else { plan.to_string() })?;
    let Some(path) = &options.topology.svg else { return Ok(()) };
    std::fs::write(path, plan.svg(&problem)).with_context(|| format!("writing {}", path.display()))
}

impl Topology {
    fn problem(&self, traffic: Traffic) -> Result<Problem> {
        let mut problem = Problem::new(traffic, self.capacity.unwrap_or(f64::INFINITY));
        // Distances come after nodes, as they take the place of positions.
        let files: [(_, fn(&mut _, &_) -> _); _] = [
            (&self.link_types, Problem::read_link_types),
            (&self.nodes, Problem::read_nodes),
            (&self.distances, Problem::read_distances),
        ];
        for (path, parse) in files {
            path.iter().try_for_each(|path| read(path, |text| parse(&mut problem, text)))?;
        }
        self.max_degree.inspect(|&links| problem.limit_degree(links));
        problem.survive = self.survive;
        Ok(problem)
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, unisono_plan::Error>) -> Result<T> {
    let parsed = crate::text_file::read(path).and_then(|text| Ok(parse(&text)?));
    parsed.with_context(|| path.display().to_string())
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("writing the output"),
    }
}
