//! Saying no: to the client in words, to the log at a bounded rate, and to the metrics by reason.

use super::lock;
use super::quota::Bucket;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;
use std::time::Instant;
use unisono_uapi::control::DecodeError;

/// Lines in the log: at once, and then each second.
const LOG_RATE: (u32, u32) = (20, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Version,
    Oversized,
    Malformed,
    Slow,
    Flood,
    Quota,
    Permission,
    /// The job has no place for it.
    Job,
    /// A later process has its rank.
    Replaced,
    /// A daemon without the cluster's key.
    Key,
}

/// Each [`Reason`] as a metric's label, in the same order.
const LABELS: [&str; Reason::Key as usize + 1] = [
    "version",
    "oversized",
    "malformed",
    "slow",
    "flood",
    "quota",
    "permission",
    "job",
    "replaced",
    "key",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    pub text: String,
}

impl Reason {
    pub fn because(self, text: impl Display) -> Refusal {
        Refusal { reason: self, text: text.to_string() }
    }
}

impl Refusal {
    pub fn of_bytes(error: DecodeError) -> Self {
        let reason = match error {
            DecodeError::Version(_) => Reason::Version,
            DecodeError::TooLong(..) => Reason::Oversized,
            DecodeError::Malformed(_) => Reason::Malformed,
        };
        reason.because(error)
    }

    pub fn out_of_turn() -> Self {
        Reason::Malformed.because("it sent a message that has no place here")
    }
}

/// A node's record of what it has refused.
pub struct Refusals {
    counts: Mutex<[u64; LABELS.len()]>,
    /// An agent has no log: its standard error is the user's terminal.
    log: Option<Mutex<Bucket>>,
}

impl Refusals {
    pub fn new(has_log: bool) -> Self {
        let log = has_log.then(|| Bucket::new(LOG_RATE, Instant::now()).into());
        Self { counts: Mutex::default(), log }
    }

    pub fn note(&self, whom: impl Display, refusal: &Refusal) {
        lock(&self.counts)[refusal.reason as usize] += 1;
        if self.log.as_ref().is_some_and(|log| lock(log).take(Instant::now())) {
            log(format_args!("refused {whom}: {}", refusal.text));
        }
    }

    pub fn counts(&self) -> Vec<(String, u64)> {
        LABELS.into_iter().map(String::from).zip(*lock(&self.counts)).collect()
    }
}

/// Writes one line to the daemon's log, whatever `event` holds.
pub fn log(event: impl Display) {
    let line = format!("{}\n", crate::status::printable(&event.to_string()));
    let _ = std::io::stderr().write_all(line.as_bytes());
}
