//! Keeps the jobs staffed, and leads the run from its start to its verdict.

mod watch;

use crate::faults::Faults;
use crate::growth::Growth;
use crate::payload::rng_of;
use crate::{Job, Options, Part, service, site};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, pidfd_send_signal};
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Child;
use std::time::{Duration, Instant};

/// The hosts of the lasting ranks, and the size of each named job.
const NAMED: (&[u32], u32) = (&[1, 1, 2, 3], 6);
const SERVICE: (&[u32], u32) = (&[1, 2], service::SERVERS + 3);
/// How long a brief crew works.
const BRIEF: Duration = Duration::from_secs(12);
/// A run of a minute or more in which one of these never happened has not tested what it claims.
const REQUIRED: [&str; 13] = [
    "pairs on shm",
    "pairs on xdp",
    "pairs on udp",
    "pairs on tcp too",
    "retransmits",
    "letters",
    "sends cancelled",
    "operations on a board",
    "operations by the hosts",
    "rounds of segments",
    "kills",
    "pauses",
    "partitions",
];

/// A rank.
pub struct Process {
    pub job: Job,
    rank: u32,
    host: u32,
    handle: OwnedFd,
    progressed: Instant,
    heap: u64,
    /// It has been through an epoch, so all of its crew know it.
    is_seated: bool,
    is_done: bool,
}

impl Process {
    pub fn is_mortal(&self) -> bool {
        self.job.is_mortal(self.rank)
    }

    fn name(&self) -> String {
        format!("{:?} rank {} on h{}", self.job, self.rank, self.host)
    }

    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

pub struct Conductor {
    options: Options,
    began: Instant,
    rng: Rng,
    notes: UnixDatagram,
    daemons: BTreeMap<u32, Child>,
    /// Ranks of named jobs, and launchers.
    children: Vec<(Job, Option<u32>, Child)>,
    started: u64,
    processes: BTreeMap<u32, Process>,
    /// The processes that have been killed or exiled, and so excuse errors.
    doomed: HashSet<u32>,
    pub is_outpost_exiled: bool,
    /// The named crew's ranks that are free for a newcomer.
    vacant: Vec<u32>,
    /// The brief crew's number, and when it is to stop.
    brief: (u64, Instant),
    tally: BTreeMap<String, u64>,
    /// The latest faults.
    diary: VecDeque<String>,
}

pub fn run(options: Options) -> Result<()> {
    let length = Duration::try_from_secs_f64(options.minutes * 60.0).context("bad minutes")?;
    site::prepare()?;
    println!("soak: {} minutes with seed {}", options.minutes, options.seed);
    let mut conductor = Conductor {
        began: Instant::now(),
        rng: rng_of((options.seed, "staff")),
        notes: UnixDatagram::bind(site::notes_path())?,
        daemons: BTreeMap::new(),
        children: Vec::new(),
        started: 0,
        processes: BTreeMap::new(),
        doomed: HashSet::new(),
        is_outpost_exiled: false,
        vacant: (NAMED.0.len() as u32..NAMED.1).collect(),
        brief: (0, Instant::now()),
        tally: BTreeMap::new(),
        diary: VecDeque::new(),
        options,
    };
    let growth = conductor.conduct(length).inspect_err(|_| {
        eprintln!("{}\n{}\n", site::status().unwrap_or_default(), site::last_words());
        conductor.diary.iter().for_each(|line| eprintln!("{line}"));
        eprintln!("{:7.2} s: the end", conductor.began.elapsed().as_secs_f64());
    })?;
    println!();
    conductor.tally.iter().for_each(|(what, count)| println!("{count:>15} {what}"));
    growth.judge(length)?;
    for what in REQUIRED.into_iter().filter(|_| length.as_secs() >= 60) {
        ensure!(conductor.tally.get(what) > Some(&0), "there were no {what}");
    }
    println!("\nsoak: passed");
    Ok(())
}

impl Conductor {
    fn conduct(&mut self, length: Duration) -> Result<Growth> {
        (1..=site::HOSTS).try_for_each(|host| self.start_daemon(host))?;
        while site::status()?.matches(" up ").count() < site::HOSTS as usize {
            ensure!(self.began.elapsed().as_secs() < 60, "the daemons do not find each other");
            std::thread::sleep(Duration::from_millis(50));
        }
        for (job, (hosts, _)) in [(Job::Named, NAMED), (Job::Service, SERVICE)] {
            (0..).zip(hosts).try_for_each(|(rank, &host)| self.start_rank(job, rank, host))?;
        }
        // A host's one XDP queue should go to a rank whose peers come and go.
        std::thread::sleep(Duration::from_millis(200));
        self.launch(Job::Launched)?;
        let mut faults = Faults::new(rng_of((self.options.seed, "faults")));
        while !self.are_crews_seated() {
            self.staff()?;
            self.listen()?;
        }

        let (mut growth, start) = (Growth::default(), Instant::now());
        let (mut samples, mut minutes) = (0, 0);
        while let Some(left) = length.checked_sub(start.elapsed()) {
            self.staff()?;
            self.listen()?;
            faults.heal(self, false)?;
            faults.strike(self, left)?;
            if start.elapsed() >= (length / 40).min(Duration::from_secs(1)) * samples {
                samples += 1;
                self.sample(&mut growth);
            }
            if std::mem::replace(&mut minutes, start.elapsed().as_secs() / 60) != minutes {
                println!(
                    "soak: {minutes} min, {} MB checked",
                    self.tally["bytes checked"] / 1_000_000
                );
            }
        }

        // The clients leave before the servers, and nobody is left waiting to be admitted.
        let is_client = |it: &Process| it.job == Job::Service && it.is_mortal();
        while !self.are_crews_seated()
            || self.processes.values().any(is_client)
            || self.clients().count() > 0
        {
            faults.heal(self, true)?;
            Vec::from_iter(self.at_work().filter(|it| is_client(it.1)).map(|it| it.0))
                .into_iter()
                .for_each(|pid| self.kill(pid));
            self.listen()?;
        }
        for job in [Job::Named, Job::Launched, Job::Brief(self.brief.0), Job::Service] {
            std::fs::write(job.stop_file(), "")?;
        }
        let stopped = Instant::now();
        while !self.children.is_empty() || !self.processes.is_empty() {
            ensure!(
                stopped.elapsed().as_secs() < self.options.patience + 5,
                "hang: a job does not end"
            );
            faults.heal(self, true)?;
            self.listen()?;
        }
        Ok(growth)
    }

