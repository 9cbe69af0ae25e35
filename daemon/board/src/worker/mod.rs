//! A worker. It looks for work when it has a free slot, runs subtasks as a member of communities,
//! and leads the communities of the tasks that it has claimed.

mod community;
mod member;
mod misfits;
mod poster;
mod ready;
mod search;

pub(crate) use community::MOST_LOSSES;

use crate::message::*;
use crate::record::Outcome;
use crate::task::{Setting, Subtask, TaskId};
use crate::{BEAT, Time};
use community::Community;
use member::Member;
use search::{Search, Source};
use std::collections::{BTreeMap, VecDeque};

/// How many workers a leader remembers to invite.
const MOST_ACQUAINTANCES: usize = 256;

/// Names one run of a subtask on one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(u64);

/// What happens to a worker.
#[derive(Debug)]
pub enum Event {
    /// There is a new connection to a board.
    Reached(BoardId),
    /// That connection has broken.
    Lost(BoardId),
    /// A board's message.
    FromBoard(BoardId, FromBoard),
    /// Another worker's message.
    FromPeer(Address, TaskId, ToPeer),
    /// A run has ended, by itself or after [`Action::Stop`].
    Ended(RunId, Box<Outcome>),
    /// The time that [`Worker::alarm`] named has come.
    Alarm,
}

/// A command to run.
#[derive(Debug)]
pub struct Run {
    /// The task that it is part of.
    pub task: TaskId,
    /// Its place there.
    pub index: u32,
    /// What to run.
    pub subtask: Subtask,
    /// Where, and with which variables.
    pub setting: Setting,
    /// How much of each stream to keep.
    pub output_limit: u32,
}

/// What a worker asks of its driver.
#[derive(Debug)]
pub enum Action {
    /// Send this to a board, if it is connected.
    ToBoard(BoardId, ToBoard),
    /// Send this to another worker.
    ToPeer(Address, TaskId, ToPeer),
    /// Start a command.
    Start(RunId, Box<Run>),
    /// Kill it.
    Stop(RunId),
}

/// What the parts of a worker share.
struct Desk {
    address: Address,
    now: Time,
    actions: Vec<Action>,
    /// Messages from one part of this worker to another.
    to_self: VecDeque<(TaskId, ToPeer)>,
    /// Workers that have lately had a slot free, the latest last.
    acquaintances: VecDeque<Address>,
}

impl Desk {
    fn tell(&mut self, peer: Address, task: TaskId, message: ToPeer) {
        if peer == self.address {
            self.to_self.push_back((task, message));
        } else {
            self.actions.push(Action::ToPeer(peer, task, message));
        }
    }

    fn tell_board(&mut self, board: BoardId, message: ToBoard) {
        self.actions.push(Action::ToBoard(board, message));
    }

    fn forget(&mut self, peer: Address) {
        self.acquaintances.retain(|&other| other != peer);
    }

    fn remember(&mut self, peer: Address) {
        self.forget(peer);
        if self.acquaintances.len() == MOST_ACQUAINTANCES {
            self.acquaintances.pop_front();
        }
        self.acquaintances.push_back(peer);
    }
}

/// The state machine of a worker.
pub struct Worker {
    desk: Desk,
    search: Search,
    member: Member,
    communities: BTreeMap<TaskId, Community>,
    next_beat: Option<Time>,
}

impl Worker {
    /// A worker that others reach at `address`, and that runs up to `slots` processes at a time.
    pub fn new(address: Address, slots: u32) -> Self {
        let desk = Desk {
            address,
            now: Time::ZERO,
            actions: Vec::new(),
            to_self: VecDeque::new(),
            acquaintances: VecDeque::new(),
        };
        let (search, member) = (Search::new(slots), Member::new(slots));
        Self { desk, search, member, communities: BTreeMap::new(), next_beat: None }
    }

    /// When it next needs [`Event::Alarm`]. A worker with nothing to do needs none.
    pub fn alarm(&self) -> Option<Time> {
        self.next_beat.into_iter().chain(self.search.alarm()).min()
    }

    /// Whether it has heard of work, and is now choosing or asking for it.
    pub fn is_dispatching(&self) -> bool {
        self.search.is_dispatching()
    }

