//! All that a running rank hears from its agent and its daemon, and tells them.

use super::bypass::{Bypass, Lender};
use super::daemon::{Daemon, Event};
use super::geography::Geography;
use super::named::Roll;
use super::stewardship::Stewardship;
use super::wire::Wire;
use super::{Agent, report};
use crate::Gone;
use crate::line::Line;
use crate::protocol::{Core, Engine};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::SocketType;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Doing, Flush, Nanos, Transport, now, unix};
use unisono_uapi::Rank;
use unisono_uapi::control::{Departure, FromRank, ToRank};
use unisono_uapi::named::PeerNews;
use unisono_uapi::spawn::Outcome;
use unisono_uapi::status::{Activity, Place};

/// Peers in one report of traffic, and how long a closing rank waits for its agent to take them all.
const TRAFFIC_PER_MESSAGE: usize = 4096;
const TRAFFIC_PATIENCE: Nanos = 5_000_000_000;

#[derive(Debug)]
pub struct Control {
    place: Place,
    /// One descriptor that stays, for connections that come and go.
    watcher: Arc<OwnedFd>,
    agent: Option<Arc<Wire>>,
    daemon: Option<Daemon>,
    /// Present in a named job.
    roll: Option<Roll>,
    /// Present if the job's ranks serve its names themselves.
    stewardship: Option<Stewardship>,
    bypass: Bypass,
    /// Keeps the job's module in this host's daemon.
    pub(super) module_line: Option<Line>,
    pub(super) geography: Geography,
    pub(super) records_traffic: bool,
    /// Where the outcome of the rank's wish to spawn is awaited.
    spawning: Option<Arc<OnceLock<Outcome>>>,
}

impl From<Departure> for Gone {
    fn from(departure: Departure) -> Self {
        match departure {
            Departure::Closed => Self::Closed,
            Departure::Died => Self::Died,
            Departure::CutOff => Self::Broken("the launcher has lost its host".into()),
        }
    }
}

