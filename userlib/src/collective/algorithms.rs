//! How the hosts move and combine data that is too long for a module, as lists of steps.
//!
//! For long data each member sends and receives about the least that it can. Every reduction
//! combines in the tree of [`overlay`](unisono_drivers::module::overlay).

use super::pile::Pile;
use super::task::Task;
use super::work::{Work, is_varying};
use crate::protocol::Region;
use std::ops::Range;
use unisono_uapi::group::Verb;

/// With less than this for each member, fewer messages beat fewer bytes.
const SHORTEST_SHARE: usize = 16 << 10;
/// Longer blocks go round a ring, which keeps every link evenly busy.
const LONGEST_DOUBLED: usize = 64 << 10;
/// In a group this small, sending to all at once crowds no link.
const MOST_DIRECT: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Send(u32, Region),
    Receive(u32, Region),
    /// For all sends and receives so far.
    Wait,
    Combine {
        out: Region,
        left: Region,
        right: Region,
    },
    Copy {
        out: Region,
        from: Region,
    },
}

struct Plan<'a> {
    work: &'a Work<'static>,
    own: u32,
    size: u32,
    steps: Vec<Step>,
}

/// The steps of `task` after its opening. They may use `spare`.
pub fn steps_of(task: &Task, spare: &mut Pile) -> Vec<Step> {
    let work = &task.work;
    let mut plan = Plan { work, own: work.own, size: work.size, steps: Vec::new() };
    let is_long = work.declared / work.size as usize >= SHORTEST_SHARE;
    // The busiest member passes on about `size` vectors then, and else 4 in `2 * size` messages.
    let is_scanned_whole = work.declared.saturating_mul((work.size as usize).saturating_sub(4))
        <= 2 * work.size as usize * SHORTEST_SHARE;
    match work.verb {
        Verb::Broadcast if is_long && work.size > 2 => plan.scatter_and_allgather(),
        Verb::Broadcast => plan.spread(work.root, work.output),
        Verb::Allgather if work.declared < LONGEST_DOUBLED => plan.allgather_by_doubling(),
        Verb::AllgatherVarying if work.size <= MOST_DIRECT => plan.deliver(task),
        Verb::Allgather | Verb::AllgatherVarying => plan.allgather(task),
        Verb::Scan | Verb::ExclusiveScan if is_scanned_whole => plan.scan_whole(spare),
        Verb::Allreduce if work.size == 2 && !is_long => {
            let vectors = plan.trade(|_| 0..work.declared, spare);
            plan.combine(vectors, work.output);
        }
        Verb::Reduce | Verb::Allreduce if !is_long => plan.reduce_by_tree(spare),
        _ if work.rule.is_some() => plan.reduce_by_shares(spare),
        _ => plan.deliver(task),
    }
    plan.steps.push(Step::Wait);
    plan.steps
}

