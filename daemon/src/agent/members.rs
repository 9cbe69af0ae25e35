//! The ranks that an agent has started, as the roster of its node.

use super::names::Known;
use crate::channel::Writer;
use crate::node::{
    self, Client, Connection, Node, Policy, Quota, Reason, Refusal, Roster, Terms, lock,
};
use rustix::net::Shutdown;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use tokio::sync::{mpsc, oneshot, watch};
use unisono_uapi::Rank;
use unisono_uapi::control::{self, Departure, FromRank, Plan, ToRank};
use unisono_uapi::launch::FromAgent;
use unisono_uapi::names::FromService;
use unisono_uapi::status::{Health, NodeStatus, Place};

enum Seat {
    Vacant,
    Taken {
        /// Another handle on the socket, to end it though a forked child holds the far end.
        socket: OwnedFd,
        /// Resolves once all that the rank said has been passed on.
        drained: oneshot::Receiver<()>,
        /// For what is told to this rank alone, encoded.
        mail: mpsc::UnboundedSender<Vec<u8>>,
    },
    Left,
}

/// The ranks of this host, as members of the job.
pub struct Members {
    plan: Plan,
    launcher: Writer,
    seats: Mutex<HashMap<Rank, Seat>>,
    /// Everything told so far, encoded. Each rank reads it at its own pace.
    news: watch::Sender<Vec<u8>>,
    names: Mutex<Known>,
}

pub struct Member {
    members: Arc<Members>,
    rank: Rank,
    /// How much of the news it has been sent.
    told: usize,
    mail: mpsc::UnboundedReceiver<Vec<u8>>,
    _is_serving: oneshot::Sender<()>,
}

impl Members {
    pub fn new(plan: Plan, ranks: impl Iterator<Item = Rank>, launcher: Writer) -> Arc<Self> {
        let seats = Mutex::new(ranks.map(|rank| (rank, Seat::Vacant)).collect());
        Arc::new(Self {
            plan,
            launcher,
            seats,
            news: watch::Sender::default(),
            names: Mutex::default(),
        })
    }

    pub async fn accept_from(self: Arc<Self>, listener: OwnedFd) -> io::Result<()> {
        let identity = NodeStatus::bare(node::host_name(), None, Health::NoDaemon);
        let policy = Policy {
            serves_all_users: false,
            quota: Quota::UNLIMITED,
            xdp: Terms::Ranks,
            module_core: None,
            gateway: None,
        };
        Node::new(identity, policy).serve(listener, self).await
    }

    pub fn tell_all(&self, message: &ToRank) {
        self.news.send_modify(|news| news.extend(control::encode(message)));
    }

    pub fn tell_of_names(&self, rank: Rank, news: FromService) {
        lock(&self.names).overhear(rank, &news);
        self.tell(rank, &ToRank::Names(news));
    }

    pub fn tell(&self, rank: Rank, message: &ToRank) {
        if let Some(Seat::Taken { mail, .. }) = lock(&self.seats).get(&rank) {
            let _ = mail.send(control::encode(message));
        }
    }

    /// Lets a spawned rank join.
    pub fn expect(&self, rank: Rank) {
        lock(&self.seats).insert(rank, Seat::Vacant);
    }

    /// `rank`'s process has ended. Returns once the launcher has been told that it left.
    pub async fn see_off(&self, rank: Rank) {
        let seat = lock(&self.seats).insert(rank, Seat::Left);
        match seat {
            Some(Seat::Taken { socket, drained, .. }) => {
                // What is already in the socket can still be read.
                let _ = rustix::net::shutdown(socket, Shutdown::Both);
                let _ = drained.await;
            }
            Some(Seat::Vacant) => self.launcher.send(&FromAgent::Left(rank, Departure::Died)),
            Some(Seat::Left) | None => {}
        }
    }
}

impl Roster for Members {
    type Member = Member;

    async fn admit(
        self: &Arc<Self>,
        _client: &Client,
        request: FromRank,
        connection: &mut Connection,
    ) -> Result<Member, Refusal> {
        let FromRank::Join(rank) = request else { return Err(Refusal::out_of_turn()) };
        match lock(&self.seats).get_mut(&rank) {
            Some(seat @ Seat::Vacant) => {
                let socket = connection.line().as_fd().try_clone_to_owned();
                let socket = socket.map_err(|error| Reason::Quota.because(error))?;
                let (_is_serving, drained) = oneshot::channel();
                let (sender, mail) = mpsc::unbounded_channel();
                *seat = Seat::Taken { socket, drained, mail: sender };
                connection.line().send(&ToRank::Welcome(self.plan.clone()));
                Ok(Member { members: self.clone(), rank, told: 0, mail, _is_serving })
            }
            Some(_) => Err(Reason::Job.because(format_args!(
                "rank {rank} has joined once already: a rank calls `init` once, in one process"
            ))),
            None => {
                Err(Reason::Job.because(format_args!("rank {rank} was not started on this host")))
            }
        }
    }
}

impl node::Member for Member {
    fn place(&self) -> (Place, Option<String>) {
        let plan = &self.members.plan;
        (Place { job: plan.job, size: plan.host_of.len() as u32, rank: self.rank }, None)
    }

    async fn hear(&mut self, message: FromRank) -> Result<(), Refusal> {
        self.members.launcher.send(&match message {
            FromRank::Card(card) => FromAgent::Card(self.rank, card),
            FromRank::Blames(other) => FromAgent::Blames(self.rank, other),
            FromRank::Notice(text) => FromAgent::Notice(text),
            FromRank::Spawn(spawn, timeout) => FromAgent::Spawn(self.rank, spawn, timeout),
            FromRank::Met(guest) => FromAgent::Met(self.rank, guest),
            FromRank::Traffic(sent) => FromAgent::Traffic(self.rank, sent),
            FromRank::Names(message) => {
                let answer = lock(&self.members.names).intercept(self.rank, &message);
                if let Some(answer) = answer {
                    self.members.tell_of_names(self.rank, answer);
                    return Ok(());
                }
                FromAgent::Names(self.rank, message)
            }
            _ => return Err(Refusal::out_of_turn()),
        });
        Ok(())
    }

    async fn news(&mut self) -> Result<Vec<u8>, Refusal> {
        let mut news = self.members.news.subscribe();
        let (mut letters, told) = (Vec::new(), self.told);
        tokio::select! {
            biased;
            news = news.wait_for(|news| news.len() > told) => {
                let news = news.expect("`self` holds the sender");
                self.told = news.len();
                Ok(news[told..].to_vec())
            }
            1.. = self.mail.recv_many(&mut letters, usize::MAX) => Ok(letters.concat()),
        }
    }

    fn leave(self, departure: Departure) {
        lock(&self.members.seats).insert(self.rank, Seat::Left);
        lock(&self.members.names).forget(self.rank);
        self.members.launcher.send(&FromAgent::Left(self.rank, departure));
    }
}
