//! The plan beside the usual topologies, and its links, as text.

use std::fmt::{self, Display, Formatter};

use comfy_table::{CellAlignment, Table};

use super::{money, short};
use crate::{Figures, Link, Plan};

/// How many links the summary lists.
const LISTED: usize = 24;

/// The first and the last column are text, and the others numbers.
fn table<const N: usize>(
    out: &mut Formatter,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let numbers = table.column_iter_mut().take(N - 1).skip(1);
    numbers.for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    writeln!(out, "{}", table.trim_fmt())
}

impl Display for Plan {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (cost, links, flows) = (money(self.cost), self.links.len(), self.routes.len());
        let survival = if self.survives { ", after any one failure too" } else { "" };
        write!(out, "Cost {cost}: {links} link(s) carry {flows} flow(s){survival}. ")?;
        match money(self.lower_bound) {
            bound if bound == cost => writeln!(out, "No topology costs less.\n")?,
            bound => writeln!(out, "No topology costs less than {bound}.\n")?,
        }
        let load = if self.survives { "worst load" } else { "max load" };
        let figures = |it: &Figures| {
            [
                it.name.into(),
                money(it.cost),
                it.links.to_string(),
                it.max_degree.to_string(),
                format!("{:.2}", it.mean_hops),
                short(it.max_load),
                it.fault.map_or("yes".into(), |fault| format!("no: {fault}")),
            ]
        };
        let header = ["topology", "cost", "links", "max degree", "mean hops", load, "fits"];
        table(out, header, self.comparison.iter().map(figures))?;
        writeln!(out)?;

        let mut fullest: Vec<_> = self.links.iter().collect();
        fullest.sort_by(|a, b| b.fill().total_cmp(&a.fill()));
        let link = |it: &&Link| {
            [
                format!("{} - {}", it.a, it.b),
                money(it.cost),
                short(it.capacity),
                short(it.load[0]),
                short(it.load[1]),
                format!("{:.0}%", 100.0 * it.fill()),
                it.link_type.clone(),
            ]
        };
        let types = if fullest.iter().all(|it| it.link_type.is_empty()) { "" } else { "type" };
        let header = ["link", "cost", "capacity", "forth", "back", load, types];
        table(out, header, fullest.iter().take(LISTED).map(link))?;
        if links > LISTED {
            writeln!(
                out,
                "and {} more, none fuller; --json lists them, with the routes",
                links - LISTED
            )?;
        }
        Ok(())
    }
}

impl Link {
    /// The share of its capacity that it needs at worst.
    pub fn fill(&self) -> f64 {
        self.worst_load / self.capacity
    }
}
