//! The scale, a bitmap with a bit for each member, and the ordered broadcast that it gives.

use super::{Concatenation, Group, Op};
use crate::{Plain, Result};
use unisono_uapi::Rank;

/// Which members have asked to send. All see the same, so it also fixes their order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scale(Vec<u64>);

impl Scale {
    /// The members that have set their bits, in rank order.
    pub fn speakers(&self) -> impl Iterator<Item = Rank> {
        let bits = |word: u64| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(u64::trailing_zeros)
        };
        (0..)
            .zip(&self.0)
            .flat_map(move |(at, &word)| bits(word).map(move |bit| Rank(64 * at + bit)))
    }

    /// How many speak before `member`, if it speaks.
    pub fn turn_of(&self, member: impl Into<Rank>) -> Option<usize> {
        let member = member.into();
        self.speakers().position(|speaker| speaker == member)
    }

    /// Whether nobody speaks.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }
}

/// The messages of one [`Group::speak`]. It keeps its memory for the next.
#[derive(Clone, Debug)]
pub struct Speeches<T> {
    scale: Scale,
    messages: Concatenation<T>,
}

impl<T> Default for Speeches<T> {
    fn default() -> Self {
        Self { scale: Scale::default(), messages: Concatenation::default() }
    }
}

impl<T: Plain> Speeches<T> {
    /// Each speaker and its message, in the order that all members see.
    pub fn iter(&self) -> impl Iterator<Item = (Rank, &[T])> {
        self.scale.speakers().map(|speaker| (speaker, &self.messages[speaker]))
    }
}

impl Group<'_> {
    /// Overlays a bit from each member. One round settles who sends, and in which order.
    pub fn scale(&self, wants_to_send: bool) -> Result<Scale> {
        let mut scale = Scale::default();
        self.weigh(wants_to_send, &mut scale).map(|()| scale)
    }

    fn weigh(&self, wants_to_send: bool, Scale(words): &mut Scale) -> Result<()> {
        words.clear();
        words.resize(self.members.len().div_ceil(64), 0);
        words[self.rank.index() / 64] = u64::from(wants_to_send) << (self.rank.0 % 64);
        self.allreduce_in_place(Op::Or, words)?;
        // No peer may name a member that does not exist.
        words[(self.members.len() - 1) / 64] &= u64::MAX >> (self.size().wrapping_neg() % 64);
        Ok(())
    }

    /// A totally ordered broadcast from any members to all. The scale says who speaks; if anyone
    /// does, a second round carries the lengths, and the messages with them if they are short.
    pub fn speak<T: Plain>(&self, message: Option<&[T]>, heard: &mut Speeches<T>) -> Result<()> {
        let Speeches { scale, messages } = heard;
        let result = self.weigh(message.is_some(), scale).and_then(|()| match scale.is_empty() {
            true => Ok(()),
            false => self.concat(message.unwrap_or_default(), messages),
        });
        result.inspect_err(|_| scale.0.clear())
    }
}
