//! Messages between a rank and its host's agent or daemon, and the framing of every control stream.
//!
//! A message is a version byte, a 32-bit length, and that many bytes of postcard.

use crate::atlas::{Chart, MachineId};
use crate::named::{Admission, Application, PeerNews, Ticket};
use crate::names::{FromService, ToService};
use crate::net::{NetCard, QueueTerms, XdpMode};
use crate::spawn::{Outcome, Spawn};
use crate::status::{NodeStatus, Place, Report};
use crate::{Rank, WIRE_VERSION};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::time::Duration;

/// The variable that names the agent's abstract socket.
pub const AGENT_VARIABLE: &str = "UNISONO_AGENT";
/// The variable that holds a process's rank.
pub const RANK_VARIABLE: &str = "UNISONO_RANK";
/// The variable that holds the number of ranks.
pub const SIZE_VARIABLE: &str = "UNISONO_SIZE";
/// Where a daemon listens, unless it is configured otherwise.
pub const DAEMON_SOCKET: &str = "/run/unisono/daemon.sock";
/// The largest message that an agent or daemon takes from a client.
pub const MAX_REQUEST_BYTES: usize = 64 << 10;
/// The largest control message.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
const PREFIX_BYTES: usize = 5;

/// The secret from which a job's keys derive.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobKey(pub [u8; 32]);

impl std::fmt::Debug for JobKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JobKey(..)")
    }
}

/// What every rank is told about its job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Tells this job's packets from others'. Not secret.
    pub job: u64,
    /// The job's secret.
    pub key: JobKey,
    /// For each rank, a number that it shares with the ranks of its host.
    pub host_of: Vec<u32>,
    /// What an agent adds for the ranks of its host.
    pub home: Option<Box<Home>>,
}

/// A host's place in its job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Home {
    /// Its number in [`Plan::host_of`], or none of those if it has only spawned ranks.
    pub host: u32,
    /// The job's machines.
    pub chart: Chart,
    /// Whether ranks may be spawned on machines that have none yet.
    pub may_spread: bool,
    /// Whether ranks are to send [`FromRank::Traffic`].
    pub records_traffic: bool,
}

impl Plan {
    /// The plan of a job, from 40 random bytes.
    pub fn new(random: [u8; 40], host_of: Vec<u32>) -> Self {
        let (job, key): ([u8; 8], _) =
            (std::array::from_fn(|i| random[i]), std::array::from_fn(|i| random[8 + i]));
        Self { job: u64::from_le_bytes(job), key: JobKey(key), host_of, home: None }
    }
}

/// How to reach a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    /// Drawn afresh for each endpoint. It names the endpoint's Unix socket and salts its keys.
    pub incarnation: u64,
    /// The most unmatched messages that it holds for one sender.
    pub max_unmatched: u32,
    /// Present if it has opened a network socket.
    pub net: Option<NetCard>,
    /// The module that its host's daemon offers the job.
    pub module: Option<Box<ModuleCard>>,
    /// Its machine, if it has a [`Chart`].
    pub machine: Option<MachineId>,
}

/// How to reach a module in a daemon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleCard {
    /// Drawn afresh for each module.
    pub incarnation: u64,
    /// Its port.
    pub net: NetCard,
}

/// The settings that a job's module must share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ModuleWish {
    /// Whether packets are sealed.
    pub is_sealed: bool,
    /// Whether the job uses TCP alone.
    pub is_tcp: bool,
}

/// What a module is told of its job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleOrders {
    /// The job, and the rank past its last that stands for the module.
    pub place: Place,
    /// The secret of what ranks and modules send each other. It opens nothing else.
    pub key: JobKey,
}

/// How a rank left its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// It closed its endpoint.
    Closed,
    /// It ended with its endpoint open, or without opening one.
    Died,
    /// The launcher has lost its host, on which it may still be running.
    CutOff,
}

/// From a rank to its agent or daemon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromRank {
    /// The first message to an agent, answered by [`ToRank::Welcome`].
    Join(Rank),
    /// The second. An agent answers with [`ToRank::Directory`] once every rank has sent its own.
    Card(Card),
    /// The program was given an error about this peer. If both fail, the peer failed first.
    Blames(Rank),
    /// Something that the user should see once.
    Notice(String),
    /// The endpoint has closed in good order.
    Goodbye,
    /// The first message to a daemon, from a rank that some launcher started. It has no answer.
    Visit(Place),
    /// The first message to a daemon, for a place in a named job. Answered by [`ToRank::Admitted`].
    Apply(Application),
    /// The first message to a daemon, from a rank of the job of this name that lost its last one.
    Resume(String, Ticket),
    /// The first and only message of `unisono status`, answered by [`ToRank::Status`].
    AskStatus,
    /// The answer to [`ToRank::AskReport`].
    Report(Report),
    /// Asks for a queue of this interface. A daemon goes by its operator's mode, not this one.
    /// Answered by [`ToRank::AskSocket`] or [`ToRank::NoQueue`].
    WantQueue(String, XdpMode),
    /// Comes with the rank's UDP socket. Answered by [`ToRank::Queue`] or [`ToRank::NoQueue`].
    Socket,
    /// The first message on a connection of its own. A daemon answers with [`ToRank::Module`], or
    /// hangs up if it has no core for modules.
    WantModule(ModuleWish),
    /// The second, if the job takes the module.
    ModuleOrders(ModuleOrders),
    /// The next ranks' cards, and whether each is on this host. [`ToRank::Module`] answers the last.
    ModulePeers(Vec<(Card, bool)>),
    /// For the name service.
    Names(ToService),
    /// Asks for a process that joins within this time. Answered by [`ToRank::Spawned`].
    Spawn(Spawn, Duration),
    /// It has heard of this spawned rank, and can now talk to it.
    Met(Rank),
    /// The bytes of the messages that it has sent to these ranks.
    Traffic(Vec<(Rank, u64)>),
}

