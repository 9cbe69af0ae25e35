//! An operation's one round through modules, or through the members' own exchange.

use super::disagreement;
use super::pile::Pile;
use super::task::Task;
use super::work::{Work, is_varying};
use crate::{Error, Result};
use unisono_drivers::module::bundle::{self, Run};
use unisono_uapi::group::Verb;

/// The longest vector that a module overlays, or stream that it takes from a root.
const LONGEST_CARRIED: usize = 4096;
/// The same between two members that only move data, and need no module for it.
const LONGEST_EXCHANGED: usize = 8192;
/// What the streams of all members may come to, if a module cannot overlay them.
const CONCATENATED_BYTES: usize = 16 << 10;
/// The same for vectors that it can. It may have to pass many on as they are.
const OVERLAID_BYTES: usize = 4 << 20;
/// This much is carried in a group of any size.
const ALWAYS_CARRIED: usize = 64;

impl Work<'_> {
    fn is_overlaid(&self) -> bool {
        matches!(self.verb, Verb::Reduce | Verb::Allreduce | Verb::ReduceScatter)
            && self.signature.op().is_some()
    }

    /// Whether some member's stream may be too long for the round.
    pub fn may_go_to_hosts(&self) -> bool {
        is_varying(self.verb)
            || !self.is_carried(self.stream_len(self.root, self.declared).max(self.declared))
    }

    /// Whether a stream of `len` bytes travels in the round.
    pub fn is_carried(&self, len: usize) -> bool {
        let total = match self.verb {
            Verb::Broadcast | Verb::Scatter | Verb::ScatterVarying => usize::MAX,
            _ if self.is_overlaid() => OVERLAID_BYTES,
            _ => CONCATENATED_BYTES,
        };
        let is_pair = self.size == 2 && self.rule.is_none();
        let longest = if is_pair { LONGEST_EXCHANGED } else { LONGEST_CARRIED };
        len <= ALWAYS_CARRIED || len <= longest && len * self.size as usize <= total
    }
}

impl Task {
    /// Writes this member's bundle.
    pub fn contribute(&mut self, bundle: &mut Vec<u8>, scratch: &mut Pile) {
        let work = &self.work;
        let len = work.stream_len(work.own, work.declared);
        let carried = if work.is_carried(len) { len } else { 0 };
        // SAFETY: the operation holds its input, and the pile has this much room.
        let body = unsafe {
            let room = std::slice::from_raw_parts_mut(scratch.room(carried), carried);
            work.write_stream(0, room);
            room
        };
        let (members, signature, declared) =
            (work.own..work.own + 1, work.signature, work.declared as u64);
        let is_overlaid = work.is_overlaid() && carried == len;
        Run { members, signature, declared, is_overlaid, body }.write(bundle);
        self.rounds = 1;
    }

    /// Takes in the round's result. Returns whether data is left for the hosts to move.
    pub fn conclude(&mut self, result: &[u8], scratch: &mut Pile) -> Result<bool> {
        let runs = bundle::runs(result);
        disagreement::check(self.number, runs.clone(), self.work.signature, self.agreed_length())?;
        let work = &self.work;
        let Some(rule) = &work.rule else {
            if !work.pile.is_null() {
                self.lay_out(runs.clone());
            }
            let longest = runs.map(|run| self.take_run(&run)).max().unwrap_or(0);
            return Ok(!self.work.is_carried(longest));
        };
        if !work.is_carried(work.declared) {
            return Ok(true);
        }
        let ((wanted, members), len) = (work.wanted(), work.declared);
        let vectors = if work.is_overlaid() { 1 } else { work.size as usize };
        let is_whole =
            |run: &Run<'_>| run.members == (0..work.size) && run.body.len() == vectors * len;
        let Some(Run { body, .. }) = runs.take(1).find(is_whole) else {
            return Err(Error::Io(std::io::Error::other("a module returned a malformed result")));
        };
        let part = |member: usize| body[member * len + wanted.start..].as_ptr();
        // SAFETY: the operation holds its output, which is as long as what it wants.
        unsafe { rule.fold(members.min(vectors), part, work.output.start, wanted.len(), scratch) };
        Ok(false)
    }
}
