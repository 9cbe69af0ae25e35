//! A community as its leader sees it: sharing out subtasks, recruiting, and posting results.
//!
//! The community needs its board only to find new hands and to store results. It runs on while the
//! board is down.

use super::Desk;
use super::misfits::Misfits;
use super::poster::Poster;
use super::ready::{Place, Ready};
use crate::message::*;
use crate::progress::Progress;
use crate::record::{Ending, Outcome};
use crate::task::{Subtask, Task, TaskId};
use crate::{BEAT, MEMBER_SILENCE, Time};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

/// A community plans to be done in this share of the time that is left.
const MARGIN: f64 = 0.8;
/// A subtask fails once this many workers have fallen silent under it, as it may be what kills them.
pub const MOST_LOSSES: u32 = 5;

/// A member's run of one subtask.
struct Hand {
    member: Address,
    since: Time,
    silent_beats: u32,
    /// The member has said that it runs it.
    has_begun: bool,
    is_overdue: bool,
}

pub struct Community {
    pub board: BoardId,
    pub term: u32,
    id: TaskId,
    task: Task,
    merit: Merit,
    due: Option<Time>,
    progress: Progress,
    ready: Ready,
    hands: BTreeMap<u32, Vec<Hand>>,
    losses: BTreeMap<u32, u32>,
    misfits: Misfits,
    /// Results from an earlier leader's time, which wait for those of their dependencies.
    early: BTreeMap<u32, Outcome>,
    /// Until then, the members of an earlier leader are given time to say what they are running.
    adopting_until: Option<Time>,

    work_left: Duration,
    /// The seconds that finished subtasks took, and that they were expected to take.
    pace: (f64, f64),
    /// The slots that meet the deadline, and those that are working and not overdue.
    slots_needed: u32,
    slots_working: u32,
    /// How many of the ready subtasks somebody has been called for.
    called: u32,
    /// Calls that the next post is to make.
    calls_to_post: u32,
    /// Whom to invite, in turn, while the board is down.
    reserve: Vec<Address>,
    poster: Poster,
}

impl Community {
    pub fn found(board: BoardId, charter: Charter, now: Time) -> Option<Self> {
        let Charter { entry, task, left, recorded, readers } = charter;
        let mut progress = Progress::new(&task).ok()?;
        recorded
            .iter()
            .for_each(|&(index, has_succeeded)| _ = progress.settle(index, has_succeeded));
        let unsettled = (0..).zip(&task.subtasks).filter(|&(index, _)| !progress.is_settled(index));
        let mut community = Self {
            board,
            term: entry.term,
            id: entry.id,
            merit: Merit::of(&entry),
            due: left.map(|left| now.saturating_add(left)),
            work_left: unsettled
                .map(|(_, subtask)| subtask.load())
                .fold(Duration::ZERO, Duration::saturating_add),
            task,
            progress,
            ready: Ready::default(),
            hands: BTreeMap::new(),
            losses: BTreeMap::new(),
            misfits: Misfits::default(),
            early: BTreeMap::new(),
            adopting_until: (entry.term > 1).then(|| now + 2 * BEAT),
            pace: (1.0, 1.0),
            slots_needed: 0,
            slots_working: 0,
            called: 0,
            calls_to_post: 0,
            reserve: readers,
            poster: Poster::new(recorded.len() as u32),
        };
        community.progress.ready().into_iter().for_each(|index| community.queue(index));
        community.plan(now);
        Some(community)
    }

    fn subtask(&self, index: u32) -> &Subtask {
        &self.task.subtasks[index as usize]
    }

    fn place(&self, index: u32) -> Place {
        let (chain, slots) = (Reverse(self.progress.chain(index)), self.subtask(index).slots());
        Place { chain, index, slots }
    }

    fn queue(&mut self, index: u32) {
        if self.progress.is_ready(index) {
            self.ready.insert(self.place(index));
        }
    }

    /// Works out how many slots meet the deadline. By Graham's bound, a greedy schedule on `n` slots
    /// takes no longer than its longest chain plus an `n`th of the work.
    fn plan(&mut self, now: Time) {
        let Some(due) = self.due else { return };
        let waiting = self.ready.best(u32::MAX, |_| true).map(|place| place.index);
        let heads = self.hands.keys().copied().chain(waiting);
        let chain = heads.map(|index| self.progress.chain(index)).max().unwrap_or_default();
        let left = due.saturating_sub(now).as_secs_f64() * MARGIN / (self.pace.0 / self.pace.1);
        let slack = (left - chain.as_secs_f64()).max(0.0);
        self.slots_needed = (self.work_left.as_secs_f64() / slack).ceil() as u32;
    }

