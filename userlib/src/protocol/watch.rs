//! Tells the transport which peers the waits depend on, so that their loss ends those waits even
//! where no launcher tells of it.

use super::Engine;
use super::op::State;
use unisono_drivers::{Nanos, Transport};
use unisono_uapi::Rank;

const ROUND: Nanos = 100_000_000;
/// Operations looked at in a round. One that waits for long comes to be among them.
const MOST_OPERATIONS: usize = 256;
/// A wildcard has the ranks after this one watched, up to this many.
const MOST_WATCHED_FOR_ANY: u32 = 32;

impl<T: Transport> Engine<T> {
    pub(super) fn watch_peers(&mut self) {
        let (core, now) = (&mut self.core, self.transport.now());
        if now < core.next_watch {
            return;
        }
        core.next_watch = now + ROUND;
        let sources = core.ops.iter().filter_map(|(_, op)| match op.state {
            State::Done(_) => None,
            State::Posted(slot) => Some(core.posted.pattern(slot).source()),
            _ => Some(Some(op.key.peer)),
        });
        let mut watched = [None; MOST_OPERATIONS + 1 + MOST_WATCHED_FOR_ANY as usize];
        let sources = sources.take(MOST_OPERATIONS).chain(core.awaited.map(|it| it.source()));
        let mut has_wildcard = false;
        for (slot, source) in watched.iter_mut().zip(sources) {
            *slot = source;
            has_wildcard |= source.is_none();
        }
        let size = core.peers.len() as u32;
        for (slot, step) in watched[MOST_OPERATIONS + 1..].iter_mut().zip(1..size) {
            *slot = has_wildcard.then(|| Rank((core.rank.0 + step) % size));
        }
        watched.sort_unstable();
        watched
            .chunk_by(PartialEq::eq)
            .filter_map(|run| run[0])
            .filter(|&peer| peer != core.rank)
            .for_each(|peer| self.transport.watch(peer));
    }
}
