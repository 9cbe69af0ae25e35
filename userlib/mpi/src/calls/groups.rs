//! Groups of processes.

use super::prelude::*;
use unisono::Rank;

type Group = Rc<Members>;
type GroupOut<'a> = Out<'a, abi::Group>;

fn publish(ranks: impl Iterator<Item = Rank>, out: GroupOut<'_>) -> Result {
    give(out, Members::new(ranks.collect()).publish()?)
}

pub fn or_undefined(place: Option<usize>) -> c_int {
    place.map_or(abi::UNDEFINED, |place| place as c_int)
}

pub fn group_size(group: Group, size: Out<'_, c_int>) -> Result {
    give(size, group.len() as c_int)
}

pub fn group_rank(group: Group, rank: Out<'_, c_int>) -> Result {
    give(rank, or_undefined(group.own_place()))
}

pub fn length(len: c_int) -> Result<usize> {
    ensure!(len >= 0, ERR_ARG, "the length {len} is negative");
    Ok(len as usize)
}

pub fn group_translate_ranks(
    from: Group,
    len: c_int,
    ranks: Array<c_int>,
    to: Group,
    out: Array<c_int>,
) -> Result {
    let len = length(len)?;
    ranks.places(len)?.iter().zip(out.places(len)?).try_for_each(|(rank, out)| match rank.get() {
        abi::PROC_NULL => give(out, abi::PROC_NULL),
        rank => give(out, or_undefined(to.place_of(from.ranks[from.check(rank)?]))),
    })
}

pub fn group_compare(first: Group, second: Group, result: Out<'_, c_int>) -> Result {
    give(result, first.compare(&second))
}

/// The members of `group` that are in `other`, or those that are not.
fn sift<'a>(
    group: &'a Members,
    other: &'a Members,
    is_in: bool,
) -> impl Iterator<Item = Rank> + 'a {
    group.ranks.iter().copied().filter(move |&rank| other.has(rank) == is_in)
}

pub fn group_union(first: Group, second: Group, out: GroupOut<'_>) -> Result {
    publish(first.ranks.iter().copied().chain(sift(&second, &first, false)), out)
}

pub fn group_intersection(first: Group, second: Group, out: GroupOut<'_>) -> Result {
    publish(sift(&first, &second, true), out)
}

pub fn group_difference(first: Group, second: Group, out: GroupOut<'_>) -> Result {
    publish(sift(&first, &second, false), out)
}

/// The members at `places`, which must differ.
fn pick(group: &Members, places: impl IntoIterator<Item = c_int>) -> Result<Group> {
    let mut is_taken = vec![false; group.len()];
    let take = |place| {
        let at = group.check(place)?;
        ensure!(!std::mem::replace(&mut is_taken[at], true), ERR_RANK, "rank {at} is named twice");
        Ok(group.ranks[at])
    };
    places.into_iter().map(take).collect::<Result<_>>().map(Members::new)
}

fn pick_ranges(group: &Members, len: c_int, ranges: Array<c_int>) -> Result<Group> {
    let numbers = ranges.read(3 * length(len)?)?;
    let ranges = numbers.as_chunks::<3>().0;
    for &[first, last, stride] in ranges {
        let is_toward = i64::from(stride) * (i64::from(last) - i64::from(first)) >= 0;
        ensure!(
            stride != 0 && is_toward,
            ERR_ARG,
            "{first} does not reach {last} in steps of {stride}"
        );
    }
    let places = ranges.iter().flat_map(|&[first, last, stride]| {
        let steps = std::iter::successors(Some(first), move |place| place.checked_add(stride));
        steps.take_while(move |&place| if stride > 0 { place <= last } else { place >= last })
    });
    pick(group, places)
}

pub fn group_incl(group: Group, len: c_int, ranks: Array<c_int>, out: GroupOut<'_>) -> Result {
    give(out, pick(&group, ranks.read(length(len)?)?)?.publish()?)
}

pub fn group_excl(group: Group, len: c_int, ranks: Array<c_int>, out: GroupOut<'_>) -> Result {
    group_difference(group.clone(), pick(&group, ranks.read(length(len)?)?)?, out)
}

pub fn group_range_incl(
    group: Group,
    len: c_int,
    ranges: Array<c_int>,
    out: GroupOut<'_>,
) -> Result {
    give(out, pick_ranges(&group, len, ranges)?.publish()?)
}

pub fn group_range_excl(
    group: Group,
    len: c_int,
    ranges: Array<c_int>,
    out: GroupOut<'_>,
) -> Result {
    group_difference(group.clone(), pick_ranges(&group, len, ranges)?, out)
}

pub fn group_free(handle: GroupOut<'_>) -> Result {
    // Constructors give out the empty group, so programs may free it.
    if handle.get() != abi::GROUP_EMPTY {
        mpi().groups.borrow_mut().remove(handle.get())?;
    }
    give(handle, abi::GROUP_NULL)
}