impl Control {
    pub(super) fn new(
        place: Place,
        agent: Option<Agent>,
        bypass: Bypass,
        geography: Geography,
    ) -> io::Result<Self> {
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC).doing("making an epoll set")?;
        let watcher = Arc::new(watcher);
        let agent = agent.map(|agent| Wire::new(agent.line, &watcher)).transpose()?;
        let (daemon, roll, stewardship, module_line, records_traffic, spawning) =
            Default::default();
        Ok(Self {
            place,
            watcher,
            agent,
            daemon,
            roll,
            stewardship,
            bypass,
            module_line,
            geography,
            records_traffic,
            spawning,
        })
    }

    fn daemon_wire(&self) -> Option<&Arc<Wire>> {
        self.daemon.as_ref()?.wire.as_ref()
    }

    /// Shows the names desk the way to the job's service. A lone rank's serves itself.
    pub(super) fn lead_to_names(&mut self, engine: &mut Engine<Lanes>) -> io::Result<()> {
        let daemon = self.daemon_wire().filter(|_| self.roll.is_some());
        if let Some(wire) = self.agent.as_ref().or(daemon) {
            engine.core.names.connect(wire.courier());
        } else if self.place.size > 1 {
            self.stewardship = Some(Stewardship::new(engine, &self.watcher)?);
        }
        Ok(())
    }

    /// Calls on the daemon, as a rank of some launcher's job. Where none has ever made its
    /// directory, none is expected, and the rank is spared the retries.
    pub(super) fn visit(&mut self, socket: &Path) -> io::Result<()> {
        if socket.parent().is_some_and(Path::exists) {
            let greeting = [FromRank::Visit(self.place)];
            self.daemon = Some(Daemon::new(socket.into(), &greeting, None, &self.watcher)?);
        }
        Ok(())
    }

    /// Takes over the line on which the rank has joined a named job. `greeting` starts later ones.
    pub(super) fn enrol(
        &mut self,
        socket: &Path,
        line: Line,
        greeting: &[FromRank],
        roll: Roll,
    ) -> io::Result<()> {
        self.daemon = Some(Daemon::new(socket.into(), greeting, Some(line), &self.watcher)?);
        self.roll = Some(roll);
        Ok(())
    }

    /// Asks the daemon for a queue, or else the agent, or else takes one by the process's own privilege.
    fn ask_for_queue(&mut self, lanes: &mut Lanes) {
        match (self.daemon_wire().cloned(), &self.agent) {
            (Some(daemon), _) => self.bypass.ask(Lender::Daemon, &mut daemon.line(), lanes),
            (None, Some(agent)) => self.bypass.ask(Lender::Agent, &mut agent.line(), lanes),
            (None, None) => self.bypass.take(lanes),
        }
    }

    /// Sends `request` to the agent. Returns where the outcome will be, or why there can be none.
    pub(super) fn ask_to_spawn(
        &mut self,
        request: &FromRank,
    ) -> Result<Arc<OnceLock<Outcome>>, String> {
        let agent =
            self.agent.as_ref().ok_or("only a running `unisono run` can start one for its job")?;
        agent.line().send(request);
        agent.flush();
        Ok(self.spawning.insert(Arc::default()).clone())
    }

    fn conclude_spawning(&mut self, outcome: Outcome) {
        self.spawning.take().map(|awaited| awaited.set(outcome));
    }

    /// Gets a queue, or returns why there is none. One that is granted after `patience` is still used.
    pub(super) fn procure_queue(
        &mut self,
        engine: &mut Engine<Lanes>,
        patience: Nanos,
    ) -> Option<String> {
        let deadline = now() + patience;
        let descriptors = [engine.transport.descriptors(), vec![self.descriptor()]].concat();
        loop {
            self.ask_for_queue(&mut engine.transport);
            let Some(left) = deadline.checked_sub(now()).filter(|_| self.bypass.is_asking()) else {
                let absence = self.daemon.as_ref().filter(|daemon| daemon.wire.is_none());
                let absence = absence.map(|daemon| format!("; {}", daemon.absence));
                return Some(format!("{}{}", self.bypass.lack()?, absence.unwrap_or_default()));
            };
            // Peers that have their queues are sending already, and would take silence for loss.
            engine.progress(Flush::All);
            let timeout = engine.transport.arm().map_or(left, |safe| safe.min(left));
            // SAFETY: `self` and `engine` keep them open.
            unsafe { unix::sleep_on(&descriptors, Some(timeout)) };
            engine.transport.disarm();
            engine.attend();
            self.catch_up(engine, Activity::Joining);
        }
    }

    /// Has the agent show `notice` once for the job. With no agent it is printed, unless another
    /// rank of this host has: the first takes a socket name for good.
    pub(super) fn notify(&mut self, notice: &str) {
        if let Some(agent) = &self.agent {
            return agent.line().send(&FromRank::Notice(notice.into()));
        }
        let Place { job, rank, .. } = self.place;
        let name = foldhash::quality::FixedState::with_seed(job).hash_one(notice);
        if unix::listen(name, SocketType::SEQPACKET).map(std::mem::forget) != Err(Errno::ADDRINUSE)
        {
            let _ = io::stderr().write_all(format!("unisono: rank {rank}: {notice}\n").as_bytes());
        }
    }

    /// Shows what the lanes have had to say since the last call.
    pub fn pass_on_notices(&mut self, lanes: &mut Lanes) {
        while let Some(notice) = lanes.take_notice() {
            self.notify(&notice);
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.watcher.as_raw_fd()
    }

    /// Acts on whatever has come, at the cost of one system call if nothing has.
    pub fn attend(&mut self, engine: &mut Engine<Lanes>, activity: Activity) {
        self.pass_on_notices(&mut engine.transport);
        if let Some(stewardship) = &mut self.stewardship
            && engine.core.names.is_stale(now)
        {
            stewardship.catch_up(engine);
        }
        engine.core.names.note_reading(now);
        self.agent.iter().chain(self.daemon_wire()).for_each(|wire| wire.flush());
        let mut event = [MaybeUninit::uninit()];
        let ready = epoll::wait(&self.watcher, &mut event, Some(&Timespec::default()));
        if ready.is_ok_and(|(ready, _)| !ready.is_empty()) {
            self.catch_up(engine, activity);
        }
    }

    /// Reads both connections to their ends.
    pub fn catch_up(&mut self, engine: &mut Engine<Lanes>, activity: Activity) {
        while self.hear_agent(engine, &activity).is_some() {}
        while self.hear_daemon(engine, &activity).is_some() {}
        self.stewardship.iter_mut().for_each(|stewardship| stewardship.attend(engine));
    }

    fn hear_agent(&mut self, engine: &mut Engine<Lanes>, activity: &Activity) -> Option<()> {
        let agent = self.agent.clone()?;
        let message = agent.line().poll().transpose()?;
        match message {
            Ok(ToRank::Names(news)) => engine.core.names.hear(news),
            Ok(ToRank::Left(rank, departure)) => engine.peer_left(rank, departure.into()),
            Ok(ToRank::Peer(PeerNews::Came { rank, card, is_near, .. })) => {
                if engine.core.expect_guest(rank) {
                    self.geography.receive(engine, rank, &card, is_near);
                    agent.line().send(&FromRank::Met(rank));
                    self.ask_for_queue(&mut engine.transport);
                }
            }
            Ok(ToRank::Spawned(outcome)) => self.conclude_spawning(outcome),
            Ok(ToRank::AskReport) => {
                agent.line().send(&report::make(engine, activity, &self.bypass))
            }
            Ok(other) => _ = self.bypass.hear(other, &mut agent.line(), &mut engine.transport),
            // Nobody is left to tell of deaths, so any wait could be endless.
            Err(error) => {
                self.agent = None;
                self.give_up(engine, format!("the launcher is lost ({error})"));
            }
        }
        Some(())
    }

    fn hear_daemon(&mut self, engine: &mut Engine<Lanes>, activity: &Activity) -> Option<()> {
        let daemon = self.daemon.as_mut()?;
        let (event, bypass) = (daemon.poll()?, &mut self.bypass);
        let Some(wire) = daemon.wire.clone() else {
            bypass.lose_daemon(&daemon.absence, &mut engine.transport);
            return None;
        };
        let outcome = match (event, &mut self.roll) {
            (Event::Message(ToRank::Names(news)), Some(_)) => {
                engine.core.names.hear(news);
                return Some(());
            }
            (Event::Message(ToRank::AskReport), _) => {
                wire.line().send(&report::make(engine, activity, bypass));
                return Some(());
            }
            (Event::Message(ToRank::Evicted(why)), Some(_)) => Err(why),
            (Event::Message(ToRank::Peer(news)), Some(roll)) => {
                roll.hear(news, engine, &mut self.geography);
                Ok(())
            }
            (Event::Message(other), roll) => {
                let is_answered = bypass.hear(other, &mut wire.line(), &mut engine.transport);
                let roll = roll.as_mut().filter(|_| is_answered);
                roll.map_or(Ok(()), |roll| roll.note_lack_of_queue(bypass.lack()))
            }
            (Event::Connected | Event::Lost, roll) => {
                roll.iter().for_each(|_| engine.core.names.connect(wire.courier()));
                bypass.reconsider();
                Ok(())
            }
        };
        match outcome {
            // A new daemon may lend a queue, and a new peer may show which interface to ask for.
            Ok(()) => bypass.ask(Lender::Daemon, &mut wire.line(), &mut engine.transport),
            Err(why) => {
                self.daemon = None;
                bypass.lose_daemon(&why, &mut engine.transport);
                self.give_up(engine, format!("this process is out of the job: {why}"));
            }
        }
        Some(())
    }

    fn give_up(&mut self, engine: &mut Engine<Lanes>, why: String) {
        self.conclude_spawning(Err(why.clone()));
        engine.core.names.disconnect(&why);
        let cause = Gone::Broken(why.into());
        engine.core.all_ranks().for_each(|rank| engine.peer_left(rank, cause.clone()));
        engine.core.await_none(&cause);
    }

    /// Tells the agent how much this rank has sent to whom, if the launcher wants to know.
    pub fn report_traffic(&self, core: &Core) {
        let Some(agent) = self.agent.as_ref().filter(|_| self.records_traffic) else { return };
        for some in core.traffic().chunks(TRAFFIC_PER_MESSAGE) {
            agent.line().send(&FromRank::Traffic(some.into()));
        }
        let deadline = now() + TRAFFIC_PATIENCE;
        while !agent.line().flush() && now() < deadline {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    /// Tells the agent which peer failed first, and both whether this rank leaves in good order.
    pub fn take_leave(&mut self, blamed: Option<Rank>, departure: Departure) {
        let goodbye = (departure == Departure::Closed).then_some(FromRank::Goodbye);
        if let Some(agent) = &self.agent {
            blamed
                .map(FromRank::Blames)
                .iter()
                .chain(&goodbye)
                .for_each(|it| agent.line().send(it));
        }
        if let Some((daemon, goodbye)) = self.daemon.as_mut().zip(goodbye) {
            daemon.tell(&goodbye);
        }
    }
}
