//! The simulated cluster: it carries messages, runs the clock and makes things fail.

use super::ledger::{Doing, Ledger};
use super::workload::{self, DEADLINE_PATHS};
use super::{Report, Scenario, Simulation, Span};
use crate::board::Effects;
use crate::message::{Address, BoardId, ToBoard};
use crate::record::{Change, Ending, Outcome, State};
use crate::task::{Task, TaskId};
use crate::worker::{Action, Event, MOST_LOSSES, RunId};
use crate::{BEAT, Board, Time, Worker};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// By then every worker has read every board.
pub const START: Time = Duration::from_secs(1);
/// How long a board takes to restart.
pub const OUTAGE: Duration = Duration::from_secs(5);
/// Workers find a restarted board within this time.
const REDIAL: Duration = Duration::from_millis(300);
const SLOWNESS: u32 = 10;
/// With no news from any board for this long, the tasks that are left count as unsolved.
const STALL: Duration = Duration::from_secs(3600);

enum Happening {
    ToWorker(u32, Event),
    /// With the life of the board that it was sent to.
    ToBoard(u32, u8, Address, ToBoard),
    Alarm(u32),
    Finish(u32, RunId, bool),
    Death(u32),
    Submit(TaskId, Box<Task>),
    Beat(u32),
    Crash(u32),
    Restart(u32),
    Redial(u32, u32),
}

struct Host {
    worker: Option<Worker>,
    is_slow: bool,
    alarm: Option<Time>,
    /// The run, and its span in the ledger.
    run: Option<(RunId, usize)>,
    /// For each board, the life of it that this host is connected to.
    connections: Vec<u8>,
}

struct Site {
    board: Option<Board>,
    life: u8,
    store: Vec<Change>,
    has_beat: bool,
}

pub struct World {
    scenario: Scenario,
    now: Time,
    rng: Rng,
    /// All messages take the same time, so they need no sorting.
    messages: VecDeque<(Time, Happening)>,
    timers: BTreeMap<(Time, u64), Happening>,
    timers_set: u64,
    messages_sent: u64,
    hosts: Vec<Host>,
    sites: Vec<Site>,
    ledger: Ledger,
    /// Tasks accepted, solved, on time and ended.
    counts: [u32; 4],
    last_news: Time,
    deaths: Vec<(Time, u32)>,
    /// How many of them each subtask's runs have had.
    deaths_under: BTreeMap<(TaskId, u32), u32>,
    outages: Vec<Time>,
}

fn address(worker: u32) -> Address {
    (Ipv4Addr::from(worker), 0).into()
}

fn number(address: Address) -> u32 {
    let IpAddr::V4(ip) = address.ip() else { unreachable!("all addresses come from `address`") };
    ip.into()
}

