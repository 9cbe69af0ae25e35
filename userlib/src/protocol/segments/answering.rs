//! An owner's replies, from their queue to frames.

use super::may_carry;
use crate::protocol::op::copy;
use crate::protocol::outbound::put_header;
use crate::protocol::{Core, Engine};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use unisono_drivers::shm::Segment;
use unisono_drivers::{Lent, Transport};
use unisono_uapi::Rank;
use unisono_uapi::frame::{Kind, Lead};
use unisono_uapi::segment::{Answer, Status, Verb, cost_of};
use zerocopy::IntoBytes;

const HEAD: usize = size_of::<Answer>();

#[derive(Debug)]
pub enum Reply {
    /// How the request with this number has fared.
    Status(u64, Status),
    /// A get's bytes, which are read as they leave.
    Read {
        number: u64,
        segment: u64,
        offset: u64,
        len: usize,
        sent: usize,
    },
    Bytes {
        number: u64,
        bytes: Vec<u8>,
        sent: usize,
    },
    /// The end of the wait with this code.
    Verdict(u32, Status, Rank),
    Keys(u64),
    Revoked(u64),
    /// A segment's memory, for a peer that can map it: its id, file and size, or library buffers.
    File(u64, Arc<OwnedFd>, usize),
    Buffers(Arc<Segment>),
}

impl Reply {
    fn cost(&self) -> usize {
        cost_of(if let Self::Bytes { bytes, .. } = self { bytes.len() } else { 0 })
    }
}

impl Core {
    #[inline]
    pub(super) fn reply(&mut self, rank: Rank, reply: Reply) {
        if self.peers[rank.index()].gone.is_some() {
            return;
        }
        self.busy_peer(rank);
        let channel = self.segments.channel(rank);
        match (channel.replies.back_mut(), &reply) {
            // An answer also stands for those before it.
            (Some(last @ Reply::Status(_, Status::Done)), Reply::Status(..)) => *last = reply,
            _ => {
                channel.owed += reply.cost();
                channel.replies.push_back(reply);
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Sends the next part of the oldest reply. Returns whether there was room.
    #[inline]
    pub(super) fn emit_answer(&mut self, rank: Rank, bulk_left: &mut usize) -> bool {
        let Self { transport, core: Core { segments, peers, heap, .. }, .. } = self;
        let Some(channel) = segments.channels.get_mut(&rank) else { return false };
        let Some(reply) = channel.replies.front_mut() else { return false };
        let next_out = &mut peers[rank.index()].next_out;
        let mut send =
            |transport: &mut T, verb: Verb, status: Status, number: u64, bytes: &[u8]| {
                let lead = Lead::new(Kind::Segment, *next_out);
                let fill = move |frame: &mut [u8]| {
                    let (verb, status, number) = (verb as u8, status as u8, number.into());
                    copy(
                        put_header(frame, Answer { lead, verb, status, reserved: [0; 2], number }),
                        bytes,
                    )
                };
                let is_sent = may_carry(bytes.len(), bulk_left)
                    && transport.send(rank, HEAD + bytes.len(), fill).is_ok();
                *next_out = next_out.wrapping_add(is_sent.into());
                is_sent
            };
        let mut send_part = |transport: &mut T, number: u64, whole: &[u8], sent: &mut usize| {
            let room = transport.best_frame(rank, whole.len()) - HEAD;
            let part = &whole[*sent..whole.len().min(*sent + room)];
            send(transport, Verb::Answer, Status::Done, number, part).then(|| {
                *sent += part.len();
                *sent == whole.len()
            })
        };
        let is_whole = match reply {
            Reply::Read { number, segment, offset, len, sent } => {
                // It may have been dropped or detached since the request came.
                match segments.exports.get(segment).map(|export| export.store.at(*offset, *len)) {
                    Some(Some(_)) if *len == 0 => send_part(transport, *number, &[], sent),
                    Some(Some(start)) => {
                        // SAFETY: the range was just checked, and is only copied.
                        let whole = unsafe { std::slice::from_raw_parts(start, *len) };
                        send_part(transport, *number, whole, sent)
                    }
                    found => {
                        let status = found.map_or(Status::Closed, |_| Status::OutOfRange);
                        send(transport, Verb::Answer, status, *number, &[]).then_some(true)
                    }
                }
            }
            Reply::Bytes { number, bytes, sent } => send_part(transport, *number, bytes, sent),
            Reply::Status(number, status) => {
                send(transport, Verb::Answer, *status, *number, &[]).then_some(true)
            }
            Reply::Verdict(code, status, named) => {
                send(transport, Verb::Verdict, *status, (*code).into(), &named.0.to_le_bytes())
                    .then_some(true)
            }
            Reply::Keys(id) if let Some(export) = segments.exports.get(id) => {
                segments.keyed.entry(*id).or_default().insert(rank);
                let extent = export.store.extent().filter(|extent| extent.len > 0);
                let location = extent.and_then(|it| {
                    let segment = heap.locate(it.start.addr(), it.len).map(|(segment, _)| segment);
                    // SAFETY: lent memory is closed when it is withdrawn, and a file's pages are
                    // nobody else's.
                    unsafe {
                        transport.open_up(rank, *id, Lent { start: it.start, len: it.len, segment })
                    }
                });
                location
                    .is_none_or(|it| send(transport, Verb::Keys, Status::Done, *id, it.as_bytes()))
                    .then_some(true)
            }
            Reply::Keys(id) | Reply::Revoked(id) => {
                send(transport, Verb::Revoked, Status::Done, *id, &[]).then_some(true)
            }
            Reply::File(..) | Reply::Buffers(_) if !transport.shares_memory(rank) => Some(true),
            Reply::File(id, file, len) => {
                transport.pass(rank, *id, file.as_fd(), *len).ok().map(|()| true)
            }
            Reply::Buffers(buffers) => transport.share(rank, buffers).ok().map(|()| true),
        };
        if matches!(reply, Reply::File(..) | Reply::Buffers(_)) && transport.shares_memory(rank) {
            segments.mappers.insert(rank);
        }
        if is_whole == Some(true) {
            channel.owed -= reply.cost();
            channel.replies.pop_front();
        }
        is_whole.is_some()
    }
}
