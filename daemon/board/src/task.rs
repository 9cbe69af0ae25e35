//! A task: a graph of commands, with work estimates, a price and a deadline.
//!
//! These types are stored. See [`crate::store`] before changing one.

use crate::progress::Progress;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

/// The most subtasks in a task.
pub const MOST_SUBTASKS: usize = 100_000;
/// The most dependencies in a task.
pub const MOST_DEPENDENCIES: usize = 2_000_000;
/// The most text in a task: its names, arguments and environment.
pub const MOST_TEXT_BYTES: usize = 32 << 20;
/// The most text in a task's directory and environment, which travel with each order.
const MOST_SETTING_BYTES: usize = 128 << 10;
/// The most ranks of a subtask, and the most slots of a worker.
pub const MOST_RANKS: u32 = 4096;
/// The longest estimate, timeout or deadline.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
const LONGEST_NAME: usize = 200;

/// Names a task on every board. Its submitter draws it, so that submitting twice adds one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId(pub u64);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// A batch of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// For people. It need not be unique.
    pub name: String,
    /// Workers prefer the task with the highest price for each second of its work.
    pub price: f64,
    /// Counted from when a board accepts the task.
    pub deadline: Option<Duration>,
    /// Where and with what its commands run.
    pub setting: Setting,
    /// Its commands.
    pub subtasks: Vec<Subtask>,
}

/// What the commands of a task share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    /// The working directory, if not the worker's own.
    pub directory: Option<String>,
    /// Variables, with their values.
    pub environment: Vec<(String, String)>,
}

/// One command of a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subtask {
    /// Its name in the task.
    pub name: String,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// How long it is expected to run.
    pub work: Duration,
    /// The subtasks that must succeed before it starts, by their places in the task.
    pub after: Vec<u32>,
    /// If set, it is a job of this many ranks.
    pub ranks: Option<u32>,
    /// It is killed, and has failed, after this long.
    pub timeout: Option<Duration>,
    /// Whether a second copy may run beside one that is overdue.
    pub backup: bool,
}

/// Why a task cannot be run.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}")]
pub struct Flaw {
    /// Where the fault lies.
    pub part: Part,
    /// What it is.
    pub cause: String,
}

/// A part of a task.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Part {
    Whole,
    Name,
    Price,
    Deadline,
    Setting,
    Subtask(u32),
}

impl Part {
    pub(crate) fn flaw(self, cause: impl Into<String>) -> Flaw {
        Flaw { part: self, cause: cause.into() }
    }

    fn require(self, holds: bool, rule: impl fmt::Display) -> Result<(), Flaw> {
        if holds { Ok(()) } else { Err(self.flaw(rule.to_string())) }
    }

    fn require_name(self, name: &str) -> Result<(), Flaw> {
        let fits = (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(char::is_control);
        self.require(fits, format_args!("a name is one line of 1 to {LONGEST_NAME} bytes"))
    }

    fn require_time(self, time: Option<Duration>) -> Result<(), Flaw> {
        let fits = time.is_none_or(|time| !time.is_zero() && time <= LONGEST);
        self.require(fits, "a time is above zero and at most a year")
    }
}

/// A time for people, to the millisecond.
pub fn show_time(time: Duration) -> String {
    match time.as_secs() {
        0..60 => format!("{}s", time.as_millis() as f64 / 1e3),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

/// Refuses a task that has outgrown a limit.
pub(crate) fn check_size(subtasks: usize, dependencies: usize, bytes: usize) -> Result<(), Flaw> {
    let sizes = [
        (subtasks, MOST_SUBTASKS, "subtasks"),
        (dependencies, MOST_DEPENDENCIES, "dependencies"),
        (bytes, MOST_TEXT_BYTES, "bytes of names and arguments"),
    ];
    sizes.into_iter().try_for_each(|(size, most, what)| {
        Part::Whole.require(size <= most, format_args!("a task has at most {most} {what}"))
    })
}

impl Subtask {
    /// How many of one worker's slots it takes.
    pub fn slots(&self) -> u32 {
        self.ranks.unwrap_or(1).max(1)
    }

    /// Its work on all its slots together.
    pub(crate) fn load(&self) -> Duration {
        self.work.saturating_mul(self.slots())
    }

    pub(crate) fn text_bytes(&self) -> usize {
        self.name.len() + self.command.iter().map(|word| word.len() + 1).sum::<usize>()
    }

    fn check(&self, part: Part) -> Result<(), Flaw> {
        part.require_name(&self.name)?;
        let has_program = self.command.first().is_some_and(|program| !program.is_empty());
        part.require(has_program, "the command names no program")?;
        let has_nul = self.command.iter().any(|word| word.contains('\0'));
        part.require(!has_nul, "an argument cannot hold a NUL character")?;
        let fits = self.ranks.is_none_or(|ranks| (1..=MOST_RANKS).contains(&ranks));
        part.require(fits, format_args!("a subtask has 1 to {MOST_RANKS} ranks"))?;
        part.require_time(Some(self.work))?;
        part.require_time(self.timeout)
    }
}

impl Setting {
    fn check(&self) -> Result<(), Flaw> {
        let pairs = self.environment.iter().flat_map(|(name, value)| [name, value]);
        let texts = pairs.chain(&self.directory);
        let has_nul = texts.clone().any(|text| text.contains('\0'));
        let is_misnamed = |(name, _): &(String, _)| name.is_empty() || name.contains('=');
        Part::Setting.require(
            !has_nul && !self.environment.iter().any(is_misnamed),
            "a variable needs a name without `=`, and no text can hold a NUL character",
        )?;
        Part::Setting.require(
            texts.map(String::len).sum::<usize>() <= MOST_SETTING_BYTES,
            format_args!("the environment has at most {MOST_SETTING_BYTES} bytes"),
        )
    }
}

impl Task {
    /// The estimates of all its subtasks, each counted once for every rank.
    pub fn work(&self) -> Duration {
        self.subtasks.iter().map(Subtask::load).fold(Duration::ZERO, Duration::saturating_add)
    }

    /// Refuses a task that is malformed, too large, or hopeless with any number of workers.
    pub fn check(&self) -> Result<(), Flaw> {
        self.check_parts()?;
        Progress::new(self)?.check_deadline(self)
    }

    /// All of [`Task::check`] that needs no walk of the graph.
    fn check_parts(&self) -> Result<(), Flaw> {
        Part::Name.require_name(&self.name)?;
        let is_price = self.price.is_finite() && self.price >= 0.0;
        Part::Price.require(is_price, "a price is a number of 0 or more")?;
        Part::Deadline.require_time(self.deadline)?;
        self.setting.check()?;
        Part::Whole.require(!self.subtasks.is_empty(), "it has no [[subtask]]")?;
        let total = |size: fn(&Subtask) -> usize| self.subtasks.iter().map(size).sum();
        check_size(self.subtasks.len(), total(|it| it.after.len()), total(Subtask::text_bytes))?;
        (0..).zip(&self.subtasks).try_for_each(|(index, it)| it.check(Part::Subtask(index)))
    }

    /// How much is kept of each of a subtask's two streams, so that a task's output is bounded.
    pub fn output_limit(&self) -> u32 {
        ((64 << 20) / self.subtasks.len().max(1)).min(256 << 10) as u32
    }
}