impl Plan<'_> {
    fn send(&mut self, to: u32, data: Region) {
        self.steps.extend((data.len > 0).then_some(Step::Send(to, data)));
    }

    fn receive(&mut self, from: u32, room: Region) {
        self.steps.extend((room.len > 0).then_some(Step::Receive(from, room)));
    }

    /// Each part goes straight to its receiver. An empty one goes too, so that its length is checked.
    fn deliver(&mut self, task: &Task) {
        let work = self.work;
        self.steps.extend(task.intakes.iter().map(|it| Step::Receive(it.member, it.into)));
        if !work.is_carried(work.stream_len(self.own, work.declared)) {
            let receivers = work.others().filter(|&it| work.is_personal() || work.collects_at(it));
            self.steps.extend(receivers.map(|it| Step::Send(it, work.input.at(work.part(it)))));
        }
    }

    /// Passes each member's block round a ring. Those that are `None` need not go.
    fn ring(&mut self, block: impl Fn(u32) -> Option<Region>, skipped: Option<u32>) {
        let (own, size) = (self.own, self.size);
        let (before, next) = ((own + size - 1) % size, (own + 1) % size);
        for step in 0..size - 1 {
            let leaving = (own + size - step) % size;
            let coming = block((leaving + size - 1) % size).filter(|_| skipped != Some(own));
            self.steps.extend(coming.map(|room| Step::Receive(before, room)));
            let leaving = block(leaving).filter(|_| skipped != Some(next));
            self.steps.extend(leaving.map(|data| Step::Send(next, data)));
            self.steps.push(Step::Wait);
        }
    }

    fn allgather(&mut self, task: &Task) {
        let (work, intakes) = (self.work, &task.intakes);
        let block = |member| match member == work.own {
            true => (!work.is_carried(work.declared)).then_some(work.input),
            false => intakes
                .binary_search_by_key(&member, |it| it.member)
                .ok()
                .map(|at| intakes[at].into),
        };
        debug_assert!(is_varying(work.verb) || block(self.own).is_some());
        self.ring(block, None);
    }

    /// The two subtrees that join at each level of the tree, from the leaves up: first the one that
    /// has this member.
    fn joins(&self) -> impl Iterator<Item = [Range<u32>; 2]> + use<> {
        let (own, size) = (self.own, self.size);
        let subtree =
            move |member, width| member / width * width..size.min((member / width + 1) * width);
        let widths = (0..).map(|level| 1 << level).take_while(move |&width| width < size);
        widths
            .map(move |width| [subtree(own, width), subtree(own ^ width, width)])
            .filter(|[_, theirs]| !theirs.is_empty())
    }

    /// At each level, both subtrees trade all their blocks. The smaller one's members take turns.
    fn allgather_by_doubling(&mut self) {
        let (work, own) = (self.work, self.own);
        let blocks = |members: &Range<u32>| {
            work.output.at(work.landing(members.start).start..work.landing(members.end - 1).end)
        };
        for [ours, theirs] in self.joins() {
            let place = (own - ours.start) as usize;
            self.receive(theirs.start + (place % theirs.len()) as u32, blocks(&theirs));
            let data = if ours.len() == 1 { work.input } else { blocks(&ours) };
            theirs.skip(place).step_by(ours.len()).for_each(|member| self.send(member, data));
            self.steps.push(Step::Wait);
        }
    }

    fn scatter_and_allgather(&mut self) {
        let work = self.work;
        let share = |member| work.output.at(work.share(member));
        match self.own == work.root {
            true => work.others().for_each(|member| self.send(member, share(member))),
            false => self.steps.extend([Step::Receive(work.root, share(self.own)), Step::Wait]),
        }
        self.ring(|member| Some(share(member)), Some(work.root));
    }

    /// A broadcast down a binomial tree.
    fn spread(&mut self, root: u32, data: Region) {
        let (size, place) = (self.size, (self.own + self.size - root) % self.size);
        let reach = if place == 0 { size.next_power_of_two() } else { 1 << place.trailing_zeros() };
        if place > 0 {
            self.receive((place - reach + root) % size, data);
            self.steps.push(Step::Wait);
        }
        for child in
            (0..reach.ilog2()).rev().map(|level| place + (1 << level)).filter(|&it| it < size)
        {
            self.send((child + root) % size, data);
        }
    }

    /// A reduction up the tree itself. A subtree's sum is with the root, or else with its first member.
    fn reduce_by_tree(&mut self, spare: &mut Pile) {
        let (work, own) = (self.work, self.own);
        let [room, other] = [0, 1].map(rooms(spare, 2, work.declared));
        let holder = |it: &Range<u32>| if it.contains(&work.root) { work.root } else { it.start };
        let mut sum = work.input;
        for [ours, theirs] in self.joins() {
            let (partner, is_left) = (holder(&theirs), ours.start < theirs.start);
            if own != work.root && (partner == work.root || !is_left) {
                self.steps.extend([Step::Send(partner, sum), Step::Wait]);
                break;
            }
            let (left, right) = if is_left { (sum, other) } else { (other, sum) };
            sum = if own == work.root { work.output } else { room };
            self.receive(partner, other);
            self.steps.extend([Step::Wait, Step::Combine { out: sum, left, right }]);
        }
        self.settle((own == work.root).then_some(sum));
        if work.verb == Verb::Allreduce {
            self.spread(work.root, work.output);
        }
    }

    /// Has the output be `result`, if this member has one.
    fn settle(&mut self, result: Option<Region>) {
        let out = self.work.output;
        let elsewhere = result.filter(|from| from.start != out.start);
        self.steps.extend(elsewhere.map(|from| Step::Copy { out, from }));
    }

    /// Sklansky's prefix sums of whole vectors: at each level, the last member of the left subtree
    /// has its sum, and sends that to all of the right one. An exclusive scan then shifts them by one.
    fn scan_whole(&mut self, spare: &mut Pile) {
        let (work, own) = (self.work, self.own);
        let [room, other] = [0, 1].map(rooms(spare, 2, work.declared));
        let is_exclusive = work.verb == Verb::ExclusiveScan;
        let (summed, out) =
            if is_exclusive { (work.size - 1, room) } else { (work.size, work.output) };
        let mut sum = work.input;
        for [ours, theirs] in self.joins().filter(|_| own < summed) {
            if theirs.start < ours.start {
                self.receive(theirs.end - 1, other);
                self.steps.extend([Step::Wait, Step::Combine { out, left: other, right: sum }]);
                sum = out;
            } else if own + 1 == ours.end {
                theirs.filter(|&it| it < summed).rev().for_each(|it| self.send(it, sum));
            }
        }
        if is_exclusive {
            own.checked_sub(1).into_iter().for_each(|before| self.receive(before, work.output));
            (own < summed).then(|| self.send(own + 1, sum));
        }
        self.settle((!is_exclusive).then_some(sum));
    }

    /// Sends each member its share of the input. Returns where each one's lies for this member,
    /// and then a spare room.
    fn trade(
        &mut self,
        share: impl Fn(u32) -> Range<usize>,
        spare: &mut Pile,
    ) -> (Vec<Region>, Region) {
        let (work, mine) = (self.work, share(self.own));
        let room = rooms(spare, self.size as usize, mine.len());
        work.others().for_each(|member| self.receive(member, room(member)));
        work.others().for_each(|member| self.send(member, work.input.at(share(member))));
        self.steps.push(Step::Wait);
        let mut vectors: Vec<_> = (0..self.size).map(&room).collect();
        vectors[self.own as usize] = work.input.at(mine);
        (vectors, room(self.own))
    }

    fn combine(&mut self, (mut vectors, spare): (Vec<Region>, Region), result: Region) {
        let mut writable = vectors.clone();
        writable[self.own as usize] = spare;
        let size = vectors.len();
        if size == 1 {
            self.steps.push(Step::Copy { out: result, from: vectors[0] });
        }
        for width in (0..).map(|level| 1 << level).take_while(|&width| width < size) {
            for left in (0..size - width).step_by(2 * width) {
                let out = if 2 * width >= size { result } else { writable[left + width] };
                self.steps.push(Step::Combine {
                    out,
                    left: vectors[left],
                    right: vectors[left + width],
                });
                vectors[left] = out;
            }
        }
    }

    /// Each member combines its share of all vectors, and passes the result to those that want it.
    fn reduce_by_shares(&mut self, spare: &mut Pile) {
        let (work, own) = (self.work, self.own);
        let (vectors, spare) = self.trade(|member| work.share(member), spare);
        let share = |member| work.output.at(work.share(member));
        match work.verb {
            Verb::ReduceScatter => self.combine((vectors, spare), work.output),
            Verb::Allreduce => {
                self.combine((vectors, spare), share(own));
                self.ring(|member| Some(share(member)).filter(|it| it.len > 0), None);
            }
            Verb::Reduce if own == work.root => {
                work.others().for_each(|member| self.receive(member, share(member)));
                self.combine((vectors, spare), share(own));
            }
            Verb::Reduce => {
                self.combine((vectors, spare), spare);
                self.send(work.root, spare);
            }
            _ => self.scan(vectors, spare),
        }
    }

    /// Sklansky's prefix sums, whose every result is that of the tree over its members.
    fn scan(&mut self, mut vectors: Vec<Region>, spare: Region) {
        let (work, own) = (self.work, self.own);
        let from = std::mem::replace(&mut vectors[own as usize], spare);
        self.steps.push(Step::Copy { out: spare, from });
        for width in (0..).map(|level| 1 << level).take_while(|&width| width < vectors.len()) {
            for (index, &out) in vectors.iter().enumerate().filter(|(index, _)| index & width != 0)
            {
                self.steps.push(Step::Combine {
                    out,
                    left: vectors[index / width * width - 1],
                    right: out,
                });
            }
        }
        let skip = u32::from(work.verb == Verb::ExclusiveScan);
        let result_for = |member: u32| Some(vectors[member.checked_sub(skip)? as usize]);
        if let Some(from) = result_for(own) {
            self.steps.push(Step::Copy { out: work.output.at(work.share(own)), from });
            work.others()
                .for_each(|member| self.receive(member, work.output.at(work.share(member))));
        }
        work.others()
            .for_each(|it| result_for(it).into_iter().for_each(|data| self.send(it, data)));
    }
}

/// Makes `count` rooms of `len` bytes in `spare`.
fn rooms(spare: &mut Pile, count: usize, len: usize) -> impl Fn(u32) -> Region + use<> {
    let stride = len.next_multiple_of(64);
    let start = spare.room(count * stride);
    move |index| Region { start: start.wrapping_add(index as usize * stride), len, unit: 1 }
}
