//! A worker as a member of communities: it runs their subtasks, and sees that a leader gets each result.

use super::{Action, Desk, Run, RunId};
use crate::message::*;
use crate::record::Outcome;
use crate::task::TaskId;
use std::collections::BTreeMap;

/// A member whose leader has missed this many beats asks the board who leads now.
const SUSPICIOUS_SILENCE: u32 = 2;

struct Membership {
    board: BoardId,
    leader: Address,
    silent_beats: u32,
    running: BTreeMap<u32, RunId>,
    /// Results that no leader has taken yet.
    unheard: BTreeMap<u32, Box<Outcome>>,
    /// Those that the leader has, each with the count of stored results at which it is safe.
    unstored: Vec<(u32, u32, Box<Outcome>)>,
}

impl Membership {
    fn is_over(&self) -> bool {
        self.running.is_empty() && self.unheard.is_empty() && self.unstored.is_empty()
    }

    /// What the last leader had not stored has gone with it.
    fn turn_to(&mut self, leader: Address) {
        self.leader = leader;
        self.unheard.extend(self.unstored.drain(..).map(|(_, index, outcome)| (index, outcome)));
    }

    fn speak(&self, task: TaskId, desk: &mut Desk) {
        desk.tell(self.leader, task, ToPeer::Pulse(self.running.keys().copied().collect()));
        for (&index, outcome) in &self.unheard {
            desk.tell(self.leader, task, ToPeer::Report(index, outcome.clone()));
        }
    }
}

pub struct Member {
    free: u32,
    memberships: BTreeMap<TaskId, Membership>,
    /// The task, subtask and slots of each process. One that was stopped keeps its slots until it ends.
    runs: BTreeMap<RunId, (TaskId, u32, u32)>,
    started: u64,
}

impl Member {
    pub fn new(slots: u32) -> Self {
        Self { free: slots, memberships: BTreeMap::new(), runs: BTreeMap::new(), started: 0 }
    }

    pub fn free_slots(&self) -> u32 {
        self.free
    }

    pub fn is_engaged(&self) -> bool {
        !self.memberships.is_empty()
    }

    pub fn on_orders(&mut self, leader: Address, task: TaskId, orders: Orders, desk: &mut Desk) {
        let Orders { board, setting, output_limit, subtasks } = orders;
        let membership = self.memberships.entry(task).or_insert_with(|| Membership {
            board,
            leader,
            silent_beats: 0,
            running: BTreeMap::new(),
            unheard: BTreeMap::new(),
            unstored: Vec::new(),
        });
        if membership.leader != leader {
            membership.turn_to(leader);
        }
        membership.silent_beats = 0;
        for (index, subtask) in subtasks {
            if membership.running.contains_key(&index) || membership.unheard.contains_key(&index) {
                continue;
            }
            let Some(free) = self.free.checked_sub(subtask.slots()) else {
                desk.tell(leader, task, ToPeer::Return(index));
                continue;
            };
            (self.free, self.started) = (free, self.started + 1);
            let id = RunId(self.started);
            membership.running.insert(index, id);
            self.runs.insert(id, (task, index, subtask.slots()));
            let run = Run { task, index, subtask, setting: setting.clone(), output_limit };
            desk.actions.push(Action::Start(id, run.into()));
        }
    }

    /// Returns the run's task, and the slots that it frees.
    pub fn on_ended(
        &mut self,
        id: RunId,
        outcome: Box<Outcome>,
        desk: &mut Desk,
    ) -> Option<(TaskId, u32)> {
        let (task, index, slots) = self.runs.remove(&id)?;
        self.free += slots;
        if let Some(membership) = self.memberships.get_mut(&task)
            && membership.running.get(&index) == Some(&id)
        {
            membership.running.remove(&index);
            membership.unheard.insert(index, outcome.clone());
            desk.tell(membership.leader, task, ToPeer::Report(index, outcome));
        }
        Some((task, slots))
    }

    pub fn on_heard(&mut self, task: TaskId, recorded: u32) {
        if let Some(membership) = self.memberships.get_mut(&task) {
            membership.silent_beats = 0;
            membership.unstored.retain(|&(safe_at, ..)| safe_at > recorded);
        }
    }

    pub fn on_taken(&mut self, task: TaskId, index: u32, safe_at: u32) {
        if let Some(membership) = self.memberships.get_mut(&task) {
            let outcome = membership.unheard.remove(&index);
            membership.unstored.extend(outcome.map(|outcome| (safe_at, index, outcome)));
        }
    }

    pub fn find_leader(&self, task: TaskId, desk: &mut Desk) {
        if let Some(membership) = self.memberships.get(&task) {
            desk.tell_board(membership.board, ToBoard::Claim(task));
        }
    }

    /// Turns to a task's new leader, which takes over whatever runs here.
    pub fn follow(&mut self, task: TaskId, leader: Address, desk: &mut Desk) {
        if let Some(membership) = self.memberships.get_mut(&task) {
            membership.turn_to(leader);
            membership.speak(task, desk);
        }
    }

    pub fn stop(&mut self, task: TaskId, index: u32, desk: &mut Desk) {
        let run = self.memberships.get_mut(&task).and_then(|it| it.running.remove(&index));
        desk.actions.extend(run.map(Action::Stop));
    }

    pub fn leave(&mut self, task: TaskId, desk: &mut Desk) {
        let runs =
            self.memberships.remove(&task).into_iter().flat_map(|it| it.running.into_values());
        desk.actions.extend(runs.map(Action::Stop));
    }

    pub fn beat(&mut self, desk: &mut Desk) {
        self.memberships.retain(|_, it| !it.is_over());
        for (&task, membership) in &mut self.memberships {
            membership.silent_beats += 1;
            if membership.silent_beats > SUSPICIOUS_SILENCE {
                desk.tell_board(membership.board, ToBoard::Claim(task));
            }
            membership.speak(task, desk);
        }
    }
}
