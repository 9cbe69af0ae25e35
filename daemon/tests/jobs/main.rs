//! Whole jobs under the real launcher. A test with a rank body runs itself as the ranks.

mod board;
mod bypass;
mod checkpoints;
mod clusters;
mod daemon;
mod engines;
mod failures;
mod groups;
#[path = "../../../drivers/tests/support/hosts.rs"]
mod hosts;
mod lanes;
mod launcher;
mod locked_down;
mod mailboxes;
mod named;
mod names;
mod network;
mod nodes;
mod plan;
mod progress;
mod puppet;
mod scale;
mod segments;
mod soak;
mod spawning;
mod ssh;
mod status;
mod verbs;

use rustix::process::{Pid, Signal};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use unisono::{Endpoint, Rank, Result};

const LAUNCHER: &str = env!("CARGO_BIN_EXE_unisono");
const JOB_TIME_LIMIT: Duration = Duration::from_secs(150);

/// A deadline that only a hang reaches.
fn late() -> Instant {
    Instant::now() + Duration::from_secs(30)
}

/// In a rank of this test's job, runs `body` and exits. In the test itself, does nothing.
fn as_rank(body: impl FnOnce(&mut Endpoint) -> Result<()>) {
    if ["UNISONO_RANK", engines::RANK_MARK].iter().any(|name| std::env::var_os(name).is_some()) {
        let result = unisono::init().and_then(|mut endpoint| body(&mut endpoint));
        std::process::exit(result.inspect_err(|error| eprintln!("{error}")).is_err().into());
    }
}

/// `unisono run` with `flags`, for the caller to add the program to.
fn launcher(flags: &str) -> Command {
    let mut command = Command::new(LAUNCHER);
    command.arg("run").args(flags.split_whitespace()).stdin(Stdio::null());
    // A test's ranks talk to no daemon but one that it has started.
    command.env("UNISONO_DAEMON", "off");
    command
}

fn script(flags: &str, text: &str) -> Command {
    let mut command = launcher(flags);
    command.args(["sh", "-c", text]);
    command
}

struct Job {
    launcher: Child,
    out: BufReader<ChildStdout>,
    err: std::thread::JoinHandle<String>,
    /// Kills the launcher at the time limit, unless dropped before.
    _watchdog: std::sync::mpsc::Sender<()>,
}

#[derive(Debug)]
struct Ended {
    status: Option<i32>,
    out: String,
    err: String,
}

fn read_all(mut from: impl Read) -> String {
    let mut text = String::new();
    from.read_to_string(&mut text).unwrap();
    text
}

impl Job {
    fn start(command: &mut Command) -> Self {
        let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (out, err) = (launcher.stdout.take().unwrap(), launcher.stderr.take().unwrap());
        let handle = rustix::process::pidfd_open(
            Pid::from_child(&launcher),
            rustix::process::PidfdFlags::empty(),
        )
        .unwrap();
        let (watchdog, called_off) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let _ = called_off.recv_timeout(JOB_TIME_LIMIT);
            rustix::process::pidfd_send_signal(handle, Signal::KILL)
        });
        Self {
            launcher,
            out: BufReader::new(out),
            err: std::thread::spawn(|| read_all(err)),
            _watchdog: watchdog,
        }
    }

    /// Starts this test as the ranks of a job.
    fn of_this_test(flags: &str) -> Self {
        Self::start(launcher(flags).args(hosts::this_test()))
    }

    /// The rest of the next line that starts with `prefix`.
    fn next_line(&mut self, prefix: &str) -> String {
        let mut lines = (&mut self.out).lines().map(std::result::Result::unwrap);
        lines
            .find_map(|line| Some(line.strip_prefix(prefix)?.trim().to_owned()))
            .unwrap_or_else(|| panic!("no line {prefix:?}"))
    }

    /// The process that the next line starting with "pid" names.
    fn next_pid(&mut self) -> Pid {
        Pid::from_raw(self.next_line("pid").parse().unwrap()).unwrap()
    }

    fn signal(&self, signal: Signal) {
        send(Pid::from_child(&self.launcher), signal);
    }

    fn end(mut self) -> Ended {
        let out = read_all(&mut self.out);
        Ended { status: self.launcher.wait().unwrap().code(), out, err: self.err.join().unwrap() }
    }

    #[track_caller]
    fn succeed(self) -> Ended {
        self.end().expect(0, "")
    }
}

impl Ended {
    #[track_caller]
    fn expect(self, status: i32, message: &str) -> Self {
        assert!(
            self.status == Some(status) && self.err.contains(message),
            "{:?}\n{}",
            self.status,
            self.err
        );
        self
    }
}

/// The path of a program from a Debian `package`. Without it, the caller's test is skipped.
fn installed(program: &str, package: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin";
    let found = std::env::split_paths(&path).map(|it| it.join(program)).find(|it| it.is_file());
    if found.is_none() {
        assert!(std::env::var_os("CI").is_none(), "CI must install {package}");
        let note = format!("skipped a test: it needs the package {package}\n");
        // Past the test harness, which would swallow it.
        let _ = rustix::io::write(std::io::stderr(), note.as_bytes());
    }
    found
}

fn send(pid: Pid, signal: Signal) {
    rustix::process::kill_process(pid, signal).unwrap();
}

/// A process's state letter and parent, unless it has ended.
fn state_of(pid: Pid) -> Option<(char, Pid)> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let state = fields.next()?.chars().next().filter(|&state| state != 'Z')?;
    Some((state, Pid::from_raw(fields.next()?.parse().ok()?)?))
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Every rank sends every rank `rounds` messages of up to `longest` bytes, and checks those it gets.
fn all_to_all(endpoint: &Endpoint, rounds: u64, longest: usize) -> Result<()> {
    let message = |from: Rank, to: Rank, round: u64| {
        let seed = u64::from(from.0) << 48 | u64::from(to.0) << 32 | round;
        let mut rng = fastrand::Rng::with_seed(seed);
        payload(seed, rng.usize(..=longest) >> rng.u32(..16))
    };
    let rank = endpoint.rank();
    let mut sends = Vec::new();
    for (round, to) in (0..rounds).flat_map(|round| endpoint.ranks().map(move |to| (round, to))) {
        sends.push(endpoint.isend(to, round, message(rank, to, round))?);
    }
    for (round, from) in
        (0..rounds).flat_map(|round| endpoint.ranks().map(move |from| (round, from)))
    {
        let (status, bytes) = endpoint.recv_vec::<u8>(from, unisono::Any)?;
        assert!(status.tag.0 == round && bytes == message(from, rank, round));
    }
    Ok(endpoint.wait_all(sends).map(drop)?)
}

/// A figure in KiB from `/proc/self/status`.
fn memory_kib(field: &str) -> u64 {
    kib_in(&std::fs::read_to_string("/proc/self/status").unwrap(), field)
}

fn kib_in(status: &str, field: &str) -> u64 {
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap()
}
