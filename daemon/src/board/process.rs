//! Running a subtask: without privilege, with bounded output, and leaving no process behind.

use super::config::{Account, is_missing};
use crate::agent;
use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use unisono_board::record::{Ending, Excerpt, Outcome};
use unisono_board::worker::Run;

/// How long output is awaited from processes that have left the subtask's process group.
const STRAGGLER_GRACE: Duration = Duration::from_millis(500);

/// How a worker runs commands.
pub struct Runner {
    name: String,
    /// The user and group to change to, unless they are this process's own.
    identity: Option<(u32, u32)>,
    directory: Option<PathBuf>,
    environment: Vec<(OsString, OsString)>,
    /// This program, which launches the subtasks that have ranks.
    launcher: PathBuf,
}

impl Runner {
    fn new(name: &str, account: &Account) -> Result<Self> {
        let is_own = rustix::process::geteuid().as_raw() == account.uid;
        let needed = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::KILL;
        ensure!(
            is_own || rustix::thread::capabilities(None)?.effective.contains(needed),
            "running work as {} needs CAP_SETUID, CAP_SETGID and CAP_KILL: \
            under systemd, install unisono-worker.conf",
            account.name
        );
        let is_in_roots_group = rustix::process::getegid().is_root()
            || rustix::process::getgroups()?.iter().any(|group| group.is_root());
        ensure!(!is_own || !is_in_roots_group, "work never runs in root's group: leave that group");
        Ok(Self {
            name: name.into(),
            identity: (!is_own).then_some((account.uid, account.gid)),
            directory: None,
            environment: Vec::new(),
            launcher: std::env::current_exe()?,
        })
    }

