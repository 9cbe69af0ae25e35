//! A sweep's result: each of Unisono's figures beside the best peer's, from the worst gain up.

use super::contenders::{UNISONO, is_rival};
use crate::report::{of, show_time, table};
use crate::summary::{FLOOR, Figures, Group, geometric_mean};
use crate::task::{Case, Work};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use unisono_drivers::net::STREAM_FROM;

const LONGEST_SHORT: usize = 1024;
/// What sealed bulk must reach, as no peer encrypts.
const SEALED_BULK_GOAL: f64 = 0.65;
/// An overhead counts as at least this share of the floor, below which it is noise.
const LEAST_OVERHEAD: f64 = 0.05;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub library: String,
    pub driver: String,
    pub ranks: u32,
    pub line_ns: f64,
    pub floor_ns: Option<f64>,
    pub p50_ns: f64,
    pub peer: String,
    pub peer_ns: f64,
}

impl Row {
    fn gain(&self) -> f64 {
        self.peer_ns / self.p50_ns
    }

    fn is_lost(&self) -> bool {
        let is_bulk = self.case.work.counts().is_none() && self.case.size >= STREAM_FROM;
        self.gain() < if self.driver != "shm" && is_bulk { SEALED_BULK_GOAL } else { 1.0 }
    }

    /// The gain, which on one host is that of the overhead above the floor.
    fn latency_gain(&self) -> f64 {
        let floor = self.floor_ns.filter(|_| self.driver == "shm").unwrap_or(0.0);
        let overhead = |nanos: f64| (nanos - floor).max(LEAST_OVERHEAD * floor);
        overhead(self.peer_ns) / overhead(self.p50_ns)
    }
}

/// The rows, and those that are missing as their samples were taken at unlike floors. A row comes
/// from the group with most of its samples, among those in which every peer has the case.
pub fn rows(groups: &[Group], ranks: u32) -> (Vec<Row>, BTreeSet<(Case, String)>) {
    let all = groups.iter().flat_map(|group| &group.rows);
    let measured: BTreeSet<_> =
        all.flat_map(|(&case, row)| row.iter().map(move |it| (case, &it.library))).collect();
    let (mut rows, mut unpaired) = (Vec::new(), BTreeSet::new());
    for &(case, library) in measured.iter().filter(|(_, name)| name.starts_with(UNISONO)) {
        let rivals = measured.iter().filter(|it| it.0 == case && is_rival(it.1, library));
        let row_in = |group: &Group| {
            let figures = group.rows.get(&case)?;
            let ours = of(figures, library)?;
            let peers: Option<Vec<_>> = rivals.clone().map(|it| of(figures, it.1)).collect();
            let peer = peers?.into_iter().min_by(|a, b| a.median().total_cmp(&b.median()))?;
            let row = Row {
                case,
                library: library.clone(),
                driver: driver_of(groups, library),
                ranks,
                line_ns: group.line_ns,
                floor_ns: floor_of(group, case).map(Figures::median),
                p50_ns: ours.median(),
                peer: peer.library.clone(),
                peer_ns: peer.median(),
            };
            Some((ours.samples.min(peer.samples), row))
        };
        match groups.iter().filter_map(row_in).max_by_key(|(samples, _)| *samples) {
            Some((_, row)) => rows.push(row),
            None => unpaired.extend(rivals.map(|_| (case, library.clone()))),
        }
    }
    (rows, unpaired)
}

/// Only the Rust program can tell its driver. The others run with the same flags.
fn driver_of(groups: &[Group], library: &str) -> String {
    let variant = |name: &str| name.split_once(',').map(|(_, variant)| variant.to_owned());
    let figures = groups.iter().flat_map(|group| group.rows.values().flatten());
    let mut alike = figures.filter(|it| variant(&it.library) == variant(library));
    alike.find_map(|it| it.driver.clone()).unwrap_or_default()
}

fn floor_of(group: &Group, case: Case) -> Option<&Figures> {
    let work = if case.work.is_like_latency() { Work::Latency } else { case.work };
    let mut alike = group.rows.iter().filter(|(it, _)| (it.work, it.size) == (work, case.size));
    alike.find_map(|(_, row)| of(row, FLOOR))
}

pub fn sort(rows: &mut [Row]) {
    rows.sort_by(|a, b| a.gain().total_cmp(&b.gain()));
}

/// The table of all rows, and what they add up to.
pub fn describe(rows: &[Row]) -> String {
    let header = ["work", "size", "ranks", "driver", "through", "time", "best peer", "", "gain"];
    let cells = |row: &Row| {
        let through = row.library.split(',').next().and_then(|name| name.split(' ').nth(1));
        let rest = [
            row.ranks.to_string(),
            row.driver.clone(),
            through.unwrap_or("Rust").into(),
            show_time(row.p50_ns),
            show_time(row.peer_ns),
            row.peer.clone(),
            format!("{:.2}x", row.gain()),
        ];
        row.case.label().into_iter().chain(rest).collect()
    };
    let all = table(header.map(Into::into).into(), rows.iter().map(cells));
    let drivers: BTreeSet<_> = rows.iter().map(|row| &row.driver).collect();
    let summary = drivers.into_iter().map(|driver| {
        let own = || rows.iter().filter(|row| row.driver == *driver);
        let mean = |is_of: fn(&Case) -> bool, gain: fn(&Row) -> f64| {
            let gains: Vec<_> = own().filter(|row| is_of(&row.case)).map(gain).collect();
            geometric_mean(&gains).map(|mean| format!("{mean:.2}x")).unwrap_or_default()
        };
        vec![
            driver.clone(),
            own().count().to_string(),
            own().filter(|row| row.is_lost()).count().to_string(),
            mean(|_| true, Row::gain),
            mean(|it| it.size <= LONGEST_SHORT && it.work.is_round_trip(), Row::latency_gain),
            mean(|it| it.size <= LONGEST_SHORT && it.work.is_stream(), Row::gain),
        ]
    });
    let header = ["driver", "rows", "lost", "mean gain", "short latency", "short rate"];
    format!(
        "{all}\n\nA row is lost under 1x, or as sealed bulk under {SEALED_BULK_GOAL}x. Means are \
         geometric, and short is up to 1 KiB.\nShort latency over shm counts the overhead above the \
         floor. The links are veth pairs, not physical NICs.\n\n{}",
        table(header.map(Into::into).into(), summary)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::summary::{Entry, summarize};
    use crate::task::Sample;

    #[test]
    fn a_row_needs_every_peer_at_a_like_floor_and_python_meets_only_python() {
        let case = Case::new(Work::Latency, 8);
        let entry = |library: &str, line_ns, time| Entry {
            library: library.into(),
            driver: Some("shm".into()),
            sample: Sample { case, is_floor: false, line_ns: [line_ns; 2], times_ns: vec![time] },
        };
        let mut entries = vec![
            entry("Unisono", 40.0, 80.0),
            entry("slow", 40.0, 400.0),
            entry("quick", 200.0, 300.0),
            entry("Unisono mpi4py", 40.0, 500.0),
            entry("slow mpi4py", 40.0, 750.0),
        ];
        let gains = |entries: &[Entry]| {
            let (rows, unpaired) = rows(&summarize(entries), 2);
            (rows.iter().map(Row::gain).collect::<Vec<_>>(), unpaired.len())
        };
        assert_eq!(gains(&entries), (vec![1.5], 1));
        entries.push(entry("quick", 40.0, 160.0));
        assert_eq!(gains(&entries), (vec![2.0, 1.5], 0));
    }
}
