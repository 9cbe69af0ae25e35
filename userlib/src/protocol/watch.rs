//! Tells the transport which peers the waits depend on, so that their loss ends those waits even
//! where no launcher tells of it.

use super::op::State;
use super::{Core, Engine};
use crate::Gone;
use unisono_drivers::{Nanos, Transport};
use unisono_uapi::Rank;

/// Rounds are this far apart for each operation, within bounds, so that they take little time.
const ROUND_PER_OPERATION: Nanos = 20_000;
const SHORTEST_ROUND: Nanos = 100_000_000;
const LONGEST_ROUND: Nanos = 2_000_000_000;
/// A wildcard has the ranks after this one watched, up to this many.
const MOST_WATCHED_FOR_ANY: u32 = 32;
/// A dead peer's sockets close before word of its death comes. A wildcard receive waits so long for
/// that word before it takes being alone for a deadlock.
const LONGEST_DOUBT: Nanos = 500_000_000;
/// In a named job that word may never come, as a daemon forgets it in a partition or a restart. After
/// so long the peer counts as failed, which ends wildcard waits and frees its locks.
const LONGEST_UNEXPLAINED: Nanos = 5_000_000_000;

impl Core {
    /// Stops waiting to hear how peers have ended, once it is time.
    pub(super) fn settle_doubts(&mut self, now: Nanos) {
        let longest = match self.is_open {
            true => LONGEST_UNEXPLAINED,
            false if self.others_alive == 0 => LONGEST_DOUBT,
            false => return,
        };
        for index in 0..self.peers.len() {
            let doubt = &mut self.peers[index].in_doubt_until;
            *doubt = doubt.map(|until| if until == 0 { now + longest } else { until });
            if doubt.take_if(|until| now >= *until).is_some() && self.is_open {
                let cause = Gone::Broken("it has ended, and no daemon has said how".into());
                self.peer_gone(Rank(index as u32), cause);
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    pub(super) fn watch_peers(&mut self) {
        let (core, now) = (&mut self.core, self.transport.now());
        if now < core.next_watch {
            return;
        }
        core.next_watch = now
            + (core.ops.len() as Nanos * ROUND_PER_OPERATION).clamp(SHORTEST_ROUND, LONGEST_ROUND);
        core.settle_doubts(now);
        let sources = core.ops.iter().filter_map(|(_, op)| match op.state {
            State::Done(_) => None,
            State::Posted(slot) => Some(core.posted.pattern(slot).source()),
            _ => Some(Some(op.key.peer)),
        });
        let mut for_services = Vec::new();
        self.groups
            .iter()
            .for_each(|groups| groups.awaited(core, &mut |rank| for_services.push(rank)));
        for_services.extend(core.segments.awaited());
        let size = core.size;
        let mut watch = |peer: Rank| {
            let watched_at = &mut core.peers[peer.index()].watched_at;
            if peer != core.rank && std::mem::replace(watched_at, now) != now {
                self.transport.watch(peer);
            }
        };
        for_services.into_iter().for_each(&mut watch);
        let mut has_wildcard = false;
        for source in sources.chain(core.awaited.map(|pattern| pattern.source())) {
            source.map_or_else(|| has_wildcard = true, &mut watch);
        }
        if has_wildcard {
            (1..size.min(MOST_WATCHED_FOR_ANY + 1))
                .for_each(|step| watch(Rank((core.rank.0 + step) % size)));
        }
    }
}
