//! Pairs messages with receives, by MPI's rules.
//!
//! Both queues are lists in order of arrival, indexed lazily: an entry is hashed only when a search
//! passes over it. Traffic that matches in order never hashes, and any other order costs amortised
//! constant time.

mod chains;
mod list;
mod posted;
mod unexpected;

pub use list::Slot;
pub use posted::Posted;
pub use unexpected::Unexpected;

use crate::{Filter, Label, Source, Status};
use std::hash::{Hash, Hasher};
use unisono_uapi::{Context, Rank, Tag};

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// Its tag.
    pub tag: Tag,
    /// Its context.
    pub context: Context,
    /// The rank at the other end.
    pub peer: Rank,
}

impl Key {
    /// The key of a message to or from `peer`.
    #[inline]
    pub fn new(peer: Rank, label: Label) -> Self {
        Self { tag: label.tag, context: label.context, peer }
    }

    #[inline]
    pub(crate) fn status(self, bytes: usize) -> Status {
        Status { source: self.peer, tag: self.tag, bytes }
    }
}

impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let rest = u128::from(self.context.0) << 64 | u128::from(self.peer.0) << 96;
        hasher.write_u128(u128::from(self.tag.0) | rest);
    }
}

/// Which fields of a pattern are wildcards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape(u8);

impl Shape {
    const EXACT: Self = Self(0);
    const ANY_SOURCE: u8 = 1;
    const ANY_TAG: u8 = 2;
    const ALL: [Self; 4] = [Self(0), Self(1), Self(2), Self(3)];

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0 & 3)
    }

    /// `key` with the wildcard fields zeroed.
    #[inline]
    fn project(self, key: Key) -> Key {
        Key {
            tag: if self.0 & Self::ANY_TAG == 0 { key.tag } else { Tag(0) },
            context: key.context,
            peer: if self.0 & Self::ANY_SOURCE == 0 { key.peer } else { Rank(0) },
        }
    }
}

/// The keys that a receive accepts.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    /// Already projected.
    key: Key,
    shape: Shape,
}

impl Pattern {
    /// A pattern.
    #[inline]
    pub fn new(Source(source): Source, Filter { context, tag }: Filter) -> Self {
        let shape = u8::from(source.is_none()) * Shape::ANY_SOURCE
            + u8::from(tag.is_none()) * Shape::ANY_TAG;
        Self {
            key: Key { tag: tag.unwrap_or_default(), context, peer: source.unwrap_or_default() },
            shape: Shape(shape),
        }
    }

    /// The one source that it accepts, unless it takes any.
    #[inline]
    pub fn source(self) -> Option<Rank> {
        (self.shape.0 & Shape::ANY_SOURCE == 0).then_some(self.key.peer)
    }

    /// The context and tags that it accepts.
    pub fn filter(self) -> Filter {
        let tag = (self.shape.0 & Shape::ANY_TAG == 0).then_some(self.key.tag);
        Filter { context: self.key.context, tag }
    }

    /// Whether it accepts `key`.
    #[inline]
    pub fn accepts(self, key: Key) -> bool {
        self.shape.project(key) == self.key
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    #[derive(Clone, Debug)]
    enum Step {
        Arrive(Key),
        Receive(Pattern),
        Probe(Pattern),
        CancelReceive(usize),
        RetractMessage(usize),
    }

    fn step() -> impl Strategy<Value = Step> {
        let key = (0..3u32, 0..2u32, 0..4u64)
            .prop_map(|(peer, context, tag)| Key::new(Rank(peer), Label::new(context, tag)));
        let pattern = (key.clone(), 0..4u8).prop_map(|(key, shape)| Pattern {
            key: Shape(shape).project(key),
            shape: Shape(shape),
        });
        prop_oneof![
            6 => key.prop_map(Step::Arrive),
            5 => pattern.clone().prop_map(Step::Receive),
            2 => pattern.prop_map(Step::Probe),
            1 => any::<usize>().prop_map(Step::CancelReceive),
            1 => any::<usize>().prop_map(Step::RetractMessage),
        ]
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(1000) })]

        #[test]
        fn the_queues_agree_with_a_linear_search(steps in prop::collection::vec(step(), 0..300)) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let mut receives: Vec<(Pattern, u32, Slot)> = Vec::new();
            let mut messages: Vec<(Key, u32)> = Vec::new();
            for (id, step) in (0u32..).zip(steps) {
                match step {
                    Step::Arrive(key) => {
                        let oldest = receives.iter().position(|(pattern, ..)| pattern.accepts(key));
                        let found = posted.find(key).map(|slot| posted.remove(slot));
                        prop_assert_eq!(found, oldest.map(|at| receives.remove(at).1));
                        if found.is_none() {
                            unexpected.push(key, id);
                            messages.push((key, id));
                        }
                    }
                    Step::Receive(pattern) => {
                        let oldest = messages.iter().position(|(key, _)| pattern.accepts(*key));
                        let found = unexpected.find(pattern).map(|slot| unexpected.remove(slot));
                        prop_assert_eq!(found, oldest.map(|at| messages.remove(at)));
                        if found.is_none() {
                            receives.push((pattern, id, posted.push(pattern, id)));
                        }
                    }
                    Step::Probe(pattern) => {
                        let oldest = messages.iter().find(|(key, _)| pattern.accepts(*key));
                        prop_assert_eq!(unexpected.find(pattern).map(|slot| unexpected.get(slot)), oldest.copied());
                    }
                    Step::CancelReceive(pick) if !receives.is_empty() => {
                        let (_, id, slot) = receives.remove(pick % receives.len());
                        prop_assert_eq!(posted.remove(slot), id);
                    }
                    Step::RetractMessage(pick) if !messages.is_empty() => {
                        let (key, id) = messages.remove(pick % messages.len());
                        prop_assert!(unexpected.find_where(key, |_| false).is_none());
                        let slot = unexpected.find_where(key, |value| value == id).unwrap();
                        prop_assert_eq!(unexpected.remove(slot), (key, id));
                    }
                    _ => {}
                }
            }
        }
    }
}
