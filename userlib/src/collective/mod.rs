//! Group operations, as state machines that the engine advances.
//!
//! Every operation opens with a round, in which members compare their arguments and short data
//! travels. Longer data follows in more rounds if there is a board, and else point to point.

mod ahead;
mod algorithms;
mod circle;
mod disagreement;
mod membership;
mod on_board;
mod on_hosts;
mod on_modules;
mod opening;
mod pile;
mod quick;
mod rule;
mod task;
#[cfg(test)]
mod tests;
mod watch;
mod work;

pub use membership::{Layout, Survivors, mix};
pub use pile::Pile;
pub use rule::Rule;
pub use task::Task;
pub use work::Work;

use crate::Result;
use crate::protocol::{Closing, Core, Engine};
use circle::{Circle, Route};
use foldhash::HashMap;
use on_hosts::Schedule;
use slab::Slab;
use std::panic::{AssertUnwindSafe, catch_unwind};
use unisono_drivers::{Flush, Transport};
use unisono_uapi::Rank;
use unisono_uapi::group::Verb;

pub type TaskId = usize;
pub type CircleId = usize;

/// What all of an endpoint's groups share.
#[derive(Debug, Default)]
pub struct Common {
    tasks: Slab<Task>,
    /// The operations that are in their point-to-point part.
    transfers: Vec<TaskId>,
    /// The unfinished operations but for leaving, and those of them that call the program's code.
    open: usize,
    calling_back: usize,
    scratch: Pile,
    spare: Pile,
}

impl Common {
    #[inline(always)]
    fn finish(&mut self, id: TaskId, core: &mut Core) {
        let task = &mut self.tasks[id];
        task.is_done = true;
        core.finished += 1;
        self.open -= usize::from(task.work.verb != Verb::Leave);
        self.calling_back -= usize::from(task.calls_back());
        if task.orphaned.is_some() {
            self.discard(id);
        }
    }

    /// The task's operator may have a destructor of the program's. Its panic must not unwind through
    /// the call that is making progress, whose own operation still holds its caller's buffer.
    #[cold]
    fn discard(&mut self, id: TaskId) {
        let task = AssertUnwindSafe(self.tasks.remove(id));
        // The hook has reported it. The payload's destructor could panic in turn.
        std::mem::forget(catch_unwind(move || drop(task)));
    }

    fn transfer(&mut self, id: TaskId, circle: &Circle) {
        let (task, members) = (&mut self.tasks[id], circle.circuit.members.clone());
        task.schedule =
            Some(Schedule::new(task, circle.id, members, std::mem::take(&mut self.spare)).into());
        self.transfers.push(id);
    }
}

/// An endpoint's groups.
#[derive(Debug, Default)]
pub struct Groups {
    circles: Slab<Circle>,
    by_id: HashMap<u64, CircleId>,
    /// Those that may be able to go on. One that waits for notes is left out until some come.
    polled: Vec<CircleId>,
    common: Common,
    /// For each rank its host, if that is known, and the daemons' modules.
    hosts: Vec<u32>,
    zones: Vec<u32>,
    daemons: Vec<Rank>,
    /// The boards that this rank has made and still uses.
    boards: usize,
}

// SAFETY: the raw pointers in tasks stand for borrows of plain bytes, which any thread may use,
// and operators are `Send`.
unsafe impl Send for Groups {}

impl Groups {
    #[inline(always)]
    fn poll(&mut self, circle: CircleId) {
        if !std::mem::replace(&mut self.circles[circle].is_polled, true) {
            self.polled.push(circle);
        }
    }

    #[inline(always)]
    fn advance<T: Transport>(&mut self, engine: &mut Engine<T>) -> bool {
        let core = &mut engine.core;
        while let Some(group) = core.switchboard.news.pop() {
            self.by_id.get(&group).copied().into_iter().for_each(|circle| self.poll(circle));
        }
        if core.closing == Closing::Wholly {
            return false;
        }
        let (mut has_moved, mut index) = (false, 0);
        while let Some(&key) = self.polled.get(index) {
            let circle = &mut self.circles[key];
            if matches!(circle.route, Route::Undecided) {
                circle.decide_route(core);
            }
            let has_advanced = circle.advance(&mut self.common, core);
            has_moved |= has_advanced;
            let is_on_board = matches!(circle.route, Route::Board(_));
            if !circle.queue.is_empty()
                && (is_on_board || has_advanced || self.common.calling_back > 0)
            {
                index += 1;
                continue;
            }
            circle.is_polled = false;
            self.polled.swap_remove(index);
            if circle.is_leaving && circle.queue.is_empty() {
                self.conclude_leaving(key, core);
            }
        }
        if !self.common.transfers.is_empty() {
            has_moved |= self.advance_transfers(engine);
        }
        has_moved
    }

