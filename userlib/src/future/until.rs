//! The one future that all others are made of: it repeats an attempt on the engine until that is done.

use super::handle::outlived;
use super::{Reach, block_on};
use crate::protocol::{Engine, Interest, Sleeper};
use crate::station::{Attempt, Goal, Look, Patience, Turn};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Instant;
use unisono_drivers::lanes::Lanes;

/// How an operation of several waits is run. It is written once, as a future.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// Each wait keeps the endpoint until it ends, so the first poll is the last.
    Inline,
    /// Each wait is pending until it ends.
    Polled,
}

impl Manner {
    /// The manner of a blocking call.
    #[inline(always)]
    pub const fn blocking<H: Reach>() -> Self {
        if H::IS_SHARED { Self::Polled } else { Self::Inline }
    }
}

/// Runs an operation whose manner is [blocking](Manner::blocking).
#[inline(always)]
pub fn block<H: Reach, R>(operation: impl Future<Output = R>) -> R {
    if H::IS_SHARED {
        return block_on(operation);
    }
    match pin!(operation).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("an inline wait is never pending"),
    }
}

/// A pending future's place at its endpoint.
#[derive(Debug, Default)]
pub struct Place(Option<Sleeper>);

impl Place {
    /// `None` is the deadline.
    #[inline(always)]
    pub fn poll<R>(
        &mut self,
        handle: &impl Reach,
        goal: &Goal,
        context: &mut Context<'_>,
        attempt: &mut impl FnMut(&mut Engine<Lanes>, Look) -> Attempt<R>,
    ) -> Poll<Option<R>> {
        let (waker, mut stale) = (context.waker(), None);
        let turn = handle.lend(
            self.0.is_some(),
            #[inline(always)]
            |endpoint| endpoint.visit().poll(&mut self.0, goal, (waker, &mut stale), attempt),
        );
        match turn.unwrap_or_else(|| outlived()) {
            Turn::Ready(result) => return Poll::Ready(Some(result)),
            Turn::TimedOut => return Poll::Ready(None),
            Turn::Again => waker.wake_by_ref(),
            Turn::Later(pause) => {
                pause.take();
                waker.wake_by_ref();
            }
            Turn::Asleep => {}
        }
        Poll::Pending
    }

    #[inline(always)]
    pub fn vacate(&mut self, handle: &impl Reach) {
        if let Some(future) = self.0.take() {
            handle.tidy(move |visit| visit.forget_future(future));
        }
    }
}

/// Resolves to what `attempt` gives, or to `None` at the deadline. All its state is the attempt's,
/// so dropping it undoes nothing.
pub struct Until<'h, H: Reach, F> {
    handle: &'h H,
    manner: Manner,
    goal: Goal,
    place: Place,
    attempt: F,
}

/// `attempt` must run no code of the program's, and must not come to be done unless `interest` is met.
#[inline(always)]
pub fn until<H: Reach, R, F: FnMut(&mut Engine<Lanes>, Look) -> Attempt<R>>(
    handle: &H,
    manner: Manner,
    interest: Interest,
    deadline: Option<Instant>,
    attempt: F,
) -> Until<'_, H, F> {
    Until { handle, manner, goal: Goal { interest, deadline }, place: Place::default(), attempt }
}

impl<H: Reach, F> Unpin for Until<'_, H, F> {}

impl<H: Reach, R, F: FnMut(&mut Engine<Lanes>, Look) -> Attempt<R>> Future for Until<'_, H, F> {
    type Output = Option<R>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<R>> {
        let Until { handle, manner, goal, place, attempt } = self.get_mut();
        if *manner == Manner::Polled {
            return place.poll(*handle, goal, context, attempt);
        }
        let patience = goal.deadline.map_or(Patience::Forever, Patience::Until);
        Poll::Ready(handle.enter(
            #[inline(always)]
            |visit| {
                visit.wait(
                    patience,
                    #[inline(always)]
                    |engine, look| attempt(engine, look),
                )
            },
        ))
    }
}

impl<H: Reach, F> Drop for Until<'_, H, F> {
    #[inline(always)]
    fn drop(&mut self) {
        self.place.vacate(self.handle);
    }
}
