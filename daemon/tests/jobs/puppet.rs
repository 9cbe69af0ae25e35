//! Processes of a named job that take orders on their standard input, and answer after a `=`.

use crate::nodes::*;
use crate::*;
use std::io::Write;

pub struct Puppet(pub Job);

impl Daemon {
    /// Starts a process that joins the job `name` with `variables`.
    pub fn puppet(&self, name: &str, variables: &str) -> Puppet {
        let mut command = on(self.host, "env");
        command.args(variables.split_whitespace().map(|it| format!("UNISONO_{it}")));
        command
            .args(hosts::this_test())
            .env("UNISONO_JOB", name)
            .env("UNISONO_DAEMON", &self.socket);
        Puppet(Job::start(command.stdin(Stdio::piped())))
    }
}

impl Puppet {
    pub fn tell(&mut self, order: &str) -> &mut Self {
        writeln!(self.0.launcher.stdin.as_ref().unwrap(), "{order}").unwrap();
        self
    }

    #[track_caller]
    pub fn says(&mut self, words: &str) -> &mut Self {
        let answer = self.0.next_line("=");
        assert!(answer.contains(words), "{answer:?} lacks {words:?}");
        self
    }

    pub fn leave(mut self) {
        drop(self.0.launcher.stdin.take());
        self.0.succeed();
    }

    pub fn kill(self) {
        self.0.signal(Signal::KILL);
        self.0.end();
    }
}
