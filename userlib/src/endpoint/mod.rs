//! The interface that programs use.

mod buffer;
mod probe;
pub mod raw;
mod receive;
mod request;
mod scope;
mod send;

pub use buffer::{Buffer, Plain};
pub use probe::Matched;
pub(crate) use receive::unless_timed_out;
pub use request::{Completion, RecvStorage, Request, SendStorage, Storage};
pub use scope::Scope;

use crate::job::Control;
use crate::protocol::{Engine, OpId};
use crate::station::{Attempt, Keeper, Look, Patience, Shared, Visit};
use crate::{Driver, Error, Presence, Result, Settings, Status};
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::Rank;
use unisono_uapi::net::LaneReport;

/// A rank's connection to its job.
///
/// Messages from one sender in one context are matched in the order sent, and receives in the
/// order posted. An endpoint may move between threads, and one uses it at a time.
///
/// Dropping it closes it, which waits until everything sent has been taken or refused. During a
/// panic it does not wait, and peers see the rank as dead.
#[derive(Debug)]
pub struct Endpoint {
    keeper: Keeper,
    pub(crate) shared: Arc<Shared>,
    rank: Rank,
    size: u32,
    is_aborted: bool,
    /// It also keeps the endpoint from being `Sync`.
    pub(crate) spare_stage: RefCell<Option<Box<crate::group::Stage>>>,
}

/// What an endpoint's network lane has carried and dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NetCounters {
    /// Packets by their fate.
    pub packets: unisono_drivers::reliable::Counters,
    /// Datagrams that came through AF_XDP, not the UDP socket.
    pub received_by_xdp: u64,
    /// TCP connections turned away: not from this job, replayed, or too slow to say.
    pub connections_refused: u64,
    /// What has been asked of RDMA devices.
    pub rdma: unisono_uapi::verbs::RdmaCounters,
}

impl Endpoint {
    pub(crate) fn new(
        rank: Rank,
        size: u32,
        engine: Engine<Lanes>,
        control: Control,
        settings: &Settings,
    ) -> Result<Self> {
        let shared = Shared::new(engine, control, settings)?;
        Ok(Self {
            keeper: Keeper::start(&shared)?,
            shared,
            rank,
            size,
            is_aborted: false,
            spare_stage: RefCell::default(),
        })
    }

    /// This endpoint's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks in the job.
    #[inline]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Every rank of the job, in order.
    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> + use<> {
        (0..self.size).map(Rank)
    }

    /// Whether `peer` is in the job, as far as this rank has heard.
    pub fn presence(&self, peer: impl Into<Rank>) -> Result<Presence> {
        let (peer, visit) = (peer.into(), self.visit());
        visit.core.check_rank(peer).map(|()| visit.core.presence(peer))
    }

    /// Waits until a process holds the rank `peer`, and fails with [`Error::TimedOut`] at
    /// `deadline`. Only in a [named job](crate::NamedJob) can a rank that is gone come again.
    pub fn await_peer(&self, peer: impl Into<Rank>, deadline: Instant) -> Result<()> {
        let (peer, mut visit) = (peer.into(), self.visit());
        visit.core.check_rank(peer)?;
        let attempt = |engine: &mut Engine<Lanes>, _| match engine.core.end_of_await(peer) {
            Some(result) => Attempt::Done(result),
            None => Attempt::Pending(engine.progress(unisono_drivers::Flush::All)),
        };
        visit.wait(Patience::Until(deadline), attempt).unwrap_or(Err(Error::TimedOut))
    }

    /// The driver that carries short messages to `peer`.
    pub fn driver(&self, peer: impl Into<Rank>) -> Result<Driver> {
        Ok(self.lanes(peer)?.map_or(Driver::Shm, |report| report.driver))
    }

    /// The state of the network lanes to `peer`, unless shared memory leads there.
    pub fn lanes(&self, peer: impl Into<Rank>) -> Result<Option<LaneReport>> {
        let (peer, visit) = (peer.into(), self.visit());
        visit.core.check_rank(peer).map(|()| visit.transport.report(peer))
    }

    /// The network's counters, which are all 0 in a job that uses shared memory alone.
    pub fn net_counters(&self) -> NetCounters {
        let lanes = &self.visit().transport;
        lanes.net().map_or_else(NetCounters::default, |net| NetCounters {
            packets: net.datagrams().counters(),
            received_by_xdp: net.datagrams().link().bypassed(),
            connections_refused: net.streams().refused(),
            rdma: lanes.verbs().map(|verbs| verbs.counters()).unwrap_or_default(),
        })
    }

    /// Sends the tail of a burst now, and advances what is in flight without waiting.
    pub fn progress(&self) {
        self.visit().wait(Patience::None, |_, _| Attempt::<()>::Pending(false));
    }

    /// Leaves the job at once. Sends in flight may be lost, and peers see the rank as dead.
    pub fn abort(mut self) {
        self.is_aborted = true;
    }

    /// If code of the program's runs during a visit and calls the endpoint, the process aborts.
    #[inline(always)]
    pub(crate) fn visit(&self) -> Visit<'_> {
        // SAFETY: the endpoint is not `Sync`.
        unsafe { self.shared.visit() }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // From here on the keeper must not collect requests that closing has already ended.
        self.keeper.stop();
        if self.is_aborted || std::thread::panicking() {
            self.visit().abort();
        } else {
            self.visit().close();
        }
    }
}

impl Visit<'_> {
    /// Waits for an operation. Returns whether it is done.
    #[inline]
    fn await_op(&mut self, id: OpId, patience: Patience) -> bool {
        let attempt = |engine: &mut Engine<Lanes>, look| {
            if look == Look::Stalled && engine.core.is_deadlocked(id) {
                engine.core.break_deadlock(id);
            }
            Attempt::to_end(engine, id)
        };
        self.wait(patience, attempt).is_some()
    }

    /// Waits for an operation, and collects it.
    #[inline(never)]
    fn complete(&mut self, id: OpId) -> Result<Status> {
        self.await_op(id, Patience::Forever);
        self.core.collect(id)
    }
}
