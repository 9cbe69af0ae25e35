//! An owner's side: its segments, and what each request does to them. Nothing in a request is
//! trusted, and every range is checked here again.

use super::answering::Reply;
use super::queues::Queue;
use super::update::Rule;
use crate::protocol::inbound::{Verdict, require, split};
use crate::protocol::op::copy;
use crate::protocol::{Core, Engine};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use unisono_drivers::Transport;
use unisono_drivers::memory::Mapping;
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::segment::*;
use zerocopy::IntoBytes;

/// Some bytes of this process.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub start: *mut u8,
    pub len: usize,
}

impl Extent {
    /// The first of `len` bytes at `offset`, if all are inside.
    #[inline(always)]
    pub fn at(self, offset: u64, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len as u64)? <= self.len as u64)
            .then(|| self.start.wrapping_add(offset as usize))
    }
}

/// A segment's memory.
#[derive(Debug)]
pub enum Store {
    /// The library's, after a header. The file is kept while anybody may yet ask for it.
    File(Arc<Mapping>, Option<Arc<OwnedFd>>, usize),
    /// The program's.
    Lent(Extent),
    /// Whatever the program has attached, as lengths by address. An offset is an address.
    Attached(BTreeMap<usize, usize>),
}

impl Store {
    /// All of it, if it is one run.
    #[inline]
    pub fn extent(&self) -> Option<Extent> {
        match self {
            Self::File(mapping, _, len) => {
                Some(Extent { start: mapping.base().wrapping_add(HEADER_BYTES), len: *len })
            }
            Self::Lent(extent) => Some(*extent),
            Self::Attached(_) => None,
        }
    }

    #[inline]
    pub(super) fn at(&self, offset: u64, len: usize) -> Option<*mut u8> {
        let Self::Attached(ranges) = self else { return self.extent()?.at(offset, len) };
        let (&start, &room) = ranges.range(..=usize::try_from(offset).ok()?).next_back()?;
        let range = Extent { start: std::ptr::with_exposed_provenance_mut(start), len: room };
        range.at(offset - start as u64, len)
    }
}

/// A segment of this rank's.
#[derive(Debug)]
pub struct Export {
    pub store: Store,
    /// Those who wait, by the offset of their word.
    pub queues: HashMap<u64, Queue>,
    /// The other ranks that may hold something.
    pub users: HashSet<Rank>,
    /// A user that is gone, and may still be counted among those who share a lock.
    pub departed: Option<Rank>,
    /// A user that has failed, of which no wait at a semaphore has been told.
    pub untold_failure: Option<Rank>,
}

impl<T: Transport> Engine<T> {
    /// Ends a segment of this rank's. Lent memory is not touched again.
    pub fn withdraw_segment(&mut self, id: u64) {
        self.core.dismiss_waiters(id);
        let Some(Export { store, .. }) = self.core.segments.exports.remove(&id) else { return };
        let holders = self.core.segments.keyed.get(&id).cloned().unwrap_or_default();
        holders.into_iter().for_each(|rank| self.core.reply(rank, Reply::Revoked(id)));
        match store {
            // Pairs with the Acquire load of whoever maps it.
            Store::File(mapping, ..) => mapping.word(HEADER_CLOSED).store(1, Release),
            _ => self.transport.close_up(id),
        }
        self.close_unused_openings();
    }
}

impl Core {
    /// Serves `store` as the segment `id`.
    ///
    /// # Safety
    /// The program's memory must be valid for reads and writes until it is withdrawn or detached.
    pub unsafe fn export_segment(&mut self, id: u64, store: Store) {
        let (queues, users, departed, untold_failure) = Default::default();
        self.segments.exports.insert(id, Export { store, queues, users, departed, untold_failure });
    }

    /// # Safety
    /// As for [`export_segment`](Self::export_segment).
    pub unsafe fn store_of(&mut self, id: u64) -> Option<&mut Store> {
        self.segments.exports.get_mut(&id).map(|export| &mut export.store)
    }

    /// Says that `users` have the segment, and that nobody else will open it.
    pub fn seal_segment(&mut self, id: u64, users: &[Rank]) {
        let Some(export) = self.segments.exports.get_mut(&id) else { return };
        export.users.extend(users.iter().filter(|&&user| user != self.rank));
        if let Store::File(_, file, _) = &mut export.store {
            *file = None;
        }
    }

    /// What `rank` writes into the locks of this rank's segments.
    pub fn holder_word(&self, rank: Rank) -> u64 {
        word::holder(rank, self.peers[rank.index()].holders)
    }

