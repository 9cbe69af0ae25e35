//! Values to bytes and back, in buffers that each thread reuses.
//!
//! Serde runs the program's code, so only a short post is encoded inside the station.

use super::{Fault, MAX_BODY_BYTES};
use crate::Result;
use crate::protocol::copy;
use postcard::{Deserializer, de_flavors, ser_flavors};
use serde::de::{self, Visitor};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use unisono_uapi::Rank;
use unisono_uapi::mailbox::{Head, MAX_HEAD_BYTES};

/// A thread's buffer is freed once it has grown past this.
const MOST_KEPT_BYTES: usize = 4 << 20;
/// The most stack that decoding may use, which bounds how deep a sender can nest a recursive type.
const MOST_STACK_BYTES: usize = 512 << 10;

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A buffer that goes back to its thread.
#[derive(Debug)]
pub struct Draft(Vec<u8>);

impl Draft {
    /// A payload of `head` and `value`.
    #[inline(always)]
    pub fn of<T: Serialize + ?Sized>(head: Head, value: &T) -> Result<Self> {
        let mut draft = Self(SPARE.try_with(Cell::take).unwrap_or_default());
        let mut room = [0; MAX_HEAD_BYTES];
        head.put(&mut room);
        draft.clear();
        draft.extend_from_slice(&room[..head.bytes()]);
        let writer = Writer { bytes: &mut draft, most: head.bytes() + MAX_BODY_BYTES };
        encode(value, writer).map_err(cannot_encode)?;
        Ok(draft)
    }
}

/// Postcard's own call is not inlined, which would keep `output` in memory.
#[inline(always)]
fn encode<T: Serialize + ?Sized, F: ser_flavors::Flavor>(
    value: &T,
    output: F,
) -> postcard::Result<F::Output> {
    let mut serializer = postcard::Serializer { output };
    value.serialize(&mut serializer)?;
    serializer.output.finalize()
}

/// The longest value that is worth a second pass, to encode it straight into a frame.
const MOST_IN_PLACE_BYTES: usize = 32 << 10;

/// Counts bytes, and gives up on a long value.
struct Ruler(usize);

impl ser_flavors::Flavor for Ruler {
    type Output = usize;

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0 += bytes.len();
        if self.0 <= MOST_IN_PLACE_BYTES {
            Ok(())
        } else {
            Err(postcard::Error::SerializeBufferFull)
        }
    }

    #[inline(always)]
    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.0)
    }
}

/// Fills a frame. It only stores, as a load of what it stored would wait for the last frame to
/// reach another core.
struct Filler<'a>(&'a mut [u8]);

impl ser_flavors::Flavor for Filler<'_> {
    /// Whether the frame is full.
    type Output = bool;

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        *self.0.split_off_first_mut().ok_or(postcard::Error::SerializeBufferFull)? = byte;
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        let room =
            self.0.split_off_mut(..bytes.len()).ok_or(postcard::Error::SerializeBufferFull)?;
        match (room, bytes) {
            ([to], [from]) => *to = *from,
            // A varint, which has just been written byte by byte.
            (room, _) if bytes.len() < 8 => {
                // SAFETY: it is a reference.
                let load = |byte| unsafe { std::ptr::read_volatile(byte) };
                room.iter_mut().zip(bytes).for_each(|(to, from)| *to = load(from));
            }
            (room, _) => copy(room, bytes),
        }
        Ok(())
    }

    #[inline(always)]
    fn finalize(self) -> postcard::Result<bool> {
        Ok(self.0.is_empty())
    }
}

/// The length of a post of `value`, if that is short.
#[inline(always)]
pub fn short_post_bytes<T: Serialize + ?Sized>(value: &T) -> Option<usize> {
    encode(value, Ruler(Head::Post.bytes())).ok()
}

/// Writes a post of the [length](short_post_bytes) of `room`. If `value` has changed its mind since,
/// it returns false, and leaves a payload that its receiver passes over.
#[inline(always)]
pub fn fill_post<T: Serialize + ?Sized>(room: &mut [u8], value: &T) -> bool {
    let is_filled = encode(value, Filler(Head::Post.put(room))) == Ok(true);
    if !is_filled {
        Head::Declined.put(room);
    }
    is_filled
}

#[cold]
fn cannot_encode(error: postcard::Error) -> Fault {
    match error {
        postcard::Error::SerializeBufferFull => Fault::TooLong,
        postcard::Error::SerializeSeqLengthUnknown => Fault::Encode(
            "it has a sequence or map of unknown length, as `#[serde(flatten)]` makes".into(),
        ),
        _ => Fault::Encode("its `Serialize` failed".into()),
    }
}

