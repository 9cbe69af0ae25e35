//! A control connection that the names desk writes to as well, so that its questions leave at once.

use crate::line::Line;
use crate::names::Courier;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use unisono_drivers::Doing;
use unisono_uapi::control::FromRank;
use unisono_uapi::names::ToService;

/// Has `watcher` turn readable whenever `source` is.
pub fn watch(watcher: &OwnedFd, source: impl AsFd) -> io::Result<()> {
    epoll::add(watcher, source, EventData::new_u64(0), EventFlags::IN)
        .doing("watching a control connection")
}

/// A line in an epoll set.
#[derive(Debug)]
pub struct Wire {
    /// Never contended: both users are inside the endpoint's gate, which also orders the flag.
    line: Mutex<Line>,
    watcher: Arc<OwnedFd>,
    awaits_room: AtomicBool,
}

impl Wire {
    pub fn new(line: Line, watcher: &Arc<OwnedFd>) -> io::Result<Arc<Self>> {
        watch(watcher, &line)?;
        Ok(Arc::new(Self {
            line: line.into(),
            watcher: watcher.clone(),
            awaits_room: false.into(),
        }))
    }

    pub fn line(&self) -> MutexGuard<'_, Line> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends more of what did not fit. While some is left, room in the socket wakes a sleeper.
    pub fn flush(&self) {
        let mut line = self.line();
        let awaits_room = !line.flush();
        if self.awaits_room.swap(awaits_room, Relaxed) != awaits_room {
            let room = if awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            let _ =
                epoll::modify(&self.watcher, &*line, EventData::new_u64(0), EventFlags::IN | room);
        }
    }

    pub fn courier(self: &Arc<Self>) -> Box<dyn Courier> {
        Box::new(Arc::downgrade(self))
    }
}

impl Courier for Weak<Wire> {
    fn carry(&mut self, message: ToService) {
        if let Some(wire) = self.upgrade() {
            wire.line().send(&FromRank::Names(message));
            wire.flush();
        }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // Closing alone would leave it in the set while a forked child has it too.
        let _ = epoll::delete(&self.watcher, &*self.line());
    }
}
