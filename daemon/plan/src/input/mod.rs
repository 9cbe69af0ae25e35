//! The planner's files: traffic, link types, node limits and distances.

mod number;
mod pairs;
mod table;

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{Distances, Error, Flow, LinkType, MAX_FLOWS, MAX_LINK_TYPES, MAX_NODES, MAX_RANKS};
use crate::{Node, Problem, Traffic};
pub use number::positive;
use pairs::Quantity;
use table::{Numbers, Row, Table, plain_title};

const RATE: Quantity = Quantity {
    name: "rate",
    titles: &[
        "rate",
        "traffic",
        "bandwidth",
        "demand",
        "load",
        "bytes",
        "volume",
        "weight",
        "value",
    ],
};
const DISTANCE: Quantity = Quantity { name: "distance", titles: &["distance", "length", "value"] };

impl Traffic {
    /// Reads rows of `from,to,rate`, or a matrix. The rates of one pair add up. Rates of zero, and
    /// those from a node to itself, only name their nodes.
    pub fn read(text: &str) -> Result<Self, Error> {
        let mut traffic = Self::default();
        let (mut nodes, mut flows) = (HashMap::<String, usize>::default(), HashMap::default());
        pairs::read(text, &RATE, &mut |_, from, to, rate| {
            let [from, to] = [from, to].map(|name| {
                nodes.get(name).copied().unwrap_or_else(|| {
                    nodes.insert(name.into(), traffic.names.len());
                    traffic.names.push(name.into());
                    traffic.names.len() - 1
                })
            });
            if from != to && rate > 0.0 {
                let flow = *flows.entry((from, to)).or_insert_with(|| {
                    traffic.flows.push(Flow { from, to, rate: 0.0 });
                    traffic.flows.len() - 1
                });
                traffic.flows[flow].rate += rate;
            }
            Error::check_count("nodes", traffic.names.len(), MAX_RANKS)?;
            Error::check_count("flows", traffic.flows.len(), MAX_FLOWS)
        })?;
        traffic.sort_nodes();
        if traffic.flows.is_empty() { Err(Error::NoFlows) } else { Ok(traffic) }
    }

    /// By name, with `n9` before `n10`.
    fn sort_nodes(&mut self) {
        let mut numbered: Vec<_> = self.names.drain(..).zip(0..).collect();
        numbered.sort_by_cached_key(|(name, _)| {
            (name.trim_end_matches(char::is_numeric).to_owned(), name.len(), name.clone())
        });
        let mut renumbered = vec![0; numbered.len()];
        for (name, node) in numbered {
            renumbered[node] = self.names.len();
            self.names.push(name);
        }
        self.flows
            .iter_mut()
            .for_each(|it| (it.from, it.to) = (renumbered[it.from], renumbered[it.to]));
    }
}

/// A table of one thing a row, under a header that names its columns.
struct Records<'a, const N: usize> {
    rows: &'a [Row],
    /// A column that is not there is one that is always empty.
    columns: [usize; N],
    numbers: Numbers,
}

impl<'a, const N: usize> Records<'a, N> {
    /// `titles` has what each column may be called. The first is the names, and must be there.
    fn find(table: &'a Table, titles: [&[&str]; N], usage: &str) -> Result<Self, Error> {
        let found = table.under(|row| row.width > 1 && row.column(titles[0]).is_some());
        let (header, rows) = found.ok_or(Error::Input(format!("it needs a header: {usage}")))?;
        let columns = titles.map(|titles| header.column(titles).unwrap_or(usize::MAX));
        // A misspelt limit must not pass for no limit.
        let is_remark = |title: &str| ["note", "notes", "comment", "description"].contains(&title);
        let mut others = header.cells().enumerate().filter(|(column, _)| !columns.contains(column));
        if let Some((_, title)) = others.find(|(_, title)| !is_remark(&plain_title(title))) {
            return Err(header.error(format!("the column {title:?} is none of {usage},notes")));
        }
        let mut names = foldhash::HashSet::default();
        for row in rows {
            row.check_width(header.width)?;
            let name = row.name(columns[0], "name")?;
            if !names.insert(name) {
                return Err(row.error(format!("{name} is listed twice")));
            }
        }
        let cells = rows.iter().flat_map(|row| columns.into_iter().skip(1).map(|it| row.cell(it)));
        Ok(Self { rows, columns, numbers: table.numbers(cells) })
    }
}

