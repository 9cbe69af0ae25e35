//! An operation in progress.

use super::on_board::Scheme;
use super::on_hosts::Schedule;
use super::work::Work;
use crate::Error;
use crate::protocol::{Region, copy};
use std::ops::Range;
use unisono_uapi::group::{Signature, Verb};

/// The number of rounds of an operation that waits for its opening to tell.
pub const UNKNOWN: u64 = u64::MAX;

/// Where some of another member's stream goes.
#[derive(Clone, Copy, Debug)]
pub struct Intake {
    pub member: u32,
    /// Where in the stream it starts.
    pub offset: usize,
    pub into: Region,
}

impl Intake {
    /// Takes what it wants of `chunk`, which starts at `start` in the stream. Returns where in
    /// the chunk that lay.
    ///
    /// # Safety
    /// `into` must be valid for writes.
    #[inline(always)]
    pub unsafe fn take(&self, start: usize, chunk: &[u8]) -> Range<usize> {
        let from = self.offset.max(start);
        let to = self.offset.saturating_add(self.into.len).min(start + chunk.len());
        if from >= to {
            return 0..0;
        }
        // SAFETY: the caller's promise, and the range lies in `into`.
        unsafe { self.into.put(from - self.offset, &chunk[from - start..to - start]) };
        from - start..to - start
    }
}

pub struct Task {
    pub work: Work<'static>,
    pub circle: usize,
    /// Counts the group's operations.
    pub number: u64,
    /// Its rounds: contributed to, ended, and in all.
    pub sent: u64,
    pub taken: u64,
    pub rounds: u64,
    pub scheme: Scheme,
    pub intakes: Vec<Intake>,
    /// What is left of the copy from this member to itself.
    pub own_copy: (Region, Region),
    /// Its point-to-point part, once the rounds are over.
    pub schedule: Option<Box<Schedule>>,
    pub error: Option<Box<Error>>,
    pub is_done: bool,
    pub is_overdue: bool,
    /// Nobody will collect it. Holds its buffers.
    pub orphaned: Option<Box<dyn Send>>,
}

impl std::fmt::Debug for Task {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Task").field("work", &self.work).finish_non_exhaustive()
    }
}

impl Task {
    #[inline(always)]
    pub fn new(work: Work<'static>, circle: usize) -> Self {
        Self {
            work,
            circle,
            number: 0,
            sent: 0,
            taken: 0,
            rounds: UNKNOWN,
            scheme: Scheme::Streams,
            intakes: Vec::new(),
            own_copy: (Region::NOTHING, Region::NOTHING),
            schedule: None,
            error: None,
            is_done: false,
            is_overdue: false,
            orphaned: None,
        }
    }

    /// What an operation that is done has come to.
    #[inline(always)]
    pub fn result(&mut self) -> crate::Result<()> {
        self.error.take().map_or(Ok(()), |error| Err(*error))
    }

    /// The first error stands. The operation still goes on, as the others depend on it.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.error.get_or_insert_with(|| error.into());
    }

    /// Makes it an operation that only tells the others of its bad arguments.
    #[cold]
    pub fn refuse(&mut self, fault: String) {
        let (own, size, signature) =
            (self.work.own, self.work.size, Signature::bare(Verb::Invalid));
        self.work = Work { own, size, signature, ..Work::bare(Verb::Invalid) };
        self.fail(Error::BadCall(fault));
    }

    /// Notes what this member has for itself, once it is known where that goes.
    #[inline(always)]
    pub fn plan_own_copy(&mut self) {
        let (work, own) = (&self.work, self.work.own);
        if work.verb != Verb::Broadcast && work.sources().contains(&own) {
            let (from, to) = (work.input.at(work.part(own)), work.output.at(work.landing(own)));
            if self.fits(own, from.len, to.len) {
                self.own_copy = (from, to);
            }
        }
    }

    /// Copies up to `most` more bytes of this member's own part. Returns whether there were any.
    #[inline(always)]
    pub fn copy_own(&mut self, most: usize) -> bool {
        let (from, to) = self.own_copy;
        let len = from.len.min(most);
        let has_any = len > 0 && from.start != to.start;
        if has_any {
            // SAFETY: the operation holds both, and they are apart unless they are the same.
            unsafe { copy(to.get_mut(0, len), from.get(0, len)) };
            self.own_copy = (from.at(len..from.len), to.at(len..to.len));
        }
        has_any
    }

    /// Whether it calls the program's code.
    #[inline(always)]
    pub fn calls_back(&self) -> bool {
        self.work.rule.as_ref().is_some_and(|rule| rule.op().is_none())
    }
}
