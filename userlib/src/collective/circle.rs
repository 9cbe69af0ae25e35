//! One group, as this member runs it: its operations take their rounds in the order started.

use super::ahead::Claim;
use super::on_board::Scheme;
use super::on_hosts::label_of;
use super::task::Task;
use super::{Common, TaskId};
use crate::protocol::Core;
use crate::rounds::Circuit;
use crate::{Error, Result};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use unisono_drivers::module::{Board, Outlet, bundle};
use unisono_uapi::Rank;
use unisono_uapi::group::{Head, SLOTS, Topic, Verb};
use unisono_uapi::status::Paths;

/// The sleepers that a member wakes when it sees a round end.
pub const WOKEN_BY_EACH: usize = 2;
/// A member that waits copies so much of its own part between looks at the board.
const IDLE_COPY_BYTES: usize = 8 << 10;

#[derive(Debug)]
pub enum Route {
    /// The first member has yet to say whether there is a board.
    Undecided,
    Board(Board),
    Notes,
    /// This member is done with the group.
    Closed,
}

/// Why a group has no more rounds.
#[derive(Clone, Copy, Debug)]
pub enum End {
    /// This rank of the job is gone.
    Lost(Rank),
    /// This member has dropped the group, or gone to shrink it.
    Left(Rank),
}

#[derive(Debug)]
pub struct Circle {
    pub id: u64,
    pub own: u32,
    pub circuit: Arc<Circuit>,
    pub route: Route,
    /// The operations that have rounds left, and how many of them have contributed to all.
    pub queue: VecDeque<TaskId>,
    contributed: usize,
    /// The rounds contributed to, and ended.
    pub sent: u64,
    pub taken: u64,
    /// How many of the oldest open rounds this member has run ahead of, and by slot what it said.
    pub unheard: u64,
    pub claims: [Claim; SLOTS as usize],
    /// A disagreement in one of those, for the next operation to report.
    pub late_error: Option<Box<Error>>,
    /// How many members are known to have written the board's next round.
    pub seen: usize,
    has_copied: bool,
    pub end: Option<End>,
    /// The operations started, and the first that a loss has failed.
    pub started: u64,
    pub first_lost: u64,
    pub paths: Paths,
    /// How many groups have been made from this one in each way.
    pub offspring: HashMap<u64, u64>,
    pub is_polled: bool,
    pub is_leaving: bool,
    pub has_shrunk: bool,
    pub is_dropped: bool,
}

impl Circle {
    pub fn new(id: u64, own: u32, circuit: Arc<Circuit>, route: Route) -> Self {
        Self {
            id,
            own,
            circuit,
            route,
            queue: VecDeque::new(),
            contributed: 0,
            sent: 0,
            taken: 0,
            unheard: 0,
            claims: [Claim::NONE; _],
            late_error: None,
            seen: 0,
            has_copied: false,
            end: None,
            started: 0,
            first_lost: u64::MAX,
            paths: Paths::default(),
            offspring: HashMap::default(),
            is_polled: false,
            is_leaving: false,
            has_shrunk: false,
            is_dropped: false,
        }
    }

    /// Numbers an operation, and checks its arguments. One with bad arguments still takes its
    /// round, and so tells the others.
    #[inline(always)]
    pub fn admit(&mut self, task: &mut Task) {
        (task.number, self.started) = (self.started, self.started + 1);
        if let Err(fault) = task.work.resolve(self.own, self.circuit.size()) {
            task.refuse(fault);
        } else if task.work.pile.is_null() {
            task.plan_own_copy();
        }
    }

    /// Queues an operation that has been admitted.
    #[inline(always)]
    pub fn push(&mut self, id: TaskId, task: &Task) {
        self.queue.push_back(id);
        self.contributed += usize::from(task.sent == task.rounds);
    }

    /// Contributes to the rounds that it can, and takes those that have ended.
    #[inline]
    pub fn advance(&mut self, common: &mut Common, core: &mut Core) -> bool {
        let before = (self.sent, self.taken, self.queue.len());
        self.contribute(common, core);
        while self.taken < self.sent && self.end.is_none() && self.take(common, core) {
            if self.sent >= before.0 + SLOTS {
                // A long operation must not keep the caller from its deadline.
                break;
            }
            self.contribute(common, core);
        }
        if self.end.is_some() {
            self.abandon(common, core);
        }
        std::mem::take(&mut self.has_copied) || before != (self.sent, self.taken, self.queue.len())
    }

    #[inline(always)]
    fn contribute(&mut self, common: &mut Common, core: &mut Core) {
        while self.sent - self.taken < SLOTS
            && self.end.is_none()
            && let Some(&id) = self.queue.get(self.contributed)
        {
            let task = &mut common.tasks[id];
            match &self.route {
                Route::Board(board) if task.may_post() => task.post(board, self.sent),
                Route::Notes => {
                    let scratch = &mut common.scratch;
                    core.switchboard.contribute(self.id, |bundle| task.contribute(bundle, scratch));
                }
                _ => return,
            }
            (self.sent, task.sent) = (self.sent + 1, task.sent + 1);
            self.contributed += usize::from(task.sent == task.rounds);
        }
    }