    /// Takes an event, and returns what is to be done, in order.
    pub fn handle(&mut self, now: Time, event: Event) -> Vec<Action> {
        self.desk.now = now;
        match event {
            Event::Reached(board) => self.search.on_reached(board),
            Event::Lost(board) => self.search.on_lost(board),
            Event::FromBoard(board, message) => self.on_board(board, message),
            Event::FromPeer(peer, task, message) => self.on_peer(peer, task, message),
            Event::Ended(run, outcome) => {
                if let Some((task, slots)) = self.member.on_ended(run, outcome, &mut self.desk) {
                    self.search.on_freed(task, slots, now);
                }
            }
            Event::Alarm => self.on_alarm(),
        }
        loop {
            self.search.advance(self.member.free_slots(), &mut self.desk);
            let Some((task, message)) = self.desk.to_self.pop_front() else { break };
            self.on_peer(self.desk.address, task, message);
        }
        let is_engaged = self.member.is_engaged() || !self.communities.is_empty();
        self.next_beat = is_engaged.then(|| self.next_beat.unwrap_or(now + BEAT));
        std::mem::take(&mut self.desk.actions)
    }

    fn on_alarm(&mut self) {
        let desk = &mut self.desk;
        self.search.on_alarm(desk.now);
        if self.next_beat.take_if(|beat| *beat <= desk.now).is_some() {
            self.member.beat(desk);
            for community in self.communities.values_mut() {
                community.beat(self.search.has_reached(community.board), desk);
            }
        }
    }

    fn on_board(&mut self, board: BoardId, message: FromBoard) {
        let desk = &mut self.desk;
        match message {
            FromBoard::Best(notice) => self.search.on_best(board, notice),
            FromBoard::Fresh(notice) => self.search.on_offer(Source::Board(board), notice),
            FromBoard::Granted(charter) => {
                let task = charter.entry.id;
                let Some(community) = Community::found(board, *charter, desk.now) else { return };
                self.communities.insert(task, community);
                self.member.follow(task, desk.address, desk);
                self.search.on_granted(task, self.member.free_slots(), desk);
            }
            FromBoard::Taken(task, leader) => {
                self.search.on_answer(task);
                leader.into_iter().for_each(|leader| self.member.follow(task, leader, desk));
            }
            FromBoard::Recorded(task, count) => {
                if let Some(community) = self.communities.get_mut(&task) {
                    community.on_recorded(count, desk);
                }
            }
            FromBoard::Deposed(task, term) => {
                let deposed = self.communities.extract_if(task..=task, |_, it| it.term == term);
                deposed.for_each(|(_, it)| it.disband(|_| ToPeer::Resigned, desk));
            }
            FromBoard::Closed(task) => {
                self.search.on_answer(task);
                self.member.leave(task, desk);
                self.communities
                    .remove(&task)
                    .into_iter()
                    .for_each(|it| it.disband(ToPeer::Stop, desk));
            }
        }
    }

    fn on_peer(&mut self, peer: Address, task: TaskId, message: ToPeer) {
        let desk = &mut self.desk;
        match message {
            ToPeer::Invite(notice) => self.search.on_offer(Source::Leader(peer), notice),
            ToPeer::Orders(orders) => {
                self.search.on_answer(task);
                self.member.on_orders(peer, task, *orders, desk);
            }
            ToPeer::Dismissed => self.search.on_dismissed(task),
            ToPeer::Heard(recorded) => self.member.on_heard(task, recorded),
            ToPeer::Taken(index, safe_at) => self.member.on_taken(task, index, safe_at),
            ToPeer::Resigned => self.member.find_leader(task, desk),
            ToPeer::Stop(index) => self.member.stop(task, index, desk),
            for_leader => match self.communities.get_mut(&task) {
                Some(community) => {
                    let has_board = self.search.has_reached(community.board);
                    community.on_member(peer, for_leader, has_board, desk);
                }
                None if matches!(for_leader, ToPeer::Join(_)) => {
                    desk.tell(peer, task, ToPeer::Dismissed)
                }
                None => {}
            },
        }
    }
}
