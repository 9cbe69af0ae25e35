//! Settings, defined once for flags, `UNISONO_*` variables and the TOML file.

use crate::{Error, Result};
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;
use toml::de::{DeTable, DeValue};
use unisono_uapi::control::DAEMON_SOCKET;

pub use unisono_drivers::net::Io;
pub use unisono_drivers::verbs::{Options as Rdma, RingUse};
pub use unisono_uapi::net::{Driver, XdpMode};

/// The variable that names the settings file.
pub const FILE_VARIABLE: &str = "UNISONO_CONFIG";
/// The variable of the setting `resume`.
pub const RESUME_VARIABLE: &str = "UNISONO_RESUME";

/// What a job does about checkpoints that are there when it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    /// It fails, and leaves them alone.
    Never,
    /// It resumes from them, if the same command wrote them.
    SameCommand,
    /// It resumes from them, whatever command wrote them.
    AnyCommand,
}

/// How a large ordinary buffer reaches a rank on the same host, or over RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulk {
    /// Both sides copy through the ring at the same time.
    Copy,
    /// The receiver reads the sender's memory, where the kernel or the device allows it.
    Attach,
}

/// An endpoint's settings. [`DEFINITIONS`] describes each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The one driver to use, or `None` for the fastest that works.
    pub driver: Option<Driver>,
    /// Whether network packets are encrypted and authenticated.
    pub seal: bool,
    /// Whether RDMA, which is never sealed, may be chosen without being asked for.
    pub is_fabric_trusted: bool,
    /// Which RDMA ports to use, and how.
    pub rdma: Rdma,
    /// The network interfaces, the preferred one first, or none to follow the routes.
    pub interfaces: Vec<String>,
    /// The ports that ranks may listen on, or `None` for any.
    pub ports: Option<RangeInclusive<u16>>,
    /// Where the network lanes use io_uring.
    pub io: Io,
    /// How far AF_XDP reaches into the drivers of [`interfaces`](Self::interfaces), where no daemon decides.
    pub xdp_mode: XdpMode,
    /// How long a wait polls before it sleeps, or `None` for ever.
    pub spin: Option<Duration>,
    /// The way for large buffers, or `None` for whichever measures faster.
    pub bulk: Option<Bulk>,
    /// The most unmatched messages held for one sender.
    pub max_unmatched: u32,
    /// How long a host may be silent before its ranks count as gone.
    pub host_timeout: Duration,
    /// The socket of this host's daemon, or `None` to do without one.
    pub daemon: Option<PathBuf>,
    /// Whether a thread moves unfinished transfers along at once while the program computes.
    pub progress_thread: bool,
    /// Where checkpoints are kept, on each host.
    pub checkpoint_dir: PathBuf,
    /// How many whole checkpoints are kept.
    pub checkpoints_kept: usize,
    /// Whether the job goes on from a checkpoint.
    pub resume: Resume,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            driver: None,
            seal: true,
            is_fabric_trusted: false,
            rdma: Rdma::default(),
            interfaces: Vec::new(),
            ports: None,
            io: Io::Auto,
            xdp_mode: XdpMode::Generic,
            spin: Some(Duration::from_millis(2)),
            bulk: None,
            max_unmatched: 4_000_000,
            host_timeout: Duration::from_secs(10),
            daemon: Some(DAEMON_SOCKET.into()),
            progress_thread: false,
            checkpoint_dir: "unisono-checkpoints".into(),
            checkpoints_kept: 2,
            resume: Resume::Never,
        }
    }
}

/// One setting.
#[derive(Debug)]
pub struct Definition {
    /// Its name as a flag and as a key in the file.
    pub name: &'static str,
    /// The values it takes, the default first.
    pub values: &'static str,
    /// What it does.
    pub help: &'static str,
    set: fn(&mut Settings, &str) -> Option<()>,
}

fn choose<T: Copy>(text: &str, choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
}

