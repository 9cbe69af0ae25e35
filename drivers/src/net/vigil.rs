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
/// Rounds of echoes on the tether that show a rank to be running while its datagrams are lost.
const ECHOES_TO_BLAME_UDP: u32 = 30;

/// What is known of a peer at one look.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    /// Counts all that has come from it, by datagram and by stream.
    pub heard: [u64; 2],
    /// Whether it has yet to acknowledge datagrams, and parcels.
    pub owes: [bool; 2],
    pub tether: TetherState,
}

/// What to do about a peer.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is alive, and needs no more looks until it is depended on again.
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
    heard: Option<[u64; 2]>,
    echoes: u32,
    is_probing: bool,
}

impl Vigil {
    pub fn new(now: Nanos) -> Self {
        Self {
            began: now,
            looked_at: now,
            alive_at: now,
            heard: None,
            echoes: 0,
            is_probing: false,
        }
    }

    /// Judges a peer on `host`, which may be silent for `timeout`.
    pub fn look(&mut self, now: Nanos, evidence: Evidence, host: &str, timeout: Nanos) -> Verdict {
        let Evidence { heard, owes: [owes_datagrams, owes_parcels], tether } = evidence;
        // While this process was stopped, nobody was asking.
        self.alive_at +=
            (now - std::mem::replace(&mut self.looked_at, now)).saturating_sub(LONGEST_GAP);
        let before = self.heard.replace(heard).unwrap_or(heard);
        let [has_datagram, has_parcel] = [0, 1].map(|lane| heard[lane] != before[lane]);
        // Datagrams do not vouch for a peer whose parcels are stuck.
        if has_parcel || has_datagram && !owes_parcels {
            self.alive_at = now;
            if !self.is_probing {
                return Verdict::Dismiss;
            }
        }
        if let Holding::Held { silence } = tether.holding {
            self.alive_at = self.alive_at.max(now.saturating_sub(silence));
        }
        self.echoes = if has_datagram || !owes_datagrams {
            0
        } else {
            self.echoes + u32::from(tether.has_echoed)
        };
        let silence = now.saturating_sub(self.alive_at);
        let patience = timeout.saturating_sub(SECOND / 2).max(LEAST_PATIENCE);
        let broken = |why| Verdict::Lost(Loss::Broken(why));
        match tether.holding {
            Holding::Abandoned => Verdict::Lost(Loss::Disconnected),
            Holding::Vacant if silence > VACANT_PATIENCE && !owes_parcels => {
                Verdict::Lost(Loss::Disconnected)
            }
            _ if silence > patience => {
                let what = if has_datagram { " on TCP" } else { "" };
                broken(format!("its host {host} has not answered{what} for {} s", timeout / SECOND))
            }
            _ if self.echoes >= ECHOES_TO_BLAME_UDP => broken(format!(
                "it answers on TCP but not on UDP: open its port on {host} for both, or use the tcp driver"
            )),
            _ if now - self.began < QUIET_BEFORE_TETHER => Verdict::Wait,
            holding => {
                self.is_probing = true;
                let is_held =
                    matches!(holding, Holding::Held { silence } if silence < LEAST_PATIENCE);
                Verdict::Probe { knock: !is_held, ping: owes_datagrams && !has_datagram }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The round in which a peer is lost, and how, within two minutes.
    fn fate(mut at: impl FnMut(u64) -> (u64, Holding, bool)) -> Option<(u64, Loss)> {
        let mut vigil = Vigil::new(0);
        (0..1200).find_map(|round| {
            let (heard, holding, has_echoed) = at(round);
            let tether = TetherState { holding, has_echoed };
            let evidence = Evidence { heard: [heard, 0], owes: [true, false], tether };
            match vigil.look(round * ROUND, evidence, "b", 10 * SECOND) {
                Verdict::Lost(loss) => Some((round, loss)),
                _ => None,
            }
        })
    }

    fn kept_alive(round: u64) -> Holding {
        Holding::Held { silence: round % 10 * ROUND }
    }

    #[test]
    fn a_paused_rank_is_never_lost() {
        assert_eq!(fate(|round| (0, kept_alive(round), round == 3)), None);
    }

    #[test]
    fn a_silent_host_is_named_within_the_timeout() {
        let lost = Loss::Broken("its host b has not answered for 10 s".into());
        assert_eq!(fate(|_| (0, Holding::Nothing, false)), Some((96, lost)));
    }

    #[test]
    fn a_firewall_on_tcp_kills_nobody_who_answers_datagrams() {
        for holding in [Holding::Nothing, Holding::Vacant] {
            assert_eq!(fate(|round| (round / 3, holding, false)), None);
        }
        assert_eq!(fate(|_| (0, Holding::Vacant, false)), Some((6, Loss::Disconnected)));
    }

    #[test]
    fn a_running_rank_behind_a_firewall_on_udp_is_an_error() {
        let (_, loss) = fate(|round| (0, kept_alive(round), true)).unwrap();
        assert!(matches!(loss, Loss::Broken(why) if why.contains("not on UDP")));
    }

    #[test]
    fn the_time_that_this_process_was_stopped_does_not_count() {
        let tether = TetherState { holding: Holding::Nothing, has_echoed: false };
        let evidence = Evidence { heard: [0, 0], owes: [true, false], tether };
        let verdict = Vigil::new(0).look(60 * SECOND, evidence, "b", 10 * SECOND);
        assert_eq!(verdict, Verdict::Probe { knock: true, ping: true });
    }
}
