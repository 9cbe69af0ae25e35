//! Running ahead: a member that has all it needs of a round goes on, and hears the rest out later.
//!
//! It compares its arguments with those whose data it takes, so it never gets a wrong result. Its
//! rounds stay open, and bound how far ahead it gets.

use super::circle::{Circle, End, Route, WOKEN_BY_EACH};
use super::on_board::{Scheme, check_round};
use super::pile::Pile;
use super::quick::Linger;
use super::work::Work;
use super::{Task, disagreement};
use crate::protocol::Core;
use crate::rounds::slot;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use unisono_drivers::module::{Board, bundle};
use unisono_uapi::group::{SLOTS, Signature, Verb};

/// What this member has said in a round that it has not heard out.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    operation: u64,
    signature: Signature,
    declared: Option<u64>,
}

impl Claim {
    pub const NONE: Self = Self { operation: 0, signature: Signature(0), declared: None };
}

impl Work<'_> {
    /// The members that this one takes data from, unless they are all the others.
    #[inline(always)]
    fn few_sources(&self) -> Option<Range<u32>> {
        use Verb::*;
        let sources = match self.verb {
            Broadcast | Scatter | ScatterVarying if self.own == self.root => 0..0,
            Broadcast | Scatter | ScatterVarying => self.root..self.root + 1,
            Gather | GatherVarying | Reduce if self.own != self.root => 0..0,
            Scan | ExclusiveScan => 0..self.own,
            _ => return None,
        };
        (sources.len() + 1 < self.size as usize).then_some(sources)
    }

    /// The longest stream that this member gives or takes, by its own arguments.
    #[inline(always)]
    fn longest_stream(&self) -> usize {
        self.stream_len(self.root, self.declared).max(self.stream_len(self.own, self.declared))
    }
}

impl Task {
    /// Whether the opening is all there is, as far as the members heard so far tell.
    #[inline(always)]
    fn has_one_round(&self, board: &Board, round: u64) -> bool {
        let work = &self.work;
        match (self.scheme, work.verb) {
            (Scheme::Whole(chunk), _) => work.declared <= chunk,
            (Scheme::Streams, Verb::GatherVarying) => false,
            (Scheme::Streams, Verb::ScatterVarying) => {
                board.entry(round, work.root as usize).1 <= board.area_bytes() as u64
            }
            (Scheme::Streams, _) => work.longest_stream() <= board.area_bytes(),
            _ => false,
        }
    }

    /// Waits for its sources alone, and takes their data. Returns false if it needs the whole round.
    #[inline(always)]
    pub(super) fn read_ahead(
        &mut self,
        (board, round): (&Board, u64),
        scratch: &mut Pile,
        linger: &mut impl Linger,
    ) -> bool {
        let Some(sources) = self.work.few_sources() else { return false };
        let heard = sources.start as usize..sources.end as usize;
        for source in heard.clone() {
            while !board.has_posted(round, source) {
                if !linger(&|| board.awaits_this_cpu(round, source..heard.end)) {
                    return false;
                }
            }
        }
        let is_enough = board.all_say(round, heard, self.work.signature, self.agreed_length())
            && self.has_one_round(board, round);
        if is_enough {
            self.take_in(board, round, sources, scratch);
        }
        is_enough
    }
}

impl Circle {
    /// Contributes by a note and goes on, if this member takes nothing and nobody else's round passes
    /// through it. Returns whether it did.
    #[inline(never)]
    pub(super) fn give_ahead(
        &mut self,
        task: &mut Task,
        scratch: &mut Pile,
        core: &mut Core,
    ) -> bool {
        let work = &task.work;
        if !(work.few_sources().is_some_and(|sources| sources.is_empty())
            && work.is_carried(work.longest_stream())
            && core.switchboard.is_leaf(self.id))
        {
            return false;
        }
        if let Some(rule) = &work.rule {
            let ((wanted, members), own) = (work.wanted(), work.input.start.cast_const());
            // SAFETY: the operation holds its input, and an output as long as what it wants.
            unsafe { rule.fold(members, |_| own, work.output.start, wanted.len(), scratch) };
        }
        core.switchboard.contribute(self.id, |bundle| task.contribute(bundle, scratch));
        self.sent += 1;
        self.go_ahead(task, core);
        true
    }

    /// Ends an operation whose round is still open.
    #[inline(always)]
    pub(super) fn go_ahead(&mut self, task: &mut Task, core: &mut Core) {
        task.copy_own(usize::MAX);
        let (signature, declared) = (task.work.signature, task.agreed_length());
        self.claims[slot(self.sent - 1)] = Claim { operation: task.number, signature, declared };
        self.unheard += 1;
        self.count_path(core);
        if matches!(&self.route, Route::Board(board) if board.has_sleepers()) {
            // Pairs with itself: of two that post last, one sees the round end, and wakes them.
            fence(SeqCst);
            while self.hear_out(core) {}
        }
    }

    /// Waits on a board until another round may open. Returns whether one may.
    #[inline(always)]
    pub(super) fn make_room(&mut self, core: &mut Core, linger: &mut impl Linger) -> bool {
        while self.unheard == SLOTS && !self.hear_out(core) {
            let (Route::Board(board), None) = (&self.route, self.end) else { return false };
            if !linger(&|| board.awaits_this_cpu(self.taken, self.seen..usize::MAX)) {
                return false;
            }
        }
        true
    }

    /// Takes the oldest round that this member has run ahead of, if there is one and it has ended.
    #[inline(never)]
    pub(super) fn hear_out(&mut self, core: &mut Core) -> bool {
        if self.unheard == 0 {
            return false;
        }
        let Claim { operation, signature, declared } = self.claims[slot(self.taken)];
        let (round, size) = (self.taken, self.circuit.size());
        let verdict = match &self.route {
            Route::Board(board) if board.is_complete(round, &mut self.seen) => {
                self.seen = 0;
                self.wake(board, WOKEN_BY_EACH, core);
                check_round(operation, (board, round, size), signature, declared)
            }
            Route::Board(board) => {
                self.end = self.end.or_else(|| self.loss_on(board, core).map(End::Lost));
                return false;
            }
            _ => match core.switchboard.result(self.id, round) {
                Some(Ok(result)) => {
                    disagreement::check(operation, bundle::runs(result), signature, declared)
                }
                failure => {
                    self.end = self.end.or(failure.and_then(Result::err).map(End::Lost));
                    return false;
                }
            },
        };
        if let Err(error) = verdict {
            self.end = self.leaver(round, core).map(End::Left);
            self.late_error.get_or_insert_with(|| error.into());
        }
        (self.unheard, self.taken) = (self.unheard - 1, round + 1);
        true
    }
}
