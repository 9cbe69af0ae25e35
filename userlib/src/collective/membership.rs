//! Making groups, leaving them, and shrinking them. Each member works out a new group's id and
//! wiring by itself, so making one waits for nobody.

use super::circle::{Circle, End, Route};
use super::{CircleId, Groups, Task, Work};
use crate::protocol::{Core, Engine};
use crate::rounds::{Circuit, NoMajority, Tree};
use crate::{Error, Result};
use std::sync::Arc;
use unisono_drivers::module::{Board, Outlet};
use unisono_drivers::{Flush, Transport};
use unisono_uapi::Rank;
use unisono_uapi::frame::Location;
use unisono_uapi::group::{self, Head, Topic, Verb};
use zerocopy::IntoBytes;

const WORLD: u64 = 0;
const SUCCESSOR: u64 = 1;
/// The boards that one rank makes at a time. Further groups use notes.
const MOST_BOARDS: usize = 256;

/// A number that stands for a list of numbers.
pub fn mix(numbers: impl IntoIterator<Item = u64>) -> u64 {
    // SplitMix64's finaliser, which every release and processor computes alike.
    numbers.into_iter().fold(0, |state: u64, number| {
        let mixed = (state ^ number).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    })
}

/// Where a new group's modules go.
#[derive(Clone, Copy, Debug)]
pub enum Layout<'a> {
    /// A board on one host, and else a module for each host, for each network, and above them.
    ByHost,
    /// A board on one host, and else one module for all.
    Flat,
    /// A module for each cluster. Each level has every member's cluster, the smallest first.
    Clusters(&'a [Vec<u32>]),
    /// Nowhere.
    Exchange,
    /// Where they are in the group that it is made from, which has the same members.
    Same,
}

/// What the survivors of a group have agreed.
#[derive(Debug)]
pub struct Survivors {
    /// Their new group.
    pub circle: CircleId,
    /// Their ranks in the old group.
    pub members: Vec<u32>,
    /// The operations that all of them, and any of them, have completed.
    pub by_all: u64,
    pub by_any: u64,
}

impl Circle {
    /// Takes the route that the first member has chosen, once its word has come.
    #[cold]
    pub(super) fn decide_route(&mut self, core: &mut Core) {
        let (first, size) = (self.circuit.members[0], self.circuit.members.len());
        match core.switchboard.board(self.id) {
            Some(place) if place == Location::default() => {
                self.route = Route::Notes;
                core.switchboard.wire(self.id);
            }
            Some(Location { segment, offset }) => {
                let segment = core.heap.segment(segment.get());
                match segment.and_then(|it| Board::join(it, offset.get(), size, self.own as usize))
                {
                    Some(board) => self.route = Route::Board(board),
                    None => {
                        core.switchboard
                            .faults
                            .push((first, "it named a board that does not exist"));
                        self.end = Some(End::Lost(first));
                    }
                }
            }
            None if core.switchboard.is_gone(self.id, first) => self.end = Some(End::Lost(first)),
            None => {}
        }
    }
}

impl Groups {
    /// A number that `rank` shares with those of its host. In a named job that is not known.
    pub fn host_of(&self, rank: Rank) -> u32 {
        self.hosts.get(rank.index()).copied().unwrap_or(rank.0)
    }

    /// A group's members, and this rank's place among them.
    pub fn circuit(&self, key: CircleId) -> (&Arc<Circuit>, u32) {
        (&self.circles[key].circuit, self.circles[key].own)
    }

    /// The operations started in a group.
    pub fn started(&self, key: CircleId) -> u64 {
        self.circles[key].started
    }

    /// An id that differs for each time that `label` is used on `parent`.
    pub fn count_offspring(&mut self, parent: CircleId, label: u64) -> u64 {
        let circle = &mut self.circles[parent];
        let count = circle.offspring.entry(label).or_default();
        *count += 1;
        mix([circle.id, label, *count])
    }

