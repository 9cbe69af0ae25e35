//! What the lasting processes hold, and whether that grows.

use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

/// Each thing that is measured, and by how much it may differ without growing.
const MEASURES: [(&str, u64); 5] = [
    ("heap KiB", 512),
    ("resident KiB", 24 << 10),
    ("descriptors", 3),
    ("mappings", 12),
    ("threads", 3),
];
/// In a shorter run buffers are still filling and connections opening, so it has this much more slack.
const WARM_UP: (Duration, u64) = (Duration::from_secs(300), 8);

type Sample = [u64; MEASURES.len()];

#[derive(Default)]
pub struct Growth(BTreeMap<String, Vec<Sample>>);

impl Growth {
    /// Only a rank knows its `heap`.
    pub fn sample(&mut self, name: &str, pid: u32, heap: u64) {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let status = read("status");
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value.and_then(|it| it.split_whitespace().next()?.parse().ok()).unwrap_or(0)
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
        self.0.entry(name.into()).or_default().push([
            heap >> 10,
            field("RssAnon:") + field("RssShmem:") + field("VmSwap:"),
            descriptors as u64,
            read("maps").lines().count() as u64,
            field("Threads:"),
        ]);
    }

    /// Something has grown if its least in the run's last quarter is well above its median in the
    /// second. A burst raises neither, and a leak raises the one more than the other.
    pub fn judge(&self, length: Duration) -> Result<()> {
        let leniency = if length < WARM_UP.0 { WARM_UP.1 } else { 1 };
        let mut grown = Vec::new();
        println!("\nMedian of the second quarter > least of the last:");
        println!("{:24}{}", "", MEASURES.map(|(measure, _)| format!("{measure:>17}")).concat());
        for (name, samples) in &self.0 {
            let quarter = samples.len() / 4;
            ensure!(quarter > 0, "the run is too short to show growth");
            print!("{name:24}");
            for (index, (measure, slack)) in MEASURES.into_iter().enumerate() {
                let sorted = |from: usize| {
                    let mut values =
                        Vec::from_iter(samples[from..][..quarter].iter().map(|it| it[index]));
                    values.sort_unstable();
                    values
                };
                let (early, late) =
                    (sorted(quarter)[quarter / 2], sorted(samples.len() - quarter)[0]);
                print!("{:>17}", if early == 0 { "-".into() } else { format!("{early} > {late}") });
                if late > early + slack * leniency {
                    grown.push(format!("{measure} of {name}"));
                }
            }
            println!();
        }
        ensure!(grown.is_empty(), "growth: {}", grown.join(", "));
        Ok(())
    }
}
