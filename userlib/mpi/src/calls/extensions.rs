//! The group messages that MPI lacks.

use super::communicators::CommOut;
use super::constructors::{check_intra, establish, publish};
use super::groups::length;
use super::prelude::*;
use crate::collective::operator::element_of;
use crate::collective::run;
use crate::datatype::predefined::Kind;
use unisono::Rank;
use unisono::group::{Call, Concatenation, Element, Group, Metronome, Sign, Speeches};
use zerocopy::IntoBytes;

fn group(comm: &Communicator) -> Result<&Group<'static>> {
    check_intra(comm).map(|()| &comm.group)
}

fn ranks(ranks: impl Iterator<Item = Rank>) -> Vec<c_int> {
    ranks.map(|rank| rank.0 as c_int).collect()
}

/// Stores messages back to back, and the number of items in each.
fn deliver(messages: &[&[u8]], output: &Buffer, counts: Array<i64>) -> Result {
    let (size, whole) = (output.datatype.map.size(), messages.concat());
    let items = |message: &&[u8]| match message.len().is_multiple_of(size) {
        true => Ok((message.len() / size.max(1)) as i64),
        false => {
            fail!(ERR_TYPE, "a message of {} bytes is no whole number of items", message.len())
        }
    };
    counts.write(messages.len(), &messages.iter().map(items).collect::<Result<Vec<_>>>()?)?;
    output.unpack(&whole);
    let (len, room) = (whole.len(), output.bytes);
    ensure!(len <= room, ERR_TRUNCATE, "the messages hold {len} bytes, and the buffer only {room}");
    Ok(())
}

pub fn mpix_concat(input: Buffer, output: Buffer, counts: Array<i64>, comm: Comm) -> Result {
    let mut all = Concatenation::default();
    run(group(&comm)?, Call::concat(&input.pack()?, &mut all))?;
    deliver(&Vec::from_iter(all.parts()), &output, counts)
}

fn give_speakers(all: &[c_int], speakers: Array<c_int>, count: Out<'_, c_int>) -> Result {
    speakers.write(all.len(), all).and(give(count, all.len() as c_int))
}

pub fn mpix_scale(
    speaks: bool,
    speakers: Array<c_int>,
    count: Out<'_, c_int>,
    comm: Comm,
) -> Result {
    give_speakers(&ranks(group(&comm)?.scale(speaks)?.speakers()), speakers, count)
}

pub fn mpix_speak(
    speaks: bool,
    input: Buffer,
    output: Buffer,
    counts: Array<i64>,
    speakers: Array<c_int>,
    count: Out<'_, c_int>,
    comm: Comm,
) -> Result {
    let (message, mut heard) = (speaks.then(|| input.pack()).transpose()?, Speeches::default());
    group(&comm)?.speak(message.as_deref(), &mut heard)?;
    give_speakers(&ranks(heard.iter().map(|(speaker, _)| speaker)), speakers, count)?;
    deliver(&Vec::from_iter(heard.iter().map(|(_, message)| message)), &output, counts)
}

pub fn mpix_count(takes_part: bool, count: Out<'_, c_int>, comm: Comm) -> Result {
    give(count, group(&comm)?.count(takes_part)? as c_int)
}

pub fn mpix_vote(choice: c_int, choices: c_int, votes: Array<c_int>, comm: Comm) -> Result {
    let places = votes.places(length(choices)?)?;
    let votes = group(&comm)?.vote(choice.try_into().ok(), places.len())?;
    places.iter().zip(votes).try_for_each(|(place, votes)| give(place, votes as c_int))
}

pub fn mpix_elect(stands: bool, id: i64, winner: Out<'_, c_int>, comm: Comm) -> Result {
    // Flipping the sign bit keeps the order.
    let elected = group(&comm)?.elect(stands.then_some((id ^ i64::MIN) as u64))?;
    give(winner, elected.map_or(abi::UNDEFINED, |rank| rank.0 as c_int))
}

