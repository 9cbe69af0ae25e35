//! The name service, under mailboxes and segments.
//!
//! A rank asks at its [`Desk`]. Whoever serves the job's names keeps a [`Table`].

mod desk;
mod steward;
mod table;
#[cfg(test)]
mod tests;

pub use desk::{Courier, Desk, Members, Ticket};
pub(crate) use steward::Steward;
pub use table::{Table, WATCHER_PATIENCE};
pub use unisono_uapi::names::{Answer, Holder, Name, Refusal, Request, Space};

use crate::protocol::Engine;
use crate::station::{Attempt, Look, Patience, Visit};
use crate::{Endpoint, Error, Result};
use std::time::Instant;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, now};

/// Asks, and waits for the answer. Tests use the service through this.
pub fn ask(endpoint: &Endpoint, request: Request, deadline: Option<Instant>) -> Result<Answer> {
    endpoint.ask_names(request, deadline.map_or(Patience::Forever, Patience::Until))
}

/// The members of a watched set.
pub fn members(endpoint: &Endpoint, set: &Name) -> Option<Vec<Holder>> {
    endpoint.visit().await_members(set, Patience::Forever).map(|it| it.holders.clone())
}

impl Endpoint {
    /// See [`Visit::ask_names`].
    pub(crate) fn ask_names(&self, request: Request, patience: Patience) -> Result<Answer> {
        self.visit().ask_names(request, patience)
    }
}

impl Visit<'_> {
    /// Asks, and waits for the answer. The request is abandoned on [`Error::TimedOut`], and on
    /// [`Error::Deadlock`], which ends an `Await` once no other rank is left to claim the name.
    pub fn ask_names(&mut self, request: Request, patience: Patience) -> Result<Answer> {
        let may_deadlock = matches!(request, Request::Await(_));
        let name = may_deadlock.then(|| request.name().clone());
        let ticket = self.core.names.ask(request);
        let attempt = |engine: &mut Engine<Lanes>, look| match engine.core.names.take(ticket) {
            Some(answer) => Attempt::Done(Some(answer)),
            None if may_deadlock && look == Look::Stalled && is_alone(engine) => {
                Attempt::Done(None)
            }
            None => Attempt::Pending(engine.progress(Flush::All)),
        };
        let outcome = self.wait(patience, attempt);
        self.core.names.abandon(ticket);
        match (outcome, name) {
            (Some(Some(answer)), _) => Ok(answer),
            // This rank may hold the name itself.
            (Some(None), Some(name)) => match self.ask_names(Request::Lookup(name), patience)? {
                Answer::Missing => Err(Error::Deadlock),
                answer => Ok(answer),
            },
            _ => Err(Error::TimedOut),
        }
    }

    /// Reads the service's news, unless that was done a moment ago. After it, [`Desk::members`]
    /// has every member whose `Join` was answered before, even if this process has been stopped.
    #[inline]
    pub fn freshen_names(&mut self) {
        if !self.core.names.is_fresh(now()) {
            self.wait(Patience::None, |_, _| Attempt::<()>::Pending(false));
        }
    }

    /// A watched set, [fresh](Self::freshen_names). It waits only while the copy has lapsed.
    pub fn await_members(&mut self, set: &Name, patience: Patience) -> Option<&Members> {
        self.freshen_names();
        if self.core.names.is_awaiting(set) {
            let has_copy = |engine: &Engine<Lanes>| !engine.core.names.is_awaiting(set);
            self.wait(patience, |engine, _| Attempt::when(engine, has_copy));
        }
        self.core.names.members(set)
    }
}

/// Whether every other rank has left for good.
fn is_alone(Engine { core, .. }: &Engine<Lanes>) -> bool {
    let mut others = core.all_ranks().filter(|&rank| rank != core.rank);
    others.all(|rank| matches!(core.end_of_await(rank), Some(Err(_))))
}