    /// The last round is over, or will never be.
    pub(super) fn conclude_leaving(&mut self, key: CircleId, core: &mut Core) {
        let circle = &mut self.circles[key];
        let mut is_in_order = circle.end.is_none();
        if let Route::Board(board) = std::mem::replace(&mut circle.route, Route::Closed) {
            circle.wake(&board, usize::MAX, core);
            self.boards -= usize::from(circle.own == 0);
            is_in_order = true;
        }
        circle.end.get_or_insert(End::Left(Rank(circle.own)));
        if circle.is_dropped {
            core.switchboard.close(circle.id, is_in_order);
            self.by_id.remove(&circle.id);
            self.circles.remove(key);
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Says which host each rank is on. The peers after them are modules in daemons, and this may
    /// be one.
    pub fn place(&mut self, hosts: Vec<u32>) {
        let daemons = self.core.count_as_daemons_from(hosts.len() as u32);
        let groups = self.groups();
        (groups.hosts, groups.daemons) = (hosts, daemons);
    }

    /// Says which ranks are in the same networks, in a job that has gateways between some.
    pub fn place_in_zones(&mut self, zones: Vec<u32>) {
        self.groups().zones = zones;
    }

    /// The group of all ranks that started together.
    pub fn world(&mut self) -> CircleId {
        self.groups().by_id.get(&WORLD).copied().unwrap_or_else(|| {
            let Core { rank, size, .. } = self.core;
            let members = if self.core.is_guest() { rank.0..rank.0 + 1 } else { 0..size };
            let members = members.map(Rank).collect();
            self.open_circle(WORLD, members, Layout::ByHost, None)
        })
    }

    /// A group of `members`, with this rank among them. They must all have made as many from
    /// `parent` with this `label` before.
    pub fn derive(
        &mut self,
        parent: CircleId,
        label: u64,
        members: Arc<[Rank]>,
        layout: Layout<'_>,
    ) -> CircleId {
        let id = self.groups().count_offspring(parent, label);
        let same =
            matches!(layout, Layout::Same).then(|| self.groups().circles[parent].circuit.clone());
        self.open_circle(id, members, layout, same)
    }

    /// Opens the group `id`, on the `same` circuit as another or on a new one.
    pub fn open_circle(
        &mut self,
        id: u64,
        members: Arc<[Rank]>,
        layout: Layout<'_>,
        same: Option<Arc<Circuit>>,
    ) -> CircleId {
        let (rank, size) = (self.core.rank, members.len() as u32);
        let own = members.iter().position(|&it| it == rank).expect("callers check it") as u32;
        let groups = self.groups();
        let circuit = same.unwrap_or_else(|| {
            let hosts: Vec<_> = members.iter().map(|&member| groups.host_of(member)).collect();
            let tree = match layout {
                Layout::Flat => Tree::flat(size),
                Layout::Exchange => Tree::exchange(size),
                Layout::Clusters(levels) => {
                    Tree::of_clusters(size, levels.iter().map(Vec::as_slice))
                }
                Layout::ByHost | Layout::Same => {
                    let zone = |member: &Rank| groups.zones.get(member.index()).map_or(0, |it| *it);
                    Tree::of_clusters(size, [&hosts[..], &Vec::from_iter(members.iter().map(zone))])
                }
            };
            let is_on_one_host = hosts.iter().all(|&host| host == hosts[0]);
            let may_use_board = is_on_one_host
                && matches!(layout, Layout::ByHost | Layout::Flat)
                && (2..=Board::MOST_MEMBERS).contains(&members.len());
            let daemons = if is_on_one_host { &[][..] } else { &groups.daemons };
            Arc::new(Circuit::new(members, tree, daemons, may_use_board))
        });
        self.core.switchboard.open(id, own, circuit.clone());
        let route = match own {
            _ if !circuit.may_use_board => Route::Notes,
            0 => self.offer_board(id, &circuit.members).map_or(Route::Notes, Route::Board),
            _ => Route::Undecided,
        };
        if matches!(route, Route::Notes) {
            self.core.switchboard.wire(id);
        }
        let groups = self.groups();
        let key = groups.circles.insert(Circle::new(id, own, circuit, route));
        groups.by_id.insert(id, key);
        groups.poll(key);
        self.advance_groups(Flush::All);
        key
    }

    /// Makes a board if it can, and tells the other members either way.
    fn offer_board(&mut self, id: u64, members: &[Rank]) -> Option<Board> {
        let has_room = self.groups().boards < MOST_BOARDS;
        let is_shared = members.iter().all(|&member| self.transport.shares_memory(member));
        let board = (has_room && is_shared)
            .then(|| Board::create(&mut self.core.heap, members.len()).ok())
            .flatten();
        self.groups().boards += usize::from(board.is_some());
        let place = board.as_ref().map(Board::place);
        let location = place.map(|(segment, offset)| Location {
            segment: segment.id().into(),
            offset: offset.into(),
        });
        let mail = &mut self.core.switchboard.mail;
        for &member in &members[1..] {
            mail.emit(
                member,
                Head::new(Topic::Board, id, 0, 0),
                location.unwrap_or_default().as_bytes(),
            );
            mail.enclose(place.map(|(segment, _)| segment.clone()));
        }
        board
    }

    /// Has this member's next round tell the others that it takes part in no more.
    pub fn leave(&mut self, key: CircleId, is_dropped: bool) {
        let groups = self.groups();
        let circle = &mut groups.circles[key];
        circle.is_dropped = is_dropped;
        if !std::mem::replace(&mut circle.is_leaving, true) {
            let id = groups.enqueue(key, Work::bare(Verb::Leave));
            groups.orphan(id, Box::new(()));
        }
        groups.poll(key);
        self.advance_groups(Flush::All);
    }

    /// Leaves every group, so that two closing ranks do not wait for each other's operations.
    pub fn leave_all(&mut self) {
        while let Some((key, _)) = self.groups().circles.iter().find(|(_, it)| !it.is_leaving) {
            self.leave(key, false);
        }
    }

    /// Takes part in shrinking a group, which it [leaves](Self::leave). Returns the outcome, once
    /// there is one.
    pub fn shrink(&mut self, key: CircleId) -> Option<Result<Survivors>> {
        let groups = self.groups();
        let circle = &groups.circles[key];
        let (id, own, circuit) = (circle.id, circle.own, circle.circuit.clone());
        let size = circuit.size();
        if circle.has_shrunk {
            return Some(Err(Error::BadCall("the group has been shrunk already".into())));
        }
        if !circle.is_leaving {
            let tasks = groups.common.tasks.iter().map(|(_, task)| task);
            // A transfer may outlive its group, whose key another then gets.
            let is_ours = |task: &Task| {
                task.circle == key && task.schedule.as_ref().is_none_or(|it| it.group == id)
            };
            let unfinished = tasks.filter(|task| !task.is_done && is_ours(task));
            let completed = unfinished
                .map(|task| task.number)
                .fold(circle.started.min(circle.first_lost), u64::min);
            self.core.switchboard.convene_shrink(id, group::encode(&completed));
            self.leave(key, false);
        }
        let outcome = self.core.switchboard.shrunk(id)?.clone();
        let successor = mix([id, SUCCESSOR]);
        let outcome = outcome.and_then(|minutes| {
            let members: Vec<_> = minutes.iter().map(|entry| entry.0).collect();
            let is_sound = members.is_sorted_by(|a, b| a < b) && members.last() < Some(&size);
            if !is_sound || !members.contains(&own) {
                return Err(NoMajority { reached: size.saturating_sub(members.len() as u32) });
            }
            let counts = minutes.iter().map(|entry| group::decode(&entry.1).unwrap_or(0));
            let (by_all, by_any) = (counts.clone().min().unwrap_or(0), counts.max().unwrap_or(0));
            let ranks = members.iter().map(|&member| circuit.members[member as usize]).collect();
            let circle = self.open_circle(successor, ranks, Layout::ByHost, None);
            Ok(Survivors { circle, members, by_all, by_any })
        });
        self.groups().circles[key].has_shrunk = true;
        Some(outcome.map_err(|NoMajority { reached }| {
            // Others may yet carry a proposal that lists this member.
            let daemon = self.groups().daemons.first().copied();
            self.core.switchboard.stay_away(successor, &circuit.members, daemon);
            self.advance_groups(Flush::All);
            Error::NoMajority { reached, size }
        }))
    }
}
