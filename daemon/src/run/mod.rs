//! `unisono run`: starts an agent on each host, relays the job's news, and sees the job out.

mod console;
mod host;
pub mod host_list;
mod names;
mod options;
mod placement;
mod restart;
mod verdict;

pub use options::Options;

use anyhow::{Context, Result};
use console::Printer;
use host::{Host, Summons};
use names::Names;
use placement::{Place, Policy};
use restart::Ending;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::iter;
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::Instant;
use unisono::Settings;
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, Departure, Plan, ToRank};
use unisono_uapi::launch::{Exit, FromAgent, HostId, Orders, ToAgent};
use verdict::Verdict;

pub const FORWARDED_SIGNALS: [i32; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGTSTP,
    libc::SIGCONT,
];

/// After a failure, how long each step waits for the one before: first the other ranks may report
/// their errors, then they are asked to end, then killed, then given up on.
const ENDING: [(Duration, Option<i32>); 3] = [
    (Duration::from_secs(1), Some(libc::SIGTERM)),
    (Duration::from_secs(2), Some(libc::SIGKILL)),
    (Duration::from_secs(5), None),
];
/// Time for a stop signal to reach the agents before the launcher stops itself.
const STOP_DELAY: Duration = Duration::from_millis(100);

enum Event {
    Agent(usize, FromAgent),
    AgentEnded(usize, Result<()>),
    OutputFailed(io::Error),
}

struct Job {
    options: Arc<Options>,
    /// Whether an earlier launch has had the standard input.
    is_again: bool,
    /// Whether another launch would be against the user's will, or fail alike.
    is_final: bool,
    settings: Settings,
    environment: Vec<(OsString, OsString)>,
    hosts: Vec<Host>,
    printer: Printer,
    /// Present once the ranks have been started.
    input_taken: Option<std::sync::mpsc::Sender<()>>,
    cards: Vec<Option<Card>>,
    cards_missing: usize,
    notices: HashSet<String>,
    names: Names,
    verdict: Verdict,
    /// The status of a failure that is no rank's.
    own_failure: Option<i32>,
    /// The next step of [`ENDING`], and when it is due.
    ending: Option<(usize, Instant)>,
    interrupts: u32,
}

/// The signals that the launcher has got.
type Signals = mpsc::UnboundedReceiver<i32>;

/// Runs the job, and returns the status to exit with.
pub async fn run(options: Options) -> Result<i32> {
    let (sender, signals) = mpsc::unbounded_channel();
    for number in FORWARDED_SIGNALS.into_iter().filter(|&number| !is_nohup(number)) {
        let (mut arrivals, sender) = (signal(SignalKind::from_raw(number))?, sender.clone());
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && sender.send(number).is_ok() {}
        });
    }
    restart::persist(options.into(), signals).await
}

/// Starts the job once, and sees it out.
async fn launch(options: &Arc<Options>, signals: &mut Signals, is_again: bool) -> Result<Ending> {
    let (settings, environment) = options.environment()?;
    let blocks = options.blocks()?;
    let ranks = blocks.iter().map(|(_, block)| block.len()).sum();
    let (events, mut inbox) = mpsc::unbounded_channel();
    let summons = Summons {
        rsh: options.rsh.as_deref(),
        wants_nics: blocks.len() > 1 || options.place == Some(Place::Nic),
        timeout: settings.host_timeout,
    };
    let start = |(index, block)| Host::start(index, block, &summons, events.clone());
    let mut job = Job {
        hosts: blocks.into_iter().enumerate().map(start).collect::<Result<_>>()?,
        printer: Printer::start(events),
        input_taken: None,
        cards: vec![None; ranks],
        cards_missing: ranks,
        notices: HashSet::new(),
        names: Names::default(),
        verdict: Verdict::default(),
        own_failure: None,
        ending: None,
        interrupts: 0,
        environment,
        settings,
        options: options.clone(),
        is_again,
        is_final: false,
    };
    while job.hosts.iter().any(|host| !host.is_finished) {
        let due = job.ending.map_or_else(Instant::now, |(_, due)| due);
        tokio::select! {
            Some(event) = inbox.recv() => job.handle(event)?,
            Some(number) = signals.recv() => job.on_signal(number).await,
            () = tokio::time::sleep_until(due), if job.ending.is_some() => job.escalate(),
            () = job.names.due() => job.names.tick(&job.hosts),
        }
    }
    job.conclude(inbox, signals).await
}

/// Whether `number` is a hang-up that the caller has chosen to ignore.
fn is_nohup(number: i32) -> bool {
    // SAFETY: the handler that this replaces is never a function, and a real one follows.
    number == libc::SIGHUP && unsafe { libc::signal(number, libc::SIG_IGN) } == libc::SIG_IGN
}

