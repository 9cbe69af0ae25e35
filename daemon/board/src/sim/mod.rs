//! Workers and boards in virtual time, with modelled delays and failures.

mod ledger;
mod picture;
mod workload;
mod world;

use crate::Time;
use crate::task::TaskId;
use serde::Serialize;
use std::time::Duration;

/// What to simulate.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Each has one slot, and reads every board.
    pub workers: u32,
    /// Each task goes to one of them at random.
    pub boards: u32,
    /// How many tasks arrive.
    pub tasks: u32,
    /// The share of workers that die without a word, and of boards that restart. One worker survives.
    pub fail: f64,
    /// The share of workers that run ten times slower. If there are any, subtasks allow backups.
    pub slow: f64,
    /// The share of messages between workers that are lost.
    pub loss: f64,
    /// The work that arrives, as a share of what the workers can do.
    pub load: f64,
    /// How long a message takes.
    pub delay: Duration,
    /// The same seed gives the same run.
    pub seed: u64,
}

impl Scenario {
    /// 70% load, 5 ms delay and no failures.
    pub fn new(workers: u32, boards: u32, tasks: u32) -> Self {
        let delay = Duration::from_millis(5);
        Self { workers, boards, tasks, fail: 0.0, slow: 0.0, loss: 0.0, load: 0.7, delay, seed: 1 }
    }

    fn check(&self) -> Result<(), String> {
        let pairs = f64::from(self.workers) * f64::from(self.boards);
        let limits = [
            ("workers", self.workers.into(), 1.0, 100_000.0),
            ("boards", self.boards.into(), 1.0, 1000.0),
            ("workers times boards", pairs, 1.0, 10_000_000.0),
            ("tasks", self.tasks.into(), 1.0, 100_000.0),
            ("fail", self.fail, 0.0, 1.0),
            ("slow", self.slow, 0.0, 1.0),
            ("loss", self.loss, 0.0, 0.5),
            ("load", self.load, 0.01, 100.0),
            ("the delay in seconds", self.delay.as_secs_f64(), 0.000_001, 0.1),
        ];
        match limits.into_iter().find(|(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((name, value, least, most)) => {
                Err(format!("{name} must be from {least} to {most}, not {value}"))
            }
            None => Ok(()),
        }
    }

    /// Runs until every task has ended, or says which figure is out of range.
    pub fn run(&self) -> Result<Simulation, String> {
        self.check().map(|()| world::World::new(self).run())
    }
}

/// The figures of a simulation. Those that end in `_s` are seconds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    /// Tasks that a board accepted.
    pub submitted: u32,
    /// Tasks whose every subtask has its result on the board.
    pub solved: u32,
    /// Tasks with a subtask under which so many workers died that a leader may give it up.
    pub deadly: u32,
    /// Tasks solved by their deadline.
    pub on_time: u32,
    /// `useful_s` over the sum of `useful_s`, `dispatching_s`, `idle_s` and `lost_s`.
    pub useful_share: f64,
    /// Time on the runs whose results were recorded.
    pub useful_s: f64,
    /// Time from a worker hearing of work until it starts it or is turned away.
    pub dispatching_s: f64,
    /// Time that workers idled while a subtask was ready, with one worker for each such subtask.
    pub idle_s: f64,
    /// Time on all other runs.
    pub lost_s: f64,
    /// The share if every idle worker is counted whenever any subtask is ready.
    pub share_counting_all_idle: f64,
    /// Workers that died before the end.
    pub workers_failed: u32,
    /// Boards that went down before the end.
    pub boards_restarted: u32,
    /// Messages between hosts.
    pub messages: u64,
    /// Virtual time from the first submission to the last result.
    pub elapsed_s: f64,
}

/// One run of a subtask.
#[derive(Clone, Copy)]
struct Span {
    worker: u32,
    task: TaskId,
    index: u32,
    start: Time,
    end: Option<Time>,
    is_useful: bool,
}

/// A finished simulation.
pub struct Simulation {
    /// Its figures.
    pub report: Report,
    scenario: Scenario,
    end: Time,
    spans: Vec<Span>,
    backlog: Vec<(Time, u32)>,
    deaths: Vec<(Time, u32)>,
    outages: Vec<Time>,
}
