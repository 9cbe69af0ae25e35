//! Tests of the file, the store, the state machines one message at a time, and whole simulations.

mod board;
mod file;
mod sim;
mod store;
mod worker;

use crate::message::Address;
use crate::record::{Ending, Outcome};
use crate::task::Task;
use std::time::Duration;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn address(port: u16) -> Address {
    ([127, 0, 0, 1], port).into()
}

/// A task file with a subtask on each line, from line 2 on.
fn text(head: &str, subtasks: &[&str]) -> String {
    let line = |fields: &&str| format!("{{ command = ['work', '{{index}}'], {fields} }},\n");
    format!("subtask = [\n{}]\n{head}", subtasks.iter().map(line).collect::<String>())
}

fn task(head: &str, subtasks: &[&str]) -> Task {
    crate::file::parse(&text(head, subtasks), "test").unwrap()
}

fn outcome(status: i32, worker: &str) -> Outcome {
    Outcome::silent(Ending::Exited(status), worker.into(), seconds(1))
}
