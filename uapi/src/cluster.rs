//! Messages between daemons.
//!
//! A daemon dials each of the others, and says all that it has to say over that connection. Only
//! answers travel the other way. Each side first sends [`WIRE_VERSION`](crate::WIRE_VERSION). Then
//! come records, each a 16-bit length and a message of [`NOISE`]: two for the handshake, and the
//! rest holding a stream framed as in [`control`](crate::control).

use crate::control::{Card, Departure};
use crate::named::Ticket;
use crate::names::{Holder, Name, Request};
use crate::net::NetCard;
use crate::status::NodeStatus;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::SocketAddr;

/// The Noise protocol: fresh keys for each connection, which only holders of the cluster key get.
pub const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// The TCP port, unless another is configured.
pub const DEFAULT_PORT: u16 = 7470;
/// The UDP and TCP port of a daemon's gateway, unless another is configured.
pub const DEFAULT_GATEWAY_PORT: u16 = 7471;

/// A daemon, as a member of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeId {
    /// Where it listens.
    pub address: SocketAddr,
    /// Grows at each restart, and whenever the others have given it up.
    pub generation: u64,
    /// For people.
    pub name: String,
    /// Its gateway's port, if it is one. It then listens for daemons on all those addresses too.
    pub gateway: Option<NetCard>,
}

/// A named job. Users' jobs never mix, whatever they are called.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobName {
    /// What its user calls it.
    pub name: String,
    /// That user.
    pub uid: u32,
}

/// How far a process has got with a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tenure {
    /// Its daemon is asking the others whether they want the rank too.
    Claimed,
    /// It has the rank.
    Held,
    /// It had it until just now.
    Over(Departure),
}

/// A process's hold on a rank of a named job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    /// Which process, and which rank.
    pub ticket: Ticket,
    /// How far it has got.
    pub tenure: Tenure,
    /// Present once it can be reached.
    pub card: Option<Card>,
}

/// All the seats of one node.
pub type Seats = BTreeMap<JobName, Vec<Seat>>;

/// What a daemon says of the mailboxes, segments and groups of its ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NameNews {
    /// No rank of the sender's but these holds anything.
    Tenants(Vec<Ticket>),
    /// All the claims and joins of one rank.
    Holdings(JobName, Ticket, Vec<Request>),
    /// A claim, release, join or leave that has been granted.
    Change(JobName, Ticket, Request),
    /// The rank has left, with all that it held.
    Gone(JobName, Ticket),
}

/// What a daemon asks about a name, once it has sent all its [`NameNews`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NameQuestion {
    /// Who holds it.
    Holder(Name),
    /// Who stands in the way of this holder's claim.
    Rival(Name, Holder),
    /// Nothing, once the other's watchers of this set are up to date.
    Spread(Name),
}

/// Somebody else who wants a name. The later kind is the weightier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Rival {
    /// It is asking for the name, and goes first.
    Claims,
    /// It has the name.
    Holds(Holder),
}

/// What one daemon may ask another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Its seats in a job.
    Seats(JobName),
    /// Its status, with this user's ranks, or for `None` everybody's.
    Status(Option<u32>),
    /// About a name in a job. Answered by [`Answer::Rival`].
    Name(JobName, NameQuestion),
}

/// The answer to the [`Question`] of the same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The seats.
    Seats(Vec<Seat>),
    /// The status.
    Status(NodeStatus),
    /// Who else has or wants the name.
    Rival(Option<Rival>),
}

/// A gateway's answer to [`ToNode::Onward`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Passage {
    /// The daemon has accepted the call.
    Open,
    /// Not even its host has answered.
    Silent,
    /// Anything else.
    Closed,
}

/// From the daemon that dialled. The other sends back pairs of a question's number and its [`Answer`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToNode {
    /// The first message: who is calling.
    Hello(NodeId),
    /// The first message to a gateway, for a daemon in another network, and through at most so many
    /// further gateways. After the [`Passage`], bytes pass unchanged.
    Onward(SocketAddr, u8),
    /// A packet of the SWIM membership protocol.
    Swim(Vec<u8>),
    /// The caller's seats, in place of those sent before.
    Seats(Seats),
    /// A numbered question.
    Ask(u64, Question),
    /// News of the names that the caller's ranks hold.
    Names(NameNews),
}
