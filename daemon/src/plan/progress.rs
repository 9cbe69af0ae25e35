//! Shows on standard error how far the search has come.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};
use unisono_plan::{Progress, short};

/// A search over fewer nodes is likely to end before anybody wonders.
const MANY_NODES: usize = 32;

/// One line that is rewritten on a terminal, and otherwise a line now and then.
pub struct Meter {
    is_terminal: bool,
    next_at: Instant,
}

impl Meter {
    pub fn new(nodes: usize) -> Self {
        let delay = Duration::from_secs((nodes < MANY_NODES).into());
        Self { is_terminal: stderr().is_terminal(), next_at: Instant::now() + delay }
    }

    pub fn show(&mut self, Progress { done, best }: Progress) {
        if Instant::now() < self.next_at {
            return;
        }
        let (pause_ms, end) = if self.is_terminal { (100, "\x1b[K\r") } else { (1000, "\n") };
        self.next_at = Instant::now() + Duration::from_millis(pause_ms);
        let best =
            best.map_or("nothing fits yet".into(), |cost| format!("least cost {}", short(cost)));
        let _ = write!(stderr(), "searching: {:3.0}%, {best}{end}", 100.0 * done);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = write!(stderr(), "\x1b[K");
        }
    }
}
