//! Decides when a silent peer is lost. It does no I/O and reads no clock.
//!
//! A paused rank is silent too, so the evidence is its host's kernel, which answers on a tether
//! whatever the rank does.

use crate::tcp::{Holding, TetherState};
use crate::{Loss, Nanos};

const SECOND: Nanos = 1_000_000_000;
/// The time between looks at a peer.
pub const ROUND: Nanos = SECOND / 10;
/// A peer that answers sooner than this never costs a tether.
const QUIET_BEFORE_TETHER: Nanos = 2 * ROUND;
/// A closed port may be a firewall's doing, so datagrams get this long to be answered.
const VACANT_PATIENCE: Nanos = SECOND / 2;
/// Keepalives come each second, so shorter silences mean nothing.
const LEAST_PATIENCE: Nanos = 3 * SECOND / 2;
/// The longest that looks are apart while this process runs.
const LONGEST_GAP: Nanos = SECOND;
/// A vigil ends when nothing has depended on the peer for this long.
const TERM: Nanos = 5 * SECOND;

/// The exchange with a peer on one lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// Counts all that has come from it.
    pub heard: u64,
    /// The oldest segment that it has yet to acknowledge, if there is one.
    pub owed: Option<u32>,
}

/// What to do about a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It needs no more looks until it is depended on again.
    Dismiss,
    Wait,
    /// Keep up a tether. `knock` asks for a datagram too, and `ping` for an echo.
    Probe {
        knock: bool,
        ping: bool,
    },
    Lost(Loss),
}

/// The watch over one peer.
#[derive(Debug)]
pub struct Vigil {
    began: Nanos,
    looked_at: Nanos,
    alive_at: Nanos,
    /// When something last depended on the peer.
    pub wanted_at: Nanos,
    /// By datagram and by stream, at the last look.
    before: Option<[Standing; 2]>,
    /// For how long the rank has been seen to run while it acknowledged nothing.
    ran_in_vain: Nanos,
    is_probing: bool,
    /// It has answered datagrams while its TCP port looked closed.
    is_behind_firewall: bool,
}

impl Vigil {
    pub fn new(now: Nanos) -> Self {
        Self {
            began: now,
            looked_at: now,
            alive_at: now,
            wanted_at: now,
            before: None,
            ran_in_vain: 0,
            is_probing: false,
            is_behind_firewall: false,
        }
    }

