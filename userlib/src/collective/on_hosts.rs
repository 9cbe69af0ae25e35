//! Running an operation's point-to-point steps.
//!
//! After a mistake in lengths a member still takes every step, and sends empty messages in place of
//! the data that it lacks. After a loss it quits, and tells those that wait for it to quit too.
//! Either way all come to an end, and leave no message behind.

use super::algorithms::{Step, steps_of};
use super::mix;
use super::pile::Pile;
use super::task::Task;
use crate::matching::{Key, Pattern};
use crate::protocol::{Engine, Mode, OpId, Region};
use crate::{Error, Label, Status};
use std::collections::BTreeSet;
use std::sync::Arc;
use unisono_drivers::Transport;
use unisono_uapi::group::Verb;
use unisono_uapi::{Context, Rank};

#[derive(Debug)]
pub struct Schedule {
    pub group: u64,
    steps: Vec<Step>,
    next: usize,
    members: Arc<[Rank]>,
    label: Label,
    /// The steps under way.
    open: Vec<(OpId, Step)>,
    /// How many operations had ended when they were last looked at.
    searched_at: Option<u64>,
    /// Sends from here on pass on what was received.
    has_waited: bool,
    /// It has been cut short by a loss.
    pub has_quit: bool,
    pub spare: Pile,
}

/// The label of an operation's messages.
pub fn label_of(group: u64, operation: u64) -> Label {
    Label::new(Context::GROUPS, mix([group, operation]))
}

impl Schedule {
    pub fn new(task: &Task, group: u64, members: Arc<[Rank]>, mut spare: Pile) -> Self {
        let (steps, label) = (steps_of(task, &mut spare), label_of(group, task.number));
        Self {
            group,
            searched_at: None,
            steps,
            next: 0,
            members,
            label,
            open: Vec::new(),
            has_waited: false,
            has_quit: false,
            spare,
        }
    }

    pub fn is_done(&self) -> bool {
        self.next == self.steps.len()
    }

    /// Takes the steps that it can. Returns whether there were any.
    pub fn advance<T: Transport>(&mut self, task: &mut Task, engine: &mut Engine<T>) -> bool {
        if !self.has_quit
            && let Some(quitter) = engine.core.switchboard.quitter(self.group, task.number)
        {
            self.quit(quitter, task, engine);
        }
        let first = self.next;
        while let Some(&step) = self.steps.get(self.next)
            && self.take(step, task, engine)
        {
            self.next += 1;
            if !self.has_quit
                && let Some(&Error::PeerGone { rank, .. }) = task.error.as_deref()
            {
                self.quit(rank, task, engine);
            }
        }
        self.next > first
    }

    /// Leaves only the wait for what has begun.
    #[cold]
    fn quit<T: Transport>(&mut self, quitter: Rank, task: &mut Task, engine: &mut Engine<T>) {
        let member = self.members.iter().position(|&it| it == quitter).unwrap_or_default();
        task.fail(Error::Incomplete(Rank(member as u32)));
        for &(id, _) in self.open.iter().filter(|(_, step)| matches!(step, Step::Receive(..))) {
            engine.core.cancel(id);
        }
        let receivers = self.steps.drain(self.next..).filter_map(|step| match step {
            Step::Send(to, _) => Some(self.members[to as usize]),
            _ => None,
        });
        let receivers: BTreeSet<_> = receivers.collect();
        engine.core.quit(self.group, task.number, self.label, receivers.into_iter());
        self.steps.push(Step::Wait);
        self.has_quit = true;
    }

    fn pattern(&self, member: u32) -> Pattern {
        Pattern::new(self.members[member as usize].into(), self.label.into())
    }

    fn take<T: Transport>(&mut self, step: Step, task: &mut Task, engine: &mut Engine<T>) -> bool {
        let is_sound = task.error.is_none();
        match step {
            Step::Send(to, data) => {
                let key = Key::new(self.members[to as usize], self.label);
                let data = if is_sound || !self.has_waited { data } else { data.at(0..0) };
                match engine.check_send(key) {
                    // SAFETY: the operation holds the data until its steps are done.
                    Ok(()) => self
                        .open
                        .push((unsafe { engine.start_send(key, data, Mode::Standard) }, step)),
                    Err(Error::TooManyUnmatched { .. }) => return false,
                    // This member's own result does not depend on it.
                    Err(_) => {}
                }
            }
            Step::Receive(from, room) => {
                // SAFETY: the operation holds the room until its steps are done.
                let id =
                    unsafe { engine.start_receive(self.pattern(from), Region { unit: 1, ..room }) };
                self.open.push((id, step));
            }
            Step::Wait => {
                task.copy_own(usize::MAX);
                let has_news =
                    self.searched_at.replace(engine.core.finished) != Some(engine.core.finished);
                for index in (0..self.open.len()).rev().take_while(|_| has_news) {
                    if !engine.core.is_done(self.open[index].0) {
                        continue;
                    }
                    let (id, step) = self.open.swap_remove(index);
                    let outcome = engine.core.collect(id);
                    if let Step::Receive(from, room) = step {
                        self.judge(outcome, (from, room.len), task, engine);
                    }
                }
                self.has_waited = true;
                return self.open.is_empty();
            }
            Step::Combine { out, left, right } => {
                for rule in task.work.rule.iter().filter(|_| is_sound && out.len > 0) {
                    // SAFETY: all three are of one length, and apart unless they are the same.
                    unsafe { rule.apply(out.start, left.start, right.start, out.len) };
                }
            }
            // SAFETY: the operation holds both, and they are of one length.
            Step::Copy { out, from } => unsafe { from.start.copy_to(out.start, out.len) },
        }
        true
    }

    fn judge<T: Transport>(
        &self,
        outcome: crate::Result<Status>,
        (from, expected): (u32, usize),
        task: &mut Task,
        engine: &mut Engine<T>,
    ) {
        let is_first_hand = matches!(task.work.verb, Verb::ScatterVarying | Verb::AllToAllVarying);
        match outcome {
            Ok(Status { bytes: 0, .. }) if expected > 0 && !is_first_hand => {
                task.fail(Error::Incomplete(Rank(from)));
            }
            Ok(Status { bytes, .. }) => _ = task.fits(from, bytes, expected),
            Err(Error::TooLong { message, .. }) => {
                task.fits(from, message.bytes, expected);
                engine.core.discard_next(self.pattern(from));
            }
            Err(error) => task.fail(error),
        }
    }
}
