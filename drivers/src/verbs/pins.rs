//! Registrations of the program's memory.
//!
//! Ordinary memory is registered for one transfer, so no registration can outlive a mapping. A
//! library buffer's is kept: it holds the segment mapped, and is dropped once the segment has given
//! pages back.

use super::ibv::Region;
use super::ibv::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND};
use super::port::Port;
use crate::Lent;
use crate::shm::Segment;
use foldhash::HashMap;
use std::io;
use std::sync::Arc;

/// With this many kept, those not in use are dropped.
const MOST_KEPT: usize = 1024;

#[derive(Debug)]
struct Pin {
    region: Arc<Region>,
    segment: Arc<Segment>,
    /// The segment's count of releases, from before the registration.
    releases: u32,
}

impl Pin {
    fn is_fresh(&self) -> bool {
        self.segment.releases() == self.releases
    }
}

#[derive(Debug, Default)]
pub struct Pins {
    /// By address, length and port.
    kept: HashMap<(usize, usize, usize), Pin>,
    pub registrations: u64,
}

impl Pins {
    /// Registers exactly `memory`, for one transfer.
    ///
    /// # Safety
    /// As for [`Region::new`].
    pub unsafe fn once(
        &mut self,
        port: &Port,
        memory: Lent<'_>,
        access: u32,
    ) -> io::Result<Arc<Region>> {
        if memory.segment.is_none() && !port.found.device.library.survives_fork() {
            return Err(io::Error::other(
                "a fork could corrupt registered memory here: use Linux 5.12 and rdma-core 35 or \
                 later, or set RDMAV_FORK_SAFE=1",
            ));
        }
        // SAFETY: the caller's promise.
        unsafe { self.register(port, memory.start, memory.len, access) }
    }

    /// The lasting registration of the library buffer that holds `memory`, if one does. It has no
    /// remote access of its own.
    pub fn lasting(
        &mut self,
        ports: &[Port],
        port: usize,
        memory: Lent<'_>,
    ) -> Option<Arc<Region>> {
        let segment = memory.segment?;
        let block = segment.block_around(memory.start, memory.len)?;
        let (start, len) = match ports[port].found.device.checks_window_bounds() {
            true => (block, segment.block_bytes()),
            false => (memory.start, memory.len),
        };
        let key = (start.addr(), len, port);
        if let Some(pin) = self.kept.get(&key).filter(|pin| pin.is_fresh()) {
            return Some(pin.region.clone());
        }
        self.kept.remove(&key);
        if self.kept.len() >= MOST_KEPT {
            self.drop_idle();
        }
        let (port, releases) = (&ports[port], segment.releases());
        let binding = if port.found.device.has_windows() { IBV_ACCESS_MW_BIND } else { 0 };
        let access = IBV_ACCESS_LOCAL_WRITE | binding;
        // SAFETY: the pin keeps the block mapped, and only a loan of the block uses the keys.
        let region = unsafe { self.register(port, start, len, access) }.ok()?;
        self.kept.insert(key, Pin { region: region.clone(), segment: segment.clone(), releases });
        Some(region)
    }

    /// # Safety
    /// As for [`Region::new`].
    unsafe fn register(
        &mut self,
        port: &Port,
        start: *mut u8,
        len: usize,
        access: u32,
    ) -> io::Result<Arc<Region>> {
        // SAFETY: the caller's promise.
        let attempt = || unsafe { Region::new(&port.found.device, start, len, access) };
        // What is kept may be what fills the limit on locked memory.
        let region =
            attempt().or_else(|error| if self.drop_idle() { attempt() } else { Err(error) })?;
        self.registrations += 1;
        Ok(Arc::new(region))
    }

    /// Returns whether there was any.
    fn drop_idle(&mut self) -> bool {
        self.kept.extract_if(|_, pin| Arc::strong_count(&pin.region) == 1).count() > 0
    }

    /// Lets go of the pages that their segments have given back.
    pub fn drop_stale(&mut self) {
        self.kept.retain(|_, pin| pin.is_fresh());
    }
}