    /// Takes the oldest open round, if it has ended.
    #[inline(always)]
    fn take(&mut self, common: &mut Common, core: &mut Core) -> bool {
        if self.unheard > 0 {
            return self.hear_out(core);
        }
        let (task, round) = (&mut common.tasks[self.queue[0]], self.taken);
        let is_held_back = core.is_owner_away && task.calls_back();
        let has_more = match &self.route {
            Route::Board(board) if board.is_complete(round, &mut self.seen) => {
                self.seen = 0;
                self.wake(board, WOKEN_BY_EACH, core);
                if is_held_back {
                    return false;
                }
                task.read(board, round, &mut common.scratch).map(|()| task.scheme == Scheme::Hosts)
            }
            Route::Board(board) => {
                // A leaver's cell tells the others, and it needs nothing from them.
                if task.work.verb == Verb::Leave {
                    self.end = Some(End::Left(Rank(self.own)));
                } else {
                    self.end = self.loss_on(board, core).map(End::Lost);
                }
                self.has_copied |= task.copy_own(IDLE_COPY_BYTES);
                return false;
            }
            _ if is_held_back => return false,
            _ => match core.switchboard.result(self.id, round) {
                Some(Ok(result)) => task.conclude(result, &mut common.scratch),
                failure => {
                    self.end = failure.and_then(Result::err).map(End::Lost);
                    return false;
                }
            },
        };
        self.conclude_round(has_more, common, core);
        true
    }

    /// The first operation has read its round, and knows whether it `has_more` for the hosts to do.
    #[inline(always)]
    pub fn conclude_round(&mut self, has_more: Result<bool>, common: &mut Common, core: &mut Core) {
        let (task, round) = (&mut common.tasks[self.queue[0]], self.taken);
        (self.taken, task.taken) = (round + 1, task.taken + 1);
        match has_more {
            Ok(_) if task.taken < task.rounds => {}
            Ok(has_more) => self.retire(has_more, common, core),
            Err(error) => {
                task.fail(error);
                self.end = self.leaver(round, core).map(End::Left);
                self.end.inspect(|_| self.first_lost = self.first_lost.min(task.number));
                self.retire(false, common, core);
            }
        }
    }

    /// The first operation's rounds are over.
    #[inline(always)]
    fn retire(&mut self, has_more: bool, common: &mut Common, core: &mut Core) {
        let Some(id) = self.queue.pop_front() else { return };
        self.contributed = self.contributed.saturating_sub(1);
        if has_more {
            self.paths.hosts += 1;
            return common.transfer(id, self);
        }
        self.count_path(core);
        let task = &mut common.tasks[id];
        task.copy_own(usize::MAX);
        if task.error.is_none() {
            task.error = self.late_error.take();
        }
        common.finish(id, core);
    }

    /// Counts an operation that needed only its rounds.
    #[inline(always)]
    pub fn count_path(&mut self, core: &Core) {
        *match self.route {
            Route::Board(_) => &mut self.paths.board,
            _ => match core.switchboard.epoch(self.id) {
                epoch if self.circuit.daemon(epoch).is_some() => &mut self.paths.daemon,
                epoch if self.circuit.has_modules(epoch) => &mut self.paths.module,
                _ => &mut self.paths.exchange,
            },
        } += 1;
    }

    #[inline(always)]
    pub fn wake(&self, board: &Board, most: usize, core: &mut Core) {
        // One that is gone would not pass it on.
        let most = if core.switchboard.has_losses() { usize::MAX } else { most };
        board.wake(self.taken, most, |member| {
            let nudge = Head::new(Topic::Nudge, self.id, 0, 0);
            core.switchboard.mail.emit(self.circuit.members[member], nudge, &[]);
            core.has_group_work = true;
        });
    }

    /// The ranks that the board's open round waits for.
    pub fn missing(&self, board: &Board) -> impl Iterator<Item = Rank> {
        let members = self.circuit.members.iter().enumerate();
        members.filter(|&(member, _)| !board.has_posted(self.taken, member)).map(|(_, &rank)| rank)
    }

    /// The rank whose loss keeps the board's open round from ending.
    #[inline(always)]
    pub fn loss_on(&self, board: &Board, core: &Core) -> Option<Rank> {
        let is_suspect = core.switchboard.has_losses() || board.culprit(self.taken).is_some();
        if is_suspect { self.find_loss(board, core) } else { None }
    }

    #[cold]
    fn find_loss(&self, board: &Board, core: &Core) -> Option<Rank> {
        // A member that has given up may not have written this round, though it is there.
        let culprit = board.culprit(self.taken).filter(|rank| self.circuit.members.contains(rank));
        let culprit = culprit
            .or_else(|| self.missing(board).find(|&it| core.switchboard.is_gone(self.id, it)))?;
        board.blame(self.taken, culprit);
        Some(culprit)
    }

    /// A member that has left in `round`, which has just been taken.
    #[cold]
    pub fn leaver(&self, round: u64, core: &Core) -> Option<Rank> {
        let member = match &self.route {
            Route::Board(board) => (0..self.circuit.size())
                .find(|&member| board.entry(round, member as usize).0.verb() == Some(Verb::Leave)),
            _ => bundle::runs(core.switchboard.result(self.id, round)?.ok()?).find_map(|run| {
                (run.signature.verb() == Some(Verb::Leave)).then_some(run.members.start)
            }),
        };
        member.map(Rank)
    }

    /// Fails every operation that has rounds left.
    #[cold]
    pub fn abandon(&mut self, common: &mut Common, core: &mut Core) {
        (self.contributed, self.unheard, self.taken) = (0, 0, self.sent);
        while let Some(id) = self.queue.pop_front() {
            let task: &mut Task = &mut common.tasks[id];
            self.first_lost = self.first_lost.min(task.number);
            if task.sent > 0 && task.work.may_go_to_hosts() {
                let members = self.circuit.members.iter().copied();
                core.quit(self.id, task.number, label_of(self.id, task.number), members);
            }
            match self.end {
                _ if task.work.verb == Verb::Leave => {}
                Some(End::Lost(rank)) => task.fail(core.lost_member(rank)),
                Some(End::Left(member)) => task.fail(Error::MemberLeft(member)),
                None => {}
            }
            common.finish(id, core);
        }
    }
}
