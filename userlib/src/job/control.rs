//! All that a running rank hears from its agent and its daemon, and tells them.

use super::daemon::{self, Daemon, Event};
use super::{Agent, report};
use crate::protocol::Engine;
use crate::{Gone, Settings};
use rustix::event::{Timespec, epoll};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use unisono_drivers::Doing;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::Rank;
use unisono_uapi::control::{Departure, FromRank, ToRank};
use unisono_uapi::status::{Activity, Place};

#[derive(Debug)]
pub struct Control {
    place: Place,
    /// One descriptor that stays, for connections that come and go.
    watcher: OwnedFd,
    agent: Option<Agent>,
    daemon: Option<Daemon>,
}

impl From<Departure> for Gone {
    fn from(departure: Departure) -> Self {
        match departure {
            Departure::Closed => Self::Closed,
            Departure::Died => Self::Died,
        }
    }
}

impl Control {
    pub fn new(place: Place, agent: Option<Agent>) -> io::Result<Self> {
        let watcher = epoll::create(epoll::CreateFlags::CLOEXEC).doing("making an epoll set")?;
        agent.iter().try_for_each(|agent| daemon::watch(&watcher, &agent.line))?;
        Ok(Self { place, watcher, agent, daemon: None })
    }

    /// Calls on the daemon, as a rank of some launcher's job. Where none has ever made its
    /// directory, none is expected, and the rank is spared the retries.
    pub fn visit_daemon(&mut self, settings: &Settings) -> io::Result<()> {
        let path =
            settings.daemon.clone().filter(|path| path.parent().is_some_and(|it| it.exists()));
        let visit = |path| Daemon::new(path, &[FromRank::Visit(self.place)], None, &self.watcher);
        self.daemon = path.map(visit).transpose()?;
        Ok(())
    }

    pub fn descriptor(&self) -> RawFd {
        self.watcher.as_raw_fd()
    }

    /// Acts on whatever has come, at the cost of one system call if nothing has.
    pub fn attend(&mut self, engine: &mut Engine<Lanes>, activity: Activity) {
        let agent = self.agent.as_mut().map(|agent| &mut agent.line);
        let daemon = self.daemon.as_mut().and_then(|daemon| daemon.line.as_mut());
        agent.into_iter().chain(daemon).for_each(|line| _ = line.flush());
        let mut event = [MaybeUninit::uninit()];
        let ready = epoll::wait(&self.watcher, &mut event, Some(&Timespec::default()));
        if ready.is_ok_and(|(ready, _)| !ready.is_empty()) {
            self.catch_up(engine, activity);
        }
    }

    /// Reads both connections to their ends.
    pub fn catch_up(&mut self, engine: &mut Engine<Lanes>, activity: Activity) {
        while let Some(agent) = &mut self.agent {
            match agent.line.poll() {
                Ok(None) => break,
                Ok(Some(ToRank::Left(rank, departure))) => engine.peer_left(rank, departure.into()),
                Ok(Some(ToRank::AskReport)) => agent.tell(&report::make(engine, &activity)),
                Ok(Some(_)) => {}
                // Nobody is left to tell of deaths, so any wait could be endless.
                Err(error) => {
                    self.agent
                        .take()
                        .into_iter()
                        .for_each(|it| daemon::hang_up(&self.watcher, it.line));
                    self.give_up(engine, format!("the launcher is lost ({error})"));
                }
            }
        }
        while let Some(daemon) = &mut self.daemon
            && let Some(event) = daemon.poll()
        {
            match event {
                Event::Message(ToRank::AskReport) => daemon.tell(&report::make(engine, &activity)),
                Event::Message(_) | Event::Connected | Event::Lost => {}
            }
        }
    }

    fn give_up(&self, engine: &mut Engine<Lanes>, why: String) {
        let cause = Gone::Broken(why.into());
        (0..self.place.size).for_each(|rank| engine.peer_left(Rank(rank), cause.clone()));
    }

    /// Tells the agent which peer failed first, and both whether this rank leaves in good order.
    pub fn take_leave(&mut self, blamed: Option<Rank>, departure: Departure) {
        let goodbye = (departure == Departure::Closed).then_some(FromRank::Goodbye);
        if let Some(agent) = &mut self.agent {
            blamed.map(FromRank::Blames).iter().chain(&goodbye).for_each(|it| agent.tell(it));
        }
        if let Some((daemon, goodbye)) = self.daemon.as_mut().zip(goodbye) {
            daemon.tell(&goodbye);
        }
    }
}
