//! Which failure a job ends with.

use std::collections::HashMap;
use unisono_uapi::Rank;
use unisono_uapi::launch::Exit;

#[derive(Default)]
pub struct Verdict {
    /// In the order heard.
    failures: Vec<(Rank, Exit)>,
    blames: HashMap<Rank, Rank>,
}

impl Verdict {
    pub fn note_failure(&mut self, rank: Rank, exit: Exit) {
        self.failures.push((rank, exit));
    }

    pub fn note_blame(&mut self, rank: Rank, other: Rank) {
        self.blames.entry(rank).or_insert(other);
    }

    /// The rank whose leaving the first failure was about, if it was.
    pub fn first_blamed(&self) -> Option<Rank> {
        self.blames.get(&self.first()?.0).copied()
    }

    /// The first failure. A rank that failed over another's leaving may well have exited before
    /// it, and counts as later.
    pub fn first(&self) -> Option<&(Rank, Exit)> {
        let cause = |(rank, _): &&(Rank, Exit)| {
            let blamed = self.blames.get(rank)?;
            self.failures.iter().find(|(other, _)| other == blamed)
        };
        std::iter::successors(self.failures.first(), cause).take(self.failures.len()).last()
    }
}

/// The status that a shell would give.
pub fn status(exit: &Exit) -> i32 {
    match exit {
        Exit::Code(code) | Exit::NotStarted(code, _) => *code,
        Exit::Signal(signal) => 128 + signal,
    }
}

pub fn describe(exit: &Exit) -> String {
    match exit {
        Exit::Code(code) => format!("exited with status {code}"),
        Exit::NotStarted(_, why) => format!("did not start: {why}"),
        Exit::Signal(signal) => {
            // SAFETY: `strsignal` gives a valid string for any number, which is copied at once.
            let name =
                unsafe { std::ffi::CStr::from_ptr(libc::strsignal(*signal)) }.to_string_lossy();
            format!("was ended by signal {signal} ({name})")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_comes_after_the_one_it_blames() {
        let mut verdict = Verdict::default();
        for rank in [2, 0, 1] {
            verdict.note_failure(Rank(rank), Exit::Code(10 + rank as i32));
        }
        assert_eq!(verdict.first().unwrap().0, Rank(2));
        verdict.note_blame(Rank(2), Rank(1));
        verdict.note_blame(Rank(1), Rank(7));
        assert_eq!(verdict.first().unwrap().0, Rank(1));
    }
}
