//! The server that ranks talk to on their host: the same in a job's agent and in the daemon.
//!
//! It checks who is calling, keeps them to their quota, lends AF_XDP sockets and collects status.
//! Who may join which job, and what they hear of it, is left to a [`Roster`].

mod census;
mod client;
mod connection;
mod lender;
mod modules;
mod quota;
mod refusal;
mod session;

pub use client::{Client, take_descriptors};
pub use connection::Connection;
pub use lender::Terms;
pub use modules::ModuleCore;
pub use quota::Quota;
pub use refusal::{Reason, Refusal, Refusals, log};

use crate::forwarder::Forwarder;
use census::Census;
use lender::Lender;
use quota::Accounts;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use unisono_uapi::control::{Departure, FromRank, ToRank};
use unisono_uapi::status::{Health, NodeStatus, Place};

/// How long a listener rests when the process is out of descriptors or memory.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const WIND_DOWN_PATIENCE: Duration = Duration::from_secs(5);

/// The jobs that a node's ranks can join.
pub trait Roster: Send + Sync + 'static {
    type Member: Member;

    /// Lets a client join as its first message asks.
    fn admit(
        self: &Arc<Self>,
        client: &Client,
        request: FromRank,
        connection: &mut Connection,
    ) -> impl Future<Output = Result<Self::Member, Refusal>> + Send;

    /// Every other node, with the ranks of `viewer`, or of all users.
    fn other_nodes(&self, _viewer: Option<u32>) -> impl Future<Output = Vec<NodeStatus>> + Send {
        async { Vec::new() }
    }
}

/// A rank, as a member of its job.
pub trait Member: Send + 'static {
    /// Where it is, and the job's name if it has one.
    fn place(&self) -> (Place, Option<String>);

    /// Takes a message that is about the job.
    fn hear(&mut self, message: FromRank) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Waits for encoded messages for the rank. Cancelling it loses nothing.
    fn news(&mut self) -> impl Future<Output = Result<Vec<u8>, Refusal>> + Send;

    fn leave(self, departure: Departure);
}

/// Whom a node serves, and with how much.
pub struct Policy {
    /// Whether users other than this process's own may call.
    pub serves_all_users: bool,
    pub quota: Quota,
    pub xdp: Terms,
    pub module_core: Option<ModuleCore>,
    pub gateway: Option<Arc<Forwarder>>,
}

pub struct Node {
    /// The node as it is with no ranks.
    identity: NodeStatus,
    policy: Policy,
    accounts: Accounts,
    census: Census,
    lender: Lender,
    pub refusals: Refusals,
}

/// The state behind `mutex`. No holder awaits or panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Node {
    pub fn new(identity: NodeStatus, policy: Policy) -> Arc<Self> {
        Arc::new(Self {
            refusals: Refusals::new(identity.health != Health::NoDaemon),
            identity,
            accounts: Accounts::new(policy.quota),
            policy,
            census: Census::default(),
            lender: Lender::default(),
        })
    }

    /// Serves the clients of `listener` for ever, unless it cannot start.
    pub async fn serve(
        self: Arc<Self>,
        listener: OwnedFd,
        roster: Arc<impl Roster>,
    ) -> io::Result<()> {
        let network = client::network_of(&listener);
        let listener = UnixListener::from_std(listener.into())?;
        let mut sessions = JoinSet::new();
        loop {
            let accepted = async {
                let socket = listener.accept().await?.0.into_std()?;
                io::Result::Ok((Client::of(&socket, network)?, Connection::new(socket.into())?))
            };
            match accepted.await {
                Ok((client, mut connection)) => match self.let_in(&client) {
                    Ok(charge) => {
                        let (node, roster) = (self.clone(), roster.clone());
                        sessions.spawn(async move {
                            let served = node.converse(&roster, &client, &mut connection).await;
                            if let Err(refusal) = served {
                                node.refuse(&client, &mut connection, refusal);
                            }
                            drop(charge);
                        });
                    }
                    Err(refusal) => self.refuse(&client, &mut connection, refusal),
                },
                // A job cannot do without any one of its ranks, but a daemon has others to serve.
                Err(error) if !self.policy.serves_all_users => return Err(error),
                Err(error) => {
                    self.refusals.note("a client", &Reason::Quota.because(error));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
            while sessions.try_join_next().is_some() {}
        }
    }

    /// Once serving has stopped, waits for the queues to come back. The kernel would see to all
    /// but their steering rules.
    pub async fn wind_down(&self) {
        let deadline = Instant::now() + WIND_DOWN_PATIENCE;
        while self.accounts.queues_lent() > 0 && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub fn name(&self) -> &str {
        &self.identity.name
    }

    fn let_in(&self, client: &Client) -> Result<quota::Charge, Refusal> {
        if !self.policy.serves_all_users && !client.is_own_user() {
            return Err(Reason::Permission.because("this job is another user's"));
        }
        self.accounts.charge_connection(client.uid)
    }

    fn refuse(&self, client: &Client, connection: &mut Connection, refusal: Refusal) {
        self.refusals.note(client, &refusal);
        connection.line().send(&match refusal.reason {
            Reason::Replaced => ToRank::Evicted(refusal.text),
            _ => ToRank::Rejected(refusal.text),
        });
    }

    /// This node, with the ranks of `viewer`, or of all users.
    pub async fn status(&self, viewer: Option<u32>) -> NodeStatus {
        NodeStatus {
            gateway: match &self.policy.gateway {
                Some(gateway) => gateway.report().await,
                None => None,
            },
            ranks: self.census.take(viewer).await,
            queues: self.accounts.queues_lent(),
            refusals: self.refusals.counts(),
            ..self.identity.clone()
        }
    }
}
