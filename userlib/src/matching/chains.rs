//! A hash index over a list: for each key, its entries in order.

use super::Key;
use super::list::{NONE, Slot};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use std::hash::BuildHasher;

/// A place in a circular chain.
#[derive(Clone, Copy, Debug)]
struct Link {
    previous: Slot,
    next: Slot,
}

const UNLINKED: Link = Link { previous: NONE, next: NONE };

/// The table holds only each chain's first slot. Keys stay in the list, behind `key_of`.
#[derive(Debug, Default)]
pub struct Chains {
    firsts: HashTable<Slot>,
    links: Vec<Link>,
    hasher: RandomState,
}

impl Chains {
    #[inline]
    pub fn contains(&self, slot: Slot) -> bool {
        self.links.get(slot as usize).is_some_and(|link| link.next != NONE)
    }

    #[inline]
    pub fn first(&self, key: Key, key_of: impl Fn(Slot) -> Key) -> Option<Slot> {
        if self.firsts.is_empty() {
            return None;
        }
        self.firsts.find(self.hasher.hash_one(key), |&slot| key_of(slot) == key).copied()
    }

    /// The chain that starts at `first`, from both ends inwards, as cancellations favour the ends.
    pub fn outside_in(&self, first: Slot) -> impl Iterator<Item = Slot> {
        let ends = (first, self.links[first as usize].previous);
        let inward = |&(front, back): &(Slot, Slot)| {
            let next = self.links[front as usize].next;
            (front != back && next != back).then(|| (next, self.links[back as usize].previous))
        };
        std::iter::successors(Some(ends), inward).flat_map(<[Slot; 2]>::from)
    }

    #[inline]
    pub fn append(&mut self, slot: Slot, key_of: impl Fn(Slot) -> Key) {
        if self.links.len() <= slot as usize {
            self.links.resize(slot as usize + 1, UNLINKED);
        }
        let key = key_of(slot);
        let hash_of = |&slot: &Slot| self.hasher.hash_one(key_of(slot));
        self.links[slot as usize] =
            match self.firsts.entry(hash_of(&slot), |&s| key_of(s) == key, hash_of) {
                Entry::Vacant(entry) => {
                    entry.insert(slot);
                    Link { previous: slot, next: slot }
                }
                Entry::Occupied(entry) => {
                    let first = *entry.get();
                    let last = std::mem::replace(&mut self.links[first as usize].previous, slot);
                    self.links[last as usize].next = slot;
                    Link { previous: last, next: first }
                }
            };
    }

    #[inline]
    pub fn unlink(&mut self, slot: Slot, key: Key) {
        let Link { previous, next } = self.links[slot as usize];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        self.links[slot as usize] = UNLINKED;
        if let Ok(mut entry) =
            self.firsts.find_entry(self.hasher.hash_one(key), |&first| first == slot)
        {
            if next == slot {
                entry.remove();
            } else {
                *entry.get_mut() = next;
            }
        }
    }
}
