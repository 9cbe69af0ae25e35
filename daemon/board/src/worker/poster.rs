//! A leader's posts to its board. Results go again until the board has stored them.

use crate::MEMBER_SILENCE;
use crate::message::{BATCH_BYTES, Notice};
use crate::record::Outcome;
use std::collections::VecDeque;

#[derive(Default)]
pub struct Poster {
    notice: Option<Notice>,
    /// How many results the board has confirmed.
    pub recorded: u32,
    unrecorded: VecDeque<(u32, Outcome)>,
    /// How many of those are on their way, and for how many beats.
    in_post: usize,
    beats_in_post: u32,
}

impl Poster {
    pub fn new(recorded: u32) -> Self {
        Self { recorded, ..Self::default() }
    }

    pub fn push(&mut self, index: u32, outcome: Outcome) {
        self.unrecorded.push_back((index, outcome));
    }

    /// How many results the board will have, once it has all that there are now.
    pub fn taken(&self) -> u32 {
        self.recorded + self.unrecorded.len() as u32
    }

    /// Notes what is to hang on the board, and says whether that is new.
    pub fn replace_notice(&mut self, notice: Option<Notice>) -> bool {
        std::mem::replace(&mut self.notice, notice) != notice
    }

    /// The results to send now. They wait for the last ones to be confirmed, so that one write to
    /// the board's disk serves many.
    pub fn next_batch(&mut self) -> Vec<(u32, Outcome)> {
        if self.in_post > 0 {
            return Vec::new();
        }
        let mut bytes = 0;
        let fits = |(_, outcome): &&(u32, Outcome)| {
            let before = bytes;
            bytes += outcome.bytes();
            before < BATCH_BYTES
        };
        let batch: Vec<_> = self.unrecorded.iter().take_while(fits).cloned().collect();
        (self.in_post, self.beats_in_post) = (batch.len(), 0);
        batch
    }

    pub fn on_recorded(&mut self, count: u32) {
        let confirmed = (count.saturating_sub(self.recorded) as usize).min(self.unrecorded.len());
        self.unrecorded.drain(..confirmed);
        self.recorded += confirmed as u32;
        self.in_post = self.in_post.saturating_sub(confirmed);
    }

    pub fn beat(&mut self, has_board: bool) {
        self.beats_in_post += 1;
        if self.beats_in_post > MEMBER_SILENCE || !has_board {
            self.in_post = 0;
        }
    }
}
