//! Operations on one host. Data of any length crosses the board in rounds, written once and read
//! or combined where it lies.

use super::pile::Pile;
use super::task::{Task, UNKNOWN};
use super::work::is_varying;
use crate::Result;
use crate::protocol::copy;
use std::ops::Range;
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
            let stream = |piece: Range<usize>| work.write_stream(piece.start, room(0, piece.len()));
            match self.scheme {
                Scheme::Streams => stream(piece(0..len, area, index)),
                Scheme::Whole(chunk) if !is_unread => stream(piece(0..len, chunk, index)),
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
                Scheme::Whole(_) | Scheme::Hosts => {}
            }
        }
        let signature = if index == 0 { work.signature } else { Signature::bare(Verb::More) };
        board.post(round, signature, work.declared as u64);
    }

    /// Takes in the operation's next round, which is the board's `round` and complete.
    #[inline(always)]
    pub fn read(&mut self, board: &Board, round: u64, scratch: &mut Pile) -> Result<()> {
        let (area, index) = (board.area_bytes(), self.taken);
        if index == 0 {
            self.open_on(board, round)?;
        }
        let work = &self.work;
        let (own, is_inline) = (work.own as usize, work.declared <= Board::INLINE_BYTES);
        // Combines the bytes at `range` of the vectors, which lie at `at` of the others' rooms.
        let mut fold = |members, range: Range<usize>, at: usize, into: usize| {
            let part = |member| match member == own {
                true => work.input.start.wrapping_add(range.start).cast_const(),
                false => board.room(round, member, is_inline).wrapping_add(at).cast_const(),
            };
            let out = work.output.start.wrapping_add(into);
            // SAFETY: the operation holds its input and output, and the ranges lie in them and in rooms.
            work.rule
                .iter()
                .for_each(|rule| unsafe { rule.fold(members, part, out, range.len(), scratch) });
        };
        // SAFETY: the round is complete, and no scheme passes the end of an area.
        let area_of = |member, at, len| unsafe {
            std::slice::from_raw_parts(board.room(round, member as usize, false).add(at), len)
        };
        match self.scheme {
            Scheme::Streams if index > 0 => {
                for intake in &self.intakes {
                    // SAFETY: the operation holds its output.
                    unsafe { intake.take(index as usize * area, area_of(intake.member, 0, area)) };
                }
            }
            Scheme::Whole(chunk) => {
                let ((wanted, members), here) =
                    (work.wanted(), piece(0..work.declared, chunk, index));
                let range = wanted.start.max(here.start)..wanted.end.min(here.end);
                if !range.is_empty() {
                    fold(
                        members,
                        range.clone(),
                        range.start - here.start,
                        range.start - wanted.start,
                    );
                }
            }
            Scheme::Striped { stripe, lag, .. } => {
                let range = piece(work.share(work.own), stripe, index);
                fold(
                    work.size as usize,
                    range.clone(),
                    own * stripe,
                    range.start - work.wanted().0.start,
                );
                for member in work.others().filter(|_| (1..=index).contains(&lag)) {
                    let piece = piece(work.share(member), stripe, index - lag);
                    let result = area_of(member, member as usize * stripe, piece.len());
                    // SAFETY: the operation holds its output, which is as long as the vector.
                    unsafe { work.output.put(piece.start, result) };
                }
            }
            Scheme::Streams | Scheme::Hosts => {}
        }
        // A little at a time, while the others write the next round.
        self.copy_own(if index + 1 == self.rounds { usize::MAX } else { area });
        Ok(())
    }

    #[inline(always)]
    fn open_on(&mut self, board: &Board, round: u64) -> Result<()> {
        let entries = (0..self.work.size).map(|member| {
            let (signature, declared) = board.entry(round, member as usize);
            Run { members: member..member + 1, signature, declared, is_overlaid: false, body: &[] }
        });
        self.agree(entries.clone())?;
        self.rounds = match self.scheme {
            Scheme::Streams if self.work.declared == 0 && !is_varying(self.work.verb) => 1,
            Scheme::Streams => {
                let (area, outline) = (board.area_bytes(), self.work.outline());
                // A faulty member may have changed its length since it was compared.
                let agreed = (!is_varying(self.work.verb)).then_some(self.work.declared);
                let runs = entries.map(|run| {
                    let (member, declared) =
                        (run.members.start, agreed.unwrap_or(run.declared as usize));
                    let len = outline.stream_len(member, declared);
                    let room = board.room(
                        round,
                        member as usize,
                        len.max(declared) <= Board::INLINE_BYTES,
                    );
                    // SAFETY: the round is complete, and the room holds that much.
                    let body = unsafe { std::slice::from_raw_parts(room, len.min(area)) };
                    Run { body, declared: declared as u64, ..run }
                });
                rounds_for(self.open_movement(runs), area)
            }
            Scheme::Whole(chunk) => rounds_for(self.work.declared, chunk),
            Scheme::Striped { rounds, lag, .. } => rounds + lag,
            Scheme::Hosts => 1,
        };
        Ok(())
    }
}
