//! Starting, waiting for, testing and freeing requests.

use super::prelude::*;
use crate::args::Callback;
use crate::error::Failure;
use crate::request::{self, DONE, end, inspect, is_active, is_done, set_empty};
use crate::threads;
use crate::work::General;
use std::cell::Cell;
use unisono::raw::Watch;

type Place = Cell<abi::Request>;
type Statuses = Array<abi::Status>;

/// What a call does with a request that is done: [`end`] or [`inspect`].
trait Report: Fn(&Place, StatusOut<'_>) -> Result {}

impl<F: Fn(&Place, StatusOut<'_>) -> Result> Report for F {}

/// The requests, once each is known to be one; and whether any is active.
#[inline(always)]
fn checked<'a>(Count(len): Count, requests: Array<abi::Request>) -> Result<(&'a [Place], bool)> {
    let places = requests.places(len)?;
    places.iter().try_fold(false, |any, it| Ok(is_active(it.get())? | any)).map(|any| (places, any))
}

/// Waits for `condition`, or else polls once. Returns whether it holds.
fn reach(waits: bool, condition: impl Fn(&mut Watch<'_>) -> bool) -> bool {
    if waits {
        threads::wait(&condition);
    }
    waits || threads::poll(condition)
}

/// Reports on several requests. If any fails, each status gets its request's error code.
#[inline(always)]
fn report_each<'a>(
    places: impl ExactSizeIterator<Item = &'a Place>,
    statuses: Statuses,
    report: impl Report,
) -> Result {
    let statuses = if statuses.address() == 0 { &[] } else { statuses.places(places.len())? };
    let set_error = |status: &Cell<abi::Status>, code| {
        let mut changed = status.get();
        changed.error = code;
        status.set(changed);
    };
    let mut first: Option<Failure> = None;
    for (index, place) in places.enumerate() {
        let status = statuses.get(index);
        let code = match report(place, StatusOut(status)) {
            Ok(()) if first.is_none() => continue,
            Ok(()) => abi::SUCCESS,
            Err(failure) if first.is_some() => failure.0.code,
            Err(failure) => {
                statuses.iter().take(index).for_each(|it| set_error(it, abi::SUCCESS));
                first.insert(failure).0.code
            }
        };
        status.inspect(|status| set_error(status, code));
    }
    first.map_or(Ok(()), |mut failure| {
        failure.0.code = abi::ERR_IN_STATUS;
        Err(failure)
    })
}

#[inline(always)]
pub fn wait(place: &Place, status: StatusOut<'_>) -> Result {
    mpi().raw().flush();
    request::complete(place, status)
}

pub fn waitall(len: Count, requests: Array<abi::Request>, statuses: Statuses) -> Result {
    let (places, _) = checked(len, requests)?;
    mpi().raw().flush();
    report_each(places.iter(), statuses, request::complete)
}

fn one(place: &Place, flag: Flag<'_>, status: StatusOut<'_>, report: impl Report) -> Result {
    let handle = place.get();
    let is_over =
        !is_active(handle)? || threads::poll(|watch| is_done(handle, watch) != Some(false));
    flag.set(is_over.into());
    if is_over { report(place, status) } else { Ok(()) }
}

fn all(
    (places, _): (&[Place], bool),
    flag: Flag<'_>,
    statuses: Statuses,
    report: impl Report,
) -> Result {
    let is_over =
        threads::poll(|watch| places.iter().all(|it| is_done(it.get(), watch) != Some(false)));
    flag.set(is_over.into());
    if is_over { report_each(places.iter(), statuses, report) } else { Ok(()) }
}

/// It waits if there is no `flag`.
fn any(
    (places, has_active): (&[Place], bool),
    (index, flag): (Out<'_, c_int>, Option<Flag<'_>>),
    status: StatusOut<'_>,
    report: impl Report,
) -> Result {
    let found = Cell::new(None);
    let is_over = !has_active
        || reach(flag.is_none(), |watch| {
            found.set(places.iter().position(|it| is_done(it.get(), watch) == Some(true)));
            found.get().is_some()
        });
    flag.inspect(|flag| flag.set(is_over.into()));
    index.set(found.get().map_or(abi::UNDEFINED, |at| at as c_int));
    if !has_active {
        set_empty(status);
    }
    found.get().map_or(Ok(()), |at| report(&places[at], status))
}

fn some(
    (places, has_active): (&[Place], bool),
    waits: bool,
    (count, indices, statuses): (Out<'_, c_int>, Array<c_int>, Statuses),
    report: impl Report,
) -> Result {
    if !has_active {
        return give(count, abi::UNDEFINED);
    }
    let (indices, found) = (indices.places(places.len())?, Cell::new(0));
    reach(waits, |watch| {
        let done = (0..).zip(places).filter(|(_, it)| is_done(it.get(), watch) == Some(true));
        found.set(done.zip(indices).map(|((at, _), index)| index.set(at)).count());
        found.get() > 0
    });
    count.set(found.get() as c_int);
    report_each(
        indices[..found.get()].iter().map(|it| &places[it.get() as usize]),
        statuses,
        report,
    )
}

pub fn test(place: &Place, flag: Flag<'_>, status: StatusOut<'_>) -> Result {
    one(place, flag, status, end)
}

pub fn request_get_status(handle: abi::Request, flag: Flag<'_>, status: StatusOut<'_>) -> Result {
    one(&handle.into(), flag, status, inspect)
}

pub fn waitany(
    len: Count,
    requests: Array<abi::Request>,
    index: Out<'_, c_int>,
    status: StatusOut<'_>,
) -> Result {
    any(checked(len, requests)?, (index, None), status, end)
}

/// Defines calls on a list of requests, each by an expression of that list and its further arguments.
macro_rules! on_lists {
    ($($name:ident($list:ident $(, $more:ident: $kind:ty)*) = $body:expr;)*) => {$(
        pub fn $name(len: Count, requests: Array<abi::Request> $(, $more: $kind)*) -> Result {
            let $list = checked(len, requests)?;
            $body
        }
    )*};
}

on_lists! {
    testall(list, flag: Flag<'_>, out: Statuses) = all(list, flag, out, end);
    request_get_status_all(list, flag: Flag<'_>, out: Statuses) = all(list, flag, out, inspect);
    testany(list, index: Out<'_, c_int>, flag: Flag<'_>, out: StatusOut<'_>) =
        any(list, (index, Some(flag)), out, end);
    request_get_status_any(list, index: Out<'_, c_int>, flag: Flag<'_>, out: StatusOut<'_>) =
        any(list, (index, Some(flag)), out, inspect);
    waitsome(list, count: Out<'_, c_int>, indices: Array<c_int>, out: Statuses) =
        some(list, true, (count, indices, out), end);
    testsome(list, count: Out<'_, c_int>, indices: Array<c_int>, out: Statuses) =
        some(list, false, (count, indices, out), end);
    request_get_status_some(list, count: Out<'_, c_int>, indices: Array<c_int>, out: Statuses) =
        some(list, false, (count, indices, out), inspect);
    startall(list) = list.0.iter().try_for_each(start);
}

pub fn start(place: &Place) -> Result {
    let (plan, comm) = {
        ensure!(place.get() != DONE, ERR_REQUEST, "the request is not persistent");
        let requests = mpi().requests.borrow();
        let request = requests.get(place.get())?;
        let plan = request.plan.clone().filter(|_| request.work.is_none());
        (plan, request.comm.clone())
    };
    let started = plan.map_or_else(|| fail!(ERR_REQUEST, "the request is active"), |plan| plan());
    let work = started.map_err(|failure| failure.on(comm.as_ref()))?;
    mpi().requests.borrow_mut().get_mut(place.get()).map(|request| request.work = Some(work))
}

fn general(handle: abi::Request) -> Result<Option<Rc<General>>> {
    Ok(match &mpi().requests.borrow().get(handle)?.work {
        Some(Work::General(general)) => Some(general.clone()),
        _ => None,
    })
}

pub fn cancel(place: &Place) -> Result {
    if place.get() == DONE {
        return Ok(());
    }
    if let Some(Work::Send(transfer, _) | Work::Receive(transfer, _)) =
        &mpi().requests.borrow().get(place.get())?.work
    {
        mpi().raw().cancel(transfer);
    }
    general(place.get())?.map_or(Ok(()), |general| general.cancel())
}

pub fn request_free(place: &Place) -> Result {
    let handle = place.get();
    if handle != DONE {
        match general(handle)? {
            Some(general) => settle(handle, &general, &general.is_freed)?,
            None => request::detach(mpi().requests.borrow_mut().remove(handle)?),
        }
    }
    give(place, abi::REQUEST_NULL)
}

/// Sets one of a generalized request's flags. It goes once it is both complete and freed.
fn settle(handle: abi::Request, general: &General, flag: &Cell<bool>) -> Result {
    flag.set(true);
    if general.is_complete.get() && general.is_freed.get() {
        mpi().requests.borrow_mut().remove(handle)?;
        general.free()?;
    }
    Ok(())
}

pub fn grequest_start(
    query: Callback,
    free: Callback,
    cancel: Callback,
    state: Address,
    out: &Place,
) -> Result {
    // SAFETY: the standard gives the arguments these types.
    let (query, free, cancel) = unsafe { (query.get(), free.get(), cancel.get()) };
    let (is_complete, is_freed) = Default::default();
    let general = General { query, free, cancel, state, is_complete, is_freed };
    request::issue(out, None, || Ok(Work::General(Rc::new(general))))
}

pub fn grequest_complete(handle: abi::Request) -> Result {
    let Some(general) = general(handle)? else {
        fail!(ERR_REQUEST, "it is no generalized request")
    };
    settle(handle, &general, &general.is_complete)
}
