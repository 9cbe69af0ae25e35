//! The agent: one for each host of a job. It starts that host's ranks, and stands between them and
//! the launcher. No message between ranks passes through it, unless its machine is a gateway.

mod gateway;
mod members;
mod names;
mod process;
mod streams;
mod topology;
mod uplink;

pub use process::{descriptors_for, signal_group, tie};

use crate::channel::{Reader, Writer};
use anyhow::{Context, Result};
use gateway::JobGateway;
use members::Members;
use rustix::process::Pid;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use streams::Outlet;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;
use unisono_drivers::{random, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::{Departure, ToRank};
use unisono_uapi::launch::*;
use unisono_uapi::spawn::{PARENT_VARIABLE, Spawn};
use uplink::Uplink;

/// How long the ranks' helpers, such as a `tee`, may write on after the last rank has ended.
const STRAGGLER_GRACE: Duration = Duration::from_millis(500);

/// Serves until the job ends or the launcher goes, and leaves no process behind.
pub async fn serve(wants_nics: bool) -> Result<()> {
    // SAFETY: the runtime has the one thread, until the streams below start theirs.
    let site = unsafe { topology::survey(wants_nics) }?;
    let (uplink, launcher) = Uplink::open()?;
    launcher.send(&FromAgent::Hello(site));
    let mut commands = Reader::new(tokio::io::stdin());
    let mut gateway = None;
    let orders = loop {
        match commands.next().await.context("reading the launcher's orders")? {
            Some(ToAgent::Start(orders)) => break orders,
            Some(ToAgent::Forward(orders)) => gateway = Some(JobGateway::open(orders, &launcher)?),
            Some(ToAgent::Dismiss) => {
                launcher.send(&FromAgent::Finished);
                drop((gateway, launcher));
                return uplink.close().await;
            }
            Some(command) => gateway.iter().for_each(|it| it.overhear(&command)),
            None => return Ok(()),
        }
    };
    let result = async { Agent::start(orders, launcher, gateway)?.run(commands).await }.await;
    process::kill_descendants();
    if result? {
        uplink.close().await?;
    }
    Ok(())
}

struct Agent {
    orders: Orders,
    /// Names the socket at which ranks call.
    name: u64,
    launcher: Writer,
    members: Arc<Members>,
    gateway: Option<JobGateway>,
    is_dismissed: bool,
    running: HashMap<Pid, Rank>,
    child_ended: tokio::signal::unix::Signal,
    outputs: JoinSet<std::io::Result<()>>,
    /// The listener and rank 0's input, which end with the agent.
    services: JoinSet<std::io::Result<()>>,
    window: Arc<Semaphore>,
    input: mpsc::UnboundedSender<Vec<u8>>,
    pieces: Option<mpsc::UnboundedReceiver<Vec<u8>>>,
    /// Those of the job's first ranks last as long as the agent, for what these leave behind.
    lifelines: HashMap<Rank, OwnedFd>,
}

impl Agent {
    fn start(orders: Orders, launcher: Writer, gateway: Option<JobGateway>) -> Result<Self> {
        let host = orders.plan.home.as_ref().map(|home| &home.host);
        process::prepare(orders.plan.host_of.iter().filter(|other| Some(*other) == host).count())?;
        let name = u64::from_le_bytes(random()?);
        let listener = unix::listen(name, rustix::net::SocketType::STREAM)
            .context("opening the agent's socket")?;
        let members = Members::new(
            orders.plan.clone(),
            orders.ranks.iter().map(|(rank, _)| *rank),
            launcher.clone(),
        );
        let (input, pieces) = mpsc::unbounded_channel();
        let mut agent = Self {
            orders: orders.clone(),
            name,
            launcher,
            members,
            gateway,
            is_dismissed: false,
            running: HashMap::new(),
            child_ended: signal(SignalKind::child())?,
            outputs: JoinSet::new(),
            services: JoinSet::new(),
            window: Arc::new(Semaphore::new(OUTPUT_WINDOW)),
            input,
            pieces: Some(pieces),
            lifelines: HashMap::new(),
        };
        agent.services.spawn(agent.members.clone().accept_from(listener));
        orders.ranks.iter().for_each(|(rank, cpus)| agent.start_rank(&orders, *rank, cpus));
        Ok(agent)
    }

    fn start_rank(&mut self, orders: &Orders, rank: Rank, cpus: &[usize]) {
        let process::Started { mut child, lifeline } =
            match process::start(orders, self.name, rank, cpus) {
                Ok(started) => started,
                Err(error) => {
                    self.launcher
                        .send(&FromAgent::Exited(rank, process::not_started(orders, &error)));
                    return self.launcher.send(&FromAgent::Left(rank, Departure::Died));
                }
            };
        self.running.insert(Pid::from_child(&child), rank);
        self.lifelines.insert(rank, lifeline);
        let pipes = [
            (Stream::Out, child.stdout.take().map(OwnedFd::from)),
            (Stream::Err, child.stderr.take().map(OwnedFd::from)),
        ];
        for (stream, pipe) in pipes.into_iter().filter_map(|(stream, pipe)| Some((stream, pipe?))) {
            let outlet = Outlet { launcher: self.launcher.clone(), window: self.window.clone() };
            let is_watched = orders.is_watched[stream as usize];
            self.outputs.spawn(streams::forward_output(pipe, rank, stream, is_watched, outlet));
        }
        if let Some((pipe, pieces)) =
            child.stdin.take().and_then(|pipe| Some((pipe, self.pieces.take()?)))
        {
            let forwarding = streams::forward_input(pipe.into(), pieces, self.launcher.clone());
            // Rank 0 is free to close its input.
            self.services.spawn(async { forwarding.await.or(Ok(())) });
        }
    }

    fn spawn(&mut self, rank: Rank, parent: Rank, Spawn { command, environment, .. }: Spawn) {
        let mut orders = Orders { command, ..self.orders.clone() };
        orders.environment.extend(environment);
        orders.environment.push((PARENT_VARIABLE.into(), parent.to_string().into()));
        self.members.expect(rank);
        let ranks = orders.ranks.len() + self.running.len() + 1;
        // If it cannot, the start fails and says so.
        let _ = process::allow_descriptors(descriptors_for(ranks));
        self.start_rank(&orders, rank, &[]);
    }

    /// Returns true when the job is over, and false if it is to be given up.
    async fn run(mut self, mut commands: Reader<tokio::io::Stdin>) -> Result<bool> {
        let (mut terminated, mut hung_up) =
            (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        let mut sweep_at = None;
        while !self.is_dismissed || !self.running.is_empty() || !self.outputs.is_empty() {
            sweep_at.take_if(|_| !self.running.is_empty());
            tokio::select! {
                command = commands.next() => match command? {
                    Some(command) => self.obey(command),
                    None => return Ok(false),
                },
                _ = self.child_ended.recv(), if !self.running.is_empty() => {
                    self.reap().await;
                    sweep_at = self.running.is_empty().then(|| Instant::now() + STRAGGLER_GRACE);
                }
                () = tokio::time::sleep_until(sweep_at.unwrap_or_else(Instant::now)), if sweep_at.is_some() => {
                    sweep_at = None;
                    process::kill_descendants();
                }
                Some(ended) = self.outputs.join_next() => ended?.context("reading a rank's output")?,
                Some(ended) = self.services.join_next() => ended?.context("accepting a rank's connection")?,
                _ = terminated.recv() => return Ok(false),
                _ = hung_up.recv() => return Ok(false),
            }
        }
        process::kill_descendants();
        self.launcher.send(&FromAgent::Finished);
        Ok(true)
    }

    fn obey(&mut self, command: ToAgent) {
        self.gateway.iter().for_each(|gateway| gateway.overhear(&command));
        match command {
            ToAgent::Tell(news) => self.members.tell_all(&news),
            ToAgent::Names(rank, news) => self.members.tell_of_names(rank, news),
            ToAgent::Input(piece) => drop(self.input.send(piece)),
            ToAgent::OutputTaken => self.window.add_permits(1),
            ToAgent::Signal(signal) => {
                self.running.keys().for_each(|&pid| process::signal_group(pid, signal))
            }
            ToAgent::Spawn(rank, parent, spawn) => self.spawn(rank, parent, spawn),
            ToAgent::Spawned(parent, outcome) => {
                self.members.tell(parent, &ToRank::Spawned(outcome))
            }
            ToAgent::Kill(rank) => {
                let doomed = self.running.iter().filter(|(_, it)| **it == rank);
                doomed.for_each(|(&pid, _)| process::signal_group(pid, libc::SIGKILL))
            }
            ToAgent::Dismiss => self.is_dismissed = true,
            ToAgent::Start(_) | ToAgent::Forward(_) | ToAgent::Gateways(_) => {}
        }
    }

    async fn reap(&mut self) {
        while let Some((pid, exit)) = process::reap() {
            if let Some(rank) = self.running.remove(&pid) {
                self.members.see_off(rank).await;
                if rank.index() >= self.orders.plan.host_of.len() {
                    self.lifelines.remove(&rank);
                }
                self.launcher.send(&FromAgent::Exited(rank, exit));
            }
        }
    }
}
