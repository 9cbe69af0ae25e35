//! The task board: batches of work, run with no central scheduler.
//!
//! A [`Board`] keeps tasks and results. A [`Worker`] reads boards, claims a task and leads a
//! community of other workers through it. Both are state machines that do no I/O and read no clock.
//! The `unisono` command drives them over TCP, and [`sim`] drives them in virtual time.

pub mod board;
pub mod file;
pub mod message;
mod progress;
pub mod record;
pub mod sim;
pub mod store;
pub mod task;
#[cfg(test)]
mod tests;
pub mod worker;

pub use board::Board;
pub use worker::Worker;

use std::time::Duration;

/// A moment, as the time since an origin. For a board that is the Unix epoch.
pub type Time = Duration;

/// How often members report to their leader, and leaders to their board. Silence is counted in the
/// listener's own beats, so that time it spent stopped counts against nobody.
pub const BEAT: Duration = Duration::from_millis(250);
/// A member that misses this many beats is taken for dead, and its subtasks run again.
const MEMBER_SILENCE: u32 = 12;
/// A leader is replaced sooner: all wait for it, and a mistake stops nothing that is running.
const LEADER_SILENCE: u32 = 6;
