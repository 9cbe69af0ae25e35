//! Time against a size, as SVG.

use crate::report::show_time;
use crate::summary::{FLOOR, Figures};
use crate::task::{Case, show_size};
use anyhow::{Context, Result};
use plotters::prelude::*;

/// Okabe and Ito's palette, which readers with colour blindness can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const GREY: RGBColor = RGBColor(150, 150, 150);

/// Plots the first kind of work among `rows`, a line for each library.
pub fn time_by_size(rows: &[(Case, &[Figures])], place: &str) -> Result<String> {
    let work = rows.first().context("there is nothing to plot")?.0.work;
    let mut lines: Vec<(&str, Vec<(f64, f64)>)> = Vec::new();
    for (case, row) in rows.iter().filter(|(case, _)| case.work == work) {
        for figures in *row {
            let point = (case.size.max(1) as f64, figures.median());
            match lines.iter_mut().find(|(library, _)| *library == figures.library) {
                Some((_, points)) => points.push(point),
                None => lines.push((&figures.library, vec![point])),
            }
        }
    }
    let caption = format!("Median time a message ({work}) {place}");
    time_by(&lines, &caption, ("message size", &show_size))
}

/// Plots named lines of times, against an axis with this name and these labels.
pub fn time_by(
    lines: &[(&str, Vec<(f64, f64)>)],
    caption: &str,
    (axis, label): (&str, &dyn Fn(usize) -> String),
) -> Result<String> {
    let span = |coordinate: fn(&(f64, f64)) -> f64| {
        let values = || lines.iter().flat_map(|(_, points)| points).map(coordinate);
        values().fold(f64::MAX, f64::min) / 1.5..values().fold(0.0, f64::max) * 1.5
    };
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (820, 520)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(caption, ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(70)
        .build_cartesian_2d(
            span(|point| point.0).log_scale().base(2.0),
            span(|point| point.1).log_scale(),
        )?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 14))
        .light_line_style(WHITE)
        .x_desc(axis)
        .x_label_formatter(&|size| label(size.round() as usize))
        .y_label_formatter(&|nanos| show_time(*nanos))
        .draw()?;
    let mut colours = COLOURS.into_iter().cycle();
    for (library, points) in lines {
        let colour = if *library == FLOOR { GREY } else { colours.next().unwrap_or(GREY) };
        let style = colour.filled().stroke_width(2);
        let series =
            chart.draw_series(LineSeries::new(points.iter().copied(), style).point_size(2))?;
        series.label(*library).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 14))
        .background_style(WHITE)
        .border_style(GREY)
        .draw()?;
    drop((chart, area));
    Ok(svg)
}
