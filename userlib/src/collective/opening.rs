//! An operation's first round, in which members compare their arguments and short data travels.

use super::disagreement;
use super::task::{Intake, Task};
use super::work::is_varying;
use crate::Error;
use crate::protocol::Region;
use std::ops::Range;
use unisono_drivers::module::bundle::Run;

impl Task {
    /// The length that all members must declare, unless each has its own.
    #[inline(always)]
    pub fn agreed_length(&self) -> Option<u64> {
        (!is_varying(self.work.verb)).then_some(self.work.declared as u64)
    }

    /// Takes in what a run has sent for an operation that moves data, and lists the rest in
    /// `intakes`. Returns the length of its longest stream.
    #[inline(always)]
    pub fn take_run(&mut self, run: &Run<'_>) -> usize {
        let (Range { start, end }, declared) = (run.members.clone(), run.declared as usize);
        let sources = self.work.sources();
        for member in start.max(sources.start)..end.min(sources.end) {
            if member != self.work.own {
                self.take_opening(member, declared, run.payload(member));
            }
        }
        // Only a root differs from the rest of its run.
        let len = |member| self.work.stream_len(member, declared);
        len(start).max(len(end - 1)).max(len(self.work.root.max(start).min(end - 1)))
    }

    #[inline(always)]
    fn take_opening(&mut self, member: u32, declared: usize, opening: &[u8]) {
        let landing = self.work.landing(member);
        let place = self.work.locate(member, declared, opening).unwrap_or(0..landing.len());
        let fits = self.fits(member, place.len(), landing.len());
        let into = self.work.output.at(if fits { landing } else { 0..0 });
        let intake = Intake { member, offset: place.start, into };
        // SAFETY: the operation holds the output.
        unsafe { intake.take(0, opening) };
        if opening.len() < self.work.stream_len(member, declared) {
            self.intakes.push(intake);
        }
    }

    #[inline(always)]
    pub fn fits(&mut self, sender: u32, sent: usize, expected: usize) -> bool {
        if sent != expected {
            self.fail(disagreement::on_length(
                self.number,
                (sender, sent),
                (self.work.own, expected),
            ));
        }
        sent == expected
    }

    /// Makes room for all members' data, back to back.
    pub fn lay_out<'a>(&mut self, runs: impl Iterator<Item = Run<'a>>) {
        // SAFETY: the operation holds the pile.
        let pile = unsafe { &mut *self.work.pile };
        let (mut total, unit) = (0usize, self.work.input.unit);
        pile.spans.clear();
        for run in runs {
            for _ in run.members {
                let start = total;
                total = total.saturating_add(run.declared as usize / unit * unit);
                pile.spans.push(start..total);
            }
        }
        let room = pile.try_room(total);
        self.work.output = Region { start: room.unwrap_or(pile.room(0)), len: total, unit };
        if room.is_none() {
            pile.spans.fill(0..0);
            self.fail(Error::Io(std::io::ErrorKind::OutOfMemory.into()));
        }
        self.plan_own_copy();
    }
}
