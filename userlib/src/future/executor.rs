//! The least of executors: one future on the calling thread.

use crate::{Error, Result};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Instant;

#[derive(Debug)]
struct Signal {
    thread: Thread,
    /// The thread's own token would be lost to a future that parks inside its poll.
    is_raised: AtomicBool,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    #[inline]
    fn wake_by_ref(self: &Arc<Self>) {
        // Pairs with the Acquire swap in `run`.
        self.is_raised.store(true, Release);
        self.thread.unpark();
    }
}

fn new_signal() -> (Arc<Signal>, Waker) {
    let signal = Arc::new(Signal { thread: std::thread::current(), is_raised: false.into() });
    (signal.clone(), signal.into())
}

thread_local! {
    /// Taken while in use, so that a nested call makes its own.
    static SPARE: std::cell::Cell<Option<(Arc<Signal>, Waker)>> = const { std::cell::Cell::new(None) };
}

#[inline]
fn run<F: Future>(future: F, deadline: Option<Instant>) -> Option<F::Output> {
    let (signal, waker) = SPARE.try_with(|it| it.take()).ok().flatten().unwrap_or_else(new_signal);
    let mut future = pin!(future);
    let output = 'polls: loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            break Some(output);
        }
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match left {
                Some(left) if left.is_zero() => break 'polls None,
                _ if signal.is_raised.load(Relaxed) && signal.is_raised.swap(false, Acquire) => {
                    break;
                }
                Some(left) => std::thread::park_timeout(left),
                None => std::thread::park(),
            }
        }
    };
    let _ = SPARE.try_with(|it| it.set(Some((signal, waker))));
    output
}

/// Runs `future` on this thread, which sleeps while it is pending.
#[inline]
pub fn block_on<F: Future>(future: F) -> F::Output {
    run(future, None).expect("there is no deadline")
}

/// Like [`block_on`], and at `deadline` drops the future and fails with [`Error::TimedOut`].
pub fn block_on_until<F: Future>(future: F, deadline: Instant) -> Result<F::Output> {
    run(future, Some(deadline)).ok_or(Error::TimedOut)
}

/// Lets the executor's other tasks run.
pub async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
