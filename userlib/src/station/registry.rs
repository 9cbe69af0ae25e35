//! The process's open endpoints, for the two callers that hold none: a dropped request, and `exit`.

use super::{ORPHANS, Shared, Visit};
use crate::protocol::{Held, OpId};
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::time::Duration;
use unisono_drivers::{Flush, Nanos, Transport};
use unisono_uapi::status::Activity;

/// How long `exit` waits for peers to take what was sent.
const EXIT_PATIENCE: Nanos = 5_000_000_000;

/// Something dropped that its endpoint must still deal with.
pub enum Orphan {
    Request(OpId, Box<dyn Send>),
    Message(Held),
    /// What a destructor could not do itself.
    Chore(Box<dyn FnOnce(&mut Visit<'_>) + Send>),
}

impl std::fmt::Debug for Orphan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Orphan")
    }
}

static ENDPOINTS: Mutex<BTreeMap<u64, Weak<Shared>>> = Mutex::new(BTreeMap::new());
/// The process that opened them. A forked child has copies, which are not its to flush.
static PROCESS: AtomicU64 = AtomicU64::new(0);

fn endpoints() -> MutexGuard<'static, BTreeMap<u64, Weak<Shared>>> {
    ENDPOINTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn register(make: impl FnOnce(u64) -> Shared) -> Arc<Shared> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        PROCESS.store(std::process::id().into(), Relaxed);
        // SAFETY: the hook is a plain function of this library.
        unsafe { libc::atexit(flush_at_exit) };
    });
    let shared = Arc::new(make(NEXT_ID.fetch_add(1, Relaxed)));
    endpoints().insert(shared.id, Arc::downgrade(&shared));
    shared
}

pub fn unregister(id: u64) {
    endpoints().remove(&id);
}

/// Gives `orphan` to its endpoint. If that is gone, nothing refers to the orphan any more.
#[cold]
pub fn leave_orphan(endpoint: u64, orphan: Orphan) {
    let shared = endpoints().get(&endpoint).and_then(Weak::upgrade);
    if let Some(shared) = shared {
        shared.orphans.lock().unwrap_or_else(PoisonError::into_inner).push(orphan);
        shared.gate.post(ORPHANS);
    }
}

/// `exit` runs no destructors, but the sends that have returned must still arrive.
extern "C" fn flush_at_exit() {
    if PROCESS.load(Relaxed) != u64::from(std::process::id()) {
        return;
    }
    let open: Vec<_> = endpoints().values().filter_map(Weak::upgrade).collect();
    let deadline = unisono_drivers::now() + EXIT_PATIENCE;
    for shared in open {
        shared.gate.claim(shared.gate.visits(), |station| {
            station.engine.core.is_owner_away = true;
            shared.tidy(station);
            station.engine.transport.flush(Flush::All);
            while !station.engine.is_flushed() && unisono_drivers::now() < deadline {
                station.attend(Activity::Messaging);
                if !station.engine.progress(Flush::All) {
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
            station.say_goodbye();
        });
    }
}
