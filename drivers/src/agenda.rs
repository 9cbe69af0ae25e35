//! Which peers a network transport has to flush and to service, and when.

use crate::{Flush, Nanos};
use unisono_uapi::Rank;

/// What servicing a peer has left to do.
#[derive(Clone, Copy, Debug)]
pub struct Serviced {
    /// When it must next be serviced.
    pub deadline: Nanos,
    /// It stays among the changed peers.
    pub is_listed: bool,
}

/// The peers of one transport. Each keeps its own flag for being listed, beside its other state.
#[derive(Debug)]
pub struct Agenda {
    /// The peers that there has been an exchange with.
    pub open: Vec<Rank>,
    /// Those that have changed since the last round, or hold frames back.
    pub changed: Vec<Rank>,
    /// No peer's timer is due before this.
    pub deadline: Nanos,
    /// Counts the times that the caller turned from sending to waiting.
    pub epoch: u64,
    pub has_new_frames: bool,
    /// Some peer's frames wait for the rest of a burst.
    pub is_holding: bool,
}

impl Agenda {
    pub fn new() -> Self {
        Self {
            open: Vec::new(),
            changed: Vec::new(),
            deadline: Nanos::MAX,
            epoch: 1,
            has_new_frames: false,
            is_holding: false,
        }
    }

    /// Lists `peer` as changed, unless its flag says that it is.
    #[inline]
    pub fn list(&mut self, peer: Rank, is_listed: &mut bool) {
        if !std::mem::replace(is_listed, true) {
            self.changed.push(peer);
        }
    }

    /// Whether a flush has anything to send. If so, the caller sets `is_holding` anew.
    #[inline]
    pub fn begin_flush(&mut self, how: Flush) -> bool {
        self.epoch += u64::from(how == Flush::All);
        let is_due =
            std::mem::take(&mut self.has_new_frames) || self.is_holding && how == Flush::All;
        self.is_holding &= !is_due;
        is_due
    }

    /// Services the peers that changed, or all if a timer is due or `is_leaving`. `service` is told
    /// by when an acknowledgement must be due to leave now, which all are if `is_leaving`.
    #[inline]
    pub fn round(
        &mut self,
        now: Nanos,
        is_leaving: bool,
        mut service: impl FnMut(Rank, Nanos) -> Option<Serviced>,
    ) {
        if is_leaving || self.deadline <= now {
            self.deadline = Nanos::MAX;
            self.changed.clone_from(&self.open);
        }
        let ack_by = if is_leaving { Nanos::MAX - 1 } else { now };
        self.changed.retain(|&peer| {
            service(peer, ack_by).is_some_and(|serviced| {
                self.deadline = self.deadline.min(serviced.deadline);
                serviced.is_listed
            })
        });
    }

    pub fn forget(&mut self, peer: Rank) {
        self.open.retain(|&other| other != peer);
        self.changed.retain(|&other| other != peer);
    }
}
