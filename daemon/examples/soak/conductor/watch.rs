//! Hears the ranks and measures them, and fails at the first thing that is wrong.

use super::{Conductor, Process};
use crate::growth::Growth;
use crate::witness::Note;
use crate::{Job, site};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::time::{Duration, Instant};

impl Conductor {
    pub(super) fn sample(&self, growth: &mut Growth) {
        for (pid, process) in self.at_work() {
            if !process.is_mortal() && !matches!(process.job, Job::Brief(_)) {
                growth.sample(&process.name(), pid, process.heap);
            }
            if let (Job::Launched, Some(agent)) =
                (process.job, parent_of(pid).filter(|_| process.rank > 0))
            {
                growth.sample(&format!("agent on h{}", process.host), agent, 0);
            }
        }
        for (host, daemon) in self.daemons.range(..site::MODULE_HOST) {
            growth.sample(&format!("daemon on h{host}"), daemon.id(), 0);
        }
        for (.., launcher) in self.children.iter().filter(|it| it.0 == Job::Launched) {
            growth.sample("launcher", launcher.id(), 0);
        }
    }

    /// Waits a moment, and fails if anything has gone wrong.
    pub(super) fn listen(&mut self) -> Result<()> {
        std::thread::sleep(Duration::from_millis(20));
        // A process's last note is in the socket before it ends.
        let ended: Vec<_> =
            self.processes.iter().filter(|it| it.1.has_ended()).map(|it| *it.0).collect();
        let mut text = vec![0; 64 << 10];
        self.notes.set_nonblocking(true)?;
        while let Ok(len) = self.notes.recv(&mut text) {
            let (pid, note) = serde_json::from_slice(&text[..len])?;
            self.hear(pid, note).with_context(|| self.name(pid))?;
        }
        for pid in ended {
            let process = self.processes.remove(&pid).expect("it was listed");
            ensure!(process.is_done, "death: {} has ended unasked", process.name());
        }
        for (host, daemon) in &mut self.daemons {
            ensure!(daemon.try_wait()?.is_none(), "death: the daemon of h{host} has ended unasked");
        }
        for (job, rank, mut child) in std::mem::take(&mut self.children) {
            match child.try_wait()? {
                None => self.children.push((job, rank, child)),
                // 255 is the launcher's own failure, and any other status that of a rank.
                Some(status) if rank.is_none() && status.code().is_none_or(|code| code == 255) => {
                    bail!("death: the launcher of {job:?} has ended with {status}")
                }
                Some(_) => {}
            }
        }
        let is_stuck = |it: &&Process| it.progressed.elapsed().as_secs() >= self.options.patience;
        let stuck: Vec<_> = self.processes.values().filter(is_stuck).map(Process::name).collect();
        ensure!(stuck.is_empty(), "hang: no progress by {}", stuck.join(", "));
        Ok(())
    }

    fn hear(&mut self, pid: u32, note: Note) -> Result<()> {
        if let Note::Hello { job, rank, host } = note {
            let handle =
                pidfd_open(Pid::from_raw(pid as i32).context("no process")?, PidfdFlags::empty())?;
            let progressed = Instant::now();
            let process = Process {
                job,
                rank,
                host,
                handle,
                progressed,
                heap: 0,
                is_seated: false,
                is_done: false,
            };
            self.doomed.remove(&pid);
            self.doomed.extend((host == site::OUTPOST && self.is_outpost_exiled).then_some(pid));
            self.processes.insert(pid, process);
            return Ok(());
        }
        let is_doomed = self.doomed.contains(&pid);
        let process = self.processes.get_mut(&pid).context("it has not said hello")?;
        match note {
            Note::Progress { heap, tally } => {
                (process.progressed, process.heap) = (Instant::now(), heap);
                process.is_seated |= tally.contains_key("epochs");
                tally
                    .into_iter()
                    .for_each(|(what, count)| *self.tally.entry(what).or_default() += count);
            }
            Note::Blame(suspects, error) => {
                let is_excused = is_doomed || suspects.iter().any(|it| self.doomed.contains(it));
                ensure!(is_excused, "an error without a cause, {error}");
            }
            Note::Vacant(rank) => self.vacant.push(rank),
            Note::GaveUp(error) if is_doomed => {
                process.is_done = true;
                let line = format!("{} gave up: {error}", process.name());
                self.record("exiles that gave up", line);
            }
            Note::GaveUp(error) => bail!("an error without a cause: {error}"),
            Note::Wrong(what) => bail!(what),
            Note::Done => process.is_done = true,
            Note::Hello { .. } => {}
        }
        Ok(())
    }
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
