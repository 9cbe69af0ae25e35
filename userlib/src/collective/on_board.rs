//! Operations on one host. Data of any length crosses the board in rounds, written once and read
//! or combined where it lies.

use super::disagreement;
use super::pile::Pile;
use super::task::{Task, UNKNOWN};
use super::work::is_varying;
use crate::Result;
use crate::protocol::copy;
use std::ops::Range;
use unisono_drivers::memory::copy_past_cache;
use unisono_drivers::module::Board;
use unisono_drivers::module::bundle::Run;
use unisono_uapi::group::{SLOTS, Signature, Verb};

/// Members share the work of a reduction once each would otherwise read more than this.
const STRIPED_FROM: usize = 16 << 10;
/// In a larger group, a long reduction that one member would do alone is left to the hosts.
const MOST_FOLDED_ALONE: u32 = 8;

/// What an operation's rounds carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// The next chunk of each member's stream.
    Streams,
    /// The next so many bytes of each member's vector, which whoever wants them combines.
    Whole(usize),
    /// A stripe of the vector for each member to combine, for so many `rounds`. In an allreduce,
    /// a member returns each result `lag` rounds later, in the place of its own stripe.
    Striped { stripe: usize, rounds: u64, lag: u64 },
    /// Nothing: the data goes point to point.
    Hosts,
}

/// The `index`th piece of `range`, in pieces of `size`.
#[inline(always)]
fn piece(range: Range<usize>, size: usize, index: u64) -> Range<usize> {
    let start = range.end.min(range.start + index as usize * size);
    start..range.end.min(start + size)
}

#[inline(always)]
fn rounds_for(len: usize, chunk: usize) -> u64 {
    if len <= chunk { 1 } else { len.div_ceil(chunk) as u64 }
}

/// What each member has posted for a complete round, without its data.
fn entries(board: &Board, round: u64, size: u32) -> impl Iterator<Item = Run<'static>> {
    (0..size).map(move |member| {
        let (signature, declared) = board.entry(round, member as usize);
        Run { members: member..member + 1, signature, declared, is_overlaid: false, body: &[] }
    })
}

/// [`disagreement::check`] for a complete round of a board, which is quicker to ask than to list.
#[inline(always)]
pub fn check_round(
    operation: u64,
    (board, round, size): (&Board, u64, u32),
    signature: Signature,
    declared: Option<u64>,
) -> Result<()> {
    match board.all_say(round, 0..size as usize, signature, declared) {
        true => Ok(()),
        false => Err(disagreement::among(operation, entries(board, round, size))),
    }
}

impl Task {
    /// Chooses the scheme. Members that agree on their arguments choose alike.
    #[inline(always)]
    fn plan(&mut self, area: usize) {
        let work = &self.work;
        let (len, size) = (work.declared, work.size as usize);
        let Some(unit) = work.rule.as_ref().map(|rule| rule.unit()) else {
            let is_short = !is_varying(work.verb) && len.saturating_mul(size) <= area;
            return self.rounds = if is_short { 1 } else { UNKNOWN };
        };
        let is_heavy = len.saturating_mul(size) > STRIPED_FROM;
        self.scheme = match work.verb {
            _ if !is_heavy => Scheme::Whole(len),
            Verb::Allreduce if size == 2 && unit <= area => Scheme::Whole(area / unit * unit),
            Verb::Allreduce | Verb::ReduceScatter if unit <= (area / size) & !63 => {
                let stripe = ((area / size) & !63) / unit * unit;
                let longest = (0..work.size).map(|member| work.share(member).len()).max();
                let rounds = rounds_for(longest.unwrap_or(0), stripe);
                let lag = if work.verb == Verb::Allreduce { rounds.min(SLOTS) } else { 0 };
                Scheme::Striped { stripe, rounds, lag }
            }
            _ if unit <= area && (len <= area || work.size <= MOST_FOLDED_ALONE) => {
                Scheme::Whole(area / unit * unit)
            }
            _ => Scheme::Hosts,
        };
        self.rounds = if is_heavy { UNKNOWN } else { 1 };
    }

    /// Whether each byte that a member contributes is read by just one other.
    #[inline(always)]
    fn has_one_reader(&self) -> bool {
        use Verb::*;
        let work = &self.work;
        work.size == 2
            || work.is_personal()
            || matches!(work.verb, Gather | GatherVarying | Reduce | ReduceScatter)
    }

