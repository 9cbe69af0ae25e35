//! Starting a host's agent, here or through the remote shell, and listening to it.

use super::host_list::Block;
use super::{Event, FORWARDED_SIGNALS};
use crate::channel::{Reader, Writer};
use anyhow::{Context, Result, anyhow, bail};
use std::ffi::OsString;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, Interval, MissedTickBehavior};
use unisono_uapi::launch::{FromAgent, GREETING, HEARTBEAT, Site};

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

/// How agents are started and watched.
pub struct Summons<'a> {
    pub rsh: Option<&'a str>,
    pub wants_nics: bool,
    /// How long another host may be silent.
    pub timeout: Duration,
}

impl Summons<'_> {
    /// A hostfile names this host too, and a user may well have no way to log in to it.
    fn is_direct(&self, name: &str) -> bool {
        let own = rustix::system::uname();
        let own = own.nodename().to_string_lossy();
        let short = own.split('.').next().unwrap_or_default();
        let names = ["localhost", "127.0.0.1", "::1", &own, short];
        self.rsh.is_none() && names.iter().any(|it| it.eq_ignore_ascii_case(name))
    }
}

fn agent_command(name: &str, summons: &Summons) -> Result<Command> {
    let own = std::env::current_exe().context("finding this program")?;
    let arguments = if summons.wants_nics { "agent --nics" } else { "agent" };
    let mut command;
    if summons.is_direct(name) {
        command = Command::new(own);
        command.args(arguments.split(' ')).process_group(0);
    } else {
        let words = shlex::split(summons.rsh.unwrap_or("ssh")).filter(|words| !words.is_empty());
        let words = words.context("--rsh is empty, or has an unclosed quote")?;
        let quoted = shlex::bytes::try_quote(own.as_os_str().as_bytes())?;
        command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .arg(name)
            .arg(OsString::from_vec([b"exec ", &*quoted, b" ", arguments.as_bytes()].concat()));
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
        (name, ranks): Block,
        summons: &Summons,
        events: UnboundedSender<Event>,
    ) -> Result<Self> {
        let mut command = agent_command(&name, summons)?;
        let program = command.as_std().get_program().to_owned();
        let mut child =
            command.spawn().with_context(|| format!("starting {}", program.display()))?;
        let (stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).context("the agent has no pipes")?;
        // This host cannot be gone, and its agent may be stopped for as long as its user likes.
        let timeout = (!summons.is_direct(&name)).then_some(summons.timeout);
        let waiting = format!("still waiting for {name} to answer");
        tokio::spawn(async move {
            let pass_on = |message| drop(events.send(Event::Agent(index, message)));
            let ended = listen(stdout, Silence::new(timeout), waiting, pass_on).await;
            let _ =
                events.send(Event::AgentEnded(index, explain(ended, &mut child, &program).await));
        });
        Ok(Self { name, ranks, agent: Writer::new(stdin).0, site: None, is_finished: false })
    }
}

/// Measures silence in the launcher's own ticks, so that time it spent stopped counts against nobody.
struct Silence {
    timeout: Option<Duration>,
    ticks: Interval,
    lasted: Duration,
}

impl Silence {
    fn new(timeout: Option<Duration>) -> Self {
        let mut ticks = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { timeout, ticks, lasted: Duration::ZERO }
    }

    /// Resolves at the next tick, with the timeout if the silence has reached it.
    async fn tick(&mut self) -> Option<Duration> {
        let Some(timeout) = self.timeout else { return std::future::pending().await };
        self.ticks.tick().await;
        self.lasted += HEARTBEAT;
        (self.lasted >= timeout).then_some(timeout)
    }
}

/// Shows what the login prints until the agent speaks. Returns false if it never does.
async fn skip_chatter(stdout: &mut BufReader<ChildStdout>) -> Result<bool> {
    let mut opening = stdout.take(MOST_CHATTER);
    loop {
        let mut line = Vec::new();
        if opening.read_until(b'\n', &mut line).await? == 0 {
            return Ok(false);
        }
        let chatter = line.strip_suffix(GREETING);
        let _ = std::io::stderr().write_all(chatter.unwrap_or(&line));
        if chatter.is_some() {
            return Ok(true);
        }
    }
}

/// Passes messages on. Returns whether the last was [`FromAgent::Finished`].
async fn listen(
    stdout: ChildStdout,
    mut silence: Silence,
    waiting: String,
    mut pass_on: impl FnMut(FromAgent),
) -> Result<bool> {
    let mut stdout = BufReader::new(stdout);
    let impatience = async {
        let timeout = loop {
            if let Some(timeout) = silence.tick().await {
                break timeout;
            }
        };
        // With a terminal, the remote shell may be waiting for a password.
        if std::fs::File::open("/dev/tty").is_err() {
            return timeout;
        }
        pass_on(FromAgent::Notice(waiting));
        std::future::pending().await
    };
    tokio::select! {
        is_greeted = skip_chatter(&mut stdout) => if !is_greeted? { return Ok(false) },
        timeout = impatience => bail!("no answer in {timeout:?} (--host-timeout-s sets the limit)"),
    }
    let mut reader = Reader::new(stdout);
    silence.lasted = Duration::ZERO;
    loop {
        let unread = reader.unread_len();
        tokio::select! {
            biased;
            message = reader.next() => match message? {
                None => return Ok(false),
                Some(FromAgent::Finished) => return Ok(true),
                Some(message) => pass_on(message),
            },
            // Part of a long message, on a slow link, is a sign of life too.
            timeout = silence.tick() => match timeout {
                _ if reader.unread_len() != unread => {}
                None => continue,
                Some(timeout) => bail!(
                    "the host has been silent for {timeout:?} (--host-timeout-s sets the limit)"
                ),
            },
        }
        silence.lasted = Duration::ZERO;
    }
}

async fn explain(ended: Result<bool>, child: &mut Child, program: &OsString) -> Result<()> {
    let is_finished = ended?;
    match (is_finished, tokio::time::timeout(STATUS_PATIENCE, child.wait()).await) {
        (true, _) => Ok(()),
        (false, Ok(Ok(status))) => Err(anyhow!("{} ended with {status}", program.display())),
        (false, _) => Err(anyhow!("its connection closed")),
    }
}
