//! Making communicators.

use super::communicators::{CommOut, comm_free, remote};
use super::environment::SHARED_MEMORY;
use super::prelude::*;
use crate::collective::{self, run};
use crate::communicator::{check_tag, new_context};
use crate::handler::Handler;
use crate::info::INFOS;
use crate::request;
use std::hash::{DefaultHasher, Hasher};
use unisono::group::{Call, Group};
use unisono::raw::Mode;
use unisono::{Label, Rank};

/// The label of a subset that all of the parent's members take part in making. The order of their
/// calls then tells it from others.
const COLLECTIVE: u64 = u64::MAX;
/// Marks the tags of two groups' leaders, among those of the library's own messages.
const BETWEEN_LEADERS: u64 = 1 << 63;
const RESOURCE_TYPE: &str = "mpi_hw_resource_type";

/// Makes a communicator on `group`. It can be used once the work is done.
pub fn begin(
    group: Group<'static>,
    local: Rc<Members>,
    remote: Option<Rc<Members>>,
    handler: Option<Handler>,
) -> Result<(Comm, Work)> {
    let comm = Rc::new(Communicator::new(group, local, remote, new_context()?));
    comm.handler.replace(handler);
    let mut contexts = vec![comm.context; comm.group.members().len()];
    // SAFETY: the work keeps the contexts.
    let gathering =
        unsafe { collective::start(&comm.group, Call::allgather_in_place(&mut contexts)) };
    let learner = comm.clone();
    let learn = move || {
        learner.learn_contexts(&contexts);
        Ok(())
    };
    Ok((comm, Work::all([Ok(gathering)], learn)))
}

pub fn establish(
    group: Group<'static>,
    local: Rc<Members>,
    remote: Option<Rc<Members>>,
    handler: Option<Handler>,
) -> Result<Comm> {
    let (comm, work) = begin(group, local, remote, handler)?;
    work.complete().map(|()| comm)
}

/// Gives the program a new communicator, or `MPI_COMM_NULL`.
pub fn publish(comm: Option<Comm>, out: CommOut<'_>) -> Result {
    let Some(comm) = comm else { return give(out, abi::COMM_NULL) };
    comm.handle.set(mpi().comms.borrow_mut().insert(comm.clone())?);
    give(out, comm.handle.get())
}

/// The group of `parent`'s members that are in `local` or `remote`.
fn subset(
    parent: &Communicator,
    label: u64,
    local: &Members,
    remote: Option<&Members>,
) -> Result<Group<'static>> {
    let mut sides: Vec<_> = std::iter::once(local).chain(remote).collect();
    sides.sort_by_key(|side| side.ranks.first());
    let place = |&rank| match parent.place_in_group(rank) {
        Some(place) => Ok(Rank(place as u32)),
        None => fail!(ERR_GROUP, "world rank {rank} is in the group but not in the communicator"),
    };
    let places =
        sides.iter().flat_map(|side| &side.ranks).map(place).collect::<Result<Vec<_>>>()?;
    Ok(parent.group.subset(label, &places)?)
}

/// A communicator of some of `parent`'s members, unless this rank is not among them.
fn derive(
    parent: &Communicator,
    label: u64,
    local: Rc<Members>,
    remote: Option<Rc<Members>>,
) -> Result<Option<Comm>> {
    if local.own_place().is_none() || remote.as_ref().is_some_and(|remote| remote.ranks.is_empty())
    {
        return Ok(None);
    }
    let group = subset(parent, label, &local, remote.as_deref())?;
    establish(group, local, remote, Some(parent.handler())).map(Some)
}

/// The same for an intra-communicator of these ranks of `parent`, which all its ranks call for.
pub fn select(parent: &Communicator, places: impl Iterator<Item = usize>) -> Result<Option<Comm>> {
    check_intra(parent)?;
    derive(
        parent,
        COLLECTIVE,
        Members::new(places.map(|place| parent.local.ranks[place]).collect()),
        None,
    )
}

pub fn check_intra(comm: &Communicator) -> Result {
    ensure!(comm.remote.is_none(), ERR_COMM, "it must not be an inter-communicator");
    Ok(())
}

fn begin_duplicate(old: &Communicator, hints: Info, out: CommOut<'_>) -> Result<Work> {
    out.set(abi::COMM_NULL);
    let (new, work) =
        begin(old.group.duplicate(), old.local.clone(), old.remote.clone(), Some(old.handler()))?;
    new.hints.replace(hints);
    new.topology.replace(old.topology.borrow().clone());
    match old.attributes.copy_to(old.handle.get().0, &new.attributes) {
        Ok(()) => publish(Some(new), out).map(|()| work),
        // The others are waiting for this rank's part.
        Err(failure) => work.complete().and(Err(failure)),
    }
}

pub fn comm_dup(old: Comm, out: CommOut<'_>) -> Result {
    comm_dup_with_info(old, Info::default(), out)
}

pub fn comm_dup_with_info(old: Comm, hints: Info, out: CommOut<'_>) -> Result {
    begin_duplicate(&old, hints, out)?.complete()
}

