//! Finding work for free slots: read the boards, choose the best notice, and follow it.
//!
//! A read that finds nothing stays with its board until there is a notice. So an idle worker sends
//! nothing, and one that comes free reads only the boards that have spoken since.

use super::Desk;
use crate::Time;
use crate::message::*;
use crate::task::TaskId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long a slot waits for a board or a leader before it looks elsewhere. Late answers still count.
const PATIENCE: Duration = Duration::from_millis(250);
/// For this long after choosing a task, a worker refills its slots there without reading the boards.
const STINT: Duration = Duration::from_secs(1);

/// Who brought a notice, and should hear if it is not followed.
#[derive(Clone, Copy)]
pub enum Source {
    Board(BoardId),
    Leader(Address),
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    /// Waits for the boards that it has read.
    Reading(Time),
    /// Waits for the answer to a claim or a join.
    Asking(Notice, Time),
    /// Keeps its free slots for a subtask that needs more.
    Gathering(Time),
}

struct Stint {
    notice: Notice,
    until: Time,
    freed: u32,
}

pub struct Search {
    slots: u32,
    phase: Phase,
    /// Every board that it has ever reached, and whether it is connected now.
    boards: BTreeMap<BoardId, bool>,
    /// Boards that hold no read of this worker's.
    unread: BTreeSet<BoardId>,
    awaited: BTreeSet<BoardId>,
    offers: Vec<(Notice, Source)>,
    stint: Option<Stint>,
}

impl Search {
    pub fn new(slots: u32) -> Self {
        Self {
            slots,
            phase: Phase::Idle,
            boards: BTreeMap::new(),
            unread: BTreeSet::new(),
            awaited: BTreeSet::new(),
            offers: Vec::new(),
            stint: None,
        }
    }

    pub fn has_reached(&self, board: BoardId) -> bool {
        self.boards.get(&board) == Some(&true)
    }

    pub fn is_dispatching(&self) -> bool {
        matches!(self.phase, Phase::Asking(..)) || !self.offers.is_empty()
    }

    pub fn alarm(&self) -> Option<Time> {
        match self.phase {
            Phase::Idle => None,
            Phase::Reading(until) | Phase::Asking(_, until) | Phase::Gathering(until) => {
                Some(until)
            }
        }
    }

    pub fn on_reached(&mut self, board: BoardId) {
        self.boards.insert(board, true);
        self.unread.insert(board);
    }

    pub fn on_lost(&mut self, board: BoardId) {
        self.boards.insert(board, false);
        self.unread.remove(&board);
        self.awaited.remove(&board);
    }

    pub fn on_best(&mut self, board: BoardId, notice: Option<Notice>) {
        self.awaited.remove(&board);
        self.offers.extend(notice.map(|notice| (notice, Source::Board(board))));
    }

    pub fn on_offer(&mut self, source: Source, notice: Notice) {
        self.offers.push((notice, source));
    }

    /// Ends the wait for an answer about `task`, and returns the notice that led to it.
    pub fn on_answer(&mut self, task: TaskId) -> Option<Notice> {
        let Phase::Asking(notice, _) = self.phase else { return None };
        (notice.task == task).then(|| {
            self.phase = Phase::Idle;
            notice
        })
    }

    pub fn on_dismissed(&mut self, task: TaskId) {
        if self.on_answer(task).is_some() {
            self.stint = None;
        }
    }

    /// A new leader is its community's first member.
    pub fn on_granted(&mut self, task: TaskId, free: u32, desk: &mut Desk) {
        if let Some(notice) = self.on_answer(task) {
            self.follow(Notice { leader: Some(desk.address), ..notice }, free, desk);
        }
    }

    pub fn on_freed(&mut self, task: TaskId, slots: u32, now: Time) {
        if let Phase::Gathering(_) = self.phase {
            self.phase = Phase::Idle;
        }
        let is_current = |it: &&mut Stint| it.notice.task == task && now < it.until;
        self.stint.iter_mut().filter(is_current).for_each(|stint| stint.freed += slots);
    }

    pub fn on_alarm(&mut self, now: Time) {
        if self.alarm().is_some_and(|until| until <= now) {
            self.stint = None;
            self.awaited.clear();
            self.phase = Phase::Idle;
        }
    }

    /// Takes the next step, if there is a free slot and no answer to wait for.
    pub fn advance(&mut self, free: u32, desk: &mut Desk) {
        match self.phase {
            Phase::Reading(_) if !self.awaited.is_empty() => return,
            Phase::Reading(_) => self.phase = Phase::Idle,
            _ => {}
        }
        let mut chosen = None;
        if free > 0 && matches!(self.phase, Phase::Idle) && !self.refill(free, desk) {
            if !self.unread.is_empty() {
                return self.read(desk);
            }
            chosen = self.choose(free, desk);
        }
        for (place, (notice, source)) in std::mem::take(&mut self.offers).into_iter().enumerate() {
            if let Source::Board(board) = source {
                self.unread.extend(self.has_reached(board).then_some(board));
            }
            match source {
                _ if chosen == Some(place) => {}
                Source::Board(board) => desk.tell_board(board, ToBoard::Pass(notice.task)),
                Source::Leader(leader) => desk.tell(leader, notice.task, ToPeer::Pass),
            }
        }
    }

    fn refill(&mut self, free: u32, desk: &mut Desk) -> bool {
        let Some(stint) = self.stint.as_mut().filter(|stint| stint.freed > 0) else { return false };
        let (notice, freed) = (stint.notice, std::mem::take(&mut stint.freed));
        self.ask(notice, freed.min(free), desk);
        true
    }

    /// Follows the best offer, and returns its place.
    fn choose(&mut self, free: u32, desk: &mut Desk) -> Option<usize> {
        // The operator's list of boards says whose work this worker does.
        let is_of_use =
            |notice: &Notice| notice.slots <= self.slots && self.boards.contains_key(&notice.board);
        let notices = self.offers.iter().map(|(notice, _)| *notice).enumerate();
        let best = notices.filter(|(_, it)| is_of_use(it)).max_by_key(|(_, it)| it.merit);
        let (place, notice) = best?;
        if notice.slots > free {
            self.phase = Phase::Gathering(desk.now + PATIENCE);
            return None;
        }
        self.follow(notice, free, desk);
        Some(place)
    }

    fn read(&mut self, desk: &mut Desk) {
        self.awaited = std::mem::take(&mut self.unread);
        self.awaited.iter().for_each(|&board| desk.tell_board(board, ToBoard::Read(self.slots)));
        self.phase = Phase::Reading(desk.now + PATIENCE);
    }

    fn follow(&mut self, notice: Notice, free: u32, desk: &mut Desk) {
        self.stint = notice.leader.map(|_| Stint { notice, until: desk.now + STINT, freed: 0 });
        self.ask(notice, free, desk);
    }

    fn ask(&mut self, notice: Notice, slots: u32, desk: &mut Desk) {
        match notice.leader {
            Some(leader) => desk.tell(leader, notice.task, ToPeer::Join(slots)),
            None => desk.tell_board(notice.board, ToBoard::Claim(notice.task)),
        }
        self.phase = Phase::Asking(notice, desk.now + PATIENCE);
    }
}
