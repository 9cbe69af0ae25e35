//! Receiving in one step, which is what makes a receive safe to cancel.

use crate::matching::{Pattern, Slot};
use crate::protocol::{Caught, Core, Engine, Payload, Region, Ripeness};
use crate::station::Attempt;
use crate::{Buffer, Error, Result, Status};
use unisono_drivers::Flush;
use unisono_drivers::lanes::Lanes;
use unisono_drivers::shm::Block;
use unisono_uapi::frame::EAGER_LIMIT;
use unisono_uapi::{Rank, Tag};

/// Past the first two, long messages are fetched side by side only up to this total.
const MOST_FETCHED_BYTES: usize = 64 << 20;

/// What a receive has come to. Attempts write it in place: a result that is passed up through each
/// layer of a future is copied in each, which costs a short message more than all else.
#[derive(Debug)]
pub struct Receipt {
    pub status: Status,
    /// Holds the message, unless it was read.
    pub buffer: Option<Buffer>,
    pub error: Option<Error>,
}

impl Receipt {
    pub const BLANK: Self = Self {
        status: Status { source: Rank(0), tag: Tag(0), bytes: 0 },
        buffer: None,
        error: None,
    };

    #[cold]
    pub fn fail(&mut self, error: Error) -> Attempt<()> {
        self.error = Some(error);
        Attempt::Done(())
    }

    #[inline(always)]
    pub fn check(&mut self) -> Result<()> {
        if self.error.is_none() { Ok(()) } else { self.error.take().map_or(Ok(()), Err) }
    }
}

/// Takes the oldest message that `pattern` accepts, if it is whole, and else has it fetched. A later
/// message from another sender may pass one that stands still. One that `room` does not hold is an
/// error, and stays queued. `room` is only asked for its size.
#[inline(always)]
pub fn take(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    room: Region,
    receipt: &mut Receipt,
    mut read: impl FnMut(&[u8]),
) -> Attempt<()> {
    let room = Region { start: std::ptr::null_mut(), ..room };
    let read_short = &mut {
        #[inline(always)]
        |status, bytes: &[u8]| {
            receipt.status = status;
            read(bytes)
        }
    };
    // SAFETY: the region is not real.
    match unsafe { engine.catch(pattern, room, read_short) } {
        Caught::Read(()) => Attempt::Done(()),
        Caught::Nothing(has_moved) => Attempt::Pending(has_moved),
        Caught::Queued(slot) => then_take(engine, pattern, slot, room, receipt, |core, slot| {
            Ok(match (core.status_at(slot).bytes, core.take_whole(slot)) {
                (_, Payload::Block(block)) => Some(block),
                (len, Payload::Staged(bytes)) => {
                    read(&bytes[..len]);
                    core.recycle(bytes);
                    None
                }
            })
        }),
        Caught::Begun(_) => unreachable!("no receive begins without a region"),
    }
}

/// Like [`take`], and always leaves the message in a library buffer.
pub fn take_buffer(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    room: Region,
    receipt: &mut Receipt,
) -> Attempt<()> {
    let Some(oldest) = engine.core.find(pattern) else {
        return Attempt::Pending(engine.progress(Flush::All));
    };
    then_take(engine, pattern, oldest, room, receipt, |core, slot| {
        core.take_in_block(slot).map(Some)
    })
}

/// Has `receive` take a message, once one is whole.
#[inline(never)]
fn then_take(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    oldest: Slot,
    room: Region,
    receipt: &mut Receipt,
    receive: impl FnOnce(&mut Core, Slot) -> Result<Option<Block>>,
) -> Attempt<()> {
    let slot = match find_whole(engine, pattern, oldest, room) {
        Ok(Attempt::Done(slot)) => slot,
        Ok(Attempt::Pending(has_moved)) => return Attempt::Pending(has_moved),
        Err(Error::Withdrawn(_)) => return passed_over(engine),
        Err(error) => return receipt.fail(error),
    };
    receipt.status = engine.core.status_at(slot);
    match receive(&mut engine.core, slot) {
        Ok(block) => receipt.buffer = block.map(|block| Buffer::new(block, receipt.status.bytes)),
        Err(error) => return receipt.fail(error),
    }
    engine.pump(Flush::All);
    Attempt::Done(())
}

/// Ends an attempt that has dropped a dead message. The next may be queued already, and so would
/// wake nobody.
#[cold]
pub fn passed_over(engine: &mut Engine<Lanes>) -> Attempt<()> {
    engine.core.interests.upheavals += 1;
    Attempt::Pending(true)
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
    match is_whole(&mut engine.core, oldest, room) {
        Ok(true) => return Ok(Attempt::Done(oldest)),
        Ok(false) => {}
        Err(Error::Io(_)) if pattern.source().is_none() => {}
        Err(error) => return Err(error),
    }
    let has_moved = engine.progress(Flush::All);
    // A sender that is stopped in the middle of a message must not hold up the others, and nor
    // must one whose message there is no memory for.
    let (core, mut passed, mut lack) = (&mut engine.core, Vec::new(), None);
    let (mut fetches, mut fetched_bytes) = (0, 0usize);
    let mut next = core.find(pattern).filter(|_| pattern.source().is_none());
    while let Some(slot) = next {
        let Status { source, bytes, .. } = core.status_at(slot);
        let total = fetched_bytes.saturating_add(bytes);
        if fetches < 2 || bytes <= EAGER_LIMIT || total <= MOST_FETCHED_BYTES {
            match is_whole(core, slot, room) {
                Ok(true) => return Ok(Attempt::Done(slot)),
                Ok(false) => (fetches, fetched_bytes) = (fetches + 1, total),
                Err(error @ Error::Io(_)) => lack = Some(error),
                Err(error) => return Err(error),
            }
        }
        passed.push(source);
        next = core.find_past(slot, pattern, &passed);
    }
    match lack.filter(|_| fetches == 0) {
        Some(error) => Err(error),
        None => Ok(Attempt::Pending(engine.pump(Flush::All) || has_moved)),
    }
}
