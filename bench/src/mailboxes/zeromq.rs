//! ZeroMQ's REQ and REP sockets, in a C program that each rank builds and runs beside itself.

use super::contest::Stage;
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use unisono::Driver;

const SOURCE: &str = include_str!("zeromq.c");
/// Round trips in a turn.
const COUNT: u64 = 200;

pub struct Peer {
    scratch: tempfile::TempDir,
}

/// Where `scripts/peers` installs it.
fn prefix() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Some(variable("UNISONO_PEERS").or(Some(cache?.join("unisono/peers")))?.join("zeromq"))
}

impl Peer {
    /// `None` if libzmq is not installed.
    pub fn build(stage: &Stage) -> Result<Option<Self>> {
        let scratch = tempfile::tempdir()?;
        std::fs::write(scratch.path().join("zeromq.c"), SOURCE)?;
        let mut compile = Command::new("cc");
        compile.current_dir(&scratch).args(["-O2", "zeromq.c", "-o", "zeromq", "-lzmq"]);
        if let Some(prefix) = prefix().filter(|prefix| prefix.is_dir()) {
            let prefix = prefix.display();
            compile.arg(format!("-I{prefix}/include")).arg(format!("-L{prefix}/lib"));
            compile.arg(format!("-Wl,-rpath,{prefix}/lib"));
        }
        let is_built = compile.output().is_ok_and(|output| output.status.success());
        let has_both = stage.trade(is_built.into())? == 1 && is_built;
        if stage.is_first && !has_both {
            eprintln!("found no ZeroMQ to compare with: `scripts/peers zeromq` installs it");
        }
        Ok(has_both.then_some(Self { scratch }))
    }

    /// Each transport, with its I/O thread on the rank's own core, and on any.
    pub fn ways(&self, stage: &Stage, size: usize) -> Vec<(String, impl Fn() -> Result<f64>)> {
        let transports = &["tcp", "ipc"][..1 + usize::from(stage.driver == Driver::Shm)];
        let ways = transports.iter().flat_map(|&it| [(it, "pinned"), (it, "unpinned")]);
        let named = ways.map(move |way| {
            (format!("ZeroMQ, {}, {}", way.0, way.1), move || self.time(stage, size, way))
        });
        named.collect()
    }

    fn time(&self, stage: &Stage, size: usize, (transport, pinning): (&str, &str)) -> Result<f64> {
        let address = |number: u64| match (transport, number) {
            ("tcp", 0) => format!("tcp://{}:*", stage.listen),
            ("tcp", port) => format!("tcp://{}:{port}", stage.listen),
            (_, name) => format!("ipc://@unisono-bench-{name:x}"),
        };
        let name = if transport == "tcp" { 0 } else { fastrand::u64(1..) };
        let (role, number) =
            if stage.is_first { ("client", stage.trade(0)?) } else { ("server", name) };
        let mut child = Command::new("timeout")
            .args(["--foreground", "60"])
            .arg(self.scratch.path().join("zeromq"))
            .args([role, &address(number), pinning, &size.to_string(), &COUNT.to_string()])
            .stdout(Stdio::piped())
            .spawn()?;
        // The server prints where it listens, and the client its figure.
        let line = child.stdout.take().and_then(|out| BufReader::new(out).lines().next());
        let line = line.context("ZeroMQ's program printed nothing")??;
        if !stage.is_first {
            let port = line.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
            stage.trade(port.unwrap_or(name))?;
        }
        ensure!(child.wait()?.success(), "ZeroMQ's program failed");
        Ok(if stage.is_first { line.parse()? } else { 0.0 })
    }
}
