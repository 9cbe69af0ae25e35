//! `--record-traffic`: what each rank has sent to each other, as the planner's input.

use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use unisono_uapi::Rank;

pub struct Traffic {
    path: PathBuf,
    bytes: BTreeMap<(Rank, Rank), u64>,
    began: Instant,
    /// From when all ranks had joined until the last report.
    lasted: Duration,
}

impl Traffic {
    /// Makes sure that the file can be written, and leaves what it holds until there is more.
    pub fn new(path: &Path) -> Result<Self> {
        let opened = std::fs::File::options().append(true).create(true).open(path);
        opened.with_context(|| format!("--record-traffic {}", path.display()))?;
        Ok(Self {
            path: path.into(),
            bytes: BTreeMap::new(),
            began: Instant::now(),
            lasted: Duration::ZERO,
        })
    }

    pub fn begin(&mut self) {
        self.began = Instant::now();
    }

    pub fn add(&mut self, from: Rank, sent: Vec<(Rank, u64)>) {
        self.bytes.extend(sent.into_iter().map(|(to, bytes)| ((from, to), bytes)));
        self.lasted = self.began.elapsed();
    }

    /// Writes the rates, in whole bytes a second.
    pub fn write(&self) -> Result<()> {
        let mut text = String::from("from,to,rate\n");
        for ((from, to), &bytes) in &self.bytes {
            let rate = (u128::from(bytes) * 1_000_000_000).div_ceil(self.lasted.as_nanos().max(1));
            writeln!(text, "{from},{to},{rate}")?;
        }
        std::fs::write(&self.path, text)
            .with_context(|| format!("--record-traffic {}", self.path.display()))
    }
}