    fn part(&mut self, job: Job) -> Part {
        self.started += 1;
        let Options { seed, share, sabotage, .. } = self.options;
        let seed = rng_of((seed, format!("{job:?}"))).u64(..);
        Part {
            job,
            seed,
            serial: self.started,
            share,
            sabotage: sabotage.filter(|_| job == Job::Launched),
        }
    }

    fn start_rank(&mut self, job: Job, rank: u32, host: u32) -> Result<()> {
        let choices = [
            ("UNISONO_IO", "sockets"),
            ("UNISONO_IO", "uring"),
            ("UNISONO_BULK", "copy"),
            ("UNISONO_BULK", "attach"),
            ("UNISONO_PROGRESS_THREAD", "on"),
        ];
        let settings = Vec::from_iter(
            choices.into_iter().filter(|_| job.is_mortal(rank) && self.rng.u8(..5) == 0),
        );
        let size = if job == Job::Named { NAMED.1 } else { SERVICE.1 };
        let child = site::start_rank(host, self.part(job), rank, size, &settings)?;
        self.record(
            "processes started",
            format!("{job:?} rank {rank} on h{host} starts with {settings:?}"),
        );
        self.children.push((job, Some(rank), child));
        Ok(())
    }

    fn launch(&mut self, job: Job) -> Result<()> {
        let child = site::launch(self.part(job))?;
        self.record("jobs launched", format!("{job:?} is launched"));
        self.children.push((job, None, child));
        Ok(())
    }

    pub fn start_daemon(&mut self, host: u32) -> Result<()> {
        self.daemons.insert(host, site::start_daemon(host)?);
        Ok(())
    }

