//! A value for pairs of nodes, from rows of `from,to,value` or from a matrix.

use super::number::is_number;
use super::table::{Row, Table, plain_title};
use crate::Error;

const FROM: &[&str] = &["from", "source", "src", "sender", "origin", "fromnode", "sourcenode"];
const TO: &[&str] =
    &["to", "destination", "dst", "dest", "target", "receiver", "tonode", "targetnode"];

/// What the values are.
pub struct Quantity {
    pub name: &'static str,
    /// What their column may be called.
    pub titles: &'static [&'static str],
}

/// Takes a row, two names and their value.
pub type Sink<'a> = dyn FnMut(&Row, &str, &str, f64) -> Result<(), Error> + 'a;

fn is_total(cell: &str) -> bool {
    ["total", "totals", "grandtotal", "sum"].contains(&plain_title(cell).as_str())
}

/// Of from, to and the value, if `row` is a header.
fn columns(row: &Row, quantity: &Quantity) -> Option<[usize; 3]> {
    let value = row.column(quantity.titles);
    let Some((from, to)) = row.column(FROM).zip(row.column(TO)) else {
        return Some([row.column(&["a"])?, row.column(&["b"])?, value?]);
    };
    let third = (0..3).find(|column| row.width == 3 && ![from, to].contains(column));
    Some([from, to, value.or(third)?])
}

/// Hands each pair in `text` to `sink`.
pub fn read(text: &str, quantity: &Quantity, sink: &mut Sink) -> Result<(), Error> {
    let table = Table::read(text)?;
    if let Some((header, rows)) = table.under(|row| columns(row, quantity).is_some())
        && let Some(at) = columns(header, quantity)
    {
        // Files that were joined end to end repeat their header.
        let rows = rows.iter().filter(|row| !row.cells().eq(header.cells()));
        return read_list(&table, rows, at, header.width, quantity, sink);
    }
    let titles = table.rows.iter().take_while(|row| row.width == 1 && !is_number(row.cell(0)));
    let rows = &table.rows[titles.count()..];
    let Some(first) = rows.first() else { return Ok(()) };
    if let Some(matrix) = Matrix::find(rows) {
        return matrix.read(&table, quantity, sink);
    }
    if first.width != 3 || !first.cells().any(is_number) {
        let (name, value) = (quantity.name, first.cell(2));
        let forms = format!("the header from,to,{name}, such a row, or the top of a square matrix");
        return Err(first.error(match first.width {
            3 => format!("the {name} {value:?} is not a number; expected {forms}"),
            _ => format!("expected {forms}"),
        }));
    }
    read_list(&table, rows.iter(), [0, 1, 2], 3, quantity, sink)
}

fn read_list<'a>(
    table: &Table,
    rows: impl Iterator<Item = &'a Row> + Clone,
    [from, to, value]: [usize; 3],
    width: usize,
    quantity: &Quantity,
    sink: &mut Sink,
) -> Result<(), Error> {
    let numbers = table.numbers(rows.clone().map(|row| row.cell(value)));
    let is_sum = |row: &Row| {
        (row.cell(from).is_empty() || row.cell(to).is_empty()) && row.cells().any(is_total)
    };
    rows.filter(|row| !is_sum(row)).try_for_each(|row| {
        row.check_width(width)?;
        let (a, b) = (row.name(from, "first node")?, row.name(to, "second node")?);
        sink(row, a, b, numbers.required(row, value, quantity.name)?)
    })
}

/// Each row is from one node, and each column to one.
struct Matrix<'a> {
    /// Without it, nodes are numbered from 0.
    header: Option<&'a Row>,
    rows: &'a [Row],
    /// Whether the first column names the rows. If not, they are in the order of the columns.
    has_labels: bool,
}

impl<'a> Matrix<'a> {
    fn find(all: &'a [Row]) -> Option<Self> {
        let (first, rest) = all.split_first()?;
        let widest = all.iter().map(|row| row.width).max()?;
        let is_blank =
            |cell: &str| matches!(cell, "" | "-") || super::number::read(cell, None) == Ok(0.0);
        // Three columns are more likely from, to and a value, unless the diagonal is empty.
        let is_square = |rows: &[Row]| {
            let has_empty_diagonal =
                rows.iter().enumerate().all(|(at, row)| is_blank(row.cell(at)));
            rows.len() == widest && (widest != 3 || has_empty_diagonal)
        };
        let is_value = |cell: &str| is_blank(cell) || is_number(cell);
        let labels: foldhash::HashSet<_> = first.cells().skip(1).map(str::to_lowercase).collect();
        let is_labelled = |row: &Row| labels.contains(&row.cell(0).to_lowercase());
        // Whether the first row names the columns after a corner cell such as `from`.
        let has_corner = !is_number(first.cell(0))
            && !rest.is_empty()
            && match widest {
                ..=3 => {
                    rest.len() == 2 && rest.iter().all(is_labelled) && is_value(rest[0].cell(1))
                }
                _ => {
                    rest.iter().all(is_labelled)
                        || !first.cells().any(is_number) && rest.iter().any(is_labelled)
                }
            };
        let (header, has_labels) = if has_corner {
            (Some(first), true)
        } else if first.cells().all(is_value) && is_square(all) {
            (None, false)
        } else if first.cell(0).is_empty() {
            (Some(first), true)
        } else if is_square(rest) && is_value(rest[0].cell(0)) {
            (Some(first), false)
        } else {
            return None;
        };
        Some(Self { header, rows: if header.is_some() { rest } else { all }, has_labels })
    }

    fn read(&self, table: &Table, quantity: &Quantity, sink: &mut Sink) -> Result<(), Error> {
        let first = usize::from(self.has_labels);
        let mut names: Vec<String> = match self.header {
            Some(header) => {
                let name = |column| header.name(column, "column's node").map(String::from);
                (first..header.width).map(name).collect::<Result<_, _>>()?
            }
            None => (0..self.rows.len()).map(|node| node.to_string()).collect(),
        };
        if self.has_labels {
            self.spell_as_rows(&mut names);
        }
        // A pivot table ends in a column and a row of sums.
        let summed = usize::from(names.last().is_some_and(|last| is_total(last)));
        let numbers = table.numbers(self.rows.iter().flat_map(|row| row.cells().skip(first)));
        for (index, row) in self.rows.iter().enumerate() {
            row.check_width(first + names.len())?;
            let from = match names.get(index) {
                _ if self.has_labels => row.name(0, "row's node")?,
                Some(name) => name,
                None => return Err(row.error("the matrix has more rows than its header has nodes")),
            };
            if index + 1 == self.rows.len() && is_total(from) {
                break;
            }
            sink(row, from, from, 0.0)?;
            for (column, to) in (first..row.width).zip(&names[..names.len() - summed]) {
                if from != to && !matches!(row.cell(column), "" | "-") {
                    sink(row, from, to, numbers.required(row, column, quantity.name)?)?;
                }
            }
        }
        Ok(())
    }

    /// A header is often written in capitals, and still means the same nodes as the rows.
    fn spell_as_rows(&self, names: &mut [String]) {
        let labels = self.rows.iter().map(|row| row.cell(0));
        let exact: foldhash::HashSet<_> = labels.clone().collect();
        let loose: foldhash::HashMap<_, _> = labels.map(|it| (it.to_lowercase(), it)).collect();
        for name in names.iter_mut().filter(|name| !exact.contains(name.as_str())) {
            loose.get(&name.to_lowercase()).inspect(|&&label| *name = label.into());
        }
    }
}
