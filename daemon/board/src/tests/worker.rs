//! A few workers and boards with no delays, whose runs end when a test says so.

use super::*;
use crate::board::Effects;
use crate::message::BoardId;
use crate::record::State;
use crate::task::TaskId;
use crate::worker::{Action, Event, RunId};
use crate::{BEAT, Board, Time, Worker};
use std::collections::{BTreeMap, VecDeque};

struct Cluster {
    now: Time,
    boards: Vec<Board>,
    workers: BTreeMap<u16, Worker>,
    events: VecDeque<(u16, Event)>,
    running: Vec<(String, u16, RunId)>,
    starts: usize,
    are_boards_deaf: bool,
    /// A worker that can start nothing.
    sick: Option<u16>,
}

impl Cluster {
    /// Each task is on a board of its own.
    fn new(tasks: &[Task]) -> Self {
        let board = |(number, task): (u64, &Task)| {
            let mut board = Board::restore(BoardId(number), []).unwrap();
            board
                .submit(Time::ZERO, TaskId(number), task.clone(), &mut Effects::default())
                .unwrap();
            board
        };
        let boards = (0..).zip(tasks).map(board).collect();
        let (workers, events, running) = Default::default();
        Self {
            now: Time::ZERO,
            boards,
            workers,
            events,
            running,
            starts: 0,
            are_boards_deaf: false,
            sick: None,
        }
    }

    fn add_worker(&mut self, number: u16, slots: u32) {
        self.workers.insert(number, Worker::new(address(number), slots));
        let boards = 0..self.boards.len() as u64;
        self.events.extend(boards.map(|board| (number, Event::Reached(BoardId(board)))));
        self.settle();
    }

    fn on_board(&mut self, board: usize, act: impl FnOnce(&mut Board, &mut Effects)) {
        let mut effects = Effects::default();
        act(&mut self.boards[board], &mut effects);
        let event = |message| Event::FromBoard(BoardId(board as u64), message);
        self.events.extend(effects.messages.into_iter().map(|(to, it)| (to.port(), event(it))));
    }

    fn settle(&mut self) {
        while let Some((number, event)) = self.events.pop_front() {
            let (now, from) = (self.now, address(number));
            let Some(worker) = self.workers.get_mut(&number) else { continue };
            for action in worker.handle(now, event) {
                match action {
                    Action::ToBoard(..) if self.are_boards_deaf => {}
                    Action::ToBoard(BoardId(board), message) => {
                        self.on_board(board as usize, |it, out| it.handle(now, from, message, out))
                    }
                    Action::ToPeer(to, task, message) => {
                        self.events.push_back((to.port(), Event::FromPeer(from, task, message)))
                    }
                    Action::Start(id, _) if self.sick == Some(number) => {
                        let outcome =
                            Outcome { ending: Ending::NotRun("".into()), ..outcome(0, "") };
                        self.events.push_back((number, Event::Ended(id, outcome.into())));
                    }
                    Action::Start(id, run) => {
                        self.starts += 1;
                        self.running.push((run.subtask.name, number, id));
                    }
                    Action::Stop(id) => {
                        self.running.retain(|it| (it.1, it.2) != (number, id));
                        self.events.push_back((number, Event::Ended(id, outcome(9, "").into())));
                    }
                }
            }
        }
    }

    fn wait(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(BEAT) as u32 {
            self.now += BEAT;
            (0..self.boards.len()).for_each(|board| self.on_board(board, Board::beat));
            self.events.extend(self.workers.keys().map(|&number| (number, Event::Alarm)));
            self.settle();
        }
    }

    /// Ends the latest run of a subtask.
    fn finish(&mut self, name: &str) {
        let place = self.running.iter().rposition(|it| it.0 == name).unwrap();
        let (_, worker, id) = self.running.remove(place);
        self.events.push_back((worker, Event::Ended(id, outcome(0, "").into())));
        self.settle();
    }

    fn kill_runner_of(&mut self, name: &str) {
        let worker = self.running.iter().find(|it| it.0 == name).unwrap().1;
        self.workers.remove(&worker);
        self.running.retain(|it| it.1 != worker);
    }

    fn names(&self) -> String {
        let mut names: Vec<_> = self.running.iter().map(|it| &*it.0).collect();
        names.sort_unstable();
        names.join(" ")
    }

    fn state(&self) -> State {
        self.boards[0].entry(TaskId(0)).unwrap().state
    }
}

#[test]
fn a_worker_takes_the_best_price_for_the_work_on_any_board() {
    let mut cluster = Cluster::new(&[
        task("price = 50", &["name = 'dear', work = 100"]),
        task("price = 2", &["name = 'best', work = 1"]),
        task("price = 10", &["name = 'fair', work = 10"]),
    ]);
    cluster.add_worker(1, 1);
    for name in ["best", "fair", "dear"] {
        assert_eq!(cluster.names(), name);
        cluster.finish(name);
    }
}

