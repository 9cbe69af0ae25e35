//! `--restart`: launching a job again after a failure. Its ranks find their checkpoints themselves.

use super::{Options, Signals, launch};
use anyhow::Result;
use std::io::Write;
use std::sync::Arc;

/// How one launch of a job ended.
pub struct Ending {
    pub status: i32,
    /// Whether a rank or a host failed in mid-run, without the user's doing.
    pub is_mishap: bool,
}

/// Launches the job until it ends for good, and returns the status to exit with.
pub async fn persist(options: Arc<Options>, mut signals: Signals) -> Result<i32> {
    let (mut restarts, most) = (0, if options.restart { options.max_restarts } else { 0 });
    loop {
        let Ending { status, is_mishap } = launch(&options, &mut signals, restarts > 0).await?;
        if !is_mishap || most == 0 {
            return Ok(status);
        } else if restarts == most {
            say(format_args!("giving up after {most} restarts (--max-restarts sets the limit)"));
            return Ok(status);
        }
        restarts += 1;
        say(format_args!("restarting the job ({restarts} of at most {most})"));
    }
}

fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "unisono: {line}");
}