    #[inline]
    pub(super) fn on_request(&mut self, rank: Rank, verb: Verb, frame: &[u8]) -> Verdict {
        let (request, payload) = split::<Request>(frame)?;
        let (id, len) = (request.segment.get(), request.len.get() as usize);
        let channel = self.segments.channel(rank);
        let number = channel.heard;
        channel.heard += 1;
        // Verdicts and notices are owed too, beside what the window allows.
        require(
            len <= LONGEST_PIECE && channel.owed <= 2 * WINDOW,
            "it asked more of a segment than its window allows",
        )?;
        let outcome = match verb {
            Verb::Put => self.serve_put(&request, payload),
            Verb::Get => self.place_of(&request).map(|_| {
                Some(Reply::Read {
                    number,
                    segment: id,
                    offset: request.offset.get(),
                    len,
                    sent: 0,
                })
            }),
            Verb::Update | Verb::FetchUpdate => (self.serve_update(&request, verb, payload))
                .map(|old| old.map(|bytes| Reply::Bytes { number, bytes, sent: 0 })),
            Verb::Open => self.serve_open(rank, id).map(|opening| {
                Some(Reply::Bytes { number, bytes: opening.as_bytes().into(), sent: 0 })
            }),
            Verb::Take => Ok(self.serve_take(rank, &request).map(|()| None)?),
            Verb::Give => self.serve_give(rank, &request).map(|()| None),
            _ => {
                self.serve_chore(rank, verb, &request);
                Ok(None)
            }
        };
        match outcome {
            Ok(Some(reply)) => self.reply(rank, reply),
            Ok(None) if request.wants_answer == 0 => {}
            Ok(None) => self.reply(rank, Reply::Status(number, Status::Done)),
            Err(status) => self.reply(rank, Reply::Status(number, status)),
        }
        Ok(())
    }

    /// The first of the bytes that `request` names, if they are all there.
    #[inline]
    fn place_of(&self, request: &Request) -> Result<*mut u8, Status> {
        let export = self.segments.exports.get(&request.segment.get()).ok_or(Status::Closed)?;
        export.store.at(request.offset.get(), request.len.get() as usize).ok_or(Status::OutOfRange)
    }

    #[inline]
    fn serve_put(&mut self, request: &Request, payload: &[u8]) -> Result<Option<Reply>, Status> {
        let place = self.place_of(request)?;
        if payload.len() != request.len.get() as usize {
            return Err(Status::OutOfRange);
        } else if !payload.is_empty() {
            // SAFETY: the range was checked, and a segment's memory lasts as long as its export.
            copy(unsafe { std::slice::from_raw_parts_mut(place, payload.len()) }, payload);
        }
        Ok(None)
    }

    /// Returns the bytes as they were, if they are asked for.
    fn serve_update(
        &mut self,
        request: &Request,
        verb: Verb,
        operands: &[u8],
    ) -> Result<Option<Vec<u8>>, Status> {
        let (place, len) = (self.place_of(request)?, request.len.get() as usize);
        let update = Update::from_code(request.code.get());
        let step = (update.filter(|update| operands.len() == len * update.operands() && len > 0))
            .and_then(|update| {
                Rule { update, unit: request.unit }.check(len, || self.segments.kernels)
            })
            .ok_or(Status::BadUpdate)?;
        let mut old = (verb == Verb::FetchUpdate).then(|| vec![0; len]);
        let room = old.as_mut().map_or(std::ptr::null_mut(), |old| old.as_mut_ptr());
        // SAFETY: every length was checked, and this is the owner's engine.
        unsafe { step.apply(place, len, operands.as_ptr(), room) };
        Ok(old)
    }

    fn serve_open(&mut self, rank: Rank, id: u64) -> Result<Opening, Status> {
        let export = self.segments.exports.get_mut(&id).ok_or(Status::Closed)?;
        export.users.extend((rank != self.rank).then_some(rank));
        let len = export.store.extent().map_or(u64::MAX, |extent| extent.len as u64);
        let mut location = Location::default();
        let enclosure = match &export.store {
            Store::File(mapping, Some(file), _) => {
                Some(Reply::File(id, file.clone(), mapping.size()))
            }
            Store::Lent(extent) => {
                self.heap.locate(extent.start.addr(), extent.len).map(|(buffers, offset)| {
                    location = Location { segment: buffers.id().into(), offset: offset.into() };
                    Reply::Buffers(buffers.clone())
                })
            }
            _ => None,
        };
        enclosure.into_iter().for_each(|enclosure| self.reply(rank, enclosure));
        Ok(Opening { len: len.into(), holder: self.holder_word(rank).into(), location })
    }

    fn serve_chore(&mut self, rank: Rank, verb: Verb, request: &Request) {
        let (id, offset) = (request.segment.get(), request.offset.get());
        match verb {
            Verb::Wake => self.examine_queue(id, offset),
            Verb::Cancel => self.cancel_take(rank, request),
            Verb::AskKeys => self.reply(rank, Reply::Keys(id)),
            Verb::DropKeys => {
                _ = self.segments.keyed.entry(id).and_modify(|it| _ = it.remove(&rank))
            }
            _ => {}
        }
    }
}
