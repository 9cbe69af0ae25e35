//! A board. It keeps tasks and results, and shows its notices to readers. It assigns nothing.

mod notices;

use crate::message::*;
use crate::progress::Progress;
use crate::record::{Change, Entry, State};
use crate::task::{Flaw, Part, Task, TaskId, show_time};
use crate::{LEADER_SILENCE, Time};
use notices::Notices;
use std::collections::BTreeMap;

/// The most tasks on a board that have not ended, and the most subtasks in them.
const MOST_OPEN: (usize, usize) = (100_000, 5_000_000);
/// A task fails once this many leaders in a row have recorded nothing, as it may be what kills them.
const MOST_FRUITLESS_TERMS: u32 = 10;
/// How long a leader has for its first post, after its claim or the board's restart.
pub(crate) const FIRST_BEATS: u32 = 2 * LEADER_SILENCE;
/// How many readers a new leader is told of.
const MOST_INTRODUCTIONS: usize = 128;

/// What a board asks of its driver. The changes must be stored before any message leaves.
#[derive(Default)]
pub struct Effects {
    /// For the store.
    pub changes: Vec<Change>,
    /// For workers.
    pub messages: Vec<(Address, FromBoard)>,
}

/// A task that has not ended.
struct Open {
    task: Task,
    progress: Progress,
    recorded: Vec<(u32, bool)>,
    /// Claims since the last result.
    fruitless_terms: u32,
}

/// A worker's right to lead a task.
struct Lease {
    leader: Option<Address>,
    beats_left: u32,
}

/// The state machine of a board.
pub struct Board {
    id: BoardId,
    entries: BTreeMap<TaskId, Entry>,
    open: BTreeMap<TaskId, Open>,
    open_subtasks: usize,
    leases: BTreeMap<TaskId, Lease>,
    notices: Notices,
}

impl Board {
    /// A board with all that `changes` left in its store. Leaders keep their tasks if they speak up.
    pub fn restore(id: BoardId, changes: impl IntoIterator<Item = Change>) -> Result<Self, Flaw> {
        let mut board = Self {
            id,
            entries: BTreeMap::new(),
            open: BTreeMap::new(),
            open_subtasks: 0,
            leases: BTreeMap::new(),
            notices: Notices::new(id.0),
        };
        changes.into_iter().try_for_each(|change| board.apply(&change))?;
        for id in Vec::from_iter(board.open.keys().copied()) {
            match board.entries.get(&id).map(|entry| entry.state) {
                Some(State::Waiting) => board.offer(id, &mut Effects::default()),
                Some(_) => {
                    _ = board.leases.insert(id, Lease { leader: None, beats_left: FIRST_BEATS })
                }
                None => return Err(Part::Whole.flaw(format!("task {id} has no entry"))),
            }
        }
        Ok(board)
    }

    fn apply(&mut self, change: &Change) -> Result<(), Flaw> {
        match change {
            Change::Entry(entry) => {
                if entry.ended.is_some()
                    && let Some(open) = self.open.remove(&entry.id)
                {
                    self.open_subtasks -= open.task.subtasks.len();
                }
                self.entries.insert(entry.id, entry.clone());
            }
            // A task that has ended stays so, in whichever order a store gives its records.
            Change::Task(id, _) if self.entry(*id).is_some_and(|it| it.ended.is_some()) => {}
            Change::Task(id, task) => {
                let (progress, recorded) = (Progress::new(task)?, Vec::new());
                self.open.insert(
                    *id,
                    Open { task: task.clone(), progress, recorded, fruitless_terms: 0 },
                );
                self.open_subtasks += task.subtasks.len();
            }
            Change::Outcome(id, index, outcome) => {
                if let Some(open) = self.open.get_mut(id) {
                    open.progress.settle(*index, outcome.is_success());
                    open.fruitless_terms = 0;
                    open.recorded.push((*index, outcome.is_success()));
                }
            }
            Change::Forget(id) => _ = self.entries.remove(id),
        }
        Ok(())
    }

    fn change(&mut self, change: Change, effects: &mut Effects) {
        self.apply(&change).expect("only a new task can be refused");
        effects.changes.push(change);
    }