    /// Judges a peer on `host`, which may be silent for `timeout`.
    pub fn look(
        &mut self,
        now: Nanos,
        lanes: [Standing; 2],
        tether: TetherState,
        host: &str,
        timeout: Nanos,
    ) -> Verdict {
        // While this process was stopped, nobody was asking.
        self.alive_at +=
            (now - std::mem::replace(&mut self.looked_at, now)).saturating_sub(LONGEST_GAP);
        let before = self.before.replace(lanes).unwrap_or(lanes);
        let is_heard = (0..2).any(|lane| lanes[lane].heard != before[lane].heard);
        let stuck = (0..2)
            .find(|&lane| lanes[lane].owed.is_some() && lanes[lane].owed == before[lane].owed);
        if lanes.iter().any(|lane| lane.owed.is_some()) {
            self.wanted_at = now;
        }
        if is_heard && stuck.is_none() && !self.is_probing || now > self.wanted_at + TERM {
            return Verdict::Dismiss;
        }
        self.is_behind_firewall |= is_heard && tether.holding == Holding::Vacant;
        self.alive_at = match tether.holding {
            _ if is_heard => now,
            Holding::Held { silence } => self.alive_at.max(now.saturating_sub(silence)),
            _ => self.alive_at,
        };
        let has_run = is_heard || tether.has_echoed;
        self.ran_in_vain = stuck.map_or(0, |_| self.ran_in_vain + if has_run { ROUND } else { 0 });
        let silence = now.saturating_sub(self.alive_at);
        let patience = timeout.saturating_sub(SECOND / 2).max(LEAST_PATIENCE);
        let (broken, seconds) = (|why| Verdict::Lost(Loss::Broken(why)), timeout / SECOND);
        match (tether.holding, stuck) {
            (Holding::Abandoned, _) => Verdict::Lost(Loss::Disconnected),
            (Holding::Vacant, _) if silence > VACANT_PATIENCE && !self.is_behind_firewall => {
                Verdict::Lost(Loss::Disconnected)
            }
            (Holding::Exhausted, _) if silence > patience => broken(format!(
                "it has been silent for {seconds} s, and no file descriptor is left to ask its host: raise `ulimit -n`"
            )),
            _ if silence > patience => {
                broken(format!("its host {host} has not answered for {seconds} s"))
            }
            (_, Some(lane)) if self.ran_in_vain > patience => broken(format!(
                "it runs, but has taken nothing by {} for {seconds} s: check the firewalls and the MTU on the way to {host}",
                ["UDP", "TCP"][lane]
            )),
            _ if now - self.began < QUIET_BEFORE_TETHER => Verdict::Wait,
            (holding, _) => {
                self.is_probing = true;
                let is_held =
                    matches!(holding, Holding::Held { silence } if silence < LEAST_PATIENCE);
                Verdict::Probe { knock: !is_held, ping: stuck.is_some() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: TetherState = TetherState { holding: Holding::Nothing, has_echoed: false };

    /// The round in which a watched peer is lost, and how, within two minutes.
    fn fate(
        owed: [Option<u32>; 2],
        mut at: impl FnMut(u64) -> (u64, Holding, bool),
    ) -> Option<(u64, Loss)> {
        let mut vigil = Vigil::new(0);
        (0..1200).find_map(|round| {
            let (heard, holding, has_echoed) = at(round);
            let (lanes, tether) =
                (owed.map(|owed| Standing { heard, owed }), TetherState { holding, has_echoed });
            vigil.wanted_at = round * ROUND;
            match vigil.look(round * ROUND, lanes, tether, "b", 10 * SECOND) {
                Verdict::Lost(loss) => Some((round, loss)),
                _ => None,
            }
        })
    }

    fn kept_alive(round: u64) -> Holding {
        Holding::Held { silence: round % 10 * ROUND }
    }

    #[track_caller]
    fn assert_broken(fate: Option<(u64, Loss)>, cause: &str) {
        assert!(
            matches!(&fate, Some((90..=100, Loss::Broken(why))) if why.contains(cause)),
            "{fate:?}"
        );
    }

    #[test]
    fn a_paused_rank_is_never_lost() {
        assert_eq!(fate([Some(1); 2], |round| (0, kept_alive(round), round == 3)), None);
    }

    #[test]
    fn a_silence_ends_within_the_timeout_and_names_its_cause() {
        assert_broken(
            fate([None; 2], |_| (0, Holding::Nothing, false)),
            "its host b has not answered for 10 s",
        );
        assert_broken(fate([None; 2], |_| (0, Holding::Exhausted, false)), "ulimit -n");
    }

    #[test]
    fn a_firewall_on_tcp_is_not_taken_for_a_rank_that_has_ended() {
        let pausing_for_three_seconds = |round: u64| round.min(10) + round.saturating_sub(40);
        for holding in [Holding::Nothing, Holding::Vacant] {
            let at = |round| (pausing_for_three_seconds(round).saturating_sub(3), holding, false);
            assert_eq!(fate([None; 2], at), None);
        }
        assert_eq!(fate([None; 2], |_| (0, Holding::Vacant, false)), Some((6, Loss::Disconnected)));
    }

    #[test]
    fn a_running_rank_that_nothing_reaches_is_an_error() {
        assert_broken(
            fate([Some(1), None], |round| (0, kept_alive(round), true)),
            "nothing by UDP",
        );
        assert_broken(
            fate([None, Some(1)], |round| (round, kept_alive(round), false)),
            "nothing by TCP",
        );
    }

    #[test]
    fn the_time_that_this_process_was_stopped_does_not_count() {
        let lanes = [Standing { heard: 0, owed: Some(1) }; 2];
        let verdict = Vigil::new(0).look(60 * SECOND, lanes, NOTHING, "b", 10 * SECOND);
        assert_eq!(verdict, Verdict::Probe { knock: true, ping: true });
    }

    #[test]
    fn a_peer_that_nothing_depends_on_is_let_be() {
        let verdict = Vigil::new(0).look(2 * TERM, Default::default(), NOTHING, "b", 10 * SECOND);
        assert_eq!(verdict, Verdict::Dismiss);
    }
}