fn element(datatype: &Type) -> Result<Element> {
    let is_number = |kind| matches!(kind, Kind::Signed | Kind::Unsigned | Kind::Float(1));
    let Some(element) = datatype.map.unit.filter(|unit| is_number(unit.kind)).and_then(element_of)
    else {
        fail!(ERR_TYPE, "the elements must be integers of up to 64 bits, floats or doubles");
    };
    Ok(element)
}

fn numbers<T: unisono::group::Number>(buffer: &Buffer) -> Vec<T> {
    let mut numbers = vec![T::new_zeroed(); buffer.bytes / size_of::<T>()];
    buffer.pack_into(numbers.as_mut_bytes());
    numbers
}

/// Evaluates `$body` with `$number` as the Rust type of a datatype's elements.
macro_rules! with_number {
    ($number:ident of $datatype:expr => $body:expr) => {
        with_number!($number, element($datatype)?, $body; I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, F32 f32, F64 f64)
    };
    ($number:ident, $element:expr, $body:expr; $($name:ident $kind:ty),*) => {
        match $element {$(
            Element::$name => {
                type $number = $kind;
                $body
            }
        )*}
    };
}

pub fn mpix_histogram(
    values: Buffer,
    edges: Address,
    Count(count): Count,
    bins: Array<i64>,
    comm: Comm,
) -> Result {
    let (edges, group) = (Buffer::new(edges, count, values.datatype.clone())?, group(&comm)?);
    let counts = with_number!(T of &values.datatype => group.histogram::<T>(&numbers(&values), &numbers(&edges))?);
    bins.write(counts.len(), &Vec::from_iter(counts.into_iter().map(|count| count as i64)))
}

pub fn mpix_signed_sum(data: Buffer, sign: c_int, comm: Comm) -> Result {
    let sign = if sign < 0 { Sign::Minus } else { Sign::Plus };
    with_number!(T of &data.datatype => {
        let mut sums = numbers::<T>(&data);
        group(&comm)?.signed_sum(sign, &mut sums)?;
        data.unpack(sums.as_bytes());
    });
    Ok(())
}

fn extremes(data: &Buffer, holders: Array<c_int>, group: &Group<'_>, is_max: bool) -> Result {
    with_number!(T of &data.datatype => {
        let own = numbers::<T>(data);
        let best = if is_max { group.max_with_rank(&own) } else { group.min_with_rank(&own) }?;
        data.unpack(Vec::from_iter(best.iter().map(|it| it.0)).as_bytes());
        holders.write(best.len(), &ranks(best.iter().map(|it| it.1)))
    })
}

pub fn mpix_min_with_rank(data: Buffer, holders: Array<c_int>, comm: Comm) -> Result {
    extremes(&data, holders, group(&comm)?, false)
}

pub fn mpix_max_with_rank(data: Buffer, holders: Array<c_int>, comm: Comm) -> Result {
    extremes(&data, holders, group(&comm)?, true)
}

pub fn mpix_comm_shrink(old: Comm, out: CommOut<'_>) -> Result {
    let survivors = group(&old)?.shrink()?.group;
    let members = Members::new(survivors.members().into());
    publish(Some(establish(survivors, members, None, Some(old.handler()))?), out)
}

/// Lends the communicator's metronome, which the first call measures.
fn with_metronome<R>(
    comm: &Communicator,
    work: impl FnOnce(&mut Metronome<'static, 'static>) -> unisono::Result<R>,
) -> Result<R> {
    // SAFETY: the metronome is a field of the same communicator, which never moves.
    let group = unsafe { &*std::ptr::from_ref(group(comm)?) };
    let mut metronome =
        comm.metronome.take().map_or_else(|| Metronome::new(group).map(Box::new), Ok)?;
    let result = work(&mut metronome);
    comm.metronome.set(Some(metronome));
    Ok(result?)
}

pub fn mpix_metronome_start(comm: Comm) -> Result {
    with_metronome(&comm, Metronome::start)
}

pub fn mpix_metronome_release(comm: Comm) -> Result {
    with_metronome(&comm, Metronome::release)
}

pub fn mpix_metronome_skew(comm: Comm, seconds: Out<'_, f64>) -> Result {
    give(seconds, with_metronome(&comm, |metronome| metronome.skew())?.as_secs_f64())
}
