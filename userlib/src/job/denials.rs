//! Telling the user what a sandbox denies a rank, and what the rank does in its place.

use super::network::Company;
use crate::Settings;
use crate::settings::Bulk;
use unisono_drivers::net::Io;
use unisono_drivers::{unix, uring};

/// A notice for each facility that the rank would use, and that it cannot.
pub fn notices(company: Company<'_>, settings: &Settings) -> Vec<String> {
    let mut notices = Vec::new();
    if company.has_strangers
        && settings.io != Io::Sockets
        && let Err(why) = uring::probe()
    {
        notices.push(format!("using plain sockets, not io_uring: {why}"));
    }
    // Reading its own memory shows a filter. Yama's refusals show only between two processes.
    let (pid, byte) = (std::process::id() as libc::pid_t, &0u8);
    if company.has_neighbours
        && settings.bulk != Some(Bulk::Copy)
        && let Err(why) = unix::read_process(pid, std::ptr::from_ref(byte).addr() as u64, &mut [0])
    {
        notices.push(format!("using shm, without cross-memory attach: process_vm_readv: {why}"));
    }
    notices
}
