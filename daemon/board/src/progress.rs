//! A task's graph as its subtasks end: which become ready, and which will never run.

use crate::task::{Flaw, Part, Task, show_time};
use std::time::Duration;

pub struct Progress {
    nodes: Vec<Node>,
    unsettled: usize,
}

#[derive(Clone, Default)]
struct Node {
    successors: Vec<u32>,
    /// Its dependencies that have yet to succeed.
    awaited: u32,
    /// The longest chain of work that starts with it.
    chain: Duration,
    /// It has ended, or depends on one that failed.
    is_settled: bool,
}

/// Subtasks in their order, with the middle of a long row left out.
fn show_path(task: &Task, path: &[u32]) -> String {
    let mut names: Vec<_> = path.iter().map(|&it| &*task.subtasks[it as usize].name).collect();
    if names.len() > 9 {
        names.splice(4..names.len() - 4, ["..."]);
    }
    names.join(" -> ")
}

impl Progress {
    /// The graph of a task that has not begun, if it is one. No limit is checked here: a stored
    /// task was accepted under the limits of its day.
    pub fn new(task: &Task) -> Result<Self, Flaw> {
        let mut nodes = vec![Node::default(); task.subtasks.len()];
        for (index, subtask) in (0..).zip(&task.subtasks) {
            nodes[index as usize].awaited = subtask.after.len() as u32;
            for &before in &subtask.after {
                let unknown = || Part::Subtask(index).flaw("a dependency is not in the task");
                nodes.get_mut(before as usize).ok_or_else(unknown)?.successors.push(index);
            }
        }
        let mut progress = Self { unsettled: nodes.len(), nodes };
        progress.measure_chains(task)?;
        Ok(progress)
    }

    /// Walks back from the last subtasks. What the walk never reaches leads into a cycle.
    fn measure_chains(&mut self, task: &Task) -> Result<(), Flaw> {
        let mut unmeasured: Vec<_> = self.nodes.iter().map(|it| it.successors.len()).collect();
        let mut next: Vec<_> = (0..self.nodes.len()).filter(|&it| unmeasured[it] == 0).collect();
        while let Some(index) = next.pop() {
            let chain = &mut self.nodes[index].chain;
            *chain = chain.saturating_add(task.subtasks[index].work);
            for before in task.subtasks[index].after.iter().map(|&it| it as usize) {
                self.nodes[before].chain = self.nodes[before].chain.max(self.nodes[index].chain);
                unmeasured[before] -= 1;
                next.extend((unmeasured[before] == 0).then_some(before));
            }
        }
        let is_stuck = |index: &u32| unmeasured[*index as usize] > 0;
        let (mut path, mut place) = (Vec::new(), vec![None; self.nodes.len()]);
        let mut step = (0..self.nodes.len() as u32).find(is_stuck);
        while let Some(index) = step {
            path.push(index);
            if let Some(start) = place[index as usize].replace(path.len() - 1) {
                let cycle = show_path(task, &path[start..]);
                return Err(Part::Subtask(index).flaw(format!("a cycle of dependencies: {cycle}")));
            }
            step = self.nodes[index as usize].successors.iter().copied().find(is_stuck);
        }
        Ok(())
    }

    pub fn check_deadline(&self, task: &Task) -> Result<(), Flaw> {
        let needed = self.critical_path();
        let Some(deadline) = task.deadline.filter(|&deadline| deadline < needed) else {
            return Ok(());
        };
        let longest = |among: &[u32]| among.iter().copied().max_by_key(|&it| self.chain(it));
        let next = |&index: &u32| longest(&self.nodes[index as usize].successors);
        let path: Vec<_> = std::iter::successors(longest(&self.ready()), next).collect();
        Err(Part::Deadline.flaw(format!(
            "the deadline of {} is hopeless: {} takes {} with any number of workers",
            show_time(deadline),
            show_path(task, &path),
            show_time(needed)
        )))
    }

    pub fn critical_path(&self) -> Duration {
        self.nodes.iter().map(|node| node.chain).max().unwrap_or_default()
    }

    /// The longest chain of work that starts with a subtask.
    pub fn chain(&self, index: u32) -> Duration {
        self.nodes[index as usize].chain
    }

    /// Whether there is such a subtask, and it lacks nothing but its own outcome.
    pub fn is_ready(&self, index: u32) -> bool {
        self.nodes.get(index as usize).is_some_and(|node| node.awaited == 0 && !node.is_settled)
    }

    pub fn ready(&self) -> Vec<u32> {
        (0..self.nodes.len() as u32).filter(|&index| self.is_ready(index)).collect()
    }

    /// Whether it has ended, will never run, or does not exist.
    pub fn is_settled(&self, index: u32) -> bool {
        self.nodes.get(index as usize).is_none_or(|node| node.is_settled)
    }

    pub fn is_over(&self) -> bool {
        self.unsettled == 0
    }

    /// Ends a subtask. Returns those that its success makes ready, or that its failure rules out.
    pub fn settle(&mut self, index: u32, has_succeeded: bool) -> Vec<u32> {
        let mut affected = Vec::new();
        let mut ending = Vec::from([index]);
        while let Some(next) = ending.pop() {
            let Some(node) = self.nodes.get_mut(next as usize).filter(|it| !it.is_settled) else {
                continue;
            };
            node.is_settled = true;
            self.unsettled -= 1;
            affected.extend((next != index).then_some(next));
            for successor in std::mem::take(&mut node.successors) {
                if has_succeeded {
                    self.nodes[successor as usize].awaited -= 1;
                    affected.extend(self.is_ready(successor).then_some(successor));
                } else {
                    ending.push(successor);
                }
            }
        }
        affected
    }
}
