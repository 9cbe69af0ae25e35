//! A window's synchronisation: fences, locks, flushes, and post, start, complete and wait.

use super::prelude::*;
use super::{start_receive, start_send};
use crate::threads;
use crate::window::{Hold, Target, Window};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use unisono::Label;
use unisono::raw::Mode;
use unisono::segment::raw::Want;

/// The tags of the empty messages that say that a target has posted, and an origin completed.
const POSTED: u64 = 0;
const COMPLETED: u64 = 1;

/// Returns whether `MPI_MODE_NOCHECK` is among them.
fn check_assertions(given: c_int, allowed: c_int) -> Result<bool> {
    ensure!(given & !allowed == 0, ERR_ASSERT, "the assertions {given:#x} do not fit this call");
    Ok(given & abi::MODE_NOCHECK != 0)
}

/// A program that polls its own memory must let in the accesses that come as messages.
#[inline]
fn serve_others(window: &Window) {
    if !window.is_all_direct {
        threads::poll(|_| false);
    }
}

pub fn win_fence(assertions: c_int, window: Win) -> Result {
    use abi::{MODE_NOPRECEDE, MODE_NOPUT, MODE_NOSTORE, MODE_NOSUCCEED};
    check_assertions(assertions, MODE_NOSTORE | MODE_NOPUT | MODE_NOPRECEDE | MODE_NOSUCCEED)?;
    ensure!(window.holds.get() == 0, ERR_RMA_SYNC, "an epoch of a lock or a start is still open");
    window.is_fenced.set(assertions & MODE_NOSUCCEED == 0);
    window.fence()
}

fn set_hold(window: &Window, member: usize, hold: Hold) {
    let before = window.targets[member].hold.replace(hold);
    let holds = window.holds.get() + usize::from(hold != Hold::None);
    window.holds.set(holds - usize::from(before != Hold::None));
}

fn lock(window: &Window, member: usize, want: Option<Want>) -> Result {
    want.map_or(Ok(()), |want| window.take_lock(member, want))?;
    set_hold(window, member, Hold::Passive(want));
    Ok(())
}

/// The accesses must have been flushed.
fn unlock(window: &Window, member: usize) -> Result {
    let hold = window.targets[member].hold.get();
    set_hold(window, member, Hold::None);
    if let Hold::Passive(Some(want)) = hold { window.give_lock(member, want) } else { Ok(()) }
}

pub fn win_lock(kind: c_int, rank: c_int, assertions: c_int, window: Win) -> Result {
    let want = match kind {
        abi::LOCK_EXCLUSIVE => Want::Exclusive,
        abi::LOCK_SHARED => Want::Shared,
        _ => fail!(ERR_LOCKTYPE, "{kind} is no type of lock"),
    };
    let is_unchecked = check_assertions(assertions, abi::MODE_NOCHECK)?;
    let Some(member) = window.member(rank)? else { return Ok(()) };
    let is_free = window.targets[member].hold.get() == Hold::None;
    ensure!(is_free, ERR_RMA_SYNC, "an epoch at rank {rank} is open already");
    if member == window.rank {
        serve_others(&window);
    }
    lock(&window, member, (!is_unchecked).then_some(want))
}

#[inline]
fn passive_target(window: &Window, member: usize) -> Result<&Target> {
    let target = &window.targets[member];
    let is_locked = matches!(target.hold.get(), Hold::Passive(_) | Hold::Deferred);
    ensure!(is_locked, ERR_RMA_SYNC, "rank {member} is not locked");
    Ok(target)
}

pub fn win_unlock(rank: c_int, window: Win) -> Result {
    let Some(member) = window.member(rank)? else { return Ok(()) };
    ensure!(!window.is_all_locked.get(), ERR_RMA_SYNC, "the lock is MPI_Win_lock_all's");
    window.flush(passive_target(&window, member)?).and(unlock(&window, member))
}

pub fn win_lock_all(assertions: c_int, window: Win) -> Result {
    let is_unchecked = check_assertions(assertions, abi::MODE_NOCHECK)?;
    ensure!(window.holds.get() == 0, ERR_RMA_SYNC, "an epoch of a lock or a start is open already");
    window.is_all_locked.set(true);
    serve_others(&window);
    // The program may load and store what is mapped, and so needs those locks now.
    let locked = (0..window.targets.len()).try_for_each(|member| {
        if is_unchecked || window.has_direct_lock(member) {
            return lock(&window, member, (!is_unchecked).then_some(Want::Shared));
        }
        set_hold(&window, member, Hold::Deferred);
        Ok(())
    });
    locked.inspect_err(|_| _ = win_unlock_all(window.clone()))
}

pub fn win_unlock_all(window: Win) -> Result {
    ensure!(window.is_all_locked.replace(false), ERR_RMA_SYNC, "MPI_Win_lock_all was not called");
    let flushed = window.flush_all();
    (0..window.targets.len()).map(|member| unlock(&window, member)).fold(flushed, Result::and)
}

