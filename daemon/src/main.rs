//! The `unisono` command.

mod agent;
mod channel;
mod run;

use clap::{Parser, Subcommand};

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
    /// Serve one host for `unisono run`, over standard input and output
    #[command(hide = true)]
    Agent,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let result = match Cli::parse().command {
        Command::Run(options) => run::run(options).await,
        Command::Agent => agent::serve().await.map(|()| 0),
    };
    let status = result.unwrap_or_else(|error| {
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "unisono: {error:#}");
        OWN_FAILURE
    });
    // Returning would wait for the threads that are blocked on standard input.
    std::process::exit(status)
}
