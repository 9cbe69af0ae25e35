//! The four test hosts: their daemons, the bridge between them, and starting processes there.

use crate::{Job, PART_VARIABLE, Part};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// On the test hosts' own `/run`.
pub const FOLDER: &str = "/run/soak";
pub const HOSTS: u32 = 4;
/// It has only ranks that may be lost.
pub const OUTPOST: u32 = 4;
/// Its daemon runs the launched crews' module, and is killed at times.
pub const MODULE_HOST: u32 = 3;

pub fn notes_path() -> String {
    format!("{FOLDER}/notes")
}

pub fn own_host() -> u32 {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    name.trim_start_matches('h').parse().expect("this is a test host")
}

/// `program` on `host`, as the same process.
fn on(host: u32, program: PathBuf) -> Command {
    let mut command = Command::new("ip");
    command.args(["netns", "exec", &format!("h{host}"), "unshare", "--uts", "sh", "-c"]);
    command.arg(format!("hostname h{host}; exec \"$0\" \"$@\"")).arg(program).stdin(Stdio::null());
    command
}

fn unisono() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.parent().context("it is in no folder")?.with_file_name("unisono"))
}

/// Each host's daemon has a socket of its own, as they share their files.
fn socket(host: impl std::fmt::Display) -> String {
    format!("{FOLDER}/{host}.sock")
}

fn log() -> Result<fs::File> {
    Ok(fs::File::options().append(true).create(true).open(format!("{FOLDER}/log"))?)
}

/// The end of what the daemons, launchers and ranks have printed.
pub fn last_words() -> String {
    let text = fs::read_to_string(format!("{FOLDER}/log")).unwrap_or_default();
    let lines: Vec<_> = text.lines().filter(|line| !line.contains("using udp")).collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

pub fn prepare() -> Result<()> {
    let is_test_host = std::env::var_os("UNISONO_TEST_RSH").is_some();
    ensure!(is_test_host, "it changes the network, so it runs only under `scripts/soak`");
    fs::create_dir(FOLDER)?;
    let key = format!("{FOLDER}/key");
    fs::write(&key, "a key for the soak test, and for nothing else")?;
    Ok(fs::set_permissions(key, fs::Permissions::from_mode(0o600))?)
}

pub fn start_daemon(host: u32) -> Result<Child> {
    let path = format!("{FOLDER}/h{host}.toml");
    let cpus = rustix::thread::sched_getaffinity(None)?;
    let core = (0..).find(|&cpu| cpus.is_set(cpu)).filter(|_| host == MODULE_HOST);
    let module = core.map_or(String::new(), |core| format!("module-core = {core}"));
    let cluster = "[cluster]\nkey-file = 'key'\nseeds = ['h1', 'h2']";
    fs::write(&path, format!("socket = '{}'\n{module}\n{cluster}", socket(format!("h{host}"))))?;
    let started = on(host, unisono()?).args(["daemon", "--config", &path]).stderr(log()?).spawn();
    started.context("starting a daemon")
}

/// Waiting ranks sleep soon, as there are many to a core.
const SPIN_US: &str = "30";

/// Starts `rank` of a named job of `size`, with further `settings`.
pub fn start_rank(
    host: u32,
    part: Part,
    rank: u32,
    size: u32,
    settings: &[(&str, &str)],
) -> Result<Child> {
    let mut command = on(host, std::env::current_exe()?);
    command.env(PART_VARIABLE, serde_json::to_string(&part)?).envs(settings.iter().copied());
    command.env("UNISONO_JOB", format!("{:?}", part.job)).env("UNISONO_SPIN_US", SPIN_US);
    command.env("UNISONO_RANK", rank.to_string()).env("UNISONO_SIZE", size.to_string());
    Ok(command.env("UNISONO_DAEMON", socket(format!("h{host}"))).stderr(log()?).spawn()?)
}

pub fn launch(part: Part) -> Result<Child> {
    let (ranks, hosts) = match part.job {
        Job::Launched => ("4", "h1:2,h2:1,h3:1"),
        _ => ("5", "h1:2,h2:1,h3:1,h4:1"),
    };
    let mut command = Command::new(unisono()?);
    command.args(["run", "-q", "-n", ranks, "--hosts", hosts, "--keep-going", "--bind", "none"]);
    command.args(["--spin-us", SPIN_US, "--rsh", &std::env::var("UNISONO_TEST_RSH")?]);
    command.arg("-x").arg(format!("{PART_VARIABLE}={}", serde_json::to_string(&part)?));
    command.args(["sh", "-c", &format!("UNISONO_DAEMON={} exec \"$0\"", socket("$(hostname)"))]);
    Ok(command.arg(std::env::current_exe()?).stdin(Stdio::null()).stderr(log()?).spawn()?)
}

/// What `unisono status` says, of the whole cluster.
pub fn status() -> Result<String> {
    let mut command = on(1, unisono()?);
    let output = command.args(["status", "--daemon", &socket("h1")]).output()?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// Has the bridge drop `loss` packets in a thousand, and all of the hosts that are `cut` off.
pub fn disturb(loss: u32, cut: impl Iterator<Item = u32>) -> Result<()> {
    let mut rules: String = cut
        .map(|host| format!("iifname \"port{host}\" drop; oifname \"port{host}\" drop; "))
        .collect();
    rules += &format!("numgen random mod 1000 < {loss} drop;");
    let chain = format!("chain forward {{ type filter hook forward priority 0; {rules} }}");
    let script = format!("flush ruleset; table bridge faults {{ {chain}; }}");
    let status = Command::new("ip").args(["netns", "exec", "switch", "nft", &script]).status()?;
    ensure!(status.success(), "nft failed");
    Ok(())
}
