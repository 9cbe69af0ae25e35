//! Named jobs, whose ranks are started separately and find each other through their daemons.

use crate::Rank;
use crate::atlas::{Chart, GatewayCards};
use crate::control::{Card, Departure, JobKey};
use crate::status::Place;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The variable that names the job for `init` to join.
pub const JOB_VARIABLE: &str = "UNISONO_JOB";
/// The longest name of a job.
pub const MAX_NAME_BYTES: usize = 64;

/// A process's request for a place in a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Application {
    /// The job.
    pub name: String,
    /// Its number of ranks, on which all of them must agree.
    pub size: u32,
    /// The ranks that would do. The first that is free is given.
    pub ranks: Range<u32>,
    /// That of the card to come.
    pub incarnation: u64,
}

/// A place in a job. Its holder shows it again to a daemon that has restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// Tells this job's packets from others'.
    pub job: u64,
    /// The job's number of ranks.
    pub size: u32,
    /// The holder's rank.
    pub rank: Rank,
    /// Greater than that of every earlier holder of the rank.
    pub epoch: u64,
    /// The holder's.
    pub incarnation: u64,
}

impl Ticket {
    /// The holder's job and rank.
    pub fn place(&self) -> Place {
        Place { job: self.job, size: self.size, rank: self.rank }
    }
}

/// A granted application.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admission {
    /// The place.
    pub ticket: Ticket,
    /// The job's secret, or `None` from a daemon in no cluster, whose jobs stay on its host.
    pub key: Option<JobKey>,
    /// The daemon's cluster file, if it has one.
    pub chart: Option<Box<Chart>>,
}

/// What a rank is told of another. It may be told twice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerNews {
    /// The gateways that lead to those who come from now on.
    Gateways(GatewayCards),
    /// A process holds the rank, in place of any earlier one.
    Came {
        /// The rank.
        rank: Rank,
        /// Its ticket's, which orders a named job's holders. Otherwise 0.
        epoch: u64,
        /// The way to it.
        card: Card,
        /// Whether it is on the hearer's host.
        is_near: bool,
    },
    /// A process has given up the rank.
    Went {
        /// The rank.
        rank: Rank,
        /// Which of its holders.
        incarnation: u64,
        /// How.
        departure: Departure,
    },
}
