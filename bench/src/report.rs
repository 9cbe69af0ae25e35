//! Showing progress and results: tables, JSON lines, and a plot.

use crate::compare::{UNISONO, is_rival};
use crate::summary::{FLOOR, Figures, Group, geometric_mean};
use crate::task::{Case, Work};
use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;

/// A bar on a terminal, and plain lines elsewhere.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {msg}, {eta} left")
            .expect("the template is valid");
        Self(ProgressBar::new(steps as u64).with_style(style))
    }

    pub fn advance(&self, message: String) {
        if !std::io::stderr().is_terminal() {
            eprintln!("{message}");
        }
        self.0.inc(1);
        self.0.set_message(message);
    }

    pub fn warn(&self, message: String) {
        self.0.suspend(|| eprintln!("{message}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

#[derive(clap::Args)]
pub struct Output {
    /// Print a JSON object a line, in place of the table
    #[arg(long)]
    pub json: bool,
    /// Also draw time against size, as an SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn show_time(nanos: f64) -> String {
    match nanos {
        ..100.0 => format!("{nanos:.1} ns"),
        ..1e3 => format!("{nanos:.0} ns"),
        ..1e4 => format!("{:.2} µs", nanos / 1e3),
        ..1e6 => format!("{:.1} µs", nanos / 1e3),
        _ => format!("{:.2} ms", nanos / 1e6),
    }
}

pub fn of<'a>(row: &'a [Figures], library: &str) -> Option<&'a Figures> {
    row.iter().find(|figures| figures.library == library)
}

pub fn table(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

fn json_line(
    case: Case,
    line_ns: f64,
    figures: &Figures,
    floor: Option<&Figures>,
) -> serde_json::Value {
    let median = figures.median();
    let mut line = json!({
        "work": case.work, "size": case.size, "library": figures.library, "driver": figures.driver,
        "p50_ns": median, "floor_ns": floor.map(Figures::median), "line_ns": line_ns.round(), "samples": figures.samples,
    });
    if case.work.is_round_trip() {
        for (name, fraction) in [("p99_ns", 0.99), ("p999_ns", 0.999), ("max_ns", 1.0)] {
            line[name] = figures.quantile(fraction).into();
        }
    } else if case.work.is_stream() {
        line["messages_per_s"] = (1e9 / median).round().into();
        line["bytes_per_s"] = (1e9 * case.size as f64 / median).round().into();
    }
    line
}

impl Output {
    /// Unisono beside its floor. Each case comes from the group that has most of its samples.
    pub fn show_own(&self, groups: &[Group], driver: &str) -> Result<()> {
        let mut chosen = BTreeMap::<Case, (f64, &[Figures], &Figures)>::new();
        for (line_ns, case, row) in
            groups.iter().flat_map(|it| it.rows.iter().map(|(case, row)| (it.line_ns, *case, row)))
        {
            let Some(ours) = of(row, UNISONO) else { continue };
            if chosen.get(&case).is_none_or(|(.., best)| best.samples < ours.samples) {
                chosen.insert(case, (line_ns, row, ours));
            }
        }
        anyhow::ensure!(
            !chosen.is_empty(),
            "the machine was too unsteady for any sample: is something else running?"
        );
        let mut out = std::io::stdout().lock();
        if self.json {
            for (&case, &(line_ns, row, ours)) in &chosen {
                writeln!(out, "{}", json_line(case, line_ns, ours, of(row, FLOOR)))?;
            }
        } else {
            let is_latency = chosen.keys().all(|case| case.work.is_round_trip());
            let are_operations =
                chosen.keys().all(|case| case.work.is_groups() || case.work.is_one_sided());
            let columns = if are_operations {
                &["each"][..]
            } else if is_latency {
                &["p50", "p99", "p99.9", "max"][..]
            } else {
                &["each", "million/s", "GB/s"]
            };
            let header = ["work", "size"]
                .iter()
                .chain(columns)
                .chain((!are_operations).then_some(&"floor"))
                .map(ToString::to_string)
                .collect();
            let rows = chosen.iter().map(|(&case, &(_, row, ours))| {
                let median = ours.median();
                let figures = match case.work {
                    _ if are_operations => {
                        return case.label().into_iter().chain([show_time(median)]).collect();
                    }
                    Work::First => vec![show_time(median), "".into(), "".into(), "".into()],
                    _ if is_latency => {
                        [median, ours.quantile(0.99), ours.quantile(0.999), ours.quantile(1.0)]
                            .map(show_time)
                            .into()
                    }
                    Work::Matching => {
                        vec![show_time(median), format!("{:.3}", 1e3 / median), "".into()]
                    }
                    _ => vec![
                        show_time(median),
                        format!("{:.3}", 1e3 / median),
                        format!("{:.2}", case.size as f64 / median),
                    ],
                };
                let floor =
                    of(row, FLOOR).map(|floor| show_time(floor.median())).unwrap_or_default();
                case.label().into_iter().chain(figures).chain([floor]).collect()
            });
            let heading = match are_operations {
                true => format!("Operations back to back, over {driver}."),
                false => format!(
                    "One way, over {driver}. The floor is the same work on the bare device."
                ),
            };
            writeln!(out, "{heading}\n\n{}", table(header, rows))?;
        }
        self.draw(chosen.iter().map(|(&case, &(_, row, _))| (case, row)), &format!("over {driver}"))
    }

    /// Every library, a table for each floor that occurred.
    pub fn show_comparison(&self, groups: &[Group], place: &str) -> Result<()> {
        let mut out = std::io::stdout().lock();
        for group in groups {
            if self.json {
                for (&case, row) in &group.rows {
                    for figures in row.iter().filter(|figures| figures.library != FLOOR) {
                        writeln!(
                            out,
                            "{}",
                            json_line(case, group.line_ns, figures, of(row, FLOOR))
                        )?;
                    }
                }
            } else if let Some((driver, table)) = comparison(group) {
                let line = format!(", while a cache line took {}", show_time(group.line_ns));
                let line = if group.line_ns > 0.0 { &line } else { "" };
                writeln!(
                    out,
                    "Median time a message {place}, Unisono over {driver}{line}.\n\n{table}\n"
                )?;
                verdict(group).map(|verdict| writeln!(out, "{verdict}")).transpose()?;
            }
        }
        let fullest = groups
            .iter()
            .max_by_key(|group| group.rows.values().flatten().map(|it| it.samples).sum::<usize>());
        self.draw(
            fullest.into_iter().flat_map(|group| &group.rows).map(|(&case, row)| (case, &row[..])),
            place,
        )
    }

    fn draw<'a>(
        &self,
        rows: impl Iterator<Item = (Case, &'a [Figures])>,
        place: &str,
    ) -> Result<()> {
        let Some(path) = &self.plot else { return Ok(()) };
        let svg = crate::plot::time_by_size(&rows.collect::<Vec<_>>(), place)?;
        std::fs::write(path, svg).with_context(|| format!("writing {}", path.display()))
    }
}

/// The best peer's figure over Unisono's.
fn gain(row: &[Figures], ours: &Figures, figure: fn(&Figures) -> f64) -> Option<f64> {
    let peers = row.iter().filter(|it| is_rival(&it.library, &ours.library));
    Some(peers.map(figure).min_by(f64::total_cmp)? / figure(ours))
}

/// The geometric mean of the gains in a group's work, and the rows that are lost.
fn verdict(group: &Group) -> Option<String> {
    let rows = group.rows.iter().filter(|(case, _)| case.work.is_groups());
    let gains: Vec<_> =
        rows.filter_map(|(_, row)| gain(row, of(row, UNISONO)?, Figures::median)).collect();
    let mean = geometric_mean(&gains)?;
    let lost = gains.iter().filter(|&&gain| gain < 1.0).count();
    Some(format!(
        "The geometric mean of {} gains is {mean:.2}x, and {lost} are under 1x.\n",
        gains.len()
    ))
}

/// Unisono's driver, and the table.
fn comparison(group: &Group) -> Option<(&str, Table)> {
    let is_ours = |figures: &&Figures| figures.library.starts_with(UNISONO);
    let rows: Vec<_> = group
        .rows
        .iter()
        .filter_map(|(&case, row)| Some((case, row, row.iter().find(is_ours)?)))
        .collect();
    let driver = rows.first()?.2.driver.as_deref().unwrap_or("its default driver");
    let mut libraries: Vec<&str> = Vec::new();
    let mut fullest_first: Vec<_> = rows.iter().map(|(_, row, _)| *row).collect();
    fullest_first.sort_by_key(|row| std::cmp::Reverse(row.len()));
    for figures in fullest_first.into_iter().flatten() {
        if !libraries.contains(&figures.library.as_str()) {
            libraries.push(&figures.library);
        }
    }
    let header = ["work", "size"]
        .iter()
        .chain(&libraries)
        .chain(&["gain", "p99 gain"])
        .map(ToString::to_string)
        .collect();
    let lines = rows.iter().map(|&(case, row, ours)| {
        let gain =
            |figure| gain(row, ours, figure).map(|it| format!("{it:.2}x")).unwrap_or_default();
        let has_tail = case.work.is_round_trip() && case.work != Work::First;
        let times = libraries
            .iter()
            .map(|library| of(row, library).map(|it| show_time(it.median())).unwrap_or_default());
        case.label()
            .into_iter()
            .chain(times)
            .chain([
                gain(Figures::median),
                if has_tail { gain(|it| it.quantile(0.99)) } else { String::new() },
            ])
            .collect()
    });
    Some((driver, table(header, lines)))
}
