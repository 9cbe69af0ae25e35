//! A rank's connection to its host's daemon, which it makes again whenever it is lost.

use super::wire::{Wire, watch};
use crate::line::Line;
use rustix::event::epoll;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use unisono_drivers::{Doing, Nanos, unix};
use unisono_uapi::control::{self, FromRank, ToRank};

/// Well within the time that a restarted daemon gives ranks to show their tickets.
const RETRY: Nanos = 250_000_000;
const RETRY_IF_REFUSED: Nanos = 2_000_000_000;

pub enum Event {
    Connected,
    Message(ToRank),
    Lost,
}

#[derive(Debug)]
pub struct Daemon {
    path: PathBuf,
    /// What each new connection starts with, encoded.
    greeting: Vec<u8>,
    pub wire: Option<Arc<Wire>>,
    /// Why there is no line.
    pub absence: String,
    /// Runs while there is none.
    retry: OwnedFd,
    /// The epoll set that holds the line and the timer.
    watcher: Arc<OwnedFd>,
}

impl Daemon {
    /// Takes over `line`, or else makes one.
    pub fn new(
        path: PathBuf,
        greeting: &[FromRank],
        line: Option<Line>,
        watcher: &Arc<OwnedFd>,
    ) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let retry =
            time::timerfd_create(TimerfdClockId::Monotonic, flags).doing("making a timer")?;
        watch(watcher, &retry)?;
        let wire = line.map(|line| Wire::new(line, watcher)).transpose()?;
        let (greeting, watcher) =
            (greeting.iter().flat_map(control::encode).collect(), watcher.clone());
        let mut daemon = Self { path, greeting, wire, absence: String::new(), retry, watcher };
        if daemon.wire.is_none() {
            daemon.connect();
        }
        Ok(daemon)
    }

    fn connect(&mut self) -> bool {
        match Line::to_daemon(&self.path).and_then(|line| Wire::new(line, &self.watcher)) {
            Ok(wire) => {
                self.wire.insert(wire).line().send_encoded(self.greeting.clone(), Vec::new())
            }
            Err(error) => self.lose(error, RETRY),
        }
        self.wire.is_some()
    }

    fn lose(&mut self, why: impl std::fmt::Display, retry_in: Nanos) {
        self.wire = None;
        self.absence = format!("the daemon at {}: {why}", self.path.display());
        let once =
            Itimerspec { it_interval: unix::timespec(0), it_value: unix::timespec(retry_in) };
        time::timerfd_settime(&self.retry, TimerfdTimerFlags::empty(), &once)
            .expect("the timer and its times are valid");
    }

    pub fn tell(&mut self, message: &FromRank) {
        self.wire.iter().for_each(|wire| wire.line().send(message));
    }

    /// The next thing that has happened.
    pub fn poll(&mut self) -> Option<Event> {
        let Some(wire) = &self.wire else {
            let is_due = rustix::io::read(&self.retry, &mut [0; 8]).is_ok();
            return (is_due && self.connect()).then_some(Event::Connected);
        };
        let polled = wire.line().poll();
        match polled {
            Ok(Some(ToRank::Rejected(why))) => self.lose(why, RETRY_IF_REFUSED),
            Ok(message) => return message.map(Event::Message),
            Err(error) => self.lose(error, RETRY),
        }
        Some(Event::Lost)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.watcher, &self.retry);
    }
}
