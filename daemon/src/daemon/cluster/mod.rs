//! Daemons as a cluster. They trade membership, seats, names and status.

pub mod callers;
mod link;
mod members;
mod passage;
pub mod site;
pub mod wire;

use super::config::ClusterConfig;
use super::key::ClusterKey;
use super::{names, wall_clock_ms};
use crate::node::{Node, lock, log};
use anyhow::{Context, Result};
use link::Errand;
use members::Members;
use rustix::net::sockopt;
use site::Site;
use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};
use unisono_uapi::cluster::{Answer, JobName, NameQuestion, NodeId, Question, Rival, Seat};
use unisono_uapi::status::{Health, NodeStatus};

pub const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(2);
/// How long another daemon has to answer a question.
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
/// A connection is dialled afresh once data has gone unacknowledged for this long.
const SILENCE_MS: u32 = 4000;
const TEND_INTERVAL: Duration = Duration::from_millis(500);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Cluster {
    pub key: ClusterKey,
    pub site: Option<Site>,
    address: SocketAddr,
    node: Arc<Node>,
    registry: names::Shared,
    settled_at: Instant,
    members: Mutex<Members>,
}

pub fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    sockopt::set_tcp_user_timeout(&stream, SILENCE_MS)?;
    Ok(stream)
}

/// The seeds' addresses, as far as they can be found.
async fn resolve(config: &ClusterConfig) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for seed in &config.seeds {
        match lookup_host((&*seed.host, seed.port.unwrap_or(config.port.get()))).await {
            Ok(found) => addresses.extend(found),
            Err(error) => log(format_args!("cannot find the seed {}: {error}", seed.host)),
        }
    }
    addresses
}

/// This host's address on the route to `seed`. Finding it sends nothing.
fn address_towards(seed: &SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if seed.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    Some(socket.connect(seed).and_then(|()| socket.local_addr()).ok()?.ip())
}

/// Listens on the one address by which the other daemons will know this one.
pub async fn listen(config: &ClusterConfig) -> Result<TcpListener> {
    let ip = match &config.address {
        Some(address) => address.0,
        // Many systems give a host's own name a loopback address.
        None => (resolve(config).await.iter().filter_map(address_towards))
            .min_by_key(IpAddr::is_loopback)
            .context("no route leads to any seed, so this node's address is unknown: set cluster.address")?,
    };
    let address = SocketAddr::new(ip, config.port.get());
    TcpListener::bind(address).await.with_context(|| format!("listening for daemons on {address}"))
}

impl Cluster {
    /// Starts the tasks that keep this node in the cluster.
    pub fn join(
        config: ClusterConfig,
        key: ClusterKey,
        site: Option<Site>,
        listener: TcpListener,
        node: Arc<Node>,
        registry: names::Shared,
        settled_at: Instant,
    ) -> Result<Arc<Self>> {
        let address = listener.local_addr()?;
        let forwarder = site.as_ref().and_then(|site| site.forwarder.clone());
        let gateway = forwarder.as_ref().map(|forwarder| forwarder.card.clone());
        let own =
            NodeId { address, generation: wall_clock_ms(), name: node.name().into(), gateway };
        let mut listeners = vec![listener];
        for address in members::other_addresses(&own) {
            let bound = std::net::TcpListener::bind(address)
                .with_context(|| format!("listening for daemons on {address}"))?;
            bound.set_nonblocking(true)?;
            listeners.push(TcpListener::from_std(bound)?);
        }
        if let Some((site, forwarder)) = site.as_ref().zip(forwarder) {
            registry.send_modify(|it| drop(it.gateways.insert(site.own, forwarder.card.clone())));
            tokio::spawn(site::brief(forwarder, registry.clone(), key.clone()));
        }
        let members = Mutex::new(Members::new(own));
        let cluster = Arc::new(Self { key, site, address, node, registry, settled_at, members });
        listeners.into_iter().for_each(|it| drop(tokio::spawn(cluster.clone().accept_from(it))));
        tokio::spawn(cluster.clone().follow_seeds(config));
        tokio::spawn(cluster.clone().tend());
        Ok(cluster)
    }

    async fn follow_seeds(self: Arc<Self>, config: ClusterConfig) {
        let is_other = |seed: &SocketAddr| {
            *seed != self.address && seed.ip().is_loopback() == self.address.ip().is_loopback()
        };
        loop {
            let seeds: HashSet<_> = resolve(&config).await.into_iter().filter(is_other).collect();
            lock(&self.members).seeds = seeds;
            lock(&self.members).tend(&self);
            sleep(RESOLVE_INTERVAL).await;
        }
    }

    async fn tend(self: Arc<Self>) {
        loop {
            sleep(TEND_INTERVAL).await;
            lock(&self.members).tend(&self);
        }
    }

    /// Every other node that `is_concerned`, and its answer or why there is none.
    async fn ask_all(
        self: &Arc<Self>,
        question: Question,
        is_concerned: impl Fn(&NodeId) -> bool,
    ) -> Vec<(NodeId, Result<Answer, Health>)> {
        let mut nodes = lock(&self.members).all();
        nodes.retain(|(node, _)| is_concerned(node));
        let ask = |node: &NodeId| {
            let (asker, answer) = oneshot::channel();
            lock(&self.members).send(self, node.address, Errand::Ask(question.clone(), asker));
            answer
        };
        let asked: Vec<_> =
            nodes.into_iter().map(|(node, is_up)| (is_up.then(|| ask(&node)), node)).collect();
        let deadline = Instant::now() + ANSWER_PATIENCE;
        let mut answers = Vec::new();
        for (answer, node) in asked {
            let answer = match answer {
                Some(answer) => timeout_at(deadline, answer)
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .ok_or(Health::Silent),
                None => Err(Health::Down),
            };
            answers.push((node, answer));
        }
        answers
    }

    /// The other nodes' seats in `job`, each told after it has heard of this node's.
    pub async fn seats_of(self: &Arc<Self>, job: &JobName) -> Vec<Seat> {
        let seats = |(_, answer)| match answer {
            Ok(Answer::Seats(seats)) => seats,
            _ => Vec::new(),
        };
        self.ask_all(Question::Seats(job.clone()), |_| true)
            .await
            .into_iter()
            .flat_map(seats)
            .collect()
    }

    /// The weightiest answer from the other nodes of `job`. For one that is down or silent, the
    /// copy of its names has to do.
    pub async fn ask_about_name(
        self: &Arc<Self>,
        job: &JobName,
        question: NameQuestion,
    ) -> Option<Rival> {
        let nodes = self.registry.borrow().nodes_of(job);
        let question = Question::Name(job.clone(), question);
        let rival = |(_, answer)| match answer {
            Ok(Answer::Rival(rival)) => rival,
            _ => None,
        };
        let answers = self.ask_all(question, |node| nodes.contains(&node.address)).await;
        answers.into_iter().filter_map(rival).max()
    }

    pub async fn status(self: &Arc<Self>, viewer: Option<u32>) -> Vec<NodeStatus> {
        let status = |(NodeId { name, address, .. }, answer): (_, Result<_, _>)| match answer {
            Ok(Answer::Status(status)) => status,
            other => NodeStatus::bare(name, Some(address), other.err().unwrap_or(Health::Silent)),
        };
        self.ask_all(Question::Status(viewer), |_| true).await.into_iter().map(status).collect()
    }
}