pub fn win_flush(rank: c_int, window: Win) -> Result {
    let Some(member) = window.member(rank)? else { return Ok(()) };
    if member == window.rank {
        serve_others(&window);
    }
    window.flush(passive_target(&window, member)?)
}

pub fn win_flush_local(rank: c_int, window: Win) -> Result {
    let Some(member) = window.member(rank)? else { return Ok(()) };
    if member == window.rank {
        serve_others(&window);
    }
    window.flush_locally(passive_target(&window, member)?)
}

fn check_some_lock(window: &Window) -> Result {
    ensure!(window.holds.get() > 0, ERR_RMA_SYNC, "no rank is locked");
    Ok(())
}

pub fn win_flush_all(window: Win) -> Result {
    check_some_lock(&window)?;
    window.flush_all().map(|()| serve_others(&window))
}

pub fn win_flush_local_all(window: Win) -> Result {
    check_some_lock(&window)?;
    window.targets.iter().map(|target| window.flush_locally(target)).fold(Ok(()), Result::and)
}

pub fn win_sync(window: Win) -> Result {
    serve_others(&window);
    fence(SeqCst);
    Ok(())
}

/// The places in the window of a group's members.
fn places_of(window: &Window, group: &Members) -> Result<Vec<usize>> {
    let places = group.ranks.iter().map(|&rank| window.members.place_of(rank));
    let Some(places) = places.collect() else {
        fail!(ERR_GROUP, "the group has members that the window lacks");
    };
    Ok(places)
}

fn tell(window: &Window, members: &[usize], tag: u64) -> Work {
    let send = |&member: &usize| {
        let label = Label::new(window.targets[member].context, tag);
        let to = Some((window.members.ranks[member], label));
        start_send(&Buffer::of_bytes(&mut [])?, to, Mode::Standard)
    };
    Work::all(members.iter().map(send), || Ok(()))
}

fn hear(window: &Window, members: &[usize], tag: u64) -> Work {
    let label = Label::new(window.targets[window.rank].context, tag);
    let receive = |&member: &usize| {
        let from = Some((window.members.ranks[member].into(), label.into()));
        start_receive(&Buffer::of_bytes(&mut [])?, from)
    };
    Work::all(members.iter().map(receive), || Ok(()))
}

pub fn win_post(group: Rc<Members>, assertions: c_int, window: Win) -> Result {
    let allowed = abi::MODE_NOCHECK | abi::MODE_NOSTORE | abi::MODE_NOPUT;
    let (is_unchecked, origins) =
        (check_assertions(assertions, allowed)?, places_of(&window, &group)?);
    if let Some(earlier) = window.exposure.take() {
        window.exposure.set(Some(earlier));
        fail!(ERR_RMA_SYNC, "the epoch of an earlier MPI_Win_post is still open");
    }
    let told = tell(&window, if is_unchecked { &[] } else { &origins }, POSTED);
    let heard = hear(&window, &origins, COMPLETED);
    window.exposure.set(Some(Work::all([Ok(told), Ok(heard)], || Ok(()))));
    mpi().raw().flush();
    Ok(())
}

pub fn win_start(group: Rc<Members>, assertions: c_int, window: Win) -> Result {
    let is_unchecked = check_assertions(assertions, abi::MODE_NOCHECK)?;
    let targets = places_of(&window, &group)?;
    ensure!(window.holds.get() == 0, ERR_RMA_SYNC, "an epoch of a lock or a start is open already");
    hear(&window, if is_unchecked { &[] } else { &targets }, POSTED).complete()?;
    targets.iter().for_each(|&member| set_hold(&window, member, Hold::Started));
    window.is_fenced.set(false);
    window.started.set(Some(targets));
    Ok(())
}

pub fn win_complete(window: Win) -> Result {
    let Some(targets) = window.started.take() else {
        fail!(ERR_RMA_SYNC, "MPI_Win_start was not called");
    };
    targets.iter().for_each(|&member| set_hold(&window, member, Hold::None));
    let completed = window.flush_all().and(tell(&window, &targets, COMPLETED).complete());
    mpi().raw().flush();
    completed
}

fn take_exposure(window: &Window) -> Result<Work> {
    let Some(work) = window.exposure.take() else {
        fail!(ERR_RMA_SYNC, "MPI_Win_post was not called")
    };
    Ok(work)
}

pub fn win_wait(window: Win) -> Result {
    take_exposure(&window)?.complete()
}

pub fn win_test(window: Win, flag: Flag<'_>) -> Result {
    let work = take_exposure(&window)?;
    let is_done = threads::poll(|watch| work.is_done(watch));
    flag.set(is_done.into());
    if is_done {
        return work.complete();
    }
    window.exposure.set(Some(work));
    Ok(())
}
