//! `MPI_THREAD_MULTIPLE`: one thread at a time is inside the library, and one waits for all.
//!
//! Many programs ask for this level and then call from one thread. So the lock is biased: the
//! thread that initialised MPI takes it with plain stores, until another thread first comes and
//! ends that with `membarrier`.
//!
//! A thread that waits keeps the lock and polls, until another knocks. It then becomes a follower:
//! whoever polls next checks its condition too, and calls it back when that holds. A thread that
//! leaves the library calls one follower back, so there is always one that polls.

use crate::entry::{self, IN_OPERATOR, THREADED};
use crate::state::mpi;
use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;
use rustix::thread::{MembarrierCommand, membarrier};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use unisono::raw::{Knocker, Patience, Watch};

const NOBODY: usize = 0;
/// A follower yields this often before it sleeps, as waking a sleeper takes microseconds. In a long
/// line it yields less: its turn is far off, and the others would all take theirs in between.
const FOLLOWER_YIELDS: u32 = 200;
/// After so many polls in a row that found nothing, one yields: the awaited rank may need the core.
const POLLS_PER_YIELD: u32 = 128;

static MUTEX: RawMutex = RawMutex::INIT;
/// The thread that holds the mutex.
static HOLDER: AtomicUsize = AtomicUsize::new(NOBODY);
/// The thread that needs no mutex.
static FAVOURITE: AtomicUsize = AtomicUsize::new(NOBODY);
/// That thread, while it is inside.
static INSIDE: AtomicUsize = AtomicUsize::new(NOBODY);
static KNOCKER: OnceLock<Arc<Knocker>> = OnceLock::new();

type Condition<'a> = dyn Fn(&mut Watch<'_>) -> bool + 'a;

struct Follower {
    /// It lives until the follower has the lock again.
    condition: *const Condition<'static>,
    is_called: Arc<AtomicBool>,
    thread: Thread,
}

/// The threads that wait without the lock, oldest first.
#[derive(Default)]
pub struct Followers(VecDeque<Follower>);

#[inline(always)]
pub fn current() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// Prepares for several threads, of which this is the first.
pub fn allow(knocker: Arc<Knocker>) {
    KNOCKER.get_or_init(|| knocker);
    if membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() {
        FAVOURITE.store(current(), Relaxed);
    }
}

/// A thread's hold on the lock.
pub struct Turn(());

/// Takes the lock, unless there is none or this thread holds it.
#[inline]
pub fn take_turn() -> Option<Turn> {
    if !entry::is(THREADED) {
        return None;
    }
    let me = current();
    if INSIDE.load(Relaxed) == me || HOLDER.load(Relaxed) == me {
        return None;
    }
    lock(me);
    Some(Turn(()))
}

impl Drop for Turn {
    #[inline]
    fn drop(&mut self) {
        leave();
    }
}

#[inline]
fn lock(me: usize) {
    if FAVOURITE.load(Relaxed) == me {
        INSIDE.store(me, Relaxed);
        // The `membarrier` in `end_bias` makes a full fence of this.
        compiler_fence(SeqCst);
        if FAVOURITE.load(Relaxed) == me {
            return;
        }
        INSIDE.store(NOBODY, Release);
    }
    lock_mutex(me);
}

fn knock(meanwhile: impl FnOnce()) {
    KNOCKER.get().expect("`allow` came first").knock(meanwhile);
}

#[inline(never)]
fn lock_mutex(me: usize) {
    if !MUTEX.try_lock() {
        knock(|| MUTEX.lock());
    }
    if FAVOURITE.load(Relaxed) != NOBODY {
        end_bias();
    }
    HOLDER.store(me, Relaxed);
}

#[cold]
fn end_bias() {
    FAVOURITE.store(NOBODY, SeqCst);
    if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        // A filter installed since. No store stays in a core's buffer for this long.
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    // Pairs with the Release stores that clear it.
    knock(|| {
        while INSIDE.load(Acquire) != NOBODY {
            std::thread::yield_now();
        }
    });
}

