//! Starting a process on a named node, which joins the job.

use crate::protocol::Engine;
use crate::station::{Attempt, Patience};
use crate::{Endpoint, Error, Result};
use std::ffi::OsString;
use std::time::Duration;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::Rank;
use unisono_uapi::control::{self, FromRank, MAX_REQUEST_BYTES};
use unisono_uapi::spawn;

/// A process to start, as the job's user and with the job's settings, directory and output.
///
/// ```no_run
/// # let endpoint = unisono::init()?;
/// let worker = unisono::Spawn::new("b1", "./worker").args(["--shard", "3"]).start(&endpoint)?;
/// endpoint.send(worker, 0, b"begin")?;
/// # Ok::<(), unisono::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `start`"]
pub struct Spawn {
    request: spawn::Spawn,
    timeout: Duration,
}

impl Spawn {
    /// Runs `program` on the logical node or the machine called `node`.
    pub fn new(node: impl Into<String>, program: impl Into<OsString>) -> Self {
        let (node, command) = (node.into(), vec![program.into()]);
        let request = spawn::Spawn { node, command, environment: Vec::new() };
        Self { request, timeout: Duration::from_secs(60) }
    }

    /// Adds arguments. No shell reads them.
    pub fn args(mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.request.command.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.request.environment.push((name.into(), value.into()));
        self
    }

    /// How long the process may take to call [`init`](crate::init), by default a minute. After
    /// that it is killed.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Starts the process, and returns its rank once it has joined. That lies above
    /// [`Endpoint::size`], is never given out again, and can be used by every rank.
    pub fn start(&self, endpoint: &Endpoint) -> Result<Rank> {
        let request = FromRank::Spawn(self.request.clone(), self.timeout);
        if control::encode(&request).len() > MAX_REQUEST_BYTES {
            return Err(Error::Spawn(format!("its arguments take over {MAX_REQUEST_BYTES} bytes")));
        }
        let mut visit = endpoint.visit();
        let outcome = visit.control().ask_to_spawn(&request).map_err(Error::Spawn)?;
        let attempt = |engine: &mut Engine<Lanes>, _| match outcome.get() {
            Some(outcome) => Attempt::Done(outcome.clone().map_err(Error::Spawn)),
            None => Attempt::Pending(engine.progress(Flush::All)),
        };
        visit.wait(Patience::Forever, attempt).unwrap_or(Err(Error::TimedOut))
    }
}

impl Endpoint {
    /// The rank that has [spawned](Spawn) this one, if any has.
    pub fn parent(&self) -> Option<Rank> {
        let parent = std::env::var(spawn::PARENT_VARIABLE).ok()?.parse().ok();
        parent.map(Rank).filter(|_| self.rank().0 >= self.size())
    }
}
