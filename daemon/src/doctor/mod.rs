//! `unisono doctor`: tries each driver and facility as the user who runs it, and reports.
//!
//! It sends nothing beyond loopback, and attaches XDP only to an interface that it is told to.

mod bypass;
mod rdma;
mod system;
mod trial;

use crate::status::printable;
use anyhow::Result;
use std::fmt::{self, Display};
use std::io::Write;
use trial::Trial;
use unisono::{Driver, Settings};

#[derive(clap::Args)]
pub struct Options {
    /// Also bind a queue of this interface, with an XDP program attached for a moment
    #[arg(long, value_name = "INTERFACE")]
    attach: Vec<String>,
    /// Be a rank of one of the doctor's own jobs
    #[arg(long, hide = true)]
    trial: Option<Trial>,
}

/// Why something is unavailable, what jobs do without it, and what the user can do.
struct Lack {
    why: String,
    effect: &'static str,
    fix: String,
}

impl Lack {
    fn new(why: impl Display, effect: &'static str, fix: impl Display) -> Self {
        Self { why: why.to_string(), effect, fix: fix.to_string() }
    }
}

/// What was seen to work, or what is lacking.
type Outcome = Result<String, Lack>;

struct Finding<'a>(&'a str, &'a Outcome);

impl Display for Finding<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verdict, text) = match self.1 {
            Ok(seen) => ("ok", seen),
            Err(lack) => ("no", &lack.why),
        };
        writeln!(f, "{verdict}  {:<12} {}", printable(self.0), printable(text))?;
        let Err(Lack { effect, fix, .. }) = self.1 else { return Ok(()) };
        writeln!(f, "{:17}so: {effect}\n{:17}fix: {}", "", "", printable(fix))
    }
}

/// Returns the status to exit with: 1 if jobs cannot run, or something asked for cannot be used.
pub async fn run(options: &Options) -> Result<i32> {
    let settings = Settings::from_environment()?;
    if let Some(trial) = options.trial {
        return Ok(trial.take_part(&settings));
    }
    let mut has_failed = false;
    let mut report = |subject: &str, outcome: Outcome, is_needed: bool| {
        has_failed |= is_needed && outcome.is_err();
        write!(std::io::stdout(), "{}", Finding(subject, &outcome))
    };
    for trial in Trial::ALL {
        report(trial.name(), trial.run(&[]).await, trial != Trial::Attach)?;
    }
    report("io_uring", system::io_uring(), false)?;
    let daemon = bypass::daemon(&settings);
    let lender = settings.daemon.as_deref().filter(|_| daemon.is_ok());
    report("daemon", daemon, false)?;
    for (name, outcome) in bypass::interfaces(&settings, &options.attach, lender) {
        report(&format!("xdp {name}"), outcome, options.attach.contains(&name))?;
    }
    let ports = rdma::ports(&settings).await;
    let has_rdma = ports.iter().any(|port| port.is_active);
    let needs_rdma =
        settings.driver == Some(Driver::Verbs) && ports.iter().all(|it| it.outcome.is_err());
    for port in ports {
        report(&format!("verbs {}", port.name), port.outcome, needs_rdma)?;
    }
    report("open files", system::open_files(), false)?;
    report("memlock", system::locked_memory(has_rdma), false)?;
    report("udp buffers", system::socket_buffers(), false)?;
    report("hwloc", system::topology(), false)?;
    Ok(has_failed.into())
}
