//! One member's arguments to an operation, and what follows from them.
//!
//! What a member sends is its *stream*. A personal stream has a part for each other member,
//! starting with the next, so that no two are read by the same member at once. If the parts differ
//! in length, a table of where each ends comes first.

use super::pile::Pile;
use super::rule::Rule;
use crate::protocol::{Region, copy};
use std::borrow::Cow;
use std::ops::Range;
use unisono_uapi::group::{Element, Signature, Verb};

pub type Spans<'a> = Cow<'a, [Range<usize>]>;

#[derive(Debug)]
pub struct Work<'a> {
    pub verb: Verb,
    pub element: Option<Element>,
    pub rule: Option<Rule>,
    pub root: u32,
    /// Their unit is the one that spans count in.
    pub input: Region,
    pub output: Region,
    /// The output holds the input.
    pub is_in_place: bool,
    /// Each member's part of the input and of the output, unless all are of one length.
    pub sends: Spans<'a>,
    pub receives: Spans<'a>,
    /// If not null, the output is laid out here once the lengths are known.
    pub pile: *mut Pile,
    /// What is wrong with the arguments, if that is known already.
    pub fault: Option<Box<str>>,
    /// The rest is set by [`resolve`](Self::resolve).
    pub own: u32,
    pub size: u32,
    pub signature: Signature,
    /// The length that members compare or, in a varying form, that of the stream.
    pub declared: usize,
}

/// Sixteen bits that differ for most lists of numbers, and are the number if there is one small one.
fn check_of(numbers: impl IntoIterator<Item = usize>) -> u16 {
    let mix =
        |sum: u64, number| sum.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(number as u64);
    let sum = numbers.into_iter().fold(0, mix);
    (sum ^ sum >> 16 ^ sum >> 32 ^ sum >> 48) as u16
}

pub fn is_varying(verb: Verb) -> bool {
    use Verb::*;
    matches!(verb, GatherVarying | ScatterVarying | AllgatherVarying | AllToAllVarying)
}

impl Region {
    /// The bytes at `range`, which must lie in the region.
    #[inline(always)]
    pub(super) fn at(self, range: Range<usize>) -> Self {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.end - range.start, unit: 1 }
    }
}

#[cold]
fn wrong_length(what: &str, region: Region, wanted: usize) -> String {
    format!(
        "the {what} has {} elements, and needs {}",
        region.len / region.unit,
        wanted / region.unit
    )
}

impl<'a> Work<'a> {
    #[inline(always)]
    pub fn new(verb: Verb, element: Option<Element>, input: Region, output: Region) -> Self {
        Self {
            verb,
            element,
            rule: None,
            root: 0,
            input,
            output,
            is_in_place: false,
            sends: Cow::Borrowed(&[]),
            receives: Cow::Borrowed(&[]),
            pile: std::ptr::null_mut(),
            fault: None,
            own: 0,
            size: 0,
            signature: Signature(0),
            declared: 0,
        }
    }

    /// An operation with no data.
    #[inline(always)]
    pub fn bare(verb: Verb) -> Self {
        Self::new(verb, Some(Element::U8), Region::of::<u8>(&[]), Region::of::<u8>(&[]))
    }

