//! Shared segments, as far as they need the protocol: for the users that cannot map one, and for
//! all who must wait at a lock or a semaphore.
//!
//! A user's accesses to one owner go through a `channel`, in order. `asking` makes frames of them,
//! and `lending` gives them to an RDMA device. On the owner's side `serving` carries them out,
//! `answering` replies, and `queues` holds those who wait.

mod answering;
mod asking;
mod channel;
mod lending;
mod queues;
mod serving;
mod update;

pub use asking::Ticket;
pub use channel::{Access, Input, Span};
pub use lending::FIRST_LOAN;
pub use serving::{Extent, Store};
pub use update::{Kernel, Kernels, Rule, Step};

use super::inbound::Verdict;
use super::{Core, Engine};
use crate::raw::Watch;
use crate::{Error, Gone};
use channel::Channel;
use foldhash::{HashMap, HashSet};
use serving::Export;
use slab::Slab;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use unisono_drivers::Transport;
use unisono_drivers::memory::Mapping;
use unisono_drivers::shm;
use unisono_uapi::Rank;
use unisono_uapi::frame::Lead;
use unisono_uapi::segment::{HEADER_CLOSED, Status, Verb};
use zerocopy::TryFromBytes;

/// Makes progress until a condition holds, in a front end's own way.
pub type Waiter = fn(&dyn Fn(&mut Watch<'_>) -> bool);

/// One of the program's handles to a segment.
#[derive(Debug)]
struct View {
    owner: Rank,
    mapping: Option<Arc<Mapping>>,
    /// The library buffers that the segment lies in, which must stay mapped if their owner goes.
    buffers: Option<Arc<shm::Segment>>,
    /// The first failure that the program has yet to hear of.
    error: Option<Error>,
}

/// A wait in an owner's queue.
#[derive(Debug)]
struct Wait {
    owner: Rank,
    /// What to send if the wait has been given up, and succeeds all the same.
    undo: Access,
    is_given_up: bool,
    verdict: Option<(Status, Rank)>,
}

/// All that an endpoint keeps for segments. It is empty until one is used.
#[derive(Debug, Default)]
pub struct Segments {
    exports: HashMap<u64, Export>,
    channels: HashMap<Rank, Channel>,
    views: HashMap<u64, View>,
    views_made: u64,
    waits: Slab<Wait>,
    /// The files of the segments being opened, once they have come.
    files: HashMap<u64, Option<Mapping>>,
    /// The peers whose channels may have unfinished accesses.
    unsettled: Vec<Rank>,
    /// The peer of each loan to an RDMA device.
    loans: Slab<Rank>,
    /// For each segment that is open to RDMA, the peers with its keys.
    keyed: HashMap<u64, HashSet<Rank>>,
    /// The peers that have been passed a segment's memory.
    mappers: HashSet<Rank>,
    pub kernels: Option<Kernels>,
    pub waiter: Option<Waiter>,
}

impl Segments {
    fn channel(&mut self, peer: Rank) -> &mut Channel {
        self.channels.entry(peer).or_default()
    }

    /// Makes a handle known, and returns its number.
    pub fn add_view(&mut self, owner: Rank) -> u64 {
        self.views_made += 1;
        self.views
            .insert(self.views_made, View { owner, mapping: None, buffers: None, error: None });
        self.views_made
    }

    pub fn keep_mapped(&mut self, view: u64, buffers: Option<Arc<shm::Segment>>) {
        self.views.entry(view).and_modify(|view| view.buffers = buffers);
    }

    pub fn remove_view(&mut self, view: u64) {
        self.views.remove(&view);
    }

    /// The failure of an earlier access through `view`, once.
    #[inline]
    pub fn take_error(&mut self, view: u64) -> Option<Error> {
        self.views.get_mut(&view)?.error.take()
    }

    fn fail(&mut self, view: u64, error: Error) {
        if let Some(view) = self.views.get_mut(&view) {
            view.error.get_or_insert(error);
        }
    }

    pub fn expect_file(&mut self, segment: u64) {
        self.files.insert(segment, None);
    }

    /// Keeps a file only if it was asked for.
    pub(super) fn receive_file(&mut self, segment: u64, mapping: Mapping) {
        self.files.entry(segment).and_modify(|file| *file = Some(mapping));
    }

    /// Ends the wait for a file. If it has come and holds `len` bytes, it becomes `view`'s.
    pub fn take_file(&mut self, segment: u64, view: u64, len: u64) -> Option<Arc<Mapping>> {
        let file = self.files.remove(&segment)?.filter(|file| file.size() as u64 >= len)?;
        Some(self.views.get_mut(&view)?.mapping.insert(Arc::new(file)).clone())
    }

    /// Another process has taken `rank`. It has mapped nothing, and may be on another host.
    pub(super) fn replace(&mut self, rank: Rank) {
        self.mappers.remove(&rank);
    }

    /// Whether no access has yet to leave.
    pub(super) fn is_flushed(&self) -> bool {
        self.unsettled.iter().all(|peer| self.channels[peer].is_sent())
    }

    /// The peers that accesses and waits depend on.
    pub(super) fn awaited(&self) -> impl Iterator<Item = Rank> {
        let owners = self.unsettled.iter().copied().filter(|peer| !self.channels[peer].is_done());
        let waits = self.waits.iter().map(|(_, wait)| wait.owner);
        owners.chain(waits).chain(self.exports.values().flat_map(Export::awaited))
    }
}

impl Core {
    #[inline(never)]
    pub(super) fn on_segment_frame(&mut self, rank: Rank, frame: &[u8]) -> Verdict {
        let verb = frame.get(size_of::<Lead>()..=size_of::<Lead>());
        match verb.and_then(|verb| Verb::try_read_from_bytes(verb).ok()) {
            None => Err("it sent a frame of an unknown kind"),
            Some(verb @ (Verb::Answer | Verb::Verdict | Verb::Keys | Verb::Revoked)) => {
                self.on_answer(rank, verb, frame)
            }
            Some(verb) => self.on_request(rank, verb, frame),
        }
    }

    /// Fails what depends on `rank`, and passes on the locks that it held.
    pub(super) fn lose_segment_peer(&mut self, rank: Rank, is_new_failure: bool) {
        self.abandon_channel(rank);
        let segments = &mut self.segments;
        segments.waits.retain(|_, wait| wait.owner != rank || !wait.is_given_up);
        for (_, wait) in segments.waits.iter_mut().filter(|(_, wait)| wait.owner == rank) {
            wait.verdict.get_or_insert((Status::Lost, rank));
        }
        segments.keyed.values_mut().for_each(|holders| _ = holders.remove(&rank));
        // An owner that has only lost touch with this rank may still serve others.
        if matches!(self.peers[rank.index()].gone, Some(Gone::Died | Gone::Closed)) {
            let theirs = segments.views.values().filter(|view| view.owner == rank);
            for mapping in theirs.filter_map(|view| view.mapping.as_ref()) {
                mapping.word(HEADER_CLOSED).store(1, Relaxed);
            }
        }
        self.lose_user(rank, is_new_failure);
    }
}

impl<T: Transport> Engine<T> {
    /// Tries to send `rank` one frame about a segment, if any is due. Answers go first.
    #[inline(never)]
    pub(super) fn emit_for_segments(&mut self, rank: Rank, bulk_left: &mut usize) -> Option<bool> {
        match self.core.segments.channels.get(&rank)?.replies.is_empty() {
            true => self.emit_access(rank, bulk_left),
            false => Some(self.emit_answer(rank, bulk_left)),
        }
    }

    /// Takes from the device the segments that are gone, and whose keys nobody holds any more.
    pub(super) fn close_unused_openings(&mut self) {
        let Segments { keyed, exports, .. } = &mut *self.core.segments;
        keyed
            .extract_if(|id, holders| holders.is_empty() && !exports.contains_key(id))
            .for_each(|(id, _)| self.transport.close_up(id));
    }
}

/// Whether a frame with `len` bytes of payload may leave now, which takes from this turn's bulk.
fn may_carry(len: usize, bulk_left: &mut usize) -> bool {
    const SHORT_BYTES: usize = 1024;
    let may = len <= SHORT_BYTES || *bulk_left > 0;
    *bulk_left = bulk_left.saturating_sub(len);
    may
}
