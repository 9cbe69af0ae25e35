//! Where a received message lies until the next one.

use super::MAX_BODY_BYTES;
use crate::future::whole::{self, Receipt};
use crate::matching::Pattern;
use crate::protocol::{Engine, Region, copy};
use crate::station::Attempt;
use unisono_drivers::lanes::Lanes;
use unisono_uapi::mailbox::{Head, MAX_HEAD_BYTES};

const ANY_PAYLOAD: Region =
    Region { start: std::ptr::null_mut(), len: MAX_HEAD_BYTES + MAX_BODY_BYTES, unit: 1 };

/// Looks once for a message. A short one goes to the start of `room`, which only grows.
#[inline(always)]
pub fn fill(
    engine: &mut Engine<Lanes>,
    pattern: Pattern,
    receipt: &mut Receipt,
    room: &mut Vec<u8>,
) -> Attempt<()> {
    whole::take(
        engine,
        pattern,
        ANY_PAYLOAD,
        receipt,
        #[inline(always)]
        |bytes| {
            if room.len() < bytes.len() {
                grow(room, bytes.len());
            }
            copy(&mut room[..bytes.len()], bytes);
        },
    )
}

#[cold]
fn grow(room: &mut Vec<u8>, len: usize) {
    room.resize(len, 0);
}

/// The message's head and body, unless it is malformed.
#[inline(always)]
pub fn open<'a>(receipt: &'a Receipt, room: &'a [u8]) -> Option<(Head, &'a [u8])> {
    Head::split(&receipt.buffer.as_deref().unwrap_or(room)[..receipt.status.bytes])
}
