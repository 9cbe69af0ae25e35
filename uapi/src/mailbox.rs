//! Messages between mailboxes, which all travel in [`Context::MAILBOXES`](crate::Context::MAILBOXES).
//!
//! | Tag | Payload |
//! |---|---|
//! | A mailbox's number | [`Head::Post`] or [`Head::Request`], and the body |
//! | A request's ticket | [`Head::Reply`] and the body, or [`Head::Declined`] |
//! | [`bounce_for`] a mailbox | None: that mailbox has gone |
//!
//! A head is a byte for its kind, and for a request the ticket in eight little-endian bytes.
//! A typed body is in postcard's format, which has no byte order of its own.

use crate::Tag;

/// The longest body.
pub const MAX_BODY_BYTES: usize = 1 << 30;
/// The longest head.
pub const MAX_HEAD_BYTES: usize = 9;

const TICKET_BIT: u64 = 1 << 62;
const BOUNCE_BIT: u64 = 1 << 63;

/// What a tag stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A mailbox.
    Mailbox,
    /// The reply to one request.
    Ticket,
    /// Word that the mailbox with this tag has gone.
    Bounce(Tag),
}

impl Purpose {
    /// What `tag` stands for.
    #[inline]
    pub fn of(Tag(tag): Tag) -> Self {
        match (tag & BOUNCE_BIT, tag & TICKET_BIT) {
            (0, 0) => Self::Mailbox,
            (0, _) => Self::Ticket,
            _ => Self::Bounce(Tag(tag & !BOUNCE_BIT)),
        }
    }
}

/// A mailbox's tag, from the low 62 bits of `number`.
#[inline]
pub fn mailbox_tag(number: u64) -> Tag {
    Tag(number & !(TICKET_BIT | BOUNCE_BIT))
}

/// A request's ticket, from the low 62 bits of `number`.
#[inline]
pub fn ticket_tag(number: u64) -> Tag {
    Tag(number & !BOUNCE_BIT | TICKET_BIT)
}

/// The tag that says that `mailbox` has gone.
pub fn bounce_for(mailbox: Tag) -> Tag {
    Tag(mailbox.0 | BOUNCE_BIT)
}

/// What opens a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// A post or a broadcast.
    Post,
    /// A post whose sender waits for a reply under this ticket.
    Request(Tag),
    /// The answer to a request.
    Reply,
    /// The request was dropped unanswered.
    Declined,
}

impl Head {
    /// The head's first byte.
    #[inline(always)]
    pub fn kind(self) -> u8 {
        match self {
            Self::Post => 1,
            Self::Request(_) => 2,
            Self::Reply => 3,
            Self::Declined => 4,
        }
    }

    /// The head's length in bytes.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Request(_)) { MAX_HEAD_BYTES } else { 1 }
    }

    /// Writes the head at the start of `room`, and returns the rest.
    ///
    /// # Panics
    /// If `room` is too short.
    #[inline(always)]
    pub fn put(self, room: &mut [u8]) -> &mut [u8] {
        room[0] = self.kind();
        if let Self::Request(ticket) = self {
            room[1..MAX_HEAD_BYTES].copy_from_slice(&ticket.0.to_le_bytes());
        }
        &mut room[self.bytes()..]
    }

    /// A payload's head and body, unless it is malformed.
    #[inline(always)]
    pub fn split(payload: &[u8]) -> Option<(Self, &[u8])> {
        let (kind, rest) = payload.split_first()?;
        match kind {
            1 => Some((Self::Post, rest)),
            2 => {
                let (ticket, body) = rest.split_first_chunk()?;
                let ticket = Tag(u64::from_le_bytes(*ticket));
                (Purpose::of(ticket) == Purpose::Ticket).then_some((Self::Request(ticket), body))
            }
            3 => Some((Self::Reply, rest)),
            4 => Some((Self::Declined, rest)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_has_the_same_bytes_on_any_host() {
        let (request, mut room) = (Head::Request(ticket_tag(0x0102)), [0; 10]);
        request.put(&mut room)[0] = 7;
        assert_eq!(room, [2, 2, 1, 0, 0, 0, 0, 0, 0x40, 7]);
        assert_eq!(Head::split(&room), Some((request, &[7][..])));
    }

    #[test]
    fn a_malformed_head_is_refused() {
        // The last would have its reply land in a mailbox.
        for payload in [&[][..], &[0], &[5, 1], &[2, 1, 2], &[2, 1, 0, 0, 0, 0, 0, 0, 0]] {
            assert_eq!(Head::split(payload), None);
        }
    }

    #[test]
    fn the_three_kinds_of_tag_are_apart() {
        for number in [0, 5, u64::MAX] {
            let mailbox = mailbox_tag(number);
            assert_eq!(Purpose::of(mailbox), Purpose::Mailbox);
            assert_eq!(Purpose::of(ticket_tag(number)), Purpose::Ticket);
            assert_eq!(Purpose::of(bounce_for(mailbox)), Purpose::Bounce(mailbox));
        }
    }
}
