//! Starting a host's agent, here or through the remote shell, and listening to it.

use super::territory::{Assignment, Territory};
use super::{Event, FORWARDED_SIGNALS};
use crate::channel::{Reader, Writer};
use anyhow::{Context, Result, anyhow, bail};
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, Interval, MissedTickBehavior};
use unisono_uapi::Rank;
use unisono_uapi::atlas::MachineId;
use unisono_uapi::launch::{FromAgent, GREETING, HEARTBEAT, Site};
use unisono_uapi::net::NetCard;

/// The most that a login script may print before the agent speaks.
const MOST_CHATTER: u64 = 1 << 20;
/// How long a remote shell that has closed its output gets to report its status.
const STATUS_PATIENCE: Duration = Duration::from_millis(200);

pub struct Host {
    pub name: String,
    pub machine: MachineId,
    /// In order. Spawned ones are added.
    pub ranks: Vec<u32>,
    /// Those of them whose processes have yet to end.
    pub running: usize,
    pub forwards: bool,
    /// Its gateway's port, once that is open.
    pub gateway: Option<NetCard>,
    pub agent: Writer,
    pub site: Option<Site>,
    /// The ways to log in that have not been tried, the next one last.
    pub logins: Vec<Vec<String>>,
    /// Whether it has had its orders to run ranks.
    pub is_briefed: bool,
    pub is_dismissed: bool,
    pub is_finished: bool,
}

/// How agents are started and watched.
pub struct Summons {
    pub rsh: Option<String>,
    pub events: UnboundedSender<Event>,
    pub wants_nics: bool,
    /// How long another host may be silent.
    pub timeout: Duration,
}

impl Summons {
    /// A hostfile names this host too, and a user may well have no way to log in to it.
    fn is_direct(&self, name: &str) -> bool {
        let own = rustix::system::uname();
        let own = own.nodename().to_string_lossy();
        let short = own.split('.').next().unwrap_or_default();
        let names = ["localhost", "127.0.0.1", "::1", &own, short];
        self.rsh.is_none() && names.iter().any(|it| it.eq_ignore_ascii_case(name))
    }
}

/// The command that starts an agent on the last of `hosts` by way of those before it, or with none here.
fn agent_command(hosts: &[String], summons: &Summons) -> Result<Command> {
    let own = std::env::current_exe().context("finding this program")?;
    let agent = [own.into(), "agent".into()].into_iter();
    let mut words: Vec<OsString> =
        agent.chain(summons.wants_nics.then(|| "--nics".into())).collect();
    for host in hosts.iter().rev() {
        let shell =
            shlex::split(summons.rsh.as_deref().unwrap_or("ssh")).filter(|words| !words.is_empty());
        let shell = shell.context("--rsh is empty, or has an unclosed quote")?;
        let quoted = shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?;
        let remote = OsString::from_vec([b"exec ", &*quoted].concat());
        words = shell.into_iter().map(Into::into).chain([host.into(), remote]).collect();
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    if hosts.is_empty() {
        command.process_group(0);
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
        assignment: Assignment,
        territory: &Territory,
        summons: &Summons,
    ) -> Result<Self> {
        let Assignment { machine, ranks, forwards } = assignment;
        let name = territory.name(machine).to_owned();
        let mut logins =
            if summons.is_direct(&name) { Vec::new() } else { territory.logins(machine) };
        Ok(Self {
            agent: summons.log_in(index, &name, &logins.pop().unwrap_or_default())?,
            running: ranks.len(),
            name,
            machine,
            ranks,
            forwards,
            gateway: None,
            site: None,
            logins,
            is_briefed: false,
            is_dismissed: false,
            is_finished: false,
        })
    }

    pub fn has(&self, rank: Rank) -> bool {
        self.ranks.binary_search(&rank.0).is_ok()
    }
}

impl Summons {
    /// Starts the agent of the host `name` by way of `hosts`, and returns the way to it.
    pub fn log_in(&self, index: usize, name: &str, hosts: &[String]) -> Result<Writer> {
        let (mut command, events) = (agent_command(hosts, self)?, self.events.clone());
        let program = command.as_std().get_program().to_owned();
        let mut child =
            command.spawn().with_context(|| format!("starting {}", program.display()))?;
        let (stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).context("the agent has no pipes")?;
        // This host cannot be gone, and its agent may be stopped for as long as its user likes.
        let timeout = (!hosts.is_empty()).then_some(self.timeout);
        let waiting = format!("still waiting for {name} to answer");
        tokio::spawn(async move {
            let pass_on = |message| drop(events.send(Event::Agent(index, message)));
            let ended = listen(stdout, Silence::new(timeout), waiting, pass_on).await;
            let _ =
                events.send(Event::AgentEnded(index, explain(ended, &mut child, &program).await));
        });
        Ok(Writer::new(stdin).0)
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
