//! Receiving in one step, which is what makes a receive safe to cancel.

use crate::matching::{Pattern, Slot};
use crate::protocol::{Caught, Core, Engine, Payload, Region, Ripeness};
use crate::station::Attempt;
use crate::{Buffer, Error, Plain, Result, Status};
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;

/// A message that has been received.
pub enum Taken<R> {
    /// What the reader made of it.
    Read(R),
    /// It is in this library buffer.
    InBuffer(Status, Buffer),
}

/// Takes the oldest message that `pattern` accepts, if it is whole, and else has it fetched. A later
/// message from another sender may pass one that stands still. One that `room` does not hold is an
/// error, and stays queued. `room` is only asked for its size.
#[inline(always)]
pub fn take<R>(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    room: Region,
    mut read: impl FnMut(Status, &[u8]) -> R,
) -> Attempt<Result<Taken<R>>> {
    let room = Region { start: std::ptr::null_mut(), ..room };
    // SAFETY: the region is not real.
    match unsafe { engine.catch(pattern, room, &mut read) } {
        Caught::Read(result) => Attempt::Done(Ok(Taken::Read(result))),
        Caught::Nothing(has_moved) => Attempt::Pending(has_moved),
        Caught::Queued(slot) => take_queued(engine, pattern, slot, room, read),
        Caught::Begun(_) => unreachable!("no receive begins without a region"),
    }
}

#[inline(never)]
fn take_queued<R>(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    oldest: Slot,
    room: Region,
    mut read: impl FnMut(Status, &[u8]) -> R,
) -> Attempt<Result<Taken<R>>> {
    then_take(engine, pattern, oldest, room, |core, slot| {
        let status = core.status_at(slot);
        Ok(match core.take_whole(slot) {
            Payload::Block(block) => Taken::InBuffer(status, Buffer::new(block, status.bytes)),
            Payload::Staged(bytes) => {
                let result = read(status, &bytes[..status.bytes]);
                core.recycle(bytes);
                Taken::Read(result)
            }
        })
    })
}

/// Has `receive` take a message, once one is whole.
fn then_take<R>(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    oldest: Slot,
    room: Region,
    receive: impl FnOnce(&mut Core, Slot) -> Result<R>,
) -> Attempt<Result<R>> {
    match find_whole(engine, pattern, oldest, room) {
        Ok(Attempt::Done(slot)) => {
            let result = receive(&mut engine.core, slot);
            engine.pump(Flush::All);
            Attempt::Done(result)
        }
        Ok(Attempt::Pending(has_moved)) => Attempt::Pending(has_moved),
        Err(Error::Withdrawn(_)) => Attempt::Pending(true),
        Err(error) => Attempt::Done(Err(error)),
    }
}

fn is_whole(core: &mut Core, slot: Slot, room: Region) -> Result<bool> {
    room.check(core.status_at(slot))?;
    match core.ripen(slot)? {
        Ripeness::Whole => Ok(true),
        Ripeness::Coming => Ok(false),
        Ripeness::Lost(error) => Err(error),
    }
}

fn find_whole(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    oldest: Slot,
    room: Region,
) -> Result<Attempt<Slot>> {
    if is_whole(&mut engine.core, oldest, room)? {
        return Ok(Attempt::Done(oldest));
    }
    let has_moved = engine.progress(Flush::All);
    // A sender that is stopped in the middle of a message must not hold up the others.
    let (core, mut passed) = (&mut engine.core, Vec::new());
    let mut next = core.find(pattern).filter(|_| pattern.source().is_none());
    while let Some(slot) = next {
        if is_whole(core, slot, room)? {
            return Ok(Attempt::Done(slot));
        }
        passed.push(core.status_at(slot).source);
        next = core.find_past(slot, pattern, &passed);
    }
    Ok(Attempt::Pending(engine.pump(Flush::All) || has_moved))
}

/// Like [`take`], into a library buffer.
pub fn take_buffer<T: Plain>(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
) -> Attempt<Result<(Status, Buffer<T>)>> {
    let Some(oldest) = engine.core.find(pattern) else {
        return Attempt::Pending(engine.progress(Flush::All));
    };
    then_take(engine, pattern, oldest, Region::unbounded::<T>(), |core, slot| {
        let status = core.status_at(slot);
        let block = core.take_in_block(slot)?;
        Ok((status, Buffer::new(block, status.count::<T>())))
    })
}
