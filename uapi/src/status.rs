//! What ranks and nodes say of themselves. `unisono status --json` shows these fields by name.

use crate::net::QueueTerms;
use crate::verbs::RdmaCounters;
use crate::{Context, Rank, Tag};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The most peers that a report lists.
pub const MAX_PEERS_LISTED: usize = 256;
/// The most operations that a report lists.
pub const MAX_OPERATIONS_LISTED: usize = 16;

/// The most groups that a report lists.
pub const MAX_GROUPS_LISTED: usize = 16;

/// Which rank of which job a process is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// The job's number.
    pub job: u64,
    /// Its number of ranks.
    pub size: u32,
    /// The rank.
    pub rank: Rank,
}

/// What a rank's own thread is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// Waiting in `init` for the other ranks.
    Joining,
    /// Calling the library, and getting on.
    Messaging,
    /// Staying outside the library.
    Computing,
    /// Waiting in the library.
    Waiting {
        /// How long nothing has moved.
        quiet_ms: u64,
    },
}

/// How far an unfinished operation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A send that the way to its peer has not taken yet.
    SendQueued,
    /// A send that no receive has matched.
    SendUnmatched,
    /// A send whose payload is leaving.
    Sending,
    /// A receive or probe that no message has matched.
    ReceiveUnmatched,
    /// A receive whose payload is arriving.
    Receiving,
}

/// An unfinished send or receive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operation {
    /// How far it has come.
    pub stage: Stage,
    /// The other rank, or `None` for any.
    pub peer: Option<Rank>,
    /// Its context.
    pub context: Context,
    /// Its tag, or `None` for any.
    pub tag: Option<Tag>,
    /// The message's length, once known.
    pub bytes: Option<u64>,
}

/// Whether a peer can be talked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// No process has taken the rank yet.
    Awaited,
    /// It is in the job.
    Present,
    /// It has left or failed. In a named job, another process may take its rank.
    Gone,
}

/// A rank's way to one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerReport {
    /// The peer.
    pub rank: Rank,
    /// Whether it is there.
    pub presence: Presence,
    /// The drivers that lead to it, that of short messages first.
    pub lanes: Vec<String>,
    /// Segments sent to it again.
    pub retransmits: u64,
    /// The datagrams' smoothed round trip, or 0 if not measured.
    pub round_trip_ns: u64,
}

/// A rank's datagrams.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Packets {
    /// Sent, of all kinds.
    pub sent: u64,
    /// Received and authentic.
    pub received: u64,
    /// Received through AF_XDP.
    pub received_by_xdp: u64,
    /// Segments sent again.
    pub retransmits: u64,
    /// Dropped as malformed, foreign, damaged or replayed.
    pub rejected: u64,
}

/// What a gateway has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GatewayReport {
    /// Datagrams passed on.
    pub datagrams: u64,
    /// Bytes passed on between connections.
    pub stream_bytes: u64,
    /// The connections that pass through it now.
    pub connections: u64,
    /// Datagrams and connections that it had no route or no room for.
    pub refused: u64,
    /// The interfaces on which it uses AF_XDP.
    pub queues: Vec<String>,
}

/// How many of a group's operations have taken each path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paths {
    /// The module in one host's shared memory.
    pub board: u64,
    /// Modules inside members.
    pub module: u64,
    /// A root module in a daemon.
    pub daemon: u64,
    /// The members' own exchange, with no module.
    pub exchange: u64,
    /// Point to point after one round, as the data was too long for a module.
    pub hosts: u64,
}

/// A rank's part in one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupReport {
    /// The same on every member, and 0 for the group of all ranks.
    pub id: u64,
    /// The number of members.
    pub size: u32,
    /// This member's rank in it.
    pub rank: Rank,
    /// The paths of its operations so far.
    pub paths: Paths,
    /// How often its modules have been replaced.
    pub takeovers: u32,
    /// The oldest operation whose round has not ended.
    pub waiting_in: Option<String>,
    /// The first ranks of the job that it waits for there. They may be waiting for others.
    pub awaited: Vec<Rank>,
}

/// A rank's use of RDMA.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rdma {
    /// The ports that it has opened.
    pub ports: Vec<String>,
    /// What it has asked of them.
    pub counters: RdmaCounters,
}

/// A rank's account of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// What it is doing.
    pub activity: Activity,
    /// Unfinished operations, starting with the receive that it is blocked in, if any.
    pub operations: Vec<Operation>,
    /// How many more there are.
    pub operations_unlisted: u64,
    /// Its peers. Of too many, those that it has talked to come first.
    pub peers: Vec<PeerReport>,
    /// Its groups. Of too many, those that wait come first.
    pub groups: Vec<GroupReport>,
    /// Its datagrams.
    pub packets: Packets,
    /// Its AF_XDP queue.
    pub queue: Option<QueueTerms>,
    /// Why it has no AF_XDP socket, if it wants one.
    pub without_xdp: Option<String>,
    /// Its RDMA ports and what it has asked of them, if it has any.
    pub rdma: Option<Box<Rdma>>,
}

impl Report {
    /// The report of a rank with nothing to tell but `activity`.
    pub fn of(activity: Activity) -> Self {
        Self {
            activity,
            operations: Vec::new(),
            operations_unlisted: 0,
            peers: Vec::new(),
            groups: Vec::new(),
            packets: Packets::default(),
            queue: None,
            without_xdp: None,
            rdma: None,
        }
    }
}

/// A rank, as its node knows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankStatus {
    /// Its job and rank.
    pub place: Place,
    /// The job's name, if it is a named one.
    pub name: Option<String>,
    /// Its user, by the kernel's word.
    pub uid: u32,
    /// Its process, likewise. 0 if outside the node's PID namespace.
    pub pid: i32,
    /// `None` if it did not answer in time, as a stopped process does not.
    pub report: Option<Report>,
}

/// Whether a node answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// It did.
    Up,
    /// It did not, and the cluster has yet to agree that it is down.
    Silent,
    /// Its daemon is down. Its ranks may well run on.
    Down,
    /// The host has no daemon, and its ranks were found through their agents.
    NoDaemon,
}

/// A host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Its name.
    pub name: String,
    /// Its address in the cluster.
    pub address: Option<SocketAddr>,
    /// Whether it answered.
    pub health: Health,
    /// AF_XDP sockets that it has lent.
    pub queues: u32,
    /// Clients and daemons that it has refused since it started, by reason.
    pub refusals: Vec<(String, u64)>,
    /// What it has forwarded, if it is a gateway.
    pub gateway: Option<GatewayReport>,
    /// The ranks that the asker may see.
    pub ranks: Vec<RankStatus>,
}

impl NodeStatus {
    /// A node of which no more is known.
    pub fn bare(name: String, address: Option<SocketAddr>, health: Health) -> Self {
        let (refusals, ranks) = Default::default();
        Self { name, address, health, queues: 0, refusals, gateway: None, ranks }
    }
}
