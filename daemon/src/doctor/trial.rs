//! Small real jobs of two ranks, each the doctor itself, which a hang or a crash cannot take down.

use super::{Lack, Outcome};
use anyhow::{Context, Result, bail, ensure};
use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;
use unisono::{Endpoint, Rank, Settings};

const PATIENCE: Duration = Duration::from_secs(10);
/// One of each protocol: inline, eager and rendezvous.
const SIZES: [usize; 3] = [8, 64 << 10, 1 << 20];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Trial {
    Shm,
    Attach,
    Udp,
    Tcp,
    Verbs,
}

impl Trial {
    /// Those that are run once, and not for each port.
    pub const ALL: [Self; 4] = [Self::Shm, Self::Attach, Self::Udp, Self::Tcp];

    pub fn name(self) -> &'static str {
        ["shm", "attach", "udp", "tcp", "verbs"][self as usize]
    }

    /// Runs it, with further flags for the launcher.
    pub async fn run(self, flags: &[&str]) -> Outcome {
        let seen = match self {
            Self::Shm => "two ranks exchanged messages through shared memory",
            Self::Attach => "one rank read another's memory",
            Self::Udp | Self::Tcp => "two ranks exchanged messages over loopback",
            Self::Verbs => "two ranks exchanged messages within the port",
        };
        self.launch(flags)
            .await
            .map(|()| seen.into())
            .map_err(|why| self.explain(format!("{why:#}")))
    }

    fn explain(self, why: String) -> Lack {
        match self {
            Self::Shm => Lack::new(
                why,
                "no job can run",
                "mount /proc, and let the process use memfd_create and abstract Unix sockets",
            ),
            Self::Attach => Lack::new(
                why,
                "large messages on one host are always copied through shared memory",
                match super::system::sysctl("kernel/yama/ptrace_scope") {
                    Some(1..) => "sysctl kernel.yama.ptrace_scope=0",
                    _ => "allow process_vm_readv in the seccomp profile",
                },
            ),
            Self::Udp | Self::Tcp => Lack::new(
                why,
                "jobs across hosts may not work",
                "bring `lo` up, and let the firewall and the `ports` setting allow UDP and TCP",
            ),
            Self::Verbs => Lack::new(
                why,
                super::rdma::EFFECT,
                "see `ulimit -l`, the `rdma-*` settings, and whether `ibv_rc_pingpong` works",
            ),
        }
    }

    async fn launch(self, further: &[&str]) -> Result<()> {
        let own = std::env::current_exe().context("finding this program")?;
        let driver = if self == Self::Attach { Self::Shm } else { self }.name();
        let bulk = if self == Self::Verbs { "auto" } else { "copy" };
        let flags = format!("run -q -n 2 --bind none --daemon off --bulk {bulk} --driver {driver}");
        let mut job = tokio::process::Command::new(&own);
        job.args(flags.split(' ')).args(further).arg(&own).args(["doctor", "--trial", self.name()]);
        let ended = job.stdin(Stdio::null()).kill_on_drop(true).output();
        let Ok(ended) = tokio::time::timeout(PATIENCE, ended).await else {
            bail!("a job of two ranks did not end in {PATIENCE:?}")
        };
        let ended = ended.context("starting a job")?;
        // The first rank to fail says why. If none could, the launcher has the last word.
        let (out, err) =
            (String::from_utf8_lossy(&ended.stdout), String::from_utf8_lossy(&ended.stderr));
        let why = out.lines().next().or(err.lines().last()).unwrap_or("the launcher failed");
        ensure!(ended.status.success(), "{}", why.trim_start_matches("unisono: "));
        Ok(())
    }

    /// The life of one rank. Returns the status to exit with.
    pub fn take_part(self, settings: &Settings) -> i32 {
        let mut endpoint = None;
        let result = unisono::init_with(settings).map_err(Into::into).and_then(|joined| {
            let endpoint = endpoint.insert(joined);
            if self == Self::Attach { read_peer(endpoint) } else { exchange(endpoint) }
        });
        // Said while the endpoint is open, and so before the peer has anything to complain of.
        result.inspect_err(|why| drop(writeln!(io::stdout(), "{why:#}"))).is_err().into()
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn exchange(endpoint: &Endpoint) -> Result<()> {
    let peer = endpoint.rank().0 ^ 1;
    for message in SIZES.map(pattern) {
        let sent = endpoint.isend(peer, 0, message.clone())?;
        ensure!(endpoint.recv_vec::<u8>(peer, 0)?.1 == message, "a message arrived damaged");
        endpoint.wait_all([sent])?;
    }
    Ok(())
}

/// The library falls back without a word, so this makes the system call itself.
fn read_peer(endpoint: &Endpoint) -> Result<()> {
    let offered = pattern(SIZES[1]);
    if endpoint.rank() == Rank(0) {
        endpoint.send(1, 0, &[std::process::id().into(), offered.as_ptr().addr() as u64])?;
        return Ok(endpoint.recv::<u8>(1, 0, &mut []).map(drop)?);
    }
    let (mut place, mut copy) = ([0u64; 2], vec![0; offered.len()]);
    endpoint.recv(0, 0, &mut place)?;
    let read = unisono_drivers::unix::read_process(place[0] as _, place[1], &mut copy);
    endpoint.send::<u8>(0, 0, &[])?;
    read.context("process_vm_readv")?;
    ensure!(copy == offered, "process_vm_readv brought other bytes");
    Ok(())
}
