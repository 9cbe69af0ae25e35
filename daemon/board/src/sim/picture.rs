//! A simulation's timeline: what each worker ran, above the cluster's running and ready subtasks.

use super::Simulation;
use super::world::{OUTAGE, START};
use crate::Time;
use plotters::coord::Shift;
use plotters::prelude::*;

/// Workers that get a row. Of more, the first are shown.
const MOST_ROWS: u32 = 40;
/// Beyond this many runs in those rows, they are too narrow to tell apart, and are merged.
const MOST_BARS: usize = 4000;
const COLUMNS: usize = 400;
const FONT: &str = "sans-serif";
const TASK_COLOURS: [RGBColor; 6] = [
    RGBColor(0x44, 0x77, 0xaa),
    RGBColor(0x66, 0xcc, 0xee),
    RGBColor(0x22, 0x88, 0x33),
    RGBColor(0xcc, 0xbb, 0x44),
    RGBColor(0x99, 0x88, 0xcc),
    RGBColor(0x44, 0xaa, 0x99),
];
const LOST: RGBColor = RGBColor(0xdd, 0x22, 0x22);
const READY: RGBColor = RGBColor(0xee, 0x77, 0x33);
const DOWN: RGBColor = RGBColor(0xdd, 0xdd, 0xdd);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

fn seconds(time: Time) -> f64 {
    time.saturating_sub(START).as_secs_f64()
}

impl Simulation {
    /// For each of `columns` equal times, the mean of the heights of some stretches.
    fn means(
        &self,
        columns: usize,
        stretches: impl Iterator<Item = (Time, Time, u32)>,
    ) -> Vec<f64> {
        let mut means = vec![0.0; columns];
        let position = |time| seconds(time) / self.report.elapsed_s * columns as f64;
        for (start, end, height) in stretches {
            let (start, end) = (position(start), position(end));
            for (column, mean) in
                means.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize)
            {
                *mean +=
                    f64::from(height) * (end.min(column as f64 + 1.0) - start.max(column as f64));
            }
        }
        means
    }

    /// The mean number of running subtasks, in each of `columns` equal times.
    pub fn running(&self, columns: usize) -> Vec<f64> {
        self.means(columns, self.spans.iter().map(|it| (it.start, it.end.unwrap_or(self.end), 1)))
    }

    /// The same for subtasks that are ready and not running.
    pub fn ready(&self, columns: usize) -> Vec<f64> {
        let steps =
            self.backlog.array_windows().map(|[(start, ready), (end, _)]| (*start, *end, *ready));
        self.means(columns, steps)
    }

    /// The timeline as SVG.
    pub fn picture(&self) -> String {
        let mut svg = String::new();
        self.draw(SVGBackend::with_string(&mut svg, (960, 680)).into_drawing_area())
            .expect("a string takes any drawing");
        svg
    }

    fn draw(&self, page: Area) -> Drawn {
        let (scenario, report) = (&self.scenario, &self.report);
        page.fill(&WHITE)?;
        let title = format!(
            "Simulated. Workers: {}, boards: {}, solved: {} of {}, on time: {}, useful share: {:.1}%",
            scenario.workers,
            scenario.boards,
            report.solved,
            report.submitted,
            report.on_time,
            report.useful_share * 100.0
        );
        let (rows, curves) =
            page.margin(8, 0, 0, 20).titled(&title, (FONT, 20))?.split_vertically(410);
        self.draw_rows(&rows)?;
        self.draw_curves(&curves)?;
        page.present()
    }

    fn draw_rows(&self, area: &Area) -> Drawn {
        let (rows, end) = (self.scenario.workers.min(MOST_ROWS), self.report.elapsed_s);
        let shown = || self.spans.iter().filter(|span| span.worker < rows);
        let is_crowded = shown().count() > MOST_BARS;
        let key = if is_crowded { "Darker is busier" } else { "Colours tell tasks apart" };
        let mut chart = ChartBuilder::on(area)
            .caption(format!("{key}; red: lost work; grey: a dead worker"), (FONT, 15))
            .margin(6)
            .y_label_area_size(60)
            .build_cartesian_2d(0.0..end, -0.5..f64::from(rows) - 0.5)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(rows.min(8) as usize)
            .y_label_formatter(&|row| format!("{row:.0}"))
            .y_desc(format!("worker ({rows} of {})", self.scenario.workers))
            .label_style((FONT, 14))
            .draw()?;
        let bar = |worker: u32, start: f64, end: f64, colour: RGBAColor| {
            let row = f64::from(worker);
            Rectangle::new([(start, row - 0.42), (end, row + 0.42)], colour.filled())
        };
        let deaths = self.deaths.iter().filter(|&&(_, worker)| worker < rows);
        chart.draw_series(deaths.map(|&(at, it)| bar(it, seconds(at), end, DOWN.into())))?;
        for worker in (0..rows).filter(|_| is_crowded) {
            let own = shown().filter(|span| span.worker == worker);
            let shares =
                self.means(COLUMNS / 4, own.map(|it| (it.start, it.end.unwrap_or(self.end), 1)));
            let width = end / shares.len() as f64;
            chart.draw_series((0..).zip(shares).map(|(column, share)| {
                let start = f64::from(column) * width;
                bar(worker, start, start + width, TASK_COLOURS[0].mix(share))
            }))?;
        }
        chart.draw_series(shown().filter(|span| !is_crowded || !span.is_useful).map(|span| {
            let of_task = TASK_COLOURS[span.task.0 as usize % TASK_COLOURS.len()];
            let colour = if span.is_useful { of_task } else { LOST };
            bar(span.worker, seconds(span.start), span.end.map_or(end, seconds), colour.into())
        }))?;
        Ok(())
    }

    fn draw_curves(&self, area: &Area) -> Drawn {
        let (running, ready, end) =
            (self.running(COLUMNS), self.ready(COLUMNS), self.report.elapsed_s);
        let top = running.iter().chain(&ready).copied().fold(1.0, f64::max) * 1.1;
        let mut chart = ChartBuilder::on(area)
            .caption(
                "Blue: running; orange: ready and not running; grey: a board is down",
                (FONT, 15),
            )
            .margin(6)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        let plain = |value: &f64| value.to_string();
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(5)
            .x_label_formatter(&plain)
            .y_label_formatter(&plain)
            .x_desc("virtual seconds")
            .y_desc("subtasks")
            .label_style((FONT, 14))
            .draw()?;
        chart.draw_series(self.outages.iter().map(|&at| {
            Rectangle::new(
                [(seconds(at), 0.0), (seconds(at + OUTAGE).min(end), top)],
                DOWN.filled(),
            )
        }))?;
        for (means, colour) in [(running, TASK_COLOURS[0]), (ready, READY)] {
            let middle = |column: u32| (f64::from(column) + 0.5) * end / COLUMNS as f64;
            chart.draw_series(LineSeries::new(
                (0..).map(middle).zip(means),
                colour.stroke_width(2),
            ))?;
        }
        Ok(())
    }
}
