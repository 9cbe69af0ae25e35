//! The plan as a picture, with each link drawn by its load.

use std::collections::BTreeMap;

use super::{layout::layout, money, short};
use crate::{Distances, Link, Plan, Problem};

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 70.0;
/// Where the drawing starts, under the title and the legend.
const TOP: f64 = 110.0;
/// With more nodes or links than these, names and loads are left to the tooltips.
const MAX_NAMED_NODES: usize = 64;
const MAX_LABELLED_LINKS: usize = 40;
/// A link's colour by how full it is: up to what share, the colour, and the legend's words.
const BANDS: [(f64, &str, &str); 4] = [
    (0.5, "#9ecae1", "up to 50% full"),
    (0.75, "#3182bd", "to 75%"),
    (0.9, "#f0a030", "to 90%"),
    (f64::INFINITY, "#c8381e", "to 100%"),
];

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Scales `points` to the page, with y upwards. Returns the height that they take.
fn fit(points: &mut [[f64; 2]], max_height: f64) -> f64 {
    let [(left, width), (bottom, height)] = [0, 1].map(|axis| {
        let values = points.iter().map(|point| point[axis]);
        let least = values.clone().fold(f64::INFINITY, f64::min);
        (least, (values.fold(least, f64::max) - least).max(1e-40))
    });
    let scale = ((WIDTH - 2.0 * MARGIN) / width).min(max_height / height);
    for [x, y] in points {
        *x = (WIDTH - width * scale) / 2.0 + (*x - left) * scale;
        *y = TOP + (bottom + height - *y) * scale;
    }
    height * scale
}

impl Plan {
    /// Draws the plan that was made for `problem`.
    pub fn svg(&self, problem: &Problem) -> String {
        let mut index = BTreeMap::new();
        let mut number = |name| {
            let next = index.len();
            *index.entry(name).or_insert(next)
        };
        let ends: Vec<_> = self.links.iter().map(|it| (number(&it.a), number(&it.b))).collect();
        let mut points = match &problem.distances {
            Distances::Points(positions) => {
                let mut points = vec![[0.0; 2]; index.len()];
                for (node, position) in problem.nodes.iter().zip(positions) {
                    index.get(&node.name).inspect(|&&at| points[at] = *position);
                }
                points
            }
            _ => layout(index.len(), &ends),
        };
        let max_height = (140.0 * (index.len() as f64).sqrt()).min(WIDTH - 2.0 * MARGIN);
        let height = (TOP + fit(&mut points, max_height) + 40.0).round();
        let mut parts = vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" text-anchor="middle">"#
            ),
            format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        ];
        parts.extend(self.heading(index.len()));
        let lines =
            self.links.iter().zip(ends).map(|(link, (a, b))| (link, [points[a], points[b]]));
        let heaviest = self.links.iter().map(|it| it.worst_load).fold(0.0, f64::max);
        let thickest = (40.0 / (self.links.len() as f64).sqrt()).clamp(0.6, 7.0);
        let thickness = |link: &Link| thickest * (0.2 + 0.8 * link.worst_load / heaviest);
        parts.extend(lines.clone().map(|(link, ends)| line(link, ends, thickness(link))));
        if self.links.len() <= MAX_LABELLED_LINKS {
            let mut taken = points.clone();
            parts.extend(lines.map(|(link, ends)| load_label(link, ends, &mut taken)));
        }
        parts.extend(index.iter().map(|(name, &at)| node(name, points[at], index.len())));
        parts.join("\n") + "\n</svg>\n"
    }

    fn heading(&self, nodes: usize) -> Vec<String> {
        let (cost, links) = (money(self.cost), self.links.len());
        let loads = if self.survives {
            "after the worst single failure"
        } else {
            "in the busier direction"
        };
        let title = format!(
            r#"<text x="24" y="32" font-size="17" text-anchor="start">Cost {cost}: {links} links between {nodes} nodes, with loads {loads}</text>"#
        );
        let legend = BANDS.iter().zip([24, 174, 279, 384]).map(|((_, colour, words), x)| {
            format!(
                r#"<rect x="{x}" y="52" width="26" height="6" fill="{colour}"/><text x="{}" y="60" text-anchor="start">{words}</text>"#,
                x + 32
            )
        });
        std::iter::once(title).chain(legend).collect()
    }
}

fn line(link: &Link, [[x1, y1], [x2, y2]]: [[f64; 2]; 2], thickness: f64) -> String {
    let colour = BANDS.iter().find(|band| link.fill() <= band.0).map_or("black", |band| band.1);
    let [forth, back, capacity] = [link.load[0], link.load[1], link.capacity].map(short);
    let tip = format!(
        "{} to {}: {forth}, back: {back}, of {capacity} {}",
        link.a, link.b, link.link_type
    );
    format!(
        r#"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" stroke="{colour}" stroke-width="{thickness:.2}"><title>{}</title></line>"#,
        escape(tip.trim_end())
    )
}

/// Text in a box that hides the lines beneath it.
fn boxed(text: &str, [x, y]: [f64; 2], size: f64, style: &str) -> String {
    let (width, height) = (size * (1.0 + 0.6 * text.chars().count() as f64), size * 1.6);
    format!(
        r#"<rect x="{:.1}" y="{:.1}" width="{width:.1}" height="{height:.1}" rx="6" {style}/><text x="{x:.1}" y="{:.1}" font-size="{size}">{}</text>"#,
        x - width / 2.0,
        y - height / 2.0,
        y + size * 0.35,
        escape(text)
    )
}

/// As near to the link's middle as leaves it clear of the places that are `taken`.
fn load_label(link: &Link, [a, b]: [[f64; 2]; 2], taken: &mut Vec<[f64; 2]>) -> String {
    let clearance = |at: &[f64; 2]| {
        let apart =
            |other: &[f64; 2]| ((at[0] - other[0]).abs() / 3.0).max((at[1] - other[1]).abs());
        taken.iter().map(apart).fold(26.0, f64::min) as u32
    };
    let along = |share: f64| [0, 1].map(|axis| a[axis] + share * (b[axis] - a[axis]));
    let at =
        [0.25, 0.75, 0.37, 0.63, 0.5].map(along).into_iter().max_by_key(clearance).unwrap_or(a);
    taken.push(at);
    let text = format!("{}/{}", short(link.worst_load), short(link.capacity));
    boxed(&text, at, 11.0, r#"fill="white" fill-opacity="0.9""#)
}

fn node(name: &str, [x, y]: [f64; 2], nodes: usize) -> String {
    let mark = if nodes <= MAX_NAMED_NODES {
        let cut = name.char_indices().nth(15).map(|(at, _)| format!("{}…", &name[..at]));
        boxed(&cut.unwrap_or(name.into()), [x, y], 13.0, r##"fill="#f4f4f4" stroke="#333""##)
    } else {
        let radius = (56.0 / (nodes as f64).sqrt()).max(1.0);
        format!(r##"<circle cx="{x:.1}" cy="{y:.1}" r="{radius:.1}" fill="#333"/>"##)
    };
    format!("<g><title>{}</title>{mark}</g>", escape(name))
}