fn switch(text: &str) -> Option<bool> {
    choose(text, &[("on", true), ("true", true), ("off", false), ("false", false)])
}

/// `value`, or `None` if `text` asks for the default.
fn or_auto<T>(text: &str, value: Option<T>) -> Option<Option<T>> {
    value.map(Some).or(text.eq_ignore_ascii_case("auto").then_some(None))
}

fn names(text: &str) -> Option<Vec<String>> {
    let names = text.split(',').map(str::trim).filter(|_| !text.eq_ignore_ascii_case("auto"));
    names.map(|name| (!name.is_empty()).then(|| name.into())).collect()
}

/// Every setting.
pub const DEFINITIONS: &[Definition] = &[
    Definition {
        name: "driver",
        values: "auto|shm|xdp|udp|tcp|verbs",
        help: "Use this driver between all ranks, or fail",
        set: |settings, text| {
            let all = [Driver::Shm, Driver::Xdp, Driver::Udp, Driver::Tcp, Driver::Verbs];
            let named = all.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
            or_auto(text, named).map(|driver| settings.driver = driver)
        },
    },
    Definition {
        name: "seal",
        values: "on|off",
        help: "Encrypt and authenticate network packets; off keeps a CRC, for a trusted fabric",
        set: |settings, text| switch(text).map(|seal| settings.seal = seal),
    },
    Definition {
        name: "interface",
        values: "auto|NAME,...",
        help: "Reach other hosts through these network interfaces, short messages by the first",
        set: |settings, text| names(text).map(|names| settings.interfaces = names),
    },
    Definition {
        name: "ports",
        values: "any|FIRST-LAST",
        help: "Listen on UDP and TCP ports of this range, one for each rank of a host",
        set: |settings, text| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let range = first.trim().parse().ok().zip(last.trim().parse().ok());
            let range = range.filter(|&(first, last)| 0 < first && first <= last);
            let range = range.map(|(first, last)| Some(first..=last));
            range
                .or(choose(text, &[("any", ())]).map(|()| None))
                .map(|ports| settings.ports = ports)
        },
    },
    Definition {
        name: "io",
        values: "auto|uring|sockets",
        help: "Use io_uring where it is faster, wherever it can be used, or nowhere",
        set: |settings, text| {
            choose(text, &[("auto", Io::Auto), ("uring", Io::Uring), ("sockets", Io::Sockets)])
                .map(|io| settings.io = io)
        },
    },
    Definition {
        name: "xdp-mode",
        values: "generic|native|zero-copy",
        help: "Without a daemon, how AF_XDP attaches to the interfaces named; native may reset a NIC",
        set: |settings, text| {
            let modes = [
                ("generic", XdpMode::Generic),
                ("native", XdpMode::Native),
                ("zero-copy", XdpMode::ZeroCopy),
            ];
            choose(text, &modes).map(|mode| settings.xdp_mode = mode)
        },
    },
    Definition {
        name: "fabric",
        values: "untrusted|trusted",
        help: "Trusted lets auto choose the verbs driver, whose traffic is never sealed",
        set: |settings, text| {
            choose(text, &[("untrusted", false), ("trusted", true)])
                .map(|it| settings.is_fabric_trusted = it)
        },
    },
    Definition {
        name: "rdma-ports",
        values: "auto|NAME,...",
        help: "Use these RDMA devices, DEVICE:PORTs or RoCE interfaces, the preferred one first",
        set: |settings, text| names(text).map(|names| settings.rdma.ports = names),
    },
    Definition {
        name: "rdma-partition",
        values: "auto|0x0001..0xffff",
        help: "The partition key; auto is the first in the port's table",
        set: |settings, text| {
            let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
            let key = digits.map_or_else(|| text.parse(), |it| u16::from_str_radix(it, 16));
            or_auto(text, key.ok().filter(|key| key << 1 != 0))
                .map(|it| settings.rdma.partition = it)
        },
    },
    Definition {
        name: "rdma-service-level",
        values: "0|0..15",
        help: "The service level of RDMA packets",
        set: |settings, text| {
            text.parse().ok().filter(|&it| it <= 15).map(|it| settings.rdma.service_level = it)
        },
    },
    Definition {
        name: "rdma-traffic-class",
        values: "0|0..255",
        help: "Their traffic class; on RoCE v2 it is four times the DSCP, plus the ECN bits",
        set: |settings, text| text.parse().ok().map(|it| settings.rdma.traffic_class = it),
    },
    Definition {
        name: "rdma-mtu",
        values: "auto|256|512|1024|2048|4096",
        help: "The largest path MTU, where a switch or router takes less than both ports",
        set: |settings, text| {
            let mtu = text.parse().ok().filter(|it| [256, 512, 1024, 2048, 4096].contains(it));
            or_auto(text, mtu).map(|it| settings.rdma.mtu = it)
        },
    },
    Definition {
        name: "rdma-ring",
        values: "auto|on|off",
        help: "Poll a ring for busy peers' messages; auto asks whether the device writes in order",
        set: |settings, text| {
            let forced = switch(text).map(|is_on| if is_on { RingUse::On } else { RingUse::Off });
            or_auto(text, forced).map(|it| settings.rdma.ring = it.unwrap_or_default())
        },
    },
    Definition {
        name: "spin-us",
        values: "2000|MICROSECONDS|forever",
        help: "How long a wait polls before it sleeps; forever never yields the core",
        set: |settings, text| {
            let micros =
                text.parse().ok().map(|micros: u32| Some(Duration::from_micros(micros.into())));
            micros.or(choose(text, &[("forever", None)])).map(|spin| settings.spin = spin)
        },
    },
    Definition {
        name: "bulk",
        values: "auto|copy|attach",
        help: "How large buffers move: a pipelined copy, or cross-memory attach and RDMA read",
        set: |settings, text| {
            choose(
                text,
                &[("auto", None), ("copy", Some(Bulk::Copy)), ("attach", Some(Bulk::Attach))],
            )
            .map(|bulk| settings.bulk = bulk)
        },
    },
    Definition {
        name: "max-unmatched",
        values: "4000000|1..1000000000",
        help: "The most unmatched messages that a rank holds for one sender",
        set: |settings, text| {
            let count = text.parse().ok().filter(|count| (1..=1_000_000_000).contains(count));
            count.map(|count| settings.max_unmatched = count)
        },
    },
    Definition {
        name: "host-timeout-s",
        values: "10|2..86400",
        help: "How long a host may be silent before its ranks count as gone",
        set: |settings, text| {
            let seconds = text.parse().ok().filter(|seconds| (2..=86_400).contains(seconds));
            seconds.map(|seconds| settings.host_timeout = Duration::from_secs(seconds))
        },
    },
    Definition {
        name: "daemon",
        values: "/run/unisono/daemon.sock|PATH|off",
        help: "The daemon's socket on each host, by its absolute path",
        set: |settings, text| {
            let path = (switch(text) != Some(false)).then(|| PathBuf::from(text));
            path.as_ref().is_none_or(|path| path.is_absolute()).then(|| settings.daemon = path)
        },
    },
    Definition {
        name: "progress-thread",
        values: "off|on",
        help: "Move unfinished transfers on another core while the program computes",
        set: |settings, text| switch(text).map(|is_on| settings.progress_thread = is_on),
    },
    Definition {
        name: "checkpoint-dir",
        values: "unisono-checkpoints|PATH",
        help: "Keep checkpoints in this directory, which hosts may share or have each their own of",
        set: |settings, text| (!text.is_empty()).then(|| settings.checkpoint_dir = text.into()),
    },
    Definition {
        name: "checkpoints-kept",
        values: "2|1..1000",
        help: "How many whole checkpoints to keep; with 1, a damaged one has none to fall back on",
        set: |settings, text| {
            let count = text.parse().ok().filter(|count| (1..=1000).contains(count));
            count.map(|count| settings.checkpoints_kept = count)
        },
    },
    Definition {
        name: "resume",
        values: "off|on|any",
        help: "Go on from the last whole checkpoint of the same command, as --restart does, or of any",
        set: |settings, text| {
            let switched =
                switch(text).map(|is_on| if is_on { Resume::SameCommand } else { Resume::Never });
            switched.or(choose(text, &[("any", Resume::AnyCommand)])).map(|it| settings.resume = it)
        },
    },
];

