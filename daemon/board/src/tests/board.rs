use super::*;
use crate::Board;
use crate::board::{Effects, FIRST_BEATS};
use crate::message::*;
use crate::record::{Change, State};
use crate::task::TaskId;

const ID: TaskId = TaskId(7);

struct Bench {
    board: Board,
    effects: Effects,
}

impl Bench {
    fn with(task: Task) -> Self {
        let mut bench =
            Self { board: Board::restore(BoardId(1), []).unwrap(), effects: Effects::default() };
        bench.board.submit(seconds(0), ID, task, &mut bench.effects).unwrap();
        bench
    }

    fn ask(&mut self, worker: u16, message: ToBoard) -> Option<FromBoard> {
        self.board.handle(seconds(1), address(worker), message, &mut self.effects);
        std::mem::take(&mut self.effects.messages).pop().map(|(_, answer)| answer)
    }

    fn post(&mut self, term: u32, outcomes: Vec<(u32, Outcome)>) -> Option<FromBoard> {
        self.ask(
            term as u16,
            ToBoard::Post(Post { task: ID, term, notice: None, ready: 0, hands: 0, outcomes }),
        )
    }

    fn restart(&mut self) {
        self.board = Board::restore(BoardId(1), self.effects.changes.clone()).unwrap();
    }
}

#[test]
fn one_result_is_recorded_whoever_has_led_and_however_often_the_board_restarts() {
    let mut bench = Bench::with(task("", &["name = 'a'", "name = 'b', after = ['a']"]));
    assert!(matches!(bench.ask(1, ToBoard::Claim(ID)), Some(FromBoard::Granted(_))));
    let early = vec![(1, outcome(0, "early")), (9, outcome(0, "unknown"))];
    assert!(matches!(bench.post(1, early), Some(FromBoard::Recorded(ID, 0))));
    bench.post(1, vec![(0, outcome(0, "first"))]);

    bench.restart();
    assert!(matches!(bench.ask(2, ToBoard::Claim(ID)), Some(FromBoard::Taken(ID, None))));
    (0..FIRST_BEATS).for_each(|_| bench.board.beat(&mut bench.effects));
    let Some(FromBoard::Granted(charter)) = bench.ask(2, ToBoard::Claim(ID)) else { panic!() };
    assert_eq!((charter.entry.term, charter.recorded), (2, vec![(0, true)]));

    bench.restart();
    assert!(matches!(
        bench.post(1, vec![(1, outcome(1, "stale"))]),
        Some(FromBoard::Deposed(ID, 1))
    ));
    let last = vec![(0, outcome(1, "again")), (1, outcome(0, "second"))];
    assert!(matches!(bench.post(2, last), Some(FromBoard::Closed(ID))));
    let recorded = bench.effects.changes.iter().filter_map(|change| match change {
        Change::Outcome(_, _, outcome) => Some(&outcome.worker),
        _ => None,
    });
    assert_eq!(Vec::from_iter(recorded), ["first", "second"]);
    assert_eq!(bench.board.entry(ID).unwrap().state, State::Solved);
}

#[test]
fn a_task_is_added_once_checked_again_and_forgotten_only_after_its_end() {
    let sound = task("", &["name = 'a'"]);
    let Bench { mut board, mut effects } = Bench::with(sound.clone());
    board.submit(seconds(5), ID, sound.clone(), &mut effects).unwrap();
    let mut flawed = sound;
    flawed.subtasks[0].after.push(1);
    assert!(board.submit(seconds(5), TaskId(8), flawed, &mut effects).is_err());
    board.forget_before(seconds(100), &mut effects);
    assert_eq!(effects.changes.len(), 2);
    board.cancel(seconds(10), ID, &mut effects);
    board.forget_before(seconds(10), &mut effects);
    assert_eq!(board.entry(ID).unwrap().state, State::Cancelled);
    board.forget_before(seconds(11), &mut effects);
    assert_eq!(board.entry(ID), None);
}

#[test]
fn a_submitter_is_warned_of_what_todays_workers_cannot_do() {
    let mut bench = Bench::with(task("", &["name = 'a'"]));
    bench.ask(1, ToBoard::Read(2));
    let mut warnings = |head, subtask| {
        bench.board.submit(seconds(0), ID, task(head, &[subtask]), &mut bench.effects).unwrap()
    };
    assert!(warnings("deadline = 5", "name = 'a', count = 10").is_empty());
    assert!(warnings("deadline = 4", "name = 'a', count = 10")[0].ends_with("2 slots need 5s"));
    assert!(warnings("", "name = 'a', ranks = 3")[0].starts_with("a waits for a worker with 3"));
}

#[test]
fn a_notice_is_shown_to_one_reader_for_each_hand_until_it_is_passed_on() {
    let mut bench = Bench::with(task("", &["name = 'a'"]));
    assert!(matches!(bench.ask(1, ToBoard::Read(1)), Some(FromBoard::Best(Some(_)))));
    assert!(matches!(bench.ask(2, ToBoard::Read(1)), Some(FromBoard::Best(None))));
    assert!(matches!(bench.ask(1, ToBoard::Pass(ID)), Some(FromBoard::Fresh(_))));
}

#[test]
fn a_task_that_kills_every_leader_fails_in_the_end() {
    let mut bench = Bench::with(task("", &["name = 'a'"]));
    for leader in 1..=10 {
        assert!(matches!(bench.ask(leader, ToBoard::Claim(ID)), Some(FromBoard::Granted(_))));
        (0..FIRST_BEATS).for_each(|_| bench.board.beat(&mut bench.effects));
    }
    assert!(matches!(bench.ask(11, ToBoard::Claim(ID)), Some(FromBoard::Closed(ID))));
    assert_eq!(bench.board.entry(ID).unwrap().state, State::Failed);
}

#[test]
fn a_stored_task_is_not_held_to_todays_limits() {
    let mut bench = Bench::with(task("", &["name = 'a'"]));
    let Change::Task(_, stored) = &mut bench.effects.changes[0] else { panic!() };
    stored.name = "long".repeat(100);
    assert!(stored.check().is_err());
    bench.restart();
    assert!(matches!(bench.ask(1, ToBoard::Claim(ID)), Some(FromBoard::Granted(_))));
}

#[test]
fn a_task_whose_record_follows_its_end_is_not_offered_again() {
    let mut bench = Bench::with(task("", &["name = 'a'"]));
    let mut entry = bench.board.entry(ID).unwrap().clone();
    entry.ended = Some(seconds(1));
    bench.effects.changes.retain(|change| matches!(change, Change::Task(..)));
    bench.effects.changes.insert(0, Change::Entry(entry));
    bench.restart();
    assert!(matches!(bench.ask(1, ToBoard::Claim(ID)), Some(FromBoard::Closed(ID))));
}
