//! A rank's connection to its host's agent.

use crate::line::Line;
use crate::{Error, Result};
use std::os::fd::OwnedFd;
use unisono_uapi::control::{FromRank, MAX_MESSAGE_BYTES, ToRank};
use unisono_uapi::status::{Activity, Report};

#[derive(Debug)]
pub struct Agent {
    pub line: Line,
}

impl Agent {
    pub fn new(socket: OwnedFd) -> Self {
        Self { line: Line::new(socket, MAX_MESSAGE_BYTES) }
    }

    /// Sends a message. If the agent is gone, the next read says so.
    fn tell(&mut self, message: &FromRank) {
        self.line.send(message);
    }

    /// Takes a step of joining: sends `question`, and returns what `pick` finds in the answer.
    pub fn ask<T>(
        &mut self,
        question: &FromRank,
        pick: impl FnOnce(ToRank) -> Option<T>,
    ) -> Result<T> {
        self.tell(question);
        let problem = loop {
            match self.line.wait(None) {
                Ok(ToRank::AskReport) => {
                    self.tell(&FromRank::Report(Report::of(Activity::Joining)))
                }
                Ok(ToRank::Rejected(why)) => break why,
                Ok(ToRank::Left(rank, _)) => {
                    self.tell(&FromRank::Blames(rank));
                    break format!("rank {rank} ended before it had joined");
                }
                Ok(answer) => match pick(answer) {
                    Some(picked) => return Ok(picked),
                    None => break "the agent's answer makes no sense".into(),
                },
                Err(error) => break format!("the launcher is lost ({error})"),
            }
        };
        Err(Error::Join(problem))
    }
}