    /// Commands get nothing of the daemon's environment but its `PATH`.
    pub fn for_daemon(
        name: &str,
        user: Account,
        directory: PathBuf,
        socket: &Path,
    ) -> Result<Self> {
        let runner = Self::new(name, &user)?;
        let environment = [
            ("PATH", std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into())),
            ("HOME", user.home.into()),
            ("USER", user.name.into()),
            ("UNISONO_DAEMON", socket.into()),
        ];
        let environment = environment.map(|(name, value)| (name.into(), value)).into();
        Ok(Self { directory: Some(directory), environment, ..runner })
    }

    /// Commands get this process's directory and environment.
    pub fn local(user: &Account) -> Result<Self> {
        Ok(Self { environment: std::env::vars_os().collect(), ..Self::new("local", user)? })
    }

    fn directory<'a>(&'a self, run: &'a Run) -> Option<&'a Path> {
        run.setting.directory.as_deref().map(Path::new).or(self.directory.as_deref())
    }

    fn command(&self, run: &Run) -> io::Result<Command> {
        let words = &run.subtask.command;
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command;
        if let Some(ranks) = run.subtask.ranks {
            command = Command::new(&self.launcher);
            // Pinned, two jobs on one worker would take the same CPUs.
            command.args([
                "run",
                "--quiet",
                "--bind",
                "none",
                "-n",
                &ranks.to_string(),
                "--",
                program,
            ]);
        } else {
            command = Command::new(program);
        }
        command
            .args(arguments)
            .env_clear()
            .envs(self.environment.iter().cloned())
            .envs(run.setting.environment.iter().cloned())
            .env("UNISONO_TASK", run.task.to_string())
            .env("UNISONO_SUBTASK", &run.subtask.name)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // This drops the other groups too, and comes before the change of directory.
        self.identity.map(|(uid, gid)| command.uid(uid).gid(gid));
        self.directory(run).map(|directory| command.current_dir(directory));
        let give_up_privilege = || {
            let none = CapabilitySet::empty();
            let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
            rustix::thread::set_capabilities(None, sets)?;
            Ok(rustix::thread::set_no_new_privs(true)?)
        };
        // SAFETY: the closure makes system calls only.
        unsafe { command.pre_exec(give_up_privilege) };
        Ok(command)
    }

    /// Runs a subtask to its end, or until the sender of `unwanted` is dropped.
    ///
    /// Each run has a thread: starting a program blocks for as long as its file system does, and the
    /// kernel kills the program when the thread that started it ends.
    pub async fn execute(self: Arc<Self>, run: Run, unwanted: oneshot::Receiver<()>) -> Outcome {
        let (runner, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let (ending, ended) = oneshot::channel();
        let body = move || drop(ending.send(runtime.block_on(runner.see_through(&run, unwanted))));
        let thread = std::thread::Builder::new().spawn(body).map(drop);
        ended.await.unwrap_or_else(|_| {
            let why = thread.map_or_else(|it| it.to_string(), |()| "its thread failed".into());
            Outcome::silent(Ending::NotRun(why), self.name.clone(), Duration::ZERO)
        })
    }

    async fn see_through(&self, run: &Run, unwanted: oneshot::Receiver<()>) -> Outcome {
        let start = Instant::now();
        let mut streams = [(); 2].map(|()| Excerpt::new(run.output_limit));
        let ending = self.watch(run, unwanted, &mut streams).await.unwrap_or_else(|error| {
            let program = run.subtask.command.first().map_or("", |it| it);
            let program =
                run.subtask.ranks.map_or(program.into(), |_| self.launcher.to_string_lossy());
            Ending::NotRun(match self.directory(run) {
                Some(it) if is_missing(it) => format!("there is no directory {}", it.display()),
                Some(it) => format!("{program:.200}, in {}: {error}", it.display()),
                None => format!("{program:.200}: {error}"),
            })
        });
        let [stdout, stderr] = streams.map(Excerpt::finish);
        Outcome { ending, worker: self.name.clone(), took: start.elapsed(), stdout, stderr }
    }

    async fn watch(
        &self,
        run: &Run,
        unwanted: oneshot::Receiver<()>,
        [stdout, stderr]: &mut [Excerpt; 2],
    ) -> io::Result<Ending> {
        let mut command = self.command(run)?;
        let _lifeline = agent::tie(&mut command, &[])?;
        let mut child = tokio::process::Command::from(command).spawn()?;
        let pid =
            child.id().and_then(|id| Pid::from_raw(id as i32)).ok_or(io::ErrorKind::NotFound)?;
        let pipes = (child.stdout.take(), child.stderr.take());
        let reading = async { _ = tokio::join!(keep(pipes.0, stdout), keep(pipes.1, stderr)) };
        let limit = run.subtask.timeout.unwrap_or(Duration::MAX);
        let running = async {
            let ending = tokio::select! {
                status = timeout(limit, child.wait()) => match status {
                    Ok(status) => {
                        let status = status?;
                        let code = Ending::Exited(status.code().unwrap_or(1));
                        // The group keeps its number from reuse while anything is left in it.
                        let _ = rustix::process::kill_process_group(pid, Signal::KILL);
                        return Ok(status.signal().map_or(code, Ending::Signalled));
                    }
                    Err(_) => Ending::TimedOut,
                },
                _ = unwanted => Ending::Signalled(libc::SIGKILL),
            };
            agent::signal_group(pid, libc::SIGKILL);
            child.wait().await.map(|_| ending)
        };
        tokio::pin!(reading, running);
        tokio::select! {
            () = &mut reading => running.await,
            ending = &mut running => tokio::select! {
                () = reading => ending,
                () = sleep(STRAGGLER_GRACE) => ending,
            },
        }
    }
}

async fn keep(pipe: Option<impl AsyncRead + Unpin>, excerpt: &mut Excerpt) {
    let (Some(mut pipe), mut piece) = (pipe, Vec::with_capacity(16 << 10)) else { return };
    while pipe.read_buf(&mut piece).await.is_ok_and(|len| len > 0) {
        excerpt.push(&piece);
        piece.clear();
    }
}
