//! Members that could not start a subtask. The fault may be theirs, such as a missing mount, and
//! failing is quick: unchecked, one of them would fail a whole task before the others had begun.

use crate::message::Address;
use crate::record::Ending;
use std::collections::{BTreeMap, BTreeSet};

/// How long such a member gets nothing.
const REST_BEATS: u32 = 4;
/// The fault is the subtask's once this many members could not start it.
const MOST_TRIES: usize = 5;

#[derive(Default)]
pub struct Misfits {
    /// The beats that each has rested, and whether another member has been at work meanwhile.
    resting: BTreeMap<Address, (u32, bool)>,
    /// Those that rested with nobody to take their place. Their word counts.
    unrivalled: BTreeSet<Address>,
    tried: BTreeMap<u32, BTreeSet<Address>>,
}

impl Misfits {
    pub fn is_resting(&self, member: Address) -> bool {
        self.resting.contains_key(&member)
    }

    fn note_work(&mut self, member: Address) {
        if !self.is_resting(member) {
            self.resting.values_mut().for_each(|(_, has_rival)| *has_rival = true);
        }
    }

    /// Whether a report ends its subtask. If not, another member should try.
    pub fn is_result(&mut self, member: Address, index: u32, ending: &Ending) -> bool {
        if !matches!(ending, Ending::NotRun(_)) {
            self.note_work(member);
            return true;
        }
        let tried = self.tried.entry(index).or_default();
        tried.insert(member);
        let is_result = tried.len() >= MOST_TRIES || self.unrivalled.contains(&member);
        if !is_result {
            self.resting.entry(member).or_default();
        }
        is_result
    }

    pub fn beat(&mut self, mut working: impl Iterator<Item = Address>) {
        if let Some(rival) = working.find(|&member| !self.is_resting(member)) {
            self.note_work(rival);
        }
        self.resting.retain(|&member, (beats, has_rival)| {
            *beats += 1;
            self.unrivalled.extend((*beats > REST_BEATS && !*has_rival).then_some(member));
            *beats <= REST_BEATS
        });
    }
}
