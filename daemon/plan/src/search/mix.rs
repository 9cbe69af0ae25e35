//! Shares the search's steps among the kinds of change by how much each has lately achieved.
//!
//! Which kinds pay depends on the problem: trees need exchanges, rings cross-overs, and dense
//! networks plain additions and removals.

/// No kind is forgotten: each has at least this share of the steps that the best has.
const LEAST_SHARE: f64 = 0.04;
/// What is left of a kind's record after another try.
const MEMORY: f64 = 0.998;
/// A try of fewer steps came to nothing at once. It must not earn its kind all the more turns.
const LEAST_STEPS: f64 = 200.0;

#[derive(Clone, Copy, Default)]
struct Record {
    merit: f64,
    steps: f64,
    /// Its steps so far, each divided by the share that it had then.
    used: f64,
}

impl Record {
    fn success(&self) -> f64 {
        (self.merit + 0.2) / (self.steps + 10_000.0)
    }
}

pub struct Mix<const KINDS: usize> {
    records: [Record; KINDS],
    mean_steps: f64,
}

impl<const KINDS: usize> Mix<KINDS> {
    pub fn new() -> Self {
        Self { records: [Record::default(); KINDS], mean_steps: LEAST_STEPS }
    }

    /// What a try that came to something has lately taken.
    pub fn mean_steps(&self) -> f64 {
        self.mean_steps
    }

    /// The kind that is furthest behind its share.
    pub fn next(&self) -> usize {
        let used = |kind: &usize| self.records[*kind].used;
        (0..KINDS).min_by(|a, b| used(a).total_cmp(&used(b))).unwrap_or(0)
    }

    /// `gain` is the fall in energy, in links' worth, if the change was kept.
    pub fn note(&mut self, kind: usize, steps: u64, gain: Option<f64>) {
        let steps = (steps as f64).max(LEAST_STEPS);
        if steps > LEAST_STEPS {
            self.mean_steps += (steps - self.mean_steps) / 128.0;
        }
        let best = self.records.iter().map(Record::success).fold(0.0, f64::max);
        let record = &mut self.records[kind];
        record.used += steps / (record.success() / best).max(LEAST_SHARE);
        // A change that gains nothing still moves the walk on.
        let merit = gain.map_or(0.0, |gain| 0.4 + gain.clamp(0.0, 10.0));
        record.merit = record.merit * MEMORY + merit;
        record.steps = record.steps * MEMORY + steps;
    }
}