pub fn comm_idup(old: Comm, out: CommOut<'_>, request: Out<'_, abi::Request>) -> Result {
    comm_idup_with_info(old, Info::default(), out, request)
}

pub fn comm_idup_with_info(
    old: Comm,
    hints: Info,
    out: CommOut<'_>,
    request: Out<'_, abi::Request>,
) -> Result {
    request::issue(request, Some(&old), || begin_duplicate(&old, hints, out))
}

/// What every member of both groups gives.
fn poll_everyone<T: unisono::Plain>(comm: &Communicator, own: T) -> Result<Vec<T>> {
    let mut all = vec![own; comm.group.members().len()];
    run(&comm.group, Call::allgather_in_place(&mut all)).map(|()| all)
}

fn split(old: &Communicator, colour: Option<i64>, key: c_int, out: CommOut<'_>) -> Result {
    let wishes = poll_everyone(old, [colour.unwrap_or(-1), key.into()])?;
    let alike = |side: &Rc<Members>| {
        let wish = |rank| wishes[old.place_in_group(rank).expect("it is a member")];
        let mut ranks: Vec<_> =
            side.ranks.iter().copied().filter(|&it| Some(wish(it)[0]) == colour).collect();
        ranks.sort_by_key(|&rank| wish(rank)[1]);
        Members::new(ranks)
    };
    publish(derive(old, COLLECTIVE, alike(&old.local), old.remote.as_ref().map(alike))?, out)
}

pub fn comm_split(old: Comm, colour: c_int, key: c_int, out: CommOut<'_>) -> Result {
    ensure!(colour >= 0 || colour == abi::UNDEFINED, ERR_ARG, "the colour {colour} is negative");
    split(&old, (colour >= 0).then_some(colour.into()), key, out)
}

pub fn comm_split_type(
    old: Comm,
    kind: c_int,
    key: c_int,
    info: abi::Info,
    out: CommOut<'_>,
) -> Result {
    let hints = Info::of_hints(info)?;
    // A rank that reaches its neighbour by a network driver shares no window with it.
    let is_apart = old.group.members().iter().zip(0..).any(|(&rank, member)| {
        old.group.host_of(member) == old.group.host_of(old.group.rank())
            && mpi().endpoint().driver(rank).is_ok_and(|driver| driver != unisono::Driver::Shm)
    });
    let host_of = |member: usize| match is_apart {
        true => Some(member as u32),
        false => old.group.host_of(member as u32),
    };
    let own_host = host_of(old.group.rank().index());
    let is_by_host = match kind {
        abi::COMM_TYPE_SHARED => true,
        abi::COMM_TYPE_HW_GUIDED | abi::COMM_TYPE_RESOURCE_GUIDED => {
            hints.get(RESOURCE_TYPE) == Some(SHARED_MEMORY.as_bytes())
        }
        // It must give a strict subset.
        abi::COMM_TYPE_HW_UNGUIDED => {
            (0..old.group.members().len()).any(|it| host_of(it) != own_host)
        }
        abi::UNDEFINED => false,
        _ => fail!(ERR_ARG, "{kind} is no type of split"),
    };
    if kind == abi::COMM_TYPE_HW_UNGUIDED && is_by_host && info != abi::INFO_NULL {
        INFOS.lock().get_mut(info)?.set(RESOURCE_TYPE.as_bytes(), SHARED_MEMORY.as_bytes());
    }
    split(&old, own_host.filter(|_| is_by_host).map(i64::from), key, out)
}

pub fn comm_create(old: Comm, members: Rc<Members>, out: CommOut<'_>) -> Result {
    let is_subset = members.ranks.iter().all(|&rank| old.local.has(rank));
    ensure!(is_subset, ERR_GROUP, "the group has members that the communicator lacks");
    match (&old.remote, members.own_place()) {
        (None, _) => publish(derive(&old, COLLECTIVE, members, None)?, out),
        (Some(_), place) => split(&old, place.map(|_| 0), place.unwrap_or(0) as c_int, out),
    }
}

pub fn comm_create_group(old: Comm, members: Rc<Members>, tag: c_int, out: CommOut<'_>) -> Result {
    check_intra(&old)?;
    publish(derive(&old, check_tag(tag)?.0, members, None)?, out)
}

/// A number for a string tag that no `int` tag has.
fn label_of(tag: &CStr) -> Result<u64> {
    let (len, most) = (tag.count_bytes(), abi::MAX_STRINGTAG_LEN as usize);
    ensure!(len <= most, ERR_ARG, "the tag has {len} bytes, and the limit is {most}");
    let mut hasher = DefaultHasher::new();
    hasher.write(tag.to_bytes());
    Ok(hasher.finish() | 1 << 62)
}

fn from_world(
    label: u64,
    local: Rc<Members>,
    remote: Option<Rc<Members>>,
    handler: Handler,
) -> Result<Option<Comm>> {
    let comm = derive(&*lookup(abi::COMM_WORLD)?, label, local, remote)?;
    Ok(comm.inspect(|comm| drop(comm.handler.replace(Some(handler)))))
}

