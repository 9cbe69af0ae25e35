//! `unisono board`: the task board's commands, and its state machines on the wire.

mod client;
pub mod config;
mod local;
mod net;
mod process;
mod serve;
mod show;
mod simulate;
pub mod worker;

use anyhow::{Context, Result};
use client::{Access, Client};
use std::io::Write;
use std::path::{Path, PathBuf};
use unisono_board::file;
use unisono_board::message::Request;
use unisono_board::record::State;
use unisono_board::task::Task;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Keep tasks and results for workers to read
    Serve(serve::Options),
    /// Put a task on a board and print its number, or with --local run it here
    Submit(Submit),
    /// Show the tasks on the boards
    List {
        /// Print a line of JSON for each task
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Print a task's output. The status is 0 if it is solved, 3 if it has not ended, and else 1
    Result {
        /// The task's number
        #[arg(value_parser = client::parse_id)]
        task: unisono_board::task::TaskId,
        #[command(flatten)]
        view: show::View,
        #[command(flatten)]
        access: Access,
    },
    /// Call a task off, and kill its running commands
    Cancel {
        /// The task's number
        #[arg(value_parser = client::parse_id)]
        task: unisono_board::task::TaskId,
        #[command(flatten)]
        access: Access,
    },
    /// Run the workers and boards in virtual time, and say how well their time was used
    Simulate(simulate::Options),
    /// Print a key that opens the boards and nothing else, for those who may submit tasks
    Key(config::KeySource),
}

#[derive(clap::Args)]
struct Submit {
    /// The task, in TOML; - is standard input
    file: PathBuf,
    /// Run it now on this host, with no daemon, board or key
    #[arg(long, conflicts_with_all = ["boards", "key_file", "config"])]
    local: bool,
    /// How many processes run at a time [default: one for each CPU]
    #[arg(long, value_name = "N", requires = "local", value_parser = config::Slots::parse)]
    slots: Option<config::Slots>,
    #[command(flatten)]
    view: show::View,
    #[command(flatten)]
    access: Access,
}

fn read_task(path: &Path) -> Result<Task> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let mut task = file::parse(&crate::text_file::read(path)?, &name)?;
    if let Some(directory) = &mut task.setting.directory {
        let folder = path.parent().filter(|_| path.is_file() && !path.starts_with("/dev"));
        let whole =
            std::path::absolute(folder.unwrap_or(Path::new("")).join(".").join(&directory))?;
        *directory = whole.to_str().context("the path of its directory is not UTF-8")?.into();
    }
    Ok(task)
}

async fn submit(Submit { file, local, slots, mut view, access }: Submit) -> Result<i32> {
    let task = read_task(&file).with_context(|| file.display().to_string())?;
    let client = match local {
        true => local::start(&task, slots).await?,
        false => Client::new(access)?,
    };
    let (mut session, id, warnings) = client.submit(task).await?;
    warnings.iter().filter(|_| !local).for_each(|it| show::say(format_args!("warning: {it}")));
    view.wait |= local;
    if !view.wait {
        let line = if view.json { format!("{{\"task\":\"{id}\"}}") } else { id.to_string() };
        return Ok(writeln!(std::io::stdout(), "{line}").map(|()| 0)?);
    }
    if !local {
        show::say(format_args!("submitted task {id}"));
    }
    show::result(&mut session, id, &view).await
}

async fn obey(command: Command) -> Result<i32> {
    match command {
        Command::Serve(options) => serve::run(options).await.map(|()| 0),
        Command::Submit(options) => submit(options).await,
        Command::List { json, access } => show::list(&Client::new(access)?, json).await,
        Command::Result { task, view, access } => {
            show::result(&mut Client::new(access)?.find(task).await?, task, &view).await
        }
        Command::Cancel { task, access } => {
            let mut session = Client::new(access)?.find(task).await?;
            let entry = session.entry(Request::Cancel(task)).await?;
            show::say(show::summary(&entry));
            Ok((entry.state != State::Cancelled).into())
        }
        Command::Simulate(options) => simulate::run(&options).map(|()| 0),
        Command::Key(source) => {
            Ok(writeln!(std::io::stdout(), "{}", source.key()?.as_board_file()).map(|()| 0)?)
        }
    }
}

/// Does what the command line says, and returns the status to exit with.
pub async fn run(options: Options) -> Result<i32> {
    let is_unread = |error: &anyhow::Error| {
        error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|it| it.raw_os_error() == Some(libc::EPIPE))
    };
    // As a shell reports a command whose reader has had enough.
    obey(options.command)
        .await
        .or_else(|it| if is_unread(&it) { Ok(128 + libc::SIGPIPE) } else { Err(it) })
}