    #[inline(never)]
    fn advance_transfers<T: Transport>(&mut self, engine: &mut Engine<T>) -> bool {
        let (common, mut has_moved, mut index) = (&mut self.common, false, 0);
        while let Some(&id) = common.transfers.get(index) {
            let task = &mut common.tasks[id];
            let is_free = !(engine.core.is_owner_away && task.calls_back());
            index += 1;
            let Some(mut schedule) = task.schedule.take_if(|_| is_free) else { continue };
            has_moved |= schedule.advance(task, engine);
            if !schedule.is_done() {
                task.schedule = Some(schedule);
                continue;
            }
            if (common.spare.capacity()..=Pile::MOST_KEPT).contains(&schedule.spare.capacity()) {
                common.spare = std::mem::take(&mut schedule.spare);
            }
            if let Some(circle) = self
                .circles
                .get_mut(task.circle)
                .filter(|it| schedule.has_quit && it.id == schedule.group)
            {
                circle.first_lost = circle.first_lost.min(task.number);
            }
            index -= 1;
            common.transfers.swap_remove(index);
            common.finish(id, &mut engine.core);
        }
        has_moved
    }

    fn enqueue(&mut self, key: CircleId, work: Work<'static>) -> TaskId {
        let mut task = Task::new(work, key);
        self.circles[key].admit(&mut task);
        self.adopt(task)
    }

    /// Takes on an operation that its group has admitted.
    #[inline(always)]
    fn adopt(&mut self, task: Task) -> TaskId {
        let (key, common) = (task.circle, &mut self.common);
        common.open += usize::from(task.work.verb != Verb::Leave);
        common.calling_back += usize::from(task.calls_back());
        self.circles[key].push(common.tasks.vacant_key(), &task);
        let id = common.tasks.insert(task);
        self.poll(key);
        id
    }

    #[inline(always)]
    pub fn is_done(&self, id: TaskId) -> bool {
        self.common.tasks[id].is_done
    }

    /// The result of an operation that is done, which ends it.
    #[inline(always)]
    pub fn collect(&mut self, id: TaskId) -> Result<()> {
        let result = self.common.tasks[id].result();
        drop(self.common.tasks.remove(id));
        result
    }

    /// Lets an operation run on uncollected, keeping `buffers` until it is done.
    pub fn orphan(&mut self, id: TaskId, buffers: Box<dyn Send>) {
        match self.is_done(id) {
            true => drop(self.collect(id)),
            false => self.common.tasks[id].orphaned = Some(buffers),
        }
    }

    /// A deadline has passed, so closing must not wait for the operation or any after it.
    pub fn give_up(&mut self, id: TaskId) {
        self.common.tasks[id].is_overdue = true;
    }

    /// Whether closing has no operation to wait for.
    pub fn is_settled(&self) -> bool {
        let is_awaited = |id: &TaskId| {
            let task = &self.common.tasks[*id];
            !task.is_overdue && task.work.verb != Verb::Leave
        };
        let oldest = self.circles.iter().filter_map(|(_, circle)| circle.queue.front());
        let is_ahead = |(_, circle): (_, &Circle)| circle.unheard > 0;
        !self.circles.iter().any(is_ahead)
            && (self.common.open == 0 || !oldest.chain(&self.common.transfers).any(is_awaited))
    }

    /// Whether an unfinished operation calls the program's code.
    pub fn calls_back(&self) -> bool {
        self.common.calling_back > 0
    }

    /// Whether an operation needs nothing but a board.
    #[inline(always)]
    pub fn needs_only_board(&self, id: TaskId) -> bool {
        let task = &self.common.tasks[id];
        task.schedule.is_none()
            && self.circles.get(task.circle).is_some_and(|it| matches!(it.route, Route::Board(_)))
    }
}

impl<T: Transport> Engine<T> {
    /// The groups. They are out of reach only while they are being advanced.
    #[inline(always)]
    pub fn groups(&mut self) -> &mut Groups {
        self.groups.as_mut().expect("groups do not call for themselves")
    }

    /// Starts an operation of a group.
    ///
    /// # Safety
    /// All that `work` refers to must stay valid, and its output unused, until it is done.
    #[inline(always)]
    pub unsafe fn start_task(&mut self, circle: CircleId, work: Work<'_>) -> TaskId {
        // SAFETY: the caller's promise.
        let id = self.groups().enqueue(circle, unsafe { work.unbound() });
        self.advance_groups(Flush::All);
        id
    }

    /// Advances every group that can go on, and sends their notes. Returns whether anything moved.
    #[inline(never)]
    pub fn advance_groups(&mut self, how: Flush) -> bool {
        let Some(mut groups) = self.groups.take() else { return false };
        // What a module in here has for others goes first, and then what the operations add.
        let mut has_moved = self.core.switchboard.has_mail() && self.emit_notes(how);
        has_moved |= groups.advance(self);
        has_moved |= self.core.switchboard.has_mail() && self.emit_notes(how);
        let switchboard = &self.core.switchboard;
        self.core.has_group_work = groups.common.open > 0
            || switchboard.has_mail()
            || !switchboard.news.is_empty()
            || !groups.polled.is_empty();
        self.groups = Some(groups);
        has_moved
    }
}