/// From an agent or daemon to a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToRank {
    /// The job.
    Welcome(Plan),
    /// Why the client is not served, or no longer. The connection ends.
    Rejected(String),
    /// Every rank's card.
    Directory(Vec<Card>),
    /// A rank has left.
    Left(Rank, Departure),
    /// A place in a named job.
    Admitted(Admission),
    /// News of a spawned rank, or of a named job. That starts once the rank has sent its card.
    Peer(PeerNews),
    /// Why the rank has lost its place in a named job for good. The connection ends.
    Evicted(String),
    /// Somebody wants to know how the rank is doing.
    AskReport,
    /// This node, and then every other that it knows.
    Status(Vec<NodeStatus>),
    /// The rank may have a queue, and is to prove which port is its own.
    AskSocket,
    /// Comes with an AF_XDP socket and its frames, which serve as long as the connection lasts.
    Queue(QueueTerms),
    /// Why the rank gets no queue.
    NoQueue(String),
    /// A module for the rank's job.
    Module(ModuleCard),
    /// From the name service.
    Names(FromService),
    /// What has come of the rank's [`FromRank::Spawn`].
    Spawned(Outcome),
}

/// Why a control stream cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// The other side is another release, or not Unisono.
    #[error(
        "it speaks wire version {0}, not {WIRE_VERSION}: use one release of Unisono throughout"
    )]
    Version(u8),
    /// The length, which is over the limit that follows it.
    #[error("a control message of {0} bytes is over the limit of {1}")]
    TooLong(usize, usize),
    /// The bytes are no message.
    #[error("a control message is malformed: {0}")]
    Malformed(#[from] postcard::Error),
}

/// The bytes of `message` on a control stream.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![WIRE_VERSION; PREFIX_BYTES])
        .expect("control messages hold plain data");
    let len = (bytes.len() - PREFIX_BYTES) as u32;
    bytes[1..PREFIX_BYTES].copy_from_slice(&len.to_le_bytes());
    bytes
}

/// The first message in `bytes` and the bytes it took, or `None` if it is not all there yet.
pub fn decode<M: DeserializeOwned>(bytes: &[u8]) -> Result<Option<(M, usize)>, DecodeError> {
    decode_within(bytes, MAX_MESSAGE_BYTES)
}

/// Like [`decode`], for messages of up to `limit` bytes.
pub fn decode_within<M: DeserializeOwned>(
    bytes: &[u8],
    limit: usize,
) -> Result<Option<(M, usize)>, DecodeError> {
    let Some(([version, len @ ..], rest)) = bytes.split_first_chunk::<PREFIX_BYTES>() else {
        return Ok(None);
    };
    if *version != WIRE_VERSION {
        return Err(DecodeError::Version(*version));
    }
    let len = u32::from_le_bytes(*len) as usize;
    if len > limit {
        return Err(DecodeError::TooLong(len, limit));
    }
    let Some(body) = rest.get(..len) else { return Ok(None) };
    Ok(Some((postcard::from_bytes(body)?, PREFIX_BYTES + len)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_decodes_only_when_whole() {
        let bytes = encode(&FromRank::Join(Rank(300)));
        for cut in 0..bytes.len() {
            assert!(decode::<FromRank>(&bytes[..cut]).unwrap().is_none());
        }
        let (message, used) = decode(&bytes).unwrap().unwrap();
        assert!(matches!(message, FromRank::Join(Rank(300))));
        assert_eq!(used, bytes.len());
    }

    #[test]
    fn other_versions_and_huge_lengths_are_refused_from_the_prefix() {
        assert!(matches!(decode::<FromRank>(b"Welcome"), Err(DecodeError::Version(b'W'))));
        let huge = [WIRE_VERSION, 255, 255, 255, 255];
        assert!(matches!(decode::<FromRank>(&huge), Err(DecodeError::TooLong(..))));
    }
}
