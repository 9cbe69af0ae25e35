//! The two ways to AF_XDP: the daemon, and this user's own privilege.

use super::{Lack, Outcome};
use anyhow::{Context, Result, bail};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};
use unisono::line::Line;
use unisono::{Rank, Settings};
use unisono_drivers::net::{Interface, Netlink};
use unisono_drivers::xdp::Broker;
use unisono_uapi::control::{self, FromRank, ToRank};
use unisono_uapi::net::{QueueTerms, XdpMode};
use unisono_uapi::status::{Health, Place};

const PATIENCE: Duration = Duration::from_secs(10);
const FALLBACK: &str = "ranks use udp here";

pub fn daemon(settings: &Settings) -> Outcome {
    const EFFECT: &str = "there are no named jobs, and only privileged users get AF_XDP";
    let Some(path) = &settings.daemon else {
        return Err(Lack::new("the `daemon` setting is off", EFFECT, "unset UNISONO_DAEMON"));
    };
    let nodes = crate::status::ask_daemon(path).map_err(|error| {
        let fix = match error.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                "as root, `systemctl enable --now unisono`; in a container, mount its socket"
            }
            Some(ErrorKind::PermissionDenied) => "give this user access to the socket's directory",
            _ => "see the daemon's log, `journalctl -u unisono`",
        };
        Lack::new(format_args!("{}: {error:#}", path.display()), EFFECT, fix)
    })?;
    let up = nodes.iter().filter(|node| node.health == Health::Up).count();
    Ok(format!("{} answers, with {up} of {} nodes up", path.display(), nodes.len()))
}

/// The outcome for each interface that a job could use, and for each in `to_attach`.
pub fn interfaces(
    settings: &Settings,
    to_attach: &[String],
    daemon: Option<&Path>,
) -> Vec<(String, Outcome)> {
    let all = match Netlink::open().and_then(|netlink| netlink.interfaces()) {
        Ok(all) => all,
        Err(error) => {
            let lack = Lack::new(error, "jobs stay on one host", "allow netlink route sockets");
            return vec![(to_attach.first().cloned().unwrap_or_default(), Err(lack))];
        }
    };
    let down = || {
        let fix = "see `ip address`";
        Err(Lack::new("no such interface is up with an address", "jobs cannot use it", fix))
    };
    let is_listed = |it: &&Interface| !it.is_loopback || to_attach.contains(&it.name);
    let check = |it: &Interface| {
        let outcome = check(it, to_attach.contains(&it.name), settings, daemon);
        (it.name.clone(), outcome)
    };
    let missing = to_attach.iter().filter(|name| all.iter().all(|it| it.name != **name));
    let mut outcomes: Vec<_> = all.iter().filter(is_listed).map(check).collect();
    outcomes.extend(missing.map(|name| (name.clone(), down())));
    if outcomes.is_empty() {
        let why = "only loopback is up with an address";
        outcomes.push((
            String::new(),
            Err(Lack::new(why, "jobs stay on one host", "see `ip address`")),
        ));
    }
    outcomes
}

/// Goes the way that a rank would: to the daemon if there is one.
fn check(
    interface: &Interface,
    may_attach: bool,
    settings: &Settings,
    daemon: Option<&Path>,
) -> Outcome {
    let name = &interface.name;
    if interface.mac.is_none() {
        let fix = "choose an Ethernet interface with --interface";
        return Err(Lack::new("it is not an Ethernet device", FALLBACK, fix));
    }
    if let Some(socket) = daemon {
        return match borrow_queue(socket, name, may_attach) {
            Ok(Some(terms)) => Ok(describe(&terms)),
            Ok(None) => Ok(format!("the daemon would lend a queue; `--attach {name}` tries that")),
            Err(why) => {
                let fix = "ask the operator; the daemon's file sets `xdp-group` and the quotas";
                Err(Lack::new(format_args!("{why:#}"), FALLBACK, fix))
            }
        };
    }
    let queues = Broker::rehearse(interface).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => {
                "start the daemon and join its `xdp-group`, or run as root with bpf(2) allowed"
            }
            _ if error.to_string().contains("ulimit") => "raise `ulimit -l`",
            _ => "use a kernel with CONFIG_XDP_SOCKETS, and allow AF_XDP in the seccomp profile",
        };
        Lack::new(error, FALLBACK, fix)
    })?;
    if let Some(id) = interface.xdp_program {
        let fix = format_args!("if it is no running job's, see `bpftool prog show id {id}`");
        return Err(Lack::new(format_args!("it has XDP program {id} already"), FALLBACK, fix));
    }
    if !may_attach {
        return Ok(format!(
            "a socket and the program loaded; queues: {queues}; `--attach {name}` tries the rest"
        ));
    }
    let terms = bind_queue(name, settings).map_err(|error| {
        Lack::new(error, FALLBACK, format_args!("see `ethtool -l {name}` and `dmesg`"))
    })?;
    Ok(describe(&terms))
}

/// The daemon decides before it asks for the port, and touches the interface only after.
fn borrow_queue(socket: &Path, name: &str, may_attach: bool) -> Result<Option<QueueTerms>> {
    let deadline = Some(Instant::now() + PATIENCE);
    let mut line = Line::to_daemon(socket)?;
    let job = u64::from_le_bytes(unisono_drivers::random()?);
    line.send(&FromRank::Visit(Place { job, size: 1, rank: Rank(0) }));
    line.send(&FromRank::WantQueue(name.into(), XdpMode::Generic));
    loop {
        match line.wait(deadline).context("asking the daemon")? {
            ToRank::AskSocket if may_attach => {
                let port = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
                line.send_encoded(control::encode(&FromRank::Socket), vec![port.into()]);
            }
            ToRank::AskSocket => return Ok(None),
            ToRank::Queue(terms) => return Ok(Some(terms)),
            ToRank::NoQueue(why) | ToRank::Rejected(why) => bail!(why),
            _ => {}
        }
    }
}

fn bind_queue(name: &str, settings: &Settings) -> io::Result<QueueTerms> {
    let port = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    // A mode that may reset the NIC is for the interfaces that the settings name.
    let is_named = settings.interfaces.iter().any(|it| it == name);
    let options = if is_named { settings.xdp_options() } else { Default::default() };
    Ok(Broker::default().grant(name, &options, port.as_fd())?.1.terms)
}

fn describe(QueueTerms { queue, mode, shortfalls, .. }: &QueueTerms) -> String {
    let shortfalls: String = shortfalls.iter().map(|it| format!("; {it}")).collect();
    format!("queue {queue} was bound in {mode} mode{shortfalls}")
}
