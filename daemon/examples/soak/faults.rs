//! The harm that the conductor does, and undoes. Several faults can be in force at once.

use crate::conductor::{Conductor, Process};
use crate::{Job, site};
use anyhow::Result;
use fastrand::Rng;
use rustix::process::Signal;
use std::time::{Duration, Instant};

/// Packets lost in a thousand.
const LOSSES: [u32; 8] = [0, 0, 0, 1, 5, 10, 30, 100];
/// In milliseconds. With TCP's pauses, that stays well within the library's `host-timeout-s`.
const LONGEST_OUTAGE: u64 = 2000;
/// Around that timeout, so that some peers may give a host up and others not.
const EXILE: std::ops::Range<u64> = 8000..25_000;
/// Partitions back to back would be one long one.
const BETWEEN_PARTITIONS: Duration = Duration::from_secs(8);
const PARTITIONS_PER_EXILE: u32 = 6;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Partition(u32),
    /// A partition of the outpost, which may cost its ranks their lives.
    Exile,
    Pause(u32),
    DaemonDown(u32),
}

pub struct Faults {
    rng: Rng,
    next: Instant,
    next_partition: Instant,
    until_exile: u32,
    loss: u32,
    /// Each with its end.
    active: Vec<(Instant, Fault)>,
}

impl Faults {
    pub fn new(rng: Rng) -> Self {
        let now = Instant::now();
        Self { rng, next: now, next_partition: now, until_exile: 0, loss: 0, active: Vec::new() }
    }

    fn has(&self, fault: Fault) -> bool {
        self.active.iter().any(|(_, it)| *it == fault)
    }

    fn set_bridge(&self) -> Result<()> {
        let cut = self.active.iter().filter_map(|(_, fault)| match fault {
            Fault::Partition(host) => Some(*host),
            Fault::Exile => Some(site::OUTPOST),
            _ => None,
        });
        site::disturb(self.loss, cut)
    }

    /// Undoes the faults whose time is up, or all if the run is over.
    pub fn heal(&mut self, conductor: &mut Conductor, is_over: bool) -> Result<()> {
        let now = Instant::now();
        for (_, fault) in Vec::from_iter(self.active.extract_if(.., |(end, _)| *end <= now)) {
            conductor.is_outpost_exiled &= fault != Fault::Exile;
            match fault {
                Fault::Partition(_) | Fault::Exile => self.set_bridge()?,
                Fault::Pause(pid) => conductor.signal(pid, Signal::CONT),
                Fault::DaemonDown(host) => conductor.start_daemon(host)?,
            }
        }
        if is_over && std::mem::take(&mut self.loss) > 0 {
            self.set_bridge()?;
        }
        Ok(())
    }

    /// Does the next harm, if it is time. No exile begins that would outlast the time `left`.
    pub fn strike(&mut self, conductor: &mut Conductor, left: Duration) -> Result<()> {
        let now = Instant::now();
        if now < self.next {
            return Ok(());
        }
        // Each strike draws the same numbers, whatever it then finds.
        let mut rng = self.rng.fork();
        self.next = now + Duration::from_millis(rng.u64(..1000));
        let outage = now + Duration::from_millis(rng.u64(..LONGEST_OUTAGE) >> rng.u32(..4));
        let (kind, choice) = (rng.u32(..400), rng.usize(..));
        let pick = |suits: &dyn Fn(&Process) -> bool| {
            let pids: Vec<_> =
                conductor.at_work().filter(|(_, it)| suits(it)).map(|it| it.0).collect();
            pids.get(choice % pids.len().max(1)).copied()
        };
        let may_cut = now >= self.next_partition;
        let may_exile = conductor.are_crews_seated() && left.as_millis() > EXILE.end.into();
        match kind {
            0..80 => {
                self.loss = LOSSES[choice % LOSSES.len()];
                conductor.record("changes of loss", format!("{} in 1000 lost", self.loss));
                self.set_bridge()?;
            }
            80..160 => {
                if let Some(pid) = pick(&|_| true).filter(|&pid| !self.has(Fault::Pause(pid))) {
                    conductor.record(
                        "pauses",
                        format!("{} paused for {:?}", conductor.name(pid), outage - now),
                    );
                    conductor.signal(pid, Signal::STOP);
                    self.active.push((outage, Fault::Pause(pid)));
                }
            }
            160..260 => {
                let is_client = |it: &Process| it.job == Job::Service && it.is_mortal();
                pick(&is_client).into_iter().for_each(|pid| conductor.kill(pid));
            }
            260..330 if conductor.are_crews_seated() => {
                let is_member = |it: &Process| it.job != Job::Service && it.is_mortal();
                pick(&is_member).into_iter().for_each(|pid| conductor.kill(pid));
            }
            330..394 if may_cut && (self.until_exile > 0 || !may_exile) => {
                let host = rng.u32(1..=site::HOSTS);
                conductor.record("partitions", format!("h{host} cut off for {:?}", outage - now));
                self.next_partition = outage + BETWEEN_PARTITIONS;
                self.until_exile = self.until_exile.saturating_sub(1);
                self.active.push((outage, Fault::Partition(host)));
                self.set_bridge()?;
            }
            330..394 if may_cut => {
                self.until_exile = PARTITIONS_PER_EXILE;
                let end = now + Duration::from_millis(rng.u64(EXILE));
                conductor.record("exiles", format!("the outpost cut off for {:?}", end - now));
                self.next_partition = end + 2 * BETWEEN_PARTITIONS;
                self.active.push((end, Fault::Exile));
                self.set_bridge()?;
                let has_lost_power = rng.bool();
                conductor.doom_outpost(has_lost_power);
                if has_lost_power {
                    self.stop_daemon(conductor, site::OUTPOST, end);
                }
            }
            394.. => self.stop_daemon(conductor, site::MODULE_HOST, outage),
            _ => {}
        }
        Ok(())
    }

    fn stop_daemon(&mut self, conductor: &mut Conductor, host: u32, end: Instant) {
        if !self.has(Fault::DaemonDown(host)) {
            conductor.kill_daemon(host);
            self.active.push((end, Fault::DaemonDown(host)));
        }
    }
}
