//! Named jobs: the daemon's roster.

mod books;
mod clerk;
mod library;
mod registry;

use super::cluster::Cluster;
use super::cluster::site::Site;
use super::key::ClusterKey;
use super::wall_clock_ms;
use crate::node::{self, Client, Connection, Reason, Refusal, Roster};
use clerk::{Case, Clerk};
use registry::Told;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use unisono_uapi::cluster::JobName;
use unisono_uapi::control::{self, Departure, FromRank, ToRank};
use unisono_uapi::named::{Admission, Application, MAX_NAME_BYTES, Ticket};
use unisono_uapi::status::{NodeStatus, Place};
use unisono_uapi::{MAX_RANKS, Rank};

pub use registry::Registry;

/// After its start, a daemon gives out no rank for this long, while ranks and other daemons tell
/// it which are taken.
pub const SETTLING: Duration = Duration::from_secs(1);
/// An application that finds no place is tried again for this long, as the news that one is free
/// may be on its way.
const VACANCY_PATIENCE: Duration = Duration::from_secs(1);
/// And one that keeps losing to rivals, for this long.
const CONTEST_PATIENCE: Duration = Duration::from_secs(15);
/// Cards are copied to every node.
const MAX_CARD_BYTES: usize = 4096;

/// The registry, and word of each change to it.
pub type Shared = watch::Sender<Registry>;

pub struct Names {
    pub registry: Shared,
    pub cluster: Option<Arc<Cluster>>,
    pub settled_at: Instant,
}

pub enum Member {
    /// A rank of some launcher's job, here for a queue and to be seen in the status.
    Visitor(Place),
    Seated(Seated),
}

pub struct Seated {
    registry: Shared,
    changes: watch::Receiver<Registry>,
    job: JobName,
    ticket: Ticket,
    /// Present once it has shown its card.
    told: Option<Told>,
    unsent: Vec<u8>,
    clerk: Box<Clerk>,
}

fn check_size(size: u32, highest: Rank) -> Result<(), Refusal> {
    if !(1..=MAX_RANKS).contains(&size) {
        Err(Reason::Job.because(format_args!("a job has 1 to {MAX_RANKS} ranks, not {size}")))
    } else if highest.0 >= size {
        Err(Reason::Job.because(format_args!("a job of {size} ranks has no rank {highest}")))
    } else {
        Ok(())
    }
}

fn job_name(client: &Client, name: &str) -> Result<JobName, Refusal> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
        return Err(Reason::Job.because(format_args!(
            "a job's name has 1 to {MAX_NAME_BYTES} bytes, and no control characters"
        )));
    }
    Ok(JobName { name: name.into(), uid: client.uid })
}

impl Names {
    /// Changes the registry, and wakes those who watch it if its own seats have changed.
    fn change<R>(registry: &Shared, change: impl FnOnce(&mut Registry) -> R) -> R {
        let mut result = None;
        registry.send_if_modified(|registry| {
            let before = registry.own().0;
            result = Some(change(registry));
            registry.own().0 != before
        });
        result.expect("the closure has run")
    }

    fn key(&self) -> Option<&ClusterKey> {
        self.cluster.as_ref().map(|cluster| &cluster.key)
    }

    fn site(&self) -> Option<&Site> {
        self.cluster.as_ref()?.site.as_ref()
    }

    async fn apply(&self, job: &JobName, application: &Application) -> Result<Ticket, Refusal> {
        let number = ClusterKey::job_number(self.key(), job, application.size);
        sleep_until(self.settled_at).await;
        let began = Instant::now();
        while began.elapsed() < CONTEST_PATIENCE {
            let claim = |it: &mut Registry| it.claim(job, number, application, wall_clock_ms());
            match Self::change(&self.registry, claim) {
                Ok(ticket) => {
                    let answers = match &self.cluster {
                        Some(cluster) => cluster.seats_of(job).await,
                        None => Vec::new(),
                    };
                    if Self::change(&self.registry, |it| it.decide(job, ticket, &answers)) {
                        return Ok(ticket);
                    }
                }
                Err(refusal) if began.elapsed() >= VACANCY_PATIENCE => return Err(refusal),
                Err(_) => {}
            }
            sleep(Duration::from_millis(fastrand::u64(5..40))).await;
        }
        Err(Reason::Job.because("other processes kept taking the rank first: try again"))
    }

    fn seated(&self, job: JobName, ticket: Ticket) -> Member {
        let (registry, changes) = (self.registry.clone(), self.registry.subscribe());
        let (library, cluster) = (registry.borrow().library.clone(), self.cluster.clone());
        let case = Case { library, cluster, settled_at: self.settled_at, job: job.clone(), ticket };
        let (unsent, clerk) = (Vec::new(), Clerk::new(case).into());
        Member::Seated(Seated { registry, changes, job, ticket, told: None, unsent, clerk })
    }