impl Job {
    fn tell_agents(&self, message: &ToAgent) {
        self.hosts.iter().for_each(|host| host.agent.send(message));
    }

    fn announce_departure(&mut self, rank: Rank, departure: Departure) {
        self.names.forget(rank, &self.hosts);
        self.tell_agents(&ToAgent::Tell(ToRank::Left(rank, departure)));
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        let is_started = self.input_taken.is_some();
        match event {
            Event::Agent(index, message) => self.on_message(index, message)?,
            Event::AgentEnded(index, Ok(())) => self.hosts[index].is_finished = true,
            Event::AgentEnded(index, Err(error)) if !is_started => {
                return Err(
                    error.context(format!("cannot start an agent on {}", self.hosts[index].name))
                );
            }
            Event::AgentEnded(index, Err(error)) => {
                self.hosts[index].is_finished = true;
                self.printer
                    .say(format_args!("lost the agent on {}: {error:#}", self.hosts[index].name));
                for rank in self.hosts[index].ranks.clone() {
                    self.announce_departure(Rank(rank), Departure::CutOff);
                }
                // A rank may notice the host's silence just before the launcher does.
                let blamed = self.verdict.first_blamed();
                if blamed.is_some_and(|rank| self.hosts[index].ranks.contains(&rank.0)) {
                    self.own_failure.get_or_insert(crate::OWN_FAILURE);
                }
                self.note_own_failure(crate::OWN_FAILURE);
                self.end_unless_told_to_keep_going();
            }
            Event::OutputFailed(error) => self.on_output_failure(&error),
        }
        Ok(())
    }

    fn on_message(&mut self, index: usize, message: FromAgent) -> Result<()> {
        match message {
            FromAgent::Hello(site) => {
                self.hosts[index].site = Some(site);
                if self.hosts.iter().all(|host| host.site.is_some()) {
                    self.start_ranks()?;
                }
            }
            FromAgent::Card(rank, card) => {
                if let Some(slot @ None) = self.cards.get_mut(rank.index()) {
                    *slot = Some(card);
                    self.cards_missing -= 1;
                }
                if self.cards_missing == 0 && !self.cards.is_empty() {
                    let cards = self.cards.drain(..).flatten().collect();
                    self.tell_agents(&ToAgent::Tell(ToRank::Directory(cards)));
                }
            }
            FromAgent::Left(rank, how) => self.announce_departure(rank, how),
            FromAgent::Names(rank, message) => self.names.hear(rank, message, &self.hosts),
            FromAgent::Blames(rank, other) => self.verdict.note_blame(rank, other),
            FromAgent::Notice(text) if self.notices.insert(text.clone()) => self.printer.say(text),
            FromAgent::Output(rank, stream, bytes) => {
                self.printer.print(rank, stream, bytes, &self.hosts[index].agent)
            }
            FromAgent::InputTaken => {
                self.input_taken.iter().for_each(|taken| taken.send(()).unwrap_or(()))
            }
            // Once the launcher has begun to end ranks, their statuses are its own doing.
            FromAgent::Exited(rank, exit)
                if exit != Exit::Code(0) && self.ending.is_none_or(|(step, _)| step == 0) =>
            {
                if self.options.keep_going {
                    self.printer.say(format_args!(
                        "rank {rank} {}; the others go on",
                        verdict::describe(&exit)
                    ));
                }
                self.is_final |= matches!(exit, Exit::NotStarted(..));
                self.verdict.note_failure(rank, exit);
                self.end_unless_told_to_keep_going();
            }
            FromAgent::Alive
            | FromAgent::Exited(..)
            | FromAgent::Notice(_)
            | FromAgent::Finished => {}
        }
        Ok(())
    }

    fn start_ranks(&mut self) -> Result<()> {
        let sites: Vec<_> = self
            .hosts
            .iter()
            .filter_map(|host| Some((host.name.as_str(), host.site.as_ref()?, host.ranks.len())))
            .collect();
        let interface = self.settings.interfaces.first().map(String::as_str);
        let policy = Policy { bind: &self.options.bind, place: self.options.place, interface };
        let pins = policy.pin(&sites)?;
        let of_ranks = sites.iter().flat_map(|&(_, site, ranks)| iter::repeat_n(&site.host, ranks));
        let plan = Plan::new(unisono_drivers::random()?, HostId::number(of_ranks));
        let directory = std::env::current_dir().context("finding the working directory")?;
        for (host, (name, site, _)) in self.hosts.iter().zip(&sites) {
            let pins = &pins[host.ranks.start as usize..host.ranks.end as usize];
            if !self.options.quiet {
                let pinning = policy.describe(site, host.ranks.clone(), pins);
                self.printer.say(format_args!("{name}: {pinning}"));
            }
            let cpus = pins.iter().map(|pin| pin.iter().map(|cpu| cpu.number).collect());
            host.agent.send(&ToAgent::Start(Orders {
                plan: plan.clone(),
                ranks: host.ranks.clone().map(Rank).zip(cpus).collect(),
                command: self.options.command.clone(),
                environment: self.environment.clone(),
                directory: directory.clone().into(),
                is_watched: [io::stdout().is_terminal(), io::stderr().is_terminal()],
            }));
        }
        let first = &self.hosts[0].agent;
        self.input_taken = Some(if self.is_again {
            first.send(&ToAgent::Input(Vec::new()));
            std::sync::mpsc::channel().0
        } else {
            console::forward_input(first.clone())
        });
        Ok(())
    }

