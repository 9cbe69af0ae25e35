//! The privileged side of AF_XDP: it owns each interface's program, and hands out its queues.

use super::program::{Redirect, Target};
use super::socket;
use super::steering::Rule;
use crate::Doing;
use crate::net::{Interface, Netlink};
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::{self, SocketType, ipproto, sockopt};
use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};
use unisono_uapi::net::{QueueTerms, XdpMode};

/// A queue stays busy for tens of milliseconds after its last socket closed.
const QUEUE_PATIENCE: Duration = Duration::from_millis(300);
/// The longest that one request waits for all busy queues together.
const BIND_PATIENCE: Duration = Duration::from_secs(2);

/// What an operator allows on an interface. The default resets nothing and changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// The mode to try first.
    pub mode: XdpMode,
    /// Whether ranks drive their queues by system calls, in place of interrupts.
    pub busy_poll: bool,
    /// Whether the NIC is told to send each port's packets to its queue.
    pub steer: bool,
    /// The queues that may be handed out, or none for all.
    pub queues: Vec<u32>,
}

/// What a rank needs to use a queue. The descriptors can be passed to an unprivileged process.
#[derive(Debug)]
pub struct Grant {
    /// The bound AF_XDP socket.
    pub socket: OwnedFd,
    /// The memfd with its frames.
    pub frames: OwnedFd,
    /// What was granted.
    pub terms: QueueTerms,
}

#[derive(Debug)]
struct Attachment {
    redirect: Redirect,
    mode: XdpMode,
    /// Why the mode is not the one asked for.
    shortfall: Option<String>,
    taken: Mutex<BTreeSet<u32>>,
}

impl Attachment {
    fn new(interface: &Interface, mode: XdpMode) -> io::Result<Self> {
        let native = (mode != XdpMode::Generic).then(|| Redirect::attach(interface.index, true));
        let (redirect, mode, shortfall) = match native {
            Some(Ok(redirect)) => (redirect, XdpMode::Native, None),
            refused => {
                let shortfall =
                    refused.and_then(Result::err).map(|it| format!("no native mode: {it}"));
                (Redirect::attach(interface.index, false)?, XdpMode::Generic, shortfall)
            }
        };
        Ok(Self { redirect, mode, shortfall, taken: Mutex::default() })
    }

    fn taken(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Keeps a port's packets going to a queue. Without it they go to the UDP socket again.
#[derive(Debug)]
pub struct Lease {
    attachment: Arc<Attachment>,
    queue: u32,
    _rules: Vec<Rule>,
    /// So that nobody else gets the port while its packets are redirected.
    _port: OwnedFd,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.attachment.redirect.release(self.queue);
        self.attachment.taken().remove(&self.queue);
    }
}

/// Hands out queues. It needs CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF and lockable memory.
#[derive(Debug, Default)]
pub struct Broker {
    /// A generic program slows TCP down, and so goes with its last lease.
    attachments: HashMap<u32, Weak<Attachment>>,
    /// A native one stays, as attaching and detaching may each reset the NIC.
    kept: Vec<Arc<Attachment>>,
}

/// The port of a UDP socket, if holding that socket keeps everyone else off the port.
fn port_of(udp: BorrowedFd<'_>) -> io::Result<u16> {
    let ours =
        std::net::UdpSocket::from(net::socket(net::AddressFamily::INET, SocketType::DGRAM, None)?);
    // SAFETY: the cookie is an integer.
    let namespace = |socket| unsafe {
        crate::unix::option::<u64>(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)
    };
    // SAFETY: as above.
    let device =
        unsafe { crate::unix::option::<i32>(udp, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX) };
    let address = SocketAddr::try_from(net::getsockname(udp)?).ok();
    let is_exclusive = sockopt::socket_type(udp)? == SocketType::DGRAM
        && sockopt::socket_protocol(udp)? == Some(ipproto::UDP)
        && namespace(udp) == namespace(ours.as_fd())
        && device == Some(0)
        && !sockopt::socket_reuseaddr(udp)?
        && sockopt::ipv6_v6only(udp) != Ok(true);
    let address = address.filter(|it| is_exclusive && it.ip().is_unspecified() && it.port() != 0);
    let wrong = || {
        io::Error::other(
            "the socket shown does not hold a UDP port on all of this host's addresses",
        )
    };
    address.map(|address| address.port()).ok_or_else(wrong)
}

/// The receive queues that an interface has now. One that does not say gets each number tried.
fn queue_count(interface: &Interface) -> u32 {
    super::steering::receive_queues(&interface.name)
        .unwrap_or(super::program::QUEUES)
        .min(super::program::QUEUES)
}

impl Broker {
    /// Does all of a grant that leaves `interface` untouched, and returns its number of queues.
    pub fn rehearse(interface: &Interface) -> io::Result<u32> {
        socket::Unbound::open(interface.mtu)?;
        Redirect::load().map(|_| queue_count(interface))
    }

