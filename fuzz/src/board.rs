//! The task board: a board and a worker given any messages, and a board restored from any records.

use crate::*;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::time::Duration;
use unisono_board::board::Effects;
use unisono_board::message::*;
use unisono_board::record::{Change, Ending, Entry, Outcome};
use unisono_board::task::{Task, TaskId};
use unisono_board::worker::{Action, Event, RunId};
use unisono_board::{BEAT, Board, Time, Worker};

const BOARD: BoardId = BoardId(1);
const TASK: TaskId = TaskId(2);
const WORKER: u8 = 0;
/// No message leads to so many others.
const MOST_EVENTS: usize = 100_000;

/// What a connection brings, or time. A sender is the last byte of its address.
#[derive(Serialize, Deserialize)]
enum Step {
    Request(Request),
    ToBoard(u8, ToBoard),
    FromBoard(FromBoard),
    ToPeer(u8, TaskId, ToPeer),
    EndRun(Ending),
    Beats(u8),
}

/// A row of a store.
#[derive(Serialize, Deserialize)]
enum Record {
    Entry(Entry),
    Task(TaskId, Task),
    Outcome(TaskId, u32, Outcome),
}

fn address(last: u8) -> Address {
    ([192, 0, 2, last], 1).into()
}

fn outcome(ending: Ending) -> Outcome {
    Outcome::silent(ending, "worker".into(), Duration::from_secs(1))
}

fn task() -> Task {
    let text = "deadline = '1h'\nsubtask = [\n\
        { name = 'a', command = ['a'], work = 1, count = 3, backup = true },\n\
        { name = 'b', command = ['b'], work = 2, after = ['a'], ranks = 2 }]";
    unisono_board::file::parse(text, "task").unwrap()
}

/// A board and one worker, which answer each other at once.
struct Pair {
    now: Time,
    board: Board,
    worker: Worker,
    runs: VecDeque<RunId>,
    changes: Vec<Change>,
    /// What the worker has sent to others.
    said: Vec<ToPeer>,
}

impl Pair {
    fn new(board: Board) -> Self {
        let (worker, now) = (Worker::new(address(WORKER), 2), Duration::from_secs(1 << 31));
        let (runs, changes, said) = Default::default();
        let mut pair = Self { now, board, worker, runs, changes, said };
        pair.settle(Effects::default(), Some(Event::Reached(BOARD)));
        pair
    }

    fn settle(&mut self, mut effects: Effects, event: Option<Event>) {
        let mut events = VecDeque::from_iter(event);
        for _ in 0..MOST_EVENTS {
            self.changes.append(&mut effects.changes);
            let for_worker = effects.messages.drain(..).filter(|(to, _)| *to == address(WORKER));
            events.extend(for_worker.map(|(_, message)| Event::FromBoard(BOARD, message)));
            let Some(event) = events.pop_front() else { return };
            for action in self.worker.handle(self.now, event) {
                match action {
                    Action::ToBoard(_, it) => {
                        self.board.handle(self.now, address(WORKER), it, &mut effects)
                    }
                    Action::ToPeer(.., message) => self.said.push(message),
                    Action::Start(run, _) => self.runs.push_back(run),
                    Action::Stop(run) => {
                        events.push_back(Event::Ended(run, outcome(Ending::Signalled(9)).into()))
                    }
                }
            }
        }
        panic!("the board and the worker never come to rest");
    }

    fn take(&mut self, step: Step) {
        let (now, mut effects, mut event) = (self.now, Effects::default(), None);
        match step {
            Step::Request(Request::Submit(id, task)) => {
                _ = self.board.submit(now, id, task, &mut effects)
            }
            Step::Request(Request::Cancel(id)) => self.board.cancel(now, id, &mut effects),
            Step::Request(_) => self.board.forget_before(now, &mut effects),
            Step::ToBoard(from, message) => {
                self.board.handle(now, address(from), message, &mut effects)
            }
            Step::FromBoard(message) => event = Some(Event::FromBoard(BOARD, message)),
            Step::ToPeer(from, task, message) => {
                event = Some(Event::FromPeer(address(from), task, message))
            }
            Step::EndRun(ending) => {
                event = self.runs.pop_front().map(|run| Event::Ended(run, outcome(ending).into()))
            }
            Step::Beats(count) => (0..count % 16).for_each(|_| {
                let mut effects = Effects::default();
                self.now += BEAT;
                self.board.beat(&mut effects);
                self.settle(effects, Some(Event::Alarm));
            }),
        }
        self.settle(effects, event);
    }