impl Definition {
    /// The name of its environment variable.
    pub fn variable(&self) -> String {
        format!("UNISONO_{}", self.name.to_uppercase().replace('-', "_"))
    }

    /// Sets it in `settings`. An error names `origin`, where `text` came from.
    pub fn apply(
        &self,
        settings: &mut Settings,
        text: &str,
        origin: impl fmt::Display,
    ) -> Result<()> {
        let Self { name, values, set, .. } = self;
        set(settings, text.trim())
            .ok_or_else(|| Error::Setting(format!("{origin}: {name} takes {values}, not {text:?}")))
    }
}

/// The settings in a TOML file, checked, with each value as text.
pub fn read_file(path: &Path) -> Result<Vec<(&'static Definition, String)>> {
    let fail =
        |problem: &dyn fmt::Display| Error::Setting(format!("{}: {problem}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|error| fail(&error))?;
    let table = DeTable::parse(&text).map_err(|error| fail(&error))?;
    let mut entries: Vec<(&Definition, String)> = Vec::new();
    for (key, value) in table.get_ref() {
        let line = text[..key.span().start].matches('\n').count() + 1;
        let name = key.get_ref().to_lowercase().replace('_', "-");
        let Some(definition) = DEFINITIONS.iter().find(|definition| definition.name == name) else {
            let names: Vec<_> = DEFINITIONS.iter().map(|definition| definition.name).collect();
            return Err(fail(&format!("line {line}: {name:?} is none of {}", names.join(", "))));
        };
        if entries.iter().any(|(other, _)| other.name == name) {
            return Err(fail(&format!("line {line}: {name} is set twice")));
        }
        let value = match value.get_ref() {
            DeValue::String(string) => string.to_string(),
            _ => text[value.span()].replace('_', ""),
        };
        definition.apply(
            &mut Settings::default(),
            &value,
            format_args!("{}: line {line}", path.display()),
        )?;
        entries.push((definition, value));
    }
    Ok(entries)
}

impl Settings {
    /// What a job without a daemon may do to an interface. A native attach can reset a NIC, and
    /// so is for named ones.
    pub fn xdp_options(&self) -> unisono_drivers::xdp::Options {
        let mode = if self.interfaces.is_empty() { XdpMode::Generic } else { self.xdp_mode };
        unisono_drivers::xdp::Options { mode, ..Default::default() }
    }

    /// The defaults, overridden by the file that `UNISONO_CONFIG` names, then by `UNISONO_*`.
    pub fn from_environment() -> Result<Self> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let mut settings = Self::default();
        if let Some(path) = variable(FILE_VARIABLE) {
            for (definition, value) in read_file(path.as_ref())? {
                definition.apply(&mut settings, &value, path.display())?;
            }
        }
        for definition in DEFINITIONS {
            if let Some(value) = variable(&definition.variable()) {
                definition.apply(&mut settings, &value.to_string_lossy(), definition.variable())?;
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_shown_is_the_default() {
        for definition in DEFINITIONS {
            let mut settings = Settings::default();
            definition
                .apply(&mut settings, definition.values.split('|').next().unwrap(), "")
                .unwrap();
            assert_eq!(settings, Settings::default());
        }
    }
}
