//! Tells the transport which peers the waits depend on, so that their loss ends those waits even
//! where no launcher tells of it.

use super::Engine;
use super::op::State;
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

impl<T: Transport> Engine<T> {
    pub(super) fn watch_peers(&mut self) {
        let (core, now) = (&mut self.core, self.transport.now());
        if now < core.next_watch {
            return;
        }
        core.next_watch = now
            + (core.ops.len() as Nanos * ROUND_PER_OPERATION).clamp(SHORTEST_ROUND, LONGEST_ROUND);
        for peer in core.peers.iter_mut().take_while(|_| core.others_alive == 0) {
            let until = |until| if until == 0 { now + LONGEST_DOUBT } else { until };
            peer.in_doubt_until = peer.in_doubt_until.map(until).filter(|&until| now < until);
        }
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
