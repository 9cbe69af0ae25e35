//! Registered memory, and windows onto it.

use super::sys::*;
use super::{Device, Owned};
use rustix::process::{Resource, getrlimit};
use std::io;
use std::sync::Arc;

/// Pages that the device may reach. They stay pinned, and stay the same pages whatever is mapped
/// at their address later.
#[derive(Debug)]
pub struct Region {
    raw: Owned<ibv_mr>,
    pub local_key: u32,
    pub remote_key: u32,
    _device: Arc<Device>,
}

/// Says what to do if `error` is the limit on locked memory, met while asking for `bytes` more.
pub(super) fn blame_limit(error: io::Error, bytes: usize) -> io::Error {
    // The kernel's `ib_umem_get` gives EPERM for a limit of 0, and ENOMEM for any other.
    let is_limit = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| is_limit) else {
        return error;
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    let pinned = pinned.and_then(|it| it.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0);
    let why = format!(
        "the limit on locked memory is {} KiB, and {} KiB are needed: set `ulimit -l unlimited`, \
         by `memlock` in /etc/security/limits.conf or `LimitMEMLOCK` in a systemd unit",
        limit >> 10,
        bytes.div_ceil(1 << 10) + pinned
    );
    io::Error::new(io::ErrorKind::OutOfMemory, why)
}

impl Region {
    /// Registers `len` bytes at `start`. Remote keys reach those bytes alone, not their whole pages.
    ///
    /// # Safety
    /// Nothing else may use the bytes in a way that conflicts with what the keys are used for.
    pub unsafe fn new(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        access: u32,
    ) -> io::Result<Self> {
        let Device { library, domain, limits, .. } = &**device;
        if len as u64 > limits.max_mr_size {
            let most = limits.max_mr_size;
            return Err(io::Error::other(format!("the device registers at most {most} bytes")));
        }
        // SAFETY: the kernel checks the range, and the region keeps the device.
        unsafe {
            let raw = (library.ibv_reg_mr)(domain.raw, start.cast(), len, access);
            let raw = Owned::new(raw, library.ibv_dereg_mr).map_err(|it| blame_limit(it, len))?;
            let ibv_mr { lkey: local_key, rkey: remote_key, .. } = *raw.raw;
            Ok(Self { raw, local_key, remote_key, _device: device.clone() })
        }
    }
}

/// A key that opens part of a region to one queue pair, from a bind to an invalidation.
///
/// Dropping it closes it at once. A region cannot be deregistered under it: ibv_alloc_mw(3).
#[derive(Debug)]
pub struct Window {
    raw: Owned<ibv_mw>,
    pub key: u32,
    _device: Arc<Device>,
}

impl Window {
    pub fn new(device: &Arc<Device>) -> Option<Self> {
        let (make, destroy) = device.ops.alloc_mw.zip(device.ops.dealloc_mw)?;
        // SAFETY: the window keeps the device.
        unsafe {
            let raw = Owned::new(make(device.domain.raw, IBV_MW_TYPE_2), destroy).ok()?;
            Some(Self { key: (*raw.raw).rkey, raw, _device: device.clone() })
        }
    }

    /// The request that opens `len` bytes at `address` for reading, under a new [`key`](Self::key).
    pub fn bind(&mut self, region: &Region, address: u64, len: usize) -> ibv_send_wr {
        // The provider names the window by the key in its struct, which it leaves to us to update.
        // SAFETY: the struct is ours.
        unsafe { (*self.raw.raw).rkey = self.key };
        // Only the low byte is ours to choose: ibv_inc_rkey(3).
        self.key = self.key & !0xff | self.key.wrapping_add(1) & 0xff;
        ibv_send_wr {
            opcode: IBV_WR_BIND_MW,
            mw: self.raw.raw,
            mw_rkey: self.key,
            bind_info: ibv_mw_bind_info {
                mr: region.raw.raw,
                addr: address,
                length: len as u64,
                mw_access_flags: IBV_ACCESS_REMOTE_READ,
            },
            ..Default::default()
        }
    }

    /// The request that closes it.
    pub fn invalidate(&self) -> ibv_send_wr {
        ibv_send_wr { opcode: IBV_WR_LOCAL_INV, invalidate_rkey: self.key, ..Default::default() }
    }
}
