//! Tasks and their results, for people and as JSON.

use super::client::{Client, Session};
use crate::status::table::table;
use anyhow::Result;
use serde_json::{Value, json};
use std::fmt::Display;
use std::io::{self, Write};
use std::time::SystemTime;
use unisono_board::message::{Reply, Request};
use unisono_board::record::{Ending, Entry, Outcome, State};
use unisono_board::task::{TaskId, show_time};

/// The exit status for a task that has not ended.
const UNFINISHED: i32 = 3;

#[derive(clap::Args)]
pub struct View {
    /// Wait until the task has ended, and print its result
    #[arg(long)]
    pub wait: bool,
    /// Print a line of JSON for each subtask, and last one for the task
    #[arg(long)]
    pub json: bool,
}

pub fn say(line: impl Display) {
    crate::node::log(format_args!("unisono: {line}"));
}

fn state(entry: &Entry) -> &'static str {
    match entry.state {
        State::Waiting => "waiting",
        State::Running => "running",
        State::Solved if entry.is_on_time() => "solved",
        State::Solved => "solved late",
        State::Failed => "failed",
        State::Cancelled => "cancelled",
    }
}

/// From its submission to its end, or to now.
fn took(entry: &Entry) -> String {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    show_time(entry.ended.unwrap_or_else(now).saturating_sub(entry.submitted))
}

pub fn summary(entry: &Entry) -> String {
    let Entry { id, name, subtasks, succeeded, failed, .. } = entry;
    let failures = match (failed, entry.state) {
        (0, State::Failed) => ", and one leader after another died".into(),
        (0, _) => String::new(),
        _ => format!(", {failed} failed"),
    };
    let counts = format!("{succeeded} of {subtasks} subtasks succeeded{failures}");
    format!("task {id} ({name}): {} after {}; {counts}", state(entry), took(entry))
}

fn entry_json(entry: &Entry, board: &str) -> Value {
    json!({
        "task": entry.id.to_string(),
        "name": entry.name,
        "board": board,
        "state": entry.state,
        "on_time": entry.ended.map(|_| entry.is_on_time()),
        "price": entry.price,
        "work_s": entry.work.as_secs_f64(),
        "deadline_s": entry.deadline.map(|it| it.as_secs_f64()),
        "submitted_s": entry.submitted.as_secs_f64(),
        "ended_s": entry.ended.map(|it| it.as_secs_f64()),
        "leaders": entry.term,
        "subtasks": entry.subtasks,
        "succeeded": entry.succeeded,
        "failed": entry.failed,
    })
}

fn outcome_json(name: &str, outcome: Option<&Outcome>) -> Value {
    let Some(outcome) = outcome else { return json!({ "subtask": name, "ending": null }) };
    json!({
        "subtask": name,
        "ending": outcome.ending.to_string(),
        "status": if let Ending::Exited(status) = outcome.ending { Some(status) } else { None },
        "worker": outcome.worker,
        "took_s": outcome.took.as_secs_f64(),
        "stdout": String::from_utf8_lossy(&outcome.stdout),
        "stderr": String::from_utf8_lossy(&outcome.stderr),
    })
}

/// Passes on a subtask's two streams, after a line that says how it failed.
fn print_outcome(name: &str, outcome: &Outcome) -> io::Result<()> {
    if !outcome.is_success() {
        let Outcome { ending, worker, took, .. } = outcome;
        say(format_args!("subtask {name} {ending}, on {worker} after {}", show_time(*took)));
    }
    io::stdout().write_all(&outcome.stdout)?;
    io::stdout().flush()?;
    let is_open = outcome.stderr.last().is_some_and(|&byte| byte != b'\n');
    io::stderr().write_all(&outcome.stderr)?;
    io::stderr().write_all(if is_open { b"\n" } else { b"" })
}

/// Prints a task's results in the order of its file, and returns the status to exit with.
pub async fn result(session: &mut Session, id: TaskId, view: &View) -> Result<i32> {
    let request = if view.wait { Request::Await(id) } else { Request::Find(id) };
    let (entry, mut next) = (session.entry(request).await?, 0);
    while next < entry.subtasks {
        let page = match session.exchange(&Request::Results(id, next)).await? {
            Reply::Results(page) if !page.is_empty() => page,
            other => return Err(session.unwanted(other)),
        };
        next += page.len() as u32;
        for (name, outcome) in page {
            if view.json {
                writeln!(io::stdout(), "{}", outcome_json(&name, outcome.as_ref()))?;
            } else if let Some(outcome) = outcome {
                print_outcome(&name, &outcome)?;
            }
        }
    }
    match view.json {
        true => writeln!(io::stdout(), "{}", entry_json(&entry, &session.board()))?,
        false => say(summary(&entry)),
    }
    Ok(match entry.state {
        State::Solved => 0,
        State::Failed | State::Cancelled => 1,
        State::Waiting | State::Running => UNFINISHED,
    })
}

async fn entries_of(session: Result<Session>) -> Result<Vec<(Entry, String)>> {
    let (mut session, mut entries, mut next) = (session?, Vec::new(), Some(0));
    while let Some(first) = next {
        let page = session.entries(Request::List(TaskId(first))).await?;
        next = page.last().and_then(|entry| entry.id.0.max(first).checked_add(1));
        entries.extend(page.into_iter().map(|entry| (entry, session.board())));
    }
    Ok(entries)
}

/// Prints the tasks of the boards that answer. It is a failure if any does not.
pub async fn list(client: &Client, as_json: bool) -> Result<i32> {
    let (mut rows, mut status) = (Vec::new(), 0);
    for session in client.sessions().join_all().await {
        match entries_of(session).await {
            Ok(entries) => rows.extend(entries),
            Err(error) => {
                say(format_args!("{error:#}"));
                status = crate::OWN_FAILURE;
            }
        }
    }
    rows.sort_by_key(|(entry, _)| entry.submitted);
    let text = if as_json {
        rows.iter().map(|(entry, board)| format!("{}\n", entry_json(entry, board))).collect()
    } else {
        let header = ["TASK", "NAME", "BOARD", "STATE", "DONE", "PRICE", "TIME", "DEADLINE"];
        let row = |(entry, board): &(Entry, String)| {
            let done = format!("{}/{}", entry.succeeded, entry.subtasks);
            let deadline = entry.deadline.map_or("-".into(), show_time);
            let (id, name, state) = (entry.id.to_string(), entry.name.clone(), state(entry).into());
            [id, name, board.clone(), state, done, entry.price.to_string(), took(entry), deadline]
        };
        table(header, rows.iter().map(row))
    };
    io::stdout().write_all(text.as_bytes())?;
    Ok(status)
}
