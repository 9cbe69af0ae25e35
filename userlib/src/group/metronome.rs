//! Synchronized release: members wait out the differences in their distances to the module.

use super::{Group, Op};
use crate::Result;
use crate::protocol::Engine;
use crate::rounds::Uplink;
use crate::station::{Attempt, Patience};
use std::time::{Duration, Instant};
use unisono_drivers::lanes::Lanes;
use unisono_drivers::{Flush, Nanos, now};
use unisono_uapi::Rank;

/// The round trips of which the least counts.
const ECHOES: usize = 32;
/// A wait spins for this long before its end, as a sleep may overshoot by about so much.
const FINAL_SPIN: Duration = Duration::from_micros(200);
/// No network is slower. It bounds what a faulty member can make others wait.
const LONGEST_DELAY: i64 = 1_000_000_000;

/// A member's distance from the root module: the one-way delay, and how far that clock is ahead.
type Distance = [i64; 2];

/// Each member's distance from the root, from its distance to the next module up.
fn distances(uplinks: &[Uplink], hops: &[Distance]) -> Vec<Distance> {
    let mut totals = hops.to_vec();
    // A module is always in a member before those below it.
    for (member, uplink) in uplinks.iter().enumerate() {
        let [delay, lead] = match *uplink {
            Uplink::Member(parent) => totals[parent as usize],
            Uplink::Daemon(_) | Uplink::None => [0, 0],
        };
        let [own_delay, own_lead] = totals[member];
        totals[member] = [delay + own_delay.clamp(0, LONGEST_DELAY), lead.wrapping_add(own_lead)];
    }
    totals
}

/// Lets a group's members act at one moment.
///
/// With one-way delay T to the module, a member gets its signal T after it was sent. Waiting
/// Tmax - T then aligns the members, and waiting twice that aligns their contributions at the
/// module. On one host every T is 0. Make a new one after a takeover has moved the module.
#[derive(Debug)]
pub struct Metronome<'g, 'e> {
    group: &'g Group<'e>,
    delays: Vec<Duration>,
    slack: Duration,
    /// How far the root's clock is ahead of this one.
    lead: i64,
    /// By the root's clock, the moment that was to be the same for all.
    mark: i64,
}

/// How far apart the members' moments were, by clocks compared through the least round trips.
pub type Skew = Duration;

impl<'g, 'e> Metronome<'g, 'e> {
    /// Measures every member's delay. All members call it.
    pub fn new(group: &'g Group<'e>) -> Result<Self> {
        group.barrier()?;
        let uplinks = group.inspect(|groups, core| groups.uplinks(group.circle, core));
        let hop = match uplinks[group.rank.index()] {
            Uplink::Member(parent) => measure(group, group.members[parent as usize]),
            Uplink::Daemon(daemon) => measure(group, daemon),
            Uplink::None => [0, 0],
        };
        let mut hops = vec![[0; 2]; uplinks.len()];
        group.allgather(&[hop], &mut hops)?;
        let mut distances = distances(&uplinks, &hops);
        // Members that exchange are equally far from each other, but may not share a clock.
        let twins: Vec<_> = (0..uplinks.len()).filter(|&it| uplinks[it] == Uplink::None).collect();
        if twins.iter().any(|&twin| group.host_of(twin as u32) != group.host_of(0)) {
            let is_twin = twins[1..].contains(&group.rank.index());
            let hop = if is_twin { [0, measure(group, group.members[twins[0]])[1]] } else { hop };
            group.allgather(&[hop], &mut hops)?;
            distances = self::distances(&uplinks, &hops);
        }
        let delays: Vec<_> =
            distances.iter().map(|it| Duration::from_nanos(it[0] as u64)).collect();
        let slack =
            delays.iter().max().map_or(Duration::ZERO, |most| *most - delays[group.rank.index()]);
        Ok(Self { group, delays, slack, lead: distances[group.rank.index()][1], mark: 0 })
    }

    /// Each member's one-way delay to the module: half its least round trip.
    pub fn delays(&self) -> &[Duration] {
        &self.delays
    }

    /// Returns on all members at one moment.
    pub fn start(&mut self) -> Result<()> {
        self.follow_signal(self.slack, Duration::ZERO)
    }

    /// Returns on each member so that what all contribute next reaches the module together.
    pub fn release(&mut self) -> Result<()> {
        self.follow_signal(2 * self.slack, self.delays[self.group.rank.index()])
    }

    fn follow_signal(&mut self, wait: Duration, travel: Duration) -> Result<()> {
        self.group.barrier()?;
        pause_until(self.group, Instant::now() + wait);
        self.mark = (now() as i64).wrapping_add(self.lead).wrapping_add(travel.as_nanos() as i64);
        Ok(())
    }

    /// The skew of the last [`start`](Self::start), or at the module of the last
    /// [`release`](Self::release). All members call it.
    pub fn skew(&self) -> Result<Skew> {
        let mut extremes = [self.mark, !self.mark];
        self.group.allreduce_in_place(Op::Max, &mut extremes)?;
        Ok(Duration::from_nanos(extremes[0].abs_diff(!extremes[1])))
    }
}

/// The distance to the module in `peer`, or none if that is gone, which the next round will tell.
fn measure(group: &Group<'_>, peer: Rank) -> Distance {
    let mut visit = group.endpoint.visit();
    let echo = |_| {
        let sent = now();
        visit.ask_echo(peer, sent);
        let attempt = |engine: &mut Engine<Lanes>, _| match engine.answer_to_echo(peer, sent) {
            Some(answer) => Attempt::Done(answer),
            None => Attempt::Pending(engine.progress(Flush::All)),
        };
        let theirs: Nanos = visit.wait(Patience::Forever, attempt)??;
        let delay = (now() - sent) / 2;
        Some([delay as i64, theirs.wrapping_sub(sent + delay) as i64])
    };
    (0..ECHOES).map_while(echo).min().unwrap_or([0, 0])
}

/// Waits until `moment`, to within a reading of the clock, and serves peers meanwhile.
pub(super) fn pause_until(group: &Group<'_>, moment: Instant) {
    if let Some(nearly) = moment.checked_sub(FINAL_SPIN).filter(|&nearly| Instant::now() < nearly) {
        let attempt =
            |engine: &mut Engine<Lanes>, _| Attempt::<()>::Pending(engine.progress(Flush::All));
        group.endpoint.visit().wait(Patience::Until(nearly), attempt);
    }
    while Instant::now() < moment {
        std::hint::spin_loop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_and_clocks_add_up_along_the_way_to_the_root() {
        let daemon = Uplink::Daemon(Rank(9));
        let uplinks = [daemon, Uplink::Member(0), daemon, Uplink::Member(2), Uplink::Member(3)];
        let hops = [[900, -5], [40, 0], [3000, 70], [500, -100], [i64::MAX, 0]];
        let expected = [[900, -5], [940, -5], [3000, 70], [3500, -30], [3500 + LONGEST_DELAY, -30]];
        assert_eq!(distances(&uplinks, &hops), expected);
    }
}
