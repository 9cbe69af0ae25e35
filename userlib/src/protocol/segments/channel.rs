//! What is kept for each peer: the accesses to its segments, and the answers that it is owed.

use super::answering::Reply;
use super::lending::Lending;
use super::update::Rule;
use crate::protocol::layout::LayoutRef;
use crate::protocol::op::copy;
use crate::raw::Memory;
use foldhash::HashMap;
use std::collections::VecDeque;
use unisono_drivers::memory::copy_past_cache;
use unisono_drivers::shm::Block;
use unisono_uapi::frame::Location;
use unisono_uapi::segment::{Update, Verb, WIDEST_ELEMENT};

/// A copy this long would only push itself out of the cache.
const UNCACHED_FROM: usize = 8 << 20;

#[inline(always)]
fn copy_any(to: &mut [u8], from: &[u8]) {
    if from.len() < UNCACHED_FROM { copy(to, from) } else { copy_past_cache(to, from) }
}

/// The caller's bytes for an access, from some point of a buffer on.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub(crate) start: *mut u8,
    pub(crate) layout: LayoutRef,
    skip: usize,
}

impl From<Memory> for Span {
    #[inline(always)]
    fn from(Memory { start, layout, .. }: Memory) -> Self {
        Self { start, layout, skip: 0 }
    }
}

impl Span {
    /// For an access that has no use for one.
    pub const NONE: Self = Self::at(std::ptr::null());

    /// The bytes that lie back to back from `start`.
    #[inline(always)]
    pub const fn at(start: *const u8) -> Self {
        Self { start: start.cast_mut(), layout: None, skip: 0 }
    }

    /// The same, less its first `bytes`.
    #[inline(always)]
    pub fn after(self, bytes: usize) -> Self {
        match self.layout {
            Some(_) => Self { skip: self.skip + bytes, ..self },
            None if self.start.is_null() => self,
            None => Self::at(self.start.wrapping_add(bytes)),
        }
    }

    #[inline(always)]
    pub(crate) fn is_none(self) -> bool {
        self.start.is_null() && self.layout.is_none()
    }

    /// # Safety
    /// The span must be valid for reading as many bytes.
    #[inline(always)]
    pub(crate) unsafe fn load(self, into: &mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.layout {
                _ if into.is_empty() => {}
                Some(layout) => layout.as_ref().gather(self.start, self.skip, into),
                None => copy_any(into, std::slice::from_raw_parts(self.start, into.len())),
            }
        }
    }

    /// # Safety
    /// The span must be valid for writing as many bytes.
    #[inline(always)]
    pub(crate) unsafe fn store(self, bytes: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.layout {
                _ if bytes.is_empty() => {}
                Some(layout) => layout.as_ref().scatter(self.start, self.skip, bytes),
                None => copy_any(std::slice::from_raw_parts_mut(self.start, bytes.len()), bytes),
            }
        }
    }
}

/// What an access takes to the owner.
#[derive(Debug)]
pub enum Input {
    Borrowed(Span),
    /// The operands for one element.
    Inline([u8; 2 * WIDEST_ELEMENT]),
    /// A copy in memory that stays registered with an RDMA device. A get lands there first.
    Staged(Block),
}

impl Input {
    pub(super) fn span(&self) -> Span {
        match self {
            Self::Borrowed(span) => *span,
            Self::Inline(bytes) => Span::at(bytes.as_ptr()),
            Self::Staged(block) => Span::at(block.start()),
        }
    }
}

/// One thing that a user asks of an owner. A long one becomes several requests.
#[derive(Debug)]
pub struct Access {
    pub verb: Verb,
    /// The handle that hears of a failure.
    pub view: u64,
    pub segment: u64,
    pub offset: u64,
    pub len: usize,
    pub unit: u8,
    pub code: u32,
    pub input: Input,
    pub output: Span,
    /// The payload for each byte of the segment.
    pub(super) operands: u8,
    pub(super) moved: usize,
    pub(super) wants_answer: bool,
    /// Where the segment is, if a device is to reach it.
    pub(super) there: Option<Location>,
}

