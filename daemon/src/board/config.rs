//! The `[worker]` table of the daemon's file, and where the board's commands find their key.

use crate::daemon::DEFAULT_FILE;
use crate::daemon::config::{Config, Seed};
use crate::daemon::key::ClusterKey;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use unisono_board::task::MOST_RANKS;

pub const BOARD_PORT: u16 = 7471;
const WORKER_PORT: NonZero<u16> = NonZero::new(7472).expect("it is not 0");

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct WorkerConfig {
    pub boards: Vec<Seed>,
    #[serde(default)]
    pub user: Account,
    #[serde(default)]
    pub slots: Slots,
    #[serde(default = "std::env::temp_dir")]
    pub directory: PathBuf,
    #[serde(default = "worker_port")]
    pub port: NonZero<u16>,
}

impl WorkerConfig {
    /// Why a worker cannot start with this table.
    pub fn problem(&self, has_cluster: bool) -> Option<String> {
        if !has_cluster {
            Some("a worker needs the cluster's key: set cluster.key-file".into())
        } else if self.boards.is_empty() {
            Some("a worker needs at least one board to read".into())
        } else if !self.directory.is_absolute() || is_missing(&self.directory) {
            Some(format!("{} is not the absolute path of a directory", self.directory.display()))
        } else {
            None
        }
    }
}

/// A directory that is closed to the daemon may well be open to the user of its work.
pub fn is_missing(directory: &Path) -> bool {
    let is_closed = |error: std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied;
    !directory.metadata().map_or_else(is_closed, |it| it.is_dir())
}

fn worker_port() -> NonZero<u16> {
    WORKER_PORT
}

/// How many processes a worker runs at a time.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "u32")]
pub struct Slots(pub u32);

impl Default for Slots {
    fn default() -> Self {
        Self(
            std::thread::available_parallelism()
                .map_or(1, |cpus| cpus.get() as u32)
                .min(MOST_RANKS),
        )
    }
}

impl TryFrom<u32> for Slots {
    type Error = String;

    fn try_from(count: u32) -> Result<Self, String> {
        let fits = (1..=MOST_RANKS).contains(&count);
        fits.then_some(Self(count)).ok_or_else(|| format!("a worker has 1 to {MOST_RANKS} slots"))
    }
}

impl Slots {
    pub fn parse(text: &str) -> Result<Self, String> {
        text.parse::<u32>().unwrap_or(0).try_into()
    }
}

/// The user that work runs as. It is never root, nor of root's group.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

impl Account {
    /// A number that the host has no name for is its own group.
    fn of(uid: u32) -> Self {
        match nix::unistd::User::from_uid(uid.into()).ok().flatten() {
            Some(user) => Self { name: user.name, uid, gid: user.gid.as_raw(), home: user.dir },
            None => Self { name: uid.to_string(), uid, gid: uid, home: "/".into() },
        }
    }
}

/// This process's user, or `nobody` in place of root.
impl Default for Account {
    fn default() -> Self {
        const NOBODY: u32 = 65534;
        match rustix::process::geteuid().as_raw() {
            0 => Self::of(NOBODY),
            own => Self::of(own),
        }
    }
}

impl TryFrom<toml::Value> for Account {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let name = value.as_str().map_or_else(|| value.to_string(), String::from);
        let found = nix::unistd::User::from_name(&name).ok().flatten();
        // To the kernel, the last number means "leave the user as it is".
        let number = name.parse().ok().filter(|&uid| uid != u32::MAX);
        match found.map(|user| user.uid.as_raw()).or(number).map(Self::of) {
            None => Err(format!("there is no user {name:?}: make it with `useradd`")),
            Some(Self { uid: 0, .. } | Self { gid: 0, .. }) => {
                Err("work never runs as root, or in root's group: name another user".into())
            }
            Some(account) => Ok(account),
        }
    }
}

impl From<Account> for String {
    fn from(account: Account) -> Self {
        account.name
    }
}

#[derive(clap::Args)]
pub struct KeySource {
    /// The cluster's key, or one from `unisono board key` [default: $UNISONO_BOARD_KEY_FILE, or
    /// that of the daemon's file]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The daemon's TOML file [default: /etc/unisono/daemon.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl KeySource {
    fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// The key of the boards.
    pub fn key(&self) -> Result<ClusterKey> {
        let variable = std::env::var_os("UNISONO_BOARD_KEY_FILE").filter(|it| !it.is_empty());
        if let Some(path) = self.key_file.clone().or(variable.map(Into::into)) {
            return ClusterKey::read_for_boards(&path).with_context(|| path.display().to_string());
        }
        let hint = "give --key-file, as the daemon's file yields no key";
        Ok(Config::read(self.path()).context(hint)?.1.context(hint)?.for_boards())
    }

    /// The boards that this host's worker reads.
    pub fn boards(&self) -> Result<Vec<Seed>> {
        #[derive(Deserialize)]
        struct File<T> {
            worker: T,
        }
        #[derive(Deserialize)]
        struct Worker {
            boards: Vec<Seed>,
        }
        // Unlike the whole file, this can be read by a user who cannot read the cluster's key.
        let text = std::fs::read_to_string(self.path()).ok();
        let file = text.and_then(|text| toml::from_str::<File<Worker>>(&text).ok());
        file.map(|file| file.worker.boards).filter(|boards| !boards.is_empty()).with_context(|| {
            format!(
                "{} names no worker.boards: give --board, or try a task here with `submit --local`",
                self.path().display()
            )
        })
    }
}