    async fn on_signal(&mut self, number: i32) {
        self.is_final |=
            [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&number);
        self.interrupts += u32::from(number == libc::SIGINT);
        if self.input_taken.is_some() {
            // A second Ctrl-C is for ranks that ignored the first.
            let is_repeated = number == libc::SIGINT && self.interrupts > 1;
            self.tell_agents(&ToAgent::Signal(if is_repeated { libc::SIGKILL } else { number }));
            if is_repeated {
                self.begin_ending();
            }
        } else if number != libc::SIGTSTP && number != libc::SIGCONT {
            (self.own_failure, self.is_final) = (Some(128 + number), true);
            self.hosts.clear();
        }
        if number == libc::SIGTSTP {
            tokio::time::sleep(STOP_DELAY).await;
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::STOP,
            );
        }
    }

    fn on_output_failure(&mut self, error: &io::Error) {
        if error.kind() == io::ErrorKind::BrokenPipe {
            self.fail(128 + libc::SIGPIPE);
        } else if self.own_failure.is_none() {
            self.printer.say(format_args!("cannot write the ranks' output: {error}"));
            self.fail(crate::OWN_FAILURE);
        }
    }

    fn fail(&mut self, status: i32) {
        self.is_final = true;
        self.note_own_failure(status);
        self.begin_ending();
    }

    fn note_own_failure(&mut self, status: i32) {
        if self.verdict.first().is_none() {
            self.own_failure.get_or_insert(status);
        }
    }

    fn end_unless_told_to_keep_going(&mut self) {
        if !self.options.keep_going {
            self.begin_ending();
        }
    }

    fn begin_ending(&mut self) {
        self.ending.get_or_insert_with(|| (0, Instant::now() + ENDING[0].0));
    }

    fn escalate(&mut self) {
        let Some((step, _)) = self.ending else { return };
        let Some(signal) = ENDING[step].1 else {
            for host in self.hosts.iter_mut().filter(|host| !host.is_finished) {
                host.is_finished = true;
                self.printer.say(format_args!("gave up waiting for {}'s ranks to end", host.name));
            }
            return;
        };
        self.tell_agents(&ToAgent::Signal(signal));
        self.tell_agents(&ToAgent::Signal(libc::SIGCONT));
        self.ending = Some((step + 1, Instant::now() + ENDING[step + 1].0));
    }

    async fn conclude(
        self,
        mut inbox: mpsc::UnboundedReceiver<Event>,
        signals: &mut Signals,
    ) -> Result<Ending> {
        let mut status = self.own_failure;
        if let (None, Some((rank, exit))) = (status, self.verdict.first()) {
            let host = self.hosts.iter().find(|host| host.ranks.contains(&rank.0));
            let place = host
                .filter(|_| self.options.names_hosts())
                .map(|host| format!(" on {}", host.name));
            self.printer.say(format_args!(
                "rank {rank}{} {}",
                place.unwrap_or_default(),
                verdict::describe(exit)
            ));
            status = Some(verdict::status(exit));
        }
        let is_mishap = status.is_some() && !self.is_final;
        let mut printed = std::pin::pin!(self.printer.finish());
        loop {
            tokio::select! {
                biased;
                Some(event) = inbox.recv() => match event {
                    Event::OutputFailed(error) if status.is_none() && error.kind() != io::ErrorKind::BrokenPipe => {
                        return Err(error).context("cannot write the ranks' output");
                    }
                    _ => {}
                },
                // A stalled reader must not make the launcher deaf.
                Some(number) = signals.recv() => if matches!(number, libc::SIGINT | libc::SIGTERM) {
                    return Ok(Ending { status: status.unwrap_or(128 + number), is_mishap: false });
                },
                () = &mut printed => return Ok(Ending { status: status.unwrap_or(0), is_mishap }),
            }
        }
    }
}
