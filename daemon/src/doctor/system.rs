//! The kernel's facilities and limits, and what this build has.

use super::{Lack, Outcome};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use unisono_drivers::{udp, uring, verbs};

/// The frames of one AF_XDP queue at the largest MTU.
const QUEUE_KIB: u64 = 5 << 10;
/// Under this, a job's long messages would often be copied.
const RDMA_KIB: u64 = 256 << 10;

/// A number under `/proc/sys`.
pub fn sysctl(path: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()
}

pub fn io_uring() -> Outcome {
    uring::probe().map(|()| "a ring was set up".into()).map_err(|error| {
        let fix = match (sysctl("kernel/io_uring_disabled"), error.kind()) {
            (Some(1..), _) => "sysctl kernel.io_uring_disabled=0",
            (_, std::io::ErrorKind::InvalidInput) => "use Linux 6.1 or later",
            (_, std::io::ErrorKind::OutOfMemory) => "raise `ulimit -l`",
            _ => {
                "allow io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile"
            }
        };
        Lack::new(error, "udp and tcp use plain sockets", fix)
    })
}

/// The launcher raises the soft limit by itself.
pub fn open_files() -> Outcome {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let wanted = crate::agent::descriptors_for(cpus);
    match getrlimit(Resource::Nofile).maximum {
        None => Ok("no limit".into()),
        Some(limit) if limit >= wanted => Ok(format!("up to {limit}")),
        Some(limit) => Err(Lack::new(
            format_args!("the hard limit is {limit}, and a rank for each CPU may need {wanted}"),
            "a large job may run out of descriptors",
            "raise `nofile` in /etc/security/limits.conf, or the container's --ulimit nofile",
        )),
    }
}

pub fn locked_memory(has_rdma: bool) -> Outcome {
    let is_exempt = rustix::thread::capabilities(None)
        .is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map(|bytes| bytes >> 10) {
        None => Ok("no limit".into()),
        Some(kib) if has_rdma && kib < RDMA_KIB => Err(Lack::new(
            format_args!(
                "the limit is {kib} KiB; RDMA takes {} KiB a port, and each long message in flight",
                verbs::BUFFER_BYTES >> 10
            ),
            "ports that do not fit are left out, and long messages that do not are copied",
            "`ulimit -l unlimited`, by `memlock` in /etc/security/limits.conf or `LimitMEMLOCK`",
        )),
        Some(kib) if kib >= QUEUE_KIB => Ok(format!("up to {kib} KiB")),
        Some(kib) => Err(Lack::new(
            format_args!("the limit is {kib} KiB, and an AF_XDP queue takes up to {QUEUE_KIB} KiB"),
            "only the daemon can set up a queue",
            "raise `ulimit -l`, unless the daemon serves this user",
        )),
    }
}

/// Asks as a rank does, since a container does not always show the limit.
pub fn socket_buffers() -> Outcome {
    let wanted = udp::SOCKET_BUFFER_BYTES;
    let granted = || -> std::io::Result<usize> {
        let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))?;
        udp::Udp::new(socket.try_clone()?.into(), false)?;
        // The kernel reports twice what it granted, the rest being for its own bookkeeping.
        Ok(rustix::net::sockopt::socket_recv_buffer_size(&socket)? / 2)
    };
    let why = match granted() {
        Ok(bytes) if bytes >= wanted => return Ok(format!("{} KiB for a socket", bytes >> 10)),
        Ok(bytes) => {
            format!("a socket gets {} of the {} KiB it asks for", bytes >> 10, wanted >> 10)
        }
        Err(error) => format!("opening a socket: {error}"),
    };
    let fix = format_args!("sysctl net.core.rmem_max={wanted} net.core.wmem_max={wanted}");
    Err(Lack::new(why, "bursts from many peers at once cost retransmissions", fix))
}

pub fn topology() -> Outcome {
    if cfg!(feature = "hwloc") {
        return Ok("built in".into());
    }
    Err(Lack::new(
        "this `unisono` was built without it",
        "ranks take CPUs in the order of their numbers, and --place is refused",
        "build with `--features hwloc`",
    ))
}