    /// Lets the worker do what work there is.
    fn finish(&mut self) {
        for _ in 0..4 {
            self.take(Step::Beats(15));
            self.take(Step::EndRun(Ending::Exited(0)));
        }
    }
}

/// A pair that is part of the way through a task.
fn pair_at_work() -> Pair {
    let mut pair = Pair::new(Board::restore(BOARD, []).unwrap());
    pair.take(Step::Request(Request::Submit(TASK, task())));
    pair.take(Step::ToPeer(1, TASK, ToPeer::Join(1)));
    pair.take(Step::EndRun(Ending::Exited(0)));
    pair
}

fn conversations() -> Vec<Vec<u8>> {
    let Pair { board, said, .. } = pair_at_work();
    let (entry, done) = (board.entry(TASK).unwrap().clone(), outcome(Ending::Exited(0)));
    let notice =
        said.iter().find_map(|it| if let ToPeer::Invite(it) = it { Some(*it) } else { None });
    let post =
        Post { task: TASK, term: 1, notice, ready: 1, hands: 1, outcomes: vec![(0, done.clone())] };
    let (left, recorded, readers) = (entry.deadline, vec![(0, true)], vec![address(3)]);
    let charter = Charter { entry, task: task(), left, recorded, readers };
    let report = ToPeer::Report(2, done.into());
    let from_member =
        [ToPeer::Join(2), ToPeer::Pulse(vec![2]), report, ToPeer::Return(3), ToPeer::Heard(1)];
    let scripts: [Vec<Step>; 4] = [
        from_member.into_iter().map(|it| Step::ToPeer(1, TASK, it)).collect(),
        said.into_iter().map(|it| Step::ToPeer(1, TaskId(3), it)).collect(),
        [ToBoard::Read(2), ToBoard::Post(post), ToBoard::Claim(TASK)]
            .map(|it| Step::ToBoard(1, it))
            .into(),
        vec![
            Step::FromBoard(FromBoard::Granted(charter.into())),
            Step::Beats(3),
            Step::EndRun(Ending::TimedOut),
        ],
    ];
    let submit = || [Step::Request(Request::Submit(TASK, task()))];
    scripts.map(|script| join_values(submit().into_iter().chain(script))).into()
}

pub const BOARD_MESSAGES: Target = Target {
    name: "board_messages",
    run: |input| {
        let mut pair = Pair::new(Board::restore(BOARD, []).unwrap());
        let is_valid = for_each_value(input, |step| pair.take(step));
        pair.finish();
        assert!(
            Board::restore(BOARD, pair.changes).is_ok(),
            "the board stored what it cannot load"
        );
        is_valid
    },
    seeds: conversations,
};

pub const BOARD_RECORDS: Target = Target {
    name: "board_records",
    run: |input| {
        let mut changes = Vec::new();
        let is_valid = for_each_value(input, |record| {
            changes.push(match record {
                Record::Entry(entry) => Change::Entry(entry),
                Record::Task(id, task) => Change::Task(id, task),
                Record::Outcome(id, index, outcome) => Change::Outcome(id, index, outcome),
            });
        });
        let restored = Board::restore(BOARD, changes).map(|board| Pair::new(board).finish());
        is_valid && restored.is_ok()
    },
    seeds: || {
        let record = |change| match change {
            Change::Entry(entry) => Some(Record::Entry(entry)),
            Change::Task(id, task) => Some(Record::Task(id, task)),
            Change::Outcome(id, index, outcome) => Some(Record::Outcome(id, index, outcome)),
            Change::Forget(_) => None,
        };
        vec![join_values(pair_at_work().changes.into_iter().filter_map(record))]
    },
};
