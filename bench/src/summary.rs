//! From samples to figures. Only samples taken at a like floor are ever pooled or compared.

use crate::task::{Case, Sample};
use std::collections::BTreeMap;

pub const FLOOR: &str = "floor";
/// A sample whose two cache-line times differ by more than this straddled a change.
const MOST_DRIFT: f64 = 1.6;
/// A step this large between neighbouring cache-line times separates two groups.
const GROUP_GAP: f64 = 1.6;

/// A group that spans more than this is cut at its largest step, as stray samples can bridge a gap.
const WIDEST_GROUP: f64 = 2.0;

/// A sample, and whose it is.
pub struct Entry {
    pub library: String,
    pub driver: Option<String>,
    pub sample: Sample,
}

/// One library's times for one case.
#[derive(Clone, Debug)]
pub struct Figures {
    pub library: String,
    pub driver: Option<String>,
    pub samples: usize,
    sorted_ns: Vec<f32>,
}

impl Figures {
    /// The time that `fraction` of the messages stay within.
    pub fn quantile(&self, fraction: f64) -> f64 {
        let rank = (fraction * self.sorted_ns.len() as f64).ceil() as usize;
        (f64::from(self.sorted_ns[rank.max(1) - 1]) * 10.0).round() / 10.0
    }

    /// The mean of the middle fifth: the median, freed from the clock's step, which in a virtual
    /// machine can be a tenth of a short message's round trip.
    pub fn median(&self) -> f64 {
        let skip = self.sorted_ns.len() * 2 / 5;
        let middle = &self.sorted_ns[skip..self.sorted_ns.len() - skip];
        (middle.iter().map(|&nanos| f64::from(nanos)).sum::<f64>() / middle.len() as f64 * 10.0)
            .round()
            / 10.0
    }
}

/// All that was measured at one floor.
pub struct Group {
    /// The median hand-over of a cache line, or 0 if the ranks share no memory.
    pub line_ns: f64,
    pub rows: BTreeMap<Case, Vec<Figures>>,
}

pub fn geometric_mean(ratios: &[f64]) -> Option<f64> {
    Some((ratios.iter().map(|ratio| ratio.ln()).reduce(|a, b| a + b)? / ratios.len() as f64).exp())
}

fn line_of(entry: &Entry) -> f64 {
    entry.sample.line_ns[0].min(entry.sample.line_ns[1])
}

/// Cuts sorted entries into groups.
fn cut<'a, 'e>(entries: &'a [&'e Entry], groups: &mut Vec<&'a [&'e Entry]>) {
    let step = |at: &usize| line_of(entries[*at]) / line_of(entries[at - 1]).max(1.0);
    let largest = (1..entries.len()).max_by(|a, b| step(a).total_cmp(&step(b)));
    let is_wide = || line_of(entries[entries.len() - 1]) > WIDEST_GROUP * line_of(entries[0]);
    match largest.filter(|at| step(at) > GROUP_GAP || is_wide()) {
        Some(at) => [&entries[..at], &entries[at..]].into_iter().for_each(|part| cut(part, groups)),
        None => groups.extend(Some(entries).filter(|entries| !entries.is_empty())),
    }
}

/// Groups, from the lowest floor up. Libraries keep the order in which they first appear.
pub fn summarize(entries: &[Entry]) -> Vec<Group> {
    let mut order: Vec<&str> = vec![FLOOR];
    for entry in entries {
        if !order.contains(&entry.library.as_str()) {
            order.push(&entry.library);
        }
    }
    let is_steady = |entry: &&Entry| {
        entry.sample.line_ns.iter().all(|&line| line <= line_of(entry) * MOST_DRIFT)
    };
    let mut steady: Vec<_> = entries.iter().filter(is_steady).collect();
    steady.sort_by(|a, b| line_of(a).total_cmp(&line_of(b)));
    let group = |members: &[&Entry]| {
        let mut rows = BTreeMap::<Case, Vec<Figures>>::new();
        for Entry { library, driver, sample } in members {
            let library = if sample.is_floor { FLOOR } else { library };
            let row = rows.entry(sample.case).or_default();
            let at =
                row.iter().position(|figures| figures.library == library).unwrap_or_else(|| {
                    row.push(Figures {
                        library: library.into(),
                        driver: driver.clone(),
                        samples: 0,
                        sorted_ns: Vec::new(),
                    });
                    row.len() - 1
                });
            row[at].samples += 1;
            row[at].sorted_ns.extend(&sample.times_ns);
        }
        for row in rows.values_mut() {
            row.sort_by_key(|figures| order.iter().position(|name| *name == figures.library));
            row.iter_mut().for_each(|figures| figures.sorted_ns.sort_by(f32::total_cmp));
        }
        Group { line_ns: line_of(members[members.len() / 2]), rows }
    };
    let mut groups = Vec::new();
    cut(&steady, &mut groups);
    groups.into_iter().map(group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::Work;

    #[test]
    fn samples_at_unlike_floors_are_never_pooled() {
        let case = Case::new(Work::Latency, 8);
        let entry = |line_ns, times_ns: &[f32]| Entry {
            library: "a".into(),
            driver: None,
            sample: Sample { case, is_floor: false, line_ns, times_ns: times_ns.into() },
        };
        let groups = summarize(&[
            entry([200.0, 190.0], &[300.0]),
            entry([40.0, 44.0], &[60.0, 90.0]),
            entry([42.0, 195.0], &[1.0]),
            entry([45.0, 43.0], &[70.0]),
        ]);
        let figures: Vec<_> = groups.iter().map(|group| &group.rows[&case][0]).collect();
        let seen: Vec<_> = figures
            .iter()
            .map(|it| (it.samples, it.quantile(0.0), it.median(), it.quantile(1.0)))
            .collect();
        assert_eq!(seen, [(2, 60.0, 70.0, 90.0), (1, 300.0, 300.0, 300.0)]);
        let bridged = [40.0, 44.0, 62.0, 95.0, 140.0, 190.0].map(|line| entry([line; 2], &[1.0]));
        assert!(summarize(&bridged).iter().all(|group| group.rows[&case][0].samples <= 3));
    }
}
