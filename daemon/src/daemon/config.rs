//! The daemon's TOML file. Each value is checked as it is read, so that an error names its line.

use super::cluster::site::Site;
use super::key::ClusterKey;
use crate::board::config::WorkerConfig;
use crate::node::{self, Quota, Terms};
use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use toml::Spanned;
use unisono_drivers::xdp;
use unisono_uapi::cluster::{DEFAULT_GATEWAY_PORT, DEFAULT_PORT};
use unisono_uapi::control::DAEMON_SOCKET;
use unisono_uapi::net::XdpMode;

#[derive(Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub name: NodeName,
    pub socket: SocketPath,
    xdp_group: Option<Group>,
    pub module_core: Option<usize>,
    pub metrics: Option<Spanned<SocketAddr>>,
    pub quota: Quota,
    pub cluster: Option<ClusterConfig>,
    pub worker: Option<Spanned<WorkerConfig>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    interface: BTreeMap<InterfaceName, InterfaceConfig>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ClusterConfig {
    key_file: Spanned<PathBuf>,
    /// The cluster file.
    pub file: Option<PathBuf>,
    #[serde(default)]
    pub seeds: Vec<Seed>,
    pub address: Option<OwnAddress>,
    #[serde(default = "default_port")]
    pub port: NonZero<u16>,
    #[serde(default = "default_gateway_port")]
    pub gateway_port: NonZero<u16>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct InterfaceConfig {
    native: bool,
    zero_copy: bool,
    busy_poll: bool,
    steer: bool,
    queues: Option<Queues>,
}

impl InterfaceConfig {
    fn options(&self) -> xdp::Options {
        let mode = match (self.zero_copy, self.native) {
            (true, _) => XdpMode::ZeroCopy,
            (false, true) => XdpMode::Native,
            (false, false) => XdpMode::Generic,
        };
        let queues = self.queues.clone().map_or(Vec::new(), |queues| queues.0);
        xdp::Options { mode, busy_poll: self.busy_poll, steer: self.steer, queues }
    }
}

fn default_port() -> NonZero<u16> {
    NonZero::new(DEFAULT_PORT).expect("it is not 0")
}

fn default_gateway_port() -> NonZero<u16> {
    NonZero::new(DEFAULT_GATEWAY_PORT).expect("it is not 0")
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: NodeName(node::host_name()),
            socket: SocketPath(DAEMON_SOCKET.into()),
            xdp_group: None,
            module_core: None,
            metrics: None,
            quota: Quota::default(),
            cluster: None,
            worker: None,
            interface: BTreeMap::new(),
        }
    }
}

/// Defines a value that is valid only if it passes a test.
macro_rules! checked {
    ($name:ident($inner:ty), $from:literal, $is_valid:expr, $rule:literal) => {
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
        #[serde(try_from = $from)]
        pub struct $name(pub $inner);

        impl TryFrom<$inner> for $name {
            type Error = &'static str;

            fn try_from(value: $inner) -> Result<Self, Self::Error> {
                let is_valid: fn(&$inner) -> bool = $is_valid;
                is_valid(&value).then_some(Self(value)).ok_or($rule)
            }
        }
    };
}

fn is_word(text: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len())
        && !text.contains(|it: char| it.is_whitespace() || it.is_control() || it == '/')
}

checked!(
    NodeName(String),
    "String",
    |name| is_word(name, 64),
    "a node's name is one word of up to 64 bytes"
);
checked!(
    InterfaceName(String),
    "String",
    |name| is_word(name, 15),
    "an interface's name is one word of up to 15 bytes"
);
checked!(
    SocketPath(PathBuf),
    "PathBuf",
    |path| path.is_absolute() && path.file_name().is_some() && path.as_os_str().len() < 108,
    "the socket needs an absolute path of under 108 bytes"
);
checked!(
    OwnAddress(IpAddr),
    "IpAddr",
    |ip| !ip.is_unspecified() && !ip.is_multicast(),
    "give the one address at which other nodes reach this one, or leave it out"
);

checked!(
    Queues(Vec<u32>),
    "Vec<u32>",
    |queues| !queues.is_empty(),
    "list at least one queue, or leave the list out for all"
);

/// A group of users, by name or by number.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct Group {
    pub name: String,
    pub gid: u32,
}