pub fn comm_create_from_group(
    members: Rc<Members>,
    tag: &CStr,
    _: Info,
    handler: abi::Errhandler,
    out: CommOut<'_>,
) -> Result {
    publish(from_world(label_of(tag)?, members, None, Handler::hold(handler)?)?, out)
}

/// A leader's part: trades its group for that of the leader `peer` of `bridge`. Returns the remote
/// members, after a number that both leaders agree on and that no other pair has.
fn meet(local: &Members, bridge: &Communicator, peer: c_int, tag: u64) -> Result<Vec<u64>> {
    let route = bridge.route(bridge.peers().check(peer)? as c_int)?.expect("it was checked");
    let nonce = u64::from(new_context()?) << 16 | u64::from(mpi().endpoint().rank().0);
    let ranks = local.ranks.iter().map(|rank| rank.0.into());
    let mut ours: Vec<_> = [nonce].into_iter().chain(ranks).flat_map(u64::to_ne_bytes).collect();
    let mut theirs = vec![0; (1 + mpi().endpoint().size() as usize) * size_of::<u64>()];
    let (incoming, outgoing) = (Buffer::of_bytes(&mut theirs)?, Buffer::of_bytes(&mut ours)?);
    let label = |context: u32| Label::new(context + 1, BETWEEN_LEADERS | tag);
    let parts = [
        super::start_receive(&incoming, Some((route.rank.into(), label(bridge.context).into()))),
        super::start_send(&outgoing, Some((route.rank, label(route.context))), Mode::Standard),
    ];
    let (work, status) = (Work::all(parts, || Ok(())), abi::Status::EMPTY.into());
    work.wait();
    work.conclude(Some(bridge), StatusOut(Some(&status)))?;
    let words = theirs[..status.get().bytes as usize].as_chunks().0.iter();
    let mut news: Vec<_> = words.map(|&word| u64::from_ne_bytes(word)).collect();
    news[0] = news[0].min(nonce) | BETWEEN_LEADERS;
    Ok(news)
}

/// Joins two groups. `lead` is called on the rank `leader` of `local`.
fn join(
    local: &Communicator,
    leader: c_int,
    handler: Handler,
    lead: impl FnOnce() -> Result<Vec<u64>>,
) -> Result<Option<Comm>> {
    check_intra(local)?;
    let leader = local.local.check(leader)?;
    // A leader that fails must still tell the others.
    let met = if leader == local.rank { lead() } else { Ok(Vec::new()) };
    let mut len = [met.as_ref().map_or(0, Vec::len)];
    run(&local.group, Call::broadcast(leader as u32, &mut len))?;
    let mut news = met?;
    ensure!(len[0] > 1, ERR_OTHER, "the leader could not meet the remote one");
    news.resize(len[0], 0);
    run(&local.group, Call::broadcast(leader as u32, &mut news))?;
    let remote = Members::new(news[1..].iter().map(|&rank| Rank(rank as u32)).collect());
    ensure!(
        !remote.ranks.iter().any(|&rank| local.local.has(rank)),
        ERR_GROUP,
        "the two groups overlap"
    );
    from_world(news[0], local.local.clone(), Some(remote), handler)
}

pub fn intercomm_create(
    local: Comm,
    leader: c_int,
    bridge: abi::Comm,
    peer: c_int,
    tag: c_int,
    out: CommOut<'_>,
) -> Result {
    let lead = || meet(&local.local, &*lookup(bridge)?, peer, check_tag(tag)?.0);
    publish(join(&local, leader, local.handler(), lead)?, out)
}

#[expect(clippy::too_many_arguments)]
pub fn intercomm_create_from_groups(
    members: Rc<Members>,
    leader: c_int,
    remote: Rc<Members>,
    peer: c_int,
    tag: &CStr,
    _: Info,
    handler: abi::Errhandler,
    out: CommOut<'_>,
) -> Result {
    let (label, handler) = (label_of(tag)?, Handler::hold(handler)?);
    if remote.ranks.is_empty() {
        return publish(None, out);
    }
    let peer = remote.ranks[remote.check(peer)?].0 as c_int;
    let Some(local) = from_world(label, members, None, handler.clone())? else {
        return publish(None, out);
    };
    let lead = || meet(&local.local, &*lookup(abi::COMM_WORLD)?, peer, label);
    publish(join(&local, leader, handler, lead)?, out)
}

pub fn intercomm_merge(old: Comm, is_high: bool, out: CommOut<'_>) -> Result {
    let mut sides = [&old.local, remote(&old)?];
    let heights = poll_everyone(&old, u8::from(is_high))?;
    sides
        .sort_by_key(|side| old.place_in_group(side.ranks[0]).map(|place| (heights[place], place)));
    let members = Members::new([&sides[0].ranks[..], &sides[1].ranks].concat());
    publish(derive(&old, COLLECTIVE, members, None)?, out)
}

pub fn comm_disconnect(handle: CommOut<'_>) -> Result {
    let comm = mpi().comms.borrow().get_freeable(handle.get())?.clone();
    run(&comm.group, Call::barrier()).map_err(|failure| failure.on(Some(&comm)))?;
    comm_free(handle)
}
