//! The thread on which an agent or a daemon is a gateway.

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, eventfd};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;
use tokio::sync::oneshot;
use unisono_drivers::gateway::Gateway;
use unisono_drivers::net::{Io, Options, Port, Reach};
use unisono_drivers::{Nanos, now, xdp};
use unisono_uapi::Rank;
use unisono_uapi::atlas::{Atlas, MachineId};
use unisono_uapi::control::{Card, JobKey};
use unisono_uapi::net::{Driver, NetCard};
use unisono_uapi::status::GatewayReport;

const CHORE_INTERVAL: Nanos = 100_000;
/// On a core of its own, empty polls between looks at the clock, and those between yields.
const POLLS_PER_LOOK: u32 = 16;
const POLLS_PER_YIELD: u32 = 256;
/// A yield that takes longer has let another thread run.
const LONE_YIELD: Nanos = 1_500;
/// The core counts as shared for so many yields after that.
const SHARED_YIELDS: u32 = 16;

type Errand = Box<dyn FnOnce(&mut Gateway) -> Result<(), String> + Send>;

/// How a gateway may use its machine.
pub struct Terms {
    pub ports: Option<RangeInclusive<u16>>,
    /// How long it polls after the last frame, or `None` for ever.
    pub spin: Option<Duration>,
    pub xdp: Box<dyn Fn(&str) -> xdp::Options + Send>,
    /// Shows what the user should know.
    pub notify: Box<dyn Fn(String) + Send>,
}

/// A gateway at work. It stops when this is dropped.
pub struct Forwarder {
    pub card: NetCard,
    atlas: Arc<Atlas>,
    errands: mpsc::Sender<Errand>,
    bell: Bell,
}

/// Rings once more when dropped, which is after the errands have ended.
struct Bell(Arc<OwnedFd>);

impl Bell {
    fn ring(&self) {
        // It fails only if it has been rung 2^64 times.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.ring();
    }
}

fn open_port(atlas: &Atlas, own: MachineId, terms: &Terms) -> std::io::Result<Port> {
    let allows_xdp = atlas.networks_of(own).any(|it| matches!(it.driver, None | Some(Driver::Xdp)));
    // An interface has one XDP program, and ranks come first.
    let wants_xdp = allows_xdp && atlas.machine(own).node.is_none();
    let lack = wants_xdp.then(xdp::probe).and_then(Result::err);
    lack.iter().for_each(|why| (terms.notify)(format!("forwarding by udp, not xdp: {why}")));
    let named = atlas.interfaces_of(own);
    Port::open(&Options {
        reach: named.as_deref().map_or(Reach::AllBut(&atlas.control_interfaces), Reach::Named),
        ports: terms.ports.clone(),
        has_datagrams: true,
        has_streams: true,
        may_bypass: wants_xdp && lack.is_none(),
        is_for_neighbours: false,
        is_sealed: false,
        io: Io::Auto,
    })
}

impl Forwarder {
    /// Starts the gateway of the machine `own`. The other gateways must have the same `pass`.
    pub fn start(atlas: Arc<Atlas>, own: MachineId, pass: JobKey, terms: Terms) -> Result<Self> {
        let port = open_port(&atlas, own, &terms).context("opening the gateway's port")?;
        let card = port.card().clone();
        let mut gateway = Gateway::new(port, atlas.clone(), own, pass)?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((errands, inbox), theirs) = (mpsc::channel(), bell.clone());
        let thread = std::thread::Builder::new().name("gateway".into());
        thread.spawn(move || forward(&mut gateway, &inbox, &theirs, &terms))?;
        Ok(Self { card, atlas, errands, bell: Bell(bell) })
    }

    /// Has the gateway do something. An error is shown to the user.
    fn ask(&self, errand: impl FnOnce(&mut Gateway) -> Result<(), String> + Send + 'static) {
        // The thread ends only when this is dropped.
        let _ = self.errands.send(Box::new(errand));
        self.bell.ring();
    }

    pub fn meet_gateway(&self, machine: MachineId, card: &NetCard) {
        let card = card.clone();
        if self.atlas.has(machine) {
            self.ask(move |gateway| gateway.meet_gateway(machine, &card));
        }
    }

    /// Forwards for a rank of `job`, if it has a port and a machine.
    pub fn meet(&self, job: u64, pass: JobKey, rank: Rank, card: &Card) {
        let machine = card.machine.filter(|&machine| self.atlas.has(machine));
        let Some((machine, net)) = machine.zip(card.net.clone()) else { return };
        let party = (rank, card.incarnation);
        self.ask(move |gateway| gateway.meet((job, &pass), party, machine, &net));
    }

    pub fn forget(&self, job: u64, rank: Rank) {
        self.ask(move |gateway| {
            gateway.forget(job, rank);
            Ok(())
        });
    }

    pub async fn report(&self) -> Option<GatewayReport> {
        let (tell, report) = oneshot::channel();
        self.ask(|gateway| {
            let _ = tell.send(gateway.report());
            Ok(())
        });
        report.await.ok()
    }
}

/// Gives the core away between polls, as often as somebody else wants it.
#[derive(Default)]
struct Manners {
    empty_polls: u32,
    shared_yields: u32,
}

impl Manners {
    /// Passes a moment after an empty poll. Returns whether the clock is worth a look.
    fn idle(&mut self) -> bool {
        self.empty_polls = self.empty_polls.wrapping_add(1);
        if self.shared_yields == 0 && !self.empty_polls.is_multiple_of(POLLS_PER_YIELD) {
            std::hint::spin_loop();
            return self.empty_polls.is_multiple_of(POLLS_PER_LOOK);
        }
        let began = now();
        std::thread::yield_now();
        let is_shared = now() - began > LONE_YIELD;
        self.shared_yields =
            if is_shared { SHARED_YIELDS } else { self.shared_yields.saturating_sub(1) };
        true
    }
}

fn forward(gateway: &mut Gateway, inbox: &mpsc::Receiver<Errand>, bell: &OwnedFd, terms: &Terms) {
    let (mut broker, mut leases) = (xdp::Broker::default(), Vec::new());
    let spin = terms.spin.map_or(Nanos::MAX, |spin| spin.as_nanos() as Nanos);
    let (mut manners, mut last_frame, mut next_chores) = (Manners::default(), 0, 0);
    loop {
        let has_moved = gateway.poll();
        if !has_moved && !manners.idle() {
            continue;
        }
        let time = now();
        if has_moved {
            last_frame = time;
        } else if time - last_frame > spin {
            gateway.sleep(bell.as_fd());
            // It fails only if the bell has not rung.
            let _ = rustix::io::read(bell, &mut [0u8; 8]);
            next_chores = 0;
        }
        if time < next_chores {
            continue;
        }
        next_chores = time + CHORE_INTERVAL;
        loop {
            match inbox.try_recv() {
                Ok(errand) => errand(gateway).unwrap_or_else(&terms.notify),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        while let Some(name) = gateway.next_wanted_interface() {
            let granted = broker.grant(&name, &(terms.xdp)(&name), gateway.socket());
            match granted.and_then(|(lease, grant)| gateway.adopt_queue(grant).map(|()| lease)) {
                Ok(lease) => leases.push(lease),
                Err(why) => (terms.notify)(format!("forwarding by udp, not xdp: {why}")),
            }
        }
        gateway.attend(now());
    }
}
