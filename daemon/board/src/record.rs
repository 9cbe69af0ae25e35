//! What a board keeps of a task beside the task itself.
//!
//! These types are stored. See [`crate::store`] before changing one.

use crate::Time;
use crate::task::{Task, TaskId};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

/// Where a task stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// No worker has claimed it yet.
    Waiting,
    /// A community has taken it up.
    Running,
    /// Every subtask has succeeded.
    Solved,
    /// A subtask has failed, and all that did not depend on it have run. With no failed subtask,
    /// it has lost one leader after another.
    Failed,
    /// Somebody called it off.
    Cancelled,
}

/// A task's line on its board.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The task.
    pub id: TaskId,
    /// Its name.
    pub name: String,
    /// Where it stands.
    pub state: State,
    /// Its price.
    pub price: f64,
    /// The sum of its estimates.
    pub work: Duration,
    /// When the board accepted it.
    pub submitted: Time,
    /// Counted from then.
    pub deadline: Option<Duration>,
    /// When it was solved, failed or was cancelled.
    pub ended: Option<Time>,
    /// How many leaders it has had. Only the latest is heard.
    pub term: u32,
    /// How many subtasks it has.
    pub subtasks: u32,
    /// How many of them have succeeded.
    pub succeeded: u32,
    /// How many of them have failed.
    pub failed: u32,
}

impl Entry {
    /// Whether it was solved, and by its deadline if it has one.
    pub fn is_on_time(&self) -> bool {
        let took = self.ended.unwrap_or_default().saturating_sub(self.submitted);
        self.state == State::Solved && self.deadline.is_none_or(|deadline| took <= deadline)
    }
}

/// How a subtask ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// With this status.
    Exited(i32),
    /// By this signal.
    Signalled(i32),
    /// It was killed at its timeout.
    TimedOut,
    /// It could not be run, for this reason.
    NotRun(String),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(0) => f.write_str("succeeded"),
            Self::Exited(status) => write!(f, "failed with status {status}"),
            Self::Signalled(signal) => write!(f, "was killed by signal {signal}"),
            Self::TimedOut => f.write_str("was killed at its timeout"),
            Self::NotRun(why) => write!(f, "could not be run ({why})"),
        }
    }
}

/// The result of a subtask.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// How it ended.
    pub ending: Ending,
    /// The name of the worker that ran it.
    pub worker: String,
    /// How long it ran.
    pub took: Duration,
    /// What is kept of its standard output.
    pub stdout: Vec<u8>,
    /// What is kept of its standard error.
    pub stderr: Vec<u8>,
}

impl Outcome {
    /// An outcome with no output.
    pub fn silent(ending: Ending, worker: String, took: Duration) -> Self {
        Self { ending, worker, took, stdout: Vec::new(), stderr: Vec::new() }
    }

    /// Whether it ended with status 0.
    pub fn is_success(&self) -> bool {
        self.ending == Ending::Exited(0)
    }

    /// About how much room it takes in a message.
    pub(crate) fn bytes(&self) -> usize {
        64 + self.worker.len() + self.stdout.len() + self.stderr.len()
    }
}

/// A change to what a board keeps. A board that is given its changes again is restored.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// A task's line is new or replaced.
    Entry(Entry),
    /// The task that a new line stands for.
    Task(TaskId, Task),
    /// The one result of a subtask.
    Outcome(TaskId, u32, Outcome),
    /// All of a task that ended long ago is dropped.
    Forget(TaskId),
}

/// The start and the end of a stream, within a limit.
pub struct Excerpt {
    half: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Excerpt {
    /// Keeps `limit` bytes.
    pub fn new(limit: u32) -> Self {
        Self { half: limit as usize / 2, head: Vec::new(), tail: VecDeque::new(), left_out: 0 }
    }

    /// Takes in the stream's next bytes.
    pub fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    /// What was kept, with a line in place of the rest.
    pub fn finish(mut self) -> Vec<u8> {
        if self.left_out > 0 {
            self.head.extend(format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        self.head.extend(self.tail);
        self.head
    }
}

#[test]
fn an_excerpt_keeps_both_ends_and_counts_the_rest() {
    let excerpt = |pieces: &[&str]| {
        let mut excerpt = Excerpt::new(8);
        pieces.iter().for_each(|piece| excerpt.push(piece.as_bytes()));
        String::from_utf8(excerpt.finish()).unwrap()
    };
    assert_eq!(excerpt(&["abc", "defgh"]), "abcdefgh");
    assert_eq!(excerpt(&["ab", "cdefghij", "k"]), "abcd\n[3 bytes left out]\nhijk");
}
