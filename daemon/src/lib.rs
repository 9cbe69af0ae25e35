//! The `unisono` command. It is a library only so that the fuzz targets can reach its decoders.
// Nothing here is an interface.
#![allow(missing_docs)]

mod agent;
mod board;
mod channel;
mod cluster_file;
mod daemon;
mod doctor;
mod forwarder;
mod node;
mod plan;
mod ranges;
mod run;
mod status;
mod text_file;

use clap::{CommandFactory, Parser, Subcommand};

#[doc(hidden)]
pub mod decoders {
    pub use crate::cluster_file::ClusterFile;
    pub use crate::daemon::cluster::wire::secure;
    pub use crate::daemon::config::Config;
    pub use crate::daemon::key::ClusterKey;
    pub use crate::run::host_list::{HostList, Hostfile};
    pub use crate::status::metrics::render as render_metrics;
}

/// The exit status when Unisono itself fails, as against a rank. `ssh` uses the same.
const OWN_FAILURE: i32 = 255;

#[derive(Parser)]
#[command(name = "unisono", version, about = "Kernel-bypass messaging for Linux")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program as the ranks of a job, on this host or several
    Run(run::Options),
    /// Serve this host's ranks: kernel bypass without privilege, named jobs, status and metrics
    Daemon(daemon::Options),
    /// Show the nodes, the jobs, and what each rank is doing
    Status(status::Options),
    /// Try each driver on this host, and say why one is unavailable and how to fix that
    Doctor(doctor::Options),
    /// Find a cheap topology for the traffic between nodes, or place a job's ranks on a cluster
    Plan(plan::Options),
    /// Run batches of work on the daemons' workers, with no central scheduler
    Board(board::Options),
    /// Write the man pages, and completions for bash, fish and zsh
    Manual(unisono_manual::Options),
    /// Serve one host for `unisono run`, over standard input and output
    #[command(hide = true)]
    Agent {
        /// Report the NICs along with the CPUs
        #[arg(long)]
        nics: bool,
    },
}

/// Does what the command line says, and exits.
#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let result = match Cli::parse().command {
        Command::Run(options) => run::run(options).await,
        Command::Daemon(options) => daemon::run(options).await.map(|()| 0),
        Command::Status(options) => status::run(&options).map(|()| 0),
        Command::Doctor(options) => doctor::run(&options).await,
        Command::Plan(options) => plan::run(&options).map(|()| 0),
        Command::Board(options) => board::run(options).await,
        Command::Manual(options) => options.write(&Cli::command()).map(|()| 0),
        Command::Agent { nics } => agent::serve(nics).await.map(|()| 0),
    };
    let status = result.unwrap_or_else(|error| {
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "unisono: {error:#}");
        OWN_FAILURE
    });
    // Returning would wait for the threads that are blocked on standard input.
    std::process::exit(status)
}