#[test]
fn a_community_grows_until_it_can_meet_its_deadline_and_again_when_a_member_slows() {
    let mut cluster = Cluster::new(&[
        task("price = 1\ndeadline = 100", &["name = 'due', count = 20, work = 10"]),
        task("price = 9000", &["name = 'rich', count = 20, work = 100"]),
    ]);
    (1..=8).for_each(|number| cluster.add_worker(number, 1));
    assert_eq!(cluster.names().matches("due").count(), 3, "{}", cluster.names());
    cluster.wait(seconds(25));
    for index in 0..5 {
        cluster.finish(&format!("rich.{index}"));
        cluster.wait(seconds(1));
    }
    assert_eq!(cluster.names().matches("due").count(), 8, "{}", cluster.names());
}

#[test]
fn a_dead_member_is_replaced_and_a_new_leader_adopts_what_is_running() {
    let mut cluster = Cluster::new(&[task("", &["name = 'a', count = 4, work = 60"])]);
    (1..=7).for_each(|number| cluster.add_worker(number, 1));
    cluster.finish("a.3");
    // The first subtask runs on the leader.
    for (name, starts) in [("a.1", 5), ("a.0", 6)] {
        cluster.kill_runner_of(name);
        cluster.wait(seconds(6));
        assert_eq!((cluster.names(), cluster.starts), ("a.0 a.1 a.2".into(), starts));
    }
    ["a.0", "a.1", "a.2"].into_iter().for_each(|name| cluster.finish(name));
    assert_eq!(cluster.state(), State::Solved);
    cluster.wait(seconds(1));
    assert!(cluster.workers.values().all(|worker| worker.alarm().is_none()));
}

#[test]
fn a_leader_that_was_only_stopped_hands_over_and_nothing_runs_twice() {
    let mut cluster = Cluster::new(&[task("", &["name = 'a', count = 3, work = 60"])]);
    (1..=5).for_each(|number| cluster.add_worker(number, 1));
    cluster.wait(BEAT);
    let leader = cluster.workers.remove(&1).unwrap();
    cluster.wait(6 * BEAT);
    assert_eq!(cluster.boards[0].entry(TaskId(0)).unwrap().term, 2);
    cluster.workers.insert(1, leader);
    cluster.wait(seconds(10));
    assert_eq!((cluster.names(), cluster.starts), ("a.0 a.1 a.2".into(), 3));
    ["a.0", "a.1", "a.2"].into_iter().for_each(|name| cluster.finish(name));
    assert_eq!(cluster.state(), State::Solved);
}

#[test]
fn results_that_a_dead_leader_had_not_stored_come_again_from_its_members() {
    let subtasks = ["name = 'long', work = 99", "name = 'b', after = ['a']", "name = 'a'"];
    let mut cluster = Cluster::new(&[task("", &subtasks)]);
    (1..=3).for_each(|number| cluster.add_worker(number, 1));
    cluster.wait(BEAT);
    cluster.are_boards_deaf = true;
    ["a", "b"].into_iter().for_each(|name| cluster.finish(name));
    cluster.kill_runner_of("long");
    cluster.are_boards_deaf = false;
    cluster.wait(seconds(4));
    cluster.finish("long");
    assert_eq!((cluster.state(), cluster.starts), (State::Solved, 4));
}

#[test]
fn a_worker_that_can_start_nothing_fails_a_task_only_if_there_is_no_other() {
    let start = |workers| {
        let mut cluster = Cluster::new(&[task("", &["name = 'a', count = 3, work = 60"])]);
        cluster.sick = Some(1);
        (1..=workers).for_each(|number| cluster.add_worker(number, 1));
        cluster.wait(seconds(2));
        cluster
    };
    assert_eq!(start(1).state(), State::Failed);
    let mut cluster = start(2);
    for _ in 0..3 {
        cluster.wait(seconds(20));
        cluster.finish(&cluster.names());
    }
    assert_eq!(cluster.state(), State::Solved);
}

#[test]
fn only_a_subtask_that_allows_it_gets_a_backup_and_the_loser_is_stopped() {
    let mut cluster =
        Cluster::new(&[task("", &["name = 'once'", "name = 'twice', backup = true"])]);
    (1..=5).for_each(|number| cluster.add_worker(number, 1));
    cluster.wait(seconds(30));
    assert_eq!(cluster.names(), "once twice twice");
    cluster.finish("twice");
    assert_eq!(cluster.names(), "once");
}

#[test]
fn a_subtask_that_kills_every_member_fails_in_the_end() {
    let mut cluster = Cluster::new(&[task("", &["name = 'long', work = 99", "name = 'poison'"])]);
    (1..=9).for_each(|number| cluster.add_worker(number, 1));
    cluster.wait(seconds(1));
    while cluster.names().contains("poison") {
        cluster.kill_runner_of("poison");
        cluster.wait(seconds(6));
    }
    cluster.finish("long");
    assert_eq!((cluster.state(), cluster.workers.len()), (State::Failed, 4));
}

#[test]
fn a_worker_gathers_slots_for_a_better_subtask_with_ranks() {
    let mut cluster = Cluster::new(&[
        task(
            "price = 1000",
            &["name = 'first', work = 9", "name = 'wide', ranks = 3, after = ['first']"],
        ),
        task("", &["name = 'small', count = 9, work = 9"]),
    ]);
    cluster.add_worker(1, 3);
    assert_eq!(cluster.names(), "first small.0 small.1");
    for name in ["first", "small.0", "small.1"] {
        cluster.wait(seconds(2));
        cluster.finish(name);
    }
    assert_eq!(cluster.names(), "wide");
}