impl Problem {
    /// Replaces the link types with rows of `name,capacity,price,price_per_distance,reach`.
    pub fn read_link_types(&mut self, text: &str) -> Result<(), Error> {
        let table = Table::read(text)?;
        let titles: [&[&str]; 5] = [
            &["name", "type", "linktype"],
            &["capacity"],
            &["price", "cost"],
            &["priceperdistance", "costperdistance"],
            &["reach", "maxdistance", "maxlength"],
        ];
        let usage = "name,capacity,price,price_per_distance,reach";
        let Records { rows, columns, numbers } = Records::find(&table, titles, usage)?;
        let [name, capacity, price, per_distance, reach] = columns;
        Error::check_count("link types", rows.len(), MAX_LINK_TYPES)?;
        let link_type = |row: &Row| {
            let per_distance = numbers.amount(row, per_distance, "price per distance")?;
            Ok(LinkType {
                name: row.cell(name).into(),
                capacity: numbers.required(row, capacity, "capacity")?,
                price: match per_distance {
                    Some(_) => numbers.amount(row, price, "price")?.unwrap_or(0.0),
                    None => numbers.required(row, price, "price")?,
                },
                price_per_distance: per_distance.unwrap_or(0.0),
                reach: numbers.amount(row, reach, "reach")?.unwrap_or(f64::INFINITY),
            })
        };
        self.link_types = rows.iter().map(link_type).collect::<Result<_, Error>>()?;
        if rows.is_empty() { Err(Error::Input("it lists no link type".into())) } else { Ok(()) }
    }

    /// Reads rows of `name,max_degree,max_forward,x,y`. A node that has no flows is added, to be
    /// used if it helps. Positions, if there are any, give the distances.
    pub fn read_nodes(&mut self, text: &str) -> Result<(), Error> {
        let table = Table::read(text)?;
        let titles: [&[&str]; 5] = [
            &["name", "node"],
            &["maxdegree", "degree", "ports"],
            &["maxforward", "forward"],
            &["x"],
            &["y"],
        ];
        let usage = "name,max_degree,max_forward,x,y";
        let Records { rows, columns, numbers } = Records::find(&table, titles, usage)?;
        let [name, degree, forward, x, y] = columns;
        Error::check_count("nodes", rows.len(), MAX_NODES)?;
        let (mut roster, mut points) = (Roster::of(&self.nodes), BTreeMap::new());
        for row in rows {
            let index = roster.number(&mut self.nodes, row, row.cell(name))?;
            let node = &mut self.nodes[index];
            if let Some(degree) = numbers.amount(row, degree, "max degree")? {
                if degree.fract() != 0.0 {
                    return Err(row.error(format!("the max degree {degree} is not a whole number")));
                }
                node.max_degree = degree as usize;
            }
            node.max_forward =
                numbers.amount(row, forward, "max forward")?.unwrap_or(node.max_forward);
            match (numbers.signed(row, x, "x")?, numbers.signed(row, y, "y")?) {
                (Some(x), Some(y)) => _ = points.insert(index, [x, y]),
                (None, None) => {}
                _ => return Err(row.error("a position needs both x and y")),
            }
        }
        if points.is_empty() {
            return Ok(());
        }
        if let Some(index) = (0..self.nodes.len()).find(|index| !points.contains_key(index)) {
            let name = &self.nodes[index].name;
            return Err(Error::Input(format!("{name} has no position, though other nodes have")));
        }
        self.set_distances(Distances::Points(points.into_values().collect()));
        Ok(())
    }

    /// Reads rows of `from,to,distance`, or a matrix. Pairs that are left out cannot be linked.
    pub fn read_distances(&mut self, text: &str) -> Result<(), Error> {
        let (mut roster, mut table) = (Roster::of(&self.nodes), BTreeMap::new());
        pairs::read(text, &DISTANCE, &mut |row, from, to, distance| {
            // A site without flows may still lie on the way.
            let a = roster.number(&mut self.nodes, row, from)?;
            let b = roster.number(&mut self.nodes, row, to)?;
            let earlier = if a == b { None } else { table.insert((a.min(b), a.max(b)), distance) };
            if let Some(earlier) = earlier.filter(|&earlier| earlier != distance) {
                let what =
                    format!("{from} and {to} are {distance} apart here, and {earlier} above");
                return Err(row.error(what));
            }
            Error::check_count("nodes", self.nodes.len(), MAX_NODES)
        })?;
        self.set_distances(Distances::Table(table));
        Ok(())
    }

    /// A link of the default type then costs its length.
    fn set_distances(&mut self, distances: Distances) {
        self.distances = distances;
        for link_type in self.link_types.iter_mut().filter(|it| it.name.is_empty()) {
            (link_type.price, link_type.price_per_distance) = (0.0, 1.0);
        }
    }
}

/// Finds the nodes that a further file names.
struct Roster {
    by_name: HashMap<String, usize>,
    by_lower_case: HashMap<String, usize>,
}

impl Roster {
    fn of(nodes: &[Node]) -> Self {
        let index =
            |key: fn(&str) -> String| nodes.iter().map(|it| key(&it.name)).zip(0..).collect();
        Self { by_name: index(str::to_owned), by_lower_case: index(str::to_lowercase) }
    }

    /// A node that is new is added, unless it looks like a slip for one that is there.
    fn number(&mut self, nodes: &mut Vec<Node>, row: &Row, name: &str) -> Result<usize, Error> {
        if let Some(&node) = self.by_name.get(name) {
            return Ok(node);
        }
        if let Some(&node) = self.by_lower_case.get(&name.to_lowercase()) {
            let known = &nodes[node].name;
            return Err(row.error(format!("{name} differs from the node {known} in letter case")));
        }
        self.by_name.insert(name.into(), nodes.len());
        nodes.push(Node::unlimited(name.into()));
        Ok(nodes.len() - 1)
    }
}
