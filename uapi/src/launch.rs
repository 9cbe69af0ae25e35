//! Messages between the launcher and each host's agent, over the remote shell's own streams.
//!
//! The agent first prints [`GREETING`], so that whatever a login script prints can be told apart.
//! After that both directions are framed as in [`control`](crate::control).

use crate::Rank;
use crate::atlas::{Chart, GatewayCards};
use crate::control::{Card, Departure, JobKey, Plan, ToRank};
use crate::names::{FromService, ToService};
use crate::net::NetCard;
use crate::spawn::{Outcome, Spawn};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::ffi::OsString;
use std::time::Duration;

/// The end of the last line before the agent's first message.
pub const GREETING: &[u8] = b"unisono agent ready\n";
/// Pieces of output that an agent may have on their way. Holding the rest back keeps a stalled
/// reader of the output from stalling the news of deaths.
pub const OUTPUT_WINDOW: usize = 16;
/// How often an agent says [`FromAgent::Alive`].
pub const HEARTBEAT: Duration = Duration::from_millis(250);

/// What makes a host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostId {
    /// The kernel's boot id. Hosts that share it share CPUs.
    pub machine: String,
    /// The network namespace.
    pub network: u64,
}

impl HostId {
    /// Numbers the hosts of a job's ranks from 0, for [`Plan::host_of`].
    pub fn number<'a>(hosts: impl IntoIterator<Item = &'a Self>) -> Vec<u32> {
        let mut numbers = HashMap::new();
        let number = |host| {
            let next = numbers.len() as u32;
            *numbers.entry(host).or_insert(next)
        };
        hosts.into_iter().map(number).collect()
    }
}

/// A hardware thread, and what it shares with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpu {
    /// The kernel's number for it.
    pub number: usize,
    /// The first CPU of its core.
    pub core: usize,
    /// The first CPU behind its last-level cache.
    pub cache: usize,
    /// Its NUMA node.
    pub node: usize,
}

/// A physical network interface that is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nic {
    /// The interface's name.
    pub name: String,
    /// The CPUs nearest to it.
    pub cpus: Vec<usize>,
}

/// Where an agent runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    /// The host.
    pub host: HostId,
    /// The CPUs that the agent may use.
    pub cpus: Vec<Cpu>,
    /// Its NICs, if the launcher asked for them.
    pub nics: Vec<Nic>,
    /// Why the topology is not known, if so. Each CPU then counts as a core, all on one node.
    pub no_topology: Option<String>,
}

/// What an agent is to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Orders {
    /// The job.
    pub plan: Plan,
    /// This agent's ranks, each with the CPUs that it is pinned to, if any.
    pub ranks: Vec<(Rank, Vec<usize>)>,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Variables to set.
    pub environment: Vec<(OsString, OsString)>,
    /// The working directory, if the host has it.
    pub directory: OsString,
    /// For each [`Stream`], whether a person watches, who should see a prompt before its line ends.
    pub is_watched: [bool; 2],
}

/// What an agent is to forward for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatewayOrders {
    /// The job's id.
    pub job: u64,
    /// What ranks and other gateways show. It opens no packet.
    pub pass: JobKey,
    /// The cluster, with no gateway up yet.
    pub chart: Chart,
    /// The job's settings, as variables.
    pub environment: Vec<(OsString, OsString)>,
}

/// One of a rank's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Out,
    /// Standard error.
    Err,
}

/// How a rank's process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// With this status.
    Code(i32),
    /// By this signal.
    Signal(i32),
    /// It never began: the status that a shell would give, and why.
    NotStarted(i32, String),
}

/// From the launcher to an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// The first message to a gateway, answered by [`FromAgent::Gateway`].
    Forward(GatewayOrders),
    /// The second.
    Gateways(GatewayCards),
    /// The first message to a host for ranks, but for those. It holds the job's key, and so never
    /// goes to a machine that only forwards.
    Start(Orders),
    /// Starts a further rank, for the one that follows.
    Spawn(Rank, Rank, Spawn),
    /// For one of its ranks: what has come of its wish to spawn.
    Spawned(Rank, Outcome),
    /// Kills one of its ranks.
    Kill(Rank),
    /// No more is wanted of it: it finishes once its ranks have ended.
    Dismiss,
    /// News for all its ranks.
    Tell(ToRank),
    /// Input for rank 0. None ends it.
    Input(Vec<u8>),
    /// One piece of output has been written.
    OutputTaken,
    /// A signal for its ranks.
    Signal(i32),
    /// From the name service, for one of its ranks.
    Names(Rank, FromService),
}

/// From an agent to the launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// Its heartbeat, which may come at any time.
    Alive,
    /// The first message but for that.
    Hello(Site),
    /// A rank's card.
    Card(Rank, Card),
    /// A rank has left the job, though its process may run on.
    Left(Rank, Departure),
    /// The first rank was given an error about the second.
    Blames(Rank, Rank),
    /// Something that the user should see once.
    Notice(String),
    /// A rank's output, in whole lines where possible.
    Output(Rank, Stream, Vec<u8>),
    /// Rank 0 has been given the last input.
    InputTaken,
    /// A rank's process has ended.
    Exited(Rank, Exit),
    /// The last message: every process is gone, and all output sent.
    Finished,
    /// From a rank, for the name service.
    Names(Rank, ToService),
    /// Its gateway's port.
    Gateway(NetCard),
    /// A rank asks for a process that joins within this time.
    Spawn(Rank, Spawn, Duration),
    /// The first rank has heard of the second, which was spawned.
    Met(Rank, Rank),
    /// The bytes that a rank has sent to others.
    Traffic(Rank, Vec<(Rank, u64)>),
}
