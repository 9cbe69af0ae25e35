//! The core that a daemon sets aside for jobs' modules, and the conversation in which one is made.

use super::connection::{Event, PATIENCE};
use super::quota::Charge;
use super::{Client, Connection, Node, Reason, Refusal};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_setaffinity};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;
use unisono::module::{Served, Vacancy};
use unisono_drivers::{Nanos, now, unix};
use unisono_uapi::MAX_RANKS;
use unisono_uapi::control::{FromRank, ModuleWish, ToRank};

const CHORE_INTERVAL: Nanos = 100_000;
/// The core polls for this long after the last frame, and then sleeps.
const SPIN: Nanos = 100_000_000;
/// How long a module that is no longer wanted goes on sending its last results.
const LAST_WORDS: Nanos = 2_000_000_000;
/// How long a job may take to start.
const START_PATIENCE: Duration = Duration::from_secs(600);

struct Tenant {
    module: Served,
    /// Alive while the rank that asked for it is connected.
    wanted: Weak<()>,
    leave_by: Option<Nanos>,
    _charge: Charge,
}

pub struct ModuleCore {
    arrivals: mpsc::Sender<Tenant>,
    bell: Arc<OwnedFd>,
}

impl ModuleCore {
    /// Starts the thread, which lasts as long as the process.
    pub fn start(cpu: usize) -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((arrivals, inbox), (tell, pinned), theirs) =
            (mpsc::channel(), mpsc::channel(), bell.clone());
        std::thread::Builder::new().name("module".into()).spawn(move || {
            let mut only = CpuSet::new();
            (0..CpuSet::MAX_CPU).filter(|&it| it == cpu).for_each(|cpu| only.set(cpu));
            let _ = tell.send(sched_setaffinity(None, &only));
            serve(&inbox, &theirs)
        })?;
        pinned.recv().map_err(io::Error::other)??;
        Ok(Self { arrivals, bell })
    }
}

fn serve(inbox: &mpsc::Receiver<Tenant>, bell: &OwnedFd) -> ! {
    let (mut tenants, mut last_frame, mut last_chores) = (Vec::<Tenant>::new(), 0, 0);
    loop {
        let (has_moved, time) =
            (tenants.iter_mut().fold(false, |any, it| it.module.poll() | any), now());
        last_frame = if has_moved { time } else { last_frame };
        if time - last_chores < CHORE_INTERVAL {
            continue;
        }
        last_chores = time;
        if tenants.is_empty() || time - last_frame > SPIN {
            let mut descriptors = vec![bell.as_raw_fd()];
            let timeout = tenants.iter_mut().filter_map(|it| it.module.arm(&mut descriptors)).min();
            // SAFETY: the tenants and the bell keep them open.
            unsafe { unix::sleep_on(&descriptors, timeout) };
            tenants.iter_mut().for_each(|tenant| tenant.module.disarm());
            // It fails only if the bell has not rung.
            let _ = rustix::io::read(bell, &mut [0u8; 8]);
        }
        tenants.extend(inbox.try_iter());
        tenants.retain_mut(|Tenant { module, wanted, leave_by, .. }| {
            module.attend();
            wanted.strong_count() > 0
                || !module.is_flushed() && time < *leave_by.get_or_insert(time + LAST_WORDS)
        });
        // In case the operator has not kept others off the core.
        std::thread::yield_now();
    }
}

impl Node {
    /// Runs a module for a job, until the rank that asks for it hangs up.
    pub(super) async fn host_module(
        &self,
        wish: ModuleWish,
        client: &Client,
        connection: &mut Connection,
    ) -> Result<(), Refusal> {
        // Every job asks, so having none is no refusal.
        let Some(core) = self.policy.module_core.as_ref() else { return Ok(()) };
        self.policy.xdp.check_user(client, "modules")?;
        let charge = self.accounts.charge_module(client.uid)?;
        let (vacancy, card) = Vacancy::open(wish).map_err(|error| Reason::Quota.because(error))?;
        connection.line().send(&ToRank::Module(card.clone()));
        let (mut orders, mut peers) = (None, Vec::new());
        let orders = loop {
            let patience = if orders.is_none() { START_PATIENCE } else { PATIENCE };
            let event = tokio::time::timeout(patience, connection.next()).await;
            match (
                event.map_err(|_| Reason::Slow.because("it never briefed its module"))??,
                &orders,
            ) {
                (Event::HungUp, _) => return Ok(()),
                (Event::Flushed, _) => {}
                (Event::Message(FromRank::ModuleOrders(given)), None)
                    if given.place.size <= MAX_RANKS =>
                {
                    orders = Some(given)
                }
                (Event::Message(FromRank::ModulePeers(some)), Some(_)) if !some.is_empty() => {
                    peers.extend(some)
                }
                _ => return Err(Refusal::out_of_turn()),
            }
            if let Some(orders) = orders.take_if(|it| peers.len() >= it.place.size as usize) {
                break orders;
            }
        };
        let module = vacancy.fill(orders, &peers).map_err(|error| Reason::Job.because(error))?;
        let wanted = Arc::new(());
        let _ = core.arrivals.send(Tenant {
            module,
            wanted: Arc::downgrade(&wanted),
            leave_by: None,
            _charge: charge,
        });
        let _ = rustix::io::write(&core.bell, &1u64.to_ne_bytes());
        connection.line().send(&ToRank::Module(card));
        while matches!(connection.next().await?, Event::Flushed) {}
        Ok(())
    }
}
