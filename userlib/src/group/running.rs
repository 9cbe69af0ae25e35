//! Group operations as futures, and groups for many threads.

use super::pending::Lingering;
use super::stage::Staged;
use super::{Call, Group};
use crate::Endpoint;
use crate::Result;
use crate::collective::{CircleId, Task, TaskId};
use crate::future::until::Place;
use crate::future::{Handle, Reach, SharedEndpoint, block_on};
use crate::protocol::Interest;
use crate::station::Goal;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use unisono_uapi::Rank;

/// A group operation in flight, as a future. It began when it was made, on copies of its buffers.
///
/// If it is dropped, this member has still taken part, so the group stays in step, and the output is
/// left as it was. To keep the result through a `select!`, poll it by `&mut`.
#[derive(Debug)]
#[must_use = "the output is written when the future ends"]
pub struct Running<'a, H: Handle> {
    handle: H,
    course: Course,
    /// `None` once it has ended.
    staged: Option<Staged>,
    place: Place,
    buffers: PhantomData<&'a mut [u8]>,
}

#[derive(Debug)]
enum Course {
    Queued(TaskId),
    /// It ended as it started.
    Ended(Result<()>),
}

impl<H: Handle> Running<'_, H> {
    fn start(handle: H, circle: CircleId, own: Rank, call: Call<'_>) -> Self {
        let (course, staged) = handle.reach(
            #[inline(always)]
            |endpoint| {
                let (work, staged) = Staged::new(endpoint, own.0, call);
                let task = &mut Task::new(work, circle);
                // SAFETY: the stage lives until the operation is done, and the work refers to nothing else.
                let queued = unsafe { endpoint.run_quickly(task, Lingering::AsFuture) };
                (queued.map_or_else(|| Course::Ended(task.result()), Course::Queued), staged)
            },
        );
        Self { handle, course, staged: Some(staged), place: Place::default(), buffers: PhantomData }
    }
}

impl<H: Handle> Unpin for Running<'_, H> {}

impl<H: Handle> Future for Running<'_, H> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Running { handle, course, staged, place, .. } = self.get_mut();
        assert!(staged.is_some(), "the group operation has ended already");
        if let Course::Queued(id) = *course {
            let goal = Goal { interest: Interest::Task(id), deadline: None };
            ready!(place.poll(handle, &goal, context, &mut |engine, _| engine.attempt_task(id)));
        }
        Poll::Ready(handle.reach(|endpoint| {
            let result = match course {
                Course::Queued(id) => endpoint.visit().groups().collect(*id),
                Course::Ended(result) => std::mem::replace(result, Ok(())),
            };
            if let Some(staged) = staged.take() {
                // SAFETY: the operation is done, and the call's borrows still hold.
                unsafe { staged.deliver(endpoint, &result) };
            }
            result
        }))
    }
}

impl<H: Handle> Drop for Running<'_, H> {
    fn drop(&mut self) {
        self.place.vacate(&self.handle);
        match (self.staged.take(), &self.course) {
            (Some(staged), &Course::Queued(id)) => self.handle.tidy(move |visit| {
                visit.groups().give_up(id);
                staged.orphan(visit, id)
            }),
            // SAFETY: the operation is done.
            (Some(staged), Course::Ended(_)) => unsafe { staged.discard() },
            (None, _) => {}
        }
    }
}

impl<'e> Group<'e> {
    /// Starts `call`, and returns the future of its end.
    pub fn run_async<'a>(&self, call: Call<'a>) -> Running<'a, &'e Endpoint> {
        Running::start(self.endpoint, self.circle, self.rank, call)
    }
}

/// A [`Group`] of a [`SharedEndpoint`], which is `Send` and `Sync`. All members must start the same
/// operations in the same order, so give each task that runs some a group of its own.
#[derive(Debug)]
pub struct SharedGroup {
    endpoint: SharedEndpoint,
    circle: CircleId,
    rank: Rank,
    members: Arc<[Rank]>,
    is_world: bool,
}

impl SharedEndpoint {
    /// The group of all ranks. Every call gives the same group.
    pub fn world(&self) -> SharedGroup {
        self.with(|endpoint| SharedGroup::of(self, endpoint.world()))
    }
}

impl SharedGroup {
    fn of(endpoint: &SharedEndpoint, mut group: Group<'_>) -> Self {
        // The duty to leave the group passes on.
        let is_world = std::mem::replace(&mut group.is_world, true);
        let (circle, rank, members) = (group.circle, group.rank, group.members.clone());
        Self { endpoint: endpoint.clone(), circle, rank, members, is_world }
    }

    /// This member's rank in the group.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of members.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Each member's rank in the job.
    pub fn members(&self) -> &[Rank] {
        &self.members
    }

    /// Lends the group itself. Every other thread and future is held up until `work` returns.
    pub fn with<R>(&self, work: impl FnOnce(&Group<'_>) -> R) -> R {
        self.endpoint.with(|endpoint| work(&Group::at(endpoint, self.circle, true)))
    }

    /// Shares the group that `make` derives from this one, as by [`Group::subset`] or
    /// [`Group::split`]. It holds the endpoint meanwhile, as [`with`](Self::with) does.
    ///
    /// # Panics
    /// If `make` returns a group of another endpoint.
    pub fn derive(
        &self,
        make: impl for<'e> FnOnce(&Group<'e>) -> Result<Option<Group<'e>>>,
    ) -> Result<Option<Self>> {
        self.with(|parent| {
            Ok(make(parent)?.map(|group| {
                assert!(std::ptr::eq(group.endpoint, parent.endpoint), "it is another endpoint's");
                Self::of(&self.endpoint, group)
            }))
        })
    }

    /// Like [`Group::duplicate`].
    pub fn duplicate(&self) -> Self {
        self.with(|group| Self::of(&self.endpoint, group.duplicate()))
    }

    /// Like [`Group::run`], on copies of the buffers.
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        block_on(self.run_async(call))
    }

    /// Starts `call`, and returns the future of its end.
    pub fn run_async<'a>(&self, call: Call<'a>) -> Running<'a, SharedEndpoint> {
        Running::start(self.endpoint.clone(), self.circle, self.rank, call)
    }
}

impl Drop for SharedGroup {
    fn drop(&mut self) {
        if !self.is_world {
            let circle = self.circle;
            self.endpoint.tidy(move |visit| visit.leave(circle, true));
        }
    }
}
