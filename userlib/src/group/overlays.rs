//! The module's further ways to overlay, each made of sums and extremes.

use super::{Call, Group, Number, Op, Operator, Pending};
use crate::Result;
use unisono_uapi::Rank;
use zerocopy::FromBytes;

/// The bits of one digit of an id, so that its scale is one word.
const DIGIT_BITS: u32 = 6;

/// How a member marks its part of a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// It is added.
    Plus,
    /// It is subtracted.
    Minus,
}

/// A member's hold on a split barrier. Dropping it lets go.
#[derive(Debug)]
#[must_use = "dropping it lets go at once"]
pub struct Busy<'g, 'e>(&'g Group<'e>);

impl<'e> Busy<'_, 'e> {
    /// Lets go without waiting. The result ends when the last member has let go.
    pub fn release(self) -> Pending<'e> {
        std::mem::ManuallyDrop::new(self).0.start(Call::barrier())
    }
}

impl Drop for Busy<'_, '_> {
    fn drop(&mut self) {
        drop(self.0.start(Call::barrier()));
    }
}

impl<'e> Group<'e> {
    /// Holds "busy" while this member works. Letting go is its part of a barrier.
    pub fn busy(&self) -> Busy<'_, 'e> {
        Busy(self)
    }

    /// Replaces `data` by the sum of all members', each with its sign. Integers wrap.
    pub fn signed_sum<T: Number>(&self, sign: Sign, data: &mut [T]) -> Result<()> {
        if sign == Sign::Minus {
            data.iter_mut().for_each(|element| *element = element.negated());
        }
        self.allreduce_in_place(Op::Sum, data)
    }

    /// For each element, the least of all members' and the lowest rank that has it.
    pub fn min_with_rank<T: Number>(&self, input: &[T]) -> Result<Vec<(T, Rank)>> {
        self.extremes(Op::MinAt, input)
    }

    /// For each element, the greatest of all members' and the lowest rank that has it.
    pub fn max_with_rank<T: Number>(&self, input: &[T]) -> Result<Vec<(T, Rank)>> {
        self.extremes(Op::MaxAt, input)
    }

    fn extremes<T: Number>(&self, op: Op, input: &[T]) -> Result<Vec<(T, Rank)>> {
        let half = size_of::<T>().max(size_of::<u32>());
        let mut pairs = vec![0; 2 * half * input.len()];
        for (pair, value) in pairs.chunks_exact_mut(2 * half).zip(input) {
            pair[..size_of::<T>()].copy_from_slice(value.as_bytes());
            pair[half..][..4].copy_from_slice(&self.rank.0.to_ne_bytes());
        }
        self.allreduce_in_place(Operator::on_bytes(op, T::ELEMENT), &mut pairs)?;
        let read = |pair: &[u8]| {
            Some((
                T::read_from_prefix(pair).ok()?.0,
                Rank(u32::read_from_prefix(&pair[half..]).ok()?.0),
            ))
        };
        Ok(pairs.chunks_exact(2 * half).filter_map(read).collect())
    }

    /// The number of members that take part.
    pub fn count(&self, takes_part: bool) -> Result<u32> {
        let mut count = [takes_part.into()];
        self.allreduce_in_place(Op::Sum, &mut count).map(|()| count[0])
    }

    /// How many members have made each of so many `choices`. One that names none of them abstains.
    pub fn vote(&self, choice: Option<usize>, choices: usize) -> Result<Vec<u32>> {
        let mut votes: Vec<_> = (0..choices).map(|it| u32::from(Some(it) == choice)).collect();
        self.allreduce_in_place(Op::Sum, &mut votes).map(|()| votes)
    }

    /// Counts all members' `values` into the bins that rising `edges` make: below the first, from
    /// each up to the next, and from the last on. A NaN is in none.
    pub fn histogram<T: Number>(&self, values: &[T], edges: &[T]) -> Result<Vec<u64>> {
        let mut bins = vec![0; edges.len() + 1];
        if !edges.is_sorted() {
            return self
                .run(Call::refused("the edges of a histogram must rise".into()))
                .map(|()| bins);
        }
        for value in values.iter().filter(|value| value.partial_cmp(value).is_some()) {
            bins[edges.partition_point(|edge| edge <= value)] += 1;
        }
        self.allreduce_in_place(Op::Sum, &mut bins).map(|()| bins)
    }

    /// Elects the candidate with the greatest id, and of equals the lowest rank. A member with no
    /// id only listens. Nobody need be appointed to run it.
    ///
    /// Each round overlays one digit of the ids, and those that see a greater one withdraw.
    pub fn elect(&self, id: Option<u64>) -> Result<Option<Rank>> {
        let rank_bits = u32::BITS - (self.size() - 1).leading_zeros();
        let rank_mask = (1u128 << rank_bits) - 1;
        let mut own =
            id.map(|id| u128::from(id) << rank_bits | !u128::from(self.rank.0) & rank_mask);
        let mut winner = 0;
        for place in (0..(u64::BITS + rank_bits).div_ceil(DIGIT_BITS)).rev() {
            let digit = own.map(|own| (own >> (place * DIGIT_BITS)) as u32 % (1 << DIGIT_BITS));
            let mut scale = [digit.map_or(0, |digit| 1u64 << digit)];
            self.allreduce_in_place(Op::Or, &mut scale)?;
            let Some(greatest) = scale[0].checked_ilog2() else { return Ok(None) };
            own = own.filter(|_| digit == Some(greatest));
            winner = winner << DIGIT_BITS | u128::from(greatest);
        }
        Ok(Some(Rank((!winner & rank_mask) as u32)).filter(|winner| winner.0 < self.size()))
    }
}