    /// # Safety
    /// The spans must last as long as the result is used.
    #[inline(always)]
    pub unsafe fn unbound(self) -> Work<'static> {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute::<Self, Work<'static>>(self) }
    }

    /// The same, with copies of the spans.
    pub fn into_owned(self) -> Work<'static> {
        let (sends, receives) = (self.sends.into_owned().into(), self.receives.into_owned().into());
        let Self { verb, element, rule, root, input, output, is_in_place, pile, fault, .. } = self;
        Work {
            rule,
            root,
            is_in_place,
            sends,
            receives,
            pile,
            fault,
            ..Work::new(verb, element, input, output)
        }
    }

    /// Checks the arguments of member `own` of `size`, or says what is wrong with them.
    #[inline(always)]
    pub fn resolve(&mut self, own: u32, size: u32) -> Result<(), String> {
        (self.own, self.size) = (own, size);
        if self.root >= size {
            return Err(format!("the root is {}, in a group of {size}", self.root));
        }
        let unit = self.rule.as_ref().map_or(self.input.unit, Rule::unit);
        let mut check = if self.element.is_none() { check_of([unit]) } else { 0 };
        match self.verb {
            Verb::Invalid if self.fault.is_some() => {
                return Err(self.fault.take().unwrap_or_default().into());
            }
            Verb::Barrier | Verb::Broadcast | Verb::Leave | Verb::Invalid => {
                self.declared = self.input.len
            }
            _ if self.rule.is_some() => check ^= self.resolve_reduction(unit)?,
            _ => self.resolve_movement()?,
        }
        let op = self.rule.as_ref().and_then(Rule::op);
        self.signature = Signature::new(self.verb, op, self.element, self.root as u16, check);
        Ok(())
    }

    /// Returns a check of the parts' lengths.
    #[inline(always)]
    fn resolve_reduction(&mut self, unit: usize) -> Result<u16, String> {
        self.declared = self.input.len;
        if !(Region { unit, ..self.input }).holds(self.declared) {
            return Err(format!(
                "{} bytes are no whole number of elements of {unit}",
                self.declared
            ));
        }
        let (wanted, check) = match self.verb {
            Verb::Reduce if self.own != self.root => return Ok(0),
            Verb::ReduceScatter => self.resolve_shares(unit)?,
            _ => (self.declared, 0),
        };
        if self.output.len == wanted {
            Ok(check)
        } else {
            Err(wrong_length("output", self.output, wanted))
        }
    }

    fn resolve_shares(&self, unit: usize) -> Result<(usize, u16), String> {
        if self.sends.is_empty() {
            let share = self.split_evenly("input", Region { unit, ..self.input })?;
            return Ok((share, 0));
        }
        self.check_spans("input", self.input, &self.sends)?;
        let lens = || (0..self.size).map(|member| self.share(member).len());
        if lens().sum::<usize>() != self.declared || !lens().all(|len| len.is_multiple_of(unit)) {
            return Err("the counts are not whole elements that add up to the input".into());
        }
        let is_even = lens().all(|len| len * self.size as usize == self.declared);
        Ok((self.share(self.own).len(), if is_even { 0 } else { check_of(lens()) }))
    }

    #[inline(always)]
    fn resolve_movement(&mut self) -> Result<(), String> {
        let (splits_input, splits_output) =
            (self.is_personal() && self.is_sender(self.own), self.collects());
        let has_pile = !self.pile.is_null();
        if is_varying(self.verb) {
            if splits_input {
                self.check_spans("input", self.input, &self.sends)?;
            }
            if splits_output && !has_pile {
                self.check_spans("output", self.output, &self.receives)?;
            }
        } else {
            self.declared = match self.is_personal() {
                true if splits_input => self.split_evenly("input", self.input)?,
                true => self.output.len,
                false if self.is_in_place && splits_output => {
                    self.split_evenly("output", self.output)?
                }
                false => self.input.len,
            };
            let wanted =
                self.declared.saturating_mul(if splits_output { self.size as usize } else { 1 });
            if (splits_output || splits_input && !self.is_in_place) && self.output.len != wanted {
                return Err(wrong_length("output", self.output, wanted));
            }
        }
        if self.is_in_place && splits_output {
            self.input = self.output.at(self.landing(self.own));
        } else if self.is_in_place && splits_input {
            self.output = self.input.at(self.part(self.own));
        }
        if is_varying(self.verb) {
            self.declared = match self.is_personal() {
                true if splits_input => self
                    .others()
                    .fold(self.table_bytes(), |sum, it| sum.saturating_add(self.part(it).len())),
                true => 0,
                false => self.input.len,
            };
        }
        Ok(())
    }

    fn split_evenly(&self, what: &str, region: Region) -> Result<usize, String> {
        let (size, part) = (self.size as usize, region.len / self.size as usize);
        match part * size == region.len && region.holds(part) {
            true => Ok(part),
            false => Err(format!(
                "the {what} has {} elements, which {size} members cannot share",
                region.len / region.unit
            )),
        }
    }

    fn check_spans(
        &self,
        what: &str,
        region: Region,
        spans: &[Range<usize>],
    ) -> Result<(), String> {
        if spans.len() != self.size as usize {
            return Err(format!("the {what} has {} spans, for {} members", spans.len(), self.size));
        }
        let is_bad = |span: &Range<usize>| {
            span.start > span.end || span.end.saturating_mul(region.unit) > region.len
        };
        match spans.iter().position(is_bad) {
            Some(at) => Err(format!(
                "span {at} is {:?}, in an {what} of {} elements",
                spans[at],
                region.len / region.unit
            )),
            None => Ok(()),
        }
    }

    /// Whether each receiver gets its own part of a stream.
    #[inline(always)]
    pub fn is_personal(&self) -> bool {
        use Verb::*;
        matches!(self.verb, Scatter | ScatterVarying | AllToAll | AllToAllVarying)
    }

    /// Whether this member gets something from every member.
    #[inline(always)]
    pub fn collects(&self) -> bool {
        self.collects_at(self.own)
    }

    #[inline(always)]
    pub fn collects_at(&self, member: u32) -> bool {
        match self.verb {
            Verb::Gather | Verb::GatherVarying => member == self.root,
            Verb::Allgather | Verb::AllgatherVarying | Verb::AllToAll | Verb::AllToAllVarying => {
                true
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn is_sender(&self, member: u32) -> bool {
        match self.verb {
            Verb::Broadcast | Verb::Scatter | Verb::ScatterVarying => member == self.root,
            Verb::Gather | Verb::GatherVarying => member != self.root,
            _ => true,
        }
    }

    /// The members whose data this one gets, perhaps with itself.
    #[inline(always)]
    pub fn sources(&self) -> Range<u32> {
        match self.verb {
            Verb::Broadcast | Verb::Scatter | Verb::ScatterVarying => self.root..self.root + 1,
            _ if self.collects() => 0..self.size,
            _ => 0..0,
        }
    }

    /// The other members, from the next on.
    #[inline(always)]
    pub fn others(&self) -> impl Iterator<Item = u32> + use<> {
        (self.own + 1..self.size).chain(0..self.own)
    }

    /// The length of the stream of a member that has declared `declared`.
    #[inline(always)]
    pub fn stream_len(&self, member: u32, declared: usize) -> usize {
        match self.verb {
            _ if !self.is_sender(member) => 0,
            Verb::Scatter | Verb::AllToAll => declared.saturating_mul(self.size as usize - 1),
            _ => declared,
        }
    }

    #[inline(always)]
    pub fn table_bytes(&self) -> usize {
        if is_varying(self.verb) { 8 * (self.size as usize - 1) } else { 0 }
    }

    #[inline(always)]
    fn span(&self, spans: &[Range<usize>], unit: usize, member: u32) -> Range<usize> {
        match spans.get(member as usize) {
            Some(span) => span.start * unit..span.end * unit,
            None => member as usize * self.declared..(member as usize + 1) * self.declared,
        }
    }

    /// The bytes of the input that go to `member`.
    #[inline(always)]
    pub fn part(&self, member: u32) -> Range<usize> {
        if self.is_personal() {
            self.span(&self.sends, self.input.unit, member)
        } else {
            0..self.input.len
        }
    }

    /// The bytes of the output that come from `member`.
    #[inline(always)]
    pub fn landing(&self, member: u32) -> Range<usize> {
        // SAFETY: the operation holds any pile, and has laid it out.
        match unsafe { self.pile.as_ref() } {
            _ if !self.collects() => 0..self.output.len,
            Some(pile) => pile.spans[member as usize].clone(),
            None => self.span(&self.receives, self.output.unit, member),
        }
    }

    /// The bytes of the vector that `member` combines, when all share the work.
    #[inline]
    pub fn share(&self, member: u32) -> Range<usize> {
        if !self.sends.is_empty() {
            return self.span(&self.sends, self.input.unit, member);
        }
        if self.verb == Verb::ReduceScatter {
            return member as usize * self.output.len..(member as usize + 1) * self.output.len;
        }
        let unit = self.rule.as_ref().map_or(1, Rule::unit);
        let (count, size) = (self.declared / unit, self.size as usize);
        let start = |member: usize| (count / size * member + member.min(count % size)) * unit;
        start(member as usize)..start(member as usize + 1)
    }

    /// The bytes of the combined vector that this member gets, and how many members are in it.
    #[inline(always)]
    pub fn wanted(&self) -> (Range<usize>, usize) {
        let (all, size) = (0..self.declared, self.size as usize);
        match self.verb {
            Verb::Reduce if self.own != self.root => (0..0, 0),
            Verb::ReduceScatter => (self.share(self.own), size),
            Verb::Scan => (all, self.own as usize + 1),
            Verb::ExclusiveScan => (all, self.own as usize),
            _ => (all, size),
        }
    }

    /// Fills `room` with this member's stream from `offset` on. A table must fit the first room.
    ///
    /// # Safety
    /// The input must be valid, and the stream must be that long.
    #[inline(always)]
    pub unsafe fn write_stream(&self, offset: usize, room: &mut [u8]) {
        if room.is_empty() {
        } else if self.is_personal() {
            // SAFETY: the caller's promise.
            unsafe { self.write_parts(offset, room) }
        } else {
            // SAFETY: the caller's promise.
            copy(room, unsafe { self.input.get(offset, room.len()) });
        }
    }

    #[inline(always)]
    unsafe fn write_parts(&self, offset: usize, room: &mut [u8]) {
        let (window, mut start) = (offset..offset + room.len(), self.table_bytes());
        for index in 0..self.size as usize - 1 {
            let next = self.own + 1 + index as u32;
            let part = self.part(if next < self.size { next } else { next - self.size });
            let (from, to) = (start.max(window.start), window.end.min(start + part.len()));
            if from < to {
                // SAFETY: `write_stream`'s contract, and the range lies in the part.
                let bytes = unsafe { self.input.get(part.start + from - start, to - from) };
                copy(&mut room[from - offset..to - offset], bytes);
            }
            start += part.len();
            if offset == 0 && is_varying(self.verb) {
                room[8 * index..][..8].copy_from_slice(&(start as u64).to_le_bytes());
            }
        }
    }

    /// Where this member's data lies in the stream of `sender`, of which `opening` has come.
    /// `None` if that is in a table that has not.
    #[inline(always)]
    pub fn locate(&self, sender: u32, declared: usize, opening: &[u8]) -> Option<Range<usize>> {
        if !self.is_personal() {
            return Some(0..declared);
        }
        let index =
            (if self.own > sender { self.own } else { self.own + self.size } - sender - 1) as usize;
        if !is_varying(self.verb) {
            return Some(index * declared..(index + 1) * declared);
        }
        let (table, _) = opening.get(..self.table_bytes())?.as_chunks();
        let end = |index: usize| declared.min(u64::from_le_bytes(table[index]) as usize);
        Some(index.checked_sub(1).map_or(self.table_bytes(), end)..end(index))
    }
}