    pub fn on_member(&mut self, from: Address, message: ToPeer, has_board: bool, desk: &mut Desk) {
        match message {
            ToPeer::Join(slots) => self.on_join(from, slots, desk),
            ToPeer::Pass if has_board => self.calls_to_post += 1,
            ToPeer::Pass => self.called = self.called.saturating_sub(1),
            ToPeer::Return(index) => self.release(index, from),
            ToPeer::Pulse(running) => {
                running.into_iter().for_each(|index| self.on_pulse(from, index, desk));
                desk.tell(from, self.id, ToPeer::Heard(self.poster.recorded));
            }
            ToPeer::Report(index, outcome) => self.on_report(from, index, *outcome, desk),
            _ => {}
        }
        self.recruit(has_board, desk);
        self.post(false, desk);
    }

    fn on_report(&mut self, member: Address, index: u32, outcome: Outcome, desk: &mut Desk) {
        self.release(index, member);
        if !self.misfits.is_result(member, index, &outcome.ending) {
            return desk.tell(member, self.id, ToPeer::Taken(index, 0));
        }
        desk.remember(member);
        self.take(index, outcome, desk);
        if self.progress.is_settled(index) {
            desk.tell(member, self.id, ToPeer::Taken(index, self.poster.taken()));
        }
    }

    fn is_running(&self, index: u32, member: Address) -> bool {
        self.hands.get(&index).is_some_and(|hands| hands.iter().any(|it| it.member == member))
    }

    fn engage(&mut self, index: u32, member: Address, since: Time) {
        self.ready.remove(self.place(index));
        self.slots_working += self.subtask(index).slots();
        let hand = Hand { member, since, silent_beats: 0, has_begun: false, is_overdue: false };
        self.hands.entry(index).or_default().push(hand);
    }

    /// Takes a subtask from a member. It is ready again if nobody else has it.
    fn release(&mut self, index: u32, member: Address) {
        let Some(hands) = self.hands.get_mut(&index) else { return };
        for hand in hands.extract_if(.., |hand| hand.member == member) {
            let slots = self.task.subtasks[index as usize].slots();
            self.slots_working -= if hand.is_overdue { 0 } else { slots };
        }
        if hands.is_empty() {
            self.hands.remove(&index);
            self.queue(index);
        }
    }

    fn on_join(&mut self, member: Address, mut slots: u32, desk: &mut Desk) {
        if self.misfits.is_resting(member) {
            return desk.tell(member, self.id, ToPeer::Dismissed);
        }
        // Slots that came for the deadline's sake go back to choosing once it is safe.
        let was_short = self.is_short();
        let (mut subtasks, mut bytes) = (Vec::new(), 0);
        while self.adopting_until.is_none()
            && self.is_short() == was_short
            && bytes < BATCH_BYTES
            && let Some(place) = self.ready.best(slots, |index| !self.is_running(index, member))
        {
            self.engage(place.index, member, desk.now);
            self.called = self.called.saturating_sub(1);
            let subtask = Subtask { after: Vec::new(), ..self.subtask(place.index).clone() };
            (slots, bytes) = (slots - place.slots, bytes + subtask.text_bytes());
            subtasks.push((place.index, subtask));
        }
        if subtasks.is_empty() {
            desk.tell(member, self.id, ToPeer::Dismissed);
            return desk.remember(member);
        }
        desk.forget(member);
        let (setting, output_limit) = (self.task.setting.clone(), self.task.output_limit());
        let orders = Orders { board: self.board, setting, output_limit, subtasks };
        desk.tell(member, self.id, ToPeer::Orders(orders.into()));
    }

    fn on_pulse(&mut self, member: Address, index: u32, desk: &mut Desk) {
        let mut hands = self.hands.get_mut(&index).into_iter().flatten();
        if let Some(hand) = hands.find(|hand| hand.member == member) {
            return (hand.silent_beats, hand.has_begun) = (0, true);
        }
        // If it was given up for dead, it was only slow.
        self.losses.remove(&index);
        if !self.progress.is_settled(index) && !self.hands.contains_key(&index) {
            self.engage(index, member, desk.now);
        } else {
            desk.tell(member, self.id, ToPeer::Stop(index));
        }
    }

    /// Takes a subtask's result, if it is the first.
    fn take(&mut self, index: u32, outcome: Outcome, desk: &mut Desk) {
        if !self.progress.is_settled(index) {
            self.early.entry(index).or_insert(outcome);
        }
        let mut due = Vec::from_iter(self.progress.is_ready(index).then_some(index));
        while let Some(index) = due.pop() {
            match self.early.remove(&index) {
                Some(outcome) => due.extend(self.settle(index, outcome, desk)),
                None if self.hands.contains_key(&index) => {}
                None => self.queue(index),
            }
        }
    }

    /// Ends a subtask that is ready, and returns those that become so.
    fn settle(&mut self, index: u32, outcome: Outcome, desk: &mut Desk) -> Vec<u32> {
        let mut unblocked = self.progress.settle(index, outcome.is_success());
        let ruled_out = if outcome.is_success() { Vec::new() } else { unblocked.split_off(0) };
        for ended in ruled_out.into_iter().chain([index]) {
            while let Some(other) = self.hands.get(&ended).map(|hands| hands[0].member) {
                desk.tell(other, self.id, ToPeer::Stop(ended));
                self.release(ended, other);
            }
            self.ready.remove(self.place(ended));
            self.work_left = self.work_left.saturating_sub(self.subtask(ended).load());
        }
        if outcome.is_success() {
            self.pace.0 += outcome.took.as_secs_f64();
            self.pace.1 += self.subtask(index).work.as_secs_f64();
        }
        self.poster.push(index, outcome);
        unblocked
    }