    /// Whether the next round can be written. None follows the opening until all are known to agree.
    #[inline(always)]
    pub fn may_post(&self) -> bool {
        match self.scheme {
            _ if self.sent == 0 => true,
            Scheme::Striped { lag: lag @ 1.., .. } => self.taken > self.sent.saturating_sub(lag),
            _ => self.taken > 0,
        }
    }

    /// The room of a member that has declared `declared`, and its stream's length.
    #[inline(always)]
    fn stream_of(
        &self,
        board: &Board,
        round: u64,
        member: u32,
        declared: usize,
    ) -> (*mut u8, usize) {
        let len = self.work.stream_len(member, declared);
        (board.room(round, member as usize, len.max(declared) <= Board::INLINE_BYTES), len)
    }

    /// Contributes the operation's next round as the board's `round`.
    #[inline(always)]
    pub fn post(&mut self, board: &Board, round: u64) {
        let (area, index) = (board.area_bytes(), self.sent);
        if index == 0 {
            self.plan(area);
        }
        let work = &self.work;
        let (room, len) = self.stream_of(board, round, work.own, work.declared);
        // SAFETY: the room is this member's to write, and no scheme passes its end.
        let room = |at, len| unsafe { std::slice::from_raw_parts_mut(room.add(at), len) };
        let is_unread = match work.verb {
            Verb::Reduce => work.own == work.root,
            Verb::Scan | Verb::ExclusiveScan => work.own + 1 == work.size,
            _ => false,
        };
        // SAFETY: the operation holds its input and output, and each piece lies within them.
        unsafe {
            match self.scheme {
                Scheme::Streams | Scheme::Whole(_) if !is_unread => {
                    let chunk = if let Scheme::Whole(chunk) = self.scheme { chunk } else { area };
                    let piece = piece(0..len, chunk, index);
                    let room = room(0, piece.len());
                    match board.favours_memory(piece.len()) && !self.has_one_reader() {
                        true => copy_past_cache(room, work.input.get(piece.start, piece.len())),
                        false => work.write_stream(piece.start, room),
                    }
                }
                Scheme::Striped { stripe, lag, .. } => {
                    let returned = index.checked_sub(lag).filter(|_| lag > 0);
                    let stripes = work.others().map(|member| (member, work.input, index));
                    for (member, from, index) in
                        stripes.chain(returned.map(|it| (work.own, work.output, it)))
                    {
                        let piece = piece(work.share(member), stripe, index);
                        copy(
                            room(member as usize * stripe, piece.len()),
                            from.get(piece.start, piece.len()),
                        );
                    }
                }
                _ => {}
            }
        }
        let signature = if index == 0 { work.signature } else { Signature::bare(Verb::More) };
        board.post(round, signature, work.declared as u64);
        if matches!(work.verb, Verb::Allgather | Verb::AllgatherVarying) {
            // The same bytes, while they are in the cache.
            self.copy_own(area);
        }
    }

    /// Takes in the operation's next round, which is the board's `round` and complete.
    #[inline(always)]
    pub fn read(&mut self, board: &Board, round: u64, scratch: &mut Pile) -> Result<()> {
        let (size, signature) = (self.work.size, self.work.signature);
        if self.taken == 0 {
            check_round(self.number, (board, round, size), signature, self.agreed_length())?;
        }
        self.take_in(board, round, 0..size, scratch);
        Ok(())
    }

