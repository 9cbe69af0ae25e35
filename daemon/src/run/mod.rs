//! `unisono run`: starts an agent on each host, relays the job's news, and sees the job out.

mod console;
mod ending;
mod guests;
mod host;
pub mod host_list;
mod names;
mod news;
mod options;
mod placement;
mod restart;
mod signals;
mod start;
mod territory;
mod traffic;
mod verdict;

pub use options::Options;
pub use signals::FORWARDED_SIGNALS;

use anyhow::Result;
use console::Printer;
use guests::Guests;
use host::{Host, Summons};
use names::Names;
use news::News;
use placement::Place;
use restart::Ending;
use signals::Signals;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use territory::Territory;
use tokio::sync::mpsc;
use tokio::time::Instant;
use traffic::Traffic;
use unisono::Settings;
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, Departure};
use unisono_uapi::launch::{Exit, FromAgent, ToAgent};
use verdict::Verdict;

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
    /// The ranks that start together.
    size: u32,
    /// Its id and key derive from this.
    secret: [u8; 40],
    territory: Territory,
    summons: Summons,
    hosts: Vec<Host>,
    printer: Printer,
    /// Present once the ranks have been started.
    briefing: Option<start::Briefing>,
    news: Vec<News>,
    /// The ranks that have joined, and not left.
    present: HashSet<Rank>,
    guests: Guests,
    traffic: Option<Traffic>,
    input_taken: Option<std::sync::mpsc::Sender<()>>,
    cards: Vec<Option<Card>>,
    cards_missing: usize,
    notices: HashSet<String>,
    names: Names,
    verdict: Verdict,
    /// The status of a failure that is no rank's.
    own_failure: Option<i32>,
    /// The next step in ending the ranks, and when it is due.
    ending: Option<(usize, Instant)>,
    interrupts: u32,
}

/// Runs the job, and returns the status to exit with.
pub async fn run(options: Options) -> Result<i32> {
    restart::persist(options.into(), signals::listen()?).await
}

/// Starts the job once, and sees it out.
async fn launch(options: &Arc<Options>, signals: &mut Signals, is_again: bool) -> Result<Ending> {
    let (settings, environment) = options.environment()?;
    let (territory, assignments) = Territory::survey(options, settings.driver)?;
    let traffic = options.record_traffic.as_deref().map(Traffic::new).transpose()?;
    let ranks = assignments.iter().map(|it| it.ranks.len()).sum();
    let (events, mut inbox) = mpsc::unbounded_channel();
    let summons = Summons {
        rsh: options.rsh.clone(),
        events: events.clone(),
        wants_nics: assignments.len() > 1 || options.place == Some(Place::Nic),
        timeout: settings.host_timeout,
    };
    let start = |(index, assignment)| Host::start(index, assignment, &territory, &summons);
    let mut job = Job {
        hosts: assignments.into_iter().enumerate().map(start).collect::<Result<_>>()?,
        size: ranks as u32,
        secret: unisono_drivers::random()?,
        territory,
        summons,
        printer: Printer::start(events),
        briefing: None,
        news: Vec::new(),
        present: HashSet::new(),
        guests: Guests::default(),
        traffic,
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
            () = job.guests.due() => job.hurry_guests(),
        }
    }
    job.conclude(inbox, signals).await
}

impl Job {
    fn tell_agents(&self, message: &ToAgent) {
        self.hosts.iter().for_each(|host| host.agent.send(message));
    }

    /// Lets go of each agent whose ranks have ended, and of gateways once all ranks have.
    fn dismiss_idle_agents(&mut self) {
        let is_over = self.hosts.iter().all(|host| host.running == 0);
        for host in self.hosts.iter_mut().filter(|it| it.running == 0 && (is_over || !it.forwards))
        {
            if !std::mem::replace(&mut host.is_dismissed, true) {
                host.agent.send(&ToAgent::Dismiss);
                // Its login may never end.
                host.is_finished |= host.site.is_none();
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Agent(index, message) => self.on_message(index, message)?,
            Event::AgentEnded(index, Ok(())) => self.hosts[index].is_finished = true,
            Event::AgentEnded(index, Err(error)) => self.on_lost_agent(index, error)?,
            Event::OutputFailed(error) => self.on_output_failure(&error),
        }
        Ok(())
    }

    fn on_lost_agent(&mut self, index: usize, error: anyhow::Error) -> Result<()> {
        let host = &mut self.hosts[index];
        let name = host.name.clone();
        if let Some(login) = host.logins.pop_if(|_| host.site.is_none() && !host.is_dismissed) {
            let gateways = login[..login.len() - 1].join(" and ");
            self.printer.say(format_args!("logging in to {name} through {gateways}, as {error:#}"));
            host.agent = self.summons.log_in(index, &name, &login)?;
            return Ok(());
        }
        let not_started = format!("cannot start an agent on {name}");
        if self.briefing.is_none() && !host.ranks.is_empty() {
            return Err(error.context(not_started));
        }
        let was_only_forwarding = host.forwards && host.running == 0;
        (host.is_finished, host.running) = (true, 0);
        let (ranks, what) =
            (host.ranks.clone(), if host.forwards { "gateway" } else { "agent on" });
        let lost = format!("lost the {what} {name}: {error:#}");
        let why = if host.site.is_some() { lost } else { format!("{not_started}: {error:#}") };
        self.printer.say(&why);
        self.lose_guests_of(index, &why);
        self.dismiss_idle_agents();
        if was_only_forwarding || !ranks.iter().any(|&rank| self.is_member(Rank(rank))) {
            return self.start_if_ready();
        }
        ranks.into_iter().for_each(|rank| self.announce_departure(Rank(rank), Departure::CutOff));
        // A rank may notice the host's silence just before the launcher does.
        if self.verdict.first_blamed().is_some_and(|rank| self.hosts[index].has(rank)) {
            self.own_failure.get_or_insert(crate::OWN_FAILURE);
        }
        self.note_own_failure(crate::OWN_FAILURE);
        self.end_unless_told_to_keep_going();
        Ok(())
    }

    fn on_exit(&mut self, index: usize, rank: Rank, exit: Exit) {
        self.hosts[index].running = self.hosts[index].running.saturating_sub(1);
        if !self.is_member(rank) {
            self.mourn_guest(rank, &exit);
        // Once the launcher has begun to end ranks, their statuses are its own doing.
        } else if exit != Exit::Code(0) && self.ending.is_none_or(|(step, _)| step == 0) {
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
        if self.hosts[index].running == 0 {
            self.dismiss_idle_agents();
        }
    }

    fn on_message(&mut self, index: usize, message: FromAgent) -> Result<()> {
        match message {
            FromAgent::Hello(site) => self.on_hello(index, site)?,
            FromAgent::Gateway(card) => {
                self.hosts[index].gateway = Some(card);
                self.start_if_ready()?;
            }
            FromAgent::Card(rank, card) if rank.0 < self.size => self.on_card(rank, card),
            FromAgent::Card(guest, card) => self.introduce_guest(index, guest, card),
            FromAgent::Spawn(parent, spawn, timeout) => self.spawn(parent, spawn, timeout),
            FromAgent::Met(rank, guest) => self.note_meeting(rank, Some(guest)),
            FromAgent::Traffic(rank, sent) => {
                self.traffic.as_mut().map_or((), |traffic| traffic.add(rank, sent))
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
            FromAgent::Exited(rank, exit) => self.on_exit(index, rank, exit),
            FromAgent::Alive | FromAgent::Notice(_) | FromAgent::Finished => {}
        }
        Ok(())
    }
}