    fn is_short(&self) -> bool {
        self.slots_working < self.slots_needed
    }

    fn notice(&self, desk: &Desk) -> Option<Notice> {
        let slots = self.ready.fewest_slots().filter(|_| self.adopting_until.is_none())?;
        let mut merit = self.merit;
        merit.is_short = self.is_short();
        Some(Notice { task: self.id, board: self.board, leader: Some(desk.address), merit, slots })
    }

    /// Calls a worker for each subtask that has become ready: one that it knows, or else a reader.
    fn recruit(&mut self, has_board: bool, desk: &mut Desk) {
        let Some(notice) = self.notice(desk) else {
            return (self.called, self.calls_to_post) = (0, 0);
        };
        let uncalled = self.ready.count().saturating_sub(self.called);
        if !has_board {
            let lacking = (uncalled as usize).saturating_sub(desk.acquaintances.len());
            let reserve = self.reserve.split_off(self.reserve.len().saturating_sub(lacking));
            reserve.into_iter().for_each(|peer| desk.remember(peer));
        }
        let known = desk.acquaintances.len().min(uncalled as usize);
        for peer in desk.acquaintances.split_off(desk.acquaintances.len() - known) {
            desk.tell(peer, self.id, ToPeer::Invite(notice));
        }
        self.calls_to_post += uncalled - known as u32;
        self.called = self.ready.count();
    }

    /// Tells the board what it does not know yet.
    fn post(&mut self, is_beat: bool, desk: &mut Desk) {
        let outcomes = self.poster.next_batch();
        let hands = std::mem::take(&mut self.calls_to_post);
        let (notice, ready) = (self.notice(desk), self.ready.count());
        let is_news = self.poster.replace_notice(notice);
        if is_beat || is_news || hands > 0 || !outcomes.is_empty() {
            let post = Post { task: self.id, term: self.term, notice, ready, hands, outcomes };
            desk.tell_board(self.board, ToBoard::Post(post));
        }
    }

    pub fn on_recorded(&mut self, count: u32, desk: &mut Desk) {
        self.poster.on_recorded(count);
        self.post(false, desk);
    }

    pub fn beat(&mut self, has_board: bool, desk: &mut Desk) {
        self.adopting_until.take_if(|until| *until <= desk.now);
        self.check_hands(desk);
        self.misfits.beat(self.hands.values().flatten().map(|hand| hand.member));
        self.plan(desk.now);
        self.poster.beat(has_board);
        // Whoever was called and has not come may be dead.
        (self.called, self.calls_to_post) = match has_board {
            true => (self.ready.count(), self.ready.count()),
            false => (0, 0),
        };
        self.recruit(has_board, desk);
        self.post(true, desk);
    }

    /// Replaces members that have died, and stops counting on those that are slow.
    fn check_hands(&mut self, desk: &mut Desk) {
        let (mut dead, mut to_back_up) = (Vec::new(), Vec::new());
        let pace = (self.pace.0 / self.pace.1).max(1.0);
        for (&index, hands) in &mut self.hands {
            let (subtask, is_alone) = (&self.task.subtasks[index as usize], hands.len() == 1);
            let allowance = 2.0 * pace * subtask.work.as_secs_f64() + 1.0;
            for hand in hands {
                hand.silent_beats += 1;
                if hand.silent_beats > MEMBER_SILENCE {
                    dead.push((index, hand.member, hand.has_begun));
                } else if desk.now.saturating_sub(hand.since).as_secs_f64() > allowance {
                    let was_overdue = std::mem::replace(&mut hand.is_overdue, true);
                    self.slots_working -= if was_overdue { 0 } else { subtask.slots() };
                    to_back_up.extend((subtask.backup && is_alone).then_some(index));
                }
            }
        }
        to_back_up.into_iter().for_each(|index| self.queue(index));
        for (index, member, had_begun) in dead {
            self.release(index, member);
            desk.forget(member);
            let losses = self.losses.entry(index).or_default();
            *losses += u32::from(had_begun);
            if *losses >= MOST_LOSSES {
                let why = Ending::NotRun(format!("{losses} workers fell silent while running it"));
                self.take(index, Outcome::silent(why, member.to_string(), Duration::ZERO), desk);
            }
        }
    }

    /// Gives each member a last word about each subtask that it runs.
    pub fn disband(self, word: fn(u32) -> ToPeer, desk: &mut Desk) {
        for (index, hands) in self.hands {
            hands.iter().for_each(|hand| desk.tell(hand.member, self.id, word(index)));
        }
    }
}
