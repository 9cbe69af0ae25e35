//! Carries a desk's messages to the [`Steward`], and runs that if it is this rank's turn.

use super::wire::watch;
use crate::Presence;
use crate::names::{Courier, Steward};
use crate::protocol::Engine;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::module::Outlet;
use unisono_drivers::{Doing, Flush, Nanos, Transport, now, unix};
use unisono_uapi::Rank;
use unisono_uapi::group::{Head, Topic};
use unisono_uapi::names::{AmongRanks, ToService};

/// While names are in use, losses and late watchers are looked for this often.
const ROUND: Nanos = 100_000_000;
/// Enough to empty every lane once, and an end if peers keep sending.
const MOST_POLLS: usize = 1024;

#[derive(Debug)]
enum Item {
    FromDesk(ToService),
    FromRank(Rank, AmongRanks),
}

/// Queues what is to be done, and wakes whoever will do it.
#[derive(Clone, Debug)]
struct Tray {
    items: mpsc::Sender<Item>,
    timer: Arc<OwnedFd>,
}

impl Tray {
    fn ring_in(&self, delay: Nanos) {
        let once = Itimerspec { it_interval: unix::timespec(0), it_value: unix::timespec(delay) };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)
            .expect("the timer and its times are valid");
    }

    fn put(&self, item: Item) {
        let _ = self.items.send(item);
        self.ring_in(1);
    }
}

impl Courier for Tray {
    fn carry(&mut self, message: ToService) {
        self.put(Item::FromDesk(message));
    }

    fn take_in(&mut self, from: Rank, note: AmongRanks) {
        self.put(Item::FromRank(from, note));
    }
}

#[derive(Debug)]
pub struct Stewardship {
    tray: Tray,
    items: mpsc::Receiver<Item>,
    /// The rank that this one's desk talks to.
    server: Rank,
    steward: Option<Steward>,
    next_round: Nanos,
}

impl Stewardship {
    pub fn new(engine: &mut Engine<Lanes>, watcher: &OwnedFd) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer =
            time::timerfd_create(TimerfdClockId::Monotonic, flags).doing("making a timer")?;
        watch(watcher, &timer)?;
        let (sender, items) = mpsc::channel();
        let tray = Tray { items: sender, timer: timer.into() };
        engine.core.names.connect(Box::new(tray.clone()));
        Ok(Self { tray, items, server: Rank(0), steward: None, next_round: 0 })
    }

    /// Does all that is due, if the timer has rung.
    pub fn attend(&mut self, engine: &mut Engine<Lanes>) {
        if rustix::io::read(&self.tray.timer, &mut [0; 8]).is_ok() {
            self.work(engine);
        }
    }

    /// Takes in the notes that came while the process was stopped or idle.
    pub fn catch_up(&mut self, engine: &mut Engine<Lanes>) {
        (0..MOST_POLLS).find(|_| !engine.progress(Flush::All));
        self.work(engine);
    }

    fn work(&mut self, engine: &mut Engine<Lanes>) {
        let (time, own) = (now(), engine.core.rank);
        let is_gone = |engine: &Engine<Lanes>, rank| engine.core.presence(rank) == Presence::Gone;
        if is_gone(engine, self.server) && engine.core.names.is_listening() {
            let heir = (self.server.0..own.0).map(Rank).find(|&rank| !is_gone(engine, rank));
            self.turn_to(heir.unwrap_or(own), engine);
        }
        if time >= self.next_round {
            self.next_round = time + ROUND / 2;
            let awaited = self.steward.iter().flat_map(Steward::awaited).chain([self.server]);
            for rank in awaited.filter(|&rank| rank != own).collect::<Vec<_>>() {
                match &mut self.steward {
                    Some(steward) if is_gone(engine, rank) => steward.forget(rank, time),
                    _ => engine.transport.watch(rank),
                }
            }
        }
        loop {
            let mail = self.steward.as_mut().map(|steward| steward.take_mail(time));
            mail.into_iter().flatten().for_each(|(to, note)| self.send(to, note, engine));
            match self.items.try_recv() {
                Ok(Item::FromDesk(message)) => {
                    self.send(self.server, AmongRanks::Up(message), engine)
                }
                Ok(Item::FromRank(from, note)) => self.hear(from, note, engine, time),
                Err(_) => break,
            }
        }
        let is_in_use = self.steward.is_some() || engine.core.names.is_listening();
        self.tray.ring_in(if is_in_use { ROUND } else { 0 });
        engine.pump(Flush::All);
    }

    fn send(&self, to: Rank, note: AmongRanks, Engine { core, .. }: &mut Engine<Lanes>) {
        if to == core.rank {
            return drop(self.tray.items.send(Item::FromRank(to, note)));
        }
        let body = postcard::to_stdvec(&note).expect("notes hold plain data");
        core.switchboard.mail.emit(to, Head::new(Topic::Names, 0, 0, 0), &body);
        core.has_group_work = true;
    }

    fn hear(&mut self, from: Rank, note: AmongRanks, engine: &mut Engine<Lanes>, time: Nanos) {
        let (own, size) = (engine.core.rank, engine.core.size);
        match note {
            _ if from.0 >= size => {}
            AmongRanks::Down(news) if from == self.server => engine.core.names.hear(news),
            AmongRanks::Summons if (self.server..=own).contains(&from) && from != self.server => {
                self.turn_to(from, engine)
            }
            AmongRanks::Down(_) | AmongRanks::Summons => {}
            AmongRanks::Up(message) => self
                .steward
                .get_or_insert_with(|| Steward::new(own, size))
                .hear(from, message, time),
            AmongRanks::Restored => self
                .steward
                .get_or_insert_with(|| Steward::new(own, size))
                .note_restored(from, time),
        }
    }

    fn turn_to(&mut self, server: Rank, engine: &mut Engine<Lanes>) {
        self.server = server;
        // The desk says again whatever of its own is still queued.
        let queued: Vec<_> = self.items.try_iter().collect();
        engine.core.names.connect(Box::new(self.tray.clone()));
        for item in self.items.try_iter().collect::<Vec<_>>() {
            if let Item::FromDesk(message) = item {
                self.send(server, AmongRanks::Up(message), engine);
            }
        }
        self.send(server, AmongRanks::Restored, engine);
        let from_ranks = queued.into_iter().filter(|item| matches!(item, Item::FromRank(..)));
        from_ranks.for_each(|item| drop(self.tray.items.send(item)));
    }
}