    /// The same for a round that those `heard` have written, and agree on. Only an opening may lack
    /// any, and none that this member takes data from.
    #[inline(always)]
    pub fn take_in(&mut self, board: &Board, round: u64, heard: Range<u32>, scratch: &mut Pile) {
        let (area, index) = (board.area_bytes(), self.taken);
        if index == 0 {
            self.open_on(board, round, heard);
        }
        let work = &self.work;
        // SAFETY: the round is complete, and no scheme passes the end of an area.
        let area_of = |member, at, len| unsafe {
            std::slice::from_raw_parts(board.room(round, member as usize, false).add(at), len)
        };
        match self.scheme {
            Scheme::Streams if index > 0 => {
                for intake in &self.intakes {
                    // SAFETY: the operation holds its output.
                    let taken = unsafe {
                        intake.take(index as usize * area, area_of(intake.member, 0, area))
                    };
                    if self.has_one_reader() {
                        board.scrub(round, intake.member as usize, taken);
                    }
                }
            }
            Scheme::Whole(chunk) => {
                let ((wanted, members), here) =
                    (work.wanted(), piece(0..work.declared, chunk, index));
                let range = wanted.start.max(here.start)..wanted.end.min(here.end);
                if !range.is_empty() {
                    let (at, into) = (range.start - here.start, range.start - wanted.start);
                    self.fold((board, round, at), members, range, into, scratch);
                }
            }
            Scheme::Striped { stripe, lag, .. } => {
                let range = piece(work.share(work.own), stripe, index);
                let (at, into) = (work.own as usize * stripe, range.start - work.wanted().0.start);
                self.fold((board, round, at), work.size as usize, range, into, scratch);
                for member in work.others().filter(|_| (1..=index).contains(&lag)) {
                    let piece = piece(work.share(member), stripe, index - lag);
                    let result = area_of(member, member as usize * stripe, piece.len());
                    // SAFETY: the operation holds its output, which is as long as the vector.
                    unsafe { work.output.put(piece.start, result) };
                }
            }
            Scheme::Streams | Scheme::Hosts => {}
        }
    }

    /// Combines the bytes at `range` of the first `members`' vectors, which lie at `at` of the
    /// others' rooms, to `into` of the output.
    #[inline(always)]
    fn fold(
        &self,
        (board, round, at): (&Board, u64, usize),
        members: usize,
        range: Range<usize>,
        into: usize,
        scratch: &mut Pile,
    ) {
        let Some(rule) = &self.work.rule else { return };
        let (own, is_inline) = (self.work.own as usize, self.work.declared <= Board::INLINE_BYTES);
        let (mine, out) = (
            self.work.input.start.wrapping_add(range.start),
            self.work.output.start.wrapping_add(into),
        );
        let part = move |member| {
            if member == own { mine } else { board.room(round, member, is_inline).wrapping_add(at) }
                .cast_const()
        };
        // SAFETY: the operation holds its input and output, and the ranges lie in them and in rooms.
        unsafe { rule.fold(members, part, out, range.len(), scratch) };
        if !is_inline && (self.has_one_reader() || matches!(self.scheme, Scheme::Striped { .. })) {
            let others = (0..members).filter(|&member| member != own);
            others.for_each(|member| board.scrub(round, member, at..at + range.len()));
        }
    }

    #[inline(always)]
    fn open_on(&mut self, board: &Board, round: u64, heard: Range<u32>) {
        let (size, agreed) = (self.work.size, self.agreed_length());
        self.rounds = match self.scheme {
            Scheme::Streams if agreed == Some(0) => 1,
            Scheme::Streams => {
                if !self.work.pile.is_null() {
                    self.lay_out(entries(board, round, size));
                }
                let (area, mut longest) = (board.area_bytes(), 0);
                for member in heard {
                    let declared = match member == self.work.own {
                        true => self.work.declared as u64,
                        // A faulty member may have changed its length since it was compared.
                        false => agreed.unwrap_or_else(|| board.entry(round, member as usize).1),
                    };
                    let (room, len) = self.stream_of(board, round, member, declared as usize);
                    // SAFETY: the member has written the round, and the room holds that much.
                    let body = unsafe { std::slice::from_raw_parts(room, len.min(area)) };
                    let (members, signature) = (member..member + 1, self.work.signature);
                    longest = longest.max(self.take_run(&Run {
                        members,
                        signature,
                        declared,
                        is_overlaid: false,
                        body,
                    }));
                    if len > Board::INLINE_BYTES
                        && member != self.work.own
                        && self.has_one_reader()
                        && self.work.sources().contains(&member)
                        && let Some(mine) = self.work.locate(member, declared as usize, body)
                    {
                        // A faulty table must not have the others' tables scrubbed.
                        let first =
                            if self.work.is_personal() { self.work.table_bytes() } else { 0 };
                        board.scrub(
                            round,
                            member as usize,
                            mine.start.max(first)..mine.end.min(area),
                        );
                    }
                }
                rounds_for(longest, area)
            }
            Scheme::Whole(chunk) => rounds_for(self.work.declared, chunk),
            Scheme::Striped { rounds, lag, .. } => rounds + lag,
            Scheme::Hosts => 1,
        };
    }
}
