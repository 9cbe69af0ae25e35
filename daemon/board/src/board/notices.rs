//! The notices on a board, and the readers that wait for one.
//!
//! A notice is shown to only as many readers as it has tickets, like a bill with tear-off slips.
//! Otherwise every idle worker would run after the same best notice, and again after the next.

use super::Effects;
use crate::message::{Address, FromBoard, Merit, Notice};
use crate::task::TaskId;
use std::collections::{BTreeMap, BTreeSet, HashMap};

struct Reader {
    slots: u32,
    /// Its place among those that wait.
    place: Option<usize>,
}

struct Bill {
    notice: Notice,
    tickets: u32,
    most_tickets: u32,
}

pub struct Notices {
    by_task: BTreeMap<TaskId, Bill>,
    /// Those that have tickets.
    by_merit: BTreeSet<(Merit, TaskId)>,
    /// Those that have neither tickets nor a leader to give them more.
    unclaimed: BTreeSet<TaskId>,
    readers: HashMap<Address, Reader>,
    waiting: Vec<Address>,
    /// How many readers have each number of slots.
    sizes: BTreeMap<u32, u32>,
    /// Readers are drawn by lot, so that boards do not all turn to the same ones.
    lots: fastrand::Rng,
}

impl Notices {
    pub fn new(seed: u64) -> Self {
        Self {
            by_task: BTreeMap::new(),
            by_merit: BTreeSet::new(),
            unclaimed: BTreeSet::new(),
            readers: HashMap::new(),
            waiting: Vec::new(),
            sizes: BTreeMap::new(),
            lots: fastrand::Rng::with_seed(seed),
        }
    }

    /// Takes a task's notice down, and returns its tickets.
    pub fn remove(&mut self, task: TaskId) -> u32 {
        let Some(old) = self.by_task.remove(&task) else { return 0 };
        self.by_merit.remove(&(old.notice.merit, task));
        self.unclaimed.remove(&task);
        old.tickets
    }

    /// Replaces the notice of a task that has work for `ready` workers, and adds tickets to it.
    pub fn put(&mut self, notice: Notice, ready: u32, more: u32, effects: &mut Effects) {
        let (tickets, most_tickets) = (self.remove(notice.task), ready.saturating_mul(2));
        self.by_task.insert(notice.task, Bill { notice, tickets, most_tickets });
        self.add_tickets(notice.task, more, effects);
    }

    /// Adds tickets to a notice, and hands them to readers that wait.
    pub fn add_tickets(&mut self, task: TaskId, more: u32, effects: &mut Effects) {
        let Some(bill) = self.by_task.get(&task) else { return };
        let mut tickets = bill.tickets.saturating_add(more).min(bill.most_tickets);
        let notice = bill.notice;
        while tickets > 0 {
            let start = self.lots.usize(..=self.waiting.len());
            let fits = |reader: &Address| self.readers[reader].slots >= notice.slots;
            let Some(reader) = self.waiting_from(start).find(fits) else { break };
            self.end_wait(reader);
            effects.messages.push((reader, FromBoard::Fresh(notice)));
            tickets -= 1;
        }
        self.set_tickets(notice, tickets);
    }

    fn set_tickets(&mut self, notice: Notice, tickets: u32) {
        self.by_task.entry(notice.task).and_modify(|bill| bill.tickets = tickets);
        if tickets > 0 {
            self.by_merit.insert((notice.merit, notice.task));
        } else {
            self.by_merit.remove(&(notice.merit, notice.task));
            self.unclaimed.extend(notice.leader.is_none().then_some(notice.task));
        }
    }

    /// The best notice for a reader. If there is none, the reader waits.
    pub fn read(&mut self, reader: Address, slots: u32) -> Option<Notice> {
        self.forget_reader(reader);
        let mut bills = self.by_merit.iter().rev().map(|(_, task)| &self.by_task[task]);
        let best = bills.find(|it| it.notice.slots <= slots).map(|it| (it.notice, it.tickets));
        let place = best.is_none().then_some(self.waiting.len());
        self.waiting.extend(place.map(|_| reader));
        self.readers.insert(reader, Reader { slots, place });
        *self.sizes.entry(slots).or_default() += 1;
        let (notice, tickets) = best?;
        self.set_tickets(notice, tickets - 1);
        Some(notice)
    }

    pub fn some_waiting(&mut self, most: usize) -> Vec<Address> {
        let start = self.lots.usize(..=self.waiting.len());
        self.waiting_from(start).take(most).collect()
    }

    fn waiting_from(&self, start: usize) -> impl Iterator<Item = Address> {
        self.waiting[start..].iter().chain(&self.waiting[..start]).copied()
    }

    pub fn has_unclaimed(&self) -> bool {
        !self.unclaimed.is_empty()
    }

    /// Shows again what nobody has claimed, as whoever saw it may have died.
    pub fn renew_unclaimed(&mut self, effects: &mut Effects) {
        for task in std::mem::take(&mut self.unclaimed) {
            self.add_tickets(task, 2, effects);
        }
    }

    fn end_wait(&mut self, reader: Address) {
        let Some(place) = self.readers.get_mut(&reader).and_then(|it| it.place.take()) else {
            return;
        };
        self.waiting.swap_remove(place);
        if let Some(moved) = self.waiting.get(place).and_then(|it| self.readers.get_mut(it)) {
            moved.place = Some(place);
        }
    }

    pub fn forget_reader(&mut self, reader: Address) {
        self.end_wait(reader);
        if let Some(Reader { slots, .. }) = self.readers.remove(&reader) {
            self.sizes.entry(slots).and_modify(|count| *count -= 1);
        }
    }

    /// The slots of all readers together, and of the largest.
    pub fn capacity(&self) -> (u32, u32) {
        let sizes = self.sizes.iter().filter(|&(_, &count)| count > 0);
        sizes.fold((0, 0), |(sum, _), (&slots, &count)| {
            (slots.saturating_mul(count).saturating_add(sum), slots)
        })
    }
}