#[inline]
fn unlock() {
    // Only a holder of the mutex sets it, and only once the favourite is out.
    if HOLDER.load(Relaxed) == NOBODY {
        return INSIDE.store(NOBODY, Release);
    }
    HOLDER.store(NOBODY, Relaxed);
    // SAFETY: this thread holds it.
    unsafe { MUTEX.unlock() };
}

#[inline]
fn leave() {
    if mpi().followers.borrow().0.is_empty() { unlock() } else { hand_over(0) }
}

/// Unlocks, and calls a follower back.
#[inline(never)]
fn hand_over(index: usize) {
    let follower = mpi().followers.borrow_mut().0.remove(index).expect("the caller saw it");
    unlock();
    // The lock orders all else.
    follower.is_called.store(true, Relaxed);
    follower.thread.unpark();
}

/// Runs the program's `callback` without the lock, as it may wait for a thread that wants it.
pub fn outside<R>(callback: impl FnOnce() -> R) -> R {
    if !entry::is(THREADED) || entry::is(IN_OPERATOR) {
        return callback();
    }
    leave();
    let result = callback();
    lock(current());
    result
}

/// The patience for a wait that checks nobody else's condition. If it runs out, use [`wait`].
#[inline(always)]
pub fn patience() -> Option<Patience> {
    match entry::is(THREADED) {
        false => Some(Patience::Forever),
        true => mpi().followers.borrow().0.is_empty().then_some(Patience::UntilKnock),
    }
}

/// Makes progress until `condition` holds. It must not use the endpoint, and any thread may run it.
pub fn wait(condition: &Condition<'_>) {
    let patience = if entry::is(THREADED) { Patience::UntilKnock } else { Patience::Forever };
    loop {
        let (mut is_done, mut ready) = (false, None);
        let anyone_is_ready = |watch: &mut Watch<'_>| {
            is_done = condition(watch);
            // SAFETY: a follower's condition lives while it is listed, and the lock is ours.
            let holds = |follower: &Follower| unsafe { (*follower.condition)(watch) };
            ready = mpi().followers.borrow().0.iter().position(holds);
            is_done || ready.is_some()
        };
        mpi().raw().wait_for(patience, anyone_is_ready);
        if is_done {
            // The one to be called when this thread leaves.
            ready.inspect(|&index| mpi().followers.borrow_mut().0.swap(0, index));
            return;
        }
        follow(condition, ready);
    }
}

/// Gives the lock to the follower that is `ready`, or else to whoever knocked, until called back.
fn follow(condition: &Condition<'_>, ready: Option<usize>) {
    let is_called = Arc::new(AtomicBool::new(false));
    // SAFETY: only the lifetime changes, and the entry is gone before this thread is called.
    let condition =
        unsafe { std::mem::transmute::<&Condition<'_>, &Condition<'static>>(condition) };
    let me = Follower { condition, is_called: is_called.clone(), thread: std::thread::current() };
    mpi().followers.borrow_mut().0.push_back(me);
    let yields = FOLLOWER_YIELDS >> mpi().followers.borrow().0.len().saturating_sub(4).min(31);
    ready.map_or_else(unlock, hand_over);
    for round in (0..).take_while(|_| !is_called.load(Relaxed)) {
        if round < yields { std::thread::yield_now() } else { std::thread::park() }
    }
    lock(current());
}

/// Makes a little progress, and returns whether `condition` holds. It must not use the endpoint.
pub fn poll(condition: impl FnMut(&mut Watch<'_>) -> bool) -> bool {
    let holds = mpi().raw().wait_for(Patience::None, condition);
    let vain_polls = if holds { 0 } else { mpi().vain_polls.get() + 1 };
    mpi().vain_polls.set(vain_polls % POLLS_PER_YIELD);
    if vain_polls == POLLS_PER_YIELD {
        outside(std::thread::yield_now);
    }
    holds
}
