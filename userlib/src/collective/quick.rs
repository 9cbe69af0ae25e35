//! The short way for a blocking operation in an idle group: it stays on the caller's stack, and
//! joins the queue only if it takes more than a moment or a round.

use super::circle::{Route, WOKEN_BY_EACH};
use super::on_board::Scheme;
use super::{Groups, Task, TaskId, Work};
use crate::Result;
use crate::protocol::Engine;
use unisono_drivers::{Flush, Transport};
use unisono_uapi::group::Verb;

/// Passes a moment, or returns false if the wait has been long enough. It can ask whether the wait
/// is for a member on this CPU.
pub trait Linger: FnMut(&dyn Fn() -> bool) -> bool {}

impl<F: FnMut(&dyn Fn() -> bool) -> bool> Linger for F {}

impl<T: Transport> Engine<T> {
    /// Starts an operation, and lingers for it: with `may_run_ahead`, only for what this member
    /// takes. Returns `None` if it is done, and else moves it into the queue.
    ///
    /// # Safety
    /// As for [`start_task`](Self::start_task).
    #[inline(always)]
    pub unsafe fn run_quickly(
        &mut self,
        task: &mut Task,
        may_run_ahead: bool,
        mut linger: impl Linger,
    ) -> Option<TaskId> {
        let (core, groups) = (&mut self.core, self.groups.as_deref_mut());
        let Groups { circles, common, .. } = groups.expect("groups do not call for themselves");
        let circle = &mut circles[task.circle];
        circle.admit(task);
        let is_idle = !core.has_backlog()
            && circle.queue.is_empty()
            && task.error.is_none()
            && circle.make_room(core, &mut linger)
            && circle.end.is_none()
            && circle.late_error.is_none();
        let board = match &circle.route {
            Route::Board(board) if is_idle => board,
            Route::Notes if is_idle && may_run_ahead => {
                if !circle.give_ahead(task, &mut common.scratch, core) {
                    return Some(self.queue_task(task, None));
                }
                self.advance_groups(Flush::UnlessBurst);
                return None;
            }
            _ => return Some(self.queue_task(task, None)),
        };
        let (round, mut seen) = (circle.sent, 0);
        task.post(board, round);
        (circle.sent, task.sent) = (round + 1, 1);
        self.transport.flush(Flush::All);
        task.copy_own(board.area_bytes());
        if may_run_ahead && task.read_ahead((board, round), &mut common.scratch, &mut linger) {
            circle.go_ahead(task, core);
            if core.has_group_work {
                self.advance_groups(Flush::All);
            }
            return None;
        }
        while !board.is_complete(round, &mut seen) {
            let first = seen;
            if !linger(&move || board.awaits_this_cpu(round, first..usize::MAX)) {
                return Some(self.queue_task(task, None));
            }
        }
        while circle.unheard > 0 && circle.hear_out(core) {}
        let is_in_step = circle.taken == round && circle.late_error.is_none();
        let (Route::Board(board), true) = (&circle.route, is_in_step) else {
            return Some(self.queue_task(task, None));
        };
        circle.wake(board, WOKEN_BY_EACH, core);
        let read =
            task.read(board, round, &mut common.scratch).map(|()| task.scheme == Scheme::Hosts);
        if task.rounds > 1 || !matches!(read, Ok(false)) || core.has_group_work {
            return Some(self.queue_task(task, Some(read)));
        }
        (circle.taken, circle.paths.board) = (round + 1, circle.paths.board + 1);
        task.copy_own(usize::MAX);
        None
    }

    /// `read` is what came of the opening, if the operation has read it.
    #[inline(never)]
    fn queue_task(&mut self, task: &mut Task, read: Option<Result<bool>>) -> TaskId {
        let key = task.circle;
        let id =
            self.groups().adopt(std::mem::replace(task, Task::new(Work::bare(Verb::Invalid), key)));
        if let Some((read, groups)) = read.zip(self.groups.as_deref_mut()) {
            groups.circles[key].conclude_round(read, &mut groups.common, &mut self.core);
        }
        self.advance_groups(Flush::All);
        id
    }
}
