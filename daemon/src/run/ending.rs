//! Ending a job after a failure, step by step, and giving its status.

use super::restart::Ending;
use super::{Event, Job, Signals, verdict};
use anyhow::{Context, Result};
use std::io;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::Instant;
use unisono_uapi::launch::ToAgent;

/// After a failure, how long each step waits for the one before: first the other ranks may report
/// their errors, then they are asked to end, then killed, then given up on.
const ENDING: [(Duration, Option<i32>); 3] = [
    (Duration::from_secs(1), Some(libc::SIGTERM)),
    (Duration::from_secs(2), Some(libc::SIGKILL)),
    (Duration::from_secs(5), None),
];

impl Job {
    pub(super) fn on_output_failure(&mut self, error: &io::Error) {
        if error.kind() == io::ErrorKind::BrokenPipe {
            self.fail(128 + libc::SIGPIPE);
        } else if self.own_failure.is_none() {
            self.printer.say(format_args!("cannot write the ranks' output: {error}"));
            self.fail(crate::OWN_FAILURE);
        }
    }

    pub(super) fn fail(&mut self, status: i32) {
        self.is_final = true;
        self.note_own_failure(status);
        self.begin_ending();
    }

    pub(super) fn note_own_failure(&mut self, status: i32) {
        if self.verdict.first().is_none() {
            self.own_failure.get_or_insert(status);
        }
    }

    pub(super) fn end_unless_told_to_keep_going(&mut self) {
        if !self.options.keep_going {
            self.begin_ending();
        }
    }

    pub(super) fn begin_ending(&mut self) {
        self.turn_away_waiting_guests();
        self.ending.get_or_insert_with(|| (0, Instant::now() + ENDING[0].0));
    }

    pub(super) fn escalate(&mut self) {
        let Some((step, _)) = self.ending else { return };
        let Some(signal) = ENDING[step].1 else {
            for host in self.hosts.iter_mut().filter(|host| !host.is_finished) {
                host.is_finished = true;
                self.printer.say(format_args!("gave up waiting for {}'s ranks to end", host.name));
            }
            return;
        };
        self.tell_agents(&ToAgent::Signal(signal));
        self.tell_agents(&ToAgent::Signal(libc::SIGCONT));
        self.ending = Some((step + 1, Instant::now() + ENDING[step + 1].0));
    }

    pub(super) async fn conclude(
        mut self,
        mut inbox: mpsc::UnboundedReceiver<Event>,
        signals: &mut Signals,
    ) -> Result<Ending> {
        let mut status = self.own_failure;
        if let (None, Some((rank, exit))) = (status, self.verdict.first()) {
            let host = self.hosts.iter().find(|host| host.has(*rank));
            let place = host
                .filter(|_| self.options.host_flag().is_some() || self.options.cluster.is_some())
                .map(|host| format!(" on {}", host.name));
            self.printer.say(format_args!(
                "rank {rank}{} {}",
                place.unwrap_or_default(),
                verdict::describe(exit)
            ));
            status = Some(verdict::status(exit));
        }
        match self.traffic.as_ref().map(|traffic| status.is_none().then(|| traffic.write())) {
            Some(None) => self.printer.say("no traffic is recorded of a job that fails"),
            Some(Some(Err(error))) => {
                self.printer.say(format_args!("{error:#}"));
                (status, self.is_final) = (Some(crate::OWN_FAILURE), true);
            }
            None | Some(Some(Ok(()))) => {}
        }
        let is_mishap = status.is_some() && !self.is_final;
        let mut printed = std::pin::pin!(self.printer.finish());
        loop {
            tokio::select! {
                biased;
                Some(event) = inbox.recv() => match event {
                    Event::OutputFailed(error) if status.is_none() && error.kind() != io::ErrorKind::BrokenPipe => {
                        return Err(error).context("cannot write the ranks' output");
                    }
                    _ => {}
                },
                // A stalled reader must not make the launcher deaf.
                Some(number) = signals.recv() => if matches!(number, libc::SIGINT | libc::SIGTERM) {
                    return Ok(Ending { status: status.unwrap_or(128 + number), is_mishap: false });
                },
                () = &mut printed => return Ok(Ending { status: status.unwrap_or(0), is_mishap }),
            }
        }
    }
}
