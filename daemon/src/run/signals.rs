//! The signals that the launcher gets, and passes on to the ranks.

use super::Job;
use std::io;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use unisono_uapi::launch::ToAgent;

pub const FORWARDED_SIGNALS: [i32; 8] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGTSTP,
    libc::SIGCONT,
];

/// Time for a stop signal to reach the agents before the launcher stops itself.
const STOP_DELAY: Duration = Duration::from_millis(100);

/// The signals that the launcher has got.
pub type Signals = mpsc::UnboundedReceiver<i32>;

pub fn listen() -> io::Result<Signals> {
    let (sender, signals) = mpsc::unbounded_channel();
    for number in FORWARDED_SIGNALS.into_iter().filter(|&number| !is_nohup(number)) {
        let (mut arrivals, sender) = (signal(SignalKind::from_raw(number))?, sender.clone());
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && sender.send(number).is_ok() {}
        });
    }
    Ok(signals)
}

/// Whether `number` is a hang-up that the caller has chosen to ignore.
fn is_nohup(number: i32) -> bool {
    // SAFETY: the handler that this replaces is never a function, and a real one follows.
    number == libc::SIGHUP && unsafe { libc::signal(number, libc::SIG_IGN) } == libc::SIG_IGN
}

impl Job {
    pub(super) async fn on_signal(&mut self, number: i32) {
        self.is_final |=
            [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&number);
        if self.is_final {
            self.turn_away_waiting_guests();
        }
        self.interrupts += u32::from(number == libc::SIGINT);
        if self.briefing.is_some() {
            // A second Ctrl-C is for ranks that ignored the first.
            let is_repeated = number == libc::SIGINT && self.interrupts > 1;
            self.tell_agents(&ToAgent::Signal(if is_repeated { libc::SIGKILL } else { number }));
            if is_repeated {
                self.begin_ending();
            }
        } else if number != libc::SIGTSTP && number != libc::SIGCONT {
            (self.own_failure, self.is_final) = (Some(128 + number), true);
            self.hosts.clear();
        }
        if number == libc::SIGTSTP {
            tokio::time::sleep(STOP_DELAY).await;
            let _ = rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::STOP,
            );
        }
    }
}
