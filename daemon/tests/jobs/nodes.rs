//! Daemons for tests, each with its own directory and socket.

use crate::*;
use serde_json::Value;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use unisono::line::Line;
use unisono_uapi::control::ToRank;

pub const KEY: &str = "a key for tests, and for nothing else at all";

/// `program` on a test host, or here. It dies with the thread that starts it.
pub fn on(host: Option<u32>, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(if host.is_some() { "ip" } else { "env" });
    command.args(host.iter().flat_map(|host| ["netns".into(), "exec".into(), format!("h{host}")]));
    let tie = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(tie) }.arg(program).stdin(Stdio::null());
    command
}

pub fn write_private(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

pub struct Daemon {
    pub host: Option<u32>,
    pub directory: tempfile::TempDir,
    pub socket: PathBuf,
    process: Option<Child>,
}

impl Daemon {
    /// Starts a daemon whose file ends with `config`, and whose directory holds `key`.
    pub fn start(host: Option<u32>, config: &str, key: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let socket = directory.path().join("daemon.sock");
        write_private(&directory.path().join("key"), key);
        let config = format!("name = 'h{}'\nsocket = {socket:?}\n{config}", host.unwrap_or(0));
        fs::write(directory.path().join("daemon.toml"), config).unwrap();
        let mut daemon = Self { host, directory, socket, process: None };
        daemon.revive();
        daemon
    }

    /// Starts daemons on the first `count` test hosts, and waits until each knows of all.
    pub fn cluster(count: u32, config: &str) -> Vec<Self> {
        let config = format!("{config}\n[cluster]\nkey-file = 'key'\nseeds = ['h1']");
        let daemons: Vec<_> =
            (1..=count).map(|host| Self::start(Some(host), &config, KEY)).collect();
        daemons.iter().for_each(|it| eventually(|| it.nodes_that_are("up") == count as usize));
        daemons
    }

    pub fn command(&self) -> Command {
        let mut command = on(self.host, LAUNCHER);
        command.args(["daemon", "--config"]).arg(self.directory.path().join("daemon.toml"));
        command
    }

    pub fn revive(&mut self) {
        let log = File::create(self.directory.path().join("log")).unwrap();
        self.process = Some(self.command().stderr(log).spawn().unwrap());
        eventually(|| self.log().contains("ready: "));
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().unwrap())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    /// What `unisono status` prints with `flags`.
    pub fn show(&self, flags: &str) -> String {
        let mut command = on(self.host, LAUNCHER);
        command.arg("status").args(flags.split_whitespace()).arg("--daemon").arg(&self.socket);
        Job::start(&mut command).succeed().out
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.show("--json")).unwrap()
    }

    pub fn nodes_that_are(&self, health: &str) -> usize {
        self.status()["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["health"] == health)
            .count()
    }

    pub fn line(&self) -> Line {
        Line::to_daemon(&self.socket).unwrap()
    }

    /// A connection that the daemon takes for one of user `uid`. It needs root.
    pub fn line_of(&self, uid: u32) -> Line {
        let connect = || {
            // The kernel keeps a user for each thread.
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid)).unwrap();
            self.line()
        };
        std::thread::scope(|threads| threads.spawn(connect).join().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon of host {:?} said:\n{}", self.host, self.log());
        }
        self.kill();
    }
}

pub fn answer(line: &mut Line) -> ToRank {
    line.wait(Some(Instant::now() + Duration::from_secs(20))).unwrap()
}

#[track_caller]
pub fn assert_refused(mut line: Line, words: &str) {
    match answer(&mut line) {
        ToRank::Rejected(why) => assert!(why.contains(words), "{why}"),
        other => panic!("{other:?}"),
    }
}

/// The response to an HTTP request.
pub fn http(address: &str, request: &str) -> String {
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    std::io::Write::write_all(&mut stream, request.as_bytes()).unwrap();
    read_all(stream)
}
