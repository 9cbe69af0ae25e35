use super::*;
use crate::Board;
use crate::message::BoardId;
use crate::record::{Change, Entry, State};
use crate::store::{Error, Store};
use crate::task::TaskId;

/// What `samples/version-1.redb` holds. It has every state and every ending.
fn sample() -> Vec<Change> {
    let head = "name = 'kept'\nprice = 2.5\ndeadline = 600\ndirectory = '/data'\nenv.MODE = 'fast'";
    let subtasks = [
        "name = 'a', count = 4, work = 2",
        "name = 'b', after = ['a.0'], ranks = 3, timeout = 9, backup = true",
    ];
    let task = task(head, &subtasks);
    let endings =
        [Ending::Exited(0), Ending::Signalled(9), Ending::TimedOut, Ending::NotRun("why".into())];
    let states = [State::Waiting, State::Running, State::Solved, State::Failed, State::Cancelled];
    let mut changes = Vec::new();
    for (number, state) in (0..).zip(states) {
        let (id, is_running) = (TaskId(number), state == State::Running);
        changes.push(Change::Task(id, task.clone()));
        for (index, ending) in (0..).zip(endings.clone()).filter(|_| is_running) {
            let silent = Outcome::silent(ending, "node1".into(), seconds(3));
            let outcome = Outcome { stdout: b"out\xff".into(), stderr: b"err".into(), ..silent };
            changes.push(Change::Outcome(id, index, outcome));
        }
        changes.push(Change::Entry(Entry {
            id,
            name: task.name.clone(),
            state,
            price: task.price,
            work: task.work(),
            submitted: seconds(1_800_000_000),
            deadline: task.deadline,
            ended: (number > 1).then_some(seconds(1_800_000_060)),
            term: number as u32,
            subtasks: 5,
            succeeded: is_running.into(),
            failed: 3 * u32::from(is_running),
        }));
    }
    changes
}

#[test]
fn a_store_of_version_1_opens_with_all_that_was_put_in() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/samples/version-1.redb"), &path).unwrap();
    let store = Store::open(&path, BoardId(0)).unwrap();
    assert_eq!(store.board(), BoardId(42));
    let board = Board::restore(store.board(), store.load().unwrap()).unwrap();
    for change in sample() {
        match change {
            Change::Entry(entry) => assert_eq!(board.entry(entry.id), Some(&entry)),
            Change::Task(id, task) => assert_eq!(store.task(id).unwrap(), Some(task)),
            Change::Outcome(id, index, outcome) => {
                assert_eq!(
                    store.results(id, index).unwrap()[0],
                    (format!("a.{index}"), Some(outcome))
                )
            }
            Change::Forget(_) => unreachable!(),
        }
    }
    store.commit(&[Change::Forget(TaskId(1))]).unwrap();
    assert!(store.results(TaskId(1), 0).unwrap().is_empty() && store.load().unwrap().len() == 5);
}

#[test]
fn a_later_format_or_another_file_is_refused_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    drop(Store::open(&path, BoardId(1)).unwrap());
    let database = redb::Database::open(&path).unwrap();
    let writing = database.begin_write().unwrap();
    writing
        .open_table(redb::TableDefinition::<&str, u64>::new("meta"))
        .unwrap()
        .insert("version", 2)
        .unwrap();
    writing.commit().unwrap();
    drop(database);
    assert!(matches!(Store::open(&path, BoardId(1)), Err(Error::Version(2))));

    for notes in ["my notes".into(), "my notes\n".repeat(1000)] {
        std::fs::write(&path, &notes).unwrap();
        assert!(matches!(Store::open(&path, BoardId(1)), Err(Error::Damaged(_))));
        assert_eq!(std::fs::read_to_string(&path).unwrap(), notes);
    }
}
