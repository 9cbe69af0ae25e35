//! `unisono run`: starts an agent on each host, relays the job's news, and sees the job out.

mod console;
mod guests;
mod host;
pub mod host_list;
mod names;
mod options;
mod placement;
mod restart;
mod start;
mod territory;
mod traffic;
mod verdict;

pub use options::Options;

use anyhow::{Context, Result};
use console::Printer;
use guests::Guests;
use host::{Host, Summons};
use names::Names;
use placement::Place;
use restart::Ending;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use territory::Territory;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::Instant;
use traffic::Traffic;
use unisono::Settings;
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, Departure, ToRank};
use unisono_uapi::launch::{Exit, FromAgent, HostId, ToAgent};
use unisono_uapi::named::PeerNews;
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

/// Something that every rank is told, also one that is spawned later.
struct News {
    message: ToRank,
    /// The host of the rank that has come.
    about: Option<HostId>,
}

impl News {
    fn tell(&self, host: &Host) {
        let mut message = self.message.clone();
        if let ToRank::Peer(PeerNews::Came { is_near, .. }) = &mut message {
            *is_near = self.about.as_ref() == host.site.as_ref().map(|site| &site.host);
        }
        host.agent.send(&ToAgent::Tell(message));
    }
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

/// Whether `number` is a hang-up that the caller has chosen to ignore.
fn is_nohup(number: i32) -> bool {
    // SAFETY: the handler that this replaces is never a function, and a real one follows.
    number == libc::SIGHUP && unsafe { libc::signal(number, libc::SIG_IGN) } == libc::SIG_IGN
}

impl Job {
    fn tell_agents(&self, message: &ToAgent) {
        self.hosts.iter().for_each(|host| host.agent.send(message));
    }

    fn publish(&mut self, news: News) {
        self.hosts
            .iter()
            .filter(|host| host.is_briefed || host.forwards)
            .for_each(|host| news.tell(host));
        self.news.push(news);
    }

    fn announce_departure(&mut self, rank: Rank, departure: Departure) {
        self.names.forget(rank, &self.hosts);
        if self.is_member(rank) {
            self.present.remove(&rank);
            self.publish(News { message: ToRank::Left(rank, departure), about: None });
            self.note_meeting(rank, None);
        }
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

    fn on_card(&mut self, rank: Rank, card: Card) {
        if let Some(slot @ None) = self.cards.get_mut(rank.index()) {
            *slot = Some(card);
            self.cards_missing -= 1;
            self.present.insert(rank);
        }
        if self.cards_missing == 0 && !self.cards.is_empty() {
            let cards = self.cards.drain(..).flatten().collect();
            self.publish(News { message: ToRank::Directory(cards), about: None });
            self.traffic.iter_mut().for_each(Traffic::begin);
        }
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

    async fn on_signal(&mut self, number: i32) {
        self.is_final |=
            [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&number);
        if self.is_final {
            self.turn_away_waiting_guests();
        }
        self.interrupts += u32::from(number == libc::SIGINT);
        if self.briefing.is_some() {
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
        self.turn_away_waiting_guests();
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
        mut self,
        mut inbox: mpsc::UnboundedReceiver<Event>,
        signals: &mut Signals,
    ) -> Result<Ending> {
        let mut status = self.own_failure;
        if let (None, Some((rank, exit))) = (status, self.verdict.first()) {
            let host = self.hosts.iter().find(|host| host.has(*rank));
            let place = host
                .filter(|_| self.options.host_flag().is_some() || self.options.cluster.is_some())
                .map(|host| format!(" on {}", host.name));
            self.printer.say(format_args!(
                "rank {rank}{} {}",
                place.unwrap_or_default(),
                verdict::describe(exit)
            ));
            status = Some(verdict::status(exit));
        }
        match self.traffic.as_ref().map(|traffic| status.is_none().then(|| traffic.write())) {
            Some(None) => self.printer.say("no traffic is recorded of a job that fails"),
            Some(Some(Err(error))) => {
                self.printer.say(format_args!("{error:#}"));
                (status, self.is_final) = (Some(crate::OWN_FAILURE), true);
            }
            None | Some(Some(Ok(()))) => {}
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