impl Drop for Draft {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.capacity() <= MOST_KEPT_BYTES {
            let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
        }
    }
}

impl Deref for Draft {
    type Target = Vec<u8>;

    #[inline(always)]
    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Draft {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

/// Appends, and stops at the limit before memory is spent on more.
struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    most: usize,
}

impl ser_flavors::Flavor for Writer<'_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        if bytes.len() > self.most - self.bytes.len() {
            return Err(postcard::Error::SerializeBufferFull);
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    #[inline(always)]
    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

/// Reads a slice, and stops a recursion that has gone too deep. Every level of one reads a byte.
pub struct Reader<'de> {
    rest: &'de [u8],
    stack_start: usize,
}

/// Stands for too deep a recursion, as reading a slice never gives it otherwise.
const TOO_DEEP: postcard::Error = postcard::Error::DeserializeBadEncoding;

#[inline(always)]
fn stack_position() -> usize {
    let marker = std::mem::MaybeUninit::<u8>::uninit();
    marker.as_ptr().addr()
}

impl<'de> de_flavors::Flavor<'de> for Reader<'de> {
    type Remainder = usize;
    type Source = &'de [u8];

    #[inline(always)]
    fn pop(&mut self) -> postcard::Result<u8> {
        self.try_take_n(1).map(|byte| byte[0])
    }

    #[inline(always)]
    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }

    #[inline(always)]
    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'de [u8]> {
        if self.stack_start.abs_diff(stack_position()) > MOST_STACK_BYTES {
            return Err(TOO_DEEP);
        }
        self.rest.split_off(..count).ok_or(postcard::Error::DeserializeUnexpectedEnd)
    }

    #[inline(always)]
    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.rest.len())
    }
}

#[inline(always)]
fn decode_with<'de, T, R>(
    rank: Rank,
    body: &'de [u8],
    read: impl FnOnce(&mut Deserializer<'de, Reader<'de>>) -> postcard::Result<R>,
) -> Result<R> {
    let mut reader =
        Deserializer::from_flavor(Reader { rest: body, stack_start: stack_position() });
    let (value, left) = (read(&mut reader), reader.finalize().unwrap_or(0));
    match value {
        Ok(value) if left == 0 => Ok(value),
        other => Err(cannot_decode(rank, std::any::type_name::<T>(), other.err(), left).into()),
    }
}

#[cold]
fn cannot_decode(
    rank: Rank,
    wanted: &'static str,
    error: Option<postcard::Error>,
    left: usize,
) -> Fault {
    let why = match error {
        None => format!("{left} bytes are left over"),
        Some(TOO_DEEP) => "it is nested too deeply".into(),
        Some(postcard::Error::DeserializeUnexpectedEnd) => "it is too short".into(),
        Some(postcard::Error::SerdeDeCustom) => "the type has no such value".into(),
        Some(postcard::Error::WontImplement) => {
            "the type needs a format that describes itself, as untagged enums do".into()
        }
        Some(error) => error.to_string(),
    };
    Fault::Decode { rank, wanted, why }
}

/// The value that is all of `body`, which `rank` sent.
#[inline(always)]
pub fn decode<'de, T: Deserialize<'de>>(rank: Rank, body: &'de [u8]) -> Result<T> {
    decode_with::<T, _>(rank, body, |reader| T::deserialize(reader))
}

/// The same, reusing the memory of `place` where its type can.
#[inline(always)]
pub fn decode_into<'de, T: Deserialize<'de>>(
    rank: Rank,
    body: &'de [u8],
    place: &mut T,
) -> Result<()> {
    decode_with::<T, _>(rank, body, |reader| T::deserialize_in_place(reader, place))
}

/// Bytes that are copied in one piece, where serde would take a `Vec<u8>` one by one. On the wire
/// the two are the same, and either can be read in place as `&[u8]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bytes<B = Vec<u8>>(pub B);

impl<B: AsRef<[u8]>> Serialize for Bytes<B> {
    #[inline]
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_ref())
    }
}

struct Refill<'a>(&'a mut Vec<u8>);

impl Visitor<'_> for Refill<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("bytes")
    }

    #[inline]
    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<(), E> {
        bytes.clone_into(self.0);
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes = Self::default();
        Self::deserialize_in_place(deserializer, &mut bytes).map(|()| bytes)
    }

    #[inline]
    fn deserialize_in_place<D: de::Deserializer<'de>>(
        deserializer: D,
        place: &mut Self,
    ) -> Result<(), D::Error> {
        deserializer.deserialize_bytes(Refill(&mut place.0))
    }
}