fn restore(board: u32, store: &[Change]) -> Option<Board> {
    Board::restore(BoardId(board.into()), store.iter().cloned()).ok()
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let &Scenario { workers, boards, fail, slow, seed, .. } = scenario;
        let host = |worker| Host {
            worker: Some(Worker::new(address(worker), 1)),
            is_slow: false,
            alarm: None,
            run: None,
            connections: vec![0; boards as usize],
        };
        let site = |it| Site { board: restore(it, &[]), life: 0, store: vec![], has_beat: false };
        let mut rng = Rng::with_seed(seed);
        let mut world = Self {
            scenario: scenario.clone(),
            now: Time::ZERO,
            rng: rng.fork(),
            messages: VecDeque::new(),
            timers: BTreeMap::new(),
            timers_set: 0,
            messages_sent: 0,
            hosts: (0..workers).map(host).collect(),
            sites: (0..boards).map(site).collect(),
            ledger: Ledger::new(workers),
            counts: [0; 4],
            last_news: START,
            deaths: Vec::new(),
            deaths_under: BTreeMap::new(),
            outages: Vec::new(),
        };
        // No schedule ends before this, so every failure falls within the run.
        let mut earliest_end = START;
        for (id, (at, task)) in (0..).zip(workload::tasks(scenario, START, &mut rng)) {
            earliest_end =
                earliest_end.max(at + task.deadline.unwrap_or_default() / DEADLINE_PATHS);
            world.at(at, Happening::Submit(TaskId(id), task.into()));
        }
        let some_time = |rng: &mut Rng| START + (earliest_end - START).mul_f64(rng.f64());
        let share = |share: f64| (f64::from(workers) * share).round() as usize;
        for worker in rng.choose_multiple(0..workers, share(fail).min(workers as usize - 1)) {
            world.at(some_time(&mut rng), Happening::Death(worker));
        }
        for board in rng.choose_multiple(0..boards, (f64::from(boards) * fail).ceil() as usize) {
            world.at(some_time(&mut rng), Happening::Crash(board));
        }
        for worker in rng.choose_multiple(0..workers, share(slow)) {
            world.hosts[worker as usize].is_slow = true;
        }
        world
    }

    fn at(&mut self, time: Time, happening: Happening) {
        self.timers_set += 1;
        self.timers.insert((time, self.timers_set), happening);
    }

    fn send(&mut self, happening: Happening) {
        self.messages_sent += 1;
        self.messages.push_back((self.now + self.scenario.delay, happening));
    }

    fn next(&mut self) -> Option<(Time, Happening)> {
        let timer = self.timers.first_key_value().map(|((time, _), _)| *time);
        let message = self.messages.pop_front_if(|(time, _)| timer.is_none_or(|it| *time <= it));
        message.or_else(|| self.timers.pop_first().map(|((time, _), it)| (time, it)))
    }

    pub fn run(mut self) -> Simulation {
        for worker in 0..self.scenario.workers {
            (0..self.scenario.boards)
                .for_each(|board| self.happen(Happening::Redial(worker, board)));
        }
        while self.counts[3] < self.scenario.tasks
            && (self.counts[3] == self.counts[0] || self.now < self.last_news + STALL)
            && let Some((time, happening)) = self.next()
        {
            self.now = time;
            self.ledger.advance(time);
            self.happen(happening);
        }
        self.conclude()
    }

    fn happen(&mut self, happening: Happening) {
        let now = self.now;
        match happening {
            Happening::ToWorker(worker, event) => self.tell(worker, event),
            Happening::ToBoard(board, life, from, message) => {
                if self.sites[board as usize].life == life {
                    self.on_board(board, |it, effects| it.handle(now, from, message, effects));
                }
            }
            Happening::Alarm(worker) => {
                if self.hosts[worker as usize].alarm.take_if(|time| *time == now).is_some() {
                    self.tell(worker, Event::Alarm);
                }
            }
            Happening::Finish(worker, id, is_whole) => self.finish(worker, id, is_whole),
            Happening::Death(worker) => {
                let host = &mut self.hosts[worker as usize];
                host.worker = None;
                if let Some((_, span)) = host.run.take() {
                    let Span { task, index, .. } = self.ledger.spans[span];
                    *self.deaths_under.entry((task, index)).or_default() += 1;
                    self.ledger.on_end(span, false);
                }
                self.ledger.set(worker as usize, Doing::Dead);
                self.deaths.push((now, worker));
            }
            Happening::Submit(id, task) => self.submit(id, task),
            Happening::Beat(board) => {
                self.sites[board as usize].has_beat = false;
                self.on_board(board, Board::beat);
            }
            Happening::Crash(board) => {
                let site = &mut self.sites[board as usize];
                (site.board, site.life) = (None, site.life + 1);
                for worker in 0..self.scenario.workers {
                    self.send(Happening::ToWorker(worker, Event::Lost(BoardId(board.into()))));
                }
                self.outages.push(now);
                self.at(now + OUTAGE, Happening::Restart(board));
            }
            Happening::Restart(board) => {
                let site = &mut self.sites[board as usize];
                site.board = restore(board, &site.store);
                self.on_board(board, |_, _| {});
                for worker in 0..self.scenario.workers {
                    let pause = REDIAL.mul_f64(self.rng.f64());
                    self.at(now + pause, Happening::Redial(worker, board));
                }
            }
            Happening::Redial(worker, board) => {
                let life = self.sites[board as usize].life;
                self.hosts[worker as usize].connections[board as usize] = life;
                self.tell(worker, Event::Reached(BoardId(board.into())));
            }
        }
    }

    /// A submitter takes any board that is up, and waits if none is.
    fn submit(&mut self, id: TaskId, task: Box<Task>) {
        let (now, count) = (self.now, self.scenario.boards);
        let first = self.rng.u32(..count);
        let mut boards = (first..count).chain(0..first);
        let Some(board) = boards.find(|&it| self.sites[it as usize].board.is_some()) else {
            return self.at(now + REDIAL, Happening::Submit(id, task));
        };
        self.on_board(board, |board, effects| _ = board.submit(now, id, *task, effects));
    }

    fn finish(&mut self, worker: u32, id: RunId, is_whole: bool) {
        let run = &mut self.hosts[worker as usize].run;
        let Some((_, span)) = run.take_if(|(running, _)| *running == id) else { return };
        self.ledger.on_end(span, is_whole);
        let ending = if is_whole { Ending::Exited(0) } else { Ending::Signalled(9) };
        // The name tells the ledger which run a recorded result came from.
        let took = self.now - self.ledger.spans[span].start;
        self.tell(worker, Event::Ended(id, Outcome::silent(ending, span.to_string(), took).into()));
    }

    fn on_board(&mut self, board: u32, act: impl FnOnce(&mut Board, &mut Effects)) {
        let (site, mut effects) = (&mut self.sites[board as usize], Effects::default());
        let Some(state) = &mut site.board else { return };
        act(state, &mut effects);
        if state.needs_beats() && !std::mem::replace(&mut site.has_beat, true) {
            self.at(self.now + BEAT, Happening::Beat(board));
        }
        effects.changes.iter().for_each(|change| self.observe(change));
        let site = &mut self.sites[board as usize];
        site.store.extend(effects.changes);
        let life = site.life;
        for (to, message) in effects.messages {
            if self.hosts[number(to) as usize].connections[board as usize] == life {
                let event = Event::FromBoard(BoardId(board.into()), message);
                self.send(Happening::ToWorker(number(to), event));
            }
        }
    }

    fn observe(&mut self, change: &Change) {
        let [accepted, solved, on_time, ended] = &mut self.counts;
        match change {
            Change::Task(id, task) => {
                *accepted += 1;
                self.ledger.on_accepted(*id, task);
            }
            Change::Outcome(id, index, outcome) if outcome.is_success() => {
                let span = outcome.worker.parse().expect("`finish` named it");
                self.ledger.on_recorded(*id, *index, span);
            }
            Change::Entry(entry) if entry.ended.is_some() => {
                *solved += u32::from(entry.state == State::Solved);
                *on_time += u32::from(entry.is_on_time());
                *ended += 1;
            }
            _ => return,
        }
        self.last_news = self.now;
    }

    fn tell(&mut self, number: u32, event: Event) {
        let host = &mut self.hosts[number as usize];
        let Some(worker) = &mut host.worker else { return };
        let actions = worker.handle(self.now, event);
        let is_dispatching = worker.is_dispatching();
        if let Some(alarm) = worker.alarm().filter(|&it| host.alarm.is_none_or(|set| it < set)) {
            host.alarm = Some(alarm);
            self.at(alarm, Happening::Alarm(number));
        }
        actions.into_iter().for_each(|action| self.perform(number, action));
        let doing = match self.hosts[number as usize].run {
            Some(_) => Doing::Running,
            None if is_dispatching => Doing::Dispatching,
            None => Doing::Idle,
        };
        self.ledger.set(number as usize, doing);
    }

    fn perform(&mut self, worker: u32, action: Action) {
        let host = &mut self.hosts[worker as usize];
        match action {
            Action::ToBoard(BoardId(board), message) => {
                let life = host.connections[board as usize];
                self.send(Happening::ToBoard(board as u32, life, address(worker), message));
            }
            Action::ToPeer(..) if self.rng.f64() < self.scenario.loss => {}
            Action::ToPeer(to, task, message) => {
                let event = Event::FromPeer(address(worker), task, message);
                self.send(Happening::ToWorker(number(to), event));
            }
            Action::Start(id, run) => {
                let span = self.ledger.on_start(worker, run.task, run.index);
                assert!(host.run.replace((id, span)).is_none(), "a worker overfilled its slot");
                let takes = run.subtask.work * if host.is_slow { SLOWNESS } else { 1 };
                self.at(self.now + takes, Happening::Finish(worker, id, true));
            }
            Action::Stop(id) => self.at(self.now, Happening::Finish(worker, id, false)),
        }
    }

    fn conclude(self) -> Simulation {
        let Ledger { totals, spans, backlog, .. } = self.ledger;
        let time_on = |is_useful| {
            let length = |span: &Span| span.end.unwrap_or(self.now) - span.start;
            let spans = spans.iter().filter(|span| span.is_useful == is_useful);
            spans.map(length).sum::<Duration>().as_secs_f64()
        };
        let (useful_s, lost_s) = (time_on(true), time_on(false));
        let share = |idle_s| useful_s / (useful_s + totals.dispatching + idle_s + lost_s);
        let deadly = self.deaths_under.iter().filter(|(_, deaths)| **deaths >= MOST_LOSSES);
        let deadly: BTreeSet<_> = deadly.map(|((task, _), _)| task).collect();
        let [submitted, solved, on_time, _] = self.counts;
        let report = Report {
            submitted,
            solved,
            deadly: deadly.len() as u32,
            on_time,
            useful_share: share(totals.idle_beside_ready),
            useful_s,
            dispatching_s: totals.dispatching,
            idle_s: totals.idle_beside_ready,
            lost_s,
            share_counting_all_idle: share(totals.all_idle_beside_ready),
            workers_failed: self.deaths.len() as u32,
            boards_restarted: self.outages.len() as u32,
            messages: self.messages_sent,
            elapsed_s: (self.now - START).as_secs_f64(),
        };
        let Self { scenario, now: end, deaths, outages, .. } = self;
        Simulation { report, scenario, end, spans, backlog, deaths, outages }
    }
}
