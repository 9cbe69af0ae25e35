//! libibverbs, loaded when it is first wanted, so that one binary runs with or without it.

use super::sys::*;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

const NAME: &str = "libibverbs.so.1";

macro_rules! functions {
    (
        needed { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        /// The library's exported functions. Those of the data path hang on each context.
        #[derive(Debug)]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
            _loaded: libloading::Library,
        }

        fn load() -> Result<Library, String> {
            let lacks = |name| format!("{NAME} has no {name}: it needs to be rdma-core 32 or later");
            // SAFETY: the library's initialisers are harmless, and the signatures are the header's.
            unsafe {
                let loaded = libloading::Library::new(NAME).map_err(|error| {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    format!("{cause}: install rdma-core's libibverbs and its providers")
                })?;
                Ok(Library {
                    $($name: *loaded.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                    $($newer: loaded.get(stringify!($newer)).ok().map(|it| *it),)*
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    needed {
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq(*mut ibv_srq) -> c_int;
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
        ibv_wc_status_str(u32) -> *const c_char;
        ibv_event_type_str(u32) -> *const c_char;
    }
    optional {
        ibv_is_fork_initialized() -> c_int;
        ibv_query_qp_data_in_order(*mut ibv_qp, u32, u32) -> c_int;
    }
}

impl Library {
    pub fn get() -> io::Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        LIBRARY.get_or_init(load).as_ref().map_err(|why| io::Error::other(why.as_str()))
    }

    /// Whether a page stays the registered one when the process forks. Otherwise the parent's next
    /// write would move it to a copy, and leave the device with the child's: ibv_fork_init(3).
    pub fn survives_fork(&self) -> bool {
        // SAFETY: it takes no arguments.
        self.ibv_is_fork_initialized.is_some_and(|ask| unsafe { ask() } != IBV_FORK_DISABLED)
    }

    /// The words for a completion's status.
    pub fn status_text(&self, status: u32) -> String {
        // SAFETY: it returns a static string for any number.
        unsafe { CStr::from_ptr((self.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }

    /// The words for an asynchronous event.
    pub fn event_text(&self, event: u32) -> String {
        // SAFETY: it returns a static string for any number.
        unsafe { CStr::from_ptr((self.ibv_event_type_str)(event)) }.to_string_lossy().into()
    }
}
