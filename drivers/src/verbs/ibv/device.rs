//! An open device with its protection domain: what it can do, and what goes wrong with it.

use super::sys::*;
use super::{Library, Owned, check};
use crate::Doing;
use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// Where the kernel's devices for libibverbs are.
pub const DEVICES: &str = "/dev/infiniband";
/// Soft-RoCE's vendor number.
const SOFT_ROCE: u32 = 0xff_ffff;

/// An asynchronous event that matters.
#[derive(Debug)]
pub enum Event {
    /// The queue pair with this number has failed, for this reason.
    PairFailed(u32, String),
    /// They all have.
    AllFailed(String),
    /// One of the device's ports has gone down or come up.
    LinkChanged,
}

#[derive(Debug)]
pub struct Device {
    pub(super) domain: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    pub(super) ops: ibv_context_ops,
    pub library: &'static Library,
    pub limits: ibv_device_attr,
}

impl Device {
    /// Shows `visit` each device's name, and a way to open it.
    pub fn each(mut visit: impl FnMut(&str, &dyn Fn() -> io::Result<Arc<Self>>)) -> io::Result<()> {
        let library = Library::get()?;
        let mut count = 0;
        // SAFETY: the list holds `count` devices until it is freed, and open ones outlive that.
        unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            if list.is_null() {
                let error = io::Error::last_os_error();
                // That is how a kernel without RDMA shows: ibv_get_device_list(3).
                let has_no_rdma = error.raw_os_error() == Some(libc::ENOSYS);
                return if has_no_rdma { Ok(()) } else { Err(error).doing("listing RDMA devices") };
            }
            for &device in std::slice::from_raw_parts(list, count as usize) {
                let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy();
                visit(&name, &|| Self::open(library, device).map(Arc::new));
            }
            (library.ibv_free_device_list)(list);
        }
        Ok(())
    }

    /// # Safety
    /// `device` must be in a list that has not been freed.
    unsafe fn open(library: &'static Library, device: *mut ibv_device) -> io::Result<Self> {
        // SAFETY: the caller's promise; the domain is declared, and so dropped, before the context.
        unsafe {
            // iWARP connects only through librdmacm, and the others have no reliable connections.
            if (*device).transport_type != IBV_TRANSPORT_IB {
                return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
            }
            let context = Owned::new((library.ibv_open_device)(device), library.ibv_close_device)
                .map_err(|error| {
                    // The library tries a second path, and reports only that it is missing.
                    let name = CStr::from_ptr((*device).dev_name.as_ptr()).to_string_lossy();
                    let access = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
                    let path = format!("{DEVICES}/{name}");
                    rustix::fs::access(&path, access).doing(path).err().unwrap_or(error)
                })
                .doing("opening it")?;
            let mut limits = ibv_device_attr::default();
            check((library.ibv_query_device)(context.raw, &mut limits)).doing("querying it")?;
            let domain = Owned::new((library.ibv_alloc_pd)(context.raw), library.ibv_dealloc_pd)
                .doing("making a protection domain")?;
            let device = Self { ops: (*context.raw).ops, domain, context, library, limits };
            rustix::io::ioctl_fionbio(device.events(), true)?;
            Ok(device)
        }
    }

    pub fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and the call writes no more than the struct.
        check(unsafe { (self.library.ibv_query_port)(self.context.raw, number, &mut port) })?;
        Ok(port)
    }

    /// The partition key at `index` of a port's table.
    pub fn partition(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let status = unsafe {
            (self.library.ibv_query_pkey)(self.context.raw, port, index.into(), &mut key)
        };
        (status == 0).then(|| u16::from_be(key))
    }

    /// The valid GIDs of all ports. The call fails without room for them all: ibv_query_gid_table(3).
    pub fn gids(&self) -> io::Result<Vec<ibv_gid_entry>> {
        let ports = (1..=self.limits.phys_port_cnt).filter_map(|number| self.port(number).ok());
        let room = ports.map(|port| port.gid_tbl_len as usize).sum::<usize>().max(1);
        let mut entries = vec![ibv_gid_entry::default(); room];
        let (query, size) = (self.library._ibv_query_gid_table, size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and `entries` has that room.
        let count = unsafe { query(self.context.raw, entries.as_mut_ptr(), room, 0, size) };
        check(-count.min(0) as i32).doing("reading its GIDs")?;
        entries.truncate(count as usize);
        Ok(entries)
    }

    /// Whether a window can be tied to one queue pair, and outlive it.
    pub fn has_windows(&self) -> bool {
        self.limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B != 0
    }

    /// Whether a window's key opens the window alone. Soft-RoCE checks a read against the region
    /// beneath (`check_rkey` in the kernel's `rxe_resp.c`).
    pub fn checks_window_bounds(&self) -> bool {
        self.limits.vendor_id != SOFT_ROCE
    }

    /// Readable when [`next_event`](Self::next_event) has something to read.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw).async_fd) }
    }

    pub fn next_event(&self) -> Option<Event> {
        let mut raw = ibv_async_event::default();
        // SAFETY: an event's object cannot be destroyed until it is acknowledged, and its type says
        // what the object is: ibv_get_async_event(3).
        unsafe {
            while (self.library.ibv_get_async_event)(self.context.raw, &mut raw) == 0 {
                let what = || self.library.event_text(raw.event_type);
                let event = match raw.event_type {
                    IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                        Some(Event::PairFailed((*raw.element.cast::<ibv_qp>()).qp_num, what()))
                    }
                    IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR | IBV_EVENT_DEVICE_FATAL => {
                        Some(Event::AllFailed(what()))
                    }
                    IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => Some(Event::LinkChanged),
                    _ => None,
                };
                (self.library.ibv_ack_async_event)(&mut raw);
                if event.is_some() {
                    return event;
                }
            }
        }
        None
    }
}
