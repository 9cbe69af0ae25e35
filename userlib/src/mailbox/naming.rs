//! Asking the name service, in a call that blocks or in a future.

use super::Fault;
use crate::future::Reach;
use crate::future::until::{Manner, until};
use crate::names::{Answer, Request, Ticket};
use crate::protocol::{Engine, Interest};
use crate::station::{Attempt, Patience};
use crate::{Error, Result};
use std::time::Instant;
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;

/// Undoes a request whose answer is not taken.
struct Asked<'h, H: Reach>(&'h H, Ticket);

impl<H: Reach> Drop for Asked<'_, H> {
    fn drop(&mut self) {
        let ticket = self.1;
        self.0.tidy(move |visit| visit.core.names.abandon(ticket));
    }
}

/// Never gives [`Answer::Refused`], which is an error.
pub async fn ask(
    handle: &impl Reach,
    manner: Manner,
    request: Request,
    deadline: Option<Instant>,
) -> Result<Answer> {
    let answer = if manner == Manner::Inline {
        let patience = deadline.map_or(Patience::Forever, Patience::Until);
        handle.enter(|visit| visit.ask_names(request, patience))?
    } else {
        let asked = Asked(handle, handle.enter(|visit| visit.core.names.ask(request)));
        let ticket = asked.1;
        let attempt = |engine: &mut Engine<Lanes>, _| {
            let has_moved = engine.progress(Flush::All);
            engine.core.names.take(ticket).map_or(Attempt::Pending(has_moved), Attempt::Done)
        };
        until(handle, manner, Interest::Names, deadline, attempt).await.ok_or(Error::TimedOut)?
    };
    match answer {
        Answer::Refused(refusal) => Err(Fault::Naming(refusal.to_string()).into()),
        answer => Ok(answer),
    }
}
