//! Starting a host's agent, here or through the remote shell, and listening to it.

use super::{Event, FORWARDED_SIGNALS};
use crate::channel::{Reader, Writer};
use anyhow::{Context, Result, anyhow};
use std::ffi::OsString;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::mpsc::UnboundedSender;
use unisono_uapi::launch::{FromAgent, GREETING, Site};

/// The most that a login script may print before the agent speaks.
const MOST_CHATTER: u64 = 1 << 20;
/// How long a remote shell that has closed its output gets to report its status.
const STATUS_PATIENCE: Duration = Duration::from_millis(200);

pub struct Host {
    pub name: String,
    pub ranks: Range<u32>,
    pub agent: Writer,
    pub site: Option<Site>,
    pub is_finished: bool,
}

fn agent_command(name: &str, rsh: Option<&str>) -> Result<Command> {
    let own = std::env::current_exe().context("finding this program")?;
    let mut command;
    if name == "localhost" && rsh.is_none() {
        command = Command::new(own);
        command.arg("agent").process_group(0);
    } else {
        let words = shlex::split(rsh.unwrap_or("ssh")).filter(|words| !words.is_empty());
        let words = words.context("--rsh is empty, or has an unclosed quote")?;
        let quoted = shlex::bytes::try_quote(own.as_os_str().as_bytes())?;
        command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .arg(name)
            .arg(OsString::from_vec([b"exec ", &*quoted, b" agent"].concat()));
    }
    let tie = || {
        // The shell stays in the terminal's group to ask for a password, but must outlive a Ctrl-C.
        for signal in FORWARDED_SIGNALS.into_iter().filter(|&signal| signal != libc::SIGTERM) {
            // SAFETY: ignoring a signal installs no code.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?)
    };
    // SAFETY: the closure makes system calls only.
    unsafe { command.pre_exec(tie) };
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

impl Host {
    /// Starts the agent, whose messages come as events with `index`.
    pub fn start(
        index: usize,
        name: String,
        ranks: Range<u32>,
        rsh: Option<&str>,
        events: UnboundedSender<Event>,
    ) -> Result<Self> {
        let mut command = agent_command(&name, rsh)?;
        let program = command.as_std().get_program().to_owned();
        let mut child =
            command.spawn().with_context(|| format!("starting {}", program.display()))?;
        let (stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).context("the agent has no pipes")?;
        tokio::spawn(async move {
            let ended =
                listen(stdout, |message| drop(events.send(Event::Agent(index, message)))).await;
            let _ =
                events.send(Event::AgentEnded(index, explain(ended, &mut child, &program).await));
        });
        Ok(Self { name, ranks, agent: Writer::new(stdin).0, site: None, is_finished: false })
    }
}

/// Passes messages on. Returns whether the last was [`FromAgent::Finished`].
async fn listen(stdout: ChildStdout, mut pass_on: impl FnMut(FromAgent)) -> Result<bool> {
    let mut opening = BufReader::new(stdout).take(MOST_CHATTER);
    loop {
        let mut line = Vec::new();
        if opening.read_until(b'\n', &mut line).await? == 0 {
            return Ok(false);
        }
        let chatter = line.strip_suffix(GREETING);
        let _ = std::io::stderr().write_all(chatter.unwrap_or(&line));
        if chatter.is_some() {
            break;
        }
    }
    let mut reader = Reader::new(opening.into_inner());
    while let Some(message) = reader.next().await? {
        if matches!(message, FromAgent::Finished) {
            return Ok(true);
        }
        pass_on(message);
    }
    Ok(false)
}

async fn explain(ended: Result<bool>, child: &mut Child, program: &OsString) -> Result<()> {
    let status = tokio::time::timeout(STATUS_PATIENCE, child.wait()).await;
    match (ended?, status) {
        (true, _) => Ok(()),
        (false, Ok(Ok(status))) => Err(anyhow!("{} ended with {status}", program.display())),
        (false, _) => Err(anyhow!("its connection closed")),
    }
}