impl Access {
    /// One that moves no bytes.
    #[inline]
    pub fn new(verb: Verb, view: u64, segment: u64, offset: u64) -> Self {
        Self {
            verb,
            view,
            segment,
            offset,
            len: 0,
            unit: 1,
            code: 0,
            input: Input::Borrowed(Span::NONE),
            output: Span::NONE,
            operands: u8::from(verb == Verb::Put),
            moved: 0,
            wants_answer: false,
            there: None,
        }
    }

    /// Makes it an update.
    ///
    /// # Safety
    /// The input must hold the update's operands, and the rule must have been checked.
    #[inline]
    pub unsafe fn follow(&mut self, Rule { update, unit }: Rule) {
        (self.code, self.unit, self.operands) = (update.code(), unit, update.operands() as u8);
        if self.len == unit.into() && update != Update::Read {
            let mut bytes = [0; 2 * WIDEST_ELEMENT];
            // SAFETY: the caller's promise.
            unsafe { self.input.span().load(&mut bytes[..self.len * update.operands()]) };
            self.input = Input::Inline(bytes);
        }
    }

    /// Whether its bytes come back.
    #[inline]
    pub(super) fn fetches(&self) -> bool {
        matches!(self.verb, Verb::Get | Verb::FetchUpdate | Verb::Open)
    }
}

/// A request that has left, and is not known to be done.
#[derive(Clone, Copy, Debug)]
pub struct Flight {
    pub view: u64,
    pub offset: u64,
    pub len: u32,
    pub cost: u32,
    /// Where the bytes that have yet to come belong, and how many they are.
    pub output: Span,
    pub missing: u32,
    pub is_asked: bool,
    pub ends_access: bool,
}

#[derive(Debug, Default)]
pub struct Channel {
    /// The accesses that have not wholly left, and then those with a device, or on their way.
    pub queue: VecDeque<Access>,
    pub lent: VecDeque<Lending>,
    pub flights: VecDeque<Flight>,
    /// How many accesses have been started, no longer need their input, and are done.
    pub started: u64,
    pub sent: u64,
    pub done: u64,
    /// So many will be known to be done with no further request.
    pub covered: u64,
    /// So many had been started with the latest that changes a segment and fetches nothing.
    pub written: u64,
    /// The number of the oldest flight.
    pub oldest: u64,
    /// The cost of all flights, and of those since the last that is to be answered.
    pub cost: usize,
    pub unasked: usize,
    /// The flights that are to be answered.
    pub asked: u32,
    pub is_listed: bool,
    /// The segments whose keys have been asked for, with those that have come.
    pub keys: HashMap<u64, Option<Location>>,

    /// How many of the peer's requests have come.
    pub heard: u64,
    pub replies: VecDeque<Reply>,
    /// The cost of the replies.
    pub owed: usize,
    /// The peer's waits in this rank's queues.
    pub waits: usize,
}

impl Channel {
    pub fn is_sent(&self) -> bool {
        self.sent == self.started
    }

    pub fn is_done(&self) -> bool {
        self.done == self.started
    }

    #[inline]
    pub fn push(&mut self, access: Access) {
        self.started += 1;
        if matches!(access.verb, Verb::Put | Verb::Update) {
            self.written = self.started;
        }
        if access.fetches() || access.wants_answer || access.there.is_some() {
            self.covered = self.started;
        }
        self.queue.push_back(access);
    }

    /// Sees to it that the first `count` accesses will be known to be done.
    #[inline]
    pub fn cover(&mut self, count: u64) {
        if count <= self.covered.max(self.done) {
            return;
        }
        match self.queue.back_mut() {
            Some(last) => (last.wants_answer, self.covered) = (true, self.started),
            None => self.push(Access { wants_answer: true, ..Access::new(Verb::Flush, 0, 0, 0) }),
        }
    }

    /// Ends the oldest flight.
    #[inline]
    pub fn land(&mut self) {
        if let Some(flight) = self.flights.pop_front() {
            self.oldest += 1;
            self.cost -= flight.cost as usize;
            self.asked -= u32::from(flight.is_asked);
            self.done += u64::from(flight.ends_access);
        }
    }
}