    /// A task's line.
    pub fn entry(&self, id: TaskId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    /// The lines from a number on.
    pub fn entries(&self, first: TaskId) -> impl Iterator<Item = &Entry> {
        self.entries.range(first..).map(|(_, entry)| entry)
    }

    /// Accepts a task, and returns what its submitter should be warned of.
    pub fn submit(
        &mut self,
        now: Time,
        id: TaskId,
        task: Task,
        effects: &mut Effects,
    ) -> Result<Vec<String>, Flaw> {
        task.check()?;
        let warnings = self.doubts(&task);
        if self.entries.contains_key(&id) {
            return Ok(warnings);
        }
        let (tasks, subtasks) = MOST_OPEN;
        if self.open.len() >= tasks || self.open_subtasks + task.subtasks.len() > subtasks {
            let cause =
                format!("a board holds {tasks} open tasks with {subtasks} subtasks at most");
            return Err(Part::Whole.flaw(cause));
        }
        let entry = Entry {
            id,
            name: task.name.clone(),
            state: State::Waiting,
            price: task.price,
            work: task.work(),
            submitted: now,
            deadline: task.deadline,
            ended: None,
            term: 0,
            subtasks: task.subtasks.len() as u32,
            succeeded: 0,
            failed: 0,
        };
        let task = Change::Task(id, task);
        self.apply(&task)?;
        effects.changes.push(task);
        self.change(Change::Entry(entry), effects);
        self.offer(id, effects);
        Ok(warnings)
    }

    /// Why the workers of this moment will not do. It is no refusal, as more may come.
    fn doubts(&self, task: &Task) -> Vec<String> {
        let (slots, widest) = self.notices.capacity();
        if slots == 0 {
            return vec![
                "no worker has asked this board for work, so the task waits for one".into(),
            ];
        }
        let too_wide = task.subtasks.iter().find(|it| it.slots() > widest).map(|it| {
            let (name, ranks) = (&it.name, it.slots());
            format!("{name} waits for a worker with {ranks} slots: the largest now has {widest}")
        });
        let needed = task.work() / slots;
        let too_long = task.deadline.filter(|&deadline| deadline < needed).map(|_| {
            let needed = show_time(needed);
            format!("the deadline is hopeless without more workers: {slots} slots need {needed}")
        });
        too_wide.into_iter().chain(too_long).collect()
    }

    /// Calls a task off, unless it has ended.
    pub fn cancel(&mut self, now: Time, id: TaskId, effects: &mut Effects) {
        if self.open.contains_key(&id) {
            self.close(now, self.entries[&id].clone(), State::Cancelled, effects);
        }
    }

    /// Drops the tasks that ended before `time`.
    pub fn forget_before(&mut self, time: Time, effects: &mut Effects) {
        let old = self.entries.values().filter(|it| it.ended.is_some_and(|ended| ended < time));
        for id in Vec::from_iter(old.map(|entry| entry.id)) {
            self.change(Change::Forget(id), effects);
        }
    }

    /// Takes a worker's message.
    pub fn handle(&mut self, now: Time, from: Address, message: ToBoard, effects: &mut Effects) {
        match message {
            ToBoard::Read(slots) => {
                let best = self.notices.read(from, slots);
                effects.messages.push((from, FromBoard::Best(best)));
            }
            // Two for one, so that a few idle readers are soon found among many busy ones.
            ToBoard::Pass(id) => self.notices.add_tickets(id, 2, effects),
            ToBoard::Claim(id) | ToBoard::Post(Post { task: id, .. })
                if !self.open.contains_key(&id) =>
            {
                effects.messages.push((from, FromBoard::Closed(id)));
            }
            ToBoard::Claim(id) => self.on_claim(now, from, id, effects),
            ToBoard::Post(post) => self.on_post(now, from, post, effects),
        }
    }

    /// A worker's connection has ended.
    pub fn on_hang_up(&mut self, worker: Address) {
        self.notices.forget_reader(worker);
    }

    /// Whether [`Board::beat`] has anything to do.
    pub fn needs_beats(&self) -> bool {
        !self.leases.is_empty() || self.notices.has_unclaimed()
    }

    /// To be called once in each [`crate::BEAT`].
    pub fn beat(&mut self, effects: &mut Effects) {
        self.notices.renew_unclaimed(effects);
        let has_lapsed = |_: &_, lease: &mut Lease| {
            lease.beats_left -= 1;
            lease.beats_left == 0
        };
        for (id, _) in Vec::from_iter(self.leases.extract_if(.., has_lapsed)) {
            self.offer(id, effects);
        }
    }

    /// Hangs up the notice of a task that has no leader.
    fn offer(&mut self, id: TaskId, effects: &mut Effects) {
        let merit = Merit::of(&self.entries[&id]);
        let notice = Notice { task: id, board: self.id, leader: None, merit, slots: 1 };
        self.notices.put(notice, 1, 1, effects);
    }

    fn on_claim(&mut self, now: Time, from: Address, id: TaskId, effects: &mut Effects) {
        if let Some(lease) = self.leases.get(&id) {
            return effects.messages.push((from, FromBoard::Taken(id, lease.leader)));
        }
        let mut entry = self.entries[&id].clone();
        self.open.entry(id).and_modify(|open| open.fruitless_terms += 1);
        if self.open[&id].fruitless_terms > MOST_FRUITLESS_TERMS {
            effects.messages.push((from, FromBoard::Closed(id)));
            return self.close(now, entry, State::Failed, effects);
        }
        (entry.state, entry.term) = (State::Running, entry.term.saturating_add(1));
        self.change(Change::Entry(entry.clone()), effects);
        self.notices.remove(id);
        let Open { task, recorded, .. } = &self.open[&id];
        // A beat more for each MiB that has to reach the leader.
        let bytes: usize =
            task.subtasks.iter().map(|it| it.text_bytes() + 3 * it.after.len()).sum();
        let beats_left = FIRST_BEATS + (bytes >> 20) as u32;
        self.leases.insert(id, Lease { leader: Some(from), beats_left });
        let left = entry.deadline.map(|it| entry.submitted.saturating_add(it).saturating_sub(now));
        let readers = self.notices.some_waiting(task.subtasks.len().min(MOST_INTRODUCTIONS));
        let (task, recorded) = (task.clone(), recorded.clone());
        let charter = Charter { entry, task, left, recorded, readers };
        effects.messages.push((from, FromBoard::Granted(charter.into())));
    }

    fn on_post(&mut self, now: Time, from: Address, post: Post, effects: &mut Effects) {
        let Post { task: id, term, notice, ready, hands, outcomes } = post;
        if term != self.entries[&id].term {
            // It was only slow.
            self.open.entry(id).and_modify(|open| open.fruitless_terms = 0);
            return effects.messages.push((from, FromBoard::Deposed(id, term)));
        }
        self.leases.insert(id, Lease { leader: Some(from), beats_left: LEADER_SILENCE });
        match notice {
            Some(notice) => self.notices.put(Notice { task: id, ..notice }, ready, hands, effects),
            None => _ = self.notices.remove(id),
        }
        if outcomes.is_empty() {
            return;
        }
        let mut entry = self.entries[&id].clone();
        for (index, outcome) in outcomes {
            if self.open[&id].progress.is_ready(index) {
                *if outcome.is_success() { &mut entry.succeeded } else { &mut entry.failed } += 1;
                self.change(Change::Outcome(id, index, outcome), effects);
            }
        }
        if self.open[&id].progress.is_over() {
            let state = if entry.failed == 0 { State::Solved } else { State::Failed };
            return self.close(now, entry, state, effects);
        }
        effects.messages.push((from, FromBoard::Recorded(id, entry.succeeded + entry.failed)));
        self.change(Change::Entry(entry), effects);
    }

    fn close(&mut self, now: Time, entry: Entry, state: State, effects: &mut Effects) {
        let id = entry.id;
        self.change(Change::Entry(Entry { state, ended: Some(now), ..entry }), effects);
        self.notices.remove(id);
        let leader = self.leases.remove(&id).and_then(|lease| lease.leader);
        effects.messages.extend(leader.map(|leader| (leader, FromBoard::Closed(id))));
    }
}
