//! The soak test, which `scripts/soak` starts among four test hosts.
//!
//! The conductor starts the processes below, does harm to them and to the network, and judges them.
//!
//! | Job | Lives | Killed and replaced |
//! |---|---|---|
//! | A named crew | 4 ranks | 2 ranks, once the others have gone on without them |
//! | A launched crew | all 4 ranks | none |
//! | One short launched crew after another | | 2 of 5 ranks, not replaced |
//! | A named service | 2 servers | 3 clients, at once |

mod conductor;
mod crew;
mod faults;
mod groups;
mod growth;
mod heap;
mod mail;
mod messages;
mod payload;
mod service;
mod site;
mod witness;

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};
use std::process::ExitCode;

/// Holds the [`Part`] of a process that the conductor has started.
const PART_VARIABLE: &str = "SOAK_PART";

#[derive(Parser)]
struct Options {
    /// How long to run
    minutes: f64,
    /// Draws the traffic and the faults
    seed: u64,
    /// The seconds without progress that count as a hang
    #[arg(long, default_value_t = 60)]
    patience: u64,
    /// The share of a core that each rank may use
    #[arg(long, default_value_t = 0.06)]
    share: f64,
    /// Do wrong on purpose, to show that it is noticed
    #[arg(long)]
    sabotage: Option<Sabotage>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Sabotage {
    /// Flip one bit of a message
    Byte,
    /// Swap two messages
    Order,
    /// Wait for a message that nobody sends
    Hang,
    /// End a process that should live
    Death,
    /// Leak memory and descriptors
    Leak,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Job {
    Named,
    Launched,
    /// Each has a number.
    Brief(u64),
    Service,
}

impl Job {
    /// Whether `rank` may be killed.
    fn is_mortal(self, rank: u32) -> bool {
        match self {
            Self::Named => rank >= 4,
            Self::Launched => false,
            Self::Brief(_) => rank == 1 || rank == 4,
            Self::Service => rank >= service::SERVERS,
        }
    }

    /// The job ends once this file exists.
    fn stop_file(self) -> String {
        format!("{}/stop-{self:?}", site::FOLDER)
    }

    fn is_stopped(self) -> bool {
        std::path::Path::new(&self.stop_file()).exists()
    }
}

/// What a process is to do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Part {
    job: Job,
    seed: u64,
    /// Grows with each process that the conductor starts.
    serial: u64,
    share: f64,
    sabotage: Option<Sabotage>,
}

fn main() -> ExitCode {
    if let Ok(part) = std::env::var(PART_VARIABLE) {
        let part: Part = serde_json::from_str(&part).expect("the conductor wrote it");
        return witness::attend(
            part,
            if part.job == Job::Service { service::run } else { crew::run },
        );
    }
    match conductor::run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("soak: FAILED: {error:#}");
            ExitCode::FAILURE
        }
    }
}
