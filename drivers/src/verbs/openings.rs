//! Shared segments over RDMA: the owner opens the whole of one, and users read and write its parts.
//!
//! An access with a dead key would fail its queue pair. So the owner closes a segment only once its
//! users have said that they are done.

use super::Verbs;
use super::ibv::Region;
use super::ibv::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE};
use crate::{Direction, Lent};
use std::sync::Arc;
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::verbs::{Keys, MOST_PORTS};

/// A segment's registration with each port.
pub type Opening = [Option<Arc<Region>>; MOST_PORTS];

impl Verbs {
    /// # Safety
    /// As for [`Transport::open_up`](crate::Transport::open_up).
    pub(super) unsafe fn open_segment(
        &mut self,
        peer: Rank,
        id: u64,
        memory: Lent<'_>,
    ) -> Option<Location> {
        const ACCESS: u32 =
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        let (mut keys, opening) = (Keys::default(), self.openings.entry(id).or_default());
        for (key, pair) in keys.iter_mut().zip(&self.peers[peer.index()].pairs) {
            let port = usize::from(pair.port);
            if opening[port].is_none() {
                // SAFETY: the caller's promise.
                match unsafe { self.pins.once(&self.ports[port], memory, ACCESS) } {
                    Ok(region) => opening[port] = Some(region),
                    Err(why) if !std::mem::replace(&mut self.has_served_segment, true) => {
                        self.notices.push(format!("serving a segment by messages, not RDMA: {why}"))
                    }
                    Err(_) => {}
                }
            }
            *key = opening[port].as_ref().map_or(0, |region| region.remote_key).into();
        }
        let offset = (memory.start.expose_provenance() as u64).into();
        (keys != Keys::default()).then(|| Location { segment: zerocopy::transmute!(keys), offset })
    }

    /// All go by the rail that carries the frames, which keeps them in order.
    ///
    /// # Safety
    /// As for [`Transport::reach`](crate::Transport::reach).
    pub(super) unsafe fn start_access(
        &mut self,
        peer: Rank,
        id: u32,
        mut there: Location,
        here: Lent<'_>,
        direction: Direction,
    ) -> bool {
        let Some(lead) = self.peers[peer.index()].open().map(|it| it.lead) else { return false };
        let (all, mut keys): (Keys, _) = (zerocopy::transmute!(there.segment), Keys::default());
        keys[lead] = all[lead];
        there.segment = zerocopy::transmute!(keys);
        // SAFETY: the caller's promise.
        unsafe { self.start_transfer(peer, id, there, here, direction) }
    }
}