    /// Binds a free queue of the interface called `name`, and redirects to it the packets for the
    /// port of `udp`. It may block for two seconds while queues are busy.
    pub fn grant(
        &mut self,
        name: &str,
        options: &Options,
        udp: BorrowedFd<'_>,
    ) -> io::Result<(Lease, Grant)> {
        self.try_grant(name, options, udp).doing(name)
    }

    fn try_grant(
        &mut self,
        name: &str,
        options: &Options,
        udp: BorrowedFd<'_>,
    ) -> io::Result<(Lease, Grant)> {
        let interface = Netlink::open()?.interface(name)?;
        let port = port_of(udp)?;
        let mut ips = [true, false].map(|is_ipv4| interface.first_ip(is_ipv4));
        ips[1].take_if(|_| sockopt::socket_domain(udp) == Ok(net::AddressFamily::INET));
        let unbound = socket::Unbound::open(interface.mtu)?;
        let attachment = self.attachment(&interface, options.mode)?;
        let mut terms = QueueTerms {
            interface: name.into(),
            queue: 0,
            frame_bytes: unbound.frame_bytes as u32,
            mode: attachment.mode,
            is_busy_polled: false,
            is_steered: false,
            shortfalls: attachment.shortfall.iter().cloned().collect(),
        };
        let wants_zero_copy =
            options.mode == XdpMode::ZeroCopy && attachment.mode == XdpMode::Native;
        terms.queue = bind_free_queue(&interface, options, &attachment, |queue| {
            // The kernel takes zero-copy where the driver has it, unless told to copy.
            unbound.bind(interface.index, queue, wants_zero_copy)
        })?;
        attachment.taken().insert(terms.queue);
        let mut lease = Lease {
            attachment,
            queue: terms.queue,
            _rules: Vec::new(),
            _port: udp.try_clone_to_owned()?,
        };
        if wants_zero_copy && unbound.is_zero_copy() {
            terms.mode = XdpMode::ZeroCopy;
        } else if wants_zero_copy {
            terms.shortfalls.push("no zero-copy mode: the driver lacks it".into());
        }
        if options.busy_poll {
            let result =
                unbound.prefer_busy_polling().map_err(|it| format!("no busy polling: {it}"));
            terms.is_busy_polled = result.map_err(|it| terms.shortfalls.push(it)).is_ok();
        }
        if options.steer {
            let rule = |&ip| Rule::insert(name, (ip, port).into(), terms.queue);
            match ips.iter().flatten().map(rule).collect() {
                Ok(rules) => (lease._rules, terms.is_steered) = (rules, true),
                Err(error) => terms.shortfalls.push(format!("no flow steering: {error}")),
            }
        }
        let (socket, frames) = unbound.into_descriptors();
        lease.attachment.redirect.serve(terms.queue, Target::new(port, ips), socket.as_fd())?;
        Ok((lease, Grant { socket, frames, terms }))
    }

    fn attachment(&mut self, interface: &Interface, mode: XdpMode) -> io::Result<Arc<Attachment>> {
        interface.mac.ok_or_else(|| io::Error::other("it is not an Ethernet device"))?;
        if let Some(attachment) = self.attachments.get(&interface.index).and_then(Weak::upgrade) {
            return Ok(attachment);
        }
        let attachment = Arc::new(Attachment::new(interface, mode)?);
        self.attachments.insert(interface.index, Arc::downgrade(&attachment));
        self.kept.extend((attachment.mode == XdpMode::Native).then(|| attachment.clone()));
        Ok(attachment)
    }
}

fn bind_free_queue(
    interface: &Interface,
    options: &Options,
    attachment: &Attachment,
    bind: impl Fn(u32) -> rustix::io::Result<()>,
) -> io::Result<u32> {
    let (began, count) = (Instant::now(), queue_count(interface));
    let is_allowed = |queue: &u32| options.queues.is_empty() || options.queues.contains(queue);
    for queue in (0..count).filter(is_allowed).filter(|queue| !attachment.taken().contains(queue)) {
        let patience =
            if queue + 1 == count { BIND_PATIENCE } else { began.elapsed() + QUEUE_PATIENCE };
        loop {
            match bind(queue) {
                Ok(()) => return Ok(queue),
                Err(Errno::BUSY) if began.elapsed() < patience.min(BIND_PATIENCE) => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(Errno::BUSY | Errno::INVAL) => break,
                Err(errno) => return Err(errno).doing(format_args!("binding queue {queue}")),
            }
        }
    }
    Err(io::Error::other("it has no queue left, and each rank needs its own (see `ethtool -L`)"))
}
