//! Whether a wait on a shared core spins for a moment before it yields.
//!
//! That pays while the other end is running on another core, and is a loss if it needs this one.
//! So it goes on for as long as it succeeds, and is tried ever more rarely once it fails.

use unisono_drivers::Nanos;

/// Time for the other end to be switched in, and to answer.
const GRACE: Nanos = 8_000;
/// However well it goes, the core's other threads get a turn this often.
const LONGEST_TURN: Nanos = 100_000;
const MOST_WAITS_APART: u32 = 255;

#[derive(Debug)]
pub struct Grace {
    is_spinning: bool,
    waits_apart: u32,
    waits_until_next: u32,
    /// When this thread last got the core back.
    pub turn_began: Nanos,
}

impl Grace {
    pub const fn new() -> Self {
        Self { is_spinning: false, waits_apart: 0, waits_until_next: 0, turn_began: 0 }
    }

    /// Whether a wait that has lasted `waited`, which is 0 at its start, spins on.
    pub fn spins_on(&mut self, time: Nanos, waited: Nanos) -> bool {
        if waited == 0 {
            if self.is_spinning {
                self.waits_apart /= 2;
            }
            self.is_spinning =
                self.waits_until_next == 0 && time.saturating_sub(self.turn_began) < LONGEST_TURN;
            self.waits_until_next = self.waits_until_next.saturating_sub(1);
        } else if self.is_spinning && waited >= GRACE {
            self.is_spinning = false;
            self.waits_until_next = self.waits_apart;
            self.waits_apart = (2 * self.waits_apart + 1).min(MOST_WAITS_APART);
        }
        self.is_spinning
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 waits spin, if each would end after `answer`, and how many yield.
    fn spun_and_yielded(answer: Nanos) -> (u32, u32) {
        let (mut grace, mut spun, mut yielded) = (Grace::new(), 0, 0);
        for time in (0..10_000).map(|wait| wait * answer) {
            spun += u32::from(grace.spins_on(time, 0));
            if !grace.spins_on(time + answer, answer) {
                (yielded, grace.turn_began) = (yielded + 1, time + answer);
            }
        }
        (spun, yielded)
    }

    #[test]
    fn waits_spin_while_that_pays_and_still_give_others_a_turn() {
        let (spun, yielded) = spun_and_yielded(500);
        assert!(spun > 9_900 && yielded >= 45, "{spun} {yielded}");
        let (spun, yielded) = spun_and_yielded(10_000);
        assert!(spun < 60 && yielded == 10_000, "{spun} {yielded}");
    }
}
