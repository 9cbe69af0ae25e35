//! `unisono status`: asks the daemon and this user's agents, and shows what they say.

pub mod metrics;
pub mod table;

use crate::node;
use anyhow::{Context, Result, bail};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use unisono::Settings;
use unisono::line::Line;
use unisono_drivers::unix;
use unisono_uapi::Rank;
use unisono_uapi::control::{FromRank, MAX_MESSAGE_BYTES, ToRank};
use unisono_uapi::status::{GatewayReport, Health, NodeStatus, RankStatus, Report};

/// Longer than a daemon waits for its slowest peer.
const PATIENCE: Duration = Duration::from_secs(4);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print this node's metrics, as Prometheus reads them
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Print again every second
    #[arg(long)]
    watch: bool,
    /// The daemon's socket, or off [default: the setting of that name]
    #[arg(long, value_name = "PATH|off")]
    daemon: Option<PathBuf>,
}

/// `text` with nothing in it that a terminal or a log would act on.
pub fn printable(text: &str) -> String {
    let is_active = |it: char| {
        it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let show = |it: char| if is_active(it) { it.escape_default().to_string() } else { it.into() };
    text.chars().map(show).collect()
}

/// A job's name, or else its number.
fn job_label(rank: &RankStatus) -> String {
    rank.name.clone().unwrap_or_else(|| format!("{:016x}", rank.place.job))
}

/// The status by node and by job, as it is shown.
#[derive(Serialize)]
struct View<'a> {
    nodes: Vec<NodeView<'a>>,
    jobs: Vec<JobView<'a>>,
}

#[derive(Serialize)]
struct NodeView<'a> {
    name: &'a str,
    address: Option<std::net::SocketAddr>,
    health: Health,
    ranks: usize,
    queues: u32,
    refusals: BTreeMap<&'a str, u64>,
    gateway: Option<&'a GatewayReport>,
}

#[derive(Serialize)]
struct JobView<'a> {
    name: String,
    is_named: bool,
    uid: u32,
    size: u32,
    ranks: Vec<RankView<'a>>,
}

#[derive(Serialize)]
struct RankView<'a> {
    rank: Rank,
    node: &'a str,
    pid: i32,
    report: Option<&'a Report>,
}

impl<'a> View<'a> {
    fn of(nodes: &'a [NodeStatus]) -> Self {
        let mut jobs = BTreeMap::new();
        for (node, rank) in
            nodes.iter().flat_map(|node| node.ranks.iter().map(move |it| (node, it)))
        {
            let (uid, size, is_named) = (rank.uid, rank.place.size, rank.name.is_some());
            let job = || JobView { name: job_label(rank), is_named, uid, size, ranks: Vec::new() };
            let ranks =
                &mut jobs.entry((uid, &rank.name, rank.place.job)).or_insert_with(job).ranks;
            let (pid, report) = (rank.pid, rank.report.as_ref());
            ranks.push(RankView { rank: rank.place.rank, node: &node.name, pid, report });
        }
        jobs.values_mut().for_each(|job| job.ranks.sort_by_key(|rank| rank.rank));
        let view = |node: &'a NodeStatus| NodeView {
            name: &node.name,
            address: node.address,
            health: node.health,
            ranks: node.ranks.len(),
            queues: node.queues,
            gateway: node.gateway.as_ref(),
            refusals: node.refusals.iter().map(|(reason, count)| (&**reason, *count)).collect(),
        };
        let mut nodes: Vec<_> = nodes.iter().map(view).collect();
        nodes.sort_by_key(|node| (node.name.len(), node.name));
        Self { nodes, jobs: jobs.into_values().collect() }
    }
}

/// Lines to this user's agents on this host. They have the only stream listeners of their kind.
fn agents() -> impl Iterator<Item = Line> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let name = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, _, _, "00010000", "0001", _, _, path] => {
            u64::from_str_radix(path.strip_prefix("@unisono-")?, 16).ok()
        }
        _ => None,
    };
    let names: Vec<_> = String::from_utf8_lossy(&sockets).lines().filter_map(name).collect();
    let connect = |name| unix::connect(name, rustix::net::SocketType::STREAM).ok();
    names.into_iter().filter_map(connect).map(|socket| Line::new(socket, MAX_MESSAGE_BYTES))
}

fn answer(mut line: Line, deadline: Instant) -> Result<Vec<NodeStatus>> {
    match line.wait(Some(deadline))? {
        ToRank::Status(nodes) if !nodes.is_empty() => Ok(nodes),
        ToRank::Rejected(why) => bail!("it refused: {}", printable(&why)),
        _ => bail!("its answer makes no sense"),
    }
}

/// What the daemon at `path` knows.
pub fn ask_daemon(path: &std::path::Path) -> Result<Vec<NodeStatus>> {
    let mut line = Line::to_daemon(path)?;
    line.send(&FromRank::AskStatus);
    answer(line, Instant::now() + PATIENCE)
}

/// This node, and then the others.
fn survey(daemon: Option<&PathBuf>) -> Result<Vec<NodeStatus>> {
    let deadline = Instant::now() + PATIENCE;
    let ask = |mut line: Line| {
        line.send(&FromRank::AskStatus);
        line
    };
    let agents: Vec<_> = agents().map(ask).collect();
    let of_daemon = daemon.and_then(|path| match Line::to_daemon(path) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            None
        }
        line => {
            let nodes = line.map_err(Into::into).and_then(|line| answer(ask(line), deadline));
            Some(nodes.with_context(|| format!("asking the daemon at {}", path.display())))
        }
    });
    let alone = || vec![NodeStatus::bare(node::host_name(), None, Health::NoDaemon)];
    let mut nodes = of_daemon.transpose()?.unwrap_or_else(alone);
    let mut known: HashSet<_> =
        nodes[0].ranks.iter().map(|it| (it.place.job, it.place.rank)).collect();
    // An agent that fails to answer has most likely just seen its job out.
    for agent in agents.into_iter().flat_map(|line| answer(line, deadline)).flatten() {
        nodes[0].queues += agent.queues;
        let ranks = agent.ranks.into_iter();
        nodes[0].ranks.extend(ranks.filter(|it| known.insert((it.place.job, it.place.rank))));
    }
    Ok(nodes)
}

pub fn run(options: &Options) -> Result<()> {
    let daemon = match &options.daemon {
        Some(path) => Some(path.clone()).filter(|path| path != "off"),
        None => Settings::from_environment()?.daemon,
    };
    loop {
        let mut text = match survey(daemon.as_ref()) {
            Ok(nodes) if options.prometheus => metrics::render(&nodes[0]),
            Ok(nodes) if options.json => serde_json::to_string(&View::of(&nodes))? + "\n",
            Ok(nodes) => table::render(&View::of(&nodes)),
            // A watcher sits out a daemon's restart.
            Err(error) if options.watch => {
                node::log(format_args!("unisono: {error:#}"));
                String::new()
            }
            Err(error) => return Err(error),
        };
        if options.watch && !options.json && !text.is_empty() {
            text.insert_str(0, if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" });
        }
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
            Ok(()) if options.watch => std::thread::sleep(WATCH_INTERVAL),
            _ => return Ok(()),
        }
    }
}
