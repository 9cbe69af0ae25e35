//! Where the workers' time goes. The ledger sees what truly happens, not what any worker believes.

use super::Span;
use crate::Time;
use crate::progress::Progress;
use crate::task::{Task, TaskId};
use std::collections::HashMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Doing {
    Idle,
    Dispatching,
    Running,
    Dead,
}

#[derive(Clone, Default)]
struct Truth {
    /// Runs that are under way.
    runs: u32,
    /// When a run last came to its end.
    finished: Option<Time>,
    /// The spans of all runs.
    spans: Vec<usize>,
    is_recorded: bool,
}

/// Seconds of workers' time.
#[derive(Default)]
pub struct Totals {
    pub dispatching: f64,
    /// Of as many idle workers as there were ready subtasks.
    pub idle_beside_ready: f64,
    /// Of all idle workers, whenever any subtask was ready.
    pub all_idle_beside_ready: f64,
}

pub struct Ledger {
    now: Time,
    doing: Vec<Doing>,
    counts: [u32; 4],
    /// Subtasks whose dependencies have finished, and that nobody is running.
    ready: u32,
    tasks: HashMap<TaskId, (Progress, Vec<Truth>)>,
    pub totals: Totals,
    pub spans: Vec<Span>,
    /// The number of ready subtasks, from each moment on.
    pub backlog: Vec<(Time, u32)>,
}

impl Ledger {
    pub fn new(workers: u32) -> Self {
        Self {
            now: Time::ZERO,
            doing: vec![Doing::Idle; workers as usize],
            counts: [workers, 0, 0, 0],
            ready: 0,
            tasks: HashMap::new(),
            totals: Totals::default(),
            spans: Vec::new(),
            backlog: Vec::new(),
        }
    }

    pub fn advance(&mut self, now: Time) {
        if self.backlog.last().is_none_or(|&(_, ready)| ready != self.ready) {
            self.backlog.push((self.now, self.ready));
        }
        let seconds = (now - std::mem::replace(&mut self.now, now)).as_secs_f64();
        let idle = self.counts[Doing::Idle as usize];
        self.totals.dispatching += seconds * f64::from(self.counts[Doing::Dispatching as usize]);
        self.totals.idle_beside_ready += seconds * f64::from(idle.min(self.ready));
        self.totals.all_idle_beside_ready += seconds * f64::from(idle * self.ready.min(1));
    }

    pub fn set(&mut self, worker: usize, doing: Doing) {
        self.counts[std::mem::replace(&mut self.doing[worker], doing) as usize] -= 1;
        self.counts[doing as usize] += 1;
    }

    pub fn on_accepted(&mut self, id: TaskId, task: &Task) {
        let progress = Progress::new(task).expect("a board has accepted it");
        self.ready += progress.ready().len() as u32;
        self.tasks.insert(id, (progress, vec![Truth::default(); task.subtasks.len()]));
    }

    fn subtask(&mut self, task: TaskId, index: u32) -> (&mut Progress, &mut Truth) {
        let (progress, truths) = self.tasks.get_mut(&task).expect("only accepted tasks run");
        (progress, &mut truths[index as usize])
    }

    /// Returns the number of the run's span.
    pub fn on_start(&mut self, worker: u32, task: TaskId, index: u32) -> usize {
        let (now, span) = (self.now, self.spans.len());
        let (progress, truth) = self.subtask(task, index);
        let is_first = progress.is_ready(index);
        assert!(is_first || truth.finished.is_some(), "a subtask began before its dependencies");
        truth.runs += 1;
        truth.spans.push(span);
        match (truth.runs, truth.finished) {
            (1, None) => self.ready -= 1,
            // Its result was lost, so it has in truth been ready ever since.
            (1, Some(finished)) => {
                self.totals.idle_beside_ready += (now - finished).as_secs_f64();
                self.totals.all_idle_beside_ready += (now - finished).as_secs_f64();
            }
            _ => {}
        }
        self.spans.push(Span { worker, task, index, start: now, end: None, is_useful: false });
        span
    }

    pub fn on_end(&mut self, span: usize, has_finished: bool) {
        let (now, Span { task, index, .. }) = (self.now, self.spans[span]);
        self.spans[span].end = Some(now);
        let (progress, truth) = self.subtask(task, index);
        truth.runs -= 1;
        self.ready += if has_finished {
            truth.finished = Some(now);
            progress.settle(index, true).len() as u32
        } else {
            u32::from(truth.runs == 0 && truth.finished.is_none())
        };
    }

    /// A board has stored the result of the run with this span.
    pub fn on_recorded(&mut self, task: TaskId, index: u32, span: usize) {
        let (_, truth) = self.subtask(task, index);
        assert!(truth.spans.contains(&span), "a result was recorded for another subtask");
        assert!(!std::mem::replace(&mut truth.is_recorded, true), "a subtask has two results");
        self.spans[span].is_useful = true;
    }
}
