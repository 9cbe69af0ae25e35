//! `unisono daemon`: the node server for every user of a host, with named jobs and a cluster.

pub mod cluster;
pub mod config;
pub mod key;
mod names;
mod scrape;
mod socket;

use crate::board;
use crate::node::{ModuleCore, Node, Policy, log};
use anyhow::{Context, Result};
use cluster::Cluster;
use config::Config;
use names::Names;
use rustix::process::{Resource, Rlimit};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;
use unisono_uapi::status::{Health, NodeStatus};

pub const DEFAULT_FILE: &str = "/etc/unisono/daemon.toml";

#[derive(clap::Args)]
pub struct Options {
    /// The TOML file [default: /etc/unisono/daemon.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the file, print it with every default filled in, and exit
    #[arg(long)]
    check: bool,
}

fn wall_clock_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// Lets this process open as many files as it may.
pub fn allow_most_files() -> std::io::Result<()> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// Serves until it is told to stop.
pub async fn run(options: Options) -> Result<()> {
    let default = Some(Path::new(DEFAULT_FILE)).filter(|path| path.try_exists().unwrap_or(true));
    let file = options.config.as_deref().or(default);
    let (mut config, key) = file.map(Config::read).transpose()?.unwrap_or_default();
    let mut site = file.map(|path| config.read_site(path)).transpose()?.flatten();
    if options.check {
        return Ok(std::io::stdout().write_all(toml::to_string(&config)?.as_bytes())?);
    }
    let (mut terminated, mut interrupted) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    allow_most_files()?;

    let path = &config.socket.0;
    let claim = socket::Claim::stake(path).with_context(|| path.display().to_string())?;
    let for_daemons = match &config.cluster {
        Some(config) => Some(cluster::listen(config).await?),
        None => None,
    };
    let address = for_daemons.as_ref().map(TcpListener::local_addr).transpose()?;
    if let Some(((site, cluster), key)) =
        site.as_mut().zip(config.cluster.as_ref()).zip(key.as_ref())
    {
        site.open_gateway(cluster, key, config.xdp_options())?;
    }
    let start_core =
        |cpu| ModuleCore::start(cpu).with_context(|| format!("module-core: running on CPU {cpu}"));
    let module_core = config.module_core.map(start_core).transpose()?;
    let policy = Policy {
        module_core,
        gateway: site.as_ref().and_then(|site| site.forwarder.clone()),
        serves_all_users: true,
        quota: config.quota,
        xdp: config.xdp_terms(),
    };
    let node = Node::new(NodeStatus::bare(config.name.0, address, Health::Up), policy);
    if let Some(address) = config.metrics.map(toml::Spanned::into_inner) {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("listening for scrapes on {address}"))?;
        tokio::spawn(scrape::serve(listener, node.clone()));
    }
    let for_ranks = claim.listen().with_context(|| format!("listening on {}", path.display()))?;
    let worker = config.worker.zip(address).zip(key.as_ref()).map(|((config, address), key)| {
        board::worker::enlist(config.into_inner(), address.ip(), key, (node.name(), path))
    });
    let worker = worker.transpose()?;
    let (registry, settled_at) = (names::Shared::default(), Instant::now() + names::SETTLING);
    let cluster = config.cluster.zip(key).zip(for_daemons).map(|((config, key), listener)| {
        Cluster::join(config, key, site, listener, node.clone(), registry.clone(), settled_at)
    });
    let names = Arc::new(Names { registry, cluster: cluster.transpose()?, settled_at });

    let network = address.map_or("in no cluster".into(), |address| format!("daemons on {address}"));
    log(format_args!("ready: ranks on {}, {network}", path.display()));
    // Without systemd there is nobody to tell.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
    tokio::select! {
        failed = node.clone().serve(for_ranks, names.clone()) => failed?,
        Some(failure) = async { Some(worker?.await) } => return Err(failure),
        () = names.tidy() => {}
        _ = terminated.recv() => {}
        _ = interrupted.recv() => {}
    }
    node.wind_down().await;
    Ok(())
}