    /// Forgets departures once they are old news, and watchers that are late.
    pub async fn tidy(&self) {
        loop {
            sleep(Duration::from_secs(2)).await;
            self.registry.send_if_modified(|registry| registry.expire(wall_clock_ms()));
            self.registry.borrow().library.change(|books| books.tick(unisono_drivers::now()));
        }
    }
}

impl Roster for Names {
    type Member = Member;

    async fn admit(
        self: &Arc<Self>,
        client: &Client,
        request: FromRank,
        connection: &mut Connection,
    ) -> Result<Member, Refusal> {
        match request {
            FromRank::Visit(place) => {
                // A spawned rank lies above its job's size.
                check_size(place.size, Rank(0))?;
                check_size(MAX_RANKS, place.rank).map(|()| Member::Visitor(place))
            }
            FromRank::Apply(application) => {
                let highest = application.ranks.clone().next_back();
                check_size(application.size, Rank(highest.unwrap_or(0)))?;
                highest
                    .ok_or_else(|| Reason::Job.because("it asked for an empty range of ranks"))?;
                let job = job_name(client, &application.name)?;
                if self.site().is_some_and(|site| site.file.atlas.machine(site.own).node.is_none())
                {
                    return Err(Reason::Job.because(
                        "this machine is a gateway: to run ranks, it must be in a [[node]]",
                    ));
                }
                let ticket = self.apply(&job, &application).await?;
                let key = self.key().map(|key| key.job_key(&job, ticket.size));
                let chart = self.site().map(|site| site.chart(Default::default()).into());
                connection.line().send(&ToRank::Admitted(Admission { ticket, key, chart }));
                Ok(self.seated(job, ticket))
            }
            FromRank::Resume(name, ticket) => {
                check_size(ticket.size, ticket.rank)?;
                let job = job_name(client, &name)?;
                if ticket.job != ClusterKey::job_number(self.key(), &job, ticket.size) {
                    return Err(Reason::Replaced.because(
                        "the cluster key or the process's user has changed since it joined",
                    ));
                }
                Self::change(&self.registry, |registry| registry.resume(&job, ticket))?;
                Ok(self.seated(job, ticket))
            }
            _ => Err(Refusal::out_of_turn()),
        }
    }

    async fn other_nodes(&self, viewer: Option<u32>) -> Vec<NodeStatus> {
        match &self.cluster {
            Some(cluster) => cluster.status(viewer).await,
            None => Vec::new(),
        }
    }
}

impl Seated {
    fn catch_up(&mut self, is_new: bool) -> Result<(), Refusal> {
        let registry = self.changes.borrow_and_update();
        let Some(told) = &mut self.told else { return Ok(()) };
        for news in registry.news(&self.job, self.ticket, told, is_new)? {
            self.unsent.extend(control::encode(&ToRank::Peer(news)));
        }
        Ok(())
    }
}

impl node::Member for Member {
    fn place(&self) -> (Place, Option<String>) {
        match self {
            Self::Visitor(place) => (*place, None),
            Self::Seated(seated) => (seated.ticket.place(), Some(seated.job.name.clone())),
        }
    }

    async fn hear(&mut self, message: FromRank) -> Result<(), Refusal> {
        let (seated, card) = match (self, message) {
            (Self::Seated(seated), FromRank::Card(card)) => (seated, card),
            (Self::Seated(seated), FromRank::Names(message)) => {
                return seated.clerk.hear(message).await;
            }
            _ => return Err(Refusal::out_of_turn()),
        };
        if seated.told.is_some() || card.incarnation != seated.ticket.incarnation {
            return Err(Refusal::out_of_turn());
        }
        if control::encode(&card).len() > MAX_CARD_BYTES {
            return Err(Reason::Oversized.because(format_args!(
                "its addresses take more than {MAX_CARD_BYTES} bytes: name one interface"
            )));
        }
        seated.told = Some(Told::default());
        seated.catch_up(true)?;
        Names::change(&seated.registry, |it| it.show_card(&seated.job, seated.ticket, card));
        Ok(())
    }

    async fn news(&mut self) -> Result<Vec<u8>, Refusal> {
        let Self::Seated(seated) = self else { return std::future::pending().await };
        while seated.unsent.is_empty() {
            tokio::select! {
                // A rank hears of a peer before it hears of that peer's names.
                biased;
                _ = seated.changes.changed() => seated.catch_up(false)?,
                news = seated.clerk.news() => return Ok(news),
            }
        }
        Ok(std::mem::take(&mut seated.unsent))
    }

    fn leave(self, departure: Departure) {
        if let Self::Seated(Seated { registry, job, ticket, clerk, .. }) = self {
            drop(clerk);
            Names::change(&registry, |it| it.leave(&job, ticket, departure, wall_clock_ms()));
        }
    }
}