    pub fn kill_daemon(&mut self, host: u32) {
        self.record("daemons killed", format!("the daemon of h{host} killed"));
        self.daemons.remove(&host).map(|mut daemon| daemon.kill().and_then(|()| daemon.wait()));
    }

    fn ranks_started(&self, job: Job) -> impl Iterator<Item = u32> {
        self.children.iter().filter(move |it| it.0 == job).filter_map(|it| it.1)
    }

    fn clients(&self) -> impl Iterator<Item = u32> {
        self.ranks_started(Job::Service).filter(|&rank| Job::Service.is_mortal(rank))
    }

    /// Replaces those who have gone.
    fn staff(&mut self) -> Result<()> {
        let hosts = 1..=site::HOSTS - u32::from(self.is_outpost_exiled);
        for rank in service::SERVERS..SERVICE.1 {
            if !self.clients().any(|it| it == rank) {
                let host = self.rng.u32(hosts.clone());
                self.start_rank(Job::Service, rank, host)?;
            }
        }
        // A newcomer would wait for ever for a member that it has never seen, and that is gone.
        let is_sound = |(_, it): &(u32, &Process)| it.job == Job::Named && it.is_mortal();
        let sound = self.at_work().filter(is_sound).count();
        let started = self.ranks_started(Job::Named).count();
        let is_settled =
            started + self.vacant.len() == NAMED.1 as usize && started == NAMED.0.len() + sound;
        if is_settled && !self.is_outpost_exiled {
            for rank in std::mem::take(&mut self.vacant) {
                let host = self.rng.u32(hosts.clone());
                self.start_rank(Job::Named, rank, host)?;
            }
        }
        let (number, end) = self.brief;
        if self.children.iter().any(|it| it.0 == Job::Brief(number)) {
            if Instant::now() >= end && !Job::Brief(number).is_stopped() {
                std::fs::write(Job::Brief(number).stop_file(), "")?;
            }
        } else if !self.is_outpost_exiled {
            self.brief = (number + 1, Instant::now() + BRIEF);
            self.launch(Job::Brief(number + 1))?;
        }
        Ok(())
    }

    /// The ranks that have not been killed. An exile may be among them.
    pub fn at_work(&self) -> impl Iterator<Item = (u32, &Process)> {
        self.processes.iter().map(|(&pid, it)| (pid, it)).filter(|(_, it)| !it.is_done)
    }

    /// Whether every crew's ranks know each other, so that a loss is an error to each.
    pub fn are_crews_seated(&self) -> bool {
        let crew = || self.processes.iter().filter(|(_, it)| it.job != Job::Service);
        let has_spoken = |(job, rank, child): &(Job, Option<u32>, Child)| match rank {
            Some(_) => *job == Job::Service || self.processes.contains_key(&child.id()),
            None => crew().any(|(_, it)| it.job == *job),
        };
        self.children.iter().all(has_spoken) && crew().all(|(_, it)| it.is_seated)
    }

    pub fn name(&self, pid: u32) -> String {
        self.processes.get(&pid).map_or_else(|| format!("process {pid}"), Process::name)
    }

    pub fn record(&mut self, kind: &str, line: String) {
        *self.tally.entry(kind.into()).or_default() += 1;
        self.diary.push_back(format!("{:7.2} s: {line}", self.began.elapsed().as_secs_f64()));
        self.diary.drain(..self.diary.len().saturating_sub(300));
    }

    pub fn signal(&self, pid: u32, signal: Signal) {
        // It may have ended meanwhile.
        self.processes.get(&pid).map(|it| pidfd_send_signal(&it.handle, signal));
    }

    pub fn kill(&mut self, pid: u32) {
        self.record("kills", format!("{} killed", self.name(pid)));
        self.doomed.insert(pid);
        self.signal(pid, Signal::KILL);
        self.processes.entry(pid).and_modify(|it| it.is_done = true);
    }

    pub fn doom_outpost(&mut self, kills: bool) {
        self.is_outpost_exiled = true;
        let there = self.at_work().filter(|(_, it)| it.host == site::OUTPOST);
        for pid in Vec::from_iter(there.map(|(pid, _)| pid)) {
            if kills { self.kill(pid) } else { _ = self.doomed.insert(pid) }
        }
    }
}
