//! An operation's first round, in which members compare their arguments and short data travels.

use super::disagreement;
use super::task::{Intake, Task};
use super::work::is_varying;
use crate::protocol::Region;
use crate::{Error, Result};
use std::ops::Range;
use unisono_drivers::module::bundle::Run;

impl Task {
    /// Fails if any of `runs` has other arguments than this member.
    #[inline(always)]
    pub fn agree<'a>(&self, runs: impl Iterator<Item = Run<'a>> + Clone) -> Result<()> {
        let (signature, declared) = (self.work.signature, self.work.declared as u64);
        let may_differ = is_varying(self.work.verb);
        let agrees =
            |run: Run<'_>| run.signature == signature && (may_differ || run.declared == declared);
        if runs.clone().all(agrees) { Ok(()) } else { Err(disagreement::among(self.number, runs)) }
    }

    /// Takes in what has come for an operation that moves data, and lists the rest in `intakes`.
    /// Returns the length of the longest stream.
    #[inline(always)]
    pub fn open_movement<'a>(&mut self, runs: impl Iterator<Item = Run<'a>> + Clone) -> usize {
        if !self.work.pile.is_null() && self.work.collects() {
            self.lay_out(runs.clone());
        }
        let (sources, mut longest) = (self.work.sources(), 0);
        for run in runs {
            let (Range { start, end }, declared) = (run.members.clone(), run.declared as usize);
            // Only a root differs from the rest of its run.
            for member in [start, end - 1, self.work.root.clamp(start, end - 1)] {
                longest = longest.max(self.work.stream_len(member, declared));
            }
            for member in start.max(sources.start)..end.min(sources.end) {
                if member != self.work.own {
                    self.take_opening(member, declared, run.payload(member));
                }
            }
        }
        if sources.contains(&self.work.own) {
            let (part, landing) = (self.work.part(self.work.own), self.work.landing(self.work.own));
            if self.fits(self.work.own, part.len(), landing.len()) {
                self.own_copy = (self.work.input.at(part), self.work.output.at(landing));
            }
        }
        longest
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
    fn lay_out<'a>(&mut self, runs: impl Iterator<Item = Run<'a>>) {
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
    }
}
