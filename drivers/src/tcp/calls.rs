//! Calling peers, for data and for tethers, and putting each connection made to its use.

use super::Tcp;
use super::door::{Errand, Failure};
use super::tether::{Holding, TetherState, Tethers};
use super::wire::Wire;
use crate::Loss;
use unisono_uapi::Rank;
use unisono_uapi::stream::{FOR_DATA, FOR_TETHER};

impl Tcp {
    /// Calls `peer` on each way that is due.
    #[cold]
    pub(crate) fn connect(&mut self, peer: Rank) {
        let now = crate::now();
        let Some(flow) = self.touch(peer) else { return };
        flow.is_caller = true;
        let due: Vec<_> = flow.redial.take_due(now).collect();
        due.into_iter().for_each(|way| self.door.dial(peer, FOR_DATA, way, &self.watcher));
        self.take_outcomes();
    }

    /// Keeps up tethers to `peer`, and with `ping` asks for an echo.
    pub(crate) fn tether(&mut self, peer: Rank, ping: bool) {
        let Some((_, ways)) = self.door.contact(peer) else { return };
        let tethers = self
            .tethers
            .entry(peer)
            .or_insert_with(|| Tethers::new(ways, self.door.is_relayed(peer)));
        tethers.keep_up(peer, ping, &mut self.door, &self.watcher);
        self.take_outcomes();
    }

    pub(crate) fn tether_state(&mut self, peer: Rank) -> TetherState {
        let nothing = TetherState { holding: Holding::Nothing, has_echoed: false };
        self.tethers.get_mut(&peer).map_or(nothing, Tethers::state)
    }

    pub(super) fn take_outcomes(&mut self) {
        while let Some((Errand { peer, purpose, way }, result)) = self.door.outcomes.pop() {
            let Some((_, ways)) = self.door.contact(peer) else { continue };
            if purpose == FOR_TETHER {
                let tethers = self
                    .tethers
                    .entry(peer)
                    .or_insert_with(|| Tethers::new(ways, self.door.is_relayed(peer)));
                match (result, way) {
                    (Ok(socket), _) => tethers.on_open(peer, way, socket, &self.watcher),
                    (Err(failure), Some(way)) => tethers.on_failure(way, failure, &self.watcher),
                    (Err(_), None) => {}
                }
                continue;
            }
            self.touch(peer);
            let Some(flow) = self.flows[peer.index()].as_deref_mut() else { continue };
            match result {
                Ok(socket) => {
                    flow.add_wire(Wire::new(peer, socket, way, &self.watcher), &self.watcher)
                }
                Err(Failure::Exhausted(errno)) if flow.wires.is_empty() && flow.has_unsent() => {
                    let why = format!("no connection can be opened: {errno}; see `ulimit -n`");
                    self.losses.push((peer, Loss::Broken(why)));
                }
                Err(_) => way.into_iter().for_each(|way| flow.on_failed_call(way)),
            }
        }
    }
}
