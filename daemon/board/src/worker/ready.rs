//! The subtasks that wait for a member, with those at the head of the longest chains first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub chain: Reverse<Duration>,
    pub index: u32,
    pub slots: u32,
}

#[derive(Default)]
pub struct Ready {
    by_slots: BTreeMap<u32, BTreeSet<Place>>,
}

impl Ready {
    pub fn insert(&mut self, place: Place) {
        self.by_slots.entry(place.slots).or_default().insert(place);
    }

    pub fn remove(&mut self, place: Place) {
        let Some(places) = self.by_slots.get_mut(&place.slots) else { return };
        if places.remove(&place) && places.is_empty() {
            self.by_slots.remove(&place.slots);
        }
    }

    pub fn count(&self) -> u32 {
        self.by_slots.values().map(|places| places.len() as u32).sum()
    }

    /// The slots of the narrowest.
    pub fn fewest_slots(&self) -> Option<u32> {
        self.by_slots.keys().next().copied()
    }

    /// The most pressing one that fits into `slots` and passes a test.
    pub fn best(&self, slots: u32, is_allowed: impl Fn(u32) -> bool) -> Option<Place> {
        let widths = self.by_slots.range(..=slots).map(|(_, places)| places);
        widths.filter_map(|places| places.iter().find(|it| is_allowed(it.index))).min().copied()
    }
}
