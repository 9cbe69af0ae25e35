//! Requests: work that the program has a handle to.

use crate::args::{Out, StatusOut};
use crate::communicator::Communicator;
use crate::error::Result;
use crate::state::mpi;
use crate::work::Work;
use crate::{abi, handles, threads};
use std::cell::Cell;
use std::rc::Rc;
use unisono::raw::Watch;

/// The handle of every request that was done when it started, such as a short send.
pub const DONE: abi::Request = abi::Request(handles::reserved::<abi::Request>());

/// What a persistent request does each time that it is started.
pub type Plan = Rc<dyn Fn() -> Result<Work>>;

pub struct Request {
    /// `None` while a persistent request is inactive.
    pub work: Option<Work>,
    pub plan: Option<Plan>,
    pub comm: Option<Rc<Communicator>>,
}

/// Starts work, and gives the program its handle.
#[inline(always)]
pub fn issue(
    out: Out<'_, abi::Request>,
    comm: Option<&Rc<Communicator>>,
    start: impl FnOnce() -> Result<Work>,
) -> Result {
    mpi().requests.borrow_mut().make_room()?;
    out.set(match start()? {
        Work::Done => DONE,
        work => {
            let request = Request { work: Some(work), plan: None, comm: comm.cloned() };
            mpi().requests.borrow_mut().insert(request)?
        }
    });
    Ok(())
}

/// Gives the program the handle of an inactive persistent request.
pub fn prepare(
    out: Out<'_, abi::Request>,
    comm: Rc<Communicator>,
    plan: impl Fn() -> Result<Work> + 'static,
) -> Result {
    let request = Request { work: None, plan: Some(Rc::new(plan)), comm: Some(comm) };
    mpi().requests.borrow_mut().insert(request).map(|handle| out.set(handle))
}

/// Whether the handle stands for work, done or not. It fails if it is no request.
#[inline]
pub fn is_active(handle: abi::Request) -> Result<bool> {
    match handle {
        abi::REQUEST_NULL => Ok(false),
        DONE => Ok(true),
        _ => Ok(mpi().requests.borrow().get(handle)?.work.is_some()),
    }
}

/// Whether its work is done, or `None` if it has none.
#[inline]
pub fn is_done(handle: abi::Request, watch: &Watch<'_>) -> Option<bool> {
    match handle {
        DONE => Some(true),
        _ => Some(mpi().requests.borrow().find(handle)?.work.as_ref()?.is_done(watch)),
    }
}

/// Waits for a request, and ends it.
#[inline(always)]
pub fn complete(handle: &Cell<abi::Request>, out: StatusOut<'_>) -> Result {
    if handle.get() == DONE {
        set_empty(out);
    } else if complete_receive(handle.get(), out).is_none() {
        return complete_generally(handle, out);
    }
    handle.set(abi::REQUEST_NULL);
    Ok(())
}

/// The commonest case, a receive that succeeds, without moving the request out of its table.
#[inline(always)]
fn complete_receive(handle: abi::Request, out: StatusOut<'_>) -> Option<()> {
    let mut requests = mpi().requests.borrow_mut();
    let Request { work: Some(work), plan: None, comm: Some(comm) } = requests.find(handle)? else {
        return None;
    };
    let message = match work {
        Work::Received(message) => *message,
        // SAFETY: the transfer is forgotten below.
        Work::Receive(it, None) => unsafe { mpi().raw().try_finish(it, threads::patience()?) }?,
        _ => return None,
    };
    out.set(|| comm.status(message));
    let place = requests.vacate(handle);
    let comm = place.as_mut().and_then(|request| request.comm.take());
    // Nothing is left in it to drop.
    std::mem::forget(place.take());
    drop((requests, comm));
    Some(())
}

#[inline(never)]
fn complete_generally(handle: &Cell<abi::Request>, out: StatusOut<'_>) -> Result {
    wait(handle.get());
    end(handle, out)
}

/// Waits until its work is done, if it has any.
fn wait(handle: abi::Request) {
    let requests = mpi().requests.borrow();
    let work = requests.find(handle).and_then(|request| request.work.as_ref());
    if work.is_some_and(|work| !work.wait_alone()) {
        drop(requests);
        threads::wait(&|watch| is_done(handle, watch) != Some(false));
    }
}

/// Ends a request that is not pending. It becomes null, or inactive if it is persistent.
pub fn end(handle: &Cell<abi::Request>, out: StatusOut<'_>) -> Result {
    if matches!(handle.get(), DONE | abi::REQUEST_NULL) {
        handle.set(abi::REQUEST_NULL);
        set_empty(out);
        return Ok(());
    }
    let mut requests = mpi().requests.borrow_mut();
    let request = requests.get_mut(handle.get())?;
    let (work, comm) = if request.plan.is_some() {
        (request.work.take(), request.comm.clone())
    } else {
        let request = requests.remove(handle.replace(abi::REQUEST_NULL))?;
        (request.work, request.comm)
    };
    drop(requests);
    match work {
        Some(work) => work.conclude(comm.as_deref(), out).map_err(|it| it.on(comm.as_ref())),
        None => {
            set_empty(out);
            Ok(())
        }
    }
}

/// Reports on a request that is not pending, and leaves it for [`end`].
pub fn inspect(handle: &Cell<abi::Request>, out: StatusOut<'_>) -> Result {
    let handle = handle.get();
    if handle == DONE || !is_active(handle)? {
        set_empty(out);
        return Ok(());
    }
    let mut requests = mpi().requests.borrow_mut();
    let Request { work, comm, .. } = requests.get_mut(handle)?;
    if let Some(Work::General(general)) = work {
        let general = general.clone();
        drop(requests);
        return general.query(out);
    }
    let status = Cell::new(abi::Status::EMPTY);
    let ending = work.take().expect("it is active");
    let result = ending.conclude(comm.as_deref(), StatusOut(Some(&status)));
    *work = Some(Work::ended(status.get(), result.clone()));
    out.set(|| status.get());
    result.map_err(|failure| failure.on(comm.as_ref()))
}

#[inline(always)]
pub fn set_empty(StatusOut(out): StatusOut<'_>) {
    out.inspect(|out| out.set(abi::Status::EMPTY));
}

fn sweep(detached: &mut Vec<Request>) {
    let is_done = |work: &Work| mpi().raw().look(|watch| work.is_done(watch));
    for work in detached.iter_mut().filter_map(|it| it.work.take_if(|work| is_done(work))) {
        // The program has given up hearing of it.
        let _ = work.conclude(None, StatusOut::IGNORED);
    }
    detached.retain(|request| request.work.is_some());
}

/// Once every rank has started its sends, gives freed requests time to end. Closing would cancel a
/// receive whose message has yet to be read. One that no send matches must not hang the job.
pub fn finish_detached() {
    const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);
    let (mut detached, began) = (mpi().detached.borrow_mut(), std::time::Instant::now());
    while !detached.is_empty() && began.elapsed() < PATIENCE {
        mpi().endpoint().progress();
        sweep(&mut detached);
    }
}

/// Lets a request's work run on without a handle.
pub fn detach(request: Request) {
    if request.work.is_none() {
        return;
    }
    let mut detached = mpi().detached.borrow_mut();
    // Sweeping only when the list would grow keeps a long one from costing its square.
    if detached.len() == detached.capacity() {
        sweep(&mut detached);
        let len = detached.len();
        detached.reserve(len);
    }
    detached.push(request);
}
