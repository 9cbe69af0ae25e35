//! What groups wait for: to be woken by it, to learn of its loss, and to tell `unisono status`.

use super::circle::{Circle, Route};
use super::{CircleId, Groups, disagreement};
use crate::protocol::{Core, Engine};
use crate::rounds::Uplink;
use unisono_drivers::{Nanos, Transport};
use unisono_uapi::Rank;
use unisono_uapi::status::{GroupReport, MAX_GROUPS_LISTED, MAX_OPERATIONS_LISTED};

/// A sleeper looks at a board again this soon after asking to be woken.
const FIRST_SLEEP: Nanos = 1_000_000;

impl Circle {
    fn awaited(&self, core: &Core, each: &mut dyn FnMut(Rank)) {
        match &self.route {
            _ if self.queue.is_empty() => {}
            Route::Undecided => each(self.circuit.members[0]),
            Route::Board(board) => self.missing(board).for_each(each),
            Route::Notes | Route::Closed => core.switchboard.awaited(self.id, each),
        }
    }
}

impl Groups {
    /// Shows `each` the ranks whose loss would end a wait.
    pub fn awaited(&self, core: &Core, each: &mut dyn FnMut(Rank)) {
        self.circles.iter().for_each(|(_, circle)| circle.awaited(core, each));
        core.switchboard.unattended().for_each(|group| core.switchboard.awaited(group, each));
    }

    /// The groups in use, starting with those that wait.
    pub fn report(&self, core: &Core) -> Vec<GroupReport> {
        let live = || self.circles.iter().map(|(_, circle)| circle).filter(|it| !it.is_dropped);
        let circles =
            live().filter(|it| !it.queue.is_empty()).chain(live().filter(|it| it.queue.is_empty()));
        circles.take(MAX_GROUPS_LISTED).map(|circle| self.describe(circle, core)).collect()
    }

    pub fn report_on(&self, key: CircleId, core: &Core) -> GroupReport {
        self.describe(&self.circles[key], core)
    }

    fn describe(&self, circle: &Circle, core: &Core) -> GroupReport {
        let mut awaited = Vec::new();
        circle.awaited(core, &mut |rank| awaited.push(rank));
        awaited.retain(|&rank| rank != core.rank && rank.0 < core.size);
        awaited.truncate(MAX_OPERATIONS_LISTED);
        let oldest = circle.queue.front().map(|&id| self.common.tasks[id].work.verb);
        GroupReport {
            id: circle.id,
            size: circle.circuit.size(),
            rank: Rank(circle.own),
            paths: circle.paths,
            takeovers: core.switchboard.epoch(circle.id).into(),
            waiting_in: oldest.map(disagreement::name),
            awaited,
        }
    }

    /// Where each member's contributions go. On a board, nowhere.
    pub fn uplinks(&self, key: CircleId, core: &Core) -> Vec<Uplink> {
        let circle = &self.circles[key];
        match circle.route {
            Route::Notes => circle.circuit.uplinks(core.switchboard.epoch(circle.id)),
            _ => vec![Uplink::None; circle.circuit.members.len()],
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Like [`Transport::arm`], and has the end of a round on a board wake this rank too.
    pub fn arm(&mut self) -> Option<Nanos> {
        let mut longest = self.transport.arm();
        let is_owner_away = self.core.is_owner_away;
        let Groups { circles, polled, common, .. } = self.groups();
        for circle in polled.iter().map(|&key| &circles[key]) {
            let (Route::Board(board), Some(&id)) = (&circle.route, circle.queue.front()) else {
                continue;
            };
            if is_owner_away && common.tasks[id].calls_back() {
                continue;
            }
            let is_new = board.request_wake(circle.taken);
            let limit = if board.is_complete(circle.taken, &mut 0) {
                Some(0)
            } else {
                is_new.then_some(FIRST_SLEEP)
            };
            longest = longest.into_iter().chain(limit).min();
        }
        longest
    }
}