impl TryFrom<toml::Value> for Group {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let name = value.as_str().map_or_else(|| value.to_string(), String::from);
        let found = nix::unistd::Group::from_name(&name).ok().flatten();
        match found.map(|group| group.gid.as_raw()).or(name.parse().ok()) {
            Some(gid) => Ok(Self { name, gid }),
            None => Err(format!("there is no group {name:?}: make it with `groupadd`")),
        }
    }
}

impl From<Group> for String {
    fn from(group: Group) -> Self {
        group.name
    }
}

/// Another daemon to call at the start.
#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Seed {
    pub host: String,
    pub port: Option<u16>,
}

impl TryFrom<String> for Seed {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_name_part = |it: char| it.is_ascii_alphanumeric() || "-._".contains(it);
        let seed = |host: &str, port| {
            let host = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
            let is_name = !host.is_empty() && host.chars().all(is_name_part);
            (is_name || host.parse::<IpAddr>().is_ok()).then(|| Self { host: host.into(), port })
        };
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            seed(host, Some(port.parse::<NonZero<u16>>().ok()?.get()))
        };
        (seed(&text, None).or_else(with_port))
            .ok_or_else(|| format!("a seed is HOST, HOST:PORT or [IPV6]:PORT, not {text:?}"))
    }
}

impl From<Seed> for String {
    fn from(Seed { host, port }: Seed) -> Self {
        match port {
            None => host,
            Some(port) if host.contains(':') => format!("[{host}]:{port}"),
            Some(port) => format!("{host}:{port}"),
        }
    }
}

impl Config {
    pub fn xdp_terms(&self) -> Terms {
        let interfaces = self.interface.iter().map(|(name, it)| (name.0.clone(), it.options()));
        let group = self.xdp_group.clone().map(|group| (group.name, group.gid));
        Terms::Operator { group, interfaces: interfaces.collect() }
    }

    /// The options of each interface that AF_XDP may be used on.
    pub fn xdp_options(&self) -> impl Fn(&str) -> xdp::Options + Send + use<> {
        let interfaces = self.interface.clone();
        move |name| {
            interfaces.get(&InterfaceName(name.into())).cloned().unwrap_or_default().options()
        }
    }

    /// Reads the cluster file that this one, at `path`, names. It gives the seeds and the address
    /// that are not set.
    pub fn read_site(&mut self, path: &Path) -> Result<Option<Site>> {
        let Some(ClusterConfig { file: Some(file), seeds, address, .. }) = &mut self.cluster else {
            return Ok(None);
        };
        let site = Site::read(&path.with_file_name("").join(file), &self.name.0)?;
        if seeds.is_empty() {
            *seeds = site.seeds();
        }
        if address.is_none() {
            *address = site.control_address()?.map(OwnAddress);
        }
        Ok(Some(site))
    }

    /// The configuration in a file, and the key that it names.
    pub fn read(path: &Path) -> Result<(Self, Option<ClusterKey>)> {
        let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        let at = |offset: usize, problem: &dyn Display| {
            let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
            anyhow!("{}: line {line}: {problem}", path.display())
        };
        let config: Self = toml::from_str(&text)
            .map_err(|error| at(error.span().map_or(0, |span| span.start), &error.message()))?;
        if let Some(worker) = &config.worker {
            let problem = worker.get_ref().problem(config.cluster.is_some());
            problem.map_or(Ok(()), |problem| Err(at(worker.span().start, &problem)))?;
        }
        let Some(ClusterConfig { key_file, seeds, address, file, .. }) = &config.cluster else {
            let Some(metrics) = &config.metrics else { return Ok((config, None)) };
            let problem = "with no cluster.key-file the daemon listens on no network address: \
                set one, or use `unisono status --prometheus`";
            return Err(at(metrics.span().start, &problem));
        };
        let line = key_file.span().start;
        if seeds.is_empty() && address.is_none() && file.is_none() {
            return Err(at(
                line,
                &"a cluster needs seeds or a file, or for its first node an address",
            ));
        }
        let key_file = path.with_file_name("").join(key_file.get_ref());
        let key = ClusterKey::read(&key_file)
            .map_err(|error| at(line, &format_args!("{}: {error}", key_file.display())))?;
        Ok((config, Some(key)))
    }
}
