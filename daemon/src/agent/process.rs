//! Starting ranks so that none outlives the agent, and ending all that they leave behind.

use rustix::process::{self, Pid, Resource, Signal, WaitOptions};
use rustix::thread::CpuSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use unisono_uapi::Rank;
use unisono_uapi::control::{AGENT_VARIABLE, RANK_VARIABLE, SIZE_VARIABLE};
use unisono_uapi::launch::{Exit, Orders};

/// From asm-generic/fcntl.h.
const F_SETSIG: libc::c_int = 10;

/// A started rank.
pub struct Started {
    pub child: Child,
    /// When this closes, as it does when the agent dies, the kernel kills the rank's process group.
    pub lifeline: OwnedFd,
}

/// How many descriptors the agent, or one of its ranks, may need.
pub fn descriptors_for(ranks_on_host: usize) -> u64 {
    512 + 6 * ranks_on_host as u64
}

/// Makes this process the parent of every orphan below it, and lets it and its ranks hold a few
/// descriptors for each rank of the host.
pub fn prepare(ranks_on_host: usize) -> io::Result<()> {
    process::set_child_subreaper(Some(process::getpid()))?;
    allow_descriptors(descriptors_for(ranks_on_host))
}

/// Lets this process hold `wanted` descriptors, or as many as it may.
pub fn allow_descriptors(wanted: u64) -> io::Result<()> {
    let mut limit = process::getrlimit(Resource::Nofile);
    let wanted = wanted.min(limit.maximum.unwrap_or(u64::MAX));
    limit.current = limit.current.map(|current| current.max(wanted));
    Ok(process::setrlimit(Resource::Nofile, limit)?)
}

/// A bare name that is not on the path may be one of the commands installed beside this one.
fn find_program(name: &OsString) -> OsString {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_found = name.as_encoded_bytes().contains(&b'/')
        || std::env::split_paths(&path).any(|directory| directory.join(name).is_file());
    let beside = std::env::current_exe().map(|own| own.with_file_name(name));
    beside
        .ok()
        .filter(|beside| !is_found && beside.is_file())
        .map_or_else(|| name.clone(), Into::into)
}

pub fn start(orders: &Orders, agent: u64, rank: Rank, cpus: &[usize]) -> io::Result<Started> {
    let (program, arguments) = orders.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(find_program(program));
    command
        .args(arguments)
        .envs(orders.environment.iter().cloned())
        .env(AGENT_VARIABLE, agent.to_string())
        .env(RANK_VARIABLE, rank.to_string())
        .env(SIZE_VARIABLE, orders.plan.host_of.len().to_string())
        .stdin(if rank == Rank(0) { Stdio::piped() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if Path::new(&orders.directory).is_dir() {
        command.current_dir(&orders.directory);
    }
    let lifeline = tie(&mut command, cpus)?;
    Ok(Started { child: command.spawn()?, lifeline })
}

/// Makes `command` start on `cpus`, if any are given, in a process group that the kernel kills
/// when the returned lifeline closes.
pub fn tie(command: &mut Command, cpus: &[usize]) -> io::Result<OwnedFd> {
    let (watched, lifeline) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
    let mut pin = CpuSet::new();
    cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| pin.set(cpu));
    let in_child = move || {
        let watched_fd = watched.as_raw_fd();
        // SAFETY: plain system calls on a descriptor that this closure owns.
        let is_tied = unsafe {
            for signal in crate::run::FORWARDED_SIGNALS {
                libc::signal(signal, libc::SIG_DFL);
            }
            libc::fcntl(watched_fd, libc::F_SETOWN, -libc::getpid()) == 0
                && libc::fcntl(watched_fd, F_SETSIG, libc::SIGKILL) == 0
                && libc::fcntl(watched_fd, libc::F_SETFL, libc::O_ASYNC) == 0
                && libc::fcntl(watched_fd, libc::F_SETFD, 0) == 0
        };
        if !is_tied {
            return Err(io::Error::last_os_error());
        }
        // For a rank that closes every descriptor, the lifeline among them.
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if pin.count() > 0 {
            rustix::thread::sched_setaffinity(None, &pin)?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls only.
    unsafe { command.process_group(0).pre_exec(in_child) };
    Ok(lifeline)
}

/// Why a rank did not start, with the status that a shell would give.
pub fn not_started(orders: &Orders, error: &io::Error) -> Exit {
    let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    let program = orders.command.first().map(|name| name.to_string_lossy()).unwrap_or_default();
    let hint = if !program.contains('/') && Path::new(&*program).is_file() {
        format!("; try ./{program}")
    } else {
        String::new()
    };
    Exit::NotStarted(status, format!("{program}: {error}{hint}"))
}

/// The next child that has ended.
pub fn reap() -> Option<(Pid, Exit)> {
    let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
    let signal = status.terminating_signal().map(Exit::Signal);
    Some((pid, signal.unwrap_or_else(|| Exit::Code(status.exit_status().unwrap_or(1)))))
}

/// Signals a rank that has not been reaped, and all in its process group.
pub fn signal_group(leader: Pid, signal: i32) {
    let Some(signal) = Signal::from_named_raw(signal) else { return };
    if process::kill_process_group(leader, signal).is_err() {
        // It has moved to another group.
        let _ = process::kill_process(leader, signal);
    }
}

/// Kills every child. Their own children become ours as they die, and follow.
pub fn kill_descendants() {
    let list = format!("/proc/self/task/{}/children", std::process::id());
    loop {
        let children = std::fs::read_to_string(&list).unwrap_or_default();
        let children =
            children.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
        // A child that has changed its user may be beyond our reach.
        let killed: Vec<_> =
            children.filter(|&pid| process::kill_process(pid, Signal::KILL).is_ok()).collect();
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
