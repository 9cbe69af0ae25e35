//! What sleeping futures wait for, indexed so that an event costs no more for many than for one.

use super::Core;
use super::op::OpId;
use crate::matching::{Key, Pattern, Posted, Slot};
use foldhash::HashMap;

/// A sleeper's number.
pub type Sleeper = u32;

/// What may end a wait, apart from the upheavals that `Interests` counts.
#[derive(Clone, Copy, Debug)]
pub enum Interest {
    /// A message that the pattern accepts has been queued, or has been fetched.
    Message(Pattern),
    /// The operation has ended.
    End(OpId),
    /// The group's operation has ended.
    Task(crate::collective::TaskId),
    /// The name service has spoken.
    Names,
}

/// Where an [`Interest`] is listed.
#[derive(Clone, Copy, Debug)]
pub enum Listing {
    Message(Slot),
    End(OpId),
}

#[derive(Debug, Default)]
pub struct Interests {
    patterns: Posted,
    ends: HashMap<OpId, Sleeper>,
    /// Those whose interest has been met, and is no longer listed.
    pub due: Vec<Sleeper>,
    /// Counts the messages queued and fetched.
    pub arrivals: u64,
    /// Counts what may concern any wait: a peer has come or gone, or a mailbox has gone.
    pub upheavals: u64,
}

impl Interests {
    #[inline]
    pub(super) fn on_arrival(&mut self, key: Key) {
        self.arrivals += 1;
        if !self.patterns.is_empty() {
            self.rouse(key);
        }
    }

    /// All are told, as any of them may be dropped before it takes the message.
    #[inline(never)]
    fn rouse(&mut self, key: Key) {
        while let Some(slot) = self.patterns.find(key) {
            self.due.push(self.patterns.remove(slot));
        }
    }

    pub(super) fn on_end(&mut self, id: OpId) {
        self.due.extend(self.ends.remove(&id));
    }

    /// Takes back a listing whose sleeper has not become [due](Self::due).
    pub fn unlist(&mut self, listing: Listing, sleeper: Sleeper) {
        match listing {
            Listing::Message(slot) => _ = self.patterns.remove(slot),
            Listing::End(id) if self.ends.get(&id) == Some(&sleeper) => _ = self.ends.remove(&id),
            Listing::End(_) => {}
        }
    }
}

impl Core {
    /// Has `sleeper` become due when `interest` is met, if that is the protocol's to know.
    pub fn list(&mut self, interest: Interest, sleeper: Sleeper) -> Option<Listing> {
        match interest {
            Interest::Message(pattern) => {
                Some(Listing::Message(self.interests.patterns.push(pattern, sleeper)))
            }
            Interest::End(id) => {
                self.op(id).is_watched = true;
                self.interests.ends.insert(id, sleeper);
                Some(Listing::End(id))
            }
            Interest::Task(_) | Interest::Names => None,
        }
    }
}
